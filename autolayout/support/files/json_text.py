"""Reading JSON from files that people save, within limits, with errors that name the place."""

import json
import re
from collections import Counter
from typing import Any

from autolayout.errors import printable
from autolayout.support.interrupts import own

MAX_DEPTH = 64

_BLANK = re.compile(r"[\s\ufeff\x1a]*")
_TRAILING_COMMA = re.compile(r",\s*[\]}]")
_GIT_LFS = "version https://git-lfs"


class FileError(ValueError):
    """A workload or bundle cannot be read or written. The message names the file and the cause."""


def quoted(value: object) -> str:
    """A value from a file, short enough for a message."""
    text = printable(json.dumps(value, ensure_ascii=False, default=str))
    return text if len(text) <= 80 else f"{text[:77]}..."


def parse_json(data: bytes, name: str) -> Any:
    """The value in a file. Several values in a row, as in JSON Lines, give a list."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise FileError(f"{name}: line {line} is not UTF-8 or UTF-16; save it as UTF-8") from None
    if text.startswith(_GIT_LFS):
        raise FileError(f"{name} is a Git LFS pointer; run `git lfs pull`")
    try:
        values = _values(text)
        if is_deeper(values, MAX_DEPTH + 1):
            raise RecursionError
    except RecursionError:
        raise FileError(f"{name} is nested more than {MAX_DEPTH} levels deep") from None
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise FileError(f"{name}: {place}: not valid JSON: {_cause(error)}") from None
    except own(ValueError) as error:
        raise FileError(f"{name}: {error}") from None
    if not values:
        raise FileError(f"{name} is empty")
    return values[0] if len(values) == 1 else values


def is_deeper(value: Any, levels: int) -> bool:
    """Whether parsed JSON has more than so many levels of lists and objects."""
    level = [value]
    for _ in range(levels + 1):
        holders = [x.values() if type(x) is dict else x for x in level if type(x) in (dict, list)]
        if not holders:
            return False
        level = [item for holder in holders for item in holder]
    return True


def _values(text: str) -> list[Any]:
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    values: list[Any] = []
    position = 0
    while True:
        blank = _BLANK.match(text, position)
        position = blank.end() if blank else position
        if position == len(text):
            return values
        value, position = decoder.raw_decode(text, position)
        values.append(value)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        ((name, _),) = Counter(name for name, _ in pairs).most_common(1)
        raise ValueError(f"the field {quoted(name)} appears twice in {quoted(result)}")
    return result


def _cause(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos], error.doc[error.pos : error.pos + 40]
    if not rest.strip():
        return "the file ends too early"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if _TRAILING_COMMA.match(rest) or (rest[0] in "]}" and before.rstrip().endswith(",")):
        return "remove the comma before the closing bracket"
    if rest.startswith("```"):
        return "remove the Markdown fence"
    if rest.startswith(("<<<<<<<", "=======", ">>>>>>>")):
        return "a merge conflict is unresolved"
    if rest[0] in "'\u2018\u2019\u201c\u201d":
        return 'text goes in straight double quotes (")'
    if rest.startswith(("True", "False", "None", "(")):
        return "JSON spells these true, false, null and [...]"
    return f"{error.msg.removesuffix(' at').lower()}, at {quoted(rest.splitlines()[0][:20])}"
