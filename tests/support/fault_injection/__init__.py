"""Correct kernels written in overridable steps, and copies of them with one injected fault each."""
