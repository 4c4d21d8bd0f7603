"""Real models at their full size, without weights: each plans, or is refused for the reason that is true of it."""

import vlmconv
from testkit.harness.published import write_stand_in

UNKNOWN = "neither vlmconv nor llama.cpp's converter knows"
REFUSED = {
    "aya-vision-8b": UNKNOWN,
    "Kimi-K3": "holds no vision tower",  # Its fixture lists no tensors.
    "llava-onevision-qwen2-0.5b-ov-hf": UNKNOWN,
    "llava-onevision-qwen2-7b-ov-hf": UNKNOWN,
    "moondream": UNKNOWN,
    "Phi-3-vision": UNKNOWN,
}


def test_each_stand_in_plans_or_is_refused_for_its_reason(stand_ins, tmp_path):
    sources = sorted(path.parent for path in stand_ins.glob("*/tensors.json"))
    refused = {}
    for source in sources:
        folder = write_stand_in(source, tmp_path / source.name)
        try:
            vlmconv.plan(folder)
        except vlmconv.PlanError as error:
            refused[source.name] = str(error)
        (folder / "model.safetensors").unlink()  # Sparse, but gigabytes to any tool that copies it.
    assert len(sources) > len(refused)
    assert {name: error for name, error in refused.items() if REFUSED.get(name, "never") not in error} == {}
    assert REFUSED.keys() & {source.name for source in sources} == refused.keys()
