"""Installs the package in new environments, so these tests need a package index."""

import json
import shutil
import sys
from pathlib import Path

import pytest

from testkit.support import BLOCK, ROOT
from tests.locking.conftest import MANIFEST

PLUGIN = """
import vlmconv
from vlmconv import Names, Vision

BLOCK = {"n1": "ln1", "n2": "ln2", "qkv": vlmconv.Split("attn_q", "attn_k", "attn_v"), "o": "attn_out",
         "up": "ffn_up", "down": "ffn_down"}

@vlmconv.register(vlmconv.Model("Owl", ["OwlModel"]))
class Owl(vlmconv.Converter):
    projector = "idefics3"
    names = Names("eye.{block}", "v.blk.{block}", BLOCK) | Names(
        "eye", "", {"patch": "v.patch_embd", "places": "v.position_embd", "out": "mm.model.fc"}
    )

    def hparams(self, config):
        keys = {"projector.scale_factor": 2, "preproc_image_size": 112}
        return Vision.from_config(config.section("vision_config"), self.processor, keys=keys)
"""


@pytest.fixture(scope="module")
def repository(run, tmp_path_factory):
    """A git repository of the working tree's files."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "vlmconv", folder / "vlmconv", ignore=shutil.ignore_patterns("*.so", "__pycache__"))
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", ".pre-commit-hooks.yaml", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "commit -m first"):
        run("git", *command.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def dist(run, repository):
    run(sys.executable, "-m", "build", cwd=repository)  # The sdist, and the wheel from that.
    return repository / "dist"


@pytest.fixture(scope="module")
def venv(run, dist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder, cwd=folder)
    run(folder / "bin/pip", "install", *dist.glob("*.whl"), cwd=folder)
    return folder


@pytest.mark.parametrize("form", ["wheel", "sdist without a compiler", "git without a compiler"])
def test_it_installs_and_runs(run, venv, dist, repository, tiny, tmp_path, mmproj, form):
    if form != "wheel":
        what = f"git+{repository.as_uri()}" if "git" in form else next(dist.glob("*.tar.gz"))
        flags = ("--force-reinstall", "--no-deps", "--no-cache-dir")
        run(venv / "bin/pip", "install", *flags, what, cwd=tmp_path, CC="false")
    outcome = run(venv / "bin/vlmconv", "convert", tiny.save(), "--outtype", "f16", "--verbose", cwd=tmp_path)
    assert (tmp_path / "mmproj-tiny-f16.gguf").read_bytes() == mmproj.read_bytes()
    assert ("kernel: numpy" in outcome.err) == ("without" in form)
    assert list(venv.glob("lib/*/site-packages/vlmconv/py.typed"))


def test_the_environment_is_light(venv):
    assert not {"torch", "transformers"} & {path.name for path in venv.glob("lib/*/site-packages/*")}
    assert sum(path.lstat().st_size for path in (venv / "lib").rglob("*")) < 200e6


def test_an_installed_copy_needs_no_clone(run, venv, tiny, mmproj, tmp_path):
    cmake_file = Path(run(venv / "bin/vlmconv", "--cmake-file", cwd=tmp_path).out.strip())
    assert cmake_file.is_relative_to(venv) and "function(vlmconv_add_mmproj" in cmake_file.read_text()
    hint = run(venv / "bin/vlmconv", "verify", mmproj, "--source", tiny.save(), cwd=tmp_path, status=2).err
    assert f"Run: {venv}/bin/python" in hint and "-m pip install 'torch>=2.6'" in hint


def test_a_plugin_adds_a_family(run, venv, tiny, tmp_path):
    plugin = tmp_path / "plugin"
    plugin.mkdir()
    (plugin / "owl.py").write_text(PLUGIN)
    (plugin / "pyproject.toml").write_text(
        '[project]\nname = "owl"\nversion = "1"\n[project.entry-points."vlmconv.families"]\nowl = "owl"\n'
    )
    parts = {"norm1": "n1", "norm2": "n2", "attn.qkv": "qkv", "attn.proj": "o", "mlp.fc1": "up", "mlp.fc2": "down"}
    modules = {f"{BLOCK}.{old}": f"eye.0.{new}" for old, new in parts.items()}
    modules["vision_model.embeddings.patch_embedding"] = "eye.patch"
    old = tiny.tensors
    tiny.tensors = {f"{modules[m]}.{part}": old[f"{m}.{part}"] for m in modules for part in ("weight", "bias")}
    tiny.tensors["eye.places.weight"] = old["vision_model.embeddings.position_embedding"][0, 1:]
    tiny.tensors["eye.out.weight"] = old["mlp1.1.weight"]
    tiny.config = {"architectures": ["OwlModel"], "vision_config": tiny.tower | {"num_hidden_layers": 1}}
    del tiny.config["vision_config"]["architectures"]
    command = (venv / "bin/vlmconv", "convert", tiny.save(), "--json")
    assert "neither vlmconv nor llama.cpp" in run(*command, cwd=tmp_path, status=2).err
    run(venv / "bin/pip", "install", plugin, cwd=tmp_path)
    result = json.loads(run(*command, cwd=tmp_path).out)
    assert result["family"] == "Owl" and "Owl" in run(venv / "bin/vlmconv", "models", cwd=tmp_path).out
    run(venv / "bin/vlmconv", "inspect", result["path"], cwd=tmp_path)


def test_the_pre_commit_hook(run, repository, tiny, tmp_path, tmp_path_factory, cli):
    home = tmp_path_factory.mktemp("pre-commit")
    revision = run("git", "rev-parse", "HEAD", cwd=repository).out.strip()
    hooks = {"repos": [{"repo": repository.as_uri(), "rev": revision, "hooks": [{"id": "vlmconv-check"}]}]}
    (tmp_path / ".pre-commit-config.yaml").write_text(json.dumps(hooks))
    (tmp_path / "vlmconv.toml").write_text(MANIFEST)
    tiny.save()
    cli("lock")

    environment = {"PRE_COMMIT_HOME": str(home), "CC": "false"}  # The wheel's test compiles the kernels.

    def commit(status):
        run("git", "add", ".", cwd=tmp_path)
        outcome = run("git", "commit", "-m", "change", cwd=tmp_path, status=status, **environment)
        run("git", "reset", "--hard", cwd=tmp_path)
        return outcome.err

    run("git", "init", cwd=tmp_path)
    stages = ("--hook-type=pre-commit", "--hook-type=commit-msg")
    run(sys.executable, "-m", "pre_commit", "install", *stages, cwd=tmp_path, PRE_COMMIT_HOME=str(home))
    assert commit(0).count("Passed") == 1
    assert list(home.glob("*/*/lib/*/site-packages/numpy")) and not list(home.glob("*/*/lib/*/site-packages/torch"))

    (tmp_path / "vlmconv.toml").write_text(MANIFEST.replace("q8_0", "f16"))
    assert "likely cause: options" in commit(1)
    (tiny.folder / "preprocessor_config.json").write_text(json.dumps(tiny.processor | {"image_std": [1, 2, 3]}))
    assert "likely cause: config" in commit(1)
    tiny.tensors[f"{BLOCK}.ls1"][0] += 1
    tiny.save()
    assert "likely cause: weights" in commit(1)
