import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from common import UserError, ring
from common.replay import Replay, SequenceReplay

GAMMA = 0.5
examples = settings(max_examples=60, deadline=None, derandomize=True, database=None)
outcomes = st.lists(st.sampled_from(["go"] * 5 + ["terminal", "time limit"]), min_size=2, max_size=70)
sizes = st.fixed_dictionaries(dict(capacity=st.integers(6, 50), stack=st.integers(1, 4), n_step=st.integers(1, 4)))


def seen(number):
    return dict(serial=torch.tensor([number], dtype=torch.uint8))


def columns(batch):
    return [part["serial"] if isinstance(part, dict) else part for part in batch]


class Model:
    """Feeds a replay, and keeps every episode whole in lists. Each observation is its own serial number."""

    def __init__(self, capacity, stack, n_step):
        self.capacity, self.stack, self.n_step = capacity, stack, n_step
        self.replay, self.episodes, self.count = self.empty_replay(), [], 0
        self.reset()

    def empty_replay(self):
        return Replay(self.capacity, seen(0), 1, stack=self.stack, n_step=self.n_step, gamma=GAMMA)

    def reset(self):
        self.episodes.append(dict(frames=[self.count], terminated=False))
        self.replay.start_episode(seen(self.count))
        self.count += 1

    def play(self, outcomes):
        for outcome in outcomes:
            frame, terminated = self.count, outcome == "terminal"
            self.replay.add(torch.tensor([-frame]), 2 * frame, seen(frame), terminated)
            self.episodes[-1]["frames"].append(frame)
            self.episodes[-1]["terminated"] = terminated
            self.count += 1
            if outcome != "go":
                self.reset()

    def transitions(self):
        first_kept = self.count - self.capacity + self.stack if self.count > self.capacity else 0
        found = set()
        for episode in self.episodes:
            frames = episode["frames"]
            padded = frames[:1] * (self.stack - 1) + frames
            for t in range(len(frames) - 1):
                future = frames[t + 1 : t + 1 + self.n_step]
                reward = sum(GAMMA**k * 2 * frame for k, frame in enumerate(future))
                discount = 0 if episode["terminated"] and future[-1] == frames[-1] else GAMMA ** len(future)
                obs, next_obs = (tuple(padded[start : start + self.stack]) for start in (t, t + len(future)))
                if future[0] >= first_kept:
                    found.add((obs, -future[0], reward, discount, next_obs))
        return found


def drawn(replay, count=1500):
    torch.manual_seed(0)
    obs, action, reward, discount, next_obs = (part.squeeze(-1).tolist() for part in columns(replay.sample(count)))
    return list(zip(map(tuple, obs), action, reward, discount, map(tuple, next_obs), strict=True))


@examples
@given(sizes, outcomes)
def test_samples_are_exactly_the_models_transitions(sizes, outcomes):
    model = Model(**sizes)
    model.play(outcomes)
    assert len(model.replay) == len(model.transitions())
    assert set(drawn(model.replay)) == model.transitions()


@examples
@given(sizes, st.lists(outcomes.map(lambda steps: steps[:30]), min_size=1, max_size=4))
def test_both_of_the_last_two_saves_load_after_pruning(sizes, stretches):
    model, saves = Model(**sizes), []
    with tempfile.TemporaryDirectory() as name:
        for stretch in stretches:
            model.play(stretch)
            saves.append((model.replay.save(Path(name)), drawn(model.replay)))
            model.replay.prune(Path(name))
        for chunks, expected in saves[-2:]:
            loaded = model.empty_replay()
            loaded.load(Path(name), chunks)
            assert drawn(loaded) == expected
    model.replay = loaded
    model.play(["go", "go"])
    assert set(drawn(loaded)) == model.transitions()


def test_sampling_is_uniform():
    model = Model(capacity=12, stack=2, n_step=3)
    model.play(["go", "terminal", "go", "go", "time limit"] * 4)
    samples = drawn(model.replay, 20_000)
    for transition in model.transitions():
        assert samples.count(transition) == pytest.approx(20_000 / len(model.replay), rel=0.08)


