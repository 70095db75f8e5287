"""The loop of one generation, on token ids."""

from collections.abc import Callable, Container, Sequence

from hybrid_moe.engine.runner import Runner
from hybrid_moe.engine.sampling import Logits


def generate_ids(
    runner: Runner,
    prompt: Sequence[int],
    limit: int,
    sample: Callable[[Logits], int],
    stops: Container[int],
    emit: Callable[[int], None],
) -> bool:
    """Emit up to `limit` tokens, each while the GPU works on the next. True if a stop token ended them."""
    logits = runner.prefill(prompt)
    for count in range(1, limit + 1):
        runner.wait()
        token = sample(logits)
        if token in stops:
            return True
        if runner.device.type != "cuda":
            emit(token)
        if count < limit:
            logits = runner.step(token)
        if runner.device.type == "cuda":
            emit(token)
    return False
