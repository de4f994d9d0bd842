"""A real S3 server: conda-forge's SeaweedFS, on loopback."""

import json
import os
import shutil
import socket
import subprocess
from contextlib import ExitStack

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from aenv_site.provision import cache
from tests.support.waiting import wait_until

BUCKET = "aenv-test"
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key"
# With these, boto3 looks no further for credentials and reads none of the developer's files.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}
_PORT_FLAGS = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]


def ensure():
    """The path of `weed`."""

    def install(output, scratch):
        if not shutil.which("micromamba"):
            pytest.fail("The S3 tests install SeaweedFS from conda-forge. Put micromamba, or weed itself, on PATH.")
        prefix = scratch / "prefix"
        command = ["micromamba", "create", "-y", "-q", "-p", prefix, "-c", "conda-forge", "seaweedfs"]
        subprocess.run(command, check=True)
        shutil.copy(prefix / "bin" / "weed", output)

    return shutil.which("weed") or cache.ensure("test-seaweedfs", ["seaweedfs"], install) / "weed"


class Seaweed:
    def __init__(self, folder):
        self._folder = folder
        with ExitStack() as stack:
            sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORT_FLAGS]
            self._ports = {flag: each.getsockname()[1] for flag, each in zip(_PORT_FLAGS, sockets, strict=True)}
        self.port = self._ports["s3.port"]
        self.client = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1").client(
            "s3", endpoint_url=f"http://127.0.0.1:{self.port}", config=Config(retries={"total_max_attempts": 1})
        )
        credentials = [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))

    def url(self, prefix, port=None):
        return f"s3://{BUCKET}/{prefix}?endpoint=http://127.0.0.1:{port or self.port}&region=us-east-1"

    def start(self):
        flags = {
            **self._ports,
            **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
            "dir": self._folder,
            "master.telemetry": "false",
            "master.peers": "none",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 16,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": self._folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": self._folder / "s3.sock",
            "filer.localSocket": self._folder / "filer.sock",
        }
        argv = ["setpriv", "--pdeathsig", "KILL", ensure(), "server", *(f"-{k}={v}" for k, v in flags.items())]
        with (self._folder / "log").open("wb") as log:
            self._process = subprocess.Popen(argv, cwd=self._folder, stdout=log, stderr=log)
        wait_until(self._takes_writes, 120, "SeaweedFS")

    def stop(self):
        self._process.kill()
        self._process.wait()

    def _takes_writes(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        try:
            if not self.client.list_buckets()["Buckets"]:
                self.client.create_bucket(Bucket=BUCKET)
            return self.client.put_object(Bucket=BUCKET, Key="probe", Body=bytes(100_000))
        except (BotoCoreError, ClientError):
            return False
