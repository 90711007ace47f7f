"""Tries a user's environment before a run trains on it, for faults that would give a wrong score and no error."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common import UserError
from solorl_tasks.checked import Checked, layer_of, layers
from solorl_tasks.observations import Senses, seen_cameras, sees_camera
from solorl_tasks.opening import is_well_known, plain_env

STEPS = 8  # in a trial
FEWEST_LEVELS = 16  # of the 256 in a byte, for a camera of floats
IGNORES_ITS_SEED = "note: the environment does not repeat from its seed, so neither do runs, resumes or evaluations"


def refuse_running_statistics(env: gym.Env) -> None:
    """Knows those of Gymnasium and of its imitators by their attributes. `vet` finds others by what they do."""
    for layer in layers(env):
        has_statistics = any(type(value).__name__ == "RunningMeanStd" for value in vars(layer).values())
        if has_statistics and getattr(layer, "update_running_mean", True):
            raise running_statistics(layer)


def running_statistics(layer: gym.Env) -> UserError:
    cause = "keeps running statistics, which no checkpoint holds, so one set of weights would get several scores"
    return UserError(f"{type(layer).__name__} {cause}: register the environment without it, or with fixed ones")


@contextmanager
def global_seed(seed: int) -> Iterator[None]:
    """Some environments draw from the global generators, which a run seeds, and which it must find as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


def numbers(value: Any) -> np.ndarray:
    """All that are in an observation, flat."""
    if isinstance(value, dict | tuple):
        parts = value.values() if isinstance(value, dict) else value
        return np.concatenate([np.zeros(0), *map(numbers, parts)])
    array = np.asarray(value)
    return array.astype(float).ravel() if array.dtype.kind in "biuf" else np.zeros(0)


def random_actions(env: gym.Env, seed: int = 0) -> Callable[[], Any]:
    space = copy.deepcopy(env.action_space)
    space.seed(seed)
    if isinstance(space, gym.spaces.Box) and space.dtype.kind == "f":  # unbounded ones may wreck a simulator
        centre = np.zeros_like(space.low).clip(space.low, space.high)
        return lambda: space.sample().clip(centre - 1, centre + 1)
    return space.sample


def trial(env: gym.Env, between_steps: Callable[[], Any] = lambda: None) -> np.ndarray:
    """The observations and rewards of a few steps, which are always the same ones."""
    draw = random_actions(env)
    with global_seed(0):
        seen = [numbers(env.reset(seed=0)[0])]
        for _ in range(STEPS):
            with global_seed(1):
                between_steps()
            obs, reward, terminated, truncated, _ = env.step(draw())
            seen.append(numbers((obs, reward)))
            if terminated or truncated:
                break
    return np.concatenate(seen)


def alike(first: np.ndarray, second: np.ndarray) -> bool:
    """A simulator may round in other ways after another history, and a GPU may draw a few pixels otherwise."""
    if first.shape != second.shape:
        return False
    is_pixel = (first == first.round()) & (first > 15)
    return bool(np.isclose(first, second, rtol=1e-5, atol=1e-6 + 2 * is_pixel, equal_nan=True).all())


def follows(env: gym.Env, other: gym.Env) -> bool:
    """Whether a step starts from the other copy's reset, and not from its own. This needs no seed to work."""
    draw = random_actions(env)
    votes = 0
    for seed in range(0, 64, 2):
        own, others = numbers(env.reset(seed=seed)[0]), numbers(other.reset(seed=seed + 1)[0])
        after = numbers(env.step(draw())[0])
        if own.shape == others.shape == after.shape:
            votes += np.sign(np.abs(after - own).sum() - np.abs(after - others).sum())
    return votes > 24  # by chance, less than once in 100,000 times


