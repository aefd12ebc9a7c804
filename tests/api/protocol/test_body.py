"""Which fields a body may have: hints and neutral values are accepted, and the others are refused by name."""

import pytest
from anthropic.types.beta.message_create_params import MessageCreateParamsStreaming
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from shoal.api.anthropic.bodies import MessagesBody
from shoal.api.openai.bodies import ChatBody, CompletionBody
from shoal.api.openai.responses_body import ResponsesBody

CHAT = "/v1/chat/completions"
ROUTES = {
    "/v1/completions": (CompletionBody, completion_create_params.CompletionCreateParamsStreaming),
    CHAT: (ChatBody, chat_create_params.CompletionCreateParamsStreaming),
    "/v1/responses": (ResponsesBody, ResponseCreateParamsStreaming),
    "/v1/messages": (MessagesBody, MessageCreateParamsStreaming),
}


@pytest.mark.parametrize("path", ROUTES)
def test_a_field_of_the_official_client_is_served_or_refused_by_name(scripted, path):
    body, official = ROUTES[path]
    for name in official.__annotations__.keys() - body.model_fields.keys():
        response = scripted.post(path, **{name: {"odd": "value"}})
        assert response.status_code == 200 or name in response.json()["error"]["message"]


@pytest.mark.parametrize("path", ROUTES)
def test_hints_and_neutral_values_change_nothing(scripted, path):
    body, _ = ROUTES[path]
    neutral = {name: (*field.neutral, None)[0] for name, field in body.UNSUPPORTED.items()}
    plain, full = scripted.request_for(path), scripted.request_for(path, **{name: {} for name in body.HINTS} | neutral)
    assert (full.prompt, full.params) == (plain.prompt, plain.params)
    for name in body.UNSUPPORTED:
        assert scripted.post(path, **{name: 2}).json()["error"]["message"].startswith(f"{name} is not supported: ")
    assert len(scripted.requests) == 2


@pytest.mark.parametrize(
    "body",
    [
        {"prompt_cache_retention": "24h"},
        {"service_tier": "flex"},
        {"store": True},
        {"verbosity": "low"},
        {"top_p": 0},
        {"prediction": {"type": "content", "content": "Hi"}},
        {"modalities": ["text"]},
        {"stream_options": {"include_obfuscation": False}},
        {"use_beam_search": False, "length_penalty": 1.0, "bad_words": [], "echo": False},
        {"structured_outputs": {"regex": "Hi", "json": None, "json_object": None, "disable_any_whitespace": True}},
    ],
)
def test_what_real_clients_send_to_chat(scripted, body):
    assert scripted.post(CHAT, **body).json()["choices"][0]["message"]["content"] == "Hi"


@pytest.mark.parametrize("path", ROUTES)
def test_a_misspelling_is_refused(scripted, path):
    assert "did you mean service_tier?" in scripted.post(path, servise_tier="auto").json()["error"]["message"]
