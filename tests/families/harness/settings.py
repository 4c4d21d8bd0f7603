"""Checks of settings: what is refused, what the defaults are, and what an absent or mistyped key does."""

import copy
import json
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pytest

import vlmconv
from tests.families.harness.cases import Case, Workbench
from vlmconv.verification.metrics import relative_error

#: These say which model it is, or describe the text model.
_NOT_SETTINGS = re.compile(r"architectures|model_type|(text|llm|language)_config\.(?!hidden_size$)")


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
    """With any one key dropped or mistyped, the converter refuses, or its file is what the reference computes."""
    original = _digest(bench.file("f32"))
    rows = {modality: _rows(reference) for modality, reference in bench.references.items()}
    faults = []
    for number, (file, key, how, data) in enumerate(_changes(bench.source)):

        def write(target, file=file, data=data):
            shutil.copytree(bench.source, target, dirs_exist_ok=True)
            (target / file).write_text(json.dumps(data))

        changed = Workbench(bench.case, folder / str(number), write)
        if fault := _fault(changed, key, how, original, rows):
            faults.append(f"{file}: {key} {how}: {fault}")
        shutil.rmtree(changed.folder)
    assert not faults, "\n".join(faults)


def _fault(bench, key, how, original, rows):
    try:
        file = bench.file("f32")
    except vlmconv.PlanError as error:
        name = key.rpartition(".")[2]
        if how == "mistyped" and (others := [problem for problem in error.problems if name not in problem]):
            return f"an error that does not name it: {others[0]}"
        return None
    try:
        if _digest(file) == original:
            modalities = [bench.case.options["only"]] if "only" in bench.case.options else None
            for modality in modalities or [name for name in rows if name != "video"]:
                media, expected = rows[modality]
                _, actual = _rows(bench.references[modality], media)
                if actual.shape != expected.shape or relative_error(actual, expected) > 2e-3:
                    return "the file is as before, but the model's rows are not"
            return None
    except Exception:  # The original model refuses too, in any of transformers' ways.
        return None
    try:
        wrong = [check for check in bench.checks(file) if not check.passed]
    except (vlmconv.RunError, vlmconv.SourceError):
        return None
    return wrong and bench.case.defaults_match and f"the file is not the model's: {wrong[0].diagnosis.message}"


def _rows(reference, media=None):
    media = media or reference.default_input()
    return media, reference.embed(reference.preprocess(media))


def _digest(path):
    return hash(path.read_bytes())


def _changes(source):
    for path in sorted([*source.glob("*config.json"), *source.glob("params.json")]):
        if path.name.startswith("tokenizer"):
            continue
        stated = json.loads(path.read_text())
        for parts, value in _entries(stated):
            if value is None or _NOT_SETTINGS.search(key := ".".join(parts)):
                continue
            for how in ("dropped", "mistyped"):
                data = copy.deepcopy(stated)
                section = _at(data, parts[:-1])
                del section[parts[-1]]
                section.update({parts[-1]: _mistyped(value)} if how == "mistyped" else {})
                yield path.name, key, how, data


def _entries(section, path=()):
    for key, value in section.items():
        yield (*path, key), value
        if isinstance(value, dict):
            yield from _entries(value, (*path, key))


def _mistyped(value):
    """As people slip: a number for a flag, text for a number or a list, a list for text or a section."""
    if isinstance(value, bool):
        return int(not value)
    return [value] if isinstance(value, str | dict) else json.dumps(value)
