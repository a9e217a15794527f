#!/usr/bin/env python3
"""Write tests/fixtures/: tiny models of each family, and what transformers computes for them.

The Rust tests compare against these files, so they need no Python. The weights are f32 values, and
the model runs in float64 wherever transformers allows. Needs torch, transformers 5 and peft.
"""

import argparse
import copy
import json
import random
import shutil
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

Row = dict[str, list[int]]

VOCABULARY = 67
END_TOKEN = 2
PAD_TOKEN = 5
MASKED = -100
LONGEST_ROW = 24
BATCH_SIZE = 8
STEPS = 3
WARMUP_STEPS = 2
LEARNING_RATE = 0.002
CLIP_NORM = 0.5
LOSS_SCALE = 64
PROMPT_TOKENS = 5
GREEDY_TOKENS = 8
EAGER = {"attn_implementation": "eager", "experts_implementation": "eager"}

# Awkward sizes, so that the edges of the kernels' tiles are tested.
COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "bos_token_id": 1,
    "eos_token_id": END_TOKEN,
}
UNTIED = {"hidden_size": 24, "num_key_value_heads": 2, "intermediate_size": 37}
TIED = {
    "hidden_size": 32,
    "num_key_value_heads": 1,
    "intermediate_size": 40,
    "tie_word_embeddings": True,
    "pad_token_id": PAD_TOKEN,
    # Of the four frequencies this keeps one, blends one and slows two.
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 200.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 32,
    },
}


# These two layers are enough for what sets a family apart, and keep the files small.
QWEN = {**UNTIED, "num_hidden_layers": 2, "intermediate_size": 10}
FAMILIES: dict[str, dict[str, Any]] = {
    "qwen2": QWEN,
    "qwen3": {**QWEN, "head_dim": 10, "attention_bias": True},
    # No size of a delta net is whole quads, and half of each attention head is rotated.
    "qwen3_5_text": {
        **QWEN,
        "layer_types": ["linear_attention", "full_attention"],
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 12,
        # A first token's output is (q·k) v, whose norm would magnify the rounding of a tiny q·k.
        "rms_norm_eps": 1e-3,
        "partial_rotary_factor": 0.5,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "linear_key_head_dim": 6,
        "linear_value_head_dim": 3,
    },
    "gpt2": {
        "n_embd": 18,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "n_inner": 21,
        "tie_word_embeddings": False,
    },
}

