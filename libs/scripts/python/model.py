from typing import Any

import numpy as np
import peft
import torch
import transformers

from .experiment import FILES, SETTINGS, TRAINING, accelerator, mix


# %% Model
def load_base() -> Any:
    changes, options = dict(SETTINGS["config"]), {"revision": SETTINGS["revision"], "dtype": torch.float32}
    kind = transformers.AutoModelForSeq2SeqLM if SETTINGS["task"] == "seq2seq" else transformers.AutoModelForCausalLM
    if labels := changes.pop("labels", None):
        kind, options["ignore_mismatched_sizes"] = transformers.AutoModelForSequenceClassification, True
        changes |= {"id2label": dict(enumerate(labels)), "label2id": {label: at for at, label in enumerate(labels)}}
    if SETTINGS["quantization"]:
        is_nf4 = SETTINGS["quantization"] == "nf4"
        bits = transformers.BitsAndBytesConfig(load_in_4bit=is_nf4, load_in_8bit=not is_nf4, bnb_4bit_quant_type="nf4")
        options |= {"quantization_config": bits, "device_map": {"": accelerator.device}}
    # A model with random weights lies among the files.
    base = kind.from_pretrained(SETTINGS["model"] or FILES / "model", **changes, **options)
    if SETTINGS["vocabulary"] > base.config.vocab_size:
        base.resize_token_embeddings(SETTINGS["vocabulary"])
    if SETTINGS["new_head"]:
        torch.nn.init.zeros_(base.score.weight)
    if TRAINING["recompute"]:
        base.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    return base


def with_adapter(base: Any) -> Any:
    lora = SETTINGS["lora"]
    if start := SETTINGS["adapter"]:
        name, revision = start["name"], start["revision"]
        config = peft.LoraConfig.from_pretrained(name, revision=revision)
        config.task_type, config.lora_dropout = None, lora["lora_dropout"] if lora else 0.0
        adapted = peft.PeftModel.from_pretrained(base, name, revision=revision, config=config, is_trainable=True)
        return adapted if lora else adapted.merge_and_unload().requires_grad_()
    if not lora:
        return base
    adapted = peft.get_peft_model(base, peft.LoraConfig(**lora))
    for name, weight in adapted.named_parameters():
        if ".lora_A." in name:
            key = mix(TRAINING["seed"], mix(*name.replace(".default", "").encode()))
            uniform = (mix(key, np.arange(weight.numel())) >> np.uint64(11)) / 2**53
            weight.data.copy_(torch.tensor((2 * uniform - 1) / weight.shape[1] ** 0.5).view_as(weight))
    return adapted


def choose_trained(base: Any) -> None:
    """The layers that take no adapter are trained whole."""
    for module in (SETTINGS["lora"] or {}).get("exclude_modules", []):
        layer = base.get_submodule(module)
        if not hasattr(layer, "original_module"):
            layer.requires_grad_()
    for name, weight in base.named_parameters():
        if any(part in name for part in SETTINGS["frozen"]):
            weight.requires_grad_(False)


def add_noise(base: Any) -> None:
    """NEFTune, and the dropout that Transformers' rotary models lack."""

    def noisy(module: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
        bound = SETTINGS["neftune"] * module.training / output[0].numel() ** 0.5
        return output + torch.empty_like(output).uniform_(-bound, bound)

    def dropped(module: Any, _: Any, output: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.dropout(output, SETTINGS["residual_dropout"], module.training)

    for name, module in base.named_modules():
        is_embedding = name.endswith(("embed_tokens", "embed_in", "wte"))
        if SETTINGS["neftune"] and is_embedding:
            module.register_forward_hook(noisy)
        if SETTINGS["residual_dropout"] and (is_embedding or name.endswith(("o_proj", "mlp", "attention.dense"))):
            module.register_forward_hook(dropped)


tokenizer = transformers.AutoTokenizer.from_pretrained(FILES / "model")
base = load_base()
base.generation_config = transformers.GenerationConfig.from_pretrained(FILES / "model")
model = with_adapter(base)
choose_trained(base)
add_noise(base)
model = accelerator.prepare(model)
