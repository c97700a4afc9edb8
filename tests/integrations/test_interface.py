"""`attn_implementation="fastattn"` beside eager attention, on tiny random models."""

import copy
import importlib
import inspect
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import fastattn
from fastattn.integrations import transformers as integration
from fastattn.integrations.transformers import interface
from fastattn.testing.accuracy import judge
from tests.helpers import DEVICE, keywords_of_calls, randn

transformers = pytest.importorskip("transformers")
integration.register()
# The cache's keyword is `past_key_values` in transformers 5.17, and `cache` in 5.27.
CACHE = list(inspect.signature(transformers.masking_utils.create_causal_mask).parameters)[3]

SIZES = {
    "vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1,
    "num_attention_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None,
    "initializer_range": 0.3,
}  # fmt: skip
GROUPED = SIZES | {"num_key_value_heads": 1, "head_dim": 8}
SLIDING = GROUPED | {"sliding_window": 3, "layer_types": ["sliding_attention"]}
BOTH = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
# For the accuracy rule, which two heads' sinks and one head's bias give too few elements.
WIDER = {"hidden_size": 32, "num_attention_heads": 8, "num_key_value_heads": 4}
WIDER |= {"intermediate_size": 32, "initializer_range": 0.15}
MODELS = {
    "llama": ("CausalLM", GROUPED),
    "gemma2": (
        "CausalLM",
        SLIDING | BOTH | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4},
    ),
    "gemma4_text": (
        "CausalLM",
        SLIDING | {"num_hidden_layers": 4, "layer_types": BOTH["layer_types"] * 2,
                   "num_kv_shared_layers": 2, "global_head_dim": 8,
                   "vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 4},
    ),
    "gpt_oss": (
        "CausalLM",
        SLIDING
        | {"num_local_experts": 1, "num_experts_per_tok": 1, "experts_implementation": "eager"},
    ),
    "modernbert": (
        "MaskedLM",
        SIZES | {"local_attention": 2, "layer_types": ["sliding_attention"], "cls_token_id": 1,
                 "sep_token_id": 2},
    ),
    "t5": (
        "Seq2SeqLM",
        {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2,
         "dropout_rate": 0.0, "decoder_start_token_id": 0},
    ),
    "opt": ("CausalLM", SIZES | {"ffn_dim": 16, "dropout": 0.0, "init_std": 0.3}),
    "bloom": ("CausalLM", {"vocab_size": 32, "hidden_size": 16, "n_layer": 1, "n_head": 2}),
    "falcon": ("CausalLM", SIZES),
    "gptj": ("CausalLM", {"vocab_size": 32, "n_embd": 16, "n_layer": 1, "n_head": 2,
                          "rotary_dim": 4, "bos_token_id": 1, "eos_token_id": 2}),
    "git": ("CausalLM", SIZES),
    "gpt_neo": ("CausalLM", SIZES | {"num_layers": 1, "attention_types": [[["global"], 1]]}),
    "mpt": ("CausalLM", {"vocab_size": 32, "d_model": 16, "n_layers": 1, "n_heads": 2}),
}  # fmt: skip


def build(name, implementation="fastattn", **options):
    torch.manual_seed(0)
    task, sizes = MODELS[name]
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(sizes) | options)
    auto = getattr(transformers, f"AutoModelFor{task}")
    return auto.from_config(config, attn_implementation=implementation).to(DEVICE)


def left_padded(length=6):
    real = torch.arange(length, device=DEVICE) >= torch.tensor([[0], [2]], device=DEVICE)
    tokens = torch.randint(3, 32, real.shape, device=DEVICE)
    return {"input_ids": tokens * real, "attention_mask": real.long()}


