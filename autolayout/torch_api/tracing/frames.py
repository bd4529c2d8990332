"""Dynamo's callback for a frame, and what a trace tells and asks a listener.

Dynamo traces under one lock. The hooks are set and removed while we hold it, so no other
`torch.compile` meets them.
"""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Collection, Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple, Protocol, TypeVar

import torch

from autolayout.support.interrupts import suppress
from autolayout.torch_api import compiler_settings
from autolayout.torch_api.dynamo import break_at, keeping_distribution_checks
from autolayout.torch_api.tracing.generators import without_rewinding
from autolayout.torch_api.tracing.guards import guard_value, more_guards
from autolayout.torch_api.tracing.handlers import may_catch
from autolayout.torch_api.tracing.hooks import Place, before, break_graph, with_hooks
from autolayout.torch_api.tracing.open_floats import open_floats
from autolayout.torch_api.tracing.open_sizes import Opening, open_sizes

with suppress(Exception):  # Without one of these, the feature `CAPTURES` is off.
    from torch._dynamo import config, convert_frame, output_graph, symbolic_convert
    from torch._dynamo.types import ConvertFrameReturn, FrameAction, FrameExecStrategy
    from torch._dynamo.variables import builder, functions, misc, user_defined
    from torch._dynamo.variables import torch as torch_variables
    from torch._functorch import config as autograd_config
    from torch._prims_common import suggest_memory_format
    from torch.fx import _symbolic_trace
    from torch.fx.experimental import _config as shape_config

T = TypeVar("T")
Convert = Callable[[], Any]  # Traces a frame. Dynamo runs what it returns.


class Caller(NamedTuple):
    """A function that is being traced."""

    module: str
    name: str


class Listener(Protocol):
    """What is told of a trace, and asked. An error that it raises ends the trace."""

    replaced: Collection[Any]  # Functions of torch that it may have a stand-in for.
    opens_counters: bool  # An integer of a module is left open once it has changed.
    # Given the name and the value of a float, whether it is left open. None if none may be.
    opens_float: Callable[[str, float], bool] | None

    def step(self, operators: int) -> None:
        """An instruction is about to be traced, and the graph has so many operators."""

    def enter(self, code: CodeType, variables: dict[str, Any]) -> None:
        """Code with these global variables is about to be traced."""

    def inline(self, function: FunctionType, is_guarded: bool) -> None:
        """The trace follows a call of this function."""

    def stumble(self, cause: str) -> None:
        """Dynamo cannot trace something. It may yet find a way around."""

    def meet(self, value: Any, is_guarded: bool) -> None:
        """The trace has read this value."""

    def opening(self, tensor: Any, is_weight: bool) -> Opening:
        """What is left open of a tensor, unless the code fixes it."""

    def is_compiling(self, callers: list[Caller]) -> bool:
        """The answer for code that asks whether it is compiled. The innermost caller is first."""

    def catches_nothing(self, caller: Caller) -> bool:
        """Whether the handlers of a function are known to be for other devices' errors alone."""

    def stand_in(self, function: Any, constants: list[Any]) -> functools.partial[Any] | None:
        """What to trace for one of `replaced`, if anything. Other arguments show as `...`."""

    def ignores_order(self, module: str) -> bool:
        """Whether the code of this module means the same for any order of a set."""

    def may_skip(self, function: Any) -> bool:
        """Whether a function with a cache, or with a promise of constant results, is constant."""

    def may_translate(self, function: Any) -> bool:
        """Whether torch's imitation of this function of NumPy's may take its place."""


def compiled_by(
    entry: FunctionType,
    backend: Callable[..., Any],
    dynamic: bool | None,
    on_miss: Callable[[Any, Convert], Any],
) -> Callable[..., Any]:
    """`torch.compile`, where `on_miss(frame, convert)` decides on each frame that no capture fits.

    It returns what `convert` does, or `plain_this_time()`.
    """
    isolates = "isolate_recompiles" in inspect.signature(torch.compile).parameters
    extras = {"isolate_recompiles": True} if isolates else {}
    with keeping_distribution_checks():
        context: Any = torch._dynamo.optimize(backend, dynamic=dynamic, **extras)
    if (convert := getattr(context, "callback", None)) is None:  # Dynamo is switched off.
        return entry

    def callback(frame: Any, *rest: Any) -> Any:
        return without_rewinding(lambda: on_miss(frame, lambda: convert(frame, *rest)))

    vars(callback).update(_torchdynamo_orig_backend=convert)
    context.callback = callback
    return context(entry)


