"""A reply's formulas are typeset, and nothing else that it holds is taken for markup and lost."""

import html
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from sideloop._views.growing import GrowingMarkdown
from sideloop._views.markup import markdown_html, reply_html
from sideloop_apps.terminal.markdown import GrowingMarkdown as TerminalMarkdown

TYPESET = re.compile(r'<span dir="ltr".*?</span><math style="display:none"><mtext>(.*?)</mtext></math>', re.DOTALL)
MATRIX = "\\[\n\\begin{pmatrix}\n1 & 2 \\\\\n- 3 & 4\n\\end{pmatrix}\n=\nA\n\\]"

STAYS_TEXT = [
    "2*3*4 = 24",
    "a*b*c, x**2 + y**2 and (a+b)*(c+d)*e",
    "$5 and $10",
    "$5-$10, US$5 or 10$, 5 $ and 10 $",
    "$5/month or $50/year, from $5 to $10 = $15",
    "$$ or $$$",
    "echo $HOME/$USER $a,$b",
    "__init__.py and __name__",
    r"C:\Users\.ssh and \\server\share\ and \d+\.\d+",
    r"C:\Users\_x\$Recycle.Bin",
    "2*π*r, x²*y²*z and 长*宽*高",
    "char *p, *q; SELECT COUNT(*), f(*)",
    "$this->$name, ${a}${b} and $(pwd):$(whoami)",
    "Rating: $$ - moderate, $$ - cheap",
    "[1]: https://example.com/source",
]
FORMULAS = [
    r"\(x\)",
    r"\[y\]",
    "$2x_1 * y_2 * z$",
    "$$a_1 + b_1$$",
    "$ x^2 $",
    "$ n $",
    r"$ 5 \text{ red apples} $",
    "$dx dy$",
    r"$\$5 + 50\%$",
    "$$\nx\n+ y\n$$",
    MATRIX,
    r"$\text{Cl}^-$",
    "$e^-$",
    "$ 2x - 3 $",
    "$ f'(x) $",
    r"$$x = 1 \tag{1}$$",
    r"\[\begin{split}a &= b\end{split}\]",
    r"$\text{learning_rate, R&D} + \mbox{b}$",
    r"\( $5 + $3 \)",
    "$x" + "(a" * 90 + "$",  # in math-core 0.9, each bracket doubles the time
]


def visible(rendered):
    """With each typeset formula as its source."""
    return html.unescape(re.sub("<[^>]*>", "", TYPESET.sub(r"\1", rendered))).strip()


def typeset(text):
    return list(map(html.unescape, TYPESET.findall(markdown_html(text))))


def in_terminal(text):
    growing = TerminalMarkdown(Console(width=200))
    rows = [row for character in text for row in growing.add(character)] + growing.finish()
    return "\n".join(row.plain for row in rows).strip()


@pytest.mark.parametrize("text", STAYS_TEXT)
def test_arithmetic_prices_and_names_keep_every_character(text):
    assert visible(markdown_html(text)) == visible(reply_html(text)) == in_terminal(text) == text
    assert "<math" not in markdown_html(text)


@pytest.mark.parametrize("formula", FORMULAS)
def test_a_formula_is_typeset_wherever_it_stands_and_a_terminal_shows_its_source(formula):
    indented, quoted = formula.replace("\n", "\n   "), formula.replace("\n", "\n> ")
    for text in (formula, f"It costs $5, so\n{formula}\nand $10.", f"1. Step\n   {indented}\n2. Next", f"> {quoted}"):
        assert typeset(text) == [formula]
    assert typeset(f"`{formula}`" if "\n" not in formula else f"```\n{formula}\n```") == []
    assert in_terminal(formula) == formula


def test_emphasis_and_escapes_still_work():
    rendered = markdown_html(r"**bold**ly, *it*, **Step 1**(a), *so 2*3*4*, **$5** and **$6**, \*plain\*, \[1\]")
    assert re.findall("<(?:strong|em)>(.*?)</", rendered) == ["bold", "it", "Step 1", "so 2*3*4", "$5", "$6"]
    assert visible(rendered).endswith("*plain*, [1]")


def test_a_formula_may_touch_its_neighbours_or_open_after_text():
    assert typeset(r"H$_2$O and 3$\times$4") == ["$_2$", r"$\times$"]
    text = (
        "We get $$\nx = 1\n$$\n\nThen\n\n$$\ny=2\n$$\n### So\n1. Step: \\[\n   a\n   + b\n   \\]\n2. Next: $$ c\n   $$"
    )
    assert typeset(text) == ["$$\nx = 1\n$$", "$$\ny=2\n$$", "\\[\na\n+ b\n\\]", "$$ c\n$$"]
    assert [markdown_html(text).count(tag) for tag in ("<p>Then</p>", "<h3>", "<ol", "<li>")] == [1, 1, 1, 2]


