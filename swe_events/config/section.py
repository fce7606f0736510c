"""The base class of the config's sections, and the validated types that their keys share."""

import re
from typing import Annotated, Literal
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field


def _written_as(pattern: str, example: str) -> AfterValidator:
    """A validator that requires a string to match `pattern`, and shows `example` if it does not."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"write it as {example}")
        return text

    return AfterValidator(check)


def _join_servers(given: object) -> str:
    servers = ",".join(map(str, given)) if isinstance(given, list) else str(given)
    return servers.replace(" ", "")


def _checked_url(url: str) -> str:
    if "@" in url:
        raise ValueError("leave the user and password out of the address, which is saved and logged")
    urlsplit(url).port  # noqa: B018  Reading it raises ValueError for an invalid port.
    return url.rstrip("/")


Url = Annotated[str, _written_as(r"https?://[^\s/]+/?", "http://host:port"), AfterValidator(_checked_url)]
DiscoveryUrl = Annotated[
    str,
    _written_as(r"(dns\+)?https?://[^\s/]+/?", "http://host:port or dns+http://name:port"),
    AfterValidator(_checked_url),
]
"""One server's address, or `dns+http://name:port` for every address that the name resolves to."""
Name = Annotated[str, _written_as(r"[A-Za-z0-9][A-Za-z0-9_-]{0,99}", "up to 100 letters, digits, - and _")]
Servers = Annotated[str, BeforeValidator(_join_servers), _written_as(r"([^,/]+:\d{1,5},?)+", "host:port,host:port")]
Function = Annotated[str, _written_as(r"[\w.]+:\w+", "module:function")]
LossName = Annotated[str, _written_as(r"([\w.]+:)?\w+", "a loss's name or module:function")]
Device = Annotated[str, _written_as(r"auto|cpu|cuda(:\d+)?", "auto, cpu, cuda or cuda:N")]
Lowered = BeforeValidator(lambda given: str(given).lower())
Identifier = BeforeValidator(lambda given: re.sub(r"[-. ]+", "_", str(given).lower()))
"""Reads a published name such as `Dr. GRPO` as `dr_grpo`."""
Slot = Annotated[int, Field(ge=0, strict=True)] | Literal["cpu"]
"""A device for one process: a GPU's number, or the CPU."""


class Section(BaseModel):
    """A table of the config. It is immutable, refuses unknown keys, and takes descriptions from its docstrings."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )
