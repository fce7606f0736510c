"""The local engine: a `transformers` model behind SGLang's HTTP routes."""
