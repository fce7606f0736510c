"""A tiny chat model that is built, not trained: it strings given phrases together, whatever it was asked.

Its layers are random, so the odds of each phrase depend on the whole context, as a test of log-probs needs.
"""

import itertools
import json

import torch
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from swe_events.models.experts import expert_shape
from swe_events.trainer.episode import ModelLimits
from tests.tiny import MIXTURES, SIZES

START, END = "assistant\n", "<|im_end|>"
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
THEN = "Then:"
CHATML_WITH_THEN = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.role == 'assistant' and '</tool_response>' in loop.previtem.content[-20:] %}Then:{% endif %}"
    "{{ message.content }}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if '</tool_response>' in messages[-1].content[-20:] %}Then:{% endif %}{% endif %}"
)


def byte_tokenizer(phrases=()):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    pieces.pre_tokenizer, pieces.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    pieces.add_special_tokens(["<|im_start|>", END])
    pieces.add_tokens(list(phrases))
    return PreTrainedTokenizerFast(tokenizer_object=pieces, eos_token=END, chat_template=CHATML)


def bash_call(command):
    """As three phrases."""
    return ['<tool_call>\n{"name": "bash", "arguments": {"command":', f" {json.dumps(command)}", "}}\n</tool_call>"]


def tool_call(name, **arguments):
    """As one phrase."""
    return [f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"]


def limits_of(learner):
    config, routed = learner.policy.model.config, learner.policy.routers.layers
    return ModelLimits(config.vocab_size, config.max_position_embeddings, expert_shape(config.to_dict()), routed)


def make_talker(folder, replies, family="llama", context=8192, after_tools=None, skims=False):
    """Each reply is a list of phrases. A phrase is followed by any that follows it in some reply.

    `after_tools` is the one reply to a tool's result. If it `skims`, it gets only the ends of a long message.
    """
    torch.manual_seed(0)
    steps = {pair for reply in replies for pair in itertools.pairwise([START, *reply, END])}
    steps |= set(itertools.pairwise([THEN, *after_tools, END]) if after_tools else ())
    tokenizer = byte_tokenizer(sorted({phrase for phrase, _ in steps}))
    if after_tools:
        tokenizer.chat_template = CHATML_WITH_THEN
    if skims:
        tokenizer.backend_tokenizer.normalizer = normalizers.Replace(
            Regex(r"(?<=[\s\S]{200})[\s\S]+(?=[\s\S]{200})"), ""
        )
    shape = SIZES | {"hidden_size": 128, "num_hidden_layers": 2, "eos_token_id": tokenizer.eos_token_id}
    shape |= MIXTURES[family] | {"num_experts_per_tok": 2} if family in MIXTURES else {}
    shape |= {"vocab_size": len(tokenizer), "max_position_embeddings": context, "tie_word_embeddings": False}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, initializer_range=0.05, **shape))
    embeddings, head = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    embeddings.normal_(std=2)
    head.normal_(std=0.02)
    for before, after in (map(tokenizer.convert_tokens_to_ids, step) for step in sorted(steps)):
        head[after] += 0.08 * embeddings[before]
    model.to(torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
