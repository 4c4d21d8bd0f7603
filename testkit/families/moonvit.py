from testkit.dynamic import named, with_tower
from testkit.families.kimi import KIMI, MOONSHOT, PIXELS, SIZES
from testkit.harness import Case, Tiny, image, renamed

LINEAR = renamed({r"\.proj\.0": ".linear_1", r"\.proj\.2": ".linear_2"})
GLM = named(KIMI, "Glm5vForConditionalGeneration", "glm5v").laid_out(*MOONSHOT)
K31 = with_tower(
    named(GLM, "KimiK31ForConditionalGeneration", "kimi_k31"), qkv_hidden_size=96, norm_type="rmsnorm",
    mm_projector_type="patchmergerv2", pos_emb_interpolation_mode="bilinear", activation_func="gelu_pytorch_tanh",
    attn_bias=False, linear_bias=False, patch_embed_proj_bias=False,
)  # fmt: skip
VL = Tiny({
    "config.json": {
        "architectures": ["KimiVLForConditionalGeneration"], "model_type": "kimi_vl",
        "text_config": {"hidden_size": 160},
        "vision_config": SIZES | {
            "model_type": "moonvit", "patch_size": 7, "init_pos_emb_height": 8, "init_pos_emb_width": 8,
            "merge_kernel_size": [2, 2],
        },
    },
    "preprocessor_config.json": PIXELS | {"in_token_limit": 300, "pad_input": True},
}).laid_out(*MOONSHOT, LINEAR, renamed({"^mm_projector": "multi_modal_projector"}))  # fmt: skip

#: Sizes for which the position table is stretched and shrunk.
RESIZED = [image(112, 84), image(42, 42)]

GLM5V = Case("glm-5v", GLM.laid_out(LINEAR), inputs=[image(112, 84)], layouts={"Moonshot's names": GLM},
             differs=[("letterboxing", image(75, 125))],
             remains={"resized twice": None, "token count": None})  # fmt: skip
KIMI_K31 = Case("kimi-k3.1", K31, inputs=[image(56, 56), image(75, 125), image(333, 141), image(20, 30)],
                layouts={"K3": named(K31, "KimiK3ForConditionalGeneration", "kimi_k3")})  # fmt: skip
KIMI_VL = Case("kimi-vl", VL, inputs=[image(56, 56)], remains={"position filter": 0.25},
               differs=[("position filter", RESIZED[0]), ("letterboxing", image(75, 125)),
                        ("token limits", image(28, 28))])  # fmt: skip
CASES = [GLM5V, KIMI_K31, KIMI_VL]
