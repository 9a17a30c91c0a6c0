"""Every example notebook runs in a real kernel."""

import re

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
    "inside": ["layer 16: 100% right", "Paris", "is a mess", "+1: The weather is perfect"],
    "training": ["step 4", "It is called Marigold."],
    "extraction": ["probability", "Anna", "34"],
    "adapter": ["lora='sailor'\": 'Ahoy"],
    "images": ["circle", "reen", "lue"],
    "agent": ["12", "{'apples': 7, 'pears': 3}", "ValueError: only 3 in stock"],
    "grpo": ["step 14", "trained:"],
    "background": ["Tokyo", "tokens/s"],
}


@pytest.mark.timeout(900)  # one of them trains for minutes
@pytest.mark.parametrize(
    "path",
    [path if path.stem == "quickstart" else slow(path) for path in sorted(NOTEBOOKS.glob("*.ipynb"))],
    ids=lambda path: path.stem,
)
def test_notebook(path, tmp_path):
    if path.stem == "grpo":
        pytest.importorskip("trl", reason="TRL needs Python 3.11")
    notebook = nbformat.reads(path.read_text().replace(sideloop.DEFAULT_MODEL, SMOL), as_version=4)
    nbclient.NotebookClient(notebook, timeout=840, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    shown = "".join(output.get("text") or output["data"]["text/plain"] for output in outputs)
    for text in EXPECTED[path.stem]:
        assert text in shown
    if path.stem == "grpo":
        before, after = map(float, re.search(r"reward went from ([\d.]+) to (\d\.\d+)", shown).groups())
        assert after > before + 0.2


@pytest.mark.slow
def test_a_notebook_that_runs_with_no_page_saves_its_views_final_states(tiny_folder):
    sources = {
        f"import sideloop\nhandle = sideloop.load({str(tiny_folder)!r})\nhandle": "tokens of context",
        "stream = handle.stream('Hi', max_tokens=3000, ignore_eos=True)\nstream": "3,000 tokens",
        "both = sideloop.notebook.compare('Hi', handle, [{}, {}], max_tokens=900, ignore_eos=True)\nboth": "900 tokens",
        "batch = handle.batch(['Hi'] * 150, max_tokens=20)\nbatch": "150 of 150 rows · done",
        "stream.result(), both.results(), batch.results()\nhandle.batch(['Hi'] * 9, max_tokens=5).results();": "9 of 9",
    }
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    nbclient.NotebookClient(notebook, timeout=240).execute()
    for cell, text in zip(notebook.cells, sources.values(), strict=True):
        (shown,) = [output["data"] for output in cell.outputs if "data" in output]
        assert set(shown) == {"text/html", "text/plain"}
        assert text in shown["text/html"]
        assert "<button" not in shown["text/html"]
