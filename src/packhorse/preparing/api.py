"""The public function ``ph.prepare``, and the work that it shares with ``packhorse prepare``."""

import contextlib
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from packhorse.api import inputs
from packhorse.api.dataset import Dataset
from packhorse.errors import PipelineError
from packhorse.messages import show
from packhorse.passes.job import check_not_random
from packhorse.pipeline import Pipeline
from packhorse.util import checks

if TYPE_CHECKING:
    from packhorse.preparing.preparers import PrepareOptions

StorageOptions: TypeAlias = Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None
_RETRIES, _TIMEOUT = 6, 60.0


def prepare(
    paths: inputs.PathLike | Iterable[inputs.PathLike] | Dataset,
    out: str | os.PathLike[str],
    *,
    tokenizer: Any = None,
    chat: Any = None,
    column: str = "text",
    eos: bool | int | str | None = True,
    special_tokens: bool | None = None,
    version: str | int | None = None,
    chat_options: Mapping[str, Any] | None = None,
    ray: str | bool | None = None,
    part: tuple[int, int] | str | None = None,
    overwrite: bool = False,
    storage_options: StorageOptions = None,
    out_options: StorageOptions = None,
    **options: Any,
) -> Dataset | None:
    """Read files, tokenize them, and make a store: in one process, on Ray, or in a job array.

    Each way gives the same arrays, fingerprint, origins, counts and warnings. A run that is stopped
    goes on from what is finished when it is started again.

    Args:
        paths: The input, as for `ph.read`. It may be URLs, or a Dataset without maps, such as the
            rows that cleaning has left.
        out: A folder that all machines share, or a folder in a bucket.
        tokenizer: As for `Dataset.tokenize`. Without it or `chat`, the rows are stored as they are.
        chat: The model of `Dataset.chat`.
        column: As for `Dataset.tokenize`.
        eos: As for `Dataset.tokenize`.
        special_tokens: As for `Dataset.tokenize`.
        version: As for `Dataset.tokenize`. In a job array, a tokenizer of your own needs it, so
            that the parts know that they run the same code.
        chat_options: The options of `Dataset.chat`.
        ray: The address of a Ray cluster, or True for `"auto"`. A program that has called
            `ray.init` keeps its connection, whatever the address. Otherwise one is made for the
            call.
        part: `(i, n)` or `"i/n"` makes this process `i` of `n`, counted from 0. The last to finish
            makes the store.
        overwrite: Replace another store in `out`. One at a URL can't be opened while the new one is
            joined.
        storage_options: fsspec's options, for the input and for `out`. They are sent to the workers
            through Ray. Without them, each node uses its own credentials. Neither is written to the
            store or shown in a message.
        out_options: The same for `out` alone, where it needs others.
        **options: The options of `ph.read`.

    Returns:
        The store's rows, or None from a part that has left the store to another.

    Example:
        ```python
        docs = ph.prepare("corpus/", "shared/tokens", tokenizer="bytes", part=(0, 4))
        ```
    """
    from packhorse.preparing.preparers import PrepareOptions

    prepare_options = PrepareOptions(
        tokenizer, column, eos, version, chat, chat_options or {}, special_tokens
    )
    for name, value in (("storage_options", storage_options), ("out_options", out_options)):
        if not (value is None or isinstance(value, Mapping) or callable(value)):
            raise PipelineError(f"{name} must be a dict, or a function that gives one.")
    access: dict[str, Any] = {
        "storage_options": storage_options if out_options is None else out_options,
        **{name: options[name] for name in ("retries", "timeout") if name in options},
    }

    if tokenizer is None and chat is None and not isinstance(eos, bool | None):
        options["eos"] = eos  # With nothing to tokenize, it is the one that is in the files.

    def read() -> Dataset:
        if not isinstance(paths, Dataset):
            return inputs.read(paths, storage_options=storage_options, **options)
        return _rows_to_prepare(paths, options)

    return run_prepare(
        read, out, prepare_options, ray=ray, part=part, overwrite=overwrite, **access
    )


def _rows_to_prepare(data: Dataset, options: dict[str, Any]) -> Dataset:
    """Return a Dataset's rows as iterating gives them, if any process can read any of them."""
    if unused := [name for name in options if name not in ("retries", "timeout")]:
        raise PipelineError(f"{unused[0]}= is for reading files. Pass it to ph.read() instead.")
    data._check_place("save(path)")
    check_not_random(source := data._as_shown(), "save")
    if source.info.user_code:
        raise PipelineError("ph.prepare does not run maps. Put .cache() or .save(path) after them.")
    return Dataset(Pipeline(source))


def run_prepare(
    read: Callable[[], Dataset],
    out: Any,
    prepare_options: "PrepareOptions",
    *,
    ray: str | bool | None,
    part: tuple[int, int] | str | None,
    overwrite: bool,
    storage_options: StorageOptions = None,
    retries: int = _RETRIES,
    timeout: float = _TIMEOUT,
) -> Dataset | None:
    """Make a store of the dataset that ``read`` opens, once the other arguments are checked."""
    from packhorse.preparing.coordinator import Coordinator, build_locally
    from packhorse.preparing.locations import LocalFolder, UrlPrefix, location_of
    from packhorse.workers.cluster import cluster_at

    prepare_options.check()
    cluster = cluster_at(ray)
    parsed_part, location = _parse_part(part), location_of(out, storage_options, retries, timeout)
    source, preparer = read()._pipeline.source, prepare_options.make_preparer()
    coordinator = Coordinator(source, preparer, location, overwrite, parsed_part)
    alone = cluster is None and parsed_part is None
    if alone and isinstance(location, LocalFolder) and not coordinator.has_pieces:
        is_new = overwrite or not location.names()
        preparer.save_whole(source, location.path, overwrite)
        if is_new:  # Any pieces are of input that has been mended since.
            location.hidden_sibling("pieces").clear()
    else:
        with cluster or contextlib.nullcontext():
            manifest = coordinator.run(build_locally if cluster is None else cluster.run)
        if manifest is None:
            return None
        preparer.report(manifest)
    if isinstance(location, UrlPrefix):
        return inputs.read(
            location.url, storage_options=storage_options, retries=retries, timeout=timeout
        )
    assert isinstance(location, LocalFolder)
    return inputs.read(location.path)


def _parse_part(part: object) -> tuple[int, int] | None:
    """Return ``part=`` as an index and a number of parts, whether it is a pair or text like "0/8"."""
    if part is None:
        return None
    given = part
    if isinstance(part, str) and (found := re.fullmatch(r"(\d{1,9})/(\d{1,9})", part)):
        part = int(found[1]), int(found[2])
    if not isinstance(part, tuple | list) or len(part) != 2:
        raise PipelineError(
            f'part must be an index and a number of parts, as in "0/8", found {show(given)}.'
        )
    index, parts = (
        checks.whole("A part's index", part[0], least=0),
        checks.whole("The number of parts", part[1]),
    )
    if index >= parts:
        raise PipelineError(
            f"Parts are counted from 0, so the last of {parts:,} is {parts - 1}/{parts}, found "
            f"{index}/{parts}. In SLURM, use --array=0-{parts - 1}."
        )
    return index, parts
