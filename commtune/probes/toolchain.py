"""Print which collective library torch loads, and how a benchmark binary compares. Uses no GPU.

Argument: the path of an rccl-tests binary, if there is one.
"""

from __future__ import annotations

import filecmp
import importlib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

LIBRARY = re.compile(r"/\S*/lib[rn]ccl\.so[.\d]*")


def torch_library() -> str | None:
    try:
        path: str = importlib.import_module("ranks").loaded_collective_library()["rccl_path"]
    except Exception:  # torch is absent, has no such library, or is broken in any way
        return None
    return path


def describe(binary: str, torch: str | None) -> dict[str, bool | None]:
    content = Path(binary).read_bytes()
    linked = None
    if shutil.which("ldd"):
        linked = LIBRARY.search(
            subprocess.run(["ldd", binary], capture_output=True, text=True).stdout
        )
    return {
        # A script may start either kind.
        "mpi": b"MPI_Init" in content if content.startswith(b"\x7fELF") else None,
        "same_library": filecmp.cmp(linked[0], torch, shallow=False) if linked and torch else None,
    }


if __name__ == "__main__":
    loaded = torch_library()
    about_binary = describe(sys.argv[1], loaded) if sys.argv[1:] else {}
    print("toolchain:" + json.dumps({"torch_library": loaded, **about_binary}))
