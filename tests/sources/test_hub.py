"""The hub source against a mock: each fault ends in the right bytes or a clear error."""

import json
import logging
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from huggingface_hub import constants, file_download, hf_hub_download, hf_hub_url
from hypothesis import given
from hypothesis import strategies as st

from tests.sources import mock_hub as faults
from tests.sources.kit import (
    INDEX,
    assert_tower,
    in_pieces,
    review,
    save,
    save_sharded,
    tower_names,
    weights,
    write_json,
)
from vlmconv.core.errors import SourceError
from vlmconv.sources import is_known_hub_id, keep_downloads, open_checkpoint
from vlmconv.sources.hub import open_repository, readahead, session, transfer

REPO = "someone/model"
LARGE = weights(shapes={"embed_tokens.weight": (64, 256), "visual.weight": (128, 256)})


@pytest.fixture
def hub(hub, monkeypatch):
    """huggingface_hub 0.36 downloads with its own copy of the address."""
    template = "HUGGINGFACE_CO_URL_TEMPLATE"
    monkeypatch.setattr(file_download, template, getattr(constants, template), raising=False)
    assert hf_hub_url(REPO, "file").startswith(hub.url)
    return hub


@pytest.fixture
def large(hub, tmp_path):
    """A 128 KiB tensor whose header has been read."""
    hub.publish(REPO, save(tmp_path / "model", LARGE))
    checkpoint = open_checkpoint(REPO)
    tensor = checkpoint.tensors["visual.weight"]
    checkpoint.expect([tensor])
    hub.requests.clear()
    return checkpoint, tensor


def test_a_tower_may_lie_in_a_folder_of_the_repository(hub, tmp_path):
    folder = save(tmp_path / "model", {"projector.weight": weights()["projector.weight"]})
    save(folder / "tower")
    hub.publish(REPO, folder)
    assert_tower(open_checkpoint(REPO).with_tower("tower"))


def test_only_the_tower_is_fetched_and_in_few_requests(hub, tmp_path):
    shapes = {f"visual.blocks.{number}.weight": (64, 64) for number in range(30)}
    tensors = weights(shapes=shapes | {f"layers.{number}.weight": (128, 128) for number in range(60)})
    commit = hub.publish(REPO, save_sharded(tmp_path / "model", tensors, count=2))
    checkpoint = open_checkpoint(REPO)
    tower = [checkpoint.tensors[name] for name in shapes]
    assert not any("00002-of" in request.path for request in hub.requests)
    assert sum(request.sent for request in hub.requests) < 20_000
    hub.requests.clear()
    checkpoint.expect(tower)
    assert_tower(checkpoint, tensors)
    assert [request.sent for request in hub.requests] == [30 * 64 * 64 * 4]
    assert (checkpoint.commits, checkpoint.name, checkpoint.local_inputs()) == ({REPO: commit}, "model", [])
    assert not (tmp_path / "cache").exists()


def test_one_row_of_the_text_table_costs_one_row(hub, large):
    checkpoint, _ = large
    row = checkpoint.tensors["embed_tokens.weight"].slice(12, 13)
    checkpoint.expect([row])
    np.testing.assert_array_equal(row.numpy(), LARGE["embed_tokens.weight"][12:13])
    assert [request.sent for request in hub.requests] == [256 * 4]


@pytest.mark.parametrize(
    "fault",
    [faults.hang_up, faults.ignore_range, faults.wrong_range, faults.portal, faults.stall]
    + [faults.status(code) for code in (429, 500, 502, 503, 504)],
)
def test_a_passing_fault_ends_in_the_right_bytes(hub, large, fault, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.3)
    hub.faults = [fault]
    assert_tower(large[0], LARGE)
    assert not hub.faults


@pytest.mark.parametrize("fault", [faults.drop_midway, faults.short_body, faults.stall_midway])
def test_a_retry_resumes_where_it_broke(hub, large, fault, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.5)
    hub.faults = [fault]
    assert_tower(large[0], LARGE)
    assert hub.requests[1].start == hub.requests[0].start + 64 * 1024


