"""Decides which experts live on the GPU, and how the rest of its memory is spent. Plain numbers in and out."""

import itertools
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from cpu_kernels.attention import PAGE
from hybrid_moe.config import Config, GpuExpertSetting
from hybrid_moe.errors import ConfigError, DoesNotFitError, size

log = logging.getLogger(__name__)

# With max_context: auto, the context is halved from the default until it fits, or doubled while there is room to spare.
DEFAULT_CONTEXT = 32768
_LEAST_CONTEXT = 2048
_AGENT_CONTEXT = 131072
_SPARE_SHARE = 1 / 3  # of the memory that experts could use

_GPU_CHUNK = 8192
_CPU_CHUNK = 1024
_LEAST_CHUNK = 128
_GPU_MARGIN = 384 << 20  # CUDA modules, graphs, cuBLAS workspaces, and the allocator's rounding
_RAM_MARGIN = 512 << 20
_SNAPSHOT_SLOTS = 4  # of recurrent state, beyond one for each sequence of a batch
_MAX_HOST_STATES = 64
_MAX_HOST_PAGES = 1 << 16
_SPARE_WINDOW_PAGES = 2  # a window's last page may be copied, and a kept one starts a little earlier
_BATCH_WINDOW_BYTES = 256 << 20  # the least for the windows of a batch. Past that, sequences wait


class LayerSize(NamedTuple):
    """One layer's routed experts."""

    experts: int
    expert_bytes: int
    layout: object = None  # layers can share slots if it is equal


@dataclass(frozen=True)
class MemoryNeeds:
    """What a model takes, in bytes."""

    layers: Mapping[int, LayerSize]  # those with routed experts
    depth: int
    dense: int
    embedding: int
    kv_per_token: int
    scratch_per_token: int
    ring: int  # for streaming experts to the GPU
    context_limit: int
    state: int = 0  # of one sequence in recurrent layers
    window: int = 0  # tokens in the longest sliding window
    window_per_token: int = 0  # in the layers that have one, which `kv_per_token` leaves out
    window_stride: int = 1  # how many of their caches share the scratch pages of a chunk

    def window_bytes(self, pages: int) -> int:
        """With the page for padding."""
        return (pages + 1) * PAGE * self.window_per_token


@dataclass(frozen=True)
class Plan:
    """Where a model's experts go, and the sizes of its caches."""

    on_gpu: Mapping[int, tuple[int, ...]]  # by layer
    context: int  # tokens in one sequence
    cache: int  # tokens in the KV cache
    chunk: int  # tokens in one pass
    gpu_experts: int  # bytes
    cpu_experts: int
    states: int = 0  # slots of recurrent state
    spare_ram: float = math.inf
    unused_ram: float = math.inf  # of that, once the expert cache and the prompt cache are full
    cached: frozenset[int] = frozenset()  # layers whose GPU experts only start as `on_gpu` says, and are in RAM too
    host_states: int = 0  # more slots in RAM, for snapshots that leave the device
    host_pages: int = 0  # in RAM, for prompts that leave the device
    window_pages: int = 0  # in each layer with a sliding window. One more follows them, for padding
    host_windows: int = 0  # more of those in RAM
    window_stride: int = 1  # between two of those in a block table
    window_scratch: int = 0  # pages for a chunk, which those layers share

    @property
    def window_pool(self) -> range:
        """The window pages as block tables name them. Its `stop` is the page for padding."""
        return range(0, self.window_pages * self.window_stride, self.window_stride)

    @property
    def padding_page(self) -> int:
        """The page after the KV cache's last, to which a graph's rows of padding write."""
        return math.ceil(self.cache / PAGE)

    @property
    def pages(self) -> int:
        """To allocate in each layer."""
        return self.padding_page + 1

    @property
    def pages_a_sequence(self) -> int:
        return math.ceil(self.context / PAGE)


def resolved_shares(config: Config, needs: MemoryNeeds) -> dict[int, GpuExpertSetting]:
    """Each layer's GPU experts: a tuple of ids, or "auto"."""
    missing = [layer for layer in config.layers if layer >= needs.depth]
    if missing:
        raise ConfigError(f"layers: there is no layer {min(missing)}. This model has layers 0 to {needs.depth - 1}.")
    settings: dict[int, GpuExpertSetting] = {}
    for index, layer in needs.layers.items():
        setting = config.layers.get(index, config.num_gpu_experts)
        where = f"layers: {index}: " if index in config.layers else ""
        if isinstance(setting, int) and setting > layer.experts:
            raise ConfigError(
                f"{where}num_gpu_experts: {setting} is more than a layer has. Use 0 to {layer.experts}, all or auto."
            )
        if isinstance(setting, tuple) and setting and setting[-1] >= layer.experts:
            raise ConfigError(
                f"{where}gpu_experts: there is no expert {setting[-1]}. Use ids from 0 to {layer.experts - 1}."
            )
        if setting == "all":
            setting = layer.experts
        settings[index] = tuple(range(setting)) if isinstance(setting, int) else setting
    return settings


