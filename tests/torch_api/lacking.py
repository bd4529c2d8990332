"""Runs the package while torch lacks private names.

    python -m tests.torch_api.lacking features   # Real calls, without all of a feature's names.
    python -m tests.torch_api.lacking names      # The imports and the warning, for each name.
    python -m tests.torch_api.lacking calls [NAME ...]   # Real calls for each name. Takes minutes.

It forks, so set OMP_NUM_THREADS=1.
Torch needs many of the names itself, so they are hidden from our code alone, as after a renaming.
"""

import builtins
import contextlib
import importlib
import inspect
import os
import pkgutil
import sys
import tempfile
import traceback
import warnings
from types import ModuleType
from unittest import mock

import torch
import torch._inductor.compile_fx
from torch import nn

_IMMUTABLE = 1 << 8
_hidden_paths = []


def is_asked_by_us():
    return sys._getframe(2).f_globals.get("__name__", "").startswith("autolayout")


class HiddenInClass:
    def __init__(self, value):
        self.value = value

    def __get__(self, instance, owner):
        if is_asked_by_us():
            raise AttributeError("hidden")
        bind = getattr(type(self.value), "__get__", None)
        return bind(self.value, instance, owner) if bind else self.value


@contextlib.contextmanager
def hidden_in_class(kind, member):
    value, is_own = inspect.getattr_static(kind, member), member in vars(kind)
    stand_in = HiddenInClass
    if hasattr(type(value), "__set__"):
        stand_in = type("Hidden", (stand_in,), {"__set__": lambda _, x, y: value.__set__(x, y)})
    setattr(kind, member, stand_in(value))
    yield
    setattr(kind, member, value) if is_own else delattr(kind, member)


def importing(name, variables=None, local=None, members=(), level=0, real=builtins.__import__):
    is_ours = (variables or {}).get("__name__", "").startswith("autolayout")
    if is_ours and any(f"{name}.{x}.".startswith(tuple(_hidden_paths)) for x in members or [""]):
        raise ImportError(name)
    return real(name, variables, local, members, level)


@contextlib.contextmanager
def hidden_in_module(module, member):
    kind = type(module)

    def hiding(method):
        def get(self, name):
            if name == member and is_asked_by_us():
                raise AttributeError(member)
            return method(self, name)

        return get

    getters = [name for name in ("__getattribute__", "__getattr__") if hasattr(kind, name)]
    entries = {name: hiding(getattr(kind, name)) for name in getters}
    object.__setattr__(module, "__class__", type(kind.__name__, (kind,), entries))
    _hidden_paths.append(f"{module.__name__}.{member}.")
    with mock.patch.object(builtins, "__import__", importing):
        yield
    _hidden_paths.pop()
    object.__setattr__(module, "__class__", kind)


@contextlib.contextmanager
def hidden_from_lookup(name):
    """For what cannot be changed: a C symbol, an instance, or a class that is written in C."""
    from autolayout.torch_api import lookup

    real = lookup.find

    def find(path, otherwise=None):
        return otherwise if f"{path}.".startswith(f"{name}.") else real(path, otherwise)

    with mock.patch.object(lookup, "find", find):
        yield


def hidden(name):
    from autolayout.torch_api.lookup import find

    home, _, member = name.rpartition(".")
    holder = find(home)
    if isinstance(holder, ModuleType) and "(" not in member:
        return hidden_in_module(holder, member)
    is_class = isinstance(holder, type) and not holder.__flags__ & _IMMUTABLE
    if is_class and not hasattr(holder, "__members__") and not member.startswith("__"):
        return hidden_in_class(holder, member)
    return hidden_from_lookup(name)


def forget_package():
    for name in [name for name in sys.modules if name.startswith("autolayout")]:
        del sys.modules[name]


def import_all(package):
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not module.name.endswith("__main__"):
            importlib.import_module(module.name)


def declared():
    """The private names of each feature. Public modules on the way to them are left out."""
    from autolayout.torch_api import features, lookup

    def is_private(name, names):
        is_last = not any(other.startswith(f"{name}.") for other in names)
        return name != "torch._C" and ("._" in name or is_last)

    return {
        label: [name for name in feature.names if is_private(name, feature.names)]
        for label, feature in vars(features).items()
        if isinstance(feature, lookup.Feature)
    }


