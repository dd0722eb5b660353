"""`forward_only` checks the outputs of an inference kernel, and nothing that only training needs."""

import pytest
import torch

from gatbench.verify import verify
from tests.support.fault_injection.edge_faults import EDGE_FAULTS, CorrectEdgeKernel
from tests.support.fault_injection.layer_faults import CorrectLayer


class InferenceKernel(CorrectEdgeKernel):
    def aggregate_values(self, graph, weights, values):
        assert not torch.is_grad_enabled() and self.dropout == 0
        return super().aggregate_values(graph, weights, values)


class InferenceLayer(CorrectLayer):
    def attend_layer(self, graph, inputs):
        assert not torch.is_grad_enabled() and inputs.dropout == 0
        return super().attend_layer(graph, inputs)


@pytest.mark.parametrize("kernel_class", [InferenceKernel, InferenceLayer])
def test_inference_kernel_passes_only_in_forward_only_mode(kernel_class):
    verdict = verify(kernel_class(), dtypes="float32", quick=True, forward_only=True)
    assert verdict and "(gat, cpu, forward only)" in str(verdict)
    assert not verify(kernel_class(), dtypes="float32", quick=True, max_faults=1)


@pytest.mark.parametrize("name", ["divide_by_zero_in_masked_rows", "ignore_strides-edge_values"])
def test_output_fault_is_diagnosed_without_gradients(name):
    kernel_class, cause, _, _ = EDGE_FAULTS[name]

    class FaultyKernel(kernel_class, InferenceKernel):
        pass

    (fault,) = verify(FaultyKernel(), dtypes="float32", quick=True, forward_only=True, max_faults=1).faults
    assert cause in fault.cause and fault.symptom.startswith("out[") and fault.case.forward_only
