"""Compare `commtune parse` and `commtune node --from` with tables of expected values.

Usage: python checks/published_outputs.py DATA [parse] [node]
DATA holds perf-expected.tsv, node-expected.tsv and the published files that they name.
"""

import csv
import json
import subprocess
import sys
from pathlib import Path


def commtune(*args):
    command = [sys.executable, "-m", "commtune", *map(str, args), "--json"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, text=True).stdout)


def parse(path):
    result = commtune("parse", path)
    first, last = (result["rows"][i] if result["rows"] else {} for i in (0, -1))
    return {
        **result,
        "rows": len(result["rows"]),
        **{f"first_{key}": first.get(key) for key in ("bytes", "time_us")},
        **{f"last_{key}": last.get(key) for key in ("bytes", "time_us", "busbw")},
    }


def node(path):
    result = commtune("node", "--from", path)
    kinds = {(gpu["gfx"], gpu["cus"]) for gpu in result["gpus"]} or {(None, None)}
    gfx, cus = kinds.pop() if len(kinds) == 1 else ("mixed", "mixed")
    xgmi = {True: "yes", False: "no", None: "unknown"}[result["xgmi"]]
    return {"gpus": len(result["gpus"]) or None, "gfx": gfx, "cus": cus, "xgmi": xgmi}


def agrees(found, expected):
    if isinstance(found, (int, float)):
        return bool(expected) and found == float(expected)
    return (found or "") == (expected or "")


def check(data, table, read):
    with (data / table).open(newline="") as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    bad = 0
    for row in rows:
        name = row.pop("file")
        found = read(data / name)
        differences = {
            key: (found[key], row[key]) for key in row if not agrees(found[key], row[key])
        }
        if differences:
            bad += 1
            print(f"{name}: (found, expected) {differences}")
    print(f"{table}: {len(rows) - bad} of {len(rows)} files agree")
    return bad


if __name__ == "__main__":
    checks = {"parse": ("perf-expected.tsv", parse), "node": ("node-expected.tsv", node)}
    failures = [check(Path(sys.argv[1]), *checks[name]) for name in sys.argv[2:] or checks]
    sys.exit(any(failures))
