"""A stand-in for the library: it reads, replaces, bypasses and logs requests as RCCL does."""

import os
import re
from pathlib import Path

from commtune.programs.collectives import RULED, SHARED_OUT
from commtune.programs.tuner_file import ALGORITHMS, PINNING, PROTOCOLS, Rule, parse_rules
from commtune.simulate.curves import FAMILIES, Recording, modelled_time, variable_effect
from commtune.simulate.machine import SimulatedNode
from commtune.units import KIB, MIB

LIBRARY = "/opt/rocm/lib/librccl.so.1"
TORCH_LIBRARY = "/opt/venv/lib/python3.12/site-packages/torch/lib/librccl.so"
VERSIONS = {
    **{"6.2": "2.20.5", "6.3": "2.21.5", "6.4": "2.22.3", "7.0": "2.26.6"},
    **{"7.2": "2.27.7", "7.13": "2.28.3", "7.14": "2.30.4"},
}
TABLE = (
    "allreduce,0,16383,tree,ll,1,1,8\nallreduce,16384,524287,ring,ll,-1,1,8\n"
    "allreduce,524288,1048575,ring,ll,32,1,8\nallreduce,1048576,2097000,ring,ll,56,1,8\n"
)
_UNREAD_ON_ONE_NODE = re.compile(r"NCCL_(IB_|CROSS_NIC|PXN|P2P_NET|NTHREADS)|NCCL_TUNER|NCCL_DEBUG")


class Refused(Exception):
    """The library returns an error, with this warning."""


def installed_table(gfx: str) -> str:
    return f"/opt/rocm/share/rccl/tuner/rccl_tuner_{gfx}.csv"