def plain_this_time() -> Any:
    """Has a frame, and all that it calls, run as it is. The next call of its code asks again."""
    strategy = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    return ConvertFrameReturn(frame_exec_strategy=strategy, apply_to_code=False)


def is_never_traced(frame: Any) -> bool:
    """Dynamo leaves the frames of some libraries alone."""
    return torch._dynamo.trace_rules.check(frame.f_code)


def has_code(converted: Any) -> bool:
    """Whether a frame was captured. Else Dynamo has decided to leave its code alone."""
    return converted.guarded_code is not None


def code_of(converted: Any) -> CodeType:
    """What runs in the place of a frame that was captured."""
    return converted.guarded_code.code


def fixed_sizes() -> dict[str, int]:
    """In a backend: the sizes that were left open and that the code has fixed, by their source."""
    shapes: Any = torch._guards.TracingContext.get().fake_mode.shape_env  # type: ignore[union-attr]
    values = {symbol: shapes.replace(symbol) for symbol in shapes.var_to_sources}
    return {
        shapes.var_to_sources[symbol][0].name: int(value)
        for symbol, value in values.items()
        if value.is_Integer and shapes.var_to_sources[symbol]
    }


def value_in(frame: Any, source: str) -> Any:
    """What a source of Dynamo's, such as `L['x'].size()[0]`, gives in a frame."""
    return eval(source, {"L": frame.f_locals, "G": frame.f_globals})


def is_compiled_by_user(value: Any) -> bool:
    """Whether this comes from `torch.compile`. Dynamo traces the original."""
    if type(value) is FunctionType:
        return "_torchdynamo_orig_callable" in vars(value) and not vars(value).get(
            "_torchdynamo_disable"
        )
    return issubclass(type(value), torch._dynamo.OptimizedModule)


def tracing_lock() -> contextlib.AbstractContextManager[Any]:
    """No other thread traces while this is held. It is reentrant."""
    return convert_frame.compile_lock


def traced(
    convert: Callable[[], T], listener: Listener, any_size: bool, more: Iterable[Place] = ()
) -> T:
    """Trace a frame. With `any_size`, sizes that are equal now are not taken to be so always."""
    shapes = {"use_duck_shape": False} if any_size else {}
    own = {"allow_rnn": bool(listener.replaced)}
    own |= {"allow_unspec_int_on_nn_module": True} if listener.opens_counters else {}
    own |= {"specialize_float": False} if listener.opens_float else {}
    with (
        tracing_lock(),
        config.patch(compiler_settings.DYNAMO | own),
        shape_config.patch(shapes),  # type: ignore[attr-defined]
        autograd_config.patch(donated_buffer=False),  # Else `retain_graph` would fail.
    ):
        hooks = [*_reports(listener), *_answers(listener), *_breaks(listener), *more_guards()]
        hooks += *open_sizes(listener.opening), _lookups(), _convolutions(), _experts(), _notices()
        floats = open_floats(listener.opens_float) if listener.opens_float else ()
        # Those of floats wrap some of the others, so they are made once the others are set.
        return with_hooks([*hooks, *more], lambda: with_hooks(list(floats), convert))


