import numpy as np
import sacrebleu
import torch

from .experiment import EVALUATION, SETTINGS, Json, mask_of, padded, scorers
from .model import base, tokenizer

# %% Generated answers
# The settings that a model was published with give way to the experiment's.
GENERATION = {
    "max_new_tokens": EVALUATION["max_new_tokens"],
    "min_new_tokens": EVALUATION["min_new_tokens"],
    "max_time": EVALUATION["max_seconds"],
    "num_beams": EVALUATION["beams"],
    "repetition_penalty": float(EVALUATION["repetition_penalty"]),
    "do_sample": EVALUATION["temperature"] > 0,
    "length_penalty": 1.0,
    "early_stopping": False,
    "no_repeat_ngram_size": 0,
    "forced_eos_token_id": None,
}
if GENERATION["do_sample"]:
    GENERATION |= {key: EVALUATION[key] for key in ("temperature", "top_k", "top_p")}


def answer_and_target(row: Json) -> tuple[str, str]:
    """Of plain text, the model gets the first half."""
    if SETTINGS["task"] == "seq2seq":
        prompt, given, target = row["input_ids"], 1, row["target"]
    else:
        ids, given = row["sequences"][-1]["input_ids"], row["prompt_tokens"]
        prompt, target = ids[:given], row["target"] or tokenizer.decode(ids[given:])
    room = getattr(base.config, "max_position_embeddings", 16384) - given
    options = GENERATION | {"max_new_tokens": min(GENERATION["max_new_tokens"], room)}
    output = base.generate(padded([prompt]), attention_mask=mask_of([prompt]), **options)
    languages = getattr(tokenizer, "id_to_lang_token", {})  # M2M100 may not count them as special
    written = [token for token in output[0, given:].tolist() if token not in languages]
    answer = tokenizer.decode(written, skip_special_tokens=True).rstrip("\ufffd")
    for stop in EVALUATION["stop"]:
        answer = answer.split(stop)[0]
    return answer.strip(), target.strip()


def text_scores(_: torch.Tensor, rows: list[Json]) -> Json:
    pairs = [answer_and_target(row) for row in rows]
    answers, targets = map(list, zip(*pairs, strict=True))
    scores = {
        "bleu": sacrebleu.corpus_bleu(answers, [targets], tokenize=EVALUATION["bleu_tokenizer"] or "13a").score,
        "chrf": sacrebleu.corpus_chrf(answers, [targets]).score,
        "exact_match": np.mean([answer == target for answer, target in pairs]),
    }
    for name, kind in [("rouge1", "rouge1"), ("rouge2", "rouge2"), ("rouge_l", "rougeL")]:
        if name in EVALUATION["metrics"]:
            from rouge_score.rouge_scorer import RougeScorer

            scores[name] = np.mean([RougeScorer([kind]).score(due, given)[kind].fmeasure for given, due in pairs])
    return scores


scorers.append(text_scores)
