from typing import Any

from hybrid_moe.models.spec import NO_WINDOW, Names, Spec, common_fields


def spec(config: Any) -> Spec:
    return Spec(
        family="Mixtral",
        **common_fields(config),
        names=Names("block_sparse_moe", projections=("w1", "w3", "w2")),
        window=config.sliding_window or NO_WINDOW,
    )
