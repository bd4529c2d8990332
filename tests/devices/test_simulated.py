"""`make gpu-check` on the simulator, which runs the other tests of this folder too."""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_gpu_check_passes_on_the_simulator(tmp_path):
    output = tmp_path / "gpu.jsonl"
    command = [
        "make",
        "gpu-check",
        f"PYTHON={sys.executable}",
        f"ARGS=--simulate --output {output}",
    ]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in output.read_text().splitlines()]
    outcomes = {row["part"]: row["outcome"] for row in rows if "outcome" in row}
    assert outcomes == dict.fromkeys(
        ["tests", "kernels", "resident", "streamed", "models"], "passed"
    )
    assert {row["part"] for row in rows if "gain" in row} == {"resident", "streamed", "models"}
