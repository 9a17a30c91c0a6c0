"""pytest hooks that put the stacks of a hung xdist worker into its test's report.

pytest-timeout prints them on the worker's own terminal, which xdist throws away. faulthandler also needs no GIL.
"""

import faulthandler
import shutil
import tempfile
from pathlib import Path

import pytest

_open_file = pytest.StashKey()


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    folder = tempfile.mkdtemp(prefix="sideloop-stacks-")
    node.config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))
    node.workerinput["stacks"] = str(Path(folder, "stacks.txt"))


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_set_timer(item, settings):
    config = item.config
    if not hasattr(config, "workerinput"):
        return None
    if _open_file not in config.stash:
        config.stash[_open_file] = open(config.workerinput["stacks"], "w")  # noqa: SIM115
        config.add_cleanup(config.stash[_open_file].close)
    faulthandler.dump_traceback_later(settings.timeout, exit=True, file=config.stash[_open_file])
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_timeout_cancel_timer(item):
    if not hasattr(item.config, "workerinput"):
        return None
    faulthandler.cancel_dump_traceback_later()
    return True


@pytest.hookimpl(optionalhook=True)
def pytest_handlecrashitem(report):
    stacks = Path(report.node.workerinput["stacks"])
    if stacks.is_file():
        report.longrepr = f"{report.longrepr}\n{stacks.read_text()}"
