"""End to end: each form of a checkpoint gives the bytes of the clean one, or status 2 and the cause."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vlmconv
from testkit.families.internvl import INTERNVL, chat
from testkit.families.smolvlm import SMOLVLM
from testkit.harness import prefixed, renamed, without
from tests.sources import mock_hub
from tests.sources.kit import INDEX, write_json
from tests.sources.models import tuned
from vlmconv.cli import main
from vlmconv.mmproj.reader import read_mmproj

MODELS = {
    "smolvlm": SMOLVLM.laid_out(prefixed("model.")),
    "internvl": INTERNVL,
    "opengvlab": chat({}),
}
WEIGHTS = "model.safetensors"


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return {name: write(tmp_path_factory.mktemp(name)) for name, write in MODELS.items()}


class Copy:
    """A copy of a clean checkpoint, to be changed."""

    def __init__(self, clean, scratch):
        self.clean, self.out = clean, scratch / "mmproj.gguf"
        self.folder = shutil.copytree(clean, scratch / "copy")

    def convert(self, source, **options):
        return vlmconv.convert(source, self.out, **options).path.read_bytes()

    def take(self):
        tensors = {name: values.clone() for name, values in load_file(self.folder / WEIGHTS).items()}
        (self.folder / WEIGHTS).unlink()
        return tensors

    def weights(self, change, metadata=None):
        save_file({name: v.contiguous() for name, v in change(self.take()).items()}, self.folder / WEIGHTS, metadata)

    def json(self, change, file="config.json"):
        write_json(self.folder / file, change(json.loads((self.folder / file).read_text())))

    def shard(self, save=save_file, stem="model", suffix="safetensors"):
        tensors, index = self.take() | {"language_model.lm_head.weight": torch.ones(3, 3)}, {}
        for number in range(3):
            names, file = sorted(tensors, reverse=True)[number::3], f"{stem}-0000{number + 1}-of-00003.{suffix}"
            save({name: tensors[name] for name in names}, self.folder / file)
            index |= dict.fromkeys(names, file)
        write_json(self.folder / f"{stem}.{suffix}.index.json", {"weight_map": index})


@pytest.fixture
def copy(request, originals, tmp_path):
    return Copy(originals[getattr(request, "param", "smolvlm")], tmp_path)


def nest_processor(copy):
    file = copy.folder / "preprocessor_config.json"
    write_json(copy.folder / "processor_config.json", {"image_processor": json.loads(file.read_text())})
    file.unlink()


def without_key(key):
    return lambda data: {name: value for name, value in data.items() if name != key}


def bare_class(config):
    return without_key("model_type")(config) | {
        "architectures": [config["architectures"][0].replace("ForConditionalGeneration", "Model")]
    }


def quantize_text(copy):
    packed = {"language_model.layers.0.fc.qweight": torch.ones(4, 4, dtype=torch.int32)}
    copy.weights(lambda tensors: tensors | packed)
    copy.json(lambda config: config | {"quantization_config": {"quant_method": "unheard-of"}})


def windows_json(copy):
    for file in copy.folder.glob("*.json"):
        text = json.dumps(json.loads(file.read_text()) | {"unused": float("inf")}, indent=2)
        file.write_text(text, encoding="utf-16", newline="\r\n")


def add_buffer(tensors):
    name = next(name for name in tensors if ".embeddings." in name).partition(".embeddings.")[0]
    return tensors | {f"{name}.embeddings.position_ids": torch.arange(9)}


SAME = {
    "language-model-prefix": lambda copy: copy.weights(prefixed("model.language_model.")),
    "compiled-and-distributed": lambda copy: copy.weights(prefixed("module._orig_mod.")),
    "thinker": lambda copy: copy.weights(prefixed("thinker.")),
    "no-prefix": lambda copy: copy.weights(renamed({r"^model\.": ""})),
    "inner-vision-model": lambda copy: copy.weights(renamed({r"(vision_\w+\.)": r"\1vision_model."})),
    "widened": lambda copy: copy.weights(lambda tensors: {name: v.float() for name, v in tensors.items()}),
    "buffer": lambda copy: copy.weights(add_buffer),
    "shards": Copy.shard,
    "pickled-shards": lambda copy: copy.shard(torch.save, "pytorch_model", "bin"),
    "stale-index": lambda copy: write_json(copy.folder / INDEX, {"weight_map": {"a": "model-1-of-1.safetensors"}}),
    "consolidated": lambda copy: save_file({"a": torch.ones(1)}, copy.folder / "consolidated.safetensors"),
    "only-model-type": lambda copy: copy.json(without_key("architectures")),
    "bare-class": lambda copy: copy.json(bare_class),
    "no-audio": lambda copy: copy.json(lambda config: config | {"audio_config": None}),
    "nested-processor": nest_processor,
    "quantized-text": quantize_text,
    "windows": windows_json,
}


@pytest.mark.parametrize("copy", MODELS, indirect=True)
@pytest.mark.parametrize("form", SAME)
def test_the_same_bytes(copy, form):
    SAME[form](copy)
    assert copy.convert(copy.folder) == copy.convert(copy.clean)


@pytest.mark.parametrize("copy", MODELS, indirect=True)
@pytest.mark.parametrize("lost", ["config.json", "preprocessor_config.json", "tower", "text-only"])
def test_the_same_bytes_with_a_base(copy, lost):
    if lost.endswith(".json"):
        (copy.folder / lost).unlink()
    else:
        copy.weights(lambda _: {"model.norm.weight": torch.ones(160)})
    if lost == "text-only":
        write_json(copy.folder / "config.json", {"architectures": ["LlamaForCausalLM"], "hidden_size": 160})
    assert copy.convert(copy.folder, base=copy.clean) == copy.convert(copy.clean)


@pytest.mark.parametrize("copy", MODELS, indirect=True)
def test_an_absent_mean_is_never_taken_quietly(copy):
    copy.json(without_key("image_mean"), "preprocessor_config.json")
    try:
        plan = vlmconv.plan(copy.folder)
        said = plan.notes + plan.warnings
    except vlmconv.PlanError as error:
        said = error.problems
    assert any(re.search("image_mean.*(absent|took)|absent.*image_mean|--set image_mean=", line) for line in said), said
    assert copy.convert(copy.folder, set="image_mean=[0.4,0.5,0.6]") == copy.convert(copy.clean)


def test_the_same_bytes_from_a_faulty_hub(copy, hub):
    copy.shard()
    hub.publish("someone/model", copy.folder)
    hub.faults = [mock_hub.status(503), mock_hub.drop_midway, mock_hub.Handler.reply, mock_hub.Handler.reply] * 20
    assert copy.convert("someone/model", threads=3) == copy.convert(copy.clean)


def test_a_hub_that_fails_mid_run_leaves_the_earlier_file(copy, hub):
    hub.publish("someone/model", copy.folder)
    earlier = copy.convert(copy.clean, outtype="f32")

    def fail_on_weights(handler, status, headers, body):
        handler.reply(*((500, {}, b"") if len(body) > 50_000 else (status, headers, body)))

    hub.faults = [fail_on_weights] * 99
    with pytest.raises(vlmconv.SourceError, match="HTTP 500"):
        copy.convert("someone/model")
    assert copy.out.read_bytes() == earlier


def in_memory(folder):
    from transformers import AutoConfig, AutoModel

    config = AutoConfig.from_pretrained(folder)
    config.text_config.update({"vocab_size": 8, "intermediate_size": 8, "pad_token_id": None})
    model = AutoModel.from_config(config, dtype=torch.float32)
    missing, _ = model.load_state_dict(renamed({r"^model\.": ""})(load_file(folder / WEIGHTS)), strict=False)
    assert all(name.startswith("text_model.") for name in missing)
    return model


def test_the_same_bytes_from_memory(copy):
    config, processor = (SMOLVLM.files[file] for file in ("config.json", "preprocessor_config.json"))
    expected = copy.convert(copy.clean)
    assert copy.convert(copy.take(), config=config, processor=processor) == expected
    assert copy.convert(in_memory(copy.clean), processor=processor) == expected
    assert copy.convert(in_memory(copy.clean), base=copy.clean) == expected


@pytest.mark.usefixtures("bitsandbytes")
def test_an_adapter_gives_the_file_of_pefts_merge(copy, tmp_path):
    model = tuned(in_memory(copy.clean), target_modules=["q_proj", "proj", "patch_embedding"], use_dora=True)
    model.save_pretrained(tmp_path / "lora")
    merged = copy.convert(copy.clean, lora=tmp_path / "lora", outtype="f32", threads=1)
    assert merged == copy.convert(tmp_path / "lora", outtype="f32", threads=3)
    assert merged == copy.convert(model, base=copy.clean, outtype="f32")
    plan = vlmconv.plan(tmp_path / "lora")
    assert plan.outtype == "bf16"
    assert f"merged {tmp_path}/lora: 5 tensors changed" in plan.notes
    theirs = vlmconv.convert(model.merge_and_unload(), tmp_path / "peft.gguf", base=copy.clean, outtype="f32").path
    ours = read_mmproj(copy.out).tensors
    for name, tensor in read_mmproj(theirs).tensors.items():
        np.testing.assert_allclose(ours[name].numpy(), tensor.numpy(), rtol=0, atol=1e-6)


@torch.compiler.set_stance("force_eager")
@pytest.mark.parametrize("copy", ["opengvlab"], indirect=True)
def test_a_4bit_tower_gives_the_file_of_its_dequantized_weights(copy, bitsandbytes):
    packed, plain = {}, copy.take()
    for name, values in plain.items():
        packed[name] = values
        if values.ndim == 2:
            packed[name], state = bitsandbytes.functional.quantize_4bit(values.float(), quant_type="nf4")
            packed |= {f"{name}.{key}": part.clone() for key, part in state.as_dict(packed=True).items()}
            state.shape = (values.numel() // 64, 64)  # Its AVX-512 kernel errs where a block spans two rows.
            plain[name] = bitsandbytes.functional.dequantize_4bit(packed[name], state).reshape(values.shape)
    save_file(plain, copy.folder / WEIGHTS)
    expected = copy.convert(copy.folder)
    copy.weights(lambda _: packed)
    assert copy.convert(copy.folder) == expected
    assert any("dequantized 22 tensors" in warning for warning in vlmconv.plan(copy.folder).warnings)


def changed(pattern, change):
    return lambda copy: copy.weights(lambda all_: {n: change(v) if pattern in n else v for n, v in all_.items()})


def architecture(name):
    return lambda copy: copy.json(lambda config: config | {"architectures": [name], "model_type": "other"})


def text_only(copy):
    write_json(copy.folder / "config.json", {"architectures": ["LlamaForCausalLM"], "model_type": "llama"})


def second_tower(tensors):
    return tensors | {name.removeprefix("model."): values + 1 for name, values in tensors.items()}


FC1 = "model.vision_model.encoder.layers.1.mlp.fc1.weight"
BROKEN = {
    "truncated": (lambda copy: os.truncate(copy.folder / WEIGHTS, 99_999), [WEIGHTS, "truncated"]),
    "lost-shard": (
        lambda copy: (copy.shard(), (copy.folder / "model-00002-of-00003.safetensors").unlink()),
        ["model-00002-of-00003.safetensors is missing"],
    ),
    "nan": (changed(FC1, lambda values: values.fill_diagonal_(float("nan"))), [FC1, "NaN"]),
    "shape": (changed(FC1, lambda values: values[:, :32]), [FC1, "[96, 32]"]),
    "packed": (changed(FC1, lambda values: values.view(torch.uint8)), [FC1, "U8"]),
    "no-projector": (lambda copy: copy.weights(without("connector")), ["connector.", "missing"]),
    "no-tower": (lambda copy: copy.weights(prefixed("backbone.")), ["found: backbone"]),
    "two-towers": (lambda copy: copy.weights(second_tower), ["two candidates"]),
    "mlx": (lambda copy: copy.weights(dict, {"format": "mlx"}), ["MLX"]),
    "mlx-unmarked": (changed("patch_embedding.weight", lambda values: values.permute(0, 2, 3, 1)), ["MLX"]),
    "no-config": (lambda copy: (copy.folder / "config.json").unlink(), ["config.json is missing", "--base"]),
    "blocks": (
        lambda copy: copy.json(lambda c: c | {"vision_config": c["vision_config"] | {"num_hidden_layers": 2**31 - 1}}),
        ["num_hidden_layers"],
    ),
    "text-only": (text_only, ["only the text model", "--base"]),
    "unknown": (architecture("SmolerVLMForChat"), ["neither vlmconv nor llama.cpp", "SmolVLMForConditionalGeneration"]),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_input_exits_2_and_leaves_the_earlier_file(copy, capsys, fault):
    earlier = copy.convert(copy.clean)
    spoil, words = BROKEN[fault]
    spoil(copy)
    assert main(["convert", str(copy.folder), "--outfile", str(copy.out)]) == 2
    message = capsys.readouterr().err
    assert all(word in message for word in words), message
    assert "Traceback" not in message
    assert copy.out.read_bytes() == earlier
    assert sorted(copy.out.parent.iterdir()) == [copy.folder, copy.out]


def test_a_folder_is_read_without_the_heavy_libraries(copy):
    code = "import sys, vlmconv; vlmconv.plan(sys.argv[1]); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code, copy.folder], capture_output=True, text=True, check=True)
    assert {"torch", "transformers", "huggingface_hub", "sentencepiece"}.isdisjoint(loaded.stdout.split())
