"""The settings of the process and of a thread: variables, then `configure` on top of them."""

import contextlib
import dis
import functools
import os
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal, get_args

from autolayout.errors import one_of
from autolayout.units import MemoryLimit, parse_limit

MODES = ("tune", "retune", "frozen", "strict", "off", "lazy")
WEIGHT_COPIES = ("watched", "trusted", "off")
Effort = Literal["quick", "normal", "full"]
Layout = Literal["same", "contiguous", "any"]
EinsumStrategy = Literal["native", "lowered", "compiled", "chunked"]
EFFORTS, LAYOUTS, EINSUM_STRATEGIES = map(get_args, (Effort, Layout, EinsumStrategy))

Location = str | os.PathLike[str]


@dataclass(frozen=True, eq=False)
class Settings:
    """Equal settings are one object, so that a signature can hash them by identity."""

    cache_dir: str | None = None  # None: the user's cache folder
    mode: str = "tune"
    effort: str = "normal"
    plans: tuple[str, ...] = ()
    memory_limit: MemoryLimit | None = None
    kernels: str | None = None  # None: beside the user's cache folder
    weight_copies: str = "watched"

    @property
    def stores(self) -> bool:
        """Whether the mode tunes, and writes plans and kernels."""
        return self.mode in ("tune", "retune", "lazy")


class _Thread(threading.local):
    # The class attribute holds the settings of the process; an instance attribute hides it.
    settings: Settings | None = None
    changes: dict[str, Any] | None = None


_thread = _Thread()
_process_changes: dict[str, Any] = {}
_interned = functools.lru_cache(maxsize=256)(Settings)


def current() -> Settings:
    """The settings that hold in this thread."""
    return _thread.settings or _publish()


def _publish() -> Settings:
    settings = _Thread.settings = _combine({})
    return settings


def _combine(thread_changes: dict[str, Any]) -> Settings:
    values = {**_process_changes, **thread_changes}
    for name in Settings.__dataclass_fields__:
        variable = f"AUTOLAYOUT_{name.upper()}"
        if name not in values and (text := os.environ.get(variable, "").strip()):
            values[name] = _parse(name, text, variable)
    return _interned(**dict(sorted(values.items())))


def _parse(name: str, value: Any, what: str) -> Any:
    if name == "memory_limit":
        return parse_limit(value, what)
    if name in ("cache_dir", "kernels"):
        return os.path.abspath(os.path.expanduser(_location(value, what)))
    if name == "plans":
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",")]
        elif not isinstance(value, Iterable):
            value = [value]
        return tuple(_location(part, what) for part in value if part != "")
    word = value.strip().lower() if isinstance(value, str) else value
    return one_of(what, word, {"mode": MODES, "effort": EFFORTS}.get(name, WEIGHT_COPIES))


def strategy_list(given: Any, valid: Collection[str], callables: bool = False) -> tuple[Any, ...]:
    """The option `strategies`: its names in order, each once, and then its callables."""
    if isinstance(given, str) or (callables and callable(given)):
        given = [given]
    if not isinstance(given, Iterable):
        raise TypeError(
            f"strategies must be a list of names{' and callables' * callables}, not {given!r}"
        )
    entries = list(given)
    if not entries:
        raise ValueError(f"strategies is empty; valid: {', '.join(map(repr, valid))}")
    own = [entry for entry in entries if callables and callable(entry)]
    return *sorted({one_of("strategy", x, valid) for x in entries if x not in own}), *own


def _location(value: object, what: str) -> str:
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{what} must be a path, not {value!r}")
    return os.fspath(value)


@contextlib.contextmanager
def using(settings: Settings) -> Iterator[None]:
    """Run a block of this thread under `settings`."""
    saved = dict(vars(_thread))
    _thread.settings = settings
    try:
        yield
    finally:
        vars(_thread).clear()
        vars(_thread).update(saved)


class _Configuration:
    """Changes that hold for the process, or, once entered, for one block of one thread."""

    def __init__(self, changes: dict[str, Any]) -> None:
        self._changes = changes
        self._replaced: dict[str, Any] | None = None
        self._outer: list[dict[str, Any] | None] = []

    def apply_to_process(self) -> None:
        _combine(self._changes)  # A bad variable is reported before anything changes.
        self._replaced = {name: _process_changes.get(name) for name in self._changes}
        _process_changes.update(self._changes)
        _refresh(_thread.changes)

    def __enter__(self) -> None:
        for name, value in (self._replaced or {}).items():
            if value is None:
                _process_changes.pop(name, None)
            else:
                _process_changes[name] = value
        self._replaced = None
        outer = _thread.changes
        _refresh({**(outer or {}), **self._changes})
        self._outer.append(outer)

    def __exit__(self, *exception: object) -> None:
        _refresh(self._outer.pop())


def _refresh(thread_changes: dict[str, Any] | None) -> None:
    own = None if thread_changes is None else _combine(thread_changes)
    _Thread.settings = None  # Built again, from the variables too, on the next use.
    vars(_thread).clear()
    if own is not None:
        _thread.settings, _thread.changes = own, thread_changes


def _opens_with_block(caller: FrameType) -> bool:
    """Whether the call that `caller` is making is the subject of a `with` statement."""
    code = caller.f_code.co_code
    for offset in range(caller.f_lasti + 2, len(code), 2):
        name = dis.opname[code[offset]]
        if name not in ("CACHE", "CALL", "COPY", "EXTENDED_ARG"):
            return name in ("SETUP_WITH", "BEFORE_WITH", "LOAD_SPECIAL")
    return False


def configure(
    *,
    cache_dir: Location | None = None,
    mode: str | None = None,
    effort: str | None = None,
    plans: Location | Iterable[Location] | None = None,
    memory_limit: int | float | str | None = None,
    kernels: Location | None = None,
    weight_copies: str | None = None,
) -> contextlib.AbstractContextManager[None]:
    """Change settings for the process or, in a `with`, for that block of this thread.

    Args:
        cache_dir: The folder of the store.
        mode: `"tune"`, `"retune"`, `"lazy"`, `"frozen"`, `"strict"` or `"off"`.
        effort: `"quick"`, `"normal"` or `"full"`.
        plans: Bundles to read: files, folders or URLs.
        memory_limit: The limit of calls that give none: bytes, `"2GiB"`, `"80%"` or `"none"`.
        kernels: The folder of built kernels. It holds code, so only you may be able to write to it.
        weight_copies: Packed copies of weights are verified by a checksum (`"watched"`), by
            torch's count of writes (`"trusted"`), or none is kept (`"off"`).

    >>> import autolayout, torch
    >>> with autolayout.configure(mode="off"):
    ...     autolayout.einsum("i,i", torch.ones(3), torch.ones(3))
    tensor(3.)
    """
    given = {
        "cache_dir": cache_dir,
        "mode": mode,
        "effort": effort,
        "plans": plans,
        "memory_limit": memory_limit,
        "kernels": kernels,
        "weight_copies": weight_copies,
    }
    configuration = _Configuration(
        {name: _parse(name, value, name) for name, value in given.items() if value is not None}
    )
    # Entering would take the changes back, but other threads would see them in between.
    if not _opens_with_block(sys._getframe(1)):
        configuration.apply_to_process()
    return configuration
