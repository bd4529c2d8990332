"""Looking at a user's objects runs none of their code."""

import collections

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from autolayout import dispatch, explain

RAN = []


def trap(name):
    def method(self, *_):
        RAN.append(name)
        raise NotImplementedError(name)

    return method


def trapped(base, *given):
    names = "__len__ __iter__ __getitem__ __bool__ __contains__ __getattr__ __repr__ __eq__"
    members = {name: trap(name) for name in [*names.split(), "items", "keys", "values"]}
    members |= {name: property(trap(name)) for name in ("__class__", "__dict__", "__module__")}
    if base is collections.UserDict:
        del members["__dict__"]
    return type("Trapped", (base,), {**members, "__hash__": None, "__call__": trap("call")})(*given)


OBJECTS = {
    "tuple": lambda: trapped(tuple, (1, 2)),
    "list": lambda: trapped(list, [1, [2]]),
    "dict": lambda: trapped(dict, {"a": 1}),
    "set": lambda: trapped(set, {1}),
    "deque": lambda: trapped(collections.deque),
    "user dict": lambda: trapped(collections.UserDict),
    "proxy": lambda: trapped(object),
}


class Holder(nn.Module):
    def __init__(self, held):
        super().__init__()
        vars(self)["held"] = held

    def forward(self, x):
        return x * (2 if self.held is not None else 3)

    def extra_repr(self):
        raise NotImplementedError


@pytest.mark.parametrize("kind", OBJECTS)
@pytest.mark.parametrize("place", ["closure", "nested", "attribute", "argument", "result"])
@pytest.mark.parametrize("strategy", ["contiguous", "operators"])
def test_an_object_that_overrides_everything(kind, place, strategy):
    held, x = OBJECTS[kind](), torch.randn(5, 6).T
    inner = {"a": [held]}
    function, extra = {
        "closure": (lambda x: x * (2 if held is not None else 3), ()),
        "nested": (lambda x: x * (1 + len(inner)), ()),
        "attribute": (Holder(held), ()),
        "argument": (lambda x, _: x * 2, (held,)),
        "result": (lambda x: (x * 2, held), ()),
    }[place]
    fast = dispatch(
        function, strategies=[strategy], memory_limit="1GiB" * (place == "closure") or None
    )
    RAN.clear()
    for _ in range(2):
        result = fast(x, *extra)
        assert_close(result[0] if place == "result" else result, x * 2)
    if place not in ("argument", "result"):
        assert explain(fast, x, *extra).winner == strategy
    assert not RAN
