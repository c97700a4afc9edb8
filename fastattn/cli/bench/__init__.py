"""`fastattn bench`: one operation at the user's sizes, checked and timed beside PyTorch.

Each contender's outputs and gradients are first held to the accuracy rule: the kernels with their
dropout, and rivals without. `err/limit` is the share of the allowed error that its worst tensor
takes. One that fails is not timed, and only our own failure sets the exit status. Where the float64
formula wouldn't fit in memory, or the interpreter would take long, the check runs at smaller sizes,
and says which.

On a GPU a row has GPU time, wall time, TFLOP/s, GB/s, peak memory and `ceiling`, which is its rate
as a share of a large matmul's or a large copy's. Where `auto` hands the call to PyTorch, a
`kernels` row shows the kernels too. The rivals `compiled` and `flex` compile for each shape, which
takes most of a run, and --against can leave them out.

Without a GPU nothing is timed. It counts the launches, the bytes saved for backward and the peak
memory of the kernels and of eager PyTorch, at the full sizes. PyTorch's attention counts as the
fused operator that a GPU has, with one launch each way.

`add_norm` and `packed_feed_forward` are forms that only a converted layer calls: a norm with scales
on its branch, and a gated feed-forward whose gate and up share one weight.
"""

import argparse
from contextlib import nullcontext

import fastattn
from fastattn.cli.terminal import UsageError
from fastattn.testing.accuracy import tf32
from fastattn.testing.machine import describe, prepare

SUMMARY = "Check and time one operation at your own sizes, beside PyTorch."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = [*fastattn.functional.__all__, "add_norm", "packed_feed_forward"]
    parser.add_argument("operation", choices=names, metavar="OPERATION", help=", ".join(names))
    # An operation's flags come from its entry, which can't be imported before prepare().
    flags = parser.add_argument(
        "flags", nargs=argparse.REMAINDER, help="`fastattn bench OPERATION --help` lists them"
    )
    flags.required = False


def run(options: argparse.Namespace) -> int:
    machine = prepare()
    if machine.obstacle:
        raise UsageError(f"no kernel can run here, because {machine.obstacle}")
    from fastattn.cli.bench import flags, plot
    from fastattn.cli.bench.report import Report
    from fastattn.cli.bench.rows import Rows, validate

    request = flags.parse(options.operation, options.flags)
    if request.plot:
        plot.check_format(request.plot)
    rows = Rows(request, machine)
    with tf32() if request.tf32 else nullcontext():
        for point in request.points:  # before anything slow
            validate(point)
        report = Report(request, machine, describe(machine))
        for point in request.points:
            report.add(point, rows.at(point), rows.ceilings)
    if request.plot:
        try:
            plot.draw(request, report.rows, report.facts["gpu"]).savefig(request.plot)
        except OSError as error:
            raise UsageError(f"can't write {request.plot}: {error.strerror}") from None
    return report.conclude()
