"""Folders as fine-tuning leaves them load as transformers loads them."""

import json
import shutil
from fnmatch import fnmatch

import huggingface_hub
import pytest
import torch
from transformers import AutoModelForCausalLM

from shoal.errors import ConfigError
from shoal.kernels.reference import ReferenceOps
from shoal.worker.loading.checkpoint import Checkpoint
from shoal.worker.loading.load import build_model
from shoal.worker.loading.weights import SafetensorsWeights
from shoal.worker.models.spec import ModelSpec
from tests.models import BOS, save_model
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, read_tensors, write_tensors
from tests.worker.driver import Driver


def assert_as_in_transformers(folder):
    driver = Driver(folder)
    assert error_on_prompt(driver, AutoModelForCausalLM.from_pretrained(folder), PROMPT[:20]) < 1e-3
    return driver


def is_tied(driver):
    model = driver.worker.runner.model
    return model.lm_head.matrix is model.embed_tokens.matrix


def test_a_trained_head_is_loaded_although_the_config_ties_it(tmp_path):
    save_model(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert Driver(tmp_path).ask([BOS, *b"A small fish"]).tokens == [186, 46, 141, 140, 7, 73, 101, 181]


@pytest.mark.parametrize("kept", [("lm_head", "model.embed_tokens"), ("lm_head",)])
def test_a_tied_matrix_is_held_once_under_whichever_names_it_was_saved(tmp_path, kept):
    reference = save_model(tmp_path, tie_word_embeddings=True)
    tensors = read_tensors(tmp_path)
    matrix = tensors.pop("model.embed_tokens.weight")
    write_tensors(tmp_path, tensors | {f"{name}.weight": matrix.clone() for name in kept})
    driver = Driver(tmp_path)
    assert is_tied(driver) and error_on_prompt(driver, reference, PROMPT[:20]) < 1e-3


def test_a_head_that_differs_only_in_its_last_row_is_loaded(tmp_path):
    save_model(tmp_path, tie_word_embeddings=True, vocab_size=1100)
    tensors = read_tensors(tmp_path)
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["lm_head.weight"][-1] += 1
    write_tensors(tmp_path, tensors)
    assert not is_tied(Driver(tmp_path))


def test_a_base_model_has_no_prefix(tmp_path):
    reference = save_model(tmp_path, "qwen3", tie_word_embeddings=True)
    reference.model.save_pretrained(tmp_path)
    assert "embed_tokens.weight" in read_tensors(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["Qwen3Model"]
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:20]) < 1e-3


def test_only_an_embedder_may_lack_an_untied_head(tmp_path):
    def loaded():
        model = build_model(ModelSpec.read(tmp_path), ReferenceOps(torch.device("cpu"), torch.float32), 8, 1)
        model.load_weights(SafetensorsWeights([tmp_path / "model.safetensors"]))
        return model

    save_model(tmp_path, "qwen3").model.save_pretrained(tmp_path)
    assert not loaded().has_logits
    edit_config(tmp_path, architectures=["Qwen3ForCausalLM"])
    with pytest.raises(ConfigError, match=r"no tensor lm_head\.weight"):
        loaded()
    (tmp_path / "modules.json").write_text("[]")
    assert not loaded().has_logits
    save_model(tmp_path, "qwen3")
    assert loaded().has_logits


def test_an_index_that_an_earlier_save_left_behind_is_ignored(tmp_path):
    save_model(tmp_path, max_shard_size="100KB")
    index = (tmp_path / "model.safetensors.index.json").read_bytes()
    save_model(tmp_path, seed=1)
    (tmp_path / "model.safetensors.index.json").write_bytes(index)
    assert_as_in_transformers(tmp_path)


def test_a_single_file_beside_shards_wins_with_a_warning(tmp_path, caplog):
    save_model(tmp_path / "whole", seed=1)
    save_model(tmp_path, max_shard_size="100KB")
    shutil.copy(tmp_path / "whole" / "model.safetensors", tmp_path)
    assert_as_in_transformers(tmp_path)
    assert "has both model.safetensors and shards" in caplog.text


def test_the_config_may_name_the_weights(tmp_path):
    save_model(tmp_path)
    write_tensors(tmp_path, {name: torch.zeros_like(x) for name, x in read_tensors(tmp_path).items()})
    save_model(tmp_path / "other", seed=1)
    shutil.copy(tmp_path / "other" / "model.safetensors", tmp_path / "tuned.safetensors")
    edit_config(tmp_path, transformers_weights="tuned.safetensors")
    assert_as_in_transformers(tmp_path)


def test_an_adapter_alone_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    with pytest.raises(ConfigError, match="holds only an adapter: merge it"):
        Driver(tmp_path)


def test_an_adapter_beside_the_weights_gets_a_warning(tmp_path, caplog):
    save_model(tmp_path)
    (tmp_path / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    assert Checkpoint.pin(str(tmp_path), None).weight_files() == [tmp_path / "model.safetensors"]
    assert "has an adapter, which Shoal ignores" in caplog.text


@pytest.mark.parametrize(
    ("usual", "saved"),
    [("model.", "model." + 3 * "language_model."), ("model.layers.", "language_model.model.blocks.")],
    ids=["Qwen3.5", "Kimi K2.5"],
)
def test_the_prefixes_with_which_transformers_saves_a_multimodal_model(tmp_path, usual, saved):
    reference = save_model(tmp_path)
    write_tensors(tmp_path, {name.replace(usual, saved, 1): x for name, x in read_tensors(tmp_path).items()})
    assert error_on_prompt(Driver(tmp_path), reference, PROMPT[:20]) < 1e-3


_CONFIGS = {"config.json", "chat_template.json", "generation_config.json", "hf_quant_config.json", "modules.json"}
_CONFIGS |= {"sentence_bert_config.json", "config_sentence_transformers.json", "1_Pooling/config.json"}


@pytest.mark.parametrize(
    ("needed", "unneeded"),
    [
        ({"tokenizer.json"}, {"spiece.model"}),
        ({"tiktoken.model", "tokenization_kimi.py"}, {"modeling_kimi.py"}),
        ({"sentencepiece.bpe.model"}, set()),
    ],
)
def test_a_hub_models_small_files_are_downloaded(tmp_path, monkeypatch, needed, unneeded):
    downloaded = set()

    def snapshot_download(model, revision, allow_patterns, **_):
        for name in _CONFIGS | needed | unneeded | {"model.safetensors"}:
            if any(fnmatch(name, pattern) for pattern in allow_patterns):
                downloaded.add(name)
                (tmp_path / name).parent.mkdir(exist_ok=True)
                (tmp_path / name).touch()
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot_download)
    Checkpoint.pin("some/model", None)
    assert downloaded == _CONFIGS | needed
