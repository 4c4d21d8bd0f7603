"""Flags from the table of options, and the keywords that they give back."""

import argparse
from collections.abc import Iterable, Mapping
from typing import Any

from vlmconv.core.option import COUNT, Option, flag
from vlmconv.pipeline.options import OUTPUT, ContentOptions, PolicyOptions, SourceOptions, declared, family_options


def add_options(parser: Any, options: Mapping[str, Option]) -> None:
    """`parser` may be a group of arguments."""
    for name, option in options.items():
        flags = filter(None, (flag(name), option.short_flag))
        words = option.help + " (repeatable)" * option.repeats + f" (default: {option.default})" * bool(option.default)
        words = words.replace("%", "%%")
        if option.is_switch:
            parser.add_argument(
                *flags, action=argparse.BooleanOptionalAction if option.default else "store_true", help=words
            )
        else:
            parser.add_argument(
                *flags,
                action="append" if option.repeats else None,
                type=int if option.form is COUNT else str,
                choices=option.choices or None,
                metavar=option.metavar,
                help=words,
            )


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument_group("source"), declared(SourceOptions))


def add_policy_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument_group("tensor types"), declared(PolicyOptions))


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add_options(parser.add_argument_group("output"), OUTPUT)


def add_threads_argument(parser: argparse.ArgumentParser) -> None:
    add_options(parser, {"threads": OUTPUT["threads"]})


def add_content_arguments(parser: argparse.ArgumentParser) -> None:
    """With the families' own flags. Those of plugins are added only when a command line has a flag that is unknown."""
    built_in = family_options()
    add_options(parser, declared(ContentOptions) | built_in)

    def add_for_plugins(unknown: Iterable[str]) -> None:
        known = family_options(list(unknown))
        add_options(parser, {name: option for name, option in known.items() if name not in built_in})

    parser.set_defaults(add_late_flags=add_for_plugins)


def given(args: argparse.Namespace, names: Iterable[str]) -> Any:
    """The named options that were given, as keyword arguments."""
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}
