import shutil
from html.parser import HTMLParser

import pytest

import vlmconv
from testkit.faults import zero
from testkit.harness import edited
from vlmconv.families.smolvlm.reference import Idefics3
from vlmconv.mmproj.metadata import u32
from vlmconv.verification.report.paths import without_paths


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def rects(self, key):
        return [attributes for tag, attributes in self.tags if tag == "rect" and key in attributes]


def test_shows_the_verdict_each_token_and_each_block(smol, tmp_path):
    file = edited(smol.file(), tmp_path / "bad.gguf", zero("v.blk.1.ffn_up.bias"))
    result = vlmconv.verify(file, smol.source, report=tmp_path / "report.html")
    page = Page(result.report)
    assert "Failed bad.gguf" in page.text and result.checks[0].diagnosis.message in page.text
    assert len(page.rects("fill")) == 36
    # The input, the stem, three blocks and the output.
    assert [bar["class"] == "over" for bar in page.rects("class")] == [False, False, False, True, True, True]
    assert not any({"src", "href"} & attributes.keys() for _, attributes in page.tags)
    assert result.report.read_text().count("url(") == result.report.read_text().count("url(data:image/jpeg") > 0


def test_names_stay_text(smol, tmp_path):
    name = '<script>alert(1)<b> "$body" &amp; \x1b'
    source = shutil.copytree(smol.source, tmp_path / name)
    file = shutil.copy(smol.file(), tmp_path / f"{name}.gguf")
    page = Page(vlmconv.verify(file, source, report=tmp_path / "report.html").report)
    assert not {"script", "b"} & {tag for tag, _ in page.tags}
    assert page.text.count(name.replace("\x1b", r"\x1b")) == 4 and str(tmp_path) not in page.text


def test_no_local_path_or_credential_is_left():
    address = "https://user:secret@hub.example/owner/name?token=secret"
    text = f"{address}, runs/private/a.png and ('/opt/private/bin/python' or C:\\private\\x.gguf), 3/4 of <b>it</b>"
    assert without_paths(text, [address, "runs/private/a.png", None]) == (
        "name, a.png and ('python' or x.gguf), 3/4 of <b>it</b>"
    )


def test_tokens_without_a_place_become_bars(smol, tmp_path, monkeypatch):
    monkeypatch.setattr(Idefics3, "boxes", lambda *_: None)
    page = Page(vlmconv.verify(smol.file(), smol.source, report=tmp_path / "report.html").report)
    assert (len(page.rects("fill")), len(page.rects("class"))) == (0, 36 + 6)


def test_is_written_when_no_rows_pair(smol, tmp_path):
    resized = {"clip.vision.preproc_image_size": u32(96)}
    file = edited(smol.file(), tmp_path / "bad.gguf", lambda keys, _: keys.update(resized))
    assert (
        "27 tokens and the model 36" in Page(vlmconv.verify(file, smol.source, report=tmp_path / "r.html").report).text
    )


def test_does_not_replace_another_kind_of_file(smol):
    before = smol.file().read_bytes()
    with pytest.raises(vlmconv.OutputError, match="not an HTML file"):
        vlmconv.verify(smol.file(), smol.source, report=smol.file())
    assert smol.file().read_bytes() == before
