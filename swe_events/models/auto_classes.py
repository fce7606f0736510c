"""Loading a folder's config and tokenizer with the auto classes of `transformers`. Imports no torch.

Remote code is the Python files that a model's authors ship in its folder. It runs only if the user trusts it.
`transformers` is always told whether they do, as it would otherwise ask on the terminal.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from swe_events.errors import RunError, one_line
from swe_events.models.hub import read_config, read_json

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
"""Model types that `transformers` knows only by another name."""
_FIX = "read that, and set model.trust_remote_code = true"


def check_trust(folder: Path, *, trust_remote_code: bool) -> None:
    """Raise `RunError` if the model or its tokenizer needs remote code that is not trusted."""
    _model_runs_remote_code(folder, trust_remote_code)
    _tokenizer_runs_remote_code(folder, trust_remote_code)


def load_model_config(folder: Path, *, trust_remote_code: bool = False) -> "PreTrainedConfig":
    """The folder's config, with the defaults of its class. The class is that of `transformers` if it has one."""
    from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig  # Imported here because it takes seconds.

    model_type = read_config(folder).get("model_type")
    if model_type in _SAME_ARCHITECTURE and model_type not in CONFIG_MAPPING:
        values, _ = PreTrainedConfig.get_config_dict(folder)
        return AutoConfig.for_model(**values | {"model_type": _SAME_ARCHITECTURE[model_type]})
    is_remote = _model_runs_remote_code(folder, trust_remote_code)
    config: PreTrainedConfig = AutoConfig.from_pretrained(folder, trust_remote_code=is_remote)
    return config


def load_tokenizer(folder: Path, *, trust_remote_code: bool = False) -> Any:
    """The folder's Hugging Face tokenizer."""
    from transformers import AutoTokenizer

    is_remote = _tokenizer_runs_remote_code(folder, trust_remote_code)
    try:
        # Given no config, a trusted tokenizer would also run the remote code of a model that does not need it.
        config = load_model_config(folder, trust_remote_code=True) if is_remote else None
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=is_remote)
    except Exception as error:
        hint = f"; if it needs the code that comes with it, {_FIX}" if _tokenizer_code(folder) and not is_remote else ""
        raise RunError(f"cannot load a tokenizer from {folder} ({one_line(error, 160)}){hint}") from error


def _model_runs_remote_code(folder: Path, trusted: bool) -> bool:
    """Whether `transformers` lacks the model, and the folder has its code. Raises if that is not trusted."""
    written = read_config(folder)
    if "AutoConfig" not in (written.get("auto_map") or {}):
        return False
    from transformers import CONFIG_MAPPING

    is_needed = written.get("model_type") not in {*CONFIG_MAPPING, *_SAME_ARCHITECTURE}
    if is_needed and not trusted:
        raise RunError(f"the model in {folder} needs the Python code that comes with it; {_FIX}")
    return is_needed


def _tokenizer_runs_remote_code(folder: Path, trusted: bool) -> bool:
    """Whether the folder has trusted code for its tokenizer. Raises if the tokenizer needs code that is not trusted."""
    class_name = _tokenizer_code(folder)
    if not class_name or trusted:
        return bool(class_name)
    from transformers.models.auto.tokenization_auto import tokenizer_class_from_name

    # With only a vocabulary, `transformers` would guess at the tokenizer's rules, and could split text differently.
    if not (folder / "tokenizer.json").exists() and not tokenizer_class_from_name(class_name):
        raise RunError(f"the tokenizer in {folder} needs the Python code that comes with it; {_FIX}")
    return False


def _tokenizer_code(folder: Path) -> str | None:
    """The name of the tokenizer's class, if the folder has remote code for it."""
    path = folder / "tokenizer_config.json"
    written = read_json(path) if path.exists() else {}
    auto_map = written.get("auto_map") or {}
    classes = auto_map if isinstance(auto_map, list) else auto_map.get("AutoTokenizer") or []
    return next((str(name).rpartition(".")[2] for name in classes if name), None)
