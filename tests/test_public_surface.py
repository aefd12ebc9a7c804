"""The public surface, as literal lists. Everything that is not listed here is private.

Programs, scripts and dashboards depend on each entry. Add entries as features come, and never change or remove one.
"""

import inspect
import subprocess
import sys
from pkgutil import resolve_name
from unittest.mock import MagicMock

import click
import pytest
from click.testing import CliRunner

import shoal
from shoal.api.monitoring.cluster_metrics import ClusterMetrics
from shoal.api.monitoring.metrics import Metrics
from shoal.api.proto import inference_pb2 as pb
from shoal.api.protobufs import to_dict
from shoal.api.server.http_server import create_app
from shoal.cli.main import shoal as command_line
from shoal.config import ServerConfig

# What `shoal` exports, by the module that defines it. Both import paths are public.
EXPORTS = {
    "shoal.api.chat": "Chat",
    "shoal.api.client": "Client",
    "shoal.api.engine": "Engine",
    "shoal.api.results": "Choice Completion Embeddings ToolCall Usage",
    "shoal.api.training.sender": "WeightSender",
    "shoal.config": "KvCacheConfig",
    "shoal.errors": "AccessError ConfigError EngineError GenerationError OverloadedError RequestError ShoalError",
    "shoal.request": "SamplingParams KvCacheRetention Logprob PoolingParams StructuredOutputs TokenRange",
}
ERROR_BASES = {
    "AccessError": "ShoalError",
    "ConfigError": "ShoalError ValueError",
    "EngineError": "ShoalError RuntimeError",
    "GenerationError": "ShoalError RuntimeError",
    "OverloadedError": "ShoalError RuntimeError",
    "RequestError": "ShoalError ValueError",
    "ShoalError": "Exception",
}

# The methods that `Engine` and `Client` share. See `describe_arguments` for the notation.
ENGINE_METHODS = {
    "adetokenize": "tokens",
    "aembed": "inputs params=",
    "aevents": "",
    "agenerate": "prompt params=",
    "ascale": "workers * drain=",
    "astatus": "",
    "astream": "prompt params=",
    "atokenize": "prompt",
    "close": "",
    "detokenize": "tokens",
    "embed": "inputs params=",
    "events": "",
    "generate": "prompt params=",
    "generate_many": "prompts params=",
    "scale": "workers * drain=",
    "status": "",
    "stream": "prompt params=",
    "tokenize": "prompt",
    **dict.fromkeys(("update_weights", "aupdate_weights"), "weights * version= mode="),
    **dict.fromkeys(("roll", "aroll"), "* version= drain_first= **settings"),
    **dict.fromkeys(("pause", "apause"), "mode="),
    **dict.fromkeys(("sleep", "asleep"), "level= mode="),
    **dict.fromkeys(("wake_up", "awake_up"), "tags="),
    **dict.fromkeys(("load_lora_adapter", "aload_lora_adapter"), "name path * load_inplace="),
    **dict.fromkeys(("unload_lora_adapter", "aunload_lora_adapter"), "name"),
    **dict.fromkeys(("resume", "aresume", "reset_prefix_cache", "areset_prefix_cache"), ""),
}
FUNCTIONS = {
    "shoal.Engine": "model **settings",
    "shoal.Client": "address= * timeout= api_key= tls=",
    "shoal.WeightSender": "url * api_key= backend= timeout=",
    "shoal.WeightSender.send": "tensors * version= mode=",
    "shoal.cache.Connector.contains": "keys",
    "shoal.cache.Connector.load": "key",
    "shoal.cache.Connector.save": "key entry",
    "shoal.kernels.mla_decode": """
        queries latents page_table lengths scale * rank= num_kv_splits= num_kv_splits_indptr= exact= kernels=
    """,
}

