"""Tables, figures, the HTML report and the regression check for result rows. This package loads without torch."""

from gatbench.report.html import write_report
from gatbench.report.ranking import estimate_speedup
from gatbench.report.regressions import check_regressions
from gatbench.report.sources import find_row_file, get_asv_rows_path, load_results
from gatbench.report.sweeps import describe_baseline_speedups, describe_crossovers, plot_sweep
from gatbench.report.tables import write_tables
from gatbench.report.terminal import render_rows

__all__ = [
    "check_regressions",
    "describe_baseline_speedups",
    "describe_crossovers",
    "estimate_speedup",
    "find_row_file",
    "get_asv_rows_path",
    "load_results",
    "plot_sweep",
    "render_rows",
    "write_report",
    "write_tables",
]
