import json
import os
import shutil
import struct
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

from swe_events.errors import RunError
from swe_events.weights.codecs import BY_NAME, BY_TAG
from swe_events.weights.delta_file import open_delta
from swe_events.weights.diffing import apply_delta, write_delta
from swe_events.weights.tensors import CHUNK_ELEMENTS, DTYPE_BITS

GOLDEN = Path(__file__).parent / "golden"
PREAMBLE = struct.Struct("<4sBQQ16s")


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def save(path, **tensors):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, path)
    return path


def noise(seed, *shape):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float16)


def nudged(tensor):
    moved = tensor.copy()
    moved.reshape(-1).view(np.uint16)[::200] += 1
    return moved


def swe_events(*arguments):
    code = "from swe_events.cli import main; main()"
    return subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def delta(tmp_path):
    return Path(shutil.copy(GOLDEN / "steps.delta", tmp_path))


def forge(delta, change_contents=lambda _: None, change_frames=lambda frames: frames):
    """Damage that a faulty writer would make: the file's own checksum is right."""
    data = delta.read_bytes()
    contents_at = PREAMBLE.size + PREAMBLE.unpack_from(data)[2]
    frames, contents = change_frames(data[PREAMBLE.size : contents_at]), json.loads(data[contents_at:])
    change_contents(contents)
    text = json.dumps(contents).encode()
    checksum = xxhash.xxh3_128_digest(frames + text)
    delta.write_bytes(PREAMBLE.pack(b"SEWD", 1, len(frames), len(text), checksum) + frames + text)


def assert_refused(base, delta, fault):
    before = sorted(delta.parent.rglob("*"))
    with pytest.raises(RunError, match=fault):
        apply_delta(base, delta, delta.parent / "out")
    assert sorted(delta.parent.rglob("*")) == before


