"""Finding a model's files, in a folder or on the Hugging Face hub. Imports no torch.

The weights are the files that `from_pretrained` would read. The companion files are those of the config, the tokenizer
and the processors, with any remote code: Python files that the model's authors ship beside them.
"""

import json
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import huggingface_hub

from swe_events.errors import RunError, one_line
from swe_events.models.context import text_config
from swe_events.models.experts import expert_shape
from swe_events.weights.tensor_file import WEIGHTS_FILE

DEQUANTISED_METHODS = ("fp8", "mxfp8", "mxfp4", "compressed-tensors")
"""The values of `quant_method` whose checkpoints are dequantised as they load."""

_INDEX_FILE = "model.safetensors.index.json"
_TEMPLATES = "additional_chat_templates/*.jinja"
_DATA_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*.tokenizer"]
_COMPANIONS = [
    *("config*", "generation_config*", "*processor_config.json", "chat_*", "special_*", "added_*"),
    *("*tokenizer*", "*vocab*", "merges*", "tekken*", "dict.txt", "emoji.json", "normalizer.json", "byte_maps.json"),
    *("*.model", "*.tiktoken", "*.spm", "*.codes"),
]
"""Which of the `_DATA_FILES` are companion files. The others could be anything that a user keeps in the folder."""
_FILE_NAME = re.compile(r"\w[\w.-]*")
"""What a manifest allows as the name of a file."""
_RELATIVE_IMPORT = re.compile(r"^\s*from\s+\.(?:\s+import\s+([\w, ]+)|(\w+))", re.MULTILINE)


def check_model(name: str) -> Path:
    """Raise `RunError` if the model is missing or cannot be trained. Fetches no weights; returns its folder."""
    folder = config_folder(name)
    if Path(name).is_dir():
        weight_files(folder)
    return folder


def config_folder(name: str) -> Path:
    """A folder with the model's config.json. Raises `RunError` if that is missing, or of a model that is refused."""
    if Path(name).is_dir():
        folder = Path(name)
        if not (folder / "config.json").exists():
            raise RunError(f"{name} lacks config.json; give a Hugging Face model folder")
    else:
        try:
            folder = Path(huggingface_hub.hf_hub_download(name, "config.json", etag_timeout=10)).parent
            if "auto_map" in read_json(folder / "config.json"):  # Fetch enough to tell if its remote code is needed.
                _download(name, ["*.py", "tokenizer.json", "tokenizer_config.json"], folder.name)
        except Exception as error:
            raise RunError(
                f"cannot find the model {name} as a folder or on the Hugging Face hub ({type(error).__name__}); "
                "check the name, and set HF_TOKEN for a gated model"
            ) from error
    config = read_config(folder)
    expert_shape(config)  # Raises for an unsupported mixture of experts.
    check_quantization(config.get("quantization_config"), name)
    return folder


def check_quantization(quantization: dict[str, Any] | None, source: object) -> None:
    """Raise `RunError` unless a checkpoint with this `quantization_config` can be dequantised."""
    if not quantization:
        return
    method = quantization.get("quant_method", "an unnamed method")
    if method in DEQUANTISED_METHODS and quantization.get("transform_config"):
        method = f"{method} after a rotation (transform_config)"
    if method not in DEQUANTISED_METHODS:
        raise RunError(
            f"{source} is quantised with {method}, which cannot be dequantised; choose its bf16 original, or a "
            f"checkpoint in one of {', '.join(DEQUANTISED_METHODS)}"
        )


def read_config(folder: Path) -> dict[str, Any]:
    """The contents of a model folder's config.json.

    For a multimodal wrapper, the text model's keys are also at the top level, where only `model_type` and
    `architectures` stay the wrapper's.
    """
    config = read_json(folder / "config.json")
    text = {key: value for key, value in text_config(config).items() if value is not None}
    return config | text | {key: config[key] for key in ("model_type", "architectures") if key in config}


