"""The part of an einsum plan that is stored. Every recipe that validates computes the same."""

import functools
from collections.abc import Container
from dataclasses import dataclass, field
from typing import Any, ClassVar

from autolayout.contraction.planning.paths import Path
from autolayout.errors import UnfitPlanError
from autolayout.interrupts import own
from autolayout.plan import Choice


@dataclass(frozen=True)
class Variant:
    """A lowering and its options. Each lowering reads those that concern it."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    lowering: str
    pack: int = 0  # A bit for each input that is first copied into a better layout.
    swap: bool = False  # The first input's labels go innermost, not the second's.
    buffered: bool = False  # The last step writes in its own order, and a copy follows.
    vector: str = ""  # The label along which a kernel uses vector registers.
    width: int = 1  # The elements in such a register.
    tile: dict[str, int] = field(default_factory=dict)  # Registers along each label.
    fixed: dict[str, int] = field(default_factory=dict)  # Sizes that a kernel is specialised for.
    terms: int = 0  # Sums are cut into partial sums of this length, if not 0.

    def __str__(self) -> str:
        notes = [
            f"pack {'+'.join(str(i) for i in range(8) if self.pack >> i & 1)}" * bool(self.pack),
            "swapped" * self.swap,
            "buffered" * self.buffered,
            f"width {self.width}" * (self.width > 1),
            f"partial sums of {self.terms}" * bool(self.terms),
        ]
        return f"{self.lowering}({', '.join(filter(None, notes))})".removesuffix("()")


@dataclass(frozen=True)
class Recipe:
    """Without steps, torch's einsum runs: along `path` or, without that too, along its own."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    path: Path = ()
    steps: tuple[Variant, ...] = ()
    widen: bool = False  # Half precision is computed in float32.
    split: dict[str, int] = field(default_factory=dict)  # The size of a chunk along each label.
    # For a chunked recipe with kernels among its steps: the steps to use without a compiler.
    uncompiled: tuple[Variant, ...] = ()

    def __str__(self) -> str:
        names = [str(step) for step in self.steps]
        if len(names) > 3:
            lowerings = dict.fromkeys(step.lowering for step in self.steps)
            names = [f"{len(names)} steps ({', '.join(lowerings)})"]
        return ", ".join(names or ["torch.einsum"]) + " in float32" * self.widen

    def choice(self, strategy: str) -> Choice:
        return Choice(strategy, _adapter().dump_python(self, mode="json", exclude_defaults=True))


def read_recipe(choice: Choice) -> Recipe:
    """The recipe of a stored choice, with every field of the right type."""
    try:
        return _adapter().validate_python(choice.recipe)
    except own(ValueError) as error:
        raise UnfitPlanError("its recipe is malformed") from error


def has_unknown_names(choice: Choice, lowerings: Container[str]) -> bool:
    """Whether a recipe has a field or a lowering that this release does not know."""
    try:
        recipe = _adapter().validate_python(choice.recipe)
    except own(ValueError) as error:
        faults = error.errors()  # type: ignore[attr-defined]
        return any(fault["type"] == "unexpected_keyword_argument" for fault in faults)
    return any(step.lowering not in lowerings for step in recipe.steps + recipe.uncompiled)


@functools.cache
def _adapter() -> Any:
    import pydantic  # Mode "off" never gets here, and need not wait for it.

    return pydantic.TypeAdapter(Recipe)
