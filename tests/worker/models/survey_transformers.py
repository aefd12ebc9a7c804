"""Runs each causal language model of transformers, small and with random weights, on `model_impl=transformers`.

    HF_HUB_OFFLINE=1 python -m tests.worker.models.survey_transformers [MODEL_TYPE...]

Each is right, refused, or wrong: served, with other logprobs than transformers gives. None may be wrong.
"""

import os
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from shoal import ConfigError
from shoal.worker.models.transformers_impl.select import read_spec
from tests.models import VOCABULARY, WINDOW, randomise, save_tokenizer
from tests.worker.comparison import largest_error
from tests.worker.driver import Driver, random_tokens, request

# Each small value, and the names that configs have for it. Only those that a config has are set.
_SMALL = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    256: "max_position_embeddings n_positions max_seq_len max_target_positions",
    64: "hidden_size n_embd d_model word_embed_proj_dim embedding_size",
    96: "intermediate_size ffn_dim n_inner dff decoder_ffn_dim ffn_hidden_size intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size kv_lora_rank q_lora_rank",
    WINDOW: "sliding_window attention_chunk_size",
    16: "head_dim v_head_dim qk_nope_head_dim kv_channels global_head_dim hidden_size_per_layer_input",
    8: "qk_rope_head_dim rotary_dim num_experts num_local_experts n_routed_experts moe_num_experts",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers num_attention_heads n_head n_heads "
    "decoder_attention_heads",
    2: "num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group n_shared_experts first_k_dense_replace bos_token_id eos_token_id",
    0: "pad_token_id num_kv_shared_layers",
}


def small_config(model_type):
    defaults = AutoConfig.for_model(model_type).to_dict()
    settings = {name: value for value, names in _SMALL.items() for name in names.split() if name in defaults}
    if "kv_lora_rank" in defaults:
        settings |= {"num_key_value_heads": 4, "head_dim": 8}
    if "is_decoder" in defaults:
        settings["is_decoder"] = True
    return AutoConfig.for_model(model_type, **settings, initializer_range=0.1)


def small_model(model_type):
    config = small_config(model_type)
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config, attn_implementation="eager").num_parameters() > 20_000_000:
            raise ValueError("it is too large")
    torch.manual_seed(0)
    model = randomise(AutoModelForCausalLM.from_config(config, attn_implementation="eager"))
    with torch.no_grad():
        model(torch.tensor([[1, 2, 3]]), use_cache=False)
    return model


def survey_default_config(model_type, folder):
    """The verdict on a model type that has no small model. Its default config may be refused, or may be invalid."""
    try:
        config = AutoConfig.for_model(model_type, architectures=[MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]])
        config.save_pretrained(folder)
        read_spec(folder, "transformers")
    except Exception as error:
        if isinstance(error, ConfigError) and "it raised" not in str(error):
            return "refused", str(error)
    return "untried", "no small model could be made"


def survey(model_type, folder):
    """The verdict on one model type, and its reason."""
    try:
        reference = small_model(model_type)
        reference.save_pretrained(folder)
    except Exception:
        return survey_default_config(model_type, folder)
    save_tokenizer(folder)
    try:
        driver = Driver(folder, model_impl="transformers", threads=1, max_num_batched_tokens=48)
    except ConfigError as error:
        return "refused", str(error)
    length = min(100, driver.worker.plan.max_model_len - 5)
    prompts = [random_tokens(length), random_tokens(length // 3, seed=1)]
    answers = driver.run(*(request(prompt, 4, prompt_logprobs=3) for prompt in prompts))
    error = max(largest_error(answer, reference, prompt) for answer, prompt in zip(answers, prompts, strict=True))
    return "right" if error < 1e-3 else "wrong", f"{error:.1e}"


def main():
    assert os.environ.get("HF_HUB_OFFLINE"), "set HF_HUB_OFFLINE=1: some models fetch kernels as they are imported"
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    counts = Counter()
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        with tempfile.TemporaryDirectory() as folder:
            try:
                verdict, reason = survey(model_type, Path(folder))
            except Exception as error:
                verdict, reason = "crashed", repr(error)
        counts[verdict] += 1
        print(f"{model_type}: {verdict}: {reason}", flush=True)
    print(dict(counts))
    sys.exit(counts["wrong"] + counts["crashed"] > 0)


if __name__ == "__main__":
    main()
