"""One suite for every blob store, through the API."""

import random
import socket
from contextlib import contextmanager

import pytest

import s3
from cluster import Cluster, until
from runs import LONG_RUN, WEIGHTS, Runs

PART = 8 << 20


class FolderStore:
    def __init__(self, folder):
        self.folder, self.env = folder / "blobs", {"LUTHIER_BLOBS": str(folder / "blobs")}

    def contents(self):
        """Finished and unfinished."""
        return {path.name for path in self.folder.glob("*/*")}

    @contextmanager
    def cut_off(self):
        away = self.folder.rename(self.folder.with_name("away"))
        yield
        away.rename(self.folder)


class BucketStore:
    def __init__(self, port):
        self.bucket, self.link = s3.bucket_at(port), s3.Link(port)
        self.env = {
            "LUTHIER_BLOBS": f"s3://{s3.BUCKET}/team/a",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.link.port}",
            "AWS_ACCESS_KEY_ID": s3.ACCESS,
            "AWS_SECRET_ACCESS_KEY": s3.SECRET,
            "AWS_EC2_METADATA_DISABLED": "true",
        }

    def contents(self):
        finished = {item.key for item in self.bucket.objects.all() if not item.key.endswith("/")}
        keys = finished | {upload.object_key for upload in self.bucket.multipart_uploads.all()}
        assert {key for key in keys if not key.startswith("team/a/")} == {"not-ours"}
        return keys - {"not-ours"}

    @contextmanager
    def cut_off(self):
        self.link.is_up = False
        yield
        self.link.is_up = True


@pytest.fixture(scope="module", params=["folder", "moto", "seaweedfs"])
def store(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    if request.param == "folder":
        yield FolderStore(folder)
    else:
        with getattr(s3, request.param)(folder) as port:
            yield BucketStore(port)


@pytest.fixture(scope="module")
def cluster(store, settings, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("blobs"), env=settings | store.env) as cluster:
        yield cluster


def test_files_of_every_size_come_back_whole_and_by_range_and_then_go(cluster, store):
    api, generator = cluster.api, random.Random(0)
    for size in [0, 1, PART - 1, PART, 2 * PART + 3]:
        content = generator.randbytes(size)
        dataset = api.upload("noise.bin", content)
        path = f"datasets/{dataset['id']}/content"
        assert (dataset["bytes"], api.http.get(path).content) == (size, content)
        for first, last in [sorted(generator.choices(range(size), k=2)) for _ in range(3 if size else 0)]:
            part = api.http.get(path, headers={"Range": f"bytes={first}-{last}"})
            assert (part.status_code, part.content) == (206, content[first : last + 1])
            assert part.headers["Content-Range"] == f"bytes {first}-{last}/{size}"
        if size:
            assert api.http.get(path, headers={"Range": "bytes=-1"}).content == content[-1:]
            assert api.http.get(path, headers={"Range": f"bytes={size}-"}).status_code == 416
        api.http.delete(f"datasets/{dataset['id']}").raise_for_status()
    until(lambda: not store.contents())


def test_an_upload_that_breaks_off_leaves_nothing(cluster, store):
    head = (
        f"POST /api/v1/datasets HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {cluster.api.key}\r\n"
        f"Content-Type: multipart/form-data; boundary=b\r\nContent-Length: {9 * PART}\r\n\r\n"
        '--b\r\nContent-Disposition: form-data; name="file"; filename="a.csv"\r\n\r\n'
    )
    with socket.create_connection(("127.0.0.1", cluster.port)) as connection:
        connection.sendall(head.encode() + b"a" * 2 * PART)
        until(store.contents)
    until(lambda: not store.contents())
    assert cluster.api.items("datasets") == []


def test_a_run_trains_on_while_the_store_is_cut_off_and_takes_its_blobs_with_it(cluster, store, project, unbroken):
    api, runs = cluster.api, Runs(cluster.api, project)
    experiment = runs.submit(LONG_RUN)
    runs.saved(experiment)
    with store.cut_off():
        until(lambda: "waiting on the worker" in runs.log(experiment))
        stored = api.items(f"experiments/{experiment}/checkpoints")
        assert api.when(experiment, lambda state: state["progress"] == 1)["status"] == "running"
        assert api.http.post("datasets", files={"file": ("a.csv", b"a")}).status_code == 503
        assert api.items(f"experiments/{experiment}/checkpoints") == stored != []
        assert len(list((cluster.data / "worker/run-cpu").glob("waiting-*"))) <= 3
    state = runs.assert_same_as(experiment, unbroken())
    assert state["attempts"] == 1
    steps = [checkpoint["step"] for checkpoint in api.items(f"experiments/{experiment}/checkpoints")]
    assert steps == sorted(int(path.name[5:]) for path in (unbroken() / "checkpoints").iterdir())

    api.cli("export", experiment, "--format=adapter", "--output", project.folder / "adapter")
    [adapter] = api.items("artifacts")
    options = ["--file=adapter_model.safetensors", "--factor=1", "--output", project.folder / "same"]
    api.cli("artifacts", "create", "rescale_lora", adapter["id"], *options)
    assert (project.folder / "same").read_bytes() == api.file(experiment, WEIGHTS)
    [held] = api.cli("models", "upload", unbroken() / "model")
    assert held["trainable"]

    api.cli("models", "delete", held["id"])
    api.cli("artifacts", "delete", *(artifact["id"] for artifact in api.items("artifacts")))
    api.cli("experiments", "delete", experiment)
    api.cli("datasets", "delete", state["recipe"]["data"]["train"])
    until(lambda: not store.contents())
