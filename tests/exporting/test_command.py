"""The three routes, and the folder that they share."""

import hashlib
import json
import os
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
from safetensors.numpy import load_file, save_file

import vlmconv
import vlmconv.calibration
from tests.exporting.fine_tune import EMBEDDING, QUERIES, TOKENS, WIDTH, values, write_text_gguf
from tests.families.harness import image
from tests.support import process
from vlmconv.mmproj.reader import read_gguf

MMPROJ = "mmproj-tuned-f16.gguf"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def assert_sums_are_right(folder):
    files = contents(folder)
    sums = files.pop("SHA256SUMS").decode()
    assert sums == "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in sorted(files.items()))


def test_an_adapter_and_its_base_gguf(cli, tuned, tmp_path):
    outcome = cli("export", tuned.adapter, "--output", "my out", "--text-model", tuned.text, "--outtype", "f16")
    folder, lora = tmp_path / "my out", "tiny-Q8_0.lora.gguf"
    assert outcome.status == 0 and "changes the text model" not in outcome.err and "load no LoRA" in outcome.err
    assert sorted(contents(folder)) == ["Modelfile", "SHA256SUMS", MMPROJ, "tiny-Q8_0.gguf", lora]
    assert_sums_are_right(folder)
    assert contents(folder)["tiny-Q8_0.gguf"] == tuned.text.read_bytes()
    assert list(read_gguf(folder / lora).tensors) == ["blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"]
    alone = vlmconv.convert(tuned.adapter, tmp_path / "alone.gguf", outtype="f16", provenance=True)
    assert contents(folder)[MMPROJ] == alone.path.read_bytes()
    files = ["FROM ./tiny-Q8_0.gguf", f"FROM ./{MMPROJ}", f"ADAPTER ./{lora}"]
    assert (folder / "Modelfile").read_text().splitlines()[:3] == files
    assert [shlex.split(line) for line in outcome.out.splitlines()[-3:]] == [
        ["llama-server", "-m", "my out/tiny-Q8_0.gguf", "--mmproj", f"my out/{MMPROJ}", "--lora", f"my out/{lora}"],
        ["ollama", "create", "tuned", "-f", "my out/Modelfile"],
        ["ollama", "run", "tuned"],
    ]


def test_a_second_export_in_a_process_without_torch_gives_the_same_bytes(tuned, tmp_path):
    vlmconv.export(tuned.adapter, tmp_path / "one", text_model=tuned.text, threads=3)
    code = "import sys, vlmconv; vlmconv.export('tuned', 'two', text_model='tiny-Q8_0.gguf'); print(*sys.modules)"
    outcome = process("-c", code, cwd=tmp_path)
    assert outcome.status == 0 and not {"torch", "transformers", "llama_cpp"} & set(outcome.out.split())
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_the_text_weights_of_a_hub_base_are_not_fetched(tuned, hub, tmp_path):
    tuned.model.tensors[f"{QUERIES}.weight"] = np.zeros((1024, 4096), np.float32)
    hub.publish("maker/tiny", tuned.model.save())
    tuned.config["base_model_name_or_path"] = "maker/tiny"
    tuned.save()
    assert vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tuned.text).text_lora.exists()
    assert sum(request.sent for request in hub.requests) < 4 << 20


def test_a_split_base_is_copied_whole(tuned, tmp_path):
    write_text_gguf(tmp_path / "big.gguf", split_max_tensors=1)
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tmp_path / "big-00002-of-00002.gguf")
    assert result.text_model.name == "big-00001-of-00002.gguf" and "big-00002-of-00002.gguf" in result.files
    assert result.text_lora.exists() and "llama-gguf-split" in result.warnings[-1]


@pytest.mark.parametrize(
    ("other", "cause"),
    [({"width": 96}, "160 wide"), ({"architecture": "llama"}, "'llama'"), ({"blocks": 3}, "3 blocks")],
)
def test_the_gguf_of_another_model_is_refused(cli, tuned, tmp_path, other, cause):
    outcome = cli("export", tuned.adapter, "-o", "out", "--text-model", write_text_gguf(tmp_path / "x.gguf", **other))
    assert outcome.status == 2 and cause in outcome.err and not (tmp_path / "out").exists()


