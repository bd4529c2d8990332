"""Every released name, argument, flag and variable still works. Additions are allowed."""

import inspect
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

import autolayout

BUNDLE = Path(__file__).with_name("bundle.json")
PLANS = len(json.loads(BUNDLE.read_text())["plans"])
MM = "ij,jk->ik"
CASE = {"equation": MM, "shapes": [[4, 5], [5, 6]], "strategies": ["native"]}
ROW = {"candidate", "strategy", "status", "seconds", "peak_bytes", "copied_bytes", "reason"}

# fmt: off
SIGNATURES = {
    "dispatch": lambda fn=None, /, *, strategies=None, key=None, layout="same",
        memory_limit=None: 0,
    "einsum": lambda equation, *operands, out=None, device=None, memory_limit=None, layout="same",
        strategies=None, group=None: 0,
    "explain": lambda target, /, *args, **kwargs: 0,
    "configure": lambda *, cache_dir=None, mode=None, effort=None, plans=None, memory_limit=None: 0,
    "stats": lambda: 0,
    "export_plans": lambda destination: 0,
    "import_plans": lambda source: 0,
    "patch": lambda: 0,
    "compat.einsum": lambda formula, *tensors, cuda_device="cuda:0", cuda_mem_limit=0.9,
        async_computation=True: 0,
}
# fmt: on
BASES = {
    "PlanMissError": [RuntimeError],
    "MemoryLimitError": [RuntimeError, MemoryError],
    "AutolayoutWarning": [UserWarning],
}


def explain(rows=4, **options):
    options = {"strategies": ["native"], **options}
    return autolayout.explain(MM, torch.randn(rows, 5), torch.randn(5, 6), **options)


def double(x):
    return x * 2


