"""The attention of recurrent decoders: Bahdanau's and Luong's."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from fastattn.casting import autocast
from fastattn.checks.arguments import (
    check_choice,
    check_flag,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.checks.layers import check_factory, check_like_weight, check_loaded, check_positive
from fastattn.checks.values import require
from fastattn.functional.additive_attention import attend_additively, check_padding
from fastattn.functional.attention import stacked_attention
from fastattn.functional.local_attention import check_half_window, check_step, local_attention
from fastattn.fusion.guards import is_plain
from fastattn.nn.recurrent.memory import AttentionMemory
from fastattn.nn.tracing import traced_forward
from fastattn.reference.padding import without_padding

Score = Literal["dot", "general", "concat"]
Alignment = Literal["global", "local-m", "local-p"]
Step = int | Tensor | None


class _DecoderAttention(nn.Module):
    """A score between a projected query and keys that are projected once a sequence."""

    query_proj: nn.Module | None
    key_proj: nn.Module | None
    score_weight: nn.Parameter | None
    _slow_forward = traced_forward

    def __init__(
        self,
        query_dim: int,
        key_dim: int | None,
        attn_dim: int | None,
        score: Score,
        **factory: Any,
    ) -> None:
        super().__init__()
        check_factory(**factory)
        self.query_dim = _width("query_dim", query_dim)
        self.key_dim = _width("key_dim", query_dim if key_dim is None else key_dim)
        self.attn_dim = _width("attn_dim", query_dim if attn_dim is None else attn_dim)
        if score == "dot" and self.key_dim != query_dim:
            raise ValueError(
                f"score='dot' needs key_dim equal to query_dim, got {key_dim} and {query_dim}: "
                "score='general' takes any two widths"
            )
        self._score_dim = width = self.attn_dim if score == "concat" else query_dim
        self.query_proj = _linear(query_dim, width, factory) if score == "concat" else None
        self.key_proj = _linear(self.key_dim, width, factory) if score != "dot" else None
        self.score_weight = None
        if score == "concat":
            self.score_weight = nn.Parameter(torch.empty(width, **factory))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw `score_weight` as `nn.Linear(attn_dim, 1)` would. Submodules reset their own."""
        if self.score_weight is not None:
            nn.init.uniform_(self.score_weight, -(self.attn_dim**-0.5), self.attn_dim**-0.5)

    def prepare(
        self, keys: Tensor, values: Tensor | None = None, key_padding_mask: Tensor | None = None
    ) -> AttentionMemory:
        """Do the work that every step of a sequence shares.

        Args:
            keys: (batch, source, key_dim), the encoder's output.
            values: (batch, source, value dim). Defaults to `keys`, unprojected.
            key_padding_mask: (batch, source) bool, with True for padding, which may hold NaN.
        """
        self._check_keys("keys", keys, key_padding_mask)
        check_tensors({"keys": keys}, {"values": values})
        if values is not None and (values.dim() != 3 or values.shape[:2] != keys.shape[:2]):
            raise ValueError(
                f"values must have shape (batch = {keys.shape[0]}, source = {keys.shape[1]}, "
                f"value dim), got {tuple(values.shape)}"
            )
        keys, values = autocast(keys), autocast(values)
        check_same_float_dtype(keys=keys, values=values)

        # Before the projection, whose weight's gradient would multiply a NaN by zero. Contiguous,
        # since an RNN's output is time-major, and each step's matmuls would copy it.
        keys = without_padding(keys, key_padding_mask).contiguous()
        values = keys if values is None else without_padding(values, key_padding_mask).contiguous()
        projected = keys if self.key_proj is None else self.key_proj(keys)
        return AttentionMemory(projected, values, key_padding_mask, None)

    def forward(
        self,
        query: Tensor,
        memory: AttentionMemory | Tensor,
        *,
        key_padding_mask: Tensor | None = None,
        step: Step = None,
        need_weights: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Attend from one decoder state, or from many.

        Args:
            query: (batch, query_dim) or (batch, T, query_dim).
            memory: The result of `prepare`, or (batch, source, key_dim) keys to prepare now.
            key_padding_mask: For plain keys. A prepared memory has its own.
            step: The first query's position: an int, or an integer tensor with one element or one
                for each sentence. Only local-m reads it, and needs it for a single query.
            need_weights: Also return the weights over the whole source.

        Returns:
            The context, (batch, [T,] value dim), and the weights, (batch, [T,] source), or None.
        """
        check_flag("need_weights", need_weights)
        if isinstance(memory, Tensor):
            self._check_keys("memory", memory, key_padding_mask)
            self._check_query(query, memory, step)
            memory = self.prepare(memory, key_padding_mask=key_padding_mask)
        elif not isinstance(memory, AttentionMemory):
            raise TypeError(
                f"memory must be a tensor or the result of prepare(), got {type(memory).__name__}"
            )
        elif key_padding_mask is not None:
            raise ValueError("key_padding_mask goes to prepare() when the memory is prepared")
        elif (width := memory.keys.shape[2]) != self._score_dim:
            raise ValueError(
                f"memory has keys of width {width}, not {self._score_dim}: "
                "make it with this layer's prepare()"
            )
        else:
            self._check_query(query, memory.keys, step)
        need_weights = bool(need_weights)
        if query.dim() == 3:
            return self._attend(query, memory, step, need_weights)
        context, weights = self._attend(query.unsqueeze(1), memory, step, need_weights)
        return context.squeeze(1), None if weights is None else weights.squeeze(1)

    def _check_keys(self, name: str, keys: Tensor, key_padding_mask: Tensor | None) -> None:
        check_tensors({name: keys}, {"key_padding_mask": key_padding_mask})
        if keys.dim() != 3 or keys.shape[2] != self.key_dim:
            raise ValueError(
                f"{name} must have shape (batch, source, key_dim = {self.key_dim}), "
                f"got {tuple(keys.shape)}"
            )
        check_padding(key_padding_mask, keys)
        self._check_projects(self.key_proj, name, keys)

    def _check_query(self, query: Tensor, keys: Tensor, step: Step) -> None:
        check_tensors({"query": query, "memory": keys}, {})
        batch = keys.shape[0]
        if (
            query.dim() not in (2, 3)
            or query.shape[0] != batch
            or query.shape[-1] != self.query_dim
        ):
            raise ValueError(
                f"query must have shape (batch = {batch}, query_dim = {self.query_dim}) or "
                f"(batch, T, query_dim), got {tuple(query.shape)}"
            )
        if step is not None:
            check_step(step, query)
        if self.query_proj is not None:
            self._check_projects(self.query_proj, "query", query)
        elif query.dtype != keys.dtype:
            check_same_float_dtype(query=autocast(query[:0]), memory=autocast(keys[:0]))

    def _check_projects(self, projection: Any, name: str, tensor: Tensor) -> None:
        """A projection that is replaced, or has hooks, may move and cast for itself."""
        weight = None if projection is None else projection._parameters.get("weight")
        if weight is None or (tensor.dtype == weight.dtype and tensor.device == weight.device):
            return
        if is_plain(projection, nn.Linear):
            check_loaded(self, projection, tensor)
            check_like_weight(name, tensor, weight)

    def _attend(
        self, query: Tensor, memory: AttentionMemory, step: Step, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Global attention, over the whole source."""
        keys, values, mask, _ = memory
        if self.score_weight is not None:
            return attend_additively(
                self._projected(query), keys, values, self.score_weight, mask, need_weights
            )
        result = stacked_attention(
            query.unsqueeze(1), keys.unsqueeze(1), values.unsqueeze(1), key_padding_mask=mask,
            scale=1.0, need_weights=need_weights,
        )  # fmt: skip
        if need_weights:
            return result[0].squeeze(1), result[1].squeeze(1)
        return result.squeeze(1), None

    def _projected(self, query: Tensor) -> Tensor:
        return query if self.query_proj is None else self.query_proj(query)


class BahdanauAttention(_DecoderAttention):
    """Scores the decoder's previous state `s` against each key `h` as `v . tanh(W s + U h)`.

    W is `query_proj`, U is `key_proj` and v is `score_weight`, all `attn_dim` wide. `key_dim` and
    `attn_dim` default to `query_dim`.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int | None = None,
        *,
        attn_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(query_dim, key_dim, attn_dim, "concat", device=device, dtype=dtype)


class LuongAttention(_DecoderAttention):
    """Scores the decoder's current state `h` against each key `s`, without scaling.

    Args:
        query_dim: The width of the decoder's state.
        key_dim: The width of the source. Defaults to `query_dim`, and must equal it for "dot".
        score: "dot" is `h . s`, "general" is `h . W s` and "concat" is `v . tanh(W [h; s])`.
        alignment: "global" sees the whole source. "local-m" sees a window around the query's own
            position. "local-p" predicts the centre, `length * sigmoid(vp . tanh(Wp h))`, and
            multiplies the weights by a Gaussian around it. Both need right padding.
        half_window: The keys on each side of a window's centre.
        attn_dim: The width of "concat" and of local-p's predictor. Defaults to `query_dim`.
        value_dim: The width of the context that `combine` takes. Defaults to `key_dim`.
    """

    def __init__(
        self,
        query_dim: int,
        key_dim: int | None = None,
        *,
        score: Score = "general",
        alignment: Alignment = "global",
        half_window: int = 10,
        attn_dim: int | None = None,
        value_dim: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("score", score, get_args(Score))
        check_choice("alignment", alignment, get_args(Alignment))
        if value_dim is not None:
            check_positive(value_dim=value_dim)
        check_half_window(half_window, gaussian=alignment == "local-p")
        factory: dict[str, Any] = {"device": device, "dtype": dtype}
        super().__init__(query_dim, key_dim, attn_dim, score, **factory)
        self.score, self.alignment, self.half_window = score, alignment, half_window
        self.value_dim = self.key_dim if value_dim is None else value_dim
        self.position_predictor = None
        if alignment == "local-p":
            self.position_predictor = nn.Sequential(
                _linear(query_dim, self.attn_dim, factory),
                nn.Tanh(),
                _linear(self.attn_dim, 1, factory),
            )
        self.combine_proj = _linear(self.value_dim + query_dim, query_dim, factory)

    def extra_repr(self) -> str:
        window = "" if self.alignment == "global" else f", half_window={self.half_window}"
        return f"score={self.score!r}, alignment={self.alignment!r}{window}"

    def prepare(
        self, keys: Tensor, values: Tensor | None = None, key_padding_mask: Tensor | None = None
    ) -> AttentionMemory:
        memory = super().prepare(keys, values, key_padding_mask)
        if self.alignment == "global" or key_padding_mask is None:
            return memory
        require(
            key_padding_mask[:, :-1] <= key_padding_mask[:, 1:],
            "key_padding_mask must pad on the right for local alignment",
        )
        return AttentionMemory(*memory[:3], lengths=(~key_padding_mask).sum(1))

    def combine(self, context: Tensor, query: Tensor) -> Tensor:
        """The attentional vector, `tanh(Wc [context; query])`, shaped like `query`."""
        check_tensors({"context": context, "query": query}, {})
        check_shape("query", query, (*query.shape[:-1], self.query_dim), "(..., query_dim)")
        check_shape("context", context, (*query.shape[:-1], self.value_dim), "(..., value_dim)")
        self._check_projects(self.combine_proj, "context", context)
        self._check_projects(self.combine_proj, "query", query)
        return torch.tanh(self.combine_proj(torch.cat([autocast(context), autocast(query)], -1)))

    def _attend(
        self, query: Tensor, memory: AttentionMemory, step: Step, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        if self.alignment == "global":
            return super()._attend(query, memory, step, need_weights)
        keys, values, mask, lengths = memory
        if mask is not None and lengths is None:
            raise ValueError(
                "memory has padding but no lengths: make it with this layer's prepare()"
            )
        centres = None
        if self.position_predictor is not None:
            logits = self.position_predictor(query).squeeze(2)
            # bfloat16 can't tell 256 from 257.
            shares = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
            centres, step = shares * (keys.shape[1] if lengths is None else lengths[:, None]), None
        elif step is None and query.shape[1] == 1:
            raise ValueError("local-m needs step, the position of a single query: pass step=t")
        return local_attention(
            self._projected(query), keys, values, self.score_weight, half_window=self.half_window,
            lengths=lengths, centres=centres, step=0 if step is None else step,
            need_weights=need_weights, dirty_padding=False,
        )  # fmt: skip


def _linear(inputs: int, outputs: int, factory: dict[str, Any]) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False, **factory)


def _width(name: str, width: int) -> int:
    check_positive(**{name: width})
    return width
