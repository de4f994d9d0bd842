"""An object store in any S3-compatible service. Credentials come from wherever boto3 finds them."""

import base64
import hashlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import SplitResult, parse_qsl

import boto3
from botocore import exceptions, handlers
from botocore.config import Config
from urllib3.exceptions import HTTPError

from aenv_common.store.errors import StorageError, StoreUnavailable
from aenv_common.store.objects.base import (
    CONNECT_TIMEOUT_S,
    READ_TIMEOUT_S,
    Listed,
    ObjectStore,
    check_key,
    is_key,
    with_retries,
)
from aenv_common.store.objects.tally import Counts, tally_of

T = TypeVar("T")

_TRANSIENT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.ClientError,
    HTTPError,
)


class S3Store(ObjectStore):
    def __init__(self, url: SplitResult) -> None:
        if "@" in url.netloc:
            raise StorageError("Give S3 credentials as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, not in the URL.")
        options = dict(parse_qsl(url.query, keep_blank_values=True))
        if unknown := options.keys() - {"endpoint", "region", "addressing"}:
            raise StorageError(
                f"An s3:// URL takes the options endpoint, region and addressing, not {', '.join(sorted(unknown))}."
            )
        addressing: Any = options.get("addressing")
        if addressing not in (None, "path", "virtual"):
            raise StorageError(f"An s3:// URL's addressing is path or virtual, not {addressing!r}.")
        self._bucket = url.netloc
        self._prefix = f"{url.path.strip('/')}/".lstrip("/")
        self._where = f"s3://{self._bucket}/{self._prefix}"
        config = Config(
            connect_timeout=CONNECT_TIMEOUT_S,
            read_timeout=READ_TIMEOUT_S,
            # boto3's own retries do not cover a body that breaks off.
            retries={"total_max_attempts": 1},
            max_pool_connections=64,
            s3={"addressing_style": addressing} if addressing else None,
            # Every object carries its own checksum, and many services reject the newer checksum headers.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        try:
            self._client = boto3.Session().client(
                "s3", endpoint_url=options.get("endpoint"), region_name=options.get("region"), config=config
            )
        except (ValueError, exceptions.BotoCoreError) as error:
            raise StorageError(f"The object store at {self._where} is set up wrongly: {error}") from error
        events = self._client.meta.events
        # `Expect: 100-continue` would add a round trip to every write.
        events.unregister("before-call.s3", handlers.add_expect_header)
        events.register("before-call.s3.DeleteObjects", _add_content_md5)
        events.register("after-call.s3", self._count)
        self._url = url.geturl()
        # The thread that is sending the counts. A report has counted itself.
        self._reporter: int | None = None

    def get(self, key: str) -> bytes | None:
        return self._call(lambda: self._client.get_object(Bucket=self._bucket, Key=self._key(key))["Body"].read())

    def get_range(self, key: str, start: int, end: int) -> bytes | None:
        def request() -> bytes:
            try:
                answer = self._client.get_object(
                    Bucket=self._bucket, Key=self._key(key), Range=f"bytes={start}-{end - 1}"
                )
            except exceptions.ClientError as error:
                if _status(error) == 416:
                    return b""
                raise
            data = answer["Body"].read()
            # HTTP lets a server ignore the range.
            return data if "ContentRange" in answer else data[start:end]

        return self._call(request)

    def exists(self, key: str) -> bool:
        return self._call(lambda: self._client.head_object(Bucket=self._bucket, Key=self._key(key))) is not None

    def put(self, key: str, data: bytes) -> None:
        self._require(lambda: self._client.put_object(Bucket=self._bucket, Key=self._key(key), Body=data))

    def delete(self, keys: Sequence[str]) -> None:
        if not keys:
            return
        order: Any = {"Objects": [{"Key": self._key(key)} for key in keys], "Quiet": True}
        answer = self._require(lambda: self._client.delete_objects(Bucket=self._bucket, Delete=order))
        if errors := answer.get("Errors"):
            raise StoreUnavailable(f"The object store at {self._where} refused a deletion: {errors[0]}")

    def list(self, kind: str) -> Iterator[Listed]:
        prefix = f"{self._prefix}{kind}/"
        position: dict[str, Any] = {}
        while True:
            page = self._require(partial(self._client.list_objects_v2, Bucket=self._bucket, Prefix=prefix, **position))
            for item in page.get("Contents", ()):
                if is_key(item["Key"].removeprefix(self._prefix)):
                    modified_s = item["LastModified"].timestamp()
                    stamp = f"{item.get('ETag')} {modified_s} {item['Size']}"
                    yield Listed(item["Key"].removeprefix(prefix), item["Size"], modified_s, stamp)
            if not page.get("IsTruncated"):
                return
            position = {"ContinuationToken": page["NextContinuationToken"]}

    def _count(self, model: Any, parsed: dict[str, Any], **_: object) -> None:
        """Counts each request that was answered, whatever the answer."""
        if model.name != "DeleteObjects" and threading.get_ident() != self._reporter:
            read_bytes = parsed.get("ContentLength", 0) if model.name == "GetObject" else 0
            is_read = model.name in ("GetObject", "HeadObject")
            tally_of(self._url, self._put_report).add(Counts(int(is_read), int(not is_read), read_bytes))

    def _put_report(self, key: str) -> None:
        self._reporter = threading.get_ident()
        try:
            self._client.put_object(Bucket=self._bucket, Key=self._key(key), Body=b"")
        except (exceptions.BotoCoreError, *_TRANSIENT) as error:
            raise self._refusal(error) from error
        finally:
            self._reporter = None

    def _key(self, key: str) -> str:
        return self._prefix + check_key(key)

    def _require(self, request: Callable[[], T]) -> T:
        answer = self._call(request)
        if answer is None:
            raise StoreUnavailable(f"The object store at {self._where} was not found. Check its endpoint and bucket.")
        return answer

    def _call(self, request: Callable[[], T]) -> T | None:
        """The answer, or None if there is no such object."""

        def attempt() -> T | None:
            try:
                return request()
            except exceptions.ClientError as error:
                code = error.response.get("Error", {}).get("Code")
                status = _status(error)
                if code in ("NoSuchKey", "404"):
                    return None
                if status >= 500 or status in (408, 409, 429) or code == "RequestTimeout":
                    raise
                raise self._refusal(error) from error

        try:
            return with_retries(self._where, attempt, _TRANSIENT)
        except exceptions.BotoCoreError as error:
            raise self._refusal(error) from error

    def _refusal(self, error: Exception) -> StoreUnavailable:
        return StoreUnavailable(
            f"The object store at {self._where} cannot be used ({error}). Check the bucket, the AWS credentials, "
            "and that their policy allows s3:ListBucket, s3:GetObject, s3:PutObject and s3:DeleteObject."
        )


def _status(error: exceptions.ClientError) -> int:
    return error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)


def _add_content_md5(params: dict[str, Any], **_: object) -> None:
    """boto3 sends a CRC32 instead, which MinIO before 2025 and other services do not take."""
    digest = hashlib.md5(params["body"], usedforsecurity=False).digest()
    params["headers"]["Content-MD5"] = base64.b64encode(digest).decode()
