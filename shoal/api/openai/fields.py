"""The fields of OpenAI's and vLLM's bodies that Shoal does not implement: the hints, and those that it refuses."""

from shoal.api.protocol.body import Unsupported

# Labels for the client's own records, and advice on caching, billing, speed and style.
OPENAI_HINTS = frozenset(
    {
        "metadata",
        "prompt_cache_key",
        "prompt_cache_options",
        "prompt_cache_retention",
        "safety_identifier",
        "service_tier",
        "store",
        "user",
    }
)
VLLM_HINTS = frozenset(
    {
        "guided_decoding_backend",
        "media_io_kwargs",
        "mm_processor_kwargs",
        "return_mm_kwargs",
        "return_token_offsets",
        "routed_experts_prompt_start",
        "session_id",
        "spaces_between_special_tokens",
        "stream_interval",
    }
)
CHAT_HINTS = frozenset({"cache_control", "prediction", "verbosity"})
EMBEDDING_HINTS = frozenset({"media_io_kwargs", "metadata", "mm_processor_kwargs", "user"})
RESPONSES_HINTS = frozenset(
    {
        "access_programs",
        "background_options",
        "client_metadata",
        "context_management",
        "image",
        "max_tool_calls",  # it limits only the tools that the server runs
        "storage_routing",
        "stream_options",
    }
)
# Keys of vLLM's `structured_outputs` that tune its grammar backends.
STRUCTURED_OUTPUT_HINTS = frozenset({"disable_any_whitespace", "disable_fallback"})

_NO_BEAM_SEARCH = "there is no beam search; ask for n choices with logprobs, and pick one"
_NO_MODERATION = Unsupported("there is no moderation model")
_NO_STATE = "this server stores nothing; send the whole conversation as input"
_TEXT_ONLY = "this model writes only text"

VLLM_UNSUPPORTED = {
    "allowed_token_ids": Unsupported("use structured_outputs or logit_bias"),
    "bad_words": Unsupported("use logit_bias", ([],)),
    "early_stopping": Unsupported(_NO_BEAM_SEARCH, (False,)),
    "ec_transfer_params": Unsupported("there is no encoder cache", ({},)),
    "guided_whitespace_pattern": Unsupported("JSON's whitespace is fixed"),
    "kv_transfer_params": Unsupported("the server's own router moves KV between workers", ({},)),
    "length_penalty": Unsupported(_NO_BEAM_SEARCH, (1,)),
    "logits_processors": Unsupported("use structured_outputs or logit_bias", ([],)),
    "logprob_token_ids": Unsupported("ask for the most likely tokens' logprobs"),
    "repetition_detection": Unsupported("use max_tokens or a penalty"),
    "return_prompt_text": Unsupported("use return_token_ids, and /detokenize", (False,)),
    "structural_tag": Unsupported("use a grammar in structured_outputs"),
    "thinking_token_budget": Unsupported("use reasoning_effort or max_tokens", (-1,)),
    "truncation_side": Unsupported("prompts are cut from the left", ("left",)),
    "use_beam_search": Unsupported(_NO_BEAM_SEARCH, (False,)),
    "vllm_xargs": Unsupported("there are no extensions to read it", ({},)),
    "watermarking": Unsupported("there is no watermark", (False,)),
}
COMPLETION_UNSUPPORTED = {
    "prompt_embeds": Unsupported("send text or token ids"),
    "suffix": Unsupported("write the model's fill-in-the-middle tokens in the prompt", ("",)),
}
CHAT_UNSUPPORTED = {
    "audio": Unsupported(_TEXT_ONLY),
    "chat_template": Unsupported("start the server with --chat-template"),
    "echo": Unsupported("use /v1/completions", (False,)),
    "modalities": Unsupported(_TEXT_ONLY, ([], ["text"])),
    "moderation": _NO_MODERATION,
    "web_search_options": Unsupported("this server runs no tools"),
}
EMBEDDING_UNSUPPORTED = {
    "additional_data": Unsupported("there are no plugins to read it"),
    "embed_dtype": Unsupported("embeddings are float32", ("float32",)),
    "endianness": Unsupported("base64 is little-endian", ("little", "native")),
    "truncation_side": Unsupported("inputs are cut from the right", ("right",)),
}
RESPONSES_UNSUPPORTED = {
    "background": Unsupported("this server stores nothing, so a response cannot be fetched later", (False,)),
    "conversation": Unsupported(_NO_STATE),
    "moderation": _NO_MODERATION,
    "previous_response_id": Unsupported(_NO_STATE),
    "prompt": Unsupported(_NO_STATE),
    "top_logprobs": Unsupported("use /v1/chat/completions", (0,)),
}