# Each dataclass's fields in order, as its constructor takes them; then its methods and properties.
FIELDS = {
    "Chat": """
        messages tools= tool_choice= parallel_tool_calls= add_generation_prompt= continue_final_message=
        chat_template_kwargs= reasoning_effort=
    """,
    "KvCacheConfig": """
        * enable_block_reuse= tokens_per_block= max_tokens= free_gpu_memory_fraction= max_gpu_total_bytes=
        host_cache_size= secondary_offload_min_priority= enable_partial_reuse= copy_on_partial_reuse=
        max_attention_window= sink_token_length= cross_kv_cache_fraction= event_buffer_max_size=
        attention_dp_events_gather_period_ms= use_uvm= dtype= cache_reuse= disk_cache_dir= disk_cache_size=
    """,
    "SamplingParams": """
        * n= max_tokens= min_tokens= temperature= top_k= top_p= min_p= seed= presence_penalty= frequency_penalty=
        repetition_penalty= logit_bias= stop= stop_token_ids= ignore_eos= include_stop_str_in_output=
        skip_special_tokens= detokenize= add_special_tokens= truncate_prompt_tokens= structured_outputs= logprobs=
        prompt_logprobs= priority= cache_salt= kv_cache_retention= model=
    """,
    "KvCacheRetention": "* token_range_retention_configs= decode_retention_priority= decode_duration_ms=",
    "Logprob": "token_id logprob top",
    "StructuredOutputs": "* json= json_object= regex= choice= grammar= strict=",
    "PoolingParams": """
        * dimensions= normalize= prompt_name= add_special_tokens= truncate_prompt_tokens= priority= cache_salt= model=
    """,
    "Embeddings": "vectors usage weight_versions=",
    "TokenRange": "* token_start= token_end= priority= duration_ms=",
    "Choice": """
        index text= token_ids= logprobs= prompt_logprobs= finish_reason= usage= reasoning= tool_calls= weight_version=
        weight_versions=
    """,
    "Completion": "choices usage",
    "ToolCall": "id name arguments",
    "Usage": "prompt_tokens= completion_tokens= cached_tokens= moved_tokens=",
}
ATTRIBUTES = {
    "Choice": "extend",
    "Completion": """
        finish_reason logprobs prompt_logprobs reasoning text token_ids tool_calls weight_version weight_versions
    """,
    "Embeddings": "weight_version",
    "KvCacheConfig": "from_bytes from_dict to_bytes",
    "SamplingParams": "from_dict",
}

