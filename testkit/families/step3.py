from testkit.dynamic import PIXELS, named, with_tower
from testkit.harness import Case, Tiny, as_saved, image

#: Large patches, since the runtime fixes the side of a window at 504 pixels.
STEP = Tiny({
    "config.json": {
        "architectures": ["Step3p7ForConditionalGeneration"], "model_type": "step3p7",
        "text_config": {"hidden_size": 160}, "understand_projector_stride": 2, "projector_bias": False,
        "vision_config": {
            "model_type": "perception_encoder", "width": 64, "layers": 2, "heads": 4, "mlp_ratio": 1.5,
            "image_size": 672, "patch_size": 42, "layer_norm_eps": 1e-2, "hidden_act": "quick_gelu",
        },
    },
    "preprocessor_config.json": PIXELS | {"resample": 2},
})  # fmt: skip
#: No processor file, as StepFun publishes it; and a table of a window's size, so that windows can be compared.
VL = with_tower(
    named(Tiny({"config.json": STEP.files["config.json"]}), "StepVLForConditionalGeneration", "step_robotics"),
    image_size=504,
)

CASES = [
    Case(
        "step-3.7",
        STEP.laid_out(as_saved),
        inputs=[image(300, 210), image(20, 100)],
        differs=[
            ("position smoothing", image(200, 100)),
            ("coarse overview", image(1000, 700)),
            ("size rounding", image(210, 50)),
        ],
        layouts={"memory": STEP},
        sides=(60, 1100),
        remains={"position smoothing": 0.3, "coarse overview": 0.3},
    ),
    Case("step3-vl", VL.laid_out(as_saved), inputs=[image(400, 130), image(101, 333)], variant=True),
]
