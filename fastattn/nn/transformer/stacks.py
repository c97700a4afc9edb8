"""The encoder and the decoder.

One residual stream runs through all the plain layers of a stack, so a pre-norm layer's last sum is
fused with the next layer's first norm, or with the stack's own. A stack that unpads packs the
real tokens into that stream before its first layer, and unpacks them after its last.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fastattn.blocks.batch import Batch
from fastattn.blocks.block import Block, Norm, weight_names
from fastattn.blocks.graphs.cache import note_uncaptured
from fastattn.blocks.graphs.graph import LayerCall
from fastattn.blocks.guards import inherits, is_plain
from fastattn.blocks.layer import Described
from fastattn.blocks.masks import as_floats, is_causal_mask, length, spelled_out, with_hint
from fastattn.blocks.packing import Lengths, check_lengths
from fastattn.blocks.parts import describe_norm
from fastattn.blocks.sharded import is_sharded
from fastattn.blocks.stack import Driver
from fastattn.blocks.stream import Stream, normalize, total
from fastattn.blocks.weights import check_weights, fetch
from fastattn.blocks.wrapped import own_forward, runs_forward_of
from fastattn.checks.arguments import check_is_tensor
from fastattn.checks.layers import SOURCE_OF_STACK, Masks, as_bool
from fastattn.checks.sizes import check_depth, check_fits
from fastattn.nn.tracing import traced_forward
from fastattn.nn.transformer.describe import is_batch_first
from fastattn.nn.transformer.layers import (
    DECODER_LAYERS,
    ENCODER_LAYERS,
    TransformerDecoderLayer,
    TransformerEncoderLayer,
    check_decoding,
    check_encoding,
    describe,
    encode_natively,
    entering,
    own_masks,
    unshared_memory,
    without_unread_masks,
)
from fastattn.nn.transformer.multihead import MultiheadAttention
from fastattn.nn.transformer.nested import nest_like, unnest_keys
from fastattn.nn.transformer.skipped import mark_skipped
from fastattn.nn.transformer.unpad import (
    Packed,
    check_unpad,
    dropped_by_nesting,
    pack_decoding,
    pack_encoding,
    torch_would_nest,
    unpad_of,
    zero_padding,
)


class TransformerEncoder(nn.TransformerEncoder):
    """`torch.nn.TransformerEncoder` on the fused kernels. Its layer may be the stock one.

    With `unpad=True` no work is spent on padding, whose outputs are zero before the final norm.
    None does so where torch's encoder would, and False never does. It takes one host sync, unless
    `forward` is given `src_lengths` on the host, beside a mask that pads each sequence after them.
    An attention mask has to be causal, or all False or zero.

    `token_budget` is the most real tokens in a batch. The stack then packs into that many rows, or
    into the padded batch's if those are fewer, with no host sync, so it can be compiled or
    captured. A side without a padding mask isn't counted. With any attention mask the stack runs
    padded, unless the causal hint stands for it. The host can't choose a path by a mask that it
    doesn't read, so under a budget these are errors:

    - The batch has more real tokens than the budget.
    - A padding mask holds numbers other than 0 and -inf.
    - A `Transformer`'s `memory_key_padding_mask` has other values than its source's.
    - A window spans padding between real tokens, or a causal or windowed cross-attention has
      padding that isn't trailing.
    - A mask beside the causal hint shows a later key, or is more than causal while some padding
      isn't trailing. That also holds where `forward` is given the lengths.

    The error is ValueError in eager code on the CPU, under `torch.autograd.detect_anomaly()`, and
    for given lengths that are over the budget. It is RuntimeError in compiled code on the CPU, and
    otherwise a device-side assertion. Inductor drops assertions on ROCm and with
    `assert_indirect_indexing=False`, where a batch over the budget gives NaN.

    `unpad` and `token_budget` are attributes, which hold in eval too.
    """

    unpad: bool | None = None  # also that of a stock module which has become one of ours
    token_budget: int | None = None
    cuda_graph: bool | None = None
    _slow_forward = traced_forward

    def __init__(
        self,
        encoder_layer: nn.TransformerEncoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
        *,
        unpad: bool | None = None,
        token_budget: int | None = None,
    ) -> None:
        _check_copies(encoder_layer, num_layers)
        super().__init__(encoder_layer, num_layers, norm, enable_nested_tensor, mask_check)
        adopt(self.layers)
        set_unpad(self, unpad, token_budget)

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
        *,
        src_lengths: Lengths = None,
    ) -> Tensor:
        check_is_tensor("src", src)
        check_lengths("src_lengths", src_lengths, "src_key_padding_mask", src_key_padding_mask)
        layers = tuple(self.layers)
        if not layers:
            return finish(self, Stream(src))
        first = layers[0]
        masks = _masks(mask, src_key_padding_mask, "is_causal", is_causal, src, layers)
        plain = [is_plain(layer, *ENCODER_LAYERS) for layer in layers]
        native = all(plain) or all(map(_keeps_stock_forward, layers))
        unpad = unpad_of(self)
        nests = unpad is None and torch_would_nest(self, first, src, masks)
        if native and not (unpad and masks.padding is not None) and not (nests and masks.causal):
            output = encode_natively(layers, src, masks, SOURCE_OF_STACK, nests)
            if output is not None:
                return output if self.norm is None else self.norm(output)

        x, masks = unnest_keys("src", src, masks, first)
        if src.is_nested:
            nests = unpad is None and torch_would_nest(self, first, x, masks)
        zeroed = None
        if masks.padding is not None and (unpad or nests):
            packed = pack_encoding(layers, x, masks, src_lengths, bool(unpad), self.token_budget)
            if isinstance(packed, Packed):
                output = nest_like(_drive_packed(self, packed, x), src)
                return mark_skipped(output) if unpad else output
            if packed.zeroes_padding and unpad:
                zeroed = masks.padding
            elif packed.zeroes_padding and nests:  # torch's nested tensor would hold no padding
                zeroed = dropped_by_nesting(masks.padding)
                x = zero_padding(Stream(x), zeroed, first).residual

        output = nest_like(_drive(self, x, Batch(masks), plain, zeroed), src)
        return mark_skipped(output) if unpad and zeroed is not None else output


class TransformerDecoder(nn.TransformerDecoder):
    """`torch.nn.TransformerDecoder` on the fused kernels. Its layer may be the stock one.

    `unpad=True` skips the padding of the target and of the memory, as in `TransformerEncoder`.
    `token_budget` holds for each of the two.
    """

    unpad: bool | None = None
    token_budget: int | None = None
    cuda_graph: bool | None = None
    _slow_forward = traced_forward

    def __init__(
        self,
        decoder_layer: nn.TransformerDecoderLayer,
        num_layers: int,
        norm: nn.Module | None = None,
        *,
        unpad: bool | None = None,
        token_budget: int | None = None,
    ) -> None:
        _check_copies(decoder_layer, num_layers)
        super().__init__(decoder_layer, num_layers, norm)
        adopt(self.layers)
        set_unpad(self, unpad, token_budget)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
        *,
        tgt_lengths: Lengths = None,
        memory_lengths: Lengths = None,
    ) -> Tensor:
        check_is_tensor("tgt", tgt)
        check_is_tensor("memory", memory)
        check_lengths("tgt_lengths", tgt_lengths, "tgt_key_padding_mask", tgt_key_padding_mask)
        check_lengths(
            "memory_lengths", memory_lengths, "memory_key_padding_mask", memory_key_padding_mask
        )
        layers = tuple(self.layers)
        if not layers:
            return finish(self, Stream(tgt))
        first = layers[0]
        own = _masks(tgt_mask, tgt_key_padding_mask, "tgt_is_causal", tgt_is_causal, tgt, layers)
        cross = with_hint(
            memory_mask, memory_key_padding_mask, as_bool("memory_is_causal", memory_is_causal)
        )
        x, own = unnest_keys("tgt", tgt, own, first)
        memory, cross = unnest_keys("memory", memory, cross, first)
        zeroed = None
        if unpad_of(self) and (own.padding is not None or cross.padding is not None):
            lengths = tgt_lengths, memory_lengths
            packed = pack_decoding(layers, x, Batch(own, cross, memory), lengths, self.token_budget)
            if isinstance(packed, Packed):
                return nest_like(_drive_packed(self, packed, x, memory), tgt)
            zeroed = own.padding if packed.zeroes_padding else None

        plain = [is_plain(layer, *DECODER_LAYERS) for layer in layers]
        return nest_like(_drive(self, x, Batch(own, cross, memory), plain, zeroed), tgt)


# Ours keep no state beyond the stock classes', so changing `__class__` makes one of the other.
PARTS: dict[type, type] = {
    nn.MultiheadAttention: MultiheadAttention,
    nn.TransformerEncoderLayer: TransformerEncoderLayer,
    nn.TransformerDecoderLayer: TransformerDecoderLayer,
    nn.TransformerEncoder: TransformerEncoder,
    nn.TransformerDecoder: TransformerDecoder,
}


def adopt(built: nn.Module) -> None:
    """Make ours of the stock modules that a stock constructor has just built or copied."""
    for module in built.modules():
        if type(module) in PARTS:
            module.__class__ = PARTS[type(module)]


def _check_copies(layer: nn.Module, num_layers: int) -> None:
    check_depth(num_layers=num_layers)
    if isinstance(layer, nn.Module) and isinstance(num_layers, int):
        if weights := list(layer.parameters()):
            size = num_layers * sum(weight.nbytes for weight in weights if not is_lazy(weight))
            check_fits("the layers", size, weights[0].device, num_layers=num_layers)


def _keeps_stock_forward(layer: nn.Module) -> bool:
    """Of a subclass. Torch's own CPU path serves it too, unless it overrides a block."""
    return (
        is_plain(layer, type(layer))
        and inherits(layer, "__call__", nn.Module)
        and own_forward(layer) is nn.TransformerEncoderLayer.forward
    )


