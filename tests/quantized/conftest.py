import pytest

from headway.kernels import panels
from headway.models import stored, weights


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """So that even a tiny matrix is read and packed in several pieces."""
    for module in (panels, stored, weights):
        monkeypatch.setattr(module, "CHUNK_VALUES", 1500)
