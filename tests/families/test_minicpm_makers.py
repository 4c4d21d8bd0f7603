"""MiniCPM-V 2.6, against recorded outputs of the makers' processor, tower and resampler."""

import pytest

from testkit.families.minicpmv import V26
from testkit.harness import Case, Workbench, image
from testkit.harness.recorded import SAME, assert_as_recorded
from vlmconv.runtime.libmtmd import Mtmd

CASE = Case("minicpm-v-2.6", V26, inputs=[image(48, 48), image(31, 31), image(101, 101), image(144, 48)])
#: Each meets a known difference of the runtime, so only the reference can match.
AWKWARD = [image(125, 75), image(40, 25), image(300, 66), image(96, 48)]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Workbench(CASE, tmp_path_factory.mktemp("case"))


@pytest.mark.parametrize("media", [*CASE.inputs, *AWKWARD], ids=str)
def test_the_reference_gives_the_recorded_rows(bench, media):
    reference = bench.references["vision"]
    assert_as_recorded(reference.embed(reference.preprocess(media)), CASE, media, SAME)


@pytest.mark.parametrize("outtype", ["f32", "f16"])
def test_libmtmd_gives_the_recorded_rows(bench, outtype):
    with Mtmd(bench.file(outtype)) as runtime:
        for media in CASE.inputs:
            assert_as_recorded(runtime.encode(media).rows, CASE, media)
