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
from functools import partial
from typing import Any, TypeVar

from packhorse import limits
from packhorse.errors import DataError, MissingExtraError, RemoteError, require
from packhorse.io.remote.cache import DiskCache, FirstBytes
from packhorse.io.remote.faults import causes_of, kind_of, requested_wait, status_of
from packhorse.io.remote.fsspec_internals import try_once
from packhorse.io.remote.web import (
    HUB_FILE_AT_COMMIT,
    HttpResponse,
    hub_file,
    is_web,
    range_headers,
    web_info,
    web_request,
)
from packhorse.messages import printable
from packhorse.util.background import side_by_side
from packhorse.util.hashing import digest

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


def public_name(path: str) -> str:
    """A path, or a URL without its user and its query.

    >>> public_name("https://me:a secret@host/a b.csv?signature=1")
    'https://host/a b.csv'
    """
    if not is_url(path):
        return path
    # Elsewhere a question mark is a pattern's, unless a name and a value follow it.
    query = r"[?#]" if is_web(path) else r"\?[\w.-]+="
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
        self._systems: dict[tuple[str, bool, int], Any] = {}
        self._secrets: set[str] = set()
        self._whole: dict[str, bytes] = {}
        self._coded: set[str] = set()
        self._first = FirstBytes()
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

    def filesystem(self, url: str, *, writing: bool = False) -> Any:
        """The file system for a URL. One for ``writing`` keeps its client's own limits and retries."""
        protocol = url.partition("://")[0].lower()
        with self._lock:
            if (key := (protocol, writing, os.getpid())) not in self._systems:
                client = require(_CLIENTS.get(protocol, "fsspec"), f"Reading {protocol}://")
                options = {"skip_instance_cache": True, **self.options}
                if not writing:
                    options |= _stall_limits(client, options, self.timeout)
                try:
                    self._systems[key] = require("fsspec", "A URL").filesystem(protocol, **options)
                except ImportError as error:
                    raise MissingExtraError(f"Reading {protocol}:// needs more: {error}.") from None
                except (TypeError, ValueError) as error:
                    raise DataError(
                        f"{public_name(url)} can't be read: {self._describe(error)}."
                    ) from None
                if client.__name__ == "s3fs" and not writing:
                    try_once(self._systems[key])  # Its tries would multiply with ours.
            return self._systems[key]

    def call(self, url: str, method: str, **options: Any) -> Any:
        """Call a method of the file system on a URL, once."""
        if method == "cat_file" and not options and HUB_FILE_AT_COMMIT.fullmatch(url):
            return hub_file(self.options, self.timeout, url).body
        system, protocol = self.filesystem(url), url.partition("://")[0].lower()
        if system.async_impl and _CLIENTS.get(protocol) not in ("s3fs", "aiohttp"):
            options["timeout"] = self.timeout  # This limits the whole request.
        if protocol == "hf" and method == "cat_file":
            options["cache_type"] = "none"
        return getattr(system, method)(url, **options)

    def with_retries(self, url: str, request: Callable[[], T]) -> T:
        """Make a request until it succeeds, its fault is seen to last, or the tries are used up."""
        name, refreshed = printable(public_name(url)), False
        for attempt in range(self._retries + 1):
            try:
                return request()
            except (DataError, MissingExtraError, RemoteError):
                raise
            except Exception as error:  # Each client has errors of its own.
                fault, cause, asked = (
                    kind_of(error),
                    self._describe(error),
                    requested_wait(error) or 0,
                )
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
                if asked > (limit := limits.RETRY_SECONDS).value:
                    raise RemoteError(
                        f"{name}: the server asks for a wait of {asked:,.0f} seconds ({cause}), and "
                        f"may ask for at most {limit}. Resume later. {limit.remedy}"
                    )
                wait = asked + wait * _jitter.uniform(0.5, 1)
                _log.info("%s: %s; trying again in %.1f s", name, cause, wait)
                time.sleep(wait)
        raise RemoteError(
            f"{name} can't be read: {cause}, in each of {self._retries + 1} tries. Resume when the "
            "server is back, or raise retries= or timeout=."
        )

    def _describe(self, error: BaseException) -> str:
        *_, cause = causes_of(error)
        if (status := status_of(error)) is not None:
            return f"status {status}"
        text = re.sub(r"(?s)\w+://.*", "...", str(cause if str(cause) else error))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "...")
        text = re.sub(r"(?s)\?\S*=.*", "", text)
        return printable(f"{type(cause).__name__}: {text}")[:200].rstrip(":. ")

    def info(self, url: str) -> dict[str, Any]:
        """What the server says of an object now."""

        def request() -> dict[str, Any]:
            system = self.filesystem(url)
            if is_web(url):
                return web_info(system, url)
            fresh = {"refresh": True} if "s3" in system.protocol else {}
            if not fresh:
                system.invalidate_cache()
            return dict(self.call(url, "info", **fresh))

        return self.with_retries(url, request)

    def fetch(
        self,
        url: str,
        size: int,
        version: str | None,
        start: int,
        stop: int,
        *,
        coded: bool = False,
        keep: bool = False,
    ) -> bytes:
        """Some bytes of an object that was found with this size and version. None never changes.

        A ``coded`` object is stored with a Content-Encoding, and its size counts the encoded bytes.
        The first bytes from the Hub stay in memory for a while, and with ``keep`` many more of them.
        """
        stop = min(stop, size)
        if start >= stop:
            return b""
        if (whole := self._whole.get(url)) is not None:
            return whole[start:stop]
        if coded:
            self._coded.add(url)
        cache, key = self._cache if version != "" else None, digest(url, size, version, start, stop)
        if cache is not None and (data := cache.get(key)) is not None:
            return data

        def some(begin: int) -> bytes:
            end, pieces = min(begin + REQUEST_BYTES, stop), []
            while begin < end:  # A server may send a shorter range, if it says so.
                request = partial(self._range, url, size, version, begin, end)
                pieces.append(self.with_retries(url, request))
                begin += len(pieces[-1])
            return b"".join(pieces)

        def checked() -> bytes:
            data = b"".join(side_by_side(some, range(start, stop, REQUEST_BYTES), 4))
            # Afterwards, so that no byte of a newer version can have been taken for this one's.
            self.check_unchanged(url, size, version)
            return data

        data = (
            self._first.get(key, checked, keep) if HUB_FILE_AT_COMMIT.fullmatch(url) else checked()
        )
        if cache is not None:
            cache.put(key, data)
        return data

    def _range(self, url: str, size: int, version: str | None, start: int, stop: int) -> bytes:
        """The bytes from ``start`` on, up to ``stop`` or to where the server says that they end."""
        limit, coded = limits.DOWNLOAD_BYTES, url in self._coded
        most = max(stop - start, limit.value)

        def check_length(length: int) -> None:
            if length > most:
                raise RemoteError(
                    f"{printable(public_name(url))}: the server sends only whole files, and one may "
                    f"then have at most {limit}. Download it first. {limit.remedy}"
                )

        headers = range_headers(start, stop)
        try:
            if is_web(url):
                answer = web_request(
                    self.filesystem(url), "GET", url, headers, check_length, not coded
                )
            elif HUB_FILE_AT_COMMIT.fullmatch(url):
                answer = hub_file(self.options, self.timeout, url, **headers)
            else:
                answer = HttpResponse(206, {}, self.call(url, "cat_file", start=start, end=stop))
        except Exception as error:
            if kind_of(error) == "refused" and status_of(error) not in (401, 403):
                self.check_unchanged(url, size, version)  # It may have become shorter.
            raise
        data = answer.body
        if fault := _fault_in(answer, size, version, start, stop, coded):
            self.check_unchanged(url, size, version)
            raise OSError(fault)
        if len(data) > stop - start:  # The server does not take ranges.
            check_length(size)
            self._whole = dict([*list(self._whole.items())[-15:], (url, data)])
            return data[start:stop]
        return data

    def check_unchanged(self, url: str, size: int, version: str | None) -> None:
        """Refuse an object that is no longer as it was found."""
        if version is None:
            return
        facts = self.info(url)
        if (facts.get("size"), version_of(facts)) != (size, version):
            raise RemoteError(
                f"{printable(public_name(url))} has changed during the run, so its rows can't be told "
                "from those that were planned. Put the old version back, or begin again."
            )


