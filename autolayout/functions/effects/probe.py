"""One run of a function, watched: may it be run again, and on other layouts?"""

import contextlib
import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import set_multithreading_enabled

from autolayout.engine.spec.arguments import extras_of, is_plain_value
from autolayout.engine.spec.containers import leaves, tensors_in
from autolayout.functions.effects import draws
from autolayout.functions.effects.fusable import fusable_seconds
from autolayout.functions.effects.path import Path, Stopped
from autolayout.functions.effects.safe_operators import is_safe
from autolayout.functions.effects.sandbox import Sandbox, is_whole
from autolayout.functions.effects.watch import Watch
from autolayout.functions.invocation import Invocation
from autolayout.functions.options import Function
from autolayout.functions.runtime.copies import fingerprint
from autolayout.hardware.devices import CPU, META, Backend, backend_for, with_index
from autolayout.targets.lookup import on_host
from autolayout.torch_api.cover import Cover
from autolayout.torch_api.layouts import depends_on_layout
from autolayout.torch_api.modes import in_backward, watching_operators
from autolayout.torch_api.schemas import operator_name, written_arguments
from autolayout.torch_api.tensors import storage_id

_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional", "symm_mem")
_READS_STRIDES = ("as_strided", "as_strided_copy", "as_strided_scatter")
_READS_VALUES = ("_local_scalar_dense", "item", "is_nonzero", "equal", "allclose")
_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm", "matmul", "linear", "mv", "addmv", "dot")
_MAX_TERMS = 1 << 20