def test_bad_arguments(cli, tuned, mmproj):
    def error(*flags):
        outcome = cli("export", tuned.adapter, "--output", "out", *flags)
        assert outcome.status == 2 and not os.path.exists("out")
        return outcome.err

    assert "give one of them" in error("--text-model", tuned.text, "--llama-cpp", tuned.checkout)
    assert "is not a text model" in error("--text-model", mmproj)
    assert "has no convert_hf_to_gguf.py" in error("--llama-cpp", tuned.base)
    assert "unknown outtype" in error("--outtype", "f16", "--outtype", "q9")


def test_a_full_model_with_a_given_gguf_is_warned_of(tuned, tmp_path):
    result = vlmconv.export(tuned.base, tmp_path / "out", text_model=tuned.text)
    assert result.text_lora is None and "what the text model has learnt is lost" in result.warnings[-1]


def test_neither_route_says_what_is_missing(cli, tuned, tmp_path):
    outcome = cli("export", tuned.adapter, "--output", "out", "--outtype", "f16")
    assert sorted(contents(tmp_path / "out")) == ["SHA256SUMS", MMPROJ]
    assert "has no text model" in outcome.err and "also changes the text model" in outcome.err


def test_the_converter_gets_the_merged_checkpoint(tuned, tmp_path):
    (tuned.base / "tokenizer.json").write_text('{"of": "the base"}')
    (tuned.base / "vocab.json").write_text('{"of": "the base"}')
    (tuned.base / "modeling.py").write_text("")
    (tuned.adapter / "tokenizer.json").write_text('{"of": "the adapter"}')
    update = tuned.add_lora(QUERIES, WIDTH, WIDTH)
    result = vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout, outtype="f16")
    assert sorted(contents(result.folder)) == ["Modelfile", "SHA256SUMS", MMPROJ, "tuned-f16.gguf"]
    assert_sums_are_right(result.folder)
    assert "text model" not in str(result.warnings) and not list(tmp_path.glob(".vlmconv*"))
    given = contents(tuned.checkout / "given")
    assert b"adapter" in given["tokenizer.json"] and b"base" in given["vocab.json"]
    assert not {"modeling.py", "adapter_config.json"} & given.keys()
    assert json.loads(given["config.json"]) == tuned.model.config
    merged = load_file(tuned.checkout / "given/model.safetensors")
    assert merged.keys() == tuned.model.tensors.keys()
    np.testing.assert_allclose(merged[f"{QUERIES}.weight"], values("queries", WIDTH, WIDTH) + update, atol=1e-6)
    assert np.array_equal(merged[f"{EMBEDDING}.weight"], tuned.model.tensors[f"{EMBEDDING}.weight"])


def test_a_plain_folder_goes_to_the_converter_as_it_is(tuned, tmp_path):
    vlmconv.export(tuned.base, tmp_path / "out", llama_cpp=tuned.checkout)
    assert json.loads((tuned.checkout / "arguments.json").read_text())[0] == str(tuned.base)


def test_a_lora_on_a_tied_head_unties_it(tuned, tmp_path):
    table = values("table", len(TOKENS), WIDTH)
    update = tuned.add_lora("language_model.lm_head", *table.shape)
    with pytest.raises(vlmconv.RunError, match="does not write the two apart"):
        vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    write_text_gguf(tuned.checkout / "text.gguf", head=True)
    vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    merged = load_file(tuned.checkout / "given/model.safetensors")
    np.testing.assert_allclose(merged["lm_head.weight"], table + update, atol=1e-6)
    assert np.array_equal(merged[f"{EMBEDDING}.weight"], table)


def test_added_tokens_reach_the_converter(tuned, tmp_path):
    grown = values("grown", len(TOKENS) + 3, WIDTH)
    tuned.tensors |= {f"base_model.model.{name}.weight": grown for name in (EMBEDDING, "language_model.lm_head")}
    tuned.save()
    write_text_gguf(tuned.checkout / "text.gguf", head=True)
    vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    assert np.array_equal(load_file(tuned.checkout / "given/model.safetensors")[f"{EMBEDDING}.weight"], grown)
    assert json.loads((tuned.checkout / "given/config.json").read_text())["llm_config"]["vocab_size"] == len(grown)


