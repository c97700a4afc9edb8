"""Drop-in replacements for `torch.nn`'s attention and Transformer modules."""

from fastattn.nn.layers import TransformerDecoderLayer, TransformerEncoderLayer
from fastattn.nn.memory import AttentionMemory
from fastattn.nn.multihead import MultiheadAttention
from fastattn.nn.rnn_attention import BahdanauAttention, LuongAttention
from fastattn.nn.stacks import Transformer, TransformerDecoder, TransformerEncoder

__all__ = [
    "AttentionMemory",
    "BahdanauAttention",
    "LuongAttention",
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
