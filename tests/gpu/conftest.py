"""These tests run on a GPU, or on CPU tensors with TRITON_INTERPRET=1, which must be set before Triton is imported."""

import os

import pytest
import torch

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@pytest.fixture(scope="session", autouse=True)
def device():
    if not INTERPRETED and not torch.cuda.is_available():
        pytest.skip("needs CUDA, or TRITON_INTERPRET=1 for Triton's interpreter")
    return "cpu" if INTERPRETED else "cuda"
