"""A store in an S3 bucket, on AWS or any server that has conditional writes."""

import time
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
from swe_events.store.interface import MissingObject, StoreUnavailable, checked_key

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import CompletedPartTypeDef

PART_BYTES = 8 << 20
_PARALLEL_PARTS = 8
_ATTEMPTS = 8
_MISSING = ("404", "NoSuchKey", "NotFound")


class S3Store:
    def __init__(self, config: StoreConfig) -> None:
        self.url = config.url
        self._config = config
        self._bucket, _, prefix = config.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        self._s3 = self._connect(_ATTEMPTS)

    def check(self) -> None:
        with self._explained("its bucket"):
            self._connect(attempts=1).list_objects_v2(Bucket=self._bucket, Prefix=self._prefix, MaxKeys=1)

    def get(self, key: str, start: int = 0, stop: int | None = None) -> bytes:
        # The first reply tells the object's size, so a small object costs one round trip.
        first, size = self._get_range(key, start, start + PART_BYTES if stop is None else min(stop, start + PART_BYTES))
        end = size if stop is None else min(stop, size)
        with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
            starts = range(start + PART_BYTES, end, PART_BYTES)
            return b"".join(
                [first, *pool.map(lambda at: self._get_range(key, at, min(at + PART_BYTES, end))[0], starts)]
            )

    def size(self, key: str) -> int | None:
        place = self._place(key)
        with suppress(MissingObject), self._explained(key):
            return self._s3.head_object(**place)["ContentLength"]
        return None

    def put(self, key: str, data: bytes) -> None:
        with self._explained(key):
            self._write(key, data)

    def put_if_absent(self, key: str, data: bytes) -> bool:
        with self._explained(key):
            for attempt in range(_ATTEMPTS):
                try:
                    self._write(key, data, IfNoneMatch="*")
                    return True
                except ClientError as error:
                    if _code(error) == "PreconditionFailed":
                        # Perhaps our own first try, whose reply was lost.
                        return self.get(key, 0, len(data) + 1) == data
                    if _code(error) != "ConditionalRequestConflict":
                        raise
                    time.sleep(0.1 * 2**attempt)
        raise StoreUnavailable(f"writes to {key} in {self.url} keep conflicting; is another trainer running?")

    def keys(self, folder: str) -> list[str]:
        with self._explained(folder):
            pages = self._s3.get_paginator("list_objects_v2").paginate(
                Bucket=self._bucket, Prefix=self._place(folder)["Key"] + "/"
            )
            # Not every server lists in byte order.
            return sorted(each["Key"].removeprefix(self._prefix) for page in pages for each in page.get("Contents", ()))

    def delete(self, key: str) -> None:
        with suppress(MissingObject), self._explained(key):
            self._s3.delete_object(**self._place(key))

    def _connect(self, attempts: int) -> "S3Client":
        settings = ClientConfig(
            retries={"mode": "standard", "total_max_attempts": attempts},
            connect_timeout=5,
            read_timeout=60 if attempts > 1 else 10,
            max_pool_connections=4 * _PARALLEL_PARTS,
            s3={"addressing_style": "path" if self._config.endpoint_url else "auto"},
            # Objects carry our own checksums, and many S3 servers lack the newer AWS ones.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        with self._explained("its client"):
            return boto3.Session().client(
                "s3", endpoint_url=self._config.endpoint_url, region_name=self._config.region, config=settings
            )

    def _place(self, key: str) -> dict[str, Any]:
        return {"Bucket": self._bucket, "Key": self._prefix + checked_key(key)}

    def _get_range(self, key: str, start: int, stop: int) -> tuple[bytes, int]:
        """The bytes, and the whole object's size."""
        with self._explained(key):
            for _ in range(_ATTEMPTS):
                try:
                    reply = self._s3.get_object(**self._place(key), Range=f"bytes={start}-{max(start, stop - 1)}")
                    data = reply["Body"].read()
                except (IncompleteReadError, ReadTimeoutError, ResponseStreamingError):
                    continue  # boto3 retries a request, but not a body that breaks off.
                except ClientError as error:
                    if _code(error) == "InvalidRange":
                        return b"", 0
                    raise
                return data[: stop - start], int(reply.get("ContentRange", f"/{len(data)}").rpartition("/")[2])
        raise StoreUnavailable(f"reads of {key} from {self.url} keep breaking off; check the network")

    def _write(self, key: str, data: bytes, **condition: Any) -> None:
        place = self._place(key)
        if len(data) <= 2 * PART_BYTES:
            self._s3.put_object(**place, Body=data, **condition)
            return
        place["UploadId"] = self._s3.create_multipart_upload(**place)["UploadId"]

        def upload(number: int) -> "CompletedPartTypeDef":
            body = data[(number - 1) * PART_BYTES : number * PART_BYTES]
            return {"PartNumber": number, "ETag": self._s3.upload_part(**place, PartNumber=number, Body=body)["ETag"]}

        try:
            with ThreadPoolExecutor(_PARALLEL_PARTS) as pool:
                parts = list(pool.map(upload, range(1, -(-len(data) // PART_BYTES) + 1)))
            self._s3.complete_multipart_upload(**place, MultipartUpload={"Parts": parts}, **condition)
        except BaseException:
            with suppress(BotoCoreError, ClientError):  # Parts that are left open are billed for ever.
                self._s3.abort_multipart_upload(**place)
            raise

    @contextmanager
    def _explained(self, key: str) -> Iterator[None]:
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
