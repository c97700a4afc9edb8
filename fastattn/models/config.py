"""What defines each model. `dataclasses.asdict` of a config is JSON, and builds it again."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from fastattn.checks.arguments import check_choice, check_probability
from fastattn.checks.attention import check_count
from fastattn.checks.layers import check_positive
from fastattn.checks.sizes import check_depth
from fastattn.functional.local_attention import check_half_window
from fastattn.nn.recurrent.attention import Alignment, Score
from fastattn.nn.transformer.unpad import check_unpad


@dataclass(frozen=True)
class Seq2SeqConfig:
    """What both models are told. One vocabulary serves the source and the target.

    Attributes:
        vocab_size: Token ids run from 0 to one below this.
        pad_id: Fills a sentence on the right. It is never attended to, scored or generated.
        bos_id: The decoder's first input. The model adds it, and never generates it.
        eos_id: Ends every target.
        dropout: On the embeddings, and on each block's output.
        label_smoothing: The probability that `loss` spreads over the whole vocabulary.
    """

    vocab_size: int
    _: KW_ONLY
    pad_id: int = 0
    bos_id: int = 1
    eos_id: int = 2
    dropout: float = 0.1
    label_smoothing: float = 0.1

    def __post_init__(self) -> None:
        check_positive(vocab_size=self.vocab_size)
        for name in ("pad_id", "bos_id", "eos_id"):
            check_count(name, token := getattr(self, name))
            if token >= self.vocab_size:
                raise ValueError(
                    f"{name} must be below vocab_size = {self.vocab_size}, got {token}"
                )
        if self.pad_id == self.eos_id:
            raise ValueError(
                f"pad_id and eos_id are both {self.pad_id}: they must differ, or the loss would "
                "ignore the end of every sentence"
            )
        check_probability("dropout", self.dropout)
        check_probability("label_smoothing", self.label_smoothing)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqTransformerConfig(Seq2SeqConfig):
    """The defaults are the paper's base model. Sizes are named as in `torch.nn.Transformer`.

    Attributes:
        norm_first: Pre-norm, with one more LayerNorm after each stack. The paper's is post-norm.
        attention_dropout: On the attention weights.
        activation_dropout: Inside the feed-forward block.
        window: Self-attention sees this many tokens on each side, or behind it in the decoder.
        unpad: True spends no work on padding, in the stacks or in the loss, though `logits` still
            computes a target's. It changes no result but dropout's masks.
        token_budget: The most real tokens in a batch, on each side. It unpads with static shapes
            and no host sync, so also in compiled and captured code. It bounds `generate`'s source.
    """

    d_model: int = 512
    nhead: int = 8
    num_encoder_layers: int = 6
    num_decoder_layers: int = 6
    dim_feedforward: int = 2048
    activation: Literal["relu", "gelu"] = "relu"
    norm_first: bool = False
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    window: int | None = None
    unpad: bool | None = None
    token_budget: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = "d_model", "nhead", "num_encoder_layers", "num_decoder_layers", "dim_feedforward"
        check_positive(**{name: getattr(self, name) for name in sizes})
        check_depth(
            num_encoder_layers=self.num_encoder_layers, num_decoder_layers=self.num_decoder_layers
        )
        if self.d_model % self.nhead:
            raise ValueError(
                f"d_model must be a multiple of nhead = {self.nhead}, got {self.d_model}"
            )
        check_choice("activation", self.activation, ("relu", "gelu"))
        check_choice("norm_first", self.norm_first, (False, True))
        check_probability("attention_dropout", self.attention_dropout)
        check_probability("activation_dropout", self.activation_dropout)
        if self.window is not None:
            check_count("window", self.window)
        check_unpad(self.unpad, self.token_budget)

    @classmethod
    def base(cls, vocab_size: int, **changes: Any) -> "Seq2SeqTransformerConfig":
        """The paper's base model."""
        return cls(vocab_size, **changes)

    @classmethod
    def big(cls, vocab_size: int, **changes: Any) -> "Seq2SeqTransformerConfig":
        """The paper's big model, with its dropout for English to German."""
        big: dict[str, Any] = {
            "d_model": 1024,
            "nhead": 16,
            "dim_feedforward": 4096,
            "dropout": 0.3,
        }
        return cls(vocab_size, **big | changes)


@dataclass(frozen=True, kw_only=True)
class Seq2SeqRNNConfig(Seq2SeqConfig):
    """A recurrent encoder and decoder, in the form of either paper.

    Attributes:
        attention: "bahdanau" attends from the previous state, before the decoder's step. "luong"
            attends from the new state, after it.
        cell: "lstm" or "gru".
        d_model: The width of the embeddings and of every state.
        num_layers: Stacked layers, in the encoder and in the decoder.
        bidirectional: Whether the encoder reads both ways. None follows the paper: Bahdanau's does,
            and Luong's doesn't.
        score, alignment, half_window: Luong's, as in `fastattn.nn.LuongAttention`.
        input_feeding: Luong's: each step also reads the attentional vector of the one before.
            Without it a whole target is one call of the RNN and one of the attention.
    """

    attention: Literal["luong", "bahdanau"] = "luong"
    cell: Literal["lstm", "gru"] = "lstm"
    d_model: int = 512
    num_layers: int = 2
    bidirectional: bool | None = None
    score: Score = "general"
    alignment: Alignment = "global"
    half_window: int = 10
    input_feeding: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive(d_model=self.d_model, num_layers=self.num_layers)
        check_depth(num_layers=self.num_layers)
        check_choice("attention", self.attention, ("luong", "bahdanau"))
        check_choice("cell", self.cell, ("lstm", "gru"))
        check_choice("score", self.score, get_args(Score))
        check_choice("alignment", self.alignment, get_args(Alignment))
        check_half_window(self.half_window, gaussian=self.alignment == "local-p")
        check_choice("bidirectional", self.bidirectional, (None, False, True))
        check_choice("input_feeding", self.input_feeding, (False, True))
        if self.attention == "bahdanau":
            for name in ("score", "alignment", "half_window", "input_feeding"):
                if getattr(self, name) != getattr(Seq2SeqRNNConfig, name):
                    raise ValueError(
                        f"{name}={getattr(self, name)!r} is an option of attention='luong': "
                        "leave it out with attention='bahdanau'"
                    )
