import random
import subprocess
import sys

import numpy as np
import pytest

from server.engine.kv_cache.layout import CacheLayout
from server.engine.kv_cache.manager import KVCacheManager
from server.engine.kv_cache.page_group import PageGroup, count_window_pages
from server.engine.kv_cache.state_group import StateGroup
from server.engine.protocol import Request, Sampling
from server.engine.scheduler.input_batch import InputBatch
from server.engine.scheduler.scheduler import Scheduler
from server.engine.sequence import Sequence
from server.kernels.interface import PAGE_TOKENS
from server.kernels.recurrent_interface import MAX_UNCOMMITTED_TOKENS
from server.models.cache_specs import PagedCacheSpec, RecurrentCacheSpec

MAX_CONTEXT = 1000


def make_scheduler(page_counts, slot_count=4, max_step_tokens=200, state_count=0, **options):
    """`page_counts` maps each cache group's window to its page count."""
    groups = [PageGroup(*group, slot_count, MAX_CONTEXT, max_step_tokens) for group in page_counts.items()]
    states = StateGroup(state_count, slot_count) if state_count else None
    cache = KVCacheManager(groups, slot_count, states=states, **options)
    return Scheduler(InputBatch(slot_count, MAX_CONTEXT), cache, max_step_tokens, max_logit_rows=12)


def add_sequence(scheduler, request_id, prompt, max_tokens=5, namespace=b""):
    request = Request(request_id, prompt, Sampling(max_tokens), cache_namespace=namespace)
    scheduler.add_sequence(Sequence(request, np.array(prompt, np.int32), len(prompt) + max_tokens))


def get_chunks(scheduler, output):
    ends = output.chunk_lengths.cumsum()
    columns = (
        scheduler.batch.request_ids[output.slots],
        output.positions[ends - output.chunk_lengths],
        output.positions[ends - 1] + 1,
    )
    return list(zip(*(column.tolist() for column in columns), strict=True))


def accept_one_token(scheduler, output, token=3):
    slots = scheduler.begin_sampling(output).slots
    scheduler.append_tokens(slots, np.ones_like(slots), np.full(len(slots), token))


def run_to_completion(scheduler):
    """Returns each step's chunks."""
    steps, batch = [], scheduler.batch
    while scheduler.running_count or scheduler.waiting_count:
        output = scheduler.schedule()
        steps.append(get_chunks(scheduler, output))
        accept_one_token(scheduler, output)
        for slot in output.slots[batch.token_counts[output.slots] == batch.max_lengths[output.slots]]:
            scheduler.remove_sequence(int(batch.request_ids[slot]))
    return steps


def test_scheduler_imports_no_torch():
    code = "import sys, server.engine.scheduler.scheduler; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_long_prompt_is_chunked_after_decodes():
    scheduler = make_scheduler({0: 20}, max_step_tokens=10)
    add_sequence(scheduler, 0, [1] * 4)
    add_sequence(scheduler, 1, [2] * 20)
    output = scheduler.schedule()
    assert get_chunks(scheduler, output) == [(0, 0, 4), (1, 0, 6)]
    accept_one_token(scheduler, output)
    output = scheduler.schedule()
    assert get_chunks(scheduler, output) == [(0, 4, 5), (1, 6, 15)]
    assert output.sample_counts.tolist() == [1, 0]


def test_equal_prompts_in_one_step_prefill_their_full_pages_once():
    scheduler = make_scheduler({0: 20})
    for request_id in range(3):
        add_sequence(scheduler, request_id, list(range(50)))
    assert get_chunks(scheduler, scheduler.schedule()) == [(0, 0, 50), (1, 48, 50), (2, 48, 50)]
    assert scheduler.cache.free_page_count == 20 - 3 - 3


@pytest.mark.parametrize("has_prefix_cache", [True, False])
def test_only_whole_pages_after_the_same_prefix_and_namespace_are_reused(has_prefix_cache):
    scheduler = make_scheduler({0: 20}, slot_count=5, has_prefix_cache=has_prefix_cache)
    a, b = [1] * PAGE_TOKENS, [2] * PAGE_TOKENS
    for index, prompt in enumerate([a + b, b + b, a + a, a + b[:-1]]):
        add_sequence(scheduler, index, [*prompt, 0])
    add_sequence(scheduler, 4, [*a, *b, 0], namespace=b"other")
    starts = [start for _, start, _ in get_chunks(scheduler, scheduler.schedule())]
    assert starts == ([0, 0, PAGE_TOKENS, PAGE_TOKENS, 0] if has_prefix_cache else [0] * 5)


def test_sliding_window_frees_old_pages():
    scheduler = make_scheduler({20: count_window_pages(20, 30)}, max_step_tokens=30)
    add_sequence(scheduler, 0, list(range(500)), 400)
    while not scheduler.batch.sequences or scheduler.batch.token_counts.max() < 900:
        accept_one_token(scheduler, scheduler.schedule())
    assert scheduler.preemption_count == 0


