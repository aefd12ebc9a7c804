"""Tuning the matmuls' tiles. The kernels run, but the timings are made up: no test measures speed."""

import errno
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial

import pytest
import torch

from shoal.config import EngineConfig
from shoal.kernels import checks
from shoal.worker.startup_check.run import naming_failed_ops
from tests.disk_faults import unwritable
from tests.kernels.gpu_backend import triton_ops

triton = pytest.importorskip("triton")

from shoal.kernels.gpu import kernel_cache, linear, matmul_tiles, tuning  # noqa: E402
from shoal.kernels.gpu.tiles import Tile  # noqa: E402

SMALLEST, DEFAULT, FAST = Tile(16, 32, 4, 2), Tile(32, 32, 4, 2), Tile(16, 64, 4, 2)
SECONDS = {SMALLEST: 3.0, DEFAULT: 2.0, FAST: 1.0}


@pytest.fixture(autouse=True)
def cache(tmp_path):
    with triton.knobs.cache.scope():
        triton.knobs.cache.dir = str(folder := tmp_path / "cache")
        yield folder


@pytest.fixture
def timed(monkeypatch):
    """The (tile, rows) of each timing. The default is SMALLEST for up to 16 rows, and DEFAULT above."""
    timings, tiles = [], matmul_tiles._Tiles((DEFAULT, SMALLEST), (FAST,))
    monkeypatch.setattr(matmul_tiles.TileTable, "_tiles", lambda self, shape: tiles)
    monkeypatch.setattr(matmul_tiles.TileTable, "default", lambda self, shape, rows: (SMALLEST, DEFAULT)[rows > 16])
    monkeypatch.setattr(
        tuning._Trial, "seconds", lambda self, tile, rows: timings.append((tile, rows)) or SECONDS[tile]
    )
    return timings


class Layer:
    """A backend with one linear layer, tuned for up to 24 rows: two buckets."""

    def __init__(self, seconds=1000, *, use_graphs=True, outputs=32, exact=True, around=lambda ops: nullcontext()):
        self.ops = ops = triton_ops(exact=exact, tuning_seconds=seconds, scratch_bytes=1 << 16)
        self._matrix = ops.pack(checks.weights(ops, outputs, 64, seed=0))
        with around(ops), ops.tuning(use_graphs=use_graphs):
            self(3), self(24)
        (self.tiles,) = ops.matmuls.tiles.tuned.values()

    def __call__(self, rows):
        out = self.ops.empty((rows, self._matrix.outputs), self.ops.dtype)
        self.ops.linear(checks.noise(self.ops, rows, 64, seed=1, dtype=out.dtype), self._matrix, out)


def after_each_matmul(monkeypatch, effect):
    launch = linear.ordered_matmul

    def ordered_matmul(gpu, x, matrix, loop, tile, out, splits):
        launch(gpu, x, matrix, loop, tile, out, splits)
        effect(tile, out)

    monkeypatch.setattr(linear, "ordered_matmul", ordered_matmul)


def flip_a_bit_of(wrong):
    return lambda tile, out: out.view(torch.int16)[-1, -1].bitwise_xor_(tile in wrong)


def test_serving_uses_the_fastest_tile_of_its_bucket_and_never_measures(timed, monkeypatch):
    monkeypatch.setitem(SECONDS, DEFAULT, 1.02)  # a near tie, which the default wins
    layer, used = Layer(), []
    assert timed == [(SMALLEST, 16), (FAST, 16), (DEFAULT, 24), (SMALLEST, 24), (FAST, 24)]
    after_each_matmul(monkeypatch, lambda tile, out: used.append(tile))
    for rows in (1, 16, 17, 40):
        layer(rows)
    assert used == [FAST, FAST, DEFAULT, DEFAULT]
    assert len(timed) == 5


def test_outside_exact_mode_torchs_matmul_serves_unless_a_tile_is_faster(monkeypatch):
    vendor, used = matmul_tiles.VENDOR, []
    monkeypatch.setattr(matmul_tiles.TileTable, "_tiles", lambda *_: matmul_tiles._Tiles((SMALLEST,), (FAST,)))
    monkeypatch.setattr(tuning._Trial, "seconds", lambda self, tile, rows: SECONDS.get(tile, 20 / rows))
    assert Layer(exact=False, use_graphs=False).tiles == [vendor, vendor]
    layer = Layer(exact=False)
    assert layer.tiles == Layer(exact=False, use_graphs=False).tiles == [FAST, vendor]
    after_each_matmul(monkeypatch, lambda tile, out: used.append((tile, len(out))))
    layer(16), layer(17)
    assert used == [(FAST, 16)]
    assert Layer().tiles == [FAST, FAST]


def test_a_later_start_loads_the_tiles_but_another_shape_does_not(timed):
    assert Layer().tiles == [FAST, FAST]
    timed.clear()
    assert (Layer().tiles, Layer(use_graphs=False).tiles, timed) == ([FAST, FAST], [FAST, FAST], [])
    assert Layer(outputs=16).tiles and timed


