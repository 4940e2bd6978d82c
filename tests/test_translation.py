"""`task: seq2seq` against Transformers and sacreBLEU."""

import json
import re
import shutil

import pytest
import sacrebleu
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import driver
import reference
from random_translators import TRANSLATORS, translations
from reference import assert_close, checkpoint

KERNELS = [pytest.param({}, id="fused"), pytest.param({"LUTHIER_KERNELS": "plain"}, id="plain")]
ENGLISH_TO_GERMAN = {"data.source_language": "en", "data.target_language": "de"}
CODES = {"mbart": ("en_XX", "de_DE"), "mbart50": ("en_XX", "de_DE"), "m2m_100": ("en", "de")}
CODES["nllb"] = ("eng_Latn", "deu_Latn")
T5_PREFIX = "translate English to German: "
PREFIXES = {"t5": T5_PREFIX, "flan": T5_PREFIX, "mt5": T5_PREFIX, "marian": ">>deu<< "}


@pytest.fixture
def translating(project, tiny):
    """Gives the settings for a tiny translator."""
    project.write_rows(translations(18))
    return lambda name: {"task": "seq2seq", "model": tiny(name), **ENGLISH_TO_GERMAN}


def load(folder):
    return AutoModelForSeq2SeqLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()


def tokenizer_of(folder, name):
    return AutoTokenizer.from_pretrained(
        folder, **dict(zip(["src_lang", "tgt_lang"], CODES.get(name, ()), strict=False))
    )


def words(tokenizer, ids):
    # M2M100's tokenizer skips its language tokens only where its config lists them.
    return re.sub(r"__\w+__", "", tokenizer.decode(ids, skip_special_tokens=True)).rstrip("\ufffd").split()


def sides(rows):
    """From `data preview`: each source, and its target after the decoder's start."""
    return [(source["input_ids"], target["input_ids"]) for source, target in zip(rows[::2], rows[1::2], strict=True)]


@torch.no_grad()
def logits(model, pairs):
    return torch.cat([model(torch.tensor([a]), decoder_input_ids=torch.tensor([b])).logits[0] for a, b in pairs])


@pytest.mark.parametrize("name", TRANSLATORS)
def test_tokens_are_those_of_transformers(project, translating, tiny, name):
    odd = [{"source": "the  ﬁne\tmaple, Ω𝄞 neck…", "target": "Ünknown ½ 日本 strings"}]
    long = [{"source": "maple neck " * 40, "target": "soft fret " * 40}]
    project.write_rows(rows := translations(30) + odd + long)
    tokenizer, model = tokenizer_of(tiny(name), name), load(tiny(name))
    found = sides(project.tokens(translating(name) | {"data.max_length": 60}))
    for row, (source, target) in zip(rows, found, strict=True):
        texts = PREFIXES.get(name, "") + row["source"].strip(), row["target"].strip()
        expected = tokenizer(texts[0], text_target=texts[1], max_length=60, truncation=True)
        assert (source, target[1:]) == (expected["input_ids"], expected["labels"])
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):
            assert model.prepare_decoder_input_ids_from_labels(torch.tensor([target[1:]]))[0].tolist() == target[:-1]


@pytest.mark.parametrize("env", KERNELS)
@pytest.mark.parametrize("name", TRANSLATORS)
def test_logits_and_greedy_and_beam_output(tiny, name, env):
    model, tokenizer, generator = load(tiny(name)), tokenizer_of(tiny(name), name), torch.Generator().manual_seed(1)
    lengths = [(150, 70), (1, 1), (9, 33), (8, 30)]
    pairs = [[torch.randint(4, 40, (length,), generator=generator).tolist() for length in pair] for pair in lengths]
    sources, targets = map(list, zip(*pairs, strict=True))
    direction = {"source_language": "English", "target_language": "de-DE"}
    with driver.session(tiny(name), env=env, direction=direction) as engine:
        assert_close(engine.logits(targets, sources=sources), logits(model, pairs))
        parts = [targets[0][start:end] for start, end in [(0, 1), (1, 2), (2, 40), (40, 41), (41, 70)]]
        assert_close(engine.logits(parts, cached=True, sources=sources[:1]), logits(model, pairs[:1]))
        for row, beams in zip(translations(6, 3), [1, 1, 2, 3, 4, 5], strict=True):
            inputs = tokenizer(PREFIXES.get(name, "") + row["source"], text_target="a", return_tensors="pt")
            labels = inputs.pop("labels")[0].tolist()
            opening = {"decoder_start_token_id": labels[-1]} if name == "mbart" else {}
            opening |= {"forced_bos_token_id": labels[0]} if name in ("mbart50", "m2m_100", "nllb") else {}
            [expected] = model.generate(**inputs, **opening, max_new_tokens=20, num_beams=beams, repetition_penalty=1.5)
            answer = engine.answer(row["source"], max_new_tokens=20, beams=beams, repetition_penalty=1.5)
            assert (answer["text"].split(), answer["tokens"]) == (words(tokenizer, expected), len(expected) - 1)


