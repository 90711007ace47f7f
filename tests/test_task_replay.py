import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from common.task_replay import GROWTH, TaskBuffers

TASKS = 3
task_lists = st.lists(st.integers(0, TASKS - 1), max_size=12)
operations = st.lists(st.tuples(st.sampled_from(["add", "add", "clear", "save", "reload"]), task_lists), max_size=15)


def filled(*sizes, capacity=1000):
    """Each row holds its own number."""
    buffers = TaskBuffers(len(sizes), 1, capacity)
    buffers.add(torch.repeat_interleave(torch.tensor(sizes)), torch.arange(float(sum(sizes)))[:, None])
    return buffers


@settings(derandomize=True, deadline=None, database=None)
@given(operations, st.integers(1, 9))
def test_it_holds_and_samples_what_a_list_for_each_task_would(operations, capacity):
    buffers, model, count = TaskBuffers(TASKS, 1, capacity), [[] for _ in range(TASKS)], 0
    with tempfile.TemporaryDirectory() as folder:
        for operation, tasks in operations:
            numbers = torch.tensor(tasks, dtype=torch.int64)
            if operation == "add":
                buffers.add(numbers, count + torch.arange(float(len(tasks)))[:, None])
                for task in tasks:
                    model[task], count = [*model[task], count][-capacity:], count + 1
            elif operation == "clear":
                buffers.clear(numbers)
                model = [[] if task in tasks else rows for task, rows in enumerate(model)]
            else:
                state = buffers.save(Path(folder))
                buffers.prune(Path(folder))
                if operation == "reload":
                    buffers = TaskBuffers(TASKS, 1, capacity)
                    buffers.load(Path(folder), state)
            assert [buffers.of_task(task).flatten().tolist() for task in range(TASKS)] == model
            for task, rows in enumerate(model):
                if rows:
                    chosen = torch.tensor([task])
                    slots = buffers.choose(chosen, (torch.arange(len(rows))[None] + 0.5) / len(rows))
                    assert sorted(buffers.read(chosen, slots).flatten().tolist()) == rows


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=9))
def test_draws_cover_each_slot_that_is_not_avoided_once(avoid):
    free = sorted(set(range(10)) - set(avoid))
    draws = (torch.arange(len(free))[None] + 0.5) / len(free)
    assert filled(3, 10).choose(torch.tensor([1]), draws, torch.tensor([avoid])).tolist() == [free]


def test_memory_follows_the_rows_held_and_stops_at_the_capacity():
    buffers = TaskBuffers(2, 5, capacity=300)
    for held in range(20, 500, 20):
        buffers.add(torch.arange(2).repeat(20), torch.ones(40, 5, dtype=torch.float64))
        assert buffers.rows.nbytes <= 2 * min(GROWTH * held, 300) * 5 * 4


def test_a_save_writes_only_new_rows_and_keeps_what_the_save_before_needs():
    buffers, folder = filled(4, 4), Path("replay")
    older = buffers.save(folder)
    buffers.clear(torch.arange(2))
    buffers.add(torch.tensor([0]), torch.ones(1, 1))
    for expected in (["000000000-000000008", "000000008-000000009"], ["000000008-000000009"]):
        buffers.save(folder)
        buffers.prune(folder)
        assert sorted(path.stem.removeprefix("rows-") for path in folder.iterdir()) == expected
    with pytest.raises(FileNotFoundError):
        TaskBuffers(2, 1, 1000).load(folder, older)


def test_a_damaged_chunk_is_named():
    state = filled(4, 4).save(Path("replay"))
    (path,) = Path("replay").iterdir()
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(ValueError, match=f"{path} is damaged"):
        TaskBuffers(2, 1, 1000).load(Path("replay"), state)
