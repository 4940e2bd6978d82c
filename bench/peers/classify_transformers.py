"""A LoRA classifier with Transformers and PEFT, tuned for a CPU: the peer for classification."""

import argparse
import json
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, get_scheduler

import timing
from allocator import keep_freed_pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines: text, category")
    parser.add_argument("--model", required=True)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--padded", action="store_true", help="pad each batch, as Trainer does, in place of packing it")
    parser.add_argument("--attention", default="sdpa")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    keep_freed_pages()
    rows = [json.loads(line) for line in args.data.read_text().splitlines()]
    labels, tokenizer = sorted({row["category"] for row in rows}), AutoTokenizer.from_pretrained(args.model)
    options = {
        "num_labels": len(labels),
        "dtype": timing.DTYPE,
        "attn_implementation": args.attention,
        "use_cache": False,
    }
    model = AutoModelForSequenceClassification.from_pretrained(args.model, **options)
    model.score.weight.data.zero_()
    get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="SEQ_CLS")).train()
    if not args.eager:
        timing.compile_blocks(model)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer, clock, losses = torch.optim.AdamW(trained, 5e-5, weight_decay=0, fused=True), timing.Clock(), []
    schedule = get_scheduler("linear", optimizer, 0, len(rows) // args.batch_size)

    for first in range(0, len(rows), args.batch_size):
        batch = rows[first : first + args.batch_size]
        inputs = tokenizer([row["text"] for row in batch], padding=True, return_tensors="pt")
        clock.count(inputs)
        with torch.autocast("cpu", enabled=timing.DTYPE.itemsize == 2):
            if args.padded:
                logits = model(**inputs).logits
            else:
                # Positions that start again tell Transformers where each packed row begins.
                mask = inputs.attention_mask.bool()
                hidden = model.model(inputs.input_ids[mask][None], position_ids=(mask.cumsum(1) - 1)[mask][None])[0]
                logits = model.score(hidden[0, mask.sum(1).cumsum(0) - 1])
        targets = torch.tensor([labels.index(row["category"]) for row in batch])
        loss = torch.nn.functional.cross_entropy(logits.float(), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        clock.on_step_end()
    clock.report(sum(losses) / len(losses))


if __name__ == "__main__":
    main()