@pytest.mark.parametrize("lora", [{"rank": 3}, "none"], ids=["lora", "full"])
@pytest.mark.parametrize("name", ["t5", "flan", "mt5", "bart", "mbart", "marian", "m2m_100"])
def test_losses_gradients_and_the_export(project, translating, tiny, name, lora):
    training = {"steps": 3, "batch_size": 6, "micro_batch_size": 4, "shuffle": False, "precision": "fp32", "dropout": 0}
    training |= {"learning_rate": 3e-3, "warmup_steps": 1, "schedule": "constant", "epsilon": 1e-4, "gradient_clip": 0}
    training |= {"checkpoint_every": 1, "keep_checkpoints": 3, "recompute": name in ("flan", "bart")}
    settings = translating(name) | {"lora": lora, "training": training}
    run, pairs, model = project.train(settings), sides(project.tokens(settings)), load(tiny(name))
    if lora != "none":
        model = get_peft_model(model, LoraConfig("SEQ_2_SEQ_LM", r=3, lora_alpha=6, target_modules="all-linear")).eval()
    parameters = {key.replace(".default", ""): p for key, p in model.named_parameters() if p.requires_grad}
    parameters = {key: p for key, p in parameters.items() if name != "marian" or "embed_positions" not in key}
    assert parameters.keys() == checkpoint(run, 1).keys()
    for key, start in checkpoint(run, 1).items():
        parameters[key].data.copy_(start)
    optimizer = torch.optim.AdamW(parameters.values(), eps=1e-4, weight_decay=0)
    for step, event in enumerate(driver.events(run, "step")):
        batch = pairs[6 * step :][:6]
        counts = [len(target) - 1 for _, target in batch]
        losses = [model(input_ids=torch.tensor([a]), labels=torch.tensor([b[1:]])).loss for a, b in batch]
        loss = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        loss.backward()
        optimizer.param_groups[0]["lr"] = 3e-3 * (step > 0)
        optimizer.step()
        optimizer.zero_grad()
        assert event["loss"] == pytest.approx(loss.item(), rel=1e-4)
        assert event["tokens"] == sum(counts) + sum(len(source) for source, _ in batch)
        moments = checkpoint(run, step + 1, "optimizer")
        for key, parameter in parameters.items():
            assert_close(moments[f"{key}.exp_avg"], optimizer.state[parameter]["exp_avg"], 1e-3, key)

    # A new process, with nothing but the export's own defaults.
    export = project.export(run, "merged")
    loaded, tokenizer, row = load(export), AutoTokenizer.from_pretrained(export), translations(1)[0]
    assert_close(logits(loaded, pairs), logits(model, pairs), 1e-3)
    if lora != "none":
        adapted = PeftModel.from_pretrained(load(tiny(name)), project.export(run, "adapter"))
        assert_close(logits(adapted.base_model, pairs), logits(loaded, pairs))
    inputs = tokenizer(PREFIXES.get(name, "") + row["source"], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == pairs[0][0]
    expected = words(tokenizer, loaded.generate(**inputs, max_new_tokens=12)[0])
    for folder in (run, export):
        [answer] = driver.results("chat", folder, "--prompt", row["source"], "--max-new-tokens=12")
        assert answer["text"].split() == expected


@pytest.mark.parametrize("name", ["t5", "m2m_100"])
def test_dropout_is_the_same_in_any_pass_or_kernel_and_after_a_resume(project, translating, name):
    settings = translating(name) | {"training.epsilon": 1e-4, "training.checkpoint_every": 4}
    whole, none = project.train(settings, "whole"), project.train(settings | {"training.dropout": 0}, "none")
    assert reference.losses(whole) != pytest.approx(reference.losses(none), rel=1e-3)
    other = {"training.micro_batch_size": 1, "training.recompute": True, "resources.threads": 3}
    for run in (project.train(settings | other), project.train(settings, "plain", env={"LUTHIER_KERNELS": "plain"})):
        assert reference.losses(run) == pytest.approx(reference.losses(whole), rel=1e-4)
    expected = reference.weight_bytes(whole)
    for folder in ("model", "checkpoints/step-000006"):
        shutil.rmtree(whole / folder)
    assert "resuming after step 4, exactly" in project.attempt(settings, "whole").stderr
    assert reference.weight_bytes(whole) == expected


@pytest.mark.parametrize("name", ["flan", "marian"])
def test_a_config_without_weights_learns_from_random_values(project, translating, tiny, name):
    folder = shutil.copytree(tiny(name), project.folder / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    run = project.train(translating(name) | {"model": folder, "pretrained": False, "training.steps": 60})
    assert reference.losses(run)[-1] < 0.7 * reference.losses(run)[0] < 4
    pairs = sides(project.tokens(translating(name)))[:3]
    with driver.session(run / "model") as engine:
        found = engine.logits([target for _, target in pairs], sources=[source for source, _ in pairs])
    assert_close(found, logits(load(project.export(run, "merged")), pairs))


@pytest.mark.parametrize(
    ("tokenizer", "changes"), [("13a", {}), ("zh", {"data.target_language": "zh"}), ("intl", None)]
)
def test_each_epoch_scores_every_row_as_sacrebleu_does(project, translating, tokenizer, changes):
    rows = translations(150, most_words=4)
    for row in rows[::3]:
        row["target"] += " «12,5%» — 日本語の3.5-4… &amp; 2024."
    project.write_rows(rows[:40])
    changes = {"evaluation.bleu_tokenizer": "intl"} if changes is None else changes
    settings = {"data.validation": project.write_rows(rows[10:], "held.jsonl"), "evaluation.max_new_tokens": 30}
    run = project.train(translating("bart") | settings | changes | {"training.epochs": 3, "training.batch_size": 2})
    assert [event["step"] for event in driver.events(run, "evaluated")] == [20, 40, 60]
    predictions, summary = driver.read_lines(run / "predictions.jsonl"), reference.summary(run)
    answers, targets = ([row[key].strip() for row in predictions] for key in ("prediction", "target"))
    assert targets == [row["target"] for row in rows[10:]]
    for key, metric in [("bleu", sacrebleu.BLEU(tokenize=tokenizer)), ("chrf", sacrebleu.CHRF())]:
        assert 0 < summary["validation"][key] == pytest.approx(metric.corpus_score(answers, [targets]).score, abs=1e-6)
        assert summary["signatures"][key].split("|version")[0] == str(metric.get_signature()).split("|version")[0]
    [again] = driver.results("evaluate", run)
    assert again["validation"] == pytest.approx(summary["validation"])
    assert driver.results("evaluate", run, "--metrics=chrf")[0]["validation"]["chrf"] == again["validation"]["chrf"]
    assert "tok:13a" in driver.results("evaluate", run, "--set=data.target_language=fr")[0]["signatures"]["bleu"]


def test_remembered_languages_choose_the_columns_and_swapped_files_are_refused(project, translating):
    run, rows = project.train(translating("t5")), translations(18)
    expected = project.tokens(translating("t5"))
    for english, german in [("en", "de"), ("English", "German"), ("eng_Latn", "de-DE")]:
        project.write_rows([{german: row["target"], english: row["source"]} for row in rows])
        assert project.tokens({"task": "seq2seq", "model": run}) == expected
    for name in ("news.de", "news.en"):
        (project.folder / name).write_text("maple\n")
    files = {"source": str(project.folder / "news.de"), "target": str(project.folder / "news.en")}
    assert "swap the files" in project.attempt({"task": "seq2seq", "model": run, "data.train": files}, "other").stderr


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mbart", {"data.target_language": "sv"}, "does not have `sv`; it has ar_AR, cs_CZ, de_DE"),
        ("nllb", {"data.source_language": None}, "data.source_language: missing, and this model needs one of arb_Arab"),
        ("m2m_100", {"data.target_language": "tlh"}, "it has af, am, ar"),
        ("nllb", {"data.target_language": "de-Cyrl"}, "does not have `de-Cyrl`"),
        ("mbart", {"data.target_language": "zh-TW"}, "does not have `zh-TW`"),
        ("marian", {"data.target_language": "es"}, "it has deu, fra"),
        ("marian", {"data.source_language": "fr"}, "does not have `fr`; it has en"),
        ("mt5", {"data.target_language": "elvish"}, "no ISO 639 code"),
        ("t5", {"lora.unfreeze": ["embed"]}, "cannot hold the embedding"),
        ("t5", {"task": "chat"}, "takes `task: seq2seq`"),
        ("llama", {}, "needs a model with an encoder"),
    ],
)
def test_what_a_model_cannot_do_is_refused(project, translating, name, changes, message):
    done = project.attempt(translating(name) | changes)
    assert done.returncode == 2 and message in done.stderr and not (project.folder / "run").exists()


