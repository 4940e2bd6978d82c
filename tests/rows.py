"""Made-up rows for each task."""

import random

from random_models import sentence


def pairs(count):
    """Known fault 12: answers of very different lengths."""
    generator = random.Random(1)
    return [
        {
            "prompt": sentence(generator, 2, 9),
            "chosen": sentence(generator, 1, 3),
            "rejected": sentence(generator, 2, 30),
        }
        for _ in range(count)
    ]


def judged(count):
    """Text with every kind of label and score."""
    generator, rows = random.Random(2), []
    for _ in range(count):
        text = sentence(generator, 2, 12)
        flags = {word: int(word in text) for word in ("no", "ring", "a")}
        kind = ["soft", "loud", "mixed"][len(text) % 3]
        rows.append({"text": text, "other": sentence(generator, 1, 5), "kind": kind, "size": len(text) / 20, **flags})
    return rows


HEADS = {
    "words": {"task": "classification", "data.columns": {"text": "text", "label": "kind"}},
    "binary": {"task": "classification", "data.columns": {"text": "text", "text_pair": "other", "label": "no"}},
    "several": {"task": "classification", "data.columns": {"text": "text", "label": ["no", "ring", "a"]}},
    "number": {"task": "regression", "data.columns": {"text": "text", "score": "size"}},
    "numbers": {
        "task": "regression",
        "data.columns": {"text": "text", "score": ["size", "no"]},
        "training.loss": "mae",
    },
}
