"""GRPO with TRL, in which Shoal makes the rollouts and takes the new weights at each step.

The toy task is to talk about water. It needs `pip install trl`, and runs on a CPU in a few minutes:

    python examples/grpo.py
"""

import re
import tempfile
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from shoal import Engine, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ANIMALS = ["cod", "crab", "eel", "gull", "herring", "lobster", "otter", "puffin", "salmon", "seal", "squid", "whale"]
STEPS = 10


def wetness(completions: list[list[dict[str, str]]], **_: Any) -> list[float | None]:
    """The reward: how often an answer mentions water."""
    return [len(re.findall("water|sea|ocean|river", answer["content"].lower())) for [answer] in completions]


def make_trainer(engine: Engine, model: str, output_dir: str, steps: int = STEPS, max_tokens: int = 32) -> GRPOTrainer:
    def rollout(prompts: list[Any], trainer: Any) -> dict[str, Any]:
        step, args = trainer.state.global_step, trainer.args
        engine.update_weights(trainer.model.named_parameters(), version=f"step-{step}")
        prompt_ids = trainer.processing_class.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
        # TRL repeats each prompt for its group. With a seed for each, the run repeats exactly on any number of workers.
        params = [
            SamplingParams(
                max_tokens=args.max_completion_length,
                temperature=args.temperature,
                seed=step * len(prompts) + index,
                logprobs=0,
                detokenize=False,
            )
            for index in range(len(prompts))
        ]
        completions = engine.generate_many(prompt_ids, params)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [each.token_ids for each in completions],
            "logprobs": [[entry.logprob for entry in each.logprobs] for each in completions],
        }

    system = {"role": "system", "content": "You are a biologist."}
    chats = [[system, {"role": "user", "content": f"Describe the {animal}."}] for animal in ANIMALS]
    config = GRPOConfig(
        output_dir,
        max_steps=steps,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=max_tokens,
        temperature=0.9,
        learning_rate=5e-5,
        lr_scheduler_type="constant",
        bf16=False,
        model_init_kwargs={"dtype": "float32"},
        activation_checkpointing=False,
        logging_steps=1,
        dataloader_pin_memory=False,
        save_strategy="no",
    )
    dataset = Dataset.from_dict({"prompt": chats})
    return GRPOTrainer(model, reward_funcs=wetness, args=config, train_dataset=dataset, rollout_func=rollout)


def start_engine(model: str, workers: int = 1, dtype: str = "float32") -> Engine:
    return Engine(
        model,
        workers=workers,
        dtype=dtype,
        max_model_len=256,
        kv_max_tokens=8192,
        tokens_per_block=16,  # less than a prompt, so that a group's rollouts share its prefill
        logprobs_mode="processed_logprobs",  # the trainer's logprobs are after temperature too
        skip_tokenizer_init=True,
    )


if __name__ == "__main__":
    with start_engine(MODEL) as engine, tempfile.TemporaryDirectory() as folder:
        make_trainer(engine, MODEL, folder).train()
