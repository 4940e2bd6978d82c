"""A real platform in a folder of its own, for the tests and the benchmarks."""

import json
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import httpx
import psycopg

import driver
from driver import Json

T = TypeVar("T")
# Only a failing test waits this long.
PATIENCE = 120


def until(look: Callable[[], T]) -> T:
    """The first true result. A server that is away gives none."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with suppress(httpx.HTTPError, FileNotFoundError):
            if result := look():
                return result
        time.sleep(0.02)
    raise TimeoutError("the condition never held")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def is_alive(pid: int) -> bool:
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rsplit(")", 1)[1].split()[0] != "Z"
    return False


def children(pid: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(FileNotFoundError, ProcessLookupError):
            if int(stat.read_text().rsplit(")", 1)[1].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024


class Api:
    """What one key can do. Paths start after /api/v1."""

    def __init__(self, url: str, key: str) -> None:
        self.url, self.key = url, key
        headers = {"Authorization": f"Bearer {key}"}
        self.http = httpx.Client(base_url=f"{url}/api/v1", headers=headers, trust_env=False, timeout=PATIENCE)
        self.env = {"LUTHIER_URL": url, "LUTHIER_API_KEY": key}

    def get(self, path: str, **query: Any) -> Any:
        return self.http.get(path, params=query).raise_for_status().json()

    def post(self, path: str, body: object = None, **query: Any) -> Any:
        return self.http.post(path, json=body, params=query).raise_for_status().json()

    def items(self, path: str, **query: Any) -> list[Json]:
        """Through every page."""
        page = self.get(path, **query)
        return page["items"] + (self.items(path, **{**query, "cursor": page["next"]}) if page["next"] else [])

    def upload(self, name: str, content: Any, **query: Any) -> Any:
        return self.http.post("datasets", files={"file": (name, content)}, params=query).raise_for_status().json()

    def file(self, experiment: str, path: str) -> bytes:
        return self.http.get(f"experiments/{experiment}/file", params={"path": path}).raise_for_status().content

    def when(self, experiment: str, holds: Callable[[Json], object]) -> Any:
        return until(lambda: holds(state := self.get(f"experiments/{experiment}")) and state)

    def at_rest(self, experiment: str) -> Any:
        return self.when(experiment, lambda state: state["status"] not in ("queued", "running"))

    def updates(self, experiment: str, after: int = 0) -> Iterator[tuple[int, Json]]:
        """The live stream, rejoined whenever it breaks."""
        while True:
            request = self.http.stream("GET", f"experiments/{experiment}/events", headers={"Last-Event-ID": str(after)})
            with suppress(httpx.TransportError), request as reply:
                event: dict[str, str] = {}
                if reply.status_code != 503:
                    reply.raise_for_status()
                for line in reply.iter_lines():
                    name, _, value = line.partition(": ")
                    event[name] = value
                    if event.get("event") == "end":
                        return
                    if name == "data":
                        after = int(event["id"])
                        yield after, json.loads(value)
            time.sleep(0.1)

    def cli(self, *arguments: object, **options: Any) -> list[Json]:
        return driver.results(*arguments, env=self.env, **options)

    def attempt(self, *arguments: object, **options: Any) -> subprocess.CompletedProcess[str]:
        return driver.run(*arguments, env=self.env, **options)

    def new_project(self) -> "Api":
        return Api(self.url, self.post("projects", {"name": f"p{secrets.token_hex(6)}"})["key"])


class Cluster:
    """`luthier up`, and any further services started with `luthier serve`."""

    def __init__(self, folder: Path, *options: object, env: Mapping[str, str] | None = None) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.data, self.options, self.port = folder, folder / "data", options, free_port()
        self.api = Api(f"http://127.0.0.1:{self.port}", secrets.token_hex(16))
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("LUTHIER_", "AWS_"))}
        kept = {name: os.environ[name] for name in ("LUTHIER_HOME", "LUTHIER_LIBTORCH") if name in os.environ}
        own = {"LUTHIER_API_KEY": self.api.key, "LUTHIER_LOCK_DIR": str(folder), "LUTHIER_DEVICES": "cpu"}
        self.env = {**inherited, **kept, **own, **(env or {})}
        self.others: list[subprocess.Popen[bytes]] = []

    def __enter__(self) -> "Cluster":
        command = driver.command("up", "--data-dir", self.data, "--port", self.port, "--json", *self.options)
        self.up = subprocess.Popen(command, env=self.env, stdout=subprocess.PIPE)
        assert self.up.stdout
        if not self.up.stdout.readline():
            raise RuntimeError(f"luthier up exited with {self.up.wait()}")
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.others:
            process.kill()
            process.wait()
        self.up.terminate()
        try:
            self.up.wait(PATIENCE)
        finally:
            self.up.kill()

    def running(self) -> Any:
        return json.loads((self.data / "running.json").read_text())

    def pid(self, name: str) -> int:
        return int(until(lambda: (pid := self.running()["processes"][name]) and is_alive(pid) and pid))

    def kill(self, name: str, how: int = signal.SIGKILL) -> None:
        """`luthier up` starts it again."""
        pid = self.pid(name)
        os.kill(pid, how)
        until(lambda: not is_alive(pid))

    @contextmanager
    def without(self, name: str, how: int = signal.SIGKILL) -> Iterator[None]:
        self.pid(name)
        self.up.send_signal(signal.SIGSTOP)
        try:
            self.kill(name, how)
            yield
        finally:
            self.up.send_signal(signal.SIGCONT)

    def sql(self, statement: Any, *values: object) -> list[Any]:
        with psycopg.connect(self.running()["database_url"], autocommit=True) as connection:
            cursor = connection.execute(statement, values or None)
            return list(cursor.fetchall()) if cursor.description else []

    @contextmanager
    def locked(self, table: str) -> Iterator[None]:
        """Meanwhile, whatever writes to the table waits."""
        with psycopg.connect(self.running()["database_url"]) as connection:
            connection.execute(f"LOCK {table} IN SHARE MODE".encode())
            yield

    def serve(self, service: str, **settings: object) -> tuple[subprocess.Popen[bytes], str]:
        """Another replica, once it is ready, and its URL. A setting is a variable's name after LUTHIER_."""
        running, address = self.running(), f"127.0.0.1:{free_port()}"
        shared = {
            "database_url": running["database_url"],
            "nats_url": running["nats_url"],
            "secret": (self.data / "secret").read_text().strip(),
            "blobs": self.data / "blobs",
            "cache_dir": self.data / "cache",
            **{
                f"{name}_url": f"http://{running['services'][name]}"
                for name in ("experiments", "datasets", "artifacts", "hub")
            },
        }
        token = (self.data / "worker.token").read_text().strip()
        own = {"listen": address, "url": self.api.url, "worker_token": token, **settings}
        variables = {**({} if service == "trainer" else shared), **own}
        env = {**self.env, **{f"LUTHIER_{name.upper()}": str(value) for name, value in variables.items()}}
        with (self.data / f"logs/{service}-{len(self.others)}.log").open("w") as log:
            self.others.append(process := subprocess.Popen(driver.command("serve", service), env=env, stderr=log))
        until(lambda: process.poll() is not None or httpx.get(f"http://{address}/readyz", trust_env=False).is_success)
        if process.poll() is not None:
            raise RuntimeError(Path(log.name).read_text())
        return process, f"http://{address}"

    def worker(self, name: str, **settings: object) -> subprocess.Popen[bytes]:
        """As if on a host of its own, unless it is given another's `lock_dir`."""
        folder = self.folder / name
        folder.mkdir(exist_ok=True)
        return self.serve("trainer", **{"worker_name": name, "worker_dir": folder, "lock_dir": folder, **settings})[0]
