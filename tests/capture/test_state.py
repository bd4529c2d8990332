"""A capture follows the Python state that it has read."""

import sys
import threading
import types

import pytest
import torch

import autolayout
from tests.capture.running import Captured, Whole

PRELUDE = """
import abc, collections, contextvars, dataclasses, enum, functools, math, os, sys, threading, types
import numpy as np, torch
from torch import nn

class Base:
    def inherited(self): return 2.0
class Helper(Base):
    rate = 2.0
    def method(self, by=2.0, *, more=1.0): return by * more
    def through_super(self): return super().inherited()
    def __call__(self): return 2.0
    def __getitem__(self, key): return 2.0
    def __len__(self): return 2
    @property
    def size(self): return 2.0
    @functools.cached_property
    def kept(self): return table["a"]
    @staticmethod
    def static(): return 2.0
    @classmethod
    def of_class(cls): return cls.rate
class Other:
    def inherited(self): return 3.0
class Abstract(abc.ABC): pass
class Layer(nn.Module):
    def forward(self): return self.part()
    def part(self): return 2.0
class Delegate:
    def __getattr__(self, name): return getattr(helper, name)
class Slotted:
    __slots__ = ("a",)
@dataclasses.dataclass(frozen=True)
class Frozen:
    a: float = 2.0
class Kind(enum.Enum):
    A = 2.0
    def scale(self): return self.value
def closing(value):
    def inner(*_): return value
    def change(new):
        nonlocal value
        value = new
    return inner, change
def plain(by=2.0, *, more=1.0): return by * more
def three(*args, **kwargs): return 3.0
def lookup(mapping):
    try: return mapping["b"]
    except KeyError: return 2.0
def attribute(holder):
    try: return holder.late
    except AttributeError: return 2.0
def late_global():
    try: return late
    except NameError: return 2.0
def imported():
    import made_up
    return made_up.a
@functools.cache
def cached(): return table["a"]
@torch.compiler.assume_constant_result
def promised(): return table["a"]
closed, reopen = closing(2.0)
Helper.closed = closed
Helper.memo = functools.lru_cache(lambda self: table["a"])
helper, layer, frozen, slotted = Helper(), Layer(), Frozen(), Slotted()
slotted.a = 2.0
table, items, members = {"a": 2.0}, [2.0], {"a"}
ordered, defaults = collections.OrderedDict(table), collections.defaultdict(float)
queue, chain = collections.deque(items), collections.ChainMap({}, table)
proxy, space = types.MappingProxyType(table), types.SimpleNamespace(a=2.0)
Helper.table, Helper.items = table, items
module, newer = sys.modules["made_up"], types.ModuleType("made_up")
newer.a = 3.0
variable, local = contextvars.ContextVar("variable", default=2.0), threading.local()
local.a = 2.0
scalar, array, tensor = np.float32(2), np.array([2.0], np.float32), torch.tensor(2.0)
zero, detached = 0.0, eval("lambda: zero", {"__name__": __name__, "zero": 2.0})
delegate, layer.zeros = Delegate(), (0.0,)
other, layer.nested = Other(), ([2], 3)
mode = FAST = object()
partial, bound = functools.partial(plain, by=2.0), helper.method
"""

