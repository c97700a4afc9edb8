"""Hand-built layers that between them have every part of a `Block`, and their plain formula."""

import torch
import torch.nn.functional as F
from torch import nn

from fastattn.blocks.batch import Batch, Sequences
from fastattn.blocks.block import (
    Attention,
    Block,
    FeedForward,
    Linear,
    LowRank,
    Norm,
    Rotary,
    Sublayer,
)
from fastattn.blocks.layer import described, run_layer
from fastattn.blocks.stream import Stream, total
from fastattn.checks.layers import Masks
from tests.helpers import DEVICE, randn

WIDTH, HIDDEN, DIM = 32, 48, 16
LENGTHS, SOURCES = (15, 2, 11, 14), (9, 12, 1, 7)


class Layer(nn.Module):
    """`build(layer)` gives the sublayers, from the methods here that make a part's parameters."""

    def __init__(self, build):
        super().__init__()
        self.block = Block(tuple(build(self)))

    def vector(self, size, mean=0.0):
        return self._parameter(mean + randn(size, scale=0.3))

    def linear(self, inputs, outputs, bias=False, transposed=False):
        shape = (inputs, outputs) if transposed else (outputs, inputs)
        weight = self._parameter(randn(*shape, scale=inputs**-0.5))
        return Linear(weight, self.vector(outputs) if bias else None, transposed=transposed)

    def adapted(self, part, *ranks):
        outputs, inputs = self._parameters[part.weight].shape[:: -1 if part.transposed else 1]
        factors = [(randn(r, inputs, scale=0.2), randn(outputs, r, scale=0.3)) for r in ranks]
        terms = [LowRank(*map(self._parameter, pair), scale=0.5) for pair in factors]
        return part._replace(low_rank=tuple(terms))

    def packed(self, *sizes, **options):
        whole = self.linear(WIDTH, sum(sizes), **options)
        starts = [sum(sizes[:index]) for index in range(len(sizes))]
        return [whole._replace(rows=(at, at + n)) for at, n in zip(starts, sizes, strict=True)]

    def layer_norm(self, width=WIDTH, bias=True, offset=0.0):
        weight = self.vector(width, 1 - offset)
        return Norm(weight, self.vector(width) if bias else None, width, 1e-5, True, offset)

    def rms_norm(self, width=WIDTH, offset=0.0):
        return self.layer_norm(width, False, offset)._replace(centered=False)

    def attention(self, projections, heads=2, bias=False, **options):
        out = self.linear(heads * DIM, WIDTH, bias, projections[0].transposed)
        return Attention(tuple(projections), out, heads, DIM, **options)

    def separate(self, heads, key_heads, biases=(False, False, False), **options):
        pairs = zip((heads, key_heads, key_heads), biases, strict=True)
        projections = [self.linear(WIDTH, count * DIM, bias) for count, bias in pairs]
        return self.attention(projections, heads, key_heads=key_heads, **options)

    def feed_forward(self, activation, gated=False, **options):
        up, down = self.linear(WIDTH, HIDDEN, **options), self.linear(HIDDEN, WIDTH, **options)
        gate = self.linear(WIDTH, HIDDEN, **options) if gated else None
        return FeedForward(up, down, activation, gate=gate)

    def _parameter(self, values):
        self.register_parameter(name := f"w{len(self._parameters)}", nn.Parameter(values.detach()))
        return name

    def forward(self, x, batch, depth=1):
        """The same layer `depth` times, so that a sum that one leaves open reaches the next."""
        stream, found = Stream(x), described(self, lambda layer: layer.block)
        for index in range(depth):
            stream = run_layer(self, found, stream, batch, followed=index < depth - 1)
        return total(stream)


def pre_norm(norm, body, **options):
    return Sublayer(norm, body, norm_first=True, **options)


def modernbert(make):
    qkv = [make.linear(WIDTH, 6 * DIM)]
    yield pre_norm(None, make.attention(qkv, rotary=Rotary(), window=(2, 2)))
    gate, up = make.packed(HIDDEN, HIDDEN)
    body = FeedForward(up, make.linear(HIDDEN, WIDTH), "gelu", gate=gate)
    yield pre_norm(make.layer_norm(bias=False), body)


def qwen3(make):
    norms = {"query_norm": make.rms_norm(DIM), "key_norm": make.rms_norm(DIM)}
    yield pre_norm(make.rms_norm(), make.separate(4, 2, rotary=Rotary(), **norms))
    yield pre_norm(make.rms_norm(), make.feed_forward("silu", gated=True))


