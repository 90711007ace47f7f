"""Demonstrations on Gymnasium's MuJoCo bodies, from Minari datasets and from files in D4RL's layout."""

import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from common import UserError
from solorl_tasks.files import files_below
from solorl_tasks.mujoco_notices import without_notices


class Body(NamedTuple):
    hidden: int  # how many of the first positions an observation leaves out. The rest follow, and then the velocities
    task: str  # what its reward pays for
    top_speed: float = math.inf  # at which an observation clips the velocities


BODIES = dict(
    HalfCheetah=Body(1, "run"),
    Hopper=Body(1, "run", top_speed=10),
    Walker2d=Body(1, "run", top_speed=10),
    Ant=Body(2, "run"),
    Swimmer=Body(2, "run"),
    Humanoid=Body(2, "run"),
    HumanoidStandup=Body(2, "stand up"),
    InvertedPendulum=Body(0, "balance"),
)
# These need no trial, which data from another release of MuJoCo might fail.
HARMLESS_WRAPPERS = re.compile(
    r"gymnasium\..*:(RecordEpisodeStatistics|RecordVideo|ClipAction)|stable_baselines3\..*:Monitor"
)
TIMEOUT_KEYS = "time_?outs?|truncat(ions?|eds?)"
USUAL_LIMIT = 1000  # of all these bodies
D4RL_ANT_WIDTH = 111  # its state, and then contact forces
FIRST_TEST_SEED = 2**31  # above all the seeds of solorl-record, and far from the small ones of other data
TRIED_STEPS = 50  # of each kind, when data is compared with an environment
LEAST_AGREEMENT = 0.9  # a step that makes or breaks a contact may come out otherwise


class Stored(NamedTuple):
    """An episode as a file has it, with a row for each step."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    terminated: bool
    truncated: bool  # by a time limit, or because the recording stopped


class Trajectory(NamedTuple):
    states: np.ndarray  # [T, 1 + nq + nv]: the time, qpos and qvel, with zeros for what is not observed
    ctrl: np.ndarray  # [T, A]
    rewards: np.ndarray  # [T]
    terminated: bool = False
    truncated: bool = False

    @property
    def total_reward(self) -> float:
        return float(self.rewards.sum())


def latest_spec(body: str) -> Any:
    return gym.spec(f"{body}-v5")


def built(spec: Any, limit: int | None = None) -> Any:
    try:
        with without_notices(), warnings.catch_warnings(action="ignore"):  # that there is a later version
            return gym.make(spec, limit, disable_env_checker=True)
    except (OSError, TypeError, ValueError, gym.error.Error) as error:
        raise UserError(f"its {spec.id} cannot be built here ({error}): mend that") from error


def find_datasets(folder: Path) -> dict[str, Path]:
    """Each Minari dataset's `data` folder and each other HDF5 file, named by its path."""
    files = files_below(folder, (".hdf5", ".h5", "metadata.json"))
    stores = [path.parent for path in files if path.name == "metadata.json" and path.parent.resolve().name == "data"]
    found = {
        (store.parent.relative_to(folder).as_posix() if store.parent.parts[len(folder.parts) :] else "")
        or store.resolve().parent.name: store
        for store in stores
    }
    for path in files:
        if path.suffix != ".json" and not set(path.parents) & set(stores):
            if (name := path.relative_to(folder).with_suffix("").as_posix()) in found:
                raise UserError(f"{path} and {found[name]} are both named {name}: rename or remove one")
            found[name] = path
    return found