# Of `generate`, `serve`, `roll` and `batch`. With underscores, they are also config keys and arguments of `Engine`.
ENGINE_FLAGS = """
    --attention-dp-events-gather-period-ms --cache-reuse --config --copy-on-partial-reuse --cpu-threads
    --cross-kv-cache-fraction --device --disk-cache-dir --disk-cache-size --dtype --enable-block-reuse
    --enable-partial-reuse --enforce-eager --event-buffer-max-size --exact --expert-parallel --free-gpu-memory-fraction
    --host-cache-size --kv-cache-dtype --kv-connector --kv-connector-extra-config --kv-max-tokens --load-format
    --max-attention-window --max-gpu-total-bytes --max-model-len --max-num-batched-tokens --max-num-seqs
    --no-copy-on-partial-reuse --no-enable-block-reuse --no-enable-partial-reuse --no-enforce-eager --no-exact
    --no-expert-parallel --no-use-uvm --peer-bytes-per-second --placement-timeout --prefill-min-tokens --prefill-workers
    --ray-address --revision --routing --secondary-offload-min-priority --served-model-name --sink-token-length
    --speculative-model
    --speculative-tokens --step-timeout --stream-period-ms --tensor-parallel-size --tokens-per-block --use-uvm
    --worker-timeout --workers --kernels --startup-check --no-startup-check
    --chat-template --generation-config --model-impl --response-template
    --enable-weight-updates --no-enable-weight-updates --packed-weights --no-packed-weights
    --enable-lora --no-enable-lora --lora-modules --max-loras --max-lora-rank
    --logprobs-mode --skip-tokenizer-init --no-skip-tokenizer-init
    --eviction-policy --gpus-per-worker --gpu-memory-utilization --placement-group --placement-group-bundle-indices
    --otlp-traces-endpoint
    --min-workers --max-workers --upscale-queue-length --upscale-delay --downscale-delay
"""
COMMANDS = {
    "generate": """
        --address --api-key --cache-salt --frequency-penalty --ignore-eos --json --kv-cache-retention --max-tokens
        --min-p --min-tokens --no-ignore-eos --presence-penalty --priority --raw --repetition-penalty --seed
        --ssl-ca-certs --stop --structured-outputs --temperature --tls --top-k --top-p --model
    """,
    "serve": """
        --admin-key --api-key --drain-timeout --grpc-port --host --kv-events-endpoint --kv-events-replay-endpoint
        --kv-events-topic --max-body-size --max-queued-requests --port --reader-timeout --ssl-certfile --ssl-keyfile
        --allowed-origins --api-server-count --name --join
        --kv-events-format --kv-events-salts --no-kv-events-salts
    """,
    "plan": """
        --packed-weights --no-packed-weights
        --config --cross-kv-cache-fraction --device --device-memory --dtype --expert-parallel --free-gpu-memory-fraction
        --host-cache-size --kv-cache-dtype --kv-max-tokens --max-attention-window --max-gpu-total-bytes --max-model-len
        --max-num-batched-tokens --max-num-seqs --no-expert-parallel --revision --sink-token-length --speculative-tokens
        --tensor-parallel-size --tokens-per-block --workers --model-impl --gpus-per-worker --gpu-memory-utilization
        --enable-lora --no-enable-lora --max-loras --max-lora-rank --speculative-model
    """,
    "check": """
        --cache-reuse --device --dtype --enforce-eager --exact --free-gpu-memory-fraction --jobs --kv-cache-dtype
        --kv-max-tokens --load-format --max-attention-window --max-model-len --max-num-batched-tokens --max-num-seqs
        --no-enforce-eager --no-exact --only --report --revision --sink-token-length --timeout --tokens-per-block
    """,
    "status": "--address --api-key --json --ssl-ca-certs --tls",
    "scale": "--address --api-key --drain --ssl-ca-certs --tls --wait",
    "roll": "--address --api-key --drain-first --ssl-ca-certs --tls --version",
    "stop": "--ray-address",
    "events": "--address --api-key --ssl-ca-certs --tls",
    "simulate": """
        --attention-dp-events-gather-period-ms --copy-on-partial-reuse --decode-step-ms --enable-block-reuse
        --enable-partial-reuse --host-bytes-per-second --host-cache-size --json --kv-bytes-per-token --kv-max-tokens
        --max-num-seqs --no-copy-on-partial-reuse --no-enable-block-reuse --no-enable-partial-reuse
        --eviction-policy
        --peer-bytes-per-second --plot --prefill-tokens-per-second --routing --tokens-per-block --workers
        --min-workers --max-workers --upscale-queue-length --upscale-delay --downscale-delay --startup-seconds
    """,
    "batch": """
        --input-file --json --max-failed-share --no-redo-changed --no-retry-failed --output-file --part-seconds
        --redo-changed --retry-failed --window -i -o
    """,
    "bench": """
        --api-key --base-url --json --length-spread --max-concurrency --model --num-prefixes --num-prompts --num-warmups
        --output-len --prefix-len --request-rate --seed --shrink --speedup --suffix-len --temperature --timeout --trace
        --turns --vocab-size
    """,
}

