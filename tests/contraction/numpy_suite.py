"""A plugin of pytest's under which NumPy's own tests reach autolayout, however short a call is."""

import autolayout
from autolayout.contraction import arrays

results = []


def pytest_configure():
    contract = arrays.contract

    def counted(*arguments):
        found = contract(*arguments)
        results.append(found is not None)
        return found

    arrays.contract, arrays.TUNED_FROM_PRODUCTS = counted, 0
    autolayout.patch(numpy=True)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"made by autolayout: {sum(results)} of {len(results)}")
