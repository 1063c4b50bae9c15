"""Charts as inline SVG without scripts, drawn by pygal."""

from typing import Any

from llama_index_crag.extras import require
from llama_index_crag.monitoring.report.markup import printable
from llama_index_crag.monitoring.report.sections import LineChart, ShareChart

_COLOURS = ("#2a8f7b", "#e9b345", "#c8462f", "#a9b2bd", "#3568b0", "#8a5bab", "#333c48")
_AXIS_LABELS = 7


def line_chart(chart: LineChart) -> str:
    drawing = _drawing(
        "XY", height=440, margin_bottom=45, x_title=printable(chart.x_label), y_title=printable(chart.y_label)
    )
    for name, points in chart.series.items():
        drawing.add(printable(name), [(float(x), float(y)) for x, y in points], dots_size=6 if len(points) == 1 else 2)
    return _svg(drawing)


def share_chart(chart: ShareChart) -> str:
    drawing = _drawing(
        "StackedBar",
        height=250,
        x_labels=[printable(label) for label in chart.labels],
        x_labels_major_every=len(chart.labels) // _AXIS_LABELS + 1,
        show_minor_x_labels=False,
        truncate_label=-1,
        y_labels=[0, 25, 50, 75, 100],
        value_formatter=lambda value: f"{value:.0f}%",
    )
    for name, shares in chart.series.items():
        drawing.add(printable(name), list(shares))
    return _svg(drawing)


def _drawing(kind: str, **options: Any) -> Any:
    style = require("pygal.style", "cli").Style(
        background="transparent",
        plot_background="transparent",
        foreground="#4a5462",
        foreground_strong="#4a5462",
        foreground_subtle="#d5dae0",
        guide_stroke_color="#d5dae0",
        major_guide_stroke_color="#d5dae0",
        opacity="1",
        colors=_COLOURS,
        font_family="system-ui, sans-serif",
        label_font_size=12,
        major_label_font_size=12,
        title_font_size=13,
        legend_font_size=13,
    )
    return getattr(require("pygal", "cli"), kind)(
        width=1000, style=style, js=[], legend_at_bottom=True, legend_at_bottom_columns=4, truncate_legend=-1, **options
    )


def _svg(drawing: Any) -> str:
    root = drawing.render_tree()
    for parent in list(root.iter()):
        for child in list(parent):
            # pygal's data for its tooltip script, and its comments.
            if not isinstance(child.tag, str) or child.tag in ("script", "desc", "title"):
                parent.remove(child)
    return str(require("pygal.etree", "cli").etree.tostring(root, encoding="unicode"))  # lxml, if it is installed.
