"""Conversions between Shoal's types and the gRPC messages: `write_*` makes a message, and `read_*` reads one."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import grpc
import numpy as np
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import Message

from shoal._fields import Default
from shoal.api.chat import Chat
from shoal.api.proto import inference_pb2 as pb
from shoal.api.results import (
    NOT_A_PROMPT,
    NOT_AN_EMBEDDING_INPUT,
    Choice,
    EmbeddingInput,
    Embeddings,
    Prompt,
    ToolCall,
    Usage,
    normalise_prompt,
)
from shoal.errors import GenerationError, OverloadedError, RequestError, ShoalError
from shoal.request import Logprob, PoolingParams, SamplingParams

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
STATUS_CODES = {
    RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    GenerationError: grpc.StatusCode.INTERNAL,
    ShoalError: grpc.StatusCode.UNAVAILABLE,
}


def rpc_kind(method: MethodDescriptor) -> str:
    """gRPC's name for the shape of an RPC, such as "unary_stream"."""
    return "_".join("stream" if each else "unary" for each in (method.client_streaming, method.server_streaming))


def to_dict(message: Message, *, only_set: bool = False) -> dict[str, Any]:
    """A message as a dict. Unlike protobuf's JSON form, it keeps 64-bit integers as numbers.

    An unset optional field is None. With `only_set`, every unset field is left out.
    """

    def to_python(value: Any) -> Any:
        if isinstance(value, Message):
            return to_dict(value, only_set=only_set)
        if isinstance(value, Mapping):
            return dict(value)
        return value if isinstance(value, str | int | float) else list(map(to_python, value))

    if only_set:
        return {field.name: to_python(value) for field, value in message.ListFields()}
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else to_python(getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def prompt_fields(given: Prompt) -> dict[str, Any]:
    """The keyword arguments that put this prompt in a GenerateRequest or a TokenizeRequest."""
    prompt = normalise_prompt(given)
    try:
        if isinstance(prompt, str):
            return {"text": prompt.encode().decode()}
        return {"chat": _write_chat(prompt)} if isinstance(prompt, Chat) else {"token_ids": pb.TokenIds(ids=prompt)}
    except (TypeError, ValueError) as error:
        raise RequestError(f"{NOT_A_PROMPT} ({error})") from None


def _write_chat(chat: Chat) -> pb.Chat:
    def as_text(value: object) -> str:
        return value if isinstance(value, str) else json.dumps(value)

    def write_call(call: Mapping[str, Any]) -> pb.ToolCall:
        function = call["function"]
        return pb.ToolCall(id=call["id"], name=function["name"], arguments=as_text(function["arguments"]))

    messages: list[Any] = [{**m, "tool_calls": map(write_call, m.get("tool_calls", ()))} for m in chat.messages]
    choice: dict[str, Any] = {"tool_choice": as_text(chat.tool_choice)}
    if chat.named_tool:
        choice = {"tool_name": chat.named_tool}
    return pb.Chat(
        messages=messages,
        tools=map(json.dumps, chat.tools),
        parallel_tool_calls=chat.parallel_tool_calls,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        chat_template_kwargs=json.dumps(chat.chat_template_kwargs),
        **choice,
    )


def _read_json_object(name: str, text: str) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise RequestError(f"{name} must be a JSON object")


def _read_chat(chat: pb.Chat) -> Chat:
    messages = list(map(to_dict, chat.messages))
    for message in messages:
        message["tool_calls"] = [{"id": call["id"], "function": call} for call in message["tool_calls"]]
    is_json = chat.tool_choice.startswith("{")
    tool_choice = _read_json_object("tool_choice", chat.tool_choice) if is_json else chat.tool_choice or "auto"
    return Chat(
        messages,
        [_read_json_object("each tool", tool) for tool in chat.tools],
        {"function": {"name": chat.tool_name}} if chat.tool_name else tool_choice,
        chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"),
        chat.add_generation_prompt if chat.HasField("add_generation_prompt") else None,
        chat.continue_final_message,
        _read_json_object("chat_template_kwargs", chat.chat_template_kwargs or "{}"),
    )


def read_prompt(request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    if request.HasField("chat"):
        return _read_chat(request.chat)
    return request.text if request.HasField("text") else list(request.token_ids.ids)


def write_params(params: SamplingParams) -> pb.SamplingParams:
    return pb.SamplingParams(**{name: x for name, x in asdict(params).items() if not isinstance(x, Default)})


def read_params(params: pb.SamplingParams) -> SamplingParams:
    return SamplingParams.from_dict(to_dict(params, only_set=True))


def _write_logprob(entry: Logprob) -> pb.Logprob:
    tokens, values = [token for token, _ in entry.top], [value for _, value in entry.top]
    return pb.Logprob(token_id=entry.token_id, logprob=entry.logprob, top_token_ids=tokens, top_logprobs=values)


def _read_logprob(entry: pb.Logprob) -> Logprob:
    return Logprob(entry.token_id, entry.logprob, list(zip(entry.top_token_ids, entry.top_logprobs, strict=True)))


def write_delta(delta: Choice) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        index=delta.index,
        text=delta.text,
        token_ids=delta.token_ids,
        logprobs=map(_write_logprob, delta.logprobs),
        prompt_logprobs=map(_write_logprob, delta.prompt_logprobs),
        finish_reason=delta.finish_reason,
        usage=pb.Usage(**asdict(delta.usage)) if delta.usage else None,
        reasoning=delta.reasoning,
        tool_calls=[pb.ToolCall(**asdict(call)) for call in delta.tool_calls],
        weight_version=delta.weight_version,
        weight_versions=delta.weight_versions,
    )


def read_delta(delta: pb.GenerateResponse) -> Choice:
    return Choice(
        delta.index,
        delta.text,
        list(delta.token_ids),
        list(map(_read_logprob, delta.logprobs)),
        list(map(_read_logprob, delta.prompt_logprobs)),
        delta.finish_reason or None,
        Usage(**to_dict(delta.usage)) if delta.HasField("usage") else None,
        delta.reasoning,
        [ToolCall(call.id, call.name, call.arguments) for call in delta.tool_calls],
        delta.weight_version,
        dict(delta.weight_versions),
    )


def write_embed_request(inputs: Sequence[EmbeddingInput], params: PoolingParams) -> pb.EmbedRequest:
    messages = []
    for index, each in enumerate(inputs):
        try:
            messages.append(pb.EmbedRequest.Input(**prompt_fields(each)))
        except ValueError:  # also a chat, for which an input has no field
            raise RequestError(f"input {index}: {NOT_AN_EMBEDDING_INPUT}") from None
    return pb.EmbedRequest(inputs=messages, params=pb.PoolingParams(**asdict(params)))


def read_embed_request(request: pb.EmbedRequest) -> tuple[list[EmbeddingInput], PoolingParams]:
    inputs = [each.text if each.HasField("text") else list(each.token_ids.ids) for each in request.inputs]
    return list(inputs), PoolingParams.from_dict(to_dict(request.params, only_set=True))


def write_embeddings(result: Embeddings) -> pb.EmbedResponse:
    embeddings = [pb.EmbedResponse.Embedding(values=row) for row in result.vectors.tolist()]
    usage = pb.Usage(**asdict(result.usage))
    return pb.EmbedResponse(embeddings=embeddings, usage=usage, weight_versions=result.weight_versions)


def read_embeddings(response: pb.EmbedResponse) -> Embeddings:
    vectors = np.array([list(each.values) for each in response.embeddings], np.float32)
    return Embeddings(vectors, Usage(**to_dict(response.usage)), dict(sorted(response.weight_versions.items())))


def write_event(event: dict[str, Any]) -> pb.KvEvent:
    fields, data = dict(event), dict(event["data"])
    del fields["data"]
    fields[data.pop("type")] = data
    return pb.KvEvent(**fields)


def read_event(event: pb.KvEvent) -> dict[str, Any]:
    fields, kind = to_dict(event), str(event.WhichOneof("data"))
    kinds = {field.name: fields.pop(field.name) for field in event.DESCRIPTOR.oneofs_by_name["data"].fields}
    return fields | {"data": {"type": kind, **kinds[kind]}}