def gemma(make):
    def norm(width=WIDTH):
        return make.rms_norm(width, offset=1.0)

    options = {"query_norm": norm(DIM), "key_norm": norm(DIM), "softcap": 2.0, "scale": 0.4}
    yield pre_norm(norm(), make.separate(2, 1, rotary=Rotary(), **options), branch_norm=norm())
    yield pre_norm(norm(), make.feed_forward("gelu_tanh", gated=True), branch_norm=norm())


def olmo2(make):
    norms = {"query_norm": make.rms_norm(2 * DIM), "key_norm": make.rms_norm(2 * DIM)}
    attention = make.separate(2, 2, rotary=Rotary(), **norms)
    yield Sublayer(None, attention, branch_norm=make.rms_norm())
    yield Sublayer(None, make.feed_forward("relu2"), branch_norm=make.rms_norm(), scale=0.5)


def glm(make):
    projections = make.packed(4 * DIM, DIM, DIM, bias=True)
    attention = make.attention(projections, 4, key_heads=1, rotary=Rotary(interleaved=True))
    yield Sublayer(make.layer_norm(offset=1.0), attention, scale=0.7)
    up, gate = make.packed(HIDDEN, HIDDEN, bias=True)
    body = FeedForward(up, make.linear(HIDDEN, WIDTH, bias=True), "silu", gate=gate)
    yield Sublayer(make.layer_norm()._replace(centered=False), body, scale=0.7)


def gpt2(make):
    options = {"bias": True, "transposed": True}
    qkv = [make.linear(WIDTH, 6 * DIM, **options)]
    yield pre_norm(make.layer_norm(), make.attention(qkv, bias=True))
    q, kv = (make.linear(WIDTH, heads * DIM, **options) for heads in (2, 4))
    yield pre_norm(make.layer_norm(), make.attention([q, kv], bias=True, cross=True))
    yield pre_norm(make.layer_norm(), make.feed_forward("quick_gelu", **options))


def dino(make):
    norms = {"query_norm": make.layer_norm(DIM), "key_norm": make.layer_norm(DIM)}
    attention = make.separate(2, 2, (True, False, True), bias=True, **norms)
    yield pre_norm(make.layer_norm(), attention, layer_scale=make.vector(WIDTH, 1.0))
    body = make.feed_forward("silu", gated=True, bias=True)
    yield pre_norm(make.layer_norm(), body, layer_scale=make.vector(WIDTH, 1.0), scale=2.0)


def grouped(make):
    """With no rotation, and with the sublayers in an order of its own."""
    yield pre_norm(Norm(None, None, WIDTH, 1e-5), make.feed_forward("gelu"), scale=0.5)
    yield Sublayer(make.layer_norm(), make.separate(4, 2, (True, False, True)))
    k, v, q = make.packed(DIM, DIM, 2 * DIM, bias=True)
    yield Sublayer(make.rms_norm(), make.attention([q, k, v], key_heads=1, cross=True))


def lora(make):
    """K has no adapter, and V has two."""
    attention = make.separate(2, 2, (True, True, True))
    q, k, v = attention.projections
    projections = make.adapted(q, 4), k, make.adapted(v, 4, 2)
    attention = attention._replace(projections=projections, out=make.adapted(attention.out, 4))
    yield Sublayer(make.layer_norm(), attention)
    up, down, *_ = make.feed_forward("gelu", bias=True)
    yield Sublayer(make.layer_norm(), FeedForward(up, make.adapted(down, 4), "gelu"))


def packed_lora(make):
    qkv = make.adapted(make.linear(WIDTH, 6 * DIM, transposed=True), 4)
    yield pre_norm(make.rms_norm(), make.attention([qkv], cross=True))
    both = make.adapted(make.linear(WIDTH, 2 * HIDDEN), 4)
    up, gate = (both._replace(rows=(start, start + HIDDEN)) for start in (0, HIDDEN))
    down = make.adapted(make.linear(HIDDEN, WIDTH), 4)
    yield pre_norm(make.rms_norm(), FeedForward(up, down, "silu", gate=gate))


KINDS = {
    f.__name__: f
    for f in (modernbert, qwen3, gemma, olmo2, glm, gpt2, dino, grouped, lora, packed_lora)
}


