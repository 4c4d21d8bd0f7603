import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import save_file

import vlmconv
from testkit.support import Editable, process
from testkit.synthetic import Synthetic


@pytest.mark.parametrize("outtype", ["auto", "f16", "q8_0"])
def test_folder_name_shards_order_and_stored_type(tiny, tmp_path, outtype):
    tiny.folder = tmp_path / "другое имя"
    tiny.config |= {"_name_or_path": "someone/else", "transformers_version": "1.0"}
    (tiny.save() / "model.safetensors").unlink()
    names = random.Random(1).sample(sorted(tiny.tensors), len(tiny.tensors))
    shards = {name: f"model-{index % 3}.safetensors" for index, name in enumerate(names)}
    for shard in set(shards.values()):
        save_file({name: tiny.tensors[name] for name in names if shards[name] == shard}, tiny.folder / shard)
    (tiny.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    sources = (tiny.folder, Synthetic().write(tmp_path / "bf16"))
    assert len({vlmconv.convert(source, tmp_path, outtype=outtype).path.read_bytes() for source in sources}) == 1


def test_threads_hash_seed_locale_and_kernel(tmp_path):
    source = Editable(tmp_path / "wide", ffn=16384).save()
    files = set()
    for seed, (kernel, locale) in enumerate([("", "C"), ("portable", "C.UTF-8"), ("numpy", "tr_TR.UTF-8")], 1):
        flags = ("--outtype", "q8_0", "--tensor-type", "ffn_up.weight=f16", "--threads", seed**2)
        environment = {"VLMCONV_KERNEL": kernel, "PYTHONHASHSEED": str(seed), "LC_ALL": locale}
        assert process("-m", "vlmconv", "convert", source, "-o", tmp_path / "a.gguf", *flags, **environment).status == 0
        files.add((tmp_path / "a.gguf").read_bytes())
    assert len(files) == 1


def test_the_library_is_silent_and_safe_from_several_threads(tiny, tmp_path, mmproj, capfd):
    tiny.save()
    with ThreadPoolExecutor(8) as pool:
        paths = [tmp_path / f"{index % 3}.gguf" for index in range(16)]
        list(pool.map(lambda path: vlmconv.convert(tiny.folder, path, outtype="f16"), paths))
    assert {path.read_bytes() for path in paths} == {mmproj.read_bytes()}
    assert capfd.readouterr() == ("", "")
