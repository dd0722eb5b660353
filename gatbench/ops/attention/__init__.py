"""The fused attention operator."""
