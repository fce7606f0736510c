from concurrent.futures import ThreadPoolExecutor

import pytest

from swe_events.errors import RunError
from swe_events.store import MissingObject, open_store
from swe_events.store.identity import claim_identity


@pytest.fixture(params=["folder", pytest.param("s3", marks=pytest.mark.integration)])
def store(make_config, request):
    return open_store(make_config(*(request.getfixturevalue("on_s3") if request.param == "s3" else ())))


@pytest.mark.parametrize("data", [b"", b"0123456789"])
def test_range_is_a_slice(store, data):
    store.put("object", data)
    for start, stop in [(0, None), (2, 5), (4, 4), (8, 100), (10, 11), (50, None)]:
        assert store.get("object", start, stop) == data[start:stop]


def test_objects_are_written_listed_and_deleted(store):
    for key in ("a/2", "a/b/c", "a/1", "ab/1"):
        store.put(key, key.encode())
    store.delete("a/2")
    store.delete("a/2")
    assert (store.keys("a"), store.keys("none")) == (["a/1", "a/b/c"], [])
    assert (store.get("a/b/c"), store.size("a/1"), store.size("a/2")) == (b"a/b/c", 3, None)
    with pytest.raises(MissingObject, match="a/2 is not in the store"):
        store.get("a/2")


def test_one_of_racing_writers_wins_and_may_repeat_itself(store):
    with ThreadPoolExecutor(4) as pool:
        wins = list(pool.map(lambda writer: store.put_if_absent("race", bytes([writer])), range(4)))
    assert sum(wins) == 1
    assert store.get("race") == bytes([wins.index(True)])
    assert store.put_if_absent("race", store.get("race"))


def test_write_that_loses_to_an_object_which_is_then_deleted_has_lost(store, monkeypatch):
    real = type(store).get

    def deleted_first(self, key, *range_):
        self.delete(key)
        return real(self, key, *range_)

    store.put("race", b"theirs")
    monkeypatch.setattr(type(store), "get", deleted_first)
    assert not store.put_if_absent("race", b"ours")


@pytest.mark.parametrize("key", ["../outside", "/absolute", "a/../../b", "", "a//b", "a\n"])
def test_key_cannot_leave_the_store(store, key):
    with pytest.raises(MissingObject, match="not a valid store key"):
        store.get(key)


def test_store_belongs_to_one_run(store):
    assert claim_identity(store, "first") == claim_identity(store, None)
    with pytest.raises(RunError, match='holds the run "first", not "second"'):
        claim_identity(store, "second")
