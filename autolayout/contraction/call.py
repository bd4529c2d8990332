"""One einsum call, as the dispatcher sees it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from autolayout.contraction.arguments import Options
from autolayout.contraction.lowerings import has_kernels
from autolayout.contraction.lowerings.lower import Bucket
from autolayout.contraction.plan_kernels import as_tuned, bucket_of, retiled, with_note
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.recipe import Recipe, read_recipe
from autolayout.contraction.planning.splitting import shared_among
from autolayout.contraction.planning.stages import stages
from autolayout.contraction.runtime.binding import Binder, Runner
from autolayout.contraction.runtime.bound import Bound
from autolayout.contraction.runtime.staged import Staged
from autolayout.contraction.search.nearby import guiding, recipes_like
from autolayout.contraction.search.staging import staged
from autolayout.contraction.short_steps import by_torchs_autograd
from autolayout.engine.call import Call
from autolayout.engine.neighbours import Nearby
from autolayout.engine.plan import NATIVE, Choice, Decision, Status
from autolayout.engine.provisional import OUT_OF_MEMORY, short_of_memory
from autolayout.engine.spec.argument_spec import ArgumentSpec
from autolayout.engine.spec.tensors import layout_in_spec
from autolayout.errors import (
    CompilerError,
    MemoryLimitError,
    UnfitPlanError,
    UnknownNameError,
    warn_once,
)
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import SURELY_FREE_BYTES, is_out_of_memory
from autolayout.settings import EINSUM_STRATEGIES, current
from autolayout.support.interrupts import own
from autolayout.support.lazy import lazy
from autolayout.support.progress import ProgressBar
from autolayout.support.tables import BoundedTable
from autolayout.targets import kept_memory
from autolayout.targets.lookup import on_host
from autolayout.torch_api.cover import everywhere
from autolayout.units import DEFAULT_LIMIT, MemoryLimit, format_bytes

# Makes a call from its equation, operands, options and `out`.
Contract = Callable[[str, Sequence[Tensor], Options, Tensor | None], Tensor]

_SHORT_SECONDS = 0.02
_TRUSTED_GAIN = 1.5  # Untimed, the cost model must promise this much over the plain call.
# No tuning picks a recipe that the cost model puts above both: it was altered.
_RUINOUS_SECONDS = 0.1
_RUINOUS_FACTOR = 200

# By the identity of a recipe, which the entry keeps alive.
_buckets: BoundedTable[tuple[Recipe, Bucket]] = BoundedTable(1024)


class EinsumCall(Call[Bound, Recipe]):
    max_tunings = 256

    def __init__(
        self,
        binder: Binder,
        spec: ArgumentSpec,
        tensors: Sequence[Tensor],
        options: Options,
        contract: Contract | None = None,
    ) -> None:
        """Only a call that is given `contract` can be made in stages."""
        self._contract = contract
        self.binder = binder
        self.problem, self.device = binder.problem, binder.problem.device
        self.spec = spec
        self.tensors = tensors
        self.settings = current()
        self.strategies = options.strategies or EINSUM_STRATEGIES
        self.names_compiled = "compiled" in (options.strategies or ())
        self.may_compile = self.names_compiled or self.settings.effort != "quick"
        self.limit = binder.limit
        self._options = options
        self._is_gradient = options.dtype is not None
        self.only_plans = tensors[0].is_meta
        self.squeezed = False  # Something did not fit the memory that is free just now.

    @lazy
    def allowed(self) -> int | None:
        """The limit in bytes. A result that we allocate comes out of the free memory first."""
        problem, limit = self.problem, self.limit
        taken = 0
        if not (self.binder.has_out or self.only_plans or limit == MemoryLimit()):
            nbytes = problem.result.nbytes()
            # An accelerator's allocator refuses for itself, and callers know its error.
            if nbytes > SURELY_FREE_BYTES and on_host(problem.result.device):
                self._refuse_huge_result(nbytes)
            taken = nbytes if problem.result.device == problem.device else 0
        if limit.share is None:
            return limit.nbytes
        free = backend_for(problem.device).free_bytes()
        return None if free is None else max(int((free - taken) * limit.share), 0)

    def _refuse_huge_result(self, nbytes: int) -> None:
        device = self.problem.result.device
        free = backend_for(device).free_bytes()
        if free is not None and nbytes > free:
            kept_memory.release()
            free = backend_for(device).free_bytes()
        if free is not None and nbytes > free:
            raise MemoryLimitError(
                f"the result of einsum {self.spec.name!r} needs {nbytes} bytes "
                f"({format_bytes(nbytes)}), but {device} has {format_bytes(free)} free; "
                "pass a NumPy memmap as `out`"
            )

    def timing_obstacle(self) -> str | None:
        return "meta tensors are only planned" if self.only_plans else super().timing_obstacle()

    def has_compiler(self) -> bool:
        return self.problem.target.can_compile()

    def compiles(self, choice: Choice) -> bool:
        return choice.strategy == "compiled"

    def parse(self, choice: Choice) -> Recipe:
        if choice.strategy not in EINSUM_STRATEGIES:
            raise UnknownNameError("it names an unknown strategy")
        self.binder.validate(recipe := read_recipe(choice))
        return with_note(self.spec, recipe)

    def default(self) -> Choice:
        return self._allowing_autograd(self._modelled())

    def _needs_grad(self) -> bool:
        return any(name.endswith(".grad") and value == "yes" for name, value in self.spec.fields)

    def _allowing_autograd(self, choice: Choice) -> Choice:
        if not self._needs_grad():
            return choice
        return replace(choice, recipe={**choice.recipe, "autograd": True})

    def _goes_to_torch(self) -> bool:
        """Whether torch's autograd will get this call, so that new kernels would lie idle."""
        given = self.binder, self._options, bool(everywhere[0])
        return self._needs_grad() and by_torchs_autograd(*given) is not None

    def _modelled(self) -> Choice:
        """The cost model's choice."""
        if choice := self._staged():
            return choice
        plain = self.binder.runner(Recipe())
        fits = self._fits(plain)
        streams = self.problem.streams()
        keeps_plain = (self.settings.mode == "off" or self.problem.dtype is None) and not streams
        # Planning a short call would cost more than the mode "lazy" may spend unasked.
        keeps_plain |= (
            self.settings.mode == "lazy" and plain.seconds < _SHORT_SECONDS and not streams
        )
        if fits and (keeps_plain or not {"lowered", "chunked"}.intersection(self.strategies)):
            return NATIVE
        path = good_paths(self.problem, self.binder.torch_path)[0]
        recipe, runner = self.binder.modelled(path, self.allowed)
        margin = 1.0 if streams and recipe.split else _TRUSTED_GAIN
        if fits and "native" in self.strategies and plain.seconds < margin * runner.seconds:
            return NATIVE
        if "chunked" not in self.strategies and recipe.split:
            recipe = replace(recipe, split={})
            if not self._fits(self.binder.runner(recipe)):
                return NATIVE
        if "lowered" not in self.strategies and not recipe.split:
            if "chunked" not in self.strategies:
                return NATIVE
            recipe = replace(recipe, split=shared_among(self.problem, path, {}, 2))
        if recipe == Recipe():
            return NATIVE
        return recipe.choice("chunked" if recipe.split else "lowered")

    def _staged(self) -> Choice | None:
        may_stage = self._contract and "chunked" in self.strategies and not self._options.group
        if not may_stage or self.problem.is_local():
            return None
        recipe = staged(self.binder, self.allowed)
        return None if recipe is None else recipe.choice("chunked")

    def _in_stages(self, recipe: Recipe) -> Bound:
        if (contract := self._contract) is None:
            raise UnfitPlanError("this call cannot be made in stages")
        options = self._options._replace(layout="same", optimize=None)

        def in_one_stage(operands: Sequence[Tensor], out: Tensor | None) -> Tensor:
            return self.binder.modelled(recipe.path, self.allowed)[1](operands, out)

        parts = stages(self.problem, recipe.path, recipe.staged or 0)
        runner: Any = Staged(
            parts,
            lambda text, x, out: contract(text, x, options, out),
            in_one_stage,
            self.allowed or 0,
        )
        return Bound(self.binder, recipe, runner)

    def _fits(self, runner: Runner) -> bool:
        needed = runner.peak_bytes + self.problem.result.nbytes()
        if self.limit is DEFAULT_LIMIT and needed <= SURELY_FREE_BYTES:
            return True
        fits = self.allowed is None or runner.peak_bytes <= self.allowed
        self.squeezed |= not fits and self.limit.share is not None
        return fits

    def bind(self, choice: Choice) -> Bound:
        plain = Recipe(autograd=choice.recipe.get("autograd") is True)
        recipe = plain if choice.strategy == "native" else self.read(choice)
        if recipe.staged is not None:
            return self._in_stages(recipe)
        if recipe.uncompiled and self.may_compile:
            try:
                return self._bind(recipe)
            except UnfitPlanError as error:
                instead = recipe.without_kernels()
                message = (
                    f"the stored plan of {self.spec.name} runs uncompiled, as {instead}: {error}"
                )
                warn_once(("unfit", self.spec.target, str(error)), message)
        return self._bind(recipe.without_kernels())

    def _bind(self, recipe: Recipe) -> Bound:
        binder = self._binder_for(recipe)
        recipe, runner = binder.fitted(recipe, None)
        if runner.seconds > _RUINOUS_SECONDS:
            plain = self.binder.runner(Recipe())
            if runner.seconds > _RUINOUS_FACTOR * plain.seconds and self._fits(plain):
                raise UnfitPlanError("it would be far slower than the plain call")
        if not self._fits(runner):
            recipe, runner = self._within_limit(binder, recipe, runner)
        if not self.only_plans:
            if binder.bucket is not None:  # All at once, so that no later size waits.
                with contextlib.suppress(CompilerError):
                    self.problem.target.load(binder.bucket.kernels or ())
            runner.prepare()
        return Bound(binder, recipe, runner)

    def _binder_for(self, recipe: Recipe) -> Binder:
        """One that keeps to the plan's kernels, unless `out` lies in a way of its own."""
        if not recipe.tuned_on:
            return self.binder
        known = _buckets.get(id(recipe))
        _, bucket = known or _buckets.remember(id(recipe), (recipe, bucket_of(self.binder, recipe)))
        ours, theirs = (
            layout_in_spec(x.shape, x.strides) for x in (self.problem.result, bucket.result)
        )
        if self.binder.has_out and ours != theirs:
            return self.binder
        return replace(self.binder, bucket=bucket)

    def adapted(self, choice: Choice) -> Choice:
        recipe = self.read(choice)
        return retiled(as_tuned(self.problem, recipe), recipe).choice(choice.strategy)

    def _within_limit(
        self, binder: Binder, recipe: Recipe, runner: Runner
    ) -> tuple[Recipe, Runner]:
        """A plan holds for its bucket, whose larger sizes may need chunks or a leaner path."""
        assert self.allowed is not None
        if "chunked" not in self.strategies:
            why = 'unless `strategies` includes "chunked"'
            raise self.binder.too_small(self.allowed, runner.peak_bytes, why)
        if recipe.steps or recipe.split:
            try:
                return binder.fitted(recipe, self.allowed)
            except MemoryLimitError:
                if not has_kernels(recipe):  # Kernels need some room, however small the chunk.
                    raise
        path = recipe.path or good_paths(self.problem, self.binder.torch_path)[0]
        return self.binder.modelled(path, self.allowed)

    def tuning_seconds(self, effort: str, call_seconds: float, nearby: Nearby) -> float:
        if guiding(self.binder, nearby):
            return 10 * call_seconds + 0.03
        return min(12 * call_seconds, 2 * call_seconds + 2) + 0.1 * len(self.tensors)

    def tune(self, effort: str, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        decision = self._decide(effort, hints, nearby)
        fallback = decision.fallback and self._allowing_autograd(decision.fallback)
        return replace(decision, choice=self._allowing_autograd(decision.choice), fallback=fallback)

    def _decide(self, effort: str, hints: Sequence[Choice], nearby: Nearby) -> Decision:
        from autolayout.contraction.search.candidates import Candidates
        from autolayout.contraction.search.tuner import Tuner, depth_for

        if self.problem.dtype is None:
            return Decision(self.default(), "only torch.einsum runs on these dtypes")
        if choice := self._staged():
            return Decision(choice, "two stages repeat far less work than chunks of the whole")
        usable = [self._usable(hint) for hint in hints if "staged" not in hint.recipe]
        hinted = list(filter(None, usable)) if usable and usable[0] else []
        if hinted and not hinted[0].steps:
            return Decision(NATIVE, "the plain call won on another machine")
        guide = None if hinted or "native" not in self.strategies else guiding(self.binder, nearby)
        if guide is not None:
            hinted = self._recipes_from(guide)
        depth = depth_for(effort, self.names_compiled, len(nearby.others) > 1 or self._is_gradient)
        depth = replace(depth, may_build=not self._goes_to_torch())
        try:
            with torch.no_grad(), ProgressBar(f"tuning {self.spec.name}") as bar:
                candidates = Candidates(
                    self.binder, self.tensors, self.allowed, self.strategies, bar
                )
                tuner = Tuner(candidates, depth)
                decision = tuner.try_hints(hinted) if hinted else tuner.search()
        except own(RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return Decision(self.default(), "the cost model's choice").under(OUT_OF_MEMORY)
        if self.limit.share is not None and self.allowed is not None:
            decision = decision.under(*short_of_memory(candidates.wanted_bytes, self.allowed))
        statuses = {trial.status for trial in decision.trials}
        if Status.WON in statuses:
            return decision.after_neighbour() if guide and hinted else decision
        if Status.REJECTED in statuses and "chunked" in self.strategies:
            # The cost model would choose what has just failed.
            path = good_paths(self.problem, self.binder.torch_path)[0]
            choice = self.binder.fitted(Recipe(path), self.allowed)[0].choice("chunked")
            return replace(decision, choice=choice, reason="no candidate passed; torch in chunks")
        return replace(decision, choice=self.default(), reason="the cost model's choice")

    def _recipes_from(self, decision: Decision) -> list[Recipe]:
        try:
            theirs = [self.read(x) for x in filter(None, (decision.choice, decision.fallback))]
            return recipes_like(self.binder, theirs, self.may_compile)
        except UnfitPlanError:
            return []

    def _usable(self, hint: Choice) -> Recipe | None:
        """Another machine's recipe, as it binds here."""
        try:
            if self.settings.effort != "quick" and hint.strategy != "native":
                return self._bind(
                    replace(retiled(self.problem, self.read(hint)), tuned_on=())
                ).recipe
            return self.bind(hint).recipe
        except UnfitPlanError:
            return None
