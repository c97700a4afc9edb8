import io
import sys

import pytest
import torch

from fastattn import plot_attention

SOURCE, TARGET = ["$5", "or", r"$\frac{$", "\n"], ["a_b", "$x$"]


def test_a_matrix_with_its_tokens_as_text():
    weights = torch.rand(2, 4, dtype=torch.bfloat16, requires_grad=True)
    figure = plot_attention(weights, SOURCE, TARGET)
    figure.savefig(io.BytesIO())  # as TeX, the third token would raise here
    panel = figure.axes[0]
    assert [label.get_text() for label in panel.get_xticklabels()] == [*SOURCE[:3], r"\n"]
    assert [label.get_text() for label in panel.get_yticklabels()] == TARGET
    assert panel.images[0].get_array().tolist() == weights.tolist()


def test_a_list_of_steps_and_a_flipped_array():
    weights = torch.rand(2, 4)
    for given in (list(weights), weights.flip(1).numpy()[:, ::-1]):
        image = plot_attention(given, SOURCE, TARGET).axes[0].images[0]
        assert image.get_array().tolist() == weights.tolist()


def test_a_grid_of_heads_shares_one_scale():
    weights = torch.rand(5, 2, 4)
    figure = plot_attention(weights.numpy(), torch.arange(4), TARGET)
    images = [image for panel in figure.axes for image in panel.images]
    assert [image.get_array().tolist() for image in images] == weights.tolist()
    assert {image.get_clim() for image in images} == {(0, weights.max().item())}
    assert figure.axes[0].get_xticklabels()[3].get_text() == "3"


@pytest.mark.parametrize(
    ("weights", "source", "error", "message"),
    [
        (torch.ones(4, 2), SOURCE, ValueError, r"\(target, source\) = \(2, 4\)"),
        (torch.ones(1, 1, 2, 4), SOURCE, ValueError, "pick one sentence"),
        (torch.ones(2, 0), [], ValueError, "at least one token"),
        (torch.ones(2, 4), "abcd", TypeError, "source_tokens must be a sequence"),
        (None, SOURCE, TypeError, "need_weights=True"),
    ],
)
def test_bad_input(weights, source, error, message):
    with pytest.raises(error, match=message):
        plot_attention(weights, source, TARGET)


def test_without_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r"\.\[plot\]"):
        plot_attention(torch.ones(2, 4), SOURCE, TARGET)
