"""A graph as we hold it. Nodes are values: none is written to, unless torch alone handles it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.node import map_aggregate

from autolayout.graph.sizes import Form, Open, Sizes
from autolayout.layers.convolution import IDENTITY, Activation
from autolayout.support.lazy import lazy
from autolayout.targets.cpu.routines.chain import Step


class UnsupportedError(Exception):
    """A graph must run as it was captured, for this reason."""


@dataclass(frozen=True)
class Place:
    """In a call's arguments: the tensor at this position."""

    at: int


@dataclass(frozen=True)
class Template:
    """A call of torch, with places for its tensors."""

    target: Any  # A function, or the name of a method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    item: int | None = None  # Only this element of its result counts.

    def bound(self, sizes: Sizes | None) -> Callable[..., Any]:
        target, item, given = self.target, self.item, (self.args, self.kwargs)
        if sizes is not None and self._is_open:
            given = map_aggregate(given, sizes.value)

        def call(*tensors: Any) -> Any:
            args, kwargs = map_aggregate(given, lambda x: tensors[x.at] if type(x) is Place else x)
            function = getattr(args[0], target) if type(target) is str else target
            result = function(*args[type(target) is str :], **kwargs)
            return result if item is None else result[item]

        return call

    @lazy
    def _is_open(self) -> bool:
        kinds: list[type] = []
        map_aggregate((self.args, self.kwargs), lambda x: kinds.append(type(x)))
        return Open in kinds

    def is_fixed(self) -> bool:
        return not self._is_open


@dataclass(frozen=True, eq=False, repr=False)
class Formula:
    """A weight, or a function of other formulas. Several may share a part, at any depth."""

    function: Any  # None for a weight.
    parts: tuple["Formula | None", ...]
    weight: "Node | None" = None

    def steps(self) -> list["Formula"]:
        """All that it is made of, each once and after its own parts. It is the last itself."""
        done: dict[Formula, None] = {}
        waiting = [(self, False)]
        while waiting:
            step, is_ready = waiting.pop()
            if is_ready:
                done[step] = None
            elif step not in done:
                waiting += [(step, True), *[(part, False) for part in step.parts if part]]
        return list(done)

    def __call__(self, weights: dict["Node", Tensor]) -> Tensor:
        """Each step is computed once, and dropped after its last reader."""
        steps, values = self.steps(), dict[Any, Any]()
        last_reader = {part: step for step in steps for part in step.parts if part}
        for step in steps:
            parts = map(values.get, step.parts)
            values[step] = weights[step.weight] if step.weight else step.function(*parts)
            for part in step.parts:
                if part and last_reader[part] is step:
                    values.pop(part, None)
        return values[self]


class Constant(NamedTuple):
    """A value that follows from weights alone."""

    key: str  # Equal for equal formulas, and short however long they are.
    sources: tuple["Node", ...]
    evaluate: Formula


@dataclass(frozen=True)
class Input:
    position: int


@dataclass(frozen=True)
class Folded:
    """Its node's constant, computed once."""


@dataclass(frozen=True, eq=False, repr=False)
class Literal:
    """It follows from sizes alone, as positions and masks do. Its parts are literals too."""

    template: Template
    parts: tuple["Literal", ...]
    depth: int
    kept: list[Tensor] = field(default_factory=list)  # Its value, if no size is open.

    @lazy
    def is_fixed(self) -> bool:
        return self.template.is_fixed() and all(part.is_fixed for part in self.parts)

    def evaluate(self, sizes: Sizes, known: dict["Literal", Tensor]) -> Tensor:
        if self not in known:
            parts = [part.evaluate(sizes, known) for part in self.parts]
            known[self] = self.template.bound(sizes)(*parts)
        return known[self]


@dataclass(frozen=True)
class Reshape:
    pass


@dataclass(frozen=True)
class View:
    template: Template


