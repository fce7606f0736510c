import contextlib
import itertools
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

import swe_events
from swe_events.weights import codecs
from swe_events.weights.codecs import BY_NAME, BY_TAG, EXPONENT_FIELDS, STEPS, encode_chunk
from swe_events.weights.tensors import CHUNK_ELEMENTS, DTYPE_BITS

quick = settings(max_examples=30)
seeds = st.integers(0, 2**32)
lengths = st.sampled_from([1, 2, 63, 64, 65, 511, 512, 513, 1024]) | st.integers(1, 12_000)


def random_bits(rng, dtype, length):
    width = max(1, DTYPE_BITS[dtype] // 8)
    return np.frombuffer(rng.bytes(width * length), f"<u{width}").copy()


def changed_pair(seed, dtype, length, share):
    """Any bit patterns at all. Most changes are of one step, some of a few, and some to anywhere."""
    rng = np.random.default_rng(seed)
    base = random_bits(rng, dtype, length)
    if seed % 3:  # Exponents that lie close together, as in real weights.
        base >>= base.dtype.type(seed % 3 * 2 + 1)
    steps = rng.choice([-1, 1, -1, 1, -1, 1, 2, -3, 40], length).astype(base.dtype)
    moved = np.where(rng.random(length) < 0.05, random_bits(rng, dtype, length), base + steps)
    return base, np.where(rng.random(length) < share, moved, base)


def to_bf16(values):
    bits = values.astype(np.float32).view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)


def trained_pair(length, update, seed=0):
    """bf16 weights before and after their fp32 masters move by about `update`."""
    rng = np.random.default_rng(seed)
    masters = rng.normal(0, 0.1, length)
    return to_bf16(masters), to_bf16(masters + rng.normal(0, update, length))


def assert_round_trip(codec, base, new, dtype):
    used, payload = encode_chunk(codec, base, new, dtype)
    target = base.copy()
    changed = used.apply(memoryview(payload), target, dtype)
    np.testing.assert_array_equal(target, new)
    if used is not codecs.PLANES:
        np.testing.assert_array_equal(changed, np.flatnonzero(base != new))
    return used, payload


