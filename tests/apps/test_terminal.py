"""`sideloop run` in a pseudo-terminal, and the pieces that draw a reply."""

import contextlib
import io
import json
import os
import re
import stat
import sys
import time

import pexpect
import pyte
import pytest
from rich.console import Console

from sideloop_apps.terminal import markdown
from sideloop_apps.terminal.settings import parse_setting
from support import DEADLINE, TESTS
from tiny import TEMPLATE

posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
UP, CTRL_C, CTRL_D = "\x1b[A", "\x03", "\x04"

# A chat with a model that writes $REPLY, slowly enough for many frames. Then, to save a start, the run in $NEXT.
SCRIPTED = """
import json, os, sys, time
import sideloop, support
from sideloop_apps.cli import main

def load(*arguments, **options):
    handle = real(*arguments, **options)
    support.force(handle, handle.tokenizer.encode(os.environ["REPLY"], add_special_tokens=False))
    support.inject(handle, lambda plan: time.sleep(0.0005))
    return handle

real, sideloop.load = sideloop.load, load
assert main() == 0
sideloop.load = real
sys.exit(main(json.loads(os.environ["NEXT"])))
"""

# A run whose prompt is held after three steps, until the file "go" exists.
HELD = """
import itertools, os, sys
import sideloop, support
from sideloop_apps.cli import main
from sideloop_engine.serving import prompt_clock

def load(*arguments, **options):
    handle, steps = real(*arguments, **options), itertools.count()
    support.force(handle, handle.tokenizer.encode("The answer.", add_special_tokens=False))
    support.inject(handle, lambda plan: next(steps) < 3 or support.eventually(lambda: os.path.exists("go")))
    return handle

prompt_clock._LEAST_SECONDS = 1e-9
real, sideloop.load = sideloop.load, load
assert main() == 0
os.remove("go")
print("Now piped", flush=True)
sys.stdout = open("answer.txt", "w")
sys.exit(main())
"""