def assert_as_eager(name, run, eager_run=None, **options):
    """`run(model)` and every parameter's gradient obey the accuracy rule."""

    def results(model, run):
        output = run(model)
        incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1))
        output.backward(incoming.to(output))
        return {"output": output} | {
            n: p.grad for n, p in model.named_parameters() if p.grad is not None
        }

    ours = results(build(name, **options), run)
    unfused = results(build(name, "eager", **options), eager_run or run)
    # Eager attention's softmax is in float32, where float64's mask value is -inf and makes NaN.
    with mock.patch("torch.nn.functional.softmax", lambda x, dim, dtype=None: x.softmax(dim)):
        exact = results(build(name, "eager", **options).double(), eager_run or run)
    assert ours.keys() == exact.keys()
    verdicts = [judge(part, ours[part], unfused[part], exact[part]) for part in exact]
    assert not [str(verdict) for verdict in verdicts if not verdict.ok]


@pytest.fixture
def calls():
    """The keywords of each call to padded attention."""
    with keywords_of_calls(interface, "stacked_attention") as seen:
        yield seen


def assert_no_dense_mask(calls):
    assert calls and all(call["attend_mask"] is None and call["bias"] is None for call in calls)


@pytest.mark.parametrize(
    ("name", "windows"),
    [
        ("llama", [None]),
        ("gemma2", [(2, 0), None]),
        ("gpt_oss", [(2, 0)]),
        ("modernbert", [(1, 1)]),
    ],
)
def test_a_left_padded_batch_trains_on_a_key_mask(backend, calls, name, windows):
    batch = left_padded(24)
    real = batch["attention_mask"].bool()
    assert_as_eager(name, lambda model: model(**batch).logits[real], **WIDER)
    assert_no_dense_mask(calls)
    assert [call["window"] for call in calls] == windows
    assert all(torch.equal(call["key_padding_mask"], ~real) for call in calls)


def test_t5_trains_its_position_bias_beside_a_key_mask(kernels, calls):
    batch = left_padded()
    targets = batch["input_ids"][:, -3:]
    assert_as_eager("t5", lambda model: model(**batch, decoder_input_ids=targets).logits)
    assert [call["causal"] for call in calls] == [False, True, False]
    assert calls[0]["bias"].requires_grad and calls[0]["bias"].shape == (1, 2, 6, 6)
    assert calls[0]["key_padding_mask"].shape == calls[2]["key_padding_mask"].shape == (2, 6)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_generation_gives_eager_attentions_logits(backend, calls, name, cache):
    options = left_padded(4) | {
        "max_new_tokens": 3, "cache_implementation": cache, "disable_compile": True,
        "output_logits": True, "return_dict_in_generate": True,
    }  # fmt: skip
    ours, eager = (build(name, way).eval().generate(**options) for way in ("fastattn", "eager"))
    torch.testing.assert_close(ours.logits, eager.logits)
    assert_no_dense_mask(calls)


@pytest.mark.parametrize("cache", [None, "StaticCache"])
def test_layers_that_share_keys_attend_from_the_last_queries_alone(backend, calls, cache):
    batch, logits = left_padded(), []
    for model in (build("gemma4_text"), build("gemma4_text", "eager")):
        past = cache and transformers.StaticCache(config=model.config, max_cache_len=9)
        with torch.no_grad():
            logits.append(model.eval()(**batch, **{CACHE: past}, logits_to_keep=2).logits)
    torch.testing.assert_close(*logits)
    assert_no_dense_mask(calls)


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
def test_several_queries_continue_a_cache(backend, calls, cache):
    batch, logits = left_padded(8), []
    for model in (build("gemma2"), build("gemma2", "eager")):
        size = {"max_cache_len": 11} if cache == "StaticCache" else {}
        past = getattr(transformers, cache)(config=model.config, **size)
        for start, end in ((0, 5), (5, 8)):
            tokens, mask = batch["input_ids"][:, start:end], batch["attention_mask"][:, :end]
            with torch.no_grad():
                output = model(tokens, mask, None, past)
        logits.append(output.logits)
    torch.testing.assert_close(*logits)
    assert_no_dense_mask(calls)


