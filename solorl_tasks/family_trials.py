"""Short episodes that are played before a run, to find the faults of a family that would only show in its scores."""

import random
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from common import UserError
from solorl_tasks.gym_family import GymFamily
from solorl_tasks.vetting import global_seed, refuse_learning_wrapper

STEPS = 5
TRIES = 20  # separate episodes pass for shared ones in at most one start of 2 ** TRIES


def restart_generators(rng: np.random.Generator, seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    rng.bit_generator.state = np.random.default_rng(seed).bit_generator.state


def first_episode(env: Any, tasks: np.ndarray, others_action: float = 0.0) -> list[np.ndarray]:
    """What the first of these episodes shows and pays at each step, until any ends. `env` is a `CheckedFamily`."""
    rng = np.random.default_rng(0)
    restart_generators(rng, 0)
    seen = [env.reset(tasks, rng)[0]]
    action = np.full((len(tasks), env.action_size), others_action, np.float32)
    action[0] = 0.5
    for step in range(1, min(STEPS, env.horizon) + 1):
        restart_generators(rng, step)  # so that it does not matter how many numbers the others drew
        obs, reward, _, terminated, truncated = env.step(action, np.ones(len(tasks), bool))
        seen.append(np.append(obs[0], reward[0]))
        if terminated.any() or truncated.any():
            break
    return seen


def agree(episode: list[np.ndarray], other: list[np.ndarray]) -> bool:
    return all(np.allclose(one, two, rtol=1e-5, atol=1e-7) for one, two in zip(episode, other, strict=False))


def goes_on_from_the_others_start(env: Any, task: np.ndarray, rng: np.random.Generator) -> bool:
    """Of two separate episodes on one task, the first does so at most half of the time."""
    starts = env.reset(np.stack([task, task]), rng).astype(float)
    obs = env.step(np.zeros((2, env.action_size), np.float32), np.ones(2, bool))[0]
    from_own, from_other = np.linalg.norm(starts - obs[0], axis=1)
    return bool(from_other < from_own)


def numeric_attributes(env: Any) -> dict[str, np.ndarray]:
    kinds = int | float | np.number | np.ndarray
    values = {name: np.array(value) for name, value in vars(env).items() if isinstance(value, kinds)}
    return {name: value for name, value in values.items() if value.dtype.kind in "iuf"}


def overwritten_by_reset(family: GymFamily, tasks: np.ndarray) -> list[str]:
    """The attributes in which `set_task` tells two tasks apart, if none of them does so after a reset."""
    env = family.envs[0]
    before, after = [], []
    for task in tasks:
        env.reset(seed=0)  # so that the last episode leaves nothing to tell them apart
        family.set_task(env.unwrapped, task.copy())
        before.append(numeric_attributes(env.unwrapped))
        restart_generators(np.random.default_rng(0), 0)
        env.reset(seed=0)
        after.append(numeric_attributes(env.unwrapped))
    shared = set(before[0]).intersection(before[1], *after)
    names = sorted(name for name in shared if not np.array_equal(before[0][name], before[1][name], equal_nan=True))
    return names if all(np.array_equal(after[0][name], after[1][name]) for name in names) else []


def copy_for(family: GymFamily, task: np.ndarray) -> gym.Env:
    env = family.make()
    family.set_task(env.unwrapped, task.copy())
    return env


def try_family(env: Any) -> None:
    """Refuses episodes that act on each other or lose their task, and says if they ignore their seed."""
    tasks = np.concatenate([env.train_tasks, env.test_tasks])[:2]
    has_copies = isinstance(env.family, GymFamily)
    # A copy's seed does not depend on how many play. Another family's draws may, so it always plays two.
    usual_tasks = tasks[:1] if has_copies else tasks
    with global_seed(0):
        env.reset(tasks, np.random.default_rng(0))  # builds the copies, whose constructors may draw
        usual = first_episode(env, usual_tasks)
        repeats = agree(usual, first_episode(env, usual_tasks))
        if repeats:
            is_shared = not agree(usual, first_episode(env, tasks, others_action=-0.9))
        else:
            rng = np.random.default_rng(0)
            is_shared = all(goes_on_from_the_others_start(env, tasks[0], rng) for _ in range(TRIES))
        if is_shared:
            fix = "give each its own, as with a BulletClient each in place of PyBullet's default client"
            raise UserError(f"{env.name}'s episodes are played side by side, but share one simulator or task: {fix}")
        if has_copies and not repeats:
            refuse_learning_wrapper(env.family.envs[0], partial(copy_for, env.family, tasks[0]))
        tasks_look_alike = has_copies and agree(usual, first_episode(env, tasks[1:]))
        if tasks_look_alike and (names := overwritten_by_reset(env.family, tasks)):
            cause = f"reset overwrites {', '.join(names)}, which {env.name}.set_task has set"
            raise UserError(f"the environment's {cause}: make it keep the task")
    if not repeats:
        print(f"note: {env.name} does not repeat an episode from its seed, so scores and resumes will not repeat")
