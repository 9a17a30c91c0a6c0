"""Models from the Hub, through the real Hub library and hf_xet, against a mock."""

import json
import random
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import pytest
import transformers
from huggingface_hub import constants, hf_hub_download, snapshot_download

from mock_hub import REPO, has_no_call_left
from sideloop import LoadError
from sideloop_engine.checkpoints import hub as hub_requests
from sideloop_engine.checkpoints.checkpoint import read_checkpoint
from sideloop_engine.checkpoints.files import ModelFiles
from sideloop_engine.checkpoints.gguf.choosing import model_files
from sideloop_engine.system import progress
from support import DEADLINE, eventually, refused, run_python

WEIGHTS = "model.safetensors"
TOKENIZER = {name: name.encode() for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")}
SMALL = TOKENIZER | {"config.json": b"{}", "generation_config.json": b"{ }", "additional_chat_templates/a.jinja": b"a"}
MODEL = SMALL | {WEIGHTS: b"weights"}
SHARDS = {f"model-0000{number}-of-00002.safetensors": b"shard %d" % number for number in (1, 2)}
SHARDED = SMALL | SHARDS | {f"{WEIGHTS}.index.json": json.dumps({"weight_map": {n: n for n in SHARDS}}).encode()}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": b"factors"}
PARTS = {f"Q8_0/m-Q8_0-0000{number}-of-00002.gguf": b"part %d" % number for number in (1, 2)}
GGUF = {"m-Q4_K_M.gguf": b"four", "m-UD-Q4_K_M.gguf": b"dynamic", "m-Q2_K.gguf": b"two"} | PARTS
LISTING, CONTENT = rf"GET /api/models/{REPO}(/revision/\w+)?$", f"GET .*/{WEIGHTS}"


class Cancelled(BaseException):
    pass


def opened(tag="", revision=None, gguf_file=None, check_cancelled=lambda: None, **options):
    return model_files(REPO + tag, gguf_file, revision, False, check_cancelled, **options)


def read(files, names):
    return {name: files.fetch(name).read_bytes() for name in names}


def go_offline(hub):
    hub.faults["."] = [503] * 100


@pytest.mark.parametrize(("by_sideloop", "revision"), [(True, None), (False, None), (True, "dev"), (False, "commit")])
@pytest.mark.parametrize(
    ("published", "tag", "used"),
    [
        (MODEL, "", MODEL),
        (SHARDED, "", SHARDED),
        (ADAPTER, "", ADAPTER),
        (TOKENIZER, "", TOKENIZER),
        (MODEL, "", SMALL),
        (GGUF, "", ["m-Q4_K_M.gguf"]),
        (GGUF, ":q8_0", PARTS),
    ],
    ids=["model", "shards", "adapter", "tokenizer", "a model's tokenizer", "default tag", "parts"],
)
def test_what_is_on_disk_needs_no_request(hub, published, tag, used, by_sideloop, revision):
    commit = hub.publish(published | {"README.md": b""}, revision or "main")
    revision = commit if revision == "commit" else revision
    if by_sideloop:
        read(opened(tag, revision), used)
    else:
        snapshot_download(REPO, revision=revision, allow_patterns=list(used))
    assert sorted(hub.downloaded()) == sorted(used)
    hub.requests.clear()
    files = ModelFiles(REPO, revision, False, lambda: None) if used in (TOKENIZER, SMALL) else opened(tag, revision)
    assert read(files, used) == {name: published[name] for name in used}
    assert not files.fetch("unheard-of.bin").exists()
    assert (hub.requests, files.commit, files.is_offline) == ([], commit, False)
    assert not huggingface_hub.scan_cache_dir().warnings


def test_what_transformers_left_needs_no_request_once_it_is_whole(hub, tiny_folder):
    published = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    tokenizer = {name: content for name, content in published.items() if name.startswith(("tok", "chat"))}

    def asks(*makers):
        shutil.rmtree(constants.HF_HUB_CACHE, ignore_errors=True)
        for maker in makers:
            maker.from_pretrained(REPO)
        hub.requests.clear()
        ModelFiles(REPO, None, False, lambda: None)
        return bool(hub.requests)

    hub.publish(published)
    assert not asks(transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    assert (opened().fetch(WEIGHTS).is_file(), hub.requests) == (True, [])
    assert asks(transformers.AutoTokenizer)
    assert asks(transformers.AutoModelForCausalLM)
    hub.publish(tokenizer)
    assert not asks(transformers.AutoTokenizer)


@pytest.mark.parametrize("is_listed", [True, False])
@pytest.mark.parametrize("missing", ["chat_template.jinja", "generation_config.json", "tokenizer.json", *SHARDS])
def test_a_partial_snapshot_is_completed(hub, tmp_path, missing, is_listed):
    published = SHARDED | {"special_tokens_map.json": b"{}", "added_tokens.json": b"{}"}
    hub.publish(published)
    snapshot_download(REPO, ignore_patterns=missing)
    if not is_listed:
        shutil.rmtree(next(tmp_path.glob("hub/*/trees")))
    hub.requests.clear()
    files = opened()
    assert hub.requests
    assert (files.folder / missing).is_file() == (missing not in SHARDS)
    assert read(files, published) == published


def test_a_partial_snapshot_serves_when_the_hub_is_out_of_reach(hub):
    hub.publish(MODEL | {"pytorch_model.bin": b"pickle"})
    snapshot_download(REPO, ignore_patterns=WEIGHTS)
    go_offline(hub)
    files = opened()
    assert (files.is_offline, WEIGHTS in files.filenames(), files.size_of(WEIGHTS)) == (True, False, None)


def test_a_lone_gguf_file_serves_only_where_it_is_named(hub):
    hub.publish(GGUF)
    for name in ("m-Q2_K.gguf", "m-UD-Q4_K_M.gguf"):
        hf_hub_download(REPO, name)
    hub.requests.clear()
    assert opened(":Q2_K").chosen == opened(gguf_file="m-Q2_K.gguf").chosen == "m-Q2_K.gguf"
    assert hub.requests == []
    assert opened(fetch_chosen=False).chosen == opened(":Q4_K_M").chosen == "m-Q4_K_M.gguf"
    assert opened(":Q8_0").chosen == min(PARTS)


def test_an_adapter_without_a_listing_serves_once_its_tokenizer_is_known(hub):
    hub.publish(ADAPTER)
    for name in ADAPTER:
        hf_hub_download(REPO, name)
    go_offline(hub)
    assert opened().is_offline
    hub.faults.clear()
    with pytest.raises(huggingface_hub.errors.EntryNotFoundError):
        hf_hub_download(REPO, "tokenizer_config.json")
    hub.requests.clear()
    assert (read(opened(), ADAPTER), hub.requests) == (ADAPTER, [])


def test_a_load_keeps_to_one_commit_and_one_without_weights_is_not_kept(hub):
    hub.publish(MODEL)
    begun = opened()
    hub.publish(MODEL | {WEIGHTS: b"newer"})
    later = opened()
    assert (begun.fetch(WEIGHTS).read_bytes(), later.fetch(WEIGHTS).read_bytes()) == (b"weights", b"newer")


def test_additional_chat_templates_reach_the_tokenizer(hub, tiny_folder):
    published = {path.name: path.read_bytes() for path in tiny_folder.iterdir()}
    hub.publish(published | {"additional_chat_templates/tool_use.jinja": b"tools"})
    with opened().for_transformers() as folder:
        assert transformers.AutoTokenizer.from_pretrained(folder).chat_template["tool_use"] == "tools"


def test_a_model_on_disk_imports_nothing_heavy(hub, tiny_folder):
    hub.publish(MODEL | GGUF)
    opened().fetch(WEIGHTS)
    opened(":Q2_K")
    code = """
        import sys
        from sideloop_engine.checkpoints.gguf.choosing import model_files
        for name in sys.argv[1:]:
            files = model_files(name, None, None, False, lambda: None)
            assert files.fetch(weights := files.chosen or "model.safetensors").is_file() and files.size_of(weights)
        print(*sys.modules)
    """
    env = {"HF_HUB_CACHE": constants.HF_HUB_CACHE, "HF_ENDPOINT": hub.url}
    done = run_python(code, REPO, f"{REPO}:Q2_K", tiny_folder, env=env)
    assert done.returncode == 0, done.stderr
    heavy = {"torch", "transformers", "gguf", "httpx", "httpx2", "tqdm", "huggingface_hub.utils"}
    assert not heavy & set(done.stdout.split())


@pytest.mark.parametrize(("published", "tag", "weights"), [(SHARDED, "", SHARDS), (GGUF, ":Q8_0", PARTS)])
def test_an_update_takes_over_only_once_its_weights_have_arrived(hub, published, tag, weights):
    older = hub.publish(published)
    read(opened(tag), weights)
    newer = hub.publish(published | {name: b"new " + content for name, content in weights.items()})
    hub.faults[f"GET .*{max(weights)}"] = [400]  # the last of them
    with pytest.raises(LoadError, match="could not be fetched"):
        read(opened(tag, update=True), weights)
    hub.requests.clear()
    assert (read(files := opened(tag), weights), files.commit, hub.requests) == (weights, older, [])
    read(opened(tag, update=True), weights)
    go_offline(hub)
    assert opened(tag).commit == newer
    with pytest.raises(LoadError, match="503"):
        opened(tag, update=True)


def test_before_download_precedes_each_file(hub):
    hub.publish(MODEL)
    counts = []
    for _ in range(2):
        opened(before_download=lambda: counts.append(len(hub.downloaded()))).fetch(WEIGHTS)
    assert counts == list(range(len(MODEL)))


@pytest.mark.parametrize("uses_xet", [False, True], ids=["http", "xet"])
def test_a_watcher_is_told_how_far_a_download_has_got(hub, uses_xet):
    if uses_xet:
        pytest.importorskip("hf_xet")
    hub.uses_xet, steps = uses_xet, []
    hub.publish(SMALL | {WEIGHTS: random.Random(0).randbytes(25_000_000)})
    with progress.watched(steps.append):
        opened().fetch(WEIGHTS)
    shown = list(filter(None, steps))
    assert steps[-1] is None
    assert shown or uses_xet  # which may have it all by its first report
    assert [step.fraction for step in shown] == sorted(step.fraction for step in shown)
    assert all(re.fullmatch(rf"Downloading {WEIGHTS}: [\d.]+ MB of 25 MB", step.text) for step in shown)


def test_a_gguf_file_is_found_and_sized_without_downloading_it(hub):
    hub.publish(GGUF)
    files = opened(fetch_chosen=False)
    assert (files.chosen, files.size_of(files.chosen), files.size_of("other")) == ("m-Q4_K_M.gguf", 4, None)
    assert hub.downloaded() == []
    assert files.fetch(files.chosen).read_bytes() == b"four"


@pytest.mark.parametrize("uses_xet", [False, True], ids=["http", "xet"])
def test_cancelling_hangs_up_and_spares_other_downloads(hub, tmp_path, uses_xet, capfd):
    if uses_xet:
        pytest.importorskip("hf_xet")
    ours, theirs = (random.Random(seed).randbytes(2**23) for seed in (0, 1))
    hub.uses_xet, cancelled = uses_xet, threading.Event()
    hub.publish(SMALL | {WEIGHTS: ours, "theirs.safetensors": theirs})
    hub.faults["GET /xorbs" if uses_xet else r"GET .*\.safetensors"] = ["trickle"] * 2

    def check_cancelled():
        if cancelled.is_set():
            raise Cancelled

    with ThreadPoolExecutor() as pool:
        try:
            other = pool.submit(hf_hub_download, REPO, "theirs.safetensors")
            load = pool.submit(opened(check_cancelled=check_cancelled).fetch, WEIGHTS)
            assert all(hub.trickling.acquire(timeout=DEADLINE) for _ in range(2))
            cancelled.set()
            assert isinstance(load.exception(DEADLINE), Cancelled)
            assert hub.hung_up.wait(DEADLINE)
            eventually(has_no_call_left)
        finally:
            hub.release.set()
        with open(other.result(DEADLINE), "rb") as file:
            assert file.read() == theirs
    assert not list(tmp_path.rglob("*.incomplete"))
    assert opened().fetch(WEIGHTS).read_bytes() == ours
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize("fault", [429, 500, 503, "drop", "cut"])
@pytest.mark.parametrize("request_pattern", [LISTING, f"HEAD .*/{WEIGHTS}", CONTENT], ids=["listing", "head", "get"])
def test_a_passing_error_is_retried(hub, request_pattern, fault):
    hub.publish(MODEL)
    hub.faults[request_pattern] = [fault] * (1 if fault == "cut" else 3)
    assert read(opened(), MODEL) == MODEL
    assert hub.faults[request_pattern] == []


@pytest.mark.parametrize("fault", [429, 503, "drop", "stall"])
@pytest.mark.parametrize("request_pattern", [LISTING, CONTENT], ids=["listing", "get"])
def test_a_lasting_error_ends_the_load(hub, monkeypatch, request_pattern, fault):
    hub.publish(MODEL)
    files = opened() if request_pattern == CONTENT else None
    hub.faults[request_pattern] = [fault] * 100
    if fault == "stall":
        monkeypatch.setattr(hub_requests, "_LISTING_SECONDS", 0.1)
        monkeypatch.setattr(hub_requests, "_SILENT_DOWNLOAD_SECONDS", 0.1)
    with pytest.raises(LoadError, match="could not be fetched"):
        (files or opened()).fetch(WEIGHTS)
    hub.faults.clear()


def test_without_a_network_nothing_is_retried(hub, monkeypatch):
    hub.publish(MODEL)
    opened()
    waits = []
    monkeypatch.setattr(huggingface_hub.utils._http.time, "sleep", waits.append)
    hub.shutdown()
    hub.socket.close()
    with socket.socket() as deaf:  # holds the port, so that nobody else answers there
        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        deaf.bind(hub.server_address)
        with pytest.raises(LoadError, match="could not be fetched"):
            opened(revision="other")
        with pytest.raises(LoadError, match="Hub is out of reach"):
            read_checkpoint(opened())
    assert waits == []


def test_missing_and_gated_models(hub):
    hub.publish(MODEL)
    hub.is_gated = True
    refused("'org/missing' was not found", "org/missing")
    refused("not found", "x" * 300)
    refused(f"'{REPO}' is gated", REPO)
    refused("has no revision 'other'", REPO, revision="other")
