"""The scheduler and the block pool, against a model of the cache's contents."""

import dataclasses
import itertools
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sideloop_engine.families.lengths import Lengths
from sideloop_engine.loading.sizing import Memory, choose_sizes
from sideloop_engine.protocol.options import LoadOptions
from sideloop_engine.protocol.plan import Chunk, Routing
from sideloop_engine.scheduling.memories import GONE, CacheNeeds
from sideloop_engine.scheduling.pacer import Pacer
from sideloop_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from sideloop_engine.scheduling.sequence import Sequence
from support import ENDLESS, Gate, assert_matches_transformers, random_tokens, reference_model
from tiny import save_model


class Simulation:
    """Each place in a block, and each slot, holds the prefix that it came from, so a stale or shared one shows."""

    def __init__(self, config, budget=1000, guesses=0):
        self.config, self.budget, self.guesses, self.scheduler = config, budget, guesses, Scheduler(config)
        self.contents, self.final_lengths, self.heirs, self.arrivals = {}, {}, {}, itertools.count()

    def add(self, prompt, num_new, priority=0, image=range(0)):
        capacity = self.config.num_blocks * self.config.block_size
        sequence = Sequence(prompt[: capacity - 1], priority, next(self.arrivals))
        if len(image) <= self.config.max_num_batched_tokens and image.stop <= len(sequence.token_ids):
            sequence.indivisible = [image]
        self.final_lengths[sequence] = min(capacity, len(sequence.token_ids) + num_new)
        self.scheduler.add(sequence)
        return sequence

    def add_in_turn(self, prompt, endings, priority=0):
        capacity = self.config.num_blocks * self.config.block_size
        prompt = prompt[: max(0, capacity - 6)]
        sequences = [Sequence((prompt + ending)[: capacity - 1], priority, next(self.arrivals)) for ending in endings]
        self.scheduler.add_in_turn(sequences, len(prompt))
        self.heirs |= {first: heir.sequence for first, heir in self.scheduler._heirs.items()}
        for sequence in sequences:
            if sequence not in self.heirs.values():
                self.final_lengths[sequence] = len(sequence.token_ids) + 1

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_lengths[sequence]
        if heir := self.heirs.pop(sequence, None):
            self.final_lengths[heir] = len(heir.token_ids) + 1

    def places(self, sequence, position):
        index, offset = divmod(position, self.config.block_size)
        yield "block", sequence.block_table[index], offset
        if self.config.window and position > sequence.num_computed - self.config.window:
            assert sequence.window_table[index] != GONE
            yield "window", sequence.window_table[index], offset

    def step(self):
        grants = self.scheduler.schedule(lambda decoding, prefilling: self.budget)
        self.check_order(grants)
        assert sum(grants.values()) <= self.config.max_num_batched_tokens
        for sequence, count in grants.items():
            assert 0 < count <= sequence.gap
            assert not any(run.start < sequence.num_computed + count < run.stop for run in sequence.indivisible)
            self.scheduler.prepare(sequence, count)
        guessed = {sequence: self.compute(sequence, count) for sequence, count in grants.items()}
        for sequence, count in grants.items():
            self.scheduler.advance(sequence, count)
            for guess in [*guessed[sequence], None] if not sequence.gap else ():
                sequence.token_ids.append(sum(sequence.token_ids) % 2)
                if guess != sequence.token_ids[-1]:
                    self.scheduler.advance(sequence, sequence.gap - 1)
                    break
            self.scheduler.roll_back(sequence)
            if len(sequence.token_ids) == self.final_lengths[sequence]:
                self.remove(sequence)
        self.audit()
        return grants

    def compute(self, sequence, count):
        """Write what a runner would, and return the speculative tokens."""
        room = min(self.guesses, self.final_lengths[sequence] - len(sequence.token_ids) - 1) * (sequence.gap == 1)
        guesses = [0] * self.scheduler.reserve(sequence, room)
        tokens = [*sequence.token_ids, *guesses]
        for position in range(sequence.num_computed, sequence.num_computed + count + len(guesses)):
            slots = [("slot", sequence.slots[position + 1])] if position + 1 in sequence.slots else []
            self.contents |= dict.fromkeys([*self.places(sequence, position), *slots], tokens[: position + 1])
        return guesses

    def finish(self):
        """How many tokens it took."""
        computed = 0
        while self.final_lengths:
            computed += sum(self.step().values())
        return computed

    def check_order(self, grants):
        running = self.scheduler.running
        waiting = [sequence for sequence in self.final_lengths if sequence not in running]
        assert 0 < len(running) <= self.config.max_num_seqs
        assert all(running[-1].rank < sequence.rank for sequence in waiting)
        assert min(self.final_lengths, key=lambda sequence: sequence.rank) in grants

    def audit(self):
        holdings = [lambda s: s.block_table] + [lambda s: s.window_table] * bool(self.config.window)
        holdings += [lambda s: s.slots.values()] * bool(self.config.num_slots)
        for memory, own in zip(self.scheduler.memories, holdings, strict=True):
            pool = memory.pool
            held = Counter(block for sequence in self.final_lengths for block in own(sequence) if block != GONE)
            assert held == pool._references
            untouched = range(pool._num_touched, pool.num_blocks)
            assert sorted([*held, *pool._cached, *pool._blank, *untouched]) == list(range(pool.num_blocks))
        for sequence in self.final_lengths:
            tokens = list(sequence.token_ids[: sequence.num_computed])
            for position in range(len(tokens)):
                assert all(self.contents[place] == tokens[: position + 1] for place in self.places(sequence, position))
            if self.config.num_slots and tokens:
                assert self.contents["slot", sequence.slots[len(tokens)]] == tokens


