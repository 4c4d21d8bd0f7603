import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import gguf
import numpy as np
import pytest

import vlmconv
from testkit.support import BLOCK, ROOT, Editable, process
from vlmconv.mmproj.reader import read_gguf
from vlmconv.writing import pieces, sinks
from vlmconv.writing.atomic import Output, write_text
from vlmconv.writing.temporary import temporary_folder


@pytest.fixture
def earlier(tmp_path, mmproj):
    """An output folder with an earlier file, which must come through whole and alone."""
    path = tmp_path / "out" / "mmproj.gguf"
    path.parent.mkdir()
    with Output(path).writing() as temporary:
        temporary.write_bytes(mmproj.read_bytes())
    yield path
    assert os.listdir(path.parent) == [path.name]
    assert path.read_bytes() == mmproj.read_bytes()


@pytest.mark.parametrize("outtype", ["f32", "f16", "bf16", "q8_0"])
def test_the_gguf_library_reads_back_its_own_encoding(tiny, tmp_path, monkeypatch, outtype):
    monkeypatch.setattr(pieces, "_VALUES_IN_WORK", 1000)
    reader = gguf.GGUFReader(vlmconv.convert(tiny.save(), tmp_path, outtype=outtype, threads=3).path)
    stored = {tensor.name: tensor for tensor in reader.tensors}
    kind = gguf.GGMLQuantizationType[outtype.upper()]
    expected = gguf.quantize(tiny.tensors[f"{BLOCK}.attn.qkv.weight"][64:128], kind)
    assert stored["v.blk.1.attn_k.weight"].tensor_type == kind
    assert stored["v.blk.1.attn_k.weight"].data.tobytes() == expected.tobytes()
    assert np.array_equal(stored["v.blk.1.ls2.weight"].data, tiny.tensors[f"{BLOCK}.ls2"])
    assert reader.fields["clip.vision.image_std"].contents() == pytest.approx(tiny.processor["image_std"])
    assert reader.fields["clip.vision.projection_dim"].types == [gguf.GGUFValueType.UINT32]


def test_an_overflow_keeps_the_tensor_wider(tiny, tmp_path):
    tiny.tensors[f"{BLOCK}.mlp.fc1.weight"][3, 4] = tiny.tensors["mlp1.3.weight"][0, 0] = 1e5
    result = vlmconv.convert(tiny.save(), tmp_path, outtype="f16")
    tensors = read_gguf(result.path).tensors
    assert tensors["v.blk.1.ffn_up.weight"].numpy()[3, 4] == tensors["mm.model.mlp.3.weight"].numpy()[0, 0] == 1e5
    assert tensors["v.blk.0.ffn_up.weight"].type.name == "f16"
    assert any("v.blk.1.ffn_up.weight" in warning for warning in result.plan.warnings)
    assert result.plan.size == result.path.stat().st_size


def test_an_overflow_of_a_type_that_was_asked_for_stops(tiny, earlier):
    tiny.tensors[f"{BLOCK}.mlp.fc1.weight"][3, 4] = 1e5
    with pytest.raises(vlmconv.PlanError, match="too large"):
        vlmconv.convert(tiny.save(), earlier, tensor_type={"ffn_up.weight": "f16"})


@pytest.mark.parametrize("value", [np.nan, -np.inf])
@pytest.mark.parametrize("name", [f"{BLOCK}.ls1", f"{BLOCK}.attn.qkv.weight"])
def test_a_value_that_is_not_finite(tiny, earlier, name, value):
    tiny.tensors[name].flat[-1] = value
    with pytest.raises(vlmconv.SourceError, match=f"{name}.* holds NaN or infinity"):
        vlmconv.convert(tiny.save(), earlier)


def test_a_disk_that_fills_midway(tiny, earlier, monkeypatch):
    def full(self, piece, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(sinks._File, "put", full)
    with pytest.raises(vlmconv.OutputError, match="No space left"):
        vlmconv.convert(tiny.save(), earlier)


def test_a_real_limit_on_file_size(tiny, earlier):
    code = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000)); import vlmconv.__main__"
    outcome = process("-c", code, "convert", tiny.save(), "--outfile", earlier)
    assert outcome.status == 2 and "cannot write" in outcome.err and "Traceback" not in outcome.err


