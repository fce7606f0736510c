"""Loading a folder's config and tokenizer with the auto classes of `transformers`. Imports no torch.

Remote code is the Python files that a model's authors ship in its folder. It runs only if the user trusts it.
`transformers` is always told whether they do, as it would otherwise ask on the terminal.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from swe_events.errors import RunError, one_line
from swe_events.models.hub import read_config

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
"""Model types that `transformers` knows only by another name."""


def load_model_config(folder: Path, *, trust_remote_code: bool = False) -> "PreTrainedConfig":
    """The folder's config, with the defaults of its class. The class is that of `transformers` if it has one."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig  # Imported here because it takes seconds.

    written = read_config(folder)
    model_type = written.get("model_type")
    if model_type not in CONFIG_MAPPING and model_type in _SAME_ARCHITECTURE:
        values, _ = PreTrainedConfig.get_config_dict(folder)
        return AutoConfig.for_model(**values | {"model_type": _SAME_ARCHITECTURE[model_type]})
    is_remote = model_type not in CONFIG_MAPPING and "AutoConfig" in written.get("auto_map", {})
    if is_remote and not trust_remote_code:
        raise _needs_trust(f"the model in {folder}")
    config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=is_remote)
    return config


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Any:
    """The folder's Hugging Face tokenizer."""
    from transformers import AutoTokenizer
    from transformers.models.auto.tokenization_auto import get_tokenizer_config, tokenizer_class_from_name

    try:
        written = get_tokenizer_config(folder)
        auto_map = written.get("auto_map") or {}
        has_code = isinstance(auto_map, list) or "AutoTokenizer" in auto_map
        # Without its code, `transformers` would guess at the tokenizer's rules, and could split text differently.
        if has_code and not trust_remote_code and not tokenizer_class_from_name(written.get("tokenizer_class") or ""):
            raise _needs_trust(f"the tokenizer in {folder}")
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=has_code and trust_remote_code)
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"cannot load a tokenizer from {folder} ({one_line(error)})") from error


def _needs_trust(what: str) -> RunError:
    return RunError(
        f"{what} needs the Python code that comes with it; read that, and set model.trust_remote_code = true"
    )
