from fnmatch import fnmatch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from commtune.config.gpus import gpu_names, gpu_spec
from commtune.errors import InputError
from commtune.node import kfd, system
from commtune.node.discover import BUSY_FILES, SYSTEM_FILES, busy_gpus, describe
from commtune.node.here import this_machine
from commtune.node.nvidia import busy_nvidia, describe_nvidia
from commtune.simulate.sysfs import system_files

HEALTHY = system_files("mi300x")
GPU0 = f"{kfd.DRM}/renderD128/device"


def problems(files, environ=None):
    return [concern.problem for concern in describe(files, environ or {}).warnings]


def edited(path, old, new):
    assert old in HEALTHY[path]
    return {**HEALTHY, path: HEALTHY[path].replace(old, new)}


@pytest.mark.parametrize(
    ("name", "gfx", "cus", "gib", "ceiling"),
    [
        ("MI300X", "gfx942", 304, 192, 448),
        ("MI325X", "gfx942", 304, 256, 448),
        ("MI350X", "gfx950", 256, 288, 537.6),
        ("MI355X", "gfx950", 256, 288, 537.6),
    ],
)
def test_a_healthy_node_matches_its_spec(name, gfx, cus, gib, ceiling):
    machine = describe(system_files(name), {})
    found = {(gpu.name, gpu.gfx, gpu.cus, round(gpu.memory / 2**30)) for gpu in machine.gpus}
    assert found == {(name, gfx, cus, gib)}
    assert (len(machine.links), machine.full_mesh, machine.warnings) == (28, True, ())
    assert machine.spec.ceiling_gbs(8) == pytest.approx(ceiling)


def test_every_fact_of_a_spec_has_a_source():
    for spec in map(gpu_spec, gpu_names()):
        facts = set(type(spec).model_fields) - {"name", "sources", "references"}
        assert all(spec.source_of(fact) for fact in facts)


def test_an_unknown_gpu_gets_the_nearest_name():
    with pytest.raises(InputError, match="did you mean mi355x"):
        gpu_spec("mi355")


def test_the_globs_cover_every_simulated_file():
    for path in system_files("mi300x", busy=[0]):
        assert any(fnmatch(path, pattern) for pattern in SYSTEM_FILES + BUSY_FILES), path


@pytest.mark.parametrize(
    ("files", "fault"),
    [
        (system_files("mi300x", partitioned=True), "GPUs 0-63: partitioned (CPX)"),
        (system_files("mi300x", pcie_only=True), "PCIe only"),
        (system_files("mi300x", links_down=[(2, 5)]), "1 of 28 pairs use PCIe (2-5)"),
        (system_files("mi300x", gpus=7), "found 7 GPUs"),
        (edited(f"{kfd.NODES}/5/properties", "simd_count 1216", "simd_count 1200"), "GPU 3: 300"),
        (edited(f"{kfd.NODES}/2/mem_banks/0/properties", "bytes 206", "bytes 180"), "168 GiB"),
        (edited(f"{GPU0}/current_memory_partition", "NPS1", "NPS4"), "partitioned (NPS4)"),
    ],
)
def test_each_fault_is_named_once(files, fault):
    (found,) = describe(files, {}).faults
    assert fault in found.problem


@pytest.mark.parametrize(
    ("files", "environ", "fix"),
    [
        ({system.NUMA_BALANCING: "1\n"}, {}, "kernel.numa_balancing=0"),
        ({system.CMDLINE: "ro quiet\n"}, {}, "iommu=pt"),
        ({system.DEEP_IDLE_OFF: "0\n"}, {}, "idle-set"),
        ({system.GOVERNOR: "powersave\n"}, {}, "-g performance"),
        ({system.MOUNTS: "shm /dev/shm tmpfs rw,size=65536k 0 0\n"}, {}, "--ipc=host"),
        ({f"{GPU0}/power_dpm_force_performance_level": "low\n"}, {}, "--setperflevel"),
        (
            {
                f"{GPU0}/hwmon/hwmon3/power1_cap{end}": text
                for end, text in [("", "5"), ("_default", "7")]
            },
            {},
            "--resetpoweroverdrive",
        ),
        (edited(f"{kfd.NODES}/2/properties", "fw_version 177", "fw_version 9"), {}, "SCRATCH"),
        ({}, {"HIP_LAUNCH_BLOCKING": "1"}, "unset HIP_LAUNCH_BLOCKING"),
    ],
)
def test_a_spoiling_setting_comes_with_its_fix_and_is_no_fault(files, environ, fix):
    (concern,) = describe({**HEALTHY, **files}, environ).warnings
    assert fix in concern.fix and not concern.fault


