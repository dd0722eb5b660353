"""Numba and Triton kernels. They take and return tensors, never a Graph, a Score or an nn.Module."""
