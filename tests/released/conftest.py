import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import autolayout


@pytest.fixture(scope="module")
def serve(tmp_path_factory):
    """Runs a script that makes released calls in a process of its own, and returns what it saw."""

    def run(script, names):
        folder = tmp_path_factory.mktemp("released")
        variables = {k: v for k, v in os.environ.items() if not k.startswith("AUTOLAYOUT_")}
        paths = [Path(autolayout.__file__).parents[1], Path(__file__).parent, *sys.path]
        variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        command = [sys.executable, script, folder, *names]
        subprocess.run(command, env=variables, check=True, timeout=900)
        return json.loads((folder / "seen.json").read_text())

    return run
