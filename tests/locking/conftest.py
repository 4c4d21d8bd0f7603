import pytest

MANIFEST = '[targets.tower]\nsource = "tiny"\nouttype = "q8_0"\noutfile = "out/mmproj.gguf"\n'


@pytest.fixture
def manifest(tiny, tmp_path):
    tiny.save()
    path = tmp_path / "vlmconv.toml"
    path.write_text(MANIFEST)
    return path


@pytest.fixture
def locked(manifest, cli):
    assert cli("lock").status == 0
    return manifest.with_suffix(".lock")
