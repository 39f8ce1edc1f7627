"""The undocumented parts of fsspec and s3fs that Packhorse uses.

fsspec's HTTP file system returns a response's bytes without its headers, so requests are made in its
own aiohttp session, which has the user's options. Its globs can't be matched against a list of names
in public, and s3fs has no argument for its own retries.

If a release renames the session or the glob function, reading a URL or a dataset's card raises. If
s3fs renames its count, a server that is down is silently tried five times as often.
"""

import re
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

T = TypeVar("T")


def http_request(
    system: Any,
    method: str,
    url: str,
    headers: dict[str, str],
    read: Callable[[Any], Awaitable[T]],
    **options: Any,
) -> T:
    """Make a request in an HTTP file system's session, and return what ``read`` makes of the response.

    ``headers`` and aiohttp's ``options`` take the place of those that the file system was given.
    """
    from fsspec.asyn import sync  # type: ignore[import-untyped]

    given = {k: v for k, v in system.kwargs.get("headers", {}).items() if k.title() not in headers}
    options = {"allow_redirects": True, **system.kwargs, "headers": given | headers, **options}

    async def request() -> T:
        session = await system.set_session()
        async with session.request(method, system.encode_url(url), **options) as response:
            return await read(response)

    result: T = sync(system.loop, request)
    return result


def glob_pattern(glob: str) -> re.Pattern[str]:
    """Compile a regular expression for the paths that fsspec's ``glob`` would find."""
    from fsspec.utils import glob_translate  # type: ignore[import-untyped]

    return re.compile(glob_translate(glob))


def try_once(s3: Any) -> None:
    """Keep an S3 file system from repeating a request that has failed."""
    s3.retries = 1
