"""These tests run on a GPU, or on CPU tensors with TRITON_INTERPRET=1, which must be set before Triton is imported.

With neither they are not collected: tests/test_triton.py then runs them under the interpreter.
"""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
collect_ignore_glob = [] if INTERPRETED or torch.cuda.is_available() else ["test_*.py"]


@pytest.fixture(scope="session")
def device():
    return "cpu" if INTERPRETED else "cuda"
