"""Encoder-decoder models with random weights. All but BART ship only SentencePiece files, which are trained here."""

import io
import json
import random
from pathlib import Path

import sentencepiece
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer

from driver import Json
from random_models import sentence

T5 = {"d_model": 48, "d_kv": 16, "d_ff": 72, "num_layers": 3, "num_decoder_layers": 2, "num_heads": 4}
T5 |= {"relative_attention_num_buckets": 16, "relative_attention_max_distance": 32, "decoder_start_token_id": 0}
BART = {"d_model": 48, "encoder_layers": 2, "decoder_layers": 3, "max_position_embeddings": 256}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 2, "encoder_ffn_dim": 72, "decoder_ffn_dim": 56}
SCALED = {**BART, "scale_embedding": True, "encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
NLLB_CODES = ["arb_Arab", "deu_Latn", "eng_Latn", "zho_Hans", "zho_Hant"]
# Each with its model type, its config, and its tokenizer's class.
TRANSLATORS: dict[str, tuple[str, Json, str]] = {
    "t5": ("t5", T5, "T5Tokenizer"),
    "flan": ("t5", {**T5, "feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}, "T5Tokenizer"),
    "mt5": ("mt5", T5, "T5Tokenizer"),
    "bart": ("bart", BART, "BartTokenizer"),
    "mbart": ("mbart", SCALED, "MBartTokenizer"),
    "mbart50": ("mbart", {**SCALED, "decoder_start_token_id": 2}, "MBart50Tokenizer"),
    "marian": ("marian", {**SCALED, "activation_function": "swish"}, "MarianTokenizer"),
    "m2m_100": ("m2m_100", SCALED, "M2M100Tokenizer"),
    "nllb": ("m2m_100", SCALED, "NllbTokenizer"),
}


def translations(count: int, seed: int = 0, most_words: int = 14) -> list[Json]:
    """A target is its source's words backwards, so that there is something to learn."""
    generator = random.Random(seed)
    sources = [sentence(generator, 1, most_words) for _ in range(count)]
    return [{"source": source, "target": " ".join(source.split()[::-1]) + "."} for source in sources]


def corpus(seed: int) -> list[str]:
    generator = random.Random(seed)
    return [sentence(generator, 3, 12) + "." for _ in range(300)] + ["translate English to German: summarize"] * 20


def train_pieces(path: Path, seed: int = 0, **options: object) -> list[str]:
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(corpus(seed)),
        model_writer=model,
        vocab_size=64,
        hard_vocab_limit=False,
        character_coverage=1.0,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    path.write_bytes(model.getvalue())
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return [pieces.id_to_piece(number) for number in range(3, len(pieces))]


def write_vocabulary(folder: Path, tokens: list[str]) -> None:
    (folder / "vocab.json").write_text(json.dumps({token: number for number, token in enumerate(tokens)}))


def write_tokenizer(folder: Path, name: str) -> Json:
    """Gives the tokenizer's own settings."""
    if name == "bart":
        tokenizer = Tokenizer(models.BPE())
        tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
        specials, alphabet = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"], pre_tokenizers.ByteLevel.alphabet()
        trainer = trainers.BpeTrainer(
            vocab_size=320, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
        )
        tokenizer.train_from_iterator(corpus(0), trainer)
        tokenizer.post_processor = processors.RobertaProcessing(("</s>", 2), ("<s>", 0), add_prefix_space=False)
        tokenizer.save(str(folder / "tokenizer.json"))
    elif name == "marian":
        pieces = {*train_pieces(folder / "source.spm"), *train_pieces(folder / "target.spm", 1, model_type="bpe")}
        write_vocabulary(folder, ["</s>", "<unk>", ">>deu<<", ">>fra<<", *sorted(pieces), "<pad>"])
        return {"source_lang": "en", "target_lang": "mul"}
    elif TRANSLATORS[name][2] == "T5Tokenizer":
        train_pieces(folder / "spiece.model", pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
        return {"extra_ids": 0 if name == "mt5" else 4}
    else:
        kind = "unigram" if "mbart" in name else "bpe"
        pieces = set(train_pieces(folder / "sentencepiece.bpe.model", model_type=kind))
        if name == "m2m_100":
            write_vocabulary(folder, ["<s>", "<pad>", "</s>", "<unk>", *sorted(pieces)])
        if name == "nllb":
            numbered = enumerate(["<mask>", *NLLB_CODES], 4 + len(pieces))
            stated = {number: {"content": text, "special": True} for number, text in numbered}
            return {"additional_special_tokens": NLLB_CODES, "added_tokens_decoder": stated}
    return {}


def make_translator(folder: Path, name: str, **changes: object) -> Path:
    model_type, config, tokenizer_class = TRANSLATORS[name]
    folder.mkdir(exist_ok=True)
    settings = {"tokenizer_class": tokenizer_class, **write_tokenizer(folder, name)}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = [*tokenizer.get_vocab().values(), *getattr(tokenizer, "lang_token_to_id", {}).values()]
    tokens = {"vocab_size": max(ids) + 1, "pad_token_id": tokenizer.pad_token_id}
    if name == "marian":
        tokens["decoder_start_token_id"] = tokenizer.pad_token_id
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model(model_type, **{**config, **tokens, **changes}))
    with torch.no_grad():
        if name in ("flan", "mt5"):
            model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) * 0.1)
        # Fresh norms and biases are all ones and zeros, and fresh attention is flat, which would hide mistakes.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1 * parameter.requires_grad)
        getattr(model, "final_logits_bias", torch.zeros(1)).normal_(std=0.3)
    model.generation_config.forced_eos_token_id = None
    model.generation_config.bad_words_ids = [[tokenizer.pad_token_id]] if name == "marian" else None
    model.save_pretrained(folder)
    return folder
