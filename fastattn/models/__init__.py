"""Whole encoder-decoder models on the fused layers, with their decoding and their schedule."""

from fastattn.models.config import Seq2SeqRNNConfig, Seq2SeqTransformerConfig
from fastattn.models.rnn import Seq2SeqRNN
from fastattn.models.schedule import WarmupLR
from fastattn.models.search import Generation
from fastattn.models.transformer import Seq2SeqTransformer

__all__ = [
    "Generation",
    "Seq2SeqRNN",
    "Seq2SeqRNNConfig",
    "Seq2SeqTransformer",
    "Seq2SeqTransformerConfig",
    "WarmupLR",
]