def read_json(path: Path) -> dict[str, Any]:
    """The contents of one of a model's JSON files."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (ValueError, TypeError) as error:
        raise RunError(f"{path} is not a valid model config ({one_line(error)})") from error


def fetch_model(name: str) -> Path:
    """Check the model and return its folder, downloading it from the hub if `name` is not a folder."""
    folder = check_model(name)
    if Path(name).is_dir():
        return folder
    revision = folder.name  # The hub's cache names a folder for its commit.
    try:
        _download(name, [*_DATA_FILES, "*.py", _named_weights(folder) or WEIGHTS_FILE], revision)
        shards = [path.relative_to(folder).as_posix() for path in _listed_weight_files(folder)]
        huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=[*shards, _TEMPLATES])
    except Exception as error:
        raise RunError(f"cannot download the model {name} ({one_line(error)}); try again") from error
    return folder


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that `from_pretrained` reads from a folder, in its order. Raises if any is missing."""
    paths = _listed_weight_files(folder)
    for path in paths:
        if not path.is_file():
            raise RunError(f"{folder} lacks {path.name}, which its index lists; download the model again")
    return paths


def companion_files(
    folder: Path, dtype: str, quantization: dict[str, Any] | None = None, *, untie: bool = False
) -> dict[str, bytes]:
    """The folder's companion files, by name, with config.json set to this dtype and `quantization_config`.

    With `untie`, the config also says that the output head does not share the embeddings' weights.
    """
    config = read_json(folder / "config.json")
    config.pop("transformers_weights", None)
    for section in filter(None, (config, config.get("text_config"))):
        section.pop("torch_dtype", None)
        section.pop("quantization_config", None)
        section["dtype"] = dtype
        if untie:
            section["tie_word_embeddings"] = False
    if quantization:
        config["quantization_config"] = quantization
    files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in _companion_paths(folder)}
    return files | {"config.json": json.dumps(config, indent=2).encode()}


def _download(name: str, patterns: list[str], revision: str) -> None:
    """Download the files at the top of a hub repository that match a pattern."""
    huggingface_hub.snapshot_download(
        name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*", "adapter_*", "consolidated*"]
    )


def _named_weights(folder: Path) -> str | None:
    """The weights file or index that config.json names, if it names one."""
    path = folder / "config.json"
    return read_json(path).get("transformers_weights") if path.exists() else None


def _listed_weight_files(folder: Path) -> list[Path]:
    named = _named_weights(folder)
    choices = [named] if named else [WEIGHTS_FILE, _INDEX_FILE]
    chosen = next((name for name in choices if (folder / name).is_file()), None)
    if chosen is None:
        raise RunError(f"{folder} lacks {' or '.join(choices)}; give a Hugging Face model folder")
    names = [chosen]
    if chosen.endswith(".index.json"):
        names = sorted(set(read_json(folder / chosen).get("weight_map", {}).values()))
    if not names or any(Path(name).is_absolute() or ".." in Path(name).parts for name in [chosen, *names]):
        raise RunError(f"{folder / chosen} must name weight files inside the model's folder; download the model again")
    return [folder / name for name in names]


def _companion_paths(folder: Path) -> list[Path]:
    data = {path for pattern in _DATA_FILES for path in folder.glob(pattern) if _FILE_NAME.fullmatch(path.name)}
    known = {path for path in data if any(fnmatchcase(path.name, pattern) for pattern in _COMPANIONS)}
    code = _remote_code(folder, [path for path in known if path.name.endswith("config.json")])
    # Remote code may read files of any name.
    sources = b"".join(path.read_bytes() for path in code)
    named_by_code = {path for path in data if path.name.encode() in sources and ".safetensors" not in path.name}
    templates = {path for path in folder.glob(_TEMPLATES) if _FILE_NAME.fullmatch(path.name)}
    return sorted(path for path in known | code | named_by_code | templates if path.is_file())


def _remote_code(folder: Path, configs: list[Path]) -> set[Path]:
    """The Python files that the configs' `auto_map` entries name, and those that they import."""
    modules = [module for config in configs for module in _auto_map_modules(read_json(config))]
    found = set()
    while modules:
        path = folder / f"{modules.pop().strip()}.py"
        if path not in found and path.parent == folder and path.is_file():
            found.add(path)
            for listed, single in _RELATIVE_IMPORT.findall(path.read_text(errors="replace")):
                modules += (listed or single).split(",")
    return found


def _auto_map_modules(config: dict[str, Any]) -> Iterator[str]:
    """The modules of the classes in `auto_map`, each written as `module.Class` or `repository--module.Class`."""
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        yield from re.findall(r'(\w+)\.\w+"', json.dumps(section.get("auto_map")))
