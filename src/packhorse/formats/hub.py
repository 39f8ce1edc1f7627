"""The files of datasets on the Hugging Face Hub, each dataset at one commit."""

import functools
import json
import re
import threading
from dataclasses import replace
from typing import Any
from urllib.parse import quote, unquote

from packhorse.errors import DataError
from packhorse.formats import hub_card
from packhorse.formats.discover import is_data, metadata_above
from packhorse.formats.splits import files_of
from packhorse.io.file import File
from packhorse.io.remote.client import Remote
from packhorse.io.remote.listing import remote_file
from packhorse.io.remote.web import hub_request
from packhorse.messages import printable, show

HUB = re.compile(r"hf://datasets/([^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?/?(.*)")
_SETTINGS = ".huggingface.yaml"


class Hub:
    """The lister of Hub URLs for one call of ``ph.read``, which gives each dataset just one commit.

    ``choice`` is the split, the config and the revision that the user has named.
    """

    def __init__(self, remote: Remote, choice: tuple[str | None, str | None, str | None]) -> None:
        self._remote = remote
        self._split, self._config, self._revision = choice
        self._page = functools.cache(self._fetch_page)
        self._lock = threading.Lock()

    def files(self, url: str) -> list[File]:
        """Return the files of the chosen split and config, or those that the URL's own path names."""
        match = HUB.fullmatch(url)
        assert match is not None
        repository, in_url, path = match[1], match[2] and unquote(match[2]), match[3].rstrip("/")
        if in_url and self._revision not in (None, in_url):
            raise DataError(
                f"{printable(url)} names another revision than revision=. Leave one out."
            )
        if path and self._config:
            raise DataError(f"{printable(url)} names files itself, so leave out config=.")
        api = f"api/datasets/{repository}"
        revision = quote(self._revision or in_url or "main", safe="")
        above = quote(re.split(r"[*?[]", path)[0].rpartition("/")[0], safe="")
        record = f"{api}/revision/{revision}?expand=sha&expand=cardData"
        with self._lock:
            info, _ = self._page(repository, record)
            sizes = self._sizes(repository, f"{api}/tree/{info['sha']}/{above}".rstrip("/"))
        base = f"hf://datasets/{repository}@{info['sha']}"
        files = {
            name: remote_file(f"{base}/{name}", sizes[name], None, self._remote) for name in sizes
        }
        if path:
            names = [path] if path in files else hub_card.matching(files, [path, f"{path}/**"])
            return [files[name] for name in sorted(names, key=lambda name: name.split("/"))]
        data = (info.get("cardData") or {}) | self._settings(files.get(_SETTINGS))
        if (script := f"{repository.partition('/')[2]}.py") in files and not data.get("configs"):
            raise DataError(
                f"{printable(url)}: its rows are made by the script {show(script)}, which is not run. "
                f'Name its files in the path, as in "{printable(url)}/data/train*".'
            )
        splits, stated = hub_card.read(url, data, self._config, list(filter(is_data, files)))
        names = files_of(url, splits, self._split)
        names += [] if data.get("configs") else metadata_above(list(files), names)
        return [replace(files[name], stated=stated) for name in names]

    def _fetch_page(self, repository: str, path: str) -> tuple[Any, str | None]:
        """Fetch an answer of the API, and the link to its next page."""

        def request() -> tuple[Any, str | None]:
            response = hub_request(self._remote.options, self._remote.timeout, path)
            return json.loads(response.content), response.links.get("next", {}).get("url")

        return self._remote.with_retries(f"hf://datasets/{repository}", request)

    def _sizes(self, repository: str, tree: str) -> dict[str, int]:
        """List all files below a folder with their sizes. A dataset's record cuts long lists short."""
        sizes: dict[str, int] = {}
        link: str | None = f"{tree}?recursive=true"
        while link is not None:
            entries, link = self._page(repository, link)
            sizes |= {each["path"]: each["size"] for each in entries if each["type"] == "file"}
        return {name: sizes[name] for name in sorted(sizes, key=lambda name: name.split("/"))}

    def _settings(self, file: File | None) -> dict[str, Any]:
        """Read the settings that a repository keeps in a file of their own, which override the card."""
        import yaml  # type: ignore[import-untyped]

        if file is None:
            return {}
        try:
            return dict(
                yaml.safe_load(self._remote.fetch(file.url, file.size, None, 0, file.size)) or {}
            )
        except (yaml.YAMLError, TypeError, ValueError):
            raise hub_card.refusal(file.name, "is no mapping in YAML") from None