@pytest.mark.parametrize("marks", ["positions", "offsets", "offsets and a mask", "two rows"])
def test_packed_sequences_give_what_each_gives_alone(backend, marks):
    tokens = torch.randint(3, 32, (1, 40), device=DEVICE)
    lengths = [1, 19, 20] if marks == "two rows" else [14, 25, 1]
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    batch = {"input_ids": tokens, "position_ids": positions}
    if marks == "two rows":
        batch = {name: tensor.view(2, 20) for name, tensor in batch.items()}
    if "offsets" in marks:  # with a cache, transformers doesn't look for sequences itself
        offsets = torch.tensor([0, 14, 39, 40], dtype=torch.int32, device=DEVICE)
        batch |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
        batch |= {"max_length_q": 25, "max_length_k": 25}
    if "mask" in marks:
        batch["attention_mask"] = torch.ones_like(tokens)
    with fastattn.explain() as choices:
        assert_as_eager(
            "gpt_oss" if marks == "offsets" else "gemma2" if marks == "positions" else "llama",
            lambda model: model(**batch, use_cache="offsets" in marks).logits.flatten(0, 1),
            lambda model: torch.cat([model(part).logits[0] for part in tokens.split(lengths, 1)]),
            **WIDER,
        )
    assert {c.op for c in choices} == {"attention" if "mask" in marks else "varlen_attention"}


def test_modernbert_keeps_documents_apart_by_their_offsets(backend):
    """It shows `position_ids` to neither its masks nor its attention."""
    tokens, lengths = torch.randint(3, 32, (1, 8), device=DEVICE), [3, 5]
    positions = torch.cat([torch.arange(length, device=DEVICE) for length in lengths])[None]
    offsets = torch.tensor([0, 3, 8], dtype=torch.int32, device=DEVICE)
    marks = {"position_ids": positions, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets}
    assert_as_eager(
        "modernbert",
        lambda model: model(tokens, **marks).logits,
        lambda model: torch.cat([model(part).logits for part in tokens.split(lengths, 1)], 1),
    )


@pytest.mark.parametrize("name", ["llama", "opt"])  # OPT doesn't pass the argument on
def test_output_attentions_gives_differentiable_weights(kernels, name):
    batch = left_padded()
    real = batch["attention_mask"].bool()

    def run(model):
        output = model(**batch, output_attentions=True)
        weights = output.attentions[0].transpose(1, 2)[real].flatten(1)
        return torch.cat([weights, output.logits[real]], 1)

    assert_as_eager(name, run)


@pytest.mark.parametrize("name", ["llama", "gpt_oss", "modernbert"])
def test_returned_attentions_retain_eager_attentions_gradient(backend, name):
    tokens, gradients = left_padded()["input_ids"], []
    for model in (build(name), build(name, "eager")):
        output = model(tokens, output_attentions=True)
        output.attentions[0].retain_grad()
        output.logits.square().mean().backward()
        gradients.append(output.attentions[0].grad)
    assert gradients[1].any()
    torch.testing.assert_close(*gradients)


def test_returned_attentions_are_those_that_dropout_left(backend):
    arguments = torch.nn.Module(), randn(2, 4, 3, 8), randn(2, 2, 5, 8), randn(2, 2, 5, 8)
    outputs = []
    for needs_gradient in (False, True):  # the fused output, and then the one from the weights
        torch.manual_seed(0)
        with torch.set_grad_enabled(needs_gradient):
            result = interface.attention_forward(*arguments, dropout=0.5, output_attentions=True)
        outputs.append(result[0])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize("spelling", ["float", "bool", "overlay"])
def test_any_other_pattern_is_a_dense_mask(backend, spelling):
    tokens = left_padded()["input_ids"]
    prefix = (torch.ones(6, 6).tril().bool() | (torch.arange(6) < 3)).to(DEVICE).expand(2, 1, 6, 6)

    def run(model, spelling=spelling):
        mask = prefix if spelling == "bool" else prefix.to(model.dtype).log()
        if spelling == "overlay":
            mask = transformers.masking_utils.create_causal_mask(
                model.config, randn(2, 6, 1), None, None, or_mask_function=lambda b, h, q, k: k < 3
            )
        return model(tokens, mask).logits

    assert_as_eager("llama", run, lambda model: run(model, "float"))


