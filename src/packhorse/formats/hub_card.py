"""Reading a dataset's card on the Hub: its configs, their splits' files, and how to parse those."""

import glob
import posixpath
import re
from collections.abc import Iterable
from typing import Any

import msgspec

from packhorse.errors import DataError
from packhorse.formats.splits import Splits, splits_of
from packhorse.io.remote.fsspec_internals import glob_pattern
from packhorse.messages import listing, printable, show

_NO_DATA = ("config.json", "dataset_info.json", "dataset_dict.json", "dummy_data.zip")
_OPTION_OF = {
    "sep": "delimiter",
    "delimiter": "delimiter",
    "quotechar": "quote",
    "decimal": "decimal",
    "encoding": "encoding",
    "na_values": "missing",
    "usecols": "columns",
    "columns": "columns",
    "sample_by": "rows",
}
_NOT_APPLIED = """field filters nrows skipfooter index_col thousands comment escapechar lineterminator
    dialect converters true_values false_values skipinitialspace keep_linebreaks drop_labels
    drop_metadata metadata_filenames"""
"""The settings of ``datasets``' readers that change rows or values, and that no option stands for."""


class _SplitFiles(msgspec.Struct):
    split: str | int
    path: str | list[str]


class _Config(msgspec.Struct):
    config_name: str | int | float = "default"
    default: bool | None = None
    data_dir: str | None = None
    data_files: str | list[str | _SplitFiles] | None = None


def read(
    url: str, card: dict[str, Any], config: str | None, names: list[str]
) -> tuple[Splits, dict[str, Any]]:
    """Return the splits of a config, and the options of ``ph.read`` that its settings stand for."""
    settings = card.get("configs") or [{}]
    try:
        configs = msgspec.convert(settings, list[_Config])
    except msgspec.ValidationError as error:
        raise refusal(url, f"has configs that can't be read ({printable(str(error))})") from None
    known = [str(each.config_name) for each in configs]
    usual = [n for n, c in zip(known, configs, strict=True) if c.default or n == "default"] or known
    if (name := config or (usual[0] if len(usual) == 1 else None)) not in known:
        problem = "needs config=" if config is None else f"has no config {show(config)}"
        raise DataError(f"{printable(url)} {problem}. Its configs are: {listing(known)}.")
    number = known.index(name)
    splits, options = _splits(url, configs[number], names), _options(url, settings[number])
    return splits, options | _feature_options(card, settings[number], name)


def refusal(url: str, problem: str) -> DataError:
    """Return the error for a card that can't be followed."""
    return DataError(
        f"{printable(url)}: the card {problem}. To read files as they are, name them in the path, "
        'as in "hf://datasets/owner/name/data/train*", and leave out config=.'
    )


def matching(names: Iterable[str], patterns: list[str]) -> list[str]:
    """Return the names that fit each pattern in turn. A star stays within a folder, and two do not."""
    found: list[str] = []
    for pattern in patterns:
        # Cards that are older than fsspec's present rule have "**.csv" for "**/*.csv".
        pattern = re.sub(r"\*{2,}(?=[^/*])", "**/*", posixpath.normpath(pattern))
        pattern = re.sub(r"(?<=[^/])\*\*", "*/**", pattern)
        found += filter(glob_pattern(pattern).match, names)
    return list(dict.fromkeys(found))


def _splits(url: str, config: _Config, names: list[str]) -> Splits:
    """Return the files of each split of a config, among a repository's ``names``."""
    folder = posixpath.normpath(config.data_dir or "").strip("/") + "/"
    folder = folder.removeprefix("./").lstrip("/")
    saved = {posixpath.dirname(name) for name in names if name.endswith("state.json")}

    def files(pattern: str) -> list[str]:
        # What save_to_disk has written keeps its notes, by which it is known.
        found = [
            name
            for name in matching(names, [glob.escape(folder) + pattern])
            for above, basename in [posixpath.split(name)]
            if basename not in _NO_DATA or basename == posixpath.basename(pattern) or above in saved
            if f"/{above}".count("/__") <= f"/{folder}{pattern}".count("/__")
        ]
        if not found and not glob.has_magic(pattern):
            raise refusal(url, f"names {show(folder + pattern)}, and there is no such file")
        return found

    if (declared := config.data_files) is None:
        found = splits_of([name[len(folder) :] for name in files("**")])
        return {split: [folder + name for name in some] for split, some in found.items()}
    splits: Splits = {}
    for each in [declared] if isinstance(declared, str) else declared:
        split, path = ("train", each) if isinstance(each, str) else (str(each.split), each.path)
        more = [name for one in ([path] if isinstance(path, str) else path) for name in files(one)]
        splits[split] = list(dict.fromkeys(splits.get(split, []) + more))
    return splits or {"train": []}


def _options(url: str, settings: dict[str, Any]) -> dict[str, Any]:
    """Translate a config's settings into options of ``ph.read``, and refuse those that have none."""
    options = {ours: settings[key] for key, ours in _OPTION_OF.items() if settings.get(key)}
    refused = [
        key for key in _NOT_APPLIED.split() if settings.get(key) not in (None, False, "", [])
    ]
    # Column 0 equals False, so the test above lets it through.
    if (index := settings.get("index_col")) is not False and index == 0:
        refused.append("index_col")
    if settings.get("doublequote") is False:
        refused.append("doublequote")
    if options.get("rows") == "document":
        options["rows"] = "file"
    if settings.get("quoting") == 3:  # It is csv.QUOTE_NONE.
        options["quote"] = None
    if not all(isinstance(column, str) for column in options.get("columns", ())):
        refused.append("usecols")
    names = settings.get("names") or settings.get("column_names")
    header, above = settings.get("header", "infer"), settings.get("skiprows") or 0
    if header == "infer" and (names or above):
        header = None if names else 0
    if header is None and not above:
        options["header"] = names or False
    elif type(header) is int and type(above) is int and not names:
        options["header"] = header + above or True
    elif header != "infer":
        refused.append("skiprows" if above else "header")
    if refused:
        raise refusal(url, f"sets {listing(refused)}, which no option of ph.read() stands for")
    return options


def _feature_options(card: dict[str, Any], settings: dict[str, Any], config: str) -> dict[str, Any]:
    """Return the options that a card's features imply: the columns of text, and the classes' order."""
    infos = card.get("dataset_info")
    features = settings.get("features")
    for info in infos if isinstance(infos, list) else [infos]:
        if isinstance(info, dict) and str(info.get("config_name", "default")) == config:
            features = features or info.get("features")
    listed = [f for f in features if isinstance(f, dict)] if isinstance(features, list) else []
    kinds = {str(each.get("name")): each.get("dtype") for each in listed}
    options: dict[str, Any] = {}
    if texts := [name for name, kind in kinds.items() if kind in ("string", "large_string")]:
        options["types"] = dict.fromkeys(texts, "string")
    match kinds.get("label"):
        case {"class_label": {"names": list(names)}}:
            options["classes"] = list(map(str, names))
        case {"class_label": {"names": dict(by_id)}}:
            ids = sorted(by_id, key=lambda id: (len(str(id)), str(id)))
            options["classes"] = [str(by_id[id]) for id in ids]
    return options