@pytest.mark.parametrize("name", BY_NAME)
def test_a_delta_written_by_the_first_release_still_applies(name, tmp_path):
    apply_delta(GOLDEN / "base", GOLDEN / f"{name}.delta", tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(GOLDEN / "new")


def test_the_golden_deltas_use_every_codec():
    tags = set()
    for name in BY_NAME:
        with open_delta(GOLDEN / f"{name}.delta") as (_, frames):
            tags |= {frame.codec.tag for frame in frames}
    assert tags == set(BY_TAG)


def test_the_writer_still_gives_the_golden_contents_and_steps(tmp_path):
    def without_zstd(path):  # Its bytes may change from one of its releases to the next.
        with open_delta(path) as (contents, frames):
            return contents, [(each.check, each.codec.name == "steps" and bytes(each.payload)) for each in frames]

    write_delta(GOLDEN / "base", GOLDEN / "new", tmp_path / "delta")
    assert without_zstd(tmp_path / "delta") == without_zstd(GOLDEN / "steps.delta")


@pytest.mark.parametrize("name", BY_NAME)
def test_the_commands_rebuild_a_file_byte_for_byte(name, tmp_path):
    weight = noise(0, 300, 400)
    base, new = save(tmp_path / "a.safetensors", w=weight), save(tmp_path / "b.safetensors", w=nudged(weight))
    made = swe_events("weights", "diff", base, new, "-o", tmp_path / "delta", "--codec", name, "--json")
    applied = swe_events("weights", "apply", base, tmp_path / "delta", "-o", tmp_path / "out", "--json")
    assert (tmp_path / "out").read_bytes() == new.read_bytes()
    sizes = {"new_bytes": new.stat().st_size, "delta_bytes": (tmp_path / "delta").stat().st_size}
    assert json.loads(made.stdout) == json.loads(applied.stdout) == {"codec": name, "files": 1, **sizes}
    assert sizes["delta_bytes"] < sizes["new_bytes"] / 100


def test_the_commands_refuse_in_one_line(delta, tmp_path):
    for arguments, fault in [
        (["apply", GOLDEN / "new", delta], "already applied"),
        (["diff", GOLDEN / "base", GOLDEN / "new", "--codec", "zip"], 'no codec "zip"; choose steps or xor-zstd'),
    ]:
        result = swe_events("weights", *arguments, "-o", tmp_path / "out")
        [line] = result.stderr.splitlines()
        assert (result.returncode, result.stdout) == (2, "")
        assert line.startswith("error: ")
        assert fault in line


def test_tensors_may_move_between_shards_change_shape_come_and_go(tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    moved, reshaped = noise(0, CHUNK_ELEMENTS + 5), noise(1, 200, 300)
    save(base / "1-of-2.safetensors", moved=moved, removed=noise(2, 9), grown=noise(3, 4))
    save(base / "2-of-2.safetensors", reshaped=reshaped, retyped=noise(4, 8))
    save(new / "1-of-3.safetensors", reshaped=nudged(reshaped).reshape(300, 200), grown=noise(3, 5))
    save(new / "2-of-3.safetensors", moved=nudged(moved), added=noise(5, 7), retyped=np.ones(4, np.float32))
    save(new / "3-of-3.safetensors")
    summary = write_delta(base, new, tmp_path / "delta")
    apply_delta(base, tmp_path / "delta", tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(new)
    assert summary.delta_bytes < summary.new_bytes / 100


def test_subfolders_may_use_the_same_tensor_names(tmp_path):
    for seed, part in enumerate(["encoder", "decoder"]):
        save(tmp_path / "base" / part / "model.safetensors", w=noise(seed, 100_000))
        save(tmp_path / "new" / part / "model.safetensors", w=nudged(noise(seed, 100_000)))
    assert write_delta(tmp_path / "base", tmp_path / "new", tmp_path / "delta").delta_bytes < 4000
    apply_delta(tmp_path / "base", tmp_path / "delta", tmp_path / "out")
    assert files_of(tmp_path / "out") == files_of(tmp_path / "new")


def test_other_files_are_carried_and_cost_little_if_unchanged(tmp_path):
    base, new = tmp_path / "base", tmp_path / "new"
    for folder, extra in [
        (base, {"gone.txt": b"old", "config.json": b"{}"}),
        (new, {"é m": b"", "config.json": b"[ ]"}),
    ]:
        save(folder / "model.safetensors", w=noise(0, 10))
        for name, data in extra.items():
            (folder / name).write_bytes(data)
    (base / "tokenizer.json").write_bytes(noise(1, 900_000).tobytes())
    (new / "tokenizer.json").symlink_to(base / "tokenizer.json")
    expected = files_of(new)
    save(new / ".cache" / "download.safetensors", w=noise(2, 10))
    assert write_delta(base, new, tmp_path / "delta").delta_bytes < 1000
    (base / "gone.txt").write_text("The delta does not draw on this file, so it may differ.")
    (tmp_path / "out").mkdir()
    apply_delta(base, tmp_path / "delta", tmp_path / "out")
    assert files_of(tmp_path / "out") == expected


def test_every_dtype_survives_in_a_file_whose_tensors_are_not_aligned(tmp_path):
    entries, end = {}, 0
    for dtype, bits in DTYPE_BITS.items():
        entries[dtype] = {"dtype": dtype, "shape": [1004], "data_offsets": [end, end := end + 1004 * bits // 8]}
    header, data = json.dumps(entries).encode(), np.random.default_rng(0).integers(256, size=end, dtype=np.uint8)
    for name in ("base", "new"):
        (tmp_path / name).write_bytes(struct.pack("<Q", len(header)) + header + data.tobytes())
        data[::97] += 1
    write_delta(tmp_path / "base", tmp_path / "new", tmp_path / "delta")
    apply_delta(tmp_path / "base", tmp_path / "delta", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == (tmp_path / "new").read_bytes()


def test_memory_does_not_grow_with_the_model(tmp_path):
    def peak_bytes(chunks):
        weight, folder = np.tile(noise(0, CHUNK_ELEMENTS), chunks), tmp_path / str(chunks)
        base, new = save(folder / "base", w=weight), save(folder / "new", w=nudged(weight))
        tracemalloc.start()
        try:
            write_delta(base, new, folder / "delta", threads=1)
            apply_delta(base, folder / "delta", folder / "out", threads=1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    write_delta(GOLDEN / "base", GOLDEN / "new", tmp_path / "loads the kernels")
    apply_delta(GOLDEN / "base", GOLDEN / "steps.delta", tmp_path / "loads the others")
    assert peak_bytes(20) < 1.2 * peak_bytes(2)


def test_a_delta_cut_anywhere_is_called_truncated(delta):
    data = delta.read_bytes()
    for size in [*range(50), *range(50, len(data), 97), len(data) - 1]:
        delta.write_bytes(data[:size])
        assert_refused(GOLDEN / "base", delta, "is truncated")


def test_a_flipped_bit_anywhere_is_refused(delta):
    data = delta.read_bytes()
    for at in [*range(50), *range(50, len(data), 97), len(data) - 1]:
        delta.write_bytes(data[:at] + bytes([data[at] ^ 4]) + data[at + 1 :])
        assert_refused(GOLDEN / "base", delta, "is corrupt" if at > 20 else "is (corrupt|truncated|not a delta)")


@pytest.mark.parametrize(
    ("damage", "fault"),
    [
        (lambda data: data + b"\0", "is corrupt: .* bytes, not"),
        (lambda data: data[:4] + b"\x02" + data[5:], "newer release: its format is 2"),
        (lambda data: data[:5] + b"\xff" * 8 + data[13:], "absurd size"),
        (lambda data: data[:13] + struct.pack("<Q", 1 << 40) + data[21:], "absurd size"),
        (lambda _: (GOLDEN / "new" / "model.safetensors").read_bytes(), "is not a delta"),
    ],
)
def test_a_damaged_preamble_is_refused_by_name(delta, damage, fault):
    delta.write_bytes(damage(delta.read_bytes()))
    assert_refused(GOLDEN / "base", delta, fault)


def test_a_repeated_delta_is_refused(delta):
    assert_refused(GOLDEN / "new", delta, "is repeated: it is already applied")


def test_a_base_that_differs_in_one_bit_or_lacks_a_file_is_the_wrong_base(delta, tmp_path):
    base = Path(shutil.copytree(GOLDEN / "base", tmp_path / "base"))
    (base / "config.json").unlink()
    assert_refused(base, delta, "wrong base.*has no config.json")
    shutil.copy(GOLDEN / "base" / "config.json", base)
    data = (base / "model.safetensors").read_bytes()
    (base / "model.safetensors").write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    assert_refused(base, delta, "wrong base.*another .*model.safetensors")
    assert_refused(GOLDEN / "base" / "model.safetensors", delta, "wrong base.*made from a folder")


@pytest.mark.parametrize("side", ["base", "new"])
@pytest.mark.parametrize("name", ["../outside", "{tmp}/outside", "a/../../outside", "..", ".", "a//b", "a\0b"])
def test_a_path_that_leaves_the_folder_is_refused(delta, side, name):
    forge(delta, lambda contents: contents[side][0].update(name=name.format(tmp=delta.parent)))
    assert_refused(GOLDEN / "base", delta, "leaves the folder")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"size": 1 << 60}, "absurd size"),
        ({"size": 1 << 20}, "absurd size"),
        ({"head_size": 1 << 35}, "absurd size"),
        ({"head_size": 5}, "corrupt"),
        ({"size": -1}, "corrupt"),
        ({"name": "config.json"}, "two files claim the same path"),
        ({"name": "config.json/model.safetensors"}, "two files claim the same path"),
        ({"name": ""}, "two files claim the same path"),
        ({"checksum": "0" * 32}, "model.safetensors does not match its checksum"),
    ],
)
def test_false_contents_are_refused_and_leave_no_output(delta, change, fault):
    forge(delta, lambda contents: contents["new"][-1].update(change))
    assert_refused(GOLDEN / "base", delta, fault)


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda frames: frames + bytes(6), "more frames"),
        (lambda frames: frames[:6], "fewer frames"),
        (lambda frames: frames[:-1], "truncated"),
        (lambda frames: frames[:-9] + bytes([frames[-9] ^ 1]) + frames[-8:], "corrupt"),
    ],
)
def test_false_frames_are_refused_and_leave_no_output(delta, change, fault):
    forge(delta, change_frames=change)
    assert_refused(GOLDEN / "base", delta, fault)


