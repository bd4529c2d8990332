"""Validates JSON against dataclasses, with pydantic's core alone.

Importing pydantic itself and building its models would double the time of a process's first call.
A pair in `Annotated` is an entry of a core schema, such as `("ge", 0)`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Annotated, Any, Literal, get_args, get_origin


@functools.cache
def validator(kind: Any, as_dicts: bool = False) -> Callable[[Any], Any]:
    """Returns instances of `kind` or, `as_dicts`, dicts without the fields at their defaults.

    It raises pydantic's `ValidationError`, also for a field that the dataclass lacks.
    """
    from pydantic_core import SchemaValidator

    return SchemaValidator(_schema(kind, as_dicts)).validate_python


def as_json(value: Any) -> Any:
    """A tree of dataclasses as dicts and lists, without the fields that have their defaults."""
    if dataclasses.is_dataclass(value):
        value = _without_defaults(type(value), vars(value))
    if isinstance(value, dict):
        return {name: as_json(item) for name, item in value.items()}
    return list(map(as_json, value)) if isinstance(value, tuple | list) else value


def _without_defaults(kind: Any, values: dict[str, Any]) -> dict[str, Any]:
    defaults = _defaults(kind)
    return {x: value for x, value in values.items() if x not in defaults or value != defaults[x]}


@functools.cache
def _defaults(kind: Any) -> dict[str, Any]:
    return {
        each.name: each.default_factory() if callable(each.default_factory) else each.default
        for each in dataclasses.fields(kind)
        if each.default is not dataclasses.MISSING or callable(each.default_factory)
    }


def _schema(kind: Any, as_dicts: bool) -> Any:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        return {**_schema(arguments[0], as_dicts), **dict(arguments[1:])}
    if origin is Literal:
        return {"type": "literal", "expected": list(arguments)}
    inner = [_schema(each, as_dicts) for each in arguments if each not in (..., type(None))]
    if origin is list:
        return {"type": "list", "items_schema": inner[0]}
    if origin is dict:
        return {"type": "dict", "keys_schema": inner[0], "values_schema": inner[1]}
    if origin is tuple:
        variadic = {"variadic_item_index": 0} if ... in arguments else {}
        return {"type": "tuple", "items_schema": inner, **variadic}
    if origin is not None:  # The only unions are with None.
        return {"type": "nullable", "schema": inner[0]}
    if not hasattr(kind, "__dataclass_fields__"):
        return {"type": "any" if kind is Any else kind.__name__}
    fields = {
        x.name: {
            "type": "typed-dict-field",
            "schema": _schema(x.type, as_dicts),
            "required": x.name not in _defaults(kind),
        }
        for x in dataclasses.fields(kind)
    }
    finish = functools.partial(_without_defaults, kind) if as_dicts else lambda x: kind(**x)
    return {
        "type": "function-after",
        "function": {"type": "no-info", "function": finish},
        "schema": {"type": "typed-dict", "fields": fields, "extra_behavior": "forbid"},
    }
