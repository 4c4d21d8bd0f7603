"""Checks of settings: what is refused, what the defaults are, and what an absent or mistyped key does."""

import copy
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch

import vlmconv
from testkit.harness.cases import Case, Workbench
from testkit.harness.checkpoints import write_files
from testkit.thorough import THOROUGH
from vlmconv.pipeline.opening import open_source
from vlmconv.verification.references import find_references

#: These say which model it is, or describe the text model.
NOT_SETTINGS = re.compile(r"architectures|model_type|(text|llm|language)_config\.(?!hidden_size$)")
_GROWTH = 4
#: A quick run tries one key in this many.
_SAMPLED = 3


@dataclass(frozen=True)
class Refused:
    """Planning `source`, a case or a function that writes a checkpoint, must fail with `--set` of these settings."""

    source: object
    settings: Mapping | str = field(default_factory=dict)
    #: A pattern for the error. By default it must quote each setting.
    message: str | None = None
    options: Mapping = field(default_factory=dict)

    def check(self, benches, folder):
        is_case = isinstance(self.source, Case)
        source = benches(self.source).source if is_case else self.source(folder)
        with pytest.raises(vlmconv.VlmconvError) as refusal:
            vlmconv.plan(source, set=self.settings, **(self.source.options if is_case else self.options))
        patterns = [self.message] if self.message else [f"{key} is " for key in self.settings]
        assert patterns and all(re.search(pattern, str(refusal.value)) for pattern in patterns), refusal.value


def check_defaults(place, ours):
    """`place` is a class of transformers, and perhaps a dotted path in what that makes without arguments."""
    import transformers

    name, *path = place.split(".")
    made = getattr(transformers, name)()
    theirs = {key: _at(made, [*path, *key.split(".")]) for key in ours}
    assert {key: np.ravel(value).tolist() for key, value in theirs.items()} == {
        key: np.ravel(value).tolist() for key, value in ours.items()
    }


def _at(value, path):
    for part in path:
        value = value[part] if isinstance(value, Mapping) else getattr(value, part)
    return value


def check_each_key(bench, folder):
    """With any one key dropped or mistyped, a side refuses; the changes that both take must keep them in agreement.

    Running a model for each key would take too long, so those changes are piled up, and compared once.
    """
    stated = {path.name: json.loads(path.read_text()) for path in settings_files(bench.source)}
    for change in (_dropped, _mistyped):
        changed = Workbench(bench.case, folder / change.__name__, partial(_copy, bench.source))
        planned = [
            (file, path)
            for file, path in list(_keys(stated))[:: 1 if THOROUGH else _SAMPLED]
            if _plans(changed, change(stated, file, path), _named(stated[file], path, change))
        ]
        taken, keys = _piled(changed, bench, change, stated, planned)
        write_files(changed.source, taken)
        for check in changed.checks(changed.file(), defaults=bench.case.defaults_match) if keys else ():
            assert check.passed, f"{change.__name__} {', '.join(keys)}: {check.diagnosis.message}"


def _piled(changed, bench, change, documents, places):
    """The documents with those of the changes that both sides take, and their keys."""
    piled = documents
    for file, path in places:
        piled = change(piled, file, path)
    if not places or (_plans(changed, piled) and _runs(changed, bench)):
        return piled, [".".join(path) for _, path in places]
    if len(places) == 1:
        return documents, []
    documents, first = _piled(changed, bench, change, documents, places[: len(places) // 2])
    documents, second = _piled(changed, bench, change, documents, places[len(places) // 2 :])
    return documents, first + second


def _changes(source):
    """Each change on its own: the file, the dotted key, "dropped" or "mistyped", and the file's new content."""
    stated = {path.name: json.loads(path.read_text()) for path in settings_files(source)}
    for file, path in _keys(stated):
        for change in (_dropped, _mistyped):
            yield file, ".".join(path), change.__name__[1:], change(stated, file, path)[file]


def _named(document, path, change):
    """What each problem must name. A flag that is read rightly may yet contradict the weights."""
    return path[-1] if change is _mistyped and not isinstance(_at(document, path), bool) else ""


def _plans(changed, documents, named=""):
    write_files(changed.source, documents)
    try:
        vlmconv.plan(changed.source, **changed.case.options)
    except vlmconv.PlanError as error:
        assert all(named in problem for problem in error.problems), f"{named} is mistyped: {error}"
        return False
    return True


def _runs(changed, bench):
    try:
        references = find_references(open_source(changed.source, changed.case.options))
        return all(_fits(references[kind], usual) for kind, usual in bench.references.items())
    except Exception:  # transformers refuses in many ways.
        return False


def _fits(reference, usual):
    """Whether the weights still load, and a default of a real model's size has not made the input too large to run."""
    loads = reference.settings() == usual.settings() or reference.model is not None
    same_processor = reference.processor_settings() == usual.processor_settings()
    return loads and (same_processor or _input_size(reference) <= _GROWTH * _input_size(usual))


def _input_size(reference):
    inputs = reference.preprocess(reference.default_input()).values()
    return max(value.numel() for value in inputs if torch.is_tensor(value))


def _copy(source, target):
    shutil.copytree(source, target, dirs_exist_ok=True)


def settings_files(source):
    paths = [*source.glob("*config.json"), *source.glob("params.json")]
    return sorted(path for path in paths if not path.name.startswith("tokenizer"))


def _keys(documents):
    """Inner keys come before their section."""
    for file, data in documents.items():
        for path, value in entries(data):
            if value is not None and not NOT_SETTINGS.search(".".join(path)):
                yield file, path


def entries(section, path=()):
    for key, value in section.items():
        if isinstance(value, dict):
            yield from entries(value, (*path, key))
        yield (*path, key), value


def _dropped(documents, file, path):
    documents = copy.deepcopy(documents)
    del _at(documents[file], path[:-1])[path[-1]]
    return documents


def _mistyped(documents, file, path):
    """As people slip: a number for a flag, text for a number or a list, a list for text or a section."""
    documents = copy.deepcopy(documents)
    section = _at(documents[file], path[:-1])
    if isinstance(value := section[path[-1]], bool):
        section[path[-1]] = int(not value)
    else:
        section[path[-1]] = [value] if isinstance(value, str | dict) else json.dumps(value)
    return documents
