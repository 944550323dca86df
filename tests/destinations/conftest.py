import warnings

import pytest

from support.hub import TOKEN, FakeHub
from support.releases import release


@pytest.fixture
def hub(monkeypatch, tmp_path):
    warnings.filterwarnings("ignore", "Use 'content=")  # from the client's LFS upload
    with FakeHub() as hub:
        hub.use(monkeypatch, tmp_path)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield hub


@pytest.fixture(scope="session")
def a(tmp_path_factory):
    shards = {"data/train": "xyz", "data/test": "t", "wrong/train": "w"}
    return release(tmp_path_factory.mktemp("a") / "a", shards, withheld='{"book": "A"}\n')


@pytest.fixture(scope="session")
def b(tmp_path_factory):
    """Shares its first file with `a`, and has no optional ones."""
    return release(tmp_path_factory.mktemp("b") / "b", {"data/train": "xq"}, empty_splits=["test"])


@pytest.fixture(scope="session")
def c(tmp_path_factory):
    shards = {"data/train": "mn"}
    return release(
        tmp_path_factory.mktemp("c") / "c", shards, withheld='{"book": "C"}\n', columns=("text", "new")
    )
