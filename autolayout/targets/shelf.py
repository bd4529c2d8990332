"""Python objects in the kernel folder: captured graphs, and the templates of their programs.

They are pickles, and so code, like the kernels beside them. None is ever part of a store.
"""

import functools
import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
import xxhash

from autolayout.errors import summary
from autolayout.program.call import Call, named
from autolayout.settings import current
from autolayout.support.interrupts import own
from autolayout.targets.folder import checksum, kernel_folder
from autolayout.torch_api.dynamo import is_registered_operator
from autolayout.torch_api.profiling import logger

_MAX_ITEMS = 32  # Under one key. The least recently used ones go.
# The functions of these packages are known by their names, given the versions.
_HOMES = ("autolayout", "torch", "builtins", "operator", "_operator", "math", "copyreg")


class Shelf:
    """The objects under one key. They serve one version of Python, of torch and of this package."""

    def __init__(self, *key: object) -> None:
        self._parts = key
        self._taken: set[str] = set()

    def below(self, *key: object) -> "Shelf":
        return Shelf(*self._parts, *key)

    def take_new(self) -> Iterator[Any]:
        """Those that it has neither put nor given yet, the last one first."""
        folder = kernel_folder(current().kernels)
        for path, data in folder.pickles(self._key(), self._taken, repair=current().stores):
            self._taken.add(path.name)
            try:
                yield pickle.loads(data)
            except own(Exception) as error:  # Such as a module that is gone.
                logger.debug("%s does not load: %r", path.name, error)

    def put(self, value: Any) -> str | None:
        """Returns why it is not kept, such as a part that no other process would know."""
        if not current().stores:
            return f'the mode is "{current().mode}"'
        try:
            data = pickled(value)
        except own(
            pickle.PicklingError, TypeError, ValueError, AttributeError, RuntimeError
        ) as why:
            return summary(why)
        path = kernel_folder(current().kernels).put_pickle(self._key(), data, _MAX_ITEMS)
        if path is None:
            return "the kernel folder cannot be written"
        self._taken.add(path.name)
        return None

    def _key(self) -> str:
        return checksum(ascii((_versions(), self._parts)).encode())


@functools.cache
def _versions() -> tuple[object, ...]:
    """Of this package, its source counts: a clone changes without a new number."""
    own_source = xxhash.xxh3_128()
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        own_source.update(path.read_bytes())
    return sys.version_info, torch.__version__, torch.version.git_version, own_source.hexdigest()


def pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if kind is CodeType:
            return _code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if issubclass(kind, ModuleType):
            return importlib.import_module, (value.__name__,)
        if issubclass(kind, torch.Tensor):
            raise pickle.PicklingError("it holds a tensor")
        if kind is Call and (value.local or not _is_known(value.name)):
            raise pickle.PicklingError(f"it calls {value.name}")
        is_function = kind in (FunctionType, BuiltinFunctionType) or is_registered_operator(value)
        if is_function and value not in (importlib.import_module, Call.bound):
            call = named(value)
            if not call.name.startswith(("autolayout", "builtins", "copyreg")):
                return Call.bound, (call,)
        return NotImplemented


def _code(data: bytes, constants: tuple[Any, ...]) -> CodeType:
    """Dynamo's code may have constants that `marshal` does not take, such as classes or devices."""
    return marshal.loads(data).replace(co_consts=constants)


def _is_known(name: str) -> bool:
    """What another library's function gives may have changed since the capture."""
    home, _, member = name.partition(":")
    is_foreign_operator = member.startswith("ops.") and not member.startswith("ops.aten.")
    return home.partition(".")[0] in _HOMES and not is_foreign_operator
