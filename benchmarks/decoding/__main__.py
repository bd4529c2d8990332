"""What `dispatch(model).generate` gains, for whole calls on prompts of new lengths."""

import sys

from benchmarks import harness
from benchmarks.decoding import cases, families, held_out, limits

PARTS = {
    "cases": cases.run,
    "limits": limits.run,
    "families": families.run,
    "held_out": held_out.run,
}

if __name__ == "__main__":
    sys.exit(harness.run_parts("decoding", __doc__, PARTS))
