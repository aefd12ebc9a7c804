"""A new family is one file, as docs/add-a-model.md says."""

import re
import sys
from pathlib import Path

import pytest

from shoal.errors import ConfigError
from shoal.worker.models import families
from shoal.worker.models.registry import all_families
from tests.models import save_model
from tests.worker.comparison import PROMPT
from tests.worker.driver import Driver

GUIDE = Path(__file__).parents[3] / "docs" / "add-a-model.md"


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


def test_a_family_without_a_file_is_refused_with_those_that_have_one(add_family, tiny):
    add_family(guide_examples()[0])
    with pytest.raises(ConfigError, match="architecture LlamaForCausalLM is not supported; SmolLM3ForCausalLM are"):
        Driver(tiny, model_impl="shoal")


def test_a_model_type_cannot_be_defined_twice(add_family):
    add_family(guide_examples()[0] + 'FAMILIES.append(ModelFamily("smollm3", "Other", read_config))')
    with pytest.raises(ValueError, match="defines the model type smollm3 a second time"):
        all_families()
