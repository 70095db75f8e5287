import random

import pytest

from hybrid_moe.kv_cache.radix import PAGE, RadixCache
from hybrid_moe.kv_cache.recurrent import RecurrentRadixCache
from hybrid_moe.kv_cache.windows import WindowRadixCache, WindowSizes

END = 9999  # of a turn


class Cache:
    """A position's keys, and a recurrent state, depend on all tokens so far. So here each is a hash of those."""

    def __init__(self, pages, slots=0, host_slots=0, host_pages=0, windows=None):
        self.memory = {"pages": [[None] * PAGE for _ in range(pages)], "states": [[None] for _ in range(slots)]}
        self.host = {}
        self.recurrent = bool(slots)
        self.windows = windows
        if slots:
            self.pages = RecurrentRadixCache(pages, self, slots, host_slots, host_pages)
        elif windows:
            self.memory["windows"] = [[None] * PAGE for _ in range(windows.pages + 1 + windows.scratch_pages)]
            self.pages = WindowRadixCache(pages, self, host_pages, windows)
        else:
            self.pages = RadixCache(pages, self, host_pages)

    def copy(self, kind, source, target):
        self.memory[kind][target] = self.memory[kind][source].copy()

    def swap_out(self, kind, source, host_target):
        self.host[kind, host_target] = self.memory[kind][source].copy()

    def swap_in(self, kind, host_source, target):
        self.memory[kind][target] = self.host[kind, host_source].copy()

    def wipe(self, pages, kind="pages"):
        for page in pages:
            self.memory[kind][page] = [None] * PAGE

    def run(self, table, ids, slots):
        """As a pass does."""
        start = table.length
        value = self.memory["pages"][table.pages[(start - 1) // PAGE]][(start - 1) % PAGE] if start else 0
        if self.recurrent and start:
            assert self.memory["states"][slots.slot] == [value]
        snapshots = dict(slots.snapshots)
        for source, target in table.window_moves:
            self.copy("windows", source, target)
        for position, token in enumerate(ids, start):
            value = hash((value, token))
            self.memory["pages"][table.pages[position // PAGE]][position % PAGE] = value
            if self.windows:
                self.memory["windows"][table.window_pages[position // PAGE]][position % PAGE] = value
            if position - start + 1 in snapshots:
                self.memory["states"][snapshots[position - start + 1]] = [value]
        if self.recurrent:
            self.memory["states"][slots.slot] = [value]
        if self.windows:  # attention reads once all is written, and the next layer overwrites the scratch pages
            for position in range(max(0, start - self.windows.tokens), start + len(ids)):
                page, offset = divmod(position, PAGE)
                assert (
                    self.memory["windows"][table.window_pages[page]][offset]
                    == self.memory["pages"][table.pages[page]][offset]
                )
            self.wipe(range(self.windows.pages, len(self.memory["windows"])), "windows")

    def write(self, table, tokens, count):
        count = self.pages.chunk_room(table, count)
        assert count
        self.run(table, tokens[table.length : table.length + count], self.pages.launch(table, count))
        self.pages.commit(table, tokens, count)

    def holds(self, table, tokens):
        value = 0
        for position, token in enumerate(tokens[: table.length]):
            value = hash((value, token))
            if self.memory["pages"][table.pages[position // PAGE]][position % PAGE] != value:
                return False
            if self.windows and position >= table.length - self.windows.tokens:
                assert self.memory["windows"][table.window_pages[position // PAGE]][position % PAGE] == value
        return True

    def reused(self, prompt, answer=()):
        table = self.pages.claim(prompt, len(prompt) - 1, turn_ends={END})
        reused = table.length
        while table.length < len(prompt):
            assert self.pages.grow(table, len(prompt))
            self.write(table, prompt, len(prompt) - table.length)
        if answer:
            assert self.pages.grow(table, len(prompt) + len(answer))
            self.write(table, [*prompt, *answer], len(answer))
        assert self.holds(table, [*prompt, *answer])
        self.pages.release(table)
        return reused


SIZES = [
    *[(4,), (7,), (20,), (7, 2, 0), (20, 4, 3), (20, 9, 1)],
    *[(4, 0, 0, 1), (4, 0, 0, 9), (7, 0, 0, 3), (6, 3, 3, 5)],
    (4, 0, 0, 0, WindowSizes(30, 3, 0)),
    (5, 0, 0, 6, WindowSizes(70, 4, 5)),
    (12, 0, 0, 2, WindowSizes(64, 6, 1)),
    (20, 0, 0, 0, WindowSizes(10, 9, 20)),
    (20, 0, 0, 0, WindowSizes(64, 4, 0, scratch_pages=2)),
    (30, 0, 0, 9, WindowSizes(100, 8, 9, scratch_pages=5)),
]


@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_sequences_only_ever_see_their_own_past_and_nothing_leaks(sizes):
    rng, cache, live, seen, reused = random.Random(sum(sizes[:4])), Cache(*sizes), [], [[]], 0
    for _ in range(1500):
        if rng.random() < 0.3:
            tokens = rng.choice(seen[-9:])[: rng.randrange(220)] + rng.choices((0, 1), k=rng.choice((1, 5, 30)))
            if table := cache.pages.claim(tokens, len(tokens) - 1, turn_ends={1}):
                live.append((table, tokens))
                reused += table.length
            else:
                assert live
        elif live:
            table, tokens = live[index := rng.randrange(len(live))]
            tokens += rng.choices(
                (0, 1), k=rng.randrange(1, 300 if cache.windows and cache.windows.scratch_pages else 20)
            )
            action = rng.random() if cache.pages.grow(table, len(tokens)) else 1
            if action < 0.45:
                cache.write(table, tokens, rng.randint(1, len(tokens) - table.length))
            elif action < 0.6:
                drafts = cache.pages.draft_room(table, min(4, len(tokens) - table.length - 1))
                kept = 1 + rng.randint(0, drafts)
                ids = tokens[table.length :][:kept] + [7] * (1 + drafts - kept)
                cache.run(table, ids, cache.pages.launch_drafts(table, drafts))
                cache.pages.commit(table, tokens, kept)
            else:
                if action < 0.65:
                    cache.run(table, ["overflow"], cache.pages.launch(table, 1))
                    cache.memory["pages"][table.pages[table.length // PAGE]][-1] = "NaN"
                    if cache.windows:
                        cache.memory["windows"][table.window_pages[table.length // PAGE]][-1] = "NaN"
                    table.tainted = True
                cache.pages.release(table)
                seen.append(live.pop(index)[1])
        assert all(cache.holds(*sequence) for sequence in live)
        assert not any("NaN" in page for pages in cache.memory.values() for page in pages)
    for table, _ in live:
        cache.pages.release(table)
    assert cache.pages.available == sizes[0] and reused > 500
    assert not cache.recurrent or cache.pages._store.available == sizes[1]
    assert not cache.windows or cache.pages._pool.available == cache.windows.pages
    assert not cache.windows or len(cache.pages._free_scratch) == cache.windows.scratch_pages


def test_reuse_is_exact_to_the_token_even_in_a_full_cache():
    cache, ids = Cache(3), list(range(3 * PAGE))
    prompts = ids[:70], ids[:80], ids, ids, [*ids[:130], -1], ids[:10]
    assert [cache.reused(prompt) for prompt in prompts] == [0, 70, 80, 191, 130, 9]


@pytest.mark.parametrize(("token", "kept"), [(0, 2 * PAGE), (1, PAGE)])
def test_the_conversation_used_longest_ago_goes_first_and_from_its_end(token, kept):
    cache = Cache(5)
    for prompt in ([0] * 2 * PAGE, [1] * 2 * PAGE, [0] * (2 * PAGE + 1), [2] * 9):
        cache.reused(prompt)
    assert cache.reused([token] * 2 * PAGE + [9]) == kept


def words(rng, count):
    return rng.choices(range(9000), k=count)


def test_a_second_conversation_that_shares_one_page_pays_only_for_new_tokens():
    rng, cache = random.Random(0), Cache(40, 5, 8)
    shared = words(rng, PAGE)
    cache.reused(shared + words(rng, 900))
    history = shared + words(rng, 100)
    cache.reused(history)
    for _ in range(4):
        longer = history + words(rng, 70)
        assert cache.reused(longer) == len(history)
        history = longer


def test_where_prompts_part_within_a_message_the_third_pays_nothing():
    rng, cache = random.Random(0), Cache(60, 5, 8)
    shared = words(rng, 900)
    reused = [cache.reused([*shared, *words(rng, 100), END, *words(rng, 30)]) for _ in range(3)]
    assert reused == [0, 750, 900]


def test_early_states_outlive_a_long_tool_loop_and_sub_agents():
    rng, cache = random.Random(0), Cache(900, 6, 24)
    system = [*words(rng, 2000), END]
    question = [*system, *words(rng, 500), END]
    history = question
    for _ in range(60):
        answer = words(rng, 60)
        assert cache.reused([*history, 1, 2, 3], answer) >= len(history) - 82 or history is question
        history = [*history, 1, 2, 3, *answer, END, *words(rng, 80), END]
    for _ in range(20):
        assert cache.reused([*system, *words(rng, 100), END, 1, 2, 3], words(rng, 30)) == len(system)
    assert cache.reused([*question, 1, 2, *words(rng, 900)]) == len(question)  # the reasoning is gone
    assert cache.reused([*history, 1, 2, 3]) > 0.9 * len(history)


@pytest.mark.parametrize("kind", [{}, {"slots": 2, "host_slots": 30}, {"windows": WindowSizes(100, 5, 40)}], ids=str)
def test_agents_that_take_turns_come_back_from_ram(kind):
    rng, cache = random.Random(0), Cache(20, host_pages=60, **kind)
    conversations = [words(rng, 900) for _ in range(3)]
    for turn in range(3):
        for tokens in conversations:
            known = len(tokens) if turn else 0
            tokens += [*words(rng, 40), END, 1, 2]
            answer = words(rng, 20)
            assert cache.reused(tokens, answer) == known
            tokens += answer


def test_a_window_is_kept_where_a_template_drops_the_last_answers_reasoning():
    rng, cache = random.Random(0), Cache(60, windows=WindowSizes(100, 6, 20))
    prompt = [*words(rng, 1000), END, 1, 2]
    table = cache.pages.claim(prompt, 0, turn_ends={END})
    tokens = prompt + words(rng, 1500)
    while table.length < len(tokens):
        assert cache.pages.grow(table, len(tokens))
        cache.write(table, tokens, min(50, len(tokens) - table.length))
    cache.pages.release(table)
    assert cache.reused([*prompt[:-1], *words(rng, 30)]) == len(prompt) - 1


def test_a_pool_of_one_window_takes_whole_chunks_and_still_keeps_windows_in_ram():
    rng, cache = random.Random(0), Cache(99, windows=WindowSizes(256, 7, 40, scratch_pages=16))
    prompt = words(rng, 3000)
    cache.reused(prompt)
    tokens = prompt + words(rng, 3000)
    table = cache.pages.claim(tokens, len(prompt))
    for _ in range(3):
        cache.write(table, tokens, 1000)
    assert table.length == len(tokens) and cache.holds(table, tokens)
    cache.pages.release(table)
    assert cache.reused([*prompt, *words(rng, 30)]) == len(prompt)


def test_a_long_system_prompt_takes_one_pass_and_its_end_is_kept():
    rng, cache = random.Random(0), Cache(400, windows=WindowSizes(1024, 36, 200, scratch_pages=128))
    system = [*words(rng, 6000), END]
    prompt = [*system, *words(rng, 300), END, 1, 2]
    table = cache.pages.claim(prompt, 0, turn_ends={END})
    cache.write(table, prompt, len(prompt))
    assert table.length == len(prompt)
    cache.pages.release(table)
    assert cache.reused([*system, *words(rng, 50)]) == len(system)
