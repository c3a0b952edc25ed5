import pytest
import torch

from fasttok.engine import native


@pytest.fixture
def use_threads(monkeypatch):
    """Sets the number of threads, even above the machine's cores."""
    monkeypatch.setattr(native, "cpu_allowance", lambda: 64)
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
