import openai
import pytest

from tests.api.scripted import save_chat_model, scripted_frontend


@pytest.fixture
def api(server, client):
    """OpenAI's own client, for the shared server."""
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected


@pytest.fixture(scope="session")
def qwen(tmp_path_factory):
    """The folder of a small Qwen3 with tools and reasoning in its chat template."""
    return save_chat_model(tmp_path_factory.mktemp("qwen"), "qwen3")


@pytest.fixture(scope="session")
def frontend(qwen):
    """A front end with scripted workers."""
    return scripted_frontend(qwen)
