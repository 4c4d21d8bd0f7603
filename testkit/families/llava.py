from safetensors.torch import save_file

from testkit.harness import Case, Tiny, as_saved, image, prefixed, renamed, video
from testkit.harness.checkpoints import write_files
from testkit.harness.checks import EXACT
from vlmconv.runtime.libmtmd import Mtmd

CLIP = {
    "model_type": "clip_vision_model", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3,
    "num_attention_heads": 4, "image_size": 42, "patch_size": 7, "layer_norm_eps": 1e-2,
}  # fmt: skip
PIXELS = {
    "image_mean": [0.4, 0.5, 0.6], "image_std": [0.21, 0.26, 0.31], "resample": 3,
    "size": {"shortest_edge": 42}, "crop_size": {"height": 42, "width": 42},
}  # fmt: skip
#: Heights and widths. No pair has its mirror image, so that exchanging the two shows.
PINPOINTS = [[42, 84], [84, 84], [126, 42], [84, 126]]


def model(name, model_type, **settings):
    config = {"architectures": [f"{name}ForConditionalGeneration"], "model_type": model_type, "vision_config": CLIP}
    text = {"text_config": {"model_type": "llama", "hidden_size": 160, "num_attention_heads": 2}}
    return Tiny({"config.json": config | text | settings, "preprocessor_config.json": PIXELS | settings})


def siglip(tiny, size=42):
    tower = {"vision_config.model_type": "siglip_vision_model", "vision_config.image_size": size}
    return tiny.but(tower | {"vision_feature_select_strategy": "full"})


LLAVA = model("Llava", "llava")
NEXT = model("LlavaNext", "llava_next", image_grid_pinpoints=PINPOINTS)
NEXT_VIDEO = model("LlavaNextVideo", "llava_next_video", image_grid_pinpoints=PINPOINTS)
VIDEO = model("VideoLlava", "video_llava")
STRETCHING = {"image_processor_type": "SiglipImageProcessor", "size": {"height": 45, "width": 45}, "crop_size": None}
SIGLIP = siglip(LLAVA, 45).but(STRETCHING, "preprocessor_config.json")
SIGLIP = Tiny(SIGLIP.files, extra={"vision_tower.head.probe": (1, 1, 64)})

ORIGINAL = {
    "architectures": ["LlavaLlamaForCausalLM"], "model_type": "llava", "hidden_size": 160, "mm_vision_tower": "tower",
    "mm_projector_type": "mlp2x_gelu", "mm_vision_select_layer": -2, "mm_vision_select_feature": "patch",
}  # fmt: skip
ANYRES = {
    "image_aspect_ratio": "anyres",
    "mm_patch_merge_type": "spatial_unpad",
    "image_grid_pinpoints": [pair[::-1] for pair in PINPOINTS],
}
WHOLE_CLIP = {"model_type": "clip", "text_config": {"hidden_size": 32}, "vision_config": CLIP}


def original(tiny, settings=(), tower=WHOLE_CLIP, prefix="vision_model.", holds_tower=False):
    """The layout of LLaVA's own code, with the tower in a folder beside the weights."""

    def write(folder):
        files = {"config.json": ORIGINAL | dict(settings), "tower/config.json": tower}
        write_files(folder, files | {"tower/preprocessor_config.json": tiny.files["preprocessor_config.json"]})
        tensors = tiny.tensors()
        named = {prefix + n.partition(".")[2]: t for n, t in tensors.items() if n.startswith("vision_tower.")}
        own = renamed({
            r"^vision_tower\.": "vision_tower.vision_tower.vision_model.", "multi_modal_projector": "mm_projector",
            "linear_1": "0", "linear_2": "2", "^": "model.",
        })({name: t for name, t in tensors.items() if holds_tower or "vision_tower" not in name})  # fmt: skip
        save_file(own, folder / "model.safetensors")
        # Where the model holds its tower, the named one differs, as it does after training.
        save_file({name: t * (1 + holds_tower) for name, t in named.items()}, folder / "tower/model.safetensors")
        return folder

    return write


