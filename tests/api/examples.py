"""Prompts, parameters and checks that several of these tests share."""

from shoal import SamplingParams
from tests.processes import total, wait_for, wait_until_idle

HELLO = [{"role": "user", "content": "Hello"}]
SEEDED = {"model": "tiny", "messages": HELLO, "seed": 3}
CITY = {"$defs": {"city": {"enum": ["Oslo", "Åre"]}}, "properties": {"city": {"$ref": "#/$defs/city"}}}
WEATHER = {"name": "weather", "parameters": CITY | {"required": ["city"], "additionalProperties": False}}
TOOLS = [{"type": "function", "function": function} for function in (WEATHER, {"name": "time"})]
GREEDY = SamplingParams(max_tokens=12, temperature=0, ignore_eos=True)
ENDLESS = {"ignore_eos": True, "n": 64, "max_tokens": 2000}  # far more than the pool holds at once


def assert_aborted_by(client, action):
    """Check that `action` sends an ENDLESS request to a worker, and aborts it there before it is served."""
    before = {key: total(client, key) for key in ("steps", "requests_served")}
    action()
    wait_for(lambda: total(client, "steps") > before["steps"])
    wait_until_idle(client)
    assert total(client, "requests_served") - before["requests_served"] < ENDLESS["n"]
