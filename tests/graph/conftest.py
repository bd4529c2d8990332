import pytest
import torch


@pytest.fixture(autouse=True)
def serving(shared_kernels, plain_programs):
    torch.compiler.reset()
    with torch.no_grad():
        yield
