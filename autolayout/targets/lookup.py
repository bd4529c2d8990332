"""The target of each kind of device."""

import functools

import torch

from autolayout.layers.fused.nest import Nest
from autolayout.layers.lowering import Lowering
from autolayout.targets.cpu.target import Cpu
from autolayout.targets.cuda.target import Cuda
from autolayout.targets.target import Target

HOST = Cpu()
TARGETS: dict[str, Target] = {"cpu": HOST, "cuda": Cuda()}


@functools.cache
def target_for(device: torch.device) -> Target:
    return TARGETS.get(device.type) or Target()


def on_host(device: torch.device) -> bool:
    return target_for(device).is_host


def fuses_on(device: torch.device) -> bool:
    """Whether graphs run there. Without its compiler, a GPU would gain nothing from them."""
    target = target_for(device)
    return target.is_host or (Nest in target.lowerings and target.can_compile())


def all_lowerings(kind: type) -> dict[str, Lowering]:
    """Those that a plan may name for a kind of layer, on whichever device."""
    tables = [target.lowerings.get(kind, {}) for target in TARGETS.values()]
    return {name: lowering for table in tables for name, lowering in table.items()}
