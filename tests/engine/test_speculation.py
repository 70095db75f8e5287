import itertools
import random

import pytest
import torch

import hybrid_moe
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.sampling import make_sampler
from hybrid_moe.engine.scheduler import Scheduler
from hybrid_moe.engine.speculation.acceptance import Draft
from hybrid_moe.engine.speculation.costs import EstimatedCosts, MeasuredCosts
from hybrid_moe.engine.speculation.lookup import PromptLookup
from hybrid_moe.engine.speculation.speculator import Speculator
from tests.engine.scripting import EXACT, KINDS, scripted, start, worst_error, write_kind
from tests.models.families import write_family

GPU = torch.cuda.is_available()


class Oracle(Speculator):
    """Knows each request's text. Its drafts of four are right for 0, 1, 2, 3 and 4 tokens in turn."""

    def __init__(self, runner, texts):
        super().__init__(runner)
        self.texts, self.turn = texts, 0

    def propose(self, steps, room):
        drafts = {}
        for request in steps:
            tokens = self.texts[request][len(request.tokens) :][
                : room(request, min(4, request.limit - request.made - 1))
            ]
            self.turn += 1
            if tokens:
                drafts[request] = [token ^ (index == self.turn % 5) for index, token in enumerate(tokens)]
        return drafts


@pytest.mark.parametrize("kind", KINDS)
def test_a_step_rolls_back_to_every_accepted_length(tmp_path, kind):
    reference = write_kind(tmp_path, kind)
    ids = torch.randint(4, 128, (2, 90), generator=torch.Generator().manual_seed(0))
    expected = reference(ids).logits
    for settings, tolerance in [(EXACT, 1e-4), ({"num_gpu_experts": 3} if GPU else {}, 0.05)]:
        runner = start(tmp_path, **settings).runner
        runs = [scripted(ids[0, :85], 50), scripted(ids[1, :70], 55)]
        scheduler = Scheduler(
            runner, Oracle(runner, {run[0]: row for run, row in zip(runs, ids.tolist(), strict=True)})
        )
        scheduler.complete(request for request, _ in runs)
        assert worst_error(runs[0][1], expected[0, 49:85]) < tolerance
        assert worst_error(runs[1][1], expected[1, 54:70]) < tolerance
        stats = runner.stats()
        assert 20 < stats["accepted_tokens"] < stats["drafted_tokens"] - 20 and stats["decoded_tokens"] == 35 + 15

        later, rows = scripted(ids[0], 90)  # the cache holds what was accepted, and nothing else
        scheduler.complete([later])
        assert later.reused == 85 and worst_error(rows, expected[0, -1:]) < tolerance


@pytest.mark.parametrize("quantize", ["none", "int8", "int4"])
def test_with_no_gpu_drafts_change_no_bit(tiny, quantize):
    runner = start(tiny[0], device="cpu", quantize=quantize, quantize_dense=quantize).runner
    if not runner.batch_invariant:
        pytest.skip("AMX kernels depend on the number of rows")
    ids = torch.randint(256, (70,), generator=torch.Generator().manual_seed(0))
    (plain, plain_rows), (drafted, drafted_rows) = scripted(ids, 10), scripted(ids, 10)
    Scheduler(runner).complete([plain])
    speculator = Speculator(runner)
    speculator.propose = lambda steps, room: {drafted: ids[len(drafted.tokens) :][: room(drafted, 15)].tolist()}
    Scheduler(runner, speculator).complete([drafted])
    assert runner.stats()["accepted_tokens"] > 50 and torch.equal(torch.cat(plain_rows), torch.cat(drafted_rows))


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0.3, "seed": 1}, {"temperature": 0.2, "top_p": 0.9, "seed": 2, "frequency_penalty": 0.1}],
)
def test_a_seed_gives_the_same_tokens_with_and_without_drafts(tiny, options):
    runner = start(tiny[0], **EXACT).runner
    plain, drafted = (Request([1, 2, 3], 40, make_sampler(options, [1, 2, 3], 260)) for _ in range(2))
    Scheduler(runner).complete([plain])
    streamed = []
    drafted.on_token = streamed.append
    Scheduler(runner, Oracle(runner, {drafted: plain.tokens})).complete([drafted])
    assert drafted.tokens == plain.tokens == [1, 2, 3, *streamed] and runner.stats()["accepted_tokens"] > 20


def test_a_stop_token_among_the_drafts_ends_the_text_there(tiny):
    runner = start(tiny[0], **EXACT).runner
    for stop in range(14, 20):
        request, _ = scripted(torch.arange(30), 3, stops={stop})
        Scheduler(runner, Oracle(runner, {request: list(range(30))})).complete([request])
        assert request.tokens == list(range(stop))