def set_unpad(stack: Any, unpad: bool | None, token_budget: int | None) -> None:
    check_unpad(unpad, token_budget)
    if unpad is not None:
        stack.unpad = unpad
    if token_budget is not None:
        stack.token_budget = token_budget


def _masks(
    mask: Tensor | None, padding: Tensor | None, name: str, hint: bool | None, x: Tensor,
    layers: tuple[nn.Module, ...],
) -> Masks:  # fmt: skip
    """Those of a stack's self-attention. `name` is the hint's."""
    if hint is not None or not isinstance(mask, Tensor) or x.is_nested or x.dim() < 2:
        return own_masks(layers, x, mask, padding, name, hint)
    return Masks(mask, padding, is_causal_mask(mask, length(x, is_batch_first(layers[0]))))


def finish(stack: Any, stream: Stream) -> Tensor:
    if stack.norm is None:
        return total(stream)
    norm = describe_norm(stack, "norm")
    weights = fetch(stack, weight_names(norm))
    check_weights(type(stack).__name__, weights, stream.residual)
    return normalize(norm, weights, stack, stream)


def _drive(stack: Any, x: Tensor, batch: Batch, plain: list[bool], zeroed: Tensor | None) -> Tensor:
    """The `plain` layers run as blocks, and the others are called. `zeroed` is a padding mask."""
    driver, layers, saved = Driver(), tuple(stack.layers), batch.memory
    driver.enter(x)
    is_replayed = False
    if stack.cuda_graph and not all(plain):
        note_uncaptured(f"layers.{plain.index(False)} has to be called")
    elif stack.cuda_graph:
        described = [describe(layer) for layer in layers]
        _check(layers[0], described[0].part, x, batch)
        is_replayed = _replay(stack, driver, described, batch)
    for index, layer in enumerate(() if is_replayed else layers):
        if not plain[index]:
            batch = _spelled_out_for(layer, x, batch, is_batch_first(layers[0]))
            driver.enter(_call(layer, driver.leave(), batch))
            continue
        found = describe(layer)
        if index == 0 or not plain[index - 1]:
            _check(layer, found.part, driver.stream.residual, batch)
            driver.stream = entering(layer, found.part, driver.stream.residual)
        if saved is not None and saved is batch.memory:  # one copy serves all the layers
            saved = unshared_memory(layer, saved)
        given = batch if saved is batch.memory else batch._replace(memory=saved)
        _run(driver, layer, found, given, f"layers.{index}", layer is not layers[-1])
    stream = driver.stream
    return finish(stack, stream if zeroed is None else zero_padding(stream, zeroed, layers[0]))


