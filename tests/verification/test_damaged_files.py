from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from testkit.harness import edited
from vlmconv import RunError, VlmconvError
from vlmconv.mmproj.metadata import u32
from vlmconv.mmproj.reader import read_mmproj


@settings(max_examples=60)
@given(st.randoms(use_true_random=False))
def test_a_mutated_header_gives_a_verdict_or_a_clear_error(smol, random):
    data, damaged = bytearray(smol.file("f16").read_bytes()), smol.folder / "damaged.gguf"
    keys_end, header_end = (
        data.index(b"mm.model.fc"),
        min(t.offset for t in read_mmproj(smol.file("f16")).tensors.values()),
    )
    data[random.randrange(random.choice([keys_end, header_end]))] ^= random.randrange(1, 256)
    damaged.write_bytes(data)
    with suppress(VlmconvError):
        for check in smol.checks(damaged):
            assert check.passed == (check.diagnosis is None) == (check.status == "pass")


def test_a_file_that_asks_for_countless_tiles_is_not_run(smol, tmp_path):
    size = {"clip.vision.preproc_image_size": u32(2400)}
    with pytest.raises(RunError, match="far too large"):
        smol.checks(edited(smol.file(), tmp_path / "f.gguf", lambda keys, _: keys.update(size)))
