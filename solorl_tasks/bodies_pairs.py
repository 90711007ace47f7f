"""A pair is a body with a task. It holds recorded episodes, and plays and measures a policy beside them."""

import hashlib
import math
import sys
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from common import UserError
from solorl_tasks.bodies_identity import (
    Identity,
    Trained,
    as_observed,
    body_fingerprint,
    goals_of,
    task_of,
    top_speed_for,
)
from solorl_tasks.bodies_robot import Arrays, Robot, Scene, state_of
from solorl_tasks.gym_data import Demonstrations, Trajectory

TRAIN_STREAM, EVAL_STREAM, RANDOM_STREAM = range(3)  # of a pair's random numbers
MEASURES = ("normalized_distance", "success_rate", "episodic_return", "episodic_length")
Policy = Callable[[Scene], np.ndarray]  # to actions, [N, A]


class Episode(NamedTuple):
    """T steps take T + 1 rows."""

    states: np.ndarray  # [T + 1, S]
    actions: np.ndarray  # [T + 1, A]: what to do in each state
    goals: np.ndarray  # [T + 1, G, 3]
    distances: np.ndarray  # [T + 1, G]

    @classmethod
    def joined(cls, episodes: Sequence["Episode"]) -> "Episode":
        return cls(*map(np.concatenate, zip(*episodes, strict=True)))

    def fingerprint(self) -> bytes:
        """Without the distances, whose last digits depend on MuJoCo's build."""
        return hashlib.sha256(self.states.tobytes() + self.actions.tobytes() + self.goals.tobytes()).digest()


class Report(NamedTuple):
    pair: "Pair"
    outcomes: dict[str, Arrays]  # by policy: "eval" for the one examined and, where there are rewards, the references
    shown: Episode  # one of the policy's, for a video


