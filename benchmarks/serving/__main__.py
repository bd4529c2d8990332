"""What a server gains from `dispatch(model)`, and what its first requests cost."""

import argparse
import compileall
import sys
from pathlib import Path

import autolayout
from benchmarks import harness
from benchmarks.serving import fine_tuning, first_calls, overheads, routes, streams, workers

PARTS = {
    "streams": streams.run,
    "uncompiled": streams.run_without_compiler,
    **{
        x.__name__.rpartition(".")[2]: x.run
        for x in (routes, overheads, workers, fine_tuning, first_calls)
    },
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these streams")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    compileall.compile_dir(Path(autolayout.__file__).parent, quiet=1)
    for part in options.parts:
        print(f"== {part}", flush=True)
        rows = PARTS[part](options.names)
        if not options.names:
            harness.save(f"serving_{part}", rows)
    return harness.exit_code()


if __name__ == "__main__":
    sys.exit(main())
