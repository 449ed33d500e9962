import huggingface_hub.constants
import pytest

from tests.helpers.reference import tiny_diffusers_model


@pytest.fixture(autouse=True)
def hub_cache(tmp_path, monkeypatch):
    """An empty Hugging Face cache, and no network behind it."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


@pytest.fixture
def saved(tmp_path):
    """Save a tiny diffusers model; gives the model and its folder."""

    def save(family="cogvideox", name="model", options=None, **overrides):
        model = tiny_diffusers_model(family, **overrides)
        model.save_pretrained(tmp_path / name, **options or {})
        return model, tmp_path / name

    return save
