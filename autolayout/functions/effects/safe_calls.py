"""The functions and classes written in C that are known to have no effect that we cannot see.

What they do to Python's containers, to arrays and to tensors, the snapshot and the probe find out.
Anything that is not listed here may print, write a file or count, and must not be called again.
"""

import functools
from types import ModuleType
from typing import Any

from autolayout.engine.spec.looking import bases_of, home_of, is_mutable_class, namespace_of

# Modules and packages in which everything is safe, apart from `_EXCEPTIONS`.
_HOMES = frozenset(
    """builtins math cmath itertools operator _operator functools _functools collections
    _collections abc _abc re _sre types typing _typing _string _struct _codecs _json _bisect _heapq
    unicodedata binascii decimal _decimal weakref _weakref _contextvars _warnings _opcode _ast ast
    torch numpy""".split()  # noqa: SIM905
)
_EXCEPTIONS = frozenset(
    """print input open breakpoint tofile dump flush fromfile _to_dlpack _to_dlpack_versioned
    write_record write_end_of_file save seed manual_seed set_state set_offset graphsafe_set_state
    """.split()  # noqa: SIM905
)
_FUNCTIONS = {
    "sys": "_getframe _getframemodulename exc_info exception intern getsizeof getrefcount audit "
    "getrecursionlimit gettrace getprofile is_finalizing",
    "_thread": "get_ident allocate_lock acquire release locked __enter__ __exit__ _is_owned",
    "posix": "cpu_count sched_getaffinity fspath getpid getcwd stat lstat",
    "time": "sleep time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time",
    "gc": "isenabled",
    "_imp": "acquire_lock release_lock",
}
_CLASSES = {"_thread": ("lock", "RLock", "_local"), "datetime": ("date", "datetime", "timedelta")}
# The methods of built-in containers that only read.
READERS = frozenset(
    """get keys values items copy index count union intersection difference issubset issuperset
    isdisjoint __contains__ __getitem__ __reversed__ __reduce__ __reduce_ex__ __sizeof__""".split()  # noqa: SIM905
)


def is_safe_call(function: Any) -> bool:
    """For a built-in function or method."""
    owner, name = function.__self__, function.__name__
    home = function.__module__ or home_of(_defining(owner, name))
    if name in _FUNCTIONS.get(home, "").split():
        return True
    is_random = home.startswith("numpy.random")
    return home.partition(".")[0] in _HOMES and name not in _EXCEPTIONS and not is_random


def _defining(owner: Any, name: str) -> Any:
    """The module, or the class written in C, that a function of `owner` is from."""
    if issubclass(type(owner), ModuleType):
        return owner
    kinds = (*(bases_of(owner) if issubclass(type(owner), type) else ()), *bases_of(type(owner)))
    return next((x for x in kinds if _is_in_c(x) and name in namespace_of(x)), type(owner))


@functools.lru_cache(maxsize=4096)
def hides_state(kind: Any) -> bool:
    """Whether objects of a class have a part written in C that is not known to be safe."""
    return any(
        _is_in_c(base)
        and home_of(base).partition(".")[0] not in (*_HOMES, "pybind11_builtins")
        and base.__name__ not in _CLASSES.get(home_of(base), ())
        for base in bases_of(kind)
    )


def _is_in_c(kind: type) -> bool:
    """A class that Python made is on the heap, and has no slot functions or methods of C's."""
    if not is_mutable_class(kind):
        return True
    members = namespace_of(kind).values()
    return any(
        type(x).__name__ in ("instancemethod", "nb_method")
        or (
            type(x).__name__.endswith(("wrapper_descriptor", "method_descriptor"))
            and x.__objclass__ is kind
        )
        for x in members
    )
