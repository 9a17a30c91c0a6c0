"""A real JupyterLab or Notebook 7 to type into, in a browser."""

import contextlib
import itertools
import json
import os
import sys
import textwrap

import ipykernel
import nbformat
from playwright.sync_api import expect

from browser import snap
from support import eventually, serving

CLICKS_GET_THROUGH = ipykernel.version_info >= (7,)
_PANEL = "jupyterapp.shell.currentWidget"
_KERNEL = f"{_PANEL}.sessionContext.session.kernel"
# For each front end's module: its options, and the path of the page that shows one notebook.
FRONT_ENDS = {
    "jupyterlab": (
        [
            "--expose-app-in-browser",
            "--LabApp.news_url=None",
            "--LabApp.extension_manager=readonly",
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        ],
        "doc/tree",
    ),
    "notebook": (["--JupyterNotebookApp.expose_app_in_browser=True"], "notebooks"),
}


class Cell:
    def __init__(self, lab, index):
        self._lab, self._index = lab, index
        self._node = lab.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')
        self.output = self._node.locator(".jp-OutputArea").first
        self.view = self.output.locator(".sideloop-view")  # the live one, and not the saved HTML that it hides

    def start(self, code=None):
        """Run it, with other code if that is given, and do not wait."""
        self._lab.page.evaluate(
            f"""([index, code]) => {{
                const notebook = {_PANEL}.content, cells = notebook.model.sharedModel;
                if (index === cells.cells.length) cells.addCell({{cell_type: "code", metadata: {{trusted: true}}}});
                if (code !== null) cells.getCell(index).setSource(code);
                notebook.activeCellIndex = index;
                const outputs = () => cells.getCell(index).getOutputs();
                window.running = jupyterapp.commands.execute("notebook:run-cell")
                    .then(() => !outputs().some(output => output.output_type === "error"));
            }}""",
            [self._index, code and textwrap.dedent(code).strip()],
        )
        return self

    def run(self, code=None):
        self.start(code)
        assert self._lab.page.evaluate("running"), self.text
        return self

    @property
    def text(self):
        return self.output.inner_text().strip()

    @property
    def printed(self):
        """From the notebook itself, since the page may be a moment behind."""
        script = f"index => {_PANEL}.content.model.sharedModel.getCell(index).getOutputs()"
        return "".join(
            "".join(output.get("text", "")) for output in self._lab.page.evaluate(script, self._index)
        ).strip()

    def do(self, *commands):
        """Select it, and give commands such as "delete-cell"."""
        self._lab.page.evaluate(f"index => {{ {_PANEL}.content.activeCellIndex = index }}", self._index)
        # Or an undo would also take back what was done in the half second before.
        self._lab.page.evaluate(f"{_PANEL}.content.model.sharedModel.clearUndoHistory()")
        for command in commands:
            self._lab.do(f"notebook:{command}")

    def button(self, name):
        return self.output.get_by_role("button", name=name)


