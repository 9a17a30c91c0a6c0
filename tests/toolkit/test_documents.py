"""Reading text, PDF, Word and HTML files."""

import io
import re
import zlib

import pytest
from PIL import Image

import sideloop
from document_files import REPORT_DOCX, REPORT_PDF, SAMPLES, WEB_PAGE, docx_of, joined, pdf_of, scan
from sideloop._documents import conversion, html, pdf, word
from support import TESTS, in_threads, run_python

HELLO = b"BT /F 12 Tf 50 700 Td (Hello) Tj ET"
REPORT = """\
[Page header: Orchard Ltd]
# I. Harvest
Zoë picked 2*3 crates on 40 m^2.[1]
Pay within sixty days, at [our site](https://example.org/pay).
| Fruit | Month | Tonnes |
| --- | --- | --- |
| Pears | May\\|June | 12 |
| Pears | July | 7 |
- Ladders
- Baskets
# II. Terms
4. Delivery
  4.1 By road
    (a) at night
The yield is $\\frac{a}{b+\\sqrt{{x}^{2}}}$.
5. Returns
  5.1 None
Signed.
Keep cool.
Notes:
1. Weighed wet."""


def converted(converter, content):
    """In this process, which is quicker."""
    return converter.convert(conversion.Order("html", "file", content, True, 0, 0))


def lines(text):
    return "\n".join(filter(None, text.splitlines()))


def test_a_word_file_keeps_what_its_reader_sees():
    assert lines(sideloop.read_document(SAMPLES / "report.docx").text) == REPORT


def run(text):
    return f'<w:r><w:t xml:space="preserve">{text}</w:t></w:r>'


def math(name, **parts):
    inside = "".join(f"<m:{part}><m:r><m:t>{text}</m:t></m:r></m:{part}>" for part, text in parts.items())
    namespace = "http://schemas.openxmlformats.org/officeDocument/2006/math"
    return f'<m:oMathPara xmlns:m="{namespace}"><m:oMath><m:{name}>{inside}</m:{name}></m:oMath></m:oMathPara>'


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (f'{run("See table ")}<w:fldSimple w:instr="REF a">{run("7")}</w:fldSimple>', "See table 7"),
        (f"<w:moveFrom>{run('b')}</w:moveFrom>{run('a')}<w:moveTo>{run('b')}</w:moveTo>", "ab"),
        (f'{run("one")}<w:r><w:br w:type="page"/></w:r>{run("two")}', "one  \ntwo"),
        (run("a &lt;b&gt; c_d_e"), "a <b> c_d_e"),
        (math("nary", sub="0", sup="1", e="x"), "$∫_{0}^{1} x$"),
        (math("d", e="a+b"), "$(a+b)$"),
    ],
)
def test_what_word_itself_writes(content, expected):
    assert converted(word, docx_of(f"<w:p>{content}</w:p>")).text == expected


def test_pdfs_are_read_by_their_content_from_many_threads():
    for document in in_threads(sideloop.read_document, [REPORT_PDF] * 3):
        assert document.text.startswith("[Page 1]\nOrchard Ltd\nI.Harvest\nZoë picked 2*3 crates on 40 m^2.^1\n")
        assert "\nFruit Month Tonnes\nPears May|June 12\n" in document.text
        assert "Weighed wet.\n1\n\n[Page 2]\n" in document.text
        assert (document.scanned_pages, document.note) == ((), "")


def test_what_was_filled_into_a_pdfs_form_is_read():
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(Ada)/F 4/Rect[50 600 250 620]/DA(/Helv 12 Tf 0 g)>>"
    form = pdf_of(HELLO, annotations=field, catalog=b"/AcroForm<</Fields[5 0 R]/NeedAppearances true>>")
    assert converted(pdf, form).text.split() == ["Hello", "Ada"]


def test_scanned_pages_are_told_from_blank_ones_even_under_a_scanners_stamp():
    stamped = pdf_of(b"q 600 0 0 800 0 0 cm BI /W 2/H 1/BPC 8/CS/G ID \x80\xff EI Q " + HELLO)
    found = converted(pdf, joined(pdf_of(HELLO), scan("A"), pdf_of(b""), stamped))
    assert found.text == "[Page 1]\nHello\n\n[Page 2, which is scanned]\n\n[Page 4, which is scanned]\nHello"
    assert found.scanned_pages == (2, 4)
    assert [Image.open(io.BytesIO(picture)).size for picture in found.pictures] == [(1200, 1600)] * 2