@st.composite
def configs(draw):
    sizes = (st.integers(2, 14), st.integers(1, 4), st.integers(1, 6), st.integers(1, 20))
    config, window = draw(st.builds(SchedulerConfig, *sizes, st.booleans())), draw(st.sampled_from([0, 0, 1, 3, 8]))
    reach = min(config.num_blocks, -(-(window + config.max_num_batched_tokens) // config.block_size) + 1)
    blocks, slots = reach + draw(st.integers(0, 6)), draw(st.sampled_from([0, 0, 2, 6, 20]))
    return dataclasses.replace(config, window=window, num_window_blocks=blocks * bool(window), num_slots=slots)


prompts = st.builds(lambda n, tail: [0] * n + tail, st.integers(1, 24), st.lists(st.integers(0, 1), max_size=8))
images = st.builds(lambda start, length: range(start, start + length), st.integers(0, 12), st.sampled_from([0, 0, 5]))
endings = st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=2, max_size=3)
actions = st.one_of(
    st.tuples(st.just("add_in_turn"), prompts, endings, st.integers(-1, 1)),
    st.tuples(st.just("add"), prompts, st.integers(1, 12), st.integers(-1, 1), images),
    st.tuples(st.just("step"), st.integers(1, 4)),
    st.tuples(st.just("cancel"), st.integers(0, 100)),
)


@settings(max_examples=400)
@given(configs(), st.integers(1, 12), st.integers(0, 3), st.lists(actions, min_size=10, max_size=50))
def test_nothing_is_lost_double_freed_stale_or_starved(config, budget, guesses, script):
    simulation = Simulation(config, budget, guesses)
    live = simulation.final_lengths
    for action, *arguments in script:
        if action.startswith("add"):
            getattr(simulation, action)(*arguments)
        elif action == "cancel" and live:
            simulation.remove(list(live)[arguments[0] % len(live)])
            simulation.audit()
        elif action == "step":
            for _ in range(arguments[0]):
                if live:
                    simulation.step()
    tokens_left = sum(live.values()) + sum(len(heir.token_ids) for heir in simulation.heirs.values())
    for _ in range(tokens_left):  # the first in line gains a token at every step
        if live:
            simulation.step()
    assert not live
    assert not any(memory.pool.num_used for memory in simulation.scheduler.memories)


def roomy(**changes):
    settings = {"num_blocks": 500, "block_size": 4, "max_num_seqs": 8, "max_num_batched_tokens": 100}
    return SchedulerConfig(**settings | {"enable_prefix_caching": True} | changes)


@pytest.mark.parametrize("length", [3, 20, 23])
def test_sequences_in_turn_compute_what_they_share_once_even_within_a_block(length):
    simulation = Simulation(roomy())
    simulation.add_in_turn([0] * length, [[1] * 7, [0], [1, 0, 1]])
    assert simulation.finish() == length + 7 + 1 + 3


def test_a_big_request_is_not_starved_by_a_flow_of_small_ones():
    simulation = Simulation(roomy(num_blocks=10))
    simulation.add([1] * 3, 5)
    big = simulation.add([2] * 38, 2)
    for i in range(10):
        simulation.add([3 + i], 5)
        simulation.step()
    assert big not in simulation.final_lengths


def test_a_long_prompt_lets_decoders_and_short_prompts_by():
    simulation = Simulation(roomy(), budget=40)
    decoder = simulation.add([1], 50)
    long = simulation.add([2] * 900, 1)
    assert simulation.step() == {decoder: 1, long: 40}
    short = simulation.add([3] * 10, 1)
    assert simulation.step() == {decoder: 1, long: 30, short: 10}


KINDS = {"blocks": {}, "window": {"window": 8, "num_window_blocks": 60}, "state": {"num_slots": 30}}


@pytest.mark.parametrize("kind", KINDS)
def test_a_prompt_that_several_share_is_computed_once(kind):
    simulation = Simulation(roomy(**KINDS[kind]), budget=30)
    for _ in range(4):
        simulation.add([7] * 101, 1)
    assert simulation.finish() == 100 + 4


def test_with_a_state_a_common_start_is_computed_at_most_twice_however_many_share_it():
    simulation = Simulation(roomy(**KINDS["state"]), budget=30)
    for own in range(20):
        simulation.add([7] * 100 + [own] * 40, 1)
    assert simulation.finish() <= 2 * 100 + 20 * 40


@pytest.mark.parametrize("kind", ["window", "state"])
@pytest.mark.parametrize("length", range(40, 44))
def test_a_prompt_is_reused_after_a_long_reply_even_if_its_last_tokens_change(kind, length):
    simulation = Simulation(roomy(**KINDS[kind]))
    simulation.add([7] * length, 600)
    simulation.finish()
    simulation.add([7] * (length - 5) + [8] * 9, 1)
    assert simulation.finish() < 9 + 8


@pytest.mark.parametrize("slots", [6, 10, 14])
def test_speculation_leaves_the_snapshots_alone(slots):
    simulation = Simulation(roomy(num_slots=slots), guesses=11)
    simulation.add([7] * 41, 60)
    simulation.finish()
    simulation.add([7] * 36 + [8] * 9, 1)
    assert simulation.finish() == 45 - 32


def test_a_window_gives_back_its_blocks_so_that_a_reply_outgrows_the_cache(tmp_path, load):
    folder, tokens = save_model(tmp_path, "mistral", sliding_window=20), 96
    handle = load(folder, kv_cache_memory_bytes=tokens * 384, max_num_batched_tokens=32, speculative=False)
    assert (handle.max_model_len, handle.stats().total_blocks) == (512, tokens // 16)
    with Gate(handle) as gate:
        future = handle.submit(random_tokens(300), max_tokens=100, ignore_eos=True, logprobs=5)
        gate.wait()
        gate.step(40)
        assert 2 <= handle.stats().used_blocks <= 3
    assert_matches_transformers(reference_model(folder), future.result())


@given(st.integers(0, 40), st.integers(1, 200), st.integers(1, 600), st.integers(1, 300), st.booleans())
def test_a_window_never_shortens_the_context_or_outgrows_the_budget(whole, windowed, window, blocks, explicit):
    budget, uniform = blocks * 16 * (whole + windowed), min(2000, blocks * 16)
    options = LoadOptions(kv_cache_memory_bytes=budget, max_model_len=uniform if explicit else None).with_defaults(
        4, 64
    )
    sizes = choose_sizes(
        options, Lengths(2000, 2000), CacheNeeds(whole, window, windowed), 0, Memory(2**40, 2**40, 2**31)
    )
    assert 16 * (sizes.num_blocks * whole + sizes.num_window_blocks * windowed) <= budget
    assert uniform <= sizes.context_length <= 16 * sizes.num_blocks
    assert 16 * sizes.num_window_blocks >= min(sizes.context_length, window + 64 + 16)


def test_rows_cost_more_and_prompts_come_in_larger_chunks_where_each_row_has_its_own_experts():
    dense, sparse, prompt = Pacer(1000), Pacer(1000, Routing(1 / 16, 0.7)), Sequence([0] * 9000, 0, 0)
    for pacer in (dense, sparse):
        pacer.observe([Chunk([0], 0, [], None)], seconds=0.01, cpu_seconds=0.01)
    assert dense.break_even(1, 1) < 0.2 < 0.5 < sparse.break_even(1, 1)
    assert (sparse.prefill_budget([], [prompt]), dense.prefill_budget([], [prompt])) == (256, 32)
    assert sparse.prefill_budget([prompt], [prompt]) == dense.prefill_budget([prompt], [prompt])


def test_the_pacer_fits_a_step_to_the_measured_speed():
    pacer, short, long = Pacer(attention_parity=1000), Sequence([0] * 9000, 0, 0), Sequence([0] * 9000, 0, 1)
    long.num_computed = 3000
    for _ in range(20):
        pacer.observe([Chunk([0] * 100, 0, [], None)], seconds=0.105, cpu_seconds=0.105)
    assert pacer.prefill_budget([], [short]) in (199, 200)
    assert pacer.prefill_budget([], [long]) in (49, 50)
    pacer.observe([Chunk([0] * 100, 0, [], None)], seconds=60, cpu_seconds=60)
    assert pacer.prefill_budget([], [short]) == 16


def test_an_urgent_request_takes_a_seat_in_the_next_step(tiny_folder, load):
    handle = load(tiny_folder, max_num_seqs=2)
    with Gate(handle) as gate:
        crowd = [handle.stream(random_tokens(5, seed), priority=1, **ENDLESS) for seed in range(20)]
        gate.wait()
        gate.step(2)
        urgent = handle.submit([9, 9, 9], max_tokens=1)
        gate.step(2)
        assert urgent.result(0).finish_reason == "length"
        assert (handle.stats().running, handle.stats().waiting) == (1, 19)
        crowd.clear()


def test_stats_count_tokens_and_prefix_hits(tiny_folder, load):
    handle = load(tiny_folder)
    first = handle.generate(random_tokens(50), max_tokens=20, ignore_eos=True)
    second = handle.generate(first.prompt_token_ids + first.token_ids, max_tokens=1)
    assert (first.num_cached_tokens, second.num_cached_tokens) == (0, 64)
    stats = handle.stats()
    assert (stats.prompt_tokens, stats.cached_tokens, stats.generated_tokens, stats.used_blocks) == (120, 64, 21, 0)
