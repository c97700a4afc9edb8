"""With or without `unpad`, the code round a transformers model reads what it would from stock."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import fastattn
from benchmarks.families import MASKED, PAD, SEQ2SEQ, batch
from tests.integrations import tiny
from tests.integrations.tiny import assert_as_stock, assert_close, build, converted, packed_stacks

pytestmark = pytest.mark.slow
transformers = tiny.transformers

TEXT = [family for family in MASKED + SEQ2SEQ if family != "whisper"]
UNPADDING = [{"unpad": True}, {"token_budget": 12}]
MASK = 4  # a token


def cases(families, on_kernels):
    """Each family on the reference, and one of each kind of layer on the kernels."""
    pairs = [(each, "reference") for each in families] + [(each, "triton") for each in on_kernels]
    return pytest.mark.parametrize(("family", "backend"), pairs, indirect=["backend"])


def encoder_of(family, **changes):
    model = build(family, **changes)
    return model.get_encoder() if family in SEQ2SEQ else model.base_model


def source(model, **options):
    inputs = batch(build("bert"), **options)
    return {name: inputs[name].to(model.device) for name in ("input_ids", "attention_mask")}


def assert_reads_as_stock(ours, stock, read):
    """`read` of a model, and its gradients. Returns how many stacks ran packed."""

    def results(model):
        value = read(model)
        weights = torch.linspace(-1, 1, value.numel(), device=value.device).view_as(value)
        parameters = [each for each in model.parameters() if each.requires_grad]
        return value, *torch.autograd.grad(value, parameters, weights, materialize_grads=True)

    with fastattn.explain() as choices:
        found = results(ours)
    assert_close(found, results(stock))
    return packed_stacks(choices)


@pytest.mark.parametrize("options", UNPADDING, ids=str)
@cases(TEXT, ["bert", "t5"])
def test_a_masked_token_that_is_not_padding_is_computed(family, backend, options):
    """As ColBERT's queries have them."""
    stock = encoder_of(family)
    inputs = source(stock)
    inputs["input_ids"][1, 3:5] = MASK
    worded = inputs["input_ids"] != PAD

    def vectors(model):
        return model(**inputs).last_hidden_state[worded]

    assert assert_reads_as_stock(converted(stock, **options), stock, vectors) == 1


@pytest.mark.parametrize("options", UNPADDING, ids=str)
@cases(["bert", "mbart"], ["bert"])
def test_masked_tokens_lie_anywhere_even_in_a_row_without_keys(family, backend, options):
    stock = encoder_of(family, layers=2)
    ids = torch.tensor([[5, 6, 7, 8, PAD], [PAD, 9, 3, 5, PAD], [6, 7, PAD, PAD, PAD]])
    mask = torch.tensor([[1, 0, 1, 0, 0], [0, 0, 1, 1, 0], [0, 0, 0, 0, 0]])
    ids, mask = ids.to(stock.device), mask.to(stock.device)

    def vectors(model):
        return model(ids, mask).last_hidden_state[ids != PAD]

    assert assert_reads_as_stock(converted(stock, **options), stock, vectors) == 1


def test_queries_that_are_filled_with_masked_tokens_run_padded_and_say_so(backend):
    stock = encoder_of("bert")
    inputs = source(stock)
    inputs["input_ids"][1, 3:] = MASK
    with fastattn.explain() as choices:
        assert_close(converted(stock, unpad=True)(**inputs)[0], stock(**inputs)[0])
    assert any("every masked position is read" in choice.reason for choice in choices)


@pytest.mark.parametrize("case", ["no pad token", "inputs_embeds"])
def test_without_tokens_to_go_by_the_mask_decides(case):
    stock = encoder_of("bert", pad_token_id=None if case == "no pad token" else PAD)
    inputs = source(stock)
    inputs["input_ids"][1, 3:] = MASK
    if case == "inputs_embeds":
        inputs["inputs_embeds"] = stock.get_input_embeddings()(inputs.pop("input_ids")).detach()
    real = inputs["attention_mask"] == 1
    ours = converted(stock, unpad=True)
    assert assert_reads_as_stock(ours, stock, lambda model: model(**inputs)[0][real]) == 1


@pytest.mark.parametrize("options", UNPADDING, ids=str)
@cases(TEXT, ["distilbert", "m2m_100"])
def test_states_can_be_divided_by_their_norms_before_they_are_masked(family, backend, options):
    """As BERTScore does. A new model's last norm has no bias to hide a row of zeros."""
    stock = encoder_of(family, layers=2)
    for name, parameter in stock.named_parameters():
        if name.endswith("layer_norm.bias"):
            parameter.data.zero_()
    inputs = source(stock)

    def recall(model):
        scores = []
        for states in model(**inputs, output_hidden_states=True).hidden_states[1:]:
            units = states / states.norm(dim=-1, keepdim=True) * inputs["attention_mask"][..., None]
            scores.append((units[0] @ units[1].T).amax(1).mean())
        return torch.stack(scores)

    assert assert_reads_as_stock(converted(stock, **options), stock, recall) == 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_so_they_can_in_half_precision(dtype):
    model = converted(encoder_of("bert"), unpad=True).to(dtype)
    states = model(**source(model))[0]
    assert (states / states.norm(dim=-1, keepdim=True)).isfinite().all()
    assert (states / states.pow(2).sum(-1, keepdim=True).sqrt()).isfinite().all()


