"""An environment for each agent of a stack: the ids of one bsuite experiment, or a single Gymnasium id.

`args` is a script's settings. N is the number of agents, and K the frame stack.
"""

import math
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common import UserError
from solorl_tasks.bsuite import GIVE_MNIST, BsuiteEnv, requested_ids
from solorl_tasks.bsuite_scores import is_solved, write_csv
from solorl_tasks.checked import Checked
from solorl_tasks.games import make_sticky, pixel_range
from solorl_tasks.observations import Senses
from solorl_tasks.stand_in import check_spaces, record_environment
from solorl_tasks.suites import episode_seed, suite

Frames = dict[str, np.ndarray]  # an "image", or a "vector", or both
COUNTERS = ("lengths", "returns", "episodes")


def named_ids(env_id: str) -> list[str]:
    return requested_ids(env_id) if suite(env_id) == "bsuite" else [env_id]


def plan_stacks(args: Any) -> dict[str, list[str]]:
    """The ids that train together, by experiment. MNIST's are left out unless there is a folder for its files."""
    if suite(args.env_id) != "bsuite":
        return {"gymnasium": [args.env_id]}
    plan: dict[str, list[str]] = {}
    for env_id in requested_ids(args.env_id):
        if args.mnist_dir or not env_id.startswith("mnist"):
            plan.setdefault(env_id.split("/")[0], []).append(env_id)
    if not plan:
        raise UserError(f"{args.env_id} needs MNIST: {GIVE_MNIST}")
    return plan