def test_failures_are_counted_anew_after_progress(hub, large):
    hub.faults = [faults.drop_midway, faults.hang_up, faults.hang_up] * 4
    assert_tower(large[0], LARGE)
    assert sum(request.sent for request in hub.requests) == 128 * 1024


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.status(503), "tried 5 times: HTTP 503"),
        (faults.hang_up, "the connection broke"),
        (faults.stall, "no answer for 0.1 s"),
        (faults.wrong_range, "another range"),
        (faults.ignore_range, "ignores range requests. Run `hf download someone/model`"),
        (faults.status(429, {"Retry-After": "3600"}), "asks to wait 3600 s"),
        (faults.status(429, {"Retry-After": "Fri, 31 Dec 2100 23:59:59 GMT"}), "asks to wait"),
        (faults.status(429, {"RateLimit": '"api";r=0;t=900'}), "asks to wait 900 s"),
        (faults.status(404, {"X-Error-Code": "EntryNotFound"}), "missing on the hub"),
        (faults.status(503, {"X-Error-Message": "Down for repairs"}), "the hub says: 'Down for repairs'"),
    ],
)
def test_a_lasting_fault_ends_in_a_clear_error(hub, large, fault, message, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.1 if fault is faults.stall else 30)
    monkeypatch.setattr(transfer, "_LONGEST_SKIP", 1000)
    hub.faults = [fault] * 9
    with pytest.raises(SourceError, match=f"someone/model/model.safetensors.*{message}"):
        large[1].numpy()


def test_retry_after_is_obeyed(hub, large):
    waits = []

    class Clock(threading.Event):
        def wait(self, timeout):
            waits.append(timeout)

    hub.faults = [faults.status(429, {"Retry-After": "7"})]
    size = len(next(iter(hub.commits.values()))["model.safetensors"])
    url = f"{hub.url}/{REPO}/resolve/main/model.safetensors"
    assert transfer.Client(REPO, "main").range(url, "file", 8, 9, size, Clock()).tobytes() == b"{"
    assert waits == [7]


def test_a_wait_is_announced_unless_quiet(hub, cli, tiny):
    hub.publish(REPO, tiny.save())
    for flags, count in (((), 1), (("--quiet",), 0)):
        hub.faults = [faults.status(429)]
        outcome = cli("convert", REPO, "--dry-run", *flags)
        assert outcome.status == 0
        assert outcome.err.count("warning: waiting 0.001 s for the hub, which answers HTTP 429") == count


def test_an_expired_address_is_asked_for_anew(hub, large):
    with faults.MockHub() as storage:
        storage.commits, storage.faults = hub.commits, [faults.status(403)]
        hub.faults = [faults.redirect(storage)] * 2
        assert_tower(large[0], LARGE)
    assert len(hub.requests) == len(storage.requests) == 2


def test_an_endpoint_that_is_closed_or_no_address(hub, monkeypatch):
    with faults.MockHub() as closed:
        pass
    for endpoint, message in ((closed.url, r"cannot connect \(.*refused"), ("nowhere", "Check HF_ENDPOINT")):
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        with pytest.raises(SourceError, match=message):
            open_checkpoint(REPO)


