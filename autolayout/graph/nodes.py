"""A graph as we hold it. Nodes are values: only torch, a `Write` or an `Append` writes to one."""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from autolayout.graph.formulas import Formula, Literal, Place, Template
from autolayout.graph.growth import Growth
from autolayout.graph.sizes import Form
from autolayout.hardware.devices import CPU
from autolayout.layers.chain import Step
from autolayout.layers.convolution import IDENTITY, Activation
from autolayout.program.call import Call
from autolayout.support.lazy import lazy


class UnsupportedError(Exception):
    """A graph must run as it was captured, for this reason."""


@dataclass(frozen=True, eq=False)
class Constant:
    """A value that follows from weights alone."""

    key: str  # Equal for equal formulas, and short however long they are.
    sources: tuple["Node", ...]
    formula: Formula

    @lazy
    def call(self) -> Call:
        """It takes the sources."""
        return self.formula.flattened(
            [x.constant.formula for x in self.sources if x.constant], lambda call: call
        )


@dataclass(frozen=True)
class Input:
    position: int


@dataclass(frozen=True)
class Folded:
    """Its node's constant, computed once."""


@dataclass(frozen=True)
class Siblings:
    """Its inputs are weights, and its constant has their rows one after the other."""


@dataclass(frozen=True)
class Reshape:
    """Or a cast to float32, which changes no value."""


@dataclass(frozen=True)
class Rounded:
    """A cast to 16 bits that the code asks for."""


@dataclass(frozen=True)
class View:
    template: Template


class Widening(enum.Enum):
    """Whether an operator on 16 bits may run in float32 instead, and what it then does."""

    NEVER = enum.auto()
    SELECTS = enum.auto()  # Its results are some of its inputs, or a given number.
    STAYS_IN_RANGE = enum.auto()  # Its results are no larger than its inputs, or are small.
    COMPUTES = enum.auto()
    MULTIPLIES = enum.auto()  # Matrices, which a CPU may have units for in 16 bits.


@dataclass(frozen=True)
class Opaque:
    """Torch's own operator."""

    template: Template
    # "captured": its inputs lie as they did. "any": as they come, and its result follows the first.
    # "owned": it makes memory that is written to or handed out in parts, which only torch touches.
    # "alias": it gives a view of such memory, or writes to it.
    layout: str = "captured"
    copies_first: bool = False  # It would write to its first input.
    widening: Widening = Widening.NEVER


@dataclass(frozen=True)
class Layer:
    """Its inputs are x, the weight, the bias and the residual. A linear one has no settings."""

    settings: dict[str, Any] | None = None  # As `aten.convolution` names them.
    activation: Activation = IDENTITY
    margins: tuple[tuple[int, int], ...] = ()  # Further zeros, before and after each axis.
    dtype: torch.dtype = field(default=torch.float32, repr=False)  # Of the plain call's product.
    is_gated: bool = field(default=False, repr=False)  # Its residual is a factor.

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
class WrittenNorm:
    """An RMS norm over the last dimension, written out. Its inputs are as for a `Norm`."""

    eps: float
    dims, centres = 1, False


@dataclass(frozen=True)
class Rotary:
    """As `layers.transformers.Rotary`. Its inputs are x, the cosines and the sines."""


@dataclass(frozen=True)
class GroupNorm:
    groups: int
    eps: float


@dataclass(frozen=True)
class Softmax:
    dim: int
    takes_logarithm: bool


@dataclass(frozen=True)
class Lookup:
    """An embedding. Its inputs are the table and the indices."""


@dataclass(frozen=True)
class Integers:
    """As `layers.integers.Integers`. Its inputs are the two operands."""

    name: str
    number: Any = 0
    step: Any = 0


@dataclass(frozen=True)
class Take:
    """Its inputs are two tensors of indices and a table of integers. With `dim`, it gathers."""

    dim: int | None


@dataclass(frozen=True)
class Write:
    """To an input. Its inputs are the target, the value and, with `dim`, the indices along that."""

    dim: int | None
    waits: bool  # It happens at the end of the program.


@dataclass(frozen=True)
class Append:
    """A `cat`. Its inputs are the past, the new rows, and the input that has room for both."""

    dim: int
    copies: Any  # A symbol. It is 0 if the past is there already.


