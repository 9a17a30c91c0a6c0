"""The scheduler and the block pool, against a model of the cache's contents."""

import itertools
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from sideloop_engine.protocol.plan import Chunk
from sideloop_engine.scheduling.pacer import Pacer
from sideloop_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from sideloop_engine.scheduling.sequence import Sequence
from support import ENDLESS, Gate, random_tokens


class Simulation:
    """Each cache slot holds the whole prefix that it was computed from, so a stale or shared one shows."""

    def __init__(self, config, budget=1000):
        self.config, self.budget, self.scheduler = config, budget, Scheduler(config)
        self.slots, self.final_lengths, self.arrivals = {}, {}, itertools.count()

    def add(self, prompt, num_new, priority=0):
        capacity = self.config.num_blocks * self.config.block_size
        sequence = Sequence(prompt[: capacity - 1], priority, next(self.arrivals))
        self.final_lengths[sequence] = min(capacity, len(sequence.token_ids) + num_new)
        self.scheduler.add(sequence)
        return sequence

    def remove(self, sequence):
        self.scheduler.remove(sequence)
        del self.final_lengths[sequence]

    def slot(self, sequence, position):
        return sequence.block_table[position // self.config.block_size], position % self.config.block_size

    def step(self):
        grants = self.scheduler.schedule(lambda decoding, prefilling: self.budget)
        self.check_order(grants)
        written = []
        for sequence, count in grants.items():
            assert 0 < count <= sequence.gap
            for position in range(sequence.num_computed, sequence.num_computed + count):
                written.append(self.slot(sequence, position))
                self.slots[written[-1]] = sequence.token_ids[: position + 1]
        assert len(written) == len(set(written)) <= self.config.max_num_batched_tokens
        for sequence, count in grants.items():
            self.scheduler.advance(sequence, count)
            if not sequence.gap:
                sequence.token_ids.append(sum(sequence.token_ids) % 2)
                if len(sequence.token_ids) == self.final_lengths[sequence]:
                    self.remove(sequence)
        self.audit()
        return grants

    def check_order(self, grants):
        running = self.scheduler.running
        waiting = [sequence for sequence in self.final_lengths if sequence not in running]
        assert 0 < len(running) <= self.config.max_num_seqs
        assert all(running[-1].rank < sequence.rank for sequence in waiting)
        assert min(self.final_lengths, key=lambda sequence: sequence.rank) in grants

    def audit(self):
        pool = self.scheduler.pool
        held = Counter(block for sequence in self.final_lengths for block in sequence.block_table)
        assert held == pool._references
        untouched = range(pool._num_touched, pool.num_blocks)
        assert sorted([*held, *pool._cached, *pool._blank, *untouched]) == list(range(pool.num_blocks))
        for sequence in self.final_lengths:
            for position in range(sequence.num_computed):
                assert self.slots[self.slot(sequence, position)] == sequence.token_ids[: position + 1]


configs = st.builds(
    SchedulerConfig, st.integers(2, 14), st.integers(1, 4), st.integers(1, 6), st.integers(1, 20), st.booleans()
)
prompts = st.builds(lambda n, tail: [0] * n + tail, st.integers(1, 12), st.lists(st.integers(0, 1), max_size=8))
actions = st.one_of(
    st.tuples(st.just("add"), prompts, st.integers(1, 12), st.integers(-1, 1)),
    st.tuples(st.just("step"), st.integers(1, 4)),
    st.tuples(st.just("cancel"), st.integers(0, 100)),
)


@given(configs, st.integers(1, 12), st.lists(actions, min_size=10, max_size=50))
def test_nothing_is_lost_double_freed_stale_or_starved(config, budget, script):
    simulation = Simulation(config, budget)
    live = simulation.final_lengths
    for action, *arguments in script:
        if action == "add":
            simulation.add(*arguments)
        elif action == "cancel" and live:
            simulation.remove(list(live)[arguments[0] % len(live)])
            simulation.audit()
        elif action == "step":
            for _ in range(arguments[0]):
                if live:
                    simulation.step()
    for _ in range(sum(live.values())):  # the first in line gains a token at every step
        if live:
            simulation.step()
    assert not live
    assert simulation.scheduler.pool.num_used == 0


def roomy(**changes):
    settings = {"num_blocks": 500, "block_size": 4, "max_num_seqs": 8, "max_num_batched_tokens": 100}
    return SchedulerConfig(**settings | {"enable_prefix_caching": True} | changes)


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


def test_a_prompt_that_several_share_is_computed_once():
    simulation = Simulation(roomy(), budget=30)
    for _ in range(4):
        simulation.add([7] * 101, 1)
    computed = 0
    while simulation.final_lengths:
        computed += sum(simulation.step().values())
    assert computed == 100 + 4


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
