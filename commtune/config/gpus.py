"""The spec table: what each GPU should be, and what others have measured on it."""

from functools import cache
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict

from commtune.config.yamlfile import read_yaml
from commtune.errors import InputError, nearest
from commtune.files import DATA

_DeviceId = Annotated[int, BeforeValidator(lambda text: int(str(text), 0))]


class _Entry(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class Reference(_Entry):
    """A published measurement or pass mark, in GB/s."""

    value: float
    what: str
    source: str


class GpuSpec(_Entry):
    name: str
    gfx: str
    device_ids: tuple[_DeviceId, ...]
    xcds: int
    cus: int
    memory_gib: int
    hbm_gbs: float
    links: int
    link_gbs: float  # one way
    scratch_firmware: int  # below it, RCCL needs HSA_NO_SCRATCH_RECLAIM=1
    all_reduce_pass_gbs: float
    sources: dict[str, str]  # by a comma-separated list of fields
    references: dict[str, Reference]

    def ceiling_gbs(self, ranks: int) -> float:
        """The bus bandwidth that the links allow: each pair of GPUs has one."""
        return (ranks - 1) * self.link_gbs

    def source_of(self, field: str) -> str:
        return next(source for key, source in self.sources.items() if field in key.split(", "))


class OtherGpu(_Entry):
    name: str
    device_ids: tuple[_DeviceId, ...] = ()
    cus: int | None = None
    hbm_gbs: float | None = None
    source: str

    def source_of(self, field: str) -> str:
        return self.source


class _Table(_Entry):
    gpus: dict[str, GpuSpec]
    architectures: dict[str, str]
    others: list[OtherGpu]


@cache
def _table() -> _Table:
    return _Table.model_validate(read_yaml(DATA / "knobs" / "gpus.yaml"))


def gpu_names() -> list[str]:
    """Every name that `gpu_spec` takes."""
    return [*_table().gpus, *_table().architectures]


def gpu_spec(name: str) -> GpuSpec:
    """The spec of `mi300x`, `MI355X`, `gfx942` and so on."""
    key = name.strip().lower()
    spec = _table().gpus.get(_table().architectures.get(key, key))
    if spec is None:
        raise InputError(f"unknown GPU {name!r}; {nearest(name, gpu_names())}")
    return spec


def identify(name: str = "", device_id: int | None = None) -> GpuSpec | OtherGpu | None:
    """The entry with this PCI device id, else the one that a marketing name contains."""
    entries: list[GpuSpec | OtherGpu] = [*_table().gpus.values(), *_table().others]
    by_id = [entry for entry in entries if device_id in entry.device_ids]
    by_name = [entry for entry in entries if entry.name.lower() in name.lower()]
    return next(iter(by_id + by_name), None)
