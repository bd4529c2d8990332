"""How long a signature stays bound."""

import pytest

from autolayout.engine.signatures import SignatureTable


@pytest.mark.parametrize("uses", [1, 2, 5])
def test_a_binding_serves_its_uses_with_the_present_call_among_them(uses):
    table, calls = SignatureTable(8), []
    table.bind("key", calls.append, uses)("present")
    while "key" in table:
        table["key"]("later")
    assert calls == ["present", *["later"] * (uses - 1)]


def test_a_lasting_binding_is_not_wrapped():
    table = SignatureTable(8)
    assert table.bind("key", abs) is table["key"] is abs


def test_a_counted_binding_ends_when_its_count_says_so():
    table, times = SignatureTable(8), []

    def count(seconds):
        times.append(seconds)
        return len(times) == 2

    (present,) = table.bind("key", abs, None, count, lambda run: [run])
    assert present(-1) == 1 and "key" in table
    assert table["key"][0](-2) == 2 and "key" not in table