def test_window_layers_get_less_memory_than_full_layers():
    specs = [PagedCacheSpec(((8, 128),) * 2, 1024)] * 5 + [PagedCacheSpec(((1, 576),))]
    layout = CacheLayout(specs, 2, max_context=131072, max_sequences=256, max_step_tokens=4096).fit_to_bytes(
        2**30
    )
    assert 0.99 * 2**30 < layout.count_bytes() <= 2**30
    assert layout.count_group_pages(1024) == layout.page_count // 2


def test_states_take_part_of_the_cache_and_bound_the_running_sequences():
    specs, recurrent_specs = (
        [PagedCacheSpec(((4, 256),) * 2)] * 8,
        [RecurrentCacheSpec(8256, 3, (32, 128, 128))] * 24,
    )
    layout = CacheLayout(specs, 2, 32768, 256, 4096, recurrent_specs=recurrent_specs)
    layout = layout.fit_states(2**32, 32768).fit_to_bytes(2**32)
    assert 0.99 * 2**32 < layout.count_bytes() <= 2**32
    assert layout.state_count == 2**31 // layout.state_bytes == 33
    scheduler = make_scheduler({0: 100}, slot_count=40, state_count=layout.state_count)
    for request_id in range(40):
        add_sequence(scheduler, request_id, [request_id])
    assert max(map(len, run_to_completion(scheduler))) == 25


def test_equal_prompts_wait_one_step_for_a_shared_checkpoint():
    scheduler = make_scheduler({0: 20}, state_count=8)
    for request_id in range(3):
        add_sequence(scheduler, request_id, list(range(50)), max_tokens=1)
    assert run_to_completion(scheduler) == [[(0, 0, 50)], [(1, 48, 50), (2, 48, 50)]]


def test_checkpoint_is_made_where_prompts_diverge():
    scheduler = make_scheduler({0: 40}, state_count=8, max_step_tokens=400)
    for request_id in range(4):
        add_sequence(scheduler, request_id, [9] * 70 + [request_id] * 30, max_tokens=1)
    assert run_to_completion(scheduler) == [
        [(0, 0, 100), (1, 0, 64)],
        [(1, 64, 100), (2, 64, 100), (3, 64, 100)],
    ]


@pytest.mark.parametrize(
    ("prompt", "options", "expected_start"),
    [
        ([1] * 900 + [3] * 45, {}, 928),  # the earlier prompt and its output
        ([1] * 900 + [2] * 45, {}, 896),  # the earlier prompt
        ([1] * 800 + [2] * 45, {}, 592),  # the end of a chunk
        ([1] * 900, {"namespace": b"other"}, 0),
    ],
)
@pytest.mark.parametrize("has_prefix_cache", [True, False])
def test_prompt_resumes_from_the_latest_checkpoint(prompt, options, expected_start, has_prefix_cache):
    scheduler = make_scheduler({0: 200}, state_count=8, has_prefix_cache=has_prefix_cache)
    add_sequence(scheduler, 0, [1] * 900, max_tokens=40)
    run_to_completion(scheduler)
    add_sequence(scheduler, 1, prompt, **options)
    assert get_chunks(scheduler, scheduler.schedule())[0][1] == expected_start * has_prefix_cache


def test_failed_sequence_leaves_no_checkpoint():
    scheduler = make_scheduler({0: 20}, state_count=8)
    add_sequence(scheduler, 0, [1] * 40, max_tokens=40)
    for _ in range(20):
        accept_one_token(scheduler, scheduler.schedule())
    scheduler.remove_sequence(0, keep_prefix=False)
    assert not scheduler.cache.states.pool.pages_by_hash


def check_and_update_states(states, output, chunks, contexts):
    """`states` maps an index to the token count of its state, and the tokens of its history."""
    sources, _, targets, _ = output.state_transitions.T.tolist()
    assert len(set(targets)) == len(targets)
    for (_, start, end), tokens, transition in zip(chunks, contexts, output.state_transitions, strict=True):
        source, source_position, target, commit_position = transition
        assert sources.count(target) == (source == target)
        assert source_position <= min(start, commit_position)
        assert commit_position % PAGE_TOKENS == 0 <= end - commit_position <= MAX_UNCOMMITTED_TOKENS
        if start:
            assert (states[source][0], states[source][1][:start]) == (source_position, tokens[:start])
        states[target] = commit_position, tokens