@pytest.mark.parametrize(("causal", "queries"), [(True, 1), (True, 3), (False, 3)])
def test_with_no_mask_causality_is_that_of_transformers_sdpa(causal, queries):
    module = torch.nn.Module()
    module.is_causal = causal
    arguments = module, randn(1, 2, queries, 8), randn(1, 2, 5, 8), randn(1, 2, 5, 8), None
    expected, _ = transformers.AttentionInterface()["sdpa"](*arguments)
    torch.testing.assert_close(interface.attention_forward(*arguments)[0], expected)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing_enable`")
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_repeats_under_gradient_checkpointing(kernels, calls, reentrant):
    batch, gradients = left_padded(), []
    for checkpoints in (False, True):
        model = build("llama", attention_dropout=0.5)
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model(**batch, use_cache=False).logits.sum().backward()
        gradients.append([parameter.grad for parameter in model.parameters()])
    torch.testing.assert_close(*gradients)
    assert [call["dropout_p"] for call in calls] == [0.5] * 3


def test_a_model_compiles_whole(kernels):
    model, batch = build("llama"), left_padded()
    torch.compiler.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(*(run(**batch, use_cache=False).logits for run in (compiled, model)))


@pytest.mark.parametrize("name", ["bloom", "mpt"])
def test_a_model_that_never_calls_the_interface_is_refused(name):
    with pytest.raises((ValueError, AttributeError), match="reads the attention mask in its own"):
        build(name)(left_padded()["input_ids"])


@pytest.mark.parametrize("name", ["git", "gpt_neo"])
def test_a_model_with_its_own_table_of_attentions_is_refused_as_it_is_built(name):
    with pytest.raises(ValueError, match=f"{name} has attention classes of its own"):
        build(name)


@pytest.mark.parametrize("name", ["falcon", "gptj"])
def test_a_model_that_has_such_a_table_in_some_versions_is_refused_or_right(name):
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    if hasattr(module, f"{name.upper()}_ATTENTION_CLASSES"):
        with pytest.raises(ValueError, match=f"{name} has attention classes of its own"):
            build(name)
    else:
        batch = left_padded()
        assert_as_eager(name, lambda model: model(**batch).logits[batch["attention_mask"].bool()])


def test_every_such_table_is_known():
    models = Path(transformers.__file__).parent / "models"
    found = {
        f"{file.parent.name}.{file.stem}"
        for file in models.glob("*/modeling_*.py")
        if b"_ATTENTION_CLASSES[" in file.read_bytes()
    }
    assert found and found <= set(interface.OWN_TABLES)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        *(({name: torch.ones(1)}, f"doesn't support {name}") for name in interface.UNSUPPORTED),
        ({"attention_mask": torch.ones(1, 5)}, r"\(batch, heads, queries, keys\), got shape"),
        ({"cu_seq_lens_q": torch.ones(2)}, "go together"),
        ({"cu_seq_lens_q": torch.ones(2), "cu_seq_lens_k": torch.ones(2)}, "as many keys as"),
    ],
)
def test_what_cannot_be_honoured_is_refused(keywords, message):
    query, key = randn(1, 2, 3, 8), randn(1, 2, 5, 8)
    with pytest.raises(ValueError, match=message):
        interface.attention_forward(torch.nn.Module(), query, key, key, **keywords)


def test_register_is_reachable_without_importing_transformers_or_triton():
    script = (
        "import sys, fastattn; fastattn.integrations.transformers.register;"
        "sys.exit(bool({'transformers', 'triton'} & set(sys.modules)))"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2]).returncode
        == 0
    )


def test_register_says_how_to_install_transformers():
    with mock.patch.dict(sys.modules, transformers=None), pytest.raises(ImportError, match="pip"):
        integration.register()
