"""Compares the tensor-core matmul with cuBLAS in float32, on the products of the PPI and ogbn-arxiv models.

python benchmarks/studies/cuda_matmul.py
"""

from functools import partial
from itertools import product

import click
import pandas as pd
import torch

from gatbench.ops import cuda_matmul
from gatbench.runtime.devices import measure_seconds

SHAPES = ((169_343, 128, 128), (169_343, 128, 40), (3144, 1024, 1024), (3144, 1024, 726))  # rows, inputs, outputs
MEANS = (0.0, 3.0)  # of the operands; with a positive mean, truncation in the accumulator adds up
CALLS, REPEATS = 20, 5


@click.command()
def run_study() -> None:
    """Print the time and the relative error against float64 of both matmuls, for each product of a layer."""
    if not cuda_matmul.is_available():
        raise click.ClickException("This needs Triton 3.6 or later, and a GPU with compute capability 8.0 or higher.")
    torch.set_float32_matmul_precision("highest")
    device, rows = torch.device("cuda"), []
    for (row_count, in_features, out_features), mean in product(SHAPES, MEANS):
        shapes = (row_count, in_features), (out_features, in_features), (row_count, out_features)
        x, weight, grad = (torch.randn(shape, device=device) + mean for shape in shapes)
        products = {"output": (x, weight.T, False), "grad_x": (grad, weight, False), "grad_weight": (grad, x, True)}
        for name, (a, b, is_transposed) in products.items():
            left = a.T if is_transposed else a
            expected = left.double() @ b.double()
            row = {"shape": f"{row_count}x{in_features}x{out_features}", "mean": mean, "product": name}
            for routine, multiply in (
                ("cublas", partial(torch.mm, left, b)),
                ("triton", partial(cuda_matmul.multiply_matrices, a, b, None, is_transposed)),
            ):
                row[f"{routine}_error"] = float((multiply() - expected).norm() / expected.norm())
                row[f"{routine}_us"] = 1e6 * min(measure_seconds(multiply, device, CALLS) for _ in range(REPEATS))
            rows.append(row)
    click.echo(pd.DataFrame(rows).to_markdown(index=False, floatfmt=".3g"))
    click.echo(f"\n{torch.cuda.get_device_name()}, compute capability {torch.cuda.get_device_capability()}")


if __name__ == "__main__":
    run_study()
