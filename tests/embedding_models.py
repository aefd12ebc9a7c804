"""Small embedding checkpoints with random weights, in the layout that sentence-transformers saves."""

import json

import torch
from transformers import AutoConfig, AutoModel

from tests.models import VOCABULARY, save_tokenizer

ENCODER = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 104,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 402,
    "initializer_range": 0.2,
    "pad_token_id": 1,
}


def save_encoder(folder, model_type="bert", model_class=AutoModel, **overrides):
    """Saves an encoder, and returns it without its head."""
    torch.manual_seed(0)
    model = model_class.from_config(AutoConfig.for_model(model_type, **ENCODER | overrides)).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "LayerNorm" in name or name.endswith("bias"):
                weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(folder)
    save_tokenizer(folder)
    return model.base_model


def save_pooling(folder, pooling, modules=("Transformer", "Pooling", "Normalize"), **files):
    """Saves modules.json, the pooling module's config, and further JSON `files` by their stems."""
    listed = [
        {"idx": i, "name": str(i), "path": f"{i}_{name}" if i else "", "type": f"sentence_transformers.models.{name}"}
        for i, name in enumerate(modules)
    ]
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for stem, content in {"modules": listed, "1_Pooling/config": pooling, **files}.items():
        (folder / f"{stem}.json").write_text(json.dumps(content))
