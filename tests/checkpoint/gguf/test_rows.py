import numpy as np
import pytest
import torch

from hybrid_moe.checkpoint.block_types import BLOCK_TYPES
from hybrid_moe.checkpoint.gguf.rows import row_decoder
from tests.weights import dequantize_blocks, random_blocks


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_rows_have_the_values_of_the_gguf_package(kind):
    blocks = random_blocks(torch.Generator().manual_seed(0), kind, 9, 768)
    ids = np.array([8, 0, 3, 3], np.int32)
    expected = dequantize_blocks(blocks, kind).float().numpy()[ids]
    np.testing.assert_allclose(row_decoder(blocks, kind)(ids), expected, rtol=3e-7)


@pytest.mark.parametrize("kind", ["Q4_K", "Q6_K", "IQ3_S"])
def test_a_damaged_row_and_an_id_past_the_end_give_no_values(kind):
    blocks = random_blocks(torch.Generator().manual_seed(0), kind, 3, 512)
    blocks[1] = 255
    decode = row_decoder(blocks, kind)
    assert decode(np.array([0, 2])) is not None
    assert decode(np.array([0, 1])) is None
    with pytest.raises(IndexError):
        decode(np.array([3]))
