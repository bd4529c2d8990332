"""The JSON Schema of a workload. `python -m autolayout.cli.workload.schema` prints it."""

import json
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from autolayout.cli.workload.case import MAX_CASES, Case


def schema() -> dict[str, Any]:
    model: Any = Annotated[list[Case], Field(min_length=1, max_length=MAX_CASES)] | Case
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        **TypeAdapter(model).json_schema(),
        "title": "autolayout workload, format version 1",
    }


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
