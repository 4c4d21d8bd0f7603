"""The three routes to the text model."""

import csv
import json
import os
import re
import shlex
import shutil
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import yaml
from safetensors.numpy import load_file, save_file

import vlmconv
import vlmconv.quant.calibration
from testkit.harness import image
from testkit.support import process
from tests.exporting.fine_tune import (
    EMBEDDING,
    QUERIES,
    ROWS,
    TOKENS,
    WIDTH,
    assert_sums_are_right,
    contents,
    values,
    write_text_gguf,
    write_tokenizer,
)
from vlmconv.core.text import size_text
from vlmconv.exporting.layout import read_folder
from vlmconv.exporting.needs import server_flags
from vlmconv.mmproj.reader import read_gguf

MMPROJ = "mmproj-tuned-f16.gguf"
SMALL_FILES = ("Modelfile", "README.md", "SHA256SUMS", "preprocess.json")


def test_one_command_writes_both_halves(cli, tuned, tmp_path):
    update = tuned.add_lora(QUERIES, WIDTH, WIDTH)
    flags = ("--outtype", "f16", "--text-type", "Q8_0", "--text-type", "f32")
    outcome, folder = cli("export", tuned.adapter, "--output", "my out", *flags), tmp_path / "my out"
    assert outcome.status == 0 and "changes the text model" not in outcome.err
    assert set(contents(folder)) == {*SMALL_FILES, MMPROJ, "tuned-q8_0.gguf", "tuned-f32.gguf"}
    assert_sums_are_right(folder)
    text = read_gguf(folder / "tuned-f32.gguf")
    np.testing.assert_allclose(
        text.tensors["blk.0.attn_q.weight"].numpy(), values("queries", WIDTH, WIDTH) + update, atol=1e-6
    )
    assert text.metadata["general.name"].value == "tuned" and "vlmconv.source.adapter_sha256" in text.metadata
    alone = vlmconv.convert(tuned.adapter, tmp_path / "alone.gguf", outtype="f16", provenance=True)
    assert contents(folder)[MMPROJ] == alone.path.read_bytes()
    assert (folder / "Modelfile").read_text().splitlines()[:2] == ["FROM ./tuned-q8_0.gguf", f"FROM ./{MMPROJ}"]
    server = ["-m", "my out/tuned-q8_0.gguf", "--mmproj", f"my out/{MMPROJ}", "-c", "8192"]
    assert [shlex.split(line) for line in outcome.out.splitlines()[-4:]] == [
        ["vlmconv", "serve", "my out"],
        ["llama-server", *server],
        ["ollama", "create", "tuned", "-f", "my out/Modelfile"],
        ["ollama", "run", "tuned"],
    ]
    assert server_flags(read_folder("my out")) == server


def test_an_adapter_and_its_base_gguf(tuned, tmp_path):
    result = vlmconv.export(tuned.adapter, tmp_path / "a,b", text_model=tuned.text, outtype="f16")
    folder, lora = result.folder, "tiny-Q8_0.lora.gguf"
    assert set(contents(folder)) == {*SMALL_FILES, MMPROJ, "tiny-Q8_0.gguf", lora} - {"Modelfile"}
    assert_sums_are_right(folder)
    assert contents(folder)["tiny-Q8_0.gguf"] == tuned.text.read_bytes()
    assert list(read_gguf(folder / lora).tensors) == ["blk.0.attn_q.weight.lora_a", "blk.0.attn_q.weight.lora_b"]
    _, server = map(shlex.split, result.commands)
    assert next(csv.reader([server[server.index("--lora") + 1]])) == [str(folder / lora)]


def test_a_setting_of_the_text_model_can_be_set(tuned, tmp_path):
    result = vlmconv.export(tuned.adapter, tmp_path / "out", set={"llm_config.rope_theta": 77})
    assert read_gguf(result.text_model).metadata["qwen2.rope.freq_base"].value == 77


