import pytest

from cpu_kernels.isa import ISAS, why_unsupported
from cpu_kernels.pool import Pool
from tests.cpu_kernels.emulated_tiles import emulate


@pytest.fixture(scope="module", params=[*ISAS, "emulated_amx"])
def pool(request):
    if reason := why_unsupported(ISAS.get(request.param, ISAS["avx512"])):
        pytest.skip(reason)
    with pytest.MonkeyPatch.context() as patch:
        pool = Pool(3, ISAS.get(request.param) or emulate(patch))
        yield pool
        pool.close()
