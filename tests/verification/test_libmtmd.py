import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import PIL.ExifTags
import PIL.Image
import pytest

from testkit.harness import audio, edited, image, video
from vlmconv.core.errors import RunError, UsageError
from vlmconv.mmproj.metadata import string, u32
from vlmconv.mmproj.reader import read_mmproj
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.media import Image


def test_one_child_serves_many_inputs_and_threads(smol):
    inputs = [image(100 + 9 * seed, 40, seed) for seed in range(4)]
    with Mtmd(smol.file()) as runtime, ThreadPoolExecutor(4) as pool:
        together = list(pool.map(runtime.encode, inputs))
        for media, encoding in zip(inputs, together, strict=True):
            assert np.array_equal(runtime.encode(media).rows, encoding.rows)
            assert encoding.rows.shape == (runtime.count(media), 160)
    assert not np.allclose(together[0].rows[0], together[1].rows[0])


def test_the_layout_spells_the_markers(smol, intern):
    with Mtmd(intern.file()) as runtime:
        assert runtime.layout(image(112, 56)) == ("<img>", 16, 16, 16, "</img>")
        assert runtime.count(video(56, 56, 3)) == 48
    with Mtmd(smol.file()) as runtime:
        assert runtime.layout(image(144, 48))[-3:] == (
            "\n\n<fake_token_around_image><global-img>", 9, "<fake_token_around_image>",
        )  # fmt: skip


def test_taps_show_the_run_and_leave_it_alone(intern):
    seen, media = {}, image(56, 56)
    with Mtmd(intern.file()) as runtime:
        tapped = runtime.encode(media, Taps(r"input|stem|layer_out-[02]", seen.__setitem__))
        assert np.array_equal(tapped.rows, runtime.encode(media).rows)
    assert list(seen) == ["input", "stem", "layer_out-0", "layer_out-2"]
    assert np.allclose(seen["input"][0, 1], (media.pixels[..., 1] / 255 - 0.5) / 0.26, atol=1e-5)


def test_chosen_chunks_and_the_input_of_a_matrix(smol):
    seen, media = [], image(144, 48)
    with Mtmd(smol.file()) as runtime:
        rows = runtime.encode(media, Taps("into:mm.model.fc.weight", lambda _, x: seen.append(x)), chunks=[1]).rows
        assert np.array_equal(rows, runtime.encode(media).rows[9:18])
    (merged,) = seen
    assert np.allclose(merged[0, 0] @ read_mmproj(smol.file()).tensors["mm.model.fc.weight"].numpy().T, rows, atol=1e-4)


def test_an_abort_becomes_an_error_with_the_log(smol, tmp_path):
    file = edited(
        smol.file(), tmp_path / "f.gguf", lambda keys, _: keys.update({"clip.vision.patch_size": string("8")})
    )
    with pytest.raises(RunError, match=r"(?s)libmtmd crashed \(Aborted\).*GGML_ASSERT.*vlmconv inspect"):
        Mtmd(file)


def test_a_crash_while_encoding_closes_the_runtime(smol, tmp_path):
    def spoil(_, tensors):
        tensors["v.blk.1.attn_out.bias"] = np.zeros(7, np.float32)

    runtime = Mtmd(edited(smol.file(), tmp_path / "f.gguf", spoil))
    with pytest.raises(RunError, match=r"(?s)crashed.*ggml_can_repeat"):
        runtime.encode(image(48, 48))
    with pytest.raises(RunError, match="closed"):
        runtime.encode(image(48, 48))


def test_a_refused_file_shows_the_reason_as_plain_text(smol, tmp_path):
    name = string("new\x1b[2Jtype")
    file = edited(smol.file(), tmp_path / "f.gguf", lambda keys, _: keys.update({"clip.projector_type": name}))
    with pytest.raises(RunError, match=r"(?s)could not load the file.*new\\x1b\[2Jtype"):
        Mtmd(file)


@pytest.mark.skipif(sys.platform == "win32", reason="stops the child with a signal")
@pytest.mark.parametrize("side", [16, 600], ids=["while it computes", "while it is fed"])
def test_a_hang_is_stopped(smol, side):
    runtime = Mtmd(smol.file())
    runtime._process._patience = 0.3
    os.kill(runtime._process._child.pid, signal.SIGSTOP)
    with pytest.raises(RunError, match=r"hung for 0\.3 s.*last log lines:\n  \S"):
        runtime.encode(image(side, side))
    assert runtime._process._child.poll() is not None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_an_absurd_count_cannot_take_the_machines_memory(smol, tmp_path):
    blocks = {"clip.vision.block_count": u32(10_000_000)}
    with pytest.raises(RunError, match="bad_alloc"):
        Mtmd(edited(smol.file(), tmp_path / "f.gguf", lambda keys, _: keys.update(blocks)))


def test_an_input_of_the_wrong_kind_is_refused(smol):
    with Mtmd(smol.file()) as runtime, pytest.raises(UsageError, match="no audio encoder"):
        runtime.encode(audio(1))


def test_running_a_file_needs_no_torch(smol):
    script = (
        "import sys, vlmconv.api.verify\n"
        "from vlmconv.runtime.libmtmd import Mtmd\n"
        "from vlmconv.runtime.media import Image\n"
        "print(Mtmd(sys.argv[1]).encode(Image.generate(144, 48)).rows.shape, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, smol.file()], text=True) == "(36, 160) False\n"


def test_the_runtimes_loader_ignores_orientation_and_alpha(smol, tmp_path):
    pixels, turned = image(40, 24).pixels, PIL.Image.Exif()
    turned[PIL.ExifTags.Base.Orientation] = 6
    PIL.Image.fromarray(pixels).save(tmp_path / "turned.png", exif=turned)
    PIL.Image.fromarray(np.dstack([pixels, np.zeros_like(pixels[..., 0])])).save(tmp_path / "clear.png")
    PIL.Image.fromarray(pixels).save(tmp_path / "scan.tiff")
    assert Image.read(tmp_path / "turned.png").size == (24, 40)
    with Mtmd(smol.file()) as runtime:
        assert np.array_equal(runtime.load(tmp_path / "turned.png").pixels, pixels)
        assert np.array_equal(runtime.load(tmp_path / "clear.png").pixels, pixels)
        assert runtime.load(tmp_path / "scan.tiff") is None
        with pytest.raises(UsageError, match=r"cannot read .*absent\.png"):
            runtime.load(tmp_path / "absent.png")
