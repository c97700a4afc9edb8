"""Run the pretrained all-MiniLM-L6-v2 in `fastattn.nn.TransformerEncoder`.

    python examples/minilm.py

BERT's layer is torch's post-norm encoder layer under other names, so its weights load as they are.
The script prints how far the hidden states are from those of transformers, and fails above 1e-4.
Without a GPU the kernels run in Triton's interpreter.
"""

import argparse
import sys
from collections.abc import Sequence

import torch

import fastattn
import fastattn.nn
from fastattn.testing import strict_interpreter

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOLERANCE = 1e-4
SENTENCES = [
    "A dog runs.",
    "Two children are building a castle of wet sand on the beach.",
    "The train leaves at seven.",
]
RENAMED = {
    "self_attn.out_proj": "attention.output.dense",
    "norm1": "attention.output.LayerNorm",
    "linear1": "intermediate.dense",
    "linear2": "output.dense",
    "norm2": "output.LayerNorm",
}


def encoder_from(bert: torch.nn.Module) -> fastattn.nn.TransformerEncoder:
    """Everything in a transformers `BertModel` between the embeddings and the pooler."""
    config = bert.config
    layer = fastattn.nn.TransformerEncoderLayer(
        config.hidden_size,
        config.num_attention_heads,
        config.intermediate_size,
        dropout=config.hidden_dropout_prob,
        activation=config.hidden_act,
        layer_norm_eps=config.layer_norm_eps,
        batch_first=True,
    )
    encoder = fastattn.nn.TransformerEncoder(layer, config.num_hidden_layers)
    for ours, theirs in zip(encoder.layers, bert.encoder.layer, strict=True):
        source, state = theirs.state_dict(), {}
        for kind in ("weight", "bias"):
            state |= {f"{new}.{kind}": source[f"{old}.{kind}"] for new, old in RENAMED.items()}
            parts = [source[f"attention.self.{part}.{kind}"] for part in ("query", "key", "value")]
            state[f"self_attn.in_proj_{kind}"] = torch.cat(parts)
        ours.load_state_dict(state)
    return encoder.to(bert.device).eval()


def load() -> tuple:
    """The tokenizer and the model. Raises OSError if they can't be downloaded."""
    from transformers import AutoModel, AutoTokenizer  # late: it imports Triton

    bert = AutoModel.from_pretrained(MODEL, attn_implementation="eager")
    return AutoTokenizer.from_pretrained(MODEL), bert


@torch.no_grad()
def relative_error(tokenizer, bert: torch.nn.Module) -> float:
    """The L2 error of the last hidden states over the real tokens, relative to their size."""
    batch = tokenizer(SENTENCES, padding=True, return_tensors="pt").to(bert.device)
    expected = bert(**batch, output_hidden_states=True).hidden_states
    real = batch["attention_mask"].bool()
    with fastattn.use_backend("triton"):
        hidden = encoder_from(bert)(expected[0], src_key_padding_mask=~real)
    return float((hidden - expected[-1])[real].norm() / expected[-1][real].norm())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.parse_args(argv)
    if fastattn.backend.TRITON_OBSTACLE:
        parser.error(f"this runs the kernels, and {fastattn.backend.TRITON_OBSTACLE}")
    on_gpu = torch.cuda.is_available()
    if not on_gpu:
        strict_interpreter.install()
    try:
        tokenizer, bert = load()
    except ImportError as error:
        parser.error(f"{error}: pip install '.[transformers]' in a clone of fastattn")
    except OSError as error:
        parser.error(f"can't download {MODEL}: {error}")
    error = relative_error(tokenizer, bert.to("cuda" if on_gpu else "cpu"))
    print(
        f"Kernels ran {'on ' + torch.cuda.get_device_name() if on_gpu else 'in the interpreter'}."
    )
    print(f"Relative error against transformers: {error:.1e} (allowed {TOLERANCE:.0e})")
    return 0 if error <= TOLERANCE else 1


if __name__ == "__main__":
    sys.exit(main())
