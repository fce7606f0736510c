"""The size and speed of weight deltas, on versions from real training. See docs/benchmarks/weights.md."""

import argparse
import ctypes
import os
import platform
import re
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import zstandard

from benchmarks.rig import memory_mb
from benchmarks.versions import LEARNING_RATES, consecutive_versions
from swe_events.weights.codecs import STEPS, XOR_PLANES, XOR_ZSTD, Codec, encode_chunk
from swe_events.weights.frames import apply_frames, encode_frames, parse_frames
from swe_events.weights.tensor_file import WEIGHTS_FILE, map_tensors
from swe_events.weights.tensors import CHUNK_ELEMENTS, Bits, Chunk, Weights, digest, in_parallel

SCALE = 10

Job = Callable[[], object]


class XorZstd:
    """The baseline, written for speed: each thread keeps its contexts and one buffer that stays in its cache."""

    def __init__(self) -> None:
        self._idle: list[tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor, Bits]] = []

    def encode(self, base: Bits, new: Bits) -> bytes:
        compressor, _, buffer = tools = self._take()
        payload = compressor.compress(np.bitwise_xor(base, new, out=buffer[: len(base)]).data)
        self._idle.append(tools)
        return payload

    def apply(self, payload: bytes, target: Bits) -> None:
        _, decompressor, buffer = tools = self._take()
        decompressor.stream_reader(payload).readinto(buffer[: len(target)].data)
        target ^= buffer[: len(target)]
        self._idle.append(tools)

    def _take(self) -> tuple[zstandard.ZstdCompressor, zstandard.ZstdDecompressor, Bits]:
        try:
            return self._idle.pop()
        except IndexError:
            return zstandard.ZstdCompressor(level=1), zstandard.ZstdDecompressor(), np.ones(CHUNK_ELEMENTS, np.uint16)


def load(folder: Path, copies: int = 1) -> Weights:
    """In memory, so that no page fault is timed. Each copy has memory of its own."""
    tensors = map_tensors(folder / WEIGHTS_FILE)
    return Weights(
        {
            spec.model_copy(update={"name": f"{copy}.{spec.name}"}): bits.copy()
            for copy in range(copies)
            for spec, bits in tensors.items()
        }
    )


def framed(base: Weights | None, new: Weights, codec: Codec, threads: int) -> bytes:
    return b"".join(encoded.frame for encoded in encode_frames(base, new, codec, threads))


def ulp_steps(base: Bits, new: Bits) -> Any:
    """The signed distance in representable bf16 values."""
    ordered = [np.where(bits >> 15, -1 - (bits & 0x7FFF).astype(np.int64), bits) for bits in (base, new)]
    return ordered[1] - ordered[0]


def entropy_floor_bytes(base: Bits, new: Bits) -> float:
    """The empirical entropy of one tensor's steps given the base's exponent, with nothing charged for tables."""
    exponents, changed = (base >> 7).astype(np.uint8), np.flatnonzero(base != new)
    members = np.bincount(exponents, minlength=256)
    cells = ulp_steps(base[changed], new[changed]) * 256 + exponents[changed]
    counts = np.concatenate([np.unique_counts(cells).counts, members - np.bincount(exponents[changed], minlength=256)])
    members, counts = members[members > 0], counts[counts > 0]
    return float(members @ np.log2(members) - counts @ np.log2(counts)) / 8


def sparse_bytes(base: Bits, new: Bits, as_steps: bool) -> int:
    """Gaps between changed positions, and their values, each split into byte planes for zstd 1."""
    changed = np.flatnonzero(base != new)
    steps = ulp_steps(base[changed], new[changed])
    values = (steps << 1 ^ steps >> 63).astype(np.uint16) if as_steps else new[changed]
    parts = (np.diff(changed, prepend=0).astype(np.uint32), values)
    return sum(len(zstandard.compress(part.view(np.uint8).reshape(-1, part.itemsize).T.tobytes(), 1)) for part in parts)