@pytest.mark.parametrize("family", ["qwen3_moe", "olmoe"], ids=["our decoder", "the slower path"])
def test_by_default_a_text_that_repeats_its_prompt_is_drafted_and_a_new_one_is_not(tmp_path, family):
    write_family(tmp_path, family, **({"clip_qkv": 0.5} if family == "olmoe" else {"use_sliding_window": False}))
    model = hybrid_moe.load(tmp_path, draft_tokens=7, **EXACT)
    scheduler = model._session.scheduler
    ids = torch.randperm(128, generator=torch.Generator().manual_seed(0))
    scheduler.complete([scripted(ids[:60], 10)[0]])
    assert model.stats()["drafted_tokens"] == 0
    repeating = torch.cat([ids[:70], ids[:40], ids[41:70]])
    request, rows = scripted(repeating, 70)
    scheduler.complete([request])
    assert 35 < model.stats()["accepted_tokens"] < model.stats()["drafted_tokens"]
    assert worst_error(rows, model(repeating[None])[0, 69:]) < 1e-4
    assert start(tmp_path, speculation="off", **EXACT).speculator is None


def test_lookup_follows_the_longest_match_and_takes_up_a_copy_after_an_edit():
    original = [*range(100, 130), 1, 2, *range(130, 160), 1, 2, *range(160, 190), 1, 2, 3]
    tokens = [*original, 0, *range(100, 110)]
    lookup = PromptLookup(tokens, 300)
    assert lookup.draft(3).tokens == [110, 111, 112]
    lookup.catch_up(tokens := [*tokens, *original[10:61], 999])
    assert lookup.draft(3) == Draft([], [])
    lookup.catch_up([*tokens, 1, 2])
    assert lookup.draft(2).tokens == [160, 161]
    assert PromptLookup([5, 6, 5, 6, 5], 9).draft(5).tokens == [6, 5, 6, 5, 6]


def test_lookup_drafts_only_what_has_followed_the_last_token():
    rng = random.Random(0)
    for _ in range(30):
        tokens = rng.choices(range(rng.choice([1, 2, 9])), k=80)
        lookup = PromptLookup(tokens[:1], 80)
        for length in range(1, 81, 3):
            lookup.catch_up(tokens[:length])
            followers = {after for before, after in itertools.pairwise(tokens[:length]) if before == tokens[length - 1]}
            drafted = lookup.draft(1).tokens
            assert drafted[0] in followers if followers else not drafted


@pytest.mark.parametrize(
    ("row_cost", "acceptance", "least_gain"), [(0.1, 0.8, 2.2), (0.4, 0.8, 1.25), (0.4, 0.3, 0.99), (1.1, 0.9, 0.97)]
)
def test_the_draft_length_follows_the_measured_costs(tiny, row_cost, acceptance, least_gain):
    """On a simulated clock."""
    runner = start(tiny[0], **EXACT).runner
    speculator, rng, request = Speculator(runner), random.Random(0), Request([1], 10**6)
    speculator.costs = MeasuredCosts(runner)
    speculator._look_up = lambda request, count: Draft([0] * count, [acceptance] * count)
    tokens = seconds = 0
    for _ in range(1500):
        drafts = len(speculator.propose({request: None}, lambda request, count: count).get(request, []))
        spent = (1 + row_cost * drafts) * rng.uniform(0.95, 1.05)
        speculator.costs.note_step(1, 1 + drafts, spent)
        seconds += spent
        tokens += sum(acceptance**index for index in range(1 + drafts))
    assert tokens / seconds > least_gain


def test_no_clock_chooses_the_passes_where_that_could_change_a_repeat(tiny):
    static, adaptive = (
        start(tiny[0], num_gpu_experts=2, placement=placement, **EXACT).speculator
        for placement in ("static", "adaptive")
    )
    assert type(static.costs) is EstimatedCosts and type(adaptive.costs) is MeasuredCosts


def test_weighing_drafts_in_vain_takes_a_small_share_of_the_time(tiny):
    """On a simulated clock, for a model so small that the weighing takes a fifth of a step."""
    costs = MeasuredCosts(start(tiny[0], **EXACT).runner)
    step_seconds = 500e-6
    weighings = 0
    for _ in range(5000):
        wasted = 0 if costs.wants_plain_step(1) else step_seconds / 5
        if wasted:
            costs.note_wasted(wasted)
            weighings += 1
        costs.note_step(1, 1, step_seconds + wasted)
    assert 0.015 < weighings / 5 / 5000 < 0.025


def test_drafts_after_a_prompt_are_compared_with_plain_steps_of_the_new_text(tiny):
    """On a simulated clock, where every step of the second text takes three times as long."""
    costs = MeasuredCosts(start(tiny[0], **EXACT).runner)
    for plain_seconds in (1, 3):
        costs.note_prompt()
        for _ in range(8):
            rows = 1 if costs.wants_plain_step(1) else 2
            costs.note_step(1, rows, plain_seconds * (1.5 if rows == 2 else 1))
        assert costs.step(1, 2) == pytest.approx(1.5)