@dataclass
class Pair:
    """A body with a task."""

    name: str
    robot: Robot
    radii: np.ndarray  # [G]; an episode succeeds, and ends, when every goal is this near
    substeps: int
    horizon: int
    tests: list[Episode] = field(default_factory=list)  # never trained on
    lessons: list[Episode] = field(default_factory=list)  # none for a pair that is only evaluated

    @property
    def identity(self) -> Identity:
        """Without goals, only its file's name tells the task."""
        name = task_of(self.name)
        return Identity(self.name, body_fingerprint(self.robot), goals_of(self.robot) or name, name)

    def count_rows(self, limit: int) -> int:
        """A limit of 0 takes all."""
        return min(limit or sys.maxsize, sum(len(lesson.states) for lesson in self.lessons))

    def rows(self, limit: int) -> Iterator[tuple[Scene, np.ndarray]]:
        """The first rows of the lessons and their actions, a few at a time, since scenes are large."""
        if count := self.count_rows(limit):
            states, actions, goals, _ = Episode.joined(self.lessons)
            for rows in np.array_split(np.arange(count), math.ceil(count / 1024)):
                yield self.robot.observe(states[rows], goals[rows]), actions[rows]

    def play(
        self,
        states: np.ndarray,
        goals: np.ndarray,
        policy: Policy,
        disturb: Callable[[np.ndarray], np.ndarray] = lambda actions: actions,
    ) -> list[Episode]:
        """An episode from each state, all at once."""
        live = np.arange(len(states))
        rows = defaultdict(list)
        while len(live):
            scene = self.robot.observe(states, goals[live])
            actions = policy(scene)
            distances = scene.distances
            for number, *row in zip(live, states, actions, goals[live], distances, strict=True):
                rows[number].append(row)
            solved = (distances <= self.radii).all(1) & bool(len(self.radii))
            going = ~solved & (len(rows[live[0]]) <= self.horizon)
            live = live[going]
            states = self.robot.step(states[going], disturb(actions[going]), self.substeps)
        return [Episode(*map(np.stack, zip(*episode, strict=True))) for episode in rows.values()]

    def attempt(self, policy: Policy) -> list[Episode]:
        """The tests, from their own starts and goals. With no goal to score, only the first, for the video."""
        tests = self.tests if len(self.radii) else self.tests[:1]
        starts = np.stack([test.states[0] for test in tests])
        goals = np.stack([test.goals[0] for test in tests])
        return self.play(starts, goals, policy)

    def outcomes(self, episodes: Sequence[Episode]) -> Arrays:
        """[episodes] for each measure. The reward is minus the mean distance from the goals."""
        usual_gap = np.mean([episode.distances[0] for episode in episodes], axis=0).sum() - self.radii.sum()
        rows = []
        for episode in episodes:
            gaps = (episode.distances[: self.horizon + 1] - self.radii).clip(0).sum(1)
            end = len(gaps) - 1 if gaps.all() else gaps.argmin()
            total = -episode.distances[1 : end + 1].mean(1).sum()
            rows.append((gaps[end] / max(usual_gap, self.radii.sum()), not gaps[end], total, end))
        return dict(zip(MEASURES, np.array(rows).T, strict=True))

    def trial(self, policy: Policy) -> tuple[Arrays, Episode]:
        """A policy's outcomes, of which there are none without goals, and an episode to show."""
        played = self.attempt(policy)
        return self.outcomes(played) if len(self.radii) else {}, played[0]

    def expert_outcomes(self) -> Arrays:
        return self.outcomes(self.tests)

    @cached_property
    def references(self) -> dict[str, Arrays]:
        """The outcomes as they were recorded, and under random actions."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), RANDOM_STREAM])
        random, _ = self.trial(lambda scene: rng.uniform(-1, 1, (len(scene.sites), self.robot.model.nu)))
        return dict(expert=self.expert_outcomes(), random=random)

    def examine(self, policy: Policy) -> Report:
        errors = [np.square(policy(self.robot.observe(test.states, test.goals)) - test.actions) for test in self.tests]
        outcomes, shown = self.trial(policy)
        references = self.references if outcomes else {}
        return Report(self, dict(eval=outcomes | dict(action_error=np.concatenate(errors))) | references, shown)


class GymPair(Pair):
    """One of Gymnasium's bodies. It has no goals, and is scored by its environment's own rewards."""

    def __init__(self, name: str, data: Demonstrations) -> None:
        super().__init__(name, Robot(data.model), np.empty(0), data.substeps, data.horizon)
        self.data = data

    @property
    def identity(self) -> Identity:
        """Its task is the environment's, whoever played it."""
        task = f"Gymnasium's {self.data.body.task}"
        return Identity(self.name, body_fingerprint(self.robot), task, task, self.data.body.top_speed)

    def episode(self, trajectory: Trajectory) -> Episode:
        actions = self.robot.to_action(trajectory.ctrl).clip(-1, 1)
        return Episode(trajectory.states, actions, np.empty((len(actions), 0, 3)), np.empty((len(actions), 0)))

    def trial(self, policy: Policy) -> tuple[Arrays, Episode]:
        robot = self.robot
        played = self.data.play(lambda states: robot.to_ctrl(policy(robot.observe(states, np.empty((1, 0, 3))))))
        return self.data.outcomes(played), self.episode(played[0])

    def expert_outcomes(self) -> Arrays:
        return self.data.outcomes(self.data.whole)


class Controller:
    """Plays a policy in a user's own loop. Without a model, it takes that of the first MjData that it is given."""

    def __init__(self, policy_for: Callable[[Robot], Policy], agent: Any, model: Any, task: dict[str, Any]) -> None:
        self.policy_for = policy_for
        self.trained: Trained = agent.seen
        self.has_clock = bool(agent.args.clock_hz)
        self.task = task
        if model is not None:
            self.attach(model)

    def attach(self, model: Any) -> None:
        self.robot = Robot(model, **self.task)
        self.policy = self.policy_for(self.robot)
        self.top_speed = top_speed_for(self.robot, self.trained, self.has_clock)

    def state_of(self, data: Any) -> np.ndarray:
        """As an evaluation gives it to the policy: on Gymnasium's bodies, no more than their observation holds."""
        return state_of(data) if self.top_speed is None else as_observed(state_of(data), self.robot, self.top_speed)

    def __call__(self, data: Any, goals: Any = ()) -> np.ndarray:
        """From an MjData, which is left as it is, and goals, [G, 3], to `ctrl`."""
        if not hasattr(self, "policy"):
            self.attach(data.model)
        count = len(self.robot.sites)
        if np.size(goals) != 3 * count:
            raise UserError(f"give x, y and z for each of the {count} goal_sites, not {np.shape(goals)}")
        scene = self.robot.observe(self.state_of(data)[None], np.reshape(goals, (1, count, 3)))
        return self.robot.to_ctrl(self.policy(scene)[0])
