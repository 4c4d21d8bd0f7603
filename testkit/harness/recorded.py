"""Outputs of model code that the project does not hold. `recorded/README.md` gives the origin of each."""

from contextlib import closing, nullcontext

import numpy as np

import vlmconv
from testkit.harness.checks import EXACT
from testkit.support import ROOT
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.runner import open_runner
from vlmconv.verification.metrics import relative_error
from vlmconv.verification.resizing import width_first

FOLDER = ROOT / "tests/families/recorded"
#: Two float32 computations of one formula, which differ only in the order of their sums.
SAME = 2e-5


def assert_as_recorded(rows, case, media, limit=EXACT):
    """A long output is recorded as its length and some evenly spread embeddings."""
    with np.load(FOLDER / f"{case.name}.npz") as recorded:
        expected, count = recorded[f"{media}: rows"], recorded[f"{media}: count"]
    assert len(rows) == count, str(media)
    kept = np.linspace(0, count - 1, len(expected)).round().astype(int)
    assert relative_error(rows[kept], expected) < limit, str(media)


class RecordedChecks:
    """For a `FamilyChecks` whose cases' `inputs` all have recorded outputs."""

    modality = "vision"

    def test_the_reference_gives_the_recorded_rows(self, bench, case):
        reference = bench.references[self.modality]
        assert case.inputs
        in_libmtmd = vlmconv.plan(bench.source, **case.options).runs_in_llama_cpp
        for media in case.inputs:
            with width_first() if in_libmtmd else nullcontext():  # As `verify` resizes.
                inputs = reference.preprocess(media)
            assert_as_recorded(reference.embed(inputs), case, media, SAME)

    def test_the_file_alone_gives_the_recorded_rows(self, bench, case):
        for outtype in ["f32"] if case.variant else ["f32", "f16"]:
            with closing(open_runner(read_mmproj(bench.file(outtype)))) as runner:
                for media in case.inputs:
                    assert_as_recorded(runner.encode(media).rows, case, media)
