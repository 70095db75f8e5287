"""Pictures, from each API to the logits, against transformers."""

import base64
import functools
import random
from unittest.mock import Mock

import pytest

import hybrid_moe
from hybrid_moe.cli import main
from hybrid_moe.engine.generation import conversation_of
from hybrid_moe.models.vision import qwen, tower
from hybrid_moe.text import pictures
from tests.engine.scripting import EXACT
from tests.fuzzing import ROUNDS
from tests.models.seeing import (
    MARKERS,
    OTHER_WIDE,
    TALL,
    TOKENIZER,
    WIDE,
    message,
    png,
    write_gemma,
    write_qwen,
    write_qwen38,
)

FAMILIES = {"Qwen3.5": write_qwen, "Qwen3.8": write_qwen38, "Gemma 4": write_gemma}
TWO = ("Compare ", WIDE, " with ", TALL, " please")


@pytest.fixture(scope="module")
def write(tmp_path_factory):
    return functools.cache(lambda family, **changes: FAMILIES[family](tmp_path_factory.mktemp("seeing"), **changes))


@pytest.fixture
def seeing(write):
    return write("Qwen3.5")


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("settings", "tolerance"),
    [
        (EXACT | {"chunked_prefill_size": 16}, 1e-4),
        (EXACT | {"speculation": "lookup", "draft_tokens": 3}, 1e-4),
        ({"device": "cpu"}, 0.03),
        pytest.param({"num_gpu_experts": 4}, 0.05, marks=pytest.mark.gpu),
    ],
    ids=["in chunks", "with drafts", "CPU kernels", "GPU and CPU"],
)
def test_every_token_matches_alone_and_beside_others_at_the_same_positions(write, family, settings, tolerance):
    seeing = write(family)
    if family == "Gemma 4" and "chunked_prefill_size" in settings:
        settings = settings | {"chunked_prefill_size": 70}
    session = hybrid_moe.load(seeing.folder, **settings)._session
    (alone,), error = seeing.play(session, TWO)
    assert error < tolerance and (alone.accepted or "speculation" not in settings)
    # Each longer prompt then runs at full speed through the positions at which the earlier ones decode.
    session.scheduler._pacer = Mock(tokens=512)
    assert seeing.play(session, (TALL,), ("b" * 50,), ("Contrast", TALL, WIDE, "?"), ("c" * 120,))[1] < tolerance
    assert seeing.play(session, ("d" * 120,))[1] < tolerance


def test_an_indexer_selects_by_the_rows_and_columns_of_a_picture(write):
    """Chunks and decode steps start within blocks, whose keys are rotated as their first tokens."""
    seeing = write("Qwen3.8", indexer_budget=16)
    session = hybrid_moe.load(seeing.folder, chunked_prefill_size=7, **EXACT)._session
    assert seeing.play(session, TWO)[1] < 1e-4
    assert seeing.play(session, (WIDE,), ("b" * 30,), ("c" * 31,), ("d", WIDE))[1] < 1e-4


def test_a_picture_whose_tokens_see_each_other_runs_whole_whatever_the_pace_and_the_free_pages(write):
    seeing = write("Gemma 4")
    session = hybrid_moe.load(seeing.folder, chunked_prefill_size=66, max_context=384, **EXACT)._session
    rng = random.Random(0)
    for _ in range(3):
        session.scheduler._pacer = Mock(tokens=rng.choice([1, 9, 40]))
        prompts = [
            ("abcdef"[number] * rng.randint(1, 60), *rng.sample([WIDE, TALL, OTHER_WIDE], rng.randint(0, 2)))
            for number in range(5)
        ]
        assert seeing.play(session, *prompts)[1] < 1e-4
    assert session.scheduler.preemptions


def test_a_picture_waits_for_window_pages_that_others_hold(write, monkeypatch):
    monkeypatch.setattr("hybrid_moe.placement.budget._BATCH_WINDOW_BYTES", 0)
    seeing = write("Gemma 4")
    session = hybrid_moe.load(seeing.folder, chunked_prefill_size=66, **EXACT)._session
    for length in (30, 45, 60):
        prompts = ("a" * length,), ("b" * length, WIDE), ("c" * 10, TALL), ("d" * length, TALL, WIDE)
        assert seeing.play(session, *prompts)[1] < 1e-4


def test_a_picture_that_no_pass_can_hold_leaves_a_note_that_names_the_setting(write):
    session = hybrid_moe.load(write("Gemma 4").folder, chunked_prefill_size=32, **EXACT)._session
    prepared = session.prompts.chat(conversation_of(message(WIDE), {}))
    assert not prepared.pictures and "chunked_prefill_size is only 32" in TOKENIZER.decode(prepared.ids)


