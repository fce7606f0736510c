"""The tokenizer and chat template. All conversion between text and token ids goes through here."""

import json
import os
import sys
from functools import cached_property
from pathlib import Path
from typing import Any

from swe_events.errors import RunError, one_line
from swe_events.events.task import Task
from swe_events.models.auto_classes import load_model_config, load_tokenizer
from swe_events.models.context import context_length, text_config
from swe_events.models.hub import read_config

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}:\n{{ message.content }}{{ eos_token }}\n{% endfor %}assistant:\n\n"
)
"""The chat template for a model that has none."""


def import_tokenizers_without_torch() -> None:
    """Import `transformers` with torch hidden from it, which saves seconds and hundreds of megabytes.

    The process can then never load a model with `transformers`. Does nothing if torch is already imported.
    """
    if "torch" not in sys.modules:
        os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            from transformers import AutoTokenizer  # noqa: F401
        finally:
            del sys.modules["torch"]


class Tokenizer:
    """A model folder's Hugging Face tokenizer, with the model's vocabulary size, context length and end tokens."""

    def __init__(self, folder: Path, *, trust_remote_code: bool = False) -> None:
        self._tokenizer = load_tokenizer(folder, trust_remote_code=trust_remote_code)
        config = _config_with_defaults(folder)
        self.vocab_size: int = text_config(config)["vocab_size"]
        self.context_length = context_length(config)
        generation_path = folder / "generation_config.json"
        generation_config = json.loads(generation_path.read_bytes()) if generation_path.exists() else config
        self._eos_ids = generation_config.get("eos_token_id")

    @cached_property
    def end_tokens(self) -> dict[int, str]:
        """The tokens that end a reply, with their text."""
        configured = self._eos_ids if isinstance(self._eos_ids, list) else [self._eos_ids]
        ends = [*configured, self._tokenizer.eos_token_id]
        return {token: self.decode([token], keep_special=True) for token in ends if token is not None}

    @property
    def chat_template(self) -> str:
        return str(self._tokenizer.chat_template or _PLAIN_TEMPLATE)

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def special_texts(self) -> list[str]:
        """The text of every special token and end token."""
        added = self._tokenizer.added_tokens_decoder.values()
        return [*(token.content for token in added if token.special), *self.end_tokens.values()]

    def render_chat(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
        """Apply the chat template, ending with the prompt for the assistant's next turn."""
        options |= {"tokenize": False, "add_generation_prompt": True}
        template = None if self._tokenizer.chat_template else _PLAIN_TEMPLATE
        return str(self._tokenizer.apply_chat_template(messages, tools, chat_template=template, **options))

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))

    def decode(self, ids: list[int], *, keep_special: bool = False) -> str:
        skip = not keep_special
        return str(self._tokenizer.decode(ids, skip_special_tokens=skip, clean_up_tokenization_spaces=False))

    def continuation(self, prompt: list[int], sampled: list[int], *, keep_special: bool = False) -> str:
        """The text that `sampled` adds to the prompt.

        `sampled` is decoded together with the prompt's last tokens, as some tokenizers drop a leading space otherwise.
        """
        context = self.decode(prompt[-4:], keep_special=keep_special)
        text = self.decode(prompt[-4:] + sampled, keep_special=keep_special)
        return text[len(context) :] if text.startswith(context) else self.decode(sampled, keep_special=keep_special)

    def prompt_ids(self, task: Task) -> list[int]:
        """A task's prompt as token ids: the code to continue, or else its messages, using any chat template."""
        prefix = task.code_prefix()
        if prefix is not None:
            return self.encode(prefix)
        messages = [message.model_dump() for message in task.messages()]
        if not self._tokenizer.chat_template:
            return self.encode("\n\n".join(message["content"] for message in messages) + "\n")
        return self.encode(self.render_chat(messages), add_special_tokens=False)


def _config_with_defaults(folder: Path) -> dict[str, Any]:
    """The folder's config, with the defaults of its model type. Gemma 3's files, for one, leave out the context."""
    from transformers import CONFIG_MAPPING

    config = read_config(folder)
    if config.get("model_type") not in CONFIG_MAPPING:
        return config
    try:
        return dict(load_model_config(folder).to_dict())
    except Exception as error:  # Each config class has checks of its own.
        raise RunError(f"{folder / 'config.json'} is not a valid model config ({one_line(error)})") from error
