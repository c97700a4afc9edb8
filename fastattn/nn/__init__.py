"""Drop-in replacements for `torch.nn`'s attention and Transformer modules."""

from fastattn.nn.layers import TransformerDecoderLayer, TransformerEncoderLayer
from fastattn.nn.multihead import MultiheadAttention
from fastattn.nn.stacks import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
