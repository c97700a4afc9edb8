"""The recurrent encoder-decoders of Bahdanau et al. (2015) and Luong et al. (2015)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastattn.backend import is_dtensor
from fastattn.blocks.sharded import is_sharded
from fastattn.casting import without_autocast
from fastattn.checks.models import check_config
from fastattn.checks.sizes import check_fits, check_matrices
from fastattn.checks.values import require
from fastattn.models.config import Seq2SeqRNNConfig
from fastattn.models.search import Decoding, parent_rows
from fastattn.models.seq2seq import Seq2Seq
from fastattn.nn import AttentionMemory, BahdanauAttention, LuongAttention


class State(NamedTuple):
    """A decoder between two tokens. Each part has the batch on axis 1, as torch's RNNs do."""

    hidden: Tensor  # (layers, batch, width)
    cell: Tensor | None  # an LSTM's, likewise
    feed: Tensor | None  # (1, batch, width): the last attentional vector, with input feeding


Memory = AttentionMemory | tuple[Tensor, Tensor]  # or the encoder's outputs and their padding
Outputs = tuple[Tensor, State, Tensor | None]  # and the (batch, length, source) weights


class Seq2SeqRNN(Seq2Seq):
    """An LSTM or GRU with attention, from token ids to a loss or a translation.

    Bahdanau's form feeds the context to the RNN, and reads out by maxout. Unlike in the papers,
    embeddings are tied and scaled as in the Transformer. Each direction of the encoder is a stack
    of its own, half of `d_model` wide, and the decoder's first state is a learned projection of
    each direction's last output. So padding needs no packed sequence and no host sync, and
    `torch.cuda.graph` can capture a training step on batches of one shape.

    The cells are torch's, which `torch.compile` doesn't trace, so compile it without `fullgraph`.
    They ignore autocast, and run in the weights' dtype. Under FSDP the decoder is sharded as a
    whole, since ranks take different numbers of steps in it. cuDNN then copies the weights at each
    call, so prefer DDP.
    """

    config_class = Seq2SeqRNNConfig
    config: Seq2SeqRNNConfig

    def __init__(self, config: Seq2SeqRNNConfig) -> None:
        check_config(config, Seq2SeqRNNConfig)
        check_matrices(None, None, 3, d_model=config.d_model)
        super().__init__(config, config.d_model)
        # Each layer of the decoder has two matrices of at least three gates.
        size = config.num_layers * 6 * config.d_model**2 * self.embedding.weight.itemsize
        causes = {"num_layers": config.num_layers, "d_model": config.d_model}
        check_fits("the layers", size, self.embedding.weight.device, **causes)
        self.encoder = _Encoder(config)
        self.bridge = nn.Linear(config.d_model, config.num_layers * config.d_model)
        self.decoder = (_LuongDecoder if config.attention == "luong" else _BahdanauDecoder)(config)

    def _states(self, source: Tensor, inputs: Tensor) -> Tensor:
        for name, module in self.decoder.named_modules(prefix="decoder"):
            if module is not self.decoder and is_sharded(module):
                raise ValueError(
                    f"{name} is sharded on its own, but ranks differ in how many steps they take "
                    "inside the decoder: apply fully_shard to the decoder as a whole"
                )
        memory, state = self._encode(source)
        return self.decoder(self._embed(inputs), state, memory, 0, False)[0]

    def _decoding(self, source: Tensor, capacity: int, beams: int) -> Decoding:
        return _Decoding(self, source, beams)

    def _encode(self, source: Tensor) -> tuple[tuple[Tensor, Tensor], State]:
        config, padding = self.config, source == self.config.pad_id
        require(padding[:, :-1] <= padding[:, 1:], "source must be padded on the right")
        embedded = self._embed(source)
        outputs, summary = self.encoder(embedded, (~padding).sum(1))
        hidden = self.bridge(summary).tanh().unflatten(1, (config.num_layers, -1)).transpose(0, 1)
        hidden = hidden.to(embedded.dtype).contiguous()
        cell = torch.zeros_like(hidden) if config.cell == "lstm" else None
        feeds = config.attention == "luong" and config.input_feeding
        state = State(hidden, cell, torch.zeros_like(hidden[:1]) if feeds else None)
        return (outputs, padding), state

    def _embed(self, tokens: Tensor) -> Tensor:
        return self.dropout(self.embedding(tokens) * self.config.d_model**0.5)


