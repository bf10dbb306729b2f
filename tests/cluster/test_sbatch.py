"""The sbatch script's own logic. checks/slurm.py runs all of it on a real Slurm."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from commtune import cluster
from commtune.node.launch import Command
from commtune.programs.launcher import Launcher

SCRIPT = Path(cluster.__file__).with_name("sbatch.sh")
ROCR, HIP, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("ROCR", "HIP", "CUDA"))


@pytest.fixture
def job(tmp_path):
    """Run a one-node job, and give the sweep's arguments and variables."""
    show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)])); sys.exit(3)"
    programs = {"python": f"#!{sys.executable} -IS\n{show}\n", "squeue": '#!/bin/sh\necho "$END"\n'}
    for name, text in programs.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)

    def run(*arguments, **variables):
        env = {"PATH": f"{tmp_path}:{os.defpath}", "COMMTUNE_PYTHON": "python", **variables}
        env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
        done = subprocess.run(["bash", SCRIPT, *arguments], env=env, capture_output=True, text=True)
        assert done.returncode == 3, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    return run


def test_the_time_limit_is_what_the_job_has_left_and_the_users_comes_last(job):
    end = int(time.time()) + 3600
    words, _ = job("rccl", "--out", "a b", "--time-limit", "5m", END=str(end))
    assert words[3] == "--time-limit" and end - time.time() - 91 <= int(words[4][:-1]) <= 3510
    assert words[5:] == ["rccl", "--out", "a b", "--time-limit", "5m"]
    assert job("rccl", END="NONE")[0] == ["-m", "commtune", "sweep", "rccl"]


@pytest.mark.parametrize(
    ("given", "left"),
    [
        (dict.fromkeys([ROCR, HIP, CUDA], "4,5,6,7"), {ROCR: "4,5,6,7", HIP: "0,1,2,3"}),
        ({ROCR: "2"}, {ROCR: "2", HIP: "0"}),
        ({CUDA: "4,5"}, {CUDA: "4,5"}),
        ({}, {}),
    ],
)
def test_slurms_gpu_list_is_applied_once(job, given, left):
    _, env = job("rccl", SLURM_CPU_BIND="mask_cpu:0x1", SLURM_NTASKS_PER_NODE="1", **given)
    assert {name: env[name] for name in (ROCR, HIP, CUDA) if name in env} == left
    assert not {"SLURM_CPU_BIND", "SLURM_NTASKS_PER_NODE"} & set(env)


def test_no_rank_is_told_another_nodes_slurm_name():
    command = Command(("bench",), {"SLURMD_NODENAME": "one", "NCCL_PROTO": "LL"})
    argv = Launcher("srun", "srun").wrap(command, 2, ["one", "two"]).argv
    assert "NCCL_PROTO=LL" in argv and "SLURMD_NODENAME=one" not in argv


def test_the_printed_script_names_this_python(commtune):
    assert f"COMMTUNE_PYTHON:-{sys.executable}}}" in commtune("sbatch").stdout
