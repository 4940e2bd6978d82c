"""Models with random weights, and made-up text for them, so that checks need no network."""

import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast, Qwen2Tokenizer

from driver import Json

WORDS = "yes no the a maple spruce string bridge neck fret tunes holds bends rings loud soft café 日本 12 3.5"
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TINY = {
    "hidden_size": 64,
    "intermediate_size": 88,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
SCALED = {"factor": 4.0, "rope_theta": 500.0, "original_max_position_embeddings": 128}
# Between them, every feature of the decoder.
ARCHITECTURES: dict[str, Json] = {
    "llama": {
        **TINY,
        "tie_word_embeddings": True,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": {**SCALED, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    },
    "mistral": {
        **TINY,
        "sliding_window": 9,
        "hidden_act": "gelu",
        "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 10000.0},
    },
    "qwen2": {**TINY, "use_sliding_window": True, "sliding_window": 7, "max_window_layers": 1},
    "qwen3": {**TINY, "head_dim": 24, "rope_parameters": {**SCALED, "rope_type": "yarn"}},
    "gemma2": {
        **TINY,
        "head_dim": 24,
        "sliding_window": 9,
        "query_pre_attn_scalar": 12,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 5.0,
    },
    "gemma3_text": {
        **TINY,
        "head_dim": 16,
        "sliding_window": 9,
        "query_pre_attn_scalar": 20,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 5000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        },
    },
    "phi3": {
        **TINY,
        "pad_token_id": None,
        "sliding_window": 40,
        "max_position_embeddings": 2048,
        "original_max_position_embeddings": 512,
        "rope_parameters": {
            "rope_type": "longrope",
            "partial_rotary_factor": 0.5,
            "short_factor": [1.0, 1.5, 2.0, 3.0],
            "long_factor": [4.0] * 4,
        },
    },
    "gpt_neox": {key: value for key, value in TINY.items() if key != "num_key_value_heads"},
    "gpt2": {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 512},
}


def sentence(generator: random.Random, least: int, most: int) -> str:
    return " ".join(generator.choices(WORDS.split(), k=generator.randint(least, most)))


def conversations(count: int, seed: int = 0, most_words: int = 20, most_turns: int = 2) -> list[Json]:
    generator = random.Random(seed)

    def turns() -> list[Json]:
        roles = ["user", "assistant"] * generator.randint(1, most_turns)
        return [{"role": role, "content": sentence(generator, 2, most_words)} for role in roles]

    return [{"messages": turns()} for _ in range(count)]


def make_tokenizer(
    template: str | None = CHATML,
    eos: str = "<|im_end|>",
    specials: tuple[str, ...] = ("<|im_start|>", "<|im_end|>"),
    sentencepiece: bool = False,
) -> Any:
    """Byte-level BPE, or one that marks spaces and adds a BOS as Llama 2's does.

    The first splits text as Qwen's does, since AutoTokenizer imposes that on every qwen2 model.
    """
    tokenizer = Tokenizer(models.BPE())
    if sentencepiece:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.pre_tokenizer = pre_tokenizers.Split("▁", "merged_with_next")
        tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
        alphabet = [chr(code) for code in range(10, 127)]
    else:
        qwen = Qwen2Tokenizer().backend_tokenizer
        tokenizer.normalizer, tokenizer.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=["<s>", "</s>", *specials], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([sentence(random.Random(0), 500, 500)], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token=eos, pad_token=eos, chat_template=template
    )


def make_model(folder: Path, architecture: str = "llama", tokenizer: Any = None, **changes: object) -> Path:
    tokenizer = tokenizer or make_tokenizer()
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(architecture, **{**ARCHITECTURES[architecture], **tokens, **changes})
    )
    with torch.no_grad():
        # Fresh norms and biases are all ones and zeros, and fresh attention is flat, which would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