@pytest.fixture
def cli():
    """Runs the installed command in this process, and returns what it prints."""
    (script,) = set(metadata.entry_points(group="console_scripts", name="autolayout"))
    threads = torch.get_num_threads()

    def invoke(*words, code=0):
        result = CliRunner().invoke(script.load(), list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == code, result.output
        return json.loads(result.stdout) if "--json" in words else result.stdout

    yield invoke
    torch.set_num_threads(threads)


def written(path, data):
    path.write_text(json.dumps(data))
    return path


def test_a_star_import_gives_every_name():
    names = {}
    exec("from autolayout import *", names)
    assert {name.partition(".")[0] for name in [*SIGNATURES, *BASES]} <= names.keys()


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_takes_its_arguments(name):
    function = autolayout.compat.einsum if name == "compat.einsum" else getattr(autolayout, name)
    now = inspect.signature(function).parameters
    released = inspect.signature(SIGNATURES[name]).parameters
    for position, old in enumerate(released.values()):
        assert (now[old.name].kind, now[old.name].default) == (old.kind, old.default)
        if old.kind <= old.VAR_POSITIONAL:
            assert list(now)[position] == old.name
    inspect.signature(function).bind(
        *(0 for p in released.values() if p.default is p.empty and p.kind < p.VAR_POSITIONAL)
    )


@pytest.mark.parametrize("name", BASES)
def test_an_exception_has_its_bases(name):
    assert set(BASES[name]) <= set(getattr(autolayout, name).__mro__)


def test_the_exceptions_are_the_ones_raised(tmp_path):
    with autolayout.configure(mode="strict"), pytest.raises(autolayout.PlanMissError):
        explain()
    with pytest.raises(autolayout.MemoryLimitError):
        autolayout.einsum("ab,bc,cd", *torch.randn(3, 9, 9), memory_limit=2)
    missing = autolayout.configure(plans=tmp_path / "absent.json")
    with missing, pytest.warns(autolayout.AutolayoutWarning):
        explain()


def test_a_report_has_its_attributes():
    report = explain(strategies=["lowered"])
    assert (report.winner, report.source) == ("lowered", "tuned")
    assert isinstance(report.reason, str)
    assert isinstance(report.details, dict)
    assert "operand0.dtype=float32" in str(report.spec)
    assert all(row.keys() >= ROW for row in report.rows())
    assert {"won", "lost"} <= {row["status"] for row in report.rows()}


def test_statistics_have_their_attributes(tmp_path):
    before = autolayout.stats()
    explain(rows=300)  # Sizes that no other test has counted.
    autolayout.export_plans(tmp_path / "plans.json")
    with autolayout.configure(mode="frozen", plans=tmp_path / "plans.json"):
        explain(rows=300)
        spec = explain(rows=3000).spec
    after = autolayout.stats()
    for name in ("tuned", "loaded", "untuned"):
        assert getattr(after, name) == getattr(before, name) + 1
    assert after.tuning_seconds > before.tuning_seconds
    miss = after.misses[-1]
    assert (miss.function, miss.spec) == (MM, spec)
    assert "frozen" in miss.reason
    assert miss.differences == {"operand0.sizes": ("4096x8", "512x8")}


def test_exports_and_imports_have_their_attributes(tmp_path):
    bundle = json.loads(BUNDLE.read_text())
    bundle["plans"][0]["reason"] = "altered"
    with pytest.warns(autolayout.AutolayoutWarning):
        imported = autolayout.import_plans(source=written(tmp_path / "altered.json", bundle))
    assert (imported.fit, imported.hints, imported.added) == (0, PLANS - 1, PLANS - 1)
    (refusal,) = imported.refused
    assert "altered.json" in refusal.place
    assert "checksum" in refusal.reason
    exported = autolayout.export_plans(destination=tmp_path / "plans.json")
    assert exported.destination == str(tmp_path / "plans.json")
    assert (exported.plans, exported.added) == (PLANS - 1, PLANS - 1)


@pytest.fixture(params=["configure", "variable"])
def setting(request, monkeypatch):
    def change(name, value):
        if request.param == "variable":
            monkeypatch.setenv(f"AUTOLAYOUT_{name.upper()}", str(value))
            autolayout.configure()
        else:
            autolayout.configure(**{name: value})

    return change


@pytest.mark.parametrize(
    ("mode", "stored", "new"),
    [
        ("tune", "cache", "tuned"),
        ("retune", "tuned", "tuned"),
        ("frozen", "cache", "untuned"),
        ("strict", "cache", None),
        ("off", "untuned", "untuned"),
    ],
)
def test_a_mode_does_what_it_did(setting, mode, stored, new):
    explain()
    setting("mode", mode)
    assert explain().source == stored
    if new is None:
        with pytest.raises(autolayout.PlanMissError):
            explain(rows=40)
    else:
        assert explain(rows=40).source == new


@pytest.mark.parametrize("effort", ["quick", "normal", "full"])
def test_an_effort_is_recorded(setting, cli, effort):
    setting("effort", effort)
    explain()
    assert [plan["effort"] for plan in cli("cache", "show", MM, "--json")] == [effort]


def test_the_other_settings_take_effect(setting, tmp_path):
    setting("memory_limit", "2GiB")
    setting("cache_dir", tmp_path / "elsewhere")
    assert f"memory_limit={2**31}" in str(explain().spec)
    assert (tmp_path / "elsewhere" / "autolayout-store" / "cache.db").exists()
    setting("plans", BUNDLE)
    assert autolayout.export_plans(tmp_path / "plans.json").plans == PLANS + 1


@pytest.mark.parametrize(
    ("einsum", "dispatch", "layout"),
    [
        ("native", "native", "same"),
        ("lowered", "contiguous", "contiguous"),
        ("compiled", "compiled", "any"),
        ("chunked", "channels_last", "same"),
        ("native", "reordered", "same"),
    ],
)
def test_strategies_and_layouts_keep_their_names(einsum, dispatch, layout):
    fast = autolayout.dispatch(strategies=[dispatch], layout=layout)(double)
    with autolayout.configure(mode="frozen"):
        specs = {
            einsum: str(explain(strategies=[einsum], layout=layout).spec),
            dispatch: str(autolayout.explain(fast, torch.ones(2)).spec),
        }
    for strategy, spec in specs.items():
        assert f"strategies={strategy}" in spec
        assert f"layout={layout}" in spec


def test_every_field_of_a_workload_reaches_the_plan(cli, tmp_path):
    case = {
        **CASE,
        "dtype": "float16",
        "strides": [[1, 4], None],
        "requires_grad": [False, True],
        "device": "cpu",
        "threads": 3,
        "autocast": "bfloat16",
        "memory_limit": "2GiB",
        "layout": "contiguous",
        "name": "values",
        "field": "attention",
        "source": "a model",
    }
    outcome = cli("tune", written(tmp_path / "work.json", [case]), "--effort", "quick", "--json")
    assert [each["name"] for each in outcome["cases"]] == ["values"]
    (plan,) = [plan for plan in cli("cache", "show", MM, "--json") if plan["name"] == MM]
    assert plan["machine"]["threads"] == 3
    expected = {
        "operand0.dtype": "float16",
        "operand0.strides": "1 0",
        "operand0.grad": "no",
        "operand1.grad": "yes",
        "autocast": "bfloat16",
        "memory_limit": str(2**31),
        "layout": "contiguous",
        "strategies": "native",
    }
    assert plan["fields"].items() >= expected.items()


def test_tune_takes_its_flags(cli, tmp_path):
    tune = (
        "tune",
        written(tmp_path / "work.json", [CASE]),
        "--cache-dir",
        tmp_path / "c",
        "--json",
    )
    assert [case["equation"] for case in cli(*tune, "--check")] == [MM]
    first = cli(*tune, "--threads", 1, "--effort", "quick", "--export", tmp_path / "plans.json")
    assert first.keys() >= {"cases", "tuned", "loaded", "untuned", "failed", "gain"}
    assert (first["tuned"], first["threads"], first["export"]["plans"]) == (1, 1, 1)
    assert cli(*tune, "--threads", 1, "--effort", "quick")["loaded"] == 1
    assert cli(*tune, "--threads", 1, "--effort", "quick", "--retune")["tuned"] == 1
    assert (tmp_path / "c").is_dir()


def test_explain_takes_its_flags(cli, tmp_path):
    report = cli(
        *("explain", MM, "4x5", "5,6", "--dtype", "float64", "--device", "cpu", "--threads", 3),
        *("--memory-limit", "2GiB", "--strides", "1,4", "--strides", "-", "--effort", "quick"),
        *("--plan-only", "--cache-dir", tmp_path / "c", "--json"),
    )
    assert report.keys() >= {"equation", "winner", "reason", "details", "candidates"}
    assert report["source"] == "untuned"
    expected = {
        "dtype": "float64",
        "machine.threads": "3",
        "memory_limit": str(2**31),
        "operand0.strides": "1 0",
    }
    assert report["spec"].items() >= expected.items()


def test_run_takes_its_flags(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("import sys, torch\ntorch.einsum(sys.argv[2], torch.ones(3), torch.ones(3))")
    flags = ["--patch", "--retune", "--effort", "quick", "--export", "plans.json", "--json"]
    command = [sys.executable, "-m", "autolayout", "run", *flags, "--cache-dir", "c"]
    output = subprocess.check_output(
        [*command, script, "--equation", "i,i"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": str(Path(autolayout.__file__).parents[1])},
    )
    summary = json.loads(output)
    assert summary.keys() >= {"loaded", "untuned", "tuning_seconds", "misses"}
    assert (summary["exit_code"], summary["tuned"], summary["export"]["plans"]) == (0, 1, 1)
    (plan,) = json.loads((tmp_path / "plans.json").read_text())["plans"]
    assert (plan["name"], plan["effort"]) == ("i,i", "quick")
    assert (tmp_path / "c").is_dir()


def test_the_cache_commands_take_their_flags(cli, tmp_path):
    def cache(*words):
        return cli("cache", *words, "--cache-dir", tmp_path / "c", "--json")

    assert len(cache("list", "--bundle", BUNDLE)) == PLANS
    assert [plan["name"] for plan in cache("show", "in_place", "--bundle", BUNDLE)] == ["in_place"]
    assert cache("import", BUNDLE, BUNDLE, "--strict")["added"] == PLANS
    assert len(cache("list", "in_place")) == 1
    assert cache("export", tmp_path / "plans.json")["plans"] == PLANS
    paths = cache("path")
    assert (paths["cache_dir"], paths["shared_bundle"]) == (str(tmp_path / "c"), None)
    assert Path(paths["database"]).is_file()
    same_torch = torch.__version__.startswith("2.13.")
    assert cache("prune", "--dry-run", "--other-torch")["removed"] == (0 if same_torch else PLANS)
    assert cache("prune", "--dry-run", "--other-machines")["removed"] == PLANS
    assert cache("prune", "--dry-run", "--older-than", 36500)["removed"] == 0
    assert cache("prune", "--dry-run", "--max-size", "100")["removed"] == PLANS
    assert cache("prune", "in_place")["kept"] == PLANS - 1
    assert cache("clear")["freed_bytes"] > 0
    assert cache("list") == []


def test_help_version_and_exit_codes(cli):
    assert cli("-h") == cli("--help")
    assert "autolayout" in cli("--version")
    cli("cache", "show", "nothing", code=1)
    cli("explain", MM, "4x5", code=2)
