from testkit.families.qwen import LIMITS, WINDOWED, model
from testkit.harness import Case, image, prefixed

TOWER = WINDOWED | {"num_key_value_heads": 2}
EXAONE = model("Exaone4_5_ForConditionalGeneration", "exaone4_5", TOWER, LIMITS).laid_out(prefixed("model."))

CASES = [Case("exaone-4.5", EXAONE, inputs=[image(333, 500), image(41, 30), image(70, 154)])]
