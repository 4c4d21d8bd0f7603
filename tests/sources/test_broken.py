"""Damaged, wrong and oversized input ends in a SourceError that names the file and the tensor or key."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from tests.sources.kit import INDEX, assert_tower, raw_safetensors, review, save, save_sharded, weights, write_json
from vlmconv.core.errors import SourceError, UsageError
from vlmconv.sources import limits, open_checkpoint
from vlmconv.sources.files import Folder
from vlmconv.sources.header import SafetensorsHeader
from vlmconv.sources.jsonfile import parse_object

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 513028808\n"
DAMAGE = {
    "is missing": lambda file: file.unlink(),
    "Git LFS pointer": lambda file: file.write_bytes(POINTER),
    "it has 0 bytes": lambda file: file.write_bytes(b""),
    "ends within its header": lambda file: os.truncate(file, 40),
    "tensor '.*' runs past the end of the file, which lacks 3 bytes": lambda f: os.truncate(f, f.stat().st_size - 3),
    "not a safetensors file.*DOCTYPE": lambda file: file.write_bytes(b"<!DOCTYPE html><html></html>"),
    "is a GGUF file": lambda file: file.write_bytes(b"GGUF" + bytes(60)),
    "link to a missing file": lambda file: (file.unlink(), file.symlink_to("gone")),
    "not a regular file": lambda file: (file.unlink(), os.mkfifo(file)),
}


def entry(start, stop, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [stop - start] if shape is None else shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_shard_matters_only_if_it_holds_the_tower(tmp_path, message):
    save_sharded(tmp_path)
    DAMAGE[message](tmp_path / "model-00003-of-00003.safetensors")
    assert_tower(open_checkpoint(tmp_path))
    DAMAGE[message](tmp_path / "model-00002-of-00003.safetensors")
    with pytest.raises(SourceError, match=f"model-00002-of-00003.safetensors.*{message}"):
        assert_tower(open_checkpoint(tmp_path))


def test_a_missing_shard_without_an_index(tmp_path):
    (save_sharded(tmp_path) / INDEX).unlink()
    (tmp_path / "model-00002-of-00003.safetensors").unlink()
    with pytest.raises(SourceError, match=r"model-00002-of-00003.safetensors is missing"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": entry(0, 8), "b": entry(4, 12)}, "'a' and 'b' overlap"),
        ({"a": entry(0, 17)}, "'a' runs past the end"),
        ({"a": entry(8, 4, [4])}, "'a' has the offsets"),
        ({"a": entry(-4, 4)}, "'a' has the offsets"),
        ({"a": entry(0, 8, [3], "F32")}, r"'a' has 8 bytes, which does not fit F32 \[3\]"),
        ({"a": entry(0, 1, [True])}, "'a' has the shape"),
        ({"a": entry(0, 1, [1] * 9)}, "up to 8 sizes"),
        ({"a": entry(0, 0, [0, 1 << 61, 1 << 61])}, "'a' has the shape"),
        ({"a\x1b[2J": []}, r"'a\\x1b\[2J' is described"),
        (b'{"a": 1, "a": 2}', "'a' stands twice"),
        (b'{"a": ', "not valid JSON"),
    ],
)
def test_a_damaged_header(tmp_path, header, message):
    (tmp_path / "model.safetensors").write_bytes(raw_safetensors(header, bytes(16)))
    with pytest.raises(SourceError, match=f"model.safetensors.*{message}"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("shard", ["../x.safetensors", "a/../../x", "/x.safetensors", "..\\x", "C:x", "", "a\0b"])
def test_a_shard_name_that_leaves_the_folder(tmp_path, shard):
    write_json(tmp_path / INDEX, {"weight_map": {"visual.w": shard}})
    with pytest.raises(SourceError, match=f"{INDEX} names the shard .* not a file inside the folder"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b'{\n"a": 1,,}', "line 2, column 8"),
        (b"[1]", "must hold a JSON object"),
        (b'{"a": "\xe9"}', "Save it as UTF-8"),
        (POINTER, "git lfs pull"),
        (b'{"a":' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"a":' * 65 + b"1" + b"}" * 65, "more than 64 levels"),
        (b"[" * 100_000, "more than 64 levels"),
    ],
    ids=range(8),
)
def test_a_damaged_config(tmp_path, content, message):
    (save(tmp_path) / "config.json").write_bytes(content)
    with pytest.raises(SourceError, match=f"config.json.*{message}"):
        open_checkpoint(tmp_path).config()


def test_nesting_up_to_the_limit_is_read():
    assert parse_object(b'{"a":' * limits.NESTING + b"1" + b"}" * limits.NESTING, "x", limits.CONFIG)


def test_sources_that_are_no_checkpoint(tmp_path):
    def refused(source, message):
        with pytest.raises(SourceError, match=message):
            open_checkpoint(source).config()

    refused(tmp_path / "gone", "neither a folder that exists nor a hub id")
    refused("", "neither a folder")
    refused("out/model.gguf", "neither a folder")
    refused(tmp_path, "has no weights")
    save(tmp_path / "checkpoint-10")
    save(tmp_path / "checkpoint-9")
    refused(tmp_path, "Name one of the folders in it: checkpoint-9, checkpoint-10")
    (tmp_path / "text.gguf").write_bytes(b"GGUF" + bytes(20))
    refused(tmp_path, r"only GGUF files \(text.gguf\)")
    refused(tmp_path / "text.gguf", "is a GGUF file.*vlmconv quantize")
    (tmp_path / "notes.txt").touch()
    refused(tmp_path / "notes.txt", "not a file of a checkpoint")
    with pytest.raises(UsageError, match="--revision applies to a hub id"):
        open_checkpoint(tmp_path, revision="main")


def test_a_file_that_is_saved_again_mid_run(tmp_path):
    tensor = open_checkpoint(save(tmp_path)).tensors["projector.weight"]
    save(tmp_path, weights(1))
    os.utime(tmp_path / "model.safetensors", (0, 0))
    with pytest.raises(SourceError, match="changed while it was being read"):
        tensor.numpy()


UNDER_A_CAP = """
import resource, sys
from vlmconv.core.errors import SourceError
from vlmconv.sources import open_checkpoint
mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + (150 << 20),) * 2)
for folder in sys.argv[1:]:
    try:
        checkpoint = open_checkpoint(folder)
        checkpoint.config(), checkpoint.tensors
        print("accepted")
    except SourceError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc and RLIMIT_AS")
