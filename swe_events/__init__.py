"""Asynchronous reinforcement learning for coding agents, over Kafka."""
