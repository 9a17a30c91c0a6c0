import shutil

import hypothesis
import pytest
import transformers

import sideloop
from support import SMOL, eventually, is_idle, our_threads
from tiny import save_model

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")
transformers.utils.logging.disable_progress_bar()

_shared_handles = []


def _share(source, **options):
    with sideloop.load(source, **options) as handle:
        handle.generate([5], max_tokens=1)  # by now, all its threads have started
        _shared_handles.append(handle)
        yield handle
        _shared_handles.remove(handle)


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """Its context is long enough that an endless reply outlasts any test."""
    return save_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2**17)


@pytest.fixture(scope="session")
def tiny(tiny_folder):
    yield from _share(tiny_folder)


@pytest.fixture(scope="session")
def smol():
    yield from _share(SMOL)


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
    for handle in _shared_handles:
        eventually(lambda: is_idle(handle), "no request or block left")  # noqa: B023
    eventually(lambda: our_threads() <= before, "no thread left")
