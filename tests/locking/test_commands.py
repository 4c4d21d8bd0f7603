import hashlib
import os
import shutil
import tomllib
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest

import vlmconv
from testkit.support import BLOCK, process
from tests.locking.conftest import MANIFEST
from vlmconv.families.internvl.convert import InternVL
from vlmconv.locking.lockfile import read_lock, update_lock


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def drift(cli, command="check", *flags):
    outcome = cli(command, *flags, "--json")
    assert outcome.status == 1
    return outcome.json["targets"][0]


def test_the_lock_holds_the_digests_of_the_file(cli, locked, tiny, tmp_path):
    assert not (tmp_path / "out").exists()
    record = tomllib.loads(locked.read_text())["targets"]["tower"]
    path = vlmconv.convert(tiny.folder, "a.gguf", outtype="q8_0").path
    assert record["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    digests = {t.name: hashlib.sha256(t.data.tobytes()).hexdigest() for t in gguf.GGUFReader(path).tensors}
    assert {name: line.split()[-1] for name, line in record["tensors"].items()} == digests
    assert record["metadata"]["clip.vision.block_count"] == "UINT32 2"


def test_the_lock_is_the_same_anywhere(locked, tmp_path_factory, tmp_path):
    other = shutil.copytree(tmp_path, tmp_path_factory.mktemp("other") / "copy")
    (other / "vlmconv.lock").unlink()
    vlmconv.lock(other, threads=1)
    assert (other / "vlmconv.lock").read_bytes() == locked.read_bytes()


def test_an_absolute_path_stays_out_of_the_lock(cli, manifest, tiny, tmp_path):
    manifest.write_text(f'[targets.a]\nsource = "{tiny.folder}"\n')
    assert cli("lock").status == cli("check").status == 0
    assert str(tmp_path) not in manifest.with_suffix(".lock").read_text()


def test_a_clean_check_and_a_second_lock_write_nothing(cli, locked, tmp_path):
    before = snapshot(tmp_path)
    assert cli("check").status == 0 and "unchanged" in cli("lock").out
    assert snapshot(tmp_path) == before


def test_a_changed_weight_with_its_old_time(cli, locked, tiny):
    weights = tiny.folder / "model.safetensors"
    before = weights.stat()
    tiny.tensors[f"{BLOCK}.attn.qkv.weight"][70, 0] += 1
    tiny.save()
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    found = drift(cli)
    assert (found["causes"], found["tensors"], found["keys"]) == (["weights"], ["v.blk.1.attn_k.weight"], [])
    out = cli("check", "--quiet").out
    assert "likely cause: weights" in out and "v.blk.1.attn_k.weight" in out and "`vlmconv lock tower`" in out
    assert cli("lock").status == cli("check").status == 0


def test_a_changed_config(cli, locked, tiny):
    tiny.tower["layer_norm_eps"] = 1e-5
    tiny.save()
    found = drift(cli)
    assert (found["causes"], found["keys"]) == (["config"], ["clip.vision.attention.layer_norm_epsilon"])
    assert "setting vision_config.layer_norm_eps was 1e-06, is 1e-05" in found["details"]


@pytest.mark.parametrize("text", [MANIFEST.replace("q8_0", "f16"), MANIFEST + 'runtime = "plain"\n'])
def test_a_changed_option(cli, locked, manifest, text):
    manifest.write_text(text)
    found = drift(cli)
    assert found["causes"] == ["options"] and found["tensors"]


def test_a_changed_converter(cli, locked, monkeypatch):
    usual = InternVL.rewrite

    def rewrite(self, tensors, metadata, hparams):
        usual(self, tensors, metadata, hparams)
        tensors["v.class_embd"] = tensors["v.class_embd"].scale(2)

    monkeypatch.setattr(InternVL, "rewrite", rewrite)
    found = drift(cli)
    assert (found["causes"], found["tensors"]) == (["converter"], ["v.class_embd"])


def test_changes_without_effect_are_no_drift(cli, locked, manifest, tiny):
    tiny.config["_name_or_path"] = "elsewhere"
    tiny.save()
    manifest.write_text('[targets.tower]\nsource = "./tiny/"\nruntime = "current"\npolicy.outtype = "q8_0"\n')
    assert cli("check").status == 0


def test_targets_that_only_one_file_knows(cli, locked, manifest):
    manifest.write_text(MANIFEST.replace("tower", "other"))
    assert [(t["name"], t["status"]) for t in cli("check", "--json").json["targets"]] == [
        ("other", "drift"),
        ("tower", "drift"),
    ]
    assert cli("lock").status == cli("check").status == 0


def test_build_writes_skips_and_repairs(cli, locked, tmp_path):
    output = tmp_path / "out/mmproj.gguf"
    assert "built" in cli("build").out
    right, before = output.read_bytes(), snapshot(tmp_path)
    assert "skipped" in cli("build").out and snapshot(tmp_path) == before
    output.write_bytes(right[:-1] + bytes([right[-1] ^ 1]))
    found = drift(cli)
    assert (found["causes"], found["tensors"]) == (["output"], ["v.position_embd.weight"])
    assert found["fix"] == "run `vlmconv build tower --force`"
    assert cli("build").status == 2 and output.read_bytes() != right
    assert cli("build", "--force").status == 0 and output.read_bytes() == right


def test_build_installs_nothing_that_disagrees(cli, locked, tiny, tmp_path, mmproj):
    (tmp_path / "out").mkdir()
    shutil.copy(mmproj, tmp_path / "out/mmproj.gguf")
    tiny.tensors["mlp1.0.bias"][0] += 1
    tiny.save()
    assert drift(cli, "build", "--force")["causes"] == ["weights"]
    assert [path.read_bytes() for path in (tmp_path / "out").iterdir()] == [mmproj.read_bytes()]


def test_build_needs_a_lock_and_spares_other_files(cli, manifest, tmp_path):
    assert "vlmconv lock" in drift(cli, "build")["fix"]
    cli("lock")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/mmproj.gguf").write_text("notes")
    assert cli("build").status == 2 and (tmp_path / "out/mmproj.gguf").read_text() == "notes"
    assert cli("build", "--force").status == 0


def test_two_targets_that_come_out_as_one_file(cli, manifest, tiny):
    table = '[targets.{}]\nsource = "tiny"\noutfile = "m-{{ftype}}.gguf"\n'
    manifest.write_text(table.format("a") + table.format("b") + 'outtype = "bf16"\n')
    outcome = cli("lock")
    assert outcome.status == 2 and "same outfile" in outcome.err and not manifest.with_suffix(".lock").exists()


def test_the_lock_is_on_the_disk_before_it_takes_its_name(cli, manifest, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append((os.fstat(file).st_size, lock.exists())))
    lock = manifest.with_suffix(".lock")
    assert cli("lock").status == 0 and synced == [(lock.stat().st_size, False)]


def test_one_failure_does_not_stop_the_others(cli, manifest, tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "gone")
    manifest.write_text('[targets.a]\nsource = "gone"\n[targets.b]\nsource = "tiny"\ndepfile = "b.d"\n' + MANIFEST)
    cli("lock")
    shutil.rmtree(tmp_path / "gone")
    assert [target.status for target in vlmconv.build(targets="tower").targets] == ["built"]
    outcome = cli("build", "--json")
    assert outcome.status == 2 and "error: a: " in outcome.err
    assert [target["status"] for target in outcome.json["targets"]] == ["failed", "built", "skipped"]
    assert (tmp_path / "mmproj-b-bf16.gguf").exists() and "model.safetensors" in (tmp_path / "b.d").read_text()
    before = manifest.with_suffix(".lock").read_bytes()
    assert cli("lock").status == 2 and manifest.with_suffix(".lock").read_bytes() == before


def test_builds_at_once(cli, locked, tmp_path):
    with ThreadPoolExecutor(3) as pool:
        outcomes = list(pool.map(lambda _: process("-m", "vlmconv", "build", cwd=tmp_path), range(3)))
    assert [outcome.status for outcome in outcomes] == [0, 0, 0]
    assert os.listdir(tmp_path / "out") == ["mmproj.gguf"] and cli("check").status == 0


def test_a_lock_keeps_what_another_wrote_meanwhile(cli, manifest):
    manifest.write_text(MANIFEST + '[targets.other]\nsource = "tiny"\n')
    vlmconv.lock(targets="tower", progress=lambda _: vlmconv.lock(targets="other"))
    assert cli("check").status == 0


def test_locks_that_are_written_at_once(locked, tmp_path):
    [record] = read_lock(locked).values()
    (tmp_path / ".vlmconv.lock.busy").touch()  # As a killed run leaves it.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda number: update_lock(locked, {f"t{number}": record}, ()), range(16)))
    assert len(read_lock(locked)) == 17 and not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("source", ["tiny", "models/tiny"])
def test_absent_weights_can_be_passed_over(cli, manifest, tiny, tmp_path, source):
    os.renames(tiny.folder, tmp_path / source)
    manifest.write_text(MANIFEST.replace("tiny", source))
    assert cli("lock").status == 0 and "not checked" not in cli("check", "--skip-absent").out
    (tmp_path / source / "model.safetensors").write_text("damaged")
    assert cli("check", "--skip-absent").status == 2
    (tmp_path / source / "model.safetensors").unlink()
    assert cli("check").status == 2
    for _ in ("the weights", "the whole folder"):
        outcome = cli("check", "--skip-absent")
        assert outcome.status == 0 and f"no weights in {source}" in outcome.out
        shutil.rmtree(tmp_path / source, ignore_errors=True)
    manifest.write_text(manifest.read_text().replace("q8_0", "f32"))
    assert cli("check", "--skip-absent").status == 1


def test_paths_are_relative_to_the_manifest(cli, locked, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tiny.folder)
    assert cli("build").status == 0 and (tmp_path / "out/mmproj.gguf").exists()
    monkeypatch.chdir(tmp_path.parent)
    assert cli("check", "--manifest", tmp_path).status == 0


def test_the_lock_names_no_path_and_still_notices_another(cli, manifest, tiny, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "clients/acme")
    manifest.write_text(MANIFEST.replace('"tiny"', '"clients/acme"'))
    assert cli("lock").status == cli("check").status == 0 and "acme" not in manifest.with_suffix(".lock").read_text()
    manifest.write_text(MANIFEST)
    assert drift(cli)["causes"] == ["options"]


def test_build_replaces_its_own_targets_file_and_no_other(cli, locked, manifest, tiny, tmp_path):
    assert cli("build").status == 0
    output = tmp_path / "out/mmproj.gguf"
    first = output.read_bytes()
    tiny.tensors["mlp1.0.bias"][0] += 1
    shutil.copytree(tiny.save(), tmp_path / "tuned")
    (other := tmp_path / "other.toml").write_text(MANIFEST.replace("tower", "second").replace("tiny", "tuned"))
    assert cli("lock", "--manifest", other).status == 0
    outcome = cli("build", "--manifest", other)
    assert outcome.status == 2 and "--force" in outcome.err and output.read_bytes() == first
    manifest.write_text(MANIFEST.replace("tiny", "tuned"))
    assert cli("lock").status == cli("build").status == 0 and output.read_bytes() != first
