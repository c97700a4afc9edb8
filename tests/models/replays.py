"""What a captured training step with dropout has to do."""

import pytest
import torch
from torch.nn.utils import parameters_to_vector


@torch.no_grad()
def assert_fresh_masks_with_their_own_gradients(model, replay):
    """`replay()` gives the loss and its gradients. The seed repeats a replay's masks, so a finite
    difference shows whether its backward pass used them too."""

    def two_replays():
        torch.cuda.manual_seed(1)
        return replay(), replay()

    def moved_by(distance):
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.add_(gradient, alpha=distance / norm)
        return float(two_replays()[1][0])

    (first, _), (second, gradients) = two_replays()
    norm = float(parameters_to_vector([g.contiguous() for g in gradients]).norm())
    assert float(first) != float(second) == pytest.approx(moved_by(0.0), rel=1e-6)
    assert (moved_by(0.005) - moved_by(-0.01)) / 0.01 == pytest.approx(norm, rel=0.02)
