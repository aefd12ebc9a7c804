"""The change log, and readers that fall behind it."""

from array import array

from shoal.cache.events import Created, EventFollower, Removed, Stored, StoredBlock, Updated
from shoal.cache.hashing import short_hash
from shoal.cache.pool import DEVICE, HOST
from tests.cache.audit import Mirror
from tests.cache.rig import WINDOW, Rig, keep, span


def changes(rig):
    return [event.change for event in rig.cache.log.take().events]


def names(rig, tokens):
    return [short_hash(block.hash) for block in rig.blocks(tokens)]


def block(name, start, priority=35):
    return StoredBlock(name, array("i", span(start, 4)).tobytes(), DEVICE, priority)


def test_the_log_starts_with_the_blocks_of_each_tier():
    assert changes(Rig(4)) == [Created([4])]
    assert changes(Rig(4, 9)) == [Created([4, 9])]


def test_ids_count_from_zero_across_batches():
    rig, events = Rig(), []
    for start in (0, 50):
        rig.run(span(start, 8))
        events += rig.cache.log.take().events
    assert [(event.event_id, event.window_size) for event in events] == [(0, WINDOW), (1, WINDOW), (2, WINDOW)]


def test_stored_gives_the_parent_and_each_blocks_tokens_tier_and_priority():
    rig = Rig()
    rig.run(span(0, 8), **keep(70))
    first, second = names(rig, span(0, 8))
    assert changes(rig)[1:] == [Stored(None, [block(first, 0, 70), block(second, 4, 70)])]
    rig.run(span(0, 12))
    assert changes(rig) == [Stored(second, [block(names(rig, span(0, 12))[2], 8)])]


def test_removed_names_children_first():
    rig = Rig(2)
    rig.run(span(0, 8), 0)
    evicted = names(rig, span(0, 8))
    changes(rig)
    rig.run(span(50, 8), 0)
    assert changes(rig)[0] == Removed(evicted[::-1])


def test_updated_gives_the_old_and_new_tier_or_priority():
    rig = Rig(2, 8)
    rig.run(span(0, 4))
    (name,) = names(rig, span(0, 4))
    rig.run(span(50, 8), 0)
    rig.run(span(0, 5), **keep(80, duration_ms=5))
    rig.now = 1
    rig.run(span(70, 8), 0)
    log = changes(rig)
    assert [(c.cache_level, c.priority) for c in log if isinstance(c, Updated) and c.block_hash == name] == [
        ((DEVICE, HOST), (35, 35)),
        ((HOST, HOST), (35, 80)),
        ((HOST, DEVICE), (80, 80)),
        ((DEVICE, DEVICE), (80, 35)),
        ((DEVICE, HOST), (35, 35)),
    ]
    assert not any(isinstance(change, Removed) for change in log)  # though one of two copies went


def test_an_overflow_is_seen_and_repaired_by_a_snapshot():
    rig = Rig(event_buffer_max_size=2)
    mirror = Mirror(rig.cache)
    for start in (0, 20, 40):
        rig.run(span(start, 8))
    mirror.check()
    rig.run(span(60, 8))
    mirror.check()
    assert mirror.seen["gap and snapshot"] == 1 and len(mirror.blocks) == 8


def test_each_reader_keeps_its_own_position():
    rig, prompt, late = Rig(), EventFollower(), EventFollower()
    first = rig.cache.log.take()
    rig.run(span(0, 8))
    second = rig.cache.log.take()
    assert prompt.accept(first) + prompt.accept(second) == first.events + second.events
    assert prompt.accept(second) == [] and late.accept(second) is None
    assert [event.change for event in late.accept(rig.cache.event_snapshot())] == [
        first.events[0].change,
        second.events[0].change,
    ]


def test_a_change_after_a_snapshot_is_not_merged_into_one_before_it():
    rig, reader = Rig(), EventFollower()
    rig.run(span(0, 4))
    reader.accept(rig.cache.event_snapshot())
    rig.run(span(0, 8))
    first, second = names(rig, span(0, 8))
    assert [event.change for event in reader.accept(rig.cache.log.take())] == [Stored(first, [block(second, 4)])]


def test_a_buffer_of_size_zero_turns_events_off():
    rig = Rig(event_buffer_max_size=0)
    rig.run(span(0, 8))
    assert rig.tiers(span(0, 8)) == "DD" and not rig.cache.log and changes(rig) == []
