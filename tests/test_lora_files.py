"""Rescaling LoRA files, and stripping their text encoders, checked by the libraries that load them."""

import hashlib
import json

import pytest
import torch
from diffusers import StableDiffusionPipeline, UNet2DConditionModel
from diffusers.utils import convert_state_dict_to_diffusers, convert_state_dict_to_kohya
from peft import LoHaConfig, LoKrConfig, LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import CLIPTextConfig, CLIPTextModel

import driver
import reference
from reference import assert_close


@pytest.fixture
def tool(tmp_path):
    def tool(command, tensors, *options, metadata=None):
        """Gives the new file's tensors and metadata and the notes, or the error."""
        source, output = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
        save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, source, metadata)
        output.unlink(missing_ok=True)
        done = driver.run("lora", command, source, output, *options)
        if done.returncode != 0:
            assert done.returncode == 2 and not output.exists()
            return done.stderr
        with safe_open(output, "pt") as file:
            return load_file(output), file.metadata(), done.stderr

    return tool


def unet():
    torch.manual_seed(0)
    blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    return UNet2DConditionModel(block_out_channels=[32], layers_per_block=1, cross_attention_dim=16, **blocks)


def clip():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return CLIPTextModel(CLIPTextConfig(vocab_size=9, bos_token_id=0, eos_token_id=1, **sizes))


def adapted(model, *targets):
    model.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=list(targets), init_lora_weights=False))
    return get_peft_model_state_dict(model)


def changes(path):
    """What diffusers adds to each layer of the UNet."""
    model = unet()
    weights, alphas, metadata = StableDiffusionPipeline.lora_state_dict(str(path), return_lora_metadata=True)
    StableDiffusionPipeline.load_lora_into_unet(weights, alphas, model, "own", metadata=metadata)
    layers = [layer for layer in model.modules() if hasattr(layer, "get_delta_weight")]
    return torch.cat([layer.get_delta_weight("own").flatten() for layer in layers])


@pytest.mark.parametrize("factor", [0.01, 0.7, 100])
@pytest.mark.parametrize("layout", ["diffusers", "older diffusers", "kohya"])
def test_diffusers_finds_the_change_scaled_by_exactly_the_factor(tool, tmp_path, layout, factor):
    tensors = adapted(unet(), "to_q", "to_v", *["conv1"] * (layout == "kohya"))
    tensors = convert_state_dict_to_diffusers(tensors) if layout == "older diffusers" else tensors
    tensors = {f"unet.{name}": tensor for name, tensor in tensors.items()}
    tool("rescale", convert_state_dict_to_kohya(tensors) if layout == "kohya" else tensors, f"--factor={factor}")
    before = changes(tmp_path / "in.safetensors")
    assert before.abs().max() > 0.01
    assert_close(changes(tmp_path / "out.safetensors") / factor, before, 1e-6)
    assert driver.results("inspect", tmp_path / "out.safetensors")[0]["lora"]["ranks"] == [4]


@pytest.mark.parametrize(
    "config",
    [
        LoraConfig(r=4, target_modules=["q_proj", "embed_tokens"], init_lora_weights=False, use_rslora=True),
        LoraConfig(r=4, target_modules=["q_proj"], init_lora_weights=False, lora_bias=True),
        LoHaConfig(r=4, target_modules=["q_proj"], init_weights=False),
        LoKrConfig(r=2, target_modules=["q_proj"], init_weights=False, decompose_both=True),
        LoKrConfig(r=64, target_modules=["q_proj"], init_weights=False),
    ],
    ids=["embedding", "bias", "loha", "lokr", "full lokr"],
)
def test_peft_merges_the_change_scaled_by_exactly_the_factor(tool, tmp_path, tiny, config):
    def change():
        merged = PeftModel.from_pretrained(reference.load(tiny("llama")), tmp_path / "peft").merge_and_unload()
        return torch.cat([(merged.state_dict()[name] - tensor).flatten() for name, tensor in base.items()])

    base, weights = reference.load(tiny("llama")).state_dict(), tmp_path / "peft/adapter_model.safetensors"
    get_peft_model(reference.load(tiny("llama")), config).save_pretrained(tmp_path / "peft")
    before = change()
    save_file(tool("rescale", load_file(weights), "--factor=3")[0], weights)
    assert before.abs().max() > 1e-3
    assert_close(change(), 3 * before, 1e-4)


def pair(module, dtype=torch.float16, size=0.02):
    up, down = torch.randn(2, 64, 4, generator=torch.Generator().manual_seed(0)).mul(size).to(dtype)
    return {f"{module}.lora_up.weight": up, f"{module}.lora_down.weight": down.T.contiguous()}


