"""The server that the recipe would start on this node, and the workload that follows from it."""

from dataclasses import dataclass

from packaging.version import Version

from commtune.cluster.node import Node, NodeFailure
from commtune.engines import rules
from commtune.engines.advice import warnings
from commtune.engines.dead import dead_variables
from commtune.engines.routing import Router
from commtune.errors import InputError
from commtune.programs import installed
from commtune.sweep.tp4_decode.settings import ServingSettings
from commtune.sweep.tp4_decode.workload import Workload, of_sizes, of_steps

# A build from a checkout without tags calls itself 0.1.dev or 0.0.0.
UNTAGGED = Version("0.1")


@dataclass(frozen=True)
class Server:
    workload: Workload
    present: bool  # whether the engine is installed
    software: dict[str, str]
    warnings: list[str]


def find_server(node: Node, settings: ServingSettings) -> Server:
    """It launches nothing."""
    engine, notes = settings.engine_name, list(settings.baseline.notes)
    output = node.ask(installed.command(settings.python, engine))
    versions = installed.read(output)
    if versions is None:
        raise NodeFailure(node.name, f"cannot run {settings.python}: {output.text.strip()[-300:]}")
    deployment = settings.deployment(
        gfx=node.facts.gfx,
        version=_version(engine, versions.get(engine), settings.engine_version, notes),
        aiter=_version("aiter", versions.get("aiter"), settings.aiter_version, [])
        if engine != "aiter"
        else None,
        inherited=node.facts.environ,
    )
    router = Router(deployment)
    if not router.starts:
        raise InputError(f"with the baseline's variables, {warnings(router)[0]}")
    notes += [f"{name} does nothing: {why}" for name, why in dead_variables(deployment).items()]
    workload = (
        of_sizes(deployment, settings.sizes)
        if settings.sizes
        else of_steps(deployment, settings.concurrency)
    )
    software = {
        rules.engines()[name].title: versions[name]
        for name in (engine, "aiter")
        if versions.get(name)
    }
    return Server(workload, engine in versions, software, [*notes, *warnings(router)])


def _version(engine: str, found: str | None, given: str, notes: list[str]) -> str | None:
    title = rules.engines()[engine].title
    try:
        release = rules.release(found or "0")
    except InputError:
        release = UNTAGGED
    if release <= UNTAGGED:
        if found is not None and not given:
            notes.append(
                f"{title} has no release number, so the newest rules apply; set engine_version"
            )
        return given or None
    if given and rules.release(given) != release:
        notes.append(f"{title} {found} is installed, but the rules of {given} apply, as you asked")
    return given or found
