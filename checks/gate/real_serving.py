"""`commtune gate` against real programs on loopback: python checks/gate/real_serving.py [CASE...]

The server is llama.cpp with distilgpt2 on one CPU core. The clients are vLLM's and SGLang's own,
and the real lm-eval runs a local task. The bundles are planted: llama.cpp settings with a known
effect. It installs about 5 GB into .cache/gate, with pip and micromamba.
"""

import hashlib
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

from commtune.results.bundle import Bundle, Knobs, Member, read_knobs, write_knobs

HERE = Path(__file__).resolve().parent
CACHE = HERE.parents[1] / ".cache" / "gate"
ENGINES = ["vllm==0.36.0", "sglang==1.0.1", "xgrammar==0.2.9", "triton==3.9.0"]
LLAMA = "llama.cpp=9222=cpu*"
WORDS = ["apple", "river", "stone", "cloud", "tiger", "piano", "glass", "horse", "bread", "chair"]


@dataclass
class Case:
    settings: dict[str, str]
    verdict: str
    reason: str
    lossy: bool = False
    client: str = "vllm"
    before: list[str] = field(default_factory=list)  # what the server is started through
    flags: list[str] = field(default_factory=list)


CASES = {
    "never-live": Case(
        {"LLAMA_ARG_UBATCH": "512"},
        "fail",
        "never live",
        before=["sh", "-c", 'export LLAMA_ARG_UBATCH=64; exec "$@"', "launch-script"],
    ),
    "inaccurate": Case({"--repeat-penalty": "1.5"}, "fail", "beyond the margin", lossy=True),
    "slow": Case({"--ubatch-size": "1"}, "fail", "at 4:48:8 changed by"),
    "good": Case(
        {"--ubatch-size": "512", "LLAMA_ARG_CACHE_TYPE_K": "q8_0"},
        "pass",
        "within the margin",
        lossy=True,
        client="sglang",
        flags=["--ubatch-size", "1"],
    ),
}


def install() -> None:
    pins = (HERE / "requirements.txt").read_text() + str([ENGINES, LLAMA])
    stamp = CACHE / f"installed-{hashlib.sha256(pins.encode()).hexdigest()[:12]}"
    if stamp.exists():
        return
    python = CACHE / "venv" / "bin" / "python"
    pip = [python, "-m", "pip", "install", "-q"]
    conda = ["micromamba", "create", "-qy", "-r", CACHE / "mamba", "-p", CACHE / "llama"]
    for step in (
        [sys.executable, "-m", "venv", "--clear", CACHE / "venv"],
        [*pip, "-r", HERE / "requirements.txt"],
        [*pip, "--no-deps", *ENGINES],
        [*conda, "--override-channels", "-c", "conda-forge", LLAMA],
        [python, HERE / "make_model.py", CACHE / "model"],
    ):
        subprocess.run(step, check=True)
    stamp.touch()


def write_task(folder: Path) -> None:
    """Go on with a cycle of four words, which even this model can do."""
    cycles = [random.Random(seed).sample(WORDS, 4) for seed in range(120)]
    rows = [{"text": " ".join(cycle * 3 + cycle[:2]), "next": cycle[2]} for cycle in cycles]
    (folder / "questions.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    steps = [{"function": "remove_whitespace"}, {"function": "take_first"}]
    task = {
        "task": "next_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "questions.jsonl")}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "text",
        "doc_to_target": "next",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 1, "do_sample": False},
        "filter_list": [{"name": "word", "filter": steps}],
        "metric_list": [{"metric": "exact_match"}],
    }
    (folder / "next_word.yaml").write_text(json.dumps(task))


def check(name: str, case: Case, folder: Path) -> bool:
    run, model = folder / name, CACHE / "model"
    members = [Member(name=key, value=value) for key, value in case.settings.items()]
    bundle = Bundle(
        id=name,
        members=members,
        source="measured",  # so that only its gate can keep it out of the playbook
        numerics=case.lossy,
        applies_to={"min_tokens": 4},
    )
    write_knobs(run, Knobs(bundles=[bundle]))
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = os.environ | {
        "PATH": f"{CACHE}/venv/bin:{os.environ['PATH']}",
        "HF_HOME": str(folder / "hf"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
        "OPENBLAS_NUM_THREADS": "1",
    }
    commtune = [sys.executable, "-m", "commtune"]
    options = {
        "--bundle": name,
        "--at": "4:48:8",
        "--waves": 2,
        "--repeats": 12,  # a shared CPU is noisy
        "--client": case.client,
        "--tokenizer": model,
        "--bench-args": "--header Connection=close",  # llama.cpp drops connections after a stream
        "--task": "next_word",
        "--margin": 0.08,
        "--lm-eval-args": f"--include_path {folder}",
        "--lock": folder / "lock",
    }
    serve = [CACHE / "llama" / "bin" / "llama-server", "-m", model / "model.gguf", "-a", "tiny"]
    serve += ["--host", "127.0.0.1", "--port", port, "-t", 1, "-np", 4, "-c", 2048, *case.flags]
    words = ["gate", run, *(word for pair in options.items() for word in pair), "--"]
    start = time.monotonic()
    gated = subprocess.run([*commtune, *map(str, [*words, *case.before, *serve])], env=env)
    merge = [*commtune, "playbook", run, folder / f"{name}.json", "--bundle", name]
    merged = subprocess.run(merge, capture_output=True)

    gate, passes = read_knobs(run).bundle(name).gate, case.verdict == "pass"
    with socket.socket() as client:
        stopped = client.connect_ex(("127.0.0.1", port)) != 0
    right = (
        gate is not None
        and (gate.verdict, case.reason in gate.reason) == (case.verdict, True)
        and (gated.returncode, merged.returncode) == ((0, 0) if passes else (1, 2))
        and stopped
    )
    print(f"== {name}: {'as planted' if right else 'WRONG'}, {time.monotonic() - start:.0f} s\n")
    return right


def main() -> int:
    sys.stdout.reconfigure(line_buffering=True)
    install()
    with tempfile.TemporaryDirectory() as name:
        write_task(Path(name))
        results = [check(case, CASES[case], Path(name)) for case in sys.argv[1:] or CASES]
    return int(not all(results))


if __name__ == "__main__":
    sys.exit(main())