def test_input_beyond_the_limits_is_refused_under_a_memory_cap(tmp_path):
    many = ",".join(f'"{number}":"a"' for number in range(limits.TENSORS + 1)).encode()
    cases = [  # A file, its start, its length if that is more, and the message.
        ("config.json", b"{", 1 << 32, "the limit is 16 MiB"),
        ("config.json", b'{"a":[' + b"{}," * 5_000_000 + b"{}]}", 0, "more than 1,000,000 values"),
        (INDEX, b"{", 1 << 32, "the limit is 64 MiB"),
        (INDEX, b'{"weight_map":{' + many + b"}}", 0, "the limit is 500,000"),
        ("model.safetensors", (1 << 31).to_bytes(8, "little") + b"{", 1 << 32, "the limit is 64 MiB"),
        ("model.safetensors", raw_safetensors(b'{"a":[' + b"[]," * 5_000_000 + b"[]]}"), 0, "4,000,000 values"),
        ("model.safetensors", raw_safetensors({"a." * 600: entry(0, 0)}), 0, "over 1024 characters"),
    ]
    folders = [save(tmp_path / str(number)) for number in range(len(cases))]
    for folder, (file, start, length, _) in zip(folders, cases, strict=True):
        (folder / file).write_bytes(start)
        os.truncate(folder / file, length or len(start))
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *folders], capture_output=True, text=True, check=True)
    for line, (*_, message) in zip(done.stdout.splitlines(), cases, strict=True):
        assert message in line