def read_minari(path: Path) -> tuple[list[Any], list[Stored]]:
    """The specs of the environments that it may be from, and the episodes."""
    import minari

    if not json.loads((path / "metadata.json").read_bytes()).keys() >= {"observation_space", "action_space"}:
        raise UserError("it does not describe its spaces: record it anew")  # Minari would import what the file names
    dataset = minari.MinariDataset(path)
    if dataset.env_spec is None:
        raise UserError("it does not name its environment: record it with `env`")
    if not isinstance(dataset.observation_space, gym.spaces.Box):
        raise UserError(f"{dataset.env_spec.id} does not observe one vector: use one of {', '.join(BODIES)}")
    episodes = [
        Stored(each.observations[:-1], each.actions, each.rewards, each.terminations[-1], each.truncations[-1])
        for each in dataset.iterate_episodes()
        if len(each)
    ]
    return [dataset.env_spec], episodes


def named_specs(path: Path) -> list[Any]:
    """D4RL's files tell their environment only by their path. Version 4 has D4RL's models, and so comes first."""
    bodies = {body.lower(): body for body in BODIES}
    pattern = re.compile(rf"(?<![a-z])({'|'.join(bodies)})(?![a-z])")
    unresolved = Path(os.path.normpath(path.absolute()))  # a link's own name may be the one that tells
    folders = [folder.name.lower() for folder in unresolved.parents]
    stem = path.stem.lower()
    # HalfCheetah's and Walker2d's arrays have the same widths, so a wrong guess would not show.
    if len(named := set(pattern.findall(stem) or pattern.findall(folders[0]))) != 1:
        raise UserError("its name tells no body, or several: name it as in hopper_medium-v2.hdf5, or Hopper-v5.hdf5")
    body = named.pop()
    for name in (stem, folders[0], *(folder for folder in folders if body in pattern.findall(folder))):
        if version := re.search(r"(?<![a-z])v([45])(?!\d)", name):
            return [gym.spec(f"{bodies[body]}-v{version[1]}")]
    return [gym.spec(f"{bodies[body]}-v4"), latest_spec(bodies[body])]


def read_d4rl(path: Path, timeout_keys: str = TIMEOUT_KEYS) -> tuple[list[Any], list[Stored]]:
    """As `read_minari`."""
    import h5py

    specs = named_specs(path)
    with h5py.File(path, "r") as file:
        keys = ["observations", "actions", "rewards", "terminals"]
        keys += [key for key in file if re.fullmatch(timeout_keys, key)]
        if missing := [key for key in keys if not isinstance(file.get(key), h5py.Dataset)]:
            raise UserError(f"it has no array {missing[0]}: D4RL's layout has {', '.join(keys)}")
        observations, actions, rewards, terminals, *timeouts = arrays = [file[key][()] for key in keys]
    if len({np.shape(array)[:1] for array in arrays}) > 1:
        raise UserError(f"{', '.join(keys)} differ in length: give each a row for every step")
    timed_out = np.any([flags.ravel() for flags in timeouts], axis=0)
    episodes, start = [], 0
    for end, terminated in enumerate(terminals.ravel(), start=1):
        truncated = timed_out[end - 1] if timeouts else end - start == USUAL_LIMIT
        if terminated or truncated or end == len(rewards):
            rows = slice(start, end)
            episodes.append(Stored(observations[rows], actions[rows], rewards[rows], terminated, truncated))
            start = end
    return specs, episodes


def spread(items: list[Any], count: int) -> list[Any]:
    """At most that many, at even distances."""
    return items[:: math.ceil(len(items) / count) or 1]


