from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engine.scripting import KINDS, scripted, start, worst_error, write_kind

GPU = torch.cuda.is_available()


@pytest.mark.parametrize("kind", KINDS)
def test_padded_prompts_give_the_same_logits_and_pick_no_more_experts(tmp_path, kind):
    """With no GPU, the same padded passes run on the reference backend, with no graph."""
    reference = write_kind(tmp_path, kind)
    scheduler = start(tmp_path, num_gpu_experts=0, moe_backend="triton" if GPU else "torch")
    runner = scheduler.runner
    if not GPU:
        runner.graphs.padded_rows = [2, 4, 8, 16, 32]
        runner.decoder.span_tokens = 8
    ids = torch.randint(3, 128, (2, 120), generator=torch.Generator().manual_seed(0))
    expected = reference(ids).logits
    for ends in [(3,), (6,), (23, 5), (54,), (57, 8), (70,), (72,)]:
        runs = [scripted(ids[row, :end], end) for row, end in enumerate(ends)]
        runner.reset_stats()
        scheduler.complete(request for request, _ in runs)
        for row, (end, (_, rows)) in enumerate(zip(ends, runs, strict=True)):
            assert worst_error(rows, expected[row, end - 1 : end]) < (0.05 if GPU else 0.01)  # the experts round
        computed = sum(end - request.reused for end, (request, _) in zip(ends, runs, strict=True))
        if not GPU or computed <= 4:  # from 8 rows on, the GPU fetches some of the experts
            assert runner.layer_experts[1].cpu.picks.sum() == 8 * computed
    three_tokens = 3 if GPU else 4  # rows, since only the GPU's sizes include 3
    assert {2, three_tokens, 16, 32} <= {shape.rows for shape in runner.graphs._ready if shape.kind == "prompt"}


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_is_captured_when_its_shape_comes_again_on_any_thread(tmp_path, kind):
    reference = write_kind(tmp_path, kind)
    scheduler = start(tmp_path, num_gpu_experts=2)
    scheduler.runner.capture()  # forgets the shapes of the warm-up
    ids = torch.randint(3, 128, (3, 30), generator=torch.Generator().manual_seed(1))
    captured = []
    with ThreadPoolExecutor(1) as thread:
        for index, (prompt, expected) in enumerate(zip(ids, reference(ids).logits, strict=True)):
            request, rows = scripted(prompt, len(prompt))
            if index:
                thread.submit(scheduler.complete, [request]).result()
            else:
                scheduler.complete([request])
            assert worst_error(rows, expected[-1:]) < 0.05
            captured.append([shape.rows for shape in scheduler.runner.graphs._ready if shape.kind == "prompt"])
    assert captured == [[], [32], [32]]
