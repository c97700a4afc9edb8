"""The attention of recurrent decoders: Bahdanau's and Luong's."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from fastattn import internals
from fastattn.blocks.guards import is_plain
from fastattn.casting import autocast
from fastattn.checks.arguments import (
    check_choice,
    check_flag,
    check_same_float_dtype,
    check_shape,
    check_tensors,
)
from fastattn.checks.layers import check_factory, check_like_weight, check_loaded, check_positive
from fastattn.checks.sizes import check_matrices
from fastattn.checks.values import require
from fastattn.functional.additive_attention import check_padding
from fastattn.functional.local_attention import check_half_window, check_step
from fastattn.functional.recurrent_attention import Windows, recurrent_attention
from fastattn.nn.recurrent.memory import AttentionMemory, for_many_steps
from fastattn.nn.tracing import traced_forward

Score = Literal["dot", "general", "concat"]
Alignment = Literal["global", "local-m", "local-p"]
Step = int | Tensor | None


class _DecoderAttention(nn.Module):
    """A score between a projected query and keys that are projected once a sequence."""

    query_proj: nn.Module | None
    key_proj: nn.Module | None
    score_weight: nn.Parameter | None
    alignment: Alignment = "global"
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
        device, dtype = factory["device"], factory["dtype"]
        inputs = {"query_dim": query_dim, "key_dim": self.key_dim}
        if score == "concat":
            check_matrices(device, dtype, 0, attn_dim=width, **inputs)
        elif score == "general":
            check_matrices(device, dtype, 0, **inputs)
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
        """Do the work that every step of a sequence shares, under the same autocast as the steps.

        Args:
            keys: (batch, source, key_dim), the encoder's output.
            values: (batch, source, value dim). Defaults to `keys`, unprojected.
            key_padding_mask: (batch, source) bool, with True for padding, which may hold NaN.
        """
        self._check_keys("keys", keys, key_padding_mask)
        if values is not None:
            check_tensors({"keys": keys, "values": values}, {})
            if values.dim() != 3 or values.shape[:2] != keys.shape[:2]:
                raise ValueError(
                    f"values must have shape (batch = {keys.shape[0]}, source = {keys.shape[1]}, "
                    f"value dim), got {tuple(values.shape)}"
                )
        if internals.is_any_autocast_enabled():
            keys, values = autocast(keys), autocast(values)
        check_same_float_dtype(keys=keys, values=values)

        # Before the projection, whose weight's gradient would multiply a NaN by zero.
        keys = _cleared(keys, key_padding_mask)
        values = keys if values is None else _cleared(values, key_padding_mask)
        projected = keys if (projection := self.key_proj) is None else projection(keys)
        return for_many_steps(projected, values, key_padding_mask, None)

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
                for each sentence. Only local-m reads it, and needs it for a single query. Negative
                entries of a tensor count as 0.
            need_weights: Also return the weights over the whole source.

        Returns:
            The context, (batch, [T,] value dim), and the weights, (batch, [T,] source), or None.
            A sentence that is all padding gives zeros.
        """
        projection, score_weight, weight = self.query_proj, self.score_weight, None
        is_eager = type(memory) is AttentionMemory and not torch.compiler.is_compiling()
        if steps := is_eager and memory._steps:  # type: ignore[union-attr]
            weight = None if projection is None else _fusable_weight(projection)
            # A step like an earlier one needs none of the checks, unless it calls a submodule.
            if (
                steps.routes
                and (weight is not None or projection is None)
                and key_padding_mask is None
                and type(need_weights) is bool
                and (is_count := type(step) is int and 0 <= step < 2**63) | (step is None)
                and (self.alignment == "global" or (self.alignment == "local-m" and is_count))
            ):
                windows = self._windows(query, memory, step)  # type: ignore[arg-type]
                result = steps.attend(
                    id(self), query, weight, score_weight, windows, need_weights, False
                )
                if result is not None:
                    return result

        check_flag("need_weights", need_weights)
        memory = self._checked_memory(query, memory, key_padding_mask, step)
        windows, need_weights = self._windows(query, memory, step), bool(need_weights)
        if steps and steps.may_serve(query):
            if projection is not None and weight is None:
                query, projection = projection(query), None
            result = steps.attend(
                id(self), query, weight, score_weight, windows, need_weights, True
            )
            if result is not None:
                return result
        query, (keys, values, mask, _) = query if projection is None else projection(query), memory
        return recurrent_attention(query, keys, values, score_weight, mask, windows, need_weights)

    def _checked_memory(
        self, query: Tensor, memory: object, key_padding_mask: Tensor | None, step: Step
    ) -> AttentionMemory:
        """Checks the arguments of `forward`, and prepares plain keys."""
        if isinstance(memory, Tensor):
            self._check_keys("memory", memory, key_padding_mask)
            self._check_query(query, memory, step)
            return self.prepare(memory, key_padding_mask=key_padding_mask)
        if not isinstance(memory, AttentionMemory):
            raise TypeError(
                f"memory must be a tensor or the result of prepare(), got {type(memory).__name__}"
            )
        if key_padding_mask is not None:
            raise ValueError("key_padding_mask goes to prepare() when the memory is prepared")
        if (width := memory.keys.shape[2]) != self._score_dim:
            raise ValueError(
                f"memory has keys of width {width}, not {self._score_dim}: "
                "make it with this layer's prepare()"
            )
        self._check_query(query, memory.keys, step)
        return memory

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
        batch, shape = keys.shape[0], query.shape
        if len(shape) not in (2, 3) or shape[0] != batch or shape[-1] != self.query_dim:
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

    def _windows(self, query: Tensor, memory: AttentionMemory, step: Step) -> Windows | None:
        """Where the queries look. None is the whole source."""
        return None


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

    No projection has a bias. A window reaches `half_window` on each side of the floor of its
    centre, within the sentence. Local-m's centre is `step + t`, clamped to the last real token.
    Local-p takes each sentence's own length, and needs a `half_window` from 1. Its Gaussian has a
    deviation of `half_window / 2`, carries the predictor's gradient, and isn't renormalised.

    Under FSDP, shard the decoder around this layer or a `BahdanauAttention`. Sharded alone, one
    needs `register_fsdp_forward_method` for `prepare` and `combine`, and as many calls on every
    rank.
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
        check_matrices(device, dtype, query_dim=query_dim, value_dim=self.value_dim)
        self.position_predictor = None
        if alignment == "local-p":
            check_matrices(device, dtype, query_dim=query_dim, attn_dim=self.attn_dim)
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
        return for_many_steps(
            memory.keys, memory.values, key_padding_mask, (~key_padding_mask).sum(1)
        )

    def combine(self, context: Tensor, query: Tensor) -> Tensor:
        """The attentional vector, `tanh(Wc [context; query])`, shaped like `query`."""
        check_tensors({"context": context, "query": query}, {})
        check_shape("query", query, (*query.shape[:-1], self.query_dim), "(..., query_dim)")
        check_shape("context", context, (*query.shape[:-1], self.value_dim), "(..., value_dim)")
        self._check_projects(self.combine_proj, "context", context)
        self._check_projects(self.combine_proj, "query", query)
        return torch.tanh(self.combine_proj(torch.cat([autocast(context), autocast(query)], -1)))

    def _windows(self, query: Tensor, memory: AttentionMemory, step: Step) -> Windows | None:
        if self.alignment == "global":
            return None
        keys, _, mask, lengths = memory
        if mask is not None and lengths is None:
            raise ValueError(
                "memory has padding but no lengths: make it with this layer's prepare()"
            )
        if (predictor := self.position_predictor) is not None:
            logits = predictor(query) if query.dim() == 2 else predictor(query).squeeze(2)
            # bfloat16 can't tell 256 from 257.
            shares = logits.to(torch.promote_types(logits.dtype, torch.float32)).sigmoid()
            centres = shares * (keys.shape[1] if lengths is None else lengths[:, None])
            return Windows(self.half_window, lengths, centres, 0)
        if step is None and (query.dim() == 2 or query.shape[1] == 1):
            raise ValueError("local-m needs step, the position of a single query: pass step=t")
        return Windows(self.half_window, lengths, None, 0 if step is None else step)


def _cleared(source: Tensor, padding: Tensor | None) -> Tensor:
    """With zeros for padding. Contiguous, since an RNN's output is time-major, and each step's
    matmuls would copy it. Backward gets a copy of the mask, which its owner may edit."""
    if padding is not None:
        source = source.masked_fill(padding.unsqueeze(2).clone(), 0.0)
    return source.contiguous()


def _fusable_weight(projection: nn.Module) -> Tensor | None:
    """None if the projection has to be called. Autocast then casts its weight only once."""
    if internals.is_any_autocast_enabled() or not is_plain(projection, nn.Linear):
        return None
    parameters = projection._parameters
    return parameters.get("weight") if parameters.get("bias", True) is None else None


def _linear(inputs: int, outputs: int, factory: dict[str, Any]) -> nn.Module:
    return nn.Linear(inputs, outputs, bias=False, **factory)


def _width(name: str, width: int) -> int:
    check_positive(**{name: width})
    return width