def _cache_tokens(config: Config, needs: MemoryNeeds, room: float, spare_room: float) -> int:
    """The default context may take all `room`, and a longer one only `spare_room`."""
    context = config.max_context
    cache = config.kv_cache_tokens
    if isinstance(context, int) and context > needs.context_limit:
        raise ConfigError(
            f"max_context: {context} is past this model's limit. Use {needs.context_limit} or less, or stretch the "
            "limit with rope_scaling (YaRN)."
        )
    if isinstance(context, int) and isinstance(cache, int) and context > cache:
        raise ConfigError(f"kv_cache_tokens: {cache} cannot hold one sequence. Use max_context, {context}, or more.")
    if isinstance(cache, int):
        return cache
    if isinstance(context, int):
        return context
    tokens = min(DEFAULT_CONTEXT, needs.context_limit)
    while tokens > _LEAST_CONTEXT and tokens * needs.kv_per_token > room:
        tokens //= 2
    for longer in (2 * DEFAULT_CONTEXT, _AGENT_CONTEXT):
        if min(longer, needs.context_limit) * needs.kv_per_token <= spare_room:
            tokens = min(longer, needs.context_limit)
    return tokens


def _chunk_tokens(config: Config, needs: MemoryNeeds, cache: int, most: int, room: float) -> int:
    if isinstance(config.chunked_prefill_size, int):
        return min(config.chunked_prefill_size, cache)
    chunk = most
    while chunk > _LEAST_CHUNK and chunk * needs.scratch_per_token > room:
        chunk //= 2
    return min(chunk, cache)


def _gpu_expert_bytes(needs: MemoryNeeds, on_gpu: Mapping[int, GpuExpertSetting]) -> int:
    """Layers on "auto" count as empty."""
    return sum(len(ids) * needs.layers[index].expert_bytes for index, ids in on_gpu.items() if isinstance(ids, tuple))


def _cpu_expert_bytes(needs: MemoryNeeds, on_gpu: Mapping[int, GpuExpertSetting]) -> int:
    all_experts = sum(layer.experts * layer.expert_bytes for layer in needs.layers.values())
    return all_experts - _gpu_expert_bytes(needs, on_gpu)


def _fill(needs: MemoryNeeds, settings: Mapping[int, GpuExpertSetting], room: float) -> dict[int, tuple[int, ...]]:
    """Layers on "auto" take turns until the room is spent."""
    counts = {index: 0 for index, setting in settings.items() if setting == "auto"}
    for _ in range(max((needs.layers[index].experts for index in counts), default=0)):
        for index in counts:
            layer = needs.layers[index]
            if counts[index] < layer.experts and layer.expert_bytes <= room:
                counts[index] += 1
                room -= layer.expert_bytes
    return {
        index: setting if isinstance(setting, tuple) else tuple(range(counts[index]))
        for index, setting in settings.items()
    }


def _state_slots(config: Config, needs: MemoryNeeds) -> int:
    return config.max_batch + _SNAPSHOT_SLOTS if needs.state else 0


def _context_tokens(config: Config, needs: MemoryNeeds, cache: int) -> int:
    return config.max_context if isinstance(config.max_context, int) else min(cache, needs.context_limit)


def _window_pages(config: Config, needs: MemoryNeeds, cache: int) -> int:
    if not needs.window:
        return 0
    one_window = math.ceil(needs.window / PAGE) + 1  # it need not start on a page
    whole_contexts = math.ceil(cache / _context_tokens(config, needs, cache))
    cheap_windows = _BATCH_WINDOW_BYTES // (one_window * PAGE * needs.window_per_token)
    pages = one_window * min(config.max_batch, max(whole_contexts + 1, cheap_windows)) + _SPARE_WINDOW_PAGES
    return min(math.ceil(cache / PAGE) + 1, pages)


def _window_bytes(config: Config, needs: MemoryNeeds, cache: int) -> int:
    return needs.window_bytes(_window_pages(config, needs, cache))