ROUTES = {
    "GET": "/ /health /metrics /openapi.json /ready /status /v1/models /v1/models/{name:path} /version "
    "/get_world_size /is_paused /is_sleeping /weight_info",
    "POST": "/detokenize /tokenize /v1/chat/completions /v1/completions /v1/messages /v1/messages/count_tokens "
    "/v1/responses /v1/embeddings /update_weights /init_weight_transfer_engine /start_weight_update "
    "/finish_weight_update /pause /resume /sleep /wake_up /reset_prefix_cache "
    "/v1/load_lora_adapter /v1/unload_lora_adapter",
}
RPCS = {
    "Generate": "GenerateRequest -> stream GenerateResponse",
    "Embed": "EmbedRequest -> EmbedResponse",
    "Abort": "AbortRequest -> AbortResponse",
    "Tokenize": "TokenizeRequest -> TokenizeResponse",
    "Detokenize": "DetokenizeRequest -> DetokenizeResponse",
    "GetStatus": "GetStatusRequest -> Status",
    "SubscribeKvEvents": "SubscribeKvEventsRequest -> stream KvEvent",
    "Scale": "ScaleRequest -> Status",
    "Roll": "RollRequest -> Status",
    "UpdateWeights": "stream UpdateWeightsRequest -> UpdateWeightsResponse",
    **{name: f"{name}Request -> Done" for name in ("Pause", "Resume", "Sleep", "WakeUp", "ResetPrefixCache")},
    **{name: f"{name}Request -> Done" for name in ("LoadLoraAdapter", "UnloadLoraAdapter")},
}
# The fields of Status and of KvEvent are also the keys of the status and of an event, in Python and in JSON.
MESSAGES = {
    "TokenIds": "ids=1",
    "UpdateWeightsRequest": "tensor=1 data=2 finish=3",
    "UpdateWeightsRequest.Tensor": "name=1 dtype=2 shape=3",
    "UpdateWeightsRequest.Finish": "weight_dir=1 version=2 mode=3",
    "UpdateWeightsResponse": "weight_version=1",
    "PauseRequest": "mode=1",
    "SleepRequest": "level=1 mode=2",
    "WakeUpRequest": "tags=1",
    **dict.fromkeys(("ResumeRequest", "ResetPrefixCacheRequest", "Done"), ""),
    "ToolCall": "id=1 name=2 arguments=3",
    "ChatMessage": "role=1 content=2 name=3 tool_call_id=4 reasoning_content=5 tool_calls=6",
    "Chat": """
        messages=1 tools=2 tool_choice=3 tool_name=4 parallel_tool_calls=5 add_generation_prompt=6
        continue_final_message=7 chat_template_kwargs=8
    """,
    "GenerateRequest": "text=1 token_ids=2 chat=3 params=4 request_id=5",
    "SamplingParams": """
        n=1 max_tokens=2 min_tokens=3 temperature=4 top_k=5 top_p=6 min_p=7 seed=8 presence_penalty=9
        frequency_penalty=10 repetition_penalty=11 logit_bias=12 stop=13 stop_token_ids=14 ignore_eos=15 logprobs=16
        prompt_logprobs=17 priority=18 cache_salt=19 kv_cache_retention=20 structured_outputs=21
        include_stop_str_in_output=22 skip_special_tokens=23 add_special_tokens=24 truncate_prompt_tokens=25
        detokenize=26 model=27
    """,
    "StructuredOutputs": "json=1 json_object=2 regex=3 choice=4 grammar=5 strict=6",
    "KvCacheRetention": "token_range_retention_configs=1 decode_retention_priority=2 decode_duration_ms=3",
    "KvCacheRetention.TokenRange": "token_start=1 token_end=2 priority=3 duration_ms=4",
    "Logprob": "token_id=1 logprob=2 top_token_ids=3 top_logprobs=4",
    "Usage": "prompt_tokens=1 completion_tokens=2 cached_tokens=3 moved_tokens=4",
    "GenerateResponse": """
        index=1 text=2 token_ids=3 logprobs=4 prompt_logprobs=5 finish_reason=6 usage=7 reasoning=8 tool_calls=9
        weight_version=10 weight_versions=11
    """,
    "EmbedRequest": "inputs=1 params=2",
    "EmbedRequest.Input": "text=1 token_ids=2",
    "PoolingParams": """
        dimensions=1 normalize=2 prompt_name=3 add_special_tokens=4 truncate_prompt_tokens=5 priority=6 cache_salt=7
        model=8
    """,
    "EmbedResponse": "embeddings=1 usage=2 weight_versions=3",
    "EmbedResponse.Embedding": "values=1",
    "AbortRequest": "request_id=1",
    "AbortResponse": "found=1",
    "TokenizeRequest": "text=1 token_ids=2 chat=3",
    "TokenizeResponse": "token_ids=1",
    "DetokenizeRequest": "token_ids=1",
    "DetokenizeResponse": "text=1",
    "ScaleRequest": "workers=1 drain_rank=2",
    "LoadLoraAdapterRequest": "lora_name=1 lora_path=2 load_inplace=3",
    "UnloadLoraAdapterRequest": "lora_name=1",
    "RollRequest": "settings_json=1 version=2 drain_first=3",
    "GetStatusRequest": "",
    "Status": """
        model=1 revision=2 max_model_len=3 routing=4 controller=5 workers=6 open_requests=7 failovers=8
        weight_version=9 paused=10 sleeping=11 loras=12 front_ends=13 supervisor=14 roll=15
    """,
    "Status.Process": "pid=1 node=2",
    "Status.Roll": "state=1 done=2 total=3",
    "Status.Controller": """
        pid=1 node=2 indexed_blocks=3 booked_requests=4 epoch=5 last_failure=6 stale=7 last_failure_time=8
    """,
    "Status.Member": "pid=1 weight_bytes=2",
    "Status.Cache": """
        max_num_blocks=1 free_num_blocks=2 used_num_blocks=3 cached_num_blocks=4 host_max_num_blocks=5
        host_used_num_blocks=6 tokens_per_block=7 alloc_total_blocks=8 alloc_new_blocks=9 reused_blocks=10
        missed_blocks=11 offloaded_blocks=12 onboarded_blocks=13 failed_transfers=14 cache_hit_rate=15
        num_free_blocks_per_window_size=16 allocated_bytes=17 host_allocated_bytes=18 snapshot_missed_tokens=19
        moved_tokens=20 pulled_blocks=21 restored_blocks=22 saved_blocks=23 failed_loads=24 failed_saves=25
    """,
    "Status.Worker": """
        rank=1 epoch=2 state=3 last_failure=4 pid=5 node=6 kernels=7 exact=8 running=9 waiting=10 requests_served=11
        preemptions=12 steps=13 members=14 cache=15 predicted_cached_tokens=16 actual_cached_tokens=17 event_lag_ms=18
        prefills=19 drafted_tokens=20 accepted_tokens=21 stale=22 model_impl=23 max_num_seqs=24
        loaded_loras=25 lora_slots=26 restarts=27 last_failure_time=28 weight_version=29
        prefill_tokens_per_second=30 pull_bytes_per_second=31 restore_bytes_per_second=32 indexed_store_blocks=33
    """,
    "SubscribeKvEventsRequest": "",
    "KvEvent": """
        event_id=1 attention_dp_rank=2 epoch=3 window_size=4 batch=5 snapshot=6 created=7 stored=8 removed=9 updated=10
    """,
    "KvEvent.Created": "num_blocks_per_cache_level=1",
    "KvEvent.Block": "block_hash=1 tokens=2 cache_level=3 priority=4",
    "KvEvent.Stored": "parent_hash=1 blocks=2 approximate=3 lora_name=4",
    "KvEvent.Removed": "block_hashes=1",
    "KvEvent.Difference": "old_value=1 new_value=2",
    "KvEvent.Updated": "block_hash=1 cache_level=2 priority=3",
}
# As name{labels}. Every metric also has the label model_name.
METRICS = """
    shoal:controller_restarts_total shoal:failovers_total shoal:kv_cache_bytes{engine,tier}
    shoal:kv_cache_cached_blocks{engine} shoal:kv_cache_capacity_blocks{engine,tier}
    shoal:kv_cache_failed_loads_total{engine} shoal:kv_cache_failed_saves_total{engine}
    shoal:kv_cache_failed_transfers_total{engine} shoal:kv_cache_missed_blocks_total{engine}
    shoal:kv_cache_moved_tokens_total{engine} shoal:kv_cache_offloaded_blocks_total{engine}
    shoal:kv_cache_onboarded_blocks_total{engine} shoal:kv_cache_pull_bytes_per_second{engine}
    shoal:kv_cache_pulled_blocks_total{engine} shoal:kv_cache_restore_bytes_per_second{engine}
    shoal:kv_cache_restored_blocks_total{engine} shoal:kv_cache_reused_blocks_total{engine}
    shoal:kv_cache_saved_blocks_total{engine} shoal:kv_cache_snapshot_missed_tokens_total{engine}
    shoal:kv_cache_used_blocks{engine,tier} shoal:kv_event_lag_seconds{engine} shoal:open_requests
    shoal:prefill_tokens_per_second{engine} shoal:requests_refused_total shoal:requests_served_total{engine}
    shoal:router_actual_cached_tokens_total{engine} shoal:router_indexed_blocks
    shoal:router_indexed_store_blocks{engine} shoal:router_info{policy}
    shoal:router_predicted_cached_tokens_total{engine} shoal:steps_total{engine} shoal:worker_restarts_total{engine}
    shoal:worker_state{engine,state} vllm:cache_config_info{block_size,engine,num_cpu_blocks,num_gpu_blocks}
    vllm:e2e_request_latency_seconds vllm:generation_tokens_total vllm:inter_token_latency_seconds
    vllm:kv_cache_usage_perc{engine} vllm:num_preemptions_total{engine} vllm:num_requests_running{engine}
    vllm:num_requests_waiting{engine} vllm:prefix_cache_hits_total vllm:prefix_cache_queries_total
    vllm:prompt_tokens_cached_total vllm:prompt_tokens_total vllm:request_decode_time_seconds
    vllm:request_generation_tokens vllm:request_inference_time_seconds vllm:request_max_num_generation_tokens
    vllm:request_params_max_tokens vllm:request_params_n vllm:request_prefill_kv_computed_tokens
    vllm:request_prefill_time_seconds vllm:request_prompt_tokens vllm:request_queue_time_seconds
    vllm:request_success_total{finished_reason} vllm:request_time_per_output_token_seconds
    vllm:spec_decode_num_accepted_tokens_total{engine} vllm:spec_decode_num_draft_tokens_total{engine}
    vllm:time_to_first_token_seconds
"""


