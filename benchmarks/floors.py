"""Run the floors probe on this machine's GPUs, beside `torch.sum` and a copy of the same buffer.

Usage: python benchmarks/floors.py [REPEATS]   (in a Python with torch and Triton)
"""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from triton.testing import do_bench

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from commtune.node.launch import SCRATCH, Output
from commtune.programs import floors


def run_probe():
    command = floors.command(torch.cuda.device_count(), (sys.executable,))
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in command.files.items():
            Path(scratch, name).write_text(text)
        words = ["env", *(f"{name}={value}" for name, value in command.env.items()), *command.argv]
        subprocess.run([word.replace(SCRATCH, scratch) for word in words], check=True)
        files = {name: Path(scratch, name).read_text() for name in command.collect}
    return floors.read(Output(0, "", files))


if __name__ == "__main__":
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 3):
        began = time.monotonic()
        print(run_probe(), f"in {time.monotonic() - began:.1f} s", flush=True)
    data = torch.randn(floors.READ_BYTES // 4, device="cuda")
    copy = torch.empty_like(data)
    print(f"torch.sum: {data.nbytes / do_bench(data.sum) / 1e6:.0f} GB/s")
    copy_ms = do_bench(lambda: copy.copy_(data))
    print(f"copy, read plus write: {2 * data.nbytes / copy_ms / 1e6:.0f} GB/s")