class Envs(ExitStack):
    """Keeps each agent's latest `frames`, [N, K, ...] and oldest first. Shorter vectors are padded with zeros.

    A checkpoint can hold it, like a replay.
    """

    num_episodes = math.inf  # that an agent has to play

    def __init__(self, ids: list[str], each: list[gym.Env], args: Any) -> None:
        super().__init__()
        self.ids = ids
        self.each = [self.enter_context(env) for env in each]
        self.args = args
        self.lengths = np.zeros(len(ids), np.int32)
        self.returns = np.zeros(len(ids))
        self.episodes = np.zeros(len(ids), np.int32)  # that have ended
        self.completed: list[tuple[float, int, bool | None]] = []  # the return, length and success of each
        self.succeeded: bool | None = None
        self.repeated = True  # whether loading brought the episode back
        first = [self.reset(index) for index in range(len(ids))]
        self.frames: Frames = {}
        for key in first[0]:
            largest = max((obs[key] for obs in first), key=len)
            self.frames[key] = np.zeros((len(ids), args.frame_stack, *largest.shape), largest.dtype)
        for index, obs in enumerate(first):
            self.fill(index, obs)

    def reset(self, index: int) -> Frames:
        raise NotImplementedError

    def advance(self, index: int, action: int) -> tuple[Frames, float, bool, bool]:
        """Returns the observation, the reward, whether the value ends here, and whether the episode does."""
        raise NotImplementedError

    def fill(self, index: int, obs: Frames) -> None:
        for key, part in obs.items():
            self.frames[key][index, :, : len(part)] = part

    @property
    def newest(self) -> Frames:
        return {key: stacks[:, -1] for key, stacks in self.frames.items()}

    def step(self, agents: list[int], actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Steps those agents' environments. The actions and the results are [N]: rewards, terminals and ends."""
        outcomes: list[Any] = [(0.0, False, False)] * len(self.each)
        for stacks in self.frames.values():
            stacks[:, :-1] = stacks[:, 1:]
        newest, chosen = self.newest, actions.tolist()
        for index in agents:
            obs, *outcomes[index] = self.advance(index, chosen[index])
            for key, part in obs.items():
                newest[key][index, : len(part)] = part
        reward, terminal, over = np.array(outcomes).T
        self.returns += reward
        self.lengths += 1
        return reward, terminal > 0, over > 0

    def restart(self, agents: list[int], sticky: float) -> None:
        """Starts their next episodes, in which an action is repeated with this chance."""
        self.sticky = sticky
        for index in agents:
            self.completed.append((float(self.returns[index]), int(self.lengths[index]), self.succeeded))
            self.returns[index] = self.lengths[index] = 0
            self.episodes[index] += 1
            self.fill(index, self.reset(index))

    def report(self, agents: list[int], folder: Path) -> list[int]:
        """Call it when their episodes have ended. Returns those that have no more to play."""
        return []

    def summary(self, repeat: int) -> dict[str, float]:
        """The means of the episodes that have ended since the last one, if any. An action lasts `repeat` steps."""
        if not self.completed:
            return {}
        total, length = np.mean([episode[:2] for episode in self.completed], axis=0).tolist()
        self.completed.clear()
        return {"charts/episodic_return": total, "charts/episodic_length": length * repeat}

    def steps_to_come(self, step: int) -> int:
        """An estimate, for a progress bar. bsuite's budget is in episodes, so it follows the slowest agent's."""
        return int(min(self.args.total_timesteps, step * self.num_episodes / max(1, int(self.episodes.min())))) - step

    def seen_alone(self) -> gym.Env:
        """The first environment, with the wrappers that tell its spaces and what an agent sees of it."""
        return self.each[0]

    def check(self, run_dir: str | None) -> None:
        """A single id must have the spaces that the run has recorded."""
        if len(named_ids(self.args.env_id)) == 1:
            check_spaces(self.seen_alone(), run_dir)

    def record(self, run_dir: Path) -> None:
        """For a single id, keeps the spaces, and a picture of any image that the agent sees."""
        if len(named_ids(self.args.env_id)) == 1:
            image = self.newest["image"][0] if self.has_pictures else None
            record_environment(self.seen_alone(), None if image is None else image.repeat(3 // len(image), 0), run_dir)

    @property
    def has_pictures(self) -> bool:
        return "image" in self.frames and self.frames["image"].shape[2] in (1, 3) and pixel_range(self.each[0]) == 255

    def save(self, folder: Path) -> dict[str, Any]:
        frames = {key: torch.tensor(stacks) for key, stacks in self.frames.items()}
        counters = {name: getattr(self, name).tolist() for name in COUNTERS}
        return dict(ids=self.ids, frames=frames, completed=self.completed, **counters)

    def prune(self, folder: Path) -> None:
        """It has no files."""

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        if saved["ids"] != self.ids:
            fix = "move checkpoint.pt away, to go on from that one"
            raise UserError(f"checkpoint.previous.pt is of another experiment, that of {saved['ids'][0]}: {fix}")
        self.completed = list(saved["completed"])
        for name in COUNTERS:
            getattr(self, name)[:] = saved[name]
        for key, stacks in self.frames.items():
            stacks[:] = saved["frames"][key].numpy()


class BsuiteEnvs(Envs):
    """deep_sea's one-hot grid, of up to 2,500 cells, is observed as the index of its one: an integer "vector", [1]."""

    def __init__(self, ids: list[str], args: Any, stream: int) -> None:
        self.tasks = [BsuiteEnv(env_id, args, stream) for env_id in ids]
        self.num_episodes = self.tasks[0].num_episodes
        self.one_hot = ids[0].startswith("deep_sea")
        super().__init__(ids, [Senses(task, "", pixels=False) for task in self.tasks], args)

    def observe(self, obs: np.ndarray) -> Frames:
        """bsuite's observations need none of the checks of `Senses`, which take as long as a step."""
        return dict(vector=obs.argmax(0, keepdims=True) if self.one_hot else obs)

    def reset(self, index: int) -> Frames:
        return self.observe(self.tasks[index].reset()[0])

    def advance(self, index: int, action: int) -> tuple[Frames, float, bool, bool]:
        obs, reward, terminated, _, _ = self.tasks[index].step(action)
        return self.observe(obs), reward, terminated, terminated

    def report(self, agents: list[int], folder: Path) -> list[int]:
        """Also brings their CSV files in that folder up to date."""
        leaving = []
        for index in agents:
            env_id, rows = self.ids[index], self.tasks[index].rows
            if rows[-1]["episode"] == self.episodes[index]:
                write_csv(folder, env_id, rows)
            is_settled = self.args.stop_when_solved and is_solved(env_id, rows[-1])
            if is_settled or self.episodes[index] == self.num_episodes:
                leaving.append(index)
        return leaving

    def seen_alone(self) -> gym.Env:
        return Senses(Checked(self.tasks[0], 1), "", pixels=False)

    def save(self, folder: Path) -> dict[str, Any]:
        return super().save(folder) | dict(tasks=[task.state_dict() for task in self.tasks])

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        super().load(folder, saved)
        for task, state in zip(self.tasks, saved["tasks"], strict=True):
            task.load_state_dict(state)


class GymEnvs(Envs):
    """A stack of one. Its episode is saved as its actions, and loading plays them again."""

    def __init__(self, env: gym.Env, args: Any, stream: int, sticky: float) -> None:
        self.stream = stream
        self.sticky = sticky
        super().__init__([args.env_id], [env], args)

    def reset(self, index: int) -> Frames:
        self.episode: dict[str, Any] = dict(sticky=self.sticky, actions=[])
        make_sticky(self.each[0], self.sticky)
        return self.each[0].reset(seed=episode_seed(self.args, self.stream, int(self.episodes[0])))[0]

    def advance(self, index: int, action: int) -> tuple[Frames, float, bool, bool]:
        self.episode["actions"].append(action)
        obs, reward, terminated, truncated, info = self.each[0].step(action)
        self.succeeded = info.get("succeeded")
        return obs, float(reward), terminated or info.get("lost_life", False), terminated or truncated

    def save(self, folder: Path) -> dict[str, Any]:
        return super().save(folder) | self.episode

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        self.episodes[:] = saved["episodes"]
        self.returns[:] = 0
        self.sticky = saved["sticky"]
        self.fill(0, self.reset(0))
        ended = any(self.step([0], np.array([action]))[2][0] for action in saved["actions"])
        same_frames = all(np.array_equal(self.frames[key], saved["frames"][key].numpy()) for key in self.frames)
        same_return = math.isclose(self.returns[0], saved["returns"][0], rel_tol=1e-6, abs_tol=1e-5)
        self.repeated = same_frames and same_return and not ended
        super().load(folder, saved)
        if not self.repeated:
            print("note: the environment did not repeat its episode from its seed, so this resume is not exact")
            self.restart([0], self.sticky)
            self.completed.pop()  # it was abandoned, so its return is no result
