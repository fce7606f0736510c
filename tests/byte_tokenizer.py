"""A tokenizer with one token for each byte, which takes milliseconds to build around any chat template."""

import json

from tokenizers import Tokenizer, decoders, models, pre_tokenizers


def write_byte_tokenizer(folder, template=None, eos="</s>", special=(), words=(), **options):
    """Write the tokenizer's files and a bare config.json.

    Each of `words` is one more token, and `options` go into tokenizer_config.json.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    pieces = Tokenizer(models.BPE({byte: token for token, byte in enumerate(alphabet)}, []))
    pieces.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces.decoder = decoders.ByteLevel()
    pieces.add_special_tokens(["<s>", eos, *special])
    pieces.add_tokens(list(words))
    pieces.save(str(folder / "tokenizer.json"))
    options |= {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": eos}
    (folder / "tokenizer_config.json").write_text(json.dumps(options | {"chat_template": template}))
    config = {"vocab_size": pieces.get_vocab_size(), "max_position_embeddings": 65536}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
