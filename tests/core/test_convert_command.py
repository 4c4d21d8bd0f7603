import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

import vlmconv
from testkit.support import ROOT, process
from vlmconv.cli import llama_cpp_flags as peer_flags


def test_the_default_name_and_the_summary(cli, tiny, tmp_path):
    outcome = cli("convert", tiny.save())
    assert outcome.status == 0 and (tmp_path / "mmproj-tiny-bf16.gguf").exists()
    assert "llama-mtmd-cli" in outcome.out and "--mmproj mmproj-tiny-bf16.gguf" in outcome.out
    assert "warning: " in outcome.err and "warning: " not in outcome.out


@pytest.mark.parametrize(
    ("outfile", "written"),
    [("a-{ftype}.gguf", "a-q8_0.gguf"), ("{FTYPE}.gguf", "Q8_0.gguf"), ("new/", "new/mmproj-tiny-q8_0.gguf")],
)
def test_outfile(cli, tiny, tmp_path, outfile, written):
    assert cli("convert", tiny.save(), "--outtype", "q8_0", "--outfile", outfile, "--json").json["path"] == written
    assert (tmp_path / written).exists()


def test_a_dry_run_shows_the_plan_and_writes_nothing(cli, tiny, tmp_path):
    out = cli("convert", tiny.save(), "--dry-run", "--outtype", "q8_0").out
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in out.splitlines() if line}
    assert rows["tensor"] == "shape type reason size"
    assert rows["v.blk.0.ffn_up.weight"] == "[96, 64] q8_0 matrix product 6.5 kB"
    assert " f16 " in rows["v.patch_embd.weight"] and " f32 " in rows["v.position_embd.weight"]
    data = cli("convert", tiny.folder, "--dry-run", "--json").json
    assert not data["written"] and data["metadata"]["clip.vision.block_count"] == {"type": "UINT32", "value": 2}
    assert os.listdir(tmp_path) == ["tiny"]


def test_quiet_is_silent(cli, tiny):
    outcome = cli("convert", tiny.save(), "--quiet")
    assert (outcome.status, outcome.out, outcome.err) == (0, "", "")


def test_errors(cli):
    outcome = cli("convert", "absent")
    assert outcome.status == 2 and not outcome.out and "Traceback" not in outcome.err
    assert "Traceback" in cli("convert", "absent", "--verbose").err
    assert cli("convert", "absent", "--json").json["error"]["type"] == "SourceError"
    assert cli("convert", "--bogus", "--json").json["error"]["type"] == "UsageError"
    assert cli().status == cli("convert").status == cli("transmute").status == 2


def test_text_from_a_checkpoint_stays_text(cli, tiny):
    tiny.tensors["mlp1.\x1b[2J\nerror: forged"] = np.ones(1, np.float32)
    tiny.tower["hidden_act"] = "\x1b]0;title\x07"
    err = cli("convert", tiny.save()).err
    assert "\\x1b" in err and "\x1b" not in err and "\nerror: forged" not in err


def test_verbose_names_the_numpy_path(cli, tiny, monkeypatch):
    monkeypatch.setenv("VLMCONV_KERNEL", "numpy")
    assert "kernel: numpy" in cli("convert", tiny.save(), "--verbose").err


def test_a_bar_in_bytes_on_a_terminal(tiny, tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "vlmconv", "convert", tiny.save(), "--outfile", tmp_path]
    size = {"TQDM_NCOLS": "100", "TQDM_NROWS": "24"}
    subprocess.run(command, cwd=ROOT, stderr=theirs, stdout=subprocess.DEVNULL, check=True, env=os.environ | size)
    shown = os.read(ours, 10_000).decode()
    os.close(ours)
    os.close(theirs)
    assert "writing" in shown and "B/s" in shown


@pytest.mark.parametrize("flags", [*peer_flags.IGNORED, "--split-max-size=0", "--split-max-tensors=0", "--verbose"])
def test_flags_of_llama_cpp_that_change_nothing(cli, tiny, tmp_path, mmproj, flags):
    assert cli("convert", "--outtype", "f16", flags, "--outfile", "a.gguf", tiny.save()).status == 0
    assert (tmp_path / "a.gguf").read_bytes() == mmproj.read_bytes()


