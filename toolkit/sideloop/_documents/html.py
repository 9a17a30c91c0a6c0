"""What a browser would show of an HTML file, as Markdown."""

from __future__ import annotations

import re
import string
import textwrap
from typing import Any

import markdownify
import webencodings
from bs4.dammit import EncodingDetector
from lxml import etree, html

from .conversion import Converted, Order, check_tags
from .plain_text import decode

_HEAD_BYTES = 1 << 16  # in which an encoding is looked for
_UNSEEN = """//script | //style | //template | //datalist | //iframe | //*[@hidden][@hidden != 'until-found'] | //rp
    | //annotation | //svg//desc | //*[@class = 'katex-html' or @class = 'MathJax_Preview']"""
_MATHML_FORMS = {  # without these, a half would read as 12
    "mfrac": "\\frac{{{}}}{{{}}}",
    "mroot": "\\sqrt[{1}]{{{0}}}",
    **dict.fromkeys(("msup", "mover"), "{}^{{{}}}"),
    **dict.fromkeys(("msub", "munder"), "{}_{{{}}}"),
    **dict.fromkeys(("msubsup", "munderover"), "{}_{{{}}}^{{{}}}"),
}
_MATHML_SEPARATORS = {"mtable": " \\\\ ", "mtr": " & "}
_HIDING_STYLE = re.compile(r"(^|;)\s*display\s*:\s*none", re.IGNORECASE)
_BLOCKS = """address aside center details dialog fieldset figure footer form header legend main nav option summary
    textarea title""".split()  # noqa: SIM905  # markdownify would run these into the text around them
_EARLY_END = re.compile(r"</(body|html)\s*>", re.IGNORECASE)  # a browser reads on past these, and lxml does not
_MOST_COLUMNS_SPANNED = 1000  # as in browsers


def convert(order: Order) -> Converted:
    source = _decode(order.name, order.content)
    check_tags(order.name, source.count("<"))
    if text := to_markdown(source):
        return Converted(text, note="The model gets the page's text, without its markup, scripts and styles.")
    return Converted(source, note="The page shows no text, so the model gets its source.")


def _decode(name: str, content: bytes) -> str:
    declared = webencodings.lookup(EncodingDetector.find_declared_encoding(content[:_HEAD_BYTES], True, True) or "")
    # A declaration that could be read as ASCII is not in UTF-16, whatever it says.
    if declared is None or declared.name in ("utf-8", "utf-16le", "utf-16be", "replacement"):
        return decode(name, content)
    return str(webencodings.decode(content, declared)[0]).replace("\r\n", "\n")


def to_markdown(source: str) -> str:
    """Empty if the page shows nothing but its title."""
    parser = html.HTMLParser(encoding="utf-8", huge_tree=True, remove_comments=True, remove_pis=True)
    root = etree.fromstring(_EARLY_END.sub("", source).encode(), parser)
    if parser.error_log.filter_from_fatals():  # it has given up on the rest
        raise RecursionError
    if root is None:
        return ""
    for formula in root.xpath("//math[not(ancestor::math)] | //script[starts-with(@type, 'math/tex')]"):
        _write_as_latex(formula)
    styled_away = [element for element in root.xpath("//*[@style]") if _HIDING_STYLE.search(element.get("style"))]
    for element in [*root.xpath(_UNSEEN), *styled_away]:
        if element is not root:
            element.drop_tree()
    if not root.xpath("boolean(//text()[normalize-space()][not(ancestor::title or ancestor::noscript)])"):
        return ""
    etree.strip_tags(root, "font", "span")  # which old pages nest by the hundred
    for element in list(root.iter(*_BLOCKS)):
        element.tag = "div"
    for numbered_list in root.iter("ol"):
        _number_items(numbered_list)
    for table in list(root.iter("table")):
        _square_off(table)
    converter = _Converter(
        heading_style="atx", escape_asterisks=False, escape_underscores=False, table_infer_header=True
    )
    text: str = converter.convert(html.tostring(root, encoding="unicode"))
    return text.replace("\xa0", " ").replace("\xad", "").strip()


def _write_as_latex(formula: Any) -> None:
    """From its own source, if the page has that."""
    source = formula.get("alttext") or formula.findtext(".//annotation[@encoding='application/x-tex']")
    latex = source or _latex_of(formula)
    formula[:] = []
    formula.tag, formula.text = "span", f"${latex.strip()}$"


