import pytest


@pytest.fixture
def small_tiles(monkeypatch):
    """Tiles of 16 queries by 32 keys, so that small inputs span several."""
    from fastattn.kernels.attention import tiles

    monkeypatch.setattr(tiles, "choose", lambda *_: tiles.Tiles(16, 32, warps=2, stages=2))
