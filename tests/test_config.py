"""Validation of the settings, and their round trips through flags, config files and pickling."""

import json
import pickle
from dataclasses import asdict, fields

import pytest
import ray
import yaml

from shoal import ConfigError, Engine, KvCacheConfig, RequestError, SamplingParams
from shoal.cli import main as cli
from shoal.config import EngineConfig, ServerConfig
from shoal.worker.build import start_worker
from shoal.worker.loading.checkpoint import Checkpoint
from tests.processes import total, wait_until_routable


@pytest.mark.parametrize(
    ("text", "size"), [("512MiB", 2**29), ("4GB", 4 * 10**9), ("1.5 gib", 3 * 2**29), ("4096", 4096), (4096, 4096)]
)
def test_sizes(text, size):
    assert KvCacheConfig(host_cache_size=text).host_cache_size == size


@pytest.mark.parametrize(
    "origin", ['["*"]', "app.example", "https://a.example,https://b.example", "https://a.example/b"]
)
def test_an_origin_that_no_browser_sends_is_refused(origin):
    assert ServerConfig(allowed_origins=["*", "http://[::1]:3000/"]).allowed_origins
    with pytest.raises(ConfigError, match="one origin such as"):
        ServerConfig(allowed_origins=origin)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"workers": 0}, "workers must be an integer from 1 to 4096, not 0"),
        ({"dtype": "int8"}, "dtype must be one of auto, float32, bfloat16, float16"),
        ({"host_cache_size": "4G"}, "host_cache_size must be a size such as 512MiB or 4GB"),
        ({"free_gpu_memory_fraction": 1}, "between 0 and 1, both excluded"),
        ({"attention_dp_events_gather_period_ms": 0}, "an integer from 1 to"),
        ({"use_uvm": True}, "set host_cache_size"),
        ({"max_modl_len": 5}, "unknown setting 'max_modl_len'; did you mean max_model_len"),
        ({"kv_cache_config": {"max_tokn": 5}}, "did you mean max_tokens"),
        ({"kv_cache_config": 5}, "kv_cache_config must be an object with"),
        ({"kv_connector": "a:B", "disk_cache_dir": "here"}, "takes the place of the disk tier"),
        ({"kv_connector": "a:B", "kv_connector_extra_config": "[1]"}, "must be a JSON object"),
        ({"kv_connector_extra_config": {"a": 1}}, "needs kv_connector"),
        ({"prefill_workers": 2, "workers": 2}, "set workers above 2"),
        ({"prefill_workers": 1, "peer_bytes_per_second": 0}, "set peer_bytes_per_second above 0"),
        ({"prefill_min_tokens": 9}, "needs prefill_workers"),
        ({"expert_parallel": True, "workers": 1}, "set workers to 2 or more"),
        ({"host_cache_size": "1GB", "enable_block_reuse": False}, "needs enable_block_reuse"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(ConfigError, match=message):
        EngineConfig.from_dict({"model": "m"} | settings)


@pytest.mark.parametrize("name", [field.name for field in fields(SamplingParams)])
@pytest.mark.parametrize("value", [float("nan"), object(), [[]], 10**5000, "\ud800"], ids=lambda x: type(x).__name__)
def test_no_field_of_a_request_takes_nonsense(name, value):
    with pytest.raises(RequestError, match=f"^{name} must be"):
        SamplingParams(**{name: value})


# A value other than the default for each field. use_uvm has none.
NON_DEFAULT = {
    "enable_block_reuse": False,
    "tokens_per_block": 8,
    "max_tokens": 4000,
    "free_gpu_memory_fraction": 0.25,
    "max_gpu_total_bytes": 1 << 30,
    "host_cache_size": 1 << 20,
    "secondary_offload_min_priority": 12,
    "enable_partial_reuse": False,
    "copy_on_partial_reuse": False,
    "max_attention_window": (64, 128),
    "sink_token_length": 4,
    "cross_kv_cache_fraction": 0.75,
    "event_buffer_max_size": 77,
    "attention_dp_events_gather_period_ms": 9,
    "use_uvm": False,
    "dtype": "fp8",
    "cache_reuse": 16,
    "disk_cache_dir": "/dev/null/cache",
    "disk_cache_size": 1 << 22,
}
each_field = pytest.mark.parametrize("field", fields(KvCacheConfig), ids=lambda field: field.name)


def from_command_line(monkeypatch, *arguments):
    started = []
    monkeypatch.setattr("shoal.api.server.serve.serve", lambda engine, _: started.append(engine))
    cli.shoal(["serve", "m", *map(str, arguments)], standalone_mode=False)
    return started[0].kv_cache_config


@each_field
def test_every_cache_field_survives_each_round_trip(field, monkeypatch, tmp_path):
    value = NON_DEFAULT[field.name]
    config = KvCacheConfig(**{field.name: value})
    assert getattr(config, field.name) == value
    assert (config != KvCacheConfig()) == (field.name != "use_uvm")
    assert pickle.loads(pickle.dumps(config)) == config
    assert KvCacheConfig.from_bytes(config.to_bytes()) == config
    assert EngineConfig.from_dict({"model": "m", "kv_cache_config": config}).kv_cache_config == config

    key = field.metadata["flag"] or field.name
    flag = key.replace("_", "-")
    spelt = ",".join(map(str, value)) if isinstance(value, tuple) else value
    assert from_command_line(monkeypatch, *([f"--no-{flag}"] if value is False else [f"--{flag}", spelt])) == config
    for name, dump in (("a.json", json.dumps), ("a.yaml", yaml.safe_dump)):
        for settings in ({key: value}, {"kv_cache_config": asdict(config)}):
            (tmp_path / name).write_text(dump(settings))
            assert from_command_line(monkeypatch, "--config", tmp_path / name) == config


@pytest.mark.slow
def test_every_cache_field_reaches_the_workers_process(shared_ray, tiny):
    configs = [KvCacheConfig(**{field.name: NON_DEFAULT[field.name]}) for field in fields(KvCacheConfig)]

    @ray.remote(num_cpus=0)
    def as_a_worker_sees(config):
        try:
            return start_worker(
                config, Checkpoint.pin(config.model, None), "cpu", 1, 1 << 32
            ).core.scheduler.cache.config
        except ConfigError as error:
            return str(error)

    for field, config in zip(fields(KvCacheConfig), configs, strict=True):
        seen = ray.get(as_a_worker_sees.remote(EngineConfig(model=str(tiny), kv_cache_config=config)))
        # Alone, these would have no effect on this model, or cannot be used, and the worker says so.
        assert seen.startswith(field.name) if field.name.startswith(("sink", "cross", "disk")) else seen == config


def test_the_first_format_still_reads():
    stored = b"\x82\xa7version\x01\xa6fields\x82\xb0tokens_per_block\x10\xafhost_cache_size\xce\x00\x10\x00\x00"
    assert KvCacheConfig.from_bytes(stored) == KvCacheConfig(tokens_per_block=16, host_cache_size="1MiB")
    with pytest.raises(ConfigError, match="has format 2; upgrade Shoal"):
        KvCacheConfig.from_bytes(stored.replace(b"version\x01", b"version\x02"))
    with pytest.raises(ConfigError, match="did not come from"):
        KvCacheConfig.from_bytes(stored[:-1])


@pytest.mark.filterwarnings("error")
def test_the_retired_onboard_blocks_loads():
    assert KvCacheConfig.from_dict({"onboard_blocks": True}) == KvCacheConfig()
    with pytest.warns(UserWarning, match="onboard_blocks=false is ignored"):
        assert KvCacheConfig.from_dict({"onboard_blocks": False}) == KvCacheConfig()


@pytest.mark.parametrize("settings_class", [SamplingParams, KvCacheConfig])
def test_help_explains_every_field(settings_class):
    shown = " ".join(settings_class.__doc__.split())
    for field in fields(settings_class):
        assert field.metadata["doc"] and f"{field.name}: {field.metadata['doc'][:20]}" in shown


# TensorRT-LLM's `KvCacheConfig().model_dump()`.
TENSORRT_DEFAULTS = {
    **dict.fromkeys(("max_tokens", "max_attention_window", "sink_token_length", "host_cache_size")),
    **dict.fromkeys(("cross_kv_cache_fraction", "secondary_offload_min_priority")),
    **dict.fromkeys(("enable_block_reuse", "onboard_blocks", "enable_partial_reuse", "copy_on_partial_reuse"), True),
    **dict.fromkeys(("use_uvm", "use_kv_cache_manager_v2"), False),
    **dict.fromkeys(("dtype", "mamba_ssm_cache_dtype"), "auto"),
    "free_gpu_memory_fraction": 0.9,
    "event_buffer_max_size": 0,
    "attention_dp_events_gather_period_ms": 5,
    "max_gpu_total_bytes": 0,
    "tokens_per_block": 32,
    "max_util_for_resume": 0.95,
}


def test_a_cache_config_loads_as_tensorrt_llm_writes_it(monkeypatch, tmp_path):
    (path := tmp_path / "a.yaml").write_text(yaml.safe_dump({"kv_cache_config": TENSORRT_DEFAULTS}))
    assert from_command_line(monkeypatch, "--config", path) == KvCacheConfig(event_buffer_max_size=0)
    with pytest.raises(ConfigError, match="mamba_ssm_cache_dtype must be auto or float32"):
        KvCacheConfig.from_dict({"mamba_ssm_cache_dtype": "float16"})


@pytest.mark.slow
def test_an_event_buffer_of_zero_stops_readers_but_not_routing(shared_ray, tiny):
    with Engine(tiny, kv_cache_config=TENSORRT_DEFAULTS) as engine:
        for _ in range(2):
            engine.generate([5] * 100, SamplingParams(max_tokens=1))
            wait_until_routable(engine)
        assert total(engine, "predicted_cached_tokens") == 96
        with pytest.raises(RequestError, match="KV events are off"):
            next(engine.events())


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("m --served-model-name a", "a"),
        ("--served-model-name a m", "a"),
        ("m --served-model-name a b c --port 0", ("a", "b", "c")),
        ("--served-model-name a --served-model-name b m", ("a", "b")),
    ],
)
def test_a_model_may_have_several_names(monkeypatch, arguments, names):
    started = []
    monkeypatch.setattr("shoal.api.server.serve.serve", lambda engine, _: started.append(engine))
    cli.shoal(["serve", *arguments.split()], standalone_mode=False)
    assert [(each.model, each.served_model_name) for each in started] == [("m", names)]
