"""What workloads and bundles share in checking fields: dtype names, and readable faults."""

import difflib
import re
from collections.abc import Collection

from pydantic_core import ValidationError

from autolayout.errors import printable
from autolayout.support.files.json_text import quoted
from autolayout.support.interrupts import faults_of

_ALIASES = {
    "float32": "fp32 f32 float single",
    "float64": "fp64 f64 double",
    "float16": "fp16 f16 half",
    "bfloat16": "bf16",
    "complex64": "c64 cfloat",
    "complex128": "c128 cdouble",
    "int8": "i8",
    "int16": "i16 short",
    "int32": "i32 int",
    "int64": "i64 long",
    "uint8": "u8",
    "bool": "boolean",
}
DTYPES = tuple(_ALIASES)
_DTYPE_OF = {alias: name for name, more in _ALIASES.items() for alias in (name, *more.split())}


def dtype_name(text: object) -> str | None:
    """Torch's name for `fp32`, `torch.float32` or `Float32`. None if it is no dtype."""
    if not isinstance(text, str):
        return None
    # NumPy's `float` and `int` are not torch's, so its prefix goes only before a width.
    word = re.sub(r"^torch\.|^(np|numpy)\.(?=.*\d$)", "", text.strip().lower())
    return _DTYPE_OF.get(word)


def first_fault(error: ValidationError, known_fields: Collection[str] = ()) -> str:
    """One line that names the first wrong field and what is wrong with it."""
    faults = faults_of(error)
    # A misspelt field is also reported as missing; its own fault says more.
    fault = next((f for f in faults if f["type"] == "extra_forbidden"), faults[0])
    path = "".join(f"[{p}]" if isinstance(p, int) else f".{p}" for p in fault["loc"])
    field = quoted(path.removeprefix("."))
    if fault["type"] == "missing":
        return f"the field {field} is missing"
    if fault["type"] == "extra_forbidden":
        close = difflib.get_close_matches(str(fault["loc"][-1])[:80], known_fields, n=1)
        valid = f"; valid: {', '.join(known_fields)}" if known_fields else ""
        return f"unknown field {field}" + (f'; did you mean "{close[0]}"?' if close else valid)
    if fault["type"] == "value_error":
        text = fault["msg"].removeprefix("Value error, ")
    else:
        text = f"{fault['msg'].removeprefix('Input ')}, not {quoted(fault['input'])}"
    text = printable(text[:400])
    return f"field {field}: {text}" if path else text
