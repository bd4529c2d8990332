"""Binds a graph and a recipe to the sizes of each call.

Emitting a program takes milliseconds. So once a graph meets a second shape, the emission is traced
on symbols. That template then gives the program for other sizes by arithmetic, until one of its
decisions falls another way. A saved graph has its templates saved with it.
"""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from autolayout.graph import runs
from autolayout.graph.nodes import Graph, UnsupportedError
from autolayout.graph.recipe import Recipe
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.graph.runtime.emission import Emitted, emit
from autolayout.graph.sizes import Sizes
from autolayout.program.operations import Kernel, Launch, Operation
from autolayout.program.program import Buffer, Packed, Program, Role
from autolayout.program.symbolic import Filler, trace
from autolayout.support.tables import BindingTable, BoundedTable
from autolayout.targets.lookup import HOST, target_for
from autolayout.targets.shelf import Shelf
from autolayout.targets.weights import Keeper, Policy
from autolayout.torch_api.dispatcher import onednn_enabled

_MAX_BINDERS, _MAX_SHAPES, _MAX_TEMPLATES = 32, 128, 32
_FREE_TRACES = 8  # Each further one must be earned.
_FILLS_PER_TRACE = 4  # They save about what a trace costs.
_MAX_STEPS = 200_000
_IN_ARENA = Buffer(Role.TEMPORARY, torch.uint8, (), ())


class Binders:
    """Those of one graph. Buckets whose plans make the same choices share one."""

    def __init__(self, graph: Graph, shelf: Shelf | None = None) -> None:
        self.graph, self.shelf = graph, shelf
        self._known: BindingTable[Binder] = BindingTable(_MAX_BINDERS)
        self._first_sizes: tuple[Any, ...] | None = None
        self._varies = False

    def get(self, recipe: Recipe, steady: frozenset[int], policy: Policy) -> "Binder":
        methods = tuple([(x.method, x.size) for x in recipe.layers])
        key = methods, recipe.compiled, tuple(sorted(steady)), *_surroundings()
        if (binder := self._known.get((key, policy))) is None:
            shelf = self.shelf and self.shelf.below(key)
            binder = Binder(self.graph, recipe, steady, policy, shelf, self._has_varied)
            self._known.remember((key, policy), binder)
        return binder

    def _has_varied(self, sizes: tuple[Any, ...]) -> bool:
        self._first_sizes = self._first_sizes or sizes
        self._varies |= sizes != self._first_sizes
        return self._varies


def _surroundings() -> tuple[Hashable, ...]:
    """What else an emission depends on."""
    halves = map(HOST.has_half_units, (torch.bfloat16, torch.float16))
    capability = torch.backends.cpu.get_cpu_capability()
    return torch.get_num_threads(), runs.band_floats(), onednn_enabled(), capability, *halves


class Binder:
    def __init__(
        self,
        graph: Graph,
        recipe: Recipe,
        steady: frozenset[int],
        policy: Policy,
        shelf: Shelf | None,
        has_varied: Callable[[tuple[Any, ...]], bool],
    ) -> None:
        self._graph, self._recipe, self._steady, self._policy = graph, recipe, steady, policy
        self._shelf, self._has_varied, self._target = shelf, has_varied, target_for(graph.device)
        self._programs: BoundedTable[BoundGraph] = BoundedTable(_MAX_SHAPES)
        self._templates: list[Filler] = list(shelf.take_new()) if shelf else []
        self._likely: BoundedTable[Filler] = BoundedTable(1024)  # By the sizes' buckets.
        self._keepers: BoundedTable[tuple[object, Keeper]] = BoundedTable(_MAX_TEMPLATES)
        self._convolves_by_library = not recipe.compiled and any(
            x.op.settings for x in graph.layers()
        )
        self._loaded: tuple[Kernel, ...] = ()
        self._credit = _FREE_TRACES * _FILLS_PER_TRACE

    def ready(
        self, args: Sequence[Any], more: frozenset[Kernel] = frozenset()
    ) -> BoundGraph | None:
        """With its kernels loaded, and `more`. None if these sizes have no program that fits.

        Raises `UnfitPlanError` if a kernel cannot be had.
        """
        try:
            bound = self.bind(args)
        except UnsupportedError:
            return None
        if self._policy.limit is not None and bound.program.peak_bytes > self._policy.limit:
            return None
        if more or bound.program.kernels is not self._loaded:
            self._target.load(more | bound.kernels())
            self._loaded = bound.program.kernels  # One object for all programs of a template.
        return bound

    def bind(self, args: Sequence[Any]) -> BoundGraph:
        """Raises `UnsupportedError`. The kernels may not be loaded yet."""
        sizes = tuple([args[at] for at in self._graph.symbols.values()])
        if (known := self._programs.get(sizes)) is not None:
            return known
        recycles = self._policy.limit is None
        terms = self._keep, recycles, self._convolves_by_library, self._graph.written
        bound = BoundGraph(self._emitted(sizes), *terms, self._graph.device)
        return self._programs.remember(sizes, bound)

    def _emitted(self, sizes: tuple[Any, ...]) -> Emitted:
        has_varied = self._has_varied(sizes)
        if not (self._target.is_host and all(type(size) is int for size in sizes)):
            return self._emit(sizes)
        buckets = tuple([(size - 1).bit_length() for size in sizes])
        for template in filter(None, (self._likely.get(buckets), *self._templates)):
            if emitted := template(*sizes):
                self._likely.remember(buckets, template)
                self._credit += 1
                return emitted
        if not has_varied or self._credit < _FILLS_PER_TRACE:
            return self._emit(sizes)
        self._credit -= _FILLS_PER_TRACE
        new = trace(self._emit_in_rows, sizes, range(len(sizes)), _MAX_STEPS, is_coarse=True)
        if new is None:
            return self._emit(sizes)
        self._templates = [new, *self._templates][:_MAX_TEMPLATES]
        if self._shelf:
            self._shelf.put(new)
        return new(*sizes)

    def _emit(self, sizes: Sequence[Any]) -> Emitted:
        named = Sizes(dict(zip(self._graph.symbols, sizes, strict=True)))
        return emit(self._graph, self._recipe, named, self._steady)

    def _emit_in_rows(self, sizes: Sequence[Any]) -> Emitted:
        emitted = self._emit(sizes)
        return emitted._replace(program=_in_rows(emitted.program))

    def _keep(self, packed: Sequence[Packed]) -> Keeper:
        """The programs of a template have the same copies, which one keeper then verifies."""
        if (known := self._keepers.get(id(packed))) is None:
            known = self._keepers.remember(id(packed), (packed, Keeper(packed, self._policy)))
        return known[1]


def _in_rows(program: Program) -> Program:
    """With its launches packed, and without what only they need, so that little is filled in."""
    operations: list[Operation] = []
    for is_launch, group in itertools.groupby(program.operations, lambda x: type(x) is Launch):
        run: list[Any] = list(group)
        operations += [HOST.row_of(run, program)] if is_launch else run
    used = {x.slot for each in operations for x in each.windows if x}
    starts = program.arena.starts
    buffers = [_IN_ARENA if at in starts else x for at, x in enumerate(program.buffers)]
    arena = program.arena._replace(starts={at: starts[at] for at in used if at in starts})
    return program._replace(buffers=tuple(buffers), operations=tuple(operations), arena=arena)
