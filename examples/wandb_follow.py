"""Sends a run's metrics to Weights & Biases, as it trains or afterwards. It needs `pip install wandb`."""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import wandb
import yaml  # type: ignore[import-untyped]


def events(run: Path) -> Iterator[dict[str, Any]]:
    """Until the run succeeds, pauses or fails."""
    with (run / "events.jsonl").open(encoding="utf-8") as file:
        while True:
            has_ended, start = (run / "summary.json").exists(), file.tell()
            if (line := file.readline()).endswith("\n"):
                yield json.loads(line)
            elif has_ended:
                return
            else:
                file.seek(start)
                time.sleep(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="the run's folder")
    parser.add_argument("--project")
    parser.add_argument("--entity")
    arguments = parser.parse_args()
    recipe = yaml.safe_load((arguments.run / "recipe.yaml").read_text(encoding="utf-8"))
    name = recipe["name"] or arguments.run.resolve().name
    with wandb.init(project=arguments.project, entity=arguments.entity, name=name, config=recipe) as tracked:
        for event in events(arguments.run):
            if event["type"] == "step":
                points = {key: event[key] for key in ("loss", "learning_rate", "gradient_norm")} | event.get(
                    "scores", {}
                )
                tracked.log({f"train/{key}": value for key, value in points.items()}, step=event["step"])
            elif event["type"] == "evaluated":
                tracked.log({f"validation/{key}": value for key, value in event["scores"].items()}, step=event["step"])


if __name__ == "__main__":
    main()
