"""PEFT's merge and save, in the base model's own bf16. Usage: ADAPTER OUT"""

import sys

import torch
from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

adapter, output = sys.argv[1:]
base = AutoModelForCausalLM.from_pretrained(
    PeftConfig.from_pretrained(adapter).base_model_name_or_path, dtype=torch.bfloat16
)
PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(output)
AutoTokenizer.from_pretrained(adapter).save_pretrained(output)
