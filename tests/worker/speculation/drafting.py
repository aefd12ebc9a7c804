"""Checkpoints that draft well although their weights are random, and workers that draft whatever that costs."""

import shutil
from dataclasses import replace

import torch

from tests.models import save_model
from tests.worker.comparison import read_tensors, write_tensors

HIDDEN_SIZE = 96
_QWEN_HEAD = ("mtp.layers.0", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc", "mtp.norm")
_DEEPSEEK_HEAD = tuple(f"model.layers.2{part}" for part in ("", ".enorm", ".hnorm", ".eh_proj", ".shared_head.norm"))


def always_draft(worker):
    """Replace the worker's policy, which goes by the clock, with one that takes the longest draft."""
    if drafter := worker.core.scheduler.drafter:
        drafter.policy.choose = lambda batch_size, num_drafting, max_length: max_length
        drafter.policy.may_explore = drafter.policy.can_afford = lambda *_: True
        drafter.config = replace(drafter.config, relative_size=0)  # so that no prompt is too long to catch up on
    return worker


def counts(driver):
    """The accepted and the drafted tokens since the last call."""
    scheduler = driver.core.scheduler
    found = scheduler.num_accepted_tokens, scheduler.num_draft_tokens
    scheduler.num_accepted_tokens = scheduler.num_draft_tokens = 0
    return found


def accepted_some_and_rejected_some(driver):
    accepted, drafted = counts(driver)
    return 0 < accepted < drafted


def save_similar(model, folder):
    """Save a copy of a checkpoint with a little noise, so that it agrees with it on most tokens."""
    shutil.copytree(model, folder, dirs_exist_ok=True)
    torch.manual_seed(0)
    write_tensors(folder, {name: x + 0.005 * torch.randn_like(x) for name, x in read_tensors(folder).items()})
    return folder


def save_with_head(folder, family):
    """Save a model of two layers with an MTP head, under the names of the published checkpoints.

    The first layer adds little. The head has a copy of the second, and passes it the embedding with a little of the
    hidden state. So it agrees with the model on most tokens.
    """
    is_qwen = family.startswith("qwen")
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]} if is_qwen else {}
    experts = {"first_k_dense_replace": 1, "n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    save_model(folder, family, **layers | (experts if family == "glm4_moe" else {}))
    tensors = read_tensors(folder)
    layer, embedding_norm, hidden_norm, projection, final_norm = _QWEN_HEAD if is_qwen else _DEEPSEEK_HEAD
    embeddings = tensors["model.embed_tokens.weight"]
    tensors["model.embed_tokens.weight"] = embeddings / embeddings.square().mean(1, keepdim=True).sqrt()
    for name, x in list(tensors.items()):
        if name.startswith("model.layers.0.") and name.endswith(
            ("o_proj.weight", "out_proj.weight", "down_proj.weight")
        ):
            tensors[name] = 0.02 * x
        elif name.startswith("model.layers.1."):
            tensors[name.replace("model.layers.1", layer)] = x.clone()
    scales, zero = 0.5 + torch.rand(2, HIDDEN_SIZE), float(is_qwen)  # Qwen's norms are zero-centred
    tensors[f"{embedding_norm}.weight"], tensors[f"{hidden_norm}.weight"] = scales[0] - zero, scales[1] - zero
    halves = torch.diag(1 / scales[0]), 0.005 * torch.randn(HIDDEN_SIZE, HIDDEN_SIZE)
    tensors[f"{projection}.weight"] = torch.cat(halves, dim=1)
    tensors[f"{final_norm}.weight"] = tensors["model.norm.weight"] + 0.02 * torch.randn(HIDDEN_SIZE)
    write_tensors(folder, tensors)
    return folder
