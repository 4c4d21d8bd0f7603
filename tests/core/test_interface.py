"""Programs written against a release keep working. `released-interface.json` is `describe()` of the last one."""

import inspect
import json
from pathlib import Path

import pytest

import vlmconv
from tests.core.interface import describe, hints_of, own_types, result_types
from vlmconv.cli.dispatch import COMMANDS, _parser

RELEASED = json.loads(Path(__file__).with_name("released-interface.json").read_text())


def test_nothing_that_was_released_is_gone_or_moved():
    today = describe(documented_only=False)
    lost = {
        key: gone
        for key, names in RELEASED.items()
        if (gone := [name for name in names if not {name, name.rstrip("!")} & set(today.get(key, ()))])
    }
    assert lost == {}


def test_no_released_call_needs_a_new_argument():
    today = describe(documented_only=False)
    required = {
        key: [name for name in today[key] if name.endswith("!") and name not in RELEASED[key]] for key in RELEASED
    }
    assert {key: names for key, names in required.items() if names} == {}


def test_the_json_keys_that_are_no_fields_stay(cli, tiny):
    converted = cli("convert", tiny.save(), "--json").json
    assert converted.keys() >= {
        "path", "written", "seconds", "source", "family", "projectors", "runs_in_llama_cpp", "outtype", "size",
        "metadata", "tensors", "warnings", "notes", "verification",
    }  # fmt: skip
    assert converted["tensors"][0].keys() >= {"name", "shape", "reason", "nbytes", "origin", "type"}
    assert converted["metadata"]["general.type"] == {"type": "STRING", "value": "mmproj"}
    assert cli("convert", "absent", "--json").json["error"].keys() >= {"type", "message", "problems"}
    assert "families" in cli("models", "--json").json


def test_every_type_in_a_hook_or_a_result_is_public():
    needed = result_types()
    needed |= {cls for result in needed for cls in own_types(hints_of(result).values())}
    for base in (vlmconv.Converter, vlmconv.Graph, vlmconv.Reference):
        for name, hook in inspect.getmembers(base, inspect.isroutine):
            if name[0] != "_" and hook.__module__.startswith("vlmconv"):
                needed |= set(own_types(hints_of(hook).values()))
    assert sorted(cls.__name__ for cls in needed if getattr(vlmconv, cls.__name__, None) is not cls) == []


@pytest.mark.parametrize("command", COMMANDS)
def test_help_ends_with_examples_that_parse(command):
    parser = _parser(command)
    shown = parser._subparsers._group_actions[0].choices[command].format_help().split("examples:\n")[1].splitlines()
    own = (line.partition(" -- ")[0].split()[1:] for line in shown)  # What follows is another program's.
    assert shown and all(parser.parse_args(words).command == command for words in own)
