import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.Image
import pytest

import vlmconv
from testkit.families.qwen import CASES as QWEN_CASES
from testkit.harness import Workbench, audio, edited, image
from testkit.support import process
from tests.encoders.files import write_image, write_sound, write_video
from vlmconv.runtime.media import Video
from vlmconv.verification.metrics import relative_error
from vlmconv.writing.atomic import Output

PHOTO, CLIP = image(75, 50), Video.generate(50, 44, 6)


def original(bench, media):
    reference = bench.references[media.modality]
    return reference.embed(reference.preprocess(media))


def test_the_command_saves_the_rows_of_an_image(cli, models, tmp_path):
    bench = models["mllama"]
    write_image(tmp_path / "photo.png", PHOTO.pixels)
    outcome = cli("encode", bench.file("f16"), "--image", "photo.png", "--output", "out/rows.npy")
    assert outcome.status == 0 and "40 embeddings of width 160, from 75x50 image in PyTorch" in outcome.out
    rows = np.load(tmp_path / "out/rows.npy")
    assert rows.dtype == np.float32 and relative_error(rows, original(bench, PHOTO)) < 2e-3
    result = cli("encode", bench.file("f16"), "--image", "photo.png", "-o", "out/rows.npy", "--json").json
    assert result["layout"] == ["<|image|>", 10, 10, 10, 10] and "rows" not in result


def test_the_command_samples_a_video(cli, models, tmp_path):
    bench = models["video"]
    write_video(tmp_path / "clip.mov", CLIP.frames)
    assert cli("encode", bench.file(), "--video", "clip.mov", "--frames", 3, "-o", "rows.npy").status == 0
    assert relative_error(np.load("rows.npy"), original(bench, Video(CLIP.frames[::2]))) < 1e-5
    outcome = cli("verify", bench.file(), "--source", bench.source, "--video", "clip.mov", "--report", "report.html")
    assert outcome.status == 0 and "video: 6 frames of 50x44 (clip.mov)\n  In PyTorch" in outcome.out


def test_a_sound_is_a_file_or_samples(models, tmp_path):
    samples = write_sound(tmp_path / "sound.wav", audio(1.3).samples)
    with vlmconv.load_encoder(models["audio"].file()) as encoder:
        assert (encoder.modalities, encoder.sample_rate) == (("audio",), 16000)
        assert np.array_equal(encoder.encode(audio=tmp_path / "sound.wav").rows, encoder.encode(audio=samples).rows)
        with pytest.raises(vlmconv.UsageError, match="too short"):
            encoder.encode(audio=samples[:100])


def test_libmtmd_runs_what_it_has_a_graph_for(tmp_path):
    bench = Workbench(QWEN_CASES[0], tmp_path)
    photo = bench.references["vision"].default_input()
    with vlmconv.load_encoder(bench.file(), device="cpu", threads=1) as encoder:
        result = encoder.encode(image=photo.pixels)
        assert result.runtime.startswith("libmtmd") and relative_error(result.rows, original(bench, photo)) < 2e-3
        assert encoder.encode(video=CLIP.frames).tokens == vlmconv.tokens(encoder.file, video="50x44:6").tokens
        with pytest.raises(vlmconv.UsageError, match="no audio encoder"):
            encoder.encode(audio=np.zeros(9000))
    with pytest.raises(vlmconv.UsageError, match=r"has no device .* Its devices: CPU"):
        vlmconv.load_encoder(bench.file(), device="cuda")


def test_libmtmd_needs_no_torch(mmproj, tmp_path):
    photo = write_image(tmp_path / "photo.png", PHOTO.pixels)
    code = "import sys, vlmconv; print(vlmconv.encode(sys.argv[1], image=sys.argv[2]).tokens, 'torch' in sys.modules)"
    assert process("-c", code, mmproj, photo).out.split() == [str(vlmconv.tokens(mmproj, image=photo).tokens), "False"]


def test_an_encoder_is_reusable_until_it_is_closed(models, tmp_path):
    file = shutil.copy(models["kanana"].file(), tmp_path / "copy.gguf")
    forms = [PHOTO.pixels, PIL.Image.fromarray(PHOTO.pixels), write_image(tmp_path / "photo.png", PHOTO.pixels)]
    with vlmconv.load_encoder(file, device="cpu") as encoder, ThreadPoolExecutor(3) as pool:
        file.unlink()
        first = encoder.encode(image=PHOTO.pixels).rows
        assert encoder.encode(image=image(30, 90).pixels).rows.shape[1] == first.shape[1]
        assert all(np.array_equal(result.rows, first) for result in pool.map(lambda x: encoder.encode(image=x), forms))
    with pytest.raises(vlmconv.RunError, match="was closed"):
        encoder.encode(image=PHOTO.pixels)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-o", "rows.npy"], "--image --video --audio is required"),
        (["--image", "photo.png", "-o", "photo.png"], "is an input"),
        (["--image", "photo.png", "-o", "."], "not a regular file"),
        (["--image", "rows.npy", "-o", "other.npy"], "as an image"),
        (["--image", "photo.png", "-o", "mine.npy"], "--force"),
        (["--video", "photo.png", "-o", "rows.npy"], "no video encoder, only vision"),
        (["--audio", "photo.png", "-o", "rows.npy"], "no audio encoder"),
        (["--image", "photo.png", "--frames", "2", "-o", "rows.npy"], "only to --video"),
        (["--video", "photo.png", "--frames", "0", "-o", "rows.npy"], "at least 1"),
        (["--image", "photo.png", "--device", "abacus", "-o", "rows.npy"], "cannot use the device"),
        (["--image", "photo.png", "--device", "cuda:99", "-o", "rows.npy"], "cannot use the device"),
        (["--image", "photo.png", "--device", "meta", "-o", "rows.npy"], "cannot use the device"),
    ],
)
def test_bad_usage_exits_2_and_loses_nothing(cli, models, tmp_path, flags, message):
    write_image(tmp_path / "photo.png", PHOTO.pixels)
    np.save(tmp_path / "mine.npy", np.ones(3))
    with Output(tmp_path / "rows.npy").writing() as earlier:
        earlier.write_bytes((tmp_path / "mine.npy").read_bytes())
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    outcome = cli("encode", models["mllama"].file(), *flags)
    assert outcome.status == 2 and message in outcome.err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_exactly_one_input(models):
    for inputs in ({}, {"image": PHOTO.pixels, "video": CLIP.frames}):
        with pytest.raises(vlmconv.UsageError, match="exactly one input"):
            vlmconv.encode(models["mllama"].file(), **inputs)


def test_values_that_are_not_finite_are_not_saved(models, tmp_path):
    def overflow(_, tensors):
        tensors["v.class_embd"] = np.full_like(tensors["v.class_embd"], 3e38)

    file = edited(models["mllama"].file(), tmp_path / "bad.gguf", overflow)
    with pytest.raises(vlmconv.RunError, match="not finite"):
        vlmconv.encode(file, image=PHOTO.pixels, output=tmp_path / "rows.npy")
    assert not (tmp_path / "rows.npy").exists()
