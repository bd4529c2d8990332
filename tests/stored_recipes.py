"""Alters recipes at random, and plants them as stored plans."""

import warnings

import autolayout
from autolayout import errors, settings
from autolayout.engine.dispatcher import replace_plan
from autolayout.engine.plan import Decision
from autolayout.support.tables import forget_bindings

NUMBERS = [-(2**63), -1, 0, 1, 2, 3, 4, 7, 2**31, 2**70]
JUNK = [None, True, 1.5, "", "a", "#", '"); abort(); //', [], [[]], {}, {"a": {}}, *NUMBERS]


def alter(rng, target, makers):
    """Sets one field, mostly to a value of the right type, which gets past the first check."""
    name = rng.choice(list(makers))
    target[name] = rng.choice(JUNK) if rng.random() < 0.1 else makers[name]()


def with_plan(spec, choice, run):
    """Makes `choice` the stored plan of `spec`. Returns the result of `run()`, and its warnings."""
    replace_plan(spec, settings.current(), Decision(choice, "planted"))
    forget_bindings()
    errors._warned.clear()
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        result = run()
    assert all(warning.category is autolayout.AutolayoutWarning for warning in warned), choice
    return result, [str(warning.message) for warning in warned]
