"""Decide once: a function's launches, traced on its first call and replayed on the later ones.

A `Plan` runs a function of tensors once on stand-ins that have a layout but no values. All of its
Python runs then: checks, dispatch, views and the choice of tiles. What it allocates and launches is
written out as a flat Python function, and each decision that it took becomes a guard. Lengths stay
symbolic, so one trace serves every shape that takes the same decisions.

    sizes     symbolic integers, whose comparisons leave guards
    floats    symbolic floats, such as dropout rates
    memory    allocations that skip the dispatcher
    operators the few torch functions that a trace follows
    tensors   the stand-ins, with the part of torch's API that launchers use
    trace     the steps of one trace, and the writer of their source
    inputs    stand-ins for a call's arguments, and the function that recognises the next such call
    shortcuts what a plan fuses across operations: casts, column sums and residual gradients
    tape      the backward pass of a trace, and the one autograd node that runs both
    saved     what saved-tensor hooks give back, laid out as it was
    plan      finds or makes the program for a call

Code that is known to have no plan raises `OpByOp` with the reason, and the function then runs as
ordinary Python. So it does if a trace fails in any other way. But unless the input was bad, that is
a bug of ours: it gives a warning, which fails the tests.

To read a program, print the `match.source` and `run.source` of an entry of `Plan.programs`. Its
`obstacle` says why one has no `run`. After patching a launcher, call `plan.forget()`.
"""
