"""Every way in has each setting that the engine declares."""

import argparse

import pytest

import sideloop
from sideloop.compat import LLM, EngineArgs, SamplingParams
from sideloop_apps import cli
from sideloop_apps.server.bodies import Chat
from support import ROOT


@pytest.mark.parametrize("command", ["run Hi", "chat", "serve", "bench", "flask", "fastapi", "grpc"])
def test_each_command_has_every_load_option(command):
    arguments = vars(cli._parser().parse_args(command.split()))
    assert {name: arguments[name] for name in sideloop.LOAD_OPTIONS} == dict.fromkeys(sideloop.LOAD_OPTIONS)


def test_flags_reach_the_load_and_the_request(tiny, tiny_folder, monkeypatch, capsys):
    loads, load = [], sideloop.load
    monkeypatch.setattr(sideloop, "load", lambda model, **given: loads.append(given) or load(model, **given))
    flags = "--max-loras 3 --no-enable-prefix-caching --repetition-penalty 9 --max-tokens 6"
    flags += " --allowed-token-ids 70 --allowed-token-ids 71 Hi"
    assert cli.main(["run", "-m", str(tiny_folder), "--tokenizer", str(tiny_folder), *flags.split()]) == 0
    given = {name: value for name, value in loads[0].items() if value is not None}
    assert given == {"tokenizer": str(tiny_folder), "max_loras": 3, "enable_prefix_caching": False}
    expected = tiny.generate("Hi", allowed_token_ids=[70, 71], repetition_penalty=9, max_tokens=6)
    assert capsys.readouterr().out == expected.text + "\n"


def test_compat_passes_every_load_option_on_and_keeps_its_order_of_arguments(tiny_folder):
    assert EngineArgs().load_options().keys() == sideloop.LOAD_OPTIONS.keys()
    assert EngineArgs("m", "t", "r", "r", True, "half").dtype == "half"
    parsed = EngineArgs.add_cli_args(argparse.ArgumentParser()).parse_args(["--no-speculative", "--stage-timeout=2.5"])
    assert (parsed.speculative, parsed.stage_timeout) == (False, 2.5)
    with LLM(tiny_folder, speculative=False).handle as handle:
        assert not handle._host.model().scheduling.speculative


def test_the_server_and_compat_have_the_sampling_fields():
    constraints = {"json_schema", "regex", "choices", "grammar"}
    assert sideloop.SAMPLING_FIELDS.keys() - vars(SamplingParams()).keys() == constraints
    assert sideloop.SAMPLING_FIELDS.keys() - Chat.model_fields.keys() == {
        *constraints,
        *("prompt_logprobs", "logits_processors"),
    }


def test_every_setting_is_documented():
    manual = "".join(path.read_text("utf-8") for path in (ROOT / "docs").glob("*.md"))
    assert [name for name in (*sideloop.LOAD_OPTIONS, *sideloop.SAMPLING_FIELDS) if f"`{name}" not in manual] == []
    assert "max_loras: the most adapters in memory" in sideloop.load.__doc__