def _drive_packed(stack: Any, packed: Packed, x: Tensor, memory: Tensor | None = None) -> Tensor:
    driver, batch = Driver(packed.queries, packed.keys), packed.batch
    # A side without padding isn't gathered, so it is still the caller's.
    if packed.queries.rows is None:
        x = entering(stack.layers[0], packed.layers[0].part, x).residual
    if memory is not None:
        for layer in stack.layers if packed.keys.rows is None else ():
            if (copy := unshared_memory(layer, memory)) is not memory:
                memory = copy
                break
        batch = batch._replace(memory=driver.pack_memory(memory))
    driver.enter(x)
    if not (stack.cuda_graph and _replay(stack, driver, packed.layers, batch)):
        for layer, found in zip(stack.layers, packed.layers, strict=True):
            _run(driver, layer, found, batch, "", found is not packed.layers[-1])
    # As if the stream had zeros for padding. A norm makes those its bias.
    if stack.norm is not None and isinstance(describe_norm(stack, "norm"), Norm):
        driver.stream = Stream(finish(stack, driver.stream))
        return driver.leave(getattr(stack.norm, "bias", None))
    return finish(stack, Stream(driver.leave()))


def _replay(stack: Any, driver: Driver, described: list[Described[Block]], batch: Batch) -> bool:
    """Run all the layers as a graph, if that can be."""
    if torch.compiler.is_compiling():
        return False
    batch = without_unread_masks(described[0], batch)
    calls = [LayerCall(*each, batch) for each in zip(stack.layers, described, strict=True)]
    return driver.replay(stack, calls)


