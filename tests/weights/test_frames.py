import numpy as np
import pytest
import xxhash

from swe_events.weights.codecs import BY_NAME, STEPS
from swe_events.weights.frames import apply_frames, encode_frames, parse_frames
from swe_events.weights.tensors import CHUNK_ELEMENTS, BadWeights, TensorSpec, Weights, combine_digests

SPECS = [
    TensorSpec(name="empty", dtype="F32", shape=(0, 3)),
    TensorSpec(name="frozen", dtype="I64", shape=(5,)),
    TensorSpec(name="large", dtype="BF16", shape=(2 * CHUNK_ELEMENTS + 7,)),
    TensorSpec(name="scalar", dtype="F32", shape=()),
]


def version(number):
    rng = np.random.default_rng(0)
    weights = Weights({spec: np.frombuffer(rng.bytes(spec.size), spec.bits_dtype).copy() for spec in SPECS})
    for _ in range(number):
        weights.bits["large"][rng.integers(len(weights.bits["large"]), size=3000)] += 1
        weights.bits["scalar"] += 1
    return weights


def delta(base, new, codec=STEPS, threads=1):
    return b"".join(encoded.frame for encoded in encode_frames(base, new, codec, threads))


def apply(data, target, threads=1, **options):
    return list(apply_frames(parse_frames(memoryview(data), "the delta"), target, "the delta", threads, **options))


@pytest.mark.parametrize("codec", BY_NAME.values(), ids=BY_NAME)
@pytest.mark.parametrize("locate", [True, False])
def test_frames_rebuild_the_new_version_and_its_checksum(codec, locate):
    target, new = version(0), version(1)
    applied = apply(delta(target, new, codec), target, threads=3, locate=locate)
    assert all(np.array_equal(target.bits[name], bits) for name, bits in new.bits.items())
    assert combine_digests(target.specs, [each.digest for each in applied]) == new.checksum()


def test_applying_reports_exactly_the_changed_positions():
    base, target, new = version(0), version(0), version(1)
    for applied in apply(delta(base, new), target):
        np.testing.assert_array_equal(applied.changed, np.flatnonzero(base[applied.chunk] != new[applied.chunk]))


def test_the_bytes_do_not_depend_on_the_number_of_threads():
    assert delta(version(0), version(1), threads=1) == delta(version(0), version(1), threads=4)


def test_a_snapshot_needs_no_base():
    target = Weights.zeros(SPECS)
    apply(delta(None, version(1)), target)
    assert target.checksum() == version(1).checksum()


def test_a_frame_is_a_tag_four_bytes_of_checksum_and_a_length():
    weights = Weights({SPECS[1]: np.arange(5, dtype=np.uint64)})
    assert delta(weights, weights) == b"\0" + xxhash.xxh3_128_digest(weights.bits["frozen"].tobytes())[:4] + b"\0"


def test_a_version_checksum_follows_the_schema():
    weights = Weights({SPECS[1]: np.arange(5, dtype=np.uint64), SPECS[0]: np.zeros(0, np.uint32)})
    layout = b'[["empty","F32",[0,3]],["frozen","I64",[5]]]'
    chunk = xxhash.xxh3_128_digest(b"".join(number.to_bytes(8, "little") for number in range(5)))
    assert weights.checksum() == xxhash.xxh3_128_hexdigest(layout + chunk)


@pytest.mark.parametrize("codec", BY_NAME.values(), ids=BY_NAME)
@pytest.mark.parametrize("held", [0, 2], ids=["out of order", "repeated"])
def test_frames_for_another_base_are_refused(codec, held):
    with pytest.raises(BadWeights, match=r"large\[0:1048576\].*another base"):
        apply(delta(version(1), version(2), codec), version(held))


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda data: data[:3], "truncated: it ends inside a frame's header"),
        (lambda data: data[:100], "truncated: a frame claims"),
        (lambda data: data[:6], "one frame for each chunk"),
        (lambda data: data + data[:6], "one frame for each chunk"),
        (lambda data: b"\x63" + data[1:], "newer release: unknown codec 99"),
        (lambda data: data[:5] + b"\xff" * 8, "absurd size"),
        (lambda data: data[:5] + b"\xff\xff\xff\x7f", "absurd size of 268,435,455 bytes"),
        (lambda data: data[:5] + b"\x01?" + data[6:], "corrupt at frozen.*has a payload"),
        (lambda data: data[:1] + bytes(4) + data[5:], "wrong checksum at frozen"),
        (lambda data: data[:500] + bytes([data[500] ^ 1]) + data[501:], r"at large\[0:1048576\]"),
    ],
)
def test_damaged_frames_are_refused_by_name(damage, fault):
    with pytest.raises(BadWeights, match=fault):
        apply(damage(delta(version(0), version(1))), version(0))