def report_sizes(base: Weights, new: Weights, threads: int) -> None:
    pairs = [(base.bits[name], new.bits[name]) for name in new.bits]
    changed = sum(int(np.count_nonzero(before != after)) for before, after in pairs)
    steps, xor = (len(framed(base, new, codec, threads)) for codec in (STEPS, XOR_ZSTD))
    floor = sum(entropy_floor_bytes(*pair) for pair in pairs)
    sizes = {
        "steps": steps,
        "entropy floor given tensor and exponent": floor,
        "XOR + zstd 1": xor,
        "XOR, byte planes + zstd 1": len(framed(base, new, XOR_PLANES, threads)),
        "sparse indices and new values + zstd 1": sum(sparse_bytes(*pair, as_steps=False) for pair in pairs),
        "sparse indices and steps + zstd 1": sum(sparse_bytes(*pair, as_steps=True) for pair in pairs),
        "weights, byte planes + zstd 1": len(framed(None, new, STEPS, threads)),
        "weights": new.size,
    }
    print(f"{changed:,} elements changed ({changed / (new.size / 2):.3%}), in {len(new.chunks)} chunks")
    table(["Size", "kB", "x XOR + zstd"], [[name, f"{n / 1e3:,.1f}", f"{n / xor:.3f}"] for name, n in sizes.items()])
    target("steps / XOR + zstd 1", steps / xor, at_most=0.4)
    target("steps / entropy floor", steps / floor, at_most=1.1)
    target("steps / weights", steps / new.size, at_most=0.01)


def report_speed(base: Weights, new: Weights, threads: int, rounds: int) -> None:
    baseline, scratch = XorZstd(), Weights.zeros(base.specs)

    def on_chunks(work: Callable[[Chunk], object]) -> Job:
        return lambda: drain(in_parallel(work, new.chunks, threads))

    def summed(work: Callable[[Chunk], object], weights: Weights) -> Job:
        return on_chunks(lambda chunk: (work(chunk), digest(weights[chunk])))

    def encode_steps(chunk: Chunk) -> tuple[Codec, bytes]:
        return encode_chunk(STEPS, base[chunk], new[chunk], chunk.spec.dtype)

    def encode_xor(chunk: Chunk) -> bytes:
        return baseline.encode(base[chunk], new[chunk])

    def apply_steps(chunk: Chunk) -> object:
        codec, payload = steps[chunk]
        return codec.apply(memoryview(payload), scratch[chunk], chunk.spec.dtype, locate=False)

    def apply_xor(chunk: Chunk) -> None:
        baseline.apply(xors[chunk], scratch[chunk])

    def apply_all(locate: bool) -> Job:
        return lambda: drain(apply_frames(parse_frames(frames, "delta"), scratch, "delta", threads, locate=locate))

    steps, xors = ({chunk: encode(chunk) for chunk in new.chunks} for encode in (encode_steps, encode_xor))
    frames = memoryview(framed(base, new, STEPS, threads))
    reset = on_chunks(lambda chunk: np.copyto(scratch[chunk], base[chunk]))
    rows = {
        "encode": (on_chunks(encode_steps), on_chunks(encode_xor)),
        "decode + apply": (on_chunks(apply_steps), on_chunks(apply_xor)),
        "encode + checksum": (lambda: drain(encode_frames(base, new, STEPS, threads)), summed(encode_xor, new)),
        "decode + apply + checksum": (apply_all(locate=False), summed(apply_xor, scratch)),
    }
    listing = apply_all(locate=True)
    for job in (*rows["decode + apply"], listing):
        reset()
        job()
        assert scratch.checksum() == new.checksum()
    seconds = best_seconds([reset, listing, *(job for pair in rows.values() for job in pair)], reset, rounds)
    table(
        [f"Speed, {threads} thread(s)", "steps, ms", "XOR + zstd 1, ms", "Speed-up", "steps, in memory copies"],
        [
            [
                name,
                f"{seconds[ours] * 1e3:.1f}",
                f"{seconds[theirs] * 1e3:.1f}",
                f"{seconds[theirs] / seconds[ours]:.2f}",
                f"{seconds[ours] / seconds[reset]:.1f}",
            ]
            for name, (ours, theirs) in rows.items()
        ],
    )
    print(f"a memory copy of the weights: {seconds[reset] * 1e3:.1f} ms")
    print(f"decode + apply + checksum, also listing the changed positions: {seconds[listing] * 1e3:.1f} ms")
    for name, (ours, theirs) in rows.items():
        target(f"{name}: time / XOR + zstd 1", seconds[ours] / seconds[theirs], at_most=1)


