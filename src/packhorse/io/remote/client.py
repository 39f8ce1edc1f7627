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
    """Return whether a path names something on another machine."""
    return _URL.match(path) is not None


def public_name(path: str) -> str:
    """Return a URL without its user and its query, so that it can be shown. A path stays as it is.

    >>> public_name("https://me:a secret@host/a b.csv?signature=1")
    'https://host/a b.csv'
    """
    if not is_url(path):
        return path
    # Elsewhere a question mark is a pattern's, unless a name and a value follow it.
    query = r"[?#]" if is_web(path) else r"\?[\w.-]+="
    user = r"(?<=://)(?:[^/?#]*@|[^/:@\[]*:(?!\d*(?:[/?#]|\Z))[^@]*@)"
    return re.split(query, re.sub(user, "", path, count=1))[0]


def version_of(info: Mapping[str, Any]) -> str:
    """Return what tells one version of an object from the next, or "" if the server gives nothing."""
    return str(next(filter(None, map(info.get, _VERSIONS)), ""))


class Remote:
    """A client for remote files, which tries requests again and keeps credentials out of errors.

    ``options`` are fsspec's, or a function that gives them and is called again after a refusal.
    """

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
        self._whole_objects: dict[str, bytes] = {}
        self._content_encoded: set[str] = set()
        self._first_bytes = FirstBytes()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Remote, self._arguments

    @property
    def options(self) -> dict[str, Any]:
        """The options for fsspec as they are now. Their texts are noted, to be hidden in errors."""
        given = self._arguments[0]
        options = dict(given() if callable(given) else given or {})
        self._secrets.update(text for text in _texts_in(options) if len(text) > 3)
        return options

    def filesystem(self, url: str, *, writing: bool = False) -> Any:
        """Return fsspec's file system for a URL. One for ``writing`` keeps its limits and retries."""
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
                fault, cause = kind_of(error), self._describe(error)
                requested = requested_wait(error) or 0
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
                if requested > (limit := limits.RETRY_SECONDS).value:
                    raise RemoteError(
                        f"{name}: the server asks for a wait of {requested:,.0f} seconds ({cause}), "
                        f"and may ask for at most {limit}. Resume later. {limit.remedy}"
                    )
                wait = requested + wait * _jitter.uniform(0.5, 1)
                _log.info("%s: %s; trying again in %.1f s", name, cause, wait)
                time.sleep(wait)
        raise RemoteError(
            f"{name} can't be read: {cause}, in each of {self._retries + 1} tries. Resume when the "
            "server is back, or raise retries= or timeout=."
        )

    def _describe(self, error: BaseException) -> str:
        """Describe a client's error briefly, without any URL or secret."""
        *_, cause = causes_of(error)
        if (status := status_of(error)) is not None:
            return f"status {status}"
        text = re.sub(r"(?s)\w+://.*", "...", str(cause if str(cause) else error))
        for secret in sorted(self._secrets, key=len, reverse=True):
            text = text.replace(secret, "...")
        text = re.sub(r"(?s)\?\S*=.*", "", text)
        return printable(f"{type(cause).__name__}: {text}")[:200].rstrip(":. ")

    def info(self, url: str) -> dict[str, Any]:
        """Ask the server what an object is now: its type, its size and its version."""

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
        content_encoded: bool = False,
        keep: bool = False,
    ) -> bytes:
        """Download a range of an object that was found with this size and version.

        A version of None never changes. The size of a ``content_encoded`` object counts its encoded
        bytes. The first bytes from the Hub stay in memory for a while, and with ``keep`` many more of
        them.
        """
        stop = min(stop, size)
        if start >= stop:
            return b""
        if (whole := self._whole_objects.get(url)) is not None:
            return whole[start:stop]
        if content_encoded:
            self._content_encoded.add(url)
        cache, key = self._cache if version != "" else None, digest(url, size, version, start, stop)
        if cache is not None and (data := cache.get(key)) is not None:
            return data

        def fetch_range(begin: int) -> bytes:
            end, pieces = min(begin + REQUEST_BYTES, stop), []
            while begin < end:  # A server may send a shorter range, if it says so.
                request = partial(self._range, url, size, version, begin, end)
                pieces.append(self.with_retries(url, request))
                begin += len(pieces[-1])
            return b"".join(pieces)

        def fetch_checked() -> bytes:
            data = b"".join(side_by_side(fetch_range, range(start, stop, REQUEST_BYTES), 4))
            # Afterwards, so that no byte of a newer version can have been taken for this one's.
            self.check_unchanged(url, size, version)
            return data

        from_hub = HUB_FILE_AT_COMMIT.fullmatch(url)
        data = self._first_bytes.get(key, fetch_checked, keep) if from_hub else fetch_checked()
        if cache is not None:
            cache.put(key, data)
        return data

    def _range(self, url: str, size: int, version: str | None, start: int, stop: int) -> bytes:
        """Request the bytes from ``start`` up to ``stop``, or to where the server ends them."""
        limit, content_encoded = limits.DOWNLOAD_BYTES, url in self._content_encoded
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
                response = web_request(
                    self.filesystem(url), "GET", url, headers, check_length, not content_encoded
                )
            elif HUB_FILE_AT_COMMIT.fullmatch(url):
                response = hub_file(self.options, self.timeout, url, **headers)
            else:
                response = HttpResponse(206, {}, self.call(url, "cat_file", start=start, end=stop))
        except Exception as error:
            if kind_of(error) == "refused" and status_of(error) not in (401, 403):
                self.check_unchanged(url, size, version)  # It may have become shorter.
            raise
        data = response.body
        if fault := _fault_in(response, size, version, start, stop, content_encoded):
            self.check_unchanged(url, size, version)
            raise OSError(fault)
        if len(data) > stop - start:  # The server does not take ranges.
            check_length(size)
            self._whole_objects = dict([*list(self._whole_objects.items())[-15:], (url, data)])
            return data[start:stop]
        return data

    def check_unchanged(self, url: str, size: int, version: str | None) -> None:
        """Refuse an object that is no longer as it was found."""
        if version is None:
            return
        info = self.info(url)
        if (info.get("size"), version_of(info)) != (size, version):
            raise RemoteError(
                f"{printable(public_name(url))} has changed during the run, so its rows can't be told "
                "from those that were planned. Put the old version back, or begin again."
            )


def _fault_in(
    response: HttpResponse,
    size: int,
    version: str | None,
    start: int,
    stop: int,
    content_encoded: bool,
) -> str | None:
    """Say what is wrong with a response, unless it is the wanted range, its start, or the whole."""
    length = len(response.body)
    first, last = response.span or ((0, size) if length == size else (start, stop))
    if length != last - first or not length:
        return f"it gave {length:,} bytes of {last - first:,}"
    if (first, last) != (0, size) and (first != start or last > stop):
        return f"it gave the bytes from {first:,} to {last:,} for those from {start:,} to {stop:,}"
    if content_encoded != bool(response.coding):  # Its length and tag are another encoding's.
        return "it gave another encoding of the file" if content_encoded else None
    tag = response.headers.get("ETag", "").removeprefix("W/")
    tagged = tag.startswith('"') and (version or "").endswith('"')
    resized = response.span and response.size not in (None, size)
    if resized or (tagged and tag != str(version).removeprefix("W/")):
        return "it gave another version of the file"
    return None


def _stall_limits(client: Any, options: dict[str, Any], seconds: float) -> dict[str, Any]:
    """Return the options with which a client gives up when nothing has arrived for so long."""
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