def _run(
    driver: Driver, layer: Any, found: Described[Block], batch: Batch, name: str, followed: bool
) -> None:
    if is_sharded(layer):  # only its call gathers its weights
        inputs = total(driver.stream), *[batch.memory] * (batch.memory is not None)
        driver.stream = Stream(layer(*inputs, _batch=batch._replace(memory=None)))
    else:
        driver.run(layer, found, without_unread_masks(found, batch), name, followed)


def _check(layer: nn.Module, block: Block, x: Tensor, batch: Batch) -> None:
    if batch.memory is not None:
        check_decoding(layer, block, x, batch)
    elif isinstance(batch.own, Masks):
        check_encoding(layer, block, x, batch.own, SOURCE_OF_STACK)


def _spelled_out_for(layer: nn.Module, x: Tensor, batch: Any, batch_first: bool) -> Batch:
    """The masks as torch's stack would hand them to a layer that isn't ours."""
    if batch.memory is None and not runs_forward_of(layer, TransformerEncoderLayer):
        return Batch(as_floats(spelled_out(batch.own, x, x, batch_first), x.dtype))
    if batch.memory is not None and not runs_forward_of(layer, TransformerDecoderLayer):
        own = spelled_out(batch.own, x, x, batch_first)
        return Batch(own, spelled_out(batch.cross, x, batch.memory, batch_first), batch.memory)
    return batch


def _call(layer: nn.Module, x: Tensor, batch: Any) -> Tensor:
    own, cross, memory = batch[:3]
    if memory is None:
        return layer(x, src_mask=own.dense, src_key_padding_mask=own.padding, is_causal=own.hint)
    return layer(
        x,
        memory,
        tgt_mask=own.dense,
        memory_mask=cross.dense,
        tgt_key_padding_mask=own.padding,
        memory_key_padding_mask=cross.padding,
        tgt_is_causal=own.hint,
        memory_is_causal=cross.hint,
    )