def test_the_card_has_the_base_the_licence_the_files_and_the_commands(tuned, hub, tmp_path):
    (tuned.base / "README.md").write_text("---\nlicense: mit\n---\n")
    hub.publish("maker/tiny", tuned.base)
    tuned.config["base_model_name_or_path"] = "maker/tiny"
    tuned.save()
    result = vlmconv.export(tuned.adapter, tmp_path / "out", model_name="<b>x</b>|qwen-mtp")
    _, front, body = (result.folder / "README.md").read_text().split("---\n")
    assert yaml.safe_load(front).items() >= {"base_model": ["maker/tiny"], "license": "mit"}.items()
    assert f"| `{result.text_model.name}` | {size_text(result.text_model.stat().st_size)} |" in body
    assert "\nvlmconv serve .\n" in body and "<b>" not in body
    assert "mtp-" not in result.text_model.name  # `llama-server -hf` would pass over it.
    assert not any(str(tmp_path).encode() in data for data in contents(result.folder).values())


def test_each_hub_byte_is_fetched_once(tuned, hub, tmp_path):
    hub.publish("maker/tiny", tuned.model.save())
    vlmconv.export("maker/tiny", tmp_path / "out", outtype=["f16", "q8_0"], text_type=["f16", "q8_0"])
    sent = sum(request.sent for request in hub.requests)
    assert sent < 1.1 * sum(path.stat().st_size for path in tuned.base.iterdir())


def test_a_second_export_in_a_process_without_torch_gives_the_same_bytes(tuned, tmp_path):
    vlmconv.export(tuned.adapter, tmp_path / "one", text_type="q4_k_m", threads=3)
    code = "import sys, vlmconv; vlmconv.export('tuned', 'two', text_type='q4_k_m'); print(*sys.modules)"
    outcome = process("-c", code, cwd=tmp_path)
    assert outcome.status == 0 and not {"torch", "transformers", "llama_cpp"} & set(outcome.out.split())
    assert contents(tmp_path / "one") == contents(tmp_path / "two")


def test_the_text_weights_of_a_hub_base_are_not_fetched(tuned, hub, tmp_path):
    tuned.model.tensors["language_model.model.layers.0.mlp.up_proj.weight"] = np.zeros((1024, 4096), np.float32)
    hub.publish("maker/tiny", tuned.model.save())
    tuned.config["base_model_name_or_path"] = "maker/tiny"
    tuned.save()
    assert vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tuned.text).text_lora.exists()
    assert sum(request.sent for request in hub.requests) < 4 << 20


def test_a_split_base_is_copied_whole(tuned, tmp_path):
    write_text_gguf(tmp_path / "big.gguf", split_max_tensors=1)
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tmp_path / "big-00002-of-00002.gguf")
    assert result.text_model.name == "big-00001-of-00002.gguf" and "big-00002-of-00002.gguf" in result.files
    assert result.text_lora.exists()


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
    assert "--no-text-model does not go with --text-type" in error("--no-text-model", "--text-type", "q8_0")
    assert "Did you mean 'q4_k_m'" in error("--text-type", "q4_km")
    assert "llama-quantize" in error("--llama-cpp", tuned.checkout, "--text-type", "q4_k_m")
    assert "unknown outtype" in error("--outtype", "f16", "--outtype", "q9")


@pytest.mark.parametrize("name", [EMBEDDING, QUERIES])
def test_a_gguf_with_other_weights_is_refused(tuned, tmp_path, name):
    assert vlmconv.export(tuned.base, tmp_path / "same", text_model=tuned.text).text_lora is None
    tuned.model.tensors[f"{name}.weight"] *= 1.01
    with pytest.raises(vlmconv.PlanError, match="are not those of"):
        vlmconv.export(tuned.model.save(), tmp_path / "out", text_model=tuned.text)


