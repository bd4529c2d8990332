"""Whether traced code is inside a `try` or a `with` that may catch an operator's error.

A graph has no handlers, so the error would go past them.
"""

import contextlib
import dis
import functools
import itertools
from collections.abc import Iterator
from types import CodeType
from typing import Any

from torch import nn

# No operator raises these for some values and not for others.
_UNRELATED = frozenset(
    {
        *("AttributeError", "KeyError", "TypeError", "NameError", "StopIteration"),
        *("ImportError", "ModuleNotFoundError", "GeneratorExit", "KeyboardInterrupt"),
    }
)
_HOMES = ("builtins", "torch")  # Of the errors that operators raise.
_NAMING = ("LOAD_GLOBAL", "LOAD_ATTR", "LOAD_FAST", "LOAD_DEREF", "LOAD_NAME")
_FILLING = ("PUSH_EXC_INFO", "DUP_TOP", "BUILD_TUPLE", "NOP", "NOT_TAKEN", "EXTENDED_ARG")


def may_catch(tracer: Any) -> bool:
    """For the present instruction of one function that is being traced."""
    if tracer.f_code is nn.Module._call_impl.__code__:  # It raises each error again.
        return False
    managers = tracer.active_generic_context_managers
    return _is_in_try(tracer) or any(_may_swallow(tracer, manager) for manager in managers)


def _may_swallow(tracer: Any, manager: Any) -> bool:
    """Whether a context manager that is written in Python may end an error."""
    kind = type(manager.cm_obj)
    if kind is contextlib._GeneratorContextManager:
        generator = tracer.output.side_effects.load_attr(manager, "gen")
        return _is_in_try(generator.inline_tracer)  # It stands at its `yield`.
    code = getattr(kind.__exit__, "__code__", None)
    return code is None or not _returns_false(code)


@functools.lru_cache(256)
def _returns_false(code: CodeType) -> bool:
    """Whether each `return` of this code gives a constant that is false, such as None."""
    for last, present in itertools.pairwise(dis.get_instructions(code)):
        if present.opname == "RETURN_CONST" and present.argval:
            return False
        is_false = last.opname == "LOAD_CONST" and not last.argval and not present.is_jump_target
        if present.opname == "RETURN_VALUE" and not is_false:
            return False
    return True


def _is_in_try(tracer: Any) -> bool:
    return any(_catches(tracer, handler) for handler in _handlers(tracer))


def _handlers(tracer: Any) -> Iterator[Any]:
    """The first instruction of each, from the innermost."""
    instruction = tracer.current_instruction
    if not hasattr(tracer.f_code, "co_exceptiontable"):  # Python 3.10.
        yield from (block.target for block in tracer.block_stack if block.target is not None)
    while instruction.exn_tab_entry is not None:
        instruction = instruction.exn_tab_entry.target
        yield instruction


def _catches(tracer: Any, first: Any) -> bool:
    """A handler is a row of `except` clauses, or else a `finally` or the end of a `with`."""
    at, names = tracer.indexof[first], set()
    while True:
        instruction, at = tracer.instructions[at], at + 1
        if instruction.opname in _NAMING:
            names.add(instruction.argval)
        elif instruction.opname in ("CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"):
            if not all(
                x in _UNRELATED or _is_a_programs_own(tracer.f_globals.get(x)) for x in names
            ):
                return True
            jump = next(x for x in tracer.instructions[at - 1 : at + 2] if x.target is not None)
            at, names = tracer.indexof[jump.target], set()
        elif instruction.opname not in _FILLING:
            return instruction.opname == "POP_TOP" and not names  # A bare `except`.


def _is_a_programs_own(kind: Any) -> bool:
    """Whether this is a class of errors that only Python code raises, such as `EinopsError`."""
    return issubclass(type(kind), type) and kind.__module__.partition(".")[0] not in _HOMES
