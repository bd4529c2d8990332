"""The calls that the checked-in plans were made for.

A plan's key holds a function's module, name and bytecode, and even a moved line break can change
bytecode. So never edit, rename or reformat this file; import it as `released_calls`.
"""

# fmt: off
import collections
import contextlib
import dataclasses
import enum
import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from torch import nn, randn

import autolayout
from autolayout import einsum

HERE = Path(__file__).parent


class Einsum:
    def __init__(self, equation, *operands, context=contextlib.nullcontext, **options):
        self.equation, self.args, self.context, self.options = equation, operands, context, options

    def plain(self):
        return torch.einsum(self.equation, *map(torch.as_tensor, self.args))

    def run(self):
        return autolayout.einsum(self.equation, *self.args, **self.options)

    def explain(self):
        return autolayout.explain(self.equation, *self.args, **self.options)


class Patched(Einsum):
    def run(self):
        with autolayout.patch():
            return torch.einsum(self.equation, *self.args)


class Compat(Einsum):
    def run(self):
        return autolayout.compat.einsum(self.equation, *self.args, cuda_device="cpu")


class Dispatch:
    def __init__(self, function, *args, kwargs=None, context=contextlib.nullcontext, **options):
        self.function, self.args, self.kwargs, self.context = function, args, kwargs or {}, context
        self.options = options
        self.fast = autolayout.dispatch(function, **options)

    def plain(self):
        return self.function(*self.args, **self.kwargs)

    def run(self):
        return self.fast(*self.args, **self.kwargs)

    def explain(self):
        return autolayout.explain(self.fast, *self.args, **self.kwargs)


class NeedsCopies(Dispatch):
    def plain(self):
        return self.function(*(tensor.contiguous() for tensor in self.args))


class Saved(Dispatch):
    def __init__(self, name):
        super().__init__(network(), image())
        self.options = SAVED[name]
        self.fast = torch.load(HERE / name, weights_only=False)
        self.function.load_state_dict(self.fast.state_dict())


def image():
    """In an order that every layout strategy has to copy."""
    return randn(2, 4, 5, 6).transpose(2, 3)


def columns(rows=12, width=20):
    return randn(width, rows).T


def mapped(*shape):
    with tempfile.TemporaryFile() as file:
        array = np.memmap(file, "float32", "w+", shape=shape)
    array[:] = randn(shape).numpy()
    return array


def network():
    return nn.Sequential(nn.Conv2d(4, 3, 3), nn.ReLU()).eval()


def autocast():
    return torch.autocast("cpu", torch.bfloat16)


@contextlib.contextmanager
def high_precision():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def configured_limit():
    return autolayout.configure(memory_limit="1GiB")


def softened(x):
    return (x * 2 + 1).tanh()


def product(x, y):
    return x @ y


def multiply_add(x, y):
    return x * y + x


def fused(x, y):
    return torch.addcmul(x, x, y)


def flattened(x):
    return x.view(-1) * 2


def kernel(x):
    if not x.is_contiguous():
        raise ValueError("x must be contiguous")
    return x + 1


def in_place(x):
    return x.add_(1)


def branching(x):
    return x + 1 if x.abs().sum() > 0 else x - 1


def several(x):
    y = x * 2
    return {"y": y, "again": y, "rest": (x.sum(0), x.argmax(1))}


def of_array(x, array):
    return x + torch.from_numpy(array)


def nested(pair, table, point, batch):
    return pair[0] + pair[1][0] + table["w"] + table[3] + point.x + batch.inputs


def with_values(x, dim, count, scale, word, *rest, flag=False, **more):
    return (x * scale + count).sum(dim)


def with_callables(x, function, builtin, kind):
    return builtin(function(x)) * kind(2)


WEIGHT = torch.arange(240.0).reshape(20, 12).T
BIAS = torch.ones(20, requires_grad=True)
LAYER = nn.Linear(20, 3)
STEPS = 3
NAMES = ("a", 2, None)
RATE = 0.5


