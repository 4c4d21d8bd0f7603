"""Running a file in a build of llama.cpp that the user names."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import vlmconv
from testkit.families.gemma4 import CASES as GEMMA4
from testkit.families.hunyuanvl import CASES as HUNYUAN
from testkit.families.qwen import CASES as QWEN
from testkit.harness import Workbench, audio, image
from testkit.support import process
from tests.encoders.files import write_sound
from vlmconv.core.errors import UsageError
from vlmconv.projectors.graphs import graph_class
from vlmconv.runtime.encoding import Taps
from vlmconv.runtime.libmtmd import Mtmd
from vlmconv.runtime.libmtmd.build import find_build, libraries_in
from vlmconv.runtime.libmtmd.child.channel import Unusable
from vlmconv.runtime.libmtmd.child.headers import Headers
from vlmconv.runtime.libmtmd.child.library import dll_folders

STRUCTS = ("ggml_tensor", "llama_model_params", "llama_context_params", "llama_batch", "mtmd_context_params")
IN_CHECKOUT = {"ggml": "ggml/include", "llam": "include", "mtmd": "tools/mtmd"}


def error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def checkout(root, libraries="build/bin", headers=None):
    """llama-cpp-python's libraries and headers, laid out as in a checkout of llama.cpp."""
    build = find_build()
    for header in build.headers if headers is None else headers:
        (root / IN_CHECKOUT[header.name[:4]]).mkdir(parents=True, exist_ok=True)
        shutil.copy(header, root / IN_CHECKOUT[header.name[:4]])
    (root / libraries).mkdir(parents=True)
    for library in build.libraries[0].parent.iterdir():
        (root / libraries / library.name).symlink_to(library)
    return root


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to compare with")
@pytest.mark.parametrize("other", [False, True], ids=["llama-cpp-python", "b9222"])
def test_layouts_are_the_compilers(request, tmp_path, other):
    build = find_build(request.getfixturevalue("b9222") if other else None)
    headers, claims = Headers(map(str, build.headers)), []
    for name in STRUCTS:
        struct = headers.struct(name)
        claims.append(f"sizeof(struct {name}) == {ctypes.sizeof(struct)}")
        claims += [f"offsetof(struct {name}, {f}) == {getattr(struct, f).offset}" for f, _ in struct._fields_]
    assert len(claims) > 60
    source = tmp_path / "claims.c"
    source.write_text('#include "mtmd.h"\n' + "".join(f'_Static_assert({claim}, "");\n' for claim in claims))
    subprocess.run(["cc", "-fsyntax-only", f"-I{build.headers[0].parent}", source], check=True)


@pytest.mark.parametrize(
    "body",
    [
        "int a : 3;",
        "int a, b;",
        "long a;",
        "union { int a; float b; };",
        "\n#if X\nint a;\n#endif\nint b;",
        "int a[N];",
    ],
)
def test_what_goes_beyond_plain_c_is_refused(tmp_path, body):
    (tmp_path / "a.h").write_text(f"struct s {{ {body} }};")
    with pytest.raises(Unusable, match="cannot read"):
        Headers([tmp_path / "a.h"]).struct("s")


@pytest.mark.parametrize("named", ["", "build", "build/bin"])
def test_a_checkout_is_found_from_any_of_its_levels(tmp_path, named):
    build = find_build(checkout(tmp_path) / named)
    assert {path.parent for path in build.libraries} == {tmp_path / "build/bin"}
    assert tmp_path / "tools/mtmd/mtmd.h" in build.headers


def test_a_build_outside_its_checkout_leads_to_it(tmp_path):
    checkout(tmp_path / "source", "../out/bin")
    with pytest.raises(UsageError, match=r"their headers .* are not with them"):
        find_build(tmp_path / "out")
    (tmp_path / "out/CMakeCache.txt").write_text(f"llama.cpp_SOURCE_DIR:STATIC={tmp_path / 'source'}\n")
    assert tmp_path / "source/include/llama.h" in find_build(tmp_path / "out").headers


def test_folders_that_cannot_serve_say_why(tmp_path):
    with pytest.raises(UsageError, match="is not a folder"):
        find_build(tmp_path / "absent")
    with pytest.raises(UsageError, match=r"no shared libmtmd.*BUILD_SHARED_LIBS=ON"):
        find_build(tmp_path)
    checkout(checkout(tmp_path), "build-cuda/bin")
    with pytest.raises(UsageError, match=r"several builds.*build/bin, .*build-cuda/bin"):
        find_build(tmp_path)


def test_windows_names_and_folders(tmp_path):
    for name in ("ggml-base.dll", "ggml.dll", "libllama.dll", "libmtmd.dll", "libmtmd.so"):
        (tmp_path / name).touch()
    names = [path.name for path in libraries_in(tmp_path, "win32")]
    assert names == ["ggml-base.dll", "ggml.dll", "libllama.dll", "libmtmd.dll"]
    folders = [tmp_path / name for name in ("cuda/bin", "cuda/lib", "hip/bin")]
    for folder in folders:
        folder.mkdir(parents=True)
    toolkits = {"CUDA_PATH": str(tmp_path / "cuda"), "HIP_PATH": str(tmp_path / "hip")}
    assert list(map(Path, dll_folders(str(tmp_path), toolkits))) == [tmp_path, *folders]


