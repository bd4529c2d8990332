"""Improves a contraction tree by random rotations.

Greedy searches count products and never form outer products, so they miss trees that move far
less memory, such as merging small factors before they meet a big operand.
"""

import functools
import math
import random
from collections.abc import Mapping, Sequence

from autolayout.contraction.planning.paths import walk
from autolayout.program.costs import Rates

_HUGE = 1e100
_FIRST_TEMPERATURE = 0.3  # A move that makes its two steps this much slower passes 1 time in e.


def anneal(
    terms: Sequence[Sequence[str]],
    output: Sequence[str],
    sizes: Mapping[str, int],
    path: tuple[tuple[int, ...], ...],
    rates: Rates,
    moves: int,
) -> tuple[tuple[int, ...], ...]:
    """The best pairwise path met in `moves` seeded steps from `path`."""
    bits = {label: 1 << i for i, label in enumerate(sizes)}
    extents = [float(size) for size in sizes.values()]

    @functools.lru_cache(maxsize=1 << 16)
    def count(labels: int) -> float:
        product = 1.0
        while labels:
            highest = labels.bit_length() - 1
            product, labels = product * extents[highest], labels ^ 1 << highest
        return min(product, _HUGE)

    def seconds(left: int, right: int, made: int) -> float:
        return rates.step_seconds(count(left | right), count(left) + count(right) + count(made))

    leaves = len(terms)
    legs = [sum(bits[label] for label in term) for term in terms]
    children = {number: (step[0], step[1]) for number, step in enumerate(path, leaves)}
    steps = walk(terms, "".join(output), path)
    legs += [sum(bits[label] for label in step.output) for step in steps]

    draw = random.Random(0).random
    change = 0.0  # Since the best tree,
    undo: list[tuple[int, tuple[int, int]]] = []  # to which these lead back.
    for move in range(moves):
        # ((kept, moved), other) becomes ((kept, other), moved).
        top = leaves + int(draw() * len(children))
        inner, other = children[top]
        if inner < leaves or (other >= leaves and draw() < 0.5):
            inner, other = other, inner
        if inner < leaves:
            continue
        kept, moved = children[inner][:: 1 if draw() < 0.5 else -1]
        made = (legs[kept] | legs[other]) & (legs[moved] | legs[top])
        before = seconds(legs[kept], legs[moved], legs[inner])
        before += seconds(legs[inner], legs[other], legs[top])
        after = seconds(legs[kept], legs[other], made) + seconds(made, legs[moved], legs[top])
        temperature = _FIRST_TEMPERATURE * (1 - move / moves) ** 2
        if after <= before or draw() < math.exp((1 - after / before) / temperature):
            undo += (inner, children[inner]), (top, children[top])
            children[inner], children[top], legs[inner] = (kept, other), (inner, moved), made
            change += after - before
            if change < 0:
                change, undo = 0.0, []
    children.update(reversed(undo))
    return _in_order(children, leaves)


def _in_order(children: dict[int, tuple[int, int]], leaves: int) -> tuple[tuple[int, ...], ...]:
    """The steps of a tree, depth first, which keeps few intermediates alive."""
    order, stack = [], [max(children)]
    while stack:
        node = stack.pop()
        if node >= leaves:
            order.append(node)
            stack += children[node]
    numbers = {node: number for number, node in enumerate(reversed(order), leaves)}
    return tuple(tuple(numbers.get(i, i) for i in children[node]) for node in reversed(order))
