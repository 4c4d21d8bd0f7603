from testkit.harness import Case, Tiny, as_saved, image, prefixed, renamed
from testkit.harness.checkpoints import write_files

TOWER = {
    "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4, "image_size": 150,
    "patch_size": 7, "rope_theta": 10000.0,
}  # fmt: skip
PIXELS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "size": {"longest_edge": 130}}
TOKENS = {"tokenizer_config.json": {"added_tokens_decoder": {"12": {"content": "[IMG_BREAK]"}}}}
TABLE = "language_model.model.embed_tokens.weight"


def model(name, model_type, **settings):
    config = {
        "architectures": [f"{name}ForConditionalGeneration"],
        "model_type": model_type,
        "text_config": {"model_type": "mistral", "hidden_size": 160, "rms_norm_eps": 1e-5},
        "vision_config": TOWER | {"model_type": "pixtral", "hidden_act": "silu"},
        "vision_feature_layer": -1,
    }
    return Tiny({"config.json": config | settings, "preprocessor_config.json": PIXELS} | TOKENS, {TABLE: (20, 160)})


PIXTRAL = model("Llava", "llava", vision_feature_select_strategy="full")
MISTRAL3 = model("Mistral3", "mistral3", spatial_merge_size=2)
LIGHTON = model("LightOnOCR", "mistral3", spatial_merge_size=2).but({"text_config.rms_norm_eps": 1e-6})
MERGING = {
    "mm_projector_id": "patch_merge", "spatial_merge_size": 2, "add_pre_mm_projector_layer_norm": True,
    "adapter_bias": False, "max_image_size": 140,
}  # fmt: skip
TEKKEN = {"tekken.json": {"special_tokens": [{"rank": 12, "token_str": "[IMG_BREAK]"}]}}


def mistral_names(tensors):
    """Mistral's names, and its order of the rows of Q and K."""
    tensors = dict(tensors)
    for name in [name for name in tensors if ".q_proj." in name or ".k_proj." in name]:
        tensors[name] = tensors[name].view(4, 2, 8, 64).transpose(1, 2).reshape(64, 64)
    return renamed({
        "vision_tower": "vision_encoder", r"\.([qkvo])_proj": r".w\1", "gate_proj": "w1", "down_proj": "w2",
        "up_proj": "w3", r"multi_modal_projector\.norm": "pre_mm_projector_norm", r"multi_modal_projector\.": "",
        "linear_1": "vision_language_adapter.w_in", "linear_2": "vision_language_adapter.w_out",
        TABLE: "tok_embeddings.weight",
    })(tensors)  # fmt: skip


def mistral(tiny, tower, files=()):
    def write(folder):
        params = {"params.json": {"dim": 160, "norm_eps": 1e-6, "vision_encoder": TOWER | tower}}
        tiny.laid_out(mistral_names, files=params | dict(files))(folder)
        (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
        return folder

    return write


def without_processor(folder):
    """transformers' weights beside Mistral's settings, as Mistral Small 3.2 is published."""
    MISTRAL3.laid_out(as_saved, files={"config.json": MISTRAL3.files["config.json"]})(folder)
    return write_files(folder, TEKKEN | {"params.json": {"dim": 160, "vision_encoder": TOWER | MERGING}})


WITH_PROCESSOR = {"preprocessor_config.json": PIXELS}
ODD = [image(75, 125), image(333, 190)]

CASES = [
    Case(
        "pixtral",
        PIXTRAL.laid_out(as_saved),
        inputs=ODD,
        layouts={
            "model-prefix": PIXTRAL.laid_out(renamed({r"\.model\.": "."}), prefixed("model.")),
            "mistral": mistral(PIXTRAL, {"image_break_token_id": 12}, WITH_PROCESSOR),
        },
    ),
    Case(
        "mistral3",
        MISTRAL3.laid_out(as_saved),
        inputs=ODD,
        layouts={"mistral": mistral(MISTRAL3, MERGING | {"image_break_token_id": -1}, WITH_PROCESSOR | TEKKEN)},
    ),
    Case(
        "lightonocr",
        LIGHTON.laid_out(prefixed("model.")),
        inputs=[image(112, 70), image(75, 50)],
        differs=[("letterboxing", image(75, 125))],
        shows={"markers": lambda bench: bench.prompt(image(112, 70)) == "<|im_start|>#<|im_end|>"},
        layouts={
            "saved": LIGHTON.but(
                {"architectures": ["LightOnOcrForConditionalGeneration"], "model_type": "lighton_ocr"}
            ).laid_out(renamed({"^vision": "model.vision"}))
        },
    ),
    Case("mistral-alone", mistral(MISTRAL3, MERGING, TEKKEN), inputs=ODD[1:], variant=True),
    Case("no-processor", without_processor, inputs=ODD[1:], variant=True),
    Case("feature-layer", PIXTRAL.but({"vision_feature_layer": -2, "vision_config.hidden_act": None}), variant=True),
    Case("merge-3", MISTRAL3.but({"spatial_merge_size": 3, "multimodal_projector_bias": True}), variant=True),
]
