import json
from types import SimpleNamespace

import av
import numpy as np
import pytest
from PIL import Image

import vlmconv
from testkit.support import edited
from vlmconv.mmproj.metadata import u32
from vlmconv.preprocessing.media_sizes import audio_seconds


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


@pytest.mark.parametrize("piped", [False, True])
@pytest.mark.parametrize(
    "kind", ["wav pcm_s16le", "wav pcm_f32le", "wav pcm_s24le", "wav pcm_mulaw", "flac flac", "mp3 libmp3lame"]
)
def test_an_audio_file(tmp_path, kind, piped):
    """A writer that cannot seek leaves the length out of the header, and an MP3's padding undeclared."""
    container, codec = kind.split()
    frame = av.AudioFrame.from_ndarray(np.sin(np.arange(66150, dtype="f4"))[None], format="flt", layout="mono")
    frame.sample_rate = 44100
    with open(tmp_path / "a", "wb") as file:
        sink = SimpleNamespace(write=file.write) if piped else file
        with av.open(sink, "w", format=container) as output:
            stream = output.add_stream(codec, 44100, layout="stereo")
            output.mux([*stream.encode(frame), *stream.encode(None)])
    assert audio_seconds(tmp_path / "a", 16000) == pytest.approx(
        1.5, abs=0.06 if piped and container == "mp3" else 1e-3
    )


@pytest.mark.parametrize("content", [b"", b"RIFF....WAVEfmt ", b"no audio"])
def test_a_file_that_is_no_audio(tmp_path, content):
    (tmp_path / "a.wav").write_bytes(content)
    with pytest.raises(vlmconv.UsageError, match="nor a WAV, MP3 or FLAC file"):
        audio_seconds(tmp_path / "a.wav", 16000)


def test_a_prompt_with_marker_ids(mmproj, tiny):
    added = {"7": {"content": "<img>"}, "9": {"content": "</img>"}}
    (tiny.save() / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    result = vlmconv.tokens(mmproj, image=[(56, 56), (112, 56)], prompt="<image> or <__media__>?", source=tiny.folder)
    assert result.prompt == "<img>[4 image tokens]</img> or <img>[12 image tokens]</img>?"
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
