"""Blocks as people write them by hand, and the rule that holds a converted one to its own copy."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import fastattn
from fastattn.testing.accuracy import judge
from tests.helpers import DEVICE

WIDTH, HEADS = 32, 2


class Block(nn.Module):
    """A pre-norm block with one packed projection, as in small GPTs. Each step can be replaced."""

    def __init__(self, p=0.0, width=WIDTH, heads=HEADS):
        super().__init__()
        self.heads, self.p = heads, p
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        self.drop = nn.Dropout(p)

    def split(self, x):
        batch, length, width = x.size()
        parts = self.qkv(x).split(width, dim=2)
        return [each.view(batch, length, self.heads, -1).transpose(1, 2) for each in parts]

    def attend(self, q, k, v):
        p = self.p if self.training else 0.0
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True)

    def join(self, heads):
        return heads.transpose(1, 2).flatten(2)

    def activate(self, h):
        return F.gelu(h)

    def at(self, place, x):
        return x

    def forward(self, x):
        q, k, v = self.split(self.at("normed", self.norm1(x)))
        heads = self.attend(self.at("q", q), self.at("k", k), self.at("v", v))
        x = self.at("skip", x) + self.drop(self.at("branch", self.out(self.join(heads))))
        h = self.at("hidden", self.activate(self.at("up", self.up(self.norm2(x)))))
        return self.at("output", x + self.drop(self.down(h)))


class WithBuffer(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.ones(1, 1, 64, 64).tril())

    def attend(self, q, k, v):
        length = q.size(2)
        scores = q @ k.transpose(-2, -1) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.seen[:, :, :length, :length] == 0, float("-inf"))
        return self.drop(F.softmax(scores, dim=-1)) @ v


class WithEinsum(Block):
    def split(self, x):
        return self.qkv(x).unflatten(-1, (3, self.heads, -1)).unbind(2)

    def attend(self, q, k, v):
        later = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).triu(1)
        scores = torch.einsum("bqhd,bkhd->bhqk", q / 3, k).masked_fill(later, -1e9)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)

    def join(self, heads):
        return heads.reshape(*heads.shape[:2], -1)

    def activate(self, h):
        return 0.5 * h * (1 + torch.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))


class WithBmm(Block):
    def split(self, x):  # V comes first
        v, q, k = super().split(x)
        return q, k, v

    def attend(self, q, k, v):
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2))
        return torch.bmm(scores.softmax(2), v.flatten(0, 1)).view(q.shape)

    def activate(self, h):
        return h * torch.sigmoid(1.702 * h)


class WithAlibi(Block):
    def __init__(self):
        super().__init__()
        self.slopes = nn.Parameter(torch.rand(HEADS, 1, 1))

    def attend(self, q, k, v):
        positions = torch.arange(q.shape[2], device=q.device)
        bias = -self.slopes * (positions[:, None] - positions).abs()
        return F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype))


class Depth(nn.Module):
    def __init__(self, p):
        super().__init__()
        self.p = p

    def forward(self, x):
        if not (self.training and self.p):
            return x
        return x * x.new_empty(x.shape[0], 1, 1).bernoulli_(1 - self.p).div_(1 - self.p)


class Vision(Block):
    """With LayerScale and stochastic depth."""

    def __init__(self, depth=0.0):
        super().__init__()
        self.gamma, self.depth = nn.Parameter(torch.rand(WIDTH)), Depth(depth)

    def split(self, x):
        batch, length, _ = x.shape
        return self.qkv(x).reshape(batch, length, 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()

    def at(self, place, x):
        return self.depth(x * self.gamma) if place == "branch" else x


class OwnNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain, self.shift = nn.Parameter(torch.ones(WIDTH)), nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        centered = x - x.mean(-1, keepdim=True)
        variance = centered.pow(2).mean(-1, keepdim=True)
        return self.gain * centered / torch.sqrt(variance + 1e-6) + self.shift


class WithMultihead(nn.Module):
    """Post-norm, with its length first inside."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(WIDTH, HEADS)
        self.first, self.second = OwnNorm(), OwnNorm()
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.SiLU(), nn.Linear(48, WIDTH))

    def forward(self, x, padding=None):
        h = x.transpose(0, 1)
        h = self.attention(h, h, h, key_padding_mask=padding, need_weights=False)[0]
        x = self.first(x + h.transpose(0, 1))
        return self.second(self.mlp(x) + x)


class Subclass(nn.TransformerEncoderLayer):
    """With its sublayers in the other order."""

    def __init__(self):
        super().__init__(WIDTH, HEADS, 48, 0.0, "gelu", batch_first=True)

    def forward(self, src, src_mask=None, src_key_padding_mask=None, is_causal=False):
        src = src + 0.5 * self._ff_block(self.norm2(src))
        return src + self._sa_block(self.norm1(src), src_mask, src_key_padding_mask, is_causal)


def build(kind, *args):
    """No weight is zero or one, so that a part that is left out shows."""
    torch.manual_seed(0)
    block = kind(*args)
    with torch.no_grad():
        for parameter in block.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return block.to(DEVICE)


def results(block, x, *rest):
    x = x.detach().to(next(block.parameters()).dtype).requires_grad_()
    torch.manual_seed(1)
    output = block(x, *rest)
    incoming = torch.arange(output.numel(), device=DEVICE).cos().view(output.shape)
    named = {"input": x} | dict(block.named_parameters())
    found = torch.autograd.grad(
        output, [*named.values()], incoming.to(output.dtype), materialize_grads=True
    )
    return {"output": output} | dict(zip(named, found, strict=True))


def assert_as_its_copy(ours, stock, x, *rest):
    """By the accuracy rule. Returns whether the call was fused."""
    with fastattn.explain() as choices:
        found = results(ours, x, *rest)
    unfused, exact = results(stock, x, *rest), results(copy.deepcopy(stock).double(), x, *rest)
    verdicts = [judge(name, found[name], unfused[name], exact[name]) for name in exact]
    assert all(each.ok for each in verdicts), [str(each) for each in verdicts if not each.ok]
    return is_whole(choices)


def is_whole(choices):
    return bool(choices) and not any("has to be called" in each.reason for each in choices)


def converted(block):
    return fastattn.convert(copy.deepcopy(block))


def tokens(batch=2, length=6, width=WIDTH):
    return torch.randn(batch, length, width, device=DEVICE)
