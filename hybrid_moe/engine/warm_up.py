"""Passes made at start-up, so that no request waits for a compiler or for the graph of a common decode step.

A GPU kernel is compiled for each size of tile, which follows the number of tokens in a pass, and for each multiple of
16 or not among its integer arguments.
"""

import numpy as np

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.backends.batch import SequenceChunk, StateSlots
from hybrid_moe.config import MAX_BATCH
from hybrid_moe.engine.decoder_runner import DecoderRunner
from hybrid_moe.engine.graphs import MAX_DRAFT_ROWS, PADDED_ROWS

_CHEAP_TOKENS = 1024
_BATCH_SIZES = 2, 4, 8  # between which kernels differ


def _run_prompt(runner: DecoderRunner, tokens: int, varied: bool = False) -> None:
    """`varied` tokens spread over the experts as text does. Equal ones pick few, and so cost little."""
    if tokens > min(runner.context, runner.chunk):
        return
    ids = np.random.default_rng(0).integers(runner.spec.vocabulary, size=tokens).tolist() if varied else [0] * tokens
    pages = list(range(ceil_div(tokens, PAGE)))
    runner.run([SequenceChunk(ids, 0, pages, 1)])
    runner.wipe(pages)


def _run_short_passes(runner: DecoderRunner) -> None:
    """A batch's decode step, and prompts up to one size past the graphs'."""
    padding_page = runner.pages
    for sequences in _BATCH_SIZES:
        if sequences <= runner.max_batch:
            runner.step([SequenceChunk([0], 0, [padding_page], 1, StateSlots(slot)) for slot in range(sequences)])
            runner.wait()
    sizes = runner.graphs.padded_rows or [3, 16]
    for tokens in (*sizes, max(MAX_BATCH, *sizes) + 1):
        _run_prompt(runner, tokens)


def _run_steps_with_drafts(runner: DecoderRunner) -> None:
    pages = [runner.pages]  # the one for padding
    for rows in PADDED_ROWS:
        if rows <= min(MAX_DRAFT_ROWS, runner.chunk, runner.context):
            runner.step([SequenceChunk([0] * rows, 0, pages, rows)])
            runner.wait()
    for rows in (1, 2, 4) if runner.decoder.mtp else ():
        if rows <= min(runner.chunk, runner.context):
            runner.run_mtp_head(
                [SequenceChunk([0] * rows, 0, pages, 1)], np.ones((rows, runner.decoder.spec.hidden_width), np.float32)
            )


def _run_long_prompts(runner: DecoderRunner) -> None:
    tokens = MAX_BATCH
    while tokens < runner.chunk:
        tokens = min(2 * tokens, runner.chunk)
        _run_prompt(runner, tokens - 1, varied=True)
        if tokens <= _CHEAP_TOKENS:
            _run_prompt(runner, tokens, varied=True)


def _compiled_gpu_kernels() -> bool:
    from hybrid_moe.backends.gpu import has_compiled  # a CPU install has no Triton

    return has_compiled()


def warm_up(runner: DecoderRunner, speculates: bool) -> None:
    """Long prompts take seconds, so only a start that has had to compile runs them: later ones find their kernels."""
    if runner.device.type == "cuda":
        if speculates:
            _run_steps_with_drafts(runner)
        _run_short_passes(runner)
        has_ranks = not runner.backend.replayable  # they must all make the same passes
        if has_ranks or _compiled_gpu_kernels():
            _run_long_prompts(runner)
        for cache in runner.backend.store.caches:
            cache.restart(len(cache.slots))  # it has learnt from these tokens
    elif runner.pool.caller_works:
        _run_prompt(runner, 3)
    runner.reset_stats()
