"""The kernels of sparse attention, hyper-connections and scans, against plain PyTorch.

A GPU gets the published sizes, and the CPU and Triton's interpreter small odd ones.
"""

from types import SimpleNamespace

import pytest
import torch

from cpu_kernels import isa
from cpu_kernels.pool import Pool
from cpu_kernels.routing import Routing
from hybrid_moe.backends.batch import Batch
from hybrid_moe.backends.cpu import CpuBackend
from hybrid_moe.backends.ops.scan import Convolution, ScanInputs, ScanLayer
from hybrid_moe.backends.ops.sparse import Keys, Pooling, Rotation, RowCache
from hybrid_moe.backends.ops.streams import Carry
from hybrid_moe.backends.pytorch import TorchBackend
from hybrid_moe.checkpoint.matrix import float_matrix
from hybrid_moe.checkpoint.shards import in_memory

CPU = torch.device("cpu")
PAGES = 80  # of each of two sequences


@pytest.fixture(scope="module", params=["cpu", "triton", pytest.param("gpu", marks=pytest.mark.gpu)])
def backend(request):
    pool = Pool(1, isa.supported()[0])
    if request.param == "cpu":
        return CpuBackend(pool, CPU, torch.float32)
    pytest.importorskip("triton")
    from hybrid_moe.backends.gpu import TritonBackend

    if request.param == "gpu":
        return TritonBackend(pool, torch.device("cuda:0"), torch.bfloat16)
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off beside a GPU")
    return TritonBackend(pool, CPU, torch.float16)


@pytest.fixture
def both(backend):
    """Runs `step(side)` on the backend and on the reference, with the same random values."""

    def run(step):
        results = []
        for each in (backend, TorchBackend(backend.pool, CPU, torch.float32)):
            rng = torch.Generator().manual_seed(0)

            def floats(*shape, rng=rng, each=each):
                return torch.randn(shape, generator=rng).bfloat16().to(each.device, torch.float32)

            def values(*shape, floats=floats, each=each):
                return floats(*shape).to(each.dtype)

            side = SimpleNamespace(backend=each, floats=floats, values=values, full_size=backend.device.type == "cuda")
            results.append([tensor.float().cpu() for tensor in step(side)])
        return zip(*results, strict=True)

    return run