def make_plan(
    config: Config, needs: MemoryNeeds, on_gpu: Mapping[int, tuple[int, ...]], cache: int, chunk: int
) -> Plan:
    return Plan(
        on_gpu=on_gpu,
        context=_context_tokens(config, needs, cache),
        cache=cache,
        chunk=chunk,
        gpu_experts=_gpu_expert_bytes(needs, on_gpu),
        cpu_experts=_cpu_expert_bytes(needs, on_gpu),
        states=_state_slots(config, needs),
        window_pages=_window_pages(config, needs, cache),
        window_stride=needs.window_stride,
        window_scratch=math.ceil(chunk / PAGE) if needs.window else 0,
    )


def check_ram(config: Config, needed: int, ram: int, other_fix: str) -> int:
    """The bytes that are left."""
    if needed + _RAM_MARGIN > ram:
        fix = "--quantize int4 (if its experts are floats), " if config.quantize != "int4" else ""
        raise DoesNotFitError(
            f"This model needs {size(needed + _RAM_MARGIN)} of RAM, and {size(ram)} is available. "
            f"Close other programs, or use {fix}{other_fix}, or a smaller checkpoint."
        )
    return ram - needed - _RAM_MARGIN


def _with_prompt_cache(config: Config, needs: MemoryNeeds, plan: Plan, spare_ram: float) -> Plan:
    """Give some of the RAM that is left to prompts that leave the device. It is only taken as they do."""
    asked = config.prompt_cache_ram
    room = (min(asked, spare_ram) if isinstance(asked, int) else spare_ram / 4) / config.ranks
    if math.isfinite(spare_ram):
        plan = replace(plan, unused_ram=spare_ram - room)
    host_states = int(min(_MAX_HOST_STATES, room / 2 / needs.state)) if needs.state else 0
    window_page = PAGE * needs.window_per_token
    host_windows = int(min(_MAX_HOST_PAGES, room / 2 / window_page)) if window_page else 0
    room -= host_states * needs.state + host_windows * window_page
    host_pages = int(min(_MAX_HOST_PAGES, room / PAGE / needs.kv_per_token)) if needs.kv_per_token else 0
    return replace(plan, host_states=host_states, host_windows=host_windows, host_pages=host_pages)


def adapt(config: Config, needs: MemoryNeeds, plan: Plan) -> Plan:
    """Make a cache of the GPU experts of layers that the config does not single out."""
    uses_library = config.moe_backend in ("humming", "cutlass")
    by_default = config.placement == "auto" and not config.profile and not uses_library
    if config.placement != "adaptive" and not by_default:
        return plan
    if uses_library:
        raise ConfigError(f"moe_backend: {config.moe_backend} cannot hold an expert cache. Use placement: static.")
    unpinned = [index for index in plan.on_gpu if config.layers.get(index, "auto") == "auto"]
    cached: set[int] = set()
    for kind in {needs.layers[index] for index in unpinned}:
        alike = [index for index in unpinned if needs.layers[index] == kind]
        if 0 < sum(len(plan.on_gpu[index]) for index in alike) < len(alike) * kind.experts:
            cached.update(alike)
    copies = _gpu_expert_bytes(needs, {index: plan.on_gpu[index] for index in cached})
    if not cached:
        return plan
    if copies <= plan.spare_ram:
        plan = replace(plan, cached=frozenset(cached), cpu_experts=plan.cpu_experts + copies)
        return _with_prompt_cache(config, needs, plan, plan.spare_ram - copies)
    shortfall = f"An expert cache needs the GPU's experts in RAM too, and {size(copies - plan.spare_ram)} is lacking"
    if config.placement == "adaptive":
        raise DoesNotFitError(f"placement: adaptive does not fit. {shortfall}. Use static, or close other programs.")
    log.warning("%s: using placement: static, which is slower", shortfall)
    return plan


class _GpuDivision(NamedTuple):
    cache: int  # tokens
    chunk: int
    for_experts: int  # bytes, which may be negative


