"""The `sideloop` command, from the checkout and from an installed package."""

import argparse
import io
import os
import re
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from document_files import REPORT_DOCX, REPORT_PDF, SAMPLES, WEB_PAGE, joined, scan
from sideloop import Handle
from sideloop_apps import cli
from sideloop_apps.cli import run
from sideloop_apps.terminal.settings import parse_setting
from support import ROOT, SMOL, run_python

(COMMANDS,) = [action.choices for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction)]


def sideloop(*arguments, **options):
    command = [sys.executable, "-m", "sideloop_apps", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, timeout=240, **options)


def test_run_streams_an_answer(smol):
    done = sideloop("run", "Why is the sky blue?", "--model", SMOL, "--max-tokens", 20)
    expected = smol.generate("Why is the sky blue?", max_tokens=20).text
    assert (done.returncode, done.stdout.decode(), done.stderr) == (0, expected + "\n", b"")


def test_run_reads_a_windows_text_file_from_standard_input(tiny, tiny_folder):
    done = sideloop("run", "-", "-m", tiny_folder, "--max-tokens", 9, input="café\r\nbar".encode("utf-16"))
    assert done.stdout.decode() == tiny.generate("café\nbar", max_tokens=9).text + "\n"


def test_run_fails_if_its_json_breaks_the_schema_or_is_cut_short(tiny_folder, capsys):
    schema = '{"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": true}'
    assert cli.main(["run", "Hi", "-m", str(tiny_folder), "--json-schema", schema]) == 1
    printed = capsys.readouterr()
    assert (printed.out, "uniqueItems" in printed.err) == ("[1, 1]\n", True)
    assert cli.main(["run", "Hi", "-m", str(tiny_folder), "--json-schema", schema, "--max-tokens", "2"]) == 1
    assert "incomplete" in capsys.readouterr().err


def test_an_error_is_one_line(tmp_path):
    done = sideloop("run", "Hi", "--model", tmp_path / "nowhere", text=True)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "nowhere" in done.stderr


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_an_example_that_it_accepts(name):
    lines = COMMANDS[name].format_help().partition("\nexample:\n")[2].splitlines()
    assert lines
    for line in lines:
        words = shlex.split(line.partition(" > ")[0], comments=True)
        arguments = words[words.index("sideloop") + 1 :]
        assert arguments[0] == name
        cli._parser().parse_args(arguments)


def test_help_and_a_piped_run_import_no_terminal_library(tiny, tiny_folder, tmp_path, monkeypatch):
    code = """
        import contextlib, io, sys
        from sideloop_apps.cli import main

        with contextlib.suppress(SystemExit), contextlib.redirect_stdout(io.StringIO()):
            main(["--help"])
        assert not {"rich", "prompt_toolkit", "torch", "duckdb", "pyarrow"} & sys.modules.keys()
        main(["run", *sys.argv[1:]])
        assert not {"rich", "prompt_toolkit"} & sys.modules.keys()
    """
    monkeypatch.chdir(tmp_path)  # the files' names are in the prompt, which must be the same in each run
    (first := Path("a.txt")).write_bytes("café\r\n".encode("utf-16"))
    (second := Path("b.txt")).write_bytes("bar".encode("utf-8-sig"))
    done = run_python(code, tiny_folder, "--file", first, "--max-tokens", 9, "Hi", "--file", second)
    expected = tiny.generate(f"{first}:\ncafé\n\n{second}:\nbar\n\nHi", max_tokens=9).text
    assert (done.returncode, done.stdout) == (0, expected + "\n"), done.stderr


@pytest.fixture
def run_with(monkeypatch, tmp_path, capsys):
    """Runs the command among some documents, and gives its status, its standard error and what it asked the model."""
    files = {"a.docx": REPORT_DOCX, "a.html": WEB_PAGE, "scan.pdf": scan("A"), "long.txt": b" dog" * 5000}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(joined(REPORT_PDF, scan("A")))))
    asked, stream = {}, Handle.stream

    def recording(handle, prompt, **settings):
        asked.update(settings, prompt=prompt)
        return stream(handle, prompt, **settings)

    def run_with(model, flags):
        status = cli.main(["run", "Hi", "-m", str(model), "--max-tokens=2", "--max-model-len=4000", *flags.split()])
        return status, capsys.readouterr().err, asked

    monkeypatch.setattr(Handle, "stream", recording)
    return run_with


