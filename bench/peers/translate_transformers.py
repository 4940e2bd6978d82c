"""Full fine-tuning of T5, or greedy translation, in Transformers: the peer for `scripts/bench translate`."""

import argparse
import json
import resource
import time
from pathlib import Path
from typing import Any

import sacrebleu
import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from allocator import keep_freed_pages
from timing import DTYPE, Clock

MAX_LENGTH, BATCH_SIZE = 128, 16
PREFIX = "translate English to German: "
Pairs = list[tuple[str, str]]


def translate(pairs: Pairs, tokenizer: Any, name: str, size: int) -> None:
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=DTYPE)
    pairs, start, translations = sorted(pairs, key=lambda pair: len(pair[0])), time.perf_counter(), []
    for first in range(0, len(pairs), size):
        batch = tokenizer([source for source, _ in pairs[first : first + size]], padding=True, return_tensors="pt")
        generated = model.generate(**batch, max_new_tokens=MAX_LENGTH, num_beams=1, do_sample=False)
        translations += tokenizer.batch_decode(generated, skip_special_tokens=True)
    speed, mib = len(pairs) / (time.perf_counter() - start), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    bleu = sacrebleu.corpus_bleu(translations, [[target for _, target in pairs]]).score
    print(json.dumps({"answers_per_second": speed, "bleu": bleu, "peak_rss_mib": mib}))


def train(pairs: Pairs, tokenizer: Any, name: str, size: int) -> None:
    model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).train()
    optimizer, clock, losses = torch.optim.AdamW(model.parameters(), 1e-4, weight_decay=0, fused=True), Clock(), []
    for first in range(0, len(pairs), BATCH_SIZE):
        rows, passes = sorted(pairs[first : first + BATCH_SIZE], key=lambda pair: len(pair[1])), []
        for at in range(0, len(rows), size):
            sources, targets = map(list, zip(*rows[at : at + size], strict=True))
            options = {"padding": True, "truncation": True, "max_length": MAX_LENGTH, "return_tensors": "pt"}
            passes.append(batch := tokenizer(sources, text_target=targets, **options))
            batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
            clock.count(batch)
            clock.count({"attention_mask": batch["labels"] != -100})
        counts = [int((batch["labels"] != -100).sum()) for batch in passes]
        losses.append(0.0)
        for batch, count in zip(passes, counts, strict=True):
            with torch.autocast("cpu", torch.bfloat16, enabled=torch.bfloat16 == DTYPE):
                loss = model(**batch, use_cache=False).loss * count / sum(counts)
            loss.backward()
            losses[-1] += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        clock.on_step_end()
    clock.report(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", choices=["train", "translate"])
    parser.add_argument("files", type=Path, nargs=2, help="English and German")
    parser.add_argument("--model", default="google-t5/t5-small")
    parser.add_argument("--rows-a-pass", type=int, help="of like length")
    arguments = parser.parse_args()
    keep_freed_pages()
    english, german = (path.read_text(encoding="utf-8").strip().split("\n") for path in arguments.files)
    pairs = [(PREFIX + source.strip(), target.strip()) for source, target in zip(english, german, strict=True)]
    work, size = (train, 4) if arguments.work == "train" else (translate, 32)
    work(pairs, AutoTokenizer.from_pretrained(arguments.model), arguments.model, arguments.rows_a_pass or size)


if __name__ == "__main__":
    main()