def with_captured(x):
    return x * WEIGHT + BIAS


def with_named_module(x):
    return LAYER(x)


def with_helper(x, power=2):
    return softened(x) ** power * STEPS * RATE + len(NAMES) + (power in {1, 2})


def scaled_by(factor):
    def scaled(x):
        return x * factor

    return scaled


def names_einsum(x):
    return einsum("ij->ji", x) + 1


def names_the_package(x):
    return autolayout.einsum("ij->ji", x) + 1


Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Batch:
    inputs: torch.Tensor
    label: str


class Colour(enum.Enum):
    RED = 1


class Scaler:
    def __init__(self):
        self.weight, self.enabled = randn(20), True

    def helper(self, x):
        return x * self.weight

    def apply(self, x):
        return self.helper(x) + 1

    def __call__(self, x):
        return self.helper(x) - 1

    @autolayout.dispatch(strategies=["contiguous"])
    def decorated(self, x):
        return self.helper(x) + 2


class Decorated(Dispatch):
    def plain(self):
        return self.function.__self__.helper(*self.args) + 2


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(20, 8), nn.BatchNorm1d(8).eval()
        self.first.bias.requires_grad_(False)
        self.first.register_forward_hook(doubled)
        self.residual, self.style, self.activation = False, "wide", softened

    def forward(self, x):
        return self.activation(self.norm(self.first(x)))


def doubled(module, inputs, output):
    return output * 2


def apply_module(x, module):
    return module(x)


def grad(tensor):
    return tensor.requires_grad_()


def matrices(size=24, **keywords):
    return randn(size, 20, **keywords), randn(20, 12, **keywords)


def chain(size=64, **keywords):
    return [randn(size, size, **keywords) for _ in range(3)]


def twice(tensor):
    return tensor, tensor


MM, BMM, CHAIN = "ij,jk->ik", "bij,bjk->bik", "ab,bc,cd->ad"
LOWERED, COMPILED = {"strategies": ["lowered"]}, {"strategies": ["compiled"]}
CONTIGUOUS = {"strategies": ["contiguous"]}

