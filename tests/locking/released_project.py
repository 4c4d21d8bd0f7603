"""The project for which vlmconv 0.1.0 wrote `ggml-quantizer.lock`."""

import numpy as np

from tests.support import Editable
from vlmconv.api.plan import draft_source
from vlmconv.quant.blocks import LAYOUTS
from vlmconv.quant.calibration import Calibration, Rewrites, fingerprint
from vlmconv.quant.feedback import Inputs

TARGETS = {
    "mix": 'outtype = "q4_k_m"',
    "budget": 'max_size = "1M"',
    "calibrated": 'max_size = "1M"\ncalibrate = "saved.calibration"',
}


def write_project(folder):
    source = Editable(folder / "tiny", width=256, ffn=512, blocks=1).save()
    tensors, random = draft_source(source, {})[0].tensors, np.random.default_rng(0)
    widths = {name: tensors[name].shape[1] for name in sorted(tensors) if "blk" in name and tensors[name].shape[1:]}
    inputs = {
        name: Inputs(np.float32(random.integers(1, 9, width)), np.float16(random.integers(-9, 9, (width, 8)) / 32))
        for name, width in widths.items()
    }
    errors = {name: {type_: 1 / (type_.nbytes((256,)) - 100) ** 2 for type_ in LAYOUTS} for name in inputs}
    calibration = Calibration(fingerprint(tensors, inputs), Rewrites(), inputs, errors)
    (folder / "saved.calibration").write_bytes(calibration.to_bytes())
    tables = (f'[targets.{name}]\nsource = "tiny"\noutfile = "{name}.gguf"\n{TARGETS[name]}\n' for name in TARGETS)
    (folder / "vlmconv.toml").write_text("".join(tables))
