"""Drop-in replacements for `torch.nn`'s attention and Transformer modules."""

import sys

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

# A pickled model names its classes' modules, and these are where 0.1.0 had them.
_MOVED = {
    "cache": KeyValueCache,
    "cached_decoder": CachedDecoder,
    "layers": TransformerEncoderLayer,
    "memory": AttentionMemory,
    "multihead": MultiheadAttention,
    "rnn_attention": LuongAttention,
    "stacks": TransformerEncoder,
}
for _old, _new in _MOVED.items():
    sys.modules[f"{__name__}.{_old}"] = globals()[_old] = sys.modules[_new.__module__]
