"""Importing and tokenising a large file, beside Hugging Face datasets."""

import argparse
import csv
import json
import os
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import driver

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Real text keeps bringing new words, and Luthier remembers those that it has seen, so repeated text would flatter it.
NEW_WORDS = 0.02


def sentences(folder: Path) -> list[str]:
    """Real English, with its code, lists and line breaks."""
    texts = [row[key] for row in json.loads((folder / "chat/oasst_first_turns.json").read_text()) for key in row]
    texts += [
        turn["content"] for row in driver.read_lines(folder / "chat/oasst_messages.jsonl") for turn in row["messages"]
    ]
    texts += [(folder / name).read_text() for name in ("translation/ntrex.en", "pretrain/tinyshakespeare.txt")]
    return sorted({part for text in texts for part in re.split(r"(?<=[.?!])\s+", text) if 10 < len(part) < 600})


def rows(folder: Path) -> Iterator[dict[str, str]]:
    generator, parts = random.Random(0), [sentence.split(" ") for sentence in sentences(folder)]
    stems = sorted({word for words in parts for word in words if word.isalpha()})

    def text(count: int) -> str:
        words = [word for words in generator.choices(parts, k=count) for word in words]
        for _ in range(int(len(words) * NEW_WORDS + generator.random())):
            words[generator.randrange(len(words))] = "".join(generator.choices(stems, k=2))
        return " ".join(words)

    while True:
        yield {"prompt": text(generator.randint(1, 4)), "answer": text(generator.randint(1, 14))}


def write(folder: Path, data: Path, megabytes: int) -> None:
    with (folder / "rows.jsonl").open("w") as lines, (folder / "rows.csv").open("w", newline="") as table:
        writer, written = csv.DictWriter(table, ["prompt", "answer"]), 0
        writer.writeheader()
        for row in rows(data):
            writer.writerow(row)
            if (written := written + lines.write(json.dumps(row, ensure_ascii=False) + "\n")) >= megabytes * 10**6:
                return


def timed(command: list[str], **env: str) -> driver.Json:
    """The command's own result, with its seconds and the peak memory of its largest process."""
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | env) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        sys.exit(f"{command} failed")
    return {**json.loads(output), "seconds": time.perf_counter() - start, "mib": usage.ru_maxrss / 1024}


def measure(file: Path, arguments: argparse.Namespace) -> None:
    recipe = file.with_name("recipe.json")
    recipe.write_text(json.dumps({"task": "chat", "model": MODEL, "data": {"train": str(file), "max_length": 8192}}))
    prepare = driver.command("data", "prepare", recipe, "--json")
    peer = [
        sys.executable,
        str(Path(__file__).with_name("peers") / "tokenise_datasets.py"),
        str(file),
        f"--model={MODEL}",
    ]
    ours, again, theirs = [], [], []
    for _ in range(arguments.runs):
        with tempfile.TemporaryDirectory(dir=file.parent) as cache:
            ours.append(timed(prepare, LUTHIER_CACHE_DIR=cache))
            again.append(timed(prepare, LUTHIER_CACHE_DIR=cache))
        with tempfile.TemporaryDirectory(dir=file.parent) as cache:
            theirs += (
                [] if arguments.alone else [timed([*peer, f"--cache={cache}", *["--threads"] * arguments.threads])]
            )
    print(f"{file.suffix[1:]}, {file.stat().st_size / 1e6:,.0f} MB")
    seconds = {}
    for name, runs in [("Luthier", ours), ("Luthier, a second time", again), ("datasets", theirs)]:
        if runs:
            seconds[name], mib = (statistics.median(run[key] for run in runs) for key in ("seconds", "mib"))
            print(f"  {name:24}{seconds[name]:8.1f} s{mib:8,.0f} MiB{runs[0]['tokens']:16,} tokens", flush=True)
    if theirs:
        print(f"  Luthier is {seconds['datasets'] / seconds['Luthier']:.1f} times as fast", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench data", description=__doc__)
    parser.add_argument("--data", type=Path, default=driver.ROOT.parent / "shared/data", help="the folder of real data")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--formats", nargs="+", choices=["jsonl", "csv"], default=["jsonl", "csv"])
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", action="store_true", help="give the peer threads, in place of processes")
    parser.add_argument("--alone", action="store_true", help="without the peer")
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder")
    for megabytes in arguments.megabytes:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), arguments.data, megabytes)
            for kind in arguments.formats:
                measure(Path(folder) / f"rows.{kind}", arguments)


if __name__ == "__main__":
    main()
