"""A private name that torch lacks turns off its feature, and each one that we use is declared."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import autolayout
from autolayout.functions.effects import draws
from autolayout.operators.table import TABLE
from autolayout.torch_api import features, lookup

PACKAGE = Path(autolayout.__file__).parent
DECLARED = {name.replace("()", "") for feature in lookup.features for name in feature.names}
DECLARED |= {name.partition("(")[0] for name in DECLARED}
# What our code reaches through an object, where no import shows that it is torch's.
OBJECTS = torch.ones(1), nn.Module(), torch.ops.aten.mm.default, torch.UntypedStorage(0)
OBJECTS += torch.autograd.graph.Node, torch.library.Library, torch._C.ScriptModule


def is_private(word):
    return word.startswith("_") and not word.endswith("__")


MEMBERS = {word for x in OBJECTS for word in dir(x) if is_private(word)} - TABLE.keys()


def private_uses(source):
    """The dotted names in torch that have a private part, and the private members of objects."""
    tree, known, used = ast.parse(source), {}, set()

    def dotted(node):
        match node:
            case ast.Name(id=name):
                return known.get(name)
            case ast.Attribute(value=holder, attr=word) if home := dotted(holder):
                return f"{home}.{word}"
        return None

    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, [getattr(node, "module", None), alias.name]))
                if name.split(".")[0] == "torch":
                    used.add(name)
                    known[alias.asname or alias.name] = name
    for node in ast.walk(tree):
        match node:
            case ast.Assign(targets=[ast.Name(id=x)]) | ast.AnnAssign(target=ast.Name(id=x)):
                if name := dotted(node.value):
                    known[x] = name
    for node in ast.walk(tree):
        match node:
            case ast.Attribute() if name := dotted(node):
                used.add(name)
            case ast.Attribute(value=ast.Name(id="self")):
                pass
            case ast.Attribute(attr=word) | ast.Constant(value=str(word)) if word in MEMBERS:
                used.add(word)
            case ast.Constant(value=str(name)) if name.startswith("torch.") and " " not in name:
                used.add(name.partition("(")[0])
            case ast.Call(args=[x, ast.Constant(value=str(word)), *_]) if home := dotted(x):
                if ast.unparse(node.func) != "hasattr" and len(node.args) < 3 + is_hook(node):
                    used.add(f"{home}.{word}")
            case ast.Tuple(elts=[x, ast.Constant(value=str(word)), _]) if home := dotted(x):
                used.add(f"{home}.{word}")
    used = {".".join(x for x in name.split(".") if not is_pythons(x)) for name in used}
    return {name for name in used if any(map(is_private, name.split(".")))}


def is_pythons(word):
    return word.endswith("__") or word in ("append", "values", "startswith")


def is_hook(call):
    return ast.unparse(call.func) == "before"


def test_the_search_finds_each_form_of_use():
    source = """if True:
        import torch, torch._a
        from torch._b import c as d
        from torch import Tensor
        e: Any = torch._C
        d.f, e.g(), Tensor._h, x._version, vars(x)["_modules"], find("torch._i"), torch.public
        before(d, "j", print), (d, "k", print), getattr(e, "l"), getattr(e, "optional", None)
    """
    names = "_a _b.c _b.c.f _b.c.j _b.c.k _C _C.g _C.l Tensor._h _i"
    assert private_uses(source) == {"_version", "_modules", *(f"torch.{x}" for x in names.split())}


@pytest.mark.skipif(torch.__version__ < "2.13", reason="some names are declared from 2.13 on")
def test_private_names_are_used_only_in_torch_api_and_are_declared():
    allowed = DECLARED | {name.rpartition(".")[2] for name in DECLARED}
    faults = {}
    for path in PACKAGE.rglob("*.py"):
        if path.name != "features.py":
            used = private_uses(path.read_text())
            if wrong := used - allowed if "torch_api" in path.parts else used:
                faults[str(path.relative_to(PACKAGE))] = sorted(wrong)
    assert not faults


def test_the_private_operators_that_get_kernels_are_declared():
    for operators, feature in ((TABLE, features.OPERATORS), (draws.OPERATORS, features.FUNCTIONS)):
        names = {f"torch.ops.aten.{x.partition('.')[0]}" for x in operators if x.startswith("_")}
        assert names and names <= feature.names.keys()


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.parametrize("what", ["names", "features"])
def test_without(what, monkeypatch):
    command = [sys.executable, "-m", "tests.torch_api.lacking", what]
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # A fork would lose the others.
    done = subprocess.run(command, capture_output=True, text=True, cwd=PACKAGE.parent)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture
def turn_off(monkeypatch):
    def turn(feature):
        monkeypatch.setattr(feature, "is_on", False)
        monkeypatch.setitem(vars(feature), "_missing", next(reversed(feature.names)))

    yield turn
    lookup.lacking.clear()


def as_in_a_new_process():
    from autolayout.engine import dispatcher
    from autolayout.support.tables import forget_bindings

    dispatcher._memories.clear()
    lookup.lacking.clear()
    forget_bindings()


def scan(x):
    return x.cummax(0).values


def test_a_plan_that_was_made_without_a_feature_is_made_again_with_it(turn_off):
    fast, x = autolayout.dispatch(scan, strategies=["operators"]), torch.rand(64, 64)
    turn_off(features.OPERATORS)
    with pytest.warns(autolayout.AutolayoutWarning, match="operators and graphs are not") as said:
        first = autolayout.explain(fast, x)
        as_in_a_new_process()
        second = autolayout.explain(fast, x)
    assert (first.source, first.winner, second.source) == ("tuned", "native", "cache")
    assert [str(x.message) for x in said] == first.details["provisional"]
    vars(features.OPERATORS)["_missing"] = None
    as_in_a_new_process()
    third = autolayout.explain(fast, x)
    assert (third.source, third.winner) == ("tuned", "operators")
    assert "provisional" not in third.details


@pytest.mark.parametrize("mode", ["strict", "tune"])
def test_a_stored_plan_that_needs_a_feature_gives_the_plain_result(turn_off, mode):
    fast, x = autolayout.dispatch(scan, strategies=["operators"]), torch.rand(64, 64)
    assert autolayout.explain(fast, x).winner == "operators"
    as_in_a_new_process()
    turn_off(features.OPERATORS)
    with autolayout.configure(mode=mode), pytest.warns(autolayout.AutolayoutWarning) as said:
        assert torch.equal(fast(x), scan(x))
        assert autolayout.explain(fast, x).winner == "native"
    assert len(said) == 1


def test_a_neighbours_winner_is_not_adopted_without_its_feature(turn_off):
    fast, x = autolayout.dispatch(scan, strategies=["operators"]), torch.rand(128, 64)
    assert autolayout.explain(fast, x[:64]).winner == "operators"
    turn_off(features.OPERATORS)
    with pytest.warns(autolayout.AutolayoutWarning, match="lacks"):
        assert torch.equal(fast(x), scan(x))


def test_the_text_of_a_stored_obstacle_imports_nothing():
    assert not lookup.still_holds(features.TUNING.without("torch.utils.model_dump"))
    assert "torch.utils.model_dump" not in sys.modules
