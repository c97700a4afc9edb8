"""`MultiheadAttention`, the Transformer's layers and stacks, and the Transformer."""
