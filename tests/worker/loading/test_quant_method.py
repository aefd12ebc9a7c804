"""A new weight format is one `QuantMethod` and one reader, as docs/add-a-model.md says."""

import torch

from shoal.worker.layers.quant import config as quant_config
from shoal.worker.layers.quant.method import QuantMethod
from tests.models import save_model
from tests.worker.comparison import PROMPT, edit_config, error_on_prompt, largest_error, read_tensors, write_tensors
from tests.worker.distributed.sharded import Sharded
from tests.worker.driver import Driver, request


class Int4Method(QuantMethod):
    """A toy format: two 4-bit codes in a byte, and a scale for each row. Its record is (codes, scales)."""

    def nbytes(self, out_features, in_features, dtype):
        return out_features * (in_features // 2 + 4)

    def is_stored(self, source, name):
        return f"{name}_packed" in source

    def load(self, source, name, shape):
        return source.get(f"{name}_packed", (shape[0], shape[1] // 2)), source.get(f"{name}_scale", (shape[0], 1))

    def from_dummy(self, values):
        scales = values.abs().amax(1, keepdim=True).float() / 7
        codes = ((values / scales).round() + 8).to(torch.uint8)
        return codes[:, ::2] | codes[:, 1::2] << 4, scales

    def shard(self, weight, part):
        codes, scales = map(part.select_rows, weight)
        columns = range(2 * codes.shape[1])[part.columns]
        return codes[:, columns.start // 2 : columns.stop // 2], scales

    def dequantize(self, weight):
        codes, scales = weight
        return (torch.stack((codes & 15, codes >> 4), dim=2).flatten(1).float() - 8) * scales


def test_a_4_bit_format_loads_whole_sharded_and_as_dummy_weights(tmp_path, monkeypatch):
    method = Int4Method()
    monkeypatch.setitem(quant_config._READERS, "int4", lambda settings: (method, [""], ["lm_head"]))
    reference, tensors = save_model(tmp_path), read_tensors(tmp_path)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[f"{name}_packed"], tensors[f"{name}_scale"] = weight = method.from_dummy(tensors.pop(name))
        reference.get_parameter(name).data = method.dequantize(weight)
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "int4"})
    assert error_on_prompt(Driver(tmp_path), reference) < 1e-3
    [answer] = Sharded(tmp_path, 2).run([request(PROMPT[:40])])
    assert largest_error(answer, reference, PROMPT[:40]) < 1e-3
    assert Driver(tmp_path, load_format="dummy").ask(PROMPT[:40]).finish_reason == "length"
