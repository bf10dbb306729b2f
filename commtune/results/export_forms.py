"""An export as text for a shell, for Docker and for Kubernetes.

Each form may add to the export's warnings. A secret that was hidden from the recipe becomes a
reference that must be filled, or the server would start with the placeholder as its key.
"""

import csv
import io
import itertools
import re
import shlex
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import yaml

from commtune.node.launch import env_words
from commtune.results.export import Export, RuleFile
from commtune.secrets import HIDDEN

MOUNTS = "/etc/commtune"
ROCM_ACCESS = "--device /dev/kfd --device /dev/dri --group-add video --ipc host"
SECRETS = "commtune-secrets"


def as_shell(export: Export) -> str:
    """To be sourced. It starts nothing."""
    lines = [f"unset {name}" for name in export.unset]
    for name, value in export.env.items():
        text = str(export.on_disk(value)) if isinstance(value, RuleFile) else value
        lines.append(f"export {name}={shlex.quote(text)}")
        if isinstance(value, RuleFile):
            lines.append(f'[ -r "${name}" ] || echo "commtune: cannot read \\${name}" >&2')
    if export.command:
        export.notes.append("Start the server with: commtune_serve")
        lines.append(f'commtune_serve() {{ {_shell_words(export.command)} "$@"; }}')
    elif export.flags:
        export.notes.append("Add the flags to a serve command with: commtune_serve COMMAND...")
        lines.append(f'commtune_serve() {{ "$@" {shlex.join(export.flag_words)}; }}')
    return _header(export) + "".join(f"{line}\n" for line in lines)


def as_docker(export: Export, image: str | None = None) -> str:
    """A script. Its arguments are more options for `docker run`."""
    # `-e NAME` removes the image's own value, provided that the client has none to pass on.
    start = shlex.join([*_without(export.unset), "docker", "run", "--rm"])
    lines = [start, ROCM_ACCESS, *(f"-e {name}" for name in export.unset)]
    lines += [f"-e {shlex.quote(f'{name}={value}')}" for name, value in _mounted_env(export)]
    for file in export.files:  # --mount stops on a missing file, where -v would make a folder
        source, target = f"source={export.on_disk(file)}", f"target={_mounted(file)}"
        lines.append(f"--mount {shlex.quote(_csv('type=bind', source, target, 'readonly'))}")
    image = image or export.recipe.image
    named = shlex.quote(image) if image else '"${IMAGE:?name the serving image}"'
    if export.command:
        export.notes.append("Arguments to this script are more options for docker run.")
        entry = f"--entrypoint {shlex.quote(export.command[0])}"
        lines += [f'{entry} "$@" {named}', _shell_words(export.command[1:])]
    else:
        before = "" if image else "more options for docker run, the image, and "
        export.notes.append(f"Arguments to this script are {before}the serve command.")
        given = " ".join(filter(None, [image and named, '"$@"', shlex.join(export.flag_words)]))
        lines.append(given)
    return _header(export) + " \\\n  ".join(lines) + "\n"


def as_kubernetes(export: Export, deployment: str, container: str) -> str:
    """A ConfigMap for each rule file, and the part of a Deployment that is to change."""
    env = [{"name": _Text(name), "value": _literal(value)} for name, value in _mounted_env(export)]
    spec: dict[str, Any] = {"name": _Text(container), "env": env}
    if export.command:
        used: list[str] = []

        def reference(name: str) -> str:
            used.append(name)
            return f"$({name})"

        words = [*_without(export.unset), *export.command]
        filled = [_Text(word) for word in _fill_secrets(words, _literal, reference)]
        spec |= {"command": filled[:1], "args": filled[1:]}
        for name in used:
            source = {"secretKeyRef": {"name": SECRETS, "key": name}}
            spec["env"].append({"name": name, "valueFrom": source})
    else:
        if export.unset:
            before = shlex.join(_without(export.unset))
            export.warnings.append(
                f"a pod cannot unset a variable: start its command with {before}"
            )
        if export.flags:
            words_to_add = shlex.join(export.flag_words)
            export.warnings.append(f"give --recipe, or add to the container's args: {words_to_add}")

    documents: list[dict[str, Any]] = []
    pod: dict[str, Any] = {"containers": [spec]}
    for file in export.files:  # a new name for new rules makes the pods restart
        name = f"commtune-{file.digest}"
        data = {_Text(file.name): _Text(file.text)}
        documents.append(_object("v1", "ConfigMap", name) | {"data": data})
        mount = {"name": name, "mountPath": f"{MOUNTS}/{file.digest}", "readOnly": True}
        spec.setdefault("volumeMounts", []).append(mount)
        pod.setdefault("volumes", []).append({"name": name, "configMap": {"name": name}})
    change = {"spec": {"template": {"spec": pod}}}
    documents.append(_object("apps/v1", "Deployment", _Text(deployment)) | change)
    export.notes.append(
        "Apply with: kubectl apply --server-side --field-manager commtune --force-conflicts -f FILE"
    )
    return _header(export) + yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=1000)


class _Text(str):
    """Always quoted: Kubernetes takes `y`, `1e6` and `0o7` for other types, unlike PyYAML."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(
    _Text,
    lambda dumper, text: dumper.represent_scalar(
        "tag:yaml.org,2002:str", str(text), style="|" if text.endswith("\n") else '"'
    ),
)


def _object(version: str, kind: str, name: str) -> dict[str, Any]:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}}


def _literal(text: str) -> _Text:
    """Kubernetes expands `$(NAME)` in variables and arguments, and reads `$$` as `$`."""
    return _Text(re.sub(r"\$(?=[$(])", "$$", text))


def _mounted(file: RuleFile) -> str:
    return f"{MOUNTS}/{file.digest}/{file.name}"


def _mounted_env(export: Export) -> list[tuple[str, str]]:
    return [(k, _mounted(v) if isinstance(v, RuleFile) else v) for k, v in export.env.items()]


def _without(names: list[str]) -> list[str]:
    return env_words(dict.fromkeys(names))


def _shell_words(words: Iterable[str]) -> str:
    return " ".join(
        _fill_secrets(words, shlex.quote, lambda name: f'"${{{name}:?a secret of the recipe}}"')
    )


def _fill_secrets(
    words: Iterable[str], quote: Callable[[str], str], reference: Callable[[str], str]
) -> Iterator[str]:
    names = (f"COMMTUNE_SECRET_{number}" for number in itertools.count(1))
    for word in words:
        parts = [part for part in re.split(f"({HIDDEN})", word) if part] or [""]
        yield "".join(reference(next(names)) if part == HIDDEN else quote(part) for part in parts)


def _csv(*fields: str) -> str:
    line = io.StringIO()
    csv.writer(line).writerow(fields)
    return line.getvalue().removesuffix("\r\n")


def _header(export: Export) -> str:
    """Only printable characters: any other could end the comment, or be refused as YAML."""
    lines = [*(f"WARNING: {warning}" for warning in export.warnings), *export.notes]
    return "".join(f"# {''.join(c if c.isprintable() else ' ' for c in line)}\n" for line in lines)
