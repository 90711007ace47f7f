"""Judges episodes by their true states, [N, T + 1, S]: how near they come to their goals, and how far they spread."""

import math

import numpy as np
import torch
from torch import Tensor

from solorl_tasks.goal_episodes import require_finite_output
from solorl_tasks.goal_world import World

COVERAGE_BINS = 8  # along each of the two coordinates


def judge(world: World, goals: np.ndarray, states: np.ndarray, random_states: np.ndarray) -> dict[str, float]:
    """An evaluation's tags, from the agent's episodes and a random policy's. A return is minus the summed distances."""
    distances = world.distance(states[:, 1:], goals[:, None])  # [N, T]
    for step, distance in enumerate(distances.T, 1):
        require_finite_output(world, "distance", distance, step)
    returns = -distances.sum(1)
    score = dict(episodic_return=returns.mean(), episodic_return_std=returns.std(), episodic_return_max=returns.max())
    score["final_distance"] = distances[:, -1].mean()
    random_goals = world.goals_for(random_states[:, 0], goals)
    score["random_final_distance"] = world.distance(random_states[:, -1], random_goals).mean()
    for tag, played in dict(success_rate=states, random_success_rate=random_states).items():
        if (successes := world.succeeded(played, goals)) is not None:
            score[tag] = successes.mean()
    return {f"eval/{tag}": float(value) for tag, value in score.items()}


def no_visits() -> Tensor:
    return torch.zeros(COVERAGE_BINS, COVERAGE_BINS, dtype=torch.float64)


def count_visits(world: World, states: np.ndarray) -> Tensor:
    """A histogram of where the steps ended, [bins, bins]."""
    coordinates = world.coordinates(states)
    for step in range(states.shape[1]):
        require_finite_output(world, "coordinate", coordinates[:, step], step)
    counts, _ = np.histogramdd(coordinates[:, 1:].reshape(-1, 2), COVERAGE_BINS, [(-1, 1)] * 2)
    return torch.from_numpy(counts)


def coverage(visits: Tensor) -> dict[str, float]:
    """How far the visits are from uniform."""
    share = visits / visits.sum()
    entropy = torch.special.entr(share).sum().item()
    return {
        "coverage/entropy": entropy,
        "coverage/kl": math.log(share.numel()) - entropy,
        "coverage/total_variation": (share - 1 / share.numel()).abs().sum().item() / 2,
    }


def describe(score: dict[str, float]) -> str:
    text = f"return {score['eval/episodic_return']:.1f}, final distance {score['eval/final_distance']:.3f}"
    text += f" (random policy {score['eval/random_final_distance']:.3f})"
    if "eval/success_rate" in score:
        text += f", success {score['eval/success_rate']:.0%}"
    if "coverage/entropy" in score:
        text += f", coverage entropy {score['coverage/entropy']:.2f} of {2 * math.log(COVERAGE_BINS):.2f}"
    return text
