"""LoRA with Transformers and PEFT at their best GPU settings: the peer of scripts/gpu-check.

Whole batches, bf16, fused attention and fused AdamW, with no recomputation and no Trainer round the loop. Prints one
JSON line. Speed counts real tokens of the steps after the warm-up.
"""

import argparse
import json
import time

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

WARMUP_STEPS = 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("tokens", help="the output of `luthier data preview --json`")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--bf16-adapter", action="store_true", help="faster, and less exact than Luthier's fp32 one")
    arguments = parser.parse_args()
    device = torch.device(arguments.device)

    with open(arguments.tokens, encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    base = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16, attn_implementation="sdpa")
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(base, lora, autocast_adapter_dtype=not arguments.bf16_adapter).to(device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=2e-4, weight_decay=0.0, fused=True)

    tokens, ends, losses = [], [], []
    for first in range(0, len(rows), arguments.batch_size):
        batch = rows[first : first + arguments.batch_size]
        # Padding on the right needs no mask, which keeps attention on its flash kernel.
        inputs = {
            key: pad_sequence([torch.tensor(row[key]) for row in batch], True, padding).to(device)
            for key, padding in [("input_ids", 0), ("labels", -100)]
        }
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(**inputs, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        tokens.append(sum(len(row["input_ids"]) for row in batch))
        ends.append(time.perf_counter())

    speed = sum(tokens[WARMUP_STEPS:]) / (ends[-1] - ends[WARMUP_STEPS - 1])
    print(json.dumps({"tokens_per_second": speed, "tokens": sum(tokens), "first_loss": losses[0]}))


if __name__ == "__main__":
    main()
