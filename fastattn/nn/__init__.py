"""Drop-in replacements for `torch.nn`'s attention and Transformer modules.

Each subclasses torch's, and has its arguments, its state dict and its seeded initial weights. The
results are those of torch's slow path, which its layers take for training, and not of its fast path
for inference. So a finite float mask, tanh GELU, LoRA and a changed `activation` count in eval too.
For batch-first inference on the CPU, the layers call the fast path wherever the two agree, unless
`torch.backends.mha.set_fastpath_enabled(False)` has turned it off.

These cases differ from torch:

- A causal hint without a mask applies causality, aligned top-left. torch raises, or attends to
  everything.
- With `add_bias_kv` or `add_zero_attn`, the appended keys stay visible under a causal hint.
- A causal mask that requires a gradient gets it. In torch it may get none.
- A query whose keys are all masked has zero weights, so `out_proj`'s bias comes out. torch gives
  NaN with weights and on its fast path.
- In eval without gradients, torch's nested tensors leave zeros over an encoder's padding. So do we,
  but not with `unpad=False`, or under a padding mask that holds a finite bias above -1e4.
- `mask_check=False` with padding that isn't at the end gives right results.
- Every class takes nested input, strided or jagged, in training too, and pads it inside. That needs
  `batch_first=True`, and takes no mask but the causal hint.
- An `out_proj` that accelerate has offloaded is called, which loads its weights. Any other
  parameter that is left on meta raises ValueError. torch raises or returns garbage for both.
- Masks of two dtypes in one call give no warning.
- Bad arguments to `forward` raise ValueError or TypeError. So do True as a dropout rate, a mask in
  a flag's place, and an `eps` that isn't finite. The constructors raise torch's errors, but
  ValueError for more than 10,000 layers or a weight that the device can't hold.

Two quirks of torch's remain. `MultiheadAttention` doesn't call `out_proj` unless that is sharded or
offloaded, so a hook on it doesn't run. And a copy of a decoder layer whose activation is a module
falls back to ReLU, so give a decoder its activation as a string or a function.
"""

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
