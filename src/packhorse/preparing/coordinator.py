"""One process's work on a store: building its pieces, and joining all if they were the last."""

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

Builder: TypeAlias = Callable[[PieceJob, list[InputPiece]], Generator[object, None, None]]
"""A function that builds some pieces, here or on a cluster, and yields each when it is finished."""

_TYPE_MISMATCH, _JOINING = "misfit", "joining"


def build_locally(job: PieceJob, pieces: list[InputPiece]) -> Generator[InputPiece, None, None]:
    """Build pieces one by one in this process, and yield each when it is finished."""
    for piece in pieces:
        job(piece)
        yield piece


class Coordinator:
    """Decides which pieces this process builds, and whether it joins them into the store.

    ``part`` is this process's index and the number of processes, or None to build all that is missing.
    """

    def __init__(
        self,
        source: Source,
        preparer: Preparer,
        out: Location,
        overwrite: bool,
        part: tuple[int, int] | None,
    ) -> None:
        self._source, self._preparer, self._out = source, preparer, out
        self._overwrite, self._part = overwrite, part
        self._build = preparer.build(source)
        if self._build.recipe is None and part is not None:
            raise PipelineError(
                "The parts can't tell that they run the same code, as it has no version. Pass "
                "version= with a tokenizer of your own."
            )
        self._pieces_root = out.hidden_sibling("pieces")
        key = digest(VERSION, self._build.recipe or uuid.uuid4().hex)
        self._recipe_root = self._pieces_root / key[:24]

    @property
    def has_pieces(self) -> bool:
        """Whether an earlier run has left pieces of the same store."""
        return bool(self._recipe_root.names())

    def run(self, builder: Builder) -> mf.Manifest | None:
        """Do this process's work, and return the manifest, or None if another part will finish."""
        recipe = self._build.recipe
        if (manifest := self._out.find_finished(recipe, self._overwrite)) is None:
            try:
                if self._build_and_join(builder):
                    self._pieces_root.clear()
                    return mf.parse_manifest(str(self._out), self._out.read(mf.NAME) or b"")
            except PackhorseError:
                # Another process may have joined the pieces, and removed them under this one.
                if self._made_by_another() is None:
                    raise
            if (manifest := self._made_by_another()) is None:
                return None
        self._recipe_root.clear()
        if not self._pieces_root.names():
            self._pieces_root.clear()
        return manifest

    def _made_by_another(self) -> mf.Manifest | None:
        """Return the manifest of the wanted store, if another process has finished it meanwhile."""
        with contextlib.suppress(PackhorseError):
            return self._out.find_finished(self._build.recipe, False)
        return None

    @cached_property
    def _pieces(self) -> list[InputPiece]:
        return cut_into_pieces(self._source)

    def _piece_folder(self, exact: bool) -> PieceFolder:
        """Return the folder for pieces whose column types are ``exact``, or else guessed."""
        cuts = [(piece.start, piece.stop, piece.shares) for piece in self._pieces]
        return PieceFolder(self._recipe_root / digest(cuts, exact)[:12])

    def _build_and_join(self, builder: Builder) -> bool:
        """Build this part's pieces, join all if none is missing, and return whether it joined.

        A table's types are guessed from its beginning, as in one process. Whoever finds a value that
        does not fit leaves a marker file, and every piece is built again with types that fit them all.
        """
        index, parts = self._part or (0, 1)
        mine = {piece.number for piece in self._pieces[index::parts]}
        exact = (files := as_files(self._source)) is not None and files.exact
        if not exact and self._recipe_root.read(_TYPE_MISMATCH) is None:
            try:
                self._build_missing(builder, False, mine)
            except (TypeMismatch, StartOver):  # The latter comes from _job_input.
                self._recipe_root.write(_TYPE_MISMATCH, b"1")
        # The marker is looked for after this part's last piece is finished. So either this part
        # sees the marker, or the part that wrote it sees all of this part's pieces.
        if not exact and self._recipe_root.read(_TYPE_MISMATCH) is not None:
            exact = True
            mine |= self._piece_folder(False).finished_numbers()  # Their parts may have ended.
        if exact:
            self._build_missing(builder, True, mine)
        folder = self._piece_folder(exact)
        if missing := len(self._pieces) - len(folder.finished_numbers()):
            if self._part is None:
                raise StoreError(
                    f"{count(missing, 'finished piece')} can't be found in {folder.location}. A shared "
                    "disk may show new files late; run this again to go on."
                )
            notify(f"{missing:,} of {count(len(self._pieces), 'piece')} left to the other parts")
            return False
        if self._part is not None:
            # Joining twice at once is harmless, so this only saves work. The same part may come back.
            folder.location.create(_JOINING, claim := b"%d/%d" % self._part)
            if folder.location.read(_JOINING) not in (claim, None):
                notify(
                    "another part joins the pieces; if it has died, run this again without a part"
                )
                return False
        join = Join(self._source, self._pieces, folder, self._preparer)
        join.into(self._out, self._build, self._overwrite)
        return True

    def _build_missing(self, builder: Builder, exact: bool, numbers: set[int]) -> None:
        """Build those of the numbered pieces that are not finished yet."""
        folder = self._piece_folder(exact)
        missing = [self._pieces[number] for number in sorted(numbers - folder.finished_numbers())]
        if not missing:
            return
        done = len(numbers) - len(missing)
        why = f", going on after {done:,}" if done else ""
        amount = count(len(numbers), "piece") + why
        with Progress(f"{self._build.verb} {self._source.info.label} ({amount})") as progress:
            preparer = self._preparer
            job = PieceJob(self._job_input(exact), preparer.options, preparer.identity, folder)
            job.preparer = preparer  # This process has loaded it already.
            folder.location.write(BEGUN, b"1")
            with contextlib.closing(builder(job, missing)) as built:
                for number, _ in enumerate(built, done + 1):
                    progress.update(number / len(numbers))

    def _job_input(self, exact: bool) -> ParseSettings | Source:
        """Return what a job needs to read any piece of the input.

        The first rows are read here, which finds most mistakes before anything is scheduled.
        """
        if (source := as_files(self._source)) is None:
            self._preparer.check_columns(self._source.schema.names)
            return self._source
        source.exact = exact
        first = next(source.arrow.parts(())).table
        names = [name for name in first.column_names if name not in ORIGIN]
        self._preparer.check_columns(names)
        return ParseSettings(
            source.info.about, source.typed_format(exact), source.columns, names, exact
        )
