"""Runs Luthier's binaries, for the tests and the benchmarks."""

import json
import os
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parent.parent
BINARIES = Path(os.environ.get("LUTHIER_BINARIES", ROOT / "target/release")).resolve()


def command(*arguments: object) -> list[str]:
    return [str(BINARIES / "luthier"), *map(str, arguments)]


def run(*arguments: object, env: Mapping[str, str] | None = None, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, env={**os.environ, **(env or {})}, **options
    )


def results(*arguments: object, **options: Any) -> list[Json]:
    """The JSON lines of a command that must succeed."""
    done = run(*arguments, "--json", **options)
    if done.returncode != 0:
        raise RuntimeError(f"luthier exited with {done.returncode}: {done.stderr}")
    return [json.loads(line) for line in done.stdout.split("\n") if line]


def assignments(settings: Mapping[str, object]) -> list[str]:
    return [f"--set={key}={json.dumps(value, default=str, ensure_ascii=False)}" for key, value in settings.items()]


def read_lines(path: Path) -> list[Json]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def write_lines(path: Path, rows: list[Json]) -> Path:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def events(run_folder: Path, kind: str) -> list[Json]:
    return [event for event in read_lines(run_folder / "events.jsonl") if event["type"] == kind]


class Session:
    """An engine with a loaded model."""

    def __init__(self, process: subprocess.Popen[str]) -> None:
        self.process = process

    def ask(self, request: Json, reply: str) -> Json:
        assert self.process.stdin and self.process.stdout
        print(json.dumps(request, default=str), file=self.process.stdin, flush=True)
        for event in map(json.loads, self.process.stdout):
            if event["type"] == "failed":
                raise RuntimeError(event["message"])
            if event["type"] == reply:
                return event
        raise RuntimeError(f"the engine exited with {self.process.wait()}")

    def logits(self, sequences: list[list[int]], cached: bool = False, sources: list[list[int]] | None = None) -> Any:
        """One tensor for all the sequences, which run packed in one pass, or as parts of one through a cache."""
        from safetensors.torch import load

        with tempfile.NamedTemporaryFile() as file:
            request = {"type": "logits", "sequences": sequences, "sources": sources or [], "cached": cached}
            self.ask({**request, "output": file.name}, "written")
            return load(file.read())["logits"]

    def answer(self, prompt: str, **sampling: object) -> Json:
        messages = [{"role": "user", "content": prompt}]
        return self.ask({"type": "generate", "messages": messages, "sampling": sampling}, "answered")


@contextmanager
def session(
    base: Path,
    adapter: Path | None = None,
    precision: str = "fp32",
    device: str = "cpu",
    env: Mapping[str, str] | None = None,
    direction: Json | None = None,
) -> Iterator[Session]:
    torch = find_spec("torch")
    folder = os.environ.get("LUTHIER_LIBTORCH") or (torch and torch.origin and Path(torch.origin).parent)
    libraries = [f"{folder}/lib"] if folder else []
    path = ":".join([*libraries, *filter(None, [os.environ.get("LD_LIBRARY_PATH")])])
    with subprocess.Popen(
        [BINARIES / "luthier-engine"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        env={**os.environ, "LD_LIBRARY_PATH": path, **(env or {})},
    ) as process:
        engine = Session(process)
        model = {"base": base, "adapter": adapter}
        settings = {"precision": precision, "resources": {"device": device}, "direction": direction or {}}
        engine.ask({"type": "load", "model": model, **settings}, "loaded")
        yield engine
