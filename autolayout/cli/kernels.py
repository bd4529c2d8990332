"""What `autolayout cache` does with the kernel folder."""

import math
import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from autolayout import settings
from autolayout.engine.spec.argument_spec import GRAPH, OPERATOR
from autolayout.errors import UnfitPlanError
from autolayout.targets.folder import KernelFolder, kernel_folder, last_use

if TYPE_CHECKING:
    from autolayout.engine.store.records import Entry


@dataclass
class Built:
    """Counts of plans that have kernels and of those kernels, and what could not be done."""

    plans: int = 0
    kernels: int = 0
    built: int = 0
    inductor_plans: int = 0  # `dispatch` plans, whose code is in Inductor's cache.
    failed: list[str] = field(default_factory=list)


def folder() -> KernelFolder:
    return kernel_folder(settings.current().kernels)


def build(entries: "list[Entry]") -> Built:
    """Fill the folder for each plan that a call here could use, also one that it would borrow."""
    import torch

    from autolayout.contraction.plan_kernels import kernels_of
    from autolayout.engine.spec.context import this_machine
    from autolayout.graph import recipe as graph_recipe
    from autolayout.operators import plan_kernels
    from autolayout.targets.cpu.kernels import toolchain

    here, report, wanted = this_machine(torch.device("cpu")), Built(), set[Any]()
    for entry in entries:
        spec, choice = entry.spec, entry.plan().decision.choice
        if spec.kind not in ("einsum", OPERATOR, GRAPH):
            report.inductor_plans += choice.strategy == "compiled"
        elif spec.machine.is_close_to(here):
            try:
                is_foreign = spec.machine.capability != here.capability
                if spec.kind == GRAPH:
                    kernels = graph_recipe.kernels_of(choice, is_foreign)
                elif spec.kind == OPERATOR:
                    kernels = plan_kernels.kernels_of(spec, choice)
                else:
                    kernels = kernels_of(spec, choice, is_foreign)
            except UnfitPlanError as error:
                report.failed.append(f"{spec.name}: {error}")
            else:
                report.plans += bool(kernels)
                wanted |= kernels
    absent = [kernel for kernel in wanted if not toolchain.is_in_folder(kernel)]
    try:
        with settings.configure(mode="tune"):
            toolchain.keep(absent)
    except UnfitPlanError as error:
        raise OSError(f"the kernels cannot be built: {error}") from None
    if not all(map(toolchain.is_in_folder, absent)):
        raise OSError(f"the kernels could not be kept in {folder().path}")
    return replace(report, kernels=len(wanted), built=len(absent))


def prune(days: float | None, max_bytes: int | None, dry_run: bool) -> tuple[int, int, int]:
    """Remove damaged files, and kernels by age and size. Returns removed, damaged and kept."""
    files, damaged = folder().files(), set(folder().damaged())
    cutoff = -math.inf if days is None else time.time() - days * 86400
    chosen = {path for path, status in files.items() if last_use(status) < cutoff}
    chosen = chosen.union(() if max_bytes is None else folder().oldest_beyond(max_bytes)) - damaged
    if not dry_run:
        folder().remove(chosen | damaged)
    return len(chosen), len(damaged), len(files) - len(chosen | damaged)


def clear() -> int:
    """Delete the kernels, and nothing else in their folder. Returns their size in bytes."""
    files = folder().files()
    folder().remove(files)
    return sum(status.st_size for status in files.values())
