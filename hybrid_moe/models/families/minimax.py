from typing import Any

from hybrid_moe.models.spec import Names, Spec, common_fields


def spec(config: Any) -> Spec:
    return Spec(
        family="MiniMax-M2",
        **common_fields(config),
        names=Names("block_sparse_moe", projections=("w1", "w3", "w2"), correction="e_score_correction_bias"),
        sigmoid=True,
        qk_norm="all",
        extra_layers=True,
    )
