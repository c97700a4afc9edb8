"""The `fastattn` command."""

import argparse
from collections.abc import Sequence

import fastattn
from fastattn.cli import bench, check, compare, tune
from fastattn.cli.terminal import UsageError

COMMANDS = {"compare": compare, "bench": bench, "check": check, "tune": tune}


def main(argv: Sequence[str] | None = None) -> int:
    """The exit status: 0, or 1 for results that disagree. Bad flags and files exit with 2."""
    parser = argparse.ArgumentParser(
        prog="fastattn", description="Fused Triton kernels for attention models."
    )
    parser.add_argument("--version", action="version", version=f"fastattn {fastattn.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in COMMANDS.items():
        subparser = commands.add_parser(
            name,
            help=command.SUMMARY,
            description=command.SUMMARY,
            epilog=(command.__doc__ or "").partition("\n\n")[2],
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        command.add_arguments(subparser)
    options = parser.parse_args(argv)
    try:
        return COMMANDS[options.command].run(options)
    except UsageError as error:
        parser.exit(2, f"fastattn {options.command}: error: {error}\n")
    except KeyboardInterrupt:
        parser.exit(130, "\ninterrupted\n")
