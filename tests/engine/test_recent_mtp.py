"""The logits of the MTP heads that transformers does not run whole, against its layers and the published formulas."""

from typing import ClassVar

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional

from tests.checkpoints import edit_tensors
from tests.engine.scripting import EXACT, scripted, start, worst_error
from tests.models.test_recent_families import ALL_EXPERTS, ALL_KEYS, build


class Reference:
    """The head's block and what follows it are a second model in transformers."""

    def __init__(self, folder, case, changes):
        self.model = build(case, **changes)
        self.head = build(case, **changes | self.HEAD)
        self.tensors = {}
        self.model.save_pretrained(folder)
        self.head.save_pretrained(folder / "head")
        for name, tensor in load_file(folder / "head" / "model.safetensors").items():
            for old, new in self.RENAMES.items():
                if name.startswith(old):
                    self.tensors[new + name.removeprefix(old)] = tensor
        self.add_weights()
        edit_tensors(folder, lambda held: held.update(self.tensors))

    def weight(self, module, *shape):
        noise = torch.randn(shape)
        values = 1 + 0.3 * noise if len(shape) == 1 else noise * shape[1] ** -0.5
        self.tensors[f"{module}.weight"] = values.bfloat16().float()
        return self.tensors[f"{module}.weight"]

    def draft_logits(self, ids, drafts):
        """Of the token after `ids` and these earlier `drafts`."""
        tokens = ids[1:] + drafts
        hidden = self.model_hidden(torch.tensor([ids[:-1]]))
        while True:
            embedded = self.model.get_input_embeddings()(torch.tensor([tokens[: hidden.shape[1]]]))
            head_hidden, output = self.run_head(embedded, hidden)
            if hidden.shape[1] == len(tokens):
                return self.model.lm_head(output[:, -1])
            hidden = torch.cat([hidden, head_hidden[:, -1:]], 1)


def rms(x, weight, epsilon=1e-6):
    return functional.rms_norm(x, x.shape[-1:], None, epsilon) * weight


def streams_and_output(decoder, replaced_input=None, **inputs):
    """After the last layer, and after all that follows it."""
    seen = []
    hooks = [decoder.layers[-1].register_forward_hook(lambda layer, arguments, streams: seen.append(streams))]
    if replaced_input is not None:
        hooks.append(decoder.layers[0].register_forward_pre_hook(lambda layer, arguments: (replaced_input,)))
    output = decoder(**inputs).last_hidden_state
    for hook in hooks:
        hook.remove()
    return seen[0], output


class DeepSeekV4(Reference):
    HEAD: ClassVar = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
    RENAMES: ClassVar = {
        "model.layers.0.": "mtp.0.",
        "model.hc_head.hc_": "mtp.0.hc_head_",
        "model.norm.": "mtp.0.norm.",
    }

    def add_weights(self):
        self.norms = self.weight("mtp.0.enorm", 64), self.weight("mtp.0.hnorm", 64)
        self.projections = self.weight("mtp.0.e_proj", 64, 64), self.weight("mtp.0.h_proj", 64, 64)

    def model_hidden(self, ids):
        return streams_and_output(self.model.model, input_ids=ids)[0]

    def run_head(self, embedded, hidden):
        streams = rms(hidden.flatten(2).unflatten(2, (4, 64)), self.norms[1]) @ self.projections[1].T
        streams += (rms(embedded, self.norms[0]) @ self.projections[0].T)[:, :, None]
        return streams_and_output(self.head.model, streams.view(hidden.shape), inputs_embeds=embedded)


class Qwen38(DeepSeekV4):
    HEAD: ClassVar = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []}
    RENAMES: ClassVar = {"model.layers.0.": "mtp.layers.0.", "model.hyper": "mtp.hyper"}

    def add_weights(self):
        hidden_norm = self.weight("mtp.pre_fc_norm_hidden", 256).view(4, 64)
        self.norms = 1 + self.weight("mtp.pre_fc_norm_embedding", 64), 1 + hidden_norm
        self.projections = self.weight("mtp.fc_embedding", 64, 64), self.weight("mtp.fc_hidden", 64, 64)


