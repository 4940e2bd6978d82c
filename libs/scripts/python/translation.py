import torch

from .experiment import IGNORED, Json, mask_of, padded
from .model import base, model


# %% The loss of each target
def sequence_losses(rows: list[Json]) -> list[torch.Tensor]:
    """For each row, the summed loss of its target's tokens."""
    sources, labels = [row["input_ids"] for row in rows], padded([row["labels"] for row in rows], IGNORED)
    inputs = padded([[base.generation_config.decoder_start_token_id, *row["labels"][:-1]] for row in rows])
    logits = model(padded(sources), attention_mask=mask_of(sources), decoder_input_ids=inputs, use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction="none")
    return list(losses.view_as(labels).double().sum(1, keepdim=True))


def learned_tokens(row: Json) -> list[int]:
    return [len(row["labels"])]
