"""Records which experts a model picks on a text, and what a placement by those picks would gain."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor
from tqdm import tqdm

from cpu_kernels.attention import PAGE
from cpu_kernels.layout import ceil_div
from hybrid_moe.engine.runner import Runner
from hybrid_moe.models.ops import Piece
from hybrid_moe.moe.backend import Router
from hybrid_moe.placement.budget import Layer
from hybrid_moe.placement.profile import Picks, hit_rate, spend

_WINDOW = 2048  # tokens of context


class Gain(NamedTuple):
    share: float  # of the experts' bytes, on the GPU
    nbytes: float
    lowest_ids: float  # hit rates
    profile: float


def trace(runner: Runner, ids: Sequence[int]) -> Iterator[np.ndarray]:
    """The picks [tokens, layers with experts, top_k] of one window of `ids` after another. Overwrites the cache."""
    layers, window = list(runner.decoder.routed.values()), min(_WINDOW, runner.context)
    routers, seen = [layer.route for layer in layers], [list[Tensor]() for _ in layers]

    def watched(route: Router, kept: list[Tensor]) -> Router:
        def run(x: Tensor) -> tuple[Tensor, Tensor]:
            picks, weights = route(x)
            kept.append(picks)
            return picks, weights

        return run

    try:
        for layer, kept in zip(layers, seen, strict=True):
            layer.route = watched(layer.route, kept)
        for first in range(0, len(ids), window):
            for start in range(0, min(window, len(ids) - first), runner.chunk):
                piece = ids[first + start : first + min(window, start + runner.chunk)]
                runner.run([Piece(piece, start, list(range(ceil_div(window, PAGE))), 0)])
            yield np.stack([np.concatenate([part.cpu().numpy() for part in kept]) for kept in seen], 1)
            for kept in seen:
                kept.clear()
    finally:
        for layer, route in zip(layers, routers, strict=True):
            layer.route = route


def count_halves(runner: Runner, texts: Sequence[Sequence[int]]) -> tuple[Picks, Picks]:
    """The picks of the first halves of the texts, and of the second halves."""
    layers = list(runner.decoder.routed)
    counts = np.zeros((2, len(layers), runner.decoder.spec.experts), np.int64)
    with tqdm(desc="Recording", total=sum(map(len, texts)), unit="token", leave=False, disable=None) as bar:
        for ids in texts:
            done = 0
            for picks in trace(runner, ids):
                halves = 2 * np.arange(done, done + len(picks)) // len(ids)
                np.add.at(counts, (halves[:, None, None], np.arange(len(layers))[:, None], picks), 1)
                done += len(picks)
                bar.update(len(picks))
    return dict(zip(layers, counts[0], strict=True)), dict(zip(layers, counts[1], strict=True))


def gain(learnt: Picks, tested: Picks, sizes: Mapping[int, Layer], share: float) -> Gain:
    nbytes = share * sum(layer.experts * layer.expert_bytes for layer in sizes.values())
    blind = {layer: np.ones_like(counts) for layer, counts in learnt.items()}
    return Gain(share, nbytes, *(hit_rate(tested, spend(picks, sizes, nbytes)) for picks in (blind, learnt)))
