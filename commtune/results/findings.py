"""What a sweep found, in a form that the terminal and the report show without knowing the sweep."""

from typing import Literal

from pydantic import BaseModel

from commtune.results.bundle import Bundle, KnobEntry


class Table(BaseModel):
    title: str
    columns: list[str]
    rows: list[list[str]]
    headline: bool = False  # also printed when the sweep ends


class Series(BaseModel):
    name: str
    x: list[float]
    y: list[float]
    low: list[float] = []  # interval of y, where there is one
    high: list[float] = []


class Chart(BaseModel):
    title: str
    x_label: str
    y_label: str
    series: list[Series]
    x_scale: Literal["bytes", "log", "linear"] = "linear"
    y_scale: Literal["log", "linear"] = "linear"
    style: Literal["lines", "points"] = "lines"
    x_marks: dict[str, float] = {}  # labelled vertical lines, such as thresholds
    y_marks: dict[str, float] = {}  # labelled horizontal lines, such as ceilings


class Matrix(BaseModel):
    title: str
    unit: str
    labels: list[str]
    values: list[list[float | None]]


class Figure(BaseModel):
    """One measured value. Two runs are compared by the figures whose names match."""

    name: str  # without the node's name
    node: str
    value: float
    unit: str
    record: str  # value @ GPU, gfx, versions, node, method, date
    interval: tuple[float, float] | None = None
    higher_is_better: bool = False


class NodeVerdict(BaseModel):
    name: str
    verdict: Literal["ok", "faulty", "set_aside"] = "ok"
    reason: str = ""


class Findings(BaseModel):
    verdicts: list[str] = []  # a sentence each, shown first
    warnings: list[str] = []
    nodes: list[NodeVerdict] = []  # only those that are not ok need be listed
    scopes: list[str] = []  # decided scopes, with or without a bundle
    recipe: list[str] = []
    knobs: list[KnobEntry] = []
    bundles: list[Bundle] = []
    figures: list[Figure] = []
    tables: list[Table] = []
    charts: list[Chart] = []
    matrices: list[Matrix] = []

    def __add__(self, other: "Findings") -> "Findings":
        joined = {name: items + getattr(other, name) for name, items in self}
        return Findings(**{**joined, "recipe": self.recipe or other.recipe})
