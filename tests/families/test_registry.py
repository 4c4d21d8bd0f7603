import pytest

import vlmconv
from testkit.harness import Workbench, all_cases
from vlmconv.core.registry import built_in_models, classes_of


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    cases = [case for cases in all_cases().values() for case in cases if not case.variant or case.differs or case.shows]
    benches = [Workbench(case, tmp_path_factory.mktemp("case")) for case in cases]
    return [(bench.case, vlmconv.plan(bench.source, **{"accept": "all", **bench.case.options})) for bench in benches]


def test_every_family_has_a_case_that_takes_all_checks(plans):
    full = [(case, plan) for case, plan in plans if not case.variant]
    covered = {(plan.family, case.options.get("only", kind)) for case, plan in full for kind in plan.projectors}
    assert {(family.name, family.encoder) for family in vlmconv.models()} == covered


def test_every_difference_has_a_case_that_shows_it(plans):
    """One that several families share needs one case among them."""
    models = {model.name: model for model in built_in_models()}
    shown = set()
    for case, plan in plans:
        names = {*case.shows, *(name for name, _ in case.differs)}
        shown |= {known for known in models[plan.family].differences if known.name in names}
    unshown = [
        (model.name, known.name) for model in models.values() for known in model.differences if known not in shown
    ]
    assert unshown == []


def test_only_a_family_with_a_reference_claims_one():
    for model in built_in_models():
        checked = {cls.modality for cls in classes_of(model, "reference")}
        for converter in classes_of(model, "convert"):
            assert converter.has_reference == (converter.encoder in checked), converter