def describe_arguments(function):
    """The signature without types or defaults: "a b=" has an optional `b`, and "*" starts the keyword-only ones."""
    described = []
    for argument in inspect.signature(function).parameters.values():
        if argument.kind is argument.KEYWORD_ONLY and "*" not in described:
            described.append("*")
        prefix = "**" if argument.kind is argument.VAR_KEYWORD else ""
        described.append(prefix + argument.name + ("" if argument.default is argument.empty else "="))
    return [name for name in described if name != "self"]


def describe_command(command):
    """Every spelling of every flag."""
    flags = [each for each in command.params if isinstance(each, click.Option)]
    return sorted(spelling for flag in flags for spelling in (*flag.opts, *flag.secondary_opts))


def describe_messages(messages):
    """Each message's fields as name=number, nested messages included."""
    described = {}
    for message in messages:
        name = message.full_name.removeprefix("shoal.v1.")
        described[name] = [f"{field.name}={field.number}" for field in message.fields]
        described |= describe_messages(each for each in message.nested_types if not each.GetOptions().map_entry)
    return described


def describe_metrics():
    """Each metric as name{labels}, from a status that has every key."""
    status = to_dict(pb.Status(controller={}, workers=[{"state": "ready", "cache": {}}]))
    described = []
    for family in (*Metrics("m").registry.collect(), *ClusterMetrics(status).collect()):
        labels = sorted(family.samples[0].labels.keys() - {"model_name", "le"})
        name = family.name + "_total" * (family.type == "counter")
        described.append(name + (f"{{{','.join(labels)}}}" if labels else ""))
    return sorted(described)


