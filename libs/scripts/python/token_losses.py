import torch

from .experiment import IGNORED, Json, mask_of, padded
from .model import model


# %% The loss of each sequence
def sequence_losses(rows: list[Json]) -> list[torch.Tensor]:
    """For each row, the summed loss of each of its sequences. A token is predicted from those before it."""
    sequences = [sequence for row in rows for sequence in row["sequences"]]
    inputs = [sequence["input_ids"][:-1] for sequence in sequences]
    labels = padded([sequence["labels"][1:] for sequence in sequences], IGNORED)
    logits = model(input_ids=padded(inputs), attention_mask=mask_of(inputs), use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return list(losses.view_as(labels).double().sum(1).split([len(row["sequences"]) for row in rows]))


def learned_tokens(row: Json) -> list[int]:
    return [sum(label != IGNORED for label in sequence["labels"]) for sequence in row["sequences"]]
