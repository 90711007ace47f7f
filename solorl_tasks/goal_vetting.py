"""Tries a goal environment before skewfit.py trains on it, for faults that would give a wrong score and no error."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from common import UserError
from solorl_tasks.goal_camera import resized
from solorl_tasks.vetting import random_actions

LONGEST_EPISODE = 10_000  # steps, when an id has no limit
# After this many frames, the share of a goal's variance that they may seem to explain. By chance it is below zero.
SHOWN_SHARES = {100: 0.4, 400: 0.15}


def own_time_limit(env: gym.Env) -> int:
    """Where the environment truncates its episodes. It may also do so when they stray, but then at varying steps."""
    draw = random_actions(env)
    lengths = []
    for seed in range(10):
        env.reset(seed=seed)
        lengths.append(steps_until_truncated(env, draw))
        if lengths[-1] == LONGEST_EPISODE:
            break
        if max(lengths) and lengths.count(max(lengths)) == 3:
            return max(lengths)
    cause = "the environment has no time limit, and truncates its episodes at no fixed step"
    raise UserError(f"{cause}: say how long one is with --max-episode-steps")


def steps_until_truncated(env: gym.Env, draw: Callable[[], Any]) -> int:
    """0 if the episode terminates, and cannot go on."""
    has_terminated = False
    for age in range(1, LONGEST_EPISODE):
        try:
            _, _, terminated, truncated, _ = env.step(draw())
        except Exception:
            if has_terminated:
                return 0
            raise
        if truncated:
            return age
        has_terminated |= bool(terminated)
    return LONGEST_EPISODE


def refuse_moving_goal(env: gym.Env, time_limit: int) -> None:
    """The agent is shown an episode's goal once. A new one after a success does no harm."""
    draw = random_actions(env)
    *others, goal = (np.array(env.reset(seed=seed)[0]["desired_goal"]) for seed in range(4, -1, -1))
    noise = 0.05 * np.ptp([*others, goal], axis=0).max()  # as of a sensor, and small beside the goals' spread
    for age in range(1, time_limit + 1):
        obs, _, terminated, truncated, info = env.step(draw())
        if terminated or truncated or any(success_reports(info)):
            return
        if not np.allclose(obs["desired_goal"], goal, rtol=0, atol=np.nan_to_num(noise), equal_nan=True):
            raise UserError(f"desired_goal changes at step {age} of an episode, with no success: keep it still")


def success_reports(info: dict[str, Any]) -> list[bool]:
    return [bool(np.any(info[key])) for key in ("success", "is_success") if key in info]


def refuse_shown_goal(env: gym.Env, frame_of: Callable[[gym.Env, Any], Any], size: int) -> None:
    """Whether frames tell more about `desired_goal` than `achieved_goal` does. A marker moves their colours' moments.

    The goal model would take that marker for a part of the state, which no action moves.
    """
    draw = random_actions(env)
    x, y = np.meshgrid(*[np.linspace(-1, 1, size)] * 2)
    powers = np.stack([np.ones_like(x), x, y, x * x, x * y, y * y])
    rows = []
    for count in range(1, max(SHOWN_SHARES) + 1):
        env.reset(seed=count)
        obs = env.step(draw())[0]  # some simulators place their markers only in a step
        moments = np.tensordot(powers, resized(frame_of(env, obs), size), 2)
        rows.append([np.array(part, float).ravel() for part in (obs["achieved_goal"], obs["desired_goal"], moments)])
        if count in SHOWN_SHARES and explained_share(*map(np.stack, zip(*rows, strict=True))) > SHOWN_SHARES[count]:
            fix = "draw no marker for it, or use --encoder-type state"
            raise UserError(f"the environment's frames show the task's goal, which training must not see: {fix}")


def explained_share(places: np.ndarray, goals: np.ndarray, moments: np.ndarray) -> float:
    """Of the variance of one of a goal's numbers, by the moments beyond the places. Each is [N, any]."""
    places, goals, moments = (standardised(part) for part in (fewer(places), fewer(goals), moments))
    # A goal may depend on the start in any smooth way, so places also come as their nearness to a few of them.
    nearness = np.exp(-np.square(places[:, None] - places[:20]).mean(2))
    known = np.hstack([places, standardised(nearness)])
    return float((held_out_error(known, goals) - held_out_error(np.hstack([known, moments]), goals)).max())


def fewer(columns: np.ndarray, most: int = 16) -> np.ndarray:
    """Goals may be images. Their main components will do."""
    if columns.shape[1] <= most:
        return columns
    directions, sizes, _ = np.linalg.svd(columns - columns.mean(0), full_matrices=False)
    return (directions * sizes)[:, :most]


def standardised(columns: np.ndarray) -> np.ndarray:
    """A constant column becomes zeros."""
    centred = columns - columns.mean(0)
    return centred / np.where(centred.std(0) > 1e-9, centred.std(0), np.inf)


def held_out_error(inputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Ridge regression's mean squared error on each row when it is left out, for each column of the targets."""
    inputs = np.hstack([inputs, np.ones((len(inputs), 1))])
    hat = inputs @ np.linalg.solve(inputs.T @ inputs + 0.01 * np.eye(inputs.shape[1]), inputs.T)
    errors = (targets - hat @ targets) / (1 - hat.diagonal()[:, None])
    return np.square(errors).clip(max=9).mean(0)  # clipped, or one odd row would decide
