import pytest
import torch

from microengine_kernels import select_backend

ON_CARD = [
    pytest.param(("cuda:0", dtype), marks=pytest.mark.gpu)
    for dtype in (torch.float32, torch.float16, torch.bfloat16)
]


# The interpreter has no bfloat16 arithmetic.
@pytest.fixture(params=[("cpu", torch.float32), ("cpu", torch.float16), *ON_CARD], ids=str)
def subject(request):
    device, dtype = request.param
    if device == "cpu":
        request.getfixturevalue("interpreted_triton")
    torch.manual_seed(0)
    backend = select_backend(torch.device(device), None)
    assert backend.name == "triton"
    return backend, dtype
