"""`gatbench verify`."""

from typing import Any

import click


@click.command()
@click.option(
    "--variant",
    "variants",
    multiple=True,
    metavar="V",
    help="A variant, a baseline, an entry point or path/to/kernel.py:attend. Repeatable. [default: the four variants]",
)
@click.option("--score", "scores", multiple=True, default=["gat"], help="gat, const, gatv2, mlp or dot. Repeatable.")
@click.option("--device", default="cpu", help="cpu, cuda or cuda:N.")
@click.option(
    "--dtype", "dtypes", multiple=True, help="float32, float64, float16 or bfloat16. Repeatable. [default: all]"
)
@click.option("--quick", is_flag=True, help="Run one small case of each kind, for an interpreter or a sanitizer.")
@click.option("--forward-only", is_flag=True, help="Check only the outputs, without dropout, for an inference kernel.")
@click.option("--timeout", type=float, default=120, help="Seconds that one case may take, including compilation.")
def command(**options: Any) -> None:
    """Check outputs and gradients against the float64 reference.

    The exit status is 0 if every available implementation passes, and 1 if one fails. Each failure is reported with
    its likely cause and the smallest graph found that reproduces it.
    """
    from gatbench.verify import verify_in_workers

    has_failure = False
    for verdict in verify_in_workers(**options):
        click.echo(f"{verdict}\n" if verdict.faults else verdict)
        has_failure |= verdict.load_error is None and not verdict.passed
    raise SystemExit(1 if has_failure else 0)
