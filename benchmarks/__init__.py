"""Benchmarks beside stock PyTorch. Run them with `pytest benchmarks`."""