UUIDS = [gpu.uuid for gpu in describe(HEALTHY, {}).gpus]


@pytest.mark.parametrize(
    ("rocr", "hip", "cuda", "expected"),
    [
        ("4,5,6,7", "3,0", None, [7, 4]),
        (None, "", "1,2", [1, 2]),
        (None, "3", "1,2", [3]),
        ("", None, None, []),
        (f"{UUIDS[6].upper()}, 1", None, None, [6, 1]),
        ("0,1,1,2", None, None, [0, 1]),
        (None, "0,1,1,2", None, [0, 1, 2]),
        (None, "0,9,2", None, [0]),
        (None, "0, 1", None, [0]),
        ("4,5", "4,5", None, []),  # what Slurm and a job script can set between them
    ],
)
def test_filters_apply_as_in_the_runtime(rocr, hip, cuda, expected):
    values = {"ROCR": rocr, "HIP": hip, "CUDA": cuda}
    environ = {f"{key}_VISIBLE_DEVICES": text for key, text in values.items() if text is not None}
    machine = describe(HEALTHY, environ)
    assert [UUIDS.index(gpu.uuid) for gpu in machine.gpus] == expected
    assert machine.warnings and not machine.faults


@given(st.permutations(range(8)))
def test_a_dead_link_follows_its_gpus_through_a_filter(order):
    environ = {"ROCR_VISIBLE_DEVICES": ",".join(map(str, order))}
    machine = describe(system_files("mi355x", links_down=[(2, 5)]), environ)
    (link,) = [link for link in machine.links if link.kind == "pcie"]
    assert {order[link.a], order[link.b]} == {2, 5}


def test_gpus_that_a_container_hides_are_not_missing():
    files = {path: text for path, text in HEALTHY.items() if "/nodes/9/" not in path}
    assert problems(files) == ["1 more GPUs are hidden by the container or the job's allocation"]


def test_only_visible_gpus_can_be_busy_and_an_idle_server_counts():
    files = system_files("mi300x", busy=[5])
    assert busy_gpus(HEALTHY, describe(HEALTHY, {})) == []
    assert busy_gpus(files, describe(files, {"HIP_VISIBLE_DEVICES": "0,1"})) == []
    machine = describe(files, {"HIP_VISIBLE_DEVICES": "4,5"})
    assert busy_gpus(files, machine) == ["GPU 1: host process 4242 holds 172.8 GiB"]
    unlisted = {path: text for path, text in files.items() if kfd.PROCESSES not in path}
    assert busy_gpus(unlisted, machine) == ["GPU 1: 173.1 GiB of memory is in use"]


def test_the_live_node_is_read_from_files(tmp_path, monkeypatch):
    monkeypatch.setattr("os.environ", {"PATH": str(tmp_path)})
    for path, text in system_files("mi325x", busy=[1]).items():
        (tmp_path / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path[1:]).write_text(text)
    machine = this_machine(tmp_path)
    assert [gpu.name for gpu in machine.gpus] == ["MI325X"] * 8
    assert "/dev/kfd" in machine.warnings[0].problem
    assert machine.warnings[-1].problem.startswith("GPU 1: host process")


def test_nvidia():
    listing = "GPU-12ab, NVIDIA H100 80GB HBM3, 9.0, 81559, 00000000:00:06.0, 580.178.04\n"
    machine = describe_nvidia(listing, {})
    (gpu,) = machine.gpus
    assert (gpu.name, gpu.gfx, gpu.bdf) == ("H100 80GB HBM3", "sm_90", "0000:00:06.0")
    assert busy_nvidia("GPU-12ab, 0, 1\n", machine) == []
    assert busy_nvidia("GPU-12ab, 4096, [N/A]\n", machine) == ["GPU 0: 4 GiB of memory is in use"]
    assert describe_nvidia(listing, {"CUDA_VISIBLE_DEVICES": ""}).gpus == ()
    assert describe_nvidia("NVIDIA-SMI has failed", {}).gpus == ()
