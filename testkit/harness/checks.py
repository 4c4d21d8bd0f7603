"""The checks that every family passes. A family's test module subclasses `FamilyChecks` and lists its cases."""

import hashlib
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import vlmconv
from testkit.harness.cases import Workbench
from testkit.harness.editing import edited, swap
from testkit.harness.preprocessed import compare_preprocessed
from testkit.harness.settings import check_defaults, check_each_key
from testkit.harness.switches import check_each_switch
from testkit.harness.token_counts import compare_counts
from testkit.support import ROOT
from testkit.thorough import THOROUGH, thorough
from vlmconv.conversion.choosing import converters_of
from vlmconv.conversion.warnings import OTHER_FILTER, OTHER_SIZE
from vlmconv.core.declaration import Affects
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.pipeline.opening import open_source
from vlmconv.pipeline.options import SourceOptions
from vlmconv.quant.policy import OUTTYPES
from vlmconv.verification.metrics import USUAL_COSTS, cosines, gap

EXACT = 2e-3
ANY_FAMILY = (OTHER_FILTER.name, OTHER_SIZE.name)
LOW_BIT_TYPES = [name for name in OUTTYPES if name.startswith(("q4", "q5", "q6"))]
DIGESTS = ROOT / "tests/families/digests"


def _full(case):
    return not case.variant


#: For a check that only some cases take, how to tell them.
_TAKEN_BY = {
    "test_matches_the_original_model": lambda case: case.inputs or case.defaults_match,
    "test_f16_matches_the_original_model": lambda case: _full(case) and (case.inputs or case.defaults_match),
    "test_coarser_types_pass_their_limits": _full,
    "test_low_bit_types_run": _full,
    "test_swapping_two_tensors_fails": _full,
    "test_token_counts": _full,
    "test_preprocessed_images": lambda case: _full(case) or case.remains is not None,
    "test_absent_and_mistyped_keys": _full,
    "test_flipped_switches": _full,
    "test_known_differences_are_named": lambda case: case.differs,
    "test_other_differences_show": lambda case: case.shows,
    "test_other_layouts_give_the_same_file": lambda case: case.layouts,
}


