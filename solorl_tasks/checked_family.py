"""A family as pearl.py meets it: with its tasks drawn and split, and with checks on all that it returns."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from common import UserError
from common.video import choose_renderer, write_picture
from solorl_tasks.checked import quieten_dm_control
from solorl_tasks.family import Family, as_array
from solorl_tasks.family_trials import try_family
from solorl_tasks.mujoco_family import Body
from solorl_tasks.task_files import TaskFiles
from solorl_tasks.transitions import Transitions


@contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except OSError as error:  # which would pass for a fault of the run directory, and lose its traceback
        raise RuntimeError("the family failed") from error


def split_tasks(family: Family, args: Any) -> tuple[np.ndarray, np.ndarray]:
    """The training tasks and the test tasks. The legacy generator gives the point robots their original goals."""
    tasks = family.draw_tasks(args.num_train_tasks + args.num_test_tasks, np.random.RandomState(args.task_seed))
    if np.ndim(tasks) != 2 or (family.held_out and len(tasks) <= args.num_train_tasks):
        raise UserError(f"{type(family).__name__}.draw_tasks must return an array of [count, P], not {np.shape(tasks)}")
    return (tasks[: args.num_train_tasks], tasks[args.num_train_tasks :]) if family.held_out else (tasks, tasks)


class CheckedFamily:
    """`args` is a script's settings.

    These are read: env_id, num_train_tasks, num_test_tasks, task_seed, horizon, old_physics and capture_video, and
    those of `TaskFiles`. Offline, the training tasks are those of `files`.

    The family gets copies, and what it returns is copied, since it may change any array in place.
    """

    def __init__(self, kind: type[Family], args: Any) -> None:
        if args.capture_video and issubclass(kind, Body):
            print(f"renderer: {choose_renderer(required=True)}")
        with users_code():
            self.family = kind()
            if args.old_physics:
                self.family.use_old_physics()
            self.train_tasks, self.test_tasks = split_tasks(self.family, args)
        self.name = kind.__name__
        self.action_size = self.family.action_size
        self.horizon = args.horizon
        self.held_out = self.family.held_out
        # Most mistakes show in a first step, so take one before a run begins.
        self.obs_size = self.reset(self.test_tasks[:1], np.random.default_rng(0)).shape[1]
        self.step(np.zeros((1, self.action_size), np.float32), np.ones(1, bool))
        quieten_dm_control()
        if args.capture_video:
            self.draw()
        if not issubclass(kind, Body):  # whose simulators are separate and seeded
            try_family(self)

        self.files = TaskFiles(args, kind.has_old_physics)
        if args.data_dir:
            self.train_tasks = self.files.tasks(size=self.test_tasks.shape[1])
        if self.held_out and any(np.isclose(self.train_tasks, task).all(1).any() for task in self.test_tasks):
            fix = "match the data's --num-train-tasks and --task-seed" if args.data_dir else "draw distinct tasks"
            raise UserError(f"a test task is also a training task: {fix}")
        tests = f"{len(self.test_tasks)} held out" if self.held_out else "no held-out set: tests use the same"
        print(f"{len(self.train_tasks)} training tasks, {tests}")
        print(f"the agent sees observations of {self.obs_size} numbers, and takes actions of {self.action_size}")
        print(f"episodes last at most {self.horizon:,} steps")

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.tasks = tasks
        self.episode_steps = 0
        with users_code():
            obs = as_array(self.family.reset(tasks.copy(), rng))
        if obs.ndim != 2 or len(obs) != len(tasks):
            found = f"for N = {len(tasks)} they are {obs.shape}"
            raise UserError(f"{self.name}.reset must return observations of [N, O], but {found}")
        self.require_finite(np.ones(len(tasks), bool), observation=obs)
        return obs

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, ...]:
        """Observations, [N, O], and then rewards, dense rewards, terminals and truncations, [N] each."""
        self.episode_steps += 1
        count = len(live)
        with users_code():
            parts = [as_array(part) for part in self.family.step(action.copy(), live.copy())]
        shapes = [np.shape(part) for part in parts]
        if shapes not in ([(count, self.obs_size), reward, (count,)] for reward in ((count,), (count, 1))):
            wanted = f"observations of [N, {self.obs_size}], rewards of [N] or [N, 1], and terminals of [N]"
            raise UserError(f"{self.name}.step must return {wanted}, but for N = {count} they are {shapes}")
        obs, reward, terminal = parts
        reward = np.reshape(reward, count)
        with users_code():
            dense_reward = as_array(self.family.dense_reward(reward.copy()))
        self.require_finite(live, observation=obs, reward=reward, dense_reward=dense_reward, terminal=terminal)
        return obs, reward, dense_reward, terminal, as_array(self.family.truncated)

    def require_finite(self, live: np.ndarray, **outputs: np.ndarray) -> None:
        """Each output is [N, ...], and is judged as the float32 that would be stored."""
        for name, values in outputs.items():
            finite = np.isfinite(np.asarray(values, np.float32)).reshape(len(live), -1).all(1)
            if (broken := live & ~finite).any():
                when = f"at step {self.episode_steps} of an episode on the task {self.tasks[broken][0]}"
                raise UserError(f"the {name} from {self.name} is not finite {when}: mend the family")

    def successes(self) -> np.ndarray | None:
        """Which of the latest episodes have succeeded, [N], if the family says."""
        return None if self.family.succeeded is None else as_array(self.family.succeeded)

    def draw(self) -> np.ndarray:
        try:
            with users_code():
                return as_array(self.family.draw())
        except NotImplementedError:
            raise UserError(f"{self.name} draws no frames: drop --capture-video, or give it a `draw`") from None

    def write_paths(self, path: Path, rounds: list[Transitions]) -> None:
        """If the family draws paths: the first and the last episode of each test task's first trial."""
        count = len(self.test_tasks)
        rounds = [steps for steps in rounds if len(steps.obs) == len(rounds[0].obs)]  # those that every trial played
        panels = []
        for title, steps in (("first episode", rounds[0]), (f"episode {len(rounds)}", rounds[-1])):
            paths = np.hstack([steps.obs[:count, :1], steps.next_obs[:count]])
            if (panel := self.family.draw_paths(self.test_tasks.copy(), paths, title)) is None:
                return
            panels.append(panel)
        path.parent.mkdir(exist_ok=True)
        write_picture(path, np.hstack(panels))

    def close(self) -> None:
        self.family.close()
