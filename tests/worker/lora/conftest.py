import pytest
from transformers import AutoModelForCausalLM

from tests.adapters import save_adapter


@pytest.fixture(scope="package")
def llama(tiny):
    """transformers' model of the small Llama."""
    return AutoModelForCausalLM.from_pretrained(tiny).eval()


@pytest.fixture(scope="package")
def folders(llama, tmp_path_factory):
    """The folders of three adapters for it, which differ in their ranks and their layers."""
    root = tmp_path_factory.mktemp("adapters")
    options = {"a": {}, "b": {"r": 16, "target_modules": ["q_proj", "v_proj"]}, "c": {"r": 1}}
    for seed, name in enumerate(options):
        save_adapter(root / name, llama, seed, **options[name])
    return [root / name for name in options]
