"""A checkpoint whose weights play a script, so that a real server, with a real cache, calls tools on cue."""

import json

import torch
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from tests.models import END_OF_TURN, save_config, save_tokenizer

# Calls are JSON in tags, and reasoning stays in the history, so each turn's prompt continues the one before.
CHAT_TEMPLATE = """\
{%- if tools %}tools: {{ tools | tojson }}<end>{% endif %}
{%- for message in messages %}
    {{- message.role + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n\n' }}{% endif %}
    {{- message.content }}
    {%- for call in message.tool_calls or () %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}<end>
{%- endfor %}
{%- if add_generation_prompt %}{{ 'assistant:\n' }}
    {%- if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}
{%- endif %}"""
_WIDTH = 32


def thought(text):
    return f"<think>\n{text}\n</think>\n\n"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"


def save_scripted_model(folder, script, max_model_len=8192):
    """Write a one-layer Qwen3. `script` maps each of up to three cues to an answer, which is a list of texts.

    The model gives the answer of the script's last cue that is anywhere in its context. Each cue and each text is one
    token, with one dimension of the hidden state. Attention is uniform, and amplifies a cue's dimension, a later cue's
    more, which selects the answer's first text. A text's own embedding is larger still, and selects the next text.
    """
    save_tokenizer(folder)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    texts = [*script, *(text for answer in script.values() for text in answer)]
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in texts])
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": _WIDTH}
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _WIDTH, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    config = save_config(folder, "qwen3", max_position_embeddings=max_model_len, **heads, **sizes)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.fill_("norm" in name)
    embedding, head, attention = model.model.embed_tokens.weight, model.lm_head.weight, model.model.layers[0].self_attn
    token = dict(zip(texts, tokenizer.convert_tokens_to_ids(texts), strict=True))
    dimension = {text: index for index, text in enumerate(texts, start=1)}
    embedding[:, 0], head[END_OF_TURN, 0] = 1, 20  # without a cue, the answer is empty
    attention.v_proj.weight.copy_(torch.eye(_WIDTH))
    for rank, (cue, answer) in enumerate(script.items()):
        embedding[token[cue], dimension[cue]] = 1
        attention.o_proj.weight[dimension[cue], dimension[cue]] = 1e7 * 100**rank
        for text, following in zip([cue, *answer], [*map(token.get, answer), END_OF_TURN], strict=True):
            head[following, dimension[text]] = 20
        for text in answer:
            embedding[token[text], dimension[text]] = 1e14
    model.save_pretrained(folder)
    return folder
