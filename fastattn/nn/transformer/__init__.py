"""`MultiheadAttention`, the Transformer's layers and stacks, and the Transformer."""

from fastattn.nn.transformer.model import Transformer

__all__ = ["Transformer"]  # pickles of 0.1.0 look for it here
