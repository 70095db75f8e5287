"""Pictures for GGUF models. Their safetensors sources are compared with transformers in tests/models."""

import logging
import shutil

import gguf
import numpy as np
import pytest
import torch
import transformers

import hybrid_moe
from hybrid_moe import CheckpointError, ConfigError
from hybrid_moe.checkpoint.gguf.file_sets import choose_mmproj
from hybrid_moe.checkpoint.gguf.header import Header, read_header
from hybrid_moe.checkpoint.gguf.mmproj import read_mmproj
from hybrid_moe.checkpoint.shards import view_file
from hybrid_moe.cli import main
from hybrid_moe.engine.generation import conversation_of
from tests.checkpoint.fake_hub import REPOSITORY
from tests.checkpoint.gguf.converting import convert, write_tokenizer
from tests.checkpoints import edit_json
from tests.engine.scripting import EXACT, scripted, worst_error
from tests.models.seeing import MARKERS, WIDE, message, write_gemma, write_qwen, write_qwen38

QWEN_IDS = dict(zip(("vision_start_token_id", "image_token_id", "vision_end_token_id"), MARKERS, strict=True))
GEMMA_IDS = {"boi_token_id": "<|image>", "image_token_id": "<|image|>", "eoi_token_id": "<image|>"}
FAMILIES = {"qwen35": write_qwen, "qwen38": write_qwen38, "gemma4": write_gemma}
CHANGES = {  # what the converter takes for granted
    "qwen38": {"seed": 5, "ple_embed_dim": 256, "linear_value_head_dim": 32, "output_gate_type": "sigmoid"},
    "gemma4": {"head_dim": 16, "vocab_size": 291},
}


def write_source(folder, family):
    """With a tokenizer that the converter takes, and the processor's published settings."""
    FAMILIES[family](folder, **{"vocab_size": 320} | CHANGES.get(family, {}))
    is_gemma = family == "gemma4"
    markers = GEMMA_IDS if is_gemma else QWEN_IDS
    write_tokenizer(folder, byte_fallback=is_gemma)
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder, chat_template="{{ messages[0].content }}")
    tokenizer.add_tokens(list(markers.values()), special_tokens=True)
    tokenizer.save_pretrained(folder)
    edit_json(folder / "config.json", **{key: tokenizer.convert_tokens_to_ids(text) for key, text in markers.items()})
    if is_gemma:
        edit_json(folder / "processor_config.json", image_processor=transformers.Gemma4ImageProcessorPil().to_dict())
    else:
        edit_json(folder / "preprocessor_config.json", size={"shortest_edge": 1 << 16, "longest_edge": 1 << 24})


@pytest.fixture(scope="module")
def converted(llama_cpp, tmp_path_factory):
    root = tmp_path_factory.mktemp("mmproj")
    jobs = []
    for family in FAMILIES:
        write_source(root / family, family)
        jobs += [f"{root / family} --no-mtp" if family != "gemma4" else f"{root / family}"]
        for kind in ("f32", "q8_0"):
            jobs.append(f"{root / family} --mmproj --outtype {kind} --outfile {root}/mmproj-{family}-{kind}.gguf")
    convert(llama_cpp, jobs)
    # The converter does not know the name that recent transformers gives to Qwen3.8's layers with an indexer.
    ratios = gguf.GGUFReader(root / "qwen38.gguf", "r+").fields["qwen4exp.attention.compress_ratios"]
    ratios.parts[-1][0] = 4
    return root


def see(model, **settings):
    """The prompt with one picture, and the logits of a few tokens after it."""
    session = hybrid_moe.load(model, **settings, **EXACT)._session
    prepared = session.prompts.chat(conversation_of(message("ab", WIDE, "c"), {}))
    request, rows = scripted(torch.tensor([*prepared.ids, 5, 6, 7]), len(prepared.ids), pictures=prepared.pictures)
    with session.turn() as scheduler:
        scheduler.complete([request])
    return prepared, rows


@pytest.mark.parametrize("family", FAMILIES)
def test_a_converted_tower_gives_the_embeddings_and_logits_of_its_source(converted, family):
    expected, expected_rows = see(converted / family)
    prepared, rows = see(converted / f"{family}.gguf", mmproj=converted / f"mmproj-{family}-f32.gguf")
    assert prepared.ids == expected.ids
    torch.testing.assert_close(prepared.pictures[0].embeddings, expected.pictures[0].embeddings)
    assert worst_error(rows, torch.cat(expected_rows)) < 1e-4

    rounded, _ = see(converted / f"{family}.gguf", mmproj=converted / f"mmproj-{family}-q8_0.gguf")
    difference = rounded.pictures[0].embeddings - expected.pictures[0].embeddings
    assert 0 < difference.norm() < 0.03 * expected.pictures[0].embeddings.norm()


