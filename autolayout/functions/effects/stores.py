"""What bytecode shows of a function: where it writes to objects, and what it catches."""

import dis
import functools
import itertools
from types import CodeType

# How deep in the stack the object lies that each writes to.
_DEPTHS = {
    **dict.fromkeys(("STORE_ATTR", "DELETE_ATTR"), 1),
    **dict.fromkeys(("STORE_SUBSCR", "DELETE_SUBSCR"), 2),
    "STORE_SLICE": 3,
}
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL", "LOAD_NAME", "STORE_FAST_LOAD_FAST")


@functools.lru_cache(maxsize=4096)
def stores_in(code: CodeType) -> dict[int, str | None]:
    """By offset: the variable from which the written object is reached, or None for an outer one.

    >>> def step(self, x):
    ...     self.counts["steps"] += 1
    ...     x[0] = 0
    >>> sorted(set(stores_in(step.__code__).values()))
    ['self', 'x']
    """
    steps = list(dis.get_instructions(code))
    found: dict[int, str | None] = {}
    for at, step in enumerate(steps):
        name, before = step.opname, steps[at - 1].opname
        is_outer = name.endswith("_GLOBAL") or (
            name.endswith("_DEREF") and step.argval in code.co_freevars
        )
        if name.startswith(("STORE", "DELETE")) and is_outer:
            found[step.offset] = None
        elif name in _DEPTHS:
            # After `+=`, the new value lies on top until the stack is rotated.
            depth = _DEPTHS[name] + before.startswith(("SWAP", "ROT_"))
            found[step.offset] = _root(steps[:at], depth)
        elif name.startswith("INPLACE_") or (name == "BINARY_OP" and step.argrepr.endswith("=")):
            found[step.offset] = _root(steps[:at], 2)
    return found


def _root(steps: list[dis.Instruction], depth: int) -> str | None:
    """The variable with which the expression starts whose value lies so deep after `steps`."""
    for step in reversed(steps):
        depth -= dis.stack_effect(step.opcode, step.arg, jump=False)
        if depth <= 0 and step.opname.startswith(_LOADS):
            return step.argval[-1 if depth else -2] if type(step.argval) is tuple else step.argval
    return None


@functools.lru_cache(maxsize=4096)
def catches_everything(code: CodeType) -> bool:
    """Whether the code has a bare `except`, or names `BaseException`."""
    steps = list(dis.get_instructions(code))
    handlers = {step.argval for step in steps if step.opname == "SETUP_FINALLY"}  # Python 3.10
    return "BaseException" in code.co_names or any(
        step.opname == "POP_TOP" and (before.opname == "PUSH_EXC_INFO" or step.offset in handlers)
        for before, step in itertools.pairwise(steps)
    )


@functools.lru_cache(maxsize=4096)
def imports_in(code: CodeType) -> bool:
    return any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(code))