@pytest.mark.parametrize("options", UNPADDING, ids=str)
@pytest.mark.parametrize("part", ["encoder", "decoder"])
@pytest.mark.parametrize("family", [each for each in SEQ2SEQ if each != "whisper"])
def test_a_sum_hardly_notices_the_padding_even_after_a_last_norm(family, part, options):
    model = build(family)
    stock, inputs = getattr(model, f"get_{part}")(), source(model)
    mask = inputs["attention_mask"][..., None]
    if part == "decoder":
        memory = torch.randn(len(mask), 3, 16, device=model.device)
        inputs |= {"encoder_hidden_states": memory, "use_cache": False}
    ours, expected = converted(stock, **options), (stock(**inputs)[0] * mask).sum(1)
    outputs = ours(**inputs, output_hidden_states=True)
    for states in (outputs[0], outputs.hidden_states[-1], ours(**inputs, return_dict=False)[0]):
        assert (states.masked_select(mask == 0).abs() == 2**-12).all()
        torch.testing.assert_close(states.sum(1), expected, rtol=0, atol=mask.shape[1] * 2**-12)


@pytest.mark.parametrize("options", UNPADDING, ids=str)
def test_dpr_pools_the_first_position_under_left_padding(backend, options):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.DPRConfig(
        vocab_size=40, num_hidden_layers=1, pad_token_id=PAD, initializer_range=0.25, **sizes
    )
    stock = transformers.DPRQuestionEncoder(config).to(tiny.DEVICE).eval()
    inputs = source(stock, left=True)
    ours = converted(stock, **options)
    assert assert_reads_as_stock(ours, stock, lambda model: model(**inputs).pooler_output) == 1

    reader = transformers.DPRReader(config).to(tiny.DEVICE).eval()
    ours = converted(reader, **options)
    assert_reads_as_stock(ours, reader, lambda model: model(**inputs).start_logits.log_softmax(1))


def poolers(states, mask):
    """The first position, the last real one, and the masked mean, maximum and attention."""
    real = mask[..., None].bool()
    last = (mask * torch.arange(mask.shape[1], device=mask.device)).argmax(1)
    shares = states[..., :1].masked_fill(~real, -1e9).softmax(1)
    return torch.stack((
        states[:, 0], states[torch.arange(len(last)), last], (states * real).sum(1) / real.sum(1),
        states.masked_fill(~real, -1e9).amax(1), (states * shares).sum(1),
    ))  # fmt: skip


@pytest.mark.parametrize("left", [False, True], ids=["right", "left"])
@cases(TEXT, ["roberta"])
def test_poolers_of_ones_own(family, backend, left):
    stock = encoder_of(family)
    inputs = source(stock, left=left)

    def pooled(model):
        return poolers(model(**inputs)[0], inputs["attention_mask"])

    packed = assert_reads_as_stock(converted(stock, unpad=True), stock, pooled)
    assert packed == (not left or "t5" not in family)


@pytest.mark.parametrize("options", [{"unpad": True}, {"token_budget": 10}], ids=str)
@pytest.mark.parametrize("given", [False, True], ids=["shifted", "given"])
@cases(SEQ2SEQ, ["t5"])
def test_logits_after_the_last_label(family, backend, given, options):
    stock = build(family)
    inputs = batch(stock, target=(2, 6))
    labels = inputs["labels"]
    read = F.pad(labels[:, :-1] != -100, (1, 0), value=True)
    if given:  # the loss counts only a part of the target
        inputs["decoder_input_ids"] = torch.where(read, 7, PAD)
        labels[1, 2:] = -100
    ours = converted(stock, **options)
    packed = assert_reads_as_stock(ours, stock, lambda model: model(**inputs).logits[read])
    assert packed == tiny.stacks_with_padding(family)


def test_a_label_that_is_the_pad_token_is_the_next_input():
    """Whisper's transcripts end in theirs."""
    stock = build("whisper")
    inputs = batch(stock)
    inputs["labels"][0, 1] = PAD
    ours = converted(stock, unpad=True)
    assert assert_reads_as_stock(ours, stock, lambda model: model(**inputs).logits[0, :3]) == 1


