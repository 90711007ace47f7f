import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from common.stack_replay import StackReplay

GAMMA, AGENTS = 0.5, torch.arange(2)
ticks = st.lists(st.tuples(st.booleans(), st.booleans()) | st.sampled_from([(False, False), "time limit"]), max_size=60)


def evenly(count, agents=2):
    return ((torch.arange(count) + 0.5) / count).expand(agents, -1)


class Model:
    """Feeds a replay of two agents, and keeps their episodes whole. Agent i's observation in row r is 1000 i + r."""

    def __init__(self, capacity=50, stack=1, n_step=1, **options):
        self.capacity, self.stack, self.n_step, self.options = capacity, stack, n_step, options
        self.replay, self.row, self.episodes = self.empty_replay(), -1, [[], []]
        self.start_all()

    def empty_replay(self):
        options = dict(stack=self.stack, n_step=self.n_step, gamma=GAMMA, **self.options)
        return StackReplay(self.capacity, torch.zeros(2, 1), members=2, **options)

    def next_obs(self):
        self.row += 1
        return np.float32([[self.row], [1000 + self.row]])

    def start_all(self):
        self.replay.start_episodes(obs := self.next_obs())
        for episodes, frame in zip(self.episodes, obs[:, 0].tolist(), strict=True):
            episodes.append(dict(frames=[frame], terminated=False))

    def play(self, ticks):
        for tick in ticks:
            obs, terminated = self.next_obs(), np.array((False, False) if tick == "time limit" else tick)
            for episodes, frame, terminal in zip(self.episodes, obs[:, 0].tolist(), terminated, strict=True):
                episodes[-1]["frames"].append(frame)
                episodes[-1]["terminated"] = terminal
                episodes += [dict(frames=[frame], terminated=False)] if terminal else []
            history = np.int32([len(episodes[-1]["frames"]) - 1 for episodes in self.episodes])
            row = dict(action=obs[:, 0].astype(int), reward=2 * obs[:, 0], mask=obs % 2 == [0, 1])
            self.replay.add_steps(obs=obs, terminated=terminated, history=history, **row)
            if tick == "time limit":
                self.start_all()

    def transitions(self, agent):
        first_kept = self.row + 1 - self.capacity + self.stack if self.row >= self.capacity else 0
        for episode in self.episodes[agent]:
            frames = episode["frames"]
            padded = frames[:1] * (self.stack - 1) + frames
            for t in (t for t in range(len(frames) - 1) if frames[t + 1] % 1000 >= first_kept):
                future = frames[t + 1 : t + 1 + self.n_step]
                reward = sum(GAMMA**k * 2 * frame for k, frame in enumerate(future))
                discount = 0 if episode["terminated"] and future[-1] == frames[-1] else GAMMA ** len(future)
                obs, next_obs = (padded[start : start + self.stack] for start in (t, t + len(future)))
                yield (
                    obs,
                    future[0],
                    reward,
                    discount,
                    next_obs if discount else None,
                    [1 - future[0] % 2, future[0] % 2],
                )


def everything(replay, agent):
    batch = replay.sample_each(torch.tensor([agent]), evenly(len(replay), 1))
    columns = (batch.obs[..., 0], batch.action, batch.reward, batch.discount, batch.next_obs[..., 0], batch.weight.mT)
    for obs, action, reward, discount, next_obs, mask in zip(*(column[0].tolist() for column in columns), strict=True):
        yield obs, action, reward, discount, next_obs if discount else None, mask


@settings(max_examples=80, deadline=None, derandomize=True, database=None)
@given(ticks, st.integers(7, 40), st.integers(1, 4), st.integers(1, 4))
def test_each_agent_samples_its_own_transitions_before_and_after_a_save(ticks, capacity, stack, n_step):
    model = Model(capacity, stack, n_step)
    model.play([*ticks, (False, True)])
    with tempfile.TemporaryDirectory() as folder:
        (loaded := model.empty_replay()).load(Path(folder), model.replay.save(Path(folder)))
    for replay in (model.replay, loaded):
        for agent in range(2):
            assert list(everything(replay, agent)) == list(model.transitions(agent))


def test_a_marked_agent_gets_returns_of_one_step_and_its_neighbour_of_n():
    short, long = Model(n_step=1), Model(n_step=3)
    for model in (short, long):
        model.play([(False, False), (True, False), *[(False, False)] * 4])
    mixed = long.replay.sample_each(AGENTS, evenly(6), one_step=torch.tensor([True, False]))
    for agent, model in enumerate((short, long)):
        for found, expected in zip(mixed, model.replay.sample_each(AGENTS, evenly(6)), strict=True):
            assert torch.equal(found[agent], expected[agent])


def test_priorities_set_the_odds_and_the_weights_undo_them():
    model = Model(priority_exponent=0.5)
    model.play([(False, False)] * 2)
    model.replay.prioritise(AGENTS, torch.tensor([[1, 2, 2]] * 2), torch.tensor([[1.0, 9, 0], [4, 1, 1]]))
    model.play([(False, False)])  # which enters at its agent's highest priority
    batch = model.replay.sample_each(AGENTS, torch.full((2, 350), 0.5), beta=1.0)
    assert [rows.bincount().tolist() for rows in batch.rows] == [[0, 50, 150, 150], [0, 140, 70, 140]]
    assert batch.weight.sum(1)[:, [0, 150, -1]].flatten().tolist() == pytest.approx([1, 1 / 3, 1 / 3, 0.5, 1, 0.5])


def test_extreme_priorities_never_give_an_empty_row_or_a_bad_weight():
    model = Model(capacity=500, priority_exponent=1.0)
    model.play([(False, True), "time limit"] * 40)
    draws = torch.rand(2, 64).index_fill(1, torch.tensor([63]), 1 - 2**-24)
    for _ in range(300):
        batch = model.replay.sample_each(AGENTS, draws, beta=1.0)
        assert torch.equal(batch.action % 1000, batch.rows)
        assert ((batch.weight.sum(1) > 0) & (batch.weight.sum(1) <= 1)).all()
        model.replay.prioritise(AGENTS, batch.rows, 10 ** (12 * torch.rand(2, 64) - 8))
