"""Decode speed with speculation against the same model without it.

`real` has a trained model edit code and write prose, greedily. Targets: 1.5x on the edit, 0.97x on prose, equal text.
`forced` runs a shape with random weights and uniform or replayed routing, where drafts are forced to hold by chance.
Targets: 1.35x at 80%, and 0.97x at 30%. It also times sampling against greedy decoding. Target: under 5% more.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.accuracy import GRANITE
from hybrid_moe.backends.batch import SequenceChunk
from hybrid_moe.config import read_config
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.graphs import MAX_DRAFT_ROWS
from hybrid_moe.engine.request import Request
from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Logits, make_sampler
from hybrid_moe.engine.scheduler import Scheduler
from hybrid_moe.engine.speculation.acceptance import Draft
from hybrid_moe.engine.speculation.speculator import Speculator
from hybrid_moe.loader.load import open_model, open_synthetic
from hybrid_moe.tools.measuring import ForcedRouting
from hybrid_moe.tools.shapes import SHAPES, synthetic_config

_EDIT = "Rename the variable `lo` to `low` and `hi` to `high`. Reply with the whole code."
_CODE = '''
def bisect_right(items, target, lo=0, hi=None, key=None):
    """Return the index at which to insert the target, after any entries that are equal to it."""
    if lo < 0:
        raise ValueError("the lower bound must not be negative")
    if hi is None:
        hi = len(items)
    while lo < hi:
        middle = (lo + hi) // 2
        value = items[middle] if key is None else key(items[middle])
        if target < value:
            hi = middle
        else:
            lo = middle + 1
    return lo


def insert_sorted(items, target, lo=0, hi=None, key=None):
    """Insert the target into a sorted list, keep the list sorted, and return the new entry's index."""
    if not isinstance(items, list):
        raise TypeError(f"expected a list, and not {type(items).__name__}")
    position = bisect_right(items, target if key is None else key(target), lo, hi, key)
    items.insert(position, target)
    return position