def test_a_cached_pipeline_is_found_offline(hub, tmp_path, monkeypatch):
    save(tmp_path / "pipeline/text_encoder")
    commit = hub.publish(REPO, tmp_path / "pipeline")
    hf_hub_download(REPO, "text_encoder/config.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    repository = open_repository(REPO, None)
    assert repository.commit == commit and repository.is_local("text_encoder/config.json")


def test_cancelling_frees_a_reader_that_waits_on_a_stalled_server(hub, large):
    checkpoint, tensor = large
    asked = threading.Event()
    hub.faults = [lambda *answer: (asked.set(), faults.stall(*answer))]
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(tensor.numpy)
        assert asked.wait(30)
        checkpoint.expect(())
        with pytest.raises(SourceError, match="cancelled"):
            reading.result(5)


def test_a_branch_that_moves_mid_run_and_pins(hub, tmp_path):
    first = hub.publish(REPO, save_sharded(tmp_path / "first"))
    checkpoint = open_checkpoint(REPO)
    second = hub.publish(REPO, save_sharded(tmp_path / "second", weights(1)))
    hub.publish(REPO, tmp_path / "first", "refs/pr/1")
    assert_tower(checkpoint)
    assert open_checkpoint(REPO).commits == {REPO: second}
    assert_tower(open_checkpoint(REPO, revision="main", pins={REPO: first}))
    assert_tower(open_checkpoint(REPO, revision="refs/pr/1"))
    empty = tmp_path / "empty"
    empty.mkdir()
    assert open_checkpoint(empty, base=f"{REPO}@{first}").commits == {REPO: first}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (faults.status(403, {"X-Error-Code": "GatedRepo"}), "is gated. Accept its terms at .*hf auth login"),
        (faults.status(401, {"X-Error-Code": "RepoNotFound"}), "Check the spelling; if it is private.*HF_TOKEN"),
        (faults.status(404, {"X-Error-Code": "RevisionNotFound"}), "no branch, tag or commit 'main'"),
        (faults.status(401, {"X-Error-Message": "Invalid credentials in Authorization header"}), "rejected the token"),
        (faults.status(403, {"X-Error-Code": "GatedRepo", "X-Error-Message": "Awaiting review"}), "gated.*Awaiting"),
        (faults.status(403, {"X-Error-Message": "Quota \x1b[2Jused"}), r"refused .* says: 'Quota \\x1b\[2Jused'"),
        (faults.portal, "not valid JSON"),
    ],
)
def test_a_refusal_says_what_to_do_and_is_not_retried(hub, fault, message):
    hub.faults = [fault]
    with pytest.raises(SourceError, match=message):
        open_checkpoint(REPO)
    assert len(hub.requests) == 1


