import os
import shutil
import signal
import tempfile

import hypothesis
import pytest
import transformers

import sideloop
from hang_guard import (  # noqa: F401
    pytest_configure_node,
    pytest_handlecrashitem,
    pytest_timeout_cancel_timer,
    pytest_timeout_set_timer,
)
from mock_hub import hub  # noqa: F401
from sideloop_engine.protocol.options import parse_options
from support import SMOL, eventually, is_idle, our_threads, share, shared_handles
from tiny import save_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()
# A shell starts a background job with Ctrl-C ignored, and the processes that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_configure(config):
    """A prepared cache for this run alone, which its workers and their processes share."""
    if not hasattr(config, "workerinput"):
        os.environ["SIDELOOP_CACHE"] = folder = tempfile.mkdtemp(prefix="sideloop-cache-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_addoption(parser):
    parser.addoption("--runner", default="auto", help="the runner of every load that names none")


@pytest.fixture(scope="session")
def runner(request):
    return request.config.getoption("--runner")


@pytest.fixture(autouse=True)
def _default_runner(runner, monkeypatch):
    monkeypatch.setattr("sideloop._loading.parse_options", lambda given: parse_options({"runner": runner} | given))


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Its context is long enough that an endless reply outlasts any test."""
    return save_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2**17)


@pytest.fixture(scope="session")
def tiny(tiny_folder, runner):
    yield from share(tiny_folder, runner=runner)


@pytest.fixture(scope="session")
def smol():
    yield from share(SMOL)


@pytest.fixture
def folder(tiny_folder, tmp_path):
    """A copy of the tiny model that a test may edit."""
    return shutil.copytree(tiny_folder, tmp_path / "a model")


@pytest.fixture
def load(nothing_leaks):
    """`sideloop.load`, with the handles closed afterwards."""
    handles = []

    def load(*arguments, **options):
        handles.append(sideloop.load(*arguments, **options))
        return handles[-1]

    yield load
    for handle in handles:
        try:
            eventually(lambda: is_idle(handle), "no request or block left")  # noqa: B023
        finally:
            handle.close()


@pytest.fixture(autouse=True)
def nothing_leaks():
    before = our_threads()
    yield
    for handle in shared_handles:
        eventually(lambda: is_idle(handle), "no request or block left")  # noqa: B023
    eventually(lambda: our_threads() <= before, "no thread left")
