"""The command line. Each command is a module with `add_arguments(parser)` and `execute(args, console)`."""

from vlmconv.cli.dispatch import main, run

__all__ = ["main", "run"]
