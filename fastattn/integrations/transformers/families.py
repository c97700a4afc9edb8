"""The families that `convert` knows. Only this file has their classes' and attributes' names."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from fastattn.blocks.block import Block, Opaque, Sublayer
from fastattn.integrations.transformers.reader import Reader


class Layer(NamedTuple):
    describe: Callable[[Reader], Block]
    prefix: str  # of its modules' classes
    attention: str  # the path of its self-attention
    cross_attention: str = ""
    clamps: bool = False  # whether a float16 output is kept 1,000 below the largest number
    is_t5: bool = False  # it hands a position bias on, and has its own ways with float16


class Stack(NamedTuple):
    """The module that turns `attention_mask` into its layers' mask."""

    layers: str  # the path of their list
    causal: bool | None = False  # None leaves it to `config.is_decoder`
    masked: bool = True  # Whisper's encoder takes a mask, and ignores it
    ends_in_norm: bool = False


class Head(NamedTuple):
    """A model whose loss is the cross-entropy of a linear layer on its last stack's output."""

    stack: str  # the path of that stack
    body: str  # of the module that takes the model's arguments. T5 has its two stacks instead
    linear: str  # without one, the loss stays unfused, and only the stack hears of the labels
    features: Callable[[Any, Tensor], Tensor] | None = None  # what comes before `linear`
    skipped: tuple[str, ...] = ()  # the modules around those, which a fused loss doesn't call
    bias: str = ""  # a buffer that is added to the logits
    caches: bool = False  # whether stock fills a cache beside labels

    @property
    def decodes(self) -> bool:
        return self.stack != self.body


def bert(read: Reader) -> Block:
    def attending(path: str, kind: str, cross: bool) -> Sublayer:
        read.enter(path, "Attention")
        read.enter(f"{path}.output", "SelfOutput")
        module = read.enter(f"{path}.self", kind)
        attention = read.attention(
            f"{path}.self", "query key value", f"{path}.output.dense", module.attention_head_size,
            read.get(f"{path}.self.dropout").p, cross=cross,
        )  # fmt: skip
        return closed(f"{path}.output", attention)

    def closed(path: str, body: Any) -> Sublayer:
        return Sublayer(read.norm(f"{path}.LayerNorm"), body, read.dropout(f"{path}.dropout"))

    sublayers = [attending("attention", "SelfAttention", cross=False)]
    if read.layer.add_cross_attention:
        sublayers.append(attending("crossattention", "CrossAttention", cross=True))
    read.enter("intermediate", "Intermediate")
    read.enter("output", "Output")
    body = read.feed_forward(
        "intermediate.dense", "intermediate.intermediate_act_fn", "output.dense"
    )
    return Block((*sublayers, closed("output", body)))


def distilbert(read: Reader) -> Block:
    module = read.enter("attention", "SelfAttention")
    attention = read.attention(
        "attention", "q_lin k_lin v_lin", "attention.out_lin", module.attention_head_size,
        read.get("attention.dropout").p,
    )  # fmt: skip
    read.enter("ffn", "FFN")
    body = read.feed_forward("ffn.lin1", "ffn.activation", "ffn.lin2")
    last = Sublayer(read.norm("output_layer_norm"), body, read.dropout("ffn.dropout"))
    return Block((Sublayer(read.norm("sa_layer_norm"), attention), last))


def vit(read: Reader) -> Block:
    module = read.enter("attention", "Attention")
    attention = read.attention(
        "attention", "q_proj k_proj v_proj", "attention.o_proj", module.head_dim,
        module.attention_dropout,
    )  # fmt: skip
    read.enter("mlp", "MLP")
    body = read.feed_forward("mlp.fc1", "mlp.activation_fn", "mlp.fc2")
    dropout = read.dropout("dropout")
    first = Sublayer(read.norm("layernorm_before"), attention, dropout, True)
    return Block((first, Sublayer(read.norm("layernorm_after"), body, dropout, True)))


def bart(read: Reader, decodes: bool, norm_first: bool) -> Block:
    layer, sublayers = read.layer, []
    dropout, inner = (layer.dropout, layer.activation_dropout) if layer.training else (0.0, 0.0)
    for path in ("self_attn", "encoder_attn") if decodes else ("self_attn",):
        module = read.enter(path, "Attention")
        attention = read.attention(
            path, "q_proj k_proj v_proj", f"{path}.out_proj", module.head_dim, module.dropout,
            cross=path == "encoder_attn",
        )  # fmt: skip
        sublayers.append(Sublayer(read.norm(f"{path}_layer_norm"), attention, dropout, norm_first))
    body = read.feed_forward("fc1", "activation_fn", "fc2", inner)
    return Block((*sublayers, Sublayer(read.norm("final_layer_norm"), body, dropout, norm_first)))


