"""A tiny random model, with inputs, for each of transformers' architectures in all.txt."""

import inspect
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

ALL = Path(__file__).with_name("all.txt").read_text().split()
SIZES = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size input_embedding_size "
    "output_embedding_size word_embed_proj_dim projection_dim pooler_hidden_size "
    "output_hidden_size",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim "
    "mlp_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads encoder_num_attention_heads decoder_num_attention_heads "
    "num_experts num_local_experts n_routed_experts",
    16: "head_dim d_kv query_pre_attn_scalar",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers "
    "decoder_layers encoder_num_hidden_layers decoder_num_hidden_layers num_key_value_heads "
    "num_experts_per_tok",
    8: "patch_size rotary_dim sliding_window local_attention",
    32: "image_size",
    96: "vocab_size",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
LENGTHS = torch.tensor([[20], [9], [5]])


def shrunk(config: transformers.PretrainedConfig) -> dict[str, Any]:
    """Constructor arguments that make `config` small."""
    changes: dict[str, Any] = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            changes[name] = shrunk(value) | {"model_type": value.model_type}
        elif name in SMALL and type(value) is int:
            changes[name] = SMALL[name]
        elif name.endswith("_token_id") and type(value) is int and value > 3:
            changes[name] = 1 if "pad" in name else 2
        elif "layerdrop" in name:
            changes[name] = 0.0
    if getattr(config, "num_key_value_heads", 0) == getattr(config, "num_attention_heads", 1):
        changes["num_key_value_heads"] = 4
    return changes


def inputs_of(model: nn.Module) -> dict[str, Tensor]:
    takes, config, inputs = inspect.signature(model.forward).parameters, model.config, {}
    ids, real = torch.randint(4, 90, (3, 20)), torch.arange(20) < LENGTHS
    if "input_values" in takes:
        inputs["input_values"] = torch.randn(3, 2000)
    elif config.model_type == "whisper":
        inputs["input_features"] = torch.randn(
            3, config.num_mel_bins, 2 * config.max_source_positions
        )
    elif "input_ids" in takes:
        inputs["input_ids"] = ids.masked_fill(
            ~real, getattr(config.get_text_config(), "pad_token_id", 0) or 0
        )
        inputs["attention_mask"] = real.long()
    if model.main_input_name == "pixel_values" or "logit_scale" in model._parameters:
        inputs["pixel_values"] = torch.randn(3, 3, 32, 32)
    if "decoder_input_ids" in takes:
        inputs["decoder_input_ids"] = ids[:, :7]
    return inputs


def build(model_type: str, **changes: Any) -> tuple[nn.Module, dict[str, Tensor]]:
    """In eval mode. No weight is zero or one, so that a part left out shows in the output."""
    torch.manual_seed(0)
    sizes = shrunk(transformers.AutoConfig.for_model(model_type))
    if model_type == "whisper":
        sizes["max_source_positions"] = 16
    config = transformers.AutoConfig.for_model(model_type, **sizes | changes)
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.08)
    return model, inputs_of(model)
