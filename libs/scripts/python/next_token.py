import torch

from .experiment import TRAINING, Json, scorers
from .token_losses import learned_tokens, sequence_losses


# %% Objective
def measure(rows: list[Json]) -> torch.Tensor:
    """`[rows, 1]`: the sum of each row's losses."""
    return torch.stack([losses.sum(0, keepdim=True) for losses in sequence_losses(rows)])


def loss_of(outputs: torch.Tensor, rows: list[Json], kind: str = TRAINING["loss"]) -> torch.Tensor:
    counts = outputs.new_tensor([[sum(learned_tokens(row))] for row in rows])
    return (outputs / counts).mean() if kind == "row_mean" else outputs.sum() / counts.sum()


scorers.append(lambda outputs, rows: {"perplexity": loss_of(outputs, rows, "token_mean").exp()})
