from testkit.families.qwen import LIMITS, model
from testkit.harness import Case, image

TOWER = {"embed_dim": 64, "mlp_ratio": 1.5, "hidden_size": 160, "hidden_act": "gelu_pytorch_tanh"}
SARASHINA = model("Sarashina2VisionForCausalLM", "sarashina2_vision", TOWER, LIMITS | {"resample": 2})

CASES = [
    Case(
        "sarashina2",
        SARASHINA,
        inputs=[image(84, 252)],
        differs=[("final norm", image(112, 84)), ("resize filter", image(333, 500))],
        shows={"markers": lambda bench: bench.prompt(image(84, 84)).startswith("<|vision_start|>")},
        options={"accept": "final-norm"},
        remains={"final norm": 2e-3, "resize filter": None, "token count": None},
    )
]