def _reports(listener: Listener) -> Iterator[Place]:
    def stumble(error: Any, message: Any = "", *_: Any, **__: Any) -> None:
        stack = torch._guards.TracingContext.extract_stack()
        listener.stumble(break_at(message, stack))

    def step(tracer: Any) -> None:
        if tracer.instruction_pointer == 0:
            listener.enter(tracer.f_code, tracer.f_globals)
        graph = tracer.output.current_tracer
        listener.step(len(graph.graph.nodes) - len(graph.input_name_to_proxy))

    def inline(variable: Any, *_: Any) -> None:
        if type(variable.fn) is FunctionType:
            listener.inline(variable.fn, variable.get_source() is not None)

    def read(building: Any, value: Any) -> None:
        listener.meet(value, True)
        guard_value(building, value)

    yield before(symbolic_convert.InstructionTranslatorBase, "step", step)
    yield before(functions.UserFunctionVariable, "bind_args", inline)
    yield before(builder.VariableBuilder, "__call__", read)
    yield before(misc.PythonModuleVariable, "__init__", lambda _, x, **__: listener.meet(x, True))
    yield before(torch._dynamo.exc.Unsupported, "__init__", stumble)
    yield before(builder.SourcelessBuilder, "create", lambda _, x: listener.meet(x, False))


def _lookups() -> Place:
    """Dynamo drops a `table[index]` that nothing reads, and with it the error for a bad index."""
    usual = output_graph.OutputGraph.remove_node

    def remove(graph: Any, node: Any) -> None:
        inputs = [x.meta.get("example_value") for x in node.all_input_nodes]
        if node.target is not operator.getitem or sum(map(torch.is_tensor, inputs)) < 2:
            usual(graph, node)

    return output_graph.OutputGraph, "remove_node", remove


def _convolutions() -> Place:
    """A fake convolution asks which kernel would run, and so guards on each size's thresholds.

    All that it wants is the result's layout. Unless a tensor has its channels last, that is the
    same for all kernels.
    """
    usual: Any = torch._C._select_conv_backend

    def select(*args: Any, **kwargs: Any) -> Any:
        tensors: list[Any] = [*args, kwargs.get("input"), kwargs.get("weight")][
            : 2 if args else None
        ]
        shapes = getattr(getattr(tensors[0], "fake_mode", None), "shape_env", None)
        if shapes is None or any(
            suggest_memory_format(x) != torch.contiguous_format for x in tensors
        ):
            return usual(*args, **kwargs)
        with shapes.suppress_guards():
            return usual(*args, **kwargs)

    return torch._C, "_select_conv_backend", select


