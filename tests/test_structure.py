"""What `lint-imports` does not hold."""

import re
from pathlib import Path

import grimp
import networkx

PACKAGE = Path(__file__).parents[1] / "autolayout"


def test_no_import_circle_even_through_an_import_in_a_function():
    graph = grimp.build_graph("autolayout", cache_dir=None)
    edges = [(a, b) for a in graph.modules for b in graph.find_modules_directly_imported_by(a)]
    groups = networkx.strongly_connected_components(networkx.DiGraph(edges))
    assert len(edges) > 1000 and [group for group in groups if len(group) > 1] == []


def test_front_ends_ask_a_target_instead_of_testing_the_kind_of_device():
    test = re.compile(r"""\.type (==|!=|in|not in) [("']|\.is_cuda\b""")
    assert test.search('if device.type != "cpu":')
    folders = ("capture", "contraction", "functions", "graph", "operators", "layers", "program")
    files = [path for folder in folders for path in (PACKAGE / folder).rglob("*.py")]
    assert files and [path.name for path in files if test.search(path.read_text())] == []
