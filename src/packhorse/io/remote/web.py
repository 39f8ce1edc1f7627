"""Requests over HTTP, to a web server or to the Hub, whose answers keep their headers.

fsspec returns only an answer's bytes, and limits the time of a whole request, not of a stall.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from packhorse.io.remote.faults import requested_wait
from packhorse.io.remote.fsspec_internals import http_request

HUB_FILE_AT_COMMIT = re.compile(r"hf://(datasets/[^/@]+/[^/@]+)@([0-9a-f]{40})/(.+)", re.DOTALL)
_RANGE = re.compile(r"bytes[ =](\d+)-(\d+)/(\d+|\*)")


@dataclass(frozen=True)
class HttpResponse:
    """What a server has sent. ``url`` is where any redirects have led."""

    status: int
    headers: Mapping[str, str]
    body: bytes = b""
    url: str = ""

    @property
    def span(self) -> tuple[int, int] | None:
        """The start and the stop of the body within the object, if the headers give them."""
        match = _RANGE.fullmatch(self.headers.get("Content-Range", ""))
        return (int(match[1]), int(match[2]) + 1) if match else None

    @property
    def size(self) -> int | None:
        """The length of the whole object, if the headers give it."""
        whole = self.headers.get("Content-Length", "") if self.status == 200 else ""
        text = self.headers.get("Content-Range", whole).rpartition("/")[2]
        return int(text) if text.isdecimal() else None

    @property
    def coding(self) -> str:
        """The compression that the body has on top of the file's own format, or ""."""
        return self.headers.get("Content-Encoding", "").lower().replace("identity", "")


def is_web(url: str) -> bool:
    """Return whether a URL is one of HTTP or HTTPS."""
    return url.lower().startswith(("http://", "https://"))


def range_headers(start: int, stop: int) -> dict[str, str]:
    """Return the headers that ask for a range of bytes.

    A range counts the bytes of whatever encoding the server chooses, so it is given no choice.
    """
    return {"Accept-Encoding": "identity", "Range": f"bytes={start}-{stop - 1}"}


def web_request(
    system: Any,
    method: str,
    url: str,
    headers: dict[str, str],
    check_length: Callable[[int], None] | None = None,
    decode: bool = False,
) -> HttpResponse:
    """Make a request in the session of fsspec's file system.

    The body is read only with ``check_length``, which is told its length as soon as that is known.
    """

    async def read(response: Any) -> HttpResponse:
        chunks, length = [], 0
        if response.status != 416 or check_length is not None:  # An empty file has no range.
            response.raise_for_status()
        if response.status not in (200, 203, 206, 416):
            raise OSError(f"it answered with the status {response.status}, and no file")
        if check_length is not None:
            check_length(response.content_length or 0)
            async for chunk in response.content.iter_any():
                chunks.append(chunk)
                check_length(length := length + len(chunk))
        status = 200 if response.status == 203 else response.status
        return HttpResponse(status, response.headers, b"".join(chunks), str(response.url))

    return http_request(system, method, url, headers, read, auto_decompress=decode)


def web_info(system: Any, url: str) -> dict[str, Any]:
    """Ask a web server about a file, and return the answer in the form of fsspec's ``info``."""
    try:
        answer = web_request(system, "HEAD", url, {"Accept-Encoding": "identity"})
    except Exception as error:  # A signed URL, for one, allows only GET.
        if requested_wait(error) is not None:
            raise
        answer = None
    if answer is None or answer.size is None:
        answer = web_request(system, "GET", url, range_headers(0, 1))
    versions = {name: answer.headers.get(name) for name in ("ETag", "Last-Modified")}
    return {"type": "file", "size": answer.size, "answer": answer, **versions}


def hub_request(options: Mapping[str, Any], timeout: float, path: str, **more: str) -> Any:
    """Get a path on the Hub, or a link that it has given, with the Hub's own client."""
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    endpoint = (options.get("endpoint") or constants.ENDPOINT).rstrip("/")
    headers = build_hf_headers(token=options.get("token")) | more
    url = path if is_web(path) else f"{endpoint}/{path}"
    response = get_session().get(url, headers=headers, timeout=timeout)
    hf_raise_for_status(response)
    return response


def hub_file(options: Mapping[str, Any], timeout: float, url: str, **more: str) -> HttpResponse:
    """Fetch a file at a commit. The Hub's file system would read ahead, and throw that away."""
    match = HUB_FILE_AT_COMMIT.fullmatch(url)
    assert match is not None
    path = f"{match[1]}/resolve/{match[2]}/{quote(match[3])}"
    response = hub_request(options, timeout, path, **more)
    return HttpResponse(response.status_code, response.headers, response.content)
