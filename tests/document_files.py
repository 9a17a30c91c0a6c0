"""Documents to attach."""

import io
import zipfile

import pypdfium2 as pdfium
from PIL import Image, ImageDraw

from support import TESTS

SAMPLES = TESTS / "samples" / "documents"
REPORT_PDF, REPORT_DOCX = (SAMPLES / "report.pdf").read_bytes(), (SAMPLES / "report.docx").read_bytes()
WEB_PAGE = b"<!doctype html><style>p { color: red }</style><h1>Prices</h1><p>Pears cost 3.<script>hidden()</script>"


def scan(*words):
    """A PDF with a picture of each word for a page, as a scanner writes it."""
    pages = [Image.new("RGB", (300, 400), "white") for _ in words]
    for page, word in zip(pages, words, strict=True):
        ImageDraw.Draw(page).text((30, 30), word, "black", font_size=48)
    pages[0].save(file := io.BytesIO(), "PDF", save_all=True, append_images=pages[1:])
    return file.getvalue()


def joined(*pdfs):
    whole = pdfium.PdfDocument.new()
    for pdf in pdfs:
        whole.import_pages(pdfium.PdfDocument(pdf))
    whole.save(file := io.BytesIO())
    return file.getvalue()


def pdf_of(stream, filters=b"", annotations=b"", catalog=b""):
    """One page with this content. It has no table of offsets, which readers rebuild."""
    font = b"/Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>"
    objects = [
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalog,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Contents 4 0 R/Resources<<%s>>/Annots[%s]>>"
        % (font, b"5 0 R" * bool(annotations)),
        b"<</Length %d%s>>stream\n%s\nendstream" % (len(stream), filters, stream),
        annotations or b"null",
    ]
    body = b"".join(b"%d 0 obj\n%s\nendobj\n" % numbered for numbered in enumerate(objects, 1))
    return b"%PDF-1.4\n" + body + b"trailer\n<</Root 1 0 R/Size 6>>\n%%EOF\n"


def docx_of(body):
    """The sample report, with this XML for its body."""
    with zipfile.ZipFile(io.BytesIO(REPORT_DOCX)) as report, zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for path in report.namelist():
            content = report.read(path)
            if path == "word/document.xml":
                content = content.partition(b"<w:body>")[0] + f"<w:body>{body}</w:body></w:document>".encode()
            if "header" not in path:
                archive.writestr(path, content, zipfile.ZIP_DEFLATED, 1)
    return file.getvalue()
