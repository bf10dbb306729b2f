"""GPUs and links from what rocminfo, amd-smi and rocm-smi print. Indentation is never relied on."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from commtune.errors import InputError
from commtune.node.kfd import PARTITION_MODES, number
from commtune.node.machine import Gpu, Link, Machine, gpu_name
from commtune.units import GIB, KIB, MIB

MAX_GPUS = 256

# What the tools call each fact, in lower case and with underscores for spaces. The first wins.
_KEYS = {
    "name": ("marketing_name", "market_name", "card_series", "device_name"),
    "gfx": ("target_graphics_version", "gfx_version", "name"),
    "cus": ("compute_unit", "num_compute_units"),
    "device_id": ("chip_id", "device_id", "card_model"),
    "bdf": ("bdf", "gpu_bdf", "pci_bus"),
    "memory": ("vram_total_memory_(b)", "vram_size", "total_vram", "size"),
    "partition": ("compute_partition", "accelerator_partition", "accelerator_type"),
    "memory_partition": ("memory_partition",),
    "numa_node": ("(topology)_numa_node", "numa_node"),
}
_UNITS = {"": 1, "KB": KIB, "MB": MIB, "GB": GIB}
_BDF = r"[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]"
_GPU_LABEL = re.compile(rf"GPU(\d{{1,3}})|{_BDF}", re.IGNORECASE)
_PAIR = re.compile(r"Link type between DRM devices (\d{1,3}) and (\d{1,3})\b")
_AGENT_ORDER = ("Name", "Marketing Name", "Device Type", "Compute Unit")
_KINDS = ("XGMI", "PCIE")


class _Inventory:
    """Facts by GPU number, as they turn up. Output of several commands adds up."""

    def __init__(self) -> None:
        self.facts: dict[int, dict[str, str]] = defaultdict(dict)
        self.kinds: dict[tuple[int, int], str] = {}

    def add(self, gpu: int, key: str = "", value: object = "") -> None:
        facts, text = self.facts[gpu], str(value).strip()
        if len(self.facts) > MAX_GPUS:
            raise InputError(f"more than the limit of {MAX_GPUS} GPUs")
        if text.upper() not in ("", "N/A", "NONE"):
            facts.setdefault("_".join(key.lower().split()), text)

    def link(self, a: int, b: int, kind: object) -> None:
        self.add(a)
        self.add(b)
        pair = (min(a, b), max(a, b))
        # A pair that is PCIe one way does not count as xGMI.
        if a != b and str(kind).upper() in _KINDS and self.kinds.get(pair) != "PCIE":
            self.kinds[pair] = str(kind).upper()

    def machine(self) -> Machine:
        position = {gpu: index for index, gpu in enumerate(sorted(self.facts))}
        links = sorted(
            Link(position[a], position[b], "xgmi" if kind == "XGMI" else "pcie")
            for (a, b), kind in self.kinds.items()
        )
        return Machine(
            gpus=tuple(_gpu(self.facts[gpu]) for gpu in position),
            xgmi=any(link.kind == "xgmi" for link in links) if links else None,
            links=tuple(links),
        )


def read_tool_text(text: str) -> Machine:
    lines = [line.strip() for line in text.splitlines() if line.strip() and len(line) < 20_000]
    found = _Inventory()
    _smi_csv(lines, found)
    _smi_fields(lines, found)
    _smi_summaries(lines, found)
    _link_table(lines, found)
    agents = list(_rocminfo_gpus(lines))
    if agents and len(agents) != len(found.facts):
        found = _Inventory()
    # The tools number GPUs differently, so rocminfo adds only what every GPU has in common.
    numbers = sorted(found.facts)
    if numbers and agents:
        agents = [dict(set.intersection(*(set(agent.items()) for agent in agents)))] * len(agents)
    for gpu, agent in zip(numbers or range(len(agents)), agents, strict=False):
        found.add(gpu)
        for key, value in agent.items():
            found.add(gpu, key, value)
    return found.machine()


def read_tool_json(document: Any) -> Machine:
    found = _Inventory()
    if isinstance(document, dict):
        for key, entry in document.items():
            if card := re.fullmatch(r"card(\d{1,3})", key, re.ASCII):
                _json_facts(int(card[1]), entry, found)
            elif key == "system" and isinstance(entry, dict):
                for name, kind in entry.items():
                    if pair := _PAIR.search(name):
                        found.link(int(pair[1]), int(pair[2]), kind)
        document = document.get("gpu_data", [document])
    for entry in _numbered(document):
        _json_facts(entry["gpu"], entry, found)
        for link in _numbered(entry.get("links")):
            found.link(entry["gpu"], link["gpu"], link.get("link_type"))
    return found.machine()


def _numbered(entries: Any) -> list[dict[str, Any]]:
    listed = entries if isinstance(entries, list) else []
    return [entry for entry in listed if isinstance(entry, dict) and type(entry.get("gpu")) is int]


def _json_facts(gpu: int, entry: Any, found: _Inventory) -> None:
    found.add(gpu)
    for key, value in entry.items() if isinstance(entry, dict) else ():
        if isinstance(value, dict) and "value" in value:
            found.add(gpu, key, f"{value['value']} {value.get('unit', '')}")
        elif isinstance(value, dict):
            _json_facts(gpu, value, found)
        elif not isinstance(value, list):
            found.add(gpu, key, value)


def _rocminfo_gpus(lines: list[str]) -> Iterator[dict[str, str]]:
    """An agent ends at a heading or, in a fragment, where its keys start over."""
    agents: list[dict[str, str]] = [{}]
    for line in lines:
        key, _, value = (part.strip() for part in line.partition(":"))
        if key == "Name" and value.startswith("amdgcn"):  # an instruction set, not an agent
            key = "ISA"
        not_before = _AGENT_ORDER[_AGENT_ORDER.index(key) :] if key in _AGENT_ORDER else ()
        if re.fullmatch(r"Agent \d+", line) or agents[-1].keys() & not_before:
            agents.append({})
        agents[-1].setdefault(key, value)
    for agent in agents:
        gfx = re.search(r"gfx[0-9a-f]+", f"{agent.get('Name')} {agent.get('ISA')}")
        named = re.match("(AMD )?(Instinct|Radeon)", agent.get("Marketing Name", ""))
        if agent.get("Device Type", "GPU" if gfx or named else "") == "GPU":
            if "GLOBAL" not in agent.get("Segment", ""):  # the first pool is not its memory
                agent.pop("Size", None)
            yield {**agent, "Name": gfx[0] if gfx else ""}


def _smi_fields(lines: list[str], found: _Inventory) -> None:
    """amd-smi's `GPU: 0` blocks, and rocm-smi's `GPU[0] : key: value` lines."""
    block = None
    for line in lines:
        if heading := re.fullmatch(r"GPU: ?(\d{1,3})", line, re.ASCII):
            block = int(heading[1])
            found.add(block)
        elif field := re.match(r"GPU\[(\d{1,3})\]\s*:([^:]*):(.*)", line, re.ASCII):
            found.add(int(field[1]), field[2], field[3])
        elif block is not None and (field := re.match(r"([A-Z_]+):(.*)", line)):
            found.add(block, field[1], field[2])


def _smi_summaries(lines: list[str], found: _Inventory) -> None:
    """The tables that each tool prints when run without arguments."""
    for above, line in zip(["", *lines], lines, strict=False):
        first = re.match(rf"\| ({_BDF}) ([^|]*)\|", above)
        second = re.match(r"\| +(\d{1,3}) ", line, re.ASCII)
        concise = re.match(r"(\d{1,3})\s+(?:\d+\s+|\[)(0x[0-9a-f]{4})\b", line, re.ASCII)
        if first and second:
            gpu = int(second[1])
            found.add(gpu, "bdf", first[1])
            found.add(gpu, "market_name", first[2])
            if memory := re.search(r"/(\d{1,9} MB)", line):
                found.add(gpu, "size", memory[1])
        elif concise:
            gpu = int(concise[1])
            found.add(gpu, "device_id", concise[2])
        else:
            continue
        for key, pattern in ("compute_partition", r"\b[SDTQC]PX\b"), ("memory_partition", r"NPS\d"):
            if mode := re.search(pattern, line):
                found.add(gpu, key, mode[0])


def _smi_csv(lines: list[str], found: _Inventory) -> None:
    if not (lines and re.match(r"(gpu|device),", lines[0], re.IGNORECASE)):
        return
    names, *rows = csv.reader(lines)
    for row in rows:
        if (gpu := number(row[0].removeprefix("card"))) is not None:
            for key, value in zip(names, row, strict=False):
                found.add(gpu, key, value)


def _link_table(lines: list[str], found: _Inventory) -> None:
    """A square table headed by GPU0, GPU1... or by PCI addresses, whose cells name link types."""
    columns: dict[str, int] = {}
    for line in lines:
        label, *cells = line.split()
        if not _GPU_LABEL.fullmatch(label):
            continue
        if all(map(_GPU_LABEL.fullmatch, cells)):
            columns = {}
            for index, name in enumerate([label, *cells]):
                stated = number(name[3:])
                columns[name] = index if stated is None else stated
                found.add(columns[name], "bdf", name if stated is None else "")
        elif label in columns:
            for other, kind in zip(columns.values(), cells, strict=False):
                found.link(columns[label], other, kind)


def _gpu(facts: Mapping[str, str]) -> Gpu:
    def fact(name: str, pattern: str = r".+") -> str | None:
        matches = (re.search(pattern, facts.get(key, ""), re.ASCII) for key in _KEYS[name])
        return next((match[0] for match in matches if match), None)

    device = fact("device_id", r"0x[0-9a-fA-F]{4}\b")
    device_id = int(device, 16) if device else None
    size = fact("memory") or ""
    amount = re.match(r"(\d{1,15})(?:\(0x\w+\))? ?([KMG]B|$)", size, re.ASCII)
    # amd-smi's CSV gives megabytes without saying so.
    unit = amount[2] if amount and (amount[2] or int(amount[1]) > GIB // 4) else "MB"
    return Gpu(
        name=gpu_name(fact("name"), device_id),
        gfx=fact("gfx", r"gfx[0-9a-f]+"),
        cus=number(fact("cus")) or None,
        memory=int(amount[1]) * _UNITS[unit] if amount else None,
        bdf=(fact("bdf") or "").lower() or None,
        device_id=device_id,
        numa_node=number(fact("numa_node")),
        partition=fact("partition", "|".join(PARTITION_MODES.values())),
        memory_partition=fact("memory_partition", r"NPS\d"),
    )
