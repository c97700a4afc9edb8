"""What the properties of every operation draw. A failure prints each choice by its name."""

from contextlib import ExitStack, contextmanager

import torch

import fastattn
from tests.helpers import DTYPES, LAYOUTS, laid_out, tf32_everywhere


class Choices:
    """Shapes and options come from `pick(options)`. Tensors' values come from torch's generator."""

    def __init__(self, pick):
        self.pick, self.made = pick, []

    def _choose(self, name, options):
        self.made.append((name, self.pick(options)))
        return self.made[-1][1]

    def one_of(self, name, *options):
        return self._choose(name, options)

    def number(self, name, low, high):
        return self._choose(name, range(low, high + 1))

    def flag(self, name):
        return self.one_of(name, False, True)

    def rarely(self, name):
        return self.one_of(name, *[False] * 7, True)

    def size(self, name, usual, *edges):
        """From 1 to `usual`, and now and then one of the `edges`."""
        at_edge = edges and self.rarely(f"{name} at an edge")
        return self.one_of(name, *edges) if at_edge else self.number(name, 1, usual)

    def dtype(self):
        return self.one_of("dtype", *DTYPES)

    def backend(self):
        return self.one_of("backend", "triton", "triton", "triton", "reference")

    @contextmanager
    def settings(self, backend):
        with ExitStack() as stack:
            stack.enter_context(fastattn.use_backend(backend))
            if backend == "triton" and self.rarely("tf32"):
                stack.enter_context(tf32_everywhere())
            yield

    def varied(self, inputs, layouts=LAYOUTS):
        """The inputs with other strides, and now and then with only some wanting a gradient."""
        freezes = self.rarely("some are frozen")
        varied = dict(inputs)
        for name, value in inputs.items():
            if torch.is_tensor(value):
                layout = self.one_of(f"{name} layout", "contiguous", *layouts)
                varied[name] = laid_out(value, layout if value.numel() else "contiguous")
                if freezes and value.requires_grad and self.flag(f"{name} is frozen"):
                    varied[name].requires_grad_(False)
        return varied

    def with_strided_gradients(self, function):
        """`function`, whose outputs' gradients arrive in a drawn layout."""
        layout = self.one_of("incoming layout", "contiguous", *LAYOUTS[:-1])

        def hooked(**inputs):
            results = function(**inputs)
            for result in (results,) if torch.is_tensor(results) else results:
                if result.grad_fn is not None and result.dim():
                    result.register_hook(lambda grad: laid_out(grad, layout))
            return results

        return hooked


def replayed(choices, step):
    """The choices that a case has made, on other values. Its first is the seed of those."""
    seed, *others = (value for _, value in choices.made)
    rest = iter([seed + step, *others])
    return type(choices)(lambda options: next(rest))