def test_the_token_reaches_no_other_origin_log_message_or_file(hub, large, tmp_path, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    with faults.MockHub() as storage:
        storage.commits = hub.commits
        hub.faults = [faults.redirect(storage)] * 9
        assert_tower(large[0], LARGE)
        large[0].expect(())
        storage.faults = [faults.status(403)] * 5
        with pytest.raises(SourceError, match="403 Forbidden from the storage") as caught:
            large[1].numpy()
    assert {request.token for request in hub.requests} == {"Bearer hf_madeUpForTests"}
    assert {request.token for request in storage.requests} == {None}
    assert "signed" not in str(caught.value)
    assert "madeUp" not in caplog.text + str(caught.value)
    assert capfd.readouterr() == ("", "")
    assert not any(b"madeUp" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())


def test_the_cache_serves_online_offline_and_when_the_hub_is_down(hub, tmp_path, monkeypatch):
    commit = hub.publish(REPO, save(tmp_path / "model"))
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(REPO, file)
    hub.requests.clear()
    assert_tower(open_checkpoint(REPO))
    assert not any("/resolve/" in request.path for request in hub.requests)

    hub.faults = [faults.status(503)] * 5
    checkpoint = open_checkpoint(REPO)
    assert_tower(checkpoint)
    assert any(f"Took the cached commit {commit[:12]}" in warning for warning in review(checkpoint).warnings)

    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    checkpoint = open_checkpoint(REPO)
    assert_tower(checkpoint)
    assert checkpoint.commits == {REPO: commit}
    with pytest.raises(SourceError, match="HF_HUB_OFFLINE is set"):
        open_checkpoint("someone/other")
    assert not hub.requests


REFUSALS = [
    faults.status(401, {"X-Error-Message": "Invalid credentials in Authorization header"}),
    faults.status(404, {"X-Error-Code": "RepoNotFound"}),
    faults.status(403),
    faults.portal,
]


@pytest.mark.parametrize("fault", REFUSALS)
def test_a_model_that_is_whole_in_the_cache_converts_when_the_hub_refuses(hub, tmp_path, fault):
    commit = hub.publish(REPO, save(tmp_path / "model"))
    hf_hub_download(REPO, "config.json")
    hub.faults = [fault]
    with pytest.raises(SourceError, match=r"cache lacks .*someone/model.*, and .*hf download"):
        assert_tower(open_checkpoint(REPO))
    hf_hub_download(REPO, "model.safetensors")
    for revision in (None, commit):
        hub.faults = [fault]
        assert_tower(checkpoint := open_checkpoint(REPO, revision=revision))
        assert any("Took the cached commit" in warning for warning in review(checkpoint).warnings)
    assert is_known_hub_id(REPO) and not is_known_hub_id("clients/stage1", checkpoint)


def test_the_cache_serves_for_a_gated_branch_that_moved_but_not_for_one_that_is_gone(hub, tmp_path):
    first = hub.publish(REPO, save(tmp_path / "model"))
    for file in ("config.json", "model.safetensors"):
        hf_hub_download(REPO, file)
    second = hub.publish(REPO, save(tmp_path / "model", weights(1)))
    assert open_checkpoint(REPO).commits == {REPO: second}
    hub.faults = [faults.Handler.reply] * 2 + [faults.status(401, {"X-Error-Code": "GatedRepo"})]
    assert open_checkpoint(REPO).commits == {REPO: first}
    hub.faults = [faults.status(404, {"X-Error-Code": "RevisionNotFound"})]
    with pytest.raises(SourceError, match="no branch"):
        open_checkpoint(REPO)


def test_a_mirror_without_the_tree_of_files(hub, tmp_path):
    commit = hub.publish(REPO, save(tmp_path / "model"))
    described = {"sha": commit, "siblings": [{"rfilename": file} for file in hub.commits[REPO, commit]]}
    hub.faults = [lambda handler, *_: handler.reply(200, {}, json.dumps(described).encode()), faults.status(404)]
    assert_tower(open_checkpoint(REPO))
    hub.faults = [faults.Handler.reply, faults.status(404)]
    with pytest.raises(SourceError, match="does not list the files"):
        open_checkpoint(REPO)


def test_a_mirror_that_redirects_to_the_hub_passes_the_token_on(hub, large, monkeypatch):
    with faults.MockHub() as origin:
        monkeypatch.setattr(session, "HUB_ORIGINS", (origin.url,))
        origin.commits, hub.faults = hub.commits, [faults.redirect(origin)]
        assert_tower(large[0], LARGE)
    assert [request.token for request in origin.requests] == ["Bearer hf_madeUpForTests"]
    hub.faults = [faults.redirect(hub)] * 20
    with pytest.raises(SourceError, match="RedirectError"):
        open_checkpoint(REPO)


def test_several_passes_fetch_each_byte_once(hub, tmp_path):
    size = (save(tmp_path / "model", LARGE) / "model.safetensors").stat().st_size
    hub.publish(REPO, tmp_path / "model")

    def fetched(*names):
        checkpoint = open_checkpoint(REPO)
        checkpoint.expect(checkpoint.tensors[name] for name in names)
        for name in names:
            np.testing.assert_array_equal(in_pieces(checkpoint.tensors[name], 5000), LARGE[name].ravel())
        return sum(request.sent for request in hub.requests if "safetensors" in request.path)

    with keep_downloads(tmp_path) as kept:
        assert fetched("visual.weight") == fetched("visual.weight") == size - 64 * 1024
        kept.freeze()
        assert fetched(*LARGE) == size
        assert fetched(*LARGE) == size + 64 * 1024
    assert fetched("visual.weight") > 2 * size
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


def test_a_stale_index_on_the_hub_is_not_believed_quietly(hub, tmp_path):
    folder = save_sharded(tmp_path / "model")
    index = json.loads((folder / INDEX).read_text())["weight_map"]
    index["visual.patch.weight"] = index.pop("visual.blocks.0.fc.bias")
    write_json(folder / INDEX, {"weight_map": index})
    hub.publish(REPO, folder)
    checkpoint = open_checkpoint(REPO)
    np.testing.assert_array_equal(checkpoint.tensors["visual.patch.weight"].numpy(), weights()["visual.patch.weight"])
    assert "omits visual.blocks.0.fc.bias" in review(checkpoint).problems[0]


def test_a_sharded_mlx_save_is_known_before_any_tensor_is_asked_for(hub, tmp_path):
    folder = save(tmp_path / "model", file="a.safetensors", metadata={"format": "mlx"})
    write_json(folder / INDEX, {"weight_map": dict.fromkeys(weights(), "a.safetensors")})
    hub.publish(REPO, folder)
    with pytest.raises(SourceError, match="saved by MLX"):
        review(open_checkpoint(REPO), roots=["renamed"])


def test_an_adapter_on_the_hub_finds_its_base_there_and_never_on_this_machine(hub, tmp_path):
    update = {"base_model.model.projector.weight": weights(1)["projector.weight"]}
    adapter = save(tmp_path / "adapter", update, None, "adapter_model.safetensors")
    write_json(adapter / "adapter_config.json", {"base_model_name_or_path": REPO})
    commits = {REPO: hub.publish(REPO, save(tmp_path / "model")), "someone/lora": hub.publish("someone/lora", adapter)}
    checkpoint = open_checkpoint("someone/lora")
    checkpoint.expect(checkpoint.tensors[name] for name in tower_names(checkpoint.tensors))
    assert_tower(checkpoint, weights() | {"projector.weight": weights(1)["projector.weight"]})
    assert checkpoint.commits == commits
    write_json(adapter / "adapter_config.json", {"base_model_name_or_path": str(tmp_path / "model")})
    hub.publish("someone/lora", adapter)
    with pytest.raises(SourceError, match="Name it with --base"):
        open_checkpoint("someone/lora")


@given(
    announced=st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, 200), st.integers(0, 55)), max_size=12),
    order=st.randoms(),
)
def test_reading_ahead_gives_the_right_bytes_in_any_order(announced, order):
    content = {"a": np.arange(255, dtype=np.uint8), "b": np.arange(255, 0, -1, dtype=np.uint8)}
    ranges = [(file, start, start + length) for file, start, length in announced]
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"WINDOW": 16, "SPAN": 7, "GAP": 3}.items():
            patch.setattr(readahead, name, value)
        ahead = readahead.ReadAhead(lambda file, start, stop, _: content[file][start:stop], ranges)
    reads = [*ranges, *ranges, ("a", 0, 255)]
    order.shuffle(reads)
    for file, start, stop in reads:
        np.testing.assert_array_equal(ahead.read(file, start, stop), content[file][start:stop])


