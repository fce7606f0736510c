"""Measurements behind the figures in docs/. Run one from the repository's root, as `python -m benchmarks.codec`."""