def assert_close(pairs, tolerance=0.015):
    for found, expected in pairs:
        assert ((found - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def batch_at(side, positions):
    """Tokens of two sequences in turn, on shuffled pages."""
    table = torch.randperm(2 * PAGES, generator=torch.Generator().manual_seed(0)).view(2, PAGES)
    fields = torch.tensor(positions), torch.arange(len(positions)) % 2, table
    positions, sequences, table = (field.int().to(side.backend.device) for field in fields)
    return Batch(positions, sequences, table, None, None, None, False, window_table=table.flip(1).contiguous())


def full_cache(side, width, ratio=1, windowed=False):
    rows = side.backend.sparse.empty_rows(2 * PAGES, ratio, width, precise=True)
    stored = rows.view(torch.bfloat16) if rows.dtype == torch.int16 else rows
    stored.copy_(side.floats(*rows.shape))
    return RowCache(rows, ratio, windowed)


def lengths(side):
    """The last ends a group of any size. On a GPU there are enough for a prompt's tiles."""
    return [0, 2, 3, 127, 4998, 5119, *range(2000, 2140)] if side.full_size else [0, 2, 3, 127, 198, 255]


@pytest.mark.parametrize(("ratio", "gated", "overlap"), [(4, False, False), (4, True, True), (128, True, False)])
def test_rows_are_stored_pooled_and_rotated(both, ratio, gated, overlap):
    def step(side):
        sparse, batch = side.backend.sparse, batch_at(side, lengths(side)[:6])
        width = 512 if side.full_size else 24
        values = width * (2 if overlap else 1)
        members = full_cache(side, 2 * values if gated else values, windowed=True)
        sparse.store(side.values(6, members.rows.shape[2] + 8)[:, 8:], members, batch)
        pooled = sparse.pool(
            members, Pooling(ratio, width, side.floats(ratio, values) if gated else None, overlap), batch
        )
        rotation = Rotation(side.floats(64 * PAGES, 12), interleaved=gated, inverse=overlap, ratio=ratio)
        sparse.rotate(pooled.view(6, 2, -1)[:, :, -12:], rotation, batch)
        rows = full_cache(side, width, ratio)
        sparse.store(pooled, rows, batch)
        return pooled, rows.rows.view(torch.bfloat16) if rows.rows.dtype == torch.int16 else rows.rows

    assert_close(both(step))


@pytest.mark.parametrize(("ratio", "weighted"), [(1, True), (4, False)])
def test_the_best_rows_are_selected_and_ties_go_to_the_earlier(both, ratio, weighted):
    def step(side):
        heads, width, count = (64 if weighted else 4, 128, 2048 // ratio) if side.full_size else (3, 24, 40)
        batch, cache = batch_at(side, lengths(side)), full_cache(side, width, ratio)
        stored = cache.rows.view(torch.bfloat16) if cache.rows.dtype == torch.int16 else cache.rows
        stored.round_()  # whole numbers have exact sums, and many ties
        tokens = len(batch.positions)
        queries = side.values(tokens, heads + 1, width).round()[:, 1:]
        weights = side.values(tokens, heads + 1).round()[:, 1:] if weighted else None
        selection = side.backend.sparse.select(queries, weights, cache, count, batch)
        return [
            row[: (position + 1) // ratio].sort().values for row, position in zip(selection, lengths(side), strict=True)
        ]

    assert all(torch.equal(found, expected) for found, expected in both(step))


ATTENTIONS = {  # heads, dim, rotary, the row's width, its tokens, and the rows of a selected block
    "grouped blocks": [(6, 24, 0, 96, 1, 4), (24, 256, 0, 1024, 1, 4)],
    "latent": [(5, 40, 8, 48, 1, 1), (128, 512, 64, 576, 1, 1)],
    "compressed": [(20, 24, 0, 24, 4, 1), (64, 512, 0, 512, 4, 1)],
    "heavily compressed": [(3, 24, 0, 24, 128, 0), (64, 512, 0, 512, 128, 0)],
}


@pytest.mark.parametrize("case", ATTENTIONS)
def test_attention_sees_the_selected_rows_and_the_newest(both, case):
    def step(side):
        heads, dim, rotary, width, ratio, block = ATTENTIONS[case][side.full_size]
        cache, recent = full_cache(side, width, ratio), Keys(full_cache(side, width, windowed=True), 70)
        extras = {"recent": recent, "sinks": side.floats(heads)} if ratio > 1 else {}
        outputs = []
        for positions in (lengths(side), lengths(side)[4:5]):
            batch, rng = batch_at(side, positions), torch.Generator().manual_seed(0)
            keys, count = Keys(cache), 300 if side.full_size else 11
            if block:
                orders = [torch.randperm((position + 1) // ratio // block, generator=rng) for position in positions]
                selection = torch.stack(
                    [torch.cat([order, torch.full((count,), -(10**6))])[:count] for order in orders]
                )
                keys = Keys(cache, selection=selection.int().to(side.backend.device), block=block)
            queries = side.values(len(positions), heads, dim + rotary + 8)
            rope_queries = queries[:, :, -rotary:] if rotary else None
            attend = side.backend.sparse.attend
            outputs.append(attend(queries[:, :, :dim], keys, dim**-0.5, batch, rope_queries=rope_queries, **extras))
        return outputs

    assert_close(both(step))


def test_streams_are_read_mixed_and_written(both):
    def step(side):
        ops, hidden = side.backend.streams, 600
        streams, logits = side.floats(3, 4, hidden), side.floats(3, 24)
        normalized = side.backend.elementwise.norm_parts(side.values(3, 5, hidden)[:, :4], side.floats(4, hidden), 0.1)
        by_value = ops.read(normalized, side.values(3, 4, hidden), 0.0)
        by_stream = ops.read(streams, logits[:, :4, None], 0.1)
        matched = ops.gate_by_match(side.values(3, 4, hidden), side.values(3, 4, hidden), side.values(3, hidden))
        ops.write(streams, [side.values(3, hidden), side.values(3, hidden)], logits[:, 4:8], None)
        ops.write(streams, [side.values(3, hidden)], logits[:, 4:8], Carry(logits[:, 8:], 3, 0.01))
        return normalized, by_value, by_stream, matched, streams

    assert_close(both(step))


@pytest.mark.parametrize("kind", ["mamba", "kda", "bounded kda"])
def test_scans_go_on_from_their_states_and_from_snapshots(both, kind):
    def step(side):
        backend, is_mamba = side.backend, kind == "mamba"
        heads, key_dim, value_dim = (8, 128, 64 if is_mamba else 128) if side.full_size else (2, 12, 20)
        channels = 2 * (heads // 2 if is_mamba else heads) * key_dim + heads * value_dim
        step_bias = side.floats(heads, 1 if is_mamba else key_dim)
        tails = side.floats(3, 9, channels)
        convolution = Convolution(side.floats(10, channels) / 3, tails, side.floats(channels) if is_mamba else None)
        states = backend.recurrent_states(3, heads, key_dim, value_dim).fill_(7)
        skips = side.floats(heads) if is_mamba else None
        layer = ScanLayer(-side.floats(heads).exp() / 9, step_bias, states, skips, -2.0 if "bounded" in kind else 0.0)
        outputs = []
        first = [0, 1, 2, 3, 0], [(0, 4, 1), (4, 1, 0)], [-1, 2, -1, -1, -1]
        second = [2, 3, 4], [(0, 2, 2), (2, 1, 1)], [-1, -1, -1]
        for fields in (first, second):
            positions, runs, snapshots = (torch.tensor(field).int().to(backend.device) for field in fields)
            batch = Batch(positions, None, None, None, runs, snapshots, False)
            x = side.floats(len(positions), channels + step_bias.numel() + heads)
            mixed = backend.scan.convolve(x, convolution, batch)
            inputs = ScanInputs(mixed, x[:, channels:-heads], None if is_mamba else x[:, -heads:])
            outputs += [mixed, backend.scan.scan(inputs, layer, batch)]
        return outputs

    assert_close(both(step), 1e-4)


def test_scores_may_be_the_root_of_a_softplus(both):
    def step(side):
        router = float_matrix(in_memory(side.floats(12, 32).cpu().bfloat16()))
        route = side.backend.router(router, Routing(3, scale=1.5, root_softplus=True), side.floats(12))
        return route(side.values(4, 32))

    assert_close(both(step), 0.002)


def test_small_steps_work_on_views(both):
    def step(side):
        backend = side.backend
        elementwise = backend.elementwise
        wide = side.values(3, 1300)
        opened = elementwise.silu(wide[:, 100:1200])
        joined = backend.concat([wide[:, 7:1100], opened])
        elementwise.layer_norm(wide[:, :100], side.floats(100), side.floats(100), 1e-6)
        elementwise.scale_rows(joined, side.floats(5), torch.tensor([4, 0, 2]).int().to(backend.device))
        elementwise.scale_rows(opened, side.floats(1))
        return wide, opened, joined

    assert_close(both(step))
