"""Run commtune's MoRI commands against MoRI's real benchmarks, and read their real output.

Usage: python checks/mori_source.py CHECKOUT
Two nodes of two GPUs meet on loopback. MoRI's compiled package and the GPUs are stood in for, so
this checks arguments, start-up and parsing, and measures nothing.
"""

import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from commtune.node.launch import SCRATCH, Output
from commtune.programs import mori

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE / "engines"))
from run import PYTHON, install  # noqa: E402

GRID = (64, 8, 32)
# Each request, with text that shows its settings arrived in MoRI.
CASES = [
    (
        mori.Dispatch("v1_ll", 4, 2048, (2, 8, 1025), 128, "bf16", GRID, gpus=2),
        ["'InterNodeV1LL'", "'num_qp_per_pe': 4", "token_per_rank': 2048", "'rdma_block_num': 32"],
    ),
    (
        mori.Dispatch("async_ll", 1, 16, (4,), 256, "fp8_e4m3_fnuz", GRID, gpus=2),
        ["'AsyncLL'", "'hidden_dim': 256", "float8_e4m3fnuz", "'world_size': 4"],
    ),
    (
        mori.Transfer(2, 4, (1024, 4096)),
        ["'qp_per_transfer': 2", "'num_worker_threads': 4", "'enable_transfer_chunking': False"],
    ),
]


def start(command, env):
    with tempfile.TemporaryDirectory() as folder:
        for name, text in command.files.items():
            Path(folder, name).write_text(text)
        argv = [word.replace(SCRATCH, folder) for word in command.argv]
        path = os.pathsep.join([str(HERE / "engines" / "rocm"), str(HERE / "mori_stub")])
        env = {"PYTHONPATH": path, "CHECK_GFX": "gfx942", "OMP_NUM_THREADS": "1", **env}
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        done = subprocess.run(argv, cwd=folder, env=env, timeout=600, **options)
    return Output(done.returncode, done.stdout)


def launch(request, checkout, **env):
    """Each node's output and result."""
    dispatch = isinstance(request, mori.Dispatch)
    build = mori.dispatch_command if dispatch else mori.transfer_command
    read = mori.read_dispatch if dispatch else mori.read_transfer
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    seats = [mori.Seat(node, 2, "127.0.0.1", "127.0.0.1", port, checkout) for node in range(2)]
    commands = [build(request, seat, python=(str(PYTHON),)) for seat in seats]
    with ThreadPoolExecutor() as pool:
        outputs = list(pool.map(start, commands, [env] * 2))
    return outputs, [read(output, request, node) for node, output in enumerate(outputs)]


def main(checkout):
    install()
    checkout, failed = str(Path(checkout).resolve()), False
    for request, signs in CASES:
        outputs, (first, second) = launch(request, checkout)
        points = [row.get("tokens") or row["bytes"] for row in first.rows]
        holds = (
            points == list(getattr(request, "tokens", None) or request.sizes)
            and not (first.failure or second.failure)
            and all(sign in output.text for sign in signs for output in outputs)
            # The stand-in GPU times everything at 1 ms.
            and all(row.get("dispatch_us", 1000) == 1000 and row["time_us"] for row in first.rows)
        )
        print("ok  " if holds else f"{outputs[0].text[-3000:]}\n{first}\nFAIL", request, flush=True)
        failed |= not holds
    for request, _ in CASES[1:]:
        outputs, results = launch(request, checkout, CHECK_WRONG="1")
        holds = any(result.wrong for result in results)
        print("ok  " if holds else f"{outputs[0].text[-3000:]}\nFAIL", "wrong values in", request)
        failed |= not holds
    sys.exit(failed)


if __name__ == "__main__":
    main(*sys.argv[1:])
