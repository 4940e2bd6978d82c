"""Token ids and label masks, against Transformers' tokenizers and templates."""

import itertools
import json
from importlib.metadata import distribution

import pytest
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import driver
from random_models import ARCHITECTURES, conversations, make_model, make_tokenizer

TURNS = [("system", "be loud"), ("user", "the neck"), ("assistant", "yes"), ("user", "a fret"), ("assistant", "no 12")]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
# Real templates, each with the token that ends its answers and its other special tokens.
TEMPLATES = {
    "smollm2": ("<|im_end|>", "<|im_start|>"),
    "qwen2_5": ("<|im_end|>", "<|im_start|>"),
    "qwen3": ("<|im_end|>", "<|im_start|>"),
    "qwen3_training": ("<|im_end|>", "<|im_start|>"),
    "llama3": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "llama3_1": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "llama3_2": ("<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"),
    "mistral": ("</s>",),
    "mistral_7b_v0_3": ("</s>", "[INST]", "[/INST]"),
    "mistral_nemo": ("</s>", "[INST]", "[/INST]"),
    "tinyllama": ("</s>",),
    "gemma3": ("<end_of_turn>", "<start_of_turn>"),
    "phi3": ("<|end|>", "<|user|>", "<|assistant|>"),
}


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def answers(rows):
    """Each run of labelled tokens, with the tokens before it."""
    for row in rows:
        places = itertools.groupby(range(len(row["labels"])), lambda place, row=row: row["labels"][place] != -100)
        for run in (list(run) for labelled, run in places if labelled):
            yield row["input_ids"][: run[0]], [row["labels"][place] for place in run]