def test_a_text_model_gets_no_scans_and_the_user_is_told(tiny):
    document = sideloop.read_document(joined(REPORT_PDF, scan("A", "B"))).for_model(tiny)
    assert document.note == "The model cannot see scanned pages 3-4, since this model reads only text."
    assert document.pictures == ()
    with pytest.raises(sideloop.InvalidRequestError, match=r"a\.pdf has no text: its pages are scanned.*vision model"):
        sideloop.read_document(scan("A"), "a.pdf").for_model(tiny)


def test_scans_count_towards_a_vision_models_context(load):
    handle = load(TESTS / "samples" / "idefics3", max_model_len=512)
    document = sideloop.read_document(scan("A"), "a.pdf")
    assert document.for_model(handle).pictures == document.pictures
    many = sideloop.Document("a.pdf", "", tuple(range(1, 31)), document.pictures * 30)
    with pytest.raises(sideloop.InvalidRequestError, match=r"takes [\d,]+ tokens, [\d,]+ of them for images.* 512 "):
        many.for_model(handle)
    with pytest.raises(sideloop.InvalidRequestError, match="too many for one prompt"):
        sideloop.Document("a.pdf", "", tuple(range(1, 99))).for_model(handle)


@pytest.mark.parametrize("num_words", [300, 30_000, 3_000_000])
def test_a_document_that_does_not_fit_gives_both_sizes(num_words, tiny_folder, load):
    handle = load(tiny_folder, max_model_len=256)
    expected = num_words * len(handle.tokenizer.encode(" dog", add_special_tokens=False))
    with pytest.raises(sideloop.InvalidRequestError, match=r"a\.txt does not fit.*reads 256 tokens") as refusal:
        sideloop.read_document(b" dog" * num_words, "a.txt").for_model(handle)
    size = int(re.search(r"takes (?:about )?([\d,]+) tokens", str(refusal.value))[1].replace(",", ""))
    assert size == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (WEB_PAGE.decode(), "# Prices\nPears cost 3."),
        ("<ol start=4><li>a<li>b<ul><li>c</ul><li value=9>d</ol>", "4. a\n5. b\n   - c\n9. d"),
        ("<p>a<b hidden>b</b><i style='DISPLAY: none'>c</i><template>d</template><!-- e -->f", "af"),
        ("<p>10<sup>23</sup> H<sub>2</sub>O a_b*c &lt;d&gt;", "10^{23} H_2O a_b*c <d>"),
        ("<img src='data:image/png;base64,AAAA' alt=Pear> <a href=/shop>Shop</a>", "[Picture: Pear] Shop"),
        ("<nav>a</nav><footer>b</footer></body></html>c", "a\nb\nc"),
        ("<pre>if a:\n    b</pre>", "```\nif a:\n    b\n```"),
        ("<font>" * 1500 + "deep", "deep"),
        ('<?xml version="1.0" encoding="UTF-8"?><html><head><script src="a.js"/></head><p>a</p></html>', "a"),
        (
            "<table><caption>T</caption><tr><td rowspan=2>a<td>b<td rowspan=2>c<tr><td>d<p>e</table>",
            "T\n| a | b | c |\n| --- | --- | --- |\n| a | d e | c |",
        ),
        ("<table><tr><td>menu<td><table><tr><th>a<tr><td>1</table></table>", "menu\n| a |\n| --- |\n| 1 |"),
        ("<ol type=a><li>x<li>y</ol><ol reversed><li>p<li>q</ol>", "a. x\nb. y\n2. p\n1. q"),
        ("<p><strike>a</strike> <b hidden=until-found>b</b>", "~~a~~ **b**"),
        ("<math><mfrac><mn>1</mn><msup><mi>x</mi><mn>2</mn></msup></mfrac></math> so", r"$\frac{1}{x^{2}}$ so"),
        (
            "<math><semantics><mn>1</mn><annotation encoding='application/x-tex'>a_1</annotation></semantics></math>"
            "<span class=katex-html>a1</span> and <script type='math/tex'>b^2</script>",
            "$a_1$ and $b^2$",
        ),
    ],
    ids=range(15),
)
def test_html_keeps_what_a_browser_shows(source, expected):
    assert lines(converted(html, source.encode()).text) == expected


