"""Checking an accelerator against the CPU, with no network, broker or download."""
