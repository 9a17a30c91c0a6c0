"""`sideloop batch`, on a tiny model."""

import csv
import json
import os
import signal
import subprocess
import sys

import pandas
import pytest

import sideloop
from sideloop_apps import cli
from sideloop_apps.cli import batch
from sideloop_apps.cli.flags import load_model
from support import DEADLINE, eventually, force
from tiny import save_model

TICKETS = "id,title,text\n007,Printer,It {smokes}\n008,Bill,Twice\n"
TEMPLATE = ("--template", r"{title}\n\n{text}")
PROMPTS = ["Printer\n\nIt {smokes}", "Bill\n\nTwice"]
SHORT = ("--max-tokens", 4)


@pytest.fixture
def command(tiny_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.csv").write_text(TICKETS)

    def command(*arguments, status=0):
        try:
            actual = cli.main(["batch", "in.csv", "-m", str(tiny_folder), *map(str, arguments)])
        except SystemExit as error:
            actual = error.code
        said = capsys.readouterr().err
        assert actual == status, said
        return said

    return command


@pytest.fixture
def replying(monkeypatch):
    def replying(text):
        def scripted(arguments):
            handle = load_model(arguments)
            force(handle, handle.tokenizer.encode(text, add_special_tokens=False))
            return handle

        monkeypatch.setattr(batch, "load_model", scripted)

    return replying


def records(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(map(json.loads, file) if str(path).endswith("jsonl") else csv.DictReader(file))


def test_it_adds_the_replies_and_leaves_nothing_else(command, tiny):
    said = command(*TEMPLATE, "-o", "out.jsonl", *SHORT, "--system", "Be brief.")
    replies = [tiny.generate(prompt, max_tokens=4, system="Be brief.") for prompt in PROMPTS]
    assert records("out.jsonl") == [
        row | {"text_2": reply.text, "finish_reason": reply.finish_reason, "error": None}
        for row, reply in zip(records("in.csv"), replies, strict=True)
    ]
    assert said == "sideloop: Wrote 2 rows to out.jsonl, with text_2, finish_reason, error. 0 failed.\n"
    assert sorted(os.listdir()) == ["in.csv", "out.jsonl"]


def test_choices_give_a_label_and_its_probability(command, tiny, tmp_path):
    (tmp_path / "prompt.txt").write_bytes("{title}\r\n\r\n{text}\r\n".encode("utf-16"))
    command("--template-file", "prompt.txt", "--choices", "yes, no", "-o", "out.xlsx")
    frame = pandas.read_excel("out.xlsx", dtype={"id": str})
    expected = [tiny.classify(prompt, ["yes", "no"]) for prompt in PROMPTS]
    assert (list(frame["id"]), list(frame["label"])) == (["007", "008"], [one.label for one in expected])
    assert list(frame["probability"]) == pytest.approx([one.probs[one.label] for one in expected])


def test_a_schema_gives_typed_columns(command, tmp_path):
    tags = {"type": "array", "items": {"enum": ["a"]}, "minItems": 1, "maxItems": 1}
    properties = {"id": {"const": -3}, "note": {"const": "=1+1"}, "tags": tags}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    (tmp_path / "schema.json").write_text(json.dumps(schema), encoding="utf-8-sig")
    for name in ("out.csv", "out.parquet"):
        command(*TEMPLATE, "--json-schema", "schema.json", "-o", name, "--checkpoint", "kept")
    assert list(records("out.csv")[0].values()) == ["007", "Printer", "It {smokes}", "-3", "'=1+1", '["a"]', ""]
    row = pandas.read_parquet("out.parquet").iloc[0]
    assert (row["id"], row["id_2"], row["note"], list(row["tags"])) == ("007", -3, "=1+1", ["a"])
    assert (tmp_path / "kept").read_text().count("\n") == 3


def test_a_row_fails_alone_and_only_it_is_done_again(command, replying, tmp_path):
    (tmp_path / "in.csv").write_text(TICKETS + "009,Empty,\n")
    replying("first")
    said = command(*TEMPLATE, "-o", "out.csv", status=1)
    assert "1 of 3 rows failed" in said and "row 3: The column 'text' is empty" in said
    assert [(row["text_2"], bool(row["error"])) for row in records("out.csv")] == [("first", False)] * 2 + [("", True)]
    (tmp_path / "in.csv").write_text(TICKETS + "009,Mended,Yes\n")
    replying("second")
    assert "Resuming" in command(*TEMPLATE, "-o", "out.csv")
    assert [row["text_2"] for row in records("out.csv")] == ["first", "first", "second"]
    assert sorted(os.listdir()) == ["in.csv", "out.csv"]


@pytest.mark.parametrize("limit", [(), ("--max-tokens", 500)])
def test_a_reply_that_the_context_cuts_fails_and_keeps_its_text(command, replying, tiny, tmp_path, limit):
    (tmp_path / "in.csv").write_text("text\nHi\n" + "§" * 20 + "\n")
    prompt_length = len(tiny.generate("§" * 20, max_tokens=1).prompt_token_ids)
    arguments = ["--template", "{text}", "-o", "out.csv", *limit, "--max-model-len"]
    replying("§" * 8)
    said = command(*arguments, prompt_length + 4, status=1)
    assert "1 failed" in said and "row 2: The reply was cut after 4 tokens by the end of the context" in said
    whole, cut = records("out.csv")
    assert (whole["text_2"], whole["error"]) == ("§" * 8, "")
    assert cut["text_2"] == "§" * 2 and "raise --max-model-len" in cut["error"]
    assert "1 failed" in command(*arguments, prompt_length + 4, status=1)  # the saved row is no success either
    replying("new")
    command(*arguments, prompt_length + 20)
    assert [row["text_2"] for row in records("out.csv")] == ["§" * 8, "new"]


def test_a_reply_that_the_default_limit_cuts_fails_and_only_it_is_done_again(command, replying, tmp_path):
    model = save_model(tmp_path / "long", max_position_embeddings=4096)
    arguments = ["--template", "{text}", "-o", "out.csv", "-m", model]
    (tmp_path / "in.csv").write_text("text\nShort\n")
    replying("first")
    command(*arguments, "--checkpoint", "out.csv.checkpoint")
    (tmp_path / "in.csv").write_text("text\nShort\nLong\n")
    replying("§" * 1030)
    said = command(*arguments, status=1)
    assert "1 failed" in said and "after 2,048 tokens by a batch's default limit. Give a larger --max-tokens" in said
    cut = records("out.csv")[1]
    assert (cut["text_2"], cut["finish_reason"]) == ("§" * 1024, "length") and "--max-tokens" in cut["error"]
    replying("second")
    assert "0 failed" in command(*arguments, "--max-tokens", 3000)
    assert [row["text_2"] for row in records("out.csv")] == ["first", "second"]


def test_a_reply_that_the_users_own_limit_cuts_is_no_failure(command, replying):
    replying("§" * 8)
    assert "0 failed" in command(*TEMPLATE, "-o", "out.csv", *SHORT)
    assert [(row["finish_reason"], row["error"]) for row in records("out.csv")] == [("length", "")] * 2


def test_a_new_output_is_as_private_as_the_input(command):
    os.chmod("in.csv", 0o600)
    command(*TEMPLATE, "-o", "out.csv", *SHORT)
    assert os.stat("out.csv").st_mode & 0o777 == 0o600


def test_an_engine_that_stops_between_rows_is_no_success(command, monkeypatch):
    def stopped(starter):
        raise sideloop.EngineError("The engine died.")

    monkeypatch.setattr("sideloop._calls.starting.Starter.check_open", stopped)
    assert "The engine died" in command(*TEMPLATE, "-o", "out.csv", status=1)
    assert sorted(os.listdir()) == ["in.csv", "out.csv.checkpoint"]


def test_a_changed_template_takes_no_earlier_answer(command, replying):
    for reply, template in [("first", "{text}"), ("second", "{text}?")]:
        replying(reply)
        command("--template", template, "-o", "out.csv", "--checkpoint", "kept")
        assert [row["text_2"] for row in records("out.csv")] == [reply] * 2


def test_a_table_without_rows_gets_its_columns(command, tmp_path):
    (tmp_path / "in.csv").write_text("title,text\n")
    command(*TEMPLATE, "-o", "out.csv", "--choices", "a", "b")
    assert (tmp_path / "out.csv").read_text() == "title,text,label,probability,error\n"


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["-o", "./in.csv"], 1, "same file as the input"),
        (["-o", "soft.csv"], 1, "same file as the input"),
        (["-o", "hard.csv"], 1, "same file as the input"),
        (["--checkpoint", "hard.csv"], 1, "same file as the input"),
        (["--checkpoint", "out.csv"], 1, "same file as the output"),
        (["-o", "out.json"], 1, "must end in one of"),
        (["-o", "nowhere/out.csv"], 1, "no folder"),
        (["-o", "folder.csv"], 1, "not a file"),
        (["-o", "out.xlsx"], 1, "32,767 characters"),
        (["--template", "{titel}"], 1, "The nearest is 'title'"),
        (["--template", "Hi {{title}}"], 1, "must name a column"),
        (["--template", "{title"], 1, "without its pair"),
        (["--template", '{title} as {"a": 1}'], 1, "For a brace itself"),
        (["--json-schema", "in.csv"], 1, "in.csv is not valid JSON"),
        (["--json-schema", "none.json"], 1, "none.json"),
        (["--temperature", -1], 1, "temperature"),
        (["--choices", "a"], 2, "two or more"),
        (["--choices", "a", "b", "--top-k", 2], 2, "--top-k has no effect"),
        (["--encoding", "ansi2"], 2, "not an encoding"),
    ],
)
def test_a_mistake_is_told_before_the_model_loads(command, tmp_path, monkeypatch, arguments, status, message):
    monkeypatch.setattr(batch, "load_model", lambda arguments: pytest.fail("the model was loaded"))
    (tmp_path / "in.csv").write_text(content := TICKETS + "009,Long," + "a" * 40_000)
    os.symlink("in.csv", "soft.csv")
    os.link("in.csv", "hard.csv")
    os.mkdir("folder.csv")
    assert message in command(*TEMPLATE, "-o", "out.csv", *arguments, status=status)
    assert sorted(os.listdir()) == ["folder.csv", "hard.csv", "in.csv", "soft.csv"]
    assert (tmp_path / "in.csv").read_text() == content


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_it_resumes_after_a_kill_or_an_interrupt(command, tiny_folder, tmp_path, stop):
    (tmp_path / "in.csv").write_text("text\n" + "".join(f"row {i}\n" for i in range(5000)))
    (tmp_path / "out.jsonl").write_text("earlier")
    arguments = ["--template", "{text}", "-o", "out.jsonl", "--max-tokens", "200", "--min-tokens", "200"]
    arguments += ["--temperature", "1"]
    checkpoint = tmp_path / "out.jsonl.checkpoint"
    start = [sys.executable, "-m", "sideloop_apps", "batch", "in.csv", "-m", tiny_folder, "--max-num-seqs", "1"]
    with subprocess.Popen([*start, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            eventually(lambda: checkpoint.exists() and checkpoint.read_text().count("\n") > 2, "two saved rows")
            process.send_signal(stop)
            said = process.communicate(timeout=DEADLINE)[1]
        finally:
            process.kill()
    if stop == signal.SIGINT:
        assert process.returncode == 130 and "run the command again" in said and "Traceback" not in said
    assert (tmp_path / "out.jsonl").read_text() == "earlier"

    saved = {
        row["position"]: row["output"]["text"] for row in map(json.loads, checkpoint.read_text().split("\n")[1:-1])
    }
    (tmp_path / "in.csv").write_text("text\n" + "".join(f"row {i}\n" for i in range(len(saved) + 1)))
    command(*arguments)
    texts = [row["text_2"] for row in records("out.jsonl")]
    assert dict(enumerate(texts[:-1])) == saved and texts[-1]  # unseeded samples, which no second run would repeat
    assert sorted(os.listdir()) == ["in.csv", "out.jsonl"]