def test_a_tile_that_gives_other_bits_is_dropped_even_if_it_is_saved_or_the_default(timed, monkeypatch, caplog):
    assert Layer().tiles == [FAST, FAST]
    after_each_matmul(monkeypatch, flip_a_bit_of(wrong := {FAST}))
    assert Layer().tiles == [SMALLEST, DEFAULT]
    assert "gives other bits on this GPU" in caplog.text
    wrong.add(DEFAULT)
    assert Layer(seconds=0).tiles == Layer().tiles == [SMALLEST, SMALLEST]


@pytest.mark.parametrize("settings", [{}, {"around": partial(naming_failed_ops, EngineConfig(model="any"))}])
def test_a_tile_that_needs_too_much_shared_memory_is_dropped_and_stops_no_start(timed, monkeypatch, settings):
    def refuse(tile, out):
        if tile == FAST:
            raise triton.OutOfResources(200_000, 100_000, "shared memory")

    after_each_matmul(monkeypatch, refuse)
    assert Layer(**settings).tiles == [SMALLEST, DEFAULT]


def test_tuning_stops_in_time_and_the_next_start_goes_on(timed, monkeypatch, cache):
    assert (Layer(use_graphs=False).tiles, timed) == ([SMALLEST, DEFAULT], [])
    monkeypatch.setattr(tuning, "monotonic", lambda: len(timed))  # each timing takes a second
    assert Layer(seconds=2).tiles == [FAST, DEFAULT]
    assert {rows for _, rows in timed} == {16}
    timed.clear()
    assert Layer(seconds=2).tiles == [FAST, FAST]
    assert {rows for _, rows in timed} == {24}


@pytest.mark.parametrize(
    "content", [b"", b"[[16, 64", b"\xff\x00", b"7", b'{"a": 1}', b"[[1]]", b"[[1e999, 1, 1, 1]]", b"[[3, 5, 7, 9]]"]
)
def test_a_damaged_file_is_replaced(timed, cache, content):
    Layer()
    (file,) = cache.rglob("shoal-tiles.json")
    saved = file.read_bytes()
    file.write_bytes(content)
    assert Layer().tiles == [FAST, FAST]
    assert file.read_bytes() == saved


def test_a_reader_never_sees_part_of_what_others_write():
    choices = [[tile] * 500 for tile in SECONDS]
    kernel_cache.save_tiles("key", choices[0])

    def write_and_read(tiles):
        kernel_cache.save_tiles("key", tiles)
        return kernel_cache.load_tiles("key")

    with ThreadPoolExecutor(3) as threads:
        assert all(tiles in choices for tiles in threads.map(write_and_read, choices * 3))


def test_a_cache_that_cannot_be_written_costs_only_the_saving(timed, cache, caplog):
    cache.write_text("a file, where a folder should be")
    assert Layer().tiles == [FAST, FAST]
    assert "could not be saved" in caplog.text


@pytest.mark.parametrize("fault", [errno.EROFS, errno.ENOSPC], ids=errno.errorcode.get)
def test_a_cache_that_stops_taking_writes_is_still_read_and_a_temporary_one_takes_them(cache, fault, caplog):
    kernel_cache.make_cache_writable()
    kernel_cache.save_tiles("old", [FAST])
    before = sorted(cache.rglob("*"))
    assert before and not caplog.text
    with unwritable(cache, fault) as refused:
        kernel_cache.save_tiles("new", [DEFAULT])
        assert (kernel_cache.load_tiles("old"), kernel_cache.load_tiles("new")) == ([FAST], [DEFAULT])
        kernel_cache.save_tiles("old", [SMALLEST])
        assert kernel_cache.load_tiles("old") == [SMALLEST]
    assert refused and sorted(cache.rglob("*")) == before
    assert caplog.text.count("set TRITON_CACHE_DIR") == 1


@pytest.mark.slow
def test_every_kind_of_matmul_is_timed_with_its_real_tiles_and_keeps_its_bits(cache, monkeypatch):
    for name, value in (("_CALLS", 1), ("_ROUNDS", 1), ("_TIMED_SECONDS", 0)):
        monkeypatch.setattr(tuning, name, value)
    ops = triton_ops(exact=False, tuning_seconds=1000, scratch_bytes=1 << 16)
    x, ids = checks.noise(ops, 2, 64, seed=0, dtype=ops.dtype), checks.integers(ops, [0, 1, -1, -1, 1, -1]).view(2, 3)
    gated = ops.pack(checks.weights(ops, 32, 64, 1, kind="awq"), gated=True)
    heads = ops.stack([checks.weights(ops, 8, 24, seed) for seed in (2, 3)])
    gate_up, down = (
        ops.stack([checks.weights(ops, 64, 64, 4, 32)] * 2, gated=True),
        [checks.weights(ops, 64, 32, 6, 32)],
    )
    down = ops.stack(down * 2)

    def run():
        outs = [ops.empty((2, width), ops.dtype) for width in (16, 32, 64)]
        ops.gated_linear(x, gated, outs[0])
        ops.head_linear(x, heads, outs[1])
        ops.experts(x, ids, torch.ones_like(ids, dtype=torch.float32), gate_up, down, outs[2], add=False)
        return torch.cat(outs, dim=1)

    with ops.tuning(use_graphs=True):
        before = run()
    assert [len(json.loads(file.read_text())) for file in cache.rglob("shoal-tiles.json")] == [1] * 4
    assert torch.equal(run(), before)
