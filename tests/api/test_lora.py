"""What the front end does for LoRA without a worker. tests/cluster/supervision/test_lora.py has a real server."""

from array import array
from contextlib import ExitStack

from shoal.api import frontend as frontend_module
from shoal.api.server.vllm_events import VllmEventTranslator
from shoal.batch.frontend_engine import FrontendEngine
from shoal.cache.events import Event, Stored, StoredBlock
from shoal.config import EngineConfig
from shoal.request import LoraRef
from tests.api.scripted import ScriptedCluster


def test_vllms_events_name_the_adapter_also_in_a_snapshot():
    translator, tokens = VllmEventTranslator(2), array("i", [1, 2]).tobytes()
    changes = [Stored(None, [StoredBlock(i, tokens, 0, 35)], lora_name=name) for i, name in enumerate(["a", None])]
    events = translator.translate(Event.of(i, 64, change) for i, change in enumerate(changes))
    assert [event["lora_name"] for event in events] == ["a", None] and translator.snapshot()[1:] == events


def test_a_batch_job_resumes_only_with_the_same_adapters(tiny, monkeypatch):
    cluster = ScriptedCluster()
    monkeypatch.setattr(cluster.model, "weights", b"base", raising=False)
    monkeypatch.setattr(frontend_module, "Supervisor", lambda *_: cluster)
    monkeypatch.setattr(frontend_module, "RequestTracker", lambda *_: cluster)

    def weights(*loras):
        cluster.loras = loras
        with ExitStack() as cleanup:
            return FrontendEngine(cleanup, EngineConfig(model=str(tiny))).weights

    a, b = LoraRef("a", b"1"), LoraRef("b", b"2")
    assert weights() == b"base" and weights(a, b) == weights(b, a)
    assert len({weights(), weights(a), weights(a._replace(key=b"2")), weights(b), weights(a, b)}) == 5