def inputs_of(layer, rotated=DIM):
    """Of a padded batch. Each sequence has its own positions."""
    shape, longest = (len(LENGTHS), max(LENGTHS)), max(SOURCES)
    angles = randn(*shape, rotated, grad=False)
    inputs = {"x": randn(*shape, WIDTH), "cos": angles.cos(), "sin": angles.sin()}
    if crosses := [each for each in layer.block.attentions if each.cross]:
        inputs["memory"] = randn(shape[0], longest, WIDTH)
        inputs["cross_bias"] = randn(1, crosses[0].heads, shape[1], longest)
    return inputs


def real(lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).to(DEVICE)


def arguments(packed, x, cos, sin, memory=None, cross_bias=None):
    """The layer's input and its `Batch`, whose self-attention is causal."""
    tokens, sources = real(LENGTHS), real(SOURCES)
    if not packed:
        masks = Masks(None, ~tokens, True), Masks(None, ~sources, False)
        return x, Batch(*masks, memory, cross_bias=cross_bias, rotary=(cos, sin))
    ours, theirs = (F.pad(each.sum(1).cumsum(0), (1, 0)).int() for each in (tokens, sources))
    own = Sequences(ours, ours, max(LENGTHS), max(LENGTHS), True)
    cross = Sequences(ours, theirs, max(LENGTHS), max(SOURCES), False)
    memory, rotary = None if memory is None else memory[sources], (cos[tokens], sin[tokens])
    return x[tokens], Batch(own, cross, memory, cross_bias=cross_bias, rotary=rotary)


def formula(block, weights, x, cos, sin, memory=None, cross_bias=None):
    """On a padded batch."""

    def linear(part, x):
        weight = weights[part.weight].T if part.transposed else weights[part.weight]
        y = F.linear(x, weight, weights.get(part.bias))
        for term in part.low_rank:
            y = y + term.scale * F.linear(F.linear(x, weights[term.a]), weights[term.b])
        return y[..., slice(*part.rows or (None,))]

    def norm(part, x):
        if part is None:
            return x
        y = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(-1, (-1, part.width))
        y = y - y.mean(-1, keepdim=True) if part.centered else y
        y = y / (y.square().mean(-1, keepdim=True) + part.eps).sqrt()
        y = y * (part.offset + weights.get(part.weight, 1)) + weights.get(part.bias, 0)
        return y.flatten(-2).to(x.dtype)

    def rotate(part, x):
        if part is None:
            return x
        x, rest = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        if part.interleaved:
            turned = torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)
        else:
            turned = torch.cat((-x.chunk(2, -1)[1], x.chunk(2, -1)[0]), -1)
        return torch.cat((x * cos[:, None] + turned * sin[:, None], rest), -1).to(x.dtype)

    def attend(part, x):
        source, group = memory if part.cross else x, part.heads // (part.key_heads or part.heads)
        widths = part.heads * DIM, part.heads * DIM // group, part.heads * DIM // group
        of_x, of_source = (
            torch.cat([linear(each, y) for each in part.projections], -1).split(widths, -1)
            for y in (x, source)
        )
        q, k, v = norm(part.query_norm, of_x[0]), norm(part.key_norm, of_source[1]), of_source[2]
        q, k, v = (each.unflatten(-1, (-1, DIM)).transpose(1, 2) for each in (q, k, v))
        q, k = rotate(part.rotary, q), rotate(part.rotary, k)
        scores = q @ k.repeat_interleave(group, 1).mT * (part.scale or DIM**-0.5)
        if part.softcap:
            scores = part.softcap * torch.tanh(scores / part.softcap)
        if part.cross:
            scores, visible = scores + cross_bias, real(SOURCES)[:, None, None]
        else:
            visible = torch.ones_like(scores, dtype=torch.bool).tril()
            visible = visible.triu(-part.window[0]) if part.window else visible
        shares = scores.masked_fill(~visible, -torch.inf).softmax(-1)
        return linear(part.out, (shares @ v.repeat_interleave(group, 1)).transpose(1, 2).flatten(2))

    def feed_forward(part, x):
        hidden = ACTIVATIONS[part.activation](linear(part.gate or part.up, x))
        return linear(part.down, hidden * linear(part.up, x) if part.gate else hidden)

    for each in block.sublayers:
        body = attend if isinstance(each.body, Attention) else feed_forward
        branch = norm(
            each.branch_norm, body(each.body, norm(each.norm, x) if each.norm_first else x)
        )
        x = x + each.scale * weights.get(each.layer_scale, 1) * branch
        x = x if each.norm_first else norm(each.norm, x)
    return x


ACTIVATIONS = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu2": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
