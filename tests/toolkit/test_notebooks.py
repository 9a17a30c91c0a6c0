"""Every example notebook runs in a real kernel."""

import nbclient
import nbformat
import pytest

import sideloop
from support import ROOT, SMOL, slow

NOTEBOOKS = ROOT / "notebooks"
EXPECTED = {
    "quickstart": ["scattering", "Paris"],
    "chat": ["Paris", "temperature=1"],
    "labelling": ["nights", "Tokyo", "InvalidRequestError", "Negative"],
    "training": ["step 4", "It is called Marigold."],
    "extraction": ["probability", "Anna", "34"],
    "adapter": ["lora='sailor'\": 'Ahoy"],
    "images": ["circle", "reen", "lue"],
    "agent": ["12", "{'apples': 7, 'pears': 3}", "ValueError: only 3 in stock"],
    "background": ["Tokyo", "tokens/s"],
}


@pytest.mark.parametrize(
    "path",
    [path if path.stem == "quickstart" else slow(path) for path in sorted(NOTEBOOKS.glob("*.ipynb"))],
    ids=lambda path: path.stem,
)
def test_notebook(path, tmp_path):
    notebook = nbformat.reads(path.read_text().replace(sideloop.DEFAULT_MODEL, SMOL), as_version=4)
    nbclient.NotebookClient(notebook, timeout=240, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text") or output["data"]["text/plain"] for output in outputs)
    for text in EXPECTED[path.stem]:
        assert text in shown
