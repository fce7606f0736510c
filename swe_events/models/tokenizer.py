"""The tokenizer and chat template. All conversion between text and token ids goes through here."""

import inspect
import json
import os
import sys
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from swe_events.errors import RunError, one_line
from swe_events.events.task import Task
from swe_events.models.auto_classes import load_model_config, load_tokenizer
from swe_events.models.context import context_length, text_config
from swe_events.models.end_tokens import template_ends
from swe_events.models.hub import read_config
from swe_events.models.template_source import chat_templates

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
        self.response_template: dict[str, Any] | None = getattr(self._tokenizer, "response_template", None)
        """The declaration of the replies' syntax for transformers' parser, if the model ships one."""
        self._templates = chat_templates(self._tokenizer.chat_template, folder)
        self._tokenizer.chat_template = self._templates or _PLAIN_TEMPLATE
        self._configured_ends = _configured_ends(folder, config)

    @cached_property
    def end_tokens(self) -> dict[int, str]:
        """The tokens that end a reply, with their text: the generation config's, the tokenizer's and the template's."""
        stated = [*self._configured_ends, self._tokenizer.eos_token_id]
        possible = [token for token in stated if token is not None and 0 <= token < self.vocab_size]
        ends = {token: self.decode([token], keep_special=True) for token in possible}
        if self._templates:
            added = {token.content: index for index, token in self._tokenizer.added_tokens_decoder.items()}
            render = partial(self.render_chat, add_generation_prompt=False)
            ends |= {added[text]: text for text in sorted(template_ends(render, added, ends.values()))}
        return ends

    @property
    def chat_template(self) -> str:
        """The source of all the model's chat templates."""
        return "\n".join(self._templates.values()) or _PLAIN_TEMPLATE

    @cached_property
    def reserved_options(self) -> set[str]:
        """The names that mean something else to `render_chat` than a variable for the template."""
        from transformers import PreTrainedTokenizerBase

        parameters = inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters.keys() - {"documents"}
        return {*parameters, *self._tokenizer.special_tokens_map, "messages", "conversations"}

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(self._tokenizer.get_vocab())

    def special_texts(self) -> list[str]:
        """The text of every special token and end token."""
        added = self._tokenizer.added_tokens_decoder.values()
        return [*(token.content for token in added if token.special), *self.end_tokens.values()]

    def render_chat(self, messages: list[dict[str, Any]], tools: list[Any] | None = None, **options: Any) -> str:
        """Apply the chat template. By default the text ends with the prompt for the assistant's next turn."""
        options = {"add_generation_prompt": True, **options, "tokenize": False}
        if self._wants_parts:
            messages = [_with_parts(message) for message in messages]
        try:
            return str(self._tokenizer.apply_chat_template(messages, tools, **options))
        except TypeError:  # Hermes 3's template loops over the tools even if there are none.
            return str(self._tokenizer.apply_chat_template(messages, tools or [], **options))

    @cached_property
    def _wants_parts(self) -> bool:
        """Whether the template writes a message's text only if it comes as a list of parts, as some processors' do."""

        def is_written(message: dict[str, Any]) -> bool:
            try:
                return "probe question" in self._tokenizer.apply_chat_template([message], tokenize=False)
            except Exception:  # A chat template may raise anything.
                return False

        probe = {"role": "user", "content": "probe question"}
        return not is_written(probe) and is_written(_with_parts(probe))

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

    def reply_text(self, prompt: list[int], sampled: list[int]) -> tuple[str, str]:
        """A reply's text with its special tokens, and apart from it the text of its end token, or "" if it has none."""
        end = self.end_tokens.get(sampled[-1], "")
        return self.continuation(prompt, sampled[:-1] if end else sampled, keep_special=True), end

    def prompt_ids(self, task: Task) -> list[int]:
        """A task's prompt as token ids: the code to continue, or else its messages, using any chat template."""
        prefix = task.code_prefix()
        if prefix is not None:
            return self.encode(prefix)
        messages = [message.model_dump() for message in task.messages()]
        if not self._templates:
            return self.encode("\n\n".join(message["content"] for message in messages) + "\n")
        return self.encode(self.render_chat(messages), add_special_tokens=False)


def _with_parts(message: dict[str, Any]) -> dict[str, Any]:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def _configured_ends(folder: Path, config: dict[str, Any]) -> list[int]:
    """The end tokens in generation_config.json, or in config.json if that names none."""
    path = folder / "generation_config.json"
    for source in (json.loads(path.read_bytes()) if path.exists() else {}, config, text_config(config)):
        ends = source.get("eos_token_id")
        if ends is not None:
            return ends if isinstance(ends, list) else [ends]
    return []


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