@pytest.mark.parametrize("case", [None, HUNYUAN[0]], ids=["plain positions", "multi-axis positions"])
def test_a_checkout_gives_the_same_rows(smol, tmp_path, case):
    file, media = (Workbench(case, tmp_path / "model") if case else smol).file(), image(144, 48)
    with Mtmd(file) as packaged, Mtmd(file, llama_cpp=checkout(tmp_path / "llama.cpp")) as own:
        assert own.name == f"libmtmd (llama.cpp in {tmp_path}/llama.cpp/build/bin)"
        ours, theirs = own.encode(media), packaged.encode(media)
    assert ours.layout == theirs.layout
    assert np.array_equal(ours.rows, theirs.rows)


def test_headers_of_another_version_are_noticed(smol, b9222, tmp_path):
    headers = [path for path in find_build().headers if path.name != "mtmd.h"]
    short = find_build(b9222).headers[0].with_name("mtmd.h")
    with pytest.raises(UsageError, match="different versions; build it again"):
        Mtmd(smol.file(), llama_cpp=checkout(tmp_path, headers=[*headers, short]))


def test_b9222_runs_with_taps_and_its_own_loader(smol, b9222, tmp_path):
    media, seen = image(48, 48), [{}, {}]
    PIL.Image.fromarray(media.pixels).save(tmp_path / "a.png")
    with Mtmd(smol.file()) as packaged, Mtmd(smol.file(), llama_cpp=b9222) as old:
        assert np.array_equal(old.load(tmp_path / "a.png").pixels, media.pixels)
        for runtime, taps in zip((packaged, old), seen, strict=True):
            taps["rows"] = runtime.encode(media, Taps(r"input|stem|layer_out-2", taps.__setitem__)).rows
    assert list(seen[1]) == ["input", "stem", "layer_out-2", "rows"]
    assert error(seen[1]["rows"][-9:], seen[0]["rows"][-9:]) < 0.1


def test_encode_needs_no_llama_cpp_python(smol, b9222, tmp_path):
    PIL.Image.fromarray(image(48, 48).pixels).save(tmp_path / "a.png")
    script = "import sys; sys.modules['llama_cpp'] = None; from vlmconv.cli import main; sys.exit(main(sys.argv[1:]))"
    command = ("-c", script, "encode", smol.file(), "--image", tmp_path / "a.png", "-o", tmp_path / "a.npy")
    assert "without --llama-cpp needs llama_cpp" in process(*command).err
    assert f"in libmtmd (llama.cpp in {b9222}" in process(*command, "--llama-cpp", b9222).out
    assert np.load(tmp_path / "a.npy").shape[1] == 160


@pytest.fixture(scope="module")
def hearing(tmp_path_factory):
    return Workbench(GEMMA4[0], tmp_path_factory.mktemp("gemma4")).file()


def test_the_runtimes_loader_reads_sound_at_the_encoders_rate(hearing, tmp_path):
    samples = write_sound(tmp_path / "a.wav", audio(1).samples)
    write_sound(tmp_path / "b.wav", audio(1, 48000).samples, 48000)
    with Mtmd(hearing) as runtime:
        assert np.array_equal(runtime.load(tmp_path / "a.wav").samples, samples)
        assert runtime.load(tmp_path / "b.wav").seconds == pytest.approx(1, abs=1e-3)


def test_a_stream_gives_the_encoders_rows(hearing, monkeypatch):
    """Gemma 4's encoder runs both ways. Its stream puts the markers' embeddings, all zero here, around the rows."""
    with Mtmd(hearing) as runtime:
        whole = runtime.encode(audio(2)).rows
    monkeypatch.setattr(graph_class("gemma4a", "audio"), "streams", True)
    monkeypatch.setattr(graph_class("gemma4a", "audio"), "stream_delay", 6)
    with Mtmd(hearing) as runtime:
        streamed = runtime.encode(audio(2))
        assert runtime.layout(audio(2)) == streamed.layout == (len(whole) + 2,)
    assert not streamed.rows[[0, -1]].any()
    assert error(streamed.rows[1:-1], whole) < 1e-3


def test_token_limits_reach_the_runtime(tmp_path):
    file, counts = Workbench(QWEN[0], tmp_path).file(), []
    for limits in ((4, 4), (25, 25)):
        with Mtmd(file, image_tokens=limits) as runtime:
            counts.append(runtime.count(image(112, 112)))
    assert counts == [4, 25]


def test_verify_names_the_runtime_that_a_build_needs(intern, b9222, cli, tmp_path):
    plain = vlmconv.convert(intern.source, tmp_path / "plain.gguf", runtime="plain", accept="all").path
    outcome = cli("verify", plain, "--source", intern.source, "--llama-cpp", b9222)
    assert outcome.status == 1
    assert "needs a file converted with --runtime current: with this one the error is 0." in outcome.out
    assert "wrong for this build of llama.cpp" in outcome.out.splitlines()[-1]
    assert vlmconv.verify(intern.file("f16"), intern.source, llama_cpp=b9222).passed