def test_run_reads_documents_in_order_and_says_what_the_model_misses(run_with, tiny_folder):
    status, notes, asked = run_with(tiny_folder, "--file a.docx --source a.html --file - --file a.html")
    assert (status, asked["images"]) == (0, None)
    parts = ["| Pears | July | 7 |", WEB_PAGE.decode(), "[Page 2]", "a.html:\n# Prices\n\nPears cost 3.\n\nHi"]
    assert sorted(parts, key=asked["prompt"].index) == parts
    assert "cannot see scanned page 3" in notes
    assert "--source" in notes


def test_run_gives_scans_to_a_vision_model_and_refuses_what_a_model_cannot_take(run_with, tiny_folder):
    status, error, asked = run_with(tiny_folder, "--file scan.pdf")
    assert (status, asked, "scan.pdf has no text" in error) == (1, {}, True)
    status, error, asked = run_with(tiny_folder, "--file long.txt")
    assert (status, asked) == (1, {})
    assert re.search(r"long.txt does not fit: it takes 5,0\d\d tokens, and the model reads 4,000", error)
    status, _, asked = run_with(SAMPLES.parent / "idefics3", "--file scan.pdf")
    assert (status, len(asked["images"])) == (0, 1)


@pytest.fixture
def understood(monkeypatch, tmp_path):
    """The model and the prompt that `run` finds in a line. None is the default model, or a chat."""
    for name in ["weights/model.safetensors", "docs/config.json", "hub/models--bigscience--bloom/refs"]:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).touch()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))

    def understood(line, piped=None, redirected=False):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(piped or b"")))
        monkeypatch.setattr(
            run, "_is_terminal", lambda stream: piped is None if stream is sys.stdin else not redirected
        )
        return run._model_and_prompt(cli._parser().parse_args(["run", *shlex.split(line)]))

    return understood


@pytest.mark.parametrize(
    "word", [SMOL, "org/repo:Q4_K_M", "bigscience/bloom", "weights", "./typo", "/no/such", "a.gguf"]
)
def test_one_positional_that_names_a_model(understood, word):
    assert understood(word) == (word, None)
    assert understood(word, piped=b"Hi") == (word, "Hi")
    assert understood(word, piped=b"") == understood(word, redirected=True) == (None, word)
    assert understood(f"{word} --file notes", redirected=True) == (word, None)
    assert understood(f"{word} -m other") == ("other", word)


@pytest.mark.parametrize(
    "prompt",
    ["Hi", "what is 1/2?", "1/2", "and/or", "TCP/IP", "HTTP/2", "docs", "/usr/bin", "what is a.gguf", "é" * 999],
)
def test_one_positional_that_is_a_prompt(understood, prompt):
    assert understood(shlex.quote(prompt)) == understood(shlex.quote(prompt), piped=b"unread") == (None, prompt)


def test_flags_go_anywhere_among_the_positionals(understood):
    for line in ["--raw name Hi", "name --seed 1 Hi", "name Hi --raw", "Hi -m name", "-m name --stop x Hi"]:
        assert understood(line) == ("name", "Hi")
    assert understood("--seed 1 -- -x") == (None, "-x")
    assert understood("name -", piped=b"Hi") == understood("-m name", piped=b"Hi") == ("name", "Hi")


@pytest.mark.parametrize("line", ["run", "run a b -m c", "run a b c"])
def test_run_refuses_what_it_cannot_understand(line, monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO()))
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert "error:" in capsys.readouterr().err


@pytest.mark.parametrize("content", [None, b"\x89PNG"])
def test_a_bad_file_is_one_line(content, tmp_path, capsys):
    if content:
        (tmp_path / "notes").write_bytes(content)
    assert cli.main(["run", "Hi", "--file", str(tmp_path / "notes")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "notes" in line


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_package_runs_outside_the_checkout(source, tiny, tiny_folder, tmp_path):
    def check(*command, **options):
        done = subprocess.run([*map(str, command)], capture_output=True, cwd=tmp_path, **options)
        assert done.returncode == 0, done.stderr.decode()
        return done

    if source == "wheel":
        check(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("not a git checkout")
    target = tmp_path / "site"
    check(sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", target, package)
    assert len(list(target.glob("sideloop*/py.typed"))) == 4

    # -S leaves out the path file that points at the checkout, while the dependencies stay in reach.
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(target), sysconfig.get_path("purelib")])}
    arguments = ["run", "Hi", "--model", tiny_folder, "--max-tokens", 9]
    done = check(sys.executable, "-S", target / "bin" / "sideloop", *arguments, env=env)
    assert done.stdout.decode() == tiny.generate("Hi", max_tokens=9).text + "\n"
    assert b"compiling CPU kernels" in done.stderr


def test_a_stop_string_may_be_a_line_break_or_hold_a_backslash():
    assert parse_setting("stop", r'\n "the end" \boxed #') == ["\n", "the end", "\\boxed", "#"]
