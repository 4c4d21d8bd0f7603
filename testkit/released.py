"""Files as version 0.1 wrote them, for the families whose default file has changed since."""

import hashlib

import vlmconv
from testkit.harness import edited


def released_file(bench, digest, folder):
    """That of a case with --runtime plain, which has the old tensors. `digest` is the one recorded then, for f16."""
    file = edited(bench.file("f16"), folder / "released.gguf", lambda keys, _: keys.pop("vlmconv.accepted", None))
    assert hashlib.sha256(file.read_bytes()).hexdigest()[:32] == digest
    return file


def assert_read_alike(old, new, folder, **media):
    """`inspect`, `tokens` and `quantize` take a released file and today's."""
    counts = []
    for name, file in {"old": old, "new": new}.items():
        small = vlmconv.quantize(file, folder / f"{name}-q8_0.gguf", outtype="q8_0").path
        assert not vlmconv.inspect(file).faults and not vlmconv.inspect(small).faults
        (cost,) = vlmconv.tokens(small, **media).inputs
        counts.append((cost.tokens, cost.training_tokens))
    assert counts[0] == counts[1]