def test_exports_and_the_modules_that_define_them():
    assert sorted(shoal.__all__) == sorted(" ".join(EXPORTS.values()).split())
    for module, names in EXPORTS.items():
        for name in names.split():
            assert getattr(shoal, name) is resolve_name(f"{module}:{name}")
    assert resolve_name("shoal.cache:Connector") is resolve_name("shoal.cache.connector:Connector")
    assert resolve_name("shoal.kernels:mla_decode") is resolve_name("shoal.kernels.mla:mla_decode")
    assert resolve_name("shoal.api.cli:main") is resolve_name("shoal.cli.main:main")  # older installs' `shoal` script


def test_only_engine_needs_ray_or_torch():
    block = "import sys; sys.modules.update(ray=None, torch=None)"
    program = f"{block}; import shoal; [getattr(shoal, name) for name in shoal.__all__ if name != 'Engine']"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_errors():
    for name, bases in ERROR_BASES.items():
        assert [base.__name__ for base in getattr(shoal, name).__bases__] == bases.split()


@pytest.mark.parametrize("name", ["Engine", "Client"])
def test_engine_methods(name):
    members = dict(inspect.getmembers(getattr(shoal, name)))
    methods = {name: " ".join(describe_arguments(member)) for name, member in members.items() if name[0] != "_"}
    assert methods == ENGINE_METHODS
    assert {"__enter__", "__exit__"} <= members.keys()