class Demonstrations:
    """One dataset's episodes, and the environment that scores a policy beside them."""

    def __init__(self, path: Path, test_episodes: int) -> None:
        try:
            (spec, *others), episodes = (read_minari if path.is_dir() else read_d4rl)(path)
        except ImportError as error:
            raise UserError(
                f"reading it needs {error.name}: pip install minari h5py" if error.name else error
            ) from error
        except (OSError, KeyError, AssertionError, json.JSONDecodeError) as error:
            raise UserError(f"it is damaged ({error!r}): replace or remove it") from error
        name = re.fullmatch(r"gymnasium\.envs\.mujoco\.\w+_v[4-9]:(\w+)Env", str(spec.entry_point))
        if not name or name[1] not in BODIES:
            raise UserError(f"{spec.id} is not supported: use version 4 or later of {', '.join(BODIES)}")
        self.body = BODIES[name[1]]
        self.spec = dataclasses.replace(spec, additional_wrappers=(), kwargs=spec.kwargs | dict(render_mode=None))
        self.hidden = self.body.hidden * spec.kwargs.get("exclude_current_positions_from_observation", True)
        self.clips_actions = any(wrapper.name == "ClipAction" for wrapper in spec.additional_wrappers)
        env = built(self.spec).unwrapped
        self.model = env.model
        self.widths = [env.observation_space.shape[0], *[D4RL_ANT_WIDTH] * (name[1] == "Ant")]
        self.read_through(spec.additional_wrappers, episodes, env)
        for other in others:  # the path names no version, but the steps may tell it
            candidate = built(other).unwrapped
            if self.agreement(env) < (agreement := self.agreement(candidate)) and agreement >= LEAST_AGREEMENT:
                self.spec, self.model, env = other, candidate.model, candidate
        self.substeps = env.frame_skip
        self.horizon = self.time_limit(env)
        self.whole = [episode for episode in self.episodes if self.is_whole(episode)]
        if not self.whole:
            raise UserError("it has no finished episode: mark the last step of each as terminal or timed out")
        self.envs = [built(self.spec, self.horizon) for _ in range(test_episodes)]

    def read_through(self, wrappers: Sequence[Any], episodes: list[Stored], env: Any) -> None:
        """Takes the episodes, if any wrappers have left them as the bare environment would give them."""
        names = " and ".join(each.name for each in wrappers if not HARMLESS_WRAPPERS.fullmatch(each.entry_point))
        try:
            self.episodes = list(self.checked(episodes))
        except UserError as error:
            raise UserError(f"it was recorded through {names}, and {error}" if names else error) from error
        if names and self.agreement(env) < LEAST_AGREEMENT:
            cause = f"it was recorded through {names}, and {self.spec.id} does not repeat its steps"
            raise UserError(f"{cause}: record the environment's own values")

    def checked(self, episodes: list[Stored]) -> Iterator[Trajectory]:
        for number, (observations, actions, rewards, terminated, truncated) in enumerate(episodes):
            for name, array, widths in (
                ("observations", observations, self.widths),
                ("actions", actions, [self.model.nu]),
                ("rewards", rewards, [1]),
            ):
                if array.dtype.kind not in "biuf" or math.prod(array.shape[1:]) not in widths:
                    found = f"{name} are {array.dtype} {array.shape[1:]} a step"
                    raise UserError(f"{found}, but {self.spec.id} has {widths[0]} numbers: use its own")
                if not np.isfinite(array).all():
                    raise UserError(f"{name} are not finite in episode {number}: mend or remove it")
            ctrl = actions.reshape(len(actions), -1).astype(float)
            ending = bool(terminated), bool(truncated)
            yield Trajectory(self.states(observations), ctrl, rewards.ravel().astype(float), *ending)

    def replay(self, env: Any, episode: Trajectory, rows: range) -> list[tuple[Any, ...]]:
        """What `step` gives for each of these rows, from the first one's state."""
        _, qpos, qvel = np.split(episode.states[rows.start], [1, 1 + self.model.nq])
        actions = episode.ctrl[rows]
        if self.clips_actions:
            actions = actions.clip(env.action_space.low, env.action_space.high)
        with without_notices():  # a wrapper's numbers may be no state at all
            env.reset(seed=0)
            env.set_state(qpos, qvel)
            return [env.step(action) for action in actions]

    def repeats(self, env: Any, episode: Trajectory, row: int) -> bool:
        """Some rewards use positions that the step before left behind, so the reward is that of a second step."""
        (obs, *_), (_, reward, *_) = self.replay(env, episode, range(row, row + 2))
        before, after = episode.states[row : row + 2]
        is_near = np.linalg.norm(self.states(obs[None])[0] - after) <= 0.02 * np.linalg.norm(after - before) + 1e-5
        return bool(is_near) and math.isclose(reward, episode.rewards[row + 1], rel_tol=0.01, abs_tol=0.01)

    def agreement(self, env: Any) -> float:
        """The share of some stored steps that it repeats. Last steps, which may be paid otherwise, count apart."""
        anywhere, last = [], []
        for episode in spread(self.episodes, TRIED_STEPS):
            speeds = np.abs(episode.states[:-1, 1 + self.model.nq :]).max(1)
            rows = np.flatnonzero(speeds < self.body.top_speed).tolist()  # a clipped velocity is not the true one
            anywhere += [(episode, row) for row in rows]
            last += [(episode, row) for row in rows[-1:] if row == len(speeds) - 1]
        samples = [spread(steps, TRIED_STEPS) for steps in (anywhere, last) if steps]
        return min((float(np.mean([self.repeats(env, *step) for step in steps])) for steps in samples), default=0)

    def time_limit(self, env: Any) -> int:
        """The one that the data was recorded with. It need not be the environment's, but shows in the lengths."""
        limit = self.spec.max_episode_steps or USUAL_LIMIT
        ended = [episode for episode in self.episodes if episode.terminated or episode.truncated]
        length = max((len(episode.ctrl) for episode in ended), default=limit)
        if length >= limit or not any(episode.terminated for episode in ended):
            return length
        # Some files mark a time limit as terminal too, so ask the environment. One alone may have been interrupted.
        longest = spread([episode for episode in ended if len(episode.ctrl) == length], TRIED_STEPS)
        timed_out = [each.truncated or not self.replay(env, each, range(length - 1, length))[0][2] for each in longest]
        return length if sum(timed_out) > 1 else limit

    def is_whole(self, episode: Trajectory) -> bool:
        """Any other is a fragment, whose return tells little. Some recorders stop a step short of 1,000."""
        return episode.terminated or (episode.truncated and len(episode.ctrl) >= 0.999 * self.horizon)

    def states(self, observations: np.ndarray) -> np.ndarray:
        """In tests too, a policy gets only what the environment observes, with any clipping of the velocities."""
        seen = observations.reshape(len(observations), -1)[:, : self.model.nq + self.model.nv - self.hidden]
        return np.pad(seen.astype(float), ((0, 0), (1 + self.hidden, 0)))

    def play(self, policy: Callable[[np.ndarray], np.ndarray]) -> list[Trajectory]:
        """The test episodes, all at once. The policy takes states, [N, S], and gives `ctrl`, [N, A]."""
        live = {number: env.reset(seed=FIRST_TEST_SEED + number)[0] for number, env in enumerate(self.envs)}
        rows: list[list[Any]] = [[] for _ in self.envs]
        while live:
            states = self.states(np.stack(list(live.values())))
            for number, state, ctrl in zip(list(live), states, policy(states), strict=True):
                live[number], reward, terminated, truncated, _ = self.envs[number].step(ctrl)
                rows[number].append((state, ctrl, reward))
                if terminated or truncated:
                    del live[number]
        columns = [map(np.stack, zip(*episode, strict=True)) for episode in rows]
        return [Trajectory(states, ctrl, rewards) for states, ctrl, rewards in columns]

    def outcomes(self, episodes: Sequence[Trajectory]) -> dict[str, np.ndarray]:
        """[episodes] for each measure. A share of the data's return has a meaning only if that is positive."""
        returns = np.array([episode.total_reward for episode in episodes])
        usual = np.mean([episode.total_reward for episode in self.whole])
        measures = dict(episodic_return=returns, episodic_length=np.array([len(episode.ctrl) for episode in episodes]))
        return measures | (dict(return_share=returns / usual) if usual > 0 else {})
