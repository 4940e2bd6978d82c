"""GGUF files, read by the `gguf` package and run by llama.cpp."""

import json
import re
import shutil
import subprocess
from contextlib import contextmanager

import gguf
import httpx
import numpy as np
import pytest
from safetensors.torch import load_file
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import driver
import reference
from cluster import free_port, until
from random_models import ARCHITECTURES, CHATML, make_model, make_tokenizer

TEXTS = [
    "The neck's fret  tunes 12345 café,\n\n 日本 \U0001f3bb!",
    " a\tb\r\nI'LL 3.5   x",
    "<|im_start|>user\nno<|im_end|>\n",
]
CHAT = [{"role": "user", "content": "The neck on my lute is warped."}]


@contextmanager
def llama_cpp(path):
    """Gives the way to call its server."""
    if not shutil.which("llama-server"):
        pytest.skip("llama.cpp is installed from conda-forge, and there is no conda here")
    port, exact = free_port(), ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    command = ["llama-server", "-m", path, "--host", "127.0.0.1", "--port", str(port), "-t", "1", "-np", "1", *exact]
    command += ["-c", "512", "--offline", "--no-webui", "--no-warmup", "--jinja"]
    with (
        path.with_suffix(".log").open("w") as log,
        subprocess.Popen(command, stdout=log, stderr=log) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120) as client,
    ):
        try:
            until(lambda: server.poll() is not None or client.get("/health").is_success)
            assert server.poll() is None, path.with_suffix(".log").read_text()[-3000:]
            yield lambda route, **body: client.post(route, json=body).raise_for_status().json()
        finally:
            server.kill()


def export(project, run, dtype):
    [path] = project.export(run, "gguf", f"--dtype={dtype}").glob("*.gguf")
    return path


def assert_same_tokens(call, tokenizer, texts=TEXTS):
    for text in texts:
        assert call("/tokenize", content=text)["tokens"] == tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_llama_cpp_gives_each_family_s_probabilities(project, architecture):
    changes = {"mistral": {"hidden_act": "silu", "sliding_window": 64}, "qwen2": {"sliding_window": 64}}
    base = make_model(project.folder / "base", architecture, **changes.get(architecture, {}))
    run, ids = project.train({"model": base, "lora.dora": architecture == "gpt2"}), list(range(5, 43))
    merged = project.export(run, "merged")
    expected = reference.logits(reference.load(merged), [ids])[-1].log_softmax(-1)
    with llama_cpp(export(project, run, "f32")) as call:
        assert_same_tokens(call, AutoTokenizer.from_pretrained(merged))
        # Only an id is asked for, since a random model's text need not be UTF-8.
        reply = call("/completion", prompt=ids, n_predict=1, n_probs=20, logit_bias=[[90, 100]])
    [best] = [step["top_logprobs"] for step in reply["completion_probabilities"]]
    assert [token["logprob"] for token in best] == pytest.approx([expected[t["id"]].item() for t in best], abs=5e-3)


@pytest.mark.parametrize("dtype", ["F16", "BF16", "Q8_0", "Q4_0"])
def test_tensors_are_rounded_as_the_gguf_package_rounds_them(project, tiny, dtype):
    run = project.train({"model": tiny("qwen3")})
    merged, path = load_file(project.export(run, "merged") / "model.safetensors"), export(project, run, dtype)
    reader, names = gguf.GGUFReader(path), gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 2)
    found = {tensor.name: tensor for tensor in reader.tensors}
    assert len(found) == len(merged) and gguf.LlamaFileType(reader.fields["general.file_type"].contents()).name == (
        f"MOSTLY_{dtype}"
    )
    for name, tensor in merged.items():
        own, kind = found[names.get_name(name, [".weight"])], dtype
        if dtype.startswith("Q"):
            kind = "F16" if tensor.shape[-1] % 32 else dtype if "layers" in name else "Q8_0"
        assert own.tensor_type.name == (kind if tensor.ndim == 2 else "F32")
        assert own.data.tobytes() == np.asarray(gguf.quantize(tensor.numpy(), own.tensor_type)).tobytes(), name
    [report] = driver.results("inspect", path)
    assert [(t["name"], t["dtype"], t["shape"][::-1]) for t in report["tensors"]] == [
        (t.name, t.tensor_type.name, t.shape.tolist()) for t in reader.tensors
    ]


