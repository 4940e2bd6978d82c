"""LoRA fine-tuning: Luthier and tuned TRL in turn, on the same rows. Each figure is the median of the runs."""

import argparse
from pathlib import Path

import driver
import race

BATCH_SIZE = 8


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench sft", description=__doc__)
    default_data = driver.ROOT.parent / "shared/data/chat/oasst_first_turns.json"
    parser.add_argument("data", nargs="?", type=Path, default=default_data, help="Alpaca-style JSON")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=13, help="of 8 rows each; the first 3 are not timed")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--eager", action="store_true", help="run the peer without torch.compile")
    arguments = parser.parse_args()
    if not arguments.data.exists():
        parser.error(f"{arguments.data} does not exist; name a JSON file of instruction, input and output rows")
    if arguments.steps < 4 or arguments.runs < 1:
        parser.error("at least 4 steps and 1 run are needed")

    settings = {
        "model": arguments.model,
        "data.train": arguments.data.resolve(),
        "data.limit": arguments.steps * BATCH_SIZE,
        "data.max_length": arguments.max_length,
    }
    options = [f"--model={arguments.model}", f"--steps={arguments.steps}", f"--max-length={arguments.max_length}"]
    race.race(
        arguments.model,
        arguments.runs,
        lambda: race.time_luthier(Path(__file__).with_name("sft.yaml"), settings),
        "tuned TRL",
        lambda: race.time_peer("sft_trl.py", arguments.data, "--tuned", *options, *["--eager"] * arguments.eager),
    )


if __name__ == "__main__":
    main()
