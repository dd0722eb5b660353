import base64
import re
from html.parser import HTMLParser
from xml.etree import ElementTree

import pandas as pd
import pytest
from click.testing import CliRunner

from gatbench.cli import main
from gatbench.report import (
    render_rows,
    write_tables,
)
from gatbench.report.bar_chart import render_bar_chart
from gatbench.report.formatting import strip_control_characters
from gatbench.report.html import render_html
from gatbench.report.ranking import group_results
from gatbench.rows import read_rows, to_frame, write_rows
from tests.support.row_factories import (
    make_comparison_rows,
    make_sweep_rows,
    make_timed_row,
    make_untimed_row,
)


class ParsedPage(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.sources, self.text = set(), [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "srcset", "href") and value[0] != "#"]

    def handle_data(self, data):
        self.text += [data] * bool(data.strip() and self.lasttag not in ("style", "title"))


def test_report_is_self_contained_and_starts_with_recommendation(tmp_path):
    rows = [
        *make_comparison_rows(),
        *make_sweep_rows(),
        make_timed_row("fused", 1, stage="attention", operators=(("aten::mm", 0.5),)),
    ]
    write_rows(tmp_path / "rows.json", to_frame(rows))
    result = CliRunner().invoke(main, ["report", str(tmp_path / "rows.json"), "--out", str(tmp_path / "a.html")])
    assert result.exit_code == 0, result.output
    page = ParsedPage((tmp_path / "a.html").read_text())
    recommendation = next(text for text in page.text if text.startswith("For toy (train, cpu) use fused"))
    sections = ["Implementations", "Time", "Throughput", "Memory", "Sweeps", "Intervals and profiles"]
    assert [text for text in page.text if text in [recommendation, *sections]] == [recommendation, *sections]
    assert page.text[page.text.index("pyg") + 1] == "baseline: the stock layer of PyTorch Geometric (PyG)"
    assert "aten::mm" in page.text and "On the CPU, toy (train, cpu): dense: out of memory: needs 427 GiB" in page.text
    assert len(page.sources) == 4 and all(source.startswith("data:") for source in page.sources)


def test_report_compares_captured_and_bfloat16_steps_with_default():
    settings = {1: {}, 0.25: {"captured": True}, 0.5: {"dtype": "bfloat16"}}
    rows = [
        make_timed_row("fused", seconds, device="cuda", gpu="Test GPU", **setting)
        for seconds, setting in settings.items()
    ]
    text = " ".join(" ".join(ParsedPage(render_html(to_frame(rows))).text).split())
    assert "GPU results" in text and "CPU results" not in text
    assert re.search(r"Captured steps .*captured 250 ms 4.00x faster Other dtypes .*bfloat16 500 ms 2.00x f", text)


def test_bar_chart_cuts_outlier_and_scales_other_bars():
    times = {"fused": 1, "dgl": 2, "pyg": 4, "dense": 1000}
    (group,) = group_results(to_frame([make_timed_row(name, seconds) for name, seconds in times.items()]))
    chart = ElementTree.fromstring(render_bar_chart([[group]]))
    fused, dgl, pyg, dense = [float(bar.get("width")) for bar in chart.findall("{*}g/{*}rect")][:4]
    assert (dgl, pyg) == (2 * fused, 4 * fused) and pyg < dense < 1.5 * pyg
    assert len(chart.findall(".//{*}path")) == 1 and "1,000 s, 500x slower" in chart.itertext()


def test_outputs_escape_user_supplied_names(tmp_path):
    tag, formula, other = "<script>", "=1+1", "a|[b](c) $x^$ \x1b[2J"
    rows = [
        make_timed_row(name, seconds, dataset=tag) for seconds, name in enumerate((tag, formula, other, "stage"), 1)
    ]
    rows += [make_untimed_row("x", "crashed", f"{tag}\n# heading", dataset=formula, hardware=tag)]
    frame = to_frame(rows)

    page = ParsedPage(render_html(frame))
    assert "script" not in page.tags and tag in map(str.strip, page.text)
    assert "\x1b" not in render_rows(frame)
    written = write_tables(frame, tmp_path)
    svgs = [base64.b64decode(source.split(",")[1]) for source in page.sources]
    for svg in [*svgs, (tmp_path / "chart.svg").read_bytes()]:
        assert {tag, strip_control_characters(other)} <= set(ElementTree.fromstring(svg).itertext())
    for text in [render_rows(frame, "md"), *(path.read_text() for path in written if path.suffix == ".md")]:
        assert "<" not in text and "&lt;script&gt;" in text and "\n# heading" not in text and "[b](c)" not in text
        assert len({len(re.findall(r"(?<!\\)\|", line)) for line in text.splitlines() if line.startswith("|")}) <= 1
    for path in (path for path in written if path.suffix == ".csv"):
        cells = set(pd.read_csv(path, header=None, dtype=str).stack())
        assert f"'{formula}" in cells and formula not in cells
    assert list(pd.read_csv(tmp_path / "time.csv").loc[0, ["stage", "stage (variant)"]]) == ["train", "4"]


@pytest.mark.parametrize("name", ["rows.json", "rows.html"])
def test_report_onto_row_file_fails_and_keeps_rows(run_gatbench, name):
    write_rows(name, to_frame(make_comparison_rows()[:1]))
    assert run_gatbench("report", name, "--out", name)[0] == 2
    assert len(read_rows(name)) == 1