@pytest.mark.parametrize("seed", range(40))
def test_states_survive_rollbacks_under_overlap_scheduling(seed):
    """The next step is scheduled before a pending token is accepted, replaced or discarded."""
    rng = random.Random(seed)
    scheduler = make_scheduler({0: rng.randint(7, 20)}, 4, rng.randint(6, 70), rng.randint(2, 9))
    batch, states, pending_tokens = scheduler.batch, {}, {}
    for request_id in range(8):
        add_sequence(scheduler, request_id, [0] * rng.randint(1, 50), rng.randint(1, 50))
    while scheduler.running_count or scheduler.waiting_count:
        output = scheduler.schedule()
        chunks, contexts = get_chunks(scheduler, output), []
        for slot, (_, _, end) in zip(output.slots, chunks, strict=True):
            contexts.append([*batch.get_tokens(slot), pending_tokens.get(slot)][:end])
        check_and_update_states(states, output, chunks, contexts)
        for slot, token in pending_tokens.items():
            accepted = rng.choices([[token], [1 - token], []], [8, 1, 1])[0]
            scheduler.append_tokens(np.array([slot]), np.array([len(accepted)]), np.array(accepted, int))
            if accepted != [token]:
                scheduler.recompute_last_token(slot)
            if batch.token_counts[slot] == batch.max_lengths[slot]:
                scheduler.remove_sequence(int(batch.request_ids[slot]))
        pending_tokens = {slot: rng.randrange(2) for slot in scheduler.begin_sampling(output).slots.tolist()}
    assert scheduler.cache.states.pool.free_count == scheduler.cache.states.pool.page_count


@pytest.mark.parametrize("state_count", [0, 2, 7])
@pytest.mark.parametrize("seed", range(40))
def test_every_forward_pass_finds_its_context_in_its_pages_and_state(seed, state_count):
    """A model of the cache: each entry holds the tokens that its keys were computed from."""
    rng = random.Random(seed)
    max_step_tokens, window = rng.randint(6, 70), rng.randint(1, 40)
    page_counts = {0: rng.randint(7, 14), window: count_window_pages(window, max_step_tokens)}
    if seed % 3:
        del page_counts[0 if seed % 3 == 1 else window]
    scheduler = make_scheduler(page_counts, rng.randint(1, 6), max_step_tokens, state_count)
    batch, groups, states = scheduler.batch, scheduler.cache.groups, {}
    prefixes = [[rng.randrange(3) for _ in range(60)] for _ in range(3)]
    entries, device_tables = [{} for _ in groups], [np.zeros_like(group.page_tables) for group in groups]

    def propose_draft(slot, max_length, sequence_count):
        return [rng.randrange(2) for _ in range(rng.randint(0, min(max_length, 5)))]

    for step in range(3000):
        if step < 80 and rng.random() < 0.3:
            add_sequence(scheduler, step, rng.choice(prefixes)[: rng.randint(1, 60)], rng.randint(1, 50))
        if rng.random() < 0.05:
            scheduler.remove_sequence(rng.randrange(80), keep_prefix=rng.random() < 0.5)
        output = scheduler.schedule(propose_draft if seed % 2 else None)
        assert len(output.token_ids) <= max_step_tokens
        for table, updates in zip(device_tables, output.page_table_updates, strict=True):
            if updates is not None:
                table.ravel()[updates[0]] = updates[1]
        chunks, contexts = get_chunks(scheduler, output), []
        for slot, (_, start, end), chunk_end in zip(
            output.slots, chunks, output.chunk_lengths.cumsum(), strict=True
        ):
            chunk = slice(chunk_end - (end - start), chunk_end)
            contexts.append(tokens := [*batch.token_ids[slot, :start], *output.token_ids[chunk]])
            for stored, indices in zip(entries, output.cache_indices, strict=True):
                stored.update(
                    (index, tokens[: position + 1]) for position, index in enumerate(indices[chunk], start)
                )
        for slot, (_, start, end), tokens in zip(output.slots, chunks, contexts, strict=True):
            for group, stored, table in zip(groups, entries, device_tables, strict=True):
                for position in range(max(start - group.window + 1, 0) if group.window else 0, end):
                    index = table[slot, position // PAGE_TOKENS] * PAGE_TOKENS + position % PAGE_TOKENS
                    assert stored[index] == tokens[: position + 1]
        if state_count:
            check_and_update_states(states, output, chunks, contexts)
        rows = scheduler.begin_sampling(output)
        for slot, first_row, row_count in zip(rows.slots, rows.first_rows, rows.row_counts, strict=True):
            accepted = [
                *rows.draft_tokens[first_row : first_row + rng.randrange(row_count)],
                int(rng.random() < 0.05),
            ]
            scheduler.append_tokens(np.array([slot]), np.array([len(accepted)]), np.array(accepted))
            if batch.token_counts[slot] == batch.max_lengths[slot]:
                scheduler.remove_sequence(int(batch.request_ids[slot]))
        if step > 80 and not (scheduler.running_count or scheduler.waiting_count):
            break
    assert not batch.sequences
    assert scheduler.cache.free_page_count == scheduler.cache.page_count
    assert not state_count or scheduler.cache.states.pool.free_count == state_count
