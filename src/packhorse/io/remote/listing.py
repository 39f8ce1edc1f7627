"""List the objects that a URL names, with what a web server's headers say of how to read them."""

import codecs
import contextlib
import os
import re
from dataclasses import replace
from email.message import Message
from typing import Any
from urllib.parse import unquote, urlsplit

from packhorse.errors import DataError
from packhorse.io.file import COMPRESSIONS, File
from packhorse.io.remote.client import Remote, public_name, version_of
from packhorse.io.remote.web import HttpResponse, is_web
from packhorse.messages import printable, show
from packhorse.util.hashing import digest

_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "zstd": "zstd"}
_ENDINGS = {
    ".csv": "text/csv application/csv",
    ".tsv": "text/tab-separated-values",
    ".json": "application/json application/jsonl application/x-ndjson application/x-jsonlines",
    ".parquet": "application/vnd.apache.parquet application/x-parquet",
    ".arrow": "application/vnd.apache.arrow.file application/vnd.apache.arrow.stream",
    ".xlsx": "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet",
    ".tar": "application/x-tar",
    ".gz": "application/gzip application/x-gzip",
    ".html": "text/html",
}
_ENDING_OF = {kind: ending for ending, kinds in _ENDINGS.items() for kind in kinds.split()}
_SAYS_NOTHING = (None, "utf-8", "utf8", "us-ascii", "iso-8859-1", "binary")
"""The charsets to ignore: UTF-8 is the default, and servers give the others for any unknown file."""


def list_url(url: str, remote: Remote) -> tuple[list[File], str | None]:
    """Return the objects that a URL names, and their folder if the URL is a folder or a pattern."""
    protocol, _, rest = url.partition("://")
    if not is_web(url) and (magic := re.search(r"[*?[]", rest)):
        found = remote.with_retries(url, lambda: remote.call(url, "glob", detail=True))
        folder = f"{protocol}://{rest[: magic.start()].rpartition('/')[0]}"
    elif (info := remote.info(url))["type"] == "directory":
        found = remote.with_retries(url, lambda: remote.call(url, "find", detail=True))
        folder = url.rstrip("/")
    elif info.get("size") is None:
        raise DataError(
            f"{printable(public_name(url))}: the server does not say how long the file is, so a "
            "download that is cut short can't be noticed. Download it first."
        )
    else:
        file = remote_file(url, info["size"], version_of(info), remote)
        if (response := info.get("answer")) is not None:
            stated = _stated_by(response, file.name)
            file = replace(file, stated=stated, content_encoded=bool(response.coding))
        return [file], None
    files = [
        remote_file(f"{protocol}://{path}", info["size"], version_of(info), remote)
        for path, info in sorted(found.items(), key=lambda item: item[0].split("/"))
        if info["type"] == "file" and not path.endswith("/")
    ]
    return files, folder


def remote_file(url: str, size: int, version: str | None, remote: Remote) -> File:
    """Describe an object under its public name. ``real`` tells apart URLs that share that name."""
    name = public_name(url)
    real = name if name == url else f"{name}#{digest(url)[:12]}"
    return File(name, size, version, real, url=url, remote=remote)


def _stated_by(response: HttpResponse, url: str) -> dict[str, Any]:
    """Return the options of ``ph.read`` that a response's headers state, and the ``compression``.

    The endings of ``names`` may tell its format, and ``page`` says that it is a web page.
    """
    headers = Message()
    for name in ("Content-Type", "Content-Disposition"):
        headers[name] = response.headers.get(name, "")
    ending = _ENDING_OF.get(headers.get_content_type(), "")
    names = [headers.get_filename(""), unquote(urlsplit(response.url).path), f"file{ending}"]
    stated: dict[str, Any] = {"names": names, "page": ending == ".html" and not names[0]}
    if (charset := headers.get_content_charset()) not in _SAYS_NOTHING:
        with contextlib.suppress(LookupError):  # Such as MySQL's "utf8mb4".
            stated["encoding"] = codecs.lookup(charset or "").name
    if (header := headers.get_param("header")) in ("present", "absent"):
        stated["header"] = header == "present"
    if ending == ".tsv" and not url.lower().endswith(".csv"):
        stated["delimiter"] = "\t"
    endings = [os.path.splitext(name)[1].lower() for name in (url, *names)]
    # The Content-Encoding of "a.csv.gz" is that file's own compression.
    by_ending = next(filter(None, map(COMPRESSIONS.get, endings)), None)
    coding = _CODINGS.get(response.coding)
    compressed_twice = by_ending not in (None, coding) or endings[0] == ".zip"
    if response.coding and (coding is None or compressed_twice):
        raise DataError(
            f"{printable(url)}: the server sends it with the Content-Encoding {show(response.coding)}, "
            "which can't be read in parts. Download it first."
        )
    return stated | {"compression": coding or by_ending}
