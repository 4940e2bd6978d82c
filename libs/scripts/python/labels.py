import numpy as np
import scipy.stats
import sklearn.metrics
import torch

from .experiment import SETTINGS, TRAINING, Json, mask_of, padded, scorers
from .model import base, model

# %% Objective
LOSSES = {
    "cross_entropy": torch.nn.functional.cross_entropy,
    "binary_cross_entropy": torch.nn.functional.binary_cross_entropy_with_logits,
    "mse": torch.nn.functional.mse_loss,
    "mae": torch.nn.functional.l1_loss,
}
# Rows are padded on the left, and no id counts as padding, so the head reads each row's true last token.
base.config.pad_token_id = -1


def measure(rows: list[Json]) -> torch.Tensor:
    """`[rows, labels]`: the head's outputs."""
    texts = [row["input_ids"] for row in rows]
    ids, mask = padded(texts, side="left"), mask_of(texts, "left")
    positions = (mask.cumsum(1) - 1).relu()
    return model(input_ids=ids, attention_mask=mask, position_ids=positions, use_cache=False).logits.double()


def loss_of(outputs: torch.Tensor, rows: list[Json]) -> torch.Tensor:
    return LOSSES[TRAINING["loss"]](outputs, outputs.new_tensor([row["target"] for row in rows]))


def head_scores(outputs: torch.Tensor, rows: list[Json]) -> Json:
    """Each is the mean over the labels for which it is defined."""
    due, given = np.array([row["target"] for row in rows]), outputs.cpu().numpy()
    varied = [label for label in range(due.shape[1]) if np.ptp(due[:, label]) > 0]
    if SETTINGS["task"] == "regression":
        scores = {"mse": np.mean((given - due) ** 2), "mae": np.mean(abs(given - due))}
        for name, correlate in [("pearson", scipy.stats.pearsonr), ("spearman", scipy.stats.spearmanr)]:
            scores[name] = np.mean([correlate(given[:, label], due[:, label]).statistic for label in varied])
        return scores
    is_single = SETTINGS["config"]["problem_type"] == "single_label_classification"
    chances = (outputs.softmax(1) if is_single else outputs.sigmoid()).cpu().numpy()
    chosen = np.eye(due.shape[1])[given.argmax(1)] if is_single else (given > 0).astype(float)
    used = [label for label in range(due.shape[1]) if (due + chosen)[:, label].any()]
    return {
        "accuracy": np.mean((chosen == due).all(1) if is_single else chosen == due),
        "f1": np.mean([sklearn.metrics.f1_score(due[:, label], chosen[:, label]) for label in used]),
        "auc": np.mean([sklearn.metrics.roc_auc_score(due[:, label], chances[:, label]) for label in varied]),
        "log_loss": loss_of(outputs, rows),
    }


scorers.append(head_scores)
