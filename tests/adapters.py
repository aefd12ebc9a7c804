"""Random LoRA adapters, made and saved by PEFT."""

import copy
from dataclasses import replace

import torch
from peft import LoraConfig, get_peft_model

from shoal.request import LoraRef
from shoal.worker.lora.peft_files import read_adapter

_NOT_ADAPTED = ("lm_head", "kv_b_proj")


def save_adapter(folder, model, seed=0, **options):
    """Save an adapter for transformers' model, by default on every layer that takes one. Returns PEFT's model."""
    layers = (name for name, module in model.named_modules() if type(module) is torch.nn.Linear)
    targets = [name for name in layers if not name.endswith(_NOT_ADAPTED)]  # "up_proj" alone would name experts too
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": targets, "init_lora_weights": False} | options)
    adapted = get_peft_model(copy.deepcopy(model), config).eval()
    adapted.save_pretrained(folder)
    return adapted


def load_adapter(folder, *workers, max_rank=64):
    """Give an adapter to each process of a worker, as the supervisor does. It is named after its folder."""
    adapter = read_adapter(str(folder), max_rank)
    for worker in workers:
        worker.runner.loras.add(adapter)
    return LoraRef(folder.name, adapter.key)


def with_lora(request, lora):
    return replace(request, lora=lora)
