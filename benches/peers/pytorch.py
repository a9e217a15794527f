#!/usr/bin/env python3
"""Print the seconds of AdamW steps in eager PyTorch, one on each line.

With CUDA it uses fp16 and a loss scaler, and otherwise f32 on the CPU.
Needs torch and transformers 5.
"""

import argparse
import time

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json")
    parser.add_argument("--tokens", type=int, required=True, help="of each example")
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--steps", type=int, required=True)
    args = parser.parse_args()

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    mixed = device.type == "cuda"
    config = transformers.AutoConfig.from_pretrained(args.model, use_cache=False)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(config).float()
        rows = torch.randint(config.vocab_size, (args.batch_size, args.tokens + 1))
    adamw = torch.optim.AdamW(model.parameters(), lr=6e-4, betas=(0.9, 0.95), fused=True)
    scaler = torch.amp.GradScaler(device.type, enabled=mixed)

    for _ in range(args.steps):
        started = time.perf_counter()
        adamw.zero_grad()
        with torch.autocast(device.type, dtype=torch.float16, enabled=mixed):
            logits = model(rows[:, :-1]).logits
            loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
        scaler.scale(loss).backward()
        scaler.step(adamw)
        scaler.update()
        # Reading the loss waits for everything queued before it.
        loss.item()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main()