class _Encoder(nn.Module):
    """Each direction is a stack of its own, and the backward one reads each sentence reversed.

    So padding always comes last and changes nothing, without the host sync of a packed sequence.
    """

    def __init__(self, config: Seq2SeqRNNConfig) -> None:
        super().__init__()
        both = (
            config.attention == "bahdanau" if config.bidirectional is None else config.bidirectional
        )
        half = config.d_model // 2 if both else 0
        self.forward_rnn = _rnn(config, config.d_model, config.d_model - half)
        self.backward_rnn = _rnn(config, config.d_model, half) if half else None

    def forward(self, embedded: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """The (batch, source, width) outputs, and the last output of each direction."""
        last = (lengths - 1).clamp(min=0)[:, None, None]
        outputs = _run(self.forward_rnn, embedded)[0]
        summary = _rows(outputs, last)
        if self.backward_rnn is not None:
            steps = torch.arange(embedded.shape[1], device=embedded.device)[:, None]
            mirror = torch.where(steps <= last, last - steps, steps)
            backward = _rows(_run(self.backward_rnn, _rows(embedded, mirror))[0], mirror)
            outputs = torch.cat([outputs, backward], 2)
            summary = torch.cat([summary, backward[:, :1]], 2)
        return outputs, summary[:, 0]


class _BahdanauDecoder(nn.Module):
    """Attends from the previous state, feeds the context to the RNN, and reads out by maxout."""

    def __init__(self, config: Seq2SeqRNNConfig) -> None:
        super().__init__()
        width = config.d_model
        self.attention = BahdanauAttention(width)
        self.rnn = _rnn(config, 2 * width, width)
        self.readout = nn.Linear(3 * width, 2 * width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, embedded: Tensor, state: State, memory: Memory, step: Any, need_weights: bool
    ) -> Outputs:
        memory = _prepared(self.attention, memory)
        features, weights = [], []
        for token in embedded.split(1, 1):
            query = state.hidden[-1, :, None]
            context, weight = self.attention(query, memory, need_weights=need_weights)
            inputs = torch.cat([token, context], 2)
            output, state = _advance(self.rnn, inputs, state)
            features.append(torch.cat([output, inputs], 2))
            weights.append(weight)
        outputs = torch.maximum(*self.readout(torch.cat(features, 1)).chunk(2, 2))
        return self.dropout(outputs), state, torch.cat(weights, 1) if need_weights else None


class _LuongDecoder(nn.Module):
    """Steps the RNN, attends from its new state, and combines the two."""

    def __init__(self, config: Seq2SeqRNNConfig) -> None:
        super().__init__()
        width = config.d_model
        self.attention = LuongAttention(
            width, score=config.score, alignment=config.alignment, half_window=config.half_window
        )
        self.rnn = _rnn(config, 2 * width if config.input_feeding else width, width)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, embedded: Tensor, state: State, memory: Memory, step: Any, need_weights: bool
    ) -> Outputs:
        memory = _prepared(self.attention, memory)
        outputs, weights = [], []
        # Without input feeding no step waits for the attention before it, so all go at once.
        for offset, inputs in enumerate([embedded] if state.feed is None else embedded.split(1, 1)):
            if state.feed is not None:
                inputs = torch.cat([inputs, state.feed.transpose(0, 1)], 2)
            query, state = _advance(self.rnn, inputs, state)
            context, weight = self.attention(
                query, memory, step=step + offset, need_weights=need_weights
            )
            outputs.append(self.dropout(self.attention.combine(context, query)))
            weights.append(weight)
            if state.feed is not None:
                state = state._replace(feed=outputs[-1].transpose(0, 1))
        return torch.cat(outputs, 1), state, torch.cat(weights, 1) if need_weights else None