@pytest.mark.parametrize(
    ("head", "encoding", "text"),
    [
        ("", "utf-8", "Zoë"),
        ("<meta charset=iso-8859-1>", "utf-16", "Zoë"),
        ("<meta charset=utf-16>", "utf-8", "Zoë"),
        ("<meta charset='iso-8859-1'>", "cp1252", "“Zoë” €"),
        ('<meta http-equiv="Content-Type" content="text/html; charset=Shift_JIS">', "shift_jis", "日本語"),
    ],
)
def test_html_is_read_in_its_own_encoding(head, encoding, text):
    assert converted(html, f"{head}<p>{text}".encode(encoding)).text == text


def test_html_can_be_read_as_source_code():
    assert sideloop.read_document(WEB_PAGE, "a.HTM").text == "# Prices\n\nPears cost 3."
    assert sideloop.read_document(WEB_PAGE, "a.html", as_source=True).text == WEB_PAGE.decode()
    assert sideloop.read_document(WEB_PAGE, "a.html.txt").text == WEB_PAGE.decode()
    app = "<title>App</title><noscript>Turn on scripts.</noscript><div id=app></div><script>start()</script>"
    found = converted(html, app.encode())
    assert (found.text, found.note) == (app, "The page shows no text, so the model gets its source.")


REFUSED = {
    "locked.pdf": ((SAMPLES / "locked.pdf").read_bytes, "is locked with a password"),
    "locked.docx": ((SAMPLES / "locked.docx").read_bytes, "is locked with a password"),
    "old.doc": ((SAMPLES / "old.doc").read_bytes, "old Office format.*Save it as .docx"),
    "cut.pdf": (lambda: REPORT_PDF[:999], "is damaged, or is not a PDF"),
    "cut.docx": (lambda: REPORT_DOCX[:999], "is damaged, or is not a Word file"),
    "blank.pdf": (lambda: pdf_of(b""), "has no text: its pages are blank"),
    "blank.docx": (lambda: docx_of("<w:p/>"), "has no text"),
    "bomb.docx": (lambda: docx_of(" " * 2**26), "unpacks to 64 MB"),
    "tags.docx": (lambda: docx_of("<w:p/>" * 10**6), "unpacks to 1,00.* tags"),
    "deep.html": (lambda: b"<div>" * 9999 + b"a", "nested too deeply"),
    "large.txt": (lambda: b"a" * (2**25 + 1), "The limit is 32 MB"),
    "latin.txt": (lambda: b"Zo\xeb ", "not a text file in UTF-8: byte 2"),
    "unmarked.txt": (lambda: "Zoe".encode("utf-16-le"), "not a text file in UTF-8"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_file_that_cannot_be_read_is_refused_by_name_and_cause(name):
    content, reason = REFUSED[name]
    with pytest.raises(sideloop.InvalidRequestError, match=f"^{name} .*{reason}"):
        sideloop.read_document(content(), name)


def test_a_pdf_that_takes_too_much_memory_or_time_is_given_up(monkeypatch):
    bomb = pdf_of(zlib.compress(b"0 0 1 1 re f " * 5_000_000, 1), b"/Filter/FlateDecode")
    monkeypatch.setattr(conversion, "MAX_MEMORY_BYTES", 200 << 20)
    with pytest.raises(sideloop.InvalidRequestError, match="unpacks to over 200 MB"):
        sideloop.read_document(bomb)
    monkeypatch.setattr(conversion, "MAX_SECONDS", 0.01)
    with pytest.raises(sideloop.InvalidRequestError, match=r"takes over 0\.01 seconds"):
        sideloop.read_document(bomb)


def test_the_users_process_imports_no_parser():
    code = """
        import sys, sideloop
        assert "Harvest" in sideloop.read_document(sys.argv[1]).text
        assert not {"pypdfium2", "mammoth", "lxml", "markdownify", "torch"} & sys.modules.keys()
    """
    done = run_python(code, SAMPLES / "report.docx")
    assert done.returncode == 0, done.stderr
