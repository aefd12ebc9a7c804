"""Helpers that compare a worker's logprobs with transformers', and that edit checkpoints."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.worker.driver import random_tokens

PROMPT = random_tokens(300)  # longer than a KV block, and than a segment of exact attention


def edit_config(folder, **changes):
    """Change settings in config.json. A value of ... removes its key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not ...}))


def read_tensors(folder):
    return {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}


def write_tensors(folder, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")


def fuse_experts(tensors):
    """Convert a tensor for each expert and projection into two stacked tensors for each layer."""
    fused = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for at in {name.split(".experts.")[0] + ".experts" for name in tensors if ".experts." in name}:
        count = sum(name.startswith(at) and name.endswith("down_proj.weight") for name in tensors)
        gate, up, down = (
            torch.stack([tensors[f"{at}.{i}.{x}_proj.weight"] for i in range(count)]) for x in ("gate", "up", "down")
        )
        fused |= {f"{at}.gate_up_proj": torch.cat((gate, up), dim=1), f"{at}.down_proj": down}
    return fused


def errors(answer, reference, prompt, **arguments):
    """For each token with logprobs, the largest difference from the reference's, over it and its alternatives."""
    scores, tokens = answer.prompt_logprobs + answer.logprobs, prompt + answer.tokens
    assert [score.token_id for score in scores] == tokens[-len(scores) :]
    if reference.config.is_encoder_decoder:
        arguments["decoder_input_ids"] = torch.tensor([[reference.config.decoder_start_token_id, *answer.tokens]])
        tokens = prompt
    with torch.no_grad():
        logits = reference(torch.tensor([tokens]), use_cache=False, **arguments).logits
    expected = logits[0, -len(scores) - 1 : -1].float().log_softmax(-1)
    found = [[(score.token_id, score.logprob), *score.top] for score in scores]
    ids, values = torch.tensor(found, dtype=torch.float64).unbind(-1)
    return (values - expected.gather(1, ids.long())).abs().amax(1)


def largest_error(answer, reference, prompt, **arguments):
    return errors(answer, reference, prompt, **arguments).max().item()


def error_on_prompt(driver, reference, prompt=PROMPT):
    """The largest logprob error over the prompt and eight greedy tokens."""
    answer = driver.ask(prompt, prompt_logprobs=None if reference.config.is_encoder_decoder else 3)
    return largest_error(answer, reference, prompt)