def takes_frames_as_images(bench):
    clip = video(42, 42, 2)
    with Mtmd(bench.file()) as runtime:
        return runtime.count(clip) == 2 * runtime.count(image(42, 42)) != bench.references["video"].count(clip)


ROUNDED = image(50, 70)
SMALLER = {"exact_clip": False}
ACCEPTED = {"accept": "tile-order"}
#: Of the model's first block, after the added ones.
SWAP = ("v.blk.2.attn_q.weight", "v.blk.2.attn_k.weight")
TILED = {"tile order": EXACT, "token count": EXACT}
CASES = [
    Case(
        "llava",
        LLAVA.laid_out(renamed({"^vision_tower": "vision_tower.vision_model"})),
        swap=SWAP,
        inputs=[image(75, 75)],
        differs=[("letterboxing", image(60, 40))],
        layouts={
            "saved": LLAVA.laid_out(as_saved),
            "model-prefix": LLAVA.laid_out(prefixed("model.")),
            "original": original(LLAVA, {"image_aspect_ratio": "pad"}),
            "original-bare-tower": original(LLAVA, tower=CLIP, prefix=""),
        },
    ),
    Case("no-exact-clip", LLAVA, options=SMALLER, remains={"class-token shift": EXACT},
         differs=[("class-token shift", image(42, 42))], variant=True),
    Case("joined-layers", LLAVA.but({"vision_feature_layer": [-1, 0, 2]}), inputs=[image(75, 75)], variant=True),
    Case("clip-stretched", LLAVA.but({"size": {"height": 42, "width": 42}}, "preprocessor_config.json"),
         inputs=[image(101, 53)], variant=True),
    Case(
        "next",
        NEXT.laid_out(as_saved),
        options=ACCEPTED,
        swap=SWAP,
        remains=TILED,
        inputs=[image(101, 53), image(50, 131), image(30, 37)],
        differs=[("tile order", image(84, 42)), ("tile rounding", ROUNDED)],
        layouts={"original": original(NEXT, ANYRES, holds_tower=True)},
    ),
    Case("next-no-exact-clip", NEXT, options=ACCEPTED | SMALLER, differs=[("class-token shift", image(84, 42))],
         variant=True),
    Case("next-siglip", siglip(NEXT).but({"vision_feature_layer": [-3, -1]}), inputs=[image(101, 53)], options=ACCEPTED,
         variant=True),
    Case("next-flat", original(NEXT, ANYRES | {"mm_patch_merge_type": "flat"}), inputs=[image(101, 53)],
         options=ACCEPTED, variant=True),
    Case("next-spatial", original(NEXT, ANYRES | {"mm_patch_merge_type": "spatial"}), options=ACCEPTED, variant=True),
    Case("siglip", SIGLIP, remains={}, inputs=[image(75, 75), image(131, 50), image(31, 37)], variant=True,
         layouts={"original": original(SIGLIP, tower=SIGLIP.files["config.json"]["vision_config"])}),
    Case("siglip-plain", SIGLIP, options={"runtime": "plain"}, differs=[("letterboxing", image(60, 40))], variant=True),
    Case("last-layer", LLAVA.but({"vision_feature_layer": -1, "multimodal_projector_bias": False}), variant=True),
    Case("repeated-layer", LLAVA.but({"vision_feature_layer": [2, 1, -2], "vision_config.hidden_act": "gelu"}),
         variant=True),
    Case("square-ffn", LLAVA.but({"vision_config.intermediate_size": 64}), variant=True),
    Case("plain", LLAVA, options={"runtime": "plain"}, differs=[("class token", None)], variant=True),
    Case("markers", original(LLAVA, {"mm_use_im_start_end": True}), variant=True,
         shows={"markers": lambda bench: bench.prompt(image(42, 42)) == "#"}),
    Case("next-video", NEXT_VIDEO.laid_out(as_saved), options=ACCEPTED, swap=SWAP, remains=TILED,
         shows={"video frames": takes_frames_as_images}),
    Case("video-llava", VIDEO.laid_out(as_saved), swap=SWAP),
]  # fmt: skip
