"""The part of an einsum plan that is stored. Every recipe that validates computes the same."""

from dataclasses import dataclass, field, replace
from typing import Any

from autolayout.contraction.planning.paths import Path
from autolayout.engine.plan import Choice
from autolayout.engine.recipes import parse_recipe, write_choice
from autolayout.layers.steps.variant import Variant


@dataclass(frozen=True)
class Recipe:
    """Without steps, torch's einsum runs: along `path` or, without that too, along its own."""

    path: Path = ()
    steps: tuple[Variant, ...] = ()
    widen: bool = False  # Half precision is computed in float32.
    split: dict[str, int] = field(default_factory=dict)  # The size of a chunk along each label.
    # For a chunked recipe with kernels among its steps: the steps to use without a compiler.
    uncompiled: tuple[Variant, ...] = ()
    # With kernels: the shape and the strides of each operand and of the result, as they were tuned.
    tuned_on: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...] = ()
    # Each thread makes all steps on pieces of the result of this size, which stay in its cache.
    pieces: dict[str, int] = field(default_factory=dict)
    joined: bool = False  # One kernel makes the whole call. The steps serve sizes that it does not.
    staged: int | None = None  # The output of this step goes to a scratch file, between two calls.
    # Short calls get torch's own backward pass. A plan of 0.1.0 goes on using its gradients' plans.
    autograd: bool = False

    def __str__(self) -> str:
        if self.joined:
            return "all operands in one loop"
        names = [str(step) for step in self.steps]
        if len(names) > 3:
            lowerings = dict.fromkeys(step.lowering for step in self.steps)
            names = [f"{len(names)} steps ({', '.join(lowerings)})"]
        notes = " in float32" * self.widen + " as one kernel" * bool(self.pieces)
        return ", ".join(names or ["torch.einsum"]) + notes

    def without_kernels(self) -> "Recipe":
        """The recipe with its steps in reserve, if it has any."""
        if not self.uncompiled:
            return self
        nothing: Any = {"uncompiled": (), "tuned_on": (), "pieces": {}, "joined": False}
        return replace(self, steps=self.uncompiled, **nothing)

    def choice(self, strategy: str) -> Choice:
        return write_choice(strategy, self)


def read_recipe(choice: Choice) -> Recipe:
    return parse_recipe(Recipe, choice)