def test_a_huge_index_opens_only_the_shards_asked_for(tmp_path):
    save_sharded(tmp_path)
    index = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    text = {f"model.layers.1.experts.{number}.weight": "model-00003-of-00003.safetensors" for number in range(200_000)}
    write_json(tmp_path / INDEX, {"weight_map": index | text})
    checkpoint = open_checkpoint(tmp_path)
    assert_tower(checkpoint)
    assert len(checkpoint.tensors) == 200_006
    assert tmp_path / "model-00003-of-00003.safetensors" not in checkpoint.local_inputs()


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=5), inner, max_size=3),
    max_leaves=6,
)
SMALL = st.lists(st.integers(-1, 20), max_size=3)
ENTRIES = st.fixed_dictionaries(
    {"dtype": st.sampled_from(["F32", "F16", "U8", "F4"]) | JSON, "shape": SMALL | JSON, "data_offsets": SMALL | JSON}
)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("property")


def read_all_or_refuse(folder):
    try:
        for tensor in open_checkpoint(folder).tensors.values():
            assert tensor.numpy().shape == tensor.shape
    except SourceError as error:
        assert str(folder) in str(error)
        assert str(error).isprintable()


@given(st.dictionaries(st.text(max_size=4), ENTRIES | JSON, max_size=3))
def test_any_header_is_read_or_refused(scratch, header):
    (scratch / "model.safetensors").write_bytes(raw_safetensors(header, bytes(16)))
    read_all_or_refuse(scratch)


@given(st.dictionaries(st.integers(0, 450), st.sampled_from(b'0123456789-e.,:"[]{}\0\xff'), max_size=3))
def test_any_changed_byte_is_read_or_refused(scratch, changes):
    file = save(scratch, config=None) / "model.safetensors"
    content = bytearray(file.read_bytes())
    for position, value in changes.items():
        content[position] = value
    file.write_bytes(content)
    read_all_or_refuse(scratch)


@given(
    st.dictionaries(
        st.text(min_size=1, max_size=6),
        st.tuples(st.sampled_from(["<f2", "<f4", "<f8", "<i8", "u1"]), st.lists(st.integers(0, 4), max_size=4)),
        max_size=4,
    )
)
def test_whatever_safetensors_writes_is_read_back(scratch, layout):
    random = np.random.default_rng(0)
    tensors = {name: np.array(random.uniform(0, 99, shape), dtype) for name, (dtype, shape) in layout.items()}
    save_file(tensors, scratch / "model.safetensors")
    header = SafetensorsHeader(Folder(scratch), "model.safetensors")
    assert header.keys() == tensors.keys()
    for name, tensor in header.items():
        np.testing.assert_array_equal(tensor.read(0, tensor.size).reshape(tensor.shape), tensors[name], strict=True)


@given(st.dictionaries(st.text(max_size=5), JSON), st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le"]))
def test_any_config_is_read_back(data, encoding):
    assert parse_object(json.dumps(data, ensure_ascii=False).encode(encoding), "x", limits.CONFIG) == data


KEYS = ["weight_map", "quantization_config", "quantization", "vision_config", "text_config", "image_processor", "model"]
KEYS += ["size", "added_tokens_decoder", "added_tokens", "vocab", "special_tokens", "hidden_size"]
FILES = [INDEX, "config.json", "processor_config.json", "preprocessor_config.json", "adapter_config.json"]
FILES += ["tokenizer_config.json", "tokenizer.json", "tekken.json"]


@given(st.sampled_from(FILES), st.binary(max_size=12) | st.dictionaries(st.sampled_from(KEYS), JSON, max_size=5))
def test_any_document_is_read_or_refused(tmp_path_factory, file, content):
    folder = save(tmp_path_factory.mktemp("document"))
    (folder / file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    try:
        checkpoint = open_checkpoint(folder, base=save(folder / "base"), settings={"size.height": 1})
        assert checkpoint.config().data["size"]["height"] == checkpoint.processor("image").data["size"]["height"] == 1
        assert checkpoint.token_id("[unheard of]") is None
        review(checkpoint)
    except SourceError as error:
        assert str(folder) in str(error)
