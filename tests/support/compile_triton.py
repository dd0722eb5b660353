"""Compiles what the CUDA backend would launch, for a GPU that need not be present.

Usage: compile_triton.py CAPABILITY OUTPUT_DIRECTORY CASE...

A case is `layer-HEADSxWIDTH`, or `SCORE-HEADSxWIDTH-DTYPE-DROPOUT-EDGES` for `attend`, where EDGES is `dense` or
`projected` and trailing parts are optional. It writes CASE.KERNEL.INDEX.ttgir and .ptx.
"""

import sys
from itertools import count
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import mangle_type

from gatbench import GATLayer, Graph
from gatbench.edge_inputs import EdgeInputs, EdgeProjection
from gatbench.ops import cuda_matmul, cuda_node_terms
from gatbench.ops.attention import op
from gatbench.ops.attention.cuda import launch
from gatbench.scores import SCORES, Score
from gatbench.variants import fused

file_indices = count()


def compile_kernel(kernel, *arguments, grid, warmup, **options):
    signature, constants, attributes = {}, {}, {}
    for index, (parameter, value) in enumerate(zip(kernel.params, arguments, strict=True)):
        if parameter.is_constexpr or value is None:
            signature[parameter.name], constants[parameter.name] = "constexpr", value
        elif isinstance(value, int):
            signature[parameter.name] = "i64"
        else:
            signature[parameter.name], attributes[index,] = mangle_type(value), [["tt.divisibility", 16]]
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    compiled = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options)
    assert compiled.asm["cubin"]
    stem = f"{case}.{kernel.__name__}.{next(file_indices)}"
    for suffix in ("ttgir", "ptx"):
        Path(sys.argv[2], f"{stem}.{suffix}").write_text(compiled.asm[suffix])


def make_edge_inputs(kind, edge_count, term_shape, heads, width):
    def make_operand(*shape):
        if kind == "projected" and len(shape) == 2:
            return EdgeProjection(torch.zeros(edge_count, 8, requires_grad=True), torch.zeros(*shape, 8))
        return torch.zeros(edge_count, *shape)

    operands = make_operand(*term_shape), make_operand(heads, width), make_operand(heads)
    return EdgeInputs(*operands, torch.ones(edge_count, dtype=torch.bool)).to_keywords()


def run_case(kind, shape, dtype="float32", dropout="0", edge_inputs=None):
    heads, width = map(int, shape.split("x"))
    graph = Graph([0] * 100, [1] * 100, 2)  # a hub, so that the merge kernels are launched too
    if kind in ("layer", "mean"):
        layer = GATLayer(heads * width, width, heads, kind == "layer", residual=True, activation=torch.nn.ELU())
        out = layer(graph, torch.zeros(2, heads * width))
    elif kind == "terms":
        shapes = (5, heads * width), (heads, width), (heads, width)
        out = cuda_node_terms.NodeTermsFunction.apply(*(torch.zeros(shape, requires_grad=True) for shape in shapes))[0]
    elif kind == "matmul":
        cuda_matmul.multiply_matrices(torch.zeros(300, heads), torch.zeros(heads, width))
        cuda_matmul.multiply_matrices(torch.zeros(300, heads), torch.zeros(300, width), is_transposed=True)
        return
    else:
        properties = SCORES[kind]
        term_shape = properties.get_term_shape(heads, width)
        shapes = [(2, *term_shape), (2, *term_shape), (2, heads, width)]
        shapes += [term_shape] * properties.has_weight + [(heads,)] * properties.has_bias
        inputs = [torch.zeros(shape, dtype=getattr(torch, dtype), requires_grad=True) for shape in shapes]
        edges = make_edge_inputs(edge_inputs, graph.num_edges, term_shape, heads, width) if edge_inputs else {}
        out = fused.attend(graph, *inputs[:3], Score(kind, 0.2, *inputs[3:]), float(dropout), **edges)
    out.sum().backward()


if __name__ == "__main__":
    triton.JITFunction.run, op.get_backend = compile_kernel, lambda device_type: launch
    for case in sys.argv[3:]:
        run_case(*case.split("-"))
