"""Which of a run's settings to export, as one set of variables, files and a serve command."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path

from commtune.engines.recipe import Recipe, read_recipe, recipe_from_argv
from commtune.errors import InputError
from commtune.files import read_text, write_atomic
from commtune.results.bundle import Bundle, Knobs, read_verdicts
from commtune.units import MIB

# Bundles that differ in one of these were proven for different servers.
_ONE_SERVER = ("gpu", "gfx", "tp")


@dataclass(frozen=True)
class RuleFile:
    name: str
    text: str

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode()).hexdigest()[:10]


@dataclass
class Export:
    run: Path
    env: dict[str, str | RuleFile] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)
    flags: dict[str, str | None] = field(default_factory=dict)
    recipe: Recipe = field(default_factory=Recipe)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def command(self) -> list[str]:
        """The recipe's, with the flags merged in. Empty without a recipe."""
        return self.recipe.merged(self.flags) if self.recipe.argv else []

    @property
    def flag_words(self) -> list[str]:
        return [word for flag in self.flags.items() for word in flag if word is not None]

    @property
    def files(self) -> list[RuleFile]:
        return list(dict.fromkeys(v for v in self.env.values() if isinstance(v, RuleFile)))

    def on_disk(self, file: RuleFile) -> Path:
        """The run's own copy if it still has these very rules, or else a new one."""
        run = self.run.resolve()
        for path in (run / file.name, run / "exported" / file.digest / file.name):
            if path.exists() and read_text(path, 16 * MIB) == file.text:
                return path
        write_atomic(path, file.text)
        return path


def prepare_export(run: Path, ids: Sequence[str] = (), recipe: Path | None = None) -> Export:
    """The named bundles, or else every exact one that has not failed its gate."""
    knobs = read_verdicts(run)
    bundles = knobs.choose(ids)
    for first, second in combinations(bundles, 2):
        if clash := _clash(first, second):
            raise InputError(f"{first.id} and {second.id} {clash}; choose one with --bundle")

    export = Export(run)
    export.flags = {name: value for bundle in bundles for name, value in bundle.flags.items()}
    export.recipe = read_recipe(recipe) if recipe else _stored_recipe(knobs, export)
    env: dict[str, str | RuleFile | None] = {
        **export.recipe.env,
        **dict.fromkeys(export.recipe.unset),
    }
    for bundle in bundles:
        env |= _variables(bundle)
        _explain(bundle, export)
    export.env = {name: value for name, value in env.items() if value is not None}
    export.unset = [name for name, value in env.items() if value is None]

    if withheld := [name for name in export.recipe.withheld if name not in env]:
        export.warnings.append(
            f"the recipe's {', '.join(withheld)} could be secret and are left out; "
            "set those that the server needs"
        )
    if unresolved := export.recipe.unresolved:
        export.warnings.append(
            f"the recipe does not say what {unresolved[0]} is, so the server would get that very "
            "text; set it there"
        )
    if len(bundles) > 1:
        export.notes.append("Each of these was confirmed without the others.")
    if not bundles:
        export.notes.append("No exact setting beat the defaults: keep them.")
        if knobs.source not in ("measured", None):
            export.warnings.append(f"this run is {knobs.source.upper()}, not measured")
    for other in knobs.bundles if not ids else ():
        if other not in bundles:
            why = "it failed its gate" if other.failed else "it changes numerics"
            export.notes.append(f"Left out, as {why}: --bundle {other.id}")
    return export


def _variables(bundle: Bundle) -> dict[str, str | RuleFile | None]:
    return {
        name: RuleFile(value, bundle.files[value]) if value in bundle.files else value
        for name, value in bundle.env.items()
    }


def _clash(first: Bundle, second: Bundle) -> str:
    ours = {**_variables(first), **first.flags}
    for name, value in {**_variables(second), **second.flags}.items():
        if ours.get(name, value) != value:
            return f"disagree on {name}"
    for key in _ONE_SERVER:
        if len({bundle.applies_to.get(key) for bundle in (first, second)} - {None}) > 1:
            return f"were proven for different values of {key}"
    if first.frameworks and second.frameworks and not {*first.frameworks} & {*second.frameworks}:
        return "are for different engines"
    return ""


def _stored_recipe(knobs: Knobs, export: Export) -> Recipe:
    try:
        return recipe_from_argv(knobs.recipe, environ={}) if knobs.recipe else Recipe()
    except InputError as error:  # its --config file is not here
        export.warnings.append(f"the run's recipe is left out ({error}); give it with --recipe")
        return Recipe()


def _explain(bundle: Bundle, export: Export) -> None:
    kind = "changes numerics" if bundle.numerics else "exact numerics"
    export.notes.append(f"{bundle.id}: {kind}, {bundle.standing}")
    if bundle.when:
        export.notes.append(f"  For: {bundle.when}")
    if bundle.depends_on:
        export.notes.append(f"  Proven with: {', '.join(bundle.dependencies)}")
    export.notes += [f"  {note}" for note in bundle.notes]
    for name, value in export.recipe.env.items():
        if bundle.depends_on.get(name, value) != value and name not in bundle.env:
            export.warnings.append(f"{bundle.id} was not proven with the recipe's {name}={value}")
    if bundle.source != "measured":
        export.warnings.append(f"{bundle.id} is {bundle.source.upper()}: do not serve with it")
    if bundle.cost_note:
        export.warnings.append(f"{bundle.id} is exact, but {bundle.cost_note}")
    if bundle.gate and bundle.failed:
        export.warnings.append(f"{bundle.id} failed its gate: {bundle.gate.reason}")
    elif bundle.provisional and not bundle.proven:
        export.warnings.append(f"{bundle.id} is provisional until `commtune gate` proves it")
