"""`fastattn bench`: one operation at the user's sizes, checked and timed beside PyTorch."""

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
