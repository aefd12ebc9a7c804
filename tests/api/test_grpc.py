"""The gRPC door, through `Client` and through stubs made from the .proto alone."""

import asyncio
import itertools
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import grpc
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import shoal
from shoal import Client, EngineError, RequestError, SamplingParams
from shoal.api.proto import inference_pb2 as pb
from tests.models import BOS, END_OF_TURN, EOS
from tests.processes import total, wait_for, wait_until_idle
from tests.worker.driver import Driver, random_tokens

GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
ENDLESS = {"ignore_eos": True, "n": 64, "max_tokens": 2000}  # far more than the pool holds at once


def finishes_early(client, action):
    """The request reached a worker, and `action` ended it there before it was served."""
    before = {key: total(client, key) for key in ("steps", "requests_served")}
    action()
    wait_for(lambda: total(client, "steps") > before["steps"])
    wait_until_idle(client)
    assert total(client, "requests_served") - before["requests_served"] < ENDLESS["n"]


def test_the_answer_is_the_workers_own(client, tiny):
    prompt = random_tokens(70)
    expected = Driver(tiny).ask(prompt, 12, prompt_logprobs=1)
    answer = client.generate(prompt, SamplingParams(max_tokens=12, temperature=0, logprobs=3, prompt_logprobs=1))
    assert answer.token_ids == expected.tokens
    assert (answer.logprobs, answer.prompt_logprobs) == (expected.logprobs, expected.prompt_logprobs)
    assert answer.text == bytes(token for token in expected.tokens if token < BOS).decode(errors="replace")
    assert (answer.finish_reason, answer.usage.prompt_tokens, answer.usage.completion_tokens) == ("length", 70, 12)


def test_sync_and_async_streams_add_up_to_the_whole(client):
    async def stream():
        return [piece async for piece in client.astream("Hello", two)]

    whole, two = client.generate("Hello", GREEDY), replace(GREEDY, n=2)
    assert asyncio.run(client.agenerate("Hello", GREEDY)).token_ids == whole.token_ids
    for pieces in (list(client.stream("Hello", two)), asyncio.run(stream())):
        assert ["".join(piece.text for piece in pieces if piece.index == i) for i in range(2)] == [whole.text] * 2
        assert [piece.usage is not None for piece in pieces] == [False] * (len(pieces) - 1) + [True]


def test_bos_comes_once_from_text_and_from_chat(client):
    assert client.tokenize("hi") == [BOS, *b"hi"]
    assert client.tokenize([{"role": "user", "content": "hi"}]) == [BOS, *b"user: hi", END_OF_TURN, *b"assistant: "]


def test_seeded_choices_differ_and_repeat(client):
    def choices(seed):
        answer = client.generate("Hello", SamplingParams(n=4, seed=seed, max_tokens=12, ignore_eos=True))
        return [tuple(choice.token_ids) for choice in answer.choices]

    assert len(set(choices(1))) == 4
    assert choices(1) == choices(1) != choices(2)
    assert choices(None) != choices(None)


@pytest.mark.parametrize("token", [EOS, END_OF_TURN])
def test_each_end_of_text_id_stops(client, token):
    answer = client.generate("Hello", SamplingParams(max_tokens=5, logit_bias={token: 100}))
    assert (answer.token_ids, answer.text, answer.finish_reason) == ([token], "", "stop")


def test_a_stop_string_never_shows(client):
    letters = {"max_tokens": 40, "seed": 3, "logit_bias": dict.fromkeys(b"abcdefgh", 100)}
    text = client.generate("Hello", SamplingParams(**letters)).text
    early, late = text[10:14], text[30:34]
    pieces = list(client.stream("Hello", SamplingParams(**letters, stop=[late, early])))
    assert "".join(piece.text for piece in pieces) == text[: text.index(early)]
    assert pieces[-1].finish_reason == "stop"


