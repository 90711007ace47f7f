"""The shared text's `State`, on the kinds of thing that researchers keep."""

import io
from collections import Counter, defaultdict, deque
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

from common.replay import Replay, SequenceReplay
from common.stack_replay import StackReplay
from common.task_replay import TaskBuffers
from rad_sac import Args, State, UserError


class Holder:
    finished = False

    def __init__(self, **attributes):
        vars(self).update(attributes, args=Args(device="cpu"))


class Pair(NamedTuple):
    left: int
    right: torch.Tensor


def resumed(trained, fresh):
    torch.save(State(trained).save(Path("run")), file := io.BytesIO())
    State(fresh).load(torch.load(io.BytesIO(file.getvalue()), weights_only=True), Path("run"))
    return fresh


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (0, np.float32(0.1)),
        (None, np.arange(6, dtype=np.uint16).reshape(2, 3)),
        (None, deque([1.5, np.int64(2)], maxlen=2)),
        (set(), {(1, 2)}),
        (Counter(), Counter({(np.int64(1), np.int64(2)): 3})),
        (defaultdict(list), defaultdict(list, a=[torch.ones(2)])),
        (Pair(0, torch.zeros(2)), Pair(1, torch.ones(2))),
        (torch.zeros(1), torch.ones(3, dtype=torch.int64)),
        ([torch.zeros(1)] * 2, [torch.ones(1), torch.full((1,), 2.0), torch.zeros(1)]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_data_comes_back_with_its_value_and_its_type(first, later):
    assert repr(resumed(Holder(inner=Holder(x=later)), Holder(inner=Holder(x=first))).inner.x) == repr(later)


def test_a_loose_weight_stays_the_one_that_its_optimiser_trains():
    def build():
        weights = dict(a=torch.zeros(2, requires_grad=True))
        return Holder(weights=weights, optimizer=torch.optim.Adam(weights.values()))

    def step(holder):
        holder.optimizer.param_groups[0]["lr"] *= np.cos(1)  # a schedule that leaves a NumPy number there
        holder.weights["a"].grad = 1 + holder.weights["a"].detach()
        holder.optimizer.step()
        return holder

    again = step(resumed(trained := step(build()), build()))
    assert again.weights["a"].equal(step(trained).weights["a"])


def test_modes_frozen_weights_and_dropout_rates_come_back():
    def build():
        return Holder(nets=nn.ModuleDict(dict(a=nn.Linear(1, 1), b=nn.Dropout(0.5))))

    nets = (trained := build()).nets
    nets.a.eval().bias.requires_grad_(False)
    nets.b.p, nets.count = 0.1, 3
    nets = resumed(trained, build()).nets
    assert [weight.requires_grad for weight in nets.parameters()] == [True, False]
    assert (nets.a.training, nets.b.training, nets.b.p, nets.count) == (False, True, 0.1, 3)


def test_names_for_one_object_stay_together_unless_they_have_parted():
    def build():
        holder = Holder(a=(array := np.zeros(2)), same=array, parted=array, history=[])
        holder.push = holder.history.append
        return holder

    trained = build()
    trained.a += 1
    trained.parted = trained.parted + 1
    trained.push(1)
    again = resumed(trained, build())
    again.push(2)
    assert again.a is again.same
    assert (again.a.tolist(), again.parted.tolist(), again.history) == ([1, 1], [2, 2], [1, 2])


def test_what_depends_on_compiling_is_not_taken_from_the_checkpoint():
    assert resumed(Holder(compiled=None), Holder(compiled=partial(abs))).compiled(-1) == 1
    assert resumed(Holder(compiled=partial(abs)), Holder(compiled=None)).compiled is None


def test_a_counter_that_the_checkpoint_lacks_is_noted(capsys):
    assert resumed(Holder(), Holder(count=3)).count == 3
    assert "older than count" in capsys.readouterr().out


@pytest.mark.parametrize("late", [nn.Linear(1, 1), Holder(x=1)], ids=["network", "object"])
def test_an_object_that_is_not_built_at_the_start_is_named(late):
    with pytest.raises(UserError, match="has late"):
        resumed(Holder(late=late), Holder(late=None))


@pytest.mark.parametrize(
    "build",
    [
        partial(Replay, 9, (2,), torch.float32, 1),
        partial(SequenceReplay, 9, (2,), torch.float32, 1, length=2),
        partial(StackReplay, 9, torch.zeros(1, 2)),
        partial(TaskBuffers, 2, 3, 9),
    ],
    ids=lambda build: build.func.__name__,
)
def test_a_checkpoint_takes_what_is_added_to_a_replay_but_not_its_rows(build):
    (trained := build()).visits = torch.ones(3)
    assert resumed(Holder(demos=trained), Holder(demos=build())).demos.visits.tolist() == [1, 1, 1]
    assert list(State(Holder(demos=trained)).data) == ["demos.visits"]
    assert Path("run/demos").is_dir()
