import openai
import pytest

from tests.api.scripted import save_chat_model, scripted_frontend
from tests.api.scripted_model import save_scripted_model
from tests.api.scripted_server import scripted_server
from tests.processes import wait_for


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


@pytest.fixture(scope="session")
def _scripted_server(tmp_path_factory):
    with scripted_server(save_scripted_model(tmp_path_factory.mktemp("scripted"), {})) as running:
        yield running


@pytest.fixture
def scripted(_scripted_server):
    """An HTTP server with scripted workers, which answer "Hi" until told otherwise. The test must leave it idle."""
    _scripted_server.play("Hi")
    _scripted_server.requests.clear()
    yield _scripted_server
    wait_for(_scripted_server.admission.idle.is_set)
