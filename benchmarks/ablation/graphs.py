"""The time of a block without each fusion, rewrite or kernel, over its time with all of them.

A block is captured once, and its graph is read again without each. The graphs that differ from the
whole one get plans of their own, from the same times of layers, and are timed side by side.
The control is the whole graph with a second plan, so its ratios show the noise.
"""

import contextlib
import functools
import math
import sys
from collections import defaultdict
from dataclasses import replace
from unittest import mock

import torch

import autolayout
from autolayout.graph import backend, nodes, runs
from autolayout.graph.log import GraphLog
from autolayout.graph.reading import constants, integers
from autolayout.graph.reading.fusion import EPILOGUES, REWRITES
from autolayout.graph.sizes import Sizes
from autolayout.layers.convolution import ACTIVATIONS
from autolayout.operators.interception import covered
from autolayout.torch_api.cover import cover_of
from benchmarks.ablation.setups import SETUPS, is_chosen
from benchmarks.cases.blocks import BLOCKS
from benchmarks.harness import empty_cache, interleaved

WHOLE, CONTROL = "whole", "nothing (control)"


def dropping(table, *names):
    kept = {name: value for name, value in table.items() if name not in names}
    return mock.patch.dict(table, kept, clear=True)


def by_torch(kind, layout="any"):
    """A last rewrite hands nodes of this kind to torch, which gets their inputs as they come."""

    def rewrite(graph):
        for node in graph.nodes:
            if type(node.op) is kind and node.plain:
                node.op, node.inputs = replace(node.plain.op, layout=layout), node.plain.inputs

    needless = ("joined chains", nodes.Chain), ("shared heads", nodes.Attention)
    kept = {x: REWRITES[x] for x in REWRITES if (x, kind) not in needless}
    return mock.patch.dict(REWRITES, kept | {"by torch": rewrite}, clear=True)


def _in_captured_layouts(graph):
    for node in graph.nodes:
        if type(node.op) is nodes.Opaque and node.op.layout == "any":
            node.op = replace(node.op, layout="captured")


# Each makes a context in which graphs are read, tuned and bound without the thing that it names.
ABLATIONS = {
    "batch norm": lambda: dropping(EPILOGUES, "batch_norm"),
    "activation": lambda: dropping(EPILOGUES, *ACTIVATIONS),
    "residual": lambda: dropping(EPILOGUES, "add"),
    **{x: functools.partial(dropping, REWRITES, x) for x in REWRITES if x != "epilogues"},
    "folded constants": lambda: mock.patch.object(constants, "folded", lambda *_: None),
    "kept literals": lambda: mock.patch.object(constants, "literal", lambda *_: None),
    "torch in any layout": lambda: mock.patch.dict(REWRITES, captured=_in_captured_layouts),
    "bands": lambda: mock.patch.object(runs, "band_floats", lambda: math.inf),
    "chain kernel": lambda: by_torch(nodes.Chain),
    "norm kernel": lambda: by_torch(nodes.Norm, "captured"),
    "attention kernel": lambda: by_torch(nodes.Attention),
    "pool kernel": lambda: by_torch(nodes.Pool),
    "bilinear kernel": lambda: by_torch(nodes.Bilinear),
    "softmax kernel": lambda: by_torch(nodes.Softmax, "captured"),
    "lookup kernel": lambda: by_torch(nodes.Lookup, "captured"),
    "group norm kernel": lambda: by_torch(nodes.GroupNorm, "captured"),
    "integer kernel": lambda: mock.patch.object(integers, "recognised", lambda *_: None),
    "roll by copies": lambda: by_torch(nodes.Roll, "captured"),
    "join kernel": lambda: by_torch(nodes.Join),
}
_CONTEXTS = dict.fromkeys((WHOLE, CONTROL), contextlib.nullcontext) | ABLATIONS


def outline(graph):
    """What tells two readings of one capture apart."""
    kinds = [(type(x.op), getattr(x.op, "layout", None), x.fused) for x in graph.nodes]
    joined = [x.op.is_joined for x in graph.nodes if type(x.op) is nodes.Bilinear]
    return kinds, joined, len(runs.runs_of(graph, Sizes({}), graph.layers()))


class Variants:
    """The graphs of one block, by what they lack, and the arguments that they all take."""

    def __init__(self, block):
        self.graphs = {}
        self.model, x = BLOCKS[block]()
        torch.compiler.reset()
        self.want = torch.compile(self.model.eval(), backend=self._read, fullgraph=True)(x)

    def _read(self, module, examples):
        self.args, outlines, hash_of = examples, {}, backend.hash_of
        for name, context in _CONTEXTS.items():
            # Plans are stored by this hash, and each variant must have its own.
            own_hash = mock.patch.object(backend, "hash_of", lambda x, y=name: hash_of(x) + y)
            with context(), own_hash:
                captured = backend.Captured(module, examples, is_dispatched=True)
                assert captured.graph, captured.reason
                outlines[name] = outline(captured.graph)
            if name not in ABLATIONS or outlines[name] != outlines[WHOLE]:
                self.graphs[name] = captured
        return module.forward

    def times(self, names, seconds):
        cover = cover_of(is_inner=True)
        calls = {x: functools.partial(covered(self.graphs[x], cover), *self.args) for x in names}
        self._warm(calls)
        # A tuning may make other graphs bind again, so all bind once more where none can follow.
        with autolayout.configure(mode="frozen"):
            self._warm(calls)
            return interleaved(calls, seconds * len(calls), max_rounds=60)

    def _warm(self, calls):
        for name, call in calls.items():
            with _CONTEXTS[name]():
                (got,) = (log := GraphLog()).record(call)
            assert all(found.bound for found in log.plans.values()), (name, log.details())
            assert (got - self.want).norm() < 1e-4 * self.want.norm(), name


@torch.no_grad()
def main(options):
    """The filter picks blocks, or else what they go without."""
    ratios, met = defaultdict(lambda: defaultdict(dict)), set()
    for block in BLOCKS:
        variants = Variants(block)
        met |= variants.graphs.keys()
        names = [x for x in variants.graphs if x in ABLATIONS and is_chosen(options, block, x)]
        for setup, context in SETUPS.items() if names else ():
            with empty_cache(), context():
                times = variants.times([WHOLE, CONTROL, *names], options.seconds / 2)
            for name in (CONTROL, *names):
                ratios[name][setup][block] = times[name] / times[WHOLE]
            if options.verbose:
                print(f"  {block}, {setup}:", {x: f"{t:.2e}" for x, t in times.items()}, flush=True)
    print(f"\n{'without':20} {'setup':19} {'best':>6}  each block")
    for name in filter(ratios.__contains__, _CONTEXTS):
        for setup, found in ratios[name].items():
            each = ", ".join(f"{x} {found[x]:.2f}" for x in sorted(found, key=found.get)[::-1])
            print(f"{name:20} {setup:19} {max(found.values()):5.2f}x  {each}")
    if missing := ABLATIONS.keys() - met:
        sys.exit(f"benchmarks/cases/blocks.py has no block that needs {sorted(missing)}")
