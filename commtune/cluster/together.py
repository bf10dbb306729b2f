"""One launch over one node or several."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack

from commtune.cluster.connect import in_parallel
from commtune.cluster.node import Node, Started
from commtune.cluster.worker import SETTLE_S
from commtune.node.launch import IDLE, Command, Output


def run_together(
    parts: Sequence[tuple[Node, Command]], peers: Sequence[Node] = ()
) -> tuple[list[Output], dict[Node, list[str]]]:
    """Each command's output, and the signs of another job on each node that shows any.

    `peers` are nodes on which the first command's launcher starts ranks. Each holds that command's
    files at the same path, brings back the logs of its ranks, and ends any that are left.
    """
    commands: dict[Node, list[Command]] = {}
    for node, command in parts:
        commands.setdefault(node, []).append(command)
    lead, first = parts[0]
    token = lead.call("new_token") if peers else ""
    holder = dataclasses.replace(first, argv=IDLE, gpus=())
    with ExitStack() as stack:
        holders = [stack.enter_context(peer.started(holder, token)) for peer in peers]
        ran = in_parallel(lambda node: node.run(commands[node], token), list(commands))
        held = in_parallel(Started.stop, holders)
    outcomes = dict(zip(commands, ran, strict=True))
    outputs = [outcomes[node].outputs.pop(0) for node, _ in parts]
    files = {name: text for output in (*held, outputs[0]) for name, text in output.files.items()}
    outputs[0] = dataclasses.replace(outputs[0], files=files)
    signs = {node: outcome.busy for node, outcome in outcomes.items()}
    signs |= {peer: peer.busy(SETTLE_S) for peer in peers}
    return outputs, {node: reasons for node, reasons in signs.items() if reasons}
