"""How `%%ask` reads its line. test_views.py runs it in a kernel."""

from types import SimpleNamespace

import pytest
from IPython.core.error import UsageError

import sideloop


def ask(line, hidden=(), **variables):
    magics = []
    shell = SimpleNamespace(user_ns=variables, user_ns_hidden={name: variables[name] for name in hidden})
    shell.register_magic_function = lambda function, kind: magics.append(function)
    sideloop.load_ipython_extension(shell)
    return magics[0](line, "Hi\n")


@pytest.fixture(autouse=True)
def _calls_are_returned(monkeypatch):
    monkeypatch.setattr(sideloop.Handle, "stream", lambda handle, prompt, **settings: (handle, settings))


@pytest.mark.parametrize(
    ("line", "settings"),
    [
        ("max_tokens = 5", {"max_tokens": 5}),
        ("h max_tokens =5\tseed= -1", {"max_tokens": 5, "seed": -1}),
        ("h, max_tokens=5, top_p=.5,  # it's short", {"max_tokens": 5, "top_p": 0.5}),
        ("system = 'a = b, (c # d' h", {"system": "a = b, (c # d"}),
        (r'''system="say \"it's\"" regex=r"\d+ \d"''', {"system": 'say "it\'s"', "regex": r"\d+ \d"}),
        ("stop=('a', 'b')", {"stop": ("a", "b")}),
        ("stop=[']', ' ']", {"stop": ["]", " "]}),
        ('json_schema={"a": {"b":"} c"}, "d": [[1], [2]]}', {"json_schema": {"a": {"b": "} c"}, "d": [[1], [2]]}}),
        (
            "thinking=low lora=org/a:b system=don't stop=你好",
            {"thinking": "low", "lora": "org/a:b", "system": "don't", "stop": "你好"},
        ),
    ],
)
def test_keywords_are_read_as_python_would(tiny, line, settings):
    assert ask(line, h=tiny) == (tiny, settings)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_tokens=", "max_tokens= needs a value"),
        ("max_tokens= seed=1", "max_tokens= needs a value"),
        ("max_tokens==5", "max_tokens= needs a value"),
        ("max_tokens 5", "cannot read 5"),
        ("--max-tokens=5", "cannot read --max-tokens"),
        ("seed=1 seed=2", "twice"),
        ("system=Be brief", "brief is not a handle"),
        ("system='Be brief", "not closed"),
        ("stop=['a'", "brackets"),
        ("stop=[a, b]", "not a Python literal"),
        ("h h", "Name one handle"),
    ],
)
def test_a_line_that_cannot_be_read_says_why(tiny, line, message):
    with pytest.raises(UsageError, match=message):
        ask(line, h=tiny)


def test_only_the_users_open_handles_count(tiny, tiny_folder, load, monkeypatch):
    other = load(tiny_folder)
    assert ask("", ["_1"], a=tiny, alias=tiny, _1=other)[0] is tiny
    assert ask("", _mine=other)[0] is ask("b", a=tiny, b=other)[0] is other
    with pytest.raises(UsageError, match="There are: a, b"):
        ask("", a=tiny, b=other)
    other.close()
    assert ask("", a=tiny, b=other)[0] is tiny
    monkeypatch.undo()
    with pytest.raises(UsageError, match="needs an open handle"):
        ask("", b=other)
    with pytest.raises(UsageError, match="is closed"):
        ask("b", a=tiny, b=other)
