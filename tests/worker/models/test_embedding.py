"""Pooled hidden states from a worker: against transformers, and bit-equal however they are scheduled."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForMaskedLM

from shoal.errors import ConfigError
from tests.embedding_models import save_encoder
from tests.models import save_model, slow_except
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, random_tokens, request

LENGTHS = (1, 2, 33, 300, 70, 32)
PROMPTS = [[2 + token for token in random_tokens(length, seed=length, vocabulary=250)] for length in LENGTHS]


def mean_of(prompt, start=0, end=None):
    embedding = request(prompt, 0, logprobs=None)
    embedding.pooled = start, end or len(prompt)
    return embedding


def last_of(prompt):
    return mean_of(prompt, len(prompt) - 1)


def vectors(answers):
    return np.array([np.frombuffer(answer.embedding, "<f4") for answer in answers])


@torch.no_grad()
def hidden_states(model, prompt):
    return model(torch.tensor([prompt])).last_hidden_state[0].numpy()


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    return folder, save_encoder(folder)


@pytest.mark.sets_speculation
class TestEncoders:
    @pytest.mark.parametrize("model_class", [AutoModel, AutoModelForMaskedLM])
    @pytest.mark.parametrize("model_type", ["bert", "xlm-roberta"])
    def test_they_match_transformers(self, tmp_path, model_type, model_class):
        model = save_encoder(tmp_path, model_type, model_class)
        states, driver = [hidden_states(model, prompt) for prompt in PROMPTS], Driver(tmp_path)
        means = vectors(driver.run(*map(mean_of, PROMPTS)))
        np.testing.assert_allclose(means, [each.mean(0) for each in states], atol=3e-5)
        firsts = vectors(driver.run(*(mean_of(prompt, 0, 1) for prompt in PROMPTS)))
        np.testing.assert_allclose(firsts, [each[0] for each in states], atol=3e-5)

    def test_the_old_names_of_a_norm_load(self, tmp_path, bert):
        save_encoder(tmp_path)
        tensors = load_file(path := tmp_path / "model.safetensors")
        old = {k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in tensors.items()}
        assert "embeddings.LayerNorm.gamma" in old
        save_file({name: tensor.clone() for name, tensor in old.items()}, path)
        assert Driver(tmp_path).run(mean_of(PROMPTS[2])) == Driver(bert[0]).run(mean_of(PROMPTS[2]))

    def test_an_input_is_never_cut_or_cached_and_has_the_same_bits_in_any_batch(self, bert):
        together = Driver(bert[0])
        expected = together.run(*map(mean_of, PROMPTS))
        assert together.core.num_steps == 1
        for limits in ({"max_num_batched_tokens": 40}, {"max_num_seqs": 1}, {"kv_max_tokens": 320}):
            driver = Driver(bert[0], **limits)
            answers = driver.run(*map(mean_of, PROMPTS * 2))
            assert answers == expected * 2
            assert driver.core.num_steps > 2
            assert not any(answer.cached_tokens for answer in answers)

    def test_tensor_parallelism(self, bert):
        means = vectors(Sharded(bert[0], tp_size=2).run([mean_of(prompt) for prompt in PROMPTS]))
        np.testing.assert_allclose(means, [hidden_states(bert[1], prompt).mean(0) for prompt in PROMPTS], atol=3e-5)

    @pytest.mark.parametrize(
        "setting",
        [
            {"speculative_tokens": 2},
            {"speculative_model": "mtp"},
            {"host_cache_size": "1MiB"},
            {"kv_cache_dtype": "fp8"},
            {"cache_reuse": 8},
        ],
        ids=str,
    )
    def test_settings_for_generation_are_refused(self, bert, setting):
        with pytest.raises(ConfigError, match=f"encoder-only .* leave {next(iter(setting))} unset"):
            Driver(bert[0], **setting)

    @pytest.mark.parametrize("setting", [{"position_embedding_type": "relative_key"}, {"is_decoder": True}], ids=str)
    def test_other_arithmetic_is_refused(self, tmp_path, setting):
        save_encoder(tmp_path, **setting)
        with pytest.raises(ConfigError, match=next(iter(setting))):
            Driver(tmp_path)


@pytest.mark.parametrize("family", slow_except(["qwen3", "qwen3_next"], "qwen3"))
def test_a_decoder_matches_transformers_with_the_same_bits_in_chunks_and_from_the_cache(tmp_path, family):
    model = save_model(tmp_path, family).base_model
    states = [hidden_states(model, prompt) for prompt in PROMPTS]
    whole, chunked = Driver(tmp_path), Driver(tmp_path, max_num_batched_tokens=23)
    for make, expected in ((last_of, [x[-1] for x in states]), (mean_of, [x.mean(0) for x in states])):
        answers = whole.run(*map(make, PROMPTS))
        np.testing.assert_allclose(vectors(answers), expected, atol=2e-4)
        assert chunked.run(*map(make, PROMPTS)) == answers
        again = chunked.run(*map(make, PROMPTS))
        assert again == answers
        assert (again[3].cached_tokens > 200) == (make is last_of)  # a mean needs every position


def test_a_preempted_mean_keeps_its_sum(tiny):
    [expected] = Driver(tiny).run(mean_of(PROMPTS[3]))
    driver = Driver(tiny, max_num_batched_tokens=23, max_num_seqs=1)
    answer, _ = driver.run(mean_of(PROMPTS[3]), later=(5, request(PROMPTS[2], priority=-1)))
    assert driver.core.stats()["preemptions"] == 1
    assert answer == expected


@pytest.mark.sets_speculation
def test_an_input_that_gives_nan_fails_alone(tmp_path):
    model = save_encoder(tmp_path)
    model.embeddings.word_embeddings.weight.data[255] = torch.nan
    model.save_pretrained(tmp_path)
    bad, good = Driver(tmp_path).run(mean_of([5, 255, 7], 0, 1), mean_of([5, 6, 7]))
    assert bad.finish_reason == "failed"
    assert np.isfinite(vectors([good])).all()
