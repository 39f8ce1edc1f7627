"""``ph.report``: what a model will be fed, and what is wrong with it, on one page."""

import html
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from packhorse.api.dataset import Dataset, Stream
from packhorse.auditing.findings import Audit, Example
from packhorse.auditing.splits import named_splits
from packhorse.auditing.tokens import limit_of
from packhorse.auditing.unreadable import retry_without_faults
from packhorse.display.values import clip_text
from packhorse.errors import PipelineError
from packhorse.messages import printable, show
from packhorse.plan.batchers import Packer
from packhorse.plan.buckets import Bucketer
from packhorse.reporting import page, saving
from packhorse.reporting.datasheet import OWNER_HEADING, render_markdown
from packhorse.reporting.decoding import decoder_of, known_decoder
from packhorse.reporting.lengths import lengths_of, render_lengths, render_padding
from packhorse.reporting.lineage import lineage_of
from packhorse.reporting.orders import render_order
from packhorse.reporting.padding import Padding
from packhorse.reporting.parts import SplitPart, audit_of, parts_of
from packhorse.reporting.rows import decode_start, render_rows
from packhorse.reporting.timing import render_timing
from packhorse.util import checks
from packhorse.util.arrays import TOKENS

PathLike = str | os.PathLike[str]
_BATCH_SIZE = 8


@dataclass(frozen=True, repr=False, eq=False)
class Report:
    """What `ph.report` has found. In a notebook it shows itself, in a sandboxed frame.

    Attributes:
        title: The page's title.
        html: The page.
        datasheet: The datasheet, in Markdown.
        audit: The findings.
        padding: The comparison of ways of batching, or None for data without text.
    """

    title: str
    html: str
    datasheet: str
    audit: Audit
    padding: Padding | None
    _inputs: list[str] = field(default_factory=list)

    def save(self, path: PathLike) -> Path:
        """Write the page, whole or not at all, and return its path.

        Args:
            path: Where to write it. A file of the data is never replaced, nor any other whose name
                does not end in `.html` or `.md`. A folder of texts that is read as data is refused,
                since the page would become one of its documents.
        """
        target = saving.destination(path, self._inputs)
        saving.write(target, self.html)
        return target

    def save_datasheet(self, path: PathLike) -> Path:
        """Write the datasheet, and return its path.

        Args:
            path: Where to write it, under the rules of `save`. If an earlier datasheet is there,
                the owner's answers in it are kept.
        """
        target, text = saving.destination(path, self._inputs), self.datasheet
        if OWNER_HEADING in (earlier := saving.read(target)):
            text = (
                text.partition(OWNER_HEADING)[0]
                + OWNER_HEADING
                + earlier.partition(OWNER_HEADING)[2]
            )
        saving.write(target, text)
        return target

    def __repr__(self) -> str:
        return f"<Report of {show(self.title)}: {self.audit.verdict}>"

    def _repr_html_(self) -> str:
        # In such a frame, a link to a section would load the notebook's own address.
        inner = self.html.replace("</style>", "nav { display: none; }</style>", 1)
        return (
            f'<iframe sandbox="" title="Report" srcdoc="{html.escape(inner)}" '
            'style="width:100%;height:80vh;min-height:30rem;border:1px solid #8884"></iframe>'
        )


