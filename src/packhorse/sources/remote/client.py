"""Requests that are tried again, and whose answers are checked.

Credentials may be in the options or in a URL, and clients quote both in their errors. So a URL is
named without its user and its query, and no client's error is passed on as it is.
"""

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from packhorse import limits
from packhorse.background import side_by_side
from packhorse.errors import DataError, MissingExtraError, RemoteError, require
from packhorse.hashing import digest
from packhorse.messages import printable
from packhorse.sources.remote.cache import DiskCache

T = TypeVar("T")
REQUEST_BYTES = 8 << 20
FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.25, 20.0
_CLIENTS = {"s3": "s3fs", "s3a": "s3fs", "gs": "gcsfs", "gcs": "gcsfs"}
_CLIENTS |= {"http": "aiohttp", "https": "aiohttp"}
_VERSIONS = ("ETag", "etag", "generation", "Last-Modified", "mtime")
_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_log = logging.getLogger("packhorse")
_jitter = random.SystemRandom()


def is_url(path: str) -> bool:
    """Whether a path names something on another machine."""
    return _URL.match(path) is not None


def public(path: str) -> str:
    """A path, or a URL without its user and its query.

    >>> public("https://me:a secret@host/a b.csv?signature=1")
    'https://host/a b.csv'
    """
    if not is_url(path):
        return path
    # Elsewhere a question mark is a pattern's, unless a name and a value follow it.
    query = r"[?#]" if path.lower().startswith(("http://", "https://")) else r"\?[\w.-]+="
    user = r"(?<=://)(?:[^/?#]*@|[^/:@\[]*:(?!\d*(?:[/?#]|\Z))[^@]*@)"
    return re.split(query, re.sub(user, "", path, count=1))[0]


def version_of(facts: Mapping[str, Any]) -> str:
    """What tells one version of an object from the next, if the server gives anything."""
    return str(next(filter(None, map(facts.get, _VERSIONS)), ""))