def test_salts_part_the_cache(client):
    prompt = random_tokens(65, seed=11)
    answers = [client.generate(prompt, SamplingParams(max_tokens=1, cache_salt=s)) for s in (None, "A", "A", "B", None)]
    unsalted, *later = (answer.usage.cached_tokens for answer in answers)
    assert unsalted < 4 and later == [0, 64, 0, 64]  # other tests' prompts may happen to start alike


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "the prompt is empty"),
        ([1] * 2048, {}, "has 2048 tokens.* may have 2048 together: shorten it to 2047"),
        ([1] * 2040, {"max_tokens": 9}, "set max_tokens to 8 or fewer"),
        ([1, 259], {}, "the prompt has token id 259, but this model's run from 0 to 258"),
        ([-1], {}, "token id -1"),
        ([1], {"logit_bias": {300: 1}}, "logit_bias has token id 300"),
        ([1], {"stop_token_ids": [300]}, "stop_token_ids has token id 300"),
        ([1], {"stop_token_ids": range(259), "min_tokens": 1}, "min_tokens cannot be met"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(client, prompt, params, message):
    expected = client.generate("Hello", GREEDY).token_ids
    stream = client.stream("Hello", GREEDY)
    first = next(stream)
    with pytest.raises(RequestError, match=message):
        client.generate(prompt, SamplingParams(**params))
    assert [token for piece in (first, *stream) for token in piece.token_ids] == expected


def test_requests_exactly_at_the_limit_run(client):
    assert len(client.generate([1] * 2040, SamplingParams(ignore_eos=True)).token_ids) == 8
    assert len(client.generate([1] * 2048, SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs) == 2047


def test_closing_a_stream_aborts_it(client):
    def read_a_little():
        stream = client.stream("Hello", SamplingParams(**ENDLESS))
        assert next(stream).finish_reason is None
        stream.close()

    finishes_early(client, read_a_little)


def test_a_deadline_aborts(client, server):
    def run_out_of_time():
        steps = total(client, "steps")
        while total(client, "steps") == steps:  # on a busy machine, time may run out before it reaches a worker
            with Client(server.address, timeout=1) as hasty, pytest.raises(TimeoutError):
                hasty.generate("Hello", SamplingParams(**ENDLESS))

    finishes_early(client, run_out_of_time)


def test_abort_by_id_and_a_repeated_id(client, server):
    with grpc.insecure_channel(server.address) as channel:
        generate = channel.unary_stream(
            "/shoal.v1.Inference/Generate", pb.GenerateRequest.SerializeToString, pb.GenerateResponse.FromString
        )
        abort = channel.unary_unary(
            "/shoal.v1.Inference/Abort", pb.AbortRequest.SerializeToString, pb.AbortResponse.FromString
        )
        request = pb.GenerateRequest(text="Hello", params=pb.SamplingParams(**ENDLESS), request_id="mine")
        stream = generate(request)
        next(stream)
        with pytest.raises(grpc.RpcError) as refusal:
            next(generate(request))
        assert refusal.value.code() == grpc.StatusCode.ALREADY_EXISTS
        assert abort(pb.AbortRequest(request_id="mine")).found
        assert list(stream)[-1].finish_reason == "abort"
        assert not abort(pb.AbortRequest(request_id="mine")).found


def test_health_and_reflection(server):
    with grpc.insecure_channel(server.address) as channel:
        for service in ("", "shoal.v1.Inference"):
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=service))
            assert answer.status == answer.SERVING
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "shoal.v1.Inference" in database.get_services()
        method = (
            descriptor_pool.DescriptorPool(database).FindServiceByName("shoal.v1.Inference").methods_by_name["Tokenize"]
        )
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        call = channel.unary_unary("/shoal.v1.Inference/Tokenize", request.SerializeToString, response.FromString)
        assert call(request(text="a")).token_ids == [BOS, 97]


def test_a_client_generated_from_the_proto_alone(client, server, tmp_path):
    folder = Path(shoal.__file__).parent / "api" / "proto"
    protoc = ["-m", "grpc_tools.protoc", f"-I{folder}", "--python_out=.", "--grpc_python_out=.", "inference.proto"]
    subprocess.run([sys.executable, *protoc], cwd=tmp_path, check=True)
    program = f"""
import grpc, inference_pb2 as pb, inference_pb2_grpc as rpc
stub = rpc.InferenceStub(grpc.insecure_channel({server.address!r}))
params = pb.SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
print([token for piece in stub.Generate(pb.GenerateRequest(text="Hello", params=params)) for token in piece.token_ids])
"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert printed.stdout.strip() == str(client.generate("Hello", GREEDY).token_ids)


def test_the_committed_stubs_are_the_protos(tmp_path):
    from google.protobuf import descriptor_pb2
    from grpc_tools import protoc

    root = Path(shoal.__file__).parent.parent
    assert not protoc.main(["", f"-I{root}", f"-o{tmp_path / 'set'}", pb.DESCRIPTOR.name])
    fresh = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file[0]
    pool = descriptor_pool.DescriptorPool()
    pool.Add(fresh)

    def shape(file):
        messages = list(file.message_types_by_name.values())
        nested = itertools.chain(messages, *(message.nested_types for message in messages))
        fields = {(field.full_name, field.number, field.type) for message in nested for field in message.fields}
        return fields, [method.name for method in file.services_by_name["Inference"].methods]

    assert shape(pool.FindFileByName(fresh.name)) == shape(pb.DESCRIPTOR)


def test_every_sampling_field_crosses_the_wire():
    from dataclasses import fields

    assert set(pb.SamplingParams.DESCRIPTOR.fields_by_name) == {field.name for field in fields(SamplingParams)}


def test_a_closed_client_says_so(server):
    client = Client(server.address)
    client.close()
    with pytest.raises(EngineError, match="this Client is closed"):
        client.status()
