"""Gradients of any order: the backward pass of a contraction is again made of contractions.

Nothing that is saved depends on the plan, so checkpointing may recompute the forward pass under
another one.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from autolayout import settings
from autolayout.contraction import ranks
from autolayout.contraction.arguments import Options
from autolayout.contraction.out import plain_call
from autolayout.contraction.planning.costs import rates_of
from autolayout.contraction.planning.equation import LETTERS
from autolayout.contraction.planning.path_search import good_paths
from autolayout.contraction.planning.paths import PathStep, left_to_right, path_seconds, walk
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.stepwise import in_letters
from autolayout.contraction.planning.torch_rules import torch_einsum
from autolayout.contraction.prepare import Run, without_autocast
from autolayout.contraction.runtime import overflow
from autolayout.contraction.runtime.binding import Binder
from autolayout.contraction.saved import copy_of, to_copy
from autolayout.contraction.short_steps import is_free
from autolayout.errors import PlanMissError
from autolayout.hardware.devices import backend_for
from autolayout.hardware.memory import SURELY_FREE_BYTES
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.lazy import lazy
from autolayout.support.strides import order_of
from autolayout.torch_api.einsum import einsum_along
from autolayout.torch_api.modes import interception, is_wanted, saved_tensor_hooks_active
from autolayout.torch_api.tensors import is_batched_gradient

Contract = Callable[[str, Sequence[Tensor], Options], Tensor]

# Intermediates are recomputed and kept for the backward pass up to this size, or to this many
# times the operands and the result. Beyond, each gradient is one contraction, made in chunks.
_SWEEP_BYTES = 256 << 20
_SWEEP_FACTOR = 4
# They are kept from the forward pass on, if steps are long enough to be calls of their own.
_KEPT_BYTES = 64 << 20
_KEPT_FACTOR = 4
_KEPT_FROM_SECONDS = 3e-4
UNTUNED_PRODUCTS = 1 << 12
_COPIES_PER_LIMIT = 4


@dataclass(frozen=True)
class _Term:
    """A tensor without its diagonals and size-1 dimensions."""

    labels: str
    tensor: Tensor


class Differentiable:
    """A bound contraction, and how to differentiate it."""

    def __init__(self, run: Run, contract: Contract, binder: Binder, options: Options) -> None:
        self.forward = run
        self.settings = settings.current()
        self.group = options.group
        self._contract, self._binder = contract, binder
        self._copied: list[int] | None = None
        problem = self._problem = binder.problem
        self._options = options._replace(dtype=problem.result.dtype, optimize=None)
        self._contiguous = self._options._replace(layout="contiguous")
        self._any = self._options._replace(layout="any")
        self._labels = ["".join(dict.fromkeys(x.long_labels())) for x in problem.wholes]
        self._own = [self._as_in_memory(i) for i in range(len(problem.operands))]
        self._is_free = is_free(binder, options)
        # Hundreds of tiny steps are not worth a plan each.
        self._is_network = self._is_free and not problem.equation.suits_torch

    def __call__(self, operands: Sequence[Tensor]) -> Tensor:
        if self._copied is None:
            self._copied = to_copy(self._binder, [x.requires_grad for x in operands])
        copied = self._copied if self._copied and self._has_room_for(self._copied) else []
        copies = [copy_of(operands[i], recycle=not self._binder.limited) for i in copied]
        return _Contraction.apply(self, copied, *operands, *copies)

    def _has_room_for(self, copied: list[int]) -> bool:
        """Copies that are saved stay beside the working memory of both passes."""
        problem, binder = self._problem, self._binder
        nbytes = sum(problem.operands[i].nbytes() for i in copied)
        if nbytes <= SURELY_FREE_BYTES and not binder.limited:
            return True
        allowed = backend_for(problem.result.device).allowed_bytes(binder.limit)
        return allowed is None or nbytes <= allowed // _COPIES_PER_LIMIT

    def keeping(self, operands: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """The result, and the intermediates that the backward pass would else compute again."""
        if self._keeps and not saved_tensor_hooks_active():
            steps, result = self._sweep or [], self._problem.result
            terms = {i: self._term(i, x) for i, x in enumerate(operands)}
            order = [result.labels[dim] for dim in order_of(result.shape, result.strides)]
            try:
                inputs = [self._value(number, steps, terms) for number in steps[-1].numbers]
                labels = "".join(label for label in order if label in self._labels[-1])
                made = self._product(inputs, labels, self._contiguous).tensor
            except PlanMissError:  # Release 0.1.0 tuned no such step.
                self._keeps = False
            else:
                kept = [terms[len(operands) + i].tensor for i in range(len(steps) - 1)]
                if not (made.is_cpu and overflow.is_suspect(made, operands, self._binder.limited)):
                    return made.as_strided(result.shape, result.strides), kept
        return self.forward(operands), []

    @lazy
    def _keeps(self) -> bool:
        problem = self._problem
        is_exact = problem.dtype not in (None, *HALF_DTYPES)  # Else each would be rounded.
        if not (self._is_free and is_exact and (steps := self._sweep)):
            return False
        early = steps[:-1]
        kept = sum(problem.count(step.output) for step in early) * problem.result.dtype.itemsize
        products = sum(problem.count(frozenset().union(*step.inputs)) for step in early)
        given = sum(x.nbytes() for x in problem.wholes)
        is_long = products / rates_of(problem).products > _KEPT_FROM_SECONDS * len(steps)
        return is_long and kept <= max(_KEPT_BYTES, _KEPT_FACTOR * given)

    @lazy
    def _sweep(self) -> list[PathStep] | None:
        """The steps of a reverse sweep, which shares its work between the gradients."""
        problem, count = self._problem, len(self._problem.operands)
        if count < 3 or self._binder.limited or self.group is not None or not problem.is_local():
            return None
        known = left_to_right(count) if problem.equation.suits_torch else self._binder.torch_path
        path = good_paths(problem, known, for_specs=True)[0]
        steps = list(walk(self._labels[:-1], self._labels[-1], path))
        kept = sum(problem.count(step.output) for step in steps) * problem.result.dtype.itemsize
        given = sum(x.nbytes() for x in problem.wholes)
        return steps if kept <= max(_SWEEP_BYTES, _SWEEP_FACTOR * given) else None

    def backward(
        self, gradient: Tensor, saved: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """`saved` has the operands, and then the intermediates if they were kept."""
        saved, kept = saved[: len(needs)], saved[len(needs) :]
        if is_batched_gradient(gradient):
            return self._by_torch(gradient, saved, needs)
        # The gradient of a complex product has the other factors conjugated. Conjugating the
        # incoming gradient and the results instead spares a copy of every operand.
        flips = gradient.is_complex()
        terms = {i: self._term(i, x) for i, x in enumerate(saved) if x is not None}
        incoming = self._term(-1, gradient.conj() if flips else gradient)
        if self._sweep is None:
            found = {
                i: self._gradient(incoming, [t for j, t in terms.items() if j != i], self._own[i])
                for i, needed in enumerate(needs)
                if needed
            }
        else:
            # A gradient of the gradient needs intermediates that have a graph.
            for index, tensor in enumerate(() if torch.is_grad_enabled() else kept):
                assert tensor is not None
                labels = "".join(sorted(self._sweep[index].output))
                terms[len(needs) + index] = _Term(labels, tensor)
            found = self._swept(self._sweep, terms, incoming, needs)
            if self._has_overflowed(found, gradient, saved):
                return self._by_torch(gradient, saved, needs)
        return [self._like_operand(i, found[i], flips) if x else None for i, x in enumerate(needs)]

    def _has_overflowed(
        self, found: dict[int, _Term], gradient: Tensor, saved: Sequence[Tensor | None]
    ) -> bool:
        """Whether the sweep's own path may have spoilt a gradient that torch's could give."""
        if not self._checks_sweep or interception():
            return False
        return any(
            overflow.is_suspect(
                term.tensor, [gradient, *saved[:i], *saved[i + 1 :]], self._binder.limited
            )
            for i, term in found.items()
        )

    @lazy
    def _checks_sweep(self) -> bool:
        problem, theirs = self._problem, self._binder.torch_path
        path = tuple([step.numbers for step in self._sweep or ()])
        return (
            problem.equation.suits_torch
            and self._binder.checks_result(Recipe(path))
            and path_seconds(problem, theirs) <= overflow.affordable_seconds(problem, path)
        )

    def _by_torch(
        self, gradient: Tensor, saved: Sequence[Tensor | None], needs: Sequence[bool]
    ) -> list[Tensor | None]:
        """Differentiate torch's own forward pass: its einsum takes no batched gradient."""
        problem, create_graph = self._problem, torch.is_grad_enabled()
        home, dtype = problem.result.device, problem.result.dtype
        with torch.enable_grad(), torch.autocast(home.type, enabled=False):
            # An operand that was not saved has no part in any gradient's value.
            operands = [
                torch.zeros(o.shape, dtype=o.dtype, device=o.device, requires_grad=True)
                if x is None
                else x.view_as(x)  # One tensor may be several operands.
                for x, o in zip(saved, problem.operands, strict=True)
            ]
            converted = [x.to(home, dtype) for x in operands]
            result = plain_call(problem.equation.text, converted, "same", None)
            wanted = list(itertools.compress(operands, needs))
            found = iter(torch.autograd.grad(result, wanted, gradient, create_graph=create_graph))
        return [next(found) if needed else None for needed in needs]

    def _swept(
        self, steps: list[PathStep], terms: dict[int, _Term], incoming: _Term, needs: Sequence[bool]
    ) -> dict[int, _Term]:
        count, wanted = len(needs), list(needs)
        for step in steps:
            wanted.append(any(wanted[number] for number in step.numbers))

        found = {len(wanted) - 1: incoming}
        for made, step in reversed(list(enumerate(steps, count))):
            if wanted[made]:
                outer = found.pop(made)
                for side, number in enumerate(step.numbers):
                    if wanted[number]:
                        labels = self._own[number] if number < count else step.inputs[side]
                        other = self._value(step.numbers[1 - side], steps, terms)
                        found[number] = self._gradient(outer, [other], labels)
            terms.pop(made, None)
        return found

    def _value(self, number: int, steps: list[PathStep], terms: dict[int, _Term]) -> _Term:
        """An operand, or an intermediate that is computed again and added to `terms`."""
        pending = [number]  # A chain of a thousand operands is too deep for recursion.
        while number not in terms:
            step = steps[pending[-1] - len(self._problem.operands)]
            if missing := [i for i in step.numbers if i not in terms]:
                pending += missing
            else:
                inputs, labels = [terms[i] for i in step.numbers], "".join(sorted(step.output))
                terms[pending.pop()] = self._product(inputs, labels, self._any)
        return terms[number]

    def _as_in_memory(self, index: int) -> str:
        """An operand's labels as they lie in memory, so that autograd keeps its gradient as is."""
        operand = self._problem.operands[index]
        labels = [operand.labels[dim] for dim in order_of(operand.shape, operand.strides)]
        return "".join(label for label in dict.fromkeys(labels) if label in self._labels[index])

    def _gradient(self, outer: _Term, others: list[_Term], labels: str | frozenset[str]) -> _Term:
        """The gradient for a tensor with these labels. It is constant along those it lacks."""
        inputs = [outer, *others]
        present = set().union(*(term.labels for term in inputs))
        options = self._contiguous if isinstance(labels, str) else self._any
        ordered = labels if isinstance(labels, str) else sorted(labels)
        made = self._product(inputs, "".join(x for x in ordered if x in present), options)
        absent = "".join(label for label in ordered if label not in present)
        if not absent:
            return made
        sizes = [self._problem.sizes[label] for label in absent]
        return _Term(absent + made.labels, made.tensor.expand(*sizes, *made.tensor.shape))

    def _product(self, inputs: list[_Term], labels: str, options: Options) -> _Term:
        terms, tensors = [term.labels for term in inputs], [term.tensor for term in inputs]
        problem, present = self._problem, set("".join(terms))
        if len(present) > len(LETTERS):
            return _Term(labels, self._contract(f"{','.join(terms)}->{labels}", tensors, options))
        equation = in_letters(terms, labels)
        is_tiny = self._is_network and problem.count(present) < UNTUNED_PRODUCTS
        if is_tiny and all(tensor.dtype == options.dtype for tensor in tensors):
            with without_autocast(problem):
                made = einsum_along(equation, tensors, None)
            return _Term(labels, made.contiguous() if options is self._contiguous else made)
        return _Term(labels, self._contract(equation, tensors, options))

    def _term(self, index: int, tensor: Tensor) -> _Term:
        labels = self._labels[index]
        if len(labels) == tensor.dim():
            return _Term(labels, tensor)
        operand = self._problem.operands[index] if index >= 0 else self._problem.result
        held = operand.long_labels()
        view = in_letters(["".join(held)], labels)
        tensor = tensor.squeeze()
        return _Term(labels, tensor if len(held) == len(labels) else torch_einsum(view, tensor))

    def _like_operand(self, index: int, term: _Term, flips: bool) -> Tensor:
        operand, labels = self._problem.operands[index], self._labels[index]
        tensor = term.tensor
        if term.labels != labels:
            tensor = tensor.permute([term.labels.index(label) for label in labels])
        if flips:
            tensor = tensor.conj().resolve_conj() if operand.dtype.is_complex else tensor.real
        if tensor.device != operand.device:
            tensor = tensor.to(operand.device)
        if len(labels) == len(operand.shape):
            return tensor
        if tensor.numel() == math.prod(operand.shape):
            return tensor.view(operand.shape)
        zeros = tensor.new_zeros(operand.shape)
        self._term(index, zeros).tensor.copy_(tensor)
        return zeros