@contextlib.contextmanager
def warning_once_of(names):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield caught
    said = [str(x.message) for x in caught if x.category.__name__ == "AutolayoutWarning"]
    assert len(said) == 1 and any(f"lacks {name}, so " in said[0] for name in names), (names, said)


def check_name(name):
    forget_package()
    with hidden(name), warning_once_of([name]) as caught:
        import_all("autolayout.torch_api")
        assert not caught
        for feature in sys.modules["autolayout.torch_api.lookup"].features * 2:
            feature.obstacle()


def check_calls(names, is_thorough):
    forget_package()
    with contextlib.ExitStack() as stack:
        os.environ["AUTOLAYOUT_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        for hiding in [hidden(name) for name in names]:
            stack.enter_context(hiding)
        with warning_once_of(names) as caught:
            exec("from autolayout import *", {})
            import_all("autolayout")
            assert not caught, caught[0]
            make_calls(is_thorough)


def make_calls(is_thorough):
    """Unless it is thorough, it leaves out the captures and compilations that would work."""
    import autolayout
    from autolayout.torch_api import features

    same = torch.testing.assert_close
    autolayout.configure(effort="quick")
    a, b, c = torch.rand(3, 48, 48, dtype=torch.float64, requires_grad=True)
    want = a @ b @ c
    for equation in ("ij,jk,kl->il", "ij,jk,kl->il", "iα,αk,kl->il"):  # noqa: RUF001
        same(got := autolayout.einsum(equation, a, b, c), want)
    same(torch.autograd.grad(got.sum(), a), torch.autograd.grad(want.sum(), a))
    half = torch.ones(128, 128, dtype=torch.bfloat16)
    same(autolayout.einsum("ij,jk", half, half), half * 128)
    x = torch.rand(64, 64, 64)
    strategies = ["compiled"] if is_thorough or is_off(features.KERNELS) else None
    autolayout.explain("bij,bj->bi", x, x[0], strategies=strategies)

    def counting(x):
        calls.append(x.add_(1))
        return x.t() * 2

    calls, x = [], torch.zeros(3, 4)
    fast = autolayout.dispatch(counting, layout="contiguous")
    assert [fast(x)[0, 0].item(), fast(x)[0, 0].item(), len(calls)] == [2, 4, 2]
    autolayout.explain(fast, x)
    assert len(calls) == 3
    x = torch.rand(512, 512).t()
    same(autolayout.dispatch(lambda x: x.sin() + 1, memory_limit="1GiB")(x), x.sin() + 1)

    model, x = nn.Sequential(nn.Linear(512, 512), nn.ReLU()).eval(), torch.rand(32, 512)
    with torch.no_grad():
        want = model(x)
        with autolayout.patch(operators=True):
            for _ in range(3):
                same(model(x), want)
            same(torch.einsum("ij->j", x), x.sum(0))
        same(autolayout.dispatch(model)(x), want)
        for strategy, feature in (("graph", features.CAPTURES), ("compiled", features.INDUCTOR)):
            if is_off(feature) or (
                strategy == "graph" and (is_thorough or is_off(features.GRAPHS))
            ):
                same(autolayout.dispatch(model, strategies=[strategy])(x), want)
        if is_thorough or is_off(features.GRAPHS):
            from autolayout.graph.backend import backend

            same(torch.compile(model, backend=backend)(x), want)


def is_off(feature):
    """Without the warning, which the calls must bring about themselves."""
    return bool(feature and (feature._missing or is_off(feature.needs)))


def in_fork(label, check, *args):
    if (child := os.fork()) == 0:
        try:
            check(*args)
        except BaseException:
            print(f"Without {label}:", traceback.format_exc(), flush=True)
            os._exit(1)
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


def main(what, *chosen):
    sys.dont_write_bytecode = False  # The package is imported hundreds of times.
    features = declared()
    names = [name for own in features.values() for name in own]
    if what == "names":
        for name in dict.fromkeys(names):
            check_name(name)
        return True
    import_all("autolayout")  # The forks then find its dependencies loaded.
    torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))
    if what == "calls":
        return all([in_fork(x, check_calls, [x], True) for x in chosen or dict.fromkeys(names)])  # noqa: C419
    passed = True
    for label in chosen or features:
        own = [x for x in features[label] if names.count(x) == 1]
        last = [x for x in own if not any(other.startswith(f"{x}.") for other in names)]
        passed &= in_fork(label, check_calls, last, False)
    return passed


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
