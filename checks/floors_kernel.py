"""Check the floors probe without a GPU.

Compiles every shape of the streaming-read kernel for gfx942 and gfx950 and inspects the machine
code, then runs the whole probe on two CPU ranks under Triton's interpreter.

Usage: python checks/floors_kernel.py TORCH_PYTHON   (a Python with torch; Triton goes in .cache/)
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TRITON = "triton==3.6.0"


def compile_for_amd():
    import stream_read
    import triton
    from triton.backends.compiler import GPUTarget

    signature = {"data": "*i32", "sums": "*i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in (0, 1)}  # as torch allocates
    for gfx in ("gfx942", "gfx950"):
        for shape in stream_read.SHAPES:
            constants = {"BLOCK": shape.block, "STEPS": shape.steps, "CACHE": shape.cache}
            types = signature | dict.fromkeys(constants, "constexpr")
            source = triton.compiler.ASTSource(stream_read.read_tiles, types, constants, aligned)
            target, options = GPUTarget("hip", gfx, 64), {"num_warps": shape.warps}
            code = triton.compile(source, target, options).asm["amdgcn"]
            loads = re.findall(r"(?:global|buffer)_load_(\w+)(.*)", code)
            assert len(loads) * 4 * 64 * shape.warps == shape.block * shape.steps, loads
            assert all(width == "dwordx4" for width, _ in loads), loads
            assert all((" nt" in rest) == bool(shape.cache) for _, rest in loads), loads
            assert re.search(r"vgpr_spill_count: +0\b", code), "registers spill"
            print(f"{gfx} {shape}: {len(loads)} loads of 16 bytes a lane, no spills")


def run_on_cpu(python, environ):
    from commtune.node.launch import SCRATCH, Output
    from commtune.programs import floors

    command = floors.command(2, (python,), size=1 << 19, device="cpu")
    with tempfile.TemporaryDirectory() as scratch:
        for name, text in command.files.items():
            Path(scratch, name).write_text(text)
        argv = [word.replace(SCRATCH, scratch) for word in command.argv]
        subprocess.run(argv, env={**environ, "TRITON_INTERPRET": "1"}, check=True)
        files = {name: Path(scratch, name).read_text() for name in command.collect}
    result = floors.read(Output(0, "", files))
    assert result.read_right == [True, True] and len(result.graph_us) == 2, result
    print("the probe ran on two CPU ranks, and its checksums are right")


def main(python):
    site = ROOT / ".cache" / TRITON.replace("==", "-")
    if not site.exists():
        subprocess.run([python, "-m", "pip", "install", "-q", "--target", site, TRITON], check=True)
    environ = {
        **os.environ,
        "PYTHONPATH": f"{site}{os.pathsep}{ROOT / 'commtune' / 'probes'}",
        "TRITON_CACHE_DIR": str(site / "compiled"),
    }
    subprocess.run([python, __file__, "--compile"], env=environ, check=True)
    run_on_cpu(python, environ)


if __name__ == "__main__":
    compile_for_amd() if sys.argv[1] == "--compile" else main(sys.argv[1])
