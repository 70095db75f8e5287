"""Chooses, layer by layer, which experts live on the GPU: python examples/per_layer_offload.py [MODEL]"""

import sys

import hybrid_moe

model = hybrid_moe.load(
    sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-3.1-1b-a400m-instruct",
    num_gpu_experts=2,  # in each layer that is not listed below
    layers={0: {"num_gpu_experts": "all"}, 1: {"gpu_experts": [0, 3, 5]}},
)
messages = [{"role": "user", "content": "What is a mixture of experts?"}]
print(model.generate(messages, max_new_tokens=48, temperature=0))
