"""Starts one node's part of a benchmark from MoRI's checkout, as torchrun would.

The dispatch benchmark's own command line sends as many tokens as its cap holds. A server does not,
so its test case is built from that command line and then run at each of the spec's token counts.

Spec: checkout, script, arguments, node, nodes, address, master, port; for dispatch also gpus,
tokens and checked_tokens.
"""

from __future__ import annotations

import contextlib
import fcntl
import importlib.metadata
import importlib.util
import json
import os
import socket
import struct
import sys
from pathlib import Path
from typing import Any

USUAL_CHECKOUTS = ("/sgl-workspace/mori", "/app/mori")
SIOCGIFADDR = 0x8915


def find_checkout(spec: dict[str, Any]) -> Path:
    installed = importlib.util.find_spec("mori")
    around = map(str, Path(installed.origin).parents) if installed and installed.origin else ()
    folders: list[str] = [spec["checkout"]] if spec["checkout"] else [*around, *USUAL_CHECKOUTS]
    for folder in folders:
        if Path(folder, spec["script"]).is_file():
            return Path(folder)
    sys.exit(f"the probe needs a checkout of MoRI with {spec['script']}; give --set mori=FOLDER")


def interface_of(address: str) -> str | None:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):  # it has no address
                answer = fcntl.ioctl(handle, SIOCGIFADDR, struct.pack("256s", name.encode()))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None


def dispatch(local_rank: int, script: Path, spec: dict[str, Any]) -> None:
    sys.argv = [str(script), *spec["arguments"]]
    found = importlib.util.spec_from_file_location("mori_benchmark", script)
    assert found and found.loader
    benchmark = importlib.util.module_from_spec(found)
    found.loader.exec_module(benchmark)
    given, dtypes, gpus = benchmark.args_cli, benchmark._DATA_TYPE_MAP, spec["gpus"]
    case = benchmark.EpDispatchCombineTestCase(
        spec["node"] * gpus + local_rank,
        gpus,
        spec["nodes"] * gpus,
        given.max_tokens,
        given.kernel_type,
        given.num_qp,
        dtype=dtypes[given.dtype],
        hidden_dim=given.hidden_dim,
        combine_dtype=dtypes[given.combine_dtype],
    )
    case.setup()
    for tokens in spec["tokens"]:
        case.bench_dispatch_combine(
            tokens,
            block_num=given.block_num,
            rdma_block_num=given.rdma_block_num,
            warp_per_block=given.warp_per_block,
            skip_verify=tokens > spec["checked_tokens"],
        )
    case.cleanup()


def main(spec: dict[str, Any]) -> None:
    checkout = find_checkout(spec)
    script = checkout / spec["script"]
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        print(f"MoRI version: {importlib.metadata.version('amd_mori')}", flush=True)
    os.environ.update(
        RANK=str(spec["node"]),
        WORLD_SIZE=str(spec["nodes"]),
        MASTER_ADDR=spec["master"],
        MASTER_PORT=str(spec["port"]),
        PYTHONPATH=os.pathsep.join(filter(None, [str(checkout), os.environ.get("PYTHONPATH")])),
        PYTHONUNBUFFERED="1",
    )
    # Left alone, gloo takes the host name's address, which is often a loopback one.
    if interface := interface_of(spec["address"]):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    if "tokens" not in spec:
        os.execv(sys.executable, [sys.executable, str(script), *spec["arguments"]])
    import torch.multiprocessing

    torch.multiprocessing.spawn(dispatch, (script, spec), nprocs=spec["gpus"])


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text(encoding="utf-8")))
