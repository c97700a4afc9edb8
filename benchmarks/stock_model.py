"""`Seq2SeqTransformer` from stock torch.nn, with the same state dict and the same dropouts."""

import torch
import torch.nn.functional as F
from torch import nn

from fastattn.bench.contenders import compiled
from fastattn.bench.operations.cross_entropy import chunked_loss
from fastattn.models.search import BeamSearch, parent_rows
from fastattn.models.seq2seq import STEPS_BETWEEN_SYNCS
from fastattn.models.transformer import sinusoids


def stock_encoder(config, **options):
    layer = _layer(nn.TransformerEncoderLayer, config)
    return nn.TransformerEncoder(layer, config.num_encoder_layers, **options)


class StockTransformer(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.embedding = nn.Embedding(config.vocab_size, config.d_model)
        self.encoder = stock_encoder(config)
        layer = _layer(nn.TransformerDecoderLayer, config)
        self.decoder = nn.TransformerDecoder(layer, config.num_decoder_layers)

    def compile_for_training(self, dynamic):
        """By regions: the layers of a stack share their code, so each kind compiles once."""
        for layer in (*self.encoder.layers, *self.decoder.layers):
            layer.forward = compiled(layer.forward, dynamic)
        self.embed, self.score = compiled(self.embed, dynamic), compiled(self.score, dynamic)

    def compile_with_cuda_graphs(self):
        """The whole model, so that a step is two replays. Each shape gets its own graphs."""
        whole = compiled(self.loss, dynamic=None, mode="reduce-overhead")

        def loss(source, target):
            torch.compiler.cudagraph_mark_step_begin()
            for tokens in (source, target):  # or it would first compile for one shape alone
                torch._dynamo.maybe_mark_dynamic(tokens, (0, 1))
            return whole(source, target)

        self.loss = loss

    def use_chunked_loss(self, dtype):
        self.score = lambda states, target: chunked_loss(
            states.flatten(0, 1).to(dtype), self.embedding.weight.to(dtype), target.flatten(),
            self.config.label_smoothing, self.config.pad_id,
        )  # fmt: skip

    def compile_for_decoding(self):
        """The encoder runs once, and keeps its fast path."""
        for layer in self.decoder.layers:
            layer.forward = compiled(layer.forward, dynamic=True)

    def loss(self, source, target):
        inputs = F.pad(target, (1, -1), value=self.config.bos_id)
        return self.score(self.decode(inputs, *self.encode(source)), target)

    @torch.no_grad()
    def generate(self, source, *, max_length, beams):
        """Our own search, so that only the model differs."""
        search = BeamSearch(
            _Uncached(self, source, beams), self.config, source, max_length=max_length, beams=beams,
            capacity=max_length, need_alignments=False, dtype=torch.float32, length_penalty=0.6,
        )  # fmt: skip
        for steps in range(1, max_length + 1):
            search.step()
            if steps % STEPS_BETWEEN_SYNCS == 0 and search.done.all():
                break
        return search.result()

    def embed(self, tokens):
        width, embedded = self.config.d_model, self.embedding(tokens)
        positions = sinusoids(tokens.shape[1], width, embedded)
        summed = torch.add(positions, embedded, alpha=width**0.5)
        return F.dropout(summed, self.config.dropout, self.training)

    def encode(self, source):
        padding = source == self.config.pad_id
        return self.encoder(self.embed(source), src_key_padding_mask=padding), padding

    def decode(self, inputs, memory, padding):
        causal_mask = padding.new_ones(inputs.shape[1], inputs.shape[1]).triu_(1)
        return self.decoder(
            self.embed(inputs),
            memory,
            causal_mask,
            memory_key_padding_mask=padding,
            tgt_is_causal=True,
        )

    def score(self, states, target):
        logits = F.linear(states, self.embedding.weight).flatten(0, 1).float()  # as autocast does
        options = {
            "ignore_index": self.config.pad_id,
            "label_smoothing": self.config.label_smoothing,
        }
        return F.cross_entropy(logits, target.flatten(), **options)


class _Uncached:
    """Runs the decoder on the whole prefix at each step, and projects its last state alone."""

    def __init__(self, model, source, beams):
        self.model = model
        self.encoded = [part.repeat_interleave(beams, 0) for part in model.encode(source)]
        self.prefix = source.new_empty(len(source) * beams, 0)

    def step(self, tokens, need_weights):
        self.prefix = torch.cat([self.prefix, tokens[:, None]], 1)
        states = self.model.decode(self.prefix, *self.encoded)
        return F.linear(states[:, -1], self.model.embedding.weight), None

    def reorder(self, parents):
        self.prefix = self.prefix[parent_rows(parents)]


def _layer(kind, config):
    shape = config.d_model, config.nhead, config.dim_feedforward
    layer = kind(*shape, dropout=config.dropout, batch_first=True)
    layer.dropout.p = config.activation_dropout
    for module in layer.children():
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = config.attention_dropout
    return layer
