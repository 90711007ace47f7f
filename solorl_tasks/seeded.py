"""Episodes that follow from a run's seed, so that they repeat, and the one in progress can be rebuilt."""

import math
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

TRAIN_STREAM, EVAL_STREAM = 0, 1


def episode_seed(run_seed: int, stream: int, number: int) -> int:
    return int(np.random.SeedSequence((run_seed, stream, number)).generate_state(1)[0])


def evaluation_seed(args: Any, number: int) -> int:
    """The seed of an evaluation's episode, from a script's settings."""
    return episode_seed(args.seed, EVAL_STREAM, number)


def summarise(returns: list[float], successes: list[bool | None] | None = None) -> dict[str, float]:
    """An evaluation's tags. A success is None if the environment did not report on it."""
    summaries: dict[str, Any] = {"": np.mean, "_std": np.std, "_max": np.max}
    score = {f"eval/episodic_return{suffix}": float(summary(returns)) for suffix, summary in summaries.items()}
    if successes and {*successes} != {None}:
        score["eval/success_rate"] = successes.count(True) / len(successes)
    return score


def describe(score: dict[str, float]) -> str:
    success = f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
    return f"return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}{success}"


class Seeded(gym.Wrapper):
    """Seeds each reset by the episode's number, and keeps the episode's `actions`, `total` reward and `length`.

    A checkpoint can hold it, like a replay: loading plays the actions again. Actions are float32 arrays, or ints.
    """

    def __init__(self, env: gym.Env, run_seed: int, stream: int = TRAIN_STREAM) -> None:
        super().__init__(env)
        self.run_seed = run_seed
        self.stream = stream
        self.number = -1
        self.repeated = True  # whether loading gave the saved rewards

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        self.number += 1
        self.actions: list[Any] = []
        self.total = 0.0
        self.length = 0  # in the environment's own steps
        self.done = False
        self.succeeded: bool | None = None
        self.obs, info = self.env.reset(seed=episode_seed(self.run_seed, self.stream, self.number))
        return self.obs, info

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.actions.append(np.asarray(action).tolist())
        self.obs, reward, terminated, truncated, info = self.env.step(action)
        self.total += float(reward)
        self.length += info.get("env_steps", 1)
        self.done = terminated or truncated
        self.succeeded = info.get("succeeded")
        return self.obs, float(reward), terminated, truncated, info

    def save(self, folder: Path) -> dict[str, Any]:
        return dict(number=self.number, actions=self.actions, total=self.total)

    def prune(self, folder: Path) -> None:
        """It has no files."""

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        self.number = saved["number"] - 1
        self.reset()
        for action in saved["actions"]:
            if not self.done:
                self.step(action if isinstance(action, int) else np.array(action, np.float32))
        self.repeated = not self.done and math.isclose(self.total, saved["total"], rel_tol=1e-6, abs_tol=1e-5)

    def came_back(self, obs: dict[str, Any], stored: dict[str, Any]) -> bool:
        """Whether the episode can go on: its rewards were the saved ones, and it shows what the replay has stored."""
        if self.repeated and all(np.array_equal(obs[key], stored[key]) for key in stored):
            return True
        print("note: the environment did not repeat its episode from its seed, so this resume is not exact")
        return False
