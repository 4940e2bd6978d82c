"""GPTs from scratch: Luthier and PyTorch in turn. Each figure is the median of the runs."""

import argparse
from pathlib import Path

import driver
import race

HERE = Path(__file__).parent


def main() -> None:
    parts = ["speed", "shakespeare"]
    parser = argparse.ArgumentParser(prog="scripts/bench pretrain", description=__doc__)
    default_text = driver.ROOT.parent / "shared/data/pretrain/tinyshakespeare.txt"
    parser.add_argument("text", nargs="?", type=Path, default=default_text)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--peer-option", action="append", default=[], help="as in --peer-option=--eager")
    arguments = parser.parse_args()
    if not arguments.text.is_file() or arguments.runs < 1:
        parser.error("a text file and at least 1 run are needed")
    text = arguments.text.resolve()
    if "speed" in arguments.only:
        race.race(
            None,
            arguments.runs,
            lambda: race.time_luthier(HERE / "pretrain.yaml", {"data.train": text}),
            "tuned PyTorch",
            lambda: race.time_peer("gpt_torch.py", HERE / "pretrain.yaml", text, "--tuned", *arguments.peer_option),
        )
    if "shakespeare" in arguments.only:
        seeds = iter(range(1337, 1337 + arguments.runs))
        race.race(
            None,
            arguments.runs,
            lambda: race.time_luthier(HERE / "shakespeare.yaml", {"data.train": text, "training.seed": next(seeds)}),
            "plain PyTorch",
            lambda: race.time_peer("gpt_torch.py", HERE / "shakespeare.yaml", text),
        )


if __name__ == "__main__":
    main()
