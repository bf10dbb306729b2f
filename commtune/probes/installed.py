"""Print the versions of the engine that is named, and of AITER, without importing either."""

from __future__ import annotations

import contextlib
import json
import sys
from importlib import metadata, util

# By the name that is imported, the names that it has been distributed under.
PACKAGES = {"vllm": ("vllm",), "sglang": ("sglang", "amd-sglang"), "aiter": ("amd-aiter", "aiter")}


def version(module: str) -> str:
    """Empty for a source tree that was never installed."""
    for name in PACKAGES[module]:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return ""


if __name__ == "__main__":
    found = {module: version(module) for module in (sys.argv[1], "aiter") if util.find_spec(module)}
    print("installed:" + json.dumps(found))
