"""Flips every boolean setting, stated or by default: a family honours it or refuses it, unless the model ignores it."""

import copy
import json
import shutil
from functools import reduce

import numpy as np
import transformers

import vlmconv
from testkit.harness.checkpoints import write_files
from testkit.harness.settings import NOT_SETTINGS, entries, settings_files
from vlmconv.pipeline.opening import open_source
from vlmconv.verification.references import find_references

#: Every config of transformers has these, which say what a call returns.
_GENERIC = {*transformers.PreTrainedConfig().to_dict(), "tie_word_embeddings", "use_cache"}
_STEPS = dict.fromkeys(("do_resize", "do_rescale", "do_normalize"), True)


def check_each_switch(bench, folder):
    """A flip that leaves the file and its warnings as they are must leave the model's embeddings as they are."""
    source = shutil.copytree(bench.source, folder / "checkpoint")
    stated = {path.name: json.loads(path.read_text()) for path in settings_files(source)}

    def write(flips):
        write_files(source, reduce(_with, flips, stated))

    def converted(flips):
        write(flips)
        try:
            result = vlmconv.convert(source, folder / "flipped.gguf", **{"accept": "all", **bench.case.options})
        except vlmconv.PlanError:
            return None
        return result.path.read_bytes(), result.plan.warnings

    def embeddings(flips):
        write(flips)
        references = find_references(open_source(source, bench.case.options))
        return [references[kind].embed(references[kind].preprocess(media)) for kind, media in inputs]

    def noticed(flips):
        try:
            if all(map(_equal, embeddings(flips), expected)):
                return []
        except Exception:  # transformers refuses in many ways. Only a bias switch says something of the weights.
            if len(flips) == 1 and "bias" not in flips[0][1][-1]:
                return []
        return flips if len(flips) == 1 else noticed(flips[::2]) + noticed(flips[1::2])

    chosen = {kind: each for kind, each in bench.references.items() if bench.case.options.get("only", kind) == kind}
    inputs = [(kind, reference.default_input()) for kind, reference in chosen.items()]
    usual, expected, flips = converted([]), embeddings([]), _flips(stated, chosen)
    ignored = [flip for flip in flips if converted([flip]) == usual]
    assert usual and not (ignored and noticed(ignored)), f"neither honoured nor refused: {noticed(ignored)}"


def _equal(actual, expected):
    return actual.shape == expected.shape and np.allclose(actual, expected, atol=1e-4 * np.abs(expected).max())


def _flips(stated, references):
    """Each as a file, a path in it, and the other value."""
    documents = [*stated.items()]
    for kind, reference in references.items():
        if reference.model_class:
            documents.append(("config.json", reference.config.to_dict()))
        own = reference.processor.to_dict() if reference.processor_class else {}
        settings = own if kind == "audio" else _STEPS | own
        section = {"audio": "feature_extractor", "vision": "image_processor", "video": "video_processor"}[kind]
        if section in stated.get("processor_config.json", {}):
            documents.append(("processor_config.json", {section: settings}))
        else:
            documents.append(("video_" * (kind == "video") + "preprocessor_config.json", settings))
    found = {}
    for file, data in documents:
        for path, value in entries(data):
            is_own = path[-1] not in _GENERIC and not NOT_SETTINGS.search(".".join(map(str, path)))
            if isinstance(value, bool) and is_own and file in stated:
                found.setdefault((file, path), not value)
    return [(file, path, value) for (file, path), value in found.items()]


def _with(documents, flip):
    file, path, value = flip
    documents = copy.deepcopy(documents)
    reduce(lambda section, key: section.setdefault(key, {}), path[:-1], documents[file])[path[-1]] = value
    return documents