# The families below share their sizes, and so most of their shaders. A window is shorter than most
# rows, and rows lie on both sides of an original context of 8.
SMALL = {
    "hidden_size": 12,
    "intermediate_size": 6,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 6,
    "pad_token_id": PAD_TOKEN,
}
WINDOW = {**SMALL, "sliding_window": 4}
MIXED = {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
YARN = {"rope_type": "yarn", "rope_theta": 20.0, "factor": 8.0}
YARN |= {"original_max_position_embeddings": 8, "beta_fast": 2.0, "beta_slow": 0.25}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0, 1.5], "long_factor": [2.0, 5.0]}
LOCAL = {"rope_type": "default", "rope_theta": 10.0}
LINEAR = {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}
PROPORTIONAL = {"rope_type": "proportional", "rope_theta": 50.0, "partial_rotary_factor": 0.5}
# This limits how far a norm after a sublayer magnifies a small output and its rounding.
LARGE_EPS = {"rms_norm_eps": 0.05}
GEMMA4 = {
    **MIXED,
    **LARGE_EPS,
    "global_head_dim": 8,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {"sliding_attention": LOCAL, "full_attention": PROPORTIONAL},
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
SMALL_FAMILIES: dict[str, dict[str, Any]] = {
    "mistral": WINDOW,
    "ministral": MIXED,
    "ministral3": {**SMALL, "rope_parameters": {**YARN, "llama_4_scaling_beta": 0.5}},
    "phi3": {
        **WINDOW,
        "partial_rotary_factor": 0.75,
        "original_max_position_embeddings": 8,
        "rope_parameters": LONGROPE,
    },
    "smollm3": {**WINDOW, "no_rope_layer_interval": 2, "use_sliding_window": True},
    "granite": {
        **SMALL,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.7,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.8,
    },
    "olmo2": SMALL | LARGE_EPS,
    "olmo3": {
        **MIXED,
        **LARGE_EPS,
        "rope_parameters": {"sliding_attention": LOCAL, "full_attention": YARN},
    },
    "gemma3_text": {
        **MIXED,
        **LARGE_EPS,
        "query_pre_attn_scalar": 3,
        "rope_parameters": {"sliding_attention": LOCAL, "full_attention": LINEAR},
    },
    "gemma4_unified_text": GEMMA4,
    "gemma4_text": {**GEMMA4, **KEYS_AS_VALUES, "hidden_size_per_layer_input": 0},
}
TOWER = {"hidden_size": 4, "intermediate_size": 3, "num_hidden_layers": 1, "num_attention_heads": 1}
PATCHES = {"image_size": 4, "patch_size": 2}
# Ids that occur in the rows and in the prompt. Gemma 4 embeds them as the pad token.
PLACEHOLDERS = {"image_token_id": 39, "audio_token_id": 21, "video_token_id": 59}
# Each wrapper with the family of its text model, and its other settings.
WRAPPERS: dict[str, tuple[str, dict[str, Any]]] = {
    "gemma3": ("gemma3_text", {"vision_config": TOWER | PATCHES, "mm_tokens_per_image": 1}),
    "mistral3": (
        "ministral3",
        {"vision_config": TOWER | PATCHES, "tie_word_embeddings": False},
    ),
    "qwen3_5": (
        "qwen3_5_text",
        {
            "vision_config": {"depth": 1, "hidden_size": 4, "intermediate_size": 3, "num_heads": 1}
            | {"patch_size": 2, "out_hidden_size": 24, "num_position_embeddings": 4}
        },
    ),
    "gemma4_unified": (
        "gemma4_unified_text",
        {"audio_config": {"audio_embed_dim": 3}} | PLACEHOLDERS,
    ),
    "gemma4": (
        "gemma4_text",
        {
            "vision_config": TOWER
            | {"num_key_value_heads": 1, "head_dim": 4}
            | {"patch_size": 2, "position_embedding_size": 4},
            **PLACEHOLDERS,
        },
    ),
}
# The middle layer is dense.
EXPERTS: dict[str, Any] = {**QWEN, "hidden_size": 16, "moe_intermediate_size": 6, "num_experts": 5}
EXPERTS |= {"num_experts_per_tok": 2, "num_hidden_layers": 3, "mlp_only_layers": [1]}
EXPERT_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_moe": {**EXPERTS, "norm_topk_prob": True},
    "qwen3_moe-balanced": {**EXPERTS, "output_router_logits": True, "router_aux_loss_coef": 0.5},
}
# The least distance between the logits of a chosen expert and another, in the first batch.
ROUTER_MARGIN = 0.004
# Part of a stack, a whole stack, and layers with and without a bias or a residual.
ADAPTERS = {"qwen3": ["k_proj", "o_proj", "gate_proj", "up_proj"], "gpt2": ["c_attn", "c_proj"]}
ADAPTERS["qwen3_5_text"] = ["in_proj_qkv", "in_proj_a", "in_proj_z", "out_proj", "q_proj"]
ADAPTERS["qwen3_moe"] = ["o_proj", "gate", "gate_proj", "up_proj", "down_proj"]