class _Contraction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, plan: Differentiable, copied: list[int], *tensors: Tensor) -> Tensor:
        """`tensors` has the operands, and then the copies to save for those in `copied`."""
        operands = tensors[: len(tensors) - len(copied)]
        copies = dict(zip(copied, tensors[len(operands) :], strict=True))
        needs = ctx.needs = ctx.needs_input_grad[2 : 2 + len(operands)]
        alone = needs.count(True) == 1  # An operand is needed only for the others' gradients.
        # A checkpoint compares only the metadata of saved tensors. Without a mark, it would take
        # what torch's einsum saves in a recomputation for these, and the gradients would be wrong.
        mark = operands[0].new_empty(0) if saved_tensor_hooks_active() else None
        saved = [None if alone and needs[i] else copies.get(i, x) for i, x in enumerate(operands)]
        result, kept = plan.keeping(operands)
        ctx.save_for_backward(mark, *saved, *kept)
        ctx.plan = plan
        # Autograd forbids changing a view in place if a custom function made it.
        return result.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan = ctx.plan
        # Backward may run in another thread, or after a `with configure(...)` has ended.
        with settings.using(plan.settings):
            _, *saved = ranks.jointly(plan.group, "starting backward", lambda: ctx.saved_tensors)
            needs = ctx.needs
            if plan.group is None:  # `autograd.grad` may ask for fewer, as for forces.
                needs = [x and is_wanted(edge[0]) for x, edge in zip(needs, ctx.next_functions)]  # noqa: B905
            found = plan.backward(gradient, saved, needs) if any(needs) else [None] * len(needs)
        return None, None, *found, *[None] * (len(ctx.needs_input_grad) - 2 - len(found))
