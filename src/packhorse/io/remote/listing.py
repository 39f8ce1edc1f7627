"""The objects that a URL names."""

import re
from dataclasses import replace

from packhorse.errors import DataError
from packhorse.io.file import File
from packhorse.io.remote.client import Remote, public, version_of
from packhorse.io.remote.headers import stated_by
from packhorse.messages import printable
from packhorse.util.hashing import digest


def list_url(url: str, remote: Remote) -> tuple[list[File], str | None]:
    """The objects, and the folder that they were found under if the URL is a folder or a pattern."""
    protocol, _, rest = url.partition("://")
    web = protocol.lower() in ("http", "https")
    if not web and (magic := re.search(r"[*?[]", rest)):
        found = remote.patiently(url, lambda: remote.ask(url, "glob", detail=True))
        folder = f"{protocol}://{rest[: magic.start()].rpartition('/')[0]}"
    elif (facts := remote.facts(url))["type"] == "directory":
        found = remote.patiently(url, lambda: remote.ask(url, "find", detail=True))
        folder = url.rstrip("/")
    elif facts.get("size") is None:
        raise DataError(
            f"{printable(public(url))}: the server does not say how long the file is, so a download "
            "that is cut short can't be noticed. Download it first."
        )
    else:
        file = remote_file(url, facts["size"], version_of(facts), remote)
        if (answer := facts.get("answer")) is not None:
            file = replace(file, stated=stated_by(answer, file.name), coded=bool(answer.coding))
        return [file], None
    files = [
        remote_file(f"{protocol}://{path}", facts["size"], version_of(facts), remote)
        for path, facts in sorted(found.items(), key=lambda item: item[0].split("/"))
        if facts["type"] == "file" and not path.endswith("/")
    ]
    return files, folder


def remote_file(url: str, size: int, version: str | None, remote: Remote) -> File:
    """An object under its public name. Two URLs may differ only in what that leaves out."""
    name = public(url)
    real = name if name == url else f"{name}#{digest(url)[:12]}"
    return File(name, size, version, real, url=url, remote=remote)
