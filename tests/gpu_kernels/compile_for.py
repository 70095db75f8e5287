"""Compiles every kernel for a GPU that is not there: `python -m tests.gpu_kernels.compile_for 86`.

With GGUF types after the number, it compiles only their matmuls.
"""

import re
import sys
from dataclasses import replace

import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from cpu_kernels.layout import ExpertLayout, Format
from cpu_kernels.routing import Routing
from gpu_kernels import (
    attention,
    cache,
    elementwise,
    gemm,
    handoff,
    inputs,
    latent,
    lora,
    matmul,
    matvec,
    norm,
    plain_matvec,
    recurrent,
    routing,
    scan,
    sparse,
    streaming,
    streams,
    target,
)
from tests.weights import GGUF_FORMATS

CAPABILITY = int(sys.argv[1])
SHARED_BYTES = (227 if CAPABILITY == 90 else 99) << 10
TARGET = target.Target(True, 128, SHARED_BYTES, CAPABILITY >= 90, CAPABILITY >= 89, CAPABILITY == 90)


class Driver:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)


def compile_only(self, *arguments, grid, warmup, real=JITFunction.run, **keywords):
    kernel = real(self, *arguments, grid=grid, warmup=True, **keywords)
    assert kernel.metadata.shared <= SHARED_BYTES, (kernel.name, kernel.metadata.shared)
    stages_weights = re.search(r"local_alloc %weights\w* : \(tensor", kernel.asm["ttgir"])
    print(kernel.name, kernel.metadata.shared, "staged" if stages_weights else "")


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def ints(*shape):
    return zeros(*shape, dtype=torch.int32)


def floats(*shape):
    return zeros(*shape, dtype=torch.float32)


def compile_experts(form, tokens):
    layout, ids = ExpertLayout(2048, 768, form, replace(form, ordered=False)), ints(tokens, 8)
    slots = matmul.Slots(zeros(1, layout.nbytes, dtype=torch.uint8), ints(128), 1)
    picks = routing.sort(ids, 128) if tokens > 1 else ids
    matmul.experts(layout, slots, zeros(tokens, 2048), picks, zeros(8 * tokens, 768), zeros(8 * tokens, 2048))


def compile_the_rest(tokens):
    x, ids, weights, table = zeros(tokens, 2048), ints(tokens, 8), floats(tokens, 8), ints(128)
    words = [zeros(1, dtype=torch.int64) for _ in range(6)]
    mailbox, flags = handoff.Mailbox(x.float(), ids, weights, x.float(), words[0]), handoff.Flags(*words[1:])
    norm.add_norm(x.float(), [x], 1.0, floats(2048), 1e-6, x.dtype)
    routing.route(x, zeros(128, 2048), Routing(8, True, True, 8, 4), floats(128), floats(128))
    handoff.dispatch(x, ids, weights, table, mailbox, flags, 1 << 40)
    handoff.collect(zeros(8 * tokens, 2048), ids, weights, table, x, mailbox.reply, flags, 1.0)
    handoff.wait(flags, 1.0)
    handoff.copy(table, table)
    handoff.post_misses(ids[:1], table, table, words[0], 1 << 40)
    plain_matvec.launch(zeros(5120, 2048), None, x[:1], zeros(1, 5120))
    cache.take(ids, table, *[cache.SlotTable(*[table] * 5)] * 2, table, 0, 128)
    cache.fetch(table, zeros(2, 4, dtype=torch.int64), ints(1, 4096))
    loads = streaming.Loads(ints(2, 128), ints(2, 104))
    streaming.choose(table, table, table, loads, 50, 20)
    streaming.choose(table, table, table, loads, 50, 100, streaming.Balance(table, floats(99), 3.0, 1.0), table)
    places, spans = (ints(tokens), ints(tokens), ints(1, 2)), ints(2, 2) if tokens > 1 else None
    for dim, kind in ((128, torch.bfloat16), (256, torch.int8), (512, torch.bfloat16)):
        given = attention.Inputs(zeros(tokens, 40 * dim), zeros(2, 4, 2, 64, dim, dtype=kind), floats(9, 64), *places)
        attention.attention(given, spans, [floats(dim)] * 2, floats(32), 1e-6, 0.1, 1 << 30)
    if tokens > 1:
        attention.attention(given, spans, [floats(dim)] * 2, None, 1e-6, 0.1, 1024, last_visible=ints(tokens))
    given = attention.Inputs(zeros(tokens, 576), zeros(2, 64, 576), floats(9, 64), *places)
    latent.attend(given, zeros(tokens, 128, 512), zeros(tokens, 128, 192)[:, :, 128:], spans, 64, 0.1)
    states = floats(2, 3, 8192), floats(2, 32, 128, 128)
    recurrent.recur(
        zeros(tokens, 12352), floats(4, 8192), floats(32), floats(32), *states, ints(1, 3), ints(tokens), ints(tokens)
    )
    lora.add(x, zeros(2, 4096, dtype=torch.int16), 16, table, x)