# What is read, and what changes it.
CASES = {
    "method": ("helper.method()", "Helper.method = three"),
    "method's code": ("helper.method()", "Helper.method.__code__ = three.__code__"),
    "method's default": ("helper.method()", "Helper.method.__defaults__ = (3.0,)"),
    "method's keyword": ("helper.method()", "Helper.method.__kwdefaults__['more'] = 3.0"),
    "method's closure": ("helper.closed()", "reopen(3.0)"),
    "bound method's code": ("bound()", "Helper.method.__code__ = three.__code__"),
    "shadowed method": ("helper.method()", "helper.method = three"),
    "module's shadowed method": ("layer()", "layer.part = three"),
    "shadowed attribute": ("helper.rate", "helper.rate = 3.0"),
    "overridden method": ("helper.inherited()", "Helper.inherited = three"),
    "super": ("helper.through_super()", "Base.inherited = three"),
    "bases": ("helper.inherited()", "Helper.__bases__ = (Other,)"),
    "class": ("helper.inherited()", "helper.__class__ = Other"),
    "new object": ("Helper().method()", "Helper.method = three"),
    "new object's attribute": ("Helper().rate", "Helper.rate = 3.0"),
    "new object's table": ("Helper().table['a']", "table['a'] = 3.0"),
    "call": ("helper()", "Helper.__call__ = three"),
    "item": ("helper[0]", "Helper.__getitem__ = three"),
    "length": ("len(helper)", "Helper.__len__ = lambda self: 3"),
    "property": ("helper.size", "Helper.size = property(three)"),
    "property's code": ("helper.size", "Helper.size.fget.__code__ = three.__code__"),
    "cached property": ("helper.kept", "del helper.kept; table['a'] = 3.0"),
    "static method": ("helper.static()", "Helper.static = staticmethod(three)"),
    "class method": ("Helper.of_class()", "Helper.rate = 3.0"),
    "enum's method": ("Kind.A.scale()", "Kind.scale = three"),
    "tensor's method": ("x.sum()", "patch.setattr(torch.Tensor, 'sum', three)"),
    "function's code": ("plain()", "plain.__code__ = three.__code__"),
    "function's default": ("plain()", "plain.__defaults__ = (3.0,)"),
    "function's keyword": ("plain()", "plain.__kwdefaults__['more'] = 3.0"),
    "function's new attribute": ("getattr(plain, 'late', 2.0)", "plain.late = 3.0"),
    "function has": ("2 + hasattr(plain, 'late')", "plain.late = 3.0"),
    "closure": ("closed()", "reopen(3.0)"),
    "closure's new attribute": ("getattr(closed, 'late', 2.0)", "closed.late = 3.0"),
    "new truth": ("2 + (not other)", "Other.__bool__ = lambda self: False"),
    "registered class": ("2 + isinstance(helper, Abstract)", "Abstract.register(Helper)"),
    "formatted table": ("len(f'{table}')", "table['b'] = 3.0"),
    "table as text": ("len(str(table))", "table['b'] = 3.0"),
    "partial": ("partial()", "partial.keywords['by'] = 3.0"),
    "new attribute": ("getattr(helper, 'late', 2.0)", "helper.late = 3.0"),
    "caught attribute": ("attribute(helper)", "helper.late = 3.0"),
    "class's new attribute": ("getattr(helper, 'late', 2.0)", "Base.late = 3.0"),
    "class has": ("2 + hasattr(Helper, 'late')", "Helper.late = 3.0"),
    "layer's new attribute": ("getattr(layer, 'late', 2.0)", "layer.late = 3.0"),
    "layer's caught attribute": ("attribute(layer)", "layer.late = 3.0"),
    "layer's new buffer": ("attribute(layer)", "layer.register_buffer('late', tensor + 1)"),
    "namespace's new attribute": ("attribute(space)", "space.late = 3.0"),
    "module's new attribute": ("getattr(module, 'late', 2.0)", "module.late = 3.0"),
    "tensor's new attribute": ("getattr(tensor, 'late', 2.0)", "tensor.late = 3.0"),
    "delegated attribute": ("delegate.rate", "delegate.rate = 3.0"),
    "list in a tuple": ("layer.nested[0][0]", "layer.nested[0][0] = 3"),
    "sentinel": ("2 + (mode is FAST)", "mode = object()"),
    "empty table": ("2 + bool(defaults)", "defaults['a'] = 3.0"),
    "sign in a tuple": ("(x * layer.zeros[0]).reciprocal().sign()", "layer.zeros = (-0.0,)"),
    "vars": ("vars(helper).get('late', 2.0)", "helper.late = 3.0"),
    "new global": ("late_global()", "late = 3.0"),
    "global outside a module": ("detached()", "detached.__globals__['zero'] = 3.0"),
    "loop over vars": ("sum(vars(space).values())", "space.late = 3.0"),
    "globals": ("globals().get('late', 2.0)", "late = 3.0"),
    "hidden builtin": ("abs(-2.0)", "abs = three"),
    "import": ("imported()", "module.a = 3.0"),
    "imported module": ("imported()", "sys.modules['made_up'] = newer"),
    "is imported": ("2 + ('made_up' in sys.modules)", "del sys.modules['made_up']"),
    "library function": ("math.erf(2.0)", "patch.setattr(math, 'erf', three)"),
    "slot": ("slotted.a", "slotted.a = 3.0"),
    "frozen": ("frozen.a", "object.__setattr__(frozen, 'a', 3.0)"),
    "caught key": ("lookup(table)", "table['b'] = 3.0"),
    "ordered key": ("lookup(ordered)", "ordered['b'] = 3.0"),
    "chained key": ("chain['a']", "chain.maps[0]['a'] = 3.0"),
    "default key": ("defaults.get('a', 2.0)", "defaults['a'] = 3.0"),
    "proxy": ("proxy['a']", "table['a'] = 3.0"),
    "proxy's key": ("proxy.get('b', 2.0)", "table['b'] = 3.0"),
    "keys": ("len(table)", "table['b'] = 3.0"),
    "list": ("sum(helper.items)", "items.append(1.0)"),
    "set": ("2 + ('b' in members)", "members.add('b')"),
    "queue": ("queue[-1]", "queue.append(3.0)"),
    "environ.get": ("float(os.environ.get('MADE_UP', 2))", "os.environ['MADE_UP'] = '3'"),
    "getenv": ("float(os.getenv('MADE_UP', 2))", "os.environ['MADE_UP'] = '3'"),
    "in environ": ("2 + ('MADE_UP' in os.environ)", "os.environ['MADE_UP'] = '3'"),
    "set variable": ("float(os.getenv('MADE_UP_TOO'))", "os.environ['MADE_UP_TOO'] = '3'"),
    "unset variable": ("float(os.getenv('MADE_UP_TOO', 3))", "del os.environ['MADE_UP_TOO']"),
    "cache": ("cached() + table['a']", "table['a'] = 3.0"),
    "cleared cache": ("cached()", "table['a'] = 3.0; cached.cache_clear()"),
    "method's cache": ("helper.memo() + table['a']", "table['a'] = 3.0"),
    "promised constant": ("promised()", "table['a'] = 3.0"),
    "context variable": ("variable.get()", "variable.set(3.0)"),
    "thread-local": ("local.a", "local.a = 3.0"),
    "new thread-local": ("getattr(local, 'late', 2.0)", "local.late = 3.0"),
    "NumPy's scalar": ("scalar", "scalar = np.float32(3)"),
    "NumPy's scalar as float": ("float(scalar)", "scalar = np.float32(3)"),
    "NumPy's array": ("torch.from_numpy(array)", "array[0] = 3"),
    "tensor of an array": ("torch.tensor(array)", "array[0] = 3"),
    "element of an array": ("float(array[0])", "array[0] = 3"),
    "tensor's value": ("tensor.item()", "tensor.fill_(3)"),
    "tensor's data": ("tensor.numel()", "tensor.data = torch.ones(3)"),
    "sign of zero": ("(x * zero).reciprocal().sign()", "zero = -0.0"),
    "torch's flag": (
        "2 + torch.backends.mkldnn.enabled",
        "patch.setattr(torch.backends.mkldnn, 'enabled', False)",
    ),
    "cudnn's flag": (
        "2 + torch.backends.cudnn.benchmark",
        "patch.setattr(torch.backends.cudnn, 'benchmark', True)",
    ),
}