def test_a_text_update_that_lands_nowhere_is_refused(tuned, tmp_path):
    tuned.add_lora("language_model.model.layers.7.self_attn.q_proj", WIDTH, WIDTH)
    with pytest.raises(vlmconv.PlanError, match=r"match nothing.*layers\.7"):
        vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)


def test_too_little_disk_is_refused_before_merging(tuned, tmp_path, monkeypatch):
    size = vlmconv.plan(tuned.adapter, provenance=True).size
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=size + 1))
    with pytest.raises(vlmconv.OutputError, match="needs about"):
        vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    assert vlmconv.export(tuned.adapter, tmp_path / "out").written


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_failing_converter_is_quoted_and_changes_nothing(cli, tuned, tmp_path, has_earlier):
    if has_earlier:
        vlmconv.export(tuned.base, tmp_path / "new/out", text_model=tuned.text)
    script = "for n in range(99): print('line', n)\nraise SystemExit('no such \\x1b[2Jmodel')"
    (tuned.checkout / "convert_hf_to_gguf.py").write_text(script)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    outcome = cli("export", tuned.adapter, "--output", "new/out", "--llama-cpp", tuned.checkout)
    assert outcome.status == 2 and "line 98" in outcome.err and "line 50" not in outcome.err
    assert "no such \\x1b[2Jmodel" in outcome.err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


def test_an_earlier_export_is_replaced_and_other_files_are_safe(tuned, tmp_path):
    folder = tmp_path / "out"
    vlmconv.export(tuned.adapter, folder, text_model=tuned.text, outtype="q8_0")
    with pytest.raises(vlmconv.OutputError, match="is an input"):
        vlmconv.export(tuned.adapter, folder, text_model=folder / tuned.text.name, force=True)
    vlmconv.export(tuned.adapter, folder, llama_cpp=tuned.checkout, outtype="f16")
    assert sorted(contents(folder)) == ["Modelfile", "SHA256SUMS", MMPROJ, "tuned-f16.gguf"]
    for name in ("Modelfile", "README.md"):
        (folder / name).write_text("mine")
        with pytest.raises(vlmconv.OutputError, match=f"{name}.*--force"):
            vlmconv.export(tuned.adapter, folder)
    vlmconv.export(tuned.adapter, folder, outtype="f16", force=True)
    assert sorted(contents(folder)) == ["Modelfile", "README.md", "SHA256SUMS", MMPROJ]


def test_a_dry_run_writes_nothing(cli, tuned, tmp_path):
    flags = ("--output", "out", "--llama-cpp", tuned.checkout, "--dry-run")
    assert "tuned-f16.gguf" in cli("export", tuned.adapter, *flags).out
    assert cli("export", tuned.adapter, *flags, "--json").json["written"] is False
    assert not (tmp_path / "out").exists() and not (tuned.checkout / "given").exists()


def test_the_depfile_lists_both_halves(tuned, tmp_path):
    vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tuned.text, depfile=tmp_path / "out.d")
    target, *inputs = (tmp_path / "out.d").read_text().replace("\\", "").split()
    assert target == f"{tmp_path}/out/SHA256SUMS:"
    assert {str(tuned.text), str(tuned.adapter / "adapter_model.safetensors")} <= set(inputs)


@pytest.mark.parametrize(
    ("text", "types", "winner"),
    [
        ("tiny-Q4_K_M.gguf", ["f16", "q8_0"], "q8_0"),
        ("tiny.gguf", ["f16", "q8_0"], "q8_0"),
        ("tiny-BF16.gguf", ["f16", "q8_0"], None),
        ("tiny-Q4_K_M.gguf", ["f32", "f16"], None),
        ("tiny-Q4_K_M.gguf", ["q8_0"], None),
    ],
)
def test_a_lossy_file_that_hf_would_take_is_warned_of(tuned, tmp_path, text, types, winner):
    text = tuned.text.rename(tmp_path / text)
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=text, outtype=types)
    assert [each.path.name for each in result.mmprojs] == [f"mmproj-tuned-{type_}.gguf" for type_ in types]
    assert re.findall(r"takes the lossy mmproj-tuned-(\w+)", str(result.warnings)) == [winner] * bool(winner)


