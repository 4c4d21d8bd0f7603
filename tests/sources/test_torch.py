"""Pickled checkpoints, and state dicts and models in memory."""

import os

import numpy as np
import pytest
import torch

from testkit.support import process
from tests.sources.kit import CONFIG, assert_tower, in_pieces, weights, write_json
from tests.sources.models import assert_weights, llava
from vlmconv.core.errors import SourceError, UsageError
from vlmconv.sources import open_checkpoint

BIN = "pytorch_model.bin"


def state():
    return {name: torch.from_numpy(values) for name, values in weights().items()}


@pytest.mark.parametrize("archive", [True, False])
@pytest.mark.parametrize("wrap", [lambda state: state, lambda state: {"state_dict": state, "step": 3}])
def test_a_single_pickle(tmp_path, archive, wrap):
    torch.save(wrap(state()), tmp_path / BIN, _use_new_zipfile_serialization=archive)
    (tmp_path / "training_args.bin").write_bytes(b"never read")
    assert_tower(open_checkpoint(tmp_path))


def test_only_the_towers_pickles_are_downloaded(hub, tmp_path, capfd):
    folder = tmp_path / "model"
    folder.mkdir()
    shards = {name: f"pytorch_model-0000{1 + (name[0] in 'el')}-of-00002.bin" for name in state()}
    for shard in set(shards.values()):
        torch.save({name: values for name, values in state().items() if shards[name] == shard}, folder / shard)
    write_json(folder / f"{BIN}.index.json", {"weight_map": shards})
    assert_tower(open_checkpoint(folder))
    hub.publish("someone/model", folder)
    assert_tower(open_checkpoint("someone/model"))
    assert not any("00002-of" in request.path for request in hub.requests)
    assert capfd.readouterr() == ("", "")


def test_a_pickle_on_the_hub_is_read_in_part_and_in_few_requests(hub, tmp_path):
    tower = weights(shapes={f"visual.blocks.{number}.weight": (64, 64) for number in range(40)})
    (tmp_path / "model").mkdir()
    held = {name: torch.from_numpy(values) for name, values in tower.items()}
    torch.save(held | {"embed_tokens.weight": torch.zeros(1 << 20)}, tmp_path / "model" / BIN)
    hub.publish("someone/model", tmp_path / "model")
    checkpoint = open_checkpoint("someone/model")
    checkpoint.expect(checkpoint.tensors[name] for name in tower)
    assert_tower(checkpoint, tower)
    assert len(hub.requests) < 15 and sum(request.sent for request in hub.requests) < 1 << 20


def test_a_pickle_runs_no_code(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(state() | {"extra": Marker()}, tmp_path / BIN)
    assert_tower(open_checkpoint(tmp_path))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("archive", [True, False])
def test_a_truncated_pickle(tmp_path, archive):
    torch.save(state(), tmp_path / BIN, _use_new_zipfile_serialization=archive)
    os.truncate(tmp_path / BIN, (tmp_path / BIN).stat().st_size - 99)
    with pytest.raises(SourceError, match=f"{BIN} is (truncated|damaged)"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize("archive", [True, False])
def test_a_pickle_gives_every_type_and_layout_without_torch(tmp_path, archive):
    values = torch.randn(6, 5, 4)
    held = {
        "permuted": values.permute(2, 0, 1),
        "strided": values[1:, 2],
        "scalar": values[3, 3, 3],
        "tail": values[4:],
    }
    held |= {"parameter": torch.nn.Parameter(values), "bf16": values.bfloat16(), "f16": values.half()}
    held |= {"f64": values.double(), "fp8": values.to(torch.float8_e4m3fn), "tagged": values.clone()}
    held["tagged"].note = "as trainers mark a tensor"
    torch.save(held | {"count": torch.arange(3)}, tmp_path / BIN, _use_new_zipfile_serialization=archive)
    tensors = open_checkpoint(tmp_path).tensors
    for name, expected in held.items():
        np.testing.assert_array_equal(in_pieces(tensors[name], 7), expected.detach().float().numpy().ravel(), name)
    script = (
        "import sys, vlmconv.sources as s; s.open_checkpoint(sys.argv[1]).tensors['bf16'].numpy(); print(*sys.modules)"
    )
    modules = process("-c", script, tmp_path).out.split()
    assert "vlmconv.sources.pickles" in modules and "torch" not in modules


def test_a_pickles_tensor_may_not_reach_beyond_its_storage(tmp_path):
    torch.save({"w": torch.zeros(201)}, tmp_path / BIN, _use_new_zipfile_serialization=False)
    data = (tmp_path / BIN).read_bytes()
    assert data.count(b"K\xc9\x85") == 1
    (tmp_path / BIN).write_bytes(data.replace(b"K\xc9\x85", b"K\xca\x85"))
    with pytest.raises(SourceError, match="'w' does not fit its data"):
        open_checkpoint(tmp_path).tensors["w"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_strided_scalar_and_trainable_tensors(dtype):
    values = torch.randn(6, 5, 4).to(dtype)
    held = {"a": values.permute(2, 0, 1), "b": values[1:, 2], "c": values[3, 3, 3], "d": torch.nn.Parameter(values)}
    held["e"] = values[:, 0, 0]
    for name, tensor in open_checkpoint(held, config=CONFIG).tensors.items():
        for step in (1, 7):
            np.testing.assert_array_equal(in_pieces(tensor, step), held[name].detach().float().numpy().ravel())


def test_a_dict_of_numpy_arrays():
    checkpoint = open_checkpoint(weights(), config=CONFIG, processor={"image_mean": np.array([0.5, 0.25, 1])})
    assert_tower(checkpoint)
    assert checkpoint.config().data == CONFIG
    assert checkpoint.processor("image").data == {"image_mean": [0.5, 0.25, 1]}


@pytest.mark.parametrize("wrap", [lambda model: model, torch.nn.DataParallel])
def test_a_model_is_seen_as_its_save_is(tmp_path, wrap):
    model = llava().to(torch.bfloat16)
    held = open_checkpoint(wrap(model))
    assert held.config().data["architectures"] == ["LlavaForConditionalGeneration"]
    assert_weights(held, model)
    model.save_pretrained(tmp_path)
    saved = open_checkpoint(tmp_path)
    assert {n: t.dtype for n, t in held.tensors.items()} == {n: t.dtype for n, t in saved.tensors.items()}
    assert held.config().data["vision_config"]["patch_size"] == saved.config().data["vision_config"]["patch_size"]


@pytest.mark.hub
def test_a_processor_object_gives_its_settings_and_tokens(smolvlm):
    from transformers import AutoProcessor

    held = open_checkpoint(weights(), processor=AutoProcessor.from_pretrained(smolvlm))
    saved = open_checkpoint(smolvlm)
    for key in ("image_mean", "image_std", "size", "max_image_size", "image_seq_len"):
        assert held.processor("image").data[key] == saved.processor("image").data[key]
    assert held.token_id("<image>") == saved.token_id("<image>")


def test_what_cannot_be_held(tmp_path):
    for hollow in (torch.empty(3, device="meta"), torch.empty(0)):
        with pytest.raises(SourceError, match="'w' holds no data"):
            open_checkpoint({"w": hollow}).tensors["w"]
    with pytest.raises(UsageError, match="must be a path, a hub id, a state dict or a model"):
        open_checkpoint(3)
    with pytest.raises(UsageError, match="go with a source in memory"):
        open_checkpoint(tmp_path, config=CONFIG)
