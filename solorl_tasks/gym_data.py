"""Demonstrations on Gymnasium's MuJoCo bodies, from Minari datasets and from files in D4RL's layout."""

import dataclasses
import json
import math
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

# How many of the first positions an observation leaves out. The rest of them follow, and then the velocities.
HIDDEN_POSITIONS = dict(HalfCheetah=1, Hopper=1, Walker2d=1, Ant=2, Swimmer=2, Humanoid=2, HumanoidStandup=2)
HIDDEN_POSITIONS |= dict(InvertedPendulum=0)
HARMLESS_WRAPPERS = ("RecordEpisodeStatistics", "RecordVideo", "ClipAction")
D4RL_ANT_WIDTH = 111  # its state, and then contact forces
FIRST_TEST_SEED = 2**31  # far from the small seeds that data is recorded with


class Trajectory(NamedTuple):
    states: np.ndarray  # [T, 1 + nq + nv]: the time, qpos and qvel, with zeros for what is not observed
    ctrl: np.ndarray  # [T, A]
    total_reward: float
    whole: bool = True  # false if the recording stopped before the episode ended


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


def read_minari(path: Path) -> tuple[Any, list[tuple[Any, ...]]]:
    """The environment's spec, and each episode's observations, actions, rewards and whether it ended."""
    import minari

    if not json.loads((path / "metadata.json").read_bytes()).keys() >= {"observation_space", "action_space"}:
        raise UserError("it does not describe its spaces: record it anew")  # Minari would import what the file names
    dataset = minari.MinariDataset(path)
    if dataset.env_spec is None:
        raise UserError("it does not name its environment: record it with `env`")
    if not isinstance(dataset.observation_space, gym.spaces.Box):
        raise UserError(f"{dataset.env_spec.id} does not observe one vector: use one of {', '.join(HIDDEN_POSITIONS)}")
    episodes = [
        (each.observations[:-1], each.actions, each.rewards, each.terminations[-1] or each.truncations[-1])
        for each in dataset.iterate_episodes()
        if len(each)
    ]
    return dataset.env_spec, episodes


def read_d4rl(path: Path) -> tuple[Any, list[tuple[Any, ...]]]:
    """As `read_minari`. These files tell their body only by their name, and version 4 has the models of D4RL."""
    import h5py

    bodies = {body.lower(): body for body in HIDDEN_POSITIONS}
    pattern = re.compile(rf"(?<![a-z])({'|'.join(bodies)})(?![a-z])")
    # HalfCheetah's and Walker2d's arrays have the same widths, so a wrong guess would not show.
    if len(named := set(pattern.findall(path.stem.lower()) or pattern.findall(path.parent.name.lower()))) != 1:
        raise UserError("its name tells no body, or several: name it as in hopper_medium-v2.hdf5, or Hopper-v5.hdf5")
    spec = gym.spec(f"{bodies[named.pop()]}-v{5 if 'v5' in path.stem.lower() else 4}")
    with h5py.File(path, "r") as file:
        keys = ["observations", "actions", "rewards", "terminals", *["timeouts"] * ("timeouts" in file)]
        if missing := [key for key in keys if not isinstance(file.get(key), h5py.Dataset)]:
            raise UserError(f"it has no array {missing[0]}: D4RL's layout has {', '.join(keys)}")
        observations, actions, rewards, *flags = arrays = [file[key][()] for key in keys]
    if len({np.shape(array)[:1] for array in arrays}) > 1:
        raise UserError(f"{', '.join(keys)} differ in length: give each a row for every step")
    episodes, start = [], 0
    for end, ended in enumerate(np.any([flag.ravel() for flag in flags], axis=0), start=1):
        ended = ended or ("timeouts" not in keys and end - start == spec.max_episode_steps)
        if ended or end == len(rewards):
            episodes.append((observations[start:end], actions[start:end], rewards[start:end], ended))
            start = end
    # The time limit is not stored, but shows as several longest episodes that timed out.
    lengths = np.array([len(episode[2]) for episode in episodes])
    timed_out = lengths[flags[-1].ravel()[lengths.cumsum() - 1] > 0] if "timeouts" in keys and episodes else []
    if len(timed_out) and (timed_out == lengths.max()).sum() > 1:
        spec = dataclasses.replace(spec, max_episode_steps=int(lengths.max()))
    return spec, episodes


class Demonstrations:
    """One dataset's episodes, and the environment that scores a policy beside them."""

    def __init__(self, path: Path, test_episodes: int) -> None:
        try:
            spec, episodes = (read_minari if path.is_dir() else read_d4rl)(path)
        except ImportError as error:
            raise UserError(
                f"reading it needs {error.name}: pip install minari h5py" if error.name else error
            ) from error
        except (OSError, KeyError, AssertionError, json.JSONDecodeError) as error:
            raise UserError(f"it is damaged ({error!r}): replace or remove it") from error
        body = re.fullmatch(r"gymnasium\.envs\.mujoco\.\w+_v[4-9]:(\w+)Env", str(spec.entry_point))
        if not body or body[1] not in HIDDEN_POSITIONS:
            raise UserError(f"{spec.id} is not supported: use version 4 or later of {', '.join(HIDDEN_POSITIONS)}")
        if wrappers := [each.name for each in spec.additional_wrappers if each.name not in HARMLESS_WRAPPERS]:
            raise UserError(f"it was recorded through {wrappers[0]}: record the environment's own values")
        self.spec = dataclasses.replace(spec, additional_wrappers=(), kwargs=spec.kwargs | dict(render_mode=None))
        self.hidden = HIDDEN_POSITIONS[body[1]] * spec.kwargs.get("exclude_current_positions_from_observation", True)
        self.envs = [self.make_env() for _ in range(test_episodes)]
        env: Any = self.envs[0].unwrapped
        self.model = env.model
        self.substeps = env.frame_skip
        self.horizon = self.envs[0].spec.max_episode_steps
        self.widths = [env.observation_space.shape[0], *[D4RL_ANT_WIDTH] * (body[1] == "Ant")]
        self.episodes = list(self.checked(episodes))
        self.whole = [episode for episode in self.episodes if episode.whole]
        if not self.whole:
            raise UserError("it has no finished episode: mark the last step of each as terminal or timed out")

    def make_env(self) -> Any:
        try:
            with without_notices(), warnings.catch_warnings(action="ignore"):  # that there is a later version
                return gym.make(self.spec, self.spec.max_episode_steps or 1000, disable_env_checker=True)
        except (OSError, TypeError, ValueError, gym.error.Error) as error:
            raise UserError(f"its {self.spec.id} cannot be built here ({error}): mend that") from error

    def checked(self, episodes: list[tuple[Any, ...]]) -> Iterator[Trajectory]:
        for number, (observations, actions, rewards, ended) in enumerate(episodes):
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
            yield Trajectory(self.states(observations), ctrl, float(rewards.sum(dtype=float)), bool(ended))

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
        return [Trajectory(states, ctrl, float(rewards.sum())) for states, ctrl, rewards in columns]

    def outcomes(self, episodes: Sequence[Trajectory]) -> dict[str, np.ndarray]:
        """[episodes] for each measure. A share of the data's return has a meaning only if that is positive."""
        returns = np.array([episode.total_reward for episode in episodes])
        usual = np.mean([episode.total_reward for episode in self.whole])
        measures = dict(episodic_return=returns, episodic_length=np.array([len(episode.ctrl) for episode in episodes]))
        return measures | (dict(return_share=returns / usual) if usual > 0 else {})
