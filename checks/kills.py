"""Kill sweeps at random moments, resume each, and check that nothing is lost or left running.

    python checks/kills.py [KILLS] [SEED]

Nodes are simulated; the processes are real. Every tenth sweep runs on two nodes under Ray.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support import Family, eventually, journal_of, sets, summary_of

SETTINGS = {"sizes": "16K..8M", "knobs": "RCCL_THREADS_PER_BLOCK", "also_check": "all_gather"}
WAYS = (
    "SIGINT",
    "SIGTERM",
    "SIGTERM to every process",
    "SIGKILL",
    "SIGKILL to its group",
    "SIGKILL to an agent",
    "SIGKILL to a worker",
)


def strike(driver, family, way, chance):
    """False if there was no such process at this moment."""
    if way in ("SIGINT", "SIGKILL to its group"):
        os.killpg(driver.pid, getattr(signal, way.split()[0]))
    elif "every" in way:  # as Slurm does; the last to hear is the driver
        for process in sorted(family.alive(), key=lambda process: -process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()
    elif " " not in way:
        driver.send_signal(getattr(signal, way))
    elif victims := family.alive("node/agent.py" if "agent" in way else "ray::Worker"):
        try:
            chance.choice(victims).kill()
        except psutil.NoSuchProcess:
            return False
    else:
        return False
    return True


def check_results(run):
    """Whatever is there is whole."""
    for name in ("knobs.json", "summary.json", "run.json"):
        if (run / name).exists():
            json.loads((run / name).read_text())
    for record in journal_of(run):
        assert list((run / "launches" / str(record["launch"])).rglob("output.txt*")), record[
            "launch"
        ]
        assert record["status"] in ("ok", "disturbed"), f"a kill was blamed on a setting: {record}"


def sweep_until_done(run, nodes, chance, kills, wanted):
    family = Family()
    options = ["--simulate", f"mi355x:{nodes}", "--out", run, "--seed", str(chance.randrange(1000))]
    command = [sys.executable, "-m", "commtune", "sweep", "rccl", *options, *sets(SETTINGS)]
    while True:
        before = journal_of(run)
        driver = subprocess.Popen(
            command,
            env={**os.environ, **family.env},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        # Some come during start-up, and most a few launches in.
        if chance.random() < 0.7:
            target = len(before) + chance.randint(1, 4)
            eventually(lambda: len(journal_of(run)) >= target or driver.poll() is not None, 300)  # noqa: B023
        time.sleep(chance.uniform(0.1, 0.6 * nodes**2))
        way = chance.choice(WAYS[:-1] + WAYS[-1:] * 6 * (nodes - 1))
        struck = (
            kills.total() < wanted and driver.poll() is None and strike(driver, family, way, chance)
        )
        kills[way] += struck
        errors = driver.communicate(timeout=300)[1]
        eventually(lambda: not family.alive(), 30)
        assert "Traceback" not in errors, f"after {way}:\n{errors}"
        assert journal_of(run)[: len(before)] == before, f"{way} lost a launch"
        check_results(run)
        if not struck:
            assert driver.returncode == 0 and summary_of(run)["status"] == "complete", errors
            break
    asked = Counter(
        (r["node"], r["key"], json.dumps(r["asked"]))
        for r in journal_of(run)
        if r["status"] == "ok"
    )
    assert max(asked.values()) == 1, "a finished launch was repeated"
    assert json.loads((run / "knobs.json").read_text())["bundles"]


def main(wanted=200, seed=0):
    chance, kills, sweeps = random.Random(seed), Counter(), 0
    while kills.total() < wanted:
        with tempfile.TemporaryDirectory() as folder:
            sweep_until_done(Path(folder, "run"), 1 + (sweeps % 10 == 1), chance, kills, wanted)
        sweeps += 1
    print(f"{kills.total()} kills in {sweeps} sweeps lost nothing and left nothing: {dict(kills)}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
