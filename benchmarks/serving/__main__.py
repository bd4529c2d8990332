"""What a server gains from `dispatch(model)`, and what its first requests cost."""

import sys

from benchmarks import harness
from benchmarks.serving import fine_tuning, first_calls, overheads, routes, streams, workers

PARTS = {
    "streams": streams.run,
    "held_out": streams.run_held_out,
    "uncompiled": streams.run_without_compiler,
    **{
        x.__name__.rpartition(".")[2]: x.run
        for x in (routes, overheads, workers, fine_tuning, first_calls)
    },
}


if __name__ == "__main__":
    sys.exit(harness.run_parts("serving", __doc__, PARTS))