class Lab:
    def __init__(self, page, folder, setup):
        self.page, self.folder, self.path = page, folder, folder / "demo.ipynb"
        self._setup, self._is_set_up, self._indices, self._flags = setup, False, itertools.count(), itertools.count()

    def begin(self):
        """Leave one empty cell, and a kernel that has run the setup."""
        self._indices = itertools.count()
        if not self._is_set_up:
            self.page.evaluate(f"""async () => {{
                const context = {_PANEL}.sessionContext;
                if (context.hasNoKernel) await context.changeKernel({{name: "python3"}});
            }}""")
            self.wait_for_kernel("idle")
            Cell(self, 0).run(self._setup)
            self._is_set_up = True
        self.page.evaluate(f"""() => {{
            const cells = {_PANEL}.content.model.sharedModel, count = cells.cells.length;
            cells.addCell({{cell_type: "code", metadata: {{trusted: true}}}});
            cells.deleteCellRange(0, count);
        }}""")

    def cell(self, index):
        return Cell(self, index)

    def run_aside(self, code):
        """Run a cell at the end, however the others have been moved, and remove it. Return what it printed."""
        cells = f"{_PANEL}.content.model.sharedModel"
        index = self.page.evaluate(f"{cells}.cells.length")
        printed = Cell(self, index).run(code).printed
        self.page.evaluate(f"index => {{ {cells}.transact(() => {cells}.deleteCell(index), false) }}", index)
        return printed

    def start(self, code):
        return Cell(self, next(self._indices)).start(code)

    def run(self, code):
        """Run a new cell to its end."""
        return Cell(self, next(self._indices)).run(code)

    @contextlib.contextmanager
    def busy(self, step="time.sleep(0.05)", *, on_any_kernel=False):
        """A cell repeats `step` for as long as the block lasts. With "pass" it also holds the GIL.

        A kernel that would hold the block's clicks back is left idle.
        """
        flag = self.folder / f"done-{next(self._flags)}"
        cell = self.start(f"import os\nprint('busy', flush=True)\nwhile not os.path.exists({flag.name!r}): {step}")
        try:
            expect(cell.output).to_contain_text("busy")
            if not (CLICKS_GET_THROUGH or on_any_kernel):
                flag.touch()
            yield cell
        finally:
            flag.touch()
        self.wait_for_kernel("idle")

    def do(self, command, **arguments):
        script = "async ([name, given]) => { await jupyterapp.commands.execute(name, given) }"
        self.page.evaluate(script, [command, arguments])

    def save(self):
        """Return the notebook as it was saved."""
        self.page.evaluate(f"async () => {{ await {_PANEL}.context.save() }}")
        return nbformat.read(self.path, as_version=4)

    def reload(self):
        """Save, and load the page again. The kernel goes on."""
        self.save()
        self.page.reload()
        self.wait_until_open()

    def reopen_with_a_new_kernel(self):
        self.save()
        self.shut_kernel_down()
        self.page.reload()
        self.wait_until_open()
        self.wait_for_kernel("idle")

    def shut_kernel_down(self):
        self.page.evaluate(f"async () => {{ await {_PANEL}.sessionContext.shutdown() }}")
        self._is_set_up = False

    def kill_kernel(self):
        """The server starts another."""
        self.page.evaluate(f"""() => {{ {_KERNEL}.requestExecute({{code: "import os; os._exit(1)"}}) }}""")
        self._is_set_up = False
        self.page.get_by_role("dialog").get_by_role("button", name="Ok").click()

    @contextlib.contextmanager
    def disconnected(self):
        """The page's connection to the kernel is down, and its tries at another go nowhere."""
        self.page.evaluate(f"""() => {{
            const {{ serverSettings }} = {_KERNEL}, {{ WebSocket }} = serverSettings;
            window.reconnect = () => {{ serverSettings.WebSocket = WebSocket; return {_KERNEL}.reconnect() }};
            serverSettings.WebSocket = class {{ close() {{}} }};
            {_KERNEL}.reconnect();
        }}""")
        try:
            yield
        finally:
            self.page.evaluate("reconnect()")

    def restart_kernel(self):
        self.page.evaluate(f"async () => {{ await {_PANEL}.sessionContext.restartKernel() }}")
        self._is_set_up = False
        self.wait_for_kernel("idle")

    def set_theme(self, name):
        """Either Light or Dark."""
        self.do("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def wait_until_open(self):
        self.page.wait_for_function(f"window.{_PANEL.replace('.', '?.')}?.sessionContext?.session?.kernel")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)
        self.page.evaluate("() => jupyterapp.shell.collapseLeft()")
        self.page.add_style_tag(content=".Toastify { display: none }")

    def wait_for_kernel(self, status):
        eventually(lambda: self.page.evaluate(f"{_PANEL}.sessionContext.session?.kernel?.status") == status, status)

    def snap_every_look(self, name):
        """If screenshots are asked for: light, dark, and at a phone's width."""
        if snap(self.page, name):
            self.set_theme("Dark")
            snap(self.page, f"{name}-dark")
            self.set_theme("Light")
            size = self.page.viewport_size
            self.page.set_viewport_size(size | {"width": 390})
            snap(self.page, f"{name}-phone")
            self.page.set_viewport_size(size)


def saved_html(notebook, index):
    outputs = notebook.cells[index].outputs
    assert "widget-view" not in json.dumps(outputs)
    return "".join(output["data"]["text/html"] for output in outputs)


@contextlib.contextmanager
def running_lab(page, folder, setup, front_end="jupyterlab"):
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    lab = Lab(page, folder, setup)
    nbformat.write(nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell()], metadata=kernel), lab.path)
    options, path = FRONT_ENDS[front_end]
    command = [sys.executable, "-m", front_end, "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", *options]
    env = os.environ | {f"JUPYTER{name}_DIR": str(folder / name) for name in ("_CONFIG", "_RUNTIME", "_DATA")}
    ready = r"(http://127\.0\.0\.1:[1-9]\d*)/(?:lab|tree)(\?token=\w+)"
    with serving(command, ready, folder / "log", cwd=folder, env=env) as (_, url):
        page.on("dialog", lambda dialog: dialog.accept())  # "Leave this page?"
        page.goto(f"{url[1]}/{path}/{lab.path.name}{url[2]}")
        lab.wait_until_open()
        lab.wait_for_kernel("idle")
        yield lab
        page.context.close()
