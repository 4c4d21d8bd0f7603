"""`Preprocessor`: each form of an image, and message lists."""

import base64
import copy
import io
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote_from_bytes

import PIL.Image
import pytest

import vlmconv
from testkit.harness import image
from vlmconv.preprocessing.saved_settings import SETTINGS_FILE, read_settings, settings_text


@pytest.fixture(scope="module")
def preprocessor(mmproj):
    return vlmconv.Preprocessor(mmproj)


def saved(kind="JPEG", **options):
    PIL.Image.fromarray(image(90, 50, 0).pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def message(*urls):
    parts = [{"type": "image_url", "image_url": {"url": url, "detail": "high"}} for url in urls]
    return {"role": "user", "content": [{"type": "text", "text": "data:image/png;base64,AAAA"}, *parts]}


def pixels_in(part):
    header, _, data = part["image_url"]["url"].partition(",")
    assert header == "data:image/png;base64"
    return PIL.Image.open(io.BytesIO(base64.b64decode(data, validate=True))).tobytes()


def test_every_form_gives_the_same(preprocessor, mmproj, tmp_path):
    data, path = saved(), tmp_path / "a.jpg"
    path.write_bytes(data)
    urls = [
        f"data:image/jpeg;base64,{base64.b64encode(data).decode()}",
        f"DATA:application/octet-stream;name=a;BASE64,{base64.encodebytes(data).decode()}".replace("\n", "\r\n"),
        f"data:;base64,{base64.urlsafe_b64encode(data).decode().rstrip('=')}",
        f"data:image/jpeg,{quote_from_bytes(data)}",
    ]

    def forms():
        return [path, data, bytearray(data), io.BytesIO(data), PIL.Image.open(path), *urls]

    expected = preprocessor(str(path)).image.tobytes()
    assert {preprocessor(form).image.tobytes() for form in forms()} == {expected}
    assert {done.image.tobytes() for done in vlmconv.preprocess(mmproj, forms()).images} == {expected}
    assert set(map(pixels_in, preprocessor.messages([message(*forms())])[0]["content"][1:])) == {expected}


@pytest.mark.parametrize("wrong", [None, 7, io.StringIO("text"), b"", "data:image/png;base64,A"])
def test_what_is_no_image(preprocessor, wrong):
    with pytest.raises(vlmconv.UsageError):
        preprocessor(wrong)


def test_messages_change_only_in_their_images(preprocessor):
    given = [{"role": "system", "content": "Be brief."}, message(saved()), {"role": "assistant", "content": None}]
    before = copy.deepcopy(given)
    result = preprocessor.messages(given)
    assert given == before and preprocessor.messages(given) == result
    result[1]["content"][1]["image_url"]["url"] = saved()
    assert result == given


def test_a_string_in_a_message_is_never_opened(preprocessor, tmp_path):
    (path := tmp_path / "a.jpg").write_bytes(saved())
    for text in (str(path), path.as_uri()):
        with pytest.raises(vlmconv.UsageError, match="pass_links=True"):
            preprocessor.messages([message(text)])
        assert preprocessor.messages([message(text)], pass_links=True) == [message(text)]


def test_pages(preprocessor):
    scan = saved("TIFF", save_all=True, append_images=[PIL.Image.new("1", (30, 60))])
    with pytest.raises(vlmconv.UsageError, match=r"2 pages; call Preprocessor\.pages"):
        preprocessor(scan)
    parts = preprocessor.messages([message(scan)])[0]["content"][1:]
    assert len(parts) == 2 and list(map(pixels_in, parts)) == [
        page.image.tobytes() for page in preprocessor.pages(scan)
    ]
    book = saved("TIFF", save_all=True, append_images=[PIL.Image.new("1", (3, 6))] * 100)
    with pytest.raises(vlmconv.UsageError, match="101 pages is too much"):
        preprocessor.messages([message(book)])


def test_threads_share_it_and_an_unread_pillow_image(mmproj, preprocessor):
    fresh, shared = vlmconv.Preprocessor(mmproj), PIL.Image.open(io.BytesIO(saved()))
    with ThreadPoolExecutor(8) as pool:
        results = set(pool.map(lambda each: fresh(each).image.tobytes(), [shared, saved()] * 16))
    assert results == {preprocessor(saved()).image.tobytes()}


def test_saved_settings_hold_no_text_of_the_trainer(tmp_path):
    processor = {"resample": 2, "size": {"height": 9, "from": "/home/a"}, "image_processor_type": "Llava", "/home": 1}
    config = {"image_aspect_ratio": "pad", "_name_or_path": "run", "hidden_size": 8}
    (tmp_path / SETTINGS_FILE).write_text(settings_text(config, processor))
    assert [document.data for document in read_settings(tmp_path)] == [
        {"image_aspect_ratio": "pad"},
        {"resample": 2, "size": {"height": 9}, "image_processor_type": "Llava"},
    ]
    (tmp_path / SETTINGS_FILE).write_text("[]")
    with pytest.raises(vlmconv.FormatError, match="export again"):
        read_settings(tmp_path)
