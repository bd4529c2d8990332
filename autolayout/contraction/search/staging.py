"""For operands in files: the path, and the intermediate to stage, that repeat the least work."""

import math

from autolayout.contraction.planning.path_search import good_paths, quick_path
from autolayout.contraction.planning.paths import Path, path_seconds, walk
from autolayout.contraction.planning.problem import Problem
from autolayout.contraction.planning.recipe import Recipe
from autolayout.contraction.planning.splitting import split_seconds
from autolayout.contraction.planning.stages import inside_out, stages
from autolayout.contraction.runtime.binding import Binder
from autolayout.errors import MemoryLimitError
from autolayout.support.dtypes import HALF_DTYPES

_WRITING_BYTES_PER_SECOND = 1.5e9  # Into new pages of a file.
_WORTH = 1.3
_PATH_SLACK = 2.0
_MOST_STEPS = 6  # Tried on each path.


def staged(binder: Binder, allowed: int | None) -> Recipe | None:
    """A recipe in two stages, if the cost model puts one well ahead of all chunks in one."""
    problem, dtype = binder.problem, binder.problem.dtype
    is_exact = dtype is not None and dtype not in HALF_DTYPES and dtype.to_real().is_floating_point
    is_out_of_core = any(x.in_file for x in problem.wholes)
    if allowed is None or len(problem.operands) < 3 or not problem.target.is_host:
        return None
    if not (is_exact and is_out_of_core and all(x.dtype == dtype for x in problem.operands)):
        return None
    paths = good_paths(problem, binder.torch_path)[:1]
    if problem.optimize is None:
        ideal = path_seconds(problem, paths[0])
        paths += [
            x for x in [inside_out(problem)] if path_seconds(problem, x) < _PATH_SLACK * ideal
        ]
    best, least = None, _seconds(problem, paths[0], allowed) / _WORTH
    for path in dict.fromkeys(paths):
        steps = walk(problem.live_strides(), problem.result.labels, path[:-1])
        sizes = [problem.count(step.output) * problem.result.dtype.itemsize for step in steps]
        large = [index for index, nbytes in enumerate(sizes) if nbytes > allowed // 2]
        for index in sorted(large, key=sizes.__getitem__)[:_MOST_STEPS]:
            seconds = sizes[index] / _WRITING_BYTES_PER_SECOND
            for _, part in stages(problem, path, index):
                known = quick_path(part.equation.terms, part.equation.output, part.sizes)
                seconds += _seconds(part, good_paths(part, known)[0], allowed)
            if seconds < least:
                best, least = Recipe(path, staged=index), seconds
    return best


def _seconds(problem: Problem, path: Path, allowed: int) -> float:
    try:
        recipe, _ = Binder(problem, path, False, False).modelled(path, allowed)
    except MemoryLimitError:
        return math.inf
    return split_seconds(problem, path, recipe.split)
