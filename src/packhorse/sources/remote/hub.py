"""The files of one split of a dataset on the Hugging Face Hub, all at one commit."""

import fnmatch
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from packhorse.errors import DataError
from packhorse.messages import listing, printable, show
from packhorse.sources.opening import File
from packhorse.sources.remote.client import Remote
from packhorse.sources.remote.listing import remote_file

HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")
_SPLITS = {
    "train": "train|training",
    "validation": "validation|valid|val|dev",
    "test": "test|testing|eval|evaluation",
}


def hub_files(
    url: str,
    remote: Remote,
    choice: tuple[str | None, str | None, str | None],
    is_data: Callable[[str], bool],
) -> list[File]:
    """The files for a split, a config and a revision; or those that the URL's own path names."""
    import huggingface_hub

    (split, config, revision), match = choice, HUB.fullmatch(url)
    assert match is not None
    repository, path = match[1], match[3].rstrip("/")
    revision = revision or (match[2] and unquote(match[2]))

    def request() -> Any:
        options = remote.options
        api = huggingface_hub.HfApi(options.get("endpoint"), options.get("token"))
        return api.dataset_info(
            repository, revision=revision, files_metadata=True, timeout=remote.timeout
        )

    info = remote.patiently(url, request)
    sizes = {each.rfilename: each.size for each in info.siblings or ()}
    if path:
        if config:
            raise DataError(f"{printable(url)} names files itself, so leave out config=.")
        names = _matching(sizes, [path, f"{path}/**"])
    else:
        configs = (info.card_data.to_dict() if info.card_data else {}).get("configs") or []
        splits = _splits(url, list(filter(is_data, sizes)), configs, config)
        names = splits[_chosen(url, "split", split, list(splits))]
    base = f"hf://datasets/{repository}@{info.sha}"
    return [remote_file(f"{base}/{name}", sizes[name], None, remote) for name in names]


def _chosen(url: str, what: str, given: str | None, known: list[str]) -> str:
    if given in known or (given is None and len(known) == 1):
        return given or known[0]
    problem = f"needs {what}=" if given is None else f"has no {what} {show(given)}"
    raise DataError(f"{printable(url)} {problem}. Its {what}s are: {listing(known)}.")


def _splits(
    url: str, names: list[str], configs: list[Any], config: str | None
) -> dict[str, list[str]]:
    """Each split's files: as the dataset's card says, or else by the words in their names."""
    by_name = {each.get("config_name", "default"): each for each in configs} or {"default": {}}
    default = next((k for k, v in by_name.items() if v.get("default") or k == "default"), None)
    chosen = by_name[_chosen(url, "config", config or default, list(by_name))]
    folder = chosen.get("data_dir", "").strip("/")
    folder += "/" * bool(folder)
    declared = chosen.get("data_files")
    if declared is not None:
        if isinstance(declared, str) or not all(isinstance(each, dict) for each in declared):
            declared = [{"split": "train", "path": declared}]
        return {
            each["split"]: _matching(names, [folder + p for p in _several(each["path"])])
            for each in declared
        }
    names = [name for name in names if name.startswith(folder)]
    found = {
        split: list(filter(re.compile(rf"(^|[-._ /0-9])({words})[-._ /0-9]").search, names))
        for split, words in _SPLITS.items()
    }
    return {split: files for split, files in found.items() if files} or {"train": names}


def _several(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _matching(names: Any, patterns: list[str]) -> list[str]:
    """A star stays within a folder, and two do not."""

    def fits(parts: list[str], wanted: list[str]) -> bool:
        if not wanted or not parts:
            return not wanted and not parts
        if wanted[0] == "**":
            return len(wanted) == 1 or fits(parts, wanted[1:]) or fits(parts[1:], wanted)
        return fnmatch.fnmatchcase(parts[0], wanted[0]) and fits(parts[1:], wanted[1:])

    wanted = [pattern.removeprefix("./").split("/") for pattern in patterns]
    return [name for name in names if any(fits(name.split("/"), each) for each in wanted)]
