import openai
import pytest


@pytest.fixture
def api(server, client):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as connected:
        yield connected
