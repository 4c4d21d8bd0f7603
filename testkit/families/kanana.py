import torch

from testkit.harness import Case, Tiny, image

NAMES = {"architectures": ["KananaVForConditionalGeneration"], "model_type": "kanana-1.5-v"}
KANANA = Tiny(
    {
        "config.json": NAMES | {
            "text_config": {"model_type": "kanana-1.5-3b-instruct", "hidden_size": 160},
            "vision_config": {"model_type": "kanana-1.5-v-visual-encoder", "depth": 3, "embed_dim": 64,
                              "hidden_size": 64, "hidden_act": "quick_gelu", "mlp_ratio": 3, "num_heads": 4,
                              "patch_size": 4, "spatial_merge_size": 2, "temporal_patch_size": 2},
            "projector_config": {"projector_type": "dynamic-c-abs", "depth": 2, "encoder_hidden_size": 64,
                                 "feature_layer_index": -1, "hidden_size": 96, "merge_size": 2, "mlp_depth": 2,
                                 "output_hidden_size": 160, "pos_emb": True, "pos_emb_size": 81},
        },
        "preprocessor_config.json": {"min_pixels": 640, "max_pixels": 6400, "merge_size": 2, "patch_size": 4},
    },
    # A faint signal, so that the fixed epsilon of the norm after it shows.
    values={r"b1\.conv3\.conv": lambda values: values / 128},
)  # fmt: skip
OTHER = {"feature_layer_index": -2, "pos_emb": False, "depth": 1, "mlp_depth": 3, "hidden_size": 64}


def with_projector(changes):
    return KANANA.but({f"projector_config.{key}": value for key, value in changes.items()})


def with_class_row(tensors):
    table = tensors["abstractor.pos_emb"]
    return tensors | {"abstractor.pos_emb": torch.cat([torch.ones_like(table[:, :1]), table], 1)}


CASES = [
    Case("kanana-v", KANANA, inputs=[image(56, 40), image(75, 125), image(21, 13)],
         layouts={"class row": KANANA.laid_out(with_class_row)}),
    Case("kanana-v-earlier-layer", with_projector(OTHER), inputs=[image(61, 35)], variant=True),
]  # fmt: skip
