"""Imports and tokenises prompt and answer rows with Hugging Face datasets, on every core."""

import argparse
import json
import os
from typing import Any

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("--model", required=True)
parser.add_argument("--cache", required=True)
parser.add_argument(
    "--threads", action="store_true", help="the tokenizer's threads, in place of a process for each core"
)
arguments = parser.parse_args()
os.environ["TOKENIZERS_PARALLELISM"] = str(arguments.threads).lower()

import datasets  # noqa: E402
import pyarrow.compute  # noqa: E402
from transformers import AutoTokenizer  # noqa: E402

tokenizer = AutoTokenizer.from_pretrained(arguments.model)


def tokenise(rows: dict[str, list[str]]) -> dict[str, Any]:
    """One rendering and one encoding for each row, without offsets; no labels are made."""
    chats = [
        [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
        for prompt, answer in zip(rows["prompt"], rows["answer"], strict=True)
    ]
    texts = tokenizer.apply_chat_template(chats, tokenize=False)
    return {
        "input_ids": [row.ids for row in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)]
    }


datasets.disable_progress_bars()
kind, options = ("csv", {"keep_default_na": False}) if arguments.file.endswith(".csv") else ("json", {})
rows = datasets.load_dataset(kind, data_files=arguments.file, split="train", cache_dir=arguments.cache, **options)
processes = None if arguments.threads else len(os.sched_getaffinity(0))
rows = rows.map(tokenise, batched=True, num_proc=processes, remove_columns=rows.column_names)
tokens = sum(
    pyarrow.compute.sum(pyarrow.compute.list_value_length(part)).as_py() for part in rows.data["input_ids"].chunks
)
print(json.dumps({"rows": len(rows), "tokens": tokens}))
