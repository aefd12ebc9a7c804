"""A new family is one file, as docs/add-a-model.md says."""

import re
import sys
from pathlib import Path

import pytest

from shoal.errors import ConfigError
from shoal.worker.models import families
from shoal.worker.models.registry import all_families
from tests.models import save_model
from tests.worker.comparison import PROMPT, error_on_prompt, largest_error
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, request

GUIDE = Path(__file__).parents[3] / "docs" / "add-a-model.md"
PHI3 = """
from dataclasses import replace

from shoal.worker.models import hf_config
from shoal.worker.models.registry import ModelFamily


def read_config(config):
    attention = [replace(hf_config.read_attention(config), fused_qkv=True)] * config.num_hidden_layers
    mlp = replace(hf_config.read_mlp(config), gate_name="gate_up_proj", up_name="gate_up_proj")
    return hf_config.read_decoder(config, attention, [mlp] * len(attention))


FAMILIES = [ModelFamily("phi3", "Phi3ForCausalLM", read_config)]
"""


@pytest.fixture
def add_family(tmp_path_factory, monkeypatch):
    """Makes a module with the given source the only one in the families package."""

    def add(source):
        folder = tmp_path_factory.mktemp("families")
        (folder / "added.py").write_text(source)
        monkeypatch.setattr(families, "__path__", [str(folder)])
        all_families.cache_clear()

    yield add
    sys.modules.pop(f"{families.__name__}.added", None)
    all_families.cache_clear()


def guide_examples():
    return re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)


def test_the_guides_family_passes_the_guides_test(add_family, tmp_path):
    family, test = guide_examples()
    add_family(family)
    exec(test, names := {})
    names["test_smollm3_matches_transformers"](tmp_path)


def test_keys_without_rope_move_unchanged(add_family, tmp_path):
    add_family(guide_examples()[0])
    save_model(tmp_path, "smollm3", num_hidden_layers=1, no_rope_layer_interval=1)
    moving, prompt = Driver(tmp_path, cache_reuse=16), [*PROMPT[:20], *PROMPT[111:], 7]
    moving.ask(PROMPT)
    moved, computed = moving.ask(prompt), Driver(tmp_path).ask(prompt)
    assert moving.stats["moved_tokens"] > 100
    assert [x.logprob for x in moved.logprobs] == pytest.approx([x.logprob for x in computed.logprobs], abs=1e-4)


def test_fused_projections_load_whole_and_sharded(add_family, tmp_path):
    add_family(PHI3)
    reference = save_model(tmp_path, "phi3")
    assert error_on_prompt(Driver(tmp_path), reference) < 1e-3
    [answer] = Sharded(tmp_path, 2).run([request(PROMPT[:40])])
    assert largest_error(answer, reference, PROMPT[:40]) < 1e-3


def test_a_family_without_a_file_is_refused_with_those_that_have_one(add_family, tiny):
    add_family(PHI3)
    with pytest.raises(ConfigError, match="architecture LlamaForCausalLM is not supported; Phi3ForCausalLM are"):
        Driver(tiny)


def test_a_model_type_cannot_be_defined_twice(add_family):
    add_family(PHI3 + 'FAMILIES.append(ModelFamily("phi3", "Other", read_config))')
    with pytest.raises(ValueError, match="defines the model type phi3 a second time"):
        all_families()
