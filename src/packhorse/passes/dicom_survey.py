"""The pass over the headers of a tree of DICOM files, on worker processes once those pay."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from packhorse.formats.dicom import import_pydicom
from packhorse.messages import count
from packhorse.scans.dicom_tree import SurveyedFile, survey_file
from packhorse.sources.visit import Trace
from packhorse.util.progress import Progress
from packhorse.workers.job import Job
from packhorse.workers.runner import Runner, WorkerSettings

_FILES = 32


@dataclass(frozen=True)
class _SurveyJob(Job):
    """The job that reads the headers of a few files."""

    root: str
    asked: Sequence[str]
    secret: str

    @property
    def user_code(self) -> bool:
        return True  # As such code does, pydicom holds the GIL and has settings for the process.

    def __call__(self, item: list[str], trace: Trace) -> list[SurveyedFile | str]:
        found = [survey_file(self.root, path, self.asked, self.secret) for path in item]
        # The files of a series share one dict of columns, as there may be millions.
        shared: dict[Any, dict[str, Any]] = {}
        return [
            each
            if isinstance(each, str)
            else replace(each, about=shared.setdefault(tuple(each.about.values()), each.about))
            for each in found
        ]

    def describe_item(self, item: list[str], draw: int) -> str:
        return "Some files of the export"


def survey_files(
    root: str, paths: list[str], asked: Sequence[str] = (), secret: str = ""
) -> Iterator[SurveyedFile | str]:
    """Yield what ``survey_file`` gives for each file, in order."""
    import_pydicom()
    runner = Runner(_SurveyJob(root, asked, secret), WorkerSettings())
    starts = range(0, len(paths), _FILES)
    try:
        with Progress(f"Reading the headers of {count(len(paths), 'file')}") as progress:
            runs = runner.run(paths[start : start + _FILES] for start in starts)
            for number, (_, found) in enumerate(runs):
                yield from found
                progress.update(number / len(starts))
    finally:
        runner.stop()
