import json
import sys
import wave

import numpy as np
import PIL.Image
import pytest

from testkit.families.qwen_audio import CASES as AUDIO_CASES
from testkit.faults import zero
from testkit.harness import Workbench, audio, edited, image
from vlmconv import UsageError
from vlmconv.cli.dispatch import main
from vlmconv.runtime.media import Sound


@pytest.fixture
def run(capsys, smol):
    def command(file, *flags, source=smol.source):
        status = main(["verify", str(file), "--source", str(source), *map(str, flags)])
        return status, *capsys.readouterr()

    return command


def test_a_sound_file_exits_0(run, smol, tmp_path):
    PIL.Image.fromarray(image(90, 70).pixels).convert("P").save(tmp_path / "photo.png")
    status, out, _ = run(smol.file("f16"), "--image", tmp_path / "photo.png")
    assert status == 0
    assert "90x70 image" in out and "90 from the file, 90 from the model" in out and "Passed" in out


def test_a_faulty_file_exits_1_and_says_where(run, smol, tmp_path):
    file = edited(smol.file(), tmp_path / "bad.gguf", zero("v.blk.1.ffn_up.bias"))
    status, out, _ = run(file, "--quiet")
    assert status == 1 and "diverge at layer 1" in out and "Failed" in out
    status, out, _ = run(file, "--json")
    result = json.loads(out)
    assert (status, result["status"], result["checks"][0]["diagnosis"]["block"]) == (1, "wrong_file", 1)


def test_set_reaches_the_reference(run, smol):
    status, out, _ = run(smol.file(), "--set", "image_std=[0.5,0.5,0.5]")
    assert status == 1 and "image_std" in out


def test_convert_can_verify(smol, tmp_path, capsys):
    assert main(["convert", str(smol.source), "--outfile", str(tmp_path / "f.gguf"), "--verify"]) == 0
    assert "Passed" in capsys.readouterr().out and (tmp_path / "f.gguf").exists()


def test_bad_input_exits_2_with_its_cause(run, smol, tmp_path):
    good, cut, text = smol.file(), tmp_path / "cut.gguf", tmp_path / "notes.txt"
    cut.write_bytes(good.read_bytes()[:-1000])
    text.write_text("neither a model nor an image")
    for (status, _, err), cause in [
        (run(cut), "truncated"),
        (run(text), "not a GGUF"),
        (run(good, "--image", text), "as an image"),
        (run(good, "--audio", text), "no audio encoder"),
        (run(good, "--only", "audio", "--image", text), "leaves out"),
        (run(good, "--set", "vision_config.num_attention_heads=7"), "cannot run"),
        (run(good, "--set", 'architectures=["New"]', "--set", "model_type=new"), "no reference"),
    ]:
        assert status == 2 and cause in err and "Traceback" not in err, err


def test_a_missing_extra_prints_the_install_line(run, smol, monkeypatch):
    file = smol.file()
    monkeypatch.setitem(sys.modules, "transformers", None)
    status, _, err = run(file)
    assert status == 2 and "pip install" in err and "[verify]" in err


@pytest.mark.parametrize(("rate", "expected"), [(16000, 0), (8000, 1)])
def test_the_users_audio_is_judged_by_what_resampling_does_to_it(run, tmp_path, rate, expected):
    bench = Workbench(AUDIO_CASES[0], tmp_path)
    with wave.open(str(tmp_path / "speech.wav"), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes((audio(30, rate).samples * 32767).astype("<i2").tobytes())
    flags = ("--audio", tmp_path / "speech.wav", "--report", tmp_path / "report.html")
    status, out, _ = run(bench.file(), *flags, source=bench.source)
    assert status == expected and ("resampler moves the embeddings" in out) == (rate == 8000), out


def test_a_sound_is_read_as_mono_at_the_models_rate(tmp_path):
    tone = np.sin(2 * np.pi * 440 * np.arange(44100) / 44100)
    with wave.open(str(tmp_path / "tone.wav"), "wb") as file:
        file.setparams((2, 2, 44100, 0, "NONE", ""))
        file.writeframes((np.repeat(tone, 2) * 16384).astype("<i2").tobytes())
    sound = Sound.read(tmp_path / "tone.wav")
    assert len(sound.samples) == 16000
    assert np.abs(np.fft.rfft(sound.samples)).argmax() == 440
    assert np.abs(sound.samples).max() == pytest.approx(0.5, abs=0.02)
    (tmp_path / "tone.wav").write_bytes(audio(0.1).samples.tobytes())
    with pytest.raises(UsageError, match="as audio"):
        Sound.read(tmp_path / "tone.wav")