def test_summaries_take_a_free_prefix_which_chat_remembers(project, tiny):
    project.write_rows([{"article": row["source"], "summary": row["target"] + " Ω"} for row in translations(8)])
    settings = {"task": "seq2seq", "model": tiny("t5"), "data.prefix": "summarize: "}
    assert "8 of 8 rows have characters" in project.attempt(settings).stderr
    expected = AutoTokenizer.from_pretrained(tiny("t5"))("summarize: maple")["input_ids"]
    for options, tokens in [([], len(expected)), (["--prefix="], len(expected) - len(expected[:-2]))]:
        [answer] = driver.results("chat", project.folder / "run", "--prompt=maple", "--max-new-tokens=2", *options)
        assert answer["prompt_tokens"] == tokens
    assert (
        json.loads((project.folder / "run/model/tokenizer_config.json").read_text())["luthier"]["prefix"]
        == "summarize: "
    )


@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_real_models(pretrained, name):
    model, tokenizer = load(pretrained(name)), AutoTokenizer.from_pretrained(pretrained(name))
    text = "The violin maker bends the maple, and the spruce rings for a long time."
    inputs = tokenizer(T5_PREFIX + text, return_tensors="pt")
    with driver.session(pretrained(name), direction={"source_language": "en", "target_language": "de"}) as engine:
        for beams in (1, 4):
            [expected] = model.generate(**inputs, max_new_tokens=40, num_beams=beams)
            assert engine.answer(text, max_new_tokens=40, beams=beams)["text"] == tokenizer.decode(expected, True)
        source, target = inputs["input_ids"][0].tolist(), expected.tolist()
        assert_close(engine.logits([target], sources=[source]), logits(model, [(source, target)]))
    done = driver.run("chat", pretrained(name), "--prompt=Hi", "--source-language=en", "--target-language=ja")
    assert done.returncode == 2 and "it has de, en, fr, ro" in done.stderr


def test_t5_small_has_its_known_score(pretrained, real_data, tmp_path):
    data = {}
    for side, language in [("source", "en"), ("target", "de")]:
        lines = (real_data / f"translation/ntrex.{language}").read_bytes().splitlines(keepends=True)
        (tmp_path / language).write_bytes(b"".join(lines[-128:]))
        data[side] = str(tmp_path / language)
    options = driver.assignments({**ENGLISH_TO_GERMAN, "training.precision": "fp32"})
    [summary] = driver.results("evaluate", pretrained("google-t5/t5-small"), "--data", json.dumps(data), *options)
    assert summary["validation"]["bleu"] == pytest.approx(28.2, abs=0.1)
