"""An S3 server on loopback: moto's, or MinIO if the variable MINIO names its program."""

import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cli import free_port, until

KEY_ID, SECRET = "AKIAOFTHETESTS234567", "wJalr/the-secret-of-the-tests/K7MDENG"
_numbers = itertools.count()


def _is_listening(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory):
    """The server's address."""
    port, folder = free_port(), tmp_path_factory.mktemp("s3")
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    variables = {"MOTO_SERVICE": "s3", "HOME": str(folder)}
    if minio := os.environ.get("MINIO"):
        command = [minio, "server", "--address", f"127.0.0.1:{port}", str(folder / "data")]
        variables |= {"MINIO_ROOT_USER": KEY_ID, "MINIO_ROOT_PASSWORD": SECRET}
        variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(command, env=os.environ | variables, stdout=log, stderr=log)
    try:
        until(lambda: server.poll() is not None or _is_listening(port))
        assert server.poll() is None, (folder / "log").read_text()
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


class Bucket:
    """A new bucket, which the tests read and write with boto3, and not with the code under test."""

    def __init__(self, client, endpoint):
        self._client, self.name = client, f"bucket-{next(_numbers)}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)
        # As a secret, the endpoint leaves a run's variables as they are, so it needs no other fork server.
        options = json.dumps({"endpoint_url": endpoint})
        self.variables = {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET, "FSSPEC_S3": options}

    def put(self, key, data):
        self._client.put_object(Bucket=self.name, Key=key, Body=data)

    def put_folder(self, folder, prefix):
        for path in Path(folder).rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def get(self, key):
        return self._client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def keys(self, prefix=""):
        listed = self._client.list_objects_v2(Bucket=self.name, Prefix=prefix)
        return [entry["Key"] for entry in listed.get("Contents", ())]


@pytest.fixture(scope="session")
def s3_client(s3_server):
    import boto3

    keys = {"aws_access_key_id": KEY_ID, "aws_secret_access_key": SECRET}
    return boto3.client("s3", endpoint_url=s3_server, region_name="us-east-1", **keys)


@pytest.fixture
def bucket(s3_client, s3_server, monkeypatch):
    """This process has the bucket's variables, and none of the user's."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) and name != "AWS_EC2_METADATA_DISABLED":
            monkeypatch.delenv(name)
    bucket = Bucket(s3_client, s3_server)
    for name, value in bucket.variables.items():
        monkeypatch.setenv(name, value)
    return bucket
