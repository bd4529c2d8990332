"""Runs ways of making a call on trial inputs, and compares them with the plain call."""

import cmath
import functools
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from autolayout.engine.spec.containers import leaves, outline, tensors_in
from autolayout.engine.tuning.check import Distance, mismatch, tolerance
from autolayout.engine.tuning.float32 import in_float32, is_as_close
from autolayout.engine.tuning.noise import noise_like
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.findings import Findings
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.probe import Probe, is_strided
from autolayout.functions.effects.sandbox import Sandbox
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.copies import memory_of
from autolayout.functions.search.backward import Backward, detached
from autolayout.functions.search.rounding import other_rounding
from autolayout.hardware.memory import is_out_of_memory
from autolayout.support.dtypes import HALF_DTYPES
from autolayout.support.interrupts import own
from autolayout.support.lazy import lazy
from autolayout.torch_api.tensors import next_node_number

_SAMPLE = 64
# One ReLU that falls the other way changes a gradient a hundred times more than all rounding, and
# a run has few such events or none. Larger errors make sure that the measured run has some.
_GRADIENT_GAIN = 16.0


@dataclass(frozen=True)
class StepResult:
    result: Any
    gradients: list[Tensor | None]


@dataclass
class Reference:
    """All that one plain call leaves behind."""

    call: Invocation
    step: StepResult
    buffers: list[Tensor]
    generators: dict[Any, bytes]
    # By the gain of the rounding errors, measured when a check first needs it.
    noise: dict[float, dict[int, Distance]] = field(default_factory=dict)
    exact: dict[int, Tensor] | None = None  # Likewise, if it computes in 16 bits.

    def tensors(self) -> list[Tensor]:
        return tensors_in((self.step.result, self.buffers, self.step.gradients))


