"""JSON objects in the store. Each carries the version of its format."""

from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from swe_events.errors import RunError, first_problem
from swe_events.store.interface import MissingObject, Store

MAX_DOCUMENT_BYTES = 256 << 20


class Document(BaseModel):
    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    schema_version: Literal[1] = 1

    def to_bytes(self) -> bytes:
        return self.model_dump_json().encode()


D = TypeVar("D", bound=Document)


def read_document(store: Store, key: str, kind: type[D]) -> D:
    size = store.size(key)
    if size is None:
        raise MissingObject(f"{key} is not in the store at {store.url}")
    if size > MAX_DOCUMENT_BYTES:
        raise RunError(f"{key} in {store.url} is {size:,} bytes, over the limit of {MAX_DOCUMENT_BYTES:,}")
    try:
        return kind.model_validate_json(store.get(key))
    except ValidationError as error:
        raise RunError(f"{key} in {store.url} is damaged or from a newer release ({first_problem(error)})") from error