def program(read, patch):
    patch.setitem(sys.modules, "made_up", types.ModuleType("made_up"))
    sys.modules["made_up"].a = 2.0
    patch.setenv("MADE_UP", ""), patch.delenv("MADE_UP"), patch.setenv("MADE_UP_TOO", "2")
    module = types.ModuleType("program")
    patch.setitem(sys.modules, "program", module)
    module.patch = patch
    source = PRELUDE + f"def function(x): return x.cos() * ({read})"
    exec(compile(source, "program.py", "exec"), vars(module))
    return module


@pytest.mark.parametrize("case", CASES)
def test_a_change_shows_in_the_next_call(case, monkeypatch):
    (read, change), x = CASES[case], torch.ones(2)
    module = program(read, monkeypatch)
    captured, before = Captured(module.function), module.function(x)
    assert torch.equal(captured(x), before)
    is_untraceable = case in ("enum's method", "new truth") and torch.__version__ < "2.13"
    assert captured.outcome.graphs or is_untraceable
    exec(change, vars(module))
    got, want = captured(x), module.function(x)
    assert torch.equal(got, want) and not torch.equal(want, before)


@pytest.mark.parametrize("case", CASES)
def test_flat_guards_see_a_change_and_so_do_saved_ones(case, monkeypatch):
    """The same source, run again, has other objects, as another process would."""
    (read, change), x = CASES[case], torch.ones(2)
    module = program(read, monkeypatch)
    first, before = Whole(module.function), module.function(x)
    for _ in range(3):
        assert torch.equal(first(x), before)
    is_saved = first.outcome.graphs == 1 and not first.outcome.why_unsaved
    assert is_saved or case not in ("method", "closure", "list", "shadowed attribute", "getenv")
    with monkeypatch.context() as patch, autolayout.configure(mode="frozen"):  # It saves nothing.
        module.patch = patch
        exec(change, vars(module))
        assert torch.equal(first(x), module.function(x))
    for is_changed in (False, True) if is_saved else ():
        module = program(read, monkeypatch)
        module.function(x)
        exec(change * is_changed, vars(module))
        later = Whole(module.function)
        assert torch.equal(later(x), module.function(x)) and later.has_traced == is_changed