class Terminal:
    def __init__(self, process):
        self.process, self.received = process, ""
        self.screen = pyte.HistoryScreen(80, 24, history=10**5)
        self.screen.write_process_input = process.send  # the editor asks where the cursor is
        self._parser = pyte.Stream(self.screen)

    def rows(self):
        """With those that have scrolled away, and down to the cursor."""
        rows = [*self.screen.history.top, *(self.screen.buffer[y] for y in range(self.screen.cursor.y + 1))]
        return ["".join(row[x].data for x in range(80)).rstrip() for row in rows]

    def wait(self, condition):
        deadline = time.monotonic() + 4 * DEADLINE  # a first load compiles the kernels
        while not condition():
            assert time.monotonic() < deadline, "\n".join(self.rows())
            assert not self.process.eof(), "\n".join(self.rows())
            with contextlib.suppress(pexpect.TIMEOUT, pexpect.EOF):
                text = self.process.read_nonblocking(2**16, timeout=1)
                self.received += text
                self._parser.feed(text)

    def wait_for_prompt(self, below=0):
        self.wait(lambda: len(rows := self.rows()) > below and rows[-1] == ">>>")

    def press(self, keys):
        """Give the rows from this prompt to the next."""
        start = len(self.rows())
        self.process.send(keys)
        self.wait_for_prompt(start)
        return self.rows()[start - 1 : -1]

    def enter(self, line):
        return self.press(line + "\r")[1:]

    def exit_status(self):
        self.wait(self.process.eof)
        return self.process.wait()


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:

        def start(*arguments, program=("-m", "sideloop_apps"), **env):
            env |= {"TERM": "xterm", "XDG_STATE_HOME": str(tmp_path / "state")}
            env["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(TESTS)]))
            inherited = {k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES", "NO_COLOR")}
            command = [*program, "run", *map(str, arguments)]
            process = pexpect.spawn(sys.executable, command, env=inherited | env, cwd=tmp_path, encoding="utf-8")
            process.delaybeforesend = None
            return Terminal(stack.enter_context(process))

        yield start


@posix
def test_a_chat_from_start_to_end(start, tiny, tiny_folder, tmp_path):
    (history := tmp_path / "state" / "sideloop" / "history").parent.mkdir(parents=True)
    history.write_text("\n# an earlier run\n+from before\n")
    (tmp_path / "notes.txt").write_bytes("café\r\n".encode("utf-16"))
    (tmp_path / "odd.json").write_text('{"messages": [{"role": "user", "content": 5}]}')
    (tmp_path / "long.json").write_text(json.dumps({"messages": [{"role": "system", "content": "§" * 2**16}]}))
    chat = start("--max-tokens", 4, tiny_folder, "--file", "notes.txt")
    chat.wait_for_prompt()

    def saved():
        assert chat.enter("/save chat.json") == ["Saved the chat to chat.json."]
        return json.loads((tmp_path / "chat.json").read_text())

    assert {"/system", "/set", "/clear", "/save", "/load", "/bye,"} <= {row.split()[0] for row in chat.enter("/help")}
    chat.process.send(UP + UP)
    chat.wait(lambda: chat.rows()[-1] == ">>> from before")
    chat.press("\r")
    chat.enter('/system "Be [bold]brief[/bold] :smile:"')
    assert chat.enter("/system") == ["Be [bold]brief[/bold] :smile:"]
    assert chat.enter("/set parameter repetition_penalty 1.5") == ["Set repetition_penalty to 1.5."]
    chat.press("\x1b[200~one\r\rtwo \x1b]0;title\x07\x1b[201~\r")
    chat.press('"""three\r/bye\r"""\r')
    chat.enter("/usr/bin is what?")
    chat.enter("/tmp is full")
    before = saved()
    asked = ["notes.txt:\ncafé\n\nfrom before", "one\n\ntwo \x1b]0;title\x07", "three\n/bye", "/usr/bin is what?"]
    assert [message["content"] for message in before["messages"][1::2]] == [*asked, "/tmp is full"]
    assert before["settings"] == {"max_tokens": 4, "repetition_penalty": 1.5}
    assert before["messages"][-1]["content"] == tiny.generate(before["messages"][:-1], **before["settings"]).text

    for line, complaint in [
        ("/set temperature hot", "takes a number"),
        ("/set top_p 7", "at most 1"),
        ("/set temprature 1", "Did you mean temperature?"),
        ("/set regex (", "regex"),
        ("/sav", "Did you mean /save?"),
        ("/load", "needs a file"),
        ("/load nowhere", "nowhere"),
        ("/load notes.txt", "not a saved chat"),
        ("/load odd.json", "content"),
        ("/save notes.txt", "exists"),
        ("/load long.json", "context"),
    ]:
        seen = len(chat.received)
        chat.process.send(line + "\r")
        chat.wait(lambda: ">>>" in chat.received[seen:].partition("Error: ")[2])  # noqa: B023
        chat.wait_for_prompt()
        error, after = chat.received[seen:].partition("Error: ")[2].split("\n", 1)
        assert complaint in error
        assert "\n" not in after.partition(">>>")[0]
    assert saved() == before

    dog = tiny.tokenizer.encode(" dog", add_special_tokens=False)
    for setting in ["max_tokens 1000000", "ignore_eos on", "allowed_token_ids " + " ".join(map(str, dog))]:
        chat.enter(f"/set {setting}")
    seen = len(chat.received)
    chat.process.send("Go on\r")
    chat.wait(lambda: "dog dog" in chat.received[seen:])
    assert chat.press(CTRL_C)[-1] == "Stopped."
    assert "^C" not in chat.received
    chat.enter("/save stopped.json")
    assert json.loads((tmp_path / "stopped.json").read_text())["messages"][-1]["content"].startswith(" dog dog")
    assert chat.enter("/load chat.json") == ["Loaded 11 messages from chat.json."]
    assert saved() == before
    chat.enter("/clear")
    assert saved()["messages"] == before["messages"][:1]
    assert chat.press("never sent" + CTRL_C)[1:] == ["Use Ctrl-D or /bye to leave."]
    chat.process.send(CTRL_D)
    assert chat.exit_status() == 0
    assert chat.screen.title == ""
    assert "+/usr/bin is what?\n" in history.read_text()
    assert stat.S_IMODE(history.stat().st_mode) == 0o600


@posix
def test_a_long_prompt_shows_its_progress_and_leaves_only_the_answer(start, tiny, tiny_folder, tmp_path):
    (tmp_path / "long.txt").write_text(" dog" * 600)
    flags = "--no-speculative", "--max-num-batched-tokens", 64, "--file", "long.txt"
    run = start("Sum up", "-m", tiny_folder, *flags, program=("-c", HELD))

    def is_reading():
        return re.search(r"Reading 6\d\d tokens: [1-9]\d?% · about \d+ (s|min) left", run.rows()[-1])

    run.wait(is_reading)
    (tmp_path / "go").touch()
    run.wait(lambda: "Now piped" in run.rows() and is_reading())
    (tmp_path / "go").touch()
    assert run.exit_status() == 0
    assert list(filter(None, run.rows())) == ["The answer.", "Now piped"]
    assert (tmp_path / "answer.txt").read_text() == "The answer.\n"


@posix
@pytest.mark.slow
def test_a_tall_reply_is_shown_once_and_ctrl_c_ends_a_single_one(start, tiny, folder, tmp_path):
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{# <think></think> #}")
    (tmp_path / "state").write_text("a file, so that no history can be kept")
    code, items = [f"x{i} = {i}" for i in range(40)], [f"item {i}" for i in range(30)]
    odd = "<div>[red]a[/red] :smile: &#13; \x1b]0;title\x07</div>"
    blocks = ["<think>Let me see.</think>**Bold** start", odd, "\n".join(["```python", *code, "```"])]
    reply = "\n\n".join([*blocks, "\n".join(f"- {item}" for item in items), "The end."])
    (tmp_path / "long.txt").write_text(" dog" * 1100)  # it fits once, and not twice
    flags = "--no-speculative", "--max-model-len", 2048, "--file", "long.txt", "--file", "long.txt"
    (dog,) = tiny.tokenizer.encode(" dog", add_special_tokens=False)
    endless = ["run", str(folder), "--max-tokens=1000000", "Hi", "--raw", f"--allowed-token-ids={dog}"]
    chat = start("-m", folder, *flags, program=("-c", SCRIPTED), REPLY=reply, NEXT=json.dumps(endless))
    chat.wait_for_prompt()
    error = "".join(chat.enter("Hi"))
    assert error.startswith("Error: ")
    assert "2,048" in error
    chat.enter("/clear")

    expected = ["Let me see.", "", "Bold start", "", odd.replace("\x1b", "␛").replace("\x07", "␇"), "", *code, ""]
    expected += [*(f" • {item}" for item in items), "", "The end.", ""]
    assert chat.enter("Hi") == expected
    assert "\x1b[2mLet me see." in chat.received
    assert "\x1b[1mBold" in chat.received
    chat.process.send("/bye\r")

    chat.wait(lambda: "dog dog" in chat.received)
    assert not chat.process.getecho()
    chat.process.send(CTRL_C)
    assert chat.exit_status() == 130
    assert chat.process.getecho()
    assert "Traceback" not in chat.received


@pytest.fixture
def console():
    return Console(file=io.StringIO(), width=40)


def drawn(console, pieces):
    growing, rows = markdown.GrowingMarkdown(console), []
    for piece in pieces:
        rows += growing.add(piece)
        growing.preview()
    return [row.plain for row in rows + growing.finish()]


def test_a_reply_looks_the_same_however_it_arrives(console):
    text = "Title\n===\n1. a\n\n   ```\n   b\n\n   c\n   ```\n\n2. d\n\n---\n"
    text += "> e\nf\n\n|g|h|\n|-|-|\n|i|j|\n\n    k\n\n```\nl"
    rows = drawn(console, [text])
    assert drawn(console, text) == rows
    assert "".join(filter(str.isalnum, "".join(rows))) == "Title1abc2defghijkl"


@pytest.mark.parametrize(
    "text", ["<!-- a -->", "<script>\nb\n</script>", "List<int> c", "[1]: http://d", "<http://e/%1b>", "f\ng", "&lt;"]
)
def test_text_that_markdown_would_hide_stays(console, text):
    assert drawn(console, [text]) == [*text.split("\n"), ""]


def test_a_wide_table_loses_nothing(console):
    assert "".join(drawn(console, [f"|a|b|\n|-|-|\n|{'x' * 70}|y|"])).count("x") == 70


@pytest.mark.parametrize(
    ("head", "piece"),
    [("", "a word "), ("", "a block\n\n"), ("```\n", "code\n\n"), ("", "- item\n"), ("|a|\n|-|\n", "|row|\n")],
)
def test_the_work_of_drawing_grows_with_the_length_and_no_faster(console, monkeypatch, head, piece):
    parsed, parse = [], markdown._PARSER.parse
    monkeypatch.setattr(markdown._PARSER, "parse", lambda source: parsed.append(len(source)) or parse(source))
    monkeypatch.setattr(markdown, "_WINDOW_CHARACTERS", 32)
    monkeypatch.setattr(markdown, "_HEAD_CHARACTERS", 16)

    def work(count):
        parsed.clear()
        assert "".join(drawn(console, [head, *[piece * 2] * count])).count(piece.split()[-1].strip("|")) == 2 * count
        return sum(parsed)

    assert work(100) < 6 * work(25)  # a square would be 16 times


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("stop", 'END "a b"', ["END", "a b"]),
        ("stop", r'["\n"]', ["\n"]),
        ("stop", "[INST]", ["[INST]"]),
        ("stop_token_ids", "1 2", [1, 2]),
        ("ignore_eos", "off", False),
        ("regex", r"\d+ 'a", r"\d+ 'a"),
        ("json_schema", '{"type": "integer"}', {"type": "integer"}),
    ],
)
def test_set_reads_each_kind_of_value(name, text, value):
    assert parse_setting(name, text) == value