def test_a_fine_tuned_smollm2_gives_the_same_tokens_and_greedy_answer(project):
    example = driver.ROOT / "examples/tickets.jsonl"
    settings = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "data.train": example, "data.limit": 12}
    run = project.train(
        settings | {"training.steps": 3, "training.learning_rate": 1e-3, "data.system_prompt": 'Be "brief".'}
    )
    options = ["--prompt", CHAT[0]["content"], "--max-new-tokens=24", "--precision=fp32"]
    [answer], tokenizer = driver.results("chat", run, *options), AutoTokenizer.from_pretrained(run / "model")
    driver.results("export", run, "--format=gguf", "--output", path := project.folder / "lute.gguf")
    with llama_cpp(path) as call:
        assert_same_tokens(call, tokenizer)
        reply = call("/v1/chat/completions", messages=CHAT, temperature=0, max_tokens=24)
    assert reply["usage"]["prompt_tokens"] == answer["prompt_tokens"]
    assert reply["choices"][0]["message"]["content"] == answer["text"]

    modelfile = (project.folder / "lute.Modelfile").read_text()
    assert modelfile.startswith('FROM "./lute.gguf"\n') and 'PARAMETER stop "<|im_end|>"' in modelfile
    _, _, start, last, _, _ = map(json.loads, re.findall(r'\{\{ (".*?") \}\}', modelfile))
    prompt = tokenizer.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert start + CHAT[0]["content"] + last == prompt and modelfile.count('"""') == 2
    path.unlink()


def like_llama_2():
    """BPE over whole texts, with bytes for what it lacks."""
    trained = json.loads(make_tokenizer(sentencepiece=True).backend_tokenizer.to_str())["model"]
    vocabulary = {**trained["vocab"], **{f"<0x{byte:02X}>": len(trained["vocab"]) + byte for byte in range(256)}}
    tokenizer = Tokenizer(models.BPE(vocabulary, [tuple(pair) for pair in trained["merges"]], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    specials = {"bos_token": "<s>", "eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHATML, **specials)


def test_a_tokenizer_like_sentencepiece_and_one_of_characters(project):
    model = make_model(project.folder / "base", tokenizer=like_llama_2())
    run = project.train({"model": model, "data.added_tokens": ["fret"], "name": "Phi3 baseline"})
    with llama_cpp(export(project, run, "f16")) as call:
        assert_same_tokens(call, AutoTokenizer.from_pretrained(run / "model"))

    tokenizer = like_llama_2()
    tokenizer.add_tokens(["<unk>", "<|endoftext|>"], special_tokens=True)
    tokenizer.add_tokens(
        [AddedToken(text, rstrip=True, normalized=False) for text in ("<|im_start|>", "<|im_end|>")], True
    )
    run = project.train({"model": make_model(project.folder / "stripping", tokenizer=tokenizer)}, "as-phi")
    with llama_cpp(export(project, run, "f16")) as call:
        assert_same_tokens(
            call, AutoTokenizer.from_pretrained(run / "model"), ["<|im_start|>\nno<|im_end|>\n<|im_end|>"]
        )

    (project.folder / "text.txt").write_text("the neck bends, the fret rings.\n" * 40)
    shape = {"layers": 2, "heads": 2, "width": 32, "context": 32}
    run = project.train({"task": "text", "model": shape, "data.train": project.folder / "text.txt"}, "new")
    [answer] = driver.results("chat", run, "--prompt=the ne", "--max-new-tokens=12")
    with llama_cpp(export(project, run, "f32")) as call:
        assert_same_tokens(call, AutoTokenizer.from_pretrained(run / "model"), [" the  neck\nbends"])
        assert call("/completion", prompt="the ne", n_predict=12, temperature=0)["content"] == answer["text"]


def test_what_llama_cpp_would_compute_otherwise_is_refused(project, tiny):
    tokenizer = make_tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    for name, settings, message in [
        ("gelu", {"model": tiny("mistral")}, "would use Silu"),
        ("lower", {"model": make_model(project.folder / "base", tokenizer=tokenizer)}, "does not normalise"),
    ]:
        done = driver.run("export", project.train(settings, name), "--format=gguf", "-o", project.folder / "out")
        assert done.returncode == 2 and message in done.stderr and not list(project.folder.glob("*out*"))