def test_reading_ahead_uses_several_connections_and_bounded_memory(monkeypatch):
    for name, value in {"WINDOW": 1 << 18, "SPAN": 1 << 17}.items():
        monkeypatch.setattr(readahead, name, value)
    together, fetched = threading.Barrier(4), []

    def fetch(file, start, stop, cancel):
        fetched.append(stop - start)
        if start < 4 << 17:
            together.wait(30)
        return np.zeros(stop - start, np.uint8)

    tracemalloc.start()
    ahead = readahead.ReadAhead(fetch, [("a", 0, 1 << 25)])
    for start in range(0, 1 << 25, 1 << 16):
        ahead.read("a", start, start + (1 << 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(fetched) == 1 << 25
    assert peak < (readahead.KEPT + 3) << 18


@pytest.mark.hub
def test_the_real_hub_gives_the_bytes_of_the_downloaded_folder(smolvlm, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    remote = open_checkpoint("HuggingFaceTB/SmolVLM-256M-Instruct", revision=smolvlm.name)
    local = open_checkpoint(smolvlm)
    names = [name for name in local.tensors if name.startswith("vision_model.encoder.layers.3.")]
    assert len(names) == 16
    remote.expect(remote.tensors[name] for name in names)
    for name in names:
        np.testing.assert_array_equal(in_pieces(remote.tensors[name], 500_000), local.tensors[name].numpy().ravel())
    assert remote.processor("image") == local.processor("image")
    assert remote.token_id("<image>") == local.config().data["image_token_id"]
