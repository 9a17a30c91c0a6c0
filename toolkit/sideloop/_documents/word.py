"""A Word file as Markdown. mammoth makes HTML of it, once what mammoth would leave out has been made plain text."""

from __future__ import annotations

import io
import re
import zipfile
from typing import Any

import mammoth
from lxml import etree

from sideloop_engine.errors import InvalidRequestError

from .conversion import Converted, Order, check_tags, too_large
from .html import to_markdown
from .word_equations import to_latex
from .word_numbering import Numbering

_MAX_XML_BYTES = 64 << 20
_NEEDED_PART = re.compile(r"\[Content_Types\]\.xml|_rels/\.rels|word/(_rels/)?[^/]+\.(xml|rels)")
_TEXT_PART = re.compile(r"word/(document|footnotes|endnotes|header|footer)\d*\.xml")
_MARGIN_PART = re.compile(r"word/(header|footer)\d*\.xml")
_STYLES = "p[style-name='Title'] => h1:fresh"
_LINK_BACK = re.compile(r' <a href="#(foot|end)note-ref-[^"]*">↑</a>')
_FIRST_NOTE = re.compile(r'<ol>(?=<li id="(foot|end)note-)')


def convert(order: Order) -> Converted:
    parts = _unpack(order.name, order.content)
    numbering = Numbering(parts.get("word/numbering.xml"), parts.get("word/styles.xml"))
    repacked = io.BytesIO()
    with zipfile.ZipFile(repacked, "w") as archive:
        for path, root in parts.items():
            if _TEXT_PART.fullmatch(path):
                _make_plain(root, numbering)
            archive.writestr(path, etree.tostring(root, encoding="utf-8"))
    margins = _margins(parts)
    parts.clear()
    page = mammoth.convert_to_html(
        repacked,
        style_map=_STYLES,
        include_embedded_style_map=False,
        convert_image=mammoth.images.img_element(lambda _: {}),  # which keeps its description alone
    ).value
    body = to_markdown(_FIRST_NOTE.sub("<p>Notes:</p><ol>", _LINK_BACK.sub("", page)))
    if not body:
        advice = " It has only pictures: save it as a PDF for a vision model." if "<img" in page else ""
        raise InvalidRequestError(f"{order.name} has no text.{advice}")
    return Converted("\n\n".join([*margins["header"], body, *margins["footer"]]))


def _unpack(name: str, content: bytes) -> dict[str, Any]:
    """The XML that text is read from, by its path. Pictures and embedded files stay packed."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        members = [member for member in archive.infolist() if _NEEDED_PART.fullmatch(member.filename)]
        if (size := sum(member.file_size for member in members)) > _MAX_XML_BYTES:
            raise too_large(name, f"{size >> 20:,} MB, and the limit is {_MAX_XML_BYTES >> 20} MB")
        unpacked = {member.filename: archive.read(member) for member in members}
    check_tags(name, sum(xml.count(b"<") for xml in unpacked.values()))
    parser = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)
    return {path: etree.fromstring(xml, parser) for path, xml in unpacked.items()}


def _make_plain(root: Any, numbering: Numbering) -> None:
    namespace = etree.QName(root).namespace  # strict files have another than the usual one
    w = f"{{{namespace}}}"

    def find(path: str) -> list[Any]:
        return list(root.xpath(path, namespaces={"w": namespace}))

    def run_of(text: str) -> Any:
        run = etree.Element(f"{w}r")
        etree.SubElement(run, f"{w}t").text = text
        return run

    hidden = "//w:r[w:rPr/w:vanish[not(@w:val='0' or @w:val='false')]]"
    for element in find(f"{hidden} | //w:moveFrom[not(parent::w:rPr)] | //w:tr[w:trPr/w:del] | //w:rt"):
        element.getparent().remove(element)
    for mark in find("//w:rPr/w:moveFrom"):  # the end of a paragraph that has moved away is as good as deleted
        mark.tag = f"{w}del"
    etree.strip_tags(root, *(w + wrapper for wrapper in ("fldSimple", "dir", "bdo", "ruby", "rubyBase")))
    for element in find("//w:cr | //w:br"):  # a page break parts two words too
        element.tag = f"{w}br"
        element.attrib.clear()
    for element in find("//w:ptab"):
        element.tag = f"{w}tab"
    for equation in [*root.iter("{*}oMathPara")]:
        equation.tag = f"{w}smartTag"  # a wrapper that mammoth looks into
    for equation in [*root.iter("{*}oMath")]:
        equation.getparent().replace(equation, run_of(f"${to_latex(equation)}$"))
    # A text box is stored twice, and mammoth reads the fallback.
    for paragraph in find("//w:p[w:pPr][not(w:pPr/w:rPr/w:del or ancestor::*[local-name()='Choice'])]"):
        properties = paragraph.find(f"{w}pPr")
        if (label := numbering.next_label(properties)) is None:
            continue
        properties.addnext(run_of(label))
        etree.strip_elements(properties, f"{w}numPr")
        no_list = etree.SubElement(properties, f"{w}numPr")  # or mammoth would number it too
        for setting in ("ilvl", "numId"):
            etree.SubElement(no_list, w + setting).set(f"{w}val", "0")


def _margins(parts: dict[str, Any]) -> dict[str, list[str]]:
    """The lines of the headers and of the footers, each once."""
    found: dict[str, list[str]] = {"header": [], "footer": []}
    for path, root in parts.items():
        if not (match := _MARGIN_PART.fullmatch(path)):
            continue
        for paragraph in root.iter("{*}p"):
            pieces = paragraph.iterfind(".//{*}r/*") if paragraph.find(".//{*}p") is None else ()
            words = "".join(
                (piece.text or " ") for piece in pieces if etree.QName(piece).localname in ("t", "tab", "br")
            )
            line = f"[Page {match[1]}: {' '.join(words.split())}]"
            if any(map(str.isalpha, words)) and line not in found[match[1]]:  # not a page's number alone
                found[match[1]].append(line)
    return found
