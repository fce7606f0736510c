"""Finding a model's files, in a folder or on the Hugging Face hub. Imports no torch."""

import json
from pathlib import Path

import huggingface_hub

from swe_events.errors import RunError, one_line

_PATTERNS = ["*.json", "*.safetensors", "*.txt", "*.jinja", "*.model"]
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")


def check_model(name: str) -> None:
    """Refuse a model that is missing or cannot be trained, fetching no more than its config."""
    if Path(name).is_dir():
        config_path = Path(name, "config.json")
        if not config_path.exists() or not any(Path(name).glob("*.safetensors")):
            raise RunError(f"{name} lacks config.json or *.safetensors; give a Hugging Face model folder")
    else:
        try:
            config_path = Path(huggingface_hub.hf_hub_download(name, "config.json", etag_timeout=10))
        except Exception as error:
            raise RunError(
                f"cannot find the model {name} as a folder or on the Hugging Face hub ({type(error).__name__}); "
                "check the name, and set HF_TOKEN for a gated model"
            ) from error
    try:
        config = dict(json.loads(config_path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise RunError(f"{config_path} is not a valid model config ({one_line(error)})") from error
    if any(config.get(key) for key in _EXPERT_COUNTS):
        raise RunError(
            f"{name} is a mixture of experts ({config.get('model_type')}), whose routing cannot be replayed yet; "
            "choose a dense model"
        )


def fetch_model(name: str) -> Path:
    check_model(name)
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=_PATTERNS, ignore_patterns="*/*"))
    except Exception as error:
        raise RunError(f"cannot download the model {name} ({one_line(error)}); try again") from error


def companion_files(folder: Path, dtype: str) -> dict[str, bytes]:
    """The config and tokenizer that go with published weights of this dtype."""
    paths = [path for pattern in _PATTERNS if "safetensors" not in pattern for path in folder.glob(pattern)]
    wanted = ("config", "generation_config", "tokenizer", "vocab", "merges", "special_", "added_", "chat_", "spiece")
    files = {path.name: path.read_bytes() for path in paths if path.name.startswith(wanted)}
    config = json.loads(files["config.json"].decode("utf-8-sig"))
    config.pop("torch_dtype", None)
    return files | {"config.json": json.dumps(config | {"dtype": dtype}, indent=2).encode()}