class Nemotron(Reference):
    HEAD: ClassVar = {"hybrid_override_pattern": "*E"}
    RENAMES: ClassVar = {"backbone.layers.": "mtp.layers.", "backbone.norm_f.": "mtp.layers.1.final_layernorm."}
    BLOCK = "mtp.layers.0"

    def add_weights(self):
        self.norms = self.weight(f"{self.BLOCK}.enorm", 64), self.weight(f"{self.BLOCK}.hnorm", 64)
        self.merge = self.weight(f"{self.BLOCK}.eh_proj", 64, 128)

    def model_hidden(self, ids):
        return self.model.model(ids).last_hidden_state

    def run_head(self, embedded, hidden):
        merged = torch.cat([rms(embedded, self.norms[0], 1e-5), rms(hidden, self.norms[1], 1e-5)], 2) @ self.merge.T
        output = self.head.model(inputs_embeds=merged).last_hidden_state
        return output, output


class Glm5(Nemotron):
    HEAD: ClassVar = {"num_hidden_layers": 1, "indexer_types": ["full"], "mlp_layer_types": ["sparse"]}
    RENAMES: ClassVar = {"model.layers.0.": "model.layers.4.", "model.norm.": "model.layers.4.shared_head.norm."}
    BLOCK = "model.layers.4"


class Glm53(Nemotron):
    """Its head has one stream. With plain residual connections, transformers' four streams all stay equal to it."""

    HEAD: ClassVar = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_layer_types": ["sparse"]}
    BLOCK = "model.language_model.layers.4"
    RENAMES: ClassVar = {
        "model.language_model.layers.0.": f"{BLOCK}.",
        "model.language_model.norm.": f"{BLOCK}.shared_head.norm.",
    }

    def add_weights(self):
        super().add_weights()
        self.tensors = {name: tensor for name, tensor in self.tensors.items() if ".hc_" not in name}
        (layer,) = self.head.model.language_model.layers
        for connection in (layer.attn_hc, layer.ffn_hc):
            connection.forward = lambda streams: (torch.ones(streams.shape[:3]), torch.eye(4), streams[:, :, 0])


REFERENCES = {"deepseek_v4": DeepSeekV4, "qwen4_exp_text": Qwen38, "nemotron_h latent": Nemotron, "glm_moe_dsa": Glm5}
REFERENCES["glm5_next_text"] = Glm53


@pytest.mark.parametrize("case", REFERENCES)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [(EXACT, 1e-4), ({"device": "cpu"}, 0.06), pytest.param({"num_gpu_experts": 3}, 0.06, marks=pytest.mark.gpu)],
    ids=["exact", "cpu", "split"],
)
def test_the_heads_logits_match_and_wrong_drafts_leave_no_trace(tmp_path, case, settings, tolerance, monkeypatch):
    reference = REFERENCES[case](tmp_path, case, {} if settings is EXACT else ALL_EXPERTS | ALL_KEYS)
    ids = torch.randint(4, 128, (72,), generator=torch.Generator().manual_seed(0))
    monkeypatch.setattr("hybrid_moe.engine.speculation.mtp._LEAST_CHANCE", 0)
    scheduler = start(tmp_path, speculation="mtp", chunked_prefill_size=40, **settings)
    request, rows = scripted(ids, 55)
    errors, head_logits = [], []

    def run_head(chunks, hidden_states, real=scheduler.runner.run_mtp_head):
        logits = real(chunks, hidden_states)
        head_logits.append(logits[0].scores.clone())
        return logits

    def propose(steps, room):
        length = len(request.tokens)
        if length in (56, 65):
            draft = scheduler.speculator._head.draft(steps, {request: room(request, 2)})[request].tokens
            for count, logits in enumerate(head_logits[-2:]):
                errors.append(worst_error([logits], reference.draft_logits(request.tokens, draft[:count])))
        return {request: [*ids[length : length + 2].tolist(), 0, 0]} if length in (57, 61) else {}

    scheduler.runner.run_mtp_head = run_head
    scheduler.speculator.propose = propose
    scheduler.complete([request])
    assert len(errors) == 4 and max(errors) < tolerance
    assert worst_error(rows, reference.model(ids[None]).logits[0, 54:]) < tolerance
