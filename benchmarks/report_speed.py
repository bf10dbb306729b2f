"""The report of a large rack: python benchmarks/report_speed.py RUN [NODES]

RUN is a `new-node` run of one node. Its findings are copied for each node, charts included, as if
no two nodes were alike.
"""

import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from commtune.results.findings import Findings, NodeVerdict
from commtune.results.report.run import read_run


def main(source: Path, count: int) -> None:
    run, names = read_run(source), [f"node-{index}" for index in range(count)]
    findings = Findings(verdicts=run.findings.verdicts)
    for kind in ("charts", "matrices", "tables", "figures"):
        items = getattr(run.findings, kind)
        setattr(findings, kind, [i.model_copy(update={"node": n}) for n in names for i in items])
    run.summary.nodes = [NodeVerdict(name=name) for name in names]
    run.summary.provenance = dict.fromkeys(names, next(iter(run.summary.provenance.values())))
    with tempfile.TemporaryDirectory() as name:
        rack = Path(name)
        shutil.copy(source / "knobs.json", rack)
        (rack / "summary.json").write_text(run.summary.model_dump_json())
        (rack / "findings.json").write_text(findings.model_dump_json())
        for label, runs in (("One node", [source]), ("Rack", [rack]), ("Two racks", [rack] * 2)):
            start, page = time.monotonic(), rack / "page.html"
            words = [sys.executable, "-m", "commtune", "report", *runs, "--out", page]
            subprocess.run(words, check=True, capture_output=True)
            print(f"{label}: {time.monotonic() - start:.1f} s, {page.stat().st_size / 1e6:.1f} MB")


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]) if sys.argv[2:] else 64)