def test_a_mixed_file_claims_no_type(tuned, tmp_path):
    size = vlmconv.plan(tuned.base, outtype="q5_1").size + 2000
    plain, mixed = vlmconv.export(tuned.base, tmp_path / "out", outtype="f16", max_size=size).mmprojs
    assert mixed.path.name == "mmproj-tiny-mixed.gguf" and vlmconv.inspect(mixed.path).ok
    assert "general.file_type" in read_gguf(plain.path).metadata.keys() - read_gguf(mixed.path).metadata.keys()
    assert "general.file_type" in vlmconv.plan(tuned.base, max_size=size).metadata  # As in the locks that exist.


def test_a_model_saved_with_its_adapter_inside_is_unwrapped(tuned, tmp_path):
    update, model = tuned.add_lora(QUERIES, WIDTH, WIDTH), tuned.model
    plain = set(model.tensors)
    model.tensors[f"{QUERIES}.base_layer.weight"] = model.tensors.pop(f"{QUERIES}.weight")
    model.tensors = {f"base_model.model.{name}": tensor for name, tensor in model.tensors.items()} | tuned.tensors
    shutil.copy(tuned.adapter / "adapter_config.json", model.save())
    assert vlmconv.export(tuned.base, tmp_path / "one", text_model=tuned.text).text_lora.exists()
    vlmconv.export(tuned.base, tmp_path / "two", llama_cpp=tuned.checkout)
    merged = load_file(tuned.checkout / "given/model.safetensors")
    assert merged.keys() == plain
    np.testing.assert_allclose(merged[f"{QUERIES}.weight"], values("queries", WIDTH, WIDTH) + update, atol=1e-6)


def test_mlx_text_weights_are_not_replaced_by_the_bases(tuned, tmp_path):
    (folder := tmp_path / "mlx").mkdir()
    (folder / "config.json").write_text(json.dumps({"quantization": {"bits": 4, "group_size": 32}}))
    save_file({"model.embed_tokens.weight": np.zeros((8, 20), np.uint32)}, folder / "model.safetensors")
    with pytest.raises(vlmconv.PlanError, match="MLX's, and its base's would stand in"):
        vlmconv.export(folder, tmp_path / "out", base=tuned.base, llama_cpp=tuned.checkout)


def test_one_calibration_serves_the_types_that_gain_by_it(tuned, tmp_path, monkeypatch):
    (pictures := tmp_path / "pictures").mkdir()
    PIL.Image.fromarray(image(56, 56).pixels).save(pictures / "one.png")
    runs, calibrate = [], vlmconv.calibration.calibrate
    monkeypatch.setattr(vlmconv.calibration, "calibrate", lambda *a, **k: runs.append(a) or calibrate(*a, **k))
    result = vlmconv.export(tuned.base, tmp_path / "out", outtype=["f16", "q5_1", "q4_0"], calibrate=pictures)
    plain, one, other = (each.plan.metadata.get("vlmconv.calibration") for each in result.mmprojs)
    assert len(runs) == 1 and plain is None and one == other is not None


def test_a_hub_export_is_verified_without_naming_its_source(cli, tiny, hub, tmp_path):
    hub.publish("maker/tiny", tiny.save())
    assert cli("export", "maker/tiny", "--output", "out", "--outtype", "f32", "--verify").status == 0
    tiny.tensors["mlp1.3.weight"] = -tiny.tensors["mlp1.3.weight"]
    hub.publish("maker/tiny", tiny.save())
    assert cli("verify", "out/mmproj-tiny-f32.gguf").status == 0
    assert cli("verify", "out/mmproj-tiny-f32.gguf", "--revision", "main").status == 1


def test_a_tilde_is_the_home_folder_or_else_part_of_a_name(tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert vlmconv.export("~/tuned", "~/out", llama_cpp="~/llama.cpp").folder == tmp_path / "out"
    with pytest.raises(vlmconv.OutputError, match="is an input"):
        vlmconv.export("~/tuned", "~/out", depfile="~/tuned/adapter_config.json")
    for path in (tuned.base, tuned.checkout, tuned.text):
        path.rename(f"~{path.name}")
    assert vlmconv.export("~tiny", "~one", text_model="~tiny-Q8_0.gguf").written
    assert vlmconv.export("~tiny", "~two", llama_cpp="~llama.cpp").written