class _Decoding:
    def __init__(self, model: Seq2SeqRNN, source: Tensor, beams: int) -> None:
        self.model = model
        encoded, state = model._encode(source)
        memory = _prepared(model.decoder.attention, encoded)
        sentences = torch.arange(len(source) * beams, device=source.device) // beams
        self.memory, self.state = memory.reorder(sentences), _select(state, sentences)
        self.position = sentences.new_zeros(1)

    def step(self, tokens: Tensor, need_weights: bool) -> tuple[Tensor, Tensor | None]:
        embedded = self.model._embed(tokens[:, None])
        outputs, state, weights = self.model.decoder(
            embedded, self.state, self.memory, self.position, need_weights
        )
        self._become(state)
        self.position.add_(1)
        return self.model._project(outputs[:, 0]), None if weights is None else weights[:, 0]

    def reorder(self, parents: Tensor) -> None:
        self._become(_select(self.state, parent_rows(parents)))

    def grow(self, capacity: int) -> None:
        """An RNN's state has one size at any length."""

    def _become(self, state: State) -> None:
        for old, new in zip(self.state, state, strict=True):
            if old is not None and new is not None:
                old.copy_(new)


def _prepared(attention: Any, memory: Memory) -> AttentionMemory:
    """Training prepares inside the decoder's call, where FSDP has gathered the projection."""
    if isinstance(memory, AttentionMemory):
        return memory
    return attention.prepare(memory[0], key_padding_mask=memory[1])


class _Shardable(nn.RNNBase):
    """On a GPU an RNN flattens its weights into one buffer for cuDNN. FSDP would go on gathering
    into the old storage, and the weights would never change, so a sharded RNN doesn't flatten."""

    was_sharded = False

    def __setattr__(self, name: str, value: Any) -> None:
        if is_dtensor(value):
            self.was_sharded = True
        super().__setattr__(name, value)

    def flatten_parameters(self) -> None:
        if not self.was_sharded:
            super().flatten_parameters()


class LSTM(_Shardable, nn.LSTM):
    pass


class GRU(_Shardable, nn.GRU):
    pass


def _rnn(config: Seq2SeqRNNConfig, inputs: int, width: int) -> nn.Module:
    kind = LSTM if config.cell == "lstm" else GRU
    between_layers = config.dropout if config.num_layers > 1 else 0.0
    return kind(inputs, width, config.num_layers, batch_first=True, dropout=between_layers)


def _run(rnn: Any, inputs: Tensor, state: Any = None) -> tuple[Tensor, Any]:
    """In the weights' dtype: autocast can give cuDNN's RNNs float16 in place of bfloat16."""
    with without_autocast(inputs):
        return rnn(inputs.to(rnn.weight_ih_l0.dtype), state)


def _advance(rnn: nn.Module, inputs: Tensor, state: State) -> tuple[Tensor, State]:
    if state.cell is None:
        outputs, hidden = _run(rnn, inputs, state.hidden)
        return outputs, State(hidden, None, state.feed)
    outputs, (hidden, cell) = _run(rnn, inputs, (state.hidden, state.cell))
    return outputs, State(hidden, cell, state.feed)


def _rows(sequences: Tensor, index: Tensor) -> Tensor:
    return sequences.gather(1, index.expand(-1, -1, sequences.shape[2]))


def _select(state: State, rows: Tensor) -> State:
    cell, feed = (None if part is None else part.index_select(1, rows) for part in state[1:])
    return State(state.hidden.index_select(1, rows), cell, feed)
