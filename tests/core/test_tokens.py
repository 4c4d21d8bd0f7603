import json
import wave

import pytest
from PIL import Image

import vlmconv
from tests.support import edited
from vlmconv.mmproj.media_sizes import sound_seconds
from vlmconv.mmproj.metadata import u32


def test_counts_and_differences(cli, mmproj):
    data = cli("tokens", mmproj, "--image", "56x56", "--image", "20x40", "--video", "112x56:3", "--json").json
    assert [(cost["tokens"], cost["training_tokens"], cost["differs"]) for cost in data["inputs"]] == [
        (4, 4, False),
        (4, 12, True),
        (36, 12, True),
    ]
    assert data["tokens"] == 44 and data["inputs"][2]["grid"] == [2, 1]
    assert "differs" in cli("tokens", mmproj, "--image", "20x40").out


@pytest.mark.parametrize("suffix", ["png", "jpg", "gif", "bmp", "webp"])
def test_an_image_file(mmproj, tmp_path, suffix):
    Image.new("RGB", (168, 56)).save(tmp_path / f"a.{suffix}")
    assert vlmconv.tokens(mmproj, image=tmp_path / f"a.{suffix}").inputs[0].grid == (3, 1)


def test_a_sound_file(tmp_path):
    with wave.open(str(tmp_path / "a.wav"), "w") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(24000))
    assert sound_seconds(tmp_path / "a.wav") == 1.5


def test_a_prompt_with_marker_ids(mmproj, tiny):
    added = {"7": {"content": "<img>"}, "9": {"content": "</img>"}}
    (tiny.save() / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    result = vlmconv.tokens(mmproj, image=[(56, 56), (112, 56)], prompt="<image> or <__media__>?", source=tiny.folder)
    assert result.prompt == "<img>[4 image rows]</img> or <img>[12 image rows]</img>?"
    assert result.marker_ids == {"<img>": 7, "</img>": 9}


def test_training_counts_follow_the_source(mmproj, tiny, tmp_path):
    path = edited(mmproj, tmp_path / "a.gguf", {"clip.vision.preproc_max_tiles": u32(2)})
    (cost,) = vlmconv.tokens(path, image="336x56", source=tiny.save()).inputs
    assert (cost.tokens, cost.training_tokens) == (12, 28)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "at least one input"),
        (["--image", "0x5"], "1 to 65535"),
        (["--image", "wide"], "neither a size"),
        (["--image", __file__], "cannot tell the size"),
        (["--video", "5x5"], "WxH:FRAMES"),
        (["--audio", "nan"], "more than 0"),
        (["--audio", "3"], "no audio encoder"),
        (["--image", "5x5", "--prompt", "none"], "0 <image> placeholders for 1 image input"),
        (["--image", "5x5", "--prompt", "<image><image>"], "2 <image> placeholders for 1 image input"),
    ],
)
def test_bad_input(cli, mmproj, arguments, message):
    outcome = cli("tokens", mmproj, *arguments)
    assert outcome.status == 2 and message in outcome.err