def test_an_output_too_large_for_the_disk_is_refused_before_it_is_written(delta, monkeypatch):
    usage = shutil.disk_usage(delta.parent)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused(GOLDEN / "base", delta, "its disk has only 100 free")


def test_no_input_and_no_existing_file_is_ever_overwritten(delta, tmp_path):
    base, new = (Path(shutil.copytree(GOLDEN / name, tmp_path / name)) for name in ("base", "new"))
    (tmp_path / "link").symlink_to(base)
    before = files_of(tmp_path)
    for output in (base, base / "model.safetensors", base / "sub" / "x", tmp_path / "link" / "x", delta, new):
        with pytest.raises(RunError, match=r"would change the input|already exists"):
            apply_delta(base, delta, output)
        with pytest.raises(RunError, match=r"would change the input|already exists"):
            write_delta(base, new, output)
    assert files_of(tmp_path) == before


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda path: None, "does not exist"),
        (Path.mkdir, r"holds no \*.safetensors"),
        (Path.touch, "not a safetensors file"),
        (os.mkfifo, "not a regular file"),
        (lambda path: os.truncate(save(path, w=noise(0, 100)), 150), "truncated"),
        (lambda path: save(path / "m.safetensors").with_name("loop").symlink_to(path), "a link to a folder"),
        (lambda path: save(path / "m.safetensors").with_name(os.fsdecode(b"\xff")).touch(), "not UTF-8"),
    ],
)
def test_what_is_not_a_model_is_refused_by_name(make, fault, tmp_path):
    make(tmp_path / "model")
    with pytest.raises(RunError, match=fault):
        write_delta(GOLDEN / "base", tmp_path / "model", tmp_path / "delta")
    assert not list(tmp_path.glob("*delta*"))