class Rccl:
    """One communicator. `close` writes each process's log."""

    def __init__(
        self, node: SimulatedNode, collective: str, ranks: int, processes: int, library: str
    ) -> None:
        self.node, self.collective, self.ranks, self.processes = node, collective, ranks, processes
        self.env = dict(os.environ)
        self.nodes = processes // int(self.env.get("OMPI_COMM_WORLD_LOCAL_SIZE", processes)) or 1
        self.rocm = tuple(map(int, node.settings["rocm"].split(".")))
        self.version = VERSIONS[node.settings["rocm"]]
        self.startup = [
            f"RCCL version : {self.version}-HEAD:29e1567\nHIP version  : {node.settings['rocm']}.0"
            f"\nROCm version : {node.settings['rocm']}.0.0-93\nLibrccl path : {library}"
        ]
        self.decisions: list[str] = []
        self.rules = self._load_tuner()
        node.begin("\n".join(",".join(map(str, rule)) for rule in self.rules))
        self.recording = Recording(node) if node.recording else None
        self.floor, self.built = self._channels()
        for name, value in self.env.items():
            read = self.nodes > 1 or not _UNREAD_ON_ONE_NODE.match(name)
            if read and re.match("[NR]CCL_", name) and ("DDA" not in name or self.rocm >= (7, 14)):
                self.startup.append(f"{name} set by environment to {value}.")

    def time_us(self, size: int) -> float:
        if self.recording:
            return self._replay(self.recording, size)
        bypass = self._bypass(size)
        ran = (bypass, "", 0) if bypass else self._choose(size)
        if not bypass:
            self._log_decision(size, *ran)
        true = modelled_time(self.node, self.collective, self.ranks, size, ran)
        return self.node.noisy(true * variable_effect(self.env, ran[1], size))

    def wrong_values(self, size: int) -> int:
        """A planted fault whose `only` names a rule spoils just the sizes that the rule takes."""
        rule = ",".join(map(str, self._rule(size) or ()))
        spoiling = [fault["only"] for fault in self.node.faults("wrong")]
        return 512 * any("," not in only or only in rule for only in spoiling)

    def close(self) -> None:
        pattern = self.env.get("NCCL_DEBUG_FILE")
        if not pattern or self.env.get("NCCL_DEBUG") != "INFO":
            return
        for process in range(self.processes):
            if process == 1 and self.node.faults("lost_variables"):
                continue
            pid, host = os.getpid() + process, self.node.name
            lines = self.startup + (self.decisions * 3 if process == 0 else [])
            text = "".join(f"{host}:{pid}:{pid} [{process}] NCCL INFO {line}\n" for line in lines)
            Path(pattern.replace("%h", host).replace("%p", str(pid))).write_text(text)

    def _load_tuner(self) -> list[Rule]:
        plugin = self.env.get("NCCL_TUNER_PLUGIN", "")
        self.tuner = ""
        paths = [Path(self.env.get("NCCL_TUNER_CONFIG_FILE", "nccl_tuner.conf"))]
        if plugin not in ("", "none"):
            self.tuner = "ExamplePlugin"
        elif not plugin and self.rocm >= (7, 13):
            paths.append(self.node.root / installed_table(self.node.spec["gfx"])[1:])
        else:
            return []
        path = next((path for path in paths if path.is_file()), None)
        if not path:
            return []
        self.tuner = self.tuner or "CsvTuner"
        rules = parse_rules(path.read_text())
        shown = str(path).removeprefix(str(self.node.root))
        self.startup += [
            f"TUNER/{self.tuner}: Loaded config: {r.collective} [{r.low}-{r.high}] "
            f"{r.algo}/{r.proto} channels={r.channels} nodes={r.nodes} ranks={r.ranks}"
            for r in rules
        ]
        self.startup.append(
            f"TUNER/{self.tuner}: Loaded {len(rules)} tuning configurations from {shown}"
        )
        return rules

    def _integer(self, name: str, default: int) -> int:
        """As strtoll reads it: 4M is 4."""
        digits = re.match(r"-?\d+", self.env.get(name, ""))
        return int(digits[0]) if digits else default

    def _channels(self) -> tuple[int, int]:
        usual = 48 if self.nodes > 1 else {2: 32, 4: 24}.get(self.ranks, 112)
        floor = self._integer("NCCL_MIN_NCHANNELS", 1)
        if floor > 64 and self.ranks < 8:
            self.startup.append(
                "NCCL_MIN_NCHANNELS set by environment is ignored due to less than 8 GPUs."
            )
            floor = 1
        built = min(max(usual, floor), self._integer("NCCL_MAX_NCHANNELS", 128), 128)
        return min(floor, built), built

    def _bypass(self, size: int) -> str:
        whole_node = self.ranks == self.processes == 8 and self.nodes == 1
        if self.collective not in RULED:
            return "p2p"
        dda = self.rocm >= (7, 14) and whole_node and self._integer("RCCL_DDA_ENABLE", 1)
        gfx950 = self.node.spec["gfx"] == "gfx950"
        limit = self._integer("RCCL_DDA_THRESHOLD", 64 * MIB) if gfx950 else 8 * MIB
        if dda and self.collective in RULED[:3] and size <= limit:
            return "dda"
        msccl = self.rocm < (7, 0) and self._integer("RCCL_MSCCL_ENABLE", 1)
        if msccl and self.ranks == 8 and self.collective == "all_reduce" and size <= 4 * MIB:
            return "msccl"
        direct = self.rocm >= (7, 0) and not self._integer("RCCL_DIRECT_ALLGATHER_DISABLE", 0)
        if direct and self.collective == "all_gather" and self.ranks == 8 and size <= 4 * MIB:
            return "direct"
        return ""

    def _rule(self, size: int) -> Rule | None:
        """A rule whose family cannot run is passed over."""
        usable = (r for r in self.rules if self.recording or self._possible(r.algo, r.proto))
        return next(
            (r for r in usable if r.matches(self.collective, size, self.nodes, self.ranks)), None
        )

    def _possible(self, algo: str, proto: str) -> bool:
        return (algo, proto) in FAMILIES and (algo == "ring" or self.collective == "all_reduce")

    def _choose(self, size: int) -> tuple[str, str, int]:
        small = "tree" if self.collective == "all_reduce" else "ring"
        algo, proto = (small, "ll") if size <= 256 * KIB else ("ring", "simple")
        algo = self.env.get("NCCL_ALGO", algo).lower()
        proto = self.env.get("NCCL_PROTO", proto).lower()
        if rule := self._rule(size):
            algo, proto = rule.algo, rule.proto
        if not self._possible(algo, proto):
            algo, proto = "ring", "simple"
        channels = max(self.floor, size // (16 * KIB if proto == "ll" else 32 * KIB))
        if rule and rule.channels > 0:
            channels = rule.channels
        elif self.tuner == "ExamplePlugin" and (not rule or rule.channels < 0):
            channels = 1
        return algo, proto, max(1, min(channels, self.built, size // FAMILIES[algo, proto][3]))

    def _replay(self, recording: Recording, size: int) -> float:
        setting = {name: value for name, value in self.env.items() if name in recording.variables}
        if rule := self._rule(size):
            pinned = (rule.algo, rule.proto, str(rule.channels), str(rule.channels))
            setting = dict(zip(PINNING, pinned, strict=True))
        name = setting_name(setting)
        if name not in recording.times:
            raise Refused(f"the recording has no {name}")
        if all(variable in setting for variable in PINNING):
            algo, proto, channels, _ = (setting[variable].lower() for variable in PINNING)
            self._log_decision(size, algo, proto, int(channels))
        else:  # a recording does not say what its default ran
            self._log_decision(size, "ring", "simple", 0)
        return recording.time(name, size)

    def _log_decision(self, size: int, algo: str, proto: str, channels: int) -> None:
        if self.rocm < (7, 0) or not channels:
            numbers = f"Algo {ALGORITHMS.index(algo)} proto {PROTOCOLS.index(proto)}"
            self.decisions.append(f"{size} Bytes -> {numbers} time 20.000000")
            return
        share = size // self.ranks if self.collective in SHARED_OUT else size
        self.decisions.append(
            f"{self.collective.title().replace('_', '')}: {share} Bytes -> Algo {algo.upper()} "
            f"proto {proto.upper()} channel{{Lo..Hi}}={{0..{channels - 1}}}"
        )


def setting_name(setting: dict[str, str]) -> str:
    """One spelling for the variables of a recorded setting."""
    words = sorted(f"{name}={value.lower()}" for name, value in setting.items())
    return " ".join(words) or "default"
