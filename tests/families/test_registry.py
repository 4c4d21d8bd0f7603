import vlmconv
from tests.families.harness import Workbench, all_cases
from tests.support import ROOT


def test_every_family_has_a_case_that_takes_all_checks(tmp_path):
    covered = set()
    for number, case in enumerate(case for cases in all_cases().values() for case in cases if not case.variant):
        plan = vlmconv.plan(Workbench(case, tmp_path / str(number)).source, **case.options)
        covered |= {(plan.family, case.options.get("only", modality)) for modality in plan.projectors}
    assert {(family.name, family.encoder) for family in vlmconv.models()} == covered


def test_the_table_in_the_docs_is_current():
    table = (ROOT / "docs/families.md").read_text("utf-8")
    for family in vlmconv.models():
        assert any(row.startswith(f"| {family.name} |") and f"`{family.projector}`" in row for row in table.split("\n"))
