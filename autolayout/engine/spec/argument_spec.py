"""The stored key of a call. Importing this module does not load torch."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from typing import Annotated

from autolayout.support.lazy import lazy

Fields = tuple[tuple[str, str], ...]

CONV_PRECISION = "conv_precision"
FUSED = "fused"  # A hash of the operators of a graph without layers.
OPERATOR, GRAPH = "operator", "graph"


@dataclass(frozen=True)
class Machine:
    """A kind of machine: plans tuned on one are used at once on its equals."""

    cpu: str
    capability: str
    accelerator: str  # Empty for calls on the CPU.
    torch: str  # Major and minor version.
    threads: Annotated[int, ("ge", 0), ("le", 2**63)]  # A stored record is held to these bounds.

    def is_close_to(self, other: "Machine") -> bool:
        """Whether the two differ at most in thread count and CPU model."""
        return (self.accelerator, self.torch) == (other.accelerator, other.torch)


@dataclass(frozen=True)
class ArgumentSpec:
    """A call with its sizes in buckets, as named text fields, on a kind of machine."""

    kind: str  # "einsum", "dispatch", "operator" or "graph"
    target: str  # The canonical equation, or the qualified name of the function or operator.
    fields: Fields  # Names are unique. A function's hash is the field "source".
    machine: Machine
    name: str = field(compare=False)  # For people: the equation as typed, or the function.

    def __post_init__(self) -> None:
        # A string argument may be a path, and specs travel in bundles.
        if any("/" in value or "\\" in value for _, value in self.fields):
            fields = tuple((name, _without_path(value)) for name, value in self.fields)
            object.__setattr__(self, "fields", fields)

    @lazy
    def call_key(self) -> str:
        """The same for this call on every machine."""
        return _digest([self.kind, self.target, sorted(self.fields)])

    @lazy
    def key(self) -> str:
        """The same for this call on every machine of one kind."""
        return _digest([self.call_key, vars(self.machine)])

    def as_first_released(self) -> "ArgumentSpec":
        """The spec that release 0.1.0 gave this call."""
        return replace(
            self, fields=tuple(f for f in self.fields if f[0] not in (CONV_PRECISION, FUSED))
        )

    @property
    def source(self) -> str | None:
        """The hash of a function's code."""
        return dict(self.fields).get("source")

    def as_dict(self) -> dict[str, str]:
        machine = {f"machine.{name}": str(value) for name, value in vars(self.machine).items()}
        return {**dict(self.fields), **machine}

    def differences(self, stored: "ArgumentSpec") -> dict[str, tuple[str | None, str | None]]:
        """For each field that differs: its value here, and in `stored`."""
        ours, theirs = self.as_dict(), stored.as_dict()
        pairs = {name: (ours.get(name), theirs.get(name)) for name in {**ours, **theirs}}
        return {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}

    def __str__(self) -> str:
        return f"{self.name}: " + ", ".join(f"{name}={value}" for name, value in self.fields)


def _without_path(value: str) -> str:
    return f"#{_digest(value)[:16]}" if "/" in value or "\\" in value else value


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]