STALLING = """
import time
from vlmconv.writing.atomic import Output
from vlmconv.writing import pieces
def stall(piece):
    print(flush=True)
    time.sleep(60)
pieces._encode = stall
import vlmconv.__main__
"""


@contextmanager
def stalled(source, output, ignored=()):
    """A conversion that is in the middle of writing. A background job would hand down an ignored SIGINT."""
    setup = "import signal\n" + "".join(
        f"signal.signal({number}, signal.{'SIG_IGN' if number in ignored else handler})\n"
        for number, handler in ((signal.SIGINT, "default_int_handler"), (signal.SIGHUP, "SIG_DFL"))
    )
    command = [sys.executable, "-c", setup + STALLING, "convert", source, "--outfile", output]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as child:
        try:
            child.stdout.readline()
            yield child
        finally:
            child.kill()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt(tiny, earlier, number):
    with stalled(tiny.save(), earlier) as child:
        assert len(os.listdir(earlier.parent)) == 2
        child.send_signal(number)
        assert child.wait(30) == 130
        assert child.stderr.read() == "interrupted\n"


def test_a_later_run_removes_what_a_killed_one_left_and_spares_a_live_one(tiny, earlier):
    with stalled(tiny.save(), earlier, ignored=[signal.SIGHUP]) as child:
        child.send_signal(signal.SIGHUP)  # As under nohup.
        vlmconv.convert(tiny.folder, earlier, outtype="f16")
        assert child.poll() is None and len(os.listdir(earlier.parent)) == 2
    assert len(os.listdir(earlier.parent)) == 2
    vlmconv.convert(tiny.folder, earlier, outtype="f16")


def test_writers_in_one_folder_never_take_each_others_files(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: write_text(tmp_path / str(number % 8), "text"), range(400)))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["text"] * 8


def test_a_killed_runs_folder_is_removed_too(tmp_path):
    code = "import os, pathlib; from vlmconv.writing.temporary import temporary_folder as folder\n"
    process("-c", code + "with folder(pathlib.Path()) as f: (f / 'large').touch(); os._exit(1)", cwd=tmp_path)
    assert list(tmp_path.rglob("large"))
    with temporary_folder(tmp_path) as folder:
        (folder / "small").touch()
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("in_place", [False, True])
def test_an_input_that_is_replaced_during_quantize(tiny, earlier, tmp_path, monkeypatch, in_place):
    source = vlmconv.convert(tiny.save(), tmp_path / "source.gguf", outtype="f16").path
    reserve = sinks._File.reserve

    def replace(self, size):
        other = tmp_path / "other.gguf"
        other.write_bytes(source.read_bytes()[:-4] + bytes(4))
        os.utime(other, ns=(0, source.stat().st_mtime_ns + in_place * 10**9))
        (shutil.copy2 if in_place else os.replace)(other, source)
        reserve(self, size)

    monkeypatch.setattr(sinks._File, "reserve", replace)
    with pytest.raises(vlmconv.FormatError, match="changed while it was being read"):
        vlmconv.quantize(source, earlier)


def test_not_even_force_replaces_an_input(tiny):
    with pytest.raises(vlmconv.OutputError, match="is an input"):
        vlmconv.convert(tiny.save(), tiny.folder / "model.safetensors", force=True)


def test_a_link_is_followed_and_permissions_are_kept(tiny, tmp_path):
    real, link = tmp_path / "real.gguf", tmp_path / "link.gguf"
    real.touch(0o640)
    link.symlink_to(real)
    vlmconv.convert(tiny.save(), link)
    assert link.is_symlink() and read_gguf(real).is_mmproj and real.stat().st_mode & 0o777 == 0o640


def test_progress_comes_on_the_calling_thread(tmp_path):
    seen = []
    source = Editable(tmp_path / "tiny").save()
    result = vlmconv.convert(source, tmp_path, progress=lambda step: seen.append((threading.get_ident(), step)))
    assert {thread for thread, _ in seen} == {threading.get_ident()}
    assert [step.done for _, step in seen] == sorted(step.done for _, step in seen)
    assert seen[-1][1].done == seen[-1][1].total == result.plan.size