class FamilyChecks:
    cases = ()
    published = ()
    #: `Refused` entries.
    refusals = ()
    #: Pairs of a place in transformers, such as "Qwen2VLConfig.vision_config", and the table that must equal it.
    defaults = ()
    #: A tensor's role treats all block types alike, so one family for each modality tries them all.
    low_bit_types = ("q4_k_m",)

    def __init_subclass__(cls):
        """Leave out the checks that nothing takes, which pytest would report as skipped."""
        for name, takes in _TAKEN_BY.items():
            if not any(map(takes, cls.cases)):
                setattr(cls, name, None)
        if not cls.published:
            cls.test_published_model_plans = None
        if not cls.refusals:
            cls.test_refusal = None
        if not cls.defaults:
            cls.test_defaults_are_those_of_transformers = None

    def pytest_generate_tests(self, metafunc):
        if "case" in metafunc.fixturenames:
            cases = list(filter(_TAKEN_BY.get(metafunc.function.__name__), self.cases))
            marks = () if metafunc.function.__name__ == "test_bytes_are_as_recorded" else (thorough,)
            marked = [pytest.param(case, id=case.name, marks=marks if case.thorough else ()) for case in cases]
            metafunc.parametrize("case", marked)
        if "low_bit_type" in metafunc.fixturenames:
            metafunc.parametrize("low_bit_type", self.low_bit_types)
        if "refused" in metafunc.fixturenames:
            metafunc.parametrize("refused", self.refusals)
        if "place" in metafunc.fixturenames:
            metafunc.parametrize(("place", "table"), self.defaults, ids=[place for place, _ in self.defaults])
        if "model" in metafunc.fixturenames:
            metafunc.parametrize("model", self.published, ids=[model.name for model in self.published])

    @pytest.fixture(scope="class")
    @staticmethod
    def benches(tmp_path_factory):
        """Gives a case's workbench; a test of the family's own may ask for one too."""
        made = {}

        def bench(case):
            if case not in made:
                made[case] = Workbench(case, tmp_path_factory.mktemp("case"))
            return made[case]

        yield bench
        for workbench in made.values():
            shutil.rmtree(workbench.folder)

    @pytest.fixture
    def bench(self, benches, case):
        return benches(case)

    def test_matches_the_original_model(self, bench, case):
        _assert_match(bench.checks(bench.file("f32"), case.inputs, defaults=case.defaults_match))

    def test_f16_matches_the_original_model(self, bench, case):
        _skip_if_spared(bench, "left out")
        inputs = case.inputs if THOROUGH or not case.defaults_match else ()
        _assert_match(bench.checks(bench.file("f16"), inputs, case.defaults_match))

    def test_inspect_finds_no_fault(self, bench):
        assert not vlmconv.inspect(bench.file("f16")).faults

    @pytest.mark.parametrize("outtype", ["bf16", pytest.param("q8_0", marks=thorough)])
    def test_coarser_types_pass_their_limits(self, bench, outtype):
        """Beside the f32 file, which matches the model. The low-bit types take the whole way through `verify`."""
        for kind, rows in bench.rows(outtype).items():
            assert gap(rows, bench.rows("f32")[kind]) < USUAL_COSTS[outtype], kind

    def test_low_bit_types_run(self, bench, low_bit_type):
        # Random weights take rounding worse than trained ones. Unrelated embeddings would have a cosine near 0.
        if bench.spared:
            for kind, rows in bench.rows(low_bit_type).items():
                assert cosines(rows, bench.rows("f32")[kind]).mean() > 0.8, kind
        _skip_if_spared(bench, "compared only with the f32 file")
        for check in bench.checks(bench.file(low_bit_type)):
            assert _is_right(check), explain(check)
            assert check.cost.relative_error < check.cost.usual_error or _cosine(bench, check, low_bit_type) > 0.8, (
                explain(check)
            )

    def test_swapping_two_tensors_fails(self, bench, case, tmp_path):
        file = bench.file("f32")
        faulty = edited(file, tmp_path / "faulty.gguf", swap(*(case.swap or _twins(file))))
        if bench.spared:
            assert max(gap(rows, bench.rows("f32")[kind]) for kind, rows in bench.rows_of(faulty).items()) > 2 * EXACT
        _skip_if_spared(bench, "compared only with the f32 file")
        options = {key: value for key, value in case.options.items() if key in SourceOptions.__optional_keys__}
        result = vlmconv.verify(faulty, bench.source, report=tmp_path / "report.html", **options)
        assert result.status == "wrong_file" and not result.passed
        assert "Failed" in result.report.read_text("utf-8")

    def test_known_differences_are_named(self, bench, case):
        given = [media for _, media in case.differs if media]
        on_given = iter(bench.checks(bench.file("f32"), given, defaults=False))
        for name, media in case.differs:
            checks = [next(on_given)] if media else bench.checks(bench.file("f32"))
            named = [check for check in checks if name in [known.name for known in check.known_differences]]
            assert named, "\n".join(map(explain, checks))
            for check in named:
                declared = {known.name: known for known in bench.references[check.modality].declaration.differences}
                assert {known.name for known in check.known_differences} <= {*declared, *ANY_FAMILY}
                assert check.correctness.right or not case.defaults_match, explain(check)
                assert not check.delivery.matches and name in check.delivery.causes
                if media and check.correctness.right:
                    assert check.passed != any(known.avoidable for known in check.known_differences)
            _assert_warned(bench, declared[name])

    def test_other_differences_show(self, bench, case):
        declared = {
            known.name: known
            for known in converters_of(open_source(bench.source, case.options))[0].declaration.differences
        }
        for name, shows in case.shows.items():
            assert shows(bench), name
            _assert_warned(bench, declared[name])

    def test_refusal(self, benches, refused, tmp_path):
        refused.check(benches, tmp_path)

    def test_defaults_are_those_of_transformers(self, place, table):
        check_defaults(place, table)

    def test_absent_and_mistyped_keys(self, bench, tmp_path):
        check_each_key(bench, tmp_path)

    def test_flipped_switches(self, bench, tmp_path):
        check_each_switch(bench, tmp_path)

    def test_other_layouts_give_the_same_file(self, bench, case, tmp_path):
        for name, write in case.layouts.items():
            other = Workbench(case, tmp_path / name, write)
            assert _digest(other.file("f16")) == _digest(bench.file("f16")), f"layout {name}"
            for check in () if bench.spared else other.checks(other.file("f16"), defaults=case.defaults_match):
                assert _is_right(check) and check.delivery.residual_error < EXACT, f"layout {name}: {explain(check)}"
        _skip_if_spared(bench, "the bytes are equal, but the other layouts' references did not run")

    def test_token_counts(self, bench):
        compare_counts(bench, np.random.default_rng(0))

    def test_preprocessed_images(self, bench):
        compare_preprocessed(bench, np.random.default_rng(0))

    def test_bytes_are_as_recorded(self, bench, case):
        """A change here changes users' files. If it is meant, run once with VLMCONV_UPDATE_DIGESTS=1 and without -n."""
        module = sys.modules[type(self).__module__]
        path = DIGESTS / f"{Path(module.__file__).stem.removeprefix('test_')}.json"
        recorded = json.loads(path.read_text()) if path.exists() else {}
        digests = {outtype: _digest(bench.file(outtype)) for outtype in ("f16", "q8_0")}
        if os.environ.get("VLMCONV_UPDATE_DIGESTS"):
            recorded = {known.name: recorded.get(known.name) for known in module.CASES} | {case.name: digests}
            path.write_text(json.dumps(recorded, indent=2) + "\n")
        assert digests == recorded.get(case.name)

    def test_published_model_plans(self, published, model, tmp_path):
        model.write(published, tmp_path)
        try:
            if model.refused:
                with pytest.raises(vlmconv.VlmconvError, match=model.refused):
                    vlmconv.plan(tmp_path, **model.options)
            else:
                vlmconv.plan(tmp_path, **model.options)
        finally:
            (tmp_path / "model.safetensors").unlink()  # Sparse, but gigabytes to any tool that copies it.


