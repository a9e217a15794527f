#!/usr/bin/env python3
"""Print the mean loss that transformers gives in f32 on the first windows of a text.

The windows are those of `motley train --no-shuffle`: they do not overlap, each opens with the
tokenizer's start token if it adds one, and N tokens hold N - 1 predictions.
Needs torch and transformers 5.
"""

import argparse
from pathlib import Path

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a hub id, or a model folder with a tokenizer")
    parser.add_argument("text_file", type=Path, help="UTF-8 text")
    parser.add_argument("--seq-len", type=int, required=True, metavar="N", help="window length")
    parser.add_argument("--windows", type=int, required=True, metavar="K", help="window count")
    args = parser.parse_args()
    if args.seq_len < 2 or args.windows < 1:
        parser.error("--seq-len must be at least 2, and --windows at least 1")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        text = args.text_file.read_text(encoding="utf-8-sig")
        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    ids = tokenizer(text, add_special_tokens=False)["input_ids"]
    opening = tokenizer("a")["input_ids"][:1]
    start = opening if opening == [tokenizer.bos_token_id] else []
    stride = args.seq_len - len(start)
    needed = args.windows * stride
    if len(ids) < needed:
        parser.error(f"{args.text_file} has {len(ids)} tokens, but the windows need {needed}")

    windows = [torch.tensor([start + ids[at : at + stride]]) for at in range(0, needed, stride)]
    with torch.no_grad():
        losses = [model(window, labels=window).loss.item() for window in windows]
    print(f"{sum(losses) / len(losses):.6f}")


if __name__ == "__main__":
    main()
