"""Without a GPU these tests run in Triton's interpreter, whose bfloat16 arithmetic is wrong."""

import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


@pytest.fixture(params=[torch.bfloat16, torch.float16], ids=str)
def dtype(request):
    if request.param == torch.bfloat16 and not torch.cuda.is_available():
        pytest.skip("bfloat16 kernels need a GPU")
    return request.param
