"""A call as a plan beside the same call op by op."""

from contextlib import contextmanager
from unittest import mock

import torch

from fastattn.plans import plan


@contextmanager
def traces():
    """Yields a list that gains each program that is traced in the block."""
    programs, trace = [], plan.Plan._trace

    def noted(*arguments):
        programs.append(trace(*arguments))
        return programs[-1]

    with mock.patch.object(plan.Plan, "_trace", noted):
        yield programs


def op_by_op():
    return mock.patch.object(plan, "_may_replay", lambda differentiable: False)


def results(call, leaves, autocast=False):
    """The output and the leaves' gradients, for fixed dropout masks and a fixed incoming one."""
    torch.manual_seed(1)
    with torch.autocast(leaves[0].device.type, torch.bfloat16, enabled=autocast):
        output = call()
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(2)).to(output)
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    return output, *torch.autograd.grad(output, leaves, incoming, materialize_grads=True)


def assert_plans_agree(call, leaves, autocast=False):
    """The same output to the bit. Gradients differ by rounding, of which a plan does less."""
    with traces() as programs:
        planned = results(call, leaves, autocast)
    assert not [program.obstacle for program in programs if program.obstacle]
    with op_by_op():
        expected = results(call, leaves, autocast)
    torch.testing.assert_close(planned[0], expected[0], rtol=0, atol=0)
    eps = torch.finfo(torch.bfloat16 if autocast else expected[0].dtype).eps
    largest = max(float(gradient.float().norm()) for gradient in expected[1:])
    for index, (ours, theirs) in enumerate(zip(planned[1:], expected[1:], strict=True)):
        assert ours.dtype == theirs.dtype
        # A gradient that should cancel, as the keys' bias's does, is all rounding.
        size = max(float(theirs.float().norm()), 0.01 * largest)
        assert float((ours - theirs).float().norm()) <= 8 * eps * size, f"gradient {index}"
    return planned
