import csv
import json
import os
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from commtune.errors import InputError
from commtune.results.export import Export, prepare_export
from commtune.results.export_forms import as_docker, as_kubernetes, as_shell
from tests.results.made_up import (
    REGIME,
    RULES,
    TUNER,
    bundle,
    exact,
    gated,
    lossy,
    rules,
    write_run,
)

AWKWARD = ["a b", "it's", '"q"', "$(touch ran)", "`touch ran`", "$$HOME", "a\\", "x\ny", "", "é;&*"]
UNFUSE = '{"pass_config":{"fuse_allreduce_rms":false}}'
RECIPE = ["env", "VLLM_ROCM_USE_AITER=1", f"{REGIME}=INT8", "vllm", "serve", "my model"]
RECIPE += ["-cc", '{"mode": 3}', "--api-key", "<hidden>"]
MERGED = ["serve", "my model", "--api-key", "s3 cret", "--compilation-config"]
MERGED += ['{"mode":3,' + UNFUSE[1:]]


@pytest.fixture
def run(tmp_path):
    settings = {f"NCCL_{index}": value for index, value in enumerate(AWKWARD)}
    settings |= {REGIME: "NONE", "--compilation-config": UNFUSE}
    odd = bundle("odd", settings, unset=["NCCL_ALGO"], when="x\ntouch ran\x85touch ran")
    return write_run(tmp_path / 'a "run", $x: y', rules(), odd, lossy(), recipe=RECIPE)


@pytest.fixture
def shell(tmp_path):
    """Run a script in a real shell, where `vllm` and `docker` print what they were given."""
    (tmp_path / "bin").mkdir()
    for name in ("vllm", "docker"):
        program = tmp_path / "bin" / name
        show = "import json, os, sys; print(json.dumps([sys.argv[1:], dict(os.environ)]))"
        program.write_text(f"#!{sys.executable} -IS\n{show}\n")
        program.chmod(0o755)

    def call(script, *arguments, **variables):
        env = {"PATH": f"{tmp_path}/bin:{os.defpath}", "NCCL_ALGO": "Tree", **variables}
        argv = ["sh", "-euc", script, "sh", *arguments]
        done = subprocess.run(argv, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert not (tmp_path / "ran").exists()
        return json.loads(done.stdout) if done.stdout else done.stderr

    return call


def check_variables(env):
    assert [env[f"NCCL_{index}"] for index in range(len(AWKWARD))] == AWKWARD
    assert (env[REGIME], env["VLLM_ROCM_USE_AITER"]) == ("NONE", "1")
    assert "NCCL_ALGO" not in env


def expand(text, variables):
    """As the kubelet does."""
    return re.sub(r"\$\$|\$\(([^)]*)\)", lambda m: variables.get(m[1], "?") if m[1] else "$", text)


def test_shell(run, shell):
    script = as_shell(prepare_export(run))
    assert shell(script) == ""
    argv, env = shell(script + "commtune_serve --port 1", COMMTUNE_SECRET_1="s3 cret")
    check_variables(env)
    assert argv == [*MERGED, "--port", "1"]
    assert Path(env[TUNER]).is_absolute() and Path(env[TUNER]).read_text() == RULES

    assert "a secret of the recipe" in shell(script + "commtune_serve")
    Path(env[TUNER]).unlink()
    assert f"cannot read ${TUNER}" in shell(script)


def test_docker(run, shell):
    script = as_docker(prepare_export(run))
    argv, client_env = shell(script, "-v", "/m:/m", IMAGE="img", COMMTUNE_SECRET_1="s3 cret")
    given = [value for option, value in pairwise(argv) if option == "-e"]
    env = dict(entry.split("=", 1) for entry in given if "=" in entry)
    check_variables(env)
    assert "NCCL_ALGO" in given and "NCCL_ALGO" not in client_env
    (fields,) = csv.reader([argv[argv.index("--mount") + 1]])
    mount = dict(field.partition("=")[::2] for field in fields)
    assert (mount["target"], Path(mount["source"]).read_text()) == (env[TUNER], RULES)
    assert argv[argv.index("--entrypoint") + 1 :] == ["vllm", "-v", "/m:/m", "img", *MERGED]


def test_kubernetes(run):
    config, deployment = yaml.safe_load_all(as_kubernetes(prepare_export(run), "no", "1e3"))
    pod = deployment["spec"]["template"]["spec"]
    (container,), (volume,) = pod["containers"], pod["volumes"]
    env = {entry["name"]: expand(entry.get("value", "s3 cret"), {}) for entry in container["env"]}
    check_variables(env)
    words = [expand(word, env) for word in container["command"] + container["args"]]
    assert words == ["env", "-u", "NCCL_ALGO", "vllm", *MERGED]

    (mount,), path = container["volumeMounts"], Path(env[TUNER])
    assert (mount["name"], mount["mountPath"]) == (volume["name"], str(path.parent))
    assert volume["configMap"]["name"] == config["metadata"]["name"]
    assert config["data"] == {path.name: RULES}
    assert (deployment["metadata"]["name"], container["name"]) == ("no", "1e3")


@given(st.text(st.sampled_from("$()y1e \n\t\r\"'\\#:\x85\u2028é"), max_size=8))
def test_any_value_reaches_a_pod_as_it_is(value):
    text = as_kubernetes(Export(Path(), env={"A": value}, notes=[value]), "d", "c")
    (entry,) = yaml.safe_load(text)["spec"]["template"]["spec"]["containers"][0]["env"]
    assert expand(entry["value"], {}) == value
    assert re.search(r'value: ["|]', text)


def test_flags_without_a_recipe(tmp_path, shell):
    run = write_run(tmp_path / "run", bundle("a", {"--fuse": None, "--x": "a b"}, unset=["B"]))
    flags = ["serve", "m", "--fuse", "--x", "a b"]
    assert shell(as_shell(prepare_export(run)) + "commtune_serve vllm serve m")[0] == flags
    assert shell(as_docker(prepare_export(run)), "img", "serve", "m")[0][-6:] == ["img", *flags]
    pod = as_kubernetes(prepare_export(run), "d", "c")
    assert "args: --fuse --x 'a b'" in pod and "with env -u B" in pod


def test_the_runs_rule_file_is_used_only_while_it_is_the_bundles(tmp_path):
    run = write_run(tmp_path, rules())
    for text, own in ((RULES, True), ("edited\n", False)):
        (run / "rccl-tuner.csv").write_text(text)
        export = prepare_export(run)
        path = export.on_disk(export.env[TUNER])
        assert (path.read_text(), path.parent == run) == (RULES, own)


def test_the_default_is_exact_and_not_failed(tmp_path):
    run = gated(write_run(tmp_path, rules(), exact(), lossy()), rules(), "fail")
    assert list(prepare_export(run).env) == ["AITER_CUSTOM_AR_MAX_SIZE"]
    assert prepare_export(run, ["tp4-lossy"]).env == {REGIME: "INT4"}
    assert "failed its gate" in prepare_export(run, ["rccl"]).warnings[0]


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        (bundle("b", {TUNER: "rccl-tuner.csv"}, files={"rccl-tuner.csv": "x"}), TUNER),
        (bundle("b", {"A": "1"}, unset=[TUNER]), TUNER),
        (bundle("b", {"A": "1"}, applies_to={"gfx": "gfx950"}), "gfx"),
    ],
)
def test_bundles_that_clash_must_be_named(tmp_path, other, cause):
    run = write_run(tmp_path, rules(applies_to={"gfx": "gfx942"}), other)
    with pytest.raises(InputError, match=f"{cause}; choose one with --bundle"):
        prepare_export(run)


