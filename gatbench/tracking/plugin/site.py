"""Makes the pages of `asv publish` show each benchmark's title, complete parameter values and memory units."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

# For each script of the pinned asv, the text to replace and its replacement.
SCRIPT_REPLACEMENTS = {
    "asv.js": {
        f"['{prefix}', '{name}bytes'": f"[' {prefix}B', '{name}bytes'"
        for prefix, name in {"": "", "k": "kilo", "M": "mega", "G": "giga", "T": "tera"}.items()
    },
    "graphdisplay.js": {
        ".text(bm_name)": ".text($.asv.main_json.benchmarks[bm_name].pretty_name || bm_name)",
        'key + "-" + value': 'key + ": " + value',
    },
    "regressions.js": {
        ".text(benchmark_name)": ".text(benchmark_name.replace("
        "/^[^(]*/, name => ($.asv.main_json.benchmarks[name].pretty_name || name) + ' '))",
    },
}
STYLE = """
#group-tracked > h1 { display: none; }
.asv-navigation .btn-group { display: flex; flex-flow: row wrap; }
.asv-navigation .btn-group > .btn { flex: 1 1 auto; width: auto; white-space: normal; overflow-wrap: anywhere; }
.asv-navigation .btn-group-vertical > .btn { flex-basis: 100%; }
"""


def publish_site(publish: Callable[..., None], conf: Any, **options: Any) -> None:
    """Call asv's `Publish.run`, which is `publish`, with `conf` and `options`, and edit the files that it wrote."""
    publish(conf, **options)
    for name, replacements in SCRIPT_REPLACEMENTS.items():
        path = Path(conf.html_dir, name)
        script = path.read_text(encoding="utf-8")
        for original, replacement in replacements.items():
            script = script.replace(original, replacement)
        path.write_text(script, encoding="utf-8")
    with Path(conf.html_dir, "asv.css").open("a") as file:
        file.write(STYLE)
