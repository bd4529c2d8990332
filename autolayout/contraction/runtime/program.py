"""Turns a path and a variant for each step into a program that runs."""

from collections.abc import Callable, Sequence

from torch import Tensor

from autolayout.contraction.lowerings import LOWERINGS
from autolayout.contraction.lowerings.builder import Builder, Step, View
from autolayout.contraction.planning.costs import has_fast_half
from autolayout.contraction.planning.paths import Path, walk
from autolayout.contraction.planning.problem import HALF_DTYPES, Problem, widened
from autolayout.contraction.planning.recipe import Recipe, Variant
from autolayout.contraction.runtime import kept_memory as workspaces
from autolayout.contraction.runtime.kept_memory import Workspace
from autolayout.contraction.runtime.recycling import RECYCLED_FROM_BYTES, new_result
from autolayout.errors import UnfitPlanError
from autolayout.kernels import toolchain

Chooser = Callable[[int, Builder, Step], Variant]


class Program:
    """Operations over the operands, the result and a workspace. Running decides nothing."""

    def __init__(self, builder: Builder, keep_workspace: bool = False) -> None:
        problem = builder.problem
        self.steps = builder.steps
        self.buffers = builder.buffers
        self.seconds = builder.seconds
        self.copied_bytes = builder.copied_bytes
        self.workspace_bytes = builder.workspace_bytes
        self.peak_bytes = builder.workspace_bytes + builder.hidden_bytes
        self.sources = builder.sources
        self._operations = builder.operations
        self._result = problem.result
        self._dtypes = (builder.dtype, problem.dtype or builder.dtype)
        self._keep_workspace = keep_workspace and problem.device.type == "cpu"
        self._small = problem.result.nbytes() < RECYCLED_FROM_BYTES or problem.device.type != "cpu"
        self._like_first = self._small and problem.operands[0].dtype == problem.result.dtype
        self.shortcut = builder.shortcut if self._small and len(self._operations) == 1 else None

    def prepare(self) -> None:
        """Compile its kernels, if it has any."""
        toolchain.load(self.sources)

    def __call__(
        self,
        operands: Sequence[Tensor],
        out: Tensor | None = None,
        workspace: Workspace | None = None,
    ) -> Tensor:
        result = self._result
        if out is None:
            if self._like_first:
                out = operands[0].new_empty_strided(result.shape, result.strides)
            else:
                out = new_result(result, self._keep_workspace)
        slots = [*operands, out]
        borrowed = None
        if self.workspace_bytes:
            if workspace is None:
                if self._keep_workspace:
                    workspace = borrowed = workspaces.borrow(self.workspace_bytes, result.device)
                else:
                    workspace = Workspace(self.workspace_bytes, result.device)
            slots += workspace[self._dtypes[0]], workspace[self._dtypes[1]]
        for operation in self._operations:
            operation(slots)
        if borrowed is not None:
            workspaces.give_back(borrowed)
        return out


def lower(problem: Problem, path: Path, widen: bool, choose: Chooser) -> Builder:
    """Build the steps of `path`, each with the variant that `choose` gives."""
    builder, last = _lower_steps(problem, path, widen, choose, _result_view(problem))
    _finish(builder, last)
    return builder


def _result_view(problem: Problem) -> View:
    return View(len(problem.operands), problem.result.live_strides(), problem.result.dtype)


def _lower_steps(
    problem: Problem, path: Path, widen: bool, choose: Chooser, result: View | None
) -> tuple[Builder, View]:
    assert problem.dtype is not None
    builder = Builder(problem, widened(problem.dtype) if widen else problem.dtype)
    live = problem.live_strides()
    views = [View(i, live[i], operand.dtype) for i, operand in enumerate(problem.operands)]
    for index, link in enumerate(walk(live, problem.result.labels, path)):
        for number in link.numbers:
            if number < len(live) and (
                problem.operands[number].lazy or views[number].dtype != problem.dtype
            ):
                views[number] = builder.converted(views[number], problem.dtype)
        writes_result = (
            index == len(path) - 1
            and result is not None
            and result.dtype == builder.dtype
            and result.strides.keys() == link.output
        )
        inputs = tuple([views[number] for number in link.numbers])
        step = Step(inputs, link.output, result if writes_result else None)
        variant = choose(index, builder, step)
        views.append(LOWERINGS[variant.lowering].emit(builder, step, variant))
        builder.steps.append(variant)
    return builder, views[-1]


def _finish(builder: Builder, last: View) -> None:
    if last.slot != builder.result_slot:
        builder.copy(last, _result_view(builder.problem))


def try_variant(builder: Builder, step: Step, variant: Variant) -> Builder | None:
    """The step alone, with the copy into its target if it needs one. None if it is unfit."""
    trial = builder.fork()
    try:
        made = LOWERINGS[variant.lowering].emit(trial, step, variant)
    except UnfitPlanError:
        return None
    if step.target is not None:
        _finish(trial, made)
    return trial


def ranked_variants(
    builder: Builder, step: Step, compiled: bool = False
) -> list[tuple[Variant, Builder]]:
    """The compiled or the uncompiled ways to make a step, the cost model's favourite first."""
    trials = [
        (variant, trial)
        for lowering in LOWERINGS.values()
        if lowering.compiled == compiled
        for variant in lowering.variants(builder, step)
        if (trial := try_variant(builder, step, variant))
    ]
    return sorted(trials, key=lambda pair: pair[1].seconds)


def cheapest(index: int, builder: Builder, step: Step) -> Variant:
    return ranked_variants(builder, step)[0][0]


def default_widen(problem: Problem) -> bool:
    dtype = problem.dtype
    return dtype in HALF_DTYPES and not has_fast_half(problem.device.type, dtype)


def default_recipe(problem: Problem, path: Path) -> Recipe:
    """The cost model's uncompiled choice for each step."""
    widen = default_widen(problem)
    return Recipe(path, tuple(lower(problem, path, widen, cheapest).steps), widen)


def build(problem: Problem, recipe: Recipe, keep_workspace: bool = False) -> Program:
    """The program of a recipe. A variant that is unfit for these sizes gives way to another."""

    def fit_or_cheapest(index: int, builder: Builder, step: Step) -> Variant:
        variant = recipe.steps[index]
        return variant if try_variant(builder, step, variant) else cheapest(index, builder, step)

    try:
        builder = lower(problem, recipe.path, recipe.widen, lambda i, _, __: recipe.steps[i])
    except UnfitPlanError:
        builder = lower(problem, recipe.path, recipe.widen, fit_or_cheapest)
    return Program(builder, keep_workspace)


def free_order(problem: Problem, path: Path) -> tuple[int, ...]:
    """The order of the result's dimensions that the last step would choose for itself."""
    _, last = _lower_steps(problem, path, default_widen(problem), cheapest, None)
    labels = problem.result.labels
    return tuple(sorted(range(len(labels)), key=lambda d: -last.strides.get(labels[d], 1 << 62)))