class Probe:
    """Watches one run of a call: its operators here, and its Python through a `Watch`.

    Without `rehearsal` the run is the real call, and goes to its end. A rehearsal runs in a
    sandbox, a new one unless it is given, and is stopped before its first effect outside that.
    """

    def __init__(
        self,
        function: Function,
        call: Invocation,
        backend: Backend,
        rehearsal: Sandbox | bool = False,
        harmless: Path | None = None,
    ) -> None:
        self.cover: Cover | None = None  # Under which operators are tuned as they run.
        self.given = call
        self.sandbox = Sandbox(call) if rehearsal is True else rehearsal or None
        self.call = self.sandbox.inside(call) if self.sandbox else call
        # The host, and each device that the function has used.
        self.backends = list(dict.fromkeys((backend_for(CPU), backend)))
        self.watch = Watch(function, self.call, bool(rehearsal), harmless)
        self.findings = self.watch.findings
        self._arguments = {storage_id(tensor) for tensor in call.tensors}
        self._fresh: set[int] = set()
        self._expects_backward = False
        self._has_drawn = False

    def obstacle(self) -> str | None:
        """Why the function must not run twice, where that is known without running it."""
        return "it holds a distributed module" if self.watch.snapshot.distributed else None

    def run(self, function: Function, with_backward: bool = False, in_python: bool = True) -> Any:
        """Call `function`. A rehearsal that was stopped returns None.

        Without `in_python`, only its operators are watched.
        """
        self._expects_backward, findings = with_backward, self.findings
        sums = [fingerprint(tensor) for tensor in self.call.tensors]
        result, work = None, functools.partial(self.call.apply, function)
        try:
            # Python is watched in this thread alone, and an accelerator's backward has its own.
            with (
                watching_operators(self._on_operator),
                contextlib.suppress(Stopped),
                set_multithreading_enabled(not with_backward),
            ):
                result = self.watch.run(work, self._on_memory) if in_python else work()
        finally:
            if self.sandbox is not None:
                self.sandbox.give_back()
            if sums != [fingerprint(tensor) for tensor in self.call.tensors]:
                findings.effect = None  # No other is as grave.
                findings.add_effect("it writes to an argument")
        names = self.watch.reach.user_names
        if self.watch.reads_values:
            findings.branches, findings.unsafe = True, findings.unsafe or self.watch.reads_values
        if "grad" in names and any(tensor.requires_grad for tensor in self.call.tensors):
            findings.layout_matters = "it may read an argument's .grad, which a copy lacks"
        findings.terms = min(findings.terms, _MAX_TERMS)
        is_open = not (with_backward or findings.has_grave_effect)
        if is_open and (reason := self._unrepeatable(result)):
            findings.add_effect(reason)
        return result

    def _unrepeatable(self, result: Any) -> str | None:
        outside = self.watch.snapshot.storages
        for leaf in leaves(result):
            if not issubclass(type(leaf), Tensor):
                if not is_plain_value(leaf):
                    self.findings.keeps_state = True
                    return f"it returns a {type(leaf).__name__}, which cannot be checked"
            elif type(leaf) not in (Tensor, torch.nn.Parameter) or not is_strided(leaf):
                return "it returns a sparse, nested, quantized or subclassed tensor"
            elif extras := extras_of(leaf):
                return f"it returns a tensor with {extras}, which cannot be checked"
            elif storage_id(leaf) in self._arguments:
                self.findings.keeps_state = True
                return "it returns a view of an argument"
            elif storage_id(leaf) not in self._fresh and storage_id(leaf) in outside:
                return "it returns a view of outside state"
        return None

    def _on_operator(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.watch.stopped:  # A bare `except` has gone on.
            raise Stopped
        namespace, name = operator_name(operator)
        # A custom operator may be written in Python, which must be watched too.
        with self.watch.paused() if namespace == "aten" else contextlib.nullcontext():
            self._before(operator, args, kwargs)
            inputs = tensors_in((args, kwargs))
            self._on_devices({kwargs.get("device"), *(tensor.device for tensor in inputs)})
            result = self._call(operator, namespace, args, kwargs)
            outputs = tensors_in(result)
            if self._has_drawn:
                self.findings.draws.append((name, [_live_layout(t) for t in inputs + outputs]))
            if namespace == "aten" and outputs and depends_on_layout(name, args, outputs[0]):
                self.findings.delicate.append((name, [_live_layout(t) for t in inputs]))
            self._on_result(operator, name, inputs, outputs)
            if self.findings.unsafe is None and not (
                namespace == "profiler"
                or (namespace == "aten" and is_safe(operator, name, args, outputs))
            ):
                self.findings.unsafe = "item" if name == "_local_scalar_dense" else name
        return result

    def _before(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        namespace, name = operator_name(operator)
        self.findings.operator_calls += 1
        if namespace in _COLLECTIVES:
            self.watch.note("it uses a collective")
        if name == "_print":
            self.watch.note("it prints")
        if in_backward() and not self._expects_backward:
            self.watch.note("it runs a backward pass")
        for index, keyword in _writes(operator, name, args):
            for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(keyword)):
                self._on_write(tensor)
        is_named = name in self.watch.reach.user_names
        if name in _READS_STRIDES or (name == "as_strided_" and is_named):
            self.findings.layout_matters = "it calls as_strided, so its values depend on the layout"
        self.findings.branches |= name in _READS_VALUES

    def _call(
        self, operator: Any, namespace: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """An accelerator's fused kernels draw from its default generator, and take no other."""
        run = functools.partial(operator, *args, **kwargs)
        run = run if self.cover is None else functools.partial(self.cover.run, run)
        self._has_drawn = False
        if namespace == "aten" and draws.is_fused(operator, args, kwargs):
            self.watch.note("it draws random numbers that a trial cannot have its own of")
        if namespace == "aten" and torch.Tag.nondeterministic_seeded not in operator.tags:
            return run()
        return draws.handling(self._on_draw, run)

    def _on_draw(self, outer: Any, device: torch.device, given: Any) -> torch.Generator | None:
        self._has_drawn = True
        if self.sandbox is not None:
            return self.sandbox.generator(device, given)
        return outer(device, given) if outer else given

    def _on_devices(self, devices: set[torch.device | None]) -> None:
        """A function may compute on a device that none of its arguments is on."""
        for device in devices:
            if device is not None and device != META and not on_host(device):
                backend = backend_for(with_index(device))
                if backend not in self.backends:
                    self.backends.append(backend)

    def _on_write(self, tensor: Tensor) -> None:
        storage = storage_id(tensor)
        if storage in self._fresh:
            return
        self.findings.keeps_state = True
        if storage in self._arguments:
            self.watch.note("it writes to an argument")
        elif self.sandbox is not None and storage in self.sandbox.origins:
            self.findings.buffers.add(self.sandbox.origins[storage])
        elif storage in self.watch.snapshot.buffers:
            self.findings.buffers.add(storage)
            buffer = self.watch.snapshot.buffers[storage]
            if self.sandbox is not None and self.watch.may_undo and is_whole(buffer):
                self.sandbox.borrow(buffer)
            elif self.sandbox is not None:
                reason = "it writes to a buffer that a trial cannot have a copy of"
                self.watch.note(reason, may_be_set_up=is_whole(buffer))
        else:
            self.watch.note("it writes to a tensor outside itself", may_be_set_up=True)

    def _on_memory(self, tensor: Tensor, is_unknown: bool) -> None:
        """No write through NumPy is an operator. One to an argument shows in its fingerprint."""
        if (storage := storage_id(tensor)) in self._arguments:
            self.findings.layout_matters = "it hands an argument to NumPy, which may write to it"
            if is_unknown:
                self.watch.note(self.findings.layout_matters)
        elif storage not in self._fresh:
            self.watch.note("it hands a tensor outside itself to NumPy")

    def _on_result(
        self, operator: Any, name: str, inputs: list[Tensor], outputs: list[Tensor]
    ) -> None:
        given = {storage_id(tensor) for tensor in inputs}
        for tensor in outputs:
            # `torch.tensor` passes its new tensor through; so does `from_numpy`, with old memory.
            lifted = name == "lift_fresh" and tensor.untyped_storage().resizable()
            if lifted or storage_id(tensor) not in given:
                self._fresh.add(storage_id(tensor))
        if not operator.is_view and inputs and outputs and all(map(is_strided, inputs + outputs)):
            self.findings.operators.add(name)
            self.findings.terms += reduction_length(name, inputs, outputs[0])
            if seconds := fusable_seconds(name, inputs, outputs[0]):
                self.findings.fusable_calls += 1
                self.findings.fusable_seconds += seconds
            self.findings.dtypes.update(t.dtype for t in outputs if t.is_floating_point())


def _writes(operator: Any, name: str, args: tuple[Any, ...]) -> tuple[tuple[int, str], ...]:
    """The arguments that this use of an operator writes to. Norms write only while training."""
    is_norm = name in ("batch_norm", "native_batch_norm", "cudnn_batch_norm", "instance_norm")
    return () if is_norm and args[5] is False else written_arguments(operator)


def _live_layout(tensor: Tensor) -> Any:
    if not is_strided(tensor):
        return None
    return [pair for pair in zip(tensor.shape, tensor.stride(), strict=True) if pair[0] > 1]


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)


def reduction_length(name: str, inputs: list[Tensor], output: Tensor) -> int:
    """About how many terms an operator adds up for each element of an output."""
    if name in _PRODUCTS:
        left = inputs[1] if name.startswith(("add", "badd")) else inputs[0]
        return left.shape[-1]
    if name.startswith("conv") and len(inputs) > 1:
        return inputs[1].shape[1:].numel()
    if "norm" in name or "softmax" in name or "attention" in name or name.startswith("cum"):
        return max(inputs[0].shape, default=1)
    return max(1, max(tensor.numel() for tensor in inputs) // max(output.numel(), 1))