EINSUM = {
    "default": lambda: Einsum(BMM, randn(500, 3, 3), randn(500, 3, 3)),
    "native": lambda: Einsum(MM, *matrices(), strategies=["native"]),
    "lowered": lambda: Einsum("bqhd,bkhd->bhqk", randn(2, 9, 4, 8), randn(2, 7, 4, 8), **LOWERED),
    "lowered path": lambda: Einsum(CHAIN, *chain(), **LOWERED),
    "lowered copies": lambda: Einsum(
        "abcd,dbe->aec", randn(8, 6, 7, 9), randn(9, 6, 10), layout="contiguous", **LOWERED
    ),
    "lowered sum": lambda: Einsum("ijk,j->i", randn(30, 20, 10), randn(20), **LOWERED),
    "lowered outer": lambda: Einsum("bi,bj->bij", randn(30, 20), randn(30, 10), **LOWERED),
    "lowered short": lambda: Einsum("bi,bi->b", randn(20000, 2), randn(20000, 2), **LOWERED),
    "compiled loops": lambda: Einsum(BMM, randn(2000, 4, 4), randn(2000, 4, 4), **COMPILED),
    "compiled tiles": lambda: Einsum(
        "abcd,ebfd->aecf", randn(24, 16, 12, 20), randn(14, 16, 18, 20), **COMPILED
    ),
    "chunked": lambda: Einsum(CHAIN, *chain(), strategies=["chunked"]),
    "chunked by limit": lambda: Einsum(CHAIN, *chain(128), memory_limit="20kB"),
    "chunked kernels": lambda: Einsum(
        "bij,bjk,bkl->bil",
        *(randn(4000, 4, 4) for _ in range(3)),
        strategies=["compiled", "chunked"],
        memory_limit="100kB",
    ),
    "gradients": lambda: Einsum(MM, *map(grad, matrices(40)), **LOWERED),
    "one gradient": lambda: Einsum(CHAIN, grad(randn(9, 5)), randn(5, 7), randn(7, 3)),
    "autocast": lambda: Einsum(MM, *matrices(), context=autocast, **LOWERED),
    "bfloat16": lambda: Einsum(MM, *matrices(200, dtype=torch.bfloat16), **LOWERED),
    "float16": lambda: Einsum(MM, *matrices(200, dtype=torch.float16), **LOWERED),
    "integers": lambda: Einsum(MM, *(x.mul(9).long() for x in matrices()), **LOWERED),
    "mixed dtypes": lambda: Einsum("i,j->ij", randn(5), randn(6).double()),
    "precision": lambda: Einsum(MM, *matrices(), context=high_precision, **LOWERED),
    "contiguous": lambda: Einsum("ij,jk->ki", *matrices(), layout="contiguous", **LOWERED),
    "any layout": lambda: Einsum("ij,jk->ki", *matrices(), layout="any", **LOWERED),
    "share limit": lambda: Einsum(MM, *matrices(), memory_limit="80%", **LOWERED),
    "no limit": lambda: Einsum(MM, *matrices(), memory_limit="none", **LOWERED),
    "configured limit": lambda: Einsum(MM, *matrices(), context=configured_limit, **LOWERED),
    "device": lambda: Einsum(MM, *matrices(3), device="cpu", **LOWERED),
    "out": lambda: Einsum(MM, *matrices(70), out=torch.empty(12, 70).T, **LOWERED),
    "array": lambda: Einsum(MM, *(x.numpy() for x in matrices(dtype=torch.float64)), **LOWERED),
    "memmap": lambda: Einsum(MM, mapped(24, 20), randn(20, 12), **LOWERED),
    "memmap out": lambda: Einsum(MM, *matrices(300), out=mapped(300, 12), **LOWERED),
    "conjugate": lambda: Einsum(MM, *(x.conj() for x in matrices(dtype=torch.cfloat)), **LOWERED),
    "expanded": lambda: Einsum(BMM, randn(6, 5, 7), randn(7, 9).expand(6, 7, 9), **LOWERED),
    "gap, overlap": lambda: Einsum(
        MM, randn(24, 40)[:, ::2], randn(31).unfold(0, 12, 1), **LOWERED
    ),
    "ellipsis": lambda: Einsum("...ij,...jk", randn(3, 1, 4, 5), randn(2, 5, 6), **LOWERED),
    "diagonal, scalar": lambda: Einsum("ii,,ij->j", randn(6, 6), randn(()), randn(6, 4), **LOWERED),
    "patch": lambda: Patched("ij,kj->ik", randn(8, 5), randn(7, 5)),
    "compat": lambda: Compat(MM, *matrices(), device="cpu", memory_limit="90%"),
}

SAVED = {
    "default.pt": {},
    "options.pt": {"strategies": ["channels_last"], "layout": "contiguous", "memory_limit": "1GiB"},
}