def test_lycoris_metadata_and_precision(tool, tmp_path):
    scaled = {
        name: torch.randn(3)
        for name in ("lycoris_a.diff", "lycoris_a.diff_b", "lycoris_n.w_norm", "x.qkv_lora1.up.weight")
    }
    kept = {"lora_unet_a.alpha": torch.tensor(0.3), "bundle_emb.lute.string_to_param.*": torch.ones(2)}
    kept["x.alpha"] = torch.tensor(1.0)
    tensors = {**pair("lora_unet_a"), **scaled, **kept}
    metadata = {"ss_network_dim": "4", "note": "é\n", "sshs_model_hash": "old", "sshs_legacy_hash": "old"}
    found, own, _ = tool("rescale", tensors, "--factor=2", metadata=metadata)
    for name, tensor in tensors.items():
        assert torch.equal(found[name], tensor * (2 if name in scaled or "lora_up" in name else 1))
    data = (tmp_path / "out.safetensors").read_bytes()
    fresh = hashlib.sha256(data[8 + int.from_bytes(data[:8], "little") :]).hexdigest()
    assert own == {"ss_network_dim": "4", "note": "é\n", "sshs_model_hash": fresh}
    found, *_ = tool("rescale", tensors, "--factor=2", "--dtype=bf16")
    assert {name for name, tensor in found.items() if tensor.dtype != torch.bfloat16} == {
        "lora_unet_a.alpha",
        "x.alpha",
    }

    for size, factor in [(1e-4, 0.01), (1000, 100)]:
        tensors = pair("lora_unet_a", size=size)
        found, _, notes = tool("rescale", tensors, f"--factor={factor}")
        up = "lora_unet_a.lora_up.weight"
        assert torch.allclose(found[up] / factor, tensors[up].float(), 1e-6, 0) and "became fp32" in notes
        assert "fp16 cannot hold" in tool("rescale", tensors, f"--factor={factor}", "--dtype=fp16")


def test_what_has_no_exact_answer_is_refused(tool):
    one = torch.ones(2)
    for tensors, factor, message in [
        ({**pair("a"), "a.dora_scale": one}, 2, "DoRA"),
        ({**pair("a"), "a.lora_magnitude_vector": one}, 2, "DoRA"),
        ({"a.oft_blocks": one}, 2, "OFT"),
        ({**pair("a"), "base_model.model.score.weight": one}, 2, "replaces a weight"),
        ({**pair("a"), "a.base_layer.bias": one}, 2, "replaces a weight"),
        ({**pair("a"), "b.lora_down.weight": one}, 2, "`b` lacks"),
        ({"decoder.up.0.weight": one}, 2, "not a LoRA"),
        *[(pair("a"), factor, "0.01 to 100") for factor in (0, 0.009, -1, 101)],
        (pair("a"), "nan", "factor"),
    ]:
        assert message in tool("rescale", tensors, f"--factor={factor}")


def test_a_pipeline_s_file_loses_its_text_encoder_and_still_loads(tool, tmp_path):
    settings = {"r": 4, "lora_alpha": 8, "target_modules": ["to_q"]}
    StableDiffusionPipeline.save_lora_weights(
        tmp_path,
        adapted(unet(), "to_q"),
        adapted(clip(), "q_proj"),
        unet_lora_adapter_metadata=settings,
        text_encoder_lora_adapter_metadata=settings,
    )
    with safe_open(path := tmp_path / "pytorch_lora_weights.safetensors", "pt") as file:
        found, metadata, notes = tool("strip-text-encoders", load_file(path), "--clip-only", metadata=file.metadata())
    assert {key.split(".")[0] for key in [*found, *json.loads(metadata["lora_adapter_metadata"])]} == {"unet"}
    assert torch.equal(changes(tmp_path / "out.safetensors"), changes(path)) and "removed 2 tensors" in notes


def test_encoders_are_known_by_their_prefix_and_clip_by_its_layers(tool):
    clips = ["lora_te_text_model_encoder_layers_0_mlp_fc1", "lora_te1_text_model_a", "text_encoder.text_model.a"]
    clips += ["lora_te2_text_model_a", "text_encoders.clip_l.transformer.a"]
    others = ["lora_te3_encoder_block_0_layer_0_q", "text_encoder_2.encoder.block.0.q", "text_encoders.t5xxl.a"]
    denoiser = ["lora_unet_double_blocks_0_txt_attn", "transformer.context_embedder", "unet.text_model_proj"]
    tensors = {name: t for module in clips + others + denoiser for name, t in pair(module).items()}
    tensors |= {f"{module}.alpha": torch.tensor(1.0) for module in clips + others + denoiser}
    for options, left in [([], denoiser), (["--clip-only", "--dtype=fp32"], others + denoiser)]:
        found, *_ = tool("strip-text-encoders", tensors, *options)
        assert set(found) == {name for name in tensors if name.startswith(tuple(left))}
        assert all(torch.equal(tensor.float(), tensors[name].float()) for name, tensor in found.items())
    assert {tensor.dtype for tensor in found.values()} == {torch.float32}
    assert "nothing would remain" in tool("strip-text-encoders", pair(clips[0]))
    assert "nothing was removed" in tool("strip-text-encoders", pair(denoiser[0]))[2]
