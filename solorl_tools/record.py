"""Play trained policies, and store their episodes as Minari datasets.

python -m solorl_tools.record runs/hopper runs/walker --out data
"""

import dataclasses
import importlib
import os
import re
import secrets
import sys
import warnings
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import tyro

from common import UserError
from solorl_tasks.checked import Checked, layer_of
from solorl_tasks.gym_data import FIRST_TEST_SEED
from solorl_tasks.observations import Senses
from solorl_tasks.opening import plain_env
from solorl_tasks.vetting import refuse_running_statistics, vet


@dataclasses.dataclass
class Options:
    runs: tyro.conf.Positional[tuple[Path, ...]]  # run directories, or files of weights in them, trained from state
    out: Path  # Minari's root folder. A run on Hopper-v5 becomes the dataset hopper/NAME-v0
    name: str = "expert"  # the datasets' NAME
    episodes: int = 50  # for each dataset
    seed: int | None = None
    """repeat the episodes of an earlier call, which printed its seed. By default each call plays new ones"""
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


def prepare(script: Any, run: Path, options: Options) -> tuple[str, Any]:
    """A dataset's id and its policy. Only one environment is open at a time, since two may share a simulator."""
    policy = script.load_policy(run)
    vet(policy.args, side_by_side=False)
    with plain_env(policy.args) as env:
        refuse_running_statistics(env)
        if layer_of(policy.env, Senses).cameras or not isinstance(env.observation_space, gym.spaces.Box):
            raise UserError(f"{run} does not observe one vector: record a run with --encoder-type state on a Box")
        if options.noise and not (isinstance(env.action_space, gym.spaces.Box) and env.action_space.is_bounded()):
            raise UserError(f"{run} does not have continuous, bounded actions: drop --noise")
        spec: Any = env.unwrapped.spec
    if options.every_step:
        policy.args = dataclasses.replace(policy.args, action_repeat=1)
    body = re.sub(r"[^\w-]", "_", spec.name.lower())
    return f"{body}/{options.name}-v0", policy


def import_path(maker: Any) -> str | None:
    """An entry point as text. A lambda or a local class has none."""
    if not callable(maker):
        return maker
    module, name = getattr(maker, "__module__", ""), getattr(maker, "__qualname__", "")
    return f"{module}:{name}" if getattr(sys.modules.get(module), name, None) is maker else None


def description(env: gym.Env) -> dict[str, Any]:
    """Minari's arguments for the environment, without our checks. It stores a spec as JSON, or else only the spaces."""
    spaces = dict(observation_space=env.observation_space, action_space=env.action_space)
    if not (spec := layer_of(env, Checked).env.spec):
        return spaces
    makers: Any = {name: import_path(getattr(spec, name)) for name in ("entry_point", "vector_entry_point")}
    described: Any = gym.Env()  # from a spec alone, Minari would build another copy
    vars(described).update(spaces, spec=dataclasses.replace(spec, **makers))
    try:
        described.spec.to_json()
    except (TypeError, ValueError):
        return spaces
    return dict(env=described)


def store(name: str, policy: Any, seed: int, options: Options) -> str:
    """Returns a line about the dataset."""
    import minari

    seeds = np.random.default_rng(seed).choice(FIRST_TEST_SEED, options.episodes, replace=False).tolist()
    with plain_env(policy.args) as env:
        episodes = [play(policy, env, each, options.noise) for each in seeds]
        about = description(env) | dict(algorithm_name=options.script, data_format="hdf5")
    buffers = [minari.data_collector.EpisodeBuffer(**episode) for episode in episodes]
    with warnings.catch_warnings(action="ignore"):  # that it has no author
        minari.create_dataset_from_buffers(name, buffers, **about)
    returns = [episode["rewards"].sum() for episode in episodes]
    score = f"return {np.mean(returns):.1f} +- {np.std(returns):.1f}"
    return f"{options.out / name}: {len(returns)} episodes from --seed {seed}, {score}"


def store_all(policies: dict[str, Any], options: Options) -> None:
    """In a hidden folder until all are whole, so that a call that fails leaves nothing in the way of the next."""
    seed = secrets.randbelow(10**9) if options.seed is None else options.seed
    options.out.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(".partial", ".", options.out.resolve()) as unfinished:
        os.environ["MINARI_DATASETS_PATH"] = unfinished
        try:
            lines = [store(name, policy, seed, options) for name, policy in policies.items()]
        finally:
            os.environ["MINARI_DATASETS_PATH"] = str(options.out.resolve())
        for name in policies:
            dataset, destination = Path(unfinished, name), options.out / name
            if destination.parent.exists():
                dataset.rename(destination)
            else:  # with Minari's file for the body's namespace
                dataset.parent.rename(destination.parent)
    print(*lines, sep="\n")


def main(argv: list[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, description=__doc__)
    if options.episodes < 1 or not options.runs or not re.fullmatch(r"[\w-]+", options.name):
        sys.exit("error: give at least one run, --episodes of 1 or more, and a --name of letters, digits, - and _")
    if not 0 <= options.noise <= 1:
        sys.exit("error: --noise must be from 0 to 1")
    if options.seed is not None and options.seed < 0:
        sys.exit("error: --seed must be 0 or more")
    try:
        import h5py  # noqa: F401 (Minari would ask for it only after the episodes were played)
        import minari  # noqa: F401
    except ImportError as error:
        sys.exit(f"error: recording needs {error.name}: pip install minari h5py")
    script = importlib.import_module(options.script)
    try:
        jobs = [prepare(script, run, options) for run in options.runs]
        names = [name for name, _ in jobs]
        if taken := [name for name in names if (options.out / name).exists() or names.count(name) > 1]:
            raise UserError(f"{options.out / taken[0]} would be overwritten: remove it, or record under another --name")
        store_all(dict(jobs), options)
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
