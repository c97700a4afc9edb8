"""The half-precision and TF32 cases of `fastattn check`, at the sizes that a GPU gets."""

import importlib
import pkgutil
import re

import pytest
import triton

import fastattn.kernels
from fastattn.cli.cases import all_cases

CASES = {
    name: case for name, case in all_cases("cpu").items() if "fp32" not in name or "tf32" in name
}
# The cases that CI runs, and the kernels that each is there for.
CORE = {
    "layers bf16 autocast short": "copies",
    "layers bf16 autocast adapters": "low_rank_shrink low_rank_expand low_rank_gradient",
    "attention bf16 d64 648x648 padding dropout": (
        "attention_forward attention_grad_query attention_grad_key_value"
    ),
    "attention bf16 d128 648x648 padding dropout": "attention_grad_key_value",
    "attention bf16 d256 13x25 padding dropout": "attention_grad_short",
    "attention bf16 d64 55x55 bias weights dropout": "attention_weights attention_grad_bias",
    "attention fp16 d40 13x100 mask dropout": "attention_cells",
    "attention bf16 d64 packed causal dropout searched": "attention_grad_key_value",
    "attention bf16 d64 packed sentences causal dropout": "attention_grad_packed attention_gaps",
    "attention bf16 d64 1x2100 decoding causal grouped": "attention_merge",
    "attention bf16 d64 648x100 causal lse": "attention_forward attention_grad_query",
    "additive bf16 a512 70x136": (
        "additive_scores additive_mix additive_softmax_backward additive_gradients"
    ),
    "local-p concat bf16 a512 70x55": "window_forward window_weights window_backward window_gather",
    "steps local-p concat bf16 a512 5x55": "factors_gather",
    "feed_forward bf16 relu large": "feed_forward_forward feed_forward_backward",
    "feed_forward bf16 gelu small": "feed_forward_forward feed_forward_backward",
    "gated_feed_forward bf16 gelu_tanh large": "feed_forward_forward feed_forward_backward",
    "packed_feed_forward fp16 silu small up_gate bias transposed": "feed_forward_backward",
    "add_norm bf16 w768 mixed drop-path": "layer_norm_forward layer_norm_backward",
    "add_layer_norm bf16 w512 mixed": "layer_norm_forward layer_norm_backward column_sums",
    "add_layer_norm bf16 w16384": "layer_norm_row_terms",
    "apply_rotary bf16 d128 stacked norms": "rotary_forward rotary_backward",
    "linear_cross_entropy bf16 v100 mean": (
        "cross_entropy_rows cross_entropy_total cross_entropy_grad_sum"
    ),
    "linear_cross_entropy bf16 v100 mean class-weights z-loss": "cross_entropy_rows",
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] * (name in CORE)) for name in CASES]
)
def test_case(kernels, name):
    verdicts = CASES[name]("cpu", 0)
    assert verdicts and not [str(verdict) for verdict in verdicts if not verdict.ok]
    assert set(CORE.get(name, "").split()) <= set(kernels)


@pytest.mark.core
def test_the_core_cases_launch_every_kernel():
    """A kernel is a jit function that no other calls."""
    modules = pkgutil.walk_packages(fastattn.kernels.__path__, "fastattn.kernels.")
    members = [
        each for module in modules for each in vars(importlib.import_module(module.name)).values()
    ]
    sources = {each.__name__: each.src for each in members if isinstance(each, triton.JITFunction)}
    called = set(re.findall(r"(?<!def )\b(\w+)\(", "".join(sources.values())))
    covered = {kernel for name in CORE if name in CASES for kernel in CORE[name].split()}
    assert covered == set(sources) - called