def _notices() -> Place:
    """A logger's method with a cache, such as `warning_once`, is called as it is traced."""
    loggers: Any = torch._dynamo.variables.misc.LoggingLoggerVariable
    usual = loggers.call_method

    def call(logger: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        has_cache = isinstance(getattr(type(logger.value), name, 0), functools._lru_cache_wrapper)
        if not has_cache or kwargs or not all(x.is_python_constant() for x in args):
            return usual(logger, tracer, name, args, kwargs)
        getattr(logger.value, name)(*(x.as_python_constant() for x in args))
        return torch._dynamo.variables.ConstantVariable.create(None)

    return loggers, "call_method", call


def _experts() -> Place:
    """The fake product of a mixture of experts takes only bfloat16, unlike the CPU's own."""
    home: Any = torch._meta_registrations
    usual = home._meta_grouped_mm_common

    def product(x: Any, weights: Any, *args: Any, **kwargs: Any) -> Any:
        given = [name for name, value in kwargs.items() if value is not None and value is not False]
        is_usual = (x.dim(), weights.dim(), args, given) == (2, 3, (), ["offs"])
        if not (
            is_usual
            and x.dtype == weights.dtype != torch.bfloat16
            and x.shape[1] == weights.shape[1]
        ):
            return usual(x, weights, *args, **kwargs)
        return x.new_empty(x.shape[0], weights.shape[2])

    return home, "_meta_grouped_mm_common", product


def _answers(listener: Listener) -> Iterator[Place]:
    """Dynamo has a table of the functions that tell whether code is traced, with its answers."""
    kind: Any = torch_variables.TorchInGraphFunctionVariable
    handlers = dict(kind._get_handlers())

    def answer(variable: Any, tracer: Any) -> Any:
        callers = list(map(_caller, _up(tracer)))
        return torch._dynamo.variables.ConstantVariable.create(listener.is_compiling(callers))

    for question, usual in torch_variables.tracing_state_functions().items():
        if usual:
            handlers[question] = answer
    handlers[torch.compiler.is_exporting] = handlers[torch.jit.is_tracing] = _never

    def stand_in(variable: Any, tracer: Any, *args: Any, **kwargs: Any) -> Any:
        constants = [x.as_python_constant() if x.is_python_constant() else ... for x in args]
        if (function := listener.stand_in(variable.value, [] if kwargs else constants)) is None:
            return None
        first = map(torch._dynamo.variables.ConstantVariable.create, function.args)
        inlined = functions.UserFunctionVariable(function.func)  # type: ignore[arg-type]
        return tracer.inline_user_function_return(inlined, [*first, *args], {})

    handlers |= dict.fromkeys(listener.replaced, stand_in)
    yield kind, "_get_handlers", staticmethod(lambda: handlers)
    if hasattr(torch.compiler, "_compile_session_context"):
        # That makes `is_compiling` true in all threads. All that Dynamo needs of it is that
        # their compiled functions do not take our FX trace for their own.
        yield torch.compiler, "_compile_session_context", contextlib.nullcontext
        yield _symbolic_trace.is_fx_symbolic_tracing, "__code__", (lambda: False).__code__


def as_one_node(function: Callable[..., Any]) -> None:
    """Have traces record a call of this function, and not follow it."""
    torch.compiler.allow_in_graph(function)


def _caller(tracer: Any) -> Caller:
    return Caller(tracer.f_globals.get("__name__", ""), tracer.f_code.co_name)


def _never(variable: Any, tracer: Any) -> Any:
    return torch._dynamo.variables.ConstantVariable.create(False)


def _up(tracer: Any) -> Iterator[Any]:
    while tracer is not None:
        yield tracer
        tracer = getattr(tracer, "parent", None)


def _breaks(listener: Listener) -> Iterator[Place]:
    def wrapped(variable: Any, *_: Any) -> None:
        """Dynamo traces the function inside the wrapper."""
        if isinstance(variable.wrapper_obj, torch.jit.ScriptFunction):
            break_graph("A function of TorchScript's")
        has_cache = isinstance(variable.wrapper_obj, functools._lru_cache_wrapper)
        if has_cache and not listener.may_skip(variable.wrapper_obj):
            break_graph("A function with a cache")

    def constant(tracer: Any, function: Any, *_: Any) -> None:
        if not listener.may_skip(function):
            break_graph("A function that is assumed to be constant")

    def numpy(variable: Any, *_: Any) -> None:
        if not listener.may_translate(variable.value):
            break_graph("A function of NumPy's")

    def call(graph: Any, kind: str, *_: Any, **__: Any) -> None:
        tracers = _up(graph.output_graph.current_tx) if kind.startswith("call") else ()
        if any(may_catch(x) and not listener.catches_nothing(_caller(x)) for x in tracers):
            break_graph("An operator whose errors the code catches")

    def warn(message: str, *args: Any, usual: Any = torch._dynamo.utils.warn_once) -> None:
        if "lru_cache" not in message:  # The listener has admitted that function.
            usual(message, *args)

    def unordered(variable: Any, tracer: Any, *_: Any) -> None:
        """Dynamo has an order of its own, and Python's differs from process to process."""
        is_set = type(variable).__name__ in ("SetVariable", "FrozensetVariable")
        if not is_set or len(variable.items) < 2:
            return
        if not listener.ignores_order(tracer.output.current_tx.f_globals.get("__name__", "")):
            break_graph("A loop over a set")

    for name in ("unpack_var_sequence", "tp_iter_impl"):
        for home in [x for x in builder.SetVariable.__mro__ if name in vars(x)][:1]:
            yield before(home, name, unordered)
    yield torch._dynamo.utils, "warn_once", warn
    # Dynamo would draw once more as it traces, and writes a generator's whole state after a graph.
    random = functools.partial(break_graph, "Random numbers of Python's")
    yield before(functions.WrapperUserFunctionVariable, "call_function", wrapped)
    yield before(functions, "invoke_and_store_as_constant", constant)
    yield before(output_graph.SubgraphTracer, "create_proxy", call)
    yield before(misc.NumpyVariable, "call_function", numpy)
    yield before(user_defined, "call_random_fn", random)
    yield before(misc.RandomVariable, "call_method", random)