def test_the_command_warns_and_stays_light(commtune, tmp_path):
    run = write_run(tmp_path / "run", exact(cost=0.12, source="simulated"))
    done = commtune("export", run, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    for stream in (done.stdout, done.stderr):
        assert "12.0% slower than the lossy setting" in stream and "SIMULATED" in stream
    assert not re.search(r"\| +(numpy|pandas|scipy|ray|optuna)$", done.stderr, re.MULTILINE)
    nothing = commtune("export", write_run(tmp_path / "same", scopes=["x"]), "--format", "docker")
    assert (nothing.returncode, "keep them" in nothing.stdout) == (0, True)


def test_another_recipe_than_the_proven_one_is_pointed_out(tmp_path):
    run = write_run(tmp_path, exact(depends_on={"VLLM_ROCM_USE_AITER": "1"}))
    (tmp_path / "recipe").write_text("VLLM_ROCM_USE_AITER=0 vllm serve m")
    export = prepare_export(run, recipe=tmp_path / "recipe")
    assert export.command == ["vllm", "serve", "m"]
    assert export.warnings == ["tp4-exact was not proven with the recipe's VLLM_ROCM_USE_AITER=0"]


def test_what_the_export_cannot_carry_over_from_a_recipe_is_named(tmp_path):
    run = write_run(tmp_path / "run", rules())
    (tmp_path / "recipe").write_text(
        'export HF_HOME=/data HF_TOKEN=hf_abcdefghijkl\nvllm serve "$MODEL" --api-key $KEY\n'
    )
    export = prepare_export(run, recipe=tmp_path / "recipe")
    withheld, unresolved = export.warnings
    assert "HF_HOME, HF_TOKEN could be secret" in withheld and "what $MODEL is" in unresolved
    assert "hf_abc" not in as_docker(export)
