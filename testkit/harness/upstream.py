"""The checks of a family without a reference: its file is compared with a record of llama.cpp's converter's."""

import json
import math
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pytest

import vlmconv
from testkit.harness.cases import Case, Workbench
from testkit.harness.checkpoints import seeded
from testkit.harness.checks import EXACT, _twins
from testkit.harness.editing import edited, swap
from testkit.harness.settings import _changes
from testkit.support import ROOT
from vlmconv.conversion.converter import CONVERTER_ONLY
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.runner import open_runner
from vlmconv.verification.metrics import relative_error

FOLDER = ROOT / "tests/families/recorded/upstream"
#: How far a tensor may lie from the recorded one, by the coarser of their types.
ROUNDING = {"f32": 1e-5, "f16": 1e-3}


@dataclass(frozen=True, eq=False)
class UpstreamCase(Case):
    #: The inputs whose embeddings are recorded: at least one for each encoder.
    compared: Sequence = field(default=(), kw_only=True)
    #: Patterns of the keys and tensors in which the two files differ on purpose, each with the reason.
    departures: Mapping[str, str] = field(default_factory=dict, kw_only=True)

    @property
    def defaults_match(self):
        """Default inputs are a reference's."""
        return False

    @property
    def record(self):
        return FOLDER / f"{self.name}.json"


def sketch(values, length):
    """The norm of an array, and its products with seeded noise. Two sketches lie as far apart as their arrays do."""
    flat = np.asarray(values, np.float64).ravel()
    noise = _noise(flat.size + length)
    products = [flat @ noise[shift : shift + flat.size] for shift in range(length)]
    return [float(f"{value:.8g}") for value in (np.linalg.norm(flat), *products)]


@lru_cache(8)
def _noise(size):
    """With a mean of 0 and a variance of 1."""
    return seeded("sketch", (size,)) * 4 - 4


def distance(ours, theirs):
    """An estimate of the relative error between two sketched arrays."""
    gaps = np.subtract(ours, theirs)
    return max(abs(gaps[0]), math.sqrt(np.mean(gaps[1:] ** 2))) / (theirs[0] or 1)


def rows_of(file, inputs):
    with closing(open_runner(read_mmproj(file))) as runner:
        return {str(media): runner.encode(media).rows for media in inputs}


def describe(file, inputs):
    """What is recorded of a file. GGUF writers add and drop leading sides of 1 freely, so shapes are without them."""
    header = read_mmproj(file)
    keys = {key: [value.type_name, value.plain()] for key, value in header.metadata.items() if key.startswith("clip.")}
    tensors = {
        name: [re.sub(r"^(1x)+", "", "x".join(map(str, tensor.shape))), tensor.type.name, sketch(tensor.numpy(), 4)]
        for name, tensor in header.tensors.items()
    }
    rows = {media: [list(rows.shape), sketch(rows, 16)] for media, rows in rows_of(file, inputs).items()}
    return {"keys": keys, "tensors": tensors, "rows": rows}


def unequal(ours, theirs):
    """The keys and tensors in which two descriptions differ."""
    found = {key for key in {*ours["keys"], *theirs["keys"]} if ours["keys"].get(key) != theirs["keys"].get(key)}
    for name in ours["tensors"].keys() & theirs["tensors"].keys():
        (our_shape, our_type, our_values), (shape, type_, values) = ours["tensors"][name], theirs["tensors"][name]
        if our_shape != shape or distance(our_values, values) > max(ROUNDING[our_type], ROUNDING[type_]):
            found.add(name)
    return found | (ours["tensors"].keys() ^ theirs["tensors"].keys())


def row_errors(ours, theirs):
    return {
        media: distance(values, theirs["rows"][media][1]) if shape == theirs["rows"][media][0] else math.inf
        for media, (shape, values) in ours["rows"].items()
    }


class UpstreamChecks:
    """Stands before `FamilyChecks` among a class's bases, and replaces the checks that need the original model."""

    @pytest.fixture
    def recorded(self, case):
        assert case.record.exists(), f"run python -m tools.record_upstream --llama-cpp PATH {case.name}"
        return json.loads(case.record.read_text())

    def test_keys_and_tensors_equal_upstreams(self, bench, case, recorded):
        ours = describe(bench.file("f32"), case.compared)
        found = unequal(ours, recorded)
        meant = {pattern: set(filter(re.compile(pattern).fullmatch, found)) for pattern in case.departures}
        assert sorted(found.difference(*meant.values())) == []
        assert [pattern for pattern, names in meant.items() if not names] == []
        assert max(row_errors(ours, recorded).values()) < EXACT

    def test_f16_gives_upstreams_embeddings(self, bench, case, recorded):
        file = bench.file("f16")
        assert {media.modality for media in case.compared} == {e.modality for e in vlmconv.inspect(file).encoders}
        assert max(row_errors(describe(file, case.compared), recorded).values()) < EXACT

    @pytest.mark.parametrize(("outtype", "limit"), [("bf16", 0.03), ("q8_0", 0.05), ("q4_k_m", 0.5)])
    def test_coarser_types_pass_their_limits(self, bench, case, outtype, limit):
        # Random weights take rounding worse than trained ones. Unrelated embeddings would have an error of 1.4.
        expected = rows_of(bench.file("f32"), case.compared)
        for media, rows in rows_of(bench.file(outtype), case.compared).items():
            assert relative_error(rows, expected[media]) < limit, media

    test_low_bit_types_run = None

    def test_swapping_two_tensors_fails(self, bench, case, recorded, tmp_path):
        file = bench.file("f32")
        pair = case.swap or _twins(file)
        faulty = describe(edited(file, tmp_path / "faulty.gguf", swap(*pair)), case.compared)
        assert unequal(faulty, recorded) >= set(pair)
        assert max(row_errors(faulty, recorded).values()) > 5 * EXACT

    def test_other_layouts_give_the_same_file(self, bench, case, tmp_path):
        for name, write in case.layouts.items():
            other = Workbench(case, tmp_path / name, write)
            assert other.file("f16").read_bytes() == bench.file("f16").read_bytes(), f"layout {name}"

    def test_absent_and_mistyped_keys(self, bench, case, tmp_path):
        """Each gives a plan or a refusal. A mistyped key is named in the refusal, or else has no effect."""
        original = vlmconv.plan(bench.source, **case.options).metadata
        source = shutil.copytree(bench.source, tmp_path / "checkpoint")
        for file, key, how, data in _changes(bench.source):
            (source / file).write_text(json.dumps(data))
            try:
                assert vlmconv.plan(source, **case.options).metadata == original or how == "dropped", key
            except vlmconv.PlanError as error:
                assert how == "dropped" or all(key.rpartition(".")[2] in line for line in error.problems), key
            shutil.copy(bench.source / file, source)

    def test_it_is_never_called_verified(self, bench, case, tmp_path):
        assert any(CONVERTER_ONLY in note for note in vlmconv.plan(bench.source, **case.options).notes)
        with pytest.raises(vlmconv.VlmconvError, match=f"no reference.*{CONVERTER_ONLY}"):
            vlmconv.verify(bench.file("f16"), bench.source)
        with pytest.raises(vlmconv.VlmconvError, match=f"no reference.*{CONVERTER_ONLY}.*--verify"):
            vlmconv.convert(bench.source, tmp_path / "mmproj.gguf", verify=True, **case.options)
        assert not any(tmp_path.iterdir())
