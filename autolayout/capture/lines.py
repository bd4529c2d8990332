"""The source of a list of guards, and its short form for a call whose watch holds."""

import re
from types import CodeType

from autolayout.torch_api.modules import global_hook_tables

_SOURCE = """
def fits({parameters}):
    try:
        if not torch_state_holds() or function_modes() or is_forward_mode_on(): return
        if {hooks}: return
        {lines}
        if not (tensors.are_as_before({tensors}) or tensors.are_alike({tensors})): return
        return {result}
    except own(Exception):
        return
"""
_VARIABLE = re.compile(r"\bv\d+\b")


class Lines:
    """Each assigns a variable or checks a condition. A *steady* one is covered by the watch."""

    def __init__(self, parameters: tuple[str, ...]) -> None:
        self._parameters = ", ".join(parameters)
        self._twins: dict[str, str] = {}  # Each line as it links a saved list.
        self._assigned: dict[str, str] = {}  # By an expression.
        self._steady: set[str] = set()
        self.models: list[str] = []  # The variables of the modules that no other module holds.
        self.readings: dict[tuple[str, str], None] = {}  # How the watch reads which variable.
        self.tensors: list[str] = []

    def require(self, condition: str, in_linking: str = "", is_steady: bool = False) -> None:
        line = f"if not ({condition}): return"
        self._twins[line] = f"if not ({in_linking or condition}): return"
        self._steady.update([line] * is_steady)

    def assign(self, expression: str, is_steady: bool = False) -> str:
        """Returns its variable."""
        if expression not in self._assigned:
            name = self._assigned[expression] = f"v{len(self._assigned)}"
            line = f"{name} = {expression}"
            self._twins[line] = line
            self._steady.update([line] * is_steady)
        return self._assigned[expression]

    def survey(self) -> CodeType:
        objects = ", ".join(variable for _, variable in self.readings)
        result = f"({self._key()}, [{objects}]) if is_unchanged() or holds_where_read() else None"
        return self._compiled(list(self._twins), result)

    def linking(self, variables: list[str]) -> CodeType:
        return self._compiled(list(self._twins.values()), f"[{', '.join(variables)}]")

    def short(self) -> CodeType:
        """What does not touch a model comes first, then the watch, and then what that leaves."""
        needed, kept = set(self.tensors), []
        for line in reversed(self._twins):
            if line not in self._steady or line.partition(" ")[0] in needed:
                needed.update(_VARIABLE.findall(line))
                kept.append(line)
        early, late, in_models = list[str](), list[str](), set(self.models)
        for line in reversed(kept):
            first = line.partition(" ")[0]
            is_late = first not in self.models and not in_models.isdisjoint(_VARIABLE.findall(line))
            (late if is_late else early).append(line)
            in_models.update([first] * is_late)
        fully = f"fits_without({self._parameters})"
        watch = f"if not watches.get({self._key()}, bool)(): return {fully}"
        return self._compiled([*early, watch, *late], f"rest_is_unchanged() or {fully}")

    def _key(self) -> str:
        return f"({', '.join(f'id({name})' for name in self.models)})"

    def _compiled(self, lines: list[str], result: str) -> CodeType:
        source = _SOURCE.format(
            parameters=self._parameters,
            hooks=" or ".join(f"hooks{at}" for at in range(len(global_hook_tables()))),
            lines="\n        ".join(lines),
            tensors=", ".join(self.tensors),
            result=result,
        )
        constants = compile(source, "<guards>", "exec").co_consts
        return next(x for x in constants if type(x) is CodeType)
