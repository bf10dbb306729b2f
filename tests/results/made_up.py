"""Made-up results, and a catalog reader written to the serving playbook's contract."""

import json
import re

from commtune.results.bundle import Bundle, Gate, Knobs, write_gate, write_knobs

REGIME = "VLLM_ROCM_QUICK_REDUCE_QUANTIZATION"
TUNER = "NCCL_TUNER_CONFIG_FILE"
RULES = "allreduce,0,16383,tree,ll,1,1,8\n"
RECORD = "28.5 us @ MI300X, gfx942, ROCm 7.2, node-1, graph replay, 2027-01-02"


def bundle(id, settings, **fields):
    members = [{"name": name, "value": value} for name, value in settings.items()]
    evidence = [{"record": RECORD, "gain": 0.22, "interval": [0.2, 0.24]}]
    usual = {"scope": id, "source": "measured", "when": "decode", "evidence": evidence}
    return Bundle(id=id, members=members, **usual | fields)


def rules(text=RULES, **fields):
    return bundle("rccl", {TUNER: "rccl-tuner.csv"}, files={"rccl-tuner.csv": text}, **fields)


def exact(**fields):
    return bundle("tp4-exact", {"AITER_CUSTOM_AR_MAX_SIZE": "2097151"}, scope="tp4", **fields)


def lossy(regime="INT4", **fields):
    return bundle("tp4-lossy", {REGIME: regime}, scope="tp4", numerics=True, **fields)


def write_run(folder, *bundles, day=2, **fields):
    usual = {
        "source": "measured",
        "date": f"2027-01-{day:02d}T00:00:00+00:00",
        "scopes": sorted({entry.scope for entry in bundles}),
        "knobs": [{"name": REGIME, "numerics": True}, {"name": TUNER}],
    }
    write_knobs(folder, Knobs(bundles=list(bundles), **usual | fields))
    return folder


def gated(run, entry, verdict):
    write_gate(run, entry, Gate(verdict=verdict, reason="TPOT at 32 requests"))
    return run


class Reader:
    SEEN = ("VLLM_", "SGLANG_", "AITER_", "ROCM_", "HSA_", "HIP_", "GPU_", "NCCL_", "RCCL_")

    def __init__(self, path):
        try:
            document = json.loads(path.read_text())
        except (OSError, ValueError):
            document = {}
        self.knobs = {knob["name"]: knob for knob in document.get("knobs") or []}
        self.bundles = document.get("bundles") or []

    def ids(self, framework="vllm"):
        return [b["id"] for b in self.bundles if framework in (b.get("frameworks") or [framework])]

    def bundle(self, id):
        assert re.fullmatch(r"[A-Za-z0-9][\w.-]*", id)
        return next(entry for entry in self.bundles if entry["id"] == id.lower())

    def needs_accuracy_check(self, name):
        return bool(self.knobs.get(name, {}).get("numerics"))

    def counts(self, id, live):
        """`live` holds a server's variables and flags, True for a bare flag."""
        seen = {k: v for k, v in live.items() if k.startswith(("-", *self.SEEN))}
        return all(
            m["name"] in seen and ("value" not in m or self._equal(m["value"], seen[m["name"]]))
            for m in self.bundle(id)["members"]
        )

    @staticmethod
    def _equal(wanted, found):
        if wanted is True or found is True:
            return wanted is found
        try:
            return json.loads(wanted) == json.loads(found)
        except ValueError:
            return wanted.strip() == found.strip()