def t5(read: Reader) -> Block:
    def attending(outer: str, kind: str, name: str, cross: bool) -> Sublayer:
        read.enter(outer, kind)
        module = read.enter(path := f"{outer}.{name}", "Attention")
        if module.has_relative_attention_bias and not cross:
            read.get(f"{path}.relative_attention_bias")
        attention = read.attention(
            path, "q k v", f"{path}.o", module.key_value_proj_dim, module.dropout, cross=cross
        )
        return closed(outer, attention)

    def closed(path: str, body: Any) -> Sublayer:
        norm, dropout = read.rms_norm(f"{path}.layer_norm"), read.dropout(f"{path}.dropout")
        return Sublayer(norm, body, dropout, norm_first=True)

    read.enter("layer", "ModuleList")
    sublayers = [attending("layer.0", "LayerSelfAttention", "SelfAttention", cross=False)]
    if read.layer.is_decoder:
        sublayers.append(attending("layer.1", "LayerCrossAttention", "EncDecAttention", cross=True))
    outer = f"layer.{len(sublayers)}"
    path = f"{outer}.DenseReluDense"
    read.enter(outer, "LayerFF")
    gated = hasattr(read.get(path), "wi_0")
    read.enter(path, "DenseGatedActDense" if gated else "DenseActDense")
    up, gate = (f"{path}.wi_1", f"{path}.wi_0") if gated else (f"{path}.wi", "")
    body = read.feed_forward(up, f"{path}.act", f"{path}.wo", f"{path}.dropout", gate)
    if isinstance(body, Opaque):  # its own forward casts for a `wo` that has stayed in float32
        body = body._replace(call=partial(_call_t5_feed_forward, len(sublayers)))
    return Block((*sublayers, closed(outer, body)))


def _call_t5_feed_forward(index: int, layer: Any, x: Tensor, batch: Any) -> Tensor:
    return layer.layer[index].DenseReluDense(x)


def _bert_features(model: Any, x: Tensor) -> Tensor:
    return model.cls.predictions.transform(x)


def _roberta_features(model: Any, x: Tensor) -> Tensor:
    from transformers.activations import gelu

    return model.lm_head.layer_norm(gelu(model.lm_head.dense(x)))


def _distilbert_features(model: Any, x: Tensor) -> Tensor:
    return model.vocab_layer_norm(model.activation(model.vocab_transform(x)))


def _t5_features(model: Any, x: Tensor) -> Tensor:
    return x * model.model_dim**-0.5 if model.config.scale_decoder_outputs else x


def _labelling(stack: str) -> Head:
    return Head(stack, stack, linear="")


def _like_bert(prefix: str, head: Head) -> dict[str, Any]:
    return {
        f"{prefix}Layer": Layer(bert, prefix, "attention.self", "crossattention.self"),
        f"{prefix}Model": Stack("encoder.layer", causal=None),
        f"{prefix}ForMaskedLM": head,
        f"{prefix}ForTokenClassification": _labelling(head.stack),
    }


def _like_bart(prefix: str, norm_first: bool, **head: Any) -> dict[str, Any]:
    encoding, decoding = (partial(bart, decodes=d, norm_first=norm_first) for d in (False, True))
    name = "MarianMTModel" if prefix == "Marian" else f"{prefix}ForConditionalGeneration"
    return {
        f"{prefix}EncoderLayer": Layer(encoding, prefix, "self_attn", clamps=True),
        f"{prefix}DecoderLayer": Layer(decoding, prefix, "self_attn", "encoder_attn"),
        f"{prefix}Encoder": Stack("layers", masked=prefix != "Whisper", ends_in_norm=norm_first),
        f"{prefix}Decoder": Stack("layers", causal=True, ends_in_norm=norm_first),
        name: Head("model.decoder", "model", "lm_head")._replace(**head),
    }


_BERT_HEAD = Head(
    "bert", "bert", "cls.predictions.decoder", _bert_features, ("cls", "cls.predictions")
)
_ROBERTA_HEAD = Head("roberta", "roberta", "lm_head.decoder", _roberta_features, ("lm_head",))

# By the folder in `transformers.models`, and then by class.
FAMILIES: dict[str, dict[str, Layer | Stack | Head]] = {
    "bert": _like_bert("Bert", _BERT_HEAD) | {"BertForPreTraining": _labelling("bert")},
    "roberta": _like_bert("Roberta", _ROBERTA_HEAD),
    "xlm_roberta": _like_bert("XLMRoberta", _ROBERTA_HEAD),
    "distilbert": {
        "TransformerBlock": Layer(distilbert, "DistilBert", "attention"),
        "DistilBertModel": Stack("transformer.layer"),
        "DistilBertForMaskedLM": Head(
            "distilbert", "distilbert", "vocab_projector", _distilbert_features
        ),
        "DistilBertForTokenClassification": _labelling("distilbert"),
    },
    "vit": {"ViTLayer": Layer(vit, "ViT", "attention"), "ViTModel": Stack("layers")},
    "bart": _like_bart("Bart", False, bias="final_logits_bias"),
    "marian": _like_bart("Marian", False, bias="final_logits_bias"),
    "mbart": _like_bart("MBart", True, bias="final_logits_bias"),
    "m2m_100": _like_bart("M2M100", True, caches=True),
    "whisper": _like_bart("Whisper", True, linear="proj_out", caches=True),
    "t5": {
        "T5Block": Layer(t5, "T5", "layer.0.SelfAttention", "layer.1.EncDecAttention", is_t5=True),
        "T5Stack": Stack("block", causal=None, ends_in_norm=True),
        "T5ForConditionalGeneration": Head("decoder", "", "lm_head", _t5_features, caches=True),
        "T5ForTokenClassification": _labelling("transformer.encoder"),
    },
}
# Their losses can read the outputs at padding: an answer's span comes from a softmax over all
# positions, and the last of a row's left padding predicts its first token.
SCORE_PADDING = "ForQuestionAnswering", "SpanPredictor", "ForCausalLM", "LMHeadModel"


def row_of(kind: type) -> Layer | Stack | Head | None:
    """Of one of transformers' own classes. A subclass or remote code is from another module."""
    folder = kind.__module__.removeprefix("transformers.models.").partition(".")[0]
    if kind.__module__ != f"transformers.models.{folder}.modeling_{folder}":
        return None
    return FAMILIES.get(folder, {}).get(kind.__qualname__)
