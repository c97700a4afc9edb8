"""Each operation in plain PyTorch: its definition, its CPU path and the oracle of its tests."""