class Remote:
    """``options`` are fsspec's, or a function that gives them and is asked again after a refusal."""

    def __init__(
        self,
        options: Mapping[str, Any] | Callable[[], Mapping[str, Any]] | None,
        retries: int,
        timeout: float,
        cache_bytes: int,
    ) -> None:
        self._arguments = options, retries, timeout, cache_bytes
        self._retries = retries
        self.timeout = timeout
        self._cache = DiskCache(cache_bytes) if cache_bytes else None
        self._systems: dict[tuple[str, int], Any] = {}
        self._secrets: set[str] = set()
        self._whole: dict[str, bytes] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, self._arguments

    @property
    def options(self) -> dict[str, Any]:
        """The options as they are now."""
        given = self._arguments[0]
        options = dict(given() if callable(given) else given or {})
        self._secrets.update(text for text in _texts_in(options) if len(text) > 3)
        return options

    def system(self, url: str) -> Any:
        """The file system for a URL."""
        protocol = url.partition("://")[0].lower()
        with self._lock:
            if (key := (protocol, os.getpid())) not in self._systems:
                require(_CLIENTS.get(protocol, "fsspec"), f"Reading {protocol}://")
                options = {"skip_instance_cache": True, **self.options}
                try:
                    self._systems[key] = require("fsspec", "A URL").filesystem(protocol, **options)
                except ImportError as error:
                    raise MissingExtraError(f"Reading {protocol}:// needs more: {error}.") from None
                except (TypeError, ValueError) as error:
                    raise DataError(f"{public(url)} can't be read: {self._said(error)}.") from None
            return self._systems[key]

    def ask(self, url: str, method: str, **options: Any) -> Any:
        """Call a method of the file system on a URL, once."""
        system = self.system(url)
        if system.async_impl:
            options["timeout"] = self.timeout
        return getattr(system, method)(url, **options)

    def patiently(self, url: str, request: Callable[[], T]) -> T:
        """Make a request until it succeeds, its fault is seen to last, or the tries are used up."""
        name, refreshed = printable(public(url)), False
        for attempt in range(self._retries + 1):
            try:
                return request()
            except (DataError, MissingExtraError, RemoteError):
                raise
            except Exception as error:  # Each client has errors of its own.
                fault, cause = _kind_of(error), self._said(error)
            if fault == "absent":
                raise RemoteError(f"{name} does not exist ({cause}). Check the URL.")
            if fault == "refused":
                if refreshed or attempt == self._retries:
                    raise RemoteError(
                        f"{name}: the request was refused ({cause}). Check storage_options=."
                    )
                refreshed = True
                self._systems.clear()  # A token may have expired.
            elif attempt < self._retries:
                wait = min(FIRST_WAIT_SECONDS * 2**attempt, _LONGEST_WAIT_SECONDS)
                _log.info("%s: %s; trying again", name, cause)
                time.sleep(wait * _jitter.uniform(0.5, 1))
        raise RemoteError(
            f"{name} can't be read: {cause}, in each of {self._retries + 1} tries. Resume when the "
            "server is back, or raise retries= or timeout=."
        )

    def _said(self, error: BaseException) -> str:
        *_, cause = _causes(error)
        if (status := _status(error)) is not None:
            return f"status {status}"
        text = re.sub(r"(?s)\w+://.*", "...", str(cause if str(cause) else error))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "...")
        text = re.sub(r"(?s)\?\S*=.*", "", text)
        return printable(f"{type(cause).__name__}: {text}")[:200].rstrip(":. ")

    def facts(self, url: str) -> dict[str, Any]:
        """What the server says of an object now."""

        def request() -> dict[str, Any]:
            system = self.system(url)
            fresh = {"refresh": True} if "s3" in system.protocol else {}
            if not fresh:
                system.invalidate_cache()
            return dict(self.ask(url, "info", **fresh))

        return self.patiently(url, request)

    def fetch(self, url: str, size: int, version: str | None, start: int, stop: int) -> bytes:
        """Some bytes of an object that was found with this size and version. None never changes."""
        stop = min(stop, size)
        if start >= stop:
            return b""
        if (whole := self._whole.get(url)) is not None:
            return whole[start:stop]
        cache, key = self._cache if version != "" else None, digest(url, size, version, start, stop)
        if cache is not None and (data := cache.get(key)) is not None:
            return data

        def some(begin: int) -> bytes:
            end = min(begin + REQUEST_BYTES, stop)
            return self.patiently(url, lambda: self._range(url, size, version, begin, end))

        data = b"".join(side_by_side(some, range(start, stop, REQUEST_BYTES), 4))
        # Afterwards, so that no byte of a newer version can have been taken for this one's.
        self.check_unchanged(url, size, version)
        if cache is not None:
            cache.put(key, data)
        return data

    def _range(self, url: str, size: int, version: str | None, start: int, stop: int) -> bytes:
        def check_whole(length: int | None) -> None:
            limit = limits.DOWNLOAD_BYTES
            if length == size > max(stop - start, limit.value):
                raise RemoteError(
                    f"{printable(public(url))}: the server sends only whole files, and one may then "
                    f"have at most {limit}. Download it first. {limit.remedy}"
                )

        async def check_headers(
            response: Any,
        ) -> None:  # aiohttp calls it before it reads the body.
            check_whole(response.content_length)

        early = {"raise_for_status": check_headers} if url.lower().startswith("http") else {}
        try:
            data: bytes = self.ask(url, "cat_file", start=start, end=stop, **early)
        except Exception as error:
            if _kind_of(error) == "refused" and _status(error) not in (401, 403):
                self.check_unchanged(url, size, version)  # It may have become shorter.
            raise
        if len(data) == size > stop - start:  # The server does not take ranges.
            check_whole(size)
            self._whole = dict([*list(self._whole.items())[-15:], (url, data)])
            return data[start:stop]
        if len(data) != stop - start:
            self.check_unchanged(url, size, version)
            raise OSError(f"it gave {len(data):,} bytes of {stop - start:,}")
        return data

    def check_unchanged(self, url: str, size: int, version: str | None) -> None:
        """Refuse an object that is no longer as it was found."""
        if version is None:
            return
        facts = self.facts(url)
        if (facts.get("size"), version_of(facts)) != (size, version):
            raise RemoteError(
                f"{printable(public(url))} has changed during the run, so its rows can't be told "
                "from those that were planned. Put the old version back, or begin again."
            )


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)


def _causes(error: BaseException) -> Iterator[BaseException]:
    yield error
    if error.__cause__ is not None:
        yield from _causes(error.__cause__)


def _status(error: BaseException) -> int | None:
    """The HTTP status behind an error of aiohttp, botocore, gcsfs or the Hub's client."""
    for cause in _causes(error):
        response = getattr(cause, "response", None)
        details = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        for status in (
            getattr(cause, "status", None),
            getattr(cause, "code", None) if not hasattr(cause, "status") else None,
            getattr(response, "status_code", None),
            details.get("HTTPStatusCode"),
        ):
            if isinstance(status, int) and status >= 400:
                return status
    return None


def _kind_of(error: BaseException) -> str:
    """Whether a fault is that the object is "absent", that it is "refused", or may be "passing"."""
    status = _status(error)
    *_, cause = _causes(error)
    if status == 404 or (status is None and isinstance(cause, FileNotFoundError)):
        return "absent"
    if status is not None:
        return "passing" if status >= 500 or status in (408, 429) else "refused"
    unknown = isinstance(cause, PermissionError) or "Credentials" in type(cause).__name__
    return "refused" if unknown or type(cause) in (TypeError, ValueError) else "passing"
