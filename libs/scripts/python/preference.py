import torch

from .experiment import SETTINGS, TRAINING, Json, in_passes, scorers, train_rows, validation_rows
from .model import model
from .token_losses import learned_tokens, sequence_losses

# %% Objective
PREFERENCE = SETTINGS["preference"]


def measure(rows: list[Json]) -> torch.Tensor:
    """`[rows, 2]`: the log-probabilities of the rejected and the chosen answer."""
    return -torch.stack(sequence_losses(rows))


def gains_of(outputs: torch.Tensor, rows: list[Json]) -> torch.Tensor:
    """Over the starting model, for a loss that compares with it."""
    gains = outputs - outputs.new_tensor([row.get("reference", [0, 0]) for row in rows])
    lengths = outputs.new_tensor([learned_tokens(row) for row in rows])
    return gains / lengths if PREFERENCE["log_probability"] == "mean" else gains


def chosen_loss(outputs: torch.Tensor, rows: list[Json]) -> torch.Tensor:
    return -outputs[:, 1].sum() / sum(learned_tokens(row)[1] for row in rows)


def loss_of(outputs: torch.Tensor, rows: list[Json]) -> torch.Tensor:
    rejected, chosen = gains_of(outputs, rows).unbind(1)
    lead, beta, kind = chosen - rejected, PREFERENCE["beta"], TRAINING["loss"]
    if kind == "hinge":
        losses = (1 - beta * lead).relu()
    elif kind == "ipo":
        losses = (lead - 0.5 / beta).square()
    elif kind == "kto_pair":
        # The first drift is zero but for rounding, which must not decide its gradient.
        rejected_drift, chosen_drift = (side.mean().clamp(min=-1e-5) for side in (rejected, chosen))
        losses = (beta * torch.cat([rejected_drift - chosen, rejected - chosen_drift])).sigmoid()
    elif kind == "orpo":
        against_chosen, against_rejected = ((-side.clamp(max=-1e-12).expm1()).log() for side in (chosen, rejected))
        losses = -beta * torch.nn.functional.logsigmoid(lead - against_chosen + against_rejected)
    else:
        losses = -torch.nn.functional.logsigmoid(beta * lead - (PREFERENCE["margin"] or 0))
    return losses.mean() + PREFERENCE["likelihood_weight"] * chosen_loss(outputs, rows)


def preference_scores(outputs: torch.Tensor, rows: list[Json]) -> Json:
    rejected, chosen = (PREFERENCE["beta"] * gains_of(outputs, rows)).unbind(1)
    return {
        "accuracy": (chosen > rejected).double().mean(),
        "margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
        "perplexity": chosen_loss(outputs, rows).exp(),
    }


scorers.append(preference_scores)
if TRAINING["loss"] == "kto_pair":
    TRAINING["micro_batch_size"] = TRAINING["batch_size"]  # each row's loss depends on all the others
if TRAINING["loss"] in ("dpo", "hinge", "ipo", "kto_pair"):
    model.eval()
    with torch.no_grad():
        for some in in_passes(train_rows + validation_rows):
            for row, reference in zip(some, measure(some).tolist(), strict=True):
                row["reference"] = reference
