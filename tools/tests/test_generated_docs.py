from testkit.support import ROOT
from tools import architectures
from tools.families_table import pages, written_cells


def test_the_tables_in_the_docs_are_current():
    """The measured cells vary between CPUs and are taken as written; the tests of each family limit them."""
    for page, text in pages(written_cells()).items():
        written = (ROOT / page).read_text("utf-8").split("<!-- tools.families_table -->\n")[1].split("\n<!--")[0]
        assert written == text, "run python -m tools.families_table --write"


def test_the_count_tells_checked_unchecked_and_missing_names_apart(monkeypatch):
    names = {"SmolVLMForConditionalGeneration", "YoutuVLForConditionalGeneration", "OwlModel"}
    monkeypatch.setattr(architectures, "ARCHITECTURES", frozenset(names))
    text = " ".join(architectures.summary().split())
    assert "takes 2 of the 3 " in text and " 1 have a reference" in text and text.endswith("It lacks `OwlModel`.")
