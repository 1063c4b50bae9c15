"""What a page is made of. Every string in these is plain text, never markup."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Link:
    """Shown as plain text unless `url` is http or https."""

    url: str
    text: str = ""


Cell = str | int | float | Link | Sequence[str | Link] | None


@dataclass(frozen=True)
class Text:
    text: str
    heading: str = ""
    warning: bool = False


@dataclass(frozen=True)
class Figures:
    """Headline figures, by their labels."""

    figures: Mapping[str, str]
    heading: str = ""


@dataclass(frozen=True)
class Table:
    """A cell that is a sequence shows one item a line."""

    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    heading: str = ""


@dataclass(frozen=True)
class LineChart:
    """`series` maps a name to its (x, y) points. A series of one point shows as a marker."""

    x_label: str
    y_label: str
    series: Mapping[str, Sequence[tuple[float, float]]]
    heading: str = ""


@dataclass(frozen=True)
class ShareChart:
    """Stacked bars. `series` maps a name to one percentage for each label, or None where there is no data."""

    labels: Sequence[str]
    series: Mapping[str, Sequence[float | None]]
    heading: str = ""


Section = Text | Figures | Table | LineChart | ShareChart
