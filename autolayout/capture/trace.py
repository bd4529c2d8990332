"""What a trace may assume, and how long it may be."""

from collections.abc import Callable, Collection
from types import CodeType, FunctionType
from typing import Any

import torch
from torch import Tensor

from autolayout.capture.openings import Openings
from autolayout.capture.outcome import too_long
from autolayout.capture.saved_state import installed
from autolayout.capture.state import State
from autolayout.layers.recurrence import CELLS, STACKS, recurrent
from autolayout.torch_api.modes import any_autocast_enabled
from autolayout.torch_api.tracing.frames import Caller, as_one_node, is_compiled_by_user
from autolayout.torch_api.tracing.hooks import break_graph
from autolayout.torch_api.tracing.open_sizes import Opening

# These only hand on the question whether code is being compiled.
_MESSENGERS = {
    ("transformers.utils.import_utils", "is_torchdynamo_compiling"),
    ("transformers.utils.import_utils", "is_tracing"),
}
# These give the same result for either answer, and the plain call's would break the graph.
_INDIFFERENT = {
    # Ours, which then make the plain call.
    ("autolayout.functions.wrapper", "dispatched"),
    ("autolayout.functions.parts", "reaching"),
    ("autolayout.contraction.api", "einsum"),
    ("autolayout.contraction.arguments", "_operand"),
    ("autolayout.patching", "__call__"),
    # They drop a mask that hides nothing, which takes a look at its values.
    ("transformers.masking_utils", "_ignore_causal_mask_sdpa"),
    ("transformers.masking_utils", "_ignore_bidirectional_mask_sdpa"),
    ("transformers.masking_utils", "find_packed_sequence_indices"),
    ("transformers.masking_utils", "create_recurrent_attention_mask"),
    # It marks the tensors of a static cache for CUDA graphs.
    ("transformers.cache_utils", "lazy_initialization"),
    # It looks at the token ids for the sake of a hint in the log.
    ("transformers.modeling_utils", "warn_if_padding_and_no_attention_mask"),
    # It registers a class with torch's pytree, which no result depends on.
    ("transformers.utils.generic", "_register_model_output_pytree_node"),
}
# They keep a value in a global instead of a context variable, until a function of their module
# takes it back. No other thread can see that if this function is in the same trace.
_INDIFFERENT_WITHIN = {
    ("transformers.utils.output_capturing", "set"): "wrapper",
    ("kernels._internals.layer.layer", "set"): "new_forward",
    ("kernels._internals.layer.layer", "get"): "new_forward",
}
_WRITES_TO_STATIC_CACHE = "transformers.cache_utils", "update"  # Some devices lack `index_copy_`.
# Their functions with a cache tell what is installed, or depend on their arguments alone.
_TELLS_WHAT_IS_INSTALLED = "transformers.utils.import_utils."
_CONSTANT_MODULES = ("torch.", _TELLS_WHAT_IS_INSTALLED, "einops.")
_IGNORING_ORDER = ("torch.", "transformers.", "einops.")  # They loop over sets of names only.
# Models call these on sizes, and torch's imitations mean the same.
_FROM_NUMPY = frozenset({"sqrt", "log", "log2", "exp", "ceil", "floor", "prod"})

_STEPS_PER_OPERATOR = 200  # Well-known models take up to a half of this.


class RefusedError(Exception):
    """A trace was ended, for the reason that its `refusal` has."""


class Trace:
    """Listens to the traces of one call. Together they may have `limit` operators, if given."""

    def __init__(
        self,
        limit: int | None,
        openings: Openings | None,
        has_recurrences: bool,
        is_step: bool,
        opens_float: Callable[[str, float], bool] | None,
    ) -> None:
        """With `has_recurrences`, the backend knows `layers.recurrence.recurrent`."""
        has_recurrences &= not torch.is_grad_enabled()
        self.replaced: Collection[Any] = [*STACKS, *CELLS] * has_recurrences
        if has_recurrences:
            as_one_node(recurrent)
        self.refusal: str | None = None
        self.last_break: str | None = None
        self.state = State()
        self._limit, self._openings, self.opens_counters = limit, openings, is_step
        self.opens_float = opens_float
        self._steps = self._earlier_operators = self._operators = 0
        self._has_compiled_part = False

    def begin(self) -> State:
        """Start on another frame. Returns what will note the state that it reads."""
        self._earlier_operators += self._operators
        self._operators, self._has_compiled_part, self.state = 0, False, State()
        self.state.meet(Tensor, True)
        return self.state

    def step(self, operators: int) -> None:
        self._steps += 1
        self._operators = operators
        if self._limit is None:
            return
        if self._earlier_operators + operators > self._limit:
            self._refuse(too_long(self._limit))
        if self._steps > self._limit * _STEPS_PER_OPERATOR:
            self._refuse("it runs too much Python code to trace")

    def _refuse(self, reason: str) -> None:
        self.refusal = reason
        raise RefusedError(reason)

    def enter(self, code: CodeType, variables: dict[str, Any]) -> None:
        self.state.enter(code, variables)

    def inline(self, function: FunctionType, is_guarded: bool) -> None:
        self.state.inline(function, is_guarded)

    def meet(self, value: Any, is_guarded: bool) -> None:
        self._has_compiled_part |= is_compiled_by_user(value)
        self.state.meet(value, is_guarded)

    def stumble(self, cause: str) -> None:
        self.last_break = cause

    def opening(self, tensor: Any, is_weight: bool) -> Opening:
        return self._openings.of(tensor, is_weight) if self._openings else Opening()

    def is_compiling(self, callers: list[Caller]) -> bool:
        asker = next((caller for caller in callers if caller not in _MESSENGERS), callers[0])
        if asker in _INDIFFERENT or (asker.module, _INDIFFERENT_WITHIN.get(asker)) in callers:
            return True
        if self._has_compiled_part:
            self._refuse("it asks whether it is being compiled, and a part of it is")
        return False

    def catches_nothing(self, caller: Caller) -> bool:
        return caller == _WRITES_TO_STATIC_CACHE

    def stand_in(self, function: Any, constants: list[Any]) -> Any:
        """Dynamo traces a cell by itself too. It would unroll a stack over its time steps."""
        is_usual = bool(constants) and not (torch.is_grad_enabled() or any_autocast_enabled())
        if function in CELLS:
            return CELLS[function] if is_usual and len(constants) == 6 else None
        is_usual &= len(constants) == 9 and ... not in constants[3:]  # Else it is packed.
        layers, dropout, is_training = constants[4:7] if is_usual else (0, 0, 0)
        if not is_usual or (is_training and dropout and layers > 1):
            break_graph("A recurrent layer with packed sequences, dropout, autocast or gradients")
        return STACKS[function]

    def ignores_order(self, module: str) -> bool:
        return module.startswith(_IGNORING_ORDER)

    def may_skip(self, function: Any) -> bool:
        home = f"{getattr(function, '__module__', '')}."
        if home.startswith(_TELLS_WHAT_IS_INSTALLED):
            self.state.questions[installed] = None
        return home.startswith(_CONSTANT_MODULES)

    def may_translate(self, function: Any) -> bool:
        return getattr(function, "__name__", None) in _FROM_NUMPY
