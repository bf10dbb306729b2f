"""The JSON Schema of knobs.json. `python -m commtune.results.schema` prints it."""

import json

from commtune.results.bundle import Knobs


def schema_text() -> str:
    head = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    schema = head | Knobs.model_json_schema() | {"title": "commtune knobs.json"}
    return json.dumps(schema, indent=2) + "\n"


if __name__ == "__main__":
    print(schema_text(), end="")