def compile_sparse_attention(tokens):
    def paged(width, ratio=1, dtype=torch.bfloat16):
        return sparse.Paged(
            zeros(2, max(1, 64 // ratio), width, dtype=dtype), ratio, ints(1, 2), ints(tokens), ints(tokens)
        )

    queries, selection = zeros(tokens, 64, 576), ints(tokens, 512)
    latents = sparse.Source(paged(576), 0, selection, 1)
    sparse.attend(queries[:, :, :512], queries[:, :, 512:], latents, None, 0, None, 0.1)
    sparse.select(queries[:, :, :128], zeros(tokens, 64), paged(128), 2048)
    sparse.pool(paged(1024), 128, floats(128, 512), False, zeros(tokens, 512))
    sparse.store(zeros(tokens, 512), paged(512, 4, torch.int8))
    sparse.rotate(queries[:, :, 512:], ints(tokens), floats(9, 64), True, True, 1)


def compile_streams_and_scans():
    logits = floats(1, 24)
    plain_matvec.launch(zeros(24, 16384), floats(24), zeros(1, 16384), logits)
    plain_matvec.launch(zeros(8 * 512, 192), None, zeros(8, 256)[:, :192], zeros(1, 8, 512))
    elementwise.copy(zeros(1, 1, 324)[:, :, :320], zeros(1, 1, 320), silu=True)
    elementwise.scale_rows(floats(8, 1), floats(128), ints(8))
    elementwise.scale_rows(floats(1, 2816), floats(1), None)
    elementwise.layer_norm(zeros(1, 192)[:, :128], floats(128), floats(128), 1e-6)
    streams.read(floats(1, 4, 4096), logits[:, :4, None], 0.1)
    streams.write(floats(1, 4, 4096), [zeros(1, 4096)], logits[:, 4:8], logits[:, 8:], 20, 1e-6)
    streams.norm_parts(floats(1, 1, 16384), floats(1, 16384), 1e-6, torch.bfloat16)
    for strengths, skips, bound in ((floats(1, 8), None, -5.0), (None, floats(8), 0.0)):
        layer = floats(8), floats(8, 128), floats(2, 8, 128, 128), skips, bound
        scan.scan(floats(1, 3072), floats(1, 1024), strengths, *layer, ints(1, 3), ints(1), ints(1))


driver.set_active(Driver())
JITFunction.run = compile_only
for module in (
    scan,
    sparse,
    latent,
    recurrent,
    attention,
    cache,
    handoff,
    inputs,
    gemm,
    matmul,
    matvec,
    plain_matvec,
    target,
):
    module.target = lambda device: TARGET
for kind in sys.argv[2:]:
    compile_experts(GGUF_FORMATS[kind], 4096)
if sys.argv[2:]:
    sys.exit()
for form, tokens in [
    (Format("int4", 32), 1),
    (Format("int4", 128), 4096),
    (Format("int8"), 512),
    (Format("bfloat16"), 4096),
    (Format("int4", 64, "float16", zeros=True, ordered=True), 4096),
    (Format("fp4", 16, "e4m3"), 1),
    (Format("fp4", 16, "e4m3"), 300),
    (Format("fp8", 128, "float32", activations="fp8"), 4096),
    (Format("int4", 128, activations="int8"), 1024),
    (GGUF_FORMATS["Q5_K"], 1),
    (GGUF_FORMATS["Q5_K"], 4096),
    (GGUF_FORMATS["IQ3_S"], 20),
]:
    compile_experts(form, tokens)
for tokens in (1, 20):
    compile_the_rest(tokens)
compile_sparse_attention(200)
compile_streams_and_scans()
