"""One node's worker. The same class serves this process, a Ray cluster and simulated nodes."""

import dataclasses
import threading
import time
from collections.abc import Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from commtune.errors import RunError
from commtune.node import discover, nvidia
from commtune.node.facts import HIDDEN_CONFIGURATION, NodeFacts, gather_facts
from commtune.node.launch import Command, Env, Output
from commtune.node.machine import Machine
from commtune.node.shell import Access, Inspection, Job, Shell
from commtune.node.visible import CUDA, HIP
from commtune.simulate.install import Simulation, install

# Memory and load counters lag behind the processes of a launch that has just ended.
SETTLE_S = 2.0


@dataclass(frozen=True)
class Outcome:
    outputs: list[Output]
    busy: list[str]  # signs of another job, straight afterwards


class Worker:
    """Holds the node's lock from `open` until `close`, or until its process dies."""

    def __init__(self, name: str, access: Access, simulation: Simulation | None = None) -> None:
        self._name = name
        self._simulation = simulation
        self._shell = Shell(access, "unlocked")
        self._machine = Machine()
        self._lock: FileLock | None = None
        self._jobs: dict[str, Job] = {}
        self._closed = threading.Event()

    def open(self, lock: str | None) -> NodeFacts:
        """Without a `lock`, only look: nothing may be launched."""
        if lock:
            self._take(Path(lock))
        if self._simulation:
            install(Path(self._shell.access.root), self._name, self._simulation)
        found = self._shell.inspect((*discover.SYSTEM_FILES, *HIDDEN_CONFIGURATION), ["nvidia-smi"])
        self._machine = discover.describe(found.files, found.environ)
        if not self._machine.gpus and found.programs["nvidia-smi"] and not self._simulation:
            listing = self._shell.run(Command(nvidia.NVIDIA_QUERY, deadline_s=60))
            self._machine = nvidia.describe_nvidia(listing.text, found.environ)
        return gather_facts(self._machine, found, self._shell)

    def inspect(self, **what: Sequence[str]) -> Inspection:
        return self._shell.inspect(**what)

    def busy(self, patience_s: float) -> list[str]:
        """Why the GPUs are still in use after waiting this long, or nothing once they are free."""
        give_up = time.monotonic() + patience_s
        while (reasons := self._busy_now()) and time.monotonic() < give_up:
            if self._closed.wait(0.25):
                break
        return reasons

    def run(self, commands: Sequence[Command], token: str = "") -> Outcome:
        """Start the commands together. The nodes of one launch share the first one's `token`."""
        tokens = [self.start(command, "" if at else token) for at, command in enumerate(commands)]
        return Outcome([self.wait(token) for token in tokens], self.busy(SETTLE_S))

    def start(self, command: Command, token: str = "") -> str:
        if self._closed.is_set():
            raise RunError("the worker has closed")
        token = token or self._shell.new_token()
        self._jobs[token] = self._shell.start(self._on_its_gpus(command), token)
        return token

    def running(self, token: str) -> bool:
        return not self._jobs[token].answer.done()

    def wait(self, token: str, *, stop: bool = False) -> Output:
        job = self._jobs[token]
        if stop:
            job.stop()
        output = self._shell.finish(job, token)
        del self._jobs[token]
        return output

    def discard(self, token: str) -> None:
        if token in self._jobs:
            self.wait(token, stop=True)

    def new_token(self) -> str:
        return self._shell.new_token()

    def close(self) -> None:
        self._closed.set()
        jobs = list(self._jobs.values())
        for job in jobs:
            job.stop()
        wait([job.answer for job in jobs])
        if self._lock:
            self._lock.release()

    def _take(self, path: Path) -> None:
        lock = FileLock(path, mode=0o666, thread_local=False)
        try:
            lock.acquire(timeout=SETTLE_S)
            held = path.stat()
        except Timeout:
            raise RunError(f"another commtune holds {path}; wait for it to finish") from None
        except OSError as error:
            raise RunError(f"cannot lock {path}: {error.strerror}; set `lock` elsewhere") from None
        self._lock = lock
        # Whatever still carries this lock's name was left by a holder that died with its agents.
        self._shell.owner = f"{held.st_dev:x}.{held.st_ino:x}"
        self._shell.reap(f"{self._shell.owner}-")

    def _busy_now(self) -> list[str]:
        if self._machine.vendor == "nvidia":
            listing = self._shell.run(Command(nvidia.NVIDIA_BUSY_QUERY, deadline_s=60))
            return nvidia.busy_nvidia(listing.text, self._machine)
        return discover.busy_gpus(self._shell.inspect(discover.BUSY_FILES).files, self._machine)

    def _on_its_gpus(self, command: Command) -> Command:
        if not command.gpus:
            return command
        selection = select_gpus(self._machine, command.gpus)
        return dataclasses.replace(command, env={**selection, **command.env})


def select_gpus(machine: Machine, gpus: Sequence[int]) -> Env:
    """The variables that leave only these of the visible GPUs, within any filter in force."""
    in_force = machine.filters.get(HIP) or machine.filters.get(CUDA)
    names = list(dict.fromkeys(in_force.split(","))) if in_force else None
    chosen = ",".join(names[gpu] if names else str(gpu) for gpu in gpus)
    return {CUDA: chosen} if machine.vendor == "nvidia" else {HIP: chosen, CUDA: None}