def make_model(family: str, settings: dict[str, Any]) -> torch.nn.Module:
    """A model whose norms are not 1 and whose attention is far from uniform."""
    config = transformers.AutoConfig.for_model(family, **{**COMMON, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config, **EAGER)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.15 * torch.randn_like(weight)
        # As transformers draws them, most heads of a delta net forget all within one token.
        for name, weight in model.named_parameters():
            if name.endswith("A_log"):
                weight.copy_(torch.linspace(-4, 1, len(weight)))
    return model.eval()


def make_rows(draw: random.Random) -> list[Row]:
    """Rows that differ in length and mask, so that a mean of means gives another loss."""
    lengths = [LONGEST_ROW, 2]
    lengths += [draw.randint(2, LONGEST_ROW) for _ in range(STEPS * BATCH_SIZE - len(lengths))]
    rows = []
    for index, length in enumerate(lengths):
        ids = [draw.randrange(VOCABULARY) for _ in range(length)]
        if index % 4 == 0:
            ids[draw.randrange(length - 1)] = PAD_TOKEN
        # In turn no mask, a prompt and scattered holes; a token after the first is always left.
        count = draw.randrange(length - 1)
        masks = [[], list(range(count + 1)), draw.sample(range(length), count)]
        labels = [MASKED if at in masks[index % 3] else token for at, token in enumerate(ids)]
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def mean_loss(model: torch.nn.Module, rows: list[Row]) -> torch.Tensor:
    """The mean over the trained tokens of all rows."""
    logits = [model(torch.tensor([row["input_ids"]])).logits[0, :-1] for row in rows]
    targets = [label for row in rows for label in row["labels"][1:]]
    return torch.nn.functional.cross_entropy(
        torch.cat(logits), torch.tensor(targets), ignore_index=MASKED
    )


def routed(model: torch.nn.Module, rows: list[Row]) -> tuple[Any, torch.Tensor]:
    """The output for the rows as one padded batch, and its mask. A row ends with its last label."""
    ends = [max(at for at, label in enumerate(row["labels"]) if label != MASKED) for row in rows]
    ids = [row["input_ids"] + [0] * (LONGEST_ROW - len(row["input_ids"])) for row in rows]
    mask = torch.arange(LONGEST_ROW) <= torch.tensor(ends)[:, None]
    return model(torch.tensor(ids), attention_mask=mask.long(), output_router_logits=True), mask


def training_loss(model: torch.nn.Module, rows: list[Row]) -> torch.Tensor:
    loss = mean_loss(model, rows)
    if getattr(model.config, "output_router_logits", False):
        loss = loss + model.config.router_aux_loss_coef * routed(model, rows)[0].aux_loss
    return loss


def has_clear_choices(model: torch.nn.Module, rows: list[Row]) -> bool:
    """Whether rounding to f16 leaves every token with its experts."""
    if not hasattr(model.config, "num_experts_per_tok"):
        return True
    output, mask = routed(model, rows)
    logits = torch.cat([layer[mask.flatten()] for layer in output.router_logits])
    best = logits.topk(model.config.num_experts_per_tok + 1).values
    return bool((best[:, -2] - best[:, -1]).min() > ROUTER_MARGIN)


def greedy_example(
    model: torch.nn.Module, draw: random.Random, variety: int = 5
) -> dict[str, list[int]]:
    """A prompt whose continuation is varied, does not end, and is too clear for rounding to tip."""
    for _ in range(1000):
        ids = [draw.randrange(VOCABULARY) for _ in range(PROMPT_TOKENS)]
        margins = []
        for _ in range(GREEDY_TOKENS):
            best = model(torch.tensor([ids])).logits[0, -1].topk(2)
            ids.append(best.indices[0].item())
            margins.append((best.values[0] - best.values[1]).item())
        prompt, greedy = ids[:PROMPT_TOKENS], ids[PROMPT_TOKENS:]
        if min(margins) > 0.05 and len(set(greedy)) >= variety and END_TOKEN not in ids:
            return {"prompt": prompt, "greedy": greedy}
    raise RuntimeError("no prompt has a clear and varied continuation; change the seed")


def as_in_files(name: str, tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """transformers holds all experts of a layer in two parameters, and files a tensor for each."""
    module, _, kind = name.rpartition(".")
    if not module.endswith(".experts"):
        return {name: tensor}
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    return {
        f"{module}.{expert}.{part}.weight": piece.clone()
        for expert, matrix in enumerate(tensor)
        for part, piece in zip(parts, matrix.chunk(len(parts)), strict=True)
    }


def save_as_f32(tensors: dict[str, torch.Tensor], path: Path) -> None:
    parts = (as_in_files(name, tensor.detach().float()) for name, tensor in tensors.items())
    save_file({name: tensor for part in parts for name, tensor in part.items()}, path)


def train(model: torch.nn.Module, rows: list[Row], folder: Path) -> dict[str, list[float]]:
    """Take the AdamW steps, and save the first raw gradients and the last weights."""
    # PEFT's files leave out the adapter's name.
    weights = {n.replace(".default", ""): w for n, w in model.named_parameters() if w.requires_grad}
    groups = [
        {"params": [w for w in weights.values() if w.ndim > 1], "weight_decay": 0.1},
        {"params": [w for w in weights.values() if w.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-5)
    losses, norms = [], []
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss = training_loss(model, rows[(step - 1) * BATCH_SIZE : step * BATCH_SIZE])
        loss.backward()
        if step == 1:
            gradients = {name: weight.grad for name, weight in weights.items()}
            save_as_f32(gradients, folder / "gradients.safetensors")
        losses.append(loss.item())
        norms.append(torch.nn.utils.clip_grad_norm_(weights.values(), CLIP_NORM).item())
        for group in optimizer.param_groups:
            group["lr"] = LEARNING_RATE * min(1, step / WARMUP_STEPS)
        optimizer.step()
    if min(norms) <= CLIP_NORM:
        raise RuntimeError(f"the norms {norms} leave clipping untested")
    save_as_f32(weights, folder / "adamw.safetensors")
    return {"loss": losses, "grad_norm": norms}


def write_expected(folder: Path, model: torch.nn.Module, draw: random.Random) -> None:
    rows = make_rows(draw)
    while not has_clear_choices(model, rows[:BATCH_SIZE]):
        rows = make_rows(draw)
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (folder / "data.jsonl").write_text("".join(lines))
    model = model.double()
    with torch.no_grad():
        at_start = {"eval_loss": mean_loss(model, rows).item(), **greedy_example(model, draw)}
    expected = {**train(model, rows, folder), **at_start}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")


def write_fixture(
    folder: Path, family: str, settings: dict[str, Any], shard_size: str, seed: int
) -> None:
    torch.manual_seed(seed)
    shutil.rmtree(folder, ignore_errors=True)
    model = make_model(family, settings)
    model.save_pretrained(folder / "model", max_shard_size=shard_size)
    write_expected(folder, model, random.Random(seed))


def write_adapter_fixture(folder: Path, base: Path, targets: list[str], seed: int) -> None:
    torch.manual_seed(seed)
    shutil.rmtree(folder, ignore_errors=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(base, **EAGER)
    lora = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, lora).eval()
    model.save_pretrained(folder / "adapter")
    # PEFT writes this machine's path, and the targets in no fixed order.
    (folder / "adapter" / "README.md").unlink()
    path = folder / "adapter" / "adapter_config.json"
    portable = {"base_model_name_or_path": None, "target_modules": targets}
    config = json.loads(path.read_text()) | portable
    if config["target_parameters"]:
        config["target_parameters"].sort()
    path.write_text(json.dumps(config, indent=2) + "\n")
    write_expected(folder, model, random.Random(seed))


def make_small_model(name: str) -> torch.nn.Module:
    """A model of a small family or of a wrapper."""
    family, around = WRAPPERS.get(name, (name, None))
    settings = copy.deepcopy(COMMON | (FAMILIES | SMALL_FAMILIES)[family])
    if around is None:
        config = transformers.AutoConfig.for_model(name, **settings)
        auto_class = transformers.AutoModelForCausalLM
    else:
        text = {"model_type": family, **settings}
        config = transformers.AutoConfig.for_model(name, text_config=text, **copy.deepcopy(around))
        auto_class = transformers.AutoModelForImageTextToText
    model = auto_class.from_config(config, attn_implementation="eager").eval()
    scalars = [buffer for key, buffer in model.named_buffers() if key.endswith("layer_scalar")]
    with torch.no_grad():
        for weight in [*model.parameters(), *scalars]:
            weight += 0.2 * torch.randn_like(weight)
        for key, weight in model.named_parameters():
            # Gemma 4 does not scale its scores, and leaves that to these weights.
            if family.startswith("gemma4") and key.endswith("q_norm.weight"):
                weight *= 0.3
            if key.endswith("A_log"):
                weight.copy_(torch.linspace(-4, 1, len(weight)))
    return model


def gradients_in(
    dtype: torch.dtype, model: torch.nn.Module, rows: list[Row]
) -> tuple[float, dict[str, torch.Tensor]]:
    """The loss and the gradients of a copy of the model that computes in `dtype`."""
    model = copy.deepcopy(model).to(dtype)
    loss = mean_loss(model, rows)
    (LOSS_SCALE * loss).backward()
    used = {key: w.grad for key, w in model.named_parameters() if w.grad is not None}
    return loss.item(), {key: gradient.double() / LOSS_SCALE for key, gradient in used.items()}


def write_small_fixture(folder: Path, name: str) -> None:
    """Write a small model, with what its first batch and its prompt give."""
    draw = random.Random(5)
    rows = make_rows(draw)[:BATCH_SIZE]
    # In so narrow a model, a norm may meet a row near zero and magnify its rounding. Such a model
    # would say nothing about f16, so it must be one that PyTorch's own f16 gets right.
    for seed in range(20):
        torch.manual_seed(seed)
        model = make_small_model(name)
        loss, gradients = gradients_in(torch.float64, model, rows)
        _, rounded = gradients_in(torch.float16, model, rows)
        error = max((rounded[key] - g).norm() / g.norm() for key, g in gradients.items())
        if error < 0.005:
            break
    else:
        raise RuntimeError(f"no seed gives a {name} that is stable in f16")
    shutil.rmtree(folder, ignore_errors=True)
    model.save_pretrained(folder / "model")
    if name == "qwen3_5":
        # Its releases also hold layers for multi-token prediction, which transformers skips.
        path = folder / "model" / "model.safetensors"
        save_file(load_file(path) | {"mtp.fc.weight": torch.randn(3, 6)}, path, {"format": "pt"})
    lines = (json.dumps(row, separators=(",", ":")) + "\n" for row in rows)
    (folder / "data.jsonl").write_text("".join(lines))
    save_as_f32(gradients, folder / "gradients.safetensors")
    norm = torch.nn.utils.get_total_norm(gradients.values())
    with torch.no_grad():
        greedy = greedy_example(model.double(), draw, variety=3)
    expected = {"loss": [loss], "grad_norm": [norm.item()], **greedy}
    (folder / "expected.json").write_text(json.dumps(expected) + "\n")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    transformers.logging.disable_progress_bar()
    # One thread keeps the order of sums, and so the last bits, the same from run to run.
    torch.set_num_threads(1)
    fixtures = Path(__file__).resolve().parent.parent / "tests" / "fixtures"
    write_fixture(fixtures / "untied", "llama", UNTIED, shard_size="32KB", seed=1)
    write_fixture(fixtures / "tied", "llama", TIED, shard_size="1GB", seed=2)
    for family, settings in FAMILIES.items():
        write_fixture(fixtures / family, family, settings, shard_size="1GB", seed=3)
    for name in [*SMALL_FAMILIES, *WRAPPERS]:
        write_small_fixture(fixtures / name, name)
    for name, settings in EXPERT_MODELS.items():
        write_fixture(fixtures / name, "qwen3_moe", settings, shard_size="1GB", seed=3)
    for family, targets in ADAPTERS.items():
        write_adapter_fixture(fixtures / f"{family}-lora", fixtures / family / "model", targets, 4)


if __name__ == "__main__":
    main()