def decode_as_the_schema_says(payload, base, shift, mask):
    """schemas/weights.md, word for word, sharing nothing with the codec."""
    stream = iter([byte >> place & 1 for byte in payload for place in range(8)])

    def bits(count):
        return sum(next(stream) << place for place in range(count))

    def unary(limit=None):
        return sum(1 for _ in itertools.takewhile(lambda bit: not bit, itertools.islice(stream, limit)))

    def number(order):
        width = unary() + order
        return 2**width - 2**order + bits(width)

    def length(order):
        quotient = unary(8)
        return (quotient if quotient < 8 else 8 + number(0)) * 2**order + bits(order)

    def subset(count, size):
        if 2 * count > size:
            return sorted(set(range(size)) - set(subset(size - count, size)))
        order = max(0, (31 * (2 * size - count) // (64 * (count + 1))).bit_length() - 1)
        remainders = [bits(order) for _ in range(count)]
        return [end - 1 for end in itertools.accumulate(unary() * 2**order + low + 1 for low in remainders)]

    top, count, values = bits(8), 0, base.tolist()
    classes = [min(max(top - (value >> shift & mask), 0), 15) for value in values]
    for kind in sorted(set(classes)):
        members = [position for position, its_kind in enumerate(classes) if its_kind == kind]
        folded = number((count.bit_length() + 2) // 2 if count else 0)
        count += -(folded + 1) // 2 if folded % 2 else folded // 2
        if count:
            ranks, signs, sizes = subset(count, len(members)), [bits(1) for _ in range(count)], [1] * count
            if long_count := number(0):
                long_ones, order = subset(long_count, count), number(0)
                for which in long_ones:
                    sizes[which] = 2 + length(order)
            for rank, sign, size in zip(ranks, signs, sizes, strict=True):
                values[members[rank]] = (values[members[rank]] + (-size if sign else size)) % 256**base.itemsize
    assert list(stream) in [[0] * padding for padding in range(8)]
    return values


@pytest.mark.parametrize("dtype", DTYPE_BITS)
@quick
@given(seeds, lengths, st.sampled_from([0, 0.002, 0.03, 0.3, 0.8, 1]))
def test_every_dtype_comes_back_bit_for_bit(dtype, seed, length, share):
    base, new = changed_pair(seed, dtype, length, share)
    for codec in (*BY_NAME.values(), codecs.XOR_PLANES, codecs.PLANES):
        assert_round_trip(codec, base, new, dtype)


@pytest.mark.parametrize(
    ("dtype", "shift", "mask"),
    [("BF16", 7, 255), ("F16", 10, 31), ("F32", 23, 255), ("F8_E4M3", 3, 15), ("I8", 0, 0)],
)
@quick
@given(seeds, st.integers(500, 3000), st.sampled_from([0.01, 0.3, 0.6, 1]))
def test_steps_can_be_decoded_from_the_schema_alone(dtype, shift, mask, seed, length, share):
    base, new = changed_pair(seed, dtype, length, share)
    new[0] = ~base[0]
    payload, target = STEPS.encode(base, new, dtype), base.copy()
    assert decode_as_the_schema_says(payload, base, shift, mask) == new.tolist()
    STEPS.apply(memoryview(payload), target, dtype, locate=False)
    np.testing.assert_array_equal(target, new)


def test_the_worked_example_of_the_schema_gives_its_bytes():
    base = np.array([0x3F80, 0x3F00, 0x3F81, 0xBF01, 0x3F82, 0x3F83, 0x3F02, 0x3F84], np.uint16)
    new = np.array([0x3F80, 0x3F00, 0x3F81, 0xBEFE, 0x3F83, 0x3F83, 0x3F02, 0x3F84], np.uint16)
    assert STEPS.encode(base, new, "BF16").hex(" ") == "7f a6 59 1a"


@pytest.mark.parametrize(
    ("dtype", "specials"),
    [
        ("BF16", [0, 0x8000, 1, 0x8001, 0x7F7F, 0x7F80, 0xFF80, 0x7F81, 0x7FC0, 0x7FFF, 0xFFFF]),
        ("F32", [0, 0x8000_0000, 1, 0x7F80_0000, 0xFF80_0000, 0x7F80_0001, 0x7FFF_FFFF, 0xFFFF_FFFF]),
    ],
)
def test_nan_payloads_infinities_and_signed_zeros_turn_into_each_other(dtype, specials):
    base = np.zeros(20_000, f"<u{DTYPE_BITS[dtype] // 8}")
    new, count = base.copy(), len(specials) ** 2
    base[:count], new[:count] = zip(*itertools.product(specials, specials), strict=True)
    assert assert_round_trip(STEPS, base, new, dtype)[0] is STEPS


@pytest.mark.parametrize("places", [[0], [-1], [0, -1], slice(-5000, None), slice(0, None, 4097)])
def test_changes_at_the_ends_of_a_full_chunk_are_found(places):
    base = trained_pair(CHUNK_ELEMENTS, 0)[0]
    new = base.copy()
    new[places] += 1
    assert assert_round_trip(STEPS, base, new, "BF16")[0] is STEPS


def test_a_full_chunk_in_which_everything_moves_one_step_comes_back():
    base = trained_pair(CHUNK_ELEMENTS, 0)[0]
    assert_round_trip(STEPS, base, base + np.random.default_rng(0).choice([1, -1], len(base)).astype(np.uint16), "BF16")


def test_bits_at_an_odd_address_come_back():
    base, new = trained_pair(5000, 1e-5)
    target = np.frombuffer(bytearray(b"\0" + base.tobytes()), np.uint16, offset=1)
    STEPS.apply(memoryview(STEPS.encode(target, new, "BF16")), target, "BF16")
    np.testing.assert_array_equal(target, new)


@pytest.mark.parametrize("update", [3e-7, 6e-6])
def test_a_training_step_costs_little_more_than_its_entropy_and_under_half_of_xor(update):
    base, new = trained_pair(CHUNK_ELEMENTS, update)
    exponents, steps = (base >> 7 & 255).astype(np.int64), new.astype(np.int64) - base
    joint, given_exponent = (np.unique_counts(cells).counts for cells in (steps * 256 + exponents, exponents))
    floor = (sum(n * math.log2(n) for n in given_exponent) - sum(n * math.log2(n) for n in joint)) / 8
    _, payload = assert_round_trip(STEPS, base, new, "BF16")
    assert len(payload) < 1.1 * floor
    assert len(payload) < 0.5 * len(zstandard.compress((base ^ new).tobytes(), 1))


def test_a_dense_change_takes_the_smallest_codec():
    rng = np.random.default_rng(0)
    base = random_bits(rng, "BF16", 50_000)
    cases = {
        "planes": np.full_like(base, 0x3F80),
        "xor-zstd": base ^ np.tile(random_bits(rng, "BF16", 500), 100),
        "xor-planes": base ^ rng.integers(256, size=len(base), dtype=np.uint16) << 8,
        "steps": base + rng.choice([-2, -1, 1, 2], len(base)).astype(np.uint16),
    }
    for name, new in cases.items():
        used, payload = assert_round_trip(STEPS, base, new, "BF16")
        assert used.name == name
        for other in (codecs.PLANES, codecs.XOR_ZSTD, codecs.XOR_PLANES):
            assert len(payload) <= len(other.encode(base, new, "BF16"))


def test_noise_costs_hardly_more_than_the_chunk():
    base, new = (random_bits(np.random.default_rng(seed), "F32", CHUNK_ELEMENTS) for seed in (0, 1))
    assert len(assert_round_trip(STEPS, base, new, "F32")[1]) < 1.001 * new.nbytes


@pytest.mark.parametrize("codec", BY_NAME.values(), ids=BY_NAME)
@pytest.mark.parametrize("dtype", ["BF16", "F64"])
def test_an_unchanged_chunk_has_no_payload(codec, dtype):
    base = random_bits(np.random.default_rng(0), dtype, 1000)
    assert encode_chunk(codec, base, base.copy(), dtype) == (codecs.UNCHANGED, b"")


@pytest.mark.parametrize("dtype", ["BF16", "F32", "F8_E5M2", "I8", "F64"])
@quick
@given(seeds, lengths, st.sampled_from([0.01, 0.3, 0.9]))
def test_any_payload_is_applied_or_refused_and_stays_inside_its_chunk(dtype, seed, length, share):
    rng = np.random.default_rng(seed)
    base, new = changed_pair(seed, dtype, length, share)
    sound = [codec.encode(base, new, dtype) for codec in (codecs.XOR_ZSTD, codecs.PLANES)]
    sound.append(encode_chunk(STEPS, base, new, dtype)[1] or b"\0")
    for payload, codec in itertools.product(sound, BY_TAG.values()):
        cut = int(rng.integers(len(payload)))
        flipped = payload[:cut] + bytes([payload[cut] ^ 1 << seed % 8]) + payload[cut + 1 :]
        for bad in (flipped, *(payload[:cut] + tail for tail in (b"", bytes(40), b"\xff" * 40, rng.bytes(40)))):
            fenced = np.pad(base, 600)
            with contextlib.suppress(ValueError):
                changed = codec.apply(memoryview(bad), fenced[600:-600], dtype)
                assert changed is None or changed.max(initial=0) < length
            assert not fenced[:600].any()
            assert not fenced[-600:].any()


def test_steps_that_are_cut_short_or_padded_are_refused_and_change_nothing():
    base, new = trained_pair(4000, 2e-5)
    payload, target = STEPS.encode(base, new, "BF16"), base.copy()
    for bad in [payload + b"\0", *(payload[:cut] for cut in range(1, len(payload)))]:
        with pytest.raises(ValueError, match=r"cut short|absurdly|outside|do not end|more"):
            STEPS.apply(memoryview(bad), target, "BF16")
    np.testing.assert_array_equal(target, base)


def test_a_compressed_payload_that_claims_another_size_is_not_unpacked():
    with pytest.raises(ValueError, match="claims 10,000,000 bytes for a chunk of 200"):
        codecs.XOR_ZSTD.apply(memoryview(zstandard.compress(bytes(10**7))), np.zeros(100, np.uint16), "BF16")


@pytest.mark.parametrize(
    ("base", "new"),
    [
        (np.zeros(10, np.uint16), np.ones(11, np.uint16)),
        (np.zeros(10, np.uint16), np.ones(10, np.uint8)),
        (np.zeros(20, np.uint16)[::2], np.ones(10, np.uint16)),
        (np.zeros(CHUNK_ELEMENTS + 1, np.uint16), np.ones(CHUNK_ELEMENTS + 1, np.uint16)),
    ],
)
def test_arrays_that_are_not_one_chunk_never_reach_the_kernels(base, new):
    with pytest.raises(ValueError, match="chunk"):
        STEPS.encode(base, new, "BF16")


def test_every_dtype_up_to_32_bits_has_steps():
    assert set(EXPONENT_FIELDS) == {dtype for dtype, bits in DTYPE_BITS.items() if bits <= 32}


def test_importing_the_codecs_imports_neither_numba_nor_torch():
    code = "import sys, swe_events.weights.diffing; assert not {'numba', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_oldest_processor_with_nowhere_to_cache_writes_the_same_bytes(tmp_path):
    package = tmp_path / "swe_events"
    shutil.copytree(Path(swe_events.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    # Permissions would not stop root, but a file where a folder should be stops anyone.
    for blocked in (package / "weights" / "__pycache__", tmp_path / "home"):
        blocked.touch()
    base, new = trained_pair(30_000, 2e-5)
    np.save(tmp_path / "pair.npy", [base, new])
    code = (
        "import numpy; from swe_events.weights import codecs; base, new = numpy.load('pair.npy');"
        "payload = codecs.STEPS.encode(base, new, 'BF16'); codecs.STEPS.apply(memoryview(payload), base, 'BF16');"
        "assert (base == new).all(); print(codecs.__file__, payload.hex())"
    )
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("NUMBA_", "XDG_"))}
    environment |= {"HOME": str(tmp_path / "home"), "NUMBA_CPU_NAME": "generic"}
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True)
    assert printed.split() == [str(package / "weights" / "codecs.py"), STEPS.encode(base, new, "BF16").hex()]
