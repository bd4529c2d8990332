"""Runs a function under a capture, with no tuning and no kernels."""

from autolayout.capture.capture import Capture, Terms
from autolayout.functions.runtime.captures import Captures
from autolayout.graph.log import GraphLog


class Captured:
    """`graphs` has what was captured, and `outcome` what the last call did."""

    def __init__(self, function, limit=None, backend=None, raises="never"):
        self.graphs, self.outcome = [], None
        self._capture = Capture(function, backend or self._keep)
        self._terms = Terms("spec", limit, raises)

    def _keep(self, graph, examples):
        self.graphs.append(graph)
        return graph

    def __call__(self, *args, **kwargs):
        log = GraphLog()
        result = log.record(lambda: self._capture.call(self._terms, args, kwargs))
        self.outcome = log.outcome
        return result


class Whole:
    """Runs a function as the strategy `graph` does, with flat guards and saved captures."""

    def __init__(self, function):
        self.outcome, self._captures = None, Captures(function, "key", None, has_weights=True)

    @property
    def has_traced(self):
        return "_capture" in vars(self._captures)

    def __call__(self, *args):
        log = GraphLog()
        result = log.record(lambda: self._captures.call("spec", args, {}, lambda *_: None))
        self.outcome = log.outcome
        return result
