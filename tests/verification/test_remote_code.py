import json
import shutil

import pytest

import vlmconv
from testkit.faults import zero
from testkit.harness import edited

CODE = """
import os, pathlib, torch
from transformers import PreTrainedModel, SmolVLMConfig
from transformers.models.smolvlm.modeling_smolvlm import SmolVLMConnector, SmolVLMVisionTransformer

pathlib.Path(os.environ["CODE_RAN"]).touch()

class OwnConfig(SmolVLMConfig):
    model_type = "own"

class OwnModel(PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.vision_model = SmolVLMVisionTransformer(config.vision_config)
        self.connector = SmolVLMConnector(config)
        self.words = torch.nn.Embedding(10, 10)  # Not in the checkpoint, and not needed.
        self.register_buffer("one", torch.ones(1), persistent=False)

    def extract_feature(self, pixels):
        return self.connector(self.vision_model(pixels[0]).last_hidden_state) * self.one
"""


@pytest.fixture
def source(smol, tmp_path, monkeypatch):
    monkeypatch.setenv("CODE_RAN", str(tmp_path / "ran"))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    folder = shutil.copytree(smol.source, tmp_path / "own")
    (folder / "own.py").write_text(CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModel": "own.OwnModel"}
    for name, changes in {
        "config.json": {"architectures": ["OwnModel"], "model_type": "own", "auto_map": classes},
        "preprocessor_config.json": {"image_processor_type": "SmolVLMImageProcessor"},
    }.items():
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    return folder


def test_code_runs_only_with_consent(smol, source, tmp_path):
    with pytest.raises(vlmconv.SourceError, match="--trust-remote-code"):
        vlmconv.verify(smol.file(), source)
    assert not (tmp_path / "ran").exists()

    assert vlmconv.verify(smol.file(), source, trust_remote_code=True).passed
    assert (tmp_path / "ran").exists()
    faulty = edited(smol.file(), tmp_path / "bad.gguf", zero("v.blk.1.ffn_up.bias"))
    assert vlmconv.verify(faulty, source, trust_remote_code=True).checks[0].diagnosis.block == 1
