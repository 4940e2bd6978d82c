"""An experiment's folder with the modules, and so the names, that H2O LLM Studio gives its checkpoints."""

import json

import bitsandbytes as bnb
import torch
from peft import LoraConfig, get_peft_model

import reference


class Model(torch.nn.Module):
    def __init__(self, backbone, head, outputs):
        super().__init__()
        self.backbone, self.head = backbone, head
        if head:
            setattr(self, f"{head}_head", torch.nn.Linear(backbone.config.vocab_size, outputs, bias=False))

    def forward(self, ids):
        logits = self.backbone(torch.tensor([ids])).logits[0]
        return getattr(self, f"{self.head}_head")(logits[-1]) if self.head else logits


def quantised(name, weight, kind):
    """The entries that bitsandbytes saves; `weight` becomes what it computes with."""
    if kind == "int8":
        codes, scales, _ = bnb.functional.int8_vectorwise_quant(weight.half())
        weight.copy_(bnb.functional.int8_vectorwise_dequant(codes, scales).half())
        return {name: codes, name.replace(".weight", ".SCB"): scales}
    codes, state = bnb.functional.quantize_4bit(weight.half(), blocksize=64, quant_type="nf4")
    weight.copy_(bnb.functional.dequantize_4bit(codes, state))
    return {name: codes, **{f"{name}.{key}": value for key, value in state.as_dict(packed=True).items()}}


@torch.no_grad()
def make_run(folder, base, lora=True, dtype="float32", head=None, outputs=1, dataset=None, training=None, added=0):
    """Gives the model that it holds."""
    torch.manual_seed(1)
    backbone, training = reference.load(base), {"lora": lora, "lora_r": 2, "lora_alpha": 16, **(training or {})}
    is_neox = backbone.config.model_type == "gpt_neox"
    if added:
        backbone.resize_token_embeddings(backbone.config.vocab_size + added, mean_resizing=False)
    if lora:
        options = {"use_dora": training.get("use_dora", False), "init_lora_weights": False}
        linears = [name for name, layer in backbone.named_modules() if isinstance(layer, torch.nn.Linear)]
        targets = [name.split(".")[-1] for name in linears if "head" not in name or is_neox]
        backbone = get_peft_model(backbone, LoraConfig(r=2, lora_alpha=16, target_modules=targets, **options))
    model = Model(backbone, head, outputs).eval()
    for name, parameter in model.named_parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.02 * (not lora or "embed" in name or "magnitude" in name))
    # Its name before Transformers 5.
    weights = {
        name.replace("lm_head", "embed_out" if is_neox else "lm_head"): t for name, t in model.state_dict().items()
    }
    for name in [name for name in weights if name.endswith("base_layer.weight") and dtype.startswith("int")]:
        weights |= quantised(name, weights[name], dtype)
    folder.mkdir()
    torch.save({"model": weights}, folder / "checkpoint.pth")
    config = {
        "experiment_name": "quiet-lute",
        "llm_backbone": str(base),
        "problem_type": f"text_causal_{head or 'language'}_modeling",
        "architecture": {"backbone_dtype": dtype, "pretrained_weights": "/gone/checkpoint.pth"},
        "dataset": {"train_dataframe": "/gone/train.pq", "num_classes": outputs, **(dataset or {})},
        "tokenizer": {"max_length": 128, "add_prompt_answer_tokens": bool(added)},
        "training": training,
    }
    (folder / "cfg.yaml").write_text(json.dumps(config))
    return model
