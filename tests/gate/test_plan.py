import shlex

import pytest

from commtune.errors import InputError
from commtune.gate.liveness import Witness, see_logs, see_processes
from commtune.gate.plan import Choices, make_plan
from commtune.node.launch import Output
from commtune.programs.server import Process
from commtune.results.launches import command_line
from tests.results.made_up import REGIME, bundle, rules, write_run

VLLM = "vllm serve org/model -tp 4"
SGLANG = "python3 -m sglang.launch_server --model-path org/model --tp 4"
UNFUSE = {"--compilation-config": '{"pass_config": {"fuse_allreduce_rms": false}}'}
INT4 = bundle("a", {REGIME: "INT4"}, frameworks=["vllm"], applies_to={"tp": 4})


@pytest.fixture
def plan(tmp_path):
    def make(serve, entry=INT4, stored=(), **choices):
        run = write_run(tmp_path, entry, recipe=list(stored))
        return make_plan(run, entry.id, Choices(serve=shlex.split(serve), **choices))

    return make


@pytest.mark.parametrize(
    ("serve", "url", "client"),
    [
        (VLLM, "http://127.0.0.1:8000", "vllm"),
        (f"'{VLLM} --port=81 --host ::'", "http://[::1]:81", "vllm"),
        (f"{SGLANG} --host 0.0.0.0", "http://127.0.0.1:30000", "sglang"),
        ("python -m atom.entrypoints.openai_server --port 9 --server-port 82", ":82", "vllm"),
        ("./serve.sh --port 83", "http://127.0.0.1:83", "vllm"),
    ],
)
def test_the_command_says_where_it_listens(plan, serve, url, client):
    made = plan(serve, bundle("a", {"A": "1"}))
    assert made.endpoint.url.endswith(url) and made.bench.client == client


def test_the_bundle_overrules_the_commands_own_settings(plan):
    entry = bundle("a", {REGIME: "NONE", **UNFUSE}, unset=["NCCL_ALGO"])
    serve = plan(f"env {REGIME}=INT8 NCCL_ALGO=Tree nice {VLLM} -cc.mode=3", entry).serve
    without, tuned = serve.command(None), serve.command(entry)
    assert (without.env[REGIME], tuned.env[REGIME], tuned.env["NCCL_ALGO"]) == (
        "INT8",
        "NONE",
        None,
    )
    merged = '{"mode":3,"pass_config":{"fuse_allreduce_rms":false}}'
    assert list(tuned.argv) == ["nice", *VLLM.split(), "--compilation-config", merged]


def test_the_runs_recipe_is_the_default(plan):
    command = plan("", stored=["env", "VLLM_X=1", *VLLM.split()]).serve.command(None)
    assert (command.argv, command.env["VLLM_X"]) == (tuple(VLLM.split()), "1")


def test_secrets_are_used_and_not_shown(plan, tmp_path):
    (tmp_path / "recipe").write_text(
        f"export HF_TOKEN=hf_abcdefgh\nMINE=hunter2 {VLLM} --api-key k3y"
    )
    for made in (
        plan("", recipe=tmp_path / "recipe"),
        plan("HF_TOKEN=hf_abcdefgh MINE=hunter2 ./serve.sh --api-key k3y"),
    ):
        server, client = made.serve.command(INT4), made.lm_eval_command("m")
        assert (server.env["MINE"], client.env["OPENAI_API_KEY"]) == ("hunter2", "k3y")
        shown = [command_line(made.serve.hidden(command)) for command in (server, client)]
        assert not any(secret in str([shown, made]) for secret in ("hf_abc", "hunter2", "k3y"))


@pytest.mark.parametrize(
    ("serve", "choices", "cause"),
    [
        ("", {}, "give the serve command"),
        ("", {"stored": [*VLLM.split(), "--api-key", "<hidden>"]}, "give the serve command"),
        ("A=1", {}, "must start with a program"),
        ('"a \'b"', {}, "quotation"),
        (f"sudo docker run image {VLLM}", {}, "--prefix"),
        (f"srun -N 1 docker run image {VLLM}", {}, "--prefix"),
        (SGLANG, {}, "is for vllm, not for sglang"),
        ("vllm serve m -tp 8", {}, "is for TP4, not for TP8"),
        (f"sh -c '{VLLM}'", {"entry": bundle("a", UNFUSE)}, "flags cannot be added"),
        (f"{VLLM} --port 70000", {}, "not a port"),
        (VLLM, {"at": ["128"]}, "CONCURRENCY:INPUT:OUTPUT"),
        (VLLM, {"at": ["0:1:1"]}, "from 1 to 4096"),
        (VLLM, {"margin": 2}, "write 2% as 0.02"),
        (VLLM, {"min_gain": float("nan")}, "write 2% as 0.02"),
        (VLLM, {"repeats": 2}, "at least 3"),
        (VLLM, {"bench_args": "'"}, "--bench-args"),
    ],
)
def test_bad_input(plan, serve, choices, cause):
    with pytest.raises(InputError, match=cause):
        plan(serve, **choices)


def judge(made, log="", image=None, backend=None, argv=None, rccl=None):
    """The verdict on a server that got the bundle on top of its image's variables."""

    def seen(entry, argv=None):
        command = made.serve.command(entry)
        env = {k: v for k, v in {**(image or {}), **command.env}.items() if v is not None}
        listeners = [Process(["worker"], {}), Process(argv or command.argv, env)]
        files = {"rccl.node.1.log": rccl} if rccl else {}
        return see_processes(listeners, made) | see_logs(Output(0, log, files))

    def dispatch(request, env):
        assert made.bundle.env.items() <= env.items()
        return backend.format(tokens=request.points[0].tokens)

    live = Witness(made, seen(None), "gfx942", {}).judge(seen(made.bundle, argv), dispatch)
    return f"{live.verdict}: {live.text}"


