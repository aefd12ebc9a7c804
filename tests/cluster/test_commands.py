from dataclasses import replace

from shoal.cluster.commands import decode_commands, encode_commands
from shoal.request import LoraRef, Request, SamplingParams


def test_choices_cross_with_one_copy_of_what_they_share():
    params = SamplingParams(structured_outputs={"json": {"examples": list(range(10_000))}}, logit_bias={5: 1.5})
    first = Request("0", list(range(1000)), params, 5, [2], 2**64 - 1, grammar="g" * 50_000, parent_id="p")
    other = Request("other", [1], SamplingParams(), 0, [], 0, [4], pooled=(0, 1), lora=LoraRef("a", b"key"))
    commands = [*(replace(first, id=str(index), seed=index) for index in range(128)), "an abort", other, first]
    data = encode_commands(commands)
    assert len(data) < 1.1 * len(encode_commands([first]))
    decoded = decode_commands(data)
    assert decoded == commands
    for name in ("prompt", "params", "stop_ids", "grammar"):
        assert getattr(decoded[0], name) is getattr(decoded[127], name)