class Checker:
    def __init__(self, described: CallSpec, probe: Probe, backward: Backward | None = None) -> None:
        """`probe` has watched the plain call on the trial inputs."""
        self.graph: OutputGraph | None = None
        self.call = detached(probe.given)
        self.sandbox = probe.sandbox or Sandbox(probe.given, probe.findings.buffers)
        self.probe = probe
        self.backward = backward
        self._plain = described.callee.function
        self._backend = described.backend

    def step(self, function: Function, call: Invocation | None = None) -> StepResult:
        """What a candidate is timed on: the call, and backward where gradients are needed."""
        call = call or self.call
        result = self.apply(function, call)
        return StepResult(result, self.backward.gradients(result, call) if self.backward else [])

    def apply(self, function: Function, call: Invocation) -> Any:
        """Make a call in the sandbox."""
        run = functools.partial(self.sandbox.inside(call).apply, function)
        return self.sandbox.drawing(run) if self.probe.findings.draws else run()

    def reference(self, made: StepResult, call: Invocation | None = None) -> Reference:
        """Keep the result of a plain step that began in the rewound sandbox."""
        buffers = [buffer.clone() for buffer in self.sandbox.buffers]
        return Reference(call or self.call, made, buffers, self.sandbox.generator_states())

    def plain_reference(self, call: Invocation | None = None) -> Reference:
        self.sandbox.rewind()
        return self.reference(self.step(self._plain, call), call)

    def read_graph(self) -> OutputGraph:
        """From a run of its own: under the probe, some of torch's operators save other tensors."""
        first_node = next_node_number()
        outputs = tensors_in(self.apply(self._plain, self.call))
        self.graph = OutputGraph.of(outputs, self.call.tensors, first_node)
        return self.graph

    def rehearsal(
        self, call: Invocation, function: Function | None = None, sandbox: Sandbox | None = None
    ) -> Probe:
        """Other values may take the function down a path that has effects, or that raises."""
        return Probe(
            function or self._plain, call, self._backend, sandbox or True, self.probe.findings.path
        )

    def trial_effect(self) -> Findings | None:
        """Rehearse what a trial adds to the real call: backward, the sandbox, and a second notice.

        Returns the findings, if they hold an effect.
        """
        findings, backward = self.probe.findings, self.backward
        if backward is None and not (findings.has_state or findings.is_notice):
            return None
        rehearsal = self.rehearsal(self.call, sandbox=self.sandbox)
        seen = rehearsal.findings

        def step(*_: Any, **__: Any) -> None:
            result = rehearsal.call.apply(self._plain)
            if backward is not None:
                in_backward.append(len(seen.draws))
                backward.gradients(result, self.call)

        in_backward: list[int] = []
        rehearsal.run(step, with_backward=True)
        findings.terms += seen.terms * bool(backward)
        if in_backward and len(seen.draws) > in_backward[0]:
            seen.effect = seen.effect or "it draws random numbers"
        if seen.effect and in_backward:
            seen.effect = f"in backward, {seen.effect}"
        return seen if seen.effect else None

    def recheck(
        self, function: Function, reference: Reference, call: Invocation | None = None
    ) -> str | None:
        """Run a candidate in the rewound sandbox, and say how it differs."""
        self.sandbox.rewind()
        return self.difference(self.step(function, call or reference.call), reference)

    def difference(self, made: StepResult, reference: Reference) -> str | None:
        """How a step that has just ended differs from the plain call's, or None."""
        ours, theirs = made.result, reference.step.result
        if outline(ours) != outline(theirs):
            return "its result has another structure"
        # Measuring the noise rewinds the sandbox.
        buffers = [buffer.clone() for buffer in self.sandbox.buffers]
        same_draws = self.sandbox.generator_states() == reference.generators
        for got, want in zip(leaves(ours), leaves(theirs), strict=True):
            if fault := self._leaf_difference(got, want, reference):
                return fault
        for got, want in zip(buffers, reference.buffers, strict=True):
            if fault := self._tensor_difference(got, want, reference):
                return f"in a buffer, {fault}"
        if not same_draws:
            return "it draws other random numbers"
        return self._gradient_difference(made.gradients, reference)

    def _gradient_difference(self, ours: list[Tensor | None], reference: Reference) -> str | None:
        theirs = reference.step.gradients
        # A gradient that is zero in exact arithmetic, as a bias's before a norm, is all rounding.
        sizes = [g.to_dense().abs().mean().item() for g in theirs if g is not None and g.numel()]
        scale = max(filter(cmath.isfinite, sizes), default=0.0)
        for got, want in zip(ours, theirs, strict=True):
            if got is None or want is None:
                if got is not want:
                    return "it differs in which gradients exist"
            elif fault := self._tensor_difference(
                got.to_dense(), want.to_dense(), reference, scale, _GRADIENT_GAIN
            ):
                return f"in a gradient, {fault}"
        return None

    def _leaf_difference(self, got: Any, want: Any, reference: Reference) -> str | None:
        if isinstance(got, Tensor) and isinstance(want, Tensor):
            return self._tensor_difference(got, want, reference)
        if type(got) is type(want) and isinstance(want, float | complex):
            allowed = tolerance(self._coarsest or torch.float32, self.probe.findings.terms)
            same = cmath.isclose(got, want, rel_tol=allowed) or (got != got and want != want)
        else:
            same = type(got) is type(want) and got == want
        return None if same else "a value in its result differs"

    def _tensor_difference(
        self, got: Tensor, want: Tensor, reference: Reference, scale: float = 0.0, gain: float = 1.0
    ) -> str | None:
        """First by a bound on rounding errors, and beyond that by their measured effect."""
        if (got.shape, got.dtype, got.device) != (want.shape, want.dtype, want.device):
            return mismatch(got, want, 1)
        if want.dtype is torch.complex32:  # Torch cannot compare these.
            got, want = (torch.view_as_real(t.resolve_conj()) for t in (got, want))
        if torch.equal(got, want):
            return None
        # A result is only as exact as the coarsest step on the way to it, as under autocast.
        dtype, coarsest = want.dtype, self._coarsest
        if coarsest and want.is_floating_point() and coarsest.itemsize < want.element_size():
            dtype = coarsest
        fault = mismatch(got.to(dtype), want.to(dtype), self.probe.findings.terms, scale)
        if fault is None or not (want.is_floating_point() or want.is_complex()):
            return fault
        exact = self._exact(reference).get(id(want)) if coarsest else None
        if exact is not None and is_as_close(got, want, exact):
            return None
        distance = Distance.of(got, want)
        noise = self._noise(reference, gain).get(id(want)) if distance.may_be_rounding() else None
        if noise is None:
            return fault
        if distance.is_like(noise):
            return None
        return f"{fault}: {distance.norm:.2g} of the norm, and rounding explains {noise.norm:.2g}"

    def _noise(self, reference: Reference, gain: float) -> dict[int, Distance]:
        """How far other rounding errors move each tensor of the reference, by its `id`."""
        if gain not in reference.noise:
            noise = reference.noise[gain] = {}
            disturbed = self._under(other_rounding(gain), reference.call)
            pairs = zip(disturbed.tensors() if disturbed else (), reference.tensors(), strict=False)
            for got, want in pairs:
                is_real = want.is_floating_point() or want.is_complex()
                if is_real and is_strided(want) and want.numel() and got.shape == want.shape:
                    noise[id(want)] = Distance.of(got, want)
        return reference.noise[gain]

    def _exact(self, reference: Reference) -> dict[int, Tensor]:
        """Each tensor of the reference as float32 gives it, by its `id`."""
        if reference.exact is None:
            wide = None if self.backward else self._under(in_float32(), reference.call)
            pairs = zip(reference.tensors(), wide.tensors() if wide else (), strict=False)
            reference.exact = {id(want): got for want, got in pairs if is_strided(want)}
        return reference.exact

    def _under(
        self, arithmetic: AbstractContextManager[None], call: Invocation
    ) -> Reference | None:
        rehearsal = self.rehearsal(call, sandbox=self.sandbox)

        def step(*_: Any, **__: Any) -> Reference:
            with arithmetic:
                made = self.step(self._plain, call)
            return self.reference(made, call)

        self.sandbox.rewind()
        try:
            return rehearsal.run(step, with_backward=True)
        except own(Exception) as error:
            if is_out_of_memory(error):
                raise
            return None

    @lazy
    def _coarsest(self) -> torch.dtype | None:
        # Float32 steps in float64 work are mostly masks and constants, which excuse nothing.
        halves = self.probe.findings.dtypes.intersection(HALF_DTYPES)
        return max(halves, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    @lazy
    def on_noise(self) -> Reference | None:
        """The plain call with noise for its constant arguments, on which any code may agree."""
        if self.probe.findings.is_fragile and self.probe.findings.branches:
            return None
        constant = [tensor for tensor in self.call.tensors if _is_constant(tensor)]
        floats = [t for t in constant if t.is_floating_point() or t.is_complex()]
        # Integers that are constant beside real data are masks, which mean what they say.
        choices = [constant, floats] if len(constant) == len(self.call.tensors) else [floats]
        for chosen in filter(None, choices):
            for positive in (False, True):
                if reference := self._try_noise(chosen, positive):
                    return reference
        return None

    def _try_noise(self, chosen: list[Tensor], positive: bool) -> Reference | None:
        noise = {}
        for seed, tensor in enumerate(chosen):
            values = noise_like(tensor, seed)
            if positive and values.is_floating_point():
                memory_of(values).abs_().clamp_(0.05, 0.95)
            noise[id(tensor)] = values.requires_grad_(tensor.requires_grad)
        call = self.call.swapped(noise)
        rehearsal = self.rehearsal(call)
        try:
            if not tensors_in(rehearsal.run(self._plain)) or rehearsal.findings.effect:
                return None
            if rehearsal.findings.has_state and not self.probe.findings.has_state:
                return None
            return self.plain_reference(call)
        except own(Exception):
            return None


def _is_constant(tensor: Tensor) -> bool:
    if tensor.numel() < 2:
        return False
    data = tensor.detach()
    first = data[(0,) * data.dim()]
    corner = data[(slice(None, max(2, int(_SAMPLE ** (1 / data.dim())))),) * data.dim()]
    return bool((corner == first).all()) and torch.equal(data, first.expand_as(data))
