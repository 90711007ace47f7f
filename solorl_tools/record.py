"""Play trained policies, and store their episodes as Minari datasets.

python -m solorl_tools.record runs/hopper runs/walker --out data
"""

import dataclasses
import importlib
import os
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from common import UserError
from solorl_tasks.checked import layer_of
from solorl_tasks.observations import Senses
from solorl_tasks.opening import FALLBACK_TIME_LIMIT, registered_env


@dataclasses.dataclass
class Options:
    runs: tyro.conf.Positional[tuple[Path, ...]]  # run directories, or files of weights in them, trained from state
    out: Path  # Minari's root folder. A run on Hopper-v5 becomes the dataset hopper/NAME-v0
    name: str = "expert"  # the datasets' NAME
    episodes: int = 50  # for each dataset
    every_step: bool = False
    """let a policy that was trained with an action repeat decide at every step. From held actions, a clone can learn
    to repeat its last move. A policy with a memory or a frame stack then sees time pass too slowly: check its return"""
    noise: float = 0.0
    """the deviation of noise on the actions, played and stored, where their range is -1 to 1. It makes the data show
    how to recover"""
    script: Literal["rad_sac", "dreamer"] = "rad_sac"  # which trained the runs


def disturbed(action: Any, space: Any, noise: float, rng: np.random.Generator) -> Any:
    if not noise:
        return action
    return rng.normal(action, noise * (space.high - space.low) / 2).clip(space.low, space.high).astype(space.dtype)


def play(policy: Any, env: gym.Env, seed: int, noise: float = 0.0) -> dict[str, Any]:
    """The fields of Minari's `EpisodeBuffer`."""
    obs, _ = env.reset(seed=seed)
    policy.reset(seed)
    columns = defaultdict(list, observations=[np.array(obs)])
    done = False
    rng = np.random.default_rng([seed, 1])  # another stream than the environment's
    while not done:
        action = disturbed(policy(obs), env.action_space, noise, rng)
        obs, reward, terminated, truncated, _ = env.step(action)
        step = dict(observations=obs, actions=action, rewards=reward, terminations=terminated, truncations=truncated)
        for name, value in step.items():
            columns[name].append(np.array(value))
        done = terminated or truncated
    return dict(seed=seed) | {name: np.stack(column) for name, column in columns.items()}


def prepare(script: Any, run: Path, options: Options) -> tuple[str, Any, gym.Env]:
    """A dataset's id, its policy and its environment."""
    policy = script.load_policy(run)
    env = registered_env(policy.args)
    spec: Any = env.spec
    if layer_of(policy.env, Senses).cameras or not isinstance(env.observation_space, gym.spaces.Box):
        raise UserError(f"{run} does not observe one vector: record a run with --encoder-type state on a Box")
    if options.noise and not (isinstance(env.action_space, gym.spaces.Box) and env.action_space.is_bounded()):
        raise UserError(f"{run} does not have continuous, bounded actions: drop --noise")
    if options.every_step:
        policy.args = dataclasses.replace(policy.args, action_repeat=1)
    if spec.max_episode_steps is None:
        env = gym.wrappers.TimeLimit(env, FALLBACK_TIME_LIMIT)
    body = re.sub(r"[^\w-]", "_", spec.name.lower())
    return f"{body}/{options.name}-v0", policy, env


def store(name: str, policy: Any, env: gym.Env, options: Options) -> None:
    import minari

    episodes = [play(policy, env, seed, options.noise) for seed in range(options.episodes)]
    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
    with warnings.catch_warnings(action="ignore"):  # that it has no author
        minari.create_dataset_from_buffers(name, buffers, env, algorithm_name=options.script, data_format="hdf5")
    returns = [episode["rewards"].sum() for episode in episodes]
    print(f"{options.out / name}: {len(returns)} episodes, return {np.mean(returns):.1f} +- {np.std(returns):.1f}")


def main(argv: list[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, description=__doc__)
    if options.episodes < 1 or not options.runs or not re.fullmatch(r"[\w-]+", options.name):
        sys.exit("error: give at least one run, --episodes of 1 or more, and a --name of letters, digits, - and _")
    if not 0 <= options.noise <= 1:
        sys.exit("error: --noise must be from 0 to 1")
    try:
        import h5py  # noqa: F401 (Minari would ask for it only after the episodes were played)
        import minari  # noqa: F401
    except ImportError as error:
        sys.exit(f"error: recording needs {error.name}: pip install minari h5py")
    script = importlib.import_module(options.script)
    os.environ["MINARI_DATASETS_PATH"] = str(options.out.resolve())
    try:
        jobs = [prepare(script, run, options) for run in options.runs]
        names = [name for name, _, _ in jobs]
        if taken := [name for name in names if (options.out / name).exists() or names.count(name) > 1]:
            raise UserError(f"{options.out / taken[0]} would be overwritten: record under another --name")
        for name, policy, env in jobs:
            store(name, policy, env, options)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
