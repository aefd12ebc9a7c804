"""`--generation-config auto`: a checkpoint's defaults fill the fields that a request leaves unset, and only those."""

import asyncio
import json
import pickle
import shutil
from contextlib import ExitStack
from dataclasses import replace

import pytest

from shoal import ConfigError, SamplingParams
from shoal.api import frontend, protobufs
from shoal.api.sampling_defaults import read_sampling_defaults, resolve_sampling
from shoal.cluster.messages import decode, encode
from shoal.config import EngineConfig
from tests.api.scripted import ScriptedCluster

DEFAULTS = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}


@pytest.mark.parametrize(
    "carry",
    [
        lambda params: params,
        lambda params: replace(params, n=1),
        lambda params: pickle.loads(pickle.dumps(params)),
        lambda params: protobufs.read_params(protobufs.write_params(params)),
    ],
    ids=["as is", "replace", "pickle", "grpc"],
)
def test_a_field_that_is_set_to_shoals_default_stays_set(carry):
    assert resolve_sampling(carry(SamplingParams()), DEFAULTS) == SamplingParams(**DEFAULTS)
    explicit = SamplingParams(temperature=1.0, top_k=0)
    assert resolve_sampling(carry(explicit), DEFAULTS) == SamplingParams(top_p=0.95)


def test_unset_fields_reach_a_worker_as_plain_numbers():
    assert type(decode(encode(SamplingParams()), SamplingParams).temperature) is float


def test_a_top_p_of_zero_keeps_one_token():
    assert resolve_sampling(SamplingParams(top_p=0), DEFAULTS) == SamplingParams(temperature=0.6, top_k=1)


def test_the_file_is_validated_and_do_sample_false_is_greedy(tmp_path):
    assert read_sampling_defaults(tmp_path) == {}
    (path := tmp_path / "generation_config.json").write_text(json.dumps(DEFAULTS | {"do_sample": False, "min_p": None}))
    assert read_sampling_defaults(tmp_path) == DEFAULTS | {"temperature": 0}
    path.write_text('{"top_p": 7}')
    with pytest.raises(ConfigError, match=r"in generation_config\.json, top_p must be"):
        read_sampling_defaults(tmp_path)


@pytest.mark.parametrize(("setting", "temperature"), [({}, 1.0), ({"generation_config": "auto"}, 0.6)])
def test_only_auto_applies_them(tiny, tmp_path, monkeypatch, setting, temperature):
    folder = shutil.copytree(tiny, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps(DEFAULTS))
    monkeypatch.setattr(frontend, "Supervisor", lambda *_: ScriptedCluster())
    with ExitStack() as cleanup:
        front_end = frontend.Frontend(cleanup, EngineConfig(model=str(folder), **setting))
        stream = asyncio.run(front_end.prepare("Hello", SamplingParams()))
    assert stream.choices[0].request.params.temperature == temperature