'''
PROMPTS = {
    "code edit": f"{_EDIT}\n\n```python{_CODE}```",
    "prose": "Write a short story about a lighthouse keeper who finds a map.",
}
SAMPLING = {
    "temperature 1": {"temperature": 1.0},
    "top-k 20, top-p 0.95": {"temperature": 0.6, "top_k": 20, "top_p": 0.95},
    "top-p 0.95": {"temperature": 1.0, "top_p": 0.95},
    "top-p 0.95, penalties": {"temperature": 1.0, "top_p": 0.95, "presence_penalty": 1.5, "repetition_penalty": 1.1},
}


class Timed(NamedTuple):
    tokens_a_second: float
    drafted: int
    accepted: int


def decode(scheduler: Scheduler, requests: Sequence[Request], clock: Callable[[], float] = time.perf_counter) -> Timed:
    """From when every request has its first token."""
    scheduler.waiting.extend(requests)
    while not all(request.made for request in requests):
        scheduler.step()
    scheduler.runner.reset_stats()
    start = clock()
    scheduler.complete([])
    seconds = clock() - start
    stats = scheduler.runner.stats()
    return Timed(stats["decoded_tokens"] / seconds, stats["drafted_tokens"], stats["accepted_tokens"])


def report(name: str, plain: Sequence[Timed], drafted: Sequence[Timed], remark: str = "") -> None:
    without, with_drafts = (statistics.median(run.tokens_a_second for run in runs) for runs in (plain, drafted))
    print(
        f"{name}: {without:.1f} tokens/s without, {with_drafts:.1f} with: {with_drafts / without:.2f}x; "
        f"{sum(run.accepted for run in drafted)} of {sum(run.drafted for run in drafted)} drafts held{remark}",
        flush=True,
    )


def real(arguments: argparse.Namespace, settings: dict[str, str]) -> None:
    session = open_model(read_config(model=arguments.model, **settings))
    scheduler = Scheduler(session.runner)
    clock = time.thread_time if arguments.cpu_time else time.perf_counter
    for name, prompt in PROMPTS.items():
        ids = session.text.encode([{"role": "user", "content": prompt}])
        runs: dict[bool, list[Timed]] = {False: [], True: []}
        texts = set()
        for _, speculates in itertools.product(range(arguments.repeats), runs):
            scheduler.speculator = session.scheduler.speculator if speculates else None
            request = session.request(ids, arguments.tokens, {"temperature": 0})
            runs[speculates].append(decode(scheduler, [request], clock))
            texts.add(tuple(request.tokens))
        report(name, runs[False], runs[True], "; the same text" if len(texts) == 1 else "; THE TEXTS DIFFER")


class ForcedDrafts(Speculator):
    """Always drafts token 0, and knows its chance. Drafting itself costs nothing."""

    def __init__(self, runner: Runner, chance: float) -> None:
        super().__init__(runner, "lookup")
        self._chance = chance

    def _look_up(self, request: Request, count: int) -> Draft:
        return Draft([0] * count, [self._chance] * count)


def force_new_picks_each_step(runner: DecoderRunner) -> None:
    routing = ForcedRouting(runner)
    draws = itertools.cycle(routing.draw(61 * 16).split(16, dim=2))
    step = runner.step

    def step_with_new_picks(chunks: Sequence[SequenceChunk]) -> list[Logits]:
        routing.apply(next(draws))
        return step(chunks)

    runner.step = step_with_new_picks


def force_picks_by_position(runner: DecoderRunner, picks: np.ndarray) -> None:
    """One sequence's rows take the picks [positions, layers, top_k] of their positions, wrong drafts too."""
    routing = ForcedRouting(runner)
    routing.script(picks)
    by_position = routing.draw(len(picks) + MAX_DRAFT_ROWS)

    def forcing(run_pass: Callable) -> Callable:
        def forced_pass(chunks: Sequence[SequenceChunk]) -> object:
            (chunk,) = chunks
            routing.apply(by_position[:, :, chunk.start : chunk.start + len(chunk.ids)])
            return run_pass(chunks)

        return forced_pass

    runner.step = forcing(runner.step)
    runner.run = forcing(runner.run)


def forced_tokens(count: int, chance: float) -> list[int]:
    """Exactly that share of them is the draft, 0, in a random order."""
    return (np.random.default_rng(0).permutation(count) >= chance * count).astype(int).tolist()


def compare_drafts(runner: DecoderRunner, prompt_tokens: int, new_tokens: int, repeats: int) -> None:
    prompt = list(range(1, 1 + prompt_tokens))

    def run(chance: float, speculator: Speculator | None) -> Timed:
        for cache in runner.backend.store.caches:
            cache.restart(len(cache.slots))
        tokens = iter(forced_tokens(new_tokens, chance))
        request = Request(list(prompt), new_tokens, lambda logits: next(tokens))
        return decode(Scheduler(runner, speculator), [request])

    for chance in (0.8, 0.3):
        speculator = ForcedDrafts(runner, chance)
        run(chance, speculator)
        pairs = [(run(chance, None), run(chance, speculator)) for _ in range(repeats)]
        report(f"{chance:.0%} forced to hold", *zip(*pairs, strict=True))
        costs = ", ".join(f"{rows}: {speculator.costs.step(1, rows):.2f}" for rows in (2, 3, 4, 8, 16))
        print(f"  a step's cost by its rows, as the speculator had it: {costs}")


def compare_sampling(runner: DecoderRunner) -> None:
    prompt = list(range(1, 129))

    def sample(options: dict[str, float], streams: int) -> float:
        requests = [
            Request([token], 24, make_sampler(options, prompt, runner.spec.vocabulary)) for token in range(streams)
        ]
        for request in requests:
            request.temperature = options.get("temperature", 0)
        return decode(Scheduler(runner), requests).tokens_a_second

    for streams in (1, runner.max_batch):
        sample({}, streams)
        for name, options in SAMPLING.items():
            greedy = sample({}, streams)
            extra = greedy / sample(options, streams) - 1
            print(f"{streams} streams, {name}: {extra:+.1%} time, against greedy at {greedy:.0f} tokens/s")


def forced(arguments: argparse.Namespace, settings: dict[str, str]) -> None:
    config = read_config(**{"max_context": 4096, **settings})
    raw = synthetic_config(arguments.shape, "int4", 32, arguments.depth)
    if arguments.trace:
        trace = np.load(arguments.trace)
        runner = open_synthetic(config, raw | {"num_experts_per_tok": trace["decode"].shape[2]})
        force_picks_by_position(runner, np.concatenate([trace["prompt"], trace["decode"]]))
        compare_drafts(runner, len(trace["prompt"]), len(trace["decode"]), arguments.repeats)
    else:
        runner = open_synthetic(config, raw)
        force_new_picks_each_step(runner)
        compare_drafts(runner, 128, arguments.tokens, arguments.repeats)
        compare_sampling(runner)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["real", "forced"])
    parser.add_argument("settings", nargs="*", help="such as quantize=int4")
    parser.add_argument("--model", default=GRANITE)
    parser.add_argument("--shape", default="qwen3-30b-a3b", choices=SHAPES)
    parser.add_argument("--trace", help="for `forced`: routing to replay into a cold cache (see cache_policies)")
    parser.add_argument("--depth", type=int)
    parser.add_argument("--tokens", default=256, type=int)
    parser.add_argument("--repeats", default=3, type=int)
    parser.add_argument("--cpu-time", action="store_true", help="for cpu_threads=1 on a busy machine")
    arguments = parser.parse_intermixed_args()
    settings = dict(setting.split("=") for setting in arguments.settings)
    (real if arguments.kind == "real" else forced)(arguments, settings)


if __name__ == "__main__":
    main()
