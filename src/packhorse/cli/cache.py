"""``packhorse cache``, which lists and removes the stores in the cache."""

import json
import time
from typing import Annotated

import typer

from packhorse.cli.options import Json
from packhorse.errors import StoreError
from packhorse.messages import byte_size, count, printable, show
from packhorse.store.cache import CacheEntry, entries, remove
from packhorse.store.cache_folder import cache_folder

cache = typer.Typer(help="List or clear the cache.", add_completion=False, rich_markup_mode=None)


@cache.callback(invoke_without_command=True)
def _default(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_entries(as_json)


@cache.command("list")
def list_entries(as_json: Json = False) -> None:
    """List what is cached. This is the default."""
    found = entries()
    if as_json:
        print(json.dumps({"folder": str(cache_folder()), "entries": list(map(_facts, found))}))
        return
    for entry in found:
        made = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.modified))
        what = entry.status
        if entry.manifest is not None:
            about = entry.manifest.about
            what = f"{count(entry.manifest.rows, 'row')} of {about.source}"
            what += f", tokenized with {about.vocabulary.name}" if about.vocabulary.name else ""
        print(f"{entry.name}  {made}  {byte_size(entry.bytes):>9}  {printable(what)}")
    total = byte_size(sum(entry.bytes for entry in found))
    print(f"{count(len(found), 'store')}, {total}, in {printable(cache_folder())}")


def _facts(entry: CacheEntry) -> dict[str, object]:
    manifest = entry.manifest
    return {
        "name": entry.name,
        "status": entry.status,
        "bytes": entry.bytes,
        "rows": manifest and manifest.rows,
        "source": manifest and manifest.about.source,
        "tokenizer": manifest and manifest.about.vocabulary.name,
    }


@cache.command()
def clear(
    names: Annotated[
        list[str] | None, typer.Argument(help="Stores to remove. [default: all]")
    ] = None,
) -> None:
    """Remove stores from the cache, except those that a running process is building."""
    sizes = {entry.name: entry.bytes for entry in entries()}
    for name in names or ():
        if name not in sizes:
            raise StoreError(f"The cache has no store {show(name)}. `packhorse cache` lists them.")
    chosen = list(dict.fromkeys(names or sizes))
    removed = [name for name in chosen if remove(name)]
    print(
        f"Removed {count(len(removed), 'store')}, {byte_size(sum(map(sizes.__getitem__, removed)))}."
    )
    if len(removed) < len(chosen):
        print(f"Kept {count(len(chosen) - len(removed), 'store')} that a running process holds.")
