"""Drop-in replacements for `torch.nn`'s attention and Transformer modules."""

from fastattn.nn.decoding.cache import KeyValueCache
from fastattn.nn.decoding.cached_decoder import CachedDecoder
from fastattn.nn.recurrent.attention import BahdanauAttention, LuongAttention
from fastattn.nn.recurrent.memory import AttentionMemory
from fastattn.nn.transformer.layers import TransformerDecoderLayer, TransformerEncoderLayer
from fastattn.nn.transformer.model import Transformer
from fastattn.nn.transformer.multihead import MultiheadAttention
from fastattn.nn.transformer.stacks import TransformerDecoder, TransformerEncoder

__all__ = [
    "AttentionMemory",
    "BahdanauAttention",
    "CachedDecoder",
    "KeyValueCache",
    "LuongAttention",
    "MultiheadAttention",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
