"""Contiguous copies for functions that cannot take the strides of their arguments."""

from typing import Any

import torch

from autolayout.engine.spec.containers import tensors_in
from autolayout.functions.callee import Callee
from autolayout.functions.effects.output_graph import OutputGraph
from autolayout.functions.effects.probe import Probe
from autolayout.functions.effects.sandbox import Sandbox
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.copies import Copies, CopyStep, overwrite
from autolayout.hardware.devices import backend_for
from autolayout.support.interrupts import own, suppress
from autolayout.support.strides import is_inflated
from autolayout.torch_api.tensors import is_ordinary_tensor, next_node_number

_TORCHS_WORDS = (
    "view size is not compatible with input tensor's size and stride",
    "self.stride(-1) must be 1 to view",
    "Tensor must have a last dimension with stride 1",
    "Tensor must have a stride divisible by 2",
    "must be divisible by 2 to view",
)


def is_stride_error(error: BaseException) -> bool:
    """Whether torch refused a tensor only because of its strides."""
    return type(error) is RuntimeError and any(words in str(error) for words in _TORCHS_WORDS)


def contiguous_steps(call: Invocation) -> tuple[CopyStep, ...]:
    """A step for each argument that is not contiguous."""
    return tuple(
        CopyStep("an argument", position, tuple(range(tensor.dim())))
        for position, tensor in enumerate(call.tensors)
        if is_ordinary_tensor(tensor) and not tensor.is_contiguous()
    )


class OnCopies:
    """Runs a function on contiguous copies, and carries its writes over to the originals."""

    def __init__(self, callee: Callee) -> None:
        self._function = callee.function
        self._unseen_writes = callee.code_facts.may_need_contiguous
        # A kernel that ignores strides does run plain, and its backward then checks the argument.
        self._checks_saved = callee.options.contiguous_only
        self._changed: list[int] | None = None  # Which copies changed when that was last looked at.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = Invocation(args, kwargs)
        first_node = next_node_number()
        copies = Copies(call, contiguous_steps(call))
        looks = self._unseen_writes and self._may_read(copies)
        sums = copies.fingerprints() if looks else []
        result = None
        try:
            result = copies.call.apply(self._function)
        finally:
            if looks:
                self._changed = copies.changed_since(sums)
            known = sorted({*copies.written(), *(self._changed or ())})
            if self._unseen_writes and not looks:
                _copy_back_quietly(copies, known)
            result = copies.write_back(result, known)
        # The result may be of any kind, and a function that writes has changed the graph.
        watched = self._checks_saved and copies.tensors and not copies.written()
        outputs = [t for t in tensors_in(result) if t.layout is torch.strided] if watched else []
        if any(tensor.grad_fn is not None for tensor in outputs):
            graph = OutputGraph.of(outputs, copies.tensors, first_node)
            if not any(tensor.is_inference() for tensor in copies.originals):
                graph.watch(outputs, copies.originals)
        return result

    def _may_read(self, copies: Copies) -> bool:
        """A fingerprint waits for an accelerator, so there only the first call takes any."""
        if all(copy.is_cpu for copy in copies.tensors):
            return True
        backends = (backend_for(copy.device) for copy in copies.tensors)
        return self._changed is None and not any(each.is_capturing() for each in backends)


def _copy_back_quietly(copies: Copies, known: list[int]) -> None:
    """In case the function wrote to the other copies too. If not, no value or version changes."""
    for index, (original, copy) in enumerate(zip(copies.originals, copies.tensors, strict=True)):
        if index not in known and not is_inflated(original):
            overwrite(original, copy)


class Unplanned:
    """The plain call, for calls that were never probed. Its first run learns if it needs copies."""

    def __init__(self, callee: Callee) -> None:
        self._callee = callee
        self._known: Function | None = None

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._known is not None:
            return self._known(*args, **kwargs)
        callee, call = self._callee, Invocation(args, kwargs)
        steps = contiguous_steps(call)
        if not steps:
            self._known = callee.function
        elif callee.options.contiguous_only and callee.code_facts.may_need_contiguous:
            self._known = OnCopies(callee)
        else:
            try:
                result = call.apply(callee.function)
            except own(RuntimeError) as error:
                if not is_stride_error(error) or (rest := rest_of(callee, call)) is None:
                    raise
                self._known, call = OnCopies(callee), rest
            else:
                self._known = callee.function
                return result
        return call.apply(self._known)


def rest_of(callee: Callee, call: Invocation) -> Invocation | None:
    """After a stride error: the call to make on copies, or None if the failed run had an effect.

    A rehearsal shows what that run did. The buffers that it has updated are not updated again.
    """
    probe = Probe(callee.function, call, backend_for(call.tensors[0].device), rehearsal=True)
    with suppress(RuntimeError):
        probe.run(callee.function)
    sandbox = Sandbox(call, probe.findings.buffers)
    has_all = probe.findings.buffers == set(sandbox.origins.values())
    return sandbox.inside(call) if has_all and not probe.findings.effect else None
