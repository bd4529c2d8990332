"""Runs a captured graph with each method of its layers forced. Nothing is checked or timed."""

import contextlib
import tempfile
from unittest import mock

import torch
from torch import nn

import autolayout
from autolayout.engine.plan import Decision
from autolayout.graph.call import GraphCall
from autolayout.graph.log import GraphLog
from autolayout.graph.recipe import AS_CAPTURED, BY_TORCH, LayerChoice, Recipe
from autolayout.graph.runtime.bound import BoundGraph
from autolayout.targets.cpu.kernels import toolchain
from autolayout.torch_api import libraries
from tests.operators.forcing import assert_same

UNCOMPILED = [(method, 0, False) for method in (AS_CAPTURED, BY_TORCH, "onednn", "mkl")]
COMPILED = [("packed", 0, True), ("winograd", 2, True), ("winograd", 4, True), ("onednn", 0, True)]
FEW = [("onednn", 0, False), ("packed", 0, True)]


class Net(nn.Module):
    """A function of its own parts, and of the call's arguments."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(part) if type(part) is torch.Tensor else part)
        self.eval()

    def forward(self, *args):
        return self.function(self, *args)


def batch_norm(channels, kind=nn.BatchNorm2d, **options):
    norm = kind(channels, **options)
    for tensor in (*norm.parameters(), norm.running_mean, norm.running_var):
        nn.init.uniform_(tensor, 0.5, 1.5)
    return norm


@contextlib.contextmanager
def programs_run():
    """Yields a list that gets each program as it gives a result."""
    ran, real = [], BoundGraph.__call__

    def run(program, *args):
        result = real(program, *args)
        ran.append(program)
        return result

    with mock.patch.object(BoundGraph, "__call__", run):
        yield ran


@contextlib.contextmanager
def forced(method="packed", size=0, compiled=True):
    """Yields the programs that have given a result."""

    def tune(call, *_):
        choices = [
            LayerChoice("depthwise" if method == "packed" and _is_depthwise(x) else method, size)
            for x in call.graph.layers()
        ]
        return Decision(Recipe(tuple(choices), compiled and toolchain.works()).choice(), "forced")

    with (
        mock.patch.object(GraphCall, "tune", tune),
        programs_run() as ran,
        tempfile.TemporaryDirectory() as folder,
        autolayout.configure(cache_dir=folder),
    ):
        yield ran


def _is_depthwise(node):
    return bool(node.op.settings) and 16 <= node.op.settings["groups"] == node.form.shape[1]


class Outcome:
    def __init__(self, log, programs):
        graphs = [captured.graph for captured in log.plans if captured.graph]
        self.nodes = [node for graph in graphs for node in graph.nodes]
        self.fused = [" + ".join(node.fused) for graph in graphs for node in graph.layers()]
        self.left = {x.fused[0] for x in self.nodes if type(x.op).__name__ == "Opaque"}
        self.reasons = [captured.reason for captured in log.plans if captured.reason]
        self.methods = {method for program in programs for method in program.methods}
        self.programs = programs


def is_available(method):
    """Whether this machine has the library or the compiler that a method needs."""
    tests = {"onednn": libraries.has_onednn, "mkl": libraries.has_mkl}
    return tests.get(method, toolchain.works)()


def check(model, *args, ways=FEW, tolerance=5e-5, dynamic=False, runs=True, unsuited=()):
    """Compares each way with the plain call. `runs` says whether programs must give the result.

    Every layer must take the forced method. Only those in `unsuited` may leave a layer to torch.
    """
    torch.compiler.reset()
    compiled = torch.compile(model, backend="autolayout", dynamic=dynamic)
    log, programs = GraphLog(), []

    def seeded(function):
        torch.manual_seed(1)
        return function(*args), torch.get_rng_state()

    want = seeded(model)
    for way in ways:
        with forced(*way) as ran:
            assert_same(log.record(lambda: seeded(compiled)), want, way, tolerance)
        assert bool(ran) == runs, (way, [captured.reason for captured in log.plans])
        bound = [found.bound for x, found in log.plans.items() if x.graph and x.graph.layers()]
        assert not runs or all(x in ran for x in bound), f"with {way}, a graph ran as captured"
        if way[0] not in (AS_CAPTURED, BY_TORCH, *unsuited) and is_available(way[0]):
            taken = {method for program in ran for method in program.methods}
            assert not taken & {AS_CAPTURED, BY_TORCH}, f"{way} left a layer to torch"
        programs += ran
    return Outcome(log, programs)


@contextlib.contextmanager
def launched():
    """Yields a set that gets the names of the kernels of each program that has given a result."""
    names = set()
    with programs_run() as ran:
        yield names
    names.update(kernel.name for bound in ran for kernel in bound.program.kernels)