def vet(args: Any, side_by_side: bool = True) -> None:
    """`args` is a script's settings. Most evaluate in a second copy, `side_by_side` with the one that trains."""
    if is_well_known(args.env_id):
        return
    open_copy = partial(plain_env, args)
    with global_seed(2), ExitStack() as stack:
        env = stack.enter_context(briefly(open_copy()))
        refuse_running_statistics(env)
        first = trial(env)
        repeats = alike(first, trial(env))
        if not repeats:
            refuse_learning_wrapper(env, open_copy)
        if side_by_side:
            other = stack.enter_context(briefly(open_copy()))
            if not alike(first, trial(env, lambda: other.reset(seed=1))) if repeats else follows(env, other):
                cause = "copies of this environment share one simulator, so an evaluation would move the training body"
                raise UserError(f"{cause}: give each copy its own, as with PyBullet's BulletClient")
            repeats = repeats and alike(first, trial(other))  # a constructor may draw too
        if not repeats:
            print(IGNORES_ITS_SEED)
        kind = getattr(args, "encoder_type", "pixel")
        if kind == "pixel" or (kind == "auto" and sees_camera(env.observation_space, args.obs_keys)):
            refuse_faint_cameras(env, args.obs_keys)
        if not getattr(args, "old_env", False):
            refuse_endless_episodes(env)


@contextmanager
def briefly(env: gym.Env) -> Iterator[gym.Env]:
    """Copies that share a simulator cannot all close it, and their error would hide the refusal."""
    try:
        yield env
    finally:
        with suppress(Exception):
            env.close()


def some_observations(env: gym.Env, seed: int = 0) -> list[Any]:
    """The first two of each of a few episodes, so that any seed takes the same number of steps."""
    draw, seen = random_actions(env, seed), []
    for number in range(STEPS):
        seen.append(copy.deepcopy(env.reset(seed=STEPS * seed + number)[0]))
        seen.append(copy.deepcopy(env.step(draw())[0]))
    return seen


def refuse_learning_wrapper(env: gym.Env, open_copy: Callable[[], gym.Env]) -> None:
    """For an environment that does not repeat. Unlike noise or a count of levels, statistics follow what they saw."""
    culprit = next((layer for layer in reversed(layers(env)) if not alike(trial(layer), trial(layer))), None)
    if not isinstance(culprit, gym.Wrapper):
        return
    trials = []
    for history in (1, 1, 2):
        with global_seed(3), briefly(open_copy()) as fresh:
            some_observations(fresh, history)
            trials.append(trial(fresh))
    if alike(trials[0], trials[1]) and not alike(trials[0], trials[2]):
        raise running_statistics(culprit)


def refuse_faint_cameras(env: gym.Env, keys: str) -> None:
    senses = Senses(env, "", pixels=False)
    cameras = [name for name in seen_cameras(env.observation_space, keys) if name in senses.parts]
    observations = some_observations(env) if cameras else []
    for name in cameras:
        refuse_faint_frames(name, [senses.read(name, obs) for obs in observations])


def refuse_faint_frames(name: str, frames: list[Any]) -> None:
    """Such as a depth buffer, whose whole scene lies near 1, but perhaps for a few invalid pixels."""
    values = np.stack(frames)
    levels = 255 * values.astype(float)
    low, high = np.quantile(levels, [0.005, 0.995])
    is_lossy = values.dtype.kind == "f" and np.abs(levels - levels.round()).max() > 0.01
    if is_lossy and 0 < high - low < FEWEST_LEVELS and np.ptp(levels, axis=0).max() < FEWEST_LEVELS:
        left = f"which rounding to bytes leaves {round(high) - round(low) + 1} values"
        raise UserError(f"{name} runs only from {low / 255:.4g} to {high / 255:.4g}, {left}: rescale it to fill 0 to 1")


def refuse_endless_episodes(env: gym.Env) -> None:
    """Without a limit of the environment's own, a return would depend on where we cut its episodes."""
    checked, draw = layer_of(env, Checked), random_actions(env)
    if not checked.added_limit:
        return
    env.reset(seed=0)
    for _ in range(checked.added_limit):
        if any(checked.env.env.step(draw())[2:4]):  # inside the limit that was added
            return
    cause = f"the environment has no time limit, and an episode of random actions lasts {checked.added_limit:,} steps"
    raise UserError(f"{cause} or more: say how long one is with --max-episode-steps")
