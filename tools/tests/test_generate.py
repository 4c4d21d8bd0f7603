"""tools/generate.py gives transformers' logits, from an image file, an mmproj and a text GGUF."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
import transformers

from testkit.families.gemma3 import PALIGEMMA
from testkit.families.kanana import KANANA
from testkit.families.qwen_vl import QWEN_VL
from testkit.harness import Case, Workbench, image
from testkit.harness.checks import EXACT
from testkit.text_decoders import TOKENS, randomized, text_config, token_ids, write_text_model
from tools.generate import generate, main
from vlmconv.verification.metrics import relative_error

STEPS = 4
PICTURE = image(56, 56)


@dataclass
class Run:
    """The arguments of `generate`, and the logits that transformers gives at each step."""

    files: tuple[Path, Path, Path]
    prompt: str
    logits: np.ndarray

    def errors(self, **options):
        steps = generate(*self.files, self.prompt, STEPS, **options)
        return [relative_error(ours[None], theirs[None]) for (_, ours), theirs in zip(steps, self.logits, strict=True)]


def prepared(bench, architecture, decoder, head):
    PIL.Image.fromarray(PICTURE.pixels).save(bench.folder / "picture.png")
    text_model = write_text_model(bench.folder / "text.gguf", architecture, decoder, head)
    return text_model, bench.file("f16"), bench.folder / "picture.png"


def greedy(model, **inputs):
    options = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": None}
    return torch.cat(model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits)


@pytest.mark.parametrize(
    ("checkpoint", "architecture", "before", "after"),
    [(QWEN_VL, "qwen", ["See ", "<img>"], ["</img>", "\nWho"]), (KANANA, "llama", ["<bos>", "Human "], ["\nAI"])],
    ids=["Qwen-VL", "Kanana-V"],
)
def test_causal_models(tmp_path, checkpoint, architecture, before, after):
    bench = Workbench(Case("causal", checkpoint), tmp_path)
    reference = bench.references["vision"]
    rows = torch.tensor(reference.embed(reference.preprocess(PICTURE)))
    model = randomized(transformers.AutoModelForCausalLM.from_config(text_config(architecture, rows.shape[1])))
    table = model.get_input_embeddings().weight
    prefix = torch.cat([table[token_ids(*before)], rows, table[token_ids(*after)]])
    files = prepared(bench, architecture, model.model, model.lm_head)
    run = Run(files, "".join([*before, "<image>", *after]), greedy(model, inputs_embeds=prefix[None]).numpy())
    assert max(run.errors()) < EXACT
    assert run.errors(bidirectional=True)[0] > 10 * EXACT


@pytest.fixture(scope="module", params=["gemma", "gemma2"])
def paligemma(request, tmp_path_factory):
    """Here transformers runs the whole model, from the pixels on."""
    bench = Workbench(Case("paligemma", PALIGEMMA), tmp_path_factory.mktemp("paligemma"))
    reference = bench.references["vision"]
    config = reference.config
    config.text_config, config.image_token_index = text_config(request.param, config.projection_dim), 0
    model = randomized(transformers.PaliGemmaForConditionalGeneration(config))
    for part in reference.parts:
        model.model.get_submodule(part).load_state_dict(reference.model.get_submodule(part).state_dict())
    ids = torch.tensor([[0] * reference.count(PICTURE) + token_ids("<bos>", "caption en\n")])
    inputs = {"input_ids": ids, "token_type_ids": torch.zeros_like(ids), "attention_mask": torch.ones_like(ids)}
    logits = greedy(model, **inputs, **reference.preprocess(PICTURE)).numpy()
    files = prepared(bench, request.param, model.model.language_model, model.lm_head)
    return Run(files, "<image><bos>caption en\n", logits)


def test_paligemma_matches_with_a_bidirectional_prefix(paligemma):
    assert max(paligemma.errors()) < EXACT


def test_paligemma_is_another_model_when_causal(paligemma):
    assert paligemma.errors(bidirectional=False)[0] > 10 * EXACT


def test_the_command_prints_the_likeliest_tokens(paligemma, capfd):
    main([*map(str, paligemma.files), paligemma.prompt, "--limit", str(STEPS)])
    text = "".join(TOKENS[token] for token in paligemma.logits.argmax(1))
    assert capfd.readouterr().out == text.replace("▁", " ").replace("<0x0A>", "\n") + "\n"


def test_bad_input_is_named(paligemma, tmp_path):
    _, mmproj, picture = map(str, paligemma.files)
    model = randomized(transformers.AutoModelForCausalLM.from_config(text_config("llama", 64)))
    narrow = str(write_text_model(tmp_path / "narrow.gguf", "llama", model.model, model.lm_head))
    with pytest.raises(SystemExit, match="rows of 160 values, but the text model takes 64"):
        main([narrow, mmproj, picture, "<image>"])
    with pytest.raises(SystemExit, match="must hold <image> once"):
        main([narrow, mmproj, picture, "no picture"])
