"""Attention on heads that are strided views of a projection."""

from typing import Any

from torch import Tensor

from autolayout.operators.rules.relayout import relayout
from autolayout.operators.site import Operator

_NAME = "_scaled_dot_product_flash_attention_for_cpu"
_QUERIES_FROM = 32  # Each reads all keys and values, so only many can repay a copy.


def _is_long(query: Tensor, key: Tensor, *_: Any) -> bool:
    return query.dim() == 4 and query.size(2) >= _QUERIES_FROM and key.numel() >= 1 << 16


def _row(name: str, is_long: Any) -> Operator:
    strategies = (relayout(["key", "value"]),)
    return Operator(name, is_long, strategies, terms=lambda site: 16 * site["key"].size(2))


OPERATORS = [
    _row(_NAME, _is_long),
    _row(f"{_NAME}_backward", lambda _, query, key, *rest: _is_long(query, key)),
]