@dataclass(frozen=True)
class Opaque:
    """Torch's own operator."""

    template: Template
    # "captured": its inputs lie as they did. "any": as they come, and its result follows the first.
    # "owned": it makes memory that is written to or handed out in parts, which only torch touches.
    # "alias": it gives a view of such memory, or writes to it.
    layout: str = "captured"
    copies_first: bool = False  # It would write to its first input.


@dataclass(frozen=True)
class Layer:
    """Its inputs are x, the weight, the bias and the residual. A linear one has no settings."""

    settings: dict[str, Any] | None = None  # As `aten.convolution` names them.
    activation: Activation = IDENTITY
    margins: tuple[tuple[int, int], ...] = ()  # Further zeros, before and after each axis.

    def with_margins(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        margins = ((0, 0),) * (len(shape) - len(self.margins)) + self.margins
        return tuple([size + sum(pair) for size, pair in zip(shape, margins, strict=True)])


@dataclass(frozen=True)
class BatchNorm:
    """Its inputs are x, the scale and the shift. A layer absorbs it, or it becomes a chain."""


@dataclass(frozen=True)
class Chain:
    steps: tuple[Step, ...]


@dataclass(frozen=True)
class Norm:
    dims: int
    eps: float
    centres: bool


@dataclass(frozen=True)
class Attention:
    scale: Any
    is_causal: bool


@dataclass(frozen=True)
class WrittenAttention:
    """softmax(q @ k * scale + mask) @ v, written out. Its inputs are q, k, v and the mask."""

    scale: float
    scores: tuple[Any, ...]  # Their shape as the mask meets them.
    fill: float | None  # With it, the mask says which scores this replaces.
    steps: tuple["Node", ...]  # What it stands for, for where the kernel does not suit.


ATTENTIONS = Attention, WrittenAttention


@dataclass(frozen=True)
class Pool:
    """Without taps, it is the mean over whole images."""

    taps: tuple[int, ...] = ()
    stride: tuple[int, ...] = ()
    padding: tuple[int, ...] = ()
    dilation: tuple[int, ...] = ()
    largest: bool = False
    counts_padding: bool = False


@dataclass(frozen=True)
class Repeat:
    """Each pixel, a whole number of times along each axis."""


@dataclass(frozen=True)
class Bilinear:
    factors: tuple[float | None, ...]  # Without one, the sizes give an axis its scale.
    aligns_corners: bool


@dataclass(frozen=True)
class Join:
    dim: int


@dataclass(frozen=True)
class Pad:
    """With zeros."""

    margins: tuple[tuple[Any, Any], ...]  # Before and after each dimension.


@dataclass(eq=False, repr=False)  # A repr would walk the graph as a tree.
class Node:
    name: str
    op: Any
    inputs: list[Any]  # Nodes, or None for what is absent.
    form: Form | None  # None unless it is a tensor.
    constant: Constant | None = None
    literal: Literal | None = None  # A view of one keeps its own operation.
    plain: "Node | None" = None  # The same by torch, for where a kernel does not suit.
    fused: list[str] = field(default_factory=list)  # What it has absorbed, for people.

    @property
    def shape(self) -> tuple[Any, ...]:
        assert self.form is not None
        return self.form.shape

    @property
    def label(self) -> str:
        """What tells its constant from others of the same weight."""
        return self.constant.key if self.constant else ""

    def sources(self) -> list["Node"]:
        return [node for node in self.inputs if node is not None]


@dataclass
class Graph:
    nodes: list[Node]  # In the order in which they run.
    outputs: list[Any]  # Nodes and numbers.
    symbols: dict[Any, int]  # The position of the argument that gives each its value.
    grad_after: bool | None = None  # How it leaves the grad mode, if it sets that.

    def layers(self) -> list[Node]:
        return [node for node in self.nodes if type(node.op) is Layer]

    def users(self) -> dict[Node, list[Node | None]]:
        """None stands for the caller."""
        found: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for source in dict.fromkeys(node.sources()):
                found[source].append(node)
        for output in self.outputs:
            if type(output) is Node:
                found[output].append(None)
        return found