def backends(*names):
    return f"Using {list(names)} all-reduce backends (in dispatch order) for group 'tp:0'\n"


def test_vllm_is_judged_by_its_log(plan):
    made = plan(VLLM)
    assert judge(made, backends("QUICK_REDUCE", "CUSTOM")).endswith("confirms quick_reduce")
    assert judge(made, backends("CUSTOM")).startswith("fail: the server's log shows that quick")
    dead = plan(f"{VLLM} --disable-custom-all-reduce")
    assert "--disable-custom-all-reduce turns off" in judge(dead, backends("PYNCCL"))


def test_a_log_that_looks_like_the_baselines_fails(plan):
    made = plan(f"VLLM_ROCM_USE_AITER=1 {VLLM}", bundle("a", UNFUSE))
    assert judge(made, "Enabled custom fusions: norm_quant").endswith("confirms fusion")
    assert judge(made, "Enabled custom fusions: allreduce_rms").startswith("fail")


@pytest.mark.parametrize(
    ("loaded", "applied", "found"),
    [
        ("OURS", "allreduce, bytes=8192", "pass"),
        ("OURS", "collType=allreduce, bytes=16383", "pass"),
        ("OURS", "allreduce, bytes=16384", "fail: RCCL loaded the rules and none"),
        ("OURS", "allreduce, bytes=4", "fail: RCCL loaded the rules and none"),
        ("OURS", "allgather, bytes=8192", "fail: RCCL loaded the rules and none"),
        ("rccl_tuner_gfx950.csv", "allreduce, bytes=8192", "fail: RCCL loaded /x/rccl_tuner_gfx"),
    ],
    ids=["ours", "plugin", "carried rule", "handshake", "filler", "installed table"],
)
def test_only_a_tuned_rule_of_the_bundles_own_file_counts(plan, loaded, applied, found):
    own, carried = "allreduce,0,16383,tree,ll,8,1,4", "allreduce,0,524287,ring,ll,-1,1,4"
    won = {"record": "", "bytes": 4096, "collective": "all_reduce", "ranks": 4, "nodes": 1}
    entry = rules(f"{own}\n{carried}\nallgather,0,99999,ring,ll,4,1,4\n", evidence=[won])
    name = loaded.replace("OURS", f"{entry.digest}.rccl-tuner.csv")
    lines = [f"Loaded 3 tuning configurations from /x/{name}", f"Applied config for {applied}"]
    log = "".join(f"n:1:1 [0] NCCL INFO TUNER/CsvTuner: {line}\n" for line in lines)
    assert judge(plan(VLLM, entry), rccl=log).startswith(found)


@pytest.mark.parametrize("entry", [rules(), bundle("a", {"NCCL_MIN_NCHANNELS": "32"})])
def test_a_silenced_rccl_shows_nothing_either_way(plan, entry):
    assert judge(plan(VLLM, entry)).startswith("inconclusive: RCCL left no log")


def test_rules_are_not_failed_on_a_server_that_lacks_what_they_rest_on(plan):
    ceiling = {"AITER_CUSTOM_AR_MAX_SIZE": "1024"}
    entry = rules(depends_on={**ceiling, "HSA_NO_SCRATCH_RECLAIM": "1"})
    log = f"TUNER/CsvTuner: Loaded 1 tuning configurations from /x/{entry.digest}.rccl-tuner.csv"
    lacking = judge(plan(VLLM, entry), rccl=log)
    assert lacking.startswith("inconclusive") and lacking.endswith("of AITER_CUSTOM_AR_MAX_SIZE")
    assert judge(plan(VLLM, entry), image=ceiling, rccl=log).startswith("fail")


def test_a_flag_that_a_script_drops_or_overrules_is_not_live(plan):
    made = plan("./serve.sh", bundle("a", {"--limit": "8", "--fuse": None}))
    assert judge(made, argv=["server", "--limit=8", "--fuse"]).startswith("pass")
    assert judge(made, argv=["server", "--limit", "8"]).endswith("bundle's --fuse")
    assert judge(made, argv=["server", "--fuse", "--limit", "8", "--limit", "9"]).endswith(
        "--limit"
    )


@pytest.mark.parametrize(
    ("backend", "verdict"), [("qr_int4", "pass"), ("qr_int8", "fail"), ("custom", "fail")]
)
def test_sglang_logs_nothing_so_the_probe_decides(plan, backend, verdict):
    settings = {"ROCM_QUICK_REDUCE_QUANTIZATION": "INT4", "AITER_CUSTOM_AR_MAX_SIZE": "2097151"}
    made = plan(SGLANG, bundle("a", settings, applies_to={"hidden": 8192}))
    log = "Custom allreduce size cutoff overridden to 2097151 bytes"
    text = judge(made, log, {"ROCM_QUICK_REDUCE_QUANTIZATION": "INT8"}, backend)
    assert text.startswith(verdict) and text.endswith(f"gives 128 tokens to {backend}")


@pytest.mark.parametrize(
    ("tokens", "point"), [(8, "32:1024:256"), (128, "128:1024:256"), (4096, "32:4096:256")]
)
def test_the_usual_point_reaches_the_bundles_sizes(plan, tokens, point):
    entry = bundle("a", {"A": "1"}, applies_to={"min_tokens": tokens})
    assert (list(plan(VLLM, entry).points), plan(VLLM, entry).reaches_its_sizes) == ([point], True)
    assert not plan(VLLM, entry, at=["4:1024:16"]).reaches_its_sizes
