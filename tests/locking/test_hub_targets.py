import shutil

import pytest

import vlmconv
from tests.sources.conftest import hub  # noqa: F401

REPOSITORY = "someone/tower"


@pytest.fixture
def server(request, cli, manifest, tiny):
    """A hub that holds the tiny checkpoint, and a manifest that is locked to it."""
    server = request.getfixturevalue("hub")
    server.first = server.publish(REPOSITORY, tiny.folder)
    manifest.write_text(f'[targets.tower]\nsource = "{REPOSITORY}"\nouttype = "f16"\noutfile = "out.gguf"\n')
    assert cli("lock").status == 0
    return server


def move_branch(server, tiny):
    tiny.tensors["mlp1.0.bias"][0] += 1
    return server.publish(REPOSITORY, tiny.save())


def test_a_pin_holds_until_upgraded(cli, server, tiny, tmp_path, mmproj):
    second = move_branch(server, tiny)
    assert cli("lock").status == cli("check", "--full").status == cli("build").status == 0
    assert server.first in (tmp_path / "vlmconv.lock").read_text()
    assert (tmp_path / "out.gguf").read_bytes() == mmproj.read_bytes()
    assert cli("lock", "--upgrade").status == 0 and second in (tmp_path / "vlmconv.lock").read_text()
    assert cli("check", "--json").json["targets"][0]["tensors"] == ["mm.model.mlp.0.bias"]


def test_another_revision_drops_the_pin(cli, server, tiny, manifest):
    second = move_branch(server, tiny)
    manifest.write_text(manifest.read_text() + f'revision = "{second}"\n')
    assert cli("check").status == 1
    assert cli("lock").status == 0 and server.first not in manifest.with_suffix(".lock").read_text()


def test_so_does_another_revision_in_a_pasted_address(cli, server, tiny, manifest):
    second = move_branch(server, tiny)
    manifest.write_text(manifest.read_text().replace(REPOSITORY, f"https://huggingface.co/{REPOSITORY}/tree/{second}"))
    assert cli("lock").status == 0 and server.first not in manifest.with_suffix(".lock").read_text()


def test_check_stays_offline_and_says_so(cli, server, manifest):
    server.requests.clear()
    outcome = cli("check")
    assert outcome.status == 0 and "not checked" in outcome.out and "--full" in outcome.out
    manifest.write_text(manifest.read_text().replace("f16", "q8_0"))
    assert vlmconv.check().targets[0].causes == ("options",)
    assert server.requests == []


def test_local_parts_of_a_hub_target_are_checked_offline(cli, server, tiny, manifest, tmp_path):
    shutil.copytree(tiny.folder, tmp_path / "tuned", ignore=shutil.ignore_patterns("pre*"))
    manifest.write_text(f'[targets.tower]\nsource = "tuned"\nbase = "{REPOSITORY}"\n')
    assert cli("lock").status == cli("check").status == 0
    move_branch(server, tiny)
    shutil.copy(tiny.folder / "model.safetensors", tmp_path / "tuned")
    server.requests.clear()
    assert vlmconv.check().targets[0].causes == ("weights",) and server.requests == []
    (tmp_path / "tuned/model.safetensors").unlink()
    assert not vlmconv.check().ok and vlmconv.check(skip_absent=True).ok


@pytest.mark.parametrize("endings", [(b"\n", b"\r\n"), (b"\r\n", b"\n")])
def test_line_endings_are_no_drift(cli, server, manifest, tmp_path, endings):
    manifest.write_text(manifest.read_text() + 'metadata = "about.json"\n')
    lines = [b"{", b'"general.author": "A"', b"}"]
    (tmp_path / "about.json").write_bytes(endings[0].join(lines))
    cli("lock")
    (tmp_path / "about.json").write_bytes(endings[1].join(lines))
    assert cli("check").status == 0 and "unchanged" in cli("lock").out
    (tmp_path / "about.json").write_bytes(endings[1].join(lines).replace(b"A", b"B"))
    assert vlmconv.check().targets[0].causes == ("config",)


def test_a_drift_names_a_damaged_transfer(cli, server, tiny):
    second = move_branch(server, tiny)
    server.commits[REPOSITORY, server.first] = server.commits[REPOSITORY, second]
    for command in (("check", "--full"), ("build",)):
        outcome = cli(*command)
        assert outcome.status == 1 and "damaged transfer" in outcome.out
    assert "damaged transfer" in cli("lock").err


@pytest.mark.parametrize("command", ["lock", "build"])
def test_three_types_fetch_the_tower_once(cli, server, tiny, manifest, command):
    manifest.write_text(f'[targets.tower]\nsource = "{REPOSITORY}"\nouttype = ["f16", "bf16", "q8_0"]\n')
    assert cli("lock").status == 0
    server.requests.clear()
    assert cli(command).status == 0
    assert sum(each.sent for each in server.requests) < 1.2 * (tiny.folder / "model.safetensors").stat().st_size
