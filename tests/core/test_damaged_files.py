import tracemalloc
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vlmconv
from testkit.support import edited
from vlmconv.mmproj.metadata import Kind, Value, boolean, string, u32
from vlmconv.mmproj.reader import read_gguf
from vlmconv.projectors.graphs import graph_class
from vlmconv.projectors.graphs.base import GRAPHS
from vlmconv.projectors.graphs.header import full_key

NUMBERS = [0, 1, 2, 3, 7, 9, 255, 4096, 2**31 - 1, 2**32 - 1]


def use(path, mmproj):
    """Every reading command either works or raises one of our errors."""
    for command in (
        lambda: vlmconv.inspect(path),
        lambda: vlmconv.inspect(mmproj, text_model=path),
        lambda: vlmconv.diff(path, mmproj),
        lambda: vlmconv.tokens(path, image="333x500", video="64x48:3"),
        lambda: vlmconv.tokens(path, audio=31),
    ):
        with suppress(vlmconv.VlmconvError):
            command()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"\x89PNG\r\n" + bytes(100), "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"GGUF\x03\0\0\0" + b"\xff" * 16, "it claims"),
        (b"GGUF\0\0\0\x03" + bytes(16), "little-endian"),
        (b"GGUF\x03\0\0\0" + bytes(16), "not an mmproj"),
        (500, "header is truncated"),
        (-1000, "it is truncated"),
    ],
)
def test_foreign_and_truncated_files(cli, tiny, mmproj, tmp_path, content, message):
    path = tmp_path / "file.gguf"
    path.write_bytes(mmproj.read_bytes()[:content] if isinstance(content, int) else content)
    for arguments in (("inspect", path), ("diff", mmproj, path), ("verify", path, "--source", tiny.save())):
        outcome = cli(*arguments)
        assert outcome.status == (1 if (content, arguments[0]) == (-1000, "inspect") else 2)
        assert message in outcome.out + outcome.err


@settings(max_examples=150)
@given(st.data())
def test_mutated_headers(mmproj, data):
    content = bytearray(mmproj.read_bytes())
    header = min(tensor.offset for tensor in read_gguf(mmproj).tensors.values())
    for _ in range(data.draw(st.integers(1, 3))):
        size = data.draw(st.sampled_from([1, 4, 8]))
        value = data.draw(st.sampled_from([*NUMBERS, 2**40, 2**63, 2**64 - 1])) % 256**size
        at = data.draw(st.integers(0, header))
        content[at : at + size] = value.to_bytes(size, "little")
    path = mmproj.with_name("mutated.gguf")
    path.write_bytes(content)
    tracemalloc.start()
    try:
        use(path, mmproj)
        assert tracemalloc.get_traced_memory()[1] < 50e6
    finally:
        tracemalloc.stop()


@settings(max_examples=300)
@given(st.data())
def test_any_graph_with_any_key_values(mmproj, data):
    graph_class("", "")
    projector, modality = data.draw(st.sampled_from(sorted(GRAPHS)))
    graph = GRAPHS[projector, modality]
    stored = read_gguf(mmproj).metadata
    keys = {key.replace(".vision.", f".{modality}."): value for key, value in stored.items()}
    keys |= {"clip.has_vision_encoder": None, f"clip.has_{modality}_encoder": boolean(True)}
    keys |= {"clip.projector_type": string(projector), "clip.audio.num_mel_bins": u32(80)}
    for key, type_name in {**graph.required_keys, **graph.optional_keys}.items():
        kind = Kind[type_name.removesuffix("[]")]
        item = st.just("x") if kind is Kind.STRING else st.sampled_from([2, 2, 2, 4, *NUMBERS[:-1]])
        drawn = data.draw(st.lists(item, max_size=4).map(tuple) if type_name.endswith("[]") else item)
        keys[full_key(modality, key)] = Value(kind, drawn)
    counts = sorted(key for key, value in keys.items() if value and value.type_name == "UINT32")
    keys[data.draw(st.sampled_from(counts))] = u32(data.draw(st.sampled_from(NUMBERS)))
    path = edited(mmproj, mmproj.with_name("rekeyed.gguf"), keys)
    use(path, mmproj)
    result = vlmconv.inspect(path)
    assert result.ok != bool(result.faults) and (result.faults or result.encoders)
    assert all(encoder.projector == projector for encoder in result.encoders)