def _divide_gpu(
    config: Config, needs: MemoryNeeds, settings: Mapping[int, GpuExpertSetting], budget: int, long_context: bool
) -> _GpuDivision:
    asked = _gpu_expert_bytes(needs, settings)
    unplaced = _cpu_expert_bytes(needs, settings)
    fills = "auto" in settings.values()
    ring = needs.ring if unplaced else 0
    room = budget - _GPU_MARGIN - needs.dense - ring - needs.state * _state_slots(config, needs)

    least_windows = _window_bytes(config, needs, DEFAULT_CONTEXT)
    unasked = room - asked - _GPU_CHUNK * needs.scratch_per_token - least_windows
    spare_room = max(_SPARE_SHARE * unasked, unasked - unplaced) if long_context else 0
    cache = _cache_tokens(config, needs, room - _LEAST_CHUNK * needs.scratch_per_token - least_windows, spare_room)
    room -= cache * needs.kv_per_token + _window_bytes(config, needs, cache)
    for_chunk = room - asked
    chunk = _chunk_tokens(config, needs, cache, _GPU_CHUNK, for_chunk / 2 if fills else for_chunk)
    return _GpuDivision(cache, chunk, room - chunk * needs.scratch_per_token)


def _gpu_too_small(
    config: Config, needs: MemoryNeeds, settings: Mapping[int, GpuExpertSetting], budget: int, capped: bool
) -> DoesNotFitError:
    """`capped`: the budget is that of the setting gpu_memory, and not all that is free."""
    asked = _gpu_expert_bytes(needs, settings)
    cache, _, room = _divide_gpu(config, needs, settings, budget, long_context=False)
    smallest_budget = ""
    if capped:
        for tenths in itertools.count(math.ceil((budget + asked - room) / 2**30 * 10)):
            if _divide_gpu(config, needs, settings, int(tenths / 10 * 2**30), long_context=False).for_experts >= asked:
                smallest_budget = f" The smallest gpu_memory that works is {tenths / 10}GiB."
                break
    if room < 0:
        available = f"gpu_memory is {size(budget)}" if capped else f"{size(budget)} is free"
        return DoesNotFitError(
            f"Dense weights ({size(needs.dense)}), a KV cache of {cache} tokens ({size(cache * needs.kv_per_token)}) "
            f"and scratch need {size(budget - room)} of GPU memory, and {available}. Use --quantize-dense int8, a "
            f"lower --max-context or --chunked-prefill-size, or --device cpu.{smallest_budget}"
        )
    fitting = room // sum(layer.expert_bytes for layer in needs.layers.values())
    return DoesNotFitError(
        f"num_gpu_experts: the experts asked for need {size(asked)} of GPU memory, but {size(room)} is left after "
        f"dense weights and the KV cache. Use {fitting} or fewer a layer, auto, or a lower --max-context."
        f"{smallest_budget}"
    )


def plan_for_gpu(config: Config, needs: MemoryNeeds, free: int, ram: int) -> Plan:
    """`free` is the GPU's free memory, and `ram` the host's."""
    settings = resolved_shares(config, needs)
    capped = isinstance(config.gpu_memory, int) and config.gpu_memory <= free
    budget = int(config.gpu_memory) if capped else free
    asked = _gpu_expert_bytes(needs, settings)
    for long_context in (True, False):  # a longer context moves experts to the RAM, which may have no room for them
        cache, chunk, room = _divide_gpu(config, needs, settings, budget, long_context)
        plan = make_plan(config, needs, _fill(needs, settings, room - asked), cache, chunk)
        needed_ram = plan.cpu_experts + needs.embedding + chunk * needs.scratch_per_token
        if asked <= room and needed_ram + _RAM_MARGIN <= ram:
            break
    if asked > room:
        raise _gpu_too_small(config, needs, settings, budget, capped)
    spare_ram = check_ram(config, needed_ram, ram, "more GPU experts")
    return _with_prompt_cache(config, needs, replace(plan, spare_ram=spare_ram), spare_ram)


def plan_for_cpu(config: Config, needs: MemoryNeeds, ram: int, stand_in: bool) -> Plan:
    """With `stand_in`, a backend on the CPU plays the GPU's part, and "auto" gives it every expert."""
    settings = resolved_shares(config, needs)
    on_gpu = _fill(needs, settings, math.inf) if stand_in else dict.fromkeys(settings, ())
    fixed = needs.dense + needs.embedding + _cpu_expert_bytes(needs, {}) + needs.state * _state_slots(config, needs)
    room = ram - _RAM_MARGIN - fixed
    cache = _cache_tokens(config, needs, room / 2, 0 if stand_in else _SPARE_SHARE * room)
    chunk = _chunk_tokens(config, needs, cache, _CPU_CHUNK, room / 4)
    needed_ram = fixed + cache * needs.kv_per_token + chunk * needs.scratch_per_token
    needed_ram += _window_bytes(config, needs, cache)
    spare_ram = check_ram(config, needed_ram, ram, "a lower --max-context")
    return _with_prompt_cache(config, needs, make_plan(config, needs, on_gpu, cache, chunk), spare_ram)
