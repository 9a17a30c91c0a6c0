"""`pull`, `list`, `show`, `cache` and `doctor`, against a mock Hub."""

import re
import sys
from pathlib import Path

import psutil
import pytest
import torch
from huggingface_hub import constants

import sideloop
from mock_hub import REPO
from sideloop_apps.cli import main
from sideloop_engine.loading import early_compiling
from sideloop_kernels.cpu.usual import usual_kernels
from support import DEADLINE, eventually, is_from_cache, runner_of
from tiny import TEMPLATE, edit_json, save_model
from tiny_gguf import save_gguf
from tiny_vision import TinyVision


@pytest.fixture
def command(capsys, hub, tmp_path, monkeypatch):
    monkeypatch.setenv("SIDELOOP_CACHE", str(tmp_path / "prepared"))

    def command(*arguments, status=0):
        capsys.readouterr()
        assert main(list(map(str, arguments))) == status
        return capsys.readouterr()[status]

    return command


def publish(hub, folder):
    hub.publish({path.name: path.read_bytes() for path in folder.iterdir()})


def facts(text):
    return dict(re.findall(r"^(\w+(?: \w+)?)   +(.*)$", text, re.MULTILINE))


def test_show_pull_list_and_clear(command, hub, folder, load):
    publish(hub, folder)
    shown = facts(command("show", REPO))
    assert (shown["family"], shown["context"], shown["runner"][:5]) == ("llama", "131,072 tokens", "fused")
    assert re.fullmatch(r"float32 \d+ kB, 16 bits .*, int8 .*, int4 .*", shown["memory"])
    assert shown["files"].endswith("kB, not downloaded") and "model.safetensors" not in hub.downloaded()
    assert command("list").startswith("No models yet")

    assert command("pull", REPO) == f"{REPO} is ready.\n"
    hub.requests.clear()
    assert is_from_cache(load(REPO))
    load(folder, quantization="int8")
    assert re.search(rf"^{REPO} +\d+ kB +\d+ kB ", listed := command("list"), re.MULTILINE)
    assert re.search(rf"^{re.escape(str(folder))} +- +\d+ kB ", listed, re.MULTILINE)
    assert re.search(rf"\n{re.escape(str(folder))} +int8 .*\n{REPO} +auto ", command("cache"))

    downloads = sorted(Path(constants.HF_HUB_CACHE).rglob("*"))
    assert command("cache", "clear", folder).startswith("Freed")
    assert [entry.model for entry in sideloop.models.cache().entries] == [REPO]
    assert "org/other" in command("cache", "clear", "org/other", status=1)
    command("cache", "clear", "", status=1)
    assert all(hasattr(sideloop.models, name) for name in sideloop.models.__all__)
    command("cache", "clear")
    assert "holds nothing" in command("cache")
    assert (sorted(Path(constants.HF_HUB_CACHE).rglob("*")), hub.requests) == (downloads, [])


def test_a_gguf_file_is_listed_by_a_name_that_loads(command, hub, tmp_path, load):
    (files := tmp_path / "files").mkdir()
    save_gguf(files / "m-Q4_K_M.gguf")
    (files / "m-Q8_0.gguf").write_bytes(b"never read")
    publish(hub, files)
    assert "`sideloop pull`" in command("show", REPO) and hub.downloaded() == []
    assert command("pull", REPO) == f"{REPO}:Q4_K_M is ready.\n"
    (listed,) = sideloop.models.on_disk()
    assert listed.prepared_bytes and is_from_cache(load(listed.name))
    assert facts(command("show", listed.name))["memory"].startswith("as stored")
    assert command("cache", "clear", REPO).startswith("Freed")


def test_a_model_off_fused_is_only_downloaded(command, hub, folder):
    edit_json(folder / "config.json", hidden_act="gelu")
    publish(hub, folder)
    assert re.match("paged or native, since .*gelu", facts(command("show", REPO))["runner"])
    assert re.search("not prepared, since .*gelu", command("pull", REPO))
    assert "model.safetensors" in hub.downloaded()
    assert "'org/nothing' was not found" in command("pull", "org/nothing", status=1)


def test_show_knows_of_tools_thinking_and_pictures_without_the_weights(command, folder, tmp_path):
    def abilities(source):
        (source / "model.safetensors").write_bytes(b"never read")
        return [facts(command("show", source))[name] for name in ("tools", "thinking", "pictures")]

    assert abilities(folder) == ["no", "no", "no"]
    extras = "{% if tools %}Use <tool_call>: {{ tools | tojson }}{% endif %}{% if enable_thinking %}<think>{% endif %}"
    (folder / "chat_template.jinja").write_text(extras + TEMPLATE)
    assert abilities(folder) == ["yes", "yes", "no"]
    for family in ("idefics3", "gemma3"):
        assert abilities(TinyVision(tmp_path / family, family, tied=True).folder) == ["no", "no", "yes"]


def test_doctor_reports_even_a_broken_library(command, monkeypatch):
    report = facts(command("doctor"))
    assert f"torch {torch.__version__.partition('+')[0]}" in report["libraries"]
    assert {"sideloop", "processor", "cores", "memory", "gpu", "prepared cache", "hub cache"} <= report.keys()
    assert not any("failed" in fact for fact in report.values())
    monkeypatch.setitem(sys.modules, "torch", None)
    assert facts(command("doctor"))["gpu"].startswith("failed with ModuleNotFoundError")


def test_the_usual_kernels_are_those_of_a_usual_model(tmp_path, load):
    phases = runner_of(load(save_model(tmp_path, dtype=torch.bfloat16)))._step().program.phases
    assert {phase.kernel for phase in phases} == set(usual_kernels([])[:-2])


def test_kernels_compile_during_the_first_download_and_a_cancel_ends_both(command, hub, folder, tmp_path, monkeypatch):
    from sideloop._loading import _Load

    def compilers():
        return [child for child in psutil.Process().children() if "early_compiling" in str(child.cmdline())]

    monkeypatch.setenv("NUMBA_CACHE_DIR", str(kernels := tmp_path / "kernels"))
    monkeypatch.setattr(early_compiling._usual(False)[0], "needs_compiling", lambda: True)
    # A hang-up shows only while bytes still trickle, and on a busy machine the first kernel is long in coming.
    (folder / "model.safetensors").write_bytes(bytes(2**24))
    publish(hub, folder)
    hub.faults["GET .*/model.safetensors"] = ["trickle"]
    loading = _Load(REPO, {"device": "cpu"}).start()
    assert hub.trickling.acquire(timeout=DEADLINE)
    eventually(lambda: any(kernels.rglob("*.nbc")), "a compiled kernel")
    assert compilers()
    with pytest.raises(sideloop._bridge.background.OverdueError):
        loading.result(deadline=0)
    assert hub.hung_up.wait(DEADLINE)
    eventually(lambda: not compilers())


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_doctor_says_that_there_is_no_gpu_to_check(capsys):
    assert main(["doctor", "--gpu"]) == 1
    printed = capsys.readouterr()
    assert printed.out.count("```") == 2 and "--gpu needs an NVIDIA GPU" in printed.err