@cases(["bert", "bart", "t5"], ["bert"])
def test_distillation_under_the_mask(family, backend):
    stock, teacher = build(family, layers=2), build(family).eval()
    inputs = batch(stock) | {"output_hidden_states": True}
    counted = inputs["labels"] != -100
    teachers = {False: teacher, True: converted(teacher, unpad=True)}

    def loss(student):
        with torch.no_grad():
            target = teachers[student is not stock](**inputs)
        outputs = student(**inputs)
        name = "decoder_hidden_states" if family in SEQ2SEQ else "hidden_states"
        logs = outputs.logits.log_softmax(-1), target.logits.log_softmax(-1)
        soft = F.kl_div(*logs, reduction="none", log_target=True).sum(-1)
        aligned = F.cosine_similarity(outputs[name][1], target[name][1], dim=-1, eps=0)
        return outputs.loss + ((soft - aligned) * counted).sum() / counted.sum()

    assert assert_reads_as_stock(converted(stock, unpad=True), stock, loss)


@pytest.mark.parametrize(
    "path",
    ["", "embeddings", "encoder", "encoder.layer.0", "encoder.layer.0.attention.self",
     "encoder.layer.0.attention.self.value", "encoder.layer.0.intermediate.dense"],
)  # fmt: skip
def test_a_hook_sees_a_batch(path):
    stock = encoder_of("bert", layers=2)
    inputs = source(stock)

    def hooked(model):
        seen = []
        with model.get_submodule(path).register_forward_hook(lambda *call: seen.append(call[2])):
            model(**inputs)
        (output,) = seen
        return (output if torch.is_tensor(output) else output[0])[inputs["attention_mask"] == 1]

    assert_reads_as_stock(converted(stock, unpad=True), stock, hooked)


@pytest.mark.parametrize("budget", [2**31, 2**63 - 1])
def test_a_budget_beyond_any_batch(budget):
    stock = build("t5")
    choices = assert_as_stock(converted(stock, token_budget=budget), stock, batch(stock))
    assert packed_stacks(choices) == 2


# Queries that see no key


@pytest.fixture
def unfused_sdpa():
    """In a row of lowest floats, the backward of torch's fused kernels is off by the row's length.

    T5's cross-attention reaches them under "sdpa".
    """
    with sdpa_kernel(SDPBackend.MATH):
        yield


def with_masked_start(model):
    inputs = batch(model, *tiny.MORE_TOKENS)
    shifted = model.prepare_decoder_input_ids_from_labels(inputs["labels"])
    return inputs | {"decoder_input_ids": shifted, "decoder_attention_mask": shifted != PAD}


@pytest.mark.parametrize("options", [{}, {"unpad": True, "fused_loss": True}], ids=str)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@cases(["t5", "flan_t5"], ["t5"])
def test_t5_hides_its_start_token_from_itself(family, backend, attention, options):
    stock = build(family, layers=2, width=32, attention=attention)
    choices = assert_as_stock(converted(stock, **options), stock, with_masked_start(stock))
    assert not tiny.called(choices)


@pytest.mark.parametrize("way", ["cache", "checkpointing", "hook"])
def test_so_it_does_on_each_way_through_a_stack(backend, unfused_sdpa, way):
    stock = build("t5", layers=2, width=32)
    inputs = with_masked_start(stock) | {"use_cache": way == "cache"}
    inputs["attention_mask"][1] = 0
    if way == "checkpointing":
        stock.gradient_checkpointing_enable()
    if way == "hook":
        for stack in (stock.encoder, stock.decoder):
            stack.block[0].register_forward_hook(lambda *call: None)
    assert_as_stock(converted(stock), stock, inputs)


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("convert", [False, True])
def test_so_it_does_under_our_attn_implementation(backend, convert, use_cache):
    fastattn.integrations.transformers.register()
    stock, ours = build("t5", attention="eager"), build("t5", attention="fastattn")
    inputs = with_masked_start(stock) | {"use_cache": use_cache}
    inputs["attention_mask"][1] = 0
    assert_as_stock(fastattn.convert(ours) if convert else ours, stock, inputs)


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@cases(["bert", "roberta", "xlm_roberta", "bart", "marian", "mbart", "whisper"], ["bert"])
def test_a_causal_model_that_is_padded_on_the_left(family, backend, attention, unpad):
    stock = build(family, task="CausalLM", attention=attention, is_decoder=True, width=32)
    inputs = source(stock, source=tiny.MORE_TOKENS[0], left=True) | {"use_cache": False}
    assert_as_stock(converted(stock, unpad=unpad), stock, inputs | {"labels": inputs["input_ids"]})


