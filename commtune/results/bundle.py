"""knobs.json: the playbook reader's shape, with the evidence beside it."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

FORMAT = 1

Source = Literal["measured", "replayed", "simulated"]


class Entry(BaseModel):
    """Keys that this release does not know are kept, as the playbook's reader ignores them."""

    model_config = ConfigDict(extra="allow")


class KnobEntry(Entry):
    name: str = Field(description="The variable, or the server flag with its dashes")
    kind: Literal["env", "flag"] = "env"
    numerics: bool = Field(False, description="Changing it can change the model's output")
    op_dependent: bool = Field(True, description="Its effect depends on the operating point")


class Member(Entry):
    name: str
    value: str | None = Field(None, description="Absent for a flag that takes no value")


class Evidence(Entry):
    record: str = Field(description="value @ GPU, gfx, versions, node, method, date")
    bytes: int | None = None
    gain: float | None = Field(None, description="1 - tuned time / baseline time")
    interval: tuple[float, float] | None = Field(None, description="95% interval of the gain")


class Bundle(Entry):
    """Settings that were confirmed together."""

    id: str = Field(pattern=r"^[a-z0-9][a-z0-9_.-]*$")
    scope: str = Field(description="What was tuned, and on what. A newer run of it replaces this")
    frameworks: list[str] = Field([], description="Lower case; empty means all")
    when: str = ""
    members: list[Member]
    unset: list[str] = Field([], description="Variables that must be absent")
    files: dict[str, str] = Field({}, description="Text of each file a member names, by bare name")
    source: Source
    numerics: bool = False
    provisional: bool = Field(False, description="Holds only once it is proven in serving")
    applies_to: dict[str, str | int] = {}
    depends_on: dict[str, str | None] = Field({}, description="Baseline settings it was proven on")
    cost: float | None = Field(None, description="Slowdown of an exact bundle on a lossy baseline")
    notes: list[str] = []
    evidence: list[Evidence] = []


class Knobs(Entry):
    """A run's result. `scopes` also lists those whose verdict is to keep the defaults."""

    format: Literal[1] = 1
    source: Source
    date: str = Field(description="When the run finished, ISO 8601 in UTC")
    scopes: list[str] = Field([], description="Every scope that the run decided")
    recipe: list[str] = Field([], description="The serve command that was the baseline, if any")
    knobs: list[KnobEntry] = []
    bundles: list[Bundle] = []