@pytest.mark.parametrize("path", FUNCTIONS)
def test_arguments(path):
    assert describe_arguments(resolve_name(path)) == FUNCTIONS[path].split()


def test_a_connector_needs_only_three_methods():
    assert resolve_name("shoal.cache:Connector").__abstractmethods__ == {"contains", "load", "save"}


@pytest.mark.parametrize("name", FIELDS)
def test_dataclasses(name):
    assert describe_arguments(getattr(shoal, name)) == FIELDS[name].split()
    assert set(ATTRIBUTES.get(name, "").split()) <= set(dir(getattr(shoal, name)))


def test_commands_and_flags():
    expected = {name: sorted(flags.split()) for name, flags in COMMANDS.items()}
    for name in ("generate", "serve", "roll", "batch"):
        expected[name] = sorted(expected[name] + ENGINE_FLAGS.split())
    assert {name: describe_command(command) for name, command in command_line.commands.items()} == expected


def test_environment_variables(monkeypatch):
    configs = []
    monkeypatch.setattr("shoal.api.server.serve.serve", lambda _, config: configs.append(config))
    environment = {"SHOAL_API_KEY": "for-users", "SHOAL_ADMIN_KEY": "for-admins"}
    CliRunner().invoke(command_line, ["serve", "model"], env=environment, catch_exceptions=False)
    assert [(config.api_key, config.admin_key) for config in configs] == [("for-users", "for-admins")]
    assert [flag.envvar for flag in command_line.commands["bench"].params if flag.envvar] == ["SHOAL_API_KEY"]
    monkeypatch.setenv("SHOAL_API_KEY", "not a\nkey")
    with pytest.raises(shoal.ConfigError, match="a key must be"):  # so the client reads it too
        shoal.Client()


def test_http_routes():
    app = create_app(MagicMock(), ServerConfig(), MagicMock())
    routes = [route for route in app.routes if not route.path.startswith("/live/")]  # what the live page loads
    served = {(method, route.path) for route in routes for method in route.methods - {"HEAD"}}
    assert served == {(method, path) for method, paths in ROUTES.items() for path in paths.split()}


def test_grpc_methods():
    [service] = pb.DESCRIPTOR.services_by_name.values()
    assert service.full_name == "shoal.v1.Inference"
    methods = {
        method.name: f"{'stream ' * method.client_streaming}{method.input_type.name} -> "
        f"{'stream ' * method.server_streaming}{method.output_type.name}"
        for method in service.methods
    }
    assert methods == RPCS


def test_grpc_field_numbers():
    expected = {name: fields.split() for name, fields in MESSAGES.items()}
    assert describe_messages(pb.DESCRIPTOR.message_types_by_name.values()) == expected


def test_metric_names():
    assert describe_metrics() == METRICS.split()