def test_a_gemma_whose_config_asks_for_causal_pictures_gets_them(write):
    seeing = write("Gemma 4", use_bidirectional_attention=None)
    session = hybrid_moe.load(seeing.folder, chunked_prefill_size=16, **EXACT)._session
    assert seeing.play(session, TWO)[1] < 1e-4


@pytest.mark.parametrize("family", FAMILIES)
def test_the_prefix_cache_tells_pictures_apart(write, family):
    seeing = write(family)
    session = hybrid_moe.load(seeing.folder, **EXACT)._session
    reused = []
    for picture in (WIDE, OTHER_WIDE, WIDE):
        (request,), error = seeing.play(session, ("What is ", picture, "?"))
        assert error < 1e-4
        reused.append(request.reused)
    assert reused[1] <= request.pictures[0].start and reused[2] >= request.pictures[0].end


@pytest.mark.parametrize(("ram", "fits"), [("8GiB", True), ("900MiB", False)])
def test_plan_says_whether_the_ram_holds_the_tower(seeing, capsys, ram, fits):
    assert main(["plan", str(seeing.folder), "--device=cpu", f"--ram={ram}", "--ram-bandwidth=50", "--cores=8"]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("Pictures"))
    assert "more RAM" in line and ("close other programs" not in line) == fits


def test_a_picture_reaches_the_model_from_every_api_and_from_a_tools_result(seeing):
    local = pytest.importorskip("tests.server.conftest").Local(seeing.folder, **EXACT)
    encoded = base64.b64encode(WIDE).decode()
    url = f"data:image/png;base64,{encoded}"
    block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [block]}
    output = {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_image", "image_url": url}]}
    asked = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}, {"text": "?"}]}]
    try:
        reply = local.openai.chat.completions.create(model="any", messages=asked, max_tokens=1, logprobs=True)
        best = seeing.expected_logits((WIDE, "?"))[1][0].log_softmax(0).max().item()
        assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(best, abs=1e-3)
        for content in ([block], [result]):
            local.anthropic.messages.create(model="any", max_tokens=1, messages=[{"role": "user", "content": content}])
        local.openai.responses.create(model="any", input=[output], max_output_tokens=1)
        assert [prompt.count(MARKERS[1]) for prompt in local.prompts] == [27] * 4
    finally:
        local.close()


def test_a_picture_that_cannot_be_shown_leaves_a_note_with_the_reason(seeing, monkeypatch):
    session = hybrid_moe.load(seeing.folder, **EXACT)._session
    monkeypatch.setattr(tower, "MAX_PIXELS", 20_000)
    monkeypatch.setattr(pictures, "MAX_PICTURES", 2)

    def written(messages):
        return TOKENIZER.decode(session.prompts.chat(conversation_of(messages, {})).ids)

    def at_address(url):
        return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]

    assert "damaged" in written(message(TALL[:200]))
    assert "20,000 pixels" in written(message(WIDE))
    assert "200 times" in written(message(png(1, 300)))
    assert "sent inline" in written(at_address("file:picture.png"))
    assert "base64 is cut off" in written(at_address("data:image/png;base64,abcde"))
    prompt = written(message(TALL, TALL, TALL))
    assert prompt.index("only the last 2") < prompt.index(MARKERS[0]) and prompt.count(MARKERS[0]) == 2
    rng = random.Random(0)
    for _ in range(30 * ROUNDS):
        damaged = bytearray(png(8, 8))
        damaged[rng.randrange(len(damaged))] = rng.randrange(256)
        prompt = written(message(bytes(damaged)))
        assert MARKERS[0] in prompt or "cannot be shown" in prompt


def test_a_large_picture_is_scaled_down_and_too_many_tokens_are_refused(seeing, monkeypatch):
    monkeypatch.setattr(qwen, "MAX_TOKENS", 100)
    model = hybrid_moe.load(seeing.folder, max_context=256, **EXACT)
    large = png(640, 640)
    assert len(model._session.vision.encode(large).embeddings) == 100
    with pytest.raises(hybrid_moe.ConfigError, match="too long"):
        model.generate(message(large, large, large))


def test_python_and_the_command_answer_alike(seeing, tiny, tmp_path, capsys):
    (tmp_path / "a.png").write_bytes(WIDE)
    flags = [
        "--image",
        str(tmp_path / "a.png"),
        "--prompt=?",
        "--max-new-tokens=6",
        "--device=cpu",
        "--moe-backend=torch",
    ]
    assert main(["generate", str(seeing.folder), *flags]) == 0
    model = hybrid_moe.load(seeing.folder, **EXACT)
    answer, without_picture = (model.generate(message(*parts), max_new_tokens=6) for parts in ((WIDE, "?"), ("?",)))
    printed = capsys.readouterr().out
    assert answer != without_picture
    assert list(filter(str.isprintable, printed)) == list(filter(str.isprintable, answer))
    assert main(["generate", str(tiny[0]), *flags]) != 0
    assert "cannot read pictures" in capsys.readouterr().err
