"""The bar chart of time and memory. It is written as SVG directly, so it needs no plotting library."""

import textwrap
import zlib
from collections.abc import Sequence
from html import escape
from statistics import median_low

from gatbench.report.formatting import format_bytes, format_duration, format_status, strip_control_characters
from gatbench.report.ranking import ResultGroup, select_headline_groups
from gatbench.report.text_tables import format_comparison
from gatbench.report.titles import format_conditions, format_subject

OUTLIER_FACTOR = 5  # An outlier exceeds this multiple of both the median and the reference's value.
_MIN_OUTLIER_GAP = 2  # An outlier must also exceed this multiple of the next smaller value.
_MAX_COLUMNS = 3
_MAX_SETTINGS = 4
_MAX_NAME_LENGTH = 28
_COLOURS = {
    **{"fused": "#0072b2", "edge_softmax": "#009e73", "udf": "#e69f00", "dense": "#cc79a7"},
    **{"dgl": "#4d4d4d", "pyg": "#8c8c8c", "pyg_compiled": "#b3a58c"},
    **{"accelerated": "#0072b2", "accelerated_compiled": "#56b4e9", "stock": "#8c8c8c", "compiled": "#b3a58c"},
}
_PLUGIN_COLOURS = ("#d55e00", "#56b4e9", "#7b3294", "#a6761d", "#b2182b")
# In pixels.
_FONT_SIZE = 12
_CHARACTER_WIDTH = 6.8  # an upper estimate of the mean for the viewer's sans-serif font
_LINE_HEIGHT = 18
_BAR_HEIGHT = 12
_BAR_LENGTH = 120  # of the longest bar that is not cut
_CUT_BAR_LENGTH = 142
_MARGIN = 10


def render_summary_chart(groups: Sequence[ResultGroup]) -> str:
    """Draw the largest data sets of the main settings in `groups`, of which one must have a timed row, as SVG."""
    timed_groups = [group for group in select_headline_groups(groups) if group.ranked]
    candidates = [group for group in timed_groups if not group.workload.fanout] or timed_groups
    groups_by_setting: dict[str, list[ResultGroup]] = {}
    for group in candidates:
        groups_by_setting.setdefault(format_conditions(group.workload._replace(recipe="")), []).append(group)
    # A line for each setting that covers several data sets, or else a single line.
    lines = [line for line in groups_by_setting.values() if len(line) > 1] or [candidates]
    layout = [line[-_MAX_COLUMNS:] for line in lines[:_MAX_SETTINGS]]
    devices = dict.fromkeys(group.workload.gpu or group.workload.hardware for line in layout for group in line)
    return render_bar_chart(layout, "; ".join(devices))


def render_bar_chart(layout: Sequence[Sequence[ResultGroup]], footer: str = "") -> str:
    """Draw a panel of time and memory bars for each group.

    Args:
        layout: The groups in each line of panels. Each must have a ranked row.
        footer: Text to put under the panels.

    Returns:
        An SVG document.
    """
    groups = [group for line in layout for group in line]
    name_width = _get_text_width(max((truncate_name(row.variant) for group in groups for row in group.rows), key=len))
    label_width = _get_text_width(" " * 23)  # such as "1.23 ms, 1,000x slower"
    panel_width, elements, y = name_width + _CUT_BAR_LENGTH + label_width + _MARGIN, [], 0
    for line in layout:
        titles = [_wrap_title(group, panel_width) for group in line]
        bar_count, title_line_count = max(len(group.rows) for group in line), max(map(len, titles))
        for column, (group, title) in enumerate(zip(line, titles, strict=True)):
            elements.append(f'<g transform="translate({_MARGIN + column * panel_width} {y})">')
            elements += [
                _draw_text(0, index + 1, text, 'font-weight="bold"' * (index == 0)) for index, text in enumerate(title)
            ]
            elements += _draw_panel(group, name_width, title_line_count + 1, title_line_count + bar_count + 2.4)
            elements.append("</g>")
        y += round((title_line_count + 2 * bar_count + 3.2) * _LINE_HEIGHT)
    width = 2 * _MARGIN + panel_width * max(map(len, layout))
    for text in textwrap.wrap(footer, int((width - _MARGIN) / _CHARACTER_WIDTH)):
        y += _LINE_HEIGHT
        elements.append(_draw_text(_MARGIN, (y - 6) / _LINE_HEIGHT, text, 'fill="#666"'))
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{y}" viewBox="0 0 {width} {y}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="{_FONT_SIZE}" fill="#1c1e21">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="#fff"/>', *elements, "</svg>\n"])