@pytest.mark.parametrize("flag", [*peer_flags.REFUSED, *(f"{flag}=1" for flag in peer_flags.REFUSED_VALUES)])
def test_flags_of_llama_cpp_that_are_refused(cli, tiny, flag):
    outcome = cli("convert", tiny.save(), "--mmproj", flag)
    assert outcome.status == 2 and f"{flag.partition('=')[0]} makes no sense for an mmproj" in outcome.err


@pytest.mark.parametrize("outtype", ["tq1_0", "tq2_0"])
def test_ternary_types_are_refused(cli, tiny, outtype):
    outcome = cli("convert", tiny.save(), "--outtype", outtype)
    assert outcome.status == 2 and "q8_0" in outcome.err


def test_name_and_authorship(cli, tiny, tmp_path):
    override = {
        "general.author": "Zoë",
        "general.tags": ["a", "b"],
        "general.base_models": [{"name": "base"}],
        "general.architecture": "llama",
    }
    (tmp_path / "meta.json").write_text(json.dumps(override))
    outcome = cli("convert", tiny.save(), "--model-name", "My Model", "--metadata", "meta.json")
    metadata = vlmconv.inspect(tmp_path / "mmproj-My-Model-bf16.gguf").metadata
    assert "ignored general.architecture" in outcome.err
    assert {key: value for key, value in metadata.items() if key.startswith("general.")} == {
        "general.architecture": "clip",
        "general.author": "Zoë",
        "general.base_model.0.name": "base",
        "general.base_model.count": 1,
        "general.file_type": 32,
        "general.name": "My Model",
        "general.quantization_version": 2,
        "general.tags": ["a", "b"],
        "general.type": "mmproj",
    }


def test_models(cli):
    families = {family["name"]: family for family in cli("models", "--json").json["families"]}
    assert families["SmolVLM"]["projector"] == "idefics3" and families["SmolVLM"]["runs_in_llama_cpp"]
    listed = cli("convert", "--print-supported-models").out
    assert all(name in listed for family in families.values() for name in family["architectures"])
    assert max(map(len, (listed + cli("models").out).split("\n"))) <= 80


def test_models_takes_a_name_as_people_type_it(cli):
    assert "Qwen2.5-VL, vision" in cli("models", "qwen 2.5 vl").out
    shown = cli("models", "internvl").out
    assert "InternVLChatModel" in shown and "tile choice" in shown and "SmolVLM" not in shown
    assert cli("models", "no such family").status == 2


LIGHT = """
import sys
import vlmconv
assert not {"numpy", "typing"} & (set(sys.modules) - before)
from vlmconv.cli import main
for line in ("convert tiny -o a.gguf --outtype q8_0", "inspect a.gguf", "diff a.gguf a.gguf", "models",
             "tokens a.gguf --image 9x9", "lock", "check", "build"):
    assert main(line.split()) == 0, line
assert not {"torch", "transformers", "PIL", "llama_cpp", "gguf", "huggingface_hub"} & set(sys.modules)
"""


def test_the_light_commands_import_nothing_heavy(tiny, tmp_path):
    tiny.save()
    (tmp_path / "vlmconv.toml").write_text('[targets.a]\nsource = "tiny"\n')
    outcome = process("-c", "import sys; before = set(sys.modules)" + LIGHT, cwd=tmp_path)
    assert outcome.status == 0, outcome.err


def test_a_missing_extra_prints_the_install_line(tiny, mmproj, tmp_path):
    code = "import sys; sys.modules['llama_cpp'] = sys.modules['torch'] = None; import vlmconv.__main__"
    for arguments in (("convert", tiny.save(), "--verify"), ("verify", mmproj, "--source", tiny.folder)):
        outcome = process("-c", code, *arguments, cwd=tmp_path)
        assert outcome.status == 2 and "[verify]" in outcome.err and "pip install" in outcome.err
