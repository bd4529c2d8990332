"""The sizes that a capture leaves open from the start, so that few captures serve all calls."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from autolayout.engine.spec.containers import tensors_in
from autolayout.torch_api.tracing.open_sizes import Opening


class Openings:
    """For one call. Dynamo opens any other size once it has changed.

    `has_other_shapes` tells whether an earlier capture was fixed to other sides of an image.
    """

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        has_other_shapes: Callable[[tuple[int, ...]], bool],
        is_step: bool,
    ) -> None:
        given = [x for x in tensors_in((args, kwargs)) if _may_vary(x)]
        direct = {id(x) for x in (*args, *kwargs.values())}
        shapes = Counter(x.shape for x in given if id(x) not in direct)
        self._arguments = set(map(id, given))
        # The layers of a cache in a tuple are known by their equal shapes.
        self._cached = {id(x) for x in given if x.dim() > 2 and shapes[x.shape] > 1}
        self._opens_sides = is_step or any(has_other_shapes(x.shape) for x in given)
        self._is_step = is_step

    def of(self, tensor: Any, is_weight: bool) -> Opening:
        """A step's state may have room to grow, which shows in its outer strides."""
        rank, is_given = tensor.dim(), id(tensor) in self._arguments
        is_state = self._is_step and rank > 2 and not (is_given or is_weight) and _may_vary(tensor)
        if is_state or id(tensor) in self._cached:
            return Opening(range(rank - 1), range((rank - 2) * self._is_step), is_shared=True)
        return Opening(
            range(rank if rank < 4 or self._opens_sides else 1) if is_given else range(0)
        )


def _may_vary(tensor: Any) -> bool:
    return type(tensor) is Tensor and not (tensor.requires_grad or tensor.is_nested)
