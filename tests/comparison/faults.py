"""For planting a fault in a launcher."""

from fastattn.plans.operators import one_step


def scaled(tensor, factor):
    """In place, and so that a plan can hold it."""
    one_step(lambda own: own.mul_(factor))(tensor)
    return tensor
