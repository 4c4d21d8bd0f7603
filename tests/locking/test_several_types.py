"""A target whose `outtype` is a list."""

import pytest

import vlmconv


def manifest(tiny, *lines):
    path = tiny.save().parent / "vlmconv.toml"
    path.write_text("\n".join(["[targets.tower]", 'source = "tiny"', *lines]))
    return path


def statuses(result):
    return {target.name: target.status for target in result.targets}


def test_each_type_is_locked_built_and_checked(tiny, tmp_path):
    path = manifest(tiny, 'outtype = ["f16", "Q8_0"]', 'depfile = "{ftype}.d"')
    assert statuses(vlmconv.lock(path)) == {"tower.f16": "locked", "tower.q8_0": "locked"}
    assert statuses(vlmconv.build(path, targets="tower.q8_0")) == {"tower.q8_0": "built"}
    assert statuses(vlmconv.build(path, targets="tower")) == {"tower.f16": "built", "tower.q8_0": "skipped"}
    for type_ in ("f16", "q8_0"):
        alone = vlmconv.convert(tiny.folder, tmp_path / "alone.gguf", outtype=type_).path
        assert (tmp_path / f"mmproj-tower-{type_}.gguf").read_bytes() == alone.read_bytes()
        assert f"mmproj-tower-{type_}.gguf:" in (tmp_path / f"{type_}.d").read_text()
    manifest(tiny, 'policy.outtype = ["f16", "bf16"]')
    assert statuses(vlmconv.check(path)) == {"tower.bf16": "drift", "tower.f16": "ok", "tower.q8_0": "drift"}


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (["outtype = []"], "a type or a list"),
        (['outtype = ["f16", "q9"]'], "unknown outtype"),
        (['outtype = ["f16", "q8_0"]', 'outfile = "one.gguf"'], "same outfile"),
        (['outtype = ["f16", "q8_0"]', 'depfile = "one.d"'], "own depfile"),
        (['outtype = ["f16"]', '[targets."tower.f16"]', 'source = "tiny"'], "rename it"),
    ],
)
def test_types_that_cannot_be_told_apart_are_refused(tiny, lines, cause):
    with pytest.raises(vlmconv.LockError, match=cause):
        vlmconv.lock(manifest(tiny, *lines))