@pytest.mark.parametrize("type_", ["bf16", "q8_0", "q5_1", "q4_0"])
def test_a_quantized_gguf_of_the_base_is_told_from_another_models(tuned, tmp_path, type_):
    text = vlmconv.export(tuned.base, tmp_path / "base", text_type=type_).text_model
    assert vlmconv.export(tuned.adapter, tmp_path / "one", text_model=text).text_lora
    tuned.model.tensors[f"{QUERIES}.weight"] += 0.6 * values("another", WIDTH, WIDTH)
    tuned.model.save()
    with pytest.raises(vlmconv.PlanError, match=r"blk\.0\.attn_q\.weight differ"):
        vlmconv.export(tuned.adapter, tmp_path / "two", text_model=text)


def test_an_added_token_is_never_lost(tuned, tmp_path):
    write_tokenizer(tuned.adapter, "<defect>")
    for route in ({"text_model": tuned.text}, {"llama_cpp": tuned.checkout}):
        with pytest.raises(vlmconv.VlmconvError, match=r"lacks.*<defect>"):
            vlmconv.export(tuned.adapter, tmp_path / "out", **route)
    assert json.loads((tuned.checkout / "given/added_tokens.json").read_text())["<defect>"] == len(TOKENS)
    text = read_gguf(vlmconv.export(tuned.adapter, tmp_path / "out").text_model)
    assert text.metadata["tokenizer.ggml.tokens"].value[len(TOKENS)] == "<defect>"


def test_without_a_text_model_the_adapters_text_half_is_warned_of(cli, tuned, tmp_path):
    outcome = cli("export", tuned.adapter, "--output", "out", "--outtype", "f16", "--no-text-model")
    assert set(contents(tmp_path / "out")) == {*SMALL_FILES, MMPROJ} - {"Modelfile"}
    assert "also changes the text model" in outcome.err


def test_the_converter_gets_the_merged_checkpoint(tuned, tmp_path):
    (tuned.base / "vocab.json").write_text('{"of": "the base"}')
    (tuned.base / "modeling.py").write_text("")
    (tuned.adapter / "tokenizer.json").write_text('{"of": "the adapter"}')
    update = tuned.add_lora(QUERIES, WIDTH, WIDTH)
    result = vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout, outtype="f16")
    assert set(contents(result.folder)) == {*SMALL_FILES, MMPROJ, "tuned-f16.gguf"}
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


@pytest.mark.parametrize("trusted", [False, True])
def test_the_converter_gets_nothing_private_and_no_untrusted_code(tuned, tmp_path, trusted):
    tuned.model.config |= {"_name_or_path": "/srv/private/base", "auto_map": {"AutoConfig": "own.Config"}}
    write_tokenizer(tuned.model.save(), auto_map={"AutoTokenizer": ["other/repository--own.Own", None]})
    (tuned.base / "own.py").write_text("")
    (tuned.base / "README.md").write_text("---\nlicense: mit\nbase_model: /srv/private/base\n---\n")
    vlmconv.export(tuned.base, tmp_path / "out", llama_cpp=tuned.checkout, trust_remote_code=trusted)
    given = contents(tuned.checkout / "given")
    assert given["model.safetensors"] == (tuned.base / "model.safetensors").read_bytes()
    assert b"mit" in given["README.md"] and not any(b"private" in data for data in given.values())
    assert ("own.py" in given) == any(b"auto_map" in data for data in given.values()) == trusted


def test_the_pair_is_checked_after_the_converter(tuned, tmp_path):
    write_text_gguf(tuned.checkout / "text.gguf", width=96)
    with pytest.raises(vlmconv.PlanError, match="160 wide"):
        vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    assert not (tmp_path / "out").exists()


def test_a_lora_on_a_tied_head_unties_it(tuned, tmp_path):
    table = values("table", ROWS, WIDTH)
    update = tuned.add_lora("language_model.lm_head", *table.shape)
    with pytest.raises(vlmconv.RunError, match="training has untied them"):
        vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    write_text_gguf(tuned.checkout / "text.gguf", head=True)
    vlmconv.export(tuned.adapter, tmp_path / "out", llama_cpp=tuned.checkout)
    merged = load_file(tuned.checkout / "given/model.safetensors")
    np.testing.assert_allclose(merged["lm_head.weight"], table + update, atol=1e-6)
    assert np.array_equal(merged[f"{EMBEDDING}.weight"], table)