def test_what_a_writer_escapes_or_stresses_comes_out_as_meant():
    assert visible(markdown_html(r"1\. Hi\! R\&D \- 5\% \[TODO\] \[1, 2\]")) == "1. Hi! R&D - 5% [TODO] [1, 2]"
    rendered = markdown_html("*Nature*(2020), **Python**3, 这是**重要**的")
    assert re.findall("<(?:strong|em)>(.*?)</", rendered) == ["Nature", "Python", "重要"]


@pytest.mark.parametrize("cell", ["$P(A | B)$", r"\( | x | \)", r"$\{x | x>0\}$", "$|x|$", "`a|b`"])
@pytest.mark.parametrize("form", ["| {} | {} |", "|{}|{}|", "{} | {}"])
def test_a_table_drops_no_cell(cell, form):
    rows = [form.format(*cells) for cells in [(cell, "b"), ("---", "---"), (cell, "c"), ("d", "e | f")]]
    cells = map(visible, re.findall("<t[dh]>(.*?)</t[dh]>", markdown_html("\n".join(rows))))
    assert list(cells) == [cell.strip("`"), "b", cell.strip("`"), "c", "d", "e | f"]


def test_lists_quotes_and_tables_follow_their_texts_direction():
    rendered = reply_html("1. a\n   - b\n\n> c\n\n|d|\n|-|")
    assert re.findall(r'<(\w+) dir="auto"', rendered) == ["ol", "blockquote", "table"]


def test_a_table_keeps_a_formulas_bars_and_its_own():
    table = markdown_html("| a | b |\n|---|---|\n| $P(A|B) = |x|$ | $5 |\n| $5 | 6$ |")
    assert list(map(visible, re.findall("<td>(.*?)</td>", table))) == ["$P(A|B) = |x|$", "$5", "$5", "6$"]


def test_the_mathml_has_what_the_formula_has():
    def mathml(text):
        return markdown_html(text).partition("</span>")[0].partition("<math")[2]

    assert [mathml(MATRIX).count(tag) for tag in ("<mtr>", "<mtd>", 'display="block"')] == [2, 4, 1]
    assert mathml(r"$$a \\ b$$").count("<mtr>") == 2
    assert "<mn>3</mn>" in mathml("$50% + 3$")
    assert "border:1px solid" in mathml(r"$\boxed{42}$")
    assert "(1)" not in mathml(r"$$\begin{align}a&=b\end{align}$$")


@pytest.mark.parametrize(
    "source",
    [
        r"$\ce{H2O}$",
        r"$\frac{1}{$",
        "$" + "{" * 50_000 + "x" + "}" * 50_000 + "$",
        r"$\def\a{{{{\a}}}}\a$",
        MATRIX[:-2],
    ],
    ids=["unknown", "unbalanced", "deep", "a macro", "unfinished"],
)
def test_what_cannot_be_typeset_shows_as_written(source):
    assert (visible(markdown_html(source)), typeset(source)) == (source.strip(), [])


def test_a_growing_reply_ends_as_the_whole_one_does():
    text = f"First $a$.\n\nThen:\n{MATRIX}\n\n- one\n- two\n\n$$\na\n- b\n\nand it goes on\n\nto the end."
    growing = GrowingMarkdown(markdown_html)
    for length in range(1, len(text) + 1):
        parts = growing.parts(text[:length])
    assert "".join(parts) == markdown_html(text)


PIECES = [
    *("$", "$$", r"\(", r"\)", r"\[", r"\]", "{", "}", " ", "\n", "x", "^", "|", '"', "<b>", "<img src=x>", "&lt;"),
    *(r"\text{", r"\operatorname{", r"\color{", r"\href{", r"\label{", r"\mathrm{", r"\hspace{", '" onclick="'),
]


@given(st.lists(st.sampled_from(PIECES), max_size=12).map("".join))
def test_a_formula_brings_no_tag_or_attribute_of_its_own(inside):
    for text in (inside, f"${inside}$", rf"\[\text{{{inside}}}\]"):
        tags = re.findall("<[^>]*>", markdown_html(text))
        assert {re.match(r"</?(\w+)", tag)[1] for tag in tags if not re.match("</?m", tag)} <= {
            "p",
            "br",
            "span",
            "code",
        }
        assert not any(re.search(r"\b(on\w+|src|href)=", re.sub('"[^"]*"', "", tag)) for tag in tags)