def measure_scale(folders: tuple[Path, Path], copies: int, threads: int, rounds: int) -> list[str]:
    base, new = (load(folder, copies) for folder in folders)
    forth, back = memoryview(framed(base, new, STEPS, threads)), memoryview(framed(new, base, STEPS, threads))

    def apply(frames: memoryview) -> None:
        drain(apply_frames(parse_frames(frames, "delta"), base, "delta", threads, locate=False))

    def encode() -> None:
        drain(encode_frames(base, new, STEPS, threads))

    encode_s, apply_s = [], []
    before_mb = forget_peak_memory()
    for _ in range(rounds):
        encode_s.append(timed(encode))
        apply_s.append(timed(lambda: apply(forth)))
        apply(back)
    extra_mb = memory_mb(os.getpid(), "VmHWM") - before_mb
    return [f"{new.size / 1e6:,.0f}", f"{min(encode_s) * 1e3:.0f}", f"{min(apply_s) * 1e3:.0f}", f"{extra_mb:.1f}"]


def best_seconds(jobs: list[Job], prepare: Job, rounds: int) -> dict[Job, float]:
    """Jobs take turns, so that a noisy moment does not fall on one alone."""
    best = dict.fromkeys(jobs, float("inf"))
    for _ in range(rounds):
        for job in jobs:
            prepare()
            best[job] = min(best[job], timed(job))
    return best


def timed(job: Job) -> float:
    started = time.perf_counter()
    job()
    return time.perf_counter() - started


def drain(results: Iterable[object]) -> None:
    deque(results, maxlen=0)


def forget_peak_memory() -> float:
    """Gives back what earlier work left allocated, so that the codec's workspaces count as extra. Returns MB in use."""
    from swe_events.weights.steps import release_workspaces

    release_workspaces()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return memory_mb(os.getpid(), "VmRSS")


def table(header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print()
    for name, *cells in (header, *rows):
        print(name.ljust(widths[0]), *(cell.rjust(n + 2) for cell, n in zip(cells, widths[1:], strict=True)))
    print(flush=True)


def target(name: str, value: float, at_most: float) -> None:
    print(f"{'met   ' if value <= at_most else 'MISSED'} {name} = {value:.4f}, target at most {at_most:g}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="by default, all cores")
    parser.add_argument("--rounds", type=int, default=15, help="each time is the best of this many")
    parser.add_argument("--no-scale", action="store_true", help=f"skip the model {SCALE} times the size (6 GB)")
    options = parser.parse_args()
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    print(f"{cpu[0]}, load average {os.getloadavg()[0]:.1f}, zstd {'.'.join(map(str, zstandard.ZSTD_VERSION))}")
    for learning_rate in LEARNING_RATES:
        folders = consecutive_versions(learning_rate)
        print(f"\n== learning rate {learning_rate:g}: ", end="")
        base, new = map(load, folders)
        report_sizes(base, new, options.threads)
        report_speed(base, new, options.threads, options.rounds)
        if not options.no_scale:
            table(
                ["Weights, MB", "encode + checksum, ms", "decode + apply + checksum, ms", "Extra memory, MB"],
                [measure_scale(folders, copies, options.threads, 1 + options.rounds // 3) for copies in (1, SCALE)],
            )


if __name__ == "__main__":
    main()
