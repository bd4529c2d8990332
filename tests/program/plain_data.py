"""Checks that a program is plain data."""

import dataclasses
import enum
import pickle

import torch

from autolayout.program.call import Call

_LEAVES = (int, float, complex, str, type(None), type(...), enum.Enum, type)
_LEAVES += (torch.dtype, torch.device, torch.memory_format, torch.layout)


def parts_of(value):
    """The value and all that it holds. Anything but data fails."""
    yield value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        inner = [getattr(value, field.name) for field in dataclasses.fields(value) if field.repr]
    elif isinstance(value, dict):
        inner = [*value, *value.values()]
    elif isinstance(value, slice):
        inner = [value.start, value.stop, value.step]
    elif isinstance(value, tuple | list):
        inner = value
    else:
        assert isinstance(value, _LEAVES), f"a program holds {value!r}"
        inner = ()
    for each in inner:
        yield from parts_of(each)


def assert_plain_data(program, local=()):
    """`local` has the names of the test's own functions, which nobody could import."""
    unnamed = {x.local.__name__ for x in parts_of(program) if type(x) is Call and x.local}
    assert unnamed <= set(local)
    assert all(type(buffer.dtype) is torch.dtype for buffer in program.buffers)
    if unnamed:
        return
    saved = pickle.loads(pickle.dumps(program))
    assert str(saved) == str(program)
    assert saved == program or "nan" in repr(program)