def test_a_repository_brings_its_tower_but_a_folder_does_not(converted, hub, tmp_path, caplog):
    files = {"M-F32.gguf": converted / "qwen35.gguf", "mmproj-F32.gguf": converted / "mmproj-qwen35-f32.gguf"}
    hub.commit({name: path.read_bytes() for name, path in files.items()})
    assert main(f"plan {REPOSITORY} --gpu-memory 1G --ram-bandwidth 50 --gpu-bandwidth 500".split()) == 0
    assert not see(REPOSITORY, mmproj="none")[0].pictures
    assert hub.fetched == {"M-F32.gguf"}
    assert see(REPOSITORY)[0].pictures
    hub.requests = 0
    assert see(REPOSITORY)[0].pictures
    assert hub.requests == 0

    for name, path in files.items():
        shutil.copy(path, tmp_path / name)
    with caplog.at_level(logging.INFO):
        assert not see(tmp_path / "M-F32.gguf")[0].pictures
    assert "set mmproj" in caplog.text


def test_a_repository_with_a_wrong_tower_still_loads(converted, hub, caplog):
    files = {"M-F32.gguf": converted / "qwen35.gguf", "mmproj-F32.gguf": converted / "mmproj-gemma4-f32.gguf"}
    hub.commit({name: path.read_bytes() for name, path in files.items()})
    assert not see(REPOSITORY)[0].pictures
    assert "needs qwen3vl_merger" in caplog.text
    assert hub.fetched == {"M-F32.gguf"}


def test_the_tower_of_a_repository_is_the_one_nearest_to_bfloat16():
    names = ["M-BF16.gguf", "mmproj-Q8_0.gguf", "mmproj-F32.gguf", "M.mmproj-f16.gguf", "mmproj-M-bf16.gguf"]
    for expected in names[:0:-1]:
        assert choose_mmproj(names) == expected
        names.remove(expected)
    assert choose_mmproj(names) is None
    assert choose_mmproj(["mmproj.gguf", "mmproj.json"]) == "mmproj.gguf"


@pytest.fixture
def gemma_tower(tmp_path):
    """A header with the converter's keys and names, for a model of hidden size 64."""
    writer = gguf.GGUFWriter(tmp_path / "mmproj.gguf", "clip")
    writer.add_string("clip.vision.projector_type", "gemma4v")
    sizes = {"projection_dim": 64, "block_count": 1, "embedding_length": 8, "feed_forward_length": 8, "patch_size": 2}
    for key, value in (sizes | {"attention.head_count": 2}).items():
        writer.add_uint32(f"clip.vision.{key}", value)
    modules = "ln1 ln2 attn_q attn_k attn_v attn_q_norm attn_k_norm attn_out attn_post_norm ffn_gate ffn_up ffn_down"
    shapes = {f"v.blk.0.{module}": (8, 8) for module in [*modules.split(), "ffn_post_norm"]}
    shapes |= {"v.patch_embd": (8, 3, 2, 2), "v.position_embd": (2, 4, 8), "mm.input_projection": (64, 8), "a.x": (1,)}
    for module, shape in shapes.items():
        writer.add_tensor(f"{module}.weight", np.zeros(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return read_header(view_file(tmp_path / "mmproj.gguf"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda tower, model: model.metadata.update({"general.architecture": "qwen3moe"}), "no pictures"),
        (lambda tower, model: model.metadata.update({"general.architecture": "qwen35moe"}), "needs qwen3vl_merger"),
        (lambda tower, model: model.metadata["tokenizer.ggml.tokens"].pop(), "vocabulary lacks <image"),
        (lambda tower, model: tower.metadata.pop("clip.vision.projector_type"), "no vision projector"),
        (lambda tower, model: tower.metadata.update({"clip.vision.projection_dim": 32}), "hidden size of 32"),
        (lambda tower, model: tower.metadata.update({"clip.vision.block_count": 2}), "lacks v.blk.1.ln1"),
        (lambda tower, model: tower.metadata.update({"clip.vision.embedding_length": 1 << 29}), "has shape"),
        (lambda tower, model: tower.tensors.update({"v.extra": tower.tensors["a.x.weight"]}), "v.extra"),
    ],
)
def test_a_tower_that_does_not_fit_is_refused_from_the_headers(gemma_tower, spoil, words):
    model = Header({"general.architecture": "gemma4", "tokenizer.ggml.tokens": ["a", *GEMMA_IDS.values()]}, {})
    assert read_mmproj(gemma_tower, model, {"hidden_size": 64}).config["image_token_id"] == 2
    spoil(gemma_tower, model)
    with pytest.raises(CheckpointError, match=words):
        read_mmproj(gemma_tower, model, {"hidden_size": 64})


def test_mmproj_is_refused_where_it_would_go_unused(tmp_path):
    write_qwen(tmp_path)
    with pytest.raises(ConfigError, match="goes with a GGUF file"):
        hybrid_moe.load(tmp_path, mmproj="mmproj.gguf")
    with pytest.raises(ConfigError, match="on one rank"):
        hybrid_moe.load(tmp_path, mmproj="mmproj.gguf", tensor_parallel=2)
