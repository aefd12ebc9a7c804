import pytest

from tests.models import save_model


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    save_model(folder := tmp_path_factory.mktemp("hybrid"), "qwen3_next", max_position_embeddings=512)
    return folder
