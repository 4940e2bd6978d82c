"""S3 servers on loopback, and a link to one that can be cut."""

import json
import shutil
import socket
import subprocess
import threading
from contextlib import contextmanager, suppress

import boto3
import botocore
import pytest
from moto.server import ThreadedMotoServer

from cluster import free_port, until

ACCESS, SECRET, BUCKET = "test-access", "test-secret", "luthier"


@contextmanager
def moto(_):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@contextmanager
def seaweedfs(folder):
    if not shutil.which("weed"):
        pytest.skip("SeaweedFS is not installed")
    identity = {"name": "test", "credentials": [{"accessKey": ACCESS, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    command = ["weed", "server", "-s3", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-dir=."]
    command += ["-s3.config=s3.json", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=50"]
    command += ["-master.raftHashicorp", "-filer.localSocket=filer.sock", "-s3.localSocket=s3.sock"]
    with (folder / "weed.log").open("w") as log:
        server = subprocess.Popen(
            command + [f"-{name}={port}" for name, port in ports.items()], cwd=folder, stdout=log, stderr=log
        )
    try:
        yield ports["s3.port"]
    finally:
        server.kill()
        server.wait()


def bucket_at(port):
    keys = {"aws_access_key_id": ACCESS, "aws_secret_access_key": SECRET, "region_name": "us-east-1"}
    bucket = boto3.resource("s3", endpoint_url=f"http://127.0.0.1:{port}", **keys).Bucket(BUCKET)

    def make():
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            bucket.create()
        with suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            return bucket.put_object(Key="not-ours", Body=b"kept")

    until(make)
    return bucket


class Link:
    """Passes TCP on to a port while it `is_up`."""

    def __init__(self, port):
        self.listener, self.is_up = socket.create_server(("127.0.0.1", 0)), True
        self.port = self.listener.getsockname()[1]
        threading.Thread(target=self.accept, args=(port,), daemon=True).start()

    def accept(self, port):
        with suppress(OSError):
            while True:
                near, far = self.listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                for ends in [(near, far), (far, near)]:
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self.copy, args=ends, daemon=True).start()

    def copy(self, source, target):
        with suppress(OSError):
            while (data := source.recv(1 << 18)) and self.is_up:
                target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()