@pytest.mark.parametrize("unpad", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@cases(TEXT, ["t5"])
def test_a_row_that_is_all_padding(family, backend, unfused_sdpa, attention, unpad):
    task = "SequenceClassification" if family in MASKED else None
    stock = build(family, task=task, attention=attention, seq_classif_dropout=0.0)
    inputs = batch(stock)
    inputs["input_ids"][1], inputs["attention_mask"][1] = PAD, 0
    assert_as_stock(converted(stock, unpad=unpad), stock, inputs)


def test_blind_queries_need_no_look_at_the_mask(backend):
    """As on a GPU: under a dispatch mode, no tensor's values are read."""
    stock = build("t5", attention="eager")
    ours, inputs = converted(stock), with_masked_start(stock)
    inputs["attention_mask"][1] = 0
    with FlopCounterMode(display=False):
        found = tiny.results(ours, inputs)
    assert_close(found, tiny.results(stock, inputs))


@pytest.mark.skipif(tiny.DEVICE.type == "cuda", reason="an assertion would end the process")
def test_under_a_budget_an_empty_row_may_fill_the_batch_but_feed_no_loss():
    stock = build("t5")
    ours, inputs = converted(stock, token_budget=12), batch(stock)
    with pytest.raises(ValueError, match="a label other than -100"):
        converted(stock, token_budget=48)(**with_masked_start(stock))
    inputs["input_ids"][1], inputs["attention_mask"][1] = PAD, 0
    with pytest.raises(ValueError, match="hides every key"):
        ours(**inputs)
    inputs["labels"][1] = -100
    assert packed_stacks(assert_as_stock(ours, stock, inputs)) == 2


# Pretrained models

SENTENCES = [
    "A man in an orange hat is staring at something.",
    "Two dogs play.",
    "Several children in bright coats are waiting for the bus on a rainy morning.",
    "A woman is cooking dinner.",
]
QUERIES = ["playing animals", "who waits for a bus in the rain?", "an orange hat", "food"]


def load(auto, name):
    try:
        return getattr(transformers, auto).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"can't download the model: {error}")


def late_interaction(model, tokenizer, queries, documents):
    """ColBERT's scores. A query is filled to 32 tokens with [MASK], which nothing attends to."""
    asked = tokenizer(queries, padding="max_length", max_length=32, truncation=True)
    ids, mask = (torch.tensor(asked[name]) for name in ("input_ids", "attention_mask"))
    ids[mask == 0] = tokenizer.mask_token_id
    vectors = F.normalize(model(ids.to(model.device), mask.to(model.device))[0], dim=-1)
    texts = tokenizer(documents, padding=True, return_tensors="pt").to(model.device)
    words = F.normalize(model(**texts)[0] * texts["attention_mask"][..., None], dim=-1)
    return torch.einsum("qih,djh->qdij", vectors, words).amax(3).sum(2)


def bert_score(model, tokenizer, candidates, references):
    """Precision, recall and F1."""
    sides = []
    for texts in (candidates, references):
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
        states = model(**inputs)[0]
        sides.append((states / states.norm(dim=-1, keepdim=True), inputs["attention_mask"]))
    (one, one_mask), (other, other_mask) = sides
    similarity = one @ other.mT * (one_mask[:, :, None] * other_mask[:, None])
    precision = similarity.amax(2).sum(1) / one_mask.sum(1)
    recall = similarity.amax(1).sum(1) / other_mask.sum(1)
    return torch.stack((precision, recall, 2 * precision * recall / (precision + recall)))


@pytest.mark.download
@pytest.mark.parametrize("score", [late_interaction, bert_score])
@torch.no_grad()
def test_minilm_gives_stocks_scores(score):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, stock = load("AutoTokenizer", name), load("AutoModel", name).to(tiny.DEVICE)
    with fastattn.explain() as choices:
        scores = score(converted(stock, unpad=True), tokenizer, QUERIES, SENTENCES)
    assert packed_stacks(choices) == (1 if score is late_interaction else 2)
    torch.testing.assert_close(scores, score(stock, tokenizer, QUERIES, SENTENCES))


@pytest.mark.download
@torch.no_grad()
def test_t5_small_gives_stocks_loss_with_a_masked_start_token():
    name = "google-t5/t5-small"
    tokenizer, stock = load("AutoTokenizer", name), load("AutoModelForSeq2SeqLM", name)
    inputs = tokenizer(SENTENCES, text_target=QUERIES, padding=True, return_tensors="pt")
    inputs["labels"][inputs["labels"] == tokenizer.pad_token_id] = -100
    shifted = stock.prepare_decoder_input_ids_from_labels(inputs["labels"])
    inputs["decoder_attention_mask"] = shifted != tokenizer.pad_token_id
    expected = stock.to(tiny.DEVICE)(**inputs.to(tiny.DEVICE)).loss
    for unpad in (False, True):
        torch.testing.assert_close(fastattn.convert(stock, unpad=unpad)(**inputs).loss, expected)
