import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator

# %% Settings
Json = dict[str, Any]
SETTINGS: Json = {}
TRAINING, EVALUATION = SETTINGS["training"], SETTINGS["evaluation"]
FILES = Path(globals().get("__file__", "")).parent / SETTINGS["files"]
IGNORED = -100  # the label of a token that is not learned

on_gpu = SETTINGS["device"] != "cpu" and torch.cuda.is_available()
precision = TRAINING["precision"]
if precision == "auto":
    precision = "bf16" if on_gpu and torch.cuda.is_bf16_supported() else "fp32"
accelerator = Accelerator(cpu=not on_gpu, mixed_precision="no" if precision == "fp32" else precision)
torch.manual_seed(TRAINING["seed"])


# %% Data
def read_rows(name: str) -> list[Json]:
    with (FILES / name).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def padded(rows: list[list[int]], value: int = 0, side: str = "right") -> torch.Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side).to(accelerator.device)


def mask_of(rows: list[list[int]], side: str = "right") -> torch.Tensor:
    return padded([[1] * len(row) for row in rows], side=side)


def mix(*counters: Any) -> np.ndarray:
    """SplitMix64 of some counters. The order of rows and an adapter's first values follow from it, as in Luthier."""
    state = np.zeros(1, np.uint64)
    for counter in counters:
        state = (state ^ np.asarray(counter, np.uint64)) + np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def in_passes(rows: list[Json]) -> list[list[Json]]:
    size = TRAINING["micro_batch_size"]
    return [rows[first : first + size] for first in range(0, len(rows), size)]


train_rows, validation_rows = read_rows("train.jsonl"), read_rows("validation.jsonl")
# Each gives scores by name, from the validation rows and what the model measured for them.
scorers: list[Callable[[torch.Tensor, list[Json]], Json]] = []