@dataclass(frozen=True)
class Argument:
    """Among a graph's outputs: that argument itself."""

    position: int


@dataclass(frozen=True)
class Number:
    """A float that each call gives anew, or a formula of such, as a tensor without dimensions."""

    text: str  # In Python.
    places: tuple[tuple[str, int], ...]  # Each of its variables, with the position of the argument.
    largest: float  # Beyond this, torch may refuse to convert it.


@dataclass(frozen=True)
class Fused:
    """One of `graph.expressions`. Its neighbours of this kind may share a kernel with it."""

    expression: Any


class Region(NamedTuple):
    """A view of a tensor that has the strides with which it was captured."""

    form: Form
    offset: Any


@dataclass(frozen=True)
class Strided:
    region: Region


@dataclass(frozen=True)
class Patch:
    """Its first input, with the second in a region."""

    region: Region
    position: int | None  # Of the argument, if the plain call writes to one.
    read_too: tuple[Region, ...]  # By that same call, which torch allows only without an overlap.


@dataclass(frozen=True)
class Flush:
    """Its input is the last value of an argument, which differs from the first in these regions."""

    position: int
    regions: tuple[Region, ...]


MAY_RAISE = Opaque, Lookup, Take, Write, Append, Flush  # So they run even if nothing reads them.


@dataclass(frozen=True)
class Roll:
    shifts: tuple[tuple[int, Any], ...]  # Each with its dimension first.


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
    in_half: bool  # The mask is added in float16.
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
class Bilinear:
    factors: tuple[float | None, ...]  # Without one, the sizes give an axis its scale.
    aligns_corners: bool
    is_joined: bool = False  # It is computed by its only user, a `Join`, straight into that.


@dataclass(frozen=True)
class Recurrent:
    """Its inputs are x, the states, and two weights and two biases for each layer and direction."""

    kind: str
    states: int
    directions: int
    is_batch_first: bool


@dataclass(frozen=True)
class Part:
    """One of the results of its input."""

    at: int


@dataclass(frozen=True)
class Join:
    dim: int


@dataclass(frozen=True)
class Pad:
    """With zeros. A convolution may absorb it."""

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
    is_absorbed: bool = False  # It cannot raise, so it goes unless something else reads it.

    @property
    def shape(self) -> tuple[Any, ...]:
        assert self.form is not None
        return self.form.shape

    @property
    def dtype(self) -> torch.dtype | None:
        """In the plain call. A value of 16 bits may be held in float32."""
        return self.form.dtype if self.form else None

    @property
    def label(self) -> str:
        """What tells its constant from others of the same weight."""
        return self.constant.key if self.constant else ""

    @property
    def is_owned(self) -> bool:
        """Only torch touches its memory, which may hold other values later."""
        return type(self.op) is Opaque and self.op.layout in ("owned", "alias")

    def positional(self) -> list[Any]:
        """The arguments by position of its call of torch, with nodes for the tensors."""
        return [self.inputs[x.at] if type(x) is Place else x for x in self.op.template.args]

    def sources(self) -> list["Node"]:
        return [node for node in self.inputs if node is not None]


@dataclass
class Graph:
    nodes: list[Node]  # In the order in which they run.
    outputs: list[Any]  # Nodes, numbers and `Argument`s.
    symbols: dict[str, int]  # The position of the argument that gives each its value.
    arguments: int
    grad_after: bool | None = None  # How it leaves the grad mode, if it sets that.
    rounded: set[Node] = field(default_factory=set)  # Values that must be held in their 16 bits.
    written: tuple[int, ...] = ()  # The positions of the arguments that it writes to.
    is_step: bool = False  # Its call keeps state.
    growth: Growth | None = None  # It makes the arguments beyond those of the capture.
    fuses: bool = False  # It has no layers, and was read for `Fused` nodes.
    device: torch.device = CPU  # Only a graph that `fuses` has another.

    def layers(self) -> list[Node]:
        return [node for node in self.nodes if type(node.op) is Layer]

    def has_work(self) -> bool:
        """Whether it has what is worth a capture."""
        return self.fuses or self.has_layers()

    def has_layers(self) -> bool:
        return any(type(node.op) in (Layer, Recurrent) for node in self.nodes)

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
