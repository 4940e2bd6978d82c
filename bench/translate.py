"""Training T5 and translating with it: Luthier and tuned Transformers in turn. Figures are medians of the runs."""

import argparse
import json
import tempfile
import time
from pathlib import Path

import driver
import race

TRAIN_ROWS, TEST_ROWS = 192, 128
LANGUAGES = {"data.source_language": "en", "data.target_language": "de"}


def excerpt(files: list[Path], rows: slice, folder: Path) -> dict[str, str]:
    for side, path in zip(["source", "target"], files, strict=True):
        (folder / side).write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[rows]))
    return {side: str(folder / side) for side in ("source", "target")}


def evaluate(model: str, data: dict[str, str]) -> driver.Json:
    start, options = time.perf_counter(), driver.assignments(LANGUAGES | {"evaluation.max_new_tokens": 128})
    [summary] = driver.results("evaluate", model, "--data", json.dumps(data), *options)
    return summary | {"bleu": summary["validation"]["bleu"], "wall_seconds": time.perf_counter() - start}


def main() -> None:
    parts, folder = ["train", "translate"], driver.ROOT.parent / "shared/data/translation"
    parser = argparse.ArgumentParser(prog="scripts/bench translate", description=__doc__)
    parser.add_argument("--files", nargs=2, type=Path, default=[folder / "ntrex.en", folder / "ntrex.de"])
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-option", action="append", default=[], help="as in --peer-option=--rows-a-pass=4")
    arguments = parser.parse_args()
    if not all(path.is_file() for path in arguments.files) or arguments.runs < 1:
        parser.error("parallel files of English and German, and at least 1 run, are needed")
    model, recipe = arguments.model, Path(__file__).with_name("translate.yaml")
    with tempfile.TemporaryDirectory() as scratch:
        for work in arguments.only:
            data = excerpt(
                arguments.files, slice(TRAIN_ROWS) if work == "train" else slice(-TEST_ROWS, None), Path(scratch)
            )

            def ours(work: str = work, data: dict[str, str] = data) -> driver.Json:
                return (
                    race.time_luthier(recipe, {"model": model, "data.train": data})
                    if work == "train"
                    else evaluate(model, data)
                )

            def theirs(work: str = work, data: dict[str, str] = data) -> driver.Json:
                return race.time_peer(
                    "translate_transformers.py", work, *data.values(), f"--model={model}", *arguments.peer_option
                )

            race.race(model, arguments.runs, ours, "Transformers", theirs)


if __name__ == "__main__":
    main()
