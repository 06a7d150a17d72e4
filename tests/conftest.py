import functools
import os

# Before torch and Triton are imported.
os.environ.setdefault("MKL_CBWR", "AUTO,STRICT")
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

from tests.support.models import make_model


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """The folder of a tiny model, by architecture."""
    return functools.cache(
        lambda architecture: make_model(tmp_path_factory.mktemp(architecture), architecture)
    )


@pytest.fixture(scope="session")
def model(model_of):
    return model_of("qwen3")
