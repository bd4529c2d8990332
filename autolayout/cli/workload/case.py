"""The workload file of `autolayout tune`: a list of einsum cases."""

import os
import re
from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    WithJsonSchema,
    field_validator,
    model_validator,
)

from autolayout.contraction.planning.equation import EquationError, parse
from autolayout.settings import EinsumStrategy, Layout
from autolayout.support.files.faults import DTYPES, dtype_name, first_fault
from autolayout.support.files.json_text import FileError, parse_json, quoted
from autolayout.support.files.locations import display_name, read_bytes
from autolayout.units import parse_limit

MAX_BYTES = 16 * 2**20
MAX_CASES = 20_000
MAX_OPERANDS = 10_000
MAX_RANK = 64
MAX_SIZE = 2**48

_DEVICE = re.compile(r"[a-z][a-z_]*(:\d{1,3})?")
_SWITCH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"should be a whole number, not {quoted(value)}")
    return value


def _split_sizes(value: Any) -> Any:
    """`"64x32"`, `"64,32"` or `"(64, 32)"` as a list."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower().removeprefix("torch.size").strip("()[], ")
    return [] if text in ("", "scalar") else re.split(r"\s*[x\u00d7,]\s*|\s+", text)


def _dtype(value: Any) -> str:
    if (name := dtype_name(value)) is None:
        raise ValueError(f"unknown dtype {quoted(value)}; valid: {', '.join(DTYPES)}")
    return name


def _switch(value: Any) -> bool:
    word = str(value).strip().lower()
    if word not in (*_SWITCH, "0", "1"):
        raise ValueError(f"should be true or false, not {quoted(value)}")
    return _SWITCH.get(word, word == "1")


Size = Annotated[int, Field(ge=0, le=MAX_SIZE), BeforeValidator(_no_bool)]
Sizes = Annotated[list[Size], Field(max_length=MAX_RANK), BeforeValidator(_split_sizes)]
Dtype = Annotated[str, WithJsonSchema({"type": "string", "examples": list(DTYPES)})]
Threads = Annotated[int, Field(ge=1, le=4096), BeforeValidator(_no_bool)]


_ANY_CASE = ("device", "compute_device", "layout")


class Case(BaseModel):
    """One einsum call: its equation, its operands and its context."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    equation: str = Field(max_length=100_000, description="As for torch.einsum.")
    shapes: list[Sizes] = Field(
        min_length=1, max_length=MAX_OPERANDS, description="The sizes of each operand."
    )
    dtype: Annotated[Dtype, BeforeValidator(_dtype)] = Field(
        "float32", description="Of all operands."
    )
    strides: list[Sizes | None] | None = Field(
        None, description="Per operand, in elements: null if contiguous, 0 where expanded."
    )
    requires_grad: bool | list[bool] = Field(False, description="For all operands, or for each.")
    device: str = Field("cpu", description="Where the operands are.")
    compute_device: str | None = Field(None, description="Where to compute: einsum's device.")
    threads: Threads | None = Field(None, description="For torch.set_num_threads.")
    autocast: bool | Dtype = Field(False, description="A dtype, or true for the device's own.")
    memory_limit: int | str | None = Field(None, description='Bytes, "2GiB", "80%" or "none".')
    layout: Layout = Field("same", description="As for einsum.")
    strategies: list[EinsumStrategy] | None = Field(
        None, min_length=1, description="As for einsum."
    )
    name: str = Field("", description="For people. The equation, if absent.")
    field: str = Field("", description="For people: where such a call is made.")
    source: str = Field("", description="For people: where the case comes from.")

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError(f'should be an object with "equation" and "shapes": {quoted(data)}')
        tidy = {}
        for typed, value in data.items():
            key = re.sub(r"[\s-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", typed.strip())).lower()
            if key in tidy:
                raise ValueError(f"the field {quoted(key)} appears twice")
            if isinstance(value, str):
                value = value.strip().lower() if key in _ANY_CASE else value.strip()
            is_note = key.startswith(("_", "$", "//", "#")) or key in ("comment", "description")
            is_blank = value is None or (value == "" and key != "equation")
            if not is_note and not is_blank:
                tidy[key] = value
        if isinstance(tidy.get("equation"), str):
            tidy["equation"] = re.sub(r"\s", " ", tidy["equation"])
            tidy.setdefault("name", tidy["equation"])
        if isinstance(tidy.get("strategies"), str):
            tidy["strategies"] = [tidy["strategies"]]
        return tidy

    @field_validator("requires_grad", mode="before")
    @classmethod
    def _read_requires_grad(cls, value: Any) -> bool | list[bool]:
        return [_switch(each) for each in value] if isinstance(value, list) else _switch(value)

    @field_validator("autocast", mode="before")
    @classmethod
    def _read_autocast(cls, value: Any) -> bool | str:
        if dtype_name(value) in ("bfloat16", "float16"):
            return _dtype(value)
        try:
            return _switch(value)
        except ValueError:
            valid = 'true, false, "bfloat16" or "float16"'
            raise ValueError(f"should be {valid}, not {quoted(value)}") from None

    @field_validator("device", "compute_device")
    @classmethod
    def _read_device(cls, value: str) -> str:
        if not _DEVICE.fullmatch(value):
            raise ValueError(f'should be a device such as "cpu" or "cuda:0", not {quoted(value)}')
        return value

    @field_validator("memory_limit", mode="before")
    @classmethod
    def _read_memory_limit(cls, value: Any) -> int | str:
        try:
            limit = parse_limit(value, "it")
        except (TypeError, OverflowError) as error:
            raise ValueError(str(error)) from None
        return str(limit) if limit.nbytes is None else limit.nbytes

    @model_validator(mode="after")
    def _agree(self) -> "Case":
        if (named := self.equation.partition("->")[0].count(",") + 1) != len(self.shapes):
            given = len(self.shapes)
            raise ValueError(
                f'field "shapes": {given} given, but the equation has {named} operands'
            )
        try:
            parse(self.equation, tuple(map(len, self.shapes))).sizes(self.shapes)
        except EquationError as error:
            name = "equation" if error.operand is None else f"shapes[{error.operand}]"
            raise ValueError(f'field "{name}": {error}') from None
        for name, values in (("strides", self.strides), ("requires_grad", self.requires_grad)):
            if isinstance(values, list) and len(values) != len(self.shapes):
                count = f"{len(values)} given for {len(self.shapes)} operands"
                raise ValueError(f'field "{name}": {count}')
        for index, strides in enumerate(self.strides or ()):
            if strides is not None and len(strides) != len(shape := self.shapes[index]):
                count = f"{len(strides)} given for {len(shape)} dimensions"
                raise ValueError(f'field "strides[{index}]": {count}')
        if any(self.gradients()) and "float" not in self.dtype and "complex" not in self.dtype:
            raise ValueError(f'field "requires_grad": {self.dtype} has no gradients')
        return self

    def gradients(self) -> list[bool]:
        """For each operand, whether it requires a gradient."""
        wanted = self.requires_grad
        return wanted if isinstance(wanted, list) else [wanted] * len(self.shapes)


def read_workload(path: str | os.PathLike[str]) -> list[Case]:
    """The cases in a file or at a URL. A fault raises a `FileError` with file, case and field."""
    name = display_name(path)
    data = parse_json(read_bytes(path, MAX_BYTES), name)
    if isinstance(data, dict) and isinstance(data.get("cases"), list):
        data = data["cases"]
    if isinstance(data, dict) and "plans" in data:
        raise FileError(f"{name} is a bundle, not a workload; use `autolayout cache import`")
    items = data if isinstance(data, list) else [data]
    if not items:
        raise FileError(f"{name} holds no cases")
    if len(items) > MAX_CASES:
        raise FileError(f"{name} holds {len(items):,} cases; the limit is {MAX_CASES:,}")
    return [_case(item, f"{name}: case {number}") for number, item in enumerate(items, 1)]


def _case(item: Any, place: str) -> Case:
    try:
        return Case.model_validate(item)
    except ValidationError as error:
        if isinstance(item, dict) and (label := item.get("name") or item.get("equation")):
            place += f" ({quoted(label)})"
        raise FileError(f"{place}: {first_fault(error, tuple(Case.model_fields))}") from None
