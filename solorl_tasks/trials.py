"""The scores of meta-RL's trials: a trial is several episodes on one task, and its last episode counts."""

import math

import numpy as np

from solorl_tasks.seeded import summarise
from solorl_tasks.transitions import Episodes


class Trials:
    """Gathers rounds of episodes. A round has one for each trial that still lacked steps."""

    def __init__(self, count: int) -> None:
        self.rounds: list[Episodes] = []
        self.returns = np.zeros(count)  # of each trial's latest episode
        self.successes = np.zeros(count)

    def add(self, trials: np.ndarray, episodes: Episodes) -> None:
        """The numbers of the trials that played, and their episodes."""
        self.rounds.append(episodes)
        self.returns[trials] = episodes.returns
        self.successes[trials] = 0 if episodes.successes is None else episodes.successes

    def summary(self, listed_tasks: int) -> dict[str, float]:
        """An evaluation's tags. If the trials cycle through a fixed list of tasks, each of those gets one."""
        score = dict(episodic_return_sem=self.returns.std() / math.sqrt(max(1, len(self.returns) - 1)))
        for number, episodes in enumerate(self.rounds, 1):
            score[f"return_episode_{number:02d}"] = episodes.returns.mean()
        if any(episodes.successes is not None for episodes in self.rounds):
            score["success_rate"] = self.successes.mean()
            first = self.rounds[0].successes
            score["success_rate_episode_01"] = 0 if first is None else np.mean(first)
        for number in range(listed_tasks):
            score[f"return_task_{number}"] = self.returns[number::listed_tasks].mean()
        return summarise(self.returns.tolist()) | {f"eval/{tag}": float(value) for tag, value in score.items()}


def describe(score: dict[str, float]) -> str:
    text = f"return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}"
    text += f" on {'the training' if 'eval/return_task_0' in score else 'held-out'} tasks"
    text += f" (first episode {score['eval/return_episode_01']:.1f})"
    if "eval/success_rate" in score:
        text += f", success {score['eval/success_rate']:.0%}"
    if "eval/train_return_own_context" in score:
        text += f"; on the data's tasks, {score['eval/train_return_stored_context']:.1f} with stored context"
        text += f" and {score['eval/train_return_own_context']:.1f} with its own"
    return text
