"""The strategies that copy arguments, by name. Each proposes sets of copies."""

from collections.abc import Callable, Iterable

from torch import Tensor

from autolayout.functions.runtime.copies import Order
from autolayout.functions.strategies import channels_last, contiguous, reordered

Proposer = Callable[[dict[str, Tensor]], Iterable[dict[str, Order]]]

# The likeliest to win come first, since the budget may not last for all.
LAYOUT_STRATEGIES: dict[str, Proposer] = {
    "contiguous": contiguous.propose,
    "channels_last": channels_last.propose,
    "reordered": reordered.propose,
}