def report(
    data: Dataset | Stream | Mapping[str, Dataset | Stream],
    path: PathLike | None = None,
    *,
    tokenizer: Any = None,
    column: str | Iterable[str] | None = None,
    label: str | None = None,
    group: str | None = None,
    max_length: int | None = None,
    batch_size: int | None = None,
    world_size: int = 8,
    labels: bool | str | None = None,
    packing: bool = True,
    title: str | None = None,
    loader: Any = None,
    loader_seconds: float = 2.0,
    audit_seconds: float | None = 60.0,
    sample: int = 200_000,
) -> Report:
    """Make one page that shows what a model will be fed, and what is wrong with it.

    The page holds real rows and the paths of your files. It shows a row's values like this:

    - Text by its start. Each line runs in the direction of most of its letters, and control codes
      are spelled out.
    - Token ids as text, with the learned tokens marked. A character of several tokens is marked if
      any of them is learned.
    - An image, its file's bytes, or an array of that shape as a thumbnail, without the file's tags.
      After `.normalize()` it has its own colours, and other floats are stretched to their range. Of
      further axes, the middle plane is shown.
    - An image's mask over the image, with a colour for each class and class 0 darkened. Ignored ids
      are left clear: those below 0, that of `ignore=`, and 255 unless it is the only one beside 0.
    - Up to 300 boxes on their image, in the colours of their classes. The first 30 have the class's
      name.
    - A scan, slice or patch as one slice, with its first axis across and its second upwards, and
      masks in colour. Of a volume, it is the slice with most of the mask.
    - Sound by its outline, duration, rate and peak.

    Args:
        data: A Dataset or a Stream, or splits by name with the training split first. A row of more
            than 16 million tokens, such as a `.bin` file with no marks between documents, is looked
            at in windows of 2,048.
        path: Where to save the page, if anywhere.
        tokenizer: Measures text in tokens, and decodes ids. Without it, a byte of text counts as a
            token, and ids are decoded by the tokenizer that made them if its files are on this
            machine.
        column: As for `ph.audit`.
        label: As for `ph.audit`.
        group: As for `ph.audit`.
        max_length: The most tokens in a row or a pack, by default the pipeline's own.
        batch_size: By default the pipeline's own, or 8 for data that is not batched.
        world_size: As for `ph.padding`.
        labels: As for `ph.padding`.
        packing: As for `ph.padding`.
        title: The page's title, by default the data's name.
        loader: A `ph.Loader` or `ph.DataLoader` that has run, whose stats show whether your model
            waits. It is never moved.
        loader_seconds: Without `loader`, a new one runs for so long after its first batch, with no
            model. With 0, none runs.
        audit_seconds: Roughly how long the audit may take. Larger data is sampled. With None, every
            row is read.
        sample: As for `ph.audit`.

    Example:
        >>> import packhorse as ph
        >>> report(ph.from_dict({"x": [1, 2, 3]}), title="Three", loader_seconds=0)
        <Report of "Three": Nothing was found.>
    """
    columns = None if column is None else checks.names("column", column)
    limit = None if max_length is None else checks.whole("max_length", max_length)
    size = None if batch_size is None else checks.whole("batch_size", batch_size, most=2**20)
    world_size = checks.whole("world_size", world_size, most=2**20)
    _check_seconds("loader_seconds", loader_seconds)
    _check_seconds("audit_seconds", 0 if audit_seconds is None else audit_seconds)
    if loader is not None and not callable(getattr(loader, "stats", None)):
        raise PipelineError(f"loader must be a ph.Loader or a ph.DataLoader, found {show(loader)}.")
    decode = None if tokenizer is None else decoder_of(tokenizer)
    sample = checks.whole("sample", sample, least=10)
    lineages = [lineage_of(each._pipeline) for each in named_splits(data).values()]
    inputs = [each for lineage in lineages for each in lineage.paths]
    if path is not None:  # Before the work, which may take a minute.
        saving.destination(path, inputs)

    def run_audit(sift: bool) -> tuple[list[SplitPart], bool, Audit]:
        parts, most = parts_of(data, sample, audit_seconds, sift)
        tokenized = any(len(p.split) and TOKENS in p.split.preview.column_names for p in parts)
        found = audit_of(
            parts,
            columns=columns,
            label=label,
            group=group,
            tokenizer=None if tokenized else tokenizer,
            limit=limit if tokenized or tokenizer is not None else None,
            sample=most,
        )
        return parts, tokenized, found

    parts, tokenized, audit = retry_without_faults(run_audit)
    summaries = audit.splits
    training = next((part for part in parts if not part.split.evaluated), parts[0])
    label, size = summaries[training.name].label, size or _batch_size_of(training)
    limit = limit or _length_of(training)
    measured = {p.name: lengths_of(p, summaries[p.name], tokenizer) for p in parts}

    decoders = {p.name: decode or known_decoder(p.split.source.info.vocabulary) for p in parts}
    ids = {name: m.data._pipeline.source for name, m in measured.items() if m and m.unit == "token"}
    samples = [
        render_rows(p, summaries[p.name], decoders[p.name], None if tokenized else ids.get(p.name))
        for p in parts
    ]

    def spell(example: Example) -> str | None:
        part = next((p for p in parts if p.name == example.split and p.name in ids), None)
        if part is None:
            return None
        return decode_start(ids[part.name], part.position_of(example.row), decoders[part.name])

    options = {"batch_size": size, "world_size": world_size, "labels": labels, "packing": packing}
    padding, picture = render_padding(measured[training.name], label, limit, **options)
    title = _title_of([each.source for each in lineages]) if title is None else str(title)
    title = printable(title)
    markdown = render_markdown(title, parts, lineages, audit)
    sections = {
        "Data": page.render_overview(parts, lineages, audit, samples),
        "Lengths": render_lengths(
            list(filter(None, measured.values())), limit, summaries[training.name].texts
        ),
        "Classes": page.render_classes(parts, summaries),
        "Padding": picture,
        "Order": render_order(training, label, size),
        "Audit": page.render_audit(audit, spell),
        "Time": render_timing(training, size, loader, loader_seconds),
        "Datasheet": page.render_datasheet(markdown),
    }
    made = Report(title, page.render_page(title, audit, sections), markdown, audit, padding, inputs)
    if path is not None:
        made.save(path)
    return made


def _check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1e9:
        raise PipelineError(f"{name} must be a number of seconds, found {show(value)}.")


def _batch_size_of(part: SplitPart) -> int:
    """Return the pipeline's batch size. A bucket is one unit, so its size is the batcher's."""
    batcher = part.pipeline.batcher
    return (batcher.size if isinstance(batcher, Bucketer) else part.pipeline.size) or _BATCH_SIZE


def _length_of(part: SplitPart) -> int | None:
    batcher = part.pipeline.batcher
    return batcher.length if isinstance(batcher, Packer) else limit_of(part.pipeline)


def _title_of(sources: list[str]) -> str:
    """Return the name of the one source, or of the folder of them all."""
    names = list(dict.fromkeys(sources))
    shared = os.path.dirname(os.path.commonprefix(names)) if names[1:] else names[0]  # noqa: RUF071
    plain = os.path.exists(shared) or "://" in shared
    name = os.path.basename(os.path.abspath(shared)) if plain else ""
    return clip_text(name or ", ".join(names), 120)
