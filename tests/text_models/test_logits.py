"""With the text GGUF that vlmconv writes, libllama gives the logits of transformers and of PEFT."""

import numpy as np
import peft
import pytest
import torch
from torch import nn

from testkit.harness.checkpoints import seeded
from tests.exporting.text_models import runtime_logits
from tests.text_models.checkpoints import KINDS, PROMPT, generate, logits, written
from vlmconv.mmproj.reader import read_gguf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft", "ignore::RuntimeWarning:peft")
#: Of float32 sums in another order. Gemma's GELU is a 16-bit table in ggml.
EXACT, GELU = 2e-5, 3e-3


def error(ours, theirs):
    return np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)


@pytest.mark.parametrize("name", KINDS)
def test_logits_match_with_and_without_an_adapter(tmp_path, name):
    model = generate(base := tmp_path / "base", name)
    limit, plain = GELU if name.startswith("Gemma") else EXACT, logits(model)
    assert read_gguf(file := written(base)).metadata["general.architecture"].value == KINDS[name].architecture
    assert error(runtime_logits(file, prompt=PROMPT), plain) < limit

    modules = [key for key, module in model.named_modules() if isinstance(module, nn.Linear) and key != "lm_head"]
    stacks = [key for key, each in model.named_parameters() if ".experts." in key and name != "Inkling 2"]
    settings = peft.LoraConfig(r=3, lora_alpha=5, target_modules=modules, target_parameters=stacks or None)
    tuned = peft.get_peft_model(model, settings).eval().requires_grad_(False)
    for key, parameter in tuned.named_parameters():
        if "lora_" in key:
            parameter.copy_(torch.tensor(0.3 * seeded(key, parameter.shape)))
    tuned.save_pretrained(tmp_path / "adapter")
    assert error(plain, logits(tuned)) > 0.1
    assert error(runtime_logits(written(base, lora=[tmp_path / "adapter"]), prompt=PROMPT), logits(tuned)) < limit
