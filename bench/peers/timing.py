"""What the training peers share: their clock, their fastest way to load a model, and their report."""

import json
import resource
import time
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

WARMUP_STEPS = 3
# Without the instructions, bf16 is many times slower than fp32.
DTYPE = torch.bfloat16 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []
        self.tokens = [0]

    def count(self, inputs: dict[str, Any]) -> None:
        mask = inputs.get("attention_mask")
        self.tokens[-1] += int(mask.sum()) if mask is not None else inputs["input_ids"].numel()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.step_ends.append(time.perf_counter())
        self.tokens.append(0)

    def report(self, loss: float, **more: float) -> None:
        """One JSON line. Speed counts real tokens (no padding) of the steps after the warm-up."""
        speed = sum(self.tokens[WARMUP_STEPS:]) / (self.step_ends[-1] - self.step_ends[WARMUP_STEPS - 1])
        mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        figures = {"tokens_per_second": speed, "tokens": sum(self.tokens), "peak_rss_mib": mib, "mean_loss": loss}
        print(json.dumps(figures | more))


def timed(trainer: Any) -> None:
    """Trains with a Transformers trainer, and reports."""
    clock, step = Clock(), trainer.training_step

    def counted_step(model: torch.nn.Module, inputs: dict[str, Any], *rest: Any, **more: Any) -> torch.Tensor:
        clock.count(inputs)
        return step(model, inputs, *rest, **more)

    trainer.training_step = counted_step
    trainer.add_callback(clock)
    clock.report(trainer.train().training_loss)


def compile_blocks(model: Any) -> None:
    for layer in model.model.layers:
        layer.compile(dynamic=True)
