"""Benchmarks of whole models. `python -m benchmarks` runs the microbenchmarks, as `xqa bench` does."""
