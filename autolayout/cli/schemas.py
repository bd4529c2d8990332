"""The JSON Schemas of the formats. `python -m autolayout.cli.schemas FOLDER` writes them."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from autolayout.cli.workload.case import MAX_CASES, Case
from autolayout.store.bundles.format import BundleRecord
from autolayout.store.records import FORMAT_VERSION, PlanRecord

_FORMATS: dict[str, Any] = {
    "plan": PlanRecord,
    "bundle": BundleRecord,
    "workload": Annotated[list[Case], Field(min_length=1, max_length=MAX_CASES)] | Case,
}


def schemas() -> dict[str, dict[str, Any]]:
    """Each schema, by the name of its file."""
    return {
        f"{name}.v{FORMAT_VERSION}.schema.json": {
            "$schema": "https://json-schema.org/draft/2020-12/schema",
            **TypeAdapter(model).json_schema(),
            "title": f"autolayout {name}, format version {FORMAT_VERSION}",
        }
        for name, model in _FORMATS.items()
    }


if __name__ == "__main__":
    for file_name, schema in schemas().items():
        Path(sys.argv[1], file_name).write_text(json.dumps(schema, indent=1) + "\n")