def test_added_tokens_reach_the_converter(tuned, tmp_path):
    grown = values("grown", ROWS + 3, WIDTH)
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
    assert vlmconv.export(tuned.adapter, tmp_path / "out", no_text_model=True).written


@pytest.mark.parametrize("has_earlier", [False, True])
def test_a_failing_converter_is_quoted_and_changes_nothing(cli, tuned, tmp_path, has_earlier):
    if has_earlier:
        vlmconv.export(tuned.adapter, tmp_path / "new/out", text_model=tuned.text)
    script = "for n in range(99): print('line', n)\nraise SystemExit('no such \\x1b[2Jmodel')"
    (tuned.checkout / "convert_hf_to_gguf.py").write_text(script)
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    outcome = cli("export", tuned.adapter, "--output", "new/out", "--llama-cpp", tuned.checkout)
    assert outcome.status == 2 and "line 98" in outcome.err and "line 50" not in outcome.err
    assert "no such \\x1b[2Jmodel" in outcome.err
    assert {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")} == before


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


def test_every_text_type_counts_for_that_warning(tuned, tmp_path):
    result = vlmconv.export(tuned.base, tmp_path / "out", text_type=["f16", "q4_0"], outtype=["f16", "q8_0"])
    assert re.search("takes the lossy mmproj-tiny-q8_0.* of tiny-q4_0.gguf", str(result.warnings))


def test_max_size_adds_a_mixed_file(tuned, tmp_path):
    size = vlmconv.plan(tuned.base, outtype="q5_1").size + 2000
    _, mixed = vlmconv.export(tuned.base, tmp_path / "out", outtype="f16", max_size=size).mmprojs
    assert mixed.path.name == "mmproj-tiny-mixed.gguf" and vlmconv.inspect(mixed.path).ok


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
    with pytest.raises(vlmconv.PlanError, match="saved by MLX"):
        vlmconv.export(folder, tmp_path / "out", base=tuned.base, llama_cpp=tuned.checkout)


def test_one_calibration_serves_the_types_that_gain_by_it(tuned, tmp_path, monkeypatch):
    (pictures := tmp_path / "pictures").mkdir()
    PIL.Image.fromarray(image(56, 56).pixels).save(pictures / "one.png")
    runs, calibrate = [], vlmconv.quant.calibration.calibrate
    monkeypatch.setattr(vlmconv.quant.calibration, "calibrate", lambda *a, **k: runs.append(a) or calibrate(*a, **k))
    result = vlmconv.export(tuned.base, tmp_path / "out", outtype=["f16", "q5_1", "q4_0"], calibrate=pictures)
    plain, one, other = (each.plan.metadata.get("vlmconv.calibration") for each in result.mmprojs)
    assert len(runs) == 1 and plain is None and one == other is not None


def test_a_hub_export_is_verified_without_naming_its_source(cli, tiny, hub, tmp_path):
    hub.publish("maker/tiny", tiny.save())
    assert cli("export", "maker/tiny", "--output", "out", "--outtype", "f32", "--verify", "--no-text-model").status == 0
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


def test_the_lora_file_holds_every_stage_of_training(tuned, tmp_path):
    first = tuned.adapter
    tuned.adapter, tuned.tensors = tmp_path / "second", {}
    tuned.config["base_model_name_or_path"] = str(first)
    update = tuned.add_lora(QUERIES, WIDTH, WIDTH)
    result = vlmconv.export(tuned.adapter, tmp_path / "out", text_model=tuned.text)
    lora = read_gguf(result.text_lora)
    down, up = (lora.tensors[f"blk.0.attn_q.weight.lora_{kind}"].numpy() for kind in "ab")
    alpha = lora.metadata["adapter.lora.alpha"].value
    np.testing.assert_allclose(up @ down * (alpha / len(down) if alpha else 1), 2 * update, atol=1e-6)
    assert len(read_gguf(result.mmprojs[0].path).metadata["vlmconv.source.adapter_sha256"].value) == 2


def test_a_new_token_without_an_embedding_is_refused_unless_it_only_pads(tuned, tmp_path):
    write_tokenizer(tuned.adapter, "<a>", "<b>", "<defect>")
    with pytest.raises(vlmconv.PlanError, match=r"none for '<defect>'.*save_embedding_layers"):
        vlmconv.export(tuned.adapter, tmp_path / "out", dry_run=True)
    write_tokenizer(tuned.adapter, "<a>", "<b>", "[PAD]", pad_token="[PAD]")
    assert "left out '[PAD]'" in str(vlmconv.export(tuned.adapter, tmp_path / "out", dry_run=True).notes)


def test_a_learnt_prompt_is_not_left_out(tuned, tmp_path):
    tuned.model.tensors["soft_prompt.weight"] = values("prompt", 8, WIDTH)
    with pytest.raises(vlmconv.PlanError, match="soft_prompt"):
        vlmconv.export(tuned.model.save(), tmp_path / "out", dry_run=True)


def test_transposed_experts_are_fetched_once(tuned, hub, tmp_path):
    block, count, inner = "language_model.model.layers.0", 8, 96
    tuned.model.config["llm_config"] |= {
        "model_type": "qwen3_moe", "head_dim": 32, "num_experts": count, "num_experts_per_tok": 2,
        "moe_intermediate_size": inner, "norm_topk_prob": True,
    }  # fmt: skip
    shapes = {
        "mlp.experts.gate_up_proj": (count, WIDTH, 2 * inner), "mlp.experts.down_proj": (count, inner, WIDTH),
        "mlp.gate.weight": (count, WIDTH), "self_attn.q_norm.weight": (32,), "self_attn.k_norm.weight": (32,),
    }  # fmt: skip
    kept = {name: each for name, each in tuned.model.tensors.items() if not re.match(rf"{block}.(mlp|.*bias)", name)}
    tuned.model.tensors = kept | {f"{block}.{name}": values(name, *shape) for name, shape in shapes.items()}
    hub.publish("maker/tiny", tuned.model.save())
    vlmconv.export("maker/tiny", tmp_path / "out")
    assert sum(request.sent for request in hub.requests) < 1.1 * sum(p.stat().st_size for p in tuned.base.iterdir())


@pytest.mark.parametrize(("has_mtp", "has_flag"), [(False, True), (True, True), (False, False)])
def test_the_converter_is_told_of_a_dropped_mtp_block(tuned, tmp_path, has_mtp, has_flag):
    tuned.model.config["llm_config"]["model_type"] = "qwen3_5_text"
    tuned.model.tensors |= {"mtp.norm.weight": values("mtp", WIDTH)} if has_mtp else {}
    script = tuned.checkout / "convert_hf_to_gguf.py"
    script.write_text(script.read_text() + '"--no-mtp"' * has_flag)
    vlmconv.export(tuned.model.save(), tmp_path / "out", llama_cpp=tuned.checkout)
    assert ("--no-mtp" in json.loads((tuned.checkout / "arguments.json").read_text())) == (has_flag and not has_mtp)


def test_experts_that_the_converter_left_transposed_are_refused(tuned, tmp_path):
    write_text_gguf(tuned.checkout / "text.gguf", architecture="qwen3vlmoe", experts=(2, WIDTH, 32))
    with pytest.raises(vlmconv.VlmconvError, match="has transposed experts"):
        vlmconv.export(tuned.base, tmp_path / "out", llama_cpp=tuned.checkout)
    write_text_gguf(tuned.checkout / "text.gguf", architecture="qwen3vlmoe", experts=(2, 32, WIDTH))
    assert vlmconv.export(tuned.base, tmp_path / "out", llama_cpp=tuned.checkout).written
