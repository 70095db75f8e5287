import numpy as np
import pytest
import torch

from hybrid_moe.checkpoint.shards import alternate, in_memory, transposed


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("shape", [(14,), (14, 5)])
def test_any_part_of_alternate_rows_reads_as_a_slice_would(shape, side):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    entry, expected = alternate(in_memory(values), side), values[side::2].contiguous()
    for first, count in [(0, 7), (2, 3), (6, 9)]:
        assert torch.equal(entry.rows(first, count).tensor(), expected[first : first + count])
    assert entry.rows(1, 6).start(23) == expected[1:].numpy().tobytes()[:23]


def test_alternate_rows_of_a_derived_tensor_are_computed_once_for_all_parts(monkeypatch):
    values = torch.arange(24.0).view(3, 8)
    entry = alternate(transposed(in_memory(values)), 1).resident()
    monkeypatch.setattr(np, "ascontiguousarray", lambda _: pytest.fail("computed again"))
    assert torch.equal(entry.rows(1, 2).tensor(), values.T[3:6:2])
