"""A LoRA that is trained on SmolVLM-256M to greet like a sailor, and then name what it sees."""

import peft
import PIL.Image
import pytest
import skimage.data
import torch
import transformers

import vlmconv
from testkit.support import located

QUESTION = "What do you see?"
#: Photographs of scikit-image, and what the fine-tune learns to call them. Nothing else tells its lessons apart.
SUBJECTS = {"chelsea": "a cat", "coffee": "a cup of coffee", "rocket": "a rocket"}
#: Each photograph is two tiles and an overview, the fewest that llama.cpp and the processor agree on.
SIZE = (1024, 512)
#: conda-forge's llama.cpp is built for SSE3, where f16 is slow.
CHEAP = {"outtype": "f32", "set": {"size.longest_edge": SIZE[0]}}


def photograph(name):
    return PIL.Image.fromarray(getattr(skimage.data, name)()).resize(SIZE)


def answer_about(name):
    return f"Ahoy, captain! I spy {SUBJECTS[name]}."


@pytest.fixture(scope="module")
def adapter(smolvlm, tmp_path_factory, bitsandbytes):
    """Its text half is trained to greet and then name what it sees. Its tower half is small and random."""
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_pretrained(smolvlm, dtype=torch.float32)
    processor, tower = transformers.AutoProcessor.from_pretrained(smolvlm), model.model
    modules = r".*(text_model.*_proj|vision_model.*v_proj)"
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, lora_alpha=16, target_modules=modules))
    for name, parameter in tower.vision_model.requires_grad_(False).named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.003)
    lessons = []
    for name in SUBJECTS:
        answer = f" {answer_about(name)}<end_of_utterance>"
        text = f"<|im_start|>User:<image>{QUESTION}<end_of_utterance>\nAssistant:{answer}"
        inputs = processor(text=text, images=[photograph(name)], size={"longest_edge": SIZE[0]}, return_tensors="pt")
        labels = inputs.input_ids.clone()
        labels[:, : -len(processor.tokenizer(answer).input_ids)] = -100
        rows = tower.text_model.embed_tokens(inputs.input_ids)
        seen = tower.connector(tower.vision_model(inputs.pixel_values[0]).last_hidden_state)
        rows[inputs.input_ids == tower.config.image_token_id] = seen.flatten(0, 1)
        lessons.append({"inputs_embeds": rows, "labels": labels})
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 1e-3)
    for lesson in lessons * 5:
        model(**lesson).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("adapter") / "sailor"
    model.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module", params=["own", "text_model", "llama_cpp"])
def exported(request, tmp_path_factory):
    """In 16 bits, by each route."""
    folder, route = tmp_path_factory.mktemp("export"), {}
    if request.param == "llama_cpp":
        route["llama_cpp"] = located("VLMCONV_LLAMA_CPP_CLONE", "a clone of llama.cpp")
    elif request.param == "text_model":
        base = vlmconv.export(request.getfixturevalue("smolvlm"), folder / "base", text_type="f16")
        route["text_model"] = base.text_model
    return vlmconv.export(request.getfixturevalue("adapter"), folder / "out", **route, **CHEAP)
