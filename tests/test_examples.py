"""The examples, on a small model."""

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
def test_grpo_rolls_out_with_the_trainers_latest_weights(shared_ray, tiny, tmp_path, monkeypatch):
    from benchmarks.grpo import logprob_gaps
    from examples import grpo

    monkeypatch.setattr(grpo.GRPOTrainer, "_send_telemetry", lambda _: None)
    # Random weights never write a word, so the example's own reward would teach them nothing.
    monkeypatch.setattr(grpo, "wetness", lambda completion_ids, **_: [sum(tokens) for tokens in completion_ids])
    with grpo.start_engine(str(tiny)) as engine:
        trainer = grpo.make_trainer(engine, str(tiny), str(tmp_path), steps=2)
        prompts = trainer.train_dataset["prompt"][:4]
        untrained = trainer.rollout_func(prompts, trainer)
        assert logprob_gaps(trainer, untrained).max() < 1e-3
        trainer.train()
        assert engine.generate([1], grpo.SamplingParams(max_tokens=1)).weight_version == "step-1"
        assert logprob_gaps(trainer, untrained).max() > 1e-2
        assert logprob_gaps(trainer, trainer.rollout_func(prompts, trainer)).max() < 1e-3
