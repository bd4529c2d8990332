"""Finds out whether a function that is told to run on contiguous copies needs them."""

import torch
from torch import Tensor

from autolayout.engine.plan import Decision
from autolayout.errors import summary
from autolayout.functions.callee import CallSpec
from autolayout.functions.effects.probe import Probe
from autolayout.functions.recipe import Recipe
from autolayout.functions.runtime.copies import Copies
from autolayout.functions.runtime.required_copies import contiguous_steps
from autolayout.functions.search.reference import Checker
from autolayout.support.interrupts import finishing, own
from autolayout.support.strides import span

ON_COPIES = Recipe(required=True).choice("contiguous")


def start_on_copies(described: CallSpec) -> Decision | None:
    """Make the first run on copies. Returns None if the plain call can take over from it."""
    call, function = described.call, described.callee.function
    code_facts = described.callee.code_facts
    copies = Copies(call, contiguous_steps(call))
    # Code that may need its copies gets them for good; other code can be rehearsed.
    for_real = code_facts.may_need_contiguous
    probe = Probe(function, copies.call, described.backend, rehearsal=not for_real)
    if probe.obstacle():
        return None
    sums, result = copies.fingerprints(), None
    try:
        result = probe.run(function)
    except own(Exception):
        if for_real:
            raise
        return None
    finally:
        if for_real and probe.findings.effect:
            written = sorted({*copies.changed_since(sums), *copies.written()})
            result = copies.write_back(result, written)
    findings = probe.findings
    if for_real and (findings.effect or findings.has_state):
        call.made.append(result)
        effect = findings.effect or "it draws random numbers or updates buffers"
        return Decision(ON_COPIES, f"it runs on copies as asked, and only once, since {effect}")
    if findings.effect:
        return None
    checker = Checker(described, probe)
    roomy = call.swapped({id(tensor): _with_room(tensor) for tensor in copies.originals})
    rehearsal = checker.rehearsal(roomy)
    try:
        rehearsal.run(function)
        if stray := rehearsal.findings.effect:
            return Decision(ON_COPIES, f"without the copies, {stray}") if for_real else None
        fault = finishing(
            lambda: checker.recheck(function, checker.plain_reference(copies.call), roomy),
            checker.sandbox.give_back,
        )
    except own(Exception) as error:
        return Decision(ON_COPIES, f"the plain call fails on these strides ({summary(error)})")
    # Torch's own functions never ignore strides, though some return uninitialised memory.
    is_torchs = getattr(torch, getattr(function, "__name__", ""), None) is function
    means_it = is_torchs or code_facts.asks_for_strides or findings.layout_matters or findings.draws
    if fault is None or means_it:
        return None
    return Decision(ON_COPIES, f"it ignores strides: without the copies, {fault}")


def _with_room(tensor: Tensor) -> Tensor:
    """The tensor in memory so long that a kernel which ignores strides stays inside it."""
    length = span(tensor)
    if length >= tensor.numel():
        return tensor
    memory = tensor.new_zeros(tensor.numel())
    memory[:length] = tensor.detach().as_strided((length,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride()).requires_grad_(tensor.requires_grad)
