"""One process's part in preparing a store: some pieces, and the join if they were the last."""

import contextlib
import uuid
from collections.abc import Callable, Generator
from functools import cached_property
from typing import TypeAlias

from packhorse.errors import PackhorseError, PipelineError, StoreError
from packhorse.formats.base import TypeMismatch
from packhorse.formats.files import as_files
from packhorse.messages import count
from packhorse.preparing.cuts import InputPiece, cut_into_pieces
from packhorse.preparing.join import Join
from packhorse.preparing.locations import Location
from packhorse.preparing.pieces import BEGUN, VERSION, ParseSettings, PieceFolder, PieceJob
from packhorse.preparing.preparers import Preparer
from packhorse.sources.base import Source
from packhorse.store import manifest as mf
from packhorse.store.metadata import ORIGIN
from packhorse.store.parts import StartOver
from packhorse.util.hashing import digest
from packhorse.util.progress import Progress, notify

Builder: TypeAlias = Callable[[PieceJob, list[InputPiece]], Generator[InputPiece, None, None]]

_MISFIT, _JOINING = "misfit", "joining"


def build_locally(job: PieceJob, pieces: list[InputPiece]) -> Generator[InputPiece, None, None]:
    """Build pieces in this process."""
    for piece in pieces:
        job(piece)
        yield piece


class Coordinator:
    """``part`` is an index and a number of parts, or None for all that is missing."""

    def __init__(
        self,
        source: Source,
        work: Preparer,
        out: Location,
        overwrite: bool,
        part: tuple[int, int] | None,
    ) -> None:
        self._source, self._work, self._out = source, work, out
        self._overwrite, self._part = overwrite, part
        self._build = work.build(source)
        if self._build.recipe is None and part is not None:
            raise PipelineError(
                "The parts can't tell that they run the same code, as it has no version. Pass "
                "version= with a tokenizer of your own."
            )
        self._all = out.hidden_sibling("pieces")
        self._own = self._all / digest(VERSION, self._build.recipe or uuid.uuid4().hex)[:24]

    @property
    def begun(self) -> bool:
        """Whether an earlier run has left pieces of this work."""
        return bool(self._own.names())

    def run(self, builder: Builder) -> mf.Manifest | None:
        """The store's manifest, or None if it is left to another part."""
        recipe = self._build.recipe
        if (manifest := self._out.find_finished(recipe, self._overwrite)) is None:
            try:
                if self._go_on(builder):
                    self._all.clear()
                    return mf.parse_manifest(str(self._out), self._out.read(mf.NAME) or b"")
            except PackhorseError:
                # Another process may have joined the pieces, and removed them under this one.
                if self._made_by_another() is None:
                    raise
            if (manifest := self._made_by_another()) is None:
                return None
        self._own.clear()
        if not self._all.names():
            self._all.clear()
        return manifest

    def _made_by_another(self) -> mf.Manifest | None:
        with contextlib.suppress(PackhorseError):
            return self._out.find_finished(self._build.recipe, False)
        return None

    @cached_property
    def _pieces(self) -> list[InputPiece]:
        return cut_into_pieces(self._source)

    def _shelf(self, sure: bool) -> PieceFolder:
        cuts = [(piece.start, piece.stop, piece.shares) for piece in self._pieces]
        return PieceFolder(self._own / digest(cuts, sure)[:12])

    def _go_on(self, builder: Builder) -> bool:
        """Whether this process has made the store.

        A table's types are guessed from its beginning, as in one process. Whoever finds a value that
        does not fit leaves a mark, and every piece is built again with types that fit them all.
        """
        index, parts = self._part or (0, 1)
        mine = {piece.number for piece in self._pieces[index::parts]}
        sure = (files := as_files(self._source)) is not None and files.exact
        if not sure and self._own.read(_MISFIT) is None:
            try:
                self._fill(builder, False, mine)
            except (
                TypeMismatch,
                StartOver,
            ):  # The latter is from the beginning, which is read here.
                self._own.write(_MISFIT, b"1")
        # It is looked for after the last receipt, so either this part sees it or its writer sees those.
        if not sure and self._own.read(_MISFIT) is not None:
            sure = True
            mine |= self._shelf(False).done()  # Their parts may have ended.
        if sure:
            self._fill(builder, True, mine)
        shelf = self._shelf(sure)
        if missing := len(self._pieces) - len(shelf.done()):
            if self._part is None:
                raise StoreError(
                    f"{count(missing, 'finished piece')} can't be found in {shelf.place}. A shared "
                    "disk may show new files late; run this again to go on."
                )
            notify(f"{missing:,} of {count(len(self._pieces), 'piece')} left to the other parts")
            return False
        if self._part is not None:
            # Joining twice at once is harmless, so this only saves work. The same part may come back.
            shelf.place.create(_JOINING, claim := b"%d/%d" % self._part)
            if shelf.place.read(_JOINING) not in (claim, None):
                notify(
                    "another part joins the pieces; if it has died, run this again without a part"
                )
                return False
        Join(self._source, self._pieces, shelf, self._work).into(
            self._out, self._build, self._overwrite
        )
        return True

    def _fill(self, builder: Builder, sure: bool, numbers: set[int]) -> None:
        shelf = self._shelf(sure)
        missing = [self._pieces[number] for number in sorted(numbers - shelf.done())]
        if not missing:
            return
        done = len(numbers) - len(missing)
        why = f", going on after {done:,}" if done else ""
        title = (
            f"{self._build.verb} {self._source.info.label} ({count(len(numbers), 'piece')}{why})"
        )
        with Progress(title) as progress:
            job = PieceJob(self._reading(sure), self._work.asked, self._work.identity, shelf)
            job.work = self._work
            shelf.place.write(BEGUN, b"1")
            with contextlib.closing(builder(job, missing)) as built:
                for number, _ in enumerate(built, done + 1):
                    progress.update(number / len(numbers))

    def _reading(self, sure: bool) -> ParseSettings | Source:
        """The beginning is read here, which finds most mistakes before anything is scheduled."""
        if (source := as_files(self._source)) is None:
            self._work.check_beginning(self._source.schema.names)
            return self._source
        source.exact = sure
        first = next(source.arrow.parts(())).table
        names = [name for name in first.column_names if name not in ORIGIN]
        self._work.check_beginning(names)
        return ParseSettings(
            source.info.about, source.typed_format(sure), source.columns, names, sure
        )
