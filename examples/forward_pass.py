"""Scores a text with one forward pass: python examples/forward_pass.py [MODEL]"""

import sys

from transformers import AutoTokenizer

import hybrid_moe

name = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct"
tokenizer, model = AutoTokenizer.from_pretrained(name), hybrid_moe.load(name)

input_ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
logits = model(input_ids)  # [batch, tokens, vocabulary]

best = logits[0, -1].softmax(-1).topk(3)
for share, token in zip(best.values.tolist(), best.indices.tolist(), strict=True):
    print(f"{share:6.1%} {tokenizer.decode(token)!r}")
