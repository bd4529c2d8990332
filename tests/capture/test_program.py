"""A capture is the plain call's program, and its effects happen once."""

import contextlib
import inspect
import random
import textwrap
import threading

import numpy as np
import pytest
import torch
import torch._dynamo
from torch import nn
from torch.testing import assert_close

import autolayout
from tests.capture.running import Captured


def hidden():
    return torch.compiler.is_compiling()


QUESTIONS = {
    "is_compiling": lambda: torch.compiler.is_compiling(),
    "is_dynamo_compiling": lambda: torch.compiler.is_dynamo_compiling(),
    "is_exporting": lambda: torch.compiler.is_exporting(),
    "dynamo's": lambda: torch._dynamo.is_compiling(),
    "utils'": lambda: torch._utils.is_compiling(),
    "flag": lambda: getattr(torch.compiler, "_is_compiling_flag", False),
    "optimized": lambda: torch._dynamo.eval_frame._is_in_optimized_module(),
    "helper": hidden,
    "unbound": lambda ask=torch.compiler.is_compiling: ask(),
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_code_that_asks_gets_the_plain_answer(question):
    ask, x = QUESTIONS[question], torch.ones(3)
    captured = Captured(lambda x: x * 3 if ask() else x * 2)
    assert torch.equal(captured(x), x * 2) and captured.outcome.graphs == 1


@pytest.mark.skipif(
    "isolate_recompiles" not in inspect.signature(torch.compile).parameters,
    reason="this Dynamo gives up on a piece of code for all compilations at once",
)
def test_the_users_own_compilation_is_left_alone():
    def function(x):
        for _ in range(2):  # A break in a loop makes Dynamo give up on the code.
            x = x * 3 if hidden() else x * np.sign(2).item() * 2
        return x

    captured, x = Captured(function), torch.ones(3)
    assert torch.equal(captured(x), x * 4)
    theirs = torch.compile(function, backend="eager")
    assert torch.equal(theirs(x), x * 9) and torch.equal(captured(x), x * 4)
    assert torch.equal(Captured(lambda x: theirs(x) + 1)(x), x * 10)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_torchscript_keeps_the_values_that_it_was_made_with():
    settings, x = {"scale": 2.0}, torch.ones(3)
    script = torch.jit.trace(lambda x: x * settings["scale"], x)
    settings["scale"] = 3.0
    assert torch.equal(Captured(lambda x: script(x) + 1)(x), x * 3)


@pytest.mark.parametrize(
    "setting",
    [
        lambda: torch.compiler.set_stance("fail_on_recompile"),
        lambda: torch.compiler.set_stance("eager_then_compile"),
        lambda: torch.compiler.set_stance(force_backend="eager"),
        lambda: torch._dynamo.config.patch(disable=True),
    ],
    ids=["fail", "delay", "backend", "off"],
)
def test_settings_for_the_users_compilations_only_pause_ours(setting):
    captured, x = Captured(lambda x: x + hidden()), torch.ones(3)
    with setting():
        for _ in range(2):
            assert torch.equal(captured(x), x) and captured.outcome.refusals
    assert torch.equal(captured(x), x) and captured.outcome.graphs == 1


def test_other_threads_are_not_told_of_a_capture():
    seen = []

    def backend(graph, examples):
        thread = threading.Thread(target=lambda: seen.append(hidden()))
        thread.start(), thread.join()
        return graph

    Captured(torch.sin, backend=backend)(torch.ones(3))
    assert seen == [False]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
def test_an_encoder_zeroes_its_padding(force):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder, x = nn.TransformerEncoder(layer, 1).eval(), torch.randn(2, 5, 8)

    def function(x, padding):
        return encoder(x.sin(), src_key_padding_mask=padding)

    fast = force(function)
    for lengths in ([5, 5], [5, 2]):
        padding = torch.arange(5) >= torch.tensor(lengths)[:, None]
        assert_close(fast(x, padding), function(x, padding))
    assert not fast(x, padding)[1, 2:].any()


def test_our_own_functions_are_traced_through():
    inner = autolayout.dispatch(lambda x: x.sin())
    captured = Captured(lambda x: autolayout.einsum("ij,jk", inner(x), x))
    x = torch.randn(3, 3)
    assert_close(captured(x), x.sin() @ x)
    assert len(captured.graphs) == 1


@pytest.mark.parametrize("family", ["Bert", "GPT2"])
def test_the_masks_of_transformers_mean_the_same(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1, use_cache=False, **sizes)
    config.bos_token_id = config.eos_token_id = None
    model, ids = transformers.AutoModel.from_config(config).eval(), torch.randint(9, (2, 4))

    def function(ids, mask, positions):
        made = model(ids, attention_mask=mask, position_ids=positions, output_hidden_states=True)
        return made.hidden_states

    captured, positions = Captured(function), torch.arange(4).repeat(2, 1)
    masks = [[1, 1, 1, 1], [1, 1, 0, 0], [0, 0, 1, 1], [0, 0, 0, 0]]
    calls = [(torch.tensor([masks[0], mask]), positions) for mask in masks]
    if family == "GPT2":  # Positions that start again mark packed sequences.
        calls += [(None, positions), (None, positions % 2)]
    for call in calls:
        assert_close(function(ids, *call), captured(ids, *call))
        assert captured.outcome.graphs == 1


def test_a_llama_is_one_graph():
    """With the package `kernels`, each of its layers sets a context variable."""
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.LlamaConfig(num_hidden_layers=1, use_cache=False, **sizes)
    model, ids = transformers.LlamaModel(config).eval(), torch.randint(9, (2, 4))
    captured = Captured(model)
    assert_close(model(ids)[0], captured(ids)[0])
    assert captured.outcome.graphs == 1 and not captured.outcome.refusals


def test_an_assertion_on_values_raises_its_own_error():
    def function(x):
        assert x.min() > 0, "not positive"
        return x.log()

    # Pytest rewrites the assertions of a test's module.
    exec(textwrap.dedent(inspect.getsource(function)), variables := {})
    captured = Captured(variables["function"])
    assert torch.equal(captured(torch.ones(2)), torch.zeros(2))
    with pytest.raises(AssertionError, match="not positive"):
        captured(torch.zeros(2))


def test_the_caches_of_einops_break_no_graph():
    einops, x = pytest.importorskip("einops"), torch.randn(3, 4)

    def function(x):
        return einops.rearrange(x.sin(), "a (b c) -> b a c", b=2) + 1

    want, captured = function(x), Captured(function)
    assert torch.equal(captured(x), want) and captured.outcome.graphs == 1


def factor(x):
    try:
        return torch.linalg.cholesky(x)
    except TypeError:
        return x
    except (ValueError, torch.linalg.LinAlgError):
        return x * 0


def bare(x):
    try:
        with torch.no_grad():
            return torch.linalg.cholesky(x)
    except:  # noqa: E722
        return x * 0


def suppressed(x):
    with contextlib.suppress(RuntimeError):
        return torch.linalg.cholesky(x)
    return x * 0


class Manager:
    def __enter__(self):
        pass

    def __exit__(self, kind, error, trace):
        return False


class Swallowing(Manager):
    def __exit__(self, kind, error, trace):
        return kind is not None


@contextlib.contextmanager
def swallowing():
    try:  # noqa: SIM105
        yield
    except RuntimeError:
        pass


@contextlib.contextmanager
def tidying():
    try:
        yield
    finally:
        Manager()


def within(manager):
    def function(x):
        with manager():
            return torch.linalg.cholesky(x)
        return x * 0

    return function


@pytest.mark.parametrize("manager", [Manager, tidying])
def test_a_manager_that_lets_errors_pass_breaks_no_graph(manager):
    captured = Captured(within(manager))
    captured(torch.eye(2))
    assert ["cholesky" in graph.code for graph in captured.graphs] == [True]


@pytest.mark.parametrize(
    "function", [factor, bare, suppressed, within(Swallowing), within(swallowing)]
)
def test_the_code_catches_an_operators_error(function):
    captured = Captured(lambda x: function(x * 4) + 1)
    assert torch.equal(captured(torch.eye(2)), torch.eye(2) * 2 + 1)
    assert torch.equal(captured(-torch.eye(2)), torch.ones(2, 2))


def test_a_lookup_that_nothing_reads_still_raises():
    def function(table, index):
        table[index]
        return table + 1

    captured, table = Captured(function), torch.zeros(3)
    assert torch.equal(captured(table, torch.tensor([2])), torch.ones(3))
    with pytest.raises(IndexError):
        captured(table, torch.tensor([3]))


class OwnError(RuntimeError):
    pass


def test_other_handlers_do_not_break_the_graph():
    def function(x):
        try:
            return x.sin() + 1
        except (KeyError, OwnError):
            return x
        finally:
            x.cos()

    captured = Captured(function)
    captured(torch.ones(2))
    assert ["sin" in graph.code for graph in captured.graphs] == [True]


def test_an_error_ends_the_blocks_that_it_is_in():
    def function(x, at):
        with torch.enable_grad(), torch.autocast("cpu"):
            return x[at]

    with pytest.raises(IndexError):
        Captured(function)(torch.ones(2), torch.tensor([5]))
    assert not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def failing(graph, examples):
    if any(node.target == "cos" for node in graph.graph.nodes):
        raise ZeroDivisionError
    return graph


@pytest.mark.parametrize("raises", ["never", "safely"])
def test_a_failure_after_a_break_repeats_nothing(raises, capsys):
    def function(x):
        x.add_(1)
        print("once")
        return x.cos()

    captured, x = Captured(function, backend=failing, raises=raises), torch.zeros(2)
    assert torch.equal(captured(x), torch.ones(2).cos())
    assert "ZeroDivisionError" in captured.outcome.why_no_graph()
    if raises == "safely":
        with pytest.raises(Exception, match="ZeroDivisionError"):
            captured(x)
    assert torch.equal(x, torch.ones(2)) and capsys.readouterr().out == "once\n"


def test_the_calls_own_error_is_raised_once_and_costs_no_graph(capsys):
    def function(x, y):
        print("once")
        return x @ y

    captured = Captured(function)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        captured(torch.ones(2, 3), torch.ones(2, 3))
    assert capsys.readouterr().out == "once\n"
    captured(torch.ones(2, 3), torch.ones(3, 2))
    assert captured.outcome.graphs == 1


def test_an_interrupt_passes_and_leaves_dynamo_as_it_was():
    def interrupted(graph, examples):
        raise KeyboardInterrupt

    x, setter = torch.ones(2), torch.random.set_rng_state
    with company(), pytest.raises(KeyboardInterrupt):
        Captured(torch.sin, backend=interrupted)(x)
    assert torch.random.set_rng_state is setter and random.setstate.__name__ == "setstate"
    assert torch.equal(torch.compile(lambda x: x + hidden(), backend="eager")(x), x + 1)


@contextlib.contextmanager
def company():
    """Another thread exists."""
    done = threading.Event()
    thread = threading.Thread(target=done.wait)
    thread.start()
    yield
    done.set(), thread.join()


def draws():
    return torch.randint(2**62, ()).item(), random.getrandbits(62)


def test_a_capture_undoes_no_other_threads_draws():
    drawn, functions = [], (random.setstate, torch.random.set_rng_state)

    def backend(graph, examples):
        thread = threading.Thread(target=lambda: drawn.extend(draws()))
        thread.start(), thread.join()
        return graph

    with company():
        Captured(torch.sin, backend=backend)(torch.ones(2))
    assert len({*drawn, *draws()}) == 4
    assert (random.setstate, torch.random.set_rng_state) == functions


@pytest.mark.parametrize(
    ("setter", "getter", "value"),
    [
        ("set_default_dtype", torch.get_default_dtype, torch.float64),
        ("use_deterministic_algorithms", torch.are_deterministic_algorithms_enabled, True),
    ],
)
def test_a_capture_undoes_no_other_threads_setting(setter, getter, value, request):
    earlier, x = getter(), torch.ones(2)
    request.addfinalizer(lambda: getattr(torch, setter)(earlier))

    def backend(graph, examples):
        thread = threading.Thread(target=getattr(torch, setter), args=[value])
        thread.start(), thread.join()
        return graph

    with company():
        assert torch.equal(Captured(torch.sin, backend=backend)(x), x.sin())
    assert getter() == value


@pytest.mark.parametrize("surroundings", [contextlib.nullcontext, company])
def test_a_seeded_program_draws_the_plain_calls_numbers(surroundings):
    own = random.Random()

    def function(x):
        y = x * torch.rand(2) + random.random()
        return y * own.uniform(1, 2) + torch.from_numpy(np.random.rand(2))

    def seeded(each):
        torch.manual_seed(1), random.seed(2), np.random.seed(3), own.seed(4)
        return [each(torch.ones(2)).tolist() for _ in range(2)], draws(), own.random()

    with surroundings():
        assert seeded(Captured(function)) == seeded(function)