def test_settings_of_the_process_are_followed(request, tmp_path):
    def function(x):
        ranks = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 0
        is_half = torch.get_autocast_dtype("cpu") == torch.float16
        return x + ranks + 2 * is_half + 4 * (sys.getrecursionlimit() - limit)

    captured, x, limit = Captured(function), torch.zeros(()), sys.getrecursionlimit()
    assert captured(x) == 0
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/ranks", rank=0, world_size=1)
    request.addfinalizer(torch.distributed.destroy_process_group)
    assert captured(x) == 1
    request.addfinalizer(lambda: torch.set_autocast_dtype("cpu", torch.bfloat16))
    torch.set_autocast_dtype("cpu", torch.float16)
    assert captured(x) == 3
    request.addfinalizer(lambda: sys.setrecursionlimit(limit))
    sys.setrecursionlimit(limit + 1)
    assert captured(x) == 7 and captured.outcome.graphs


@pytest.mark.parametrize("read", ["names", "{*names} - {'a'}", "frozenset(names)"])
def test_a_loop_over_a_set_has_pythons_order_and_is_not_saved(read, monkeypatch):
    module = program(f"torch.tensor([float(ord(name)) for name in {read}])", monkeypatch)
    module.names, x = set("abcdefghij"), torch.ones(())
    assert torch.equal((whole := Whole(module.function))(x), module.function(x))
    assert (
        torch.equal((later := Whole(module.function))(x), module.function(x)) and later.has_traced
    )
    assert whole.outcome.why_unsaved


def test_what_was_not_read_may_change(monkeypatch):
    module, x = (
        program("helper.method() * float(os.getenv('MADE_UP', 2))", monkeypatch),
        torch.ones(2),
    )
    captured = Captured(module.function)
    captured(x)
    module.Helper.instances, module.unrelated, module.Helper.rate = 1, 2, 3.0
    monkeypatch.setenv("MADE_UP_TOO", "5"), monkeypatch.setenv("UNRELATED", "5")
    assert torch.equal(captured(x), x.cos() * 4) and len(captured.graphs) == 1


def test_each_thread_has_its_own_locals(monkeypatch):
    module, x, results = program("local.a", monkeypatch), torch.ones(2), []
    captured = Captured(module.function)
    captured(x)

    def serve():
        module.local.a = 5.0
        with torch.no_grad():
            results.append(captured(x))

    thread = threading.Thread(target=serve)
    thread.start(), thread.join()
    assert torch.equal(results[0], x.cos() * 5)


@pytest.mark.parametrize("case", ["method", "shadowed attribute", "closure", "getenv", "slot"])
def test_a_change_during_the_capture_is_not_lost(case, monkeypatch):
    """Another thread may make it after the trace has read the state, and before it has guards."""
    (read, change), x = CASES[case], torch.ones(2)
    module = program(read, monkeypatch)
    captured = Captured(
        module.function, backend=lambda graph, _: exec(change, vars(module)) or graph
    )
    captured(x)
    assert torch.equal(captured(x), module.function(x))
