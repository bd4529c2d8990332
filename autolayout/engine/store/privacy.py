"""Keeps paths, host names and tensor data out of the free text of a plan.

The reason for a rejection quotes an exception, which may say anything.
"""

import functools
import re
import socket

_PRIVATE = re.compile(
    r"""
    (?P<data>\b(?:tensor|array|Parameter\ containing:\s*tensor)\(.*)
    | (?P<path>
        \b[a-z][a-z0-9+]*://[^\s'"]+
        | (?<![\w)])(?:~|\.{1,2}|[A-Za-z]:)?[/\\]{1,2}[\w.~-][^\s'"]*
        | (?<![\w.-])[\w.-]+[/\\][^\s'"]*\.[A-Za-z]\w*
    )
    """,
    re.VERBOSE | re.DOTALL,
)
_MAX_LENGTH = 1000


@functools.cache
def _host_name() -> re.Pattern[str]:
    short = re.escape(socket.gethostname().partition(".")[0] or "localhost")
    return re.compile(rf"(?<![\w-]){short}(\.[\w-]+)*(?![\w-])")


def scrubbed(text: str) -> str:
    """`text` with `<path>`, `<host>` and `<data>` in place of such things."""
    text = text[:_MAX_LENGTH].encode(errors="replace").decode()
    text = _PRIVATE.sub(lambda match: f"<{match.lastgroup}>", text)
    return _host_name().sub("<host>", text)
