import pytest

import vlmconv
from tests.locking.conftest import MANIFEST


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MANIFEST + 'tensor_types = ["a=f16"]', "Did you mean 'tensor_type'?"),
        (MANIFEST.replace("targets", "target"), "Did you mean 'targets'?"),
        (MANIFEST + "threads = true", "must be a whole number"),
        (MANIFEST + 'runtime = "newest"', "choose from current"),
        (MANIFEST.replace("q8_0", "q9"), "q9"),
        (MANIFEST + 'policy.outtype = "f16"', "both in its policy and beside it"),
        (MANIFEST + 'calibrate = "tiny"', "--save-calibration"),
        (MANIFEST + MANIFEST.replace("tower", "other"), "the same outfile"),
        ("[targets.a]\n", "has no source"),
        ("[targets]\na = 1", "must be a table"),
        ("", "names no target"),
        ("[targets", "not valid TOML"),
    ],
)
def test_a_bad_manifest(cli, manifest, text, message):
    manifest.write_text(text)
    outcome = cli("lock")
    assert outcome.status == 2 and message in outcome.err and not manifest.with_suffix(".lock").exists()


def test_absent_manifest_and_target(cli, manifest):
    assert "Did you mean 'tower'?" in cli("check", "towr").err
    manifest.unlink()
    assert "there is no vlmconv.toml" in cli("check").err


def test_every_kind_of_option_gives_the_bytes_of_convert(cli, manifest, tiny, tmp_path):
    manifest.write_text(
        MANIFEST + 'model-name = "It\'s \\"β\\""\nset.vision_config.layer_norm_eps = 1e-3\n'
        'metadata = { general.author = "A" }\n[targets.tower.policy]\ntensor_type = { \'attn_q\\.weight\' = "f32" }\n'
    )
    assert cli("lock").status == cli("check").status == cli("build").status == 0
    options = {"model_name": 'It\'s "β"', "metadata": {"general.author": "A"}, "tensor_type": r"attn_q\.weight=f32"}
    direct = vlmconv.convert(tiny.folder, "a.gguf", outtype="q8_0", set="vision_config.layer_norm_eps=1e-3", **options)
    assert direct.path.read_bytes() == (tmp_path / "out/mmproj.gguf").read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(cli, manifest, locked, encoding):
    for path in (manifest, locked):
        path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert cli("check").status == 0


@pytest.mark.parametrize("command", ["lock", "check", "build"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text.replace("version = 1", "version = 2"), "Upgrade vlmconv"),
        (lambda text: text.replace("\nsize", "\n<<<<<<< HEAD\nsize"), "merge conflict markers at line"),
        (lambda text: text[:-30], "not valid TOML"),
        (lambda text: text[: text.index("[targets.tower.tensors]")], "no valid 'tensors'"),
        (lambda text: text.replace('sha256 = "', 'sha256 = "x'), "no valid 'sha256'"),
        (lambda text: "", "no format version"),
    ],
)
def test_a_damaged_lock(cli, locked, command, damage, message):
    damaged = damage(locked.read_text())
    locked.write_text(damaged)
    outcome = cli(command)
    assert outcome.status == 2 and message in outcome.err and locked.read_text() == damaged