def explain(check):
    stages = ", ".join(f"{stage.name} {stage.error:.1e}" for stage in check.correctness.stages)
    return f"{check.input}, {check.status}: {check.delivery}; {stages}. {check.diagnosis} {check.correctness.warnings}"


def _assert_match(checks):
    for check in checks:
        found, delivery = check.correctness, check.delivery
        # An avoidable difference that leaves tokens to pair fails the check, but those tokens must be equal.
        assert found.right and not found.deviations, explain(check)
        assert check.passed or any(known.avoidable for known in check.known_differences), explain(check)
        assert delivery.residual_error < EXACT, explain(check)
        # Else a diagnosis would blame a correct layer: see `Reference.blocks` and `block_tap`.
        if found.input == check.input and delivery.compared_tokens == delivery.tokens == delivery.model_tokens:
            assert all(stage.error < 2 * EXACT for stage in found.stages), explain(check)


def _skip_if_spared(bench, what):
    if bench.spared:
        pytest.skip(f"{what}; set VLMCONV_THOROUGH=1 to run it through `verify`")


def _cosine(bench, check, outtype):
    return cosines(bench.rows(outtype)[check.modality], bench.rows("f32")[check.modality]).mean()


def _is_right(check):
    found = check.correctness
    return check.passed and found.relative_error < EXACT and not found.deviations and not found.warnings


def _assert_warned(bench, difference):
    warnings = vlmconv.plan(bench.source, **{"accept": "all", **bench.case.options}).warnings
    assert any(difference.explanation in line for line in warnings) == (difference.affects is not Affects.RARE_INPUTS)


def _digest(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()[:32]


def _twins(file):
    names = read_mmproj(file).tensors
    for first, second in (("attn_q", "attn_k"), ("ln1", "ln2"), ("attn_norm", "ffn_norm")):
        for name in names:
            if re.fullmatch(rf"[va]\.blk\.\d+\.{first}\.weight", name) and name.replace(first, second) in names:
                return name, name.replace(first, second)
    pytest.fail("name two tensors of one shape in the case's `swap`")
