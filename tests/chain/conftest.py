import pytest
import torch


@pytest.fixture(autouse=True)
def one_thread():
    """On a busy machine, PyTorch's threads wait for each other at each of many small operations."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