def _fault_in(
    answer: HttpResponse, size: int, version: str | None, start: int, stop: int, coded: bool
) -> str | None:
    """Why an answer is not the range that was asked for, its beginning, or the whole object."""
    length = len(answer.body)
    first, last = answer.span or ((0, size) if length == size else (start, stop))
    if length != last - first or not length:
        return f"it gave {length:,} bytes of {last - first:,}"
    if (first, last) != (0, size) and (first != start or last > stop):
        return f"it gave the bytes from {first:,} to {last:,} for those from {start:,} to {stop:,}"
    if coded != bool(answer.coding):  # The length and the tag are then another encoding's.
        return "it gave another encoding of the file" if coded else None
    tag = answer.headers.get("ETag", "").removeprefix("W/")
    tagged = tag.startswith('"') and (version or "").endswith('"')
    if (answer.span and answer.size not in (None, size)) or (
        tagged and tag != str(version).removeprefix("W/")
    ):
        return "it gave another version of the file"
    return None


def _stall_limits(client: Any, options: dict[str, Any], seconds: float) -> dict[str, Any]:
    """The options with which a client gives up when nothing has arrived for so long."""
    if client.__name__ == "aiohttp":
        stall = client.ClientTimeout(total=None, sock_connect=seconds, sock_read=seconds)
        return {"client_kwargs": {"timeout": stall, **(options.get("client_kwargs") or {})}}
    if client.__name__ == "s3fs":
        once = {"total_max_attempts": 1}
        ours = {"connect_timeout": seconds, "read_timeout": seconds, "retries": once}
        return {"config_kwargs": ours | (options.get("config_kwargs") or {})}
    return {}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield from (value, *value.split())
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts_in(item)
