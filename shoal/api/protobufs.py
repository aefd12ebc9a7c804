"""Between Shoal's own types and the gRPC messages, in both directions."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from google.protobuf.message import Message

from shoal.api.proto import inference_pb2 as pb
from shoal.api.results import Choice, Prompt, Usage
from shoal.errors import RequestError
from shoal.request import Logprob, SamplingParams

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"]
MAX_MESSAGE_BYTES = 64 << 20


def to_dict(message: Message, *, only_set: bool = False) -> dict[str, Any]:
    """Unlike protobuf's JSON form, it keeps 64-bit integers as numbers. An unset optional field is None."""

    def plain(value: Any) -> Any:
        if isinstance(value, Message):
            return to_dict(value, only_set=only_set)
        if isinstance(value, Mapping):
            return dict(value)
        return value if isinstance(value, str | int | float) else list(map(plain, value))

    if only_set:
        return {field.name: plain(value) for field, value in message.ListFields()}
    return {
        field.name: None
        if field.has_presence and not message.HasField(field.name)
        else plain(getattr(message, field.name))
        for field in message.DESCRIPTOR.fields
    }


def prompt_fields(prompt: Prompt) -> dict[str, Any]:
    try:
        if isinstance(prompt, str):
            return {"text": prompt.encode().decode()}
        if len(prompt) and all(isinstance(message, Mapping) for message in prompt):
            return {"chat": pb.Chat(messages=[pb.ChatMessage(**message) for message in prompt])}  # type: ignore[arg-type]
        return {"token_ids": pb.TokenIds(ids=prompt)}  # type: ignore[arg-type]
    except (TypeError, ValueError) as error:
        raise RequestError(f"a prompt must be text, token ids, or messages with a role and content ({error})") from None


def read_prompt(request: pb.GenerateRequest | pb.TokenizeRequest) -> Prompt:
    if request.HasField("chat"):
        return [to_dict(message) for message in request.chat.messages]
    return request.text if request.HasField("text") else list(request.token_ids.ids)


def write_params(params: SamplingParams) -> pb.SamplingParams:
    return pb.SamplingParams(**asdict(params))


def read_params(params: pb.SamplingParams) -> SamplingParams:
    return SamplingParams.from_dict(to_dict(params, only_set=True))


def _write_logprob(entry: Logprob) -> pb.Logprob:
    tokens, values = [token for token, _ in entry.top], [value for _, value in entry.top]
    return pb.Logprob(token_id=entry.token_id, logprob=entry.logprob, top_token_ids=tokens, top_logprobs=values)


def _read_logprob(entry: pb.Logprob) -> Logprob:
    return Logprob(entry.token_id, entry.logprob, list(zip(entry.top_token_ids, entry.top_logprobs, strict=True)))


def write_piece(piece: Choice) -> pb.GenerateResponse:
    return pb.GenerateResponse(
        index=piece.index,
        text=piece.text,
        token_ids=piece.token_ids,
        logprobs=map(_write_logprob, piece.logprobs),
        prompt_logprobs=map(_write_logprob, piece.prompt_logprobs),
        finish_reason=piece.finish_reason,
        usage=pb.Usage(**asdict(piece.usage)) if piece.usage else None,
    )


def read_piece(piece: pb.GenerateResponse) -> Choice:
    return Choice(
        piece.index,
        piece.text,
        list(piece.token_ids),
        list(map(_read_logprob, piece.logprobs)),
        list(map(_read_logprob, piece.prompt_logprobs)),
        piece.finish_reason or None,
        Usage(**to_dict(piece.usage)) if piece.HasField("usage") else None,
    )


def write_event(event: dict[str, Any]) -> pb.KvEvent:
    fields, data = dict(event), dict(event["data"])
    del fields["data"]
    fields[data.pop("type")] = data
    return pb.KvEvent(**fields)


def read_event(event: pb.KvEvent) -> dict[str, Any]:
    fields, kind = to_dict(event), str(event.WhichOneof("data"))
    kinds = {field.name: fields.pop(field.name) for field in event.DESCRIPTOR.oneofs_by_name["data"].fields}
    return fields | {"data": {"type": kind, **kinds[kind]}}
