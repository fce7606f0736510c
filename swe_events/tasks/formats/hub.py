"""Read the rows of a Hugging Face data set, named as `owner/name` or `owner/name:subset`."""

from collections.abc import Iterator
from typing import Any

import orjson

from swe_events.errors import RunError, one_line

_HELD_OUT_SPLITS = ("test", "validation", "dev")


def dataset_rows(name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's location and fields.

    Beside a `train` split, the first of `_HELD_OUT_SPLITS` is held out. Without one, that split is the whole task set.
    """
    import datasets  # Imported here because it takes a second.

    path, _, subset = name.partition(":")
    try:
        splits = datasets.load_dataset(path, subset or None)
    except Exception as error:  # The library raises many unrelated types.
        raise RunError(
            f"{name} is no file, and cannot be loaded as a Hugging Face data set ({one_line(error)}); "
            "check the path, or name a subset as owner/name:subset"
        ) from error
    held_out = [split for split in _HELD_OUT_SPLITS if split in splits][:1]
    chosen = ["train", *held_out] if "train" in splits else held_out or list(splits)
    for split in chosen:
        marks = {"split": "train" if split == "train" else "held_out"} if "train" in splits and held_out else {}
        for number, fields in enumerate(splits[split], 1):
            # Round-trip through JSON, so that dates and the like become text, as in the other formats.
            yield f"{name} {split} row {number}", orjson.loads(orjson.dumps(fields, default=str)) | marks
