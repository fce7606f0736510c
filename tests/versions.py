"""A chain of versions of the tiny model, made without training."""

import numpy as np

from swe_events.models.hub import companion_files
from swe_events.weights.publishing import Publisher
from swe_events.weights.tensor_file import map_tensors
from swe_events.weights.tensors import Weights


class Versions:
    def __init__(self, store, model, run_id="run", unused=(), **options):
        self.publisher = Publisher(store, run_id, **options)
        self.weights = [Weights(map_tensors(model / "model.safetensors"))]
        self.manifests = [self.publisher.publish_first(self.weights[0], companion_files(model, "bfloat16"), unused)]

    def changed(self, seed, share=0.05, flip=1):
        rng, last = np.random.default_rng(seed), self.weights[-1]
        bits = {spec: last.bits[spec.name] for spec in last.specs}
        return Weights(
            {spec: np.where(rng.random(len(each)) < share, each ^ flip, each) for spec, each in bits.items()}
        )

    def publish(self, count=1, share=0.05, flip=1):
        for _ in range(count):
            new = self.changed(len(self.weights), share, flip)
            self.manifests.append(
                self.publisher.publish_next(self.manifests[-1], self.weights[-1], new, len(self.weights))
            )
            self.weights.append(new)
        return self.manifests[-1]


def same_bits(first, second):
    return first.specs == second.specs and all(
        np.array_equal(first.bits[name], second.bits[name]) for name in first.bits
    )