DISPATCH = {
    "default": lambda: Dispatch(softened, image()),
    "native": lambda: Dispatch(softened, image(), strategies=["native"]),
    "contiguous": lambda: Dispatch(softened, image(), **CONTIGUOUS),
    "channels_last": lambda: Dispatch(softened, image(), strategies=["channels_last"]),
    "reordered": lambda: Dispatch(softened, image(), strategies=["reordered"]),
    "compiled": lambda: Dispatch(softened, image(), **COMPILED),
    "compiled for any size": lambda: Dispatch(
        with_values, columns(), 0, 1000, 2, "sum", **COMPILED
    ),
    "own": lambda: Dispatch(multiply_add, columns(), columns(), strategies=[fused]),
    "key": lambda: Dispatch(softened, columns(), key=lambda x: ("rows", len(x)), **CONTIGUOUS),
    "long key": lambda: Dispatch(softened, columns(), key=lambda x: "k" * 99, **CONTIGUOUS),
    "contiguous result": lambda: Dispatch(softened, image(), layout="contiguous", **CONTIGUOUS),
    "any layout": lambda: Dispatch(softened, image(), layout="any", **CONTIGUOUS),
    "limit": lambda: Dispatch(softened, image(), memory_limit="1GiB", **CONTIGUOUS),
    "share limit": lambda: Dispatch(softened, image(), memory_limit="80%", strategies=["native"]),
    "gradients": lambda: Dispatch(product, grad(columns()), grad(randn(20, 4)), **CONTIGUOUS),
    "autocast": lambda: Dispatch(product, columns(), randn(20, 4), context=autocast, **CONTIGUOUS),
    "rescued": lambda: NeedsCopies(flattened, columns()),
    "required copies": lambda: NeedsCopies(kernel, columns(), **CONTIGUOUS),
    "left alone": lambda: Dispatch(in_place, columns()),
    "opaque": lambda: Dispatch(of_array, columns(), np.ones(20, "float32")),
    "branches": lambda: Dispatch(branching, columns(), **CONTIGUOUS),
    "several results": lambda: Dispatch(several, columns(), **CONTIGUOUS),
    "same tensor": lambda: Dispatch(multiply_add, *twice(columns()), **CONTIGUOUS),
    "nested": lambda: Dispatch(
        nested,
        (columns(), [columns()]),
        {"w": columns(), 3: randn(20).expand(12, 20)},
        Point(columns(), None),
        Batch(columns(), "cat"),
        **CONTIGUOUS,
    ),
    "values": lambda: Dispatch(
        with_values,
        *(columns(), -1, 1000, 0.5, "sum", -300, 1j, b"b", "a/b", "w" * 70, slice(1, None), ...),
        kwargs={"kind": torch.int8, "flag": True, "at": torch.device("cpu"), "tint": Colour.RED},
        **CONTIGUOUS,
    ),
    "callables": lambda: Dispatch(
        with_callables, columns(), softened, torch.sin, int, **CONTIGUOUS
    ),
    "captured": lambda: Dispatch(with_captured, columns(), **CONTIGUOUS),
    "helper": lambda: Dispatch(with_helper, columns(), **CONTIGUOUS),
    "closure": lambda: Dispatch(scaled_by(1.5), columns(), **CONTIGUOUS),
    "partial": lambda: Dispatch(functools.partial(with_helper, power=3), columns(), **CONTIGUOUS),
    "lambda": lambda: Dispatch(lambda x: x.cumsum(1), columns(), **CONTIGUOUS),
    "names einsum": lambda: Dispatch(names_einsum, columns(), **CONTIGUOUS),
    "names the package": lambda: Dispatch(names_the_package, columns(), **CONTIGUOUS),
    "builtin": lambda: Dispatch(torch.cumsum, columns(), kwargs={"dim": 1}, **CONTIGUOUS),
    "tensor method": lambda: Dispatch(torch.Tensor.sum, columns(), 0, **CONTIGUOUS),
    "torch function": lambda: Dispatch(nn.functional.softmax, columns(), 1, **CONTIGUOUS),
    "bound method": lambda: Dispatch(Scaler().apply, columns(), **CONTIGUOUS),
    "decorated method": lambda: Decorated(Scaler().decorated, columns()),
    "callable object": lambda: Dispatch(Scaler(), columns(), **CONTIGUOUS),
    "module": lambda: Dispatch(Block(), columns(), **CONTIGUOUS),
    "module argument": lambda: Dispatch(apply_module, columns(), nn.Linear(20, 5), **CONTIGUOUS),
    "named module": lambda: Dispatch(with_named_module, columns(), **CONTIGUOUS),
    "saved module": lambda: Saved("default.pt"),
    "saved module with options": lambda: Saved("options.pt"),
}

CALLS = {
    **{f"einsum: {name}": make for name, make in EINSUM.items()},
    **{f"dispatch: {name}": make for name, make in DISPATCH.items()},
}