def test_a_save_writes_only_new_rows_in_bounded_chunks_and_old_ones_go(tmp_path, monkeypatch):
    model = Model(capacity=20, stack=1, n_step=1)
    monkeypatch.setattr(ring, "CHUNK_BYTES", model.replay.nbytes // 4)
    model.play(["go"] * 7)
    assert model.replay.save(tmp_path)["chunks"] == [(0, 5), (5, 8)]
    for path in tmp_path.iterdir():
        path.write_text("not to be written again")
    model.play(["go"] * 2)
    assert model.replay.save(tmp_path)["chunks"] == [(0, 5), (5, 8), (8, 10)]
    assert sum(path.read_bytes() == b"not to be written again" for path in tmp_path.iterdir()) == 2
    for _ in range(20):
        model.play(["go"] * 5)
        model.replay.save(tmp_path)
        model.replay.prune(tmp_path)
    assert len(list(tmp_path.iterdir())) == 5


@pytest.mark.parametrize(("capacity", "message"), [(10**12, "GB free"), (4, "5 or more")])
def test_impossible_capacities_are_refused(capacity, message):
    with pytest.raises(UserError, match=message):
        Replay(capacity, seen(0), 1, stack=3)


# ---- Sequences ----


class SequenceModel(Model):
    """The same episodes, read as windows of two more rows than `n_step`."""

    def empty_replay(self):
        self.length, self.capacity = self.n_step + 2, max(self.capacity, self.n_step + 2 + self.stack)
        return SequenceReplay(self.capacity, seen(0), 1, length=self.length, stack=self.stack, context_dim=1)

    def rows(self):
        for episode in self.episodes:
            frames = episode["frames"]
            padded = frames[:1] * (self.stack - 1) + frames
            for t, frame in enumerate(frames):
                terminal = episode["terminated"] and frame == frames[-1]
                yield tuple(padded[t : t + self.stack]), -frame * bool(t), 2 * frame * bool(t), t == 0, terminal

    def windows(self):
        rows = list(self.rows())
        first_kept = self.count - self.capacity + self.stack if self.count > self.capacity else 0
        return {tuple(rows[start : start + self.length]) for start in range(first_kept, self.count - self.length + 1)}


def drawn_windows(replay, count=700):
    torch.manual_seed(0)
    obs, *others = (part.squeeze(-1).transpose(0, 1).tolist() for part in columns(replay.sample(count))[:5])
    return [tuple(zip(map(tuple, stacks), *rest, strict=True)) for stacks, *rest in zip(obs, *others, strict=True)]


@examples
@given(sizes, outcomes)
def test_windows_are_exactly_the_models_and_survive_a_save(sizes, outcomes):
    model = SequenceModel(**sizes)
    model.play(["go"] * 5 + outcomes)
    loaded = model.empty_replay()
    with tempfile.TemporaryDirectory() as name:
        loaded.load(Path(name), model.replay.save(Path(name)))
    assert set(drawn_windows(model.replay)) == set(drawn_windows(loaded)) == model.windows()


@examples
@given(sizes, outcomes, st.integers(1, 6))
def test_rows_stored_in_bulk_equal_those_stored_one_by_one(sizes, outcomes, at_once):
    model = SequenceModel(**sizes)
    model.play(["go"] * 5 + outcomes)
    stacks, *others = map(torch.tensor, zip(*model.rows(), strict=True))
    bulk, whole = model.empty_replay(), (stacks[:, -1:], others[0][:, None], *others[1:])
    for obs, *rest in zip(*(column.split(min(at_once, model.capacity)) for column in whole), strict=True):
        bulk.extend(dict(serial=obs), *rest)
    assert set(drawn_windows(bulk)) == model.windows()


def test_new_windows_are_served_first_and_once_and_remember_their_context():
    model = SequenceModel(capacity=200, stack=1, n_step=2)
    model.play(["go"] * 99)
    batch = model.replay.sample(20)
    assert batch.rows[0].tolist() == list(range(0, 80, 4))
    model.replay.remember(batch.rows, batch.rows[..., None] + 0.5)
    saved = model.replay.memory()
    for _ in range(2):
        batch = model.replay.sample(20)
        assert batch.rows[0, :5].tolist() == [80, 84, 88, 92, 96]
        assert batch.context[:2, 0].tolist() == [79.5, 0]
        assert model.replay.sample(20).rows[0].min() < 80
        model.replay.remember(batch.rows, torch.ones(4, 20, 1))
        model.replay.recall(saved)
