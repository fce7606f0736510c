"""Inference engines: one client for SGLang's HTTP routes, and a local engine that serves them."""
