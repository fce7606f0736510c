"""Measurements behind the figures in docs/benchmarks. Run one from the root, as `python -m benchmarks.codec`."""
