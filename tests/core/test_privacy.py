import pytest

from vlmconv.core.privacy import is_private, names_a_place


@pytest.mark.parametrize(
    "text",
    [
        "/srv/models/base", "clients/acme", "./base", "~", r"C:\models\base", "//nas/share", "file:///srv/base",
        "trained on /data/patients.jsonl", "https://me:secret@data.example/set", "https://data.example/set?sig=1",
        "s3://bucket/set", "http://localhost/set", "http://10.0.0.7/set", "https://wiki.corp/x", "hf_" + "a" * 34,
    ],
)  # fmt: skip
def test_private_text(text):
    assert is_private(text)


@pytest.mark.parametrize("text", ["apache-2.0", "LICENSE", "See https://example.org/terms (v2)", "image-text-to-text"])
def test_public_text(text):
    assert not is_private(text)


def test_a_setting_names_a_place_by_its_key_or_its_value():
    assert names_a_place("mm_vision_tower", "clip") and names_a_place("any", {"inner": ["a/b"]})
    assert not names_a_place("hidden_act", "gelu") and not names_a_place("mm_vision_tower", 3)
