"""Decides which LoRA adapter has which of the device's slots. A running request keeps its adapter's slot."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from shoal.request import LoraRef
from shoal.worker.scheduling.sequence import Sequence

_LAST_USED = attrgetter("last_used")


@dataclass(eq=False)
class _Slot:
    index: int
    lora: LoraRef | None = None
    users: set[Sequence] = field(default_factory=set)  # the running requests that have this adapter
    last_used: int = -1  # when it last got a user


class LoraSlots:
    """The slots of one worker. An adapter that has none takes the least recently used slot that has no user.

    If all have users, its request waits, and later requests pass it. So that it does not starve, those that would join
    the least recently used slot wait too, and that slot *drains*.
    """

    def __init__(self, max_loras: int = 0, loaded: Collection[bytes] = ()) -> None:
        """`loaded` is a live view of the keys of the adapters that the runner has on the host."""
        self.loaded = loaded
        self._slots = [_Slot(index) for index in range(max_loras)]
        self._clock = count()
        self._draining: _Slot | None = None

    @property
    def resident(self) -> list[LoraRef]:
        """The loaded adapters that are in slots. Any thread may read it."""
        return [lora for slot in self._slots if (lora := slot.lora) and lora.key in self.loaded]

    def _slot_for(self, lora: LoraRef) -> _Slot | None:
        """The slot that has this adapter, or else the one that it would take."""
        if own := next((slot for slot in self._slots if slot.lora and slot.lora.key == lora.key), None):
            return own
        free = (slot for slot in self._slots if not slot.users)
        return min(
            free, key=lambda slot: (bool(slot.lora and slot.lora.key in self.loaded), slot.last_used), default=None
        )

    def start_admission(self) -> None:
        """Begin a pass over the waiting requests, in which `may_admit` is asked about them in order."""
        self._draining = None

    def may_admit(self, lora: LoraRef) -> bool:
        if slot := self._slot_for(lora):
            return slot is not self._draining
        self._draining = self._draining or min(self._slots, key=_LAST_USED)
        return False

    def to_preempt(self, lora: LoraRef, priority: int) -> list[Sequence]:
        """If this adapter can get no slot: the fewest requests, all of a worse priority, that hold one."""
        if self._slot_for(lora):
            return []
        candidates = (slot.users for slot in self._slots if all(user.priority > priority for user in slot.users))
        fewest: set[Sequence] = min(candidates, key=len, default=set())
        return sorted(fewest, key=attrgetter("sort_key"))

    def acquire(self, sequence: Sequence) -> None:
        """Set the `lora_slot` of a request that is being admitted."""
        if lora := sequence.request.lora:
            slot = self._slot_for(lora)
            assert slot is not None
            slot.lora, slot.last_used, sequence.lora_slot = lora, next(self._clock), slot.index
            slot.users.add(sequence)

    def release(self, sequence: Sequence) -> None:
        if sequence.request.lora:
            self._slots[sequence.lora_slot].users.remove(sequence)
