"""Weights as bytes: checksums, codecs, manifests and the chain of versions. Needs neither Kafka nor torch."""
