import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it as kernels are defined

from tests.models import REAL_MODEL, save_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A small Llama's folder."""
    folder = tmp_path_factory.mktemp("tiny")
    save_model(folder)
    return folder


@pytest.fixture(scope="session")
def real():
    """The real model's folder."""
    from shoal.worker.checkpoint import Checkpoint

    return Checkpoint.pin(REAL_MODEL, None).weight_files()[0].parent


@pytest.fixture(scope="session")
def shared_ray():
    """While it is held, every Engine in this process uses the same private Ray."""
    from shoal.cluster.ray_session import ray_session

    with ray_session():
        yield
