"""What the errors of several clients say about a request that has failed."""

import contextlib
import re
import time
from collections.abc import Iterator
from email.utils import mktime_tz, parsedate_tz


def causes_of(error: BaseException) -> Iterator[BaseException]:
    """Yield an error, and then each error that has led to it."""
    yield error
    if error.__cause__ is not None:
        yield from causes_of(error.__cause__)


def status_of(error: BaseException) -> int | None:
    """Return the HTTP status behind an error of aiohttp, botocore, gcsfs or the Hub's client."""
    for cause in causes_of(error):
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


def kind_of(error: BaseException) -> str:
    """Classify a failure: the object is "absent", the request "refused", or the fault "passing"."""
    status = status_of(error)
    *_, cause = causes_of(error)
    if status == 404 or (status is None and isinstance(cause, FileNotFoundError)):
        return "absent"
    if status is not None:
        busy = status >= 500 or status in (408, 429) or requested_wait(error) is not None
        return "passing" if busy else "refused"
    unknown = isinstance(cause, PermissionError) or "Credentials" in type(cause).__name__
    return "refused" if unknown or type(cause) in (TypeError, ValueError) else "passing"


def requested_wait(error: BaseException) -> float | None:
    """Return the seconds that the server asks to wait, by Retry-After or the Hub's RateLimit."""
    headers: dict[str, str] = {}
    for cause in causes_of(error):
        response = getattr(cause, "response", cause)
        details = response.get("ResponseMetadata", {}) if isinstance(response, dict) else {}
        sent = getattr(response, "headers", None) or details.get("HTTPHeaders", {})
        headers |= {name.lower(): value for name, value in sent.items()}
    if (text := headers.get("retry-after", "").strip()).replace(".", "", 1).isdecimal():
        return float(text)
    with contextlib.suppress(ValueError, OverflowError):
        if until := parsedate_tz(text):  # By the server's clock, which may not be ours.
            now = parsedate_tz(headers.get("date", ""))
            return max(0.0, mktime_tz(until) - (mktime_tz(now) if now else time.time()))
    spent = re.search(r"\br=0\s*;\s*t=([0-9]+)", headers.get("ratelimit", ""))
    return float(spent[1]) if spent else None
