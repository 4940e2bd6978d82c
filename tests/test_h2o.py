"""H2O LLM Studio's configurations: the same token ids, and a run that trains."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import normalizers
from transformers import AutoTokenizer

import driver
import reference
from random_models import make_model, make_tokenizer
from rows import judged

TREE = [
    {
        "id": 1,
        "parent_id": "",
        "system": "be loud",
        "instruction": "Open Assistant?",
        "input": "",
        "output": "by LAION.",
    },
    {"id": 2, "parent_id": 1, "system": "", "instruction": " the neck ", "input": "12", "output": "yes\nno"},
    {"id": 3, "parent_id": 2, "system": "", "instruction": "NA", "input": "", "output": "rings"},
    {"id": 4, "parent_id": "", "system": "", "instruction": "maple", "input": "a", "output": " soft"},
]
CHAINS = [[0], [0, 1], [0, 1, 2], [3]]


def imported(project, config, folder=None):
    path = project.folder / "cfg.yaml"
    path.write_text(config if isinstance(config, str) else json.dumps(config))
    done = driver.run("import-config", path, cwd=folder or project.folder)
    assert done.returncode == 0, done.stderr
    project.recipe = project.folder / "imported.yaml"
    project.recipe.write_text(done.stdout)
    return done


def h2o_tokens(tokenizer, chain, options):
    """As H2O assembles a sample: each segment tokenised alone, with no special tokens added."""
    segments = []

    def add(text, part, is_learned, after=""):
        ending = tokenizer.eos_token if options.get(f"add_eos_token_to_{part}", True) else ""
        ids = tokenizer(text + ending + after, add_special_tokens=False).input_ids
        segments.append((ids, ids if is_learned or not options.get("mask_prompt_labels", True) else [-100] * len(ids)))

    def personal(text):
        return (
            text.replace("Open Assistant", "Lu Assistant").replace("LAION", "Wood")
            if options.get("personalize")
            else text
        )

    if chain[0]["system"] and options.get("system_column") != "None":
        add("<|system|>" + chain[0]["system"], "system", False)
    for row in chain:
        add("<|prompt|>" + personal(f"{row['instruction']}\n\n{row['input']}"), "prompt", False, "\nA: ")
        add(personal(row["output"]), "answer", row is chain[-1] or not options.get("only_last_answer"))
    ids, labels = ([id for ids in side for id in ids] for side in zip(*segments, strict=True))
    return ids, [-100, *labels[1:]]


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize(
    "options",
    [
        {"personalize": True, "chatbot_name": "Lu Assistant", "chatbot_author": "Wood"},
        {"limit_chained_samples": True, "only_last_answer": True, "system_column": "None"},
        {"mask_prompt_labels": False, **{f"add_eos_token_to_{part}": False for part in ("system", "prompt", "answer")}},
    ],
)
def test_rows_get_the_token_ids_that_h2o_gives_them(project, options, sentencepiece):
    tokenizer = make_tokenizer(eos="</s>", sentencepiece=sentencepiece)
    model = make_model(project.folder / "base", tokenizer=tokenizer)
    if sentencepiece:
        tokenizer.backend_tokenizer.normalizer = normalizers.Replace(" ", "▁")
    with (project.folder / "tree.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, TREE[0])
        writer.writeheader()
        writer.writerows(TREE)
    dataset = {"train_dataframe": "tree.csv", "validation_strategy": "custom", "validation_dataframe": "tree.csv"}
    dataset |= {"text_answer_separator": r"\nA: ", "system_column": "system", "parent_id_column": "parent_id"}
    imported(project, {"llm_backbone": str(model), "dataset": dataset | options, "prediction": {"metric": "BLEU"}})
    chains = CHAINS[2:] if options.get("limit_chained_samples") else CHAINS
    found = [(row["input_ids"], row["labels"]) for row in project.tokens() if row["split"] == "train"]
    assert found == [h2o_tokens(tokenizer, [TREE[index] for index in chain], options) for chain in chains]

    run = project.train({"resources.device": "cpu", "evaluation.max_new_tokens": 4})
    exported = AutoTokenizer.from_pretrained(project.export(run, "merged"))
    prompt = exported.apply_chat_template(
        [{"role": "user", "content": "maple\n\na"}], add_generation_prompt=True
    ).input_ids
    assert found[-1][0][: len(prompt)] == prompt
    assert driver.results("chat", run, "--prompt=maple\n\na", "--max-new-tokens=2")[0]["prompt_tokens"] == len(prompt)


def test_a_dpo_config_with_its_own_rejected_prompt(project, tiny):
    project.write_rows(
        [{"ask": f"a {n}", "other": "loud", "chosen_response": "yes", "rejected_response": "no"} for n in range(9)]
    )
    dataset = {"train_dataframe": "rows.jsonl", "prompt_column": ["ask"], "rejected_prompt_column": "other"}
    config = {"problem_type": "text_dpo_modeling", "llm_backbone": str(tiny("llama")), "dataset": dataset}
    imported(project, config | {"training": {"loss_function": "KTOPairLoss"}, "prediction": {"metric": "Perplexity"}})
    tokenizer = AutoTokenizer.from_pretrained(tiny("llama"))
    rejected, chosen = (tokenizer.decode(row["input_ids"]) for row in project.tokens()[:2])
    assert rejected == "<|prompt|>loud<|im_end|><|answer|>no<|im_end|>" and chosen.startswith("<|prompt|>a ")
    assert reference.summary(project.train({"evaluation.predictions": 0}))["first_loss"] == pytest.approx(0.5)


@pytest.mark.parametrize(
    "name",
    [
        "2023-04_test_cfg",
        "2024-04_example_oasst2",
        "2026-03_example_oasst2",
        "2026-03_classification",
        "2026-03_regression",
        "2026-03_seq2seq",
    ],
)
def test_real_configs_import_and_train(project, real_data, tiny, judge, name):
    rows = [
        {"instruction": row["text"], "output": row["other"], "multiclass_label": len(row["text"]) % 3}
        | {"regression_label": row["size"], "regression_label2": row["no"]}
        for row in judged(700)
    ]
    pq.write_table(pa.Table.from_pylist(rows), project.folder / "rows.pq")
    done = imported(project, (real_data / f"h2o/{name}.yaml").read_text())
    assert "is not here" in done.stderr and ("config_item_that_is_not_used" in done.stderr) == name.startswith("2023")
    assert ("not used by H2O" in done.stderr) == name.startswith("2023")
    model = tiny("t5" if "seq2seq" in name else "gpt_neox")
    settings = {"model": model, "data.train": project.folder / "rows.pq", "resources.device": "cpu"}
    summary = reference.summary(project.train(settings, env=judge.env))
    metric = {"2023-04_test_cfg": "judge", "2026-03_classification": "log_loss", "2026-03_regression": "mse"}
    assert summary["validation"][metric.get(name, "perplexity")] > 0 and (summary["steps"] == 0) == name.startswith(
        "2023"
    )
