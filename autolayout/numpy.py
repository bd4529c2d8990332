"""`numpy.einsum` and `numpy.tensordot` through autolayout."""

from typing import Any

from autolayout.contraction import arrays

__all__ = ["einsum", "tensordot"]


def einsum(*operands: Any, out: Any = None, optimize: Any = False, **kwargs: Any) -> Any:
    """Takes what `numpy.einsum` takes, and returns what it returns: arrays and NumPy's scalars.

    It searches for a path whatever `optimize` says, unless that is a path. Short calls, views, and
    dtypes or kinds of array that torch lacks are left to NumPy.

    >>> import autolayout.numpy, numpy as np
    >>> autolayout.numpy.einsum("ij,j", np.ones((2, 3), "int32"), np.arange(3.0))
    array([3., 3.])
    """
    found = arrays.contract(operands, out, optimize, kwargs)
    if found is None:
        return arrays.numpy_einsum(*operands, out=out, optimize=optimize, **kwargs)
    return found


def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    """Takes what `numpy.tensordot` takes, and returns what it returns.

    >>> import autolayout.numpy, numpy as np
    >>> autolayout.numpy.tensordot(np.ones((2, 3)), np.arange(3.0), 1)
    array([3., 3.])
    """
    found = arrays.tensordot(a, b, axes)
    return arrays.numpy_tensordot(a, b, axes) if found is None else found
