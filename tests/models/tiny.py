"""Tiny models of every kind, and sentences for them."""

import torch

from fastattn.models import (
    Seq2SeqRNN,
    Seq2SeqRNNConfig,
    Seq2SeqTransformer,
    Seq2SeqTransformerConfig,
)
from tests.helpers import DEVICE

PAD, BOS, EOS = 0, 1, 2

TRANSFORMERS = {
    "post-norm": {},
    "pre-norm": {"norm_first": True, "activation": "gelu"},
    "window": {"window": 1},
}
RNNS = {
    "bahdanau": {"attention": "bahdanau", "cell": "gru"},
    "bahdanau-lstm": {"attention": "bahdanau"},
    "luong": {},
    "luong-dot": {"score": "dot", "input_feeding": False, "bidirectional": True, "cell": "gru"},
    "local-m": {"alignment": "local-m", "half_window": 1},
    "local-m-at-once": {"alignment": "local-m", "half_window": 1, "input_feeding": False},
    "local-p": {"alignment": "local-p", "half_window": 2, "score": "concat"},
}
KINDS = [*TRANSFORMERS, *RNNS]


def build(kind, vocab_size=11, layers=2, dtype=torch.float32, **changes):
    shared = {"d_model": 16, "dropout": 0.0}
    if kind in RNNS:
        options = shared | {"num_layers": layers} | RNNS[kind] | changes
        model = Seq2SeqRNN(Seq2SeqRNNConfig(vocab_size, **options))
    else:
        depth = {"num_encoder_layers": layers, "num_decoder_layers": layers}
        options = shared | depth | {"nhead": 2, "dim_feedforward": 32} | TRANSFORMERS[kind]
        model = Seq2SeqTransformer(Seq2SeqTransformerConfig(vocab_size, **options | changes))
    return model.to(DEVICE, dtype)


def lively(kind, **options):
    """A new model repeats one token whatever it reads. With larger weights everything matters."""
    model = build(kind, **{"dtype": torch.float64} | options).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "embedding" not in name:
                parameter.copy_(torch.randn(parameter.shape) * (0.05 if "bias" in name else 0.9))
    return model


def sentences(*lengths, vocab_size=11):
    rows = [[*torch.randint(3, vocab_size, (length - 1,)).tolist(), EOS] for length in lengths]
    return torch.tensor([row + [PAD] * (max(lengths) - len(row)) for row in rows], device=DEVICE)


def log_probabilities(model, source, target):
    """Of whole targets, by teacher forcing, which has no cache and no search."""
    with torch.no_grad():
        return -model.loss(source, target, label_smoothing=0.0, reduction="none").sum(1)
