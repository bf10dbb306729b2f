"""Ray: joining the user's cluster or starting a private one, and one actor for each node."""

import logging
import math
import os
import secrets
import signal
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from commtune.cluster.node import Call
from commtune.cluster.worker import Worker
from commtune.errors import CommtuneError, RunError
from commtune.files import writing
from commtune.node import agent
from commtune.node.launch import IDLE, Command, Env
from commtune.node.shell import Access, Shell
from commtune.node.visible import ROCR

# The engines' communicators need every GPU visible, as the node's owner left them.
KEEP_DEVICES = {
    f"RAY_EXPERIMENTAL_NOSET_{name}_VISIBLE_DEVICES": "1" for name in ("HIP", "ROCR", "CUDA")
}
# On an AMD node Ray refuses to load with ROCR's filter alone, as Slurm sets it.
_DRIVER: Env = {"RAY_USAGE_STATS_ENABLED": "0", ROCR: None}
PLACEMENT_S = 180


@dataclass(frozen=True)
class Place:
    """Where a worker runs. Without a Ray node's id, anywhere."""

    name: str
    address: str = "127.0.0.1"
    node_id: str = ""
    gpus: float = 0


def private_environment(home: Path) -> dict[str, str]:
    """Variables under which Ray listens on loopback, asks for a token, and calls no one."""
    # With this file in its home, Ray does not ask cloud metadata addresses where it is running.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    (home / ".ray").mkdir(mode=0o700)
    (home / ".ray/auth_token").touch(mode=0o600)
    (home / ".ray/auth_token").write_text(secrets.token_hex(32))
    return {
        "HOME": str(home),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "token",
        **KEEP_DEVICES,
    }


@contextmanager
def private_ray() -> Iterator[None]:
    constants = sys.modules.get("ray._private.ray_constants")
    if constants and constants.ENABLE_RAY_CLUSTER:
        raise RunError("Ray is already imported, so a private one cannot be kept on loopback")
    # Some of Ray's processes outlive a killed driver by a minute. So they carry the marker of an
    # idle launch, whose agent ends them and removes their folder however this process ends.
    shell = Shell(Access(), "ray")
    token = shell.new_token()
    home = agent.scratch_of(token)
    with writing(home):
        home.mkdir(mode=0o700)
        env = {**private_environment(home), agent.MARKER: token, "SPT_NOENV": "1"}
    keeper = shell.start(Command(IDLE, deadline_s=math.inf, grace_s=3 * agent.GRACE_S), token)
    options = {"num_cpus": 0, "num_gpus": 0, "object_store_memory": 256 << 20}
    try:
        with (
            _environment({**_DRIVER, **env}),
            _connected("local", include_dashboard=False, _temp_dir=f"{home}/ray", **options),
        ):
            yield
    finally:
        keeper.stop()
        keeper.answer.result()
        shell.reap(token)  # the keeper may have been signalled before Ray had stopped


@contextmanager
def joined_ray(address: str, *, need_gpus: bool) -> Iterator[list[Place]]:
    """The cluster's GPU nodes; or, for stand-ins on a cluster with none, all its nodes."""
    with _environment(_DRIVER), _connected(address) as ray:
        alive = [node for node in ray.nodes() if node["Alive"]]
        nodes = [node for node in alive if node["Resources"].get("GPU")]
        if not nodes and need_gpus:
            raise RunError(f"no node of {address} offers GPUs; try `ray start --num-gpus=8`")
        nodes = sorted(nodes or alive, key=lambda n: (n["NodeManagerHostname"], n["NodeID"]))
        seen: Counter[str] = Counter()
        places = []
        for node in nodes:
            host = node["NodeManagerHostname"]
            seen[host] += 1
            name = host if seen[host] == 1 else f"{host}-{seen[host]}"
            gpus = node["Resources"].get("GPU", 0)
            places.append(Place(name, node["NodeManagerAddress"], node["NodeID"], gpus))
        yield places


def remote_worker(place: Place, *arguments: Any) -> Call:
    """A Worker on that node, holding its GPUs."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    options: dict[str, Any] = {"num_cpus": 0, "num_gpus": place.gpus, "max_concurrency": 8}
    if place.node_id:
        options["scheduling_strategy"] = NodeAffinitySchedulingStrategy(place.node_id, soft=False)
        options["runtime_env"] = {"env_vars": KEEP_DEVICES}
    actor: Any = ray.remote(Worker).options(**options).remote(*arguments)

    def call(method: str, *arguments: Any, **keywords: Any) -> Any:
        try:
            answer = getattr(actor, method).remote(*arguments, **keywords)
            return ray.get(answer, timeout=PLACEMENT_S if method == "open" else None)
        except ray.exceptions.GetTimeoutError:
            ray.kill(actor)
            raise RunError("Ray did not hand over its GPUs; does another job hold them?") from None
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), CommtuneError):
                raise cause from None
            if "No module named" in str(error):
                raise RunError("install commtune in the Python that Ray runs there") from None
            raise RunError(
                f"its Ray worker was lost ({type(error).__name__}); "
                "run the same command again once the node is back"
            ) from None

    return call


@contextmanager
def _connected(address: str, **options: Any) -> Iterator[Any]:
    import ray

    if ray.is_initialized() and address != "local":  # by a program that calls commtune
        yield ray
        return
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        try:
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise RunError(f"cannot reach Ray at {address}: {reason}") from None
        if signal.getsignal(signal.SIGTERM) is not on_terminate:  # Ray's would exit at once
            signal.signal(signal.SIGTERM, on_terminate)
        yield ray
    finally:
        ray.shutdown()


@contextmanager
def _environment(values: Env) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    _set_environment(values)
    try:
        yield
    finally:
        _set_environment(before)


def _set_environment(values: Env) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