def prompt_ids(tokenizer, messages):
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def assert_matches(rows, tokenizer, conversations, end):
    """Each answer follows Transformers' prompt for it, and is labelled with its end token and nothing else."""
    turns = [(c[:i], m["content"]) for c in conversations for i, m in enumerate(c) if m["role"] == "assistant"]
    for (prompt, answer), (context, content) in zip(answers(rows), turns, strict=True):
        assert prompt == prompt_ids(tokenizer, context)
        assert answer[-1] == tokenizer.convert_tokens_to_ids(end)
        assert tokenizer.decode(answer[:-1]).strip() == content.strip()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_ids_and_masks_equal_transformers(project, tiny, architecture):
    """Also known fault 1: the padding token is the end token, which must keep its label."""
    tokenizer = AutoTokenizer.from_pretrained(tiny(architecture))
    assert tokenizer.pad_token == tokenizer.eos_token
    rows, chats = project.tokens({"model": tiny(architecture)}), [row["messages"] for row in conversations(18)]
    assert_matches(rows, tokenizer, chats, "<|im_end|>")
    # The line break after the last end token teaches nothing, and is left out.
    assert [row["input_ids"] for row in rows] == [tokenizer.apply_chat_template(c)["input_ids"][:-1] for c in chats]


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["bytes", "sentencepiece"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_real_templates_agree_in_training_chat_and_export(project, name, sentencepiece):
    """Known faults 2, 3, 7, 15 and 16."""
    end, *specials = TEMPLATES[name]
    tokenizer = make_tokenizer(real_template(name), "</s>", (end, *specials), sentencepiece)
    settings = {"model": make_model(project.folder / "base", tokenizer=tokenizer), "training.steps": 1}
    settings["data.system_prompt"] = MESSAGES[0]["content"]
    project.write_rows([{"messages": MESSAGES[1:]}])
    rows = project.tokens(settings)
    merged = project.export(project.train(settings), "merged")
    exported = AutoTokenizer.from_pretrained(merged)

    assert_matches(rows, exported, [MESSAGES[1:]], end)
    prompt, _ = next(answers(rows))
    text = tokenizer.apply_chat_template(
        MESSAGES[:2], add_generation_prompt=True, tokenize=False, enable_thinking=False
    )
    assert prompt == tokenizer(text, add_special_tokens=False)["input_ids"] == exported(text)["input_ids"]
    assert prompt.count(tokenizer.bos_token_id) <= 1
    [answer] = driver.results("chat", merged, "--prompt", MESSAGES[1]["content"], "--max-new-tokens=1")
    assert answer["prompt_tokens"] == len(prompt)
    stops = json.loads((merged / "generation_config.json").read_text())["eos_token_id"]
    assert exported.eos_token == end and exported.eos_token_id == (stops[0] if isinstance(stops, list) else stops)


def test_an_end_token_that_the_base_model_does_not_know_brings_a_warning(project):
    """Known fault 16."""
    base = make_model(project.folder / "base", tokenizer=make_tokenizer(eos="</s>"))
    assert "answers end with <|im_end|>" in project.attempt({"model": base}).stderr
    assert "warning" not in project.attempt({"model": base, "lora": "none"}, "full").stderr


def test_answers_that_reason_keep_their_reasoning(project):
    tokenizer = make_tokenizer(real_template("qwen3"))
    thoughtful = [{**m, "content": f"<think>\nsoft\n</think>\n\n{m['content']}"} for m in MESSAGES[2::2]]
    chat = [MESSAGES[1], thoughtful[0], MESSAGES[3], thoughtful[1]]
    project.write_rows([{"messages": chat}])
    rows = project.tokens({"model": make_model(project.folder / "base", tokenizer=tokenizer)})
    assert_matches(rows, tokenizer, [chat], "<|im_end|>")


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1", "mistral_nemo", "smollm2"])
def test_tool_calls_are_learned_as_the_template_writes_them(project, name):
    end, *specials = TEMPLATES[name]
    tokenizer = make_tokenizer(real_template(name), "</s>", (end, *specials))
    parameters = {"type": "object", "properties": {"to": {"type": "string", "enum": ["é", "<a>"]}}, "required": []}
    tools = [{"type": "function", "function": {"name": "tune", "description": "Tunes.", "parameters": parameters}}]

    def chat(arguments):
        call = {"type": "function", "function": {"name": "tune", "arguments": arguments}, "id": "call12345"}
        result = {"role": "tool", "content": "done", "tool_call_id": "call12345"}
        return [MESSAGES[1], {"role": "assistant", "content": "", "tool_calls": [call]}, result, MESSAGES[2]]

    project.write_rows([{"messages": chat('{"to": "é"}'), "tools": tools}])
    settings = {"model": make_model(project.folder / "base", tokenizer=tokenizer, max_position_embeddings=2048)}
    if name == "smollm2":
        assert "line 1: this model's chat template leaves out tools" in project.attempt(settings).stderr
        return
    found = list(answers(project.tokens(settings)))
    for (prompt, answer), turn in zip(found, (1, 3), strict=True):
        options = {"tools": tools, "enable_thinking": False}
        expected = tokenizer.apply_chat_template(chat({"to": "é"})[:turn], add_generation_prompt=True, **options)
        assert prompt == expected["input_ids"] and tokenizer.decode(answer).endswith(end)
    assert '{"to": "é"}' in tokenizer.decode(found[0][1])


def test_a_marker_that_merges_with_the_answer(project):
    """Known fault 6. This template has no end token either, so the tokenizer's is added."""
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
    tokenizer = make_tokenizer(template + "{{ 'assistant: ' if add_generation_prompt }}")
    assert tokenizer.tokenize("assistant: yes")[-1] == "Ġyes"
    project.write_rows([{"messages": MESSAGES}])
    rows = project.tokens({"model": make_model(project.folder / "base", tokenizer=tokenizer)})
    assert_matches(rows, tokenizer, [MESSAGES], "<|im_end|>")


@pytest.mark.parametrize("sentencepiece", [False, True], ids=["bytes", "sentencepiece"])
def test_a_model_without_a_template_gets_the_plain_one(project, sentencepiece):
    tokenizer = make_tokenizer(None, "</s>", (), sentencepiece)
    settings = {"model": make_model(project.folder / "base", "gpt2", tokenizer)}
    project.write_rows([{"messages": MESSAGES}])
    exported = AutoTokenizer.from_pretrained(project.export(project.train(settings), "merged"))
    [row] = project.tokens(settings)
    assert_matches([row], exported, [MESSAGES], "</s>")
    assert row["input_ids"].count(tokenizer.bos_token_id) == int(sentencepiece)


def test_truncation_never_takes_the_whole_answer(project, tiny):
    """Known fault 4."""
    project.write_rows([{"prompt": "the " * 40, "answer": "yes no yes no"}])
    [(prompt, answer)] = answers(project.tokens({"data.max_length": 16}))
    assert len(prompt) + len(answer) == 16
    assert AutoTokenizer.from_pretrained(tiny("llama")).decode(answer) == "yes no yes no<|im_end|>"
    done = project.attempt({"data.max_length": 16})
    assert done.returncode == 0 and "shortened 1 of 1" in done.stderr


def test_validation_holds_out_whole_groups_and_loses_no_row(project):
    project.write_rows([{"prompt": f"question {row // 3}", "answer": f"answer {row}"} for row in range(90)])
    rows = project.tokens({"data.validation": 0.2})
    groups = {split: {(r["line"] - 1) // 3 for r in rows if r["split"] == split} for split in ("train", "validation")}
    assert sorted(row["line"] for row in rows) == list(range(1, 91))
    assert len(groups["validation"]) == 6 and not groups["train"] & groups["validation"]


def test_real_conversations_on_a_real_tokenizer(project, pretrained, real_data):
    folder, path = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), real_data / "chat/oasst_messages.jsonl"
    rows = project.tokens({"model": folder, "data.train": path, "data.max_length": 8192})
    # This class follows the published tokenizer.json, as Luthier does.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    assert_matches(rows, tokenizer, [row["messages"] for row in driver.read_lines(path)], "<|im_end|>")


@pytest.mark.parametrize(
    ("file", "count"), [("oasst_first_turns.json", 333), ("oasst_chains.csv", 686), ("sharegpt.json", 500)]
)
def test_every_row_of_real_files_is_kept(project, real_data, file, count):
    assert len({row["line"] for row in project.tokens({"data.train": real_data / "chat" / file})}) == count
