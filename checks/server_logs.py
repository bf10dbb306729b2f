"""Compare the server log reader with what published start-up logs say (model-labelled).

Usage: python checks/server_logs.py DATA
DATA holds the folder serverlogs.
"""

import sys
from dataclasses import replace
from pathlib import Path

from commtune.engines.serverlog import ServerLog, read_log

# Each with the beginnings of its problems. Whatever is not given must be read as unknown.
EXPECTED = {
    "sglang_aiter_dp.log": ServerLog(custom="aiter"),
    "sglang_aiter_tp8.log": ServerLog(custom="aiter"),
    "sglang_multi_node_rccl.log": ServerLog(
        custom="off", rccl="2.20.5", problems=["Custom allreduce is disabled because"]
    ),
    # A data-parallel group's list says nothing of the tensor-parallel group.
    "vllm_pynccl_dp.log": ServerLog(groups={"dp:0": ["PYNCCL"]}, fusion=False, rccl="2.27.7"),
    "vllm_quick_reduce_line.log": ServerLog(
        groups={"tp:0": ["QUICK_REDUCE", "AITER_CUSTOM", "PYNCCL"]},
        quick_reduce=True,
        custom="aiter",
    ),
    "vllm_quick_reduce_out_of_memory.log": ServerLog(
        quick_reduce=True, minimum=0, problems=["WorkerProc failed", "Free memory on device"]
    ),
}


def agrees(found, expected):
    return (
        replace(found, problems=expected.problems) == expected
        and len(found.problems) == len(expected.problems)
        and all(map(str.startswith, found.problems, expected.problems))
    )


def main(data):
    right = 0
    for name, expected in EXPECTED.items():
        found = read_log((Path(data) / "serverlogs" / name).read_text(encoding="utf-8"))
        if agrees(found, expected):
            right += 1
        else:
            print(f"{name}: read {found}, expected {expected}")
    print(f"{right} of {len(EXPECTED)} server logs read as expected")
    sys.exit(right != len(EXPECTED))


if __name__ == "__main__":
    main(*sys.argv[1:])
