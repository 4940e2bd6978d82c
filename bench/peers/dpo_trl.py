"""DPO with TRL and PEFT, tuned for a CPU: the peer for preference training."""

import argparse
import json
import tempfile
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import timing
from allocator import keep_freed_pages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="JSON Lines: prompt, chosen, rejected")
    parser.add_argument("--model", required=True)
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--pass-size", type=int, default=2, help="pairs in one pass; more are padded more")
    parser.add_argument("--loss", default="sigmoid")
    parser.add_argument("--eager", action="store_true", help="leave out torch.compile")
    args = parser.parse_args()
    keep_freed_pages()
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    rows = map(json.loads, args.data.read_text().splitlines())
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=timing.DTYPE, attn_implementation="eager")
    if not args.eager:
        timing.compile_blocks(model)
    config = DPOConfig(
        tempfile.mkdtemp(),
        use_cpu=True,
        bf16=timing.DTYPE.itemsize == 2,
        per_device_train_batch_size=args.pass_size,
        gradient_accumulation_steps=args.batch_size // args.pass_size,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        loss_type=args.loss,
        max_length=512,
        num_train_epochs=1,
        learning_rate=5e-5,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{key: [{"role": role, "content": row[key]}] for key, role in roles.items()} for row in rows]
    lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    timing.timed(DPOTrainer(model, args=config, train_dataset=Dataset.from_list(data), peft_config=lora))


if __name__ == "__main__":
    main()
