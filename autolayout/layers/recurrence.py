"""Recurrent layers: what one of them computes, and how a stack of them appears in a capture."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from autolayout.program.windows import Window

# By torch's name for a kind: how many rows its weights have for each hidden unit.
GATES = {"rnn_tanh": 1, "rnn_relu": 1, "gru": 3, "lstm": 4}


class Direction(NamedTuple):
    gates: Window  # The product of the input and its weight, by time, batch and row.
    weight: Window  # That of the hidden state.
    biases: tuple[Window | None, Window | None]  # The input's, and the hidden state's.


class Recurrence(NamedTuple):
    """One layer. Its result is by time, batch and unit, with the directions side by side."""

    kind: str
    directions: Sequence[Direction]  # A second one runs backward.
    states: Sequence[Window]  # The hidden one and an LSTM's cell, by direction, batch and unit.
    last_states: Sequence[Window]  # Likewise, and dense. They are written.


def recurrent(
    kind: str, x: Tensor, states: Any, weights: Any, *settings: Any
) -> tuple[Tensor, ...]:
    """Torch's function of that name, as one node of a graph.

    On fake tensors, torch's own would loop over the time steps, and so fix their number.
    """
    if type(x).__name__ != "FakeTensor":
        return tuple(
            getattr(torch, kind)(x, states if kind == "lstm" else states[0], weights, *settings)
        )
    *_, is_bidirectional, is_batch_first = settings
    sizes = (x.shape[1], x.shape[0]) if is_batch_first else x.shape[:2]
    pairs = [(x.shape[2], weights[0].shape[1]), (states[0].shape[2], weights[1].shape[1])]
    pairs += [(y.shape[1], sizes[1]) for y in states]
    if any(has != wants for has, wants in pairs):  # Comparing them also ties their symbols.
        raise RuntimeError("the sizes of a recurrent layer's arguments do not match")
    out = x.new_empty(*sizes, states[0].shape[2] * (1 + is_bidirectional))
    return out.transpose(0, 1) if is_batch_first else out, *[y.new_empty(y.shape) for y in states]


def _stack(kind: str, x: Tensor, states: Any, *rest: Any) -> Any:
    """If the caller gets a view of a result, only torch may write that: hence the clones."""
    made = recurrent(kind, x, list(states) if kind == "lstm" else [states], *rest)
    return tuple([y.clone() for y in made])


def _cell(kind: str, x: Tensor, states: Any, *weights: Any) -> Any:
    given = [y[None] for y in (states if kind == "lstm" else [states])]
    present = [y for y in weights if y is not None]
    settings = len(present) == 4, 1, 0.0, False, False, False
    last = [y[0].clone() for y in recurrent(kind, x[None], given, present, *settings)[1:]]
    return tuple(last) if kind == "lstm" else last[0]


# What a capture traces in the place of torch's functions.
STACKS = {getattr(torch, kind): functools.partial(_stack, kind) for kind in GATES}
CELLS = {getattr(torch, f"{kind}_cell"): functools.partial(_cell, kind) for kind in GATES}
