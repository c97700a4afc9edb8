"""A converted transformers model under Trainer, checkpointing, PEFT and torch.compile."""

import pytest
import torch

import fastattn
from benchmarks.families import batch
from tests.integrations import tiny
from tests.integrations.tiny import assert_as_stock, build, called, converted, packed_stacks

transformers = tiny.transformers


def trained(model, folder, **options):
    """The losses of two steps of two batches each, whose labels differ in number, and of eval."""
    pytest.importorskip("accelerate")
    shapes = ((7, 3), (2, 5)), ((2, 4), (1, 2)), ((5, 6), (6, 3)), ((3, 1), (2, 2))
    batches = [{name: t.cpu() for name, t in batch(model, *each).items()} for each in shapes]
    for each in batches if model.config.is_encoder_decoder else ():  # as DataCollatorForSeq2Seq
        each["decoder_input_ids"] = each["labels"].roll(1, 1).abs() % tiny.VOCABULARY
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=1, per_device_eval_batch_size=1, num_train_epochs=1,
        gradient_accumulation_steps=2, optim="sgd", learning_rate=0.1, logging_steps=1,
        save_strategy="no", report_to=[], disable_tqdm=True, dataloader_pin_memory=False, **options,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, lambda rows: dict(rows[0]), batches)
    assert trainer.model_accepts_loss_kwargs  # so it passes num_items_in_batch
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return [*losses, trainer.evaluate(batches)["eval_loss"]]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("bert", {}),
        ("t5", {}),
        ("t5", {"label_smoothing_factor": 0.1}),
        ("m2m_100", {"gradient_checkpointing": True}),
    ],
    ids=str,
)
def test_trainer_takes_the_steps_that_it_takes_with_stock(tmp_path, family, options):
    stock = build(family)
    ours = converted(stock, unpad=True, fused_loss=True)
    with fastattn.explain() as choices:
        losses = trained(ours, tmp_path, **options)
    assert len(losses) == 3 and losses == pytest.approx(trained(stock, tmp_path, **options), 1e-4)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())
    assert packed_stacks(choices) >= 8 and not called(choices)
    # To smooth labels, Trainer keeps them from the model and reads its logits.
    fused = any(choice.op == "linear_cross_entropy" for choice in choices)
    assert fused != ("label_smoothing_factor" in options)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["bert", "whisper", "t5"])
def test_checkpointing_gives_stocks_gradients(family, reentrant):
    stock = build(family, layers=2)
    ours = converted(stock, unpad=True)
    ours.gradient_checkpointing_enable({"use_reentrant": reentrant})
    choices = assert_as_stock(ours, stock, inputs := batch(stock))
    assert packed_stacks(choices) == tiny.stacks_with_padding(family) and not called(choices)
    with fastattn.explain() as once:
        ours(**inputs)
    attentions = [sum(choice.op.endswith("attention") for choice in c) for c in (choices, once)]
    assert attentions[0] == 2 * attentions[1] > 0


def test_checkpointing_repeats_the_kernels_dropout(kernels):
    model = converted(build("bert", dropout=0.2), unpad=True)
    expected = tiny.results(model, inputs := batch(model))
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(tiny.results(model, inputs), expected)


def with_lora(model, targets, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("family", "targets"), [("t5", ["q", "v"]), ("flan_t5", "all-linear"), ("bart", "all-linear")]
)
def test_lora_after_convert_trains_generates_and_merges(family, targets):
    base = build(family, layers=2)
    ours = with_lora(converted(base, unpad=True), targets, task_type="SEQ_2_SEQ_LM")
    stock, inputs = with_lora(base, targets, task_type="SEQ_2_SEQ_LM"), batch(base)
    assert packed_stacks(assert_as_stock(ours, stock, inputs)) == 2
    source = {name: inputs[name] for name in ("input_ids", "attention_mask")}
    assert torch.equal(*(m.eval().generate(**source, max_new_tokens=3) for m in (ours, stock)))
    assert not called(
        assert_as_stock(*(m.merge_and_unload().requires_grad_() for m in (ours, stock)), inputs)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "options"), [("bert", {"token_budget": 12, "fused_loss": True}), ("t5", {})], ids=str
)
def test_it_compiles_as_one_graph_of_our_operators(kernels, family, options):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.print_readable(print_output=False))
        return graph

    stock = build(family)
    torch.compiler.reset()
    ours = torch.compile(converted(stock, **options), backend=backend, fullgraph=True)
    expected = tiny.results(stock, inputs := batch(stock))
    torch.testing.assert_close(list(tiny.results(ours, inputs).values()), list(expected.values()))
    with torch.compiler.set_stance("fail_on_recompile"):
        ours(**batch(stock, (4, 7), (5, 5)))
    assert len(graphs) == 1 and "torch.ops.fastattn.feed_forward" in graphs[0]


@pytest.mark.slow
def test_a_budget_compiles_for_any_batch_with_its_outputs_in_place():
    stock = build("t5")
    torch.compiler.reset()
    model = converted(stock, token_budget=16, fused_loss=True)
    ours = torch.compile(model, backend="eager", fullgraph=True, dynamic=True)
    for lengths in ((7, 3), (2, 5)), ((4, 6, 2), (5, 3, 4)):
        inputs = batch(stock, *lengths)
        inputs["attention_mask"][0, 3:] = 0
        outputs = ours(**inputs)
        tiny.assert_close(outputs[0], stock(**inputs).loss)
        assert outputs[3] is outputs.encoder_last_hidden_state
