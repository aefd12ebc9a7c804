"""The gRPC server, through channels and stubs that are made from the .proto alone."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.protobuf import descriptor_pool
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase

import shoal
from shoal import SamplingParams
from shoal.api.proto import inference_pb2 as pb
from shoal.api.server import grpc_server
from shoal.config import ServerConfig
from tests.api.examples import ENDLESS, GREEDY
from tests.models import BOS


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
print([token for delta in stub.Generate(pb.GenerateRequest(text="Hello", params=params)) for token in delta.token_ids])
"""
    printed = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True, text=True)
    assert printed.stdout.strip() == str(client.generate("Hello", GREEDY).token_ids)


def test_the_committed_stubs_are_the_protos(tmp_path):
    from google.protobuf import descriptor_pb2

    root = Path(shoal.__file__).parent.parent
    # In its own process: protoc and sentencepiece each have a C++ protobuf, and the two would share static variables.
    protoc = ["-m", "grpc_tools.protoc", f"-I{root}", f"-o{tmp_path / 'set'}", pb.DESCRIPTOR.name]
    subprocess.run([sys.executable, *protoc], check=True)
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


def test_a_grpc_client_that_goes_silent_is_disconnected(monkeypatch):
    monkeypatch.setattr(grpc_server, "KEEPALIVE_MS", 1000)

    async def scenario():
        opened, closed = asyncio.Event(), asyncio.Event()

        async def events():
            opened.set()
            try:
                yield await asyncio.Future()
            finally:
                closed.set()

        admission = SimpleNamespace(admit=nullcontext, why_not_ready=None)
        server = grpc_server.GrpcServer(
            SimpleNamespace(events=events, tracer=None), ServerConfig(), admission, "127.0.0.1:0"
        )
        await server.start()
        with subprocess.Popen(
            [sys.executable, "-m", "shoal", "events", "--address", f"127.0.0.1:{server.port}"]
        ) as reader:
            try:
                await opened.wait()
                await asyncio.sleep(3)
                assert not closed.is_set()
                os.kill(reader.pid, signal.SIGSTOP)
                await asyncio.wait_for(closed.wait(), 30)  # gRPC's own default is two hours
            finally:
                reader.kill()
        await server.stop(0)

    asyncio.run(scenario())