def find_axis_limit(values: Sequence[float], reference_value: float) -> float:
    """Return the largest of the positive `values` that is no outlier, or 0 if there is none. NaN is ignored."""
    positive_values = [value for value in values if value > 0] or [0]
    threshold = OUTLIER_FACTOR * max(median_low(positive_values), reference_value if reference_value > 0 else 0)
    limit = 0.0
    for value in sorted(positive_values):
        if value <= max(threshold, _MIN_OUTLIER_GAP * limit):
            limit = value
    return limit


def get_colour(name: str) -> str:
    """Return the colour of the implementation `name`, which is the same in every figure."""
    return _COLOURS.get(name, _PLUGIN_COLOURS[zlib.crc32(name.encode()) % len(_PLUGIN_COLOURS)])


def truncate_name(name: str) -> str:
    """Keep the end of a long `name`, which for a plug-in is the file and the function."""
    name = strip_control_characters(name)
    return name if len(name) <= _MAX_NAME_LENGTH else f"…{name[1 - _MAX_NAME_LENGTH :]}"


def _wrap_title(group: ResultGroup, width: int) -> list[str]:
    texts = format_subject(group.workload), format_conditions(group.workload)
    return [line for text in texts for line in textwrap.wrap(text, int(width / _CHARACTER_WIDTH) - 4)]


def _draw_panel(group: ResultGroup, name_width: int, time_line: float, memory_line: float) -> list[str]:
    """Draw the bars of time below the text line number `time_line`, and those of memory below `memory_line`."""
    assert group.reference is not None
    time_labels = [
        format_duration(row.seconds) + (f", {format_comparison(speedup)}" if speedup else "")
        for row in group.ranked
        for speedup in [group.speedups.get(row.variant)]
    ]
    time_heading = "time per step" + f", compared with {truncate_name(group.reference.variant)}" * bool(group.speedups)
    memory_labels = [format_bytes(row.peak_bytes) or "not measured" for row in group.ranked]
    return [
        _draw_text(0, time_line, time_heading, 'fill="#666"'),
        *_draw_bars(group, "seconds", time_labels, name_width, time_line + 1),
        _draw_text(0, memory_line, "peak memory", 'fill="#666"'),
        *_draw_bars(group, "peak_bytes", memory_labels, name_width, memory_line + 1),
    ]


def _draw_bars(group: ResultGroup, column: str, labels: list[str], x: int, first_line: float) -> list[str]:
    """Draw a bar for `column` of each ranked row, with a gap in that of an outlier, and each failed row's status."""
    failed_rows = [row for row in group.failed if not row.limit]
    values = [getattr(row, column) for row in group.ranked]
    limit, elements = find_axis_limit(values, getattr(group.reference, column)), []
    for index, (row, value, label) in enumerate(
        zip(
            (*group.ranked, *failed_rows),
            values + [0] * len(failed_rows),
            labels + [format_status(row.status) for row in failed_rows],
            strict=True,
        )
    ):
        length = _CUT_BAR_LENGTH if value > limit else max(1, _BAR_LENGTH * value / limit) if value > 0 else 0
        top = (first_line + index) * _LINE_HEIGHT - _BAR_HEIGHT + 2
        elements += [
            _draw_text(x - 6, first_line + index, truncate_name(row.variant), 'text-anchor="end"'),
            f'<rect x="{x}" y="{top:g}" width="{length:.1f}" height="{_BAR_HEIGHT}" fill="{get_colour(row.variant)}"/>',
            _draw_text(x + length + 4, first_line + index, label),
        ]
        if value > limit:
            slashes = f"M{x + _BAR_LENGTH + 4} {top + _BAR_HEIGHT + 1:g}l5 -14m1 14l5 -14"
            elements.append(f'<path d="{slashes}" stroke="#fff" stroke-width="3"/>')
    return elements


def _draw_text(x: float, line: float, text: str, attributes: str = "") -> str:
    opening = " ".join(filter(None, [f'text x="{x:.0f}" y="{line * _LINE_HEIGHT:.0f}"', attributes]))
    return f"<{opening}>{escape(strip_control_characters(text))}</text>"


def _get_text_width(text: str) -> int:
    return round(len(text) * _CHARACTER_WIDTH) + 6
