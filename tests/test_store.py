import numpy as np
import pytest

from medlib import store as store_module
from medlib.errors import InputError
from medlib.files import publishing
from medlib.store import Record, Store

RECORD = Record(
    [{"loss": 0.5, "validation_score": None}], 1, 2.0, {"trainable": 10}, {"hardware": "none"}
)


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    # Half precision cannot tell the first two logits apart.
    store.save("abc", {"test": np.array([[1.0, 1.0001], [1e9, 0]])}, RECORD)
    return store


def test_a_run_comes_back_as_it_was_saved(store):
    assert store.record("abc") == RECORD
    assert store.predicted("abc").tolist() == [1, 0]
    assert store.logits("abc").argmax(axis=1).tolist() == [1, 0]
    assert store.record("abd") is None


def test_a_cut_off_file_counts_as_missing(store):
    [path] = store.root.rglob("abc.*")
    path.write_bytes(path.read_bytes()[:-1])

    assert store.record("abc") is None


def test_a_newer_format_is_refused_rather_than_overwritten(store, monkeypatch):
    monkeypatch.setattr(store_module, "FORMAT_VERSION", 0)

    with pytest.raises(InputError, match="newer medlib"):
        store.record("abc")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    path = tmp_path / "file"
    path.write_text("old")
    with pytest.raises(OSError, match="full"), publishing(path) as partial:
        partial.write_text("ne")
        raise OSError("disk full")

    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]