def _latex_of(element: Any) -> str:
    parts = [_latex_of(child) for child in element if not child.tag.startswith("annotation")]
    if element.tag in _MATHML_FORMS:
        return _MATHML_FORMS[element.tag].format(*parts, "", "", "")
    inside = str(element.text or "").strip() + _MATHML_SEPARATORS.get(element.tag, "").join(parts)
    return f"\\sqrt{{{inside}}}" if element.tag == "msqrt" else inside


def _number_items(numbered_list: Any) -> None:
    """Give each its `value`. markdownify ignores that, and would count the items before each one anew."""
    items, is_reversed = numbered_list.findall("li"), "reversed" in numbered_list.attrib
    number = _whole_number(numbered_list, "start", len(items) if is_reversed else 1)
    letters = {"a": string.ascii_lowercase, "A": string.ascii_uppercase}.get(numbered_list.get("type"), "")
    for item in items:
        number = _whole_number(item, "value", number)
        item.set("value", letters[number - 1] if 0 < number <= len(letters) else str(number))
        number += -1 if is_reversed else 1


def _square_off(table: Any) -> None:
    """Markdown has neither tables within tables nor cells that span rows."""
    rows = table.xpath("thead/tr") + table.xpath("tr | tbody/tr | form/tr") + table.xpath("tfoot/tr")
    if table.find(".//table") is not None or table.get("role") == "presentation":  # it only lays out the page
        for element in [table, *rows, *(cell for row in rows for cell in row.xpath("td | th"))]:
            element.tag = "div"
        return
    # markdownify takes the first row for the head only if nothing comes before it. So the rows get a table to
    # themselves, after the caption and whatever else there is.
    table.tag = "div"
    etree.SubElement(table, "table").extend(rows)
    from_above: dict[int, tuple[Any, int]] = {}  # by column: a cell, and the last row that it spans
    for number, row in enumerate(rows):
        own, column = row.xpath("td | th")[::-1], 0
        from_above = {start: spanning for start, spanning in from_above.items() if spanning[1] >= number}
        while own or column in from_above:
            if column in from_above:
                above = from_above[column][0]
                cell = html.Element("td", colspan=above.get("colspan", "1"))
                cell.text = above.text_content()
            else:
                cell = own.pop()
                if (num_rows := _span(cell, "rowspan")) > 1:
                    from_above[column] = cell, number + num_rows - 1
            row.append(cell)
            column += min(_span(cell, "colspan"), _MOST_COLUMNS_SPANNED)


def _span(cell: Any, attribute: str) -> int:
    return max(1, _whole_number(cell, attribute, 1))


def _whole_number(element: Any, attribute: str, default: int) -> int:
    given = element.get(attribute, "").strip()
    return int(given) if given.isdecimal() else default


class _Converter(markdownify.MarkdownConverter):  # type: ignore[misc]
    """Each method gets an element, and the Markdown of what is inside it."""

    def convert_a(self, el: Any, text: str, parent_tags: set[str]) -> str:
        """An address within the site or the page tells a model nothing, and costs tokens."""
        is_outside = el.get("href", "").startswith(("http:", "https:", "mailto:"))
        return str(super().convert_a(el, text, parent_tags)) if is_outside else text

    def convert_img(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return f"[Picture: {description}]" if (description := el.get("alt", "").strip()) else ""

    def convert_input(self, el: Any, text: str, parent_tags: set[str]) -> str:
        kind = el.get("type", "").lower()
        if kind in ("checkbox", "radio"):
            return "[x] " if el.has_attr("checked") else "[ ] "
        return "" if kind in ("hidden", "password") else f" {el.get('value', '')} "

    def convert_li(self, el: Any, text: str, parent_tags: set[str]) -> str:
        mark = f"{el['value']}. " if el.parent.name == "ol" and el.has_attr("value") else "- "
        indented = textwrap.indent(text.strip(), " " * len(mark)).lstrip()
        return f"{mark}{indented}\n" if indented else ""

    def convert_strike(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return str(self.convert_s(el, text, parent_tags))

    def convert_sub(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return _script("_", text)

    def convert_sup(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return text if text.startswith("[") else _script("^", text)  # a footnote's mark is plain as it is

    def convert_td(self, el: Any, text: str, parent_tags: set[str]) -> str:
        return str(super().convert_td(el, " ".join(text.split()).replace("|", r"\|"), parent_tags))

    convert_th = convert_td


def _script(mark: str, text: str) -> str:
    """Raised or lowered text, so that ten squared does not read as 102."""
    if not text.strip():
        return text
    return f"{mark}{text}" if len(text) == 1 else f"{mark}{{{text}}}"
