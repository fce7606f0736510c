"""A store in an S3 bucket, on AWS or any server that has conditional writes."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import boto3
from botocore.config import Config as ClientConfig
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    IncompleteReadError,
    ReadTimeoutError,
    ResponseStreamingError,
)

from swe_events.config.settings import StoreConfig
from swe_events.errors import one_line
from swe_events.retry import Retry
from swe_events.store.interface import MissingObject, StoreUnavailable, checked_key, holds

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

PART_BYTES = 8 << 20
_PARALLEL_PARTS = 8
_ATTEMPTS = 8
_CONFLICT_TRIES = 16
_MISSING = ("404", "NoSuchKey", "NotFound")


class S3Store:
    """A `Store` under `s3://bucket/prefix`. Large objects are read and written in parallel parts."""

    def __init__(self, config: StoreConfig) -> None:
        self.url = config.url
        self._config = config
        self._bucket, _, prefix = config.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._s3 = self._connect(_ATTEMPTS)

    def check(self) -> None:
        with self._translate_errors("its bucket"):
            self._connect(attempts=1).list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        # The first reply tells the object's size, so a small object costs one round trip.
        first_stop = start + PART_BYTES if stop is None else min(stop, start + PART_BYTES)
        first, size = self._get_range(key, start, first_stop)
        end = size if stop is None else min(stop, size)

        def download(part_start: int) -> bytes:
            return self._get_range(key, part_start, min(part_start + PART_BYTES, end))[0]

        with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
            starts = range(start + PART_BYTES, end, PART_BYTES)
            return b"".join([first, *pool.map(download, starts)])

    def size(self, key: str) -> int | None:
        location = self._location(key)
        with suppress(MissingObject), self._translate_errors(key):
            return self._s3.head_object(**location)["ContentLength"]
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._translate_errors(key):
            self._write(key, data)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        retry = Retry(ClientError, _is_conflict, tries=_CONFLICT_TRIES)
        with self._translate_errors(key):
            try:
                retry.call(lambda: self._write(key, data, IfNoneMatch="*"))
            except ClientError as error:
                if _is_conflict(error):
                    raise StoreUnavailable(
                        f"writes to {key} in {self.url} keep conflicting; is another trainer running?"
                    ) from error
                if _code(error) != "PreconditionFailed":
                    raise
                # The key exists. Compare the contents: our own earlier try may have written it, with its reply lost.
                return holds(self, key, data)
        return True

    def keys(self, folder: str) -> list[str]:
        with self._translate_errors(folder):
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._location(folder)["Key"] + "/"
            )
            entries = (entry for page in pages for entry in page.get("Contents", ()))
            # Sort, because not every S3 server lists keys in byte order.
            return sorted(entry["Key"].removeprefix(self._prefix) for entry in entries)

    def delete(self, key: str) -> None:
        with suppress(MissingObject), self._translate_errors(key):
            self._s3.delete_object(**self._location(key))

    def _connect(self, attempts: int) -> "S3Client":
        settings = ClientConfig(
            retries={"mode": "standard", "total_max_attempts": attempts},
            connect_timeout=5,
            read_timeout=60 if attempts > 1 else 10,
            max_pool_connections=4 * _PARALLEL_PARTS,
            s3={"addressing_style": "path" if self._config.endpoint_url else "auto"},
            # Skip AWS's optional checksums, which many S3 servers lack. Our objects have checksums of their own.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._translate_errors("its client"):
            return boto3.Session().client(
                "s3", endpoint_url=self._config.endpoint_url, region_name=self._config.region, config=settings
            )

    def _location(self, key: str) -> dict[str, Any]:
        """The arguments that name this object to boto3."""
        return {"Bucket": self._bucket, "Key": self._prefix + checked_key(key)}

    def _get_range(self, key: str, start: int, stop: int) -> tuple[bytes, int]:
        """Return the bytes in this range, and the size of the whole object."""
        with self._translate_errors(key):
            for _ in range(_ATTEMPTS):
                try:
                    reply = self._s3.get_object(**self._location(key), Range=f"bytes={start}-{max(start, stop - 1)}")
                    data = reply["Body"].read()
                except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                    continue  # Retry here: boto3 does not retry a response body that is cut short.
                except ClientError as error:
                    if _code(error) == "InvalidRange":
                        return b"", 0
                    raise
                content_range = reply.get("ContentRange", f"/{len(data)}")
                return data[: stop - start], int(content_range.rpartition("/")[2])
        raise StoreUnavailable(f"reads of {key} from {self.url} keep breaking off; check the network")

    def _write(self, key: str, data: bytes, **condition: Any) -> None:
        """Upload in one request, or in parallel parts if large. `condition` is a boto3 argument like `IfNoneMatch`."""
        location = self._location(key)
        if len(data) <= 2 * PART_BYTES:
            self._s3.put_object(**location, Body=data, **condition)
            return
        location["UploadId"] = self._s3.create_multipart_upload(**location)["UploadId"]

        def upload(number: int) -> "CompletedPartTypeDef":
            body = data[(number - 1) * PART_BYTES : number * PART_BYTES]
            reply = self._s3.upload_part(**location, PartNumber=number, Body=body)
            return {"PartNumber": number, "ETag": reply["ETag"]}

        part_count = -(-len(data) // PART_BYTES)  # Rounded up.
        try:
            with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
                parts = list(pool.map(upload, range(1, part_count + 1)))
            self._s3.complete_multipart_upload(**location, MultipartUpload={"Parts": parts}, **condition)
        except BaseException:
            with suppress(BotoCoreError, ClientError):  # Abort, or S3 keeps the uploaded parts and bills for them.
                self._s3.abort_multipart_upload(**location)
            raise

    @contextmanager
    def _translate_errors(self, key: str) -> Iterator[None]:
        """Turn boto3's errors into `MissingObject` or `StoreUnavailable`. `key` is used only in the message."""
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            if isinstance(error, ClientError) and _code(error) in _MISSING:
                raise MissingObject(f"{key} is not in the store at {self.url}") from error
            raise StoreUnavailable(
                f"cannot reach {key} in the store at {self.url} ({one_line(error, 200)}); "
                "check that the bucket exists, store.endpoint_url and the AWS credentials"
            ) from error


def _code(error: ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _is_conflict(error: ClientError) -> bool:
    """Whether a conditional write collided with a concurrent write to the same key, and should be retried."""
    return _code(error) == "ConditionalRequestConflict"
