"""Fail if the built reference lacks a public name, member or argument, or one has no docstring."""

import html
import logging.handlers
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import griffe

ROOT = Path(__file__).parents[1]
ENTRY = re.compile(r'<h\d id="(packhorse\.[\w.]+)"(.*?)<div class="doc doc-contents', re.DOTALL)
# The methods of these are another library's hooks, which that library documents.
HOOKED = re.compile(r"Trainer|DataModule")
# Public names that are in no `__all__`.
UNLISTED = [
    "DataLoader",
    "integrations.accelerate.prepare",
    "integrations.accelerate.prepare_evaluation",
    "integrations.lightning.DataModule",
    "integrations.lightning.setup",
    "integrations.lightning.setup_evaluation",
    "integrations.transformers.Trainer",
    "integrations.transformers.TrainerMixin",
]
Named = griffe.Object | griffe.Alias


def public(named: Named) -> Iterator[Named]:
    """What a module exports, or a function, or a class with its methods and properties."""
    if named.is_module:
        for name in named.exports:
            yield from public(named[str(name)])
        return
    yield named
    if named.is_class and not HOOKED.search(named.name):
        for name, member in named.all_members.items():
            if name[0] != "_" and (member.is_function or "property" in member.labels):
                yield member


def faults(named: Named, signatures: dict[str, str]) -> Iterator[str]:
    """What the reference lacks of one name."""
    if not named.docstring:
        yield "has no docstring"
    elif named.path not in signatures:
        yield "is on no page of docs/reference/api/"
    elif not named.is_attribute:
        shown = {"self", "cls", *re.findall(r"\w+", signatures[named.path])}
        yield from (f"is shown without {p.name}" for p in named.parameters if p.name not in shown)
    if named.docstring:
        named.docstring.parse("google")  # It warns of an argument that the function does not take.


def main() -> str | None:
    """Every fault, one on each line."""
    pages = (ROOT / "build/site/docs/reference/api").glob("*.html")
    signatures = {
        path: html.unescape(re.sub(r"<.*?>", "", text))
        for page in pages
        for path, text in ENTRY.findall(page.read_text(encoding="utf-8"))
    }
    package = griffe.load("packhorse", search_paths=[ROOT / "src"], allow_inspection=False)
    logging.getLogger("griffe").addHandler(warnings := logging.handlers.BufferingHandler(10_000))
    tops = [package, *(package[name] for name in ("integrations", "integrations.trl", *UNLISTED))]
    names = [named for top in tops for named in public(top)]
    found = [f"{named.path} {fault}." for named in names for fault in faults(named, signatures)]
    found += [record.getMessage() for record in warnings.buffer]
    print(f"Checked {len(names)} public names.")
    return "\n".join(dict.fromkeys(found)) or None


if __name__ == "__main__":
    sys.exit(main())
