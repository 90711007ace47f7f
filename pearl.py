"""PEARL: off-policy meta-RL with a probabilistic context (Rakelly et al., 2019, https://arxiv.org/abs/1903.08254).

    python pearl.py

That learns point-robot in about six minutes on one CPU core: three seeds scored -6.7, -7.2 and -6.4 on held-out
goals, where an oracle scores -4.66 and a policy that is blind to the task -14.36.
`--preset paper` has the published settings. The default preset departs from it in
- its size: narrower networks, smaller batches and contexts, and far fewer updates, with more steps between them;
- its pace: a higher learning rate, a quicker target network and a shorter discount;
- its scale: smaller rewards, with the entropy and the KL weighted to match;
- its inference: exponential variances, and on the point robots another size of z and posterior episodes as context;
- its sparse rewards: the encoder skips unrewarded transitions, and the critics all but ignore tasks with only those;
- its offline contexts: consecutive transitions, and not scattered ones;
- its evaluation: a moving average of the weights plays the trials.
Both collect from all of an iteration's tasks at once. docs/pearl.md gives the flag and the reason for each.
"""

import copy
import ctypes
import importlib.metadata
import importlib.util
import io
import json
import math
import os
import platform
import re
import secrets
import signal
import subprocess
import sys
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common.episodes import find_files
from common.replay import free_bytes
from common.task_replay import GROWTH, TaskBuffers, Transitions, read_task, task_file
from common.video import choose_renderer, write_video


class UserError(Exception):
    """Something the user can fix. It is shown without a traceback."""


def parse_count(words: list[str]) -> int:
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(Decimal(words[0]))


Count = Annotated[  # an int that may be typed as 1e6
    int, tyro.constructors.PrimitiveConstructorSpec(1, "INT", parse_count, lambda n: type(n) is int, lambda n: [str(n)])
]


@dataclass
class Args:
    """PEARL on a family of tasks. The defaults shown are the fast preset's; each family's class overrides some."""

    preset: Literal["fast", "paper", "debug"] = "fast"
    """fast learns in minutes on a CPU, paper is the published agent, debug is a smoke test"""
    exp_name: str = Path(__file__).stem
    """the name of this experiment"""
    seed: int = 1
    """the seed of the whole run; -1 draws one"""
    device: str = "auto"
    """auto (CUDA if present), cpu, cuda:N or mps"""
    threads: int = 1
    """torch's CPU threads; 0 leaves the choice to torch"""
    compile: bool = False
    """compile the losses, with CUDA graphs on a GPU"""
    track: bool = False
    """also log to Weights & Biases"""
    wandb_project_name: str = "solorl"
    """the W&B project"""
    wandb_entity: str | None = None
    """the W&B team"""
    capture_video: bool = False
    """save the first trial of each evaluation as an mp4 file"""
    run_dir: str | None = None
    """where the run's files go; a run found there is resumed"""
    work_dir: str = "runs"
    """the folder for new runs, when --run-dir is not given"""
    eval_only: bool = False
    """evaluate the run in --run-dir and change nothing"""
    snapshot: str | None = None
    """with --eval-only: other weights in the run directory, such as best.pt or snapshots/50000.pt"""
    keep_every: Count = 0
    """environment steps between numbered snapshots of the weights; 0 keeps none"""
    checkpoint_seconds: float = 60.0
    """seconds between checkpoints"""

    # Tasks
    env_id: str = "point-robot"
    """the family: point-robot, sparse-point-robot, cheetah-dir, cheetah-vel, ant-dir, ant-goal, humanoid-dir,
    walker-rand-params or hopper-rand-params"""
    num_train_tasks: Count = 80
    """tasks to train on"""
    num_test_tasks: Count = 20
    """other tasks, to evaluate on"""
    task_seed: int = 1337
    """the seed of the tasks, which --seed does not change"""
    horizon: Count = 20
    """the time limit of an episode"""

    # Collection. Counts are steps a task, rounded up to whole episodes.
    total_timesteps: Count = 480_000
    """the step budget, over all tasks; the run ends with the iteration that reaches it"""
    initial_steps: Count = 40
    """steps on every training task before the first iteration, with z from the prior"""
    tasks_per_iteration: Count = 40
    """tasks drawn for an iteration's collection"""
    context_source: Literal[
        "task_default", "initial_pool", "posterior_only", "online_exploration_trajectories",
        "online_on_policy_trajectories",
    ] = "task_default"  # fmt: skip
    """a preset for the next four flags"""
    clear_context: bool = True
    """empty a drawn task's context buffer first"""
    prior_steps: Count = 0
    """steps with z from the prior, for the context buffer and the replay"""
    posterior_steps: Count = 40
    """then steps with z from the posterior, for both; with --clear-context, one prior episode opens them"""
    extra_steps: Count = 0
    """then more of those, for the replay alone"""
    buffer_size: Count = 1_000_000
    """the most transitions in a task's replay, and in its context buffer"""
    export_buffers: bool = False
    """when the run ends, or if it has, write each task's replay to buffers/ in the run directory"""
    data_dir: str | None = None
    """train offline from the buffers in this folder; iterations count their steps, but take none"""

    # Evaluation
    eval_every: Count = 40_000
    """steps between evaluations, or 0; the last step always has one"""
    num_eval_trials: Count = 20
    """trials on each test task; each starts with no context"""
    trial_steps: Count = 60
    """a trial plays whole episodes until it has this many steps, and its last episode is scored"""
    prior_episodes: Count = 1
    """a trial's first episodes, whose z comes from the prior"""
    policy_average: Count = 500
    """evaluate the encoder's and the policy's weights averaged over about this many updates; 1 takes the newest"""
    target_return: float | None = None
    """stop once an evaluation scores this much"""

    # Task inference
    latent_size: Count = 16
    """the size of z"""
    encoder_width: Count = 64
    """the width of the context encoder's hidden layers"""
    context_size: Count = 32
    """transitions that a posterior is inferred from in training; keep it near what a trial gives"""
    consecutive_context: bool = True
    """offline, take those in a row, like a trial's; scattered ones give the task away by where the data went"""
    next_obs_in_context: bool = False
    """show the encoder the next observation, which it needs when tasks differ in their dynamics"""
    recurrent: bool = False
    """read the context in order with an LSTM, instead of multiplying a Gaussian for each transition"""
    information_bottleneck: bool = True
    """infer a distribution over z and pull it toward the prior; without, z is the mean of the encoder's outputs"""
    log_variance: bool = True
    """take a factor's variance as the exponential of the encoder's output, instead of its softplus"""
    kl_weight: float = 1e-5
    """the strength of that pull"""
    skip_unrewarded: bool = False
    """for sparse rewards: the encoder skips transitions with a reward of 0, and with none left gives the prior"""
    unrewarded_weight: float = 1.0
    """the weight in the critics' loss of a task whose context holds no reward, and so says little about it"""

    # SAC
    hidden_dim: Count = 64
    """the width of the policy's and the critics' hidden layers"""
    num_layers: Count = 3
    """hidden layers in every network"""
    updates_per_iteration: Count = 100
    """gradient steps after each collection"""
    meta_batch: Count = 32
    """tasks in an update"""
    batch_size: Count = 8
    """transitions for each of them"""
    learning_rate: float = 2e-3
    """Adam's learning rate"""
    gamma: float = 0.9
    """the discount; point-robot takes 0.5"""
    tau: float = 0.05
    """how far the target network moves in an update"""
    reward_scale: float = 3.0
    """multiplies the critics' rewards, so a larger one weakens the entropy bonus and the KL"""
    alpha: float = 0.02
    """the temperature, or weight of the policy's entropy; only its ratio to --reward-scale shapes the best policy"""
    autotune: bool = False
    """learn the temperature, starting from --alpha"""
    bc_weight: float = 0.0
    """the weight of the squared distance between the policy's action and the stored one, for offline data"""


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, encoder_width=200, hidden_dim=300, num_layers=3, batch_size=256, learning_rate=3e-4, tau=0.005,
        gamma=0.99, alpha=1.0, reward_scale=5.0, kl_weight=0.1, initial_steps=2_000, tasks_per_iteration=5,
        prior_steps=400, posterior_steps=0, extra_steps=600, updates_per_iteration=4_000, meta_batch=16,
        context_size=256, num_eval_trials=1, eval_every=25_000, log_variance=False, latent_size=5,
        policy_average=1, skip_unrewarded=False, unrewarded_weight=1.0, consecutive_context=False,
    ),
    "debug": dict(
        total_timesteps=2_000, eval_every=1_000, num_train_tasks=10, num_test_tasks=2, horizon=10, initial_steps=20,
        tasks_per_iteration=5, prior_steps=20, posterior_steps=0, extra_steps=20, num_eval_trials=2, trial_steps=30,
        prior_episodes=1, encoder_width=16, hidden_dim=16, context_size=8, meta_batch=4, batch_size=8,
        updates_per_iteration=40, policy_average=10,
    ),
}
PAPER_POINT = dict(initial_steps=200, updates_per_iteration=1_000, num_eval_trials=20, reward_scale=100.0)
PAPER_RANDOM_PARAMETERS = dict(total_timesteps=2_580_000, meta_batch=10, context_size=100, num_eval_trials=2)
PAPER: dict[str, dict[str, Any]] = {  # each budget is 500 iterations
    "point-robot": PAPER_POINT | dict(total_timesteps=1_016_000, prior_steps=200, extra_steps=200, context_size=64),
    "sparse-point-robot": PAPER_POINT | dict(
        total_timesteps=5_016_000, tasks_per_iteration=10, prior_steps=100, posterior_steps=900, extra_steps=0,
        context_size=1024, gamma=0.9, kl_weight=1.0,
    ),
    "cheetah-dir": dict(
        total_timesteps=5_004_000, prior_steps=1_000, extra_steps=1_000, updates_per_iteration=2_000, meta_batch=4,
        num_eval_trials=4,
    ),
    "cheetah-vel": dict(total_timesteps=2_700_000, updates_per_iteration=2_000, context_size=100),
    "ant-dir": dict(total_timesteps=2_504_000, meta_batch=4, num_eval_trials=4),
    "ant-goal": dict(total_timesteps=2_800_000, meta_batch=10, kl_weight=1.0),
    "humanoid-dir": dict(total_timesteps=2_700_000),
    "walker-rand-params": PAPER_RANDOM_PARAMETERS,
    "hopper-rand-params": PAPER_RANDOM_PARAMETERS,
}
CONTEXT_SOURCES = {  # whether the context is cleared, and which of the three phases run
    "initial_pool": (False, 0, 0, 1),
    "posterior_only": (False, 0, 1, 0),
    "online_exploration_trajectories": (True, 1, 0, 1),
    "online_on_policy_trajectories": (True, 1, 1, 0),
}
MAY_BE_ZERO = {
    "seed", "task_seed", "threads", "keep_every", "checkpoint_seconds", "eval_every", "prior_steps", "posterior_steps",
    "extra_steps", "kl_weight", "learning_rate", "gamma", "bc_weight", "unrewarded_weight",
}
# fmt: on
PHASES = ("prior_steps", "posterior_steps", "extra_steps")


# ---- Command line: a flag beats the preset, whose values may differ by family ----


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those."""
    names = {word[2:].split("=")[0].replace("-", "_").removeprefix("no_") for word in argv if word.startswith("--")}
    return {name: value for name, value in vars(tyro.cli(Args, args=argv)).items() if name in names}


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="cheetah-dir", autotune=True)`."""
    flags = {name: value for name, value in flags.items() if value is not None}
    stored, eval_only = stored_settings(flags.get("run_dir")), flags.get("eval_only")
    if eval_only and not stored:
        raise UserError("--eval-only needs a --run-dir that holds a run")
    if flags.get("seed", -1) == -1:
        flags["seed"] = stored.get("seed", secrets.randbelow(1_000_000) if "seed" in flags else Args.seed)

    # A command that describes no experiment takes the stored one. Any other must describe it in full.
    if stored and (eval_only or flags.keys() <= MAY_CHANGE | {"seed", "total_timesteps"}):
        if eval_only:
            stored.update(device="auto", compile=False, track=False, capture_video=False, export_buffers=False)
        return checked(Args(**stored | flags))
    preset, env_id = flags.get("preset", Args.preset), flags.get("env_id", Args.env_id)
    defaults = family_of(env_id).defaults | PRESETS[preset] | (PAPER.get(env_id, {}) if preset == "paper" else {})
    if (source := CONTEXT_SOURCES.get(flags.get("context_source", ""))) and "data_dir" not in flags:
        steps = max(defaults.get(name, getattr(Args, name)) for name in PHASES)
        defaults |= dict(zip(PHASES, (steps * runs for runs in source[1:]), strict=True), clear_context=source[0])
    args = checked(Args(**defaults | flags))
    if unused := flags.keys() & without_effect(args):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect with these settings")
    if args.clear_context and 0 < max(args.posterior_steps, args.extra_steps) <= args.horizon:
        print("note: a posterior phase opens with a prior episode, so give it more steps than --horizon")
    return args


def without_effect(args: Args) -> set[str]:
    conditions = {
        ("num_train_tasks", "num_test_tasks", "task_seed"): not family_of(args.env_id).held_out,
        ("initial_steps", "context_source", "clear_context"): args.data_dir,
        ("consecutive_context",): args.recurrent or not args.data_dir,
        ("target_return",): not args.eval_every,
        ("kl_weight", "log_variance"): not args.information_bottleneck,
    }
    return {name for names, idle in conditions.items() if idle for name in names}


def checked(args: Args) -> Args:
    for name, value in vars(args).items():
        if type(value) not in (int, float) or name == "target_return":
            continue
        if not (0 < value < math.inf or (value == 0 and name in MAY_BE_ZERO)):
            raise UserError(
                f"{flag(name)} must be {'zero or more' if name in MAY_BE_ZERO else 'positive'}, not {value}"
            )
    problems = {
        "--gamma and --tau must be at most 1": max(args.gamma, args.tau) > 1,
        "--task-seed must be below 2 ** 32": args.task_seed >= 2**32,
        "--target-return must be a finite number": not math.isfinite(args.target_return or 0),
        "--snapshot goes with --eval-only": args.snapshot and not args.eval_only,
        "--eval-only writes no buffers: drop it, or --export-buffers": args.eval_only and args.export_buffers,
        "an iteration would have no steps: raise --prior-steps, --posterior-steps or --extra-steps": (
            not any(getattr(args, name) for name in PHASES)
        ),
        "a cleared context would stay empty: give --prior-steps or --posterior-steps, or --no-clear-context": (
            args.clear_context and not (args.prior_steps or args.posterior_steps or args.data_dir)
        ),
        "a trial would end before it adapts: raise --trial-steps above --prior-episodes times --horizon": (
            args.trial_steps <= args.prior_episodes * args.horizon
        ),
    }
    for message in (message for message, applies in problems.items() if applies):
        raise UserError(message)
    return args


# ---- Task families ----
# A task is a vector of P numbers, which the agent never sees. A family plays N episodes at once, each with its task.


class Family:
    action_size: int  # actions lie between -1 and 1
    held_out = True  # false for a fixed list of tasks, which then serves for training and for testing
    defaults: ClassVar[dict[str, Any]] = {}  # of `Args`

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        """[count, P]"""
        raise NotImplementedError

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Tasks, [N, P], to first observations, [N, O]."""
        raise NotImplementedError

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Actions, [N, A], to observations, rewards and terminals. What is returned for ended episodes is ignored."""
        raise NotImplementedError

    def dense_reward(self, reward: np.ndarray) -> np.ndarray:
        """What the critics learn from, for the step just taken. Contexts and scores never see it."""
        return reward

    def draw(self) -> np.ndarray:
        """The first of the N episodes, as an RGB frame."""
        raise UserError("this family draws no frames: drop --capture-video")

    def close(self) -> None:
        pass


class PointRobot(Family):
    """A point on a plane is paid minus its distance from a hidden goal."""

    action_size = 2
    defaults: ClassVar = dict(gamma=0.5)  # the best move does not depend on later ones

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.uniform(-1, 1, (count, 2))

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.goals, self.position = tasks, rng.uniform(-1, 1, tasks.shape)
        return self.position

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.position = self.position + 0.1 * action
        self.distance = np.linalg.norm(self.position - self.goals, axis=1)
        return self.position, -self.distance, np.zeros_like(live)

    def draw(self) -> np.ndarray:
        return draw_paths(self.goals[:1], self.position[:1, None], "point and goal")


class SparsePointRobot(PointRobot):
    """The goals lie on a half circle, and pay only from nearby."""

    defaults: ClassVar = dict(
        total_timesteps=2_400_000, eval_every=400_000, initial_steps=200, prior_steps=100, posterior_steps=300,
        trial_steps=400, prior_episodes=5, latent_size=1, encoder_width=48, context_size=96, meta_batch=24,
        kl_weight=2e-3, alpha=0.05, gamma=0.6, skip_unrewarded=True, unrewarded_weight=3e-3,
    )  # fmt: skip

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.permutation(unit_vectors(np.linspace(0, np.pi, count)))

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.goals, self.position = tasks, np.zeros_like(tasks)
        return self.position

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        obs, _, terminal = super().step(action, live)
        return obs, (1 - self.distance) * (self.distance <= 0.2), terminal

    def dense_reward(self, reward: np.ndarray) -> np.ndarray:
        return -self.distance


def unit_vectors(angles: np.ndarray) -> np.ndarray:
    return np.stack([np.cos(angles), np.sin(angles)], axis=1)


def draw_paths(goals: np.ndarray, paths: np.ndarray, title: str) -> np.ndarray:
    """Goals, [N, 2], as rings, and paths, [N, T, 2], as lines that end in a dot."""
    image = Image.new("RGB", (400, 400), "white")
    pen = ImageDraw.Draw(image)
    pen.rectangle((60, 60, 340, 340), fill="gainsboro")  # from -1 to 1
    scale = np.array([140, -140])
    for number, (goal, path) in enumerate(zip(200 + scale * goals, 200 + scale * paths, strict=True)):
        colour = f"hsl({360 * number // len(goals)}, 80%, 40%)"
        pen.circle(goal.tolist(), 9, outline=colour, width=2)
        pen.line(path.ravel().tolist(), colour, width=2)
        pen.circle(path[-1].tolist(), 4, fill=colour)
    pen.text((10, 10), title, "black", font_size=18)
    return np.asarray(image)


class Body(Family):
    """Gymnasium's MuJoCo models and first states, with PEARL's observations, rewards and terminals."""

    gym_id: str
    frame_skip = 5
    defaults: ClassVar = dict(
        num_train_tasks=100, num_test_tasks=30, horizon=200, total_timesteps=500_000, eval_every=50_000,
        initial_steps=1_000, tasks_per_iteration=5, prior_steps=200, extra_steps=400, num_eval_trials=1,
        trial_steps=600, prior_episodes=2, posterior_steps=0, updates_per_iteration=1_000, gamma=0.97, tau=0.02,
        reward_scale=1.0, alpha=0.1, kl_weight=0.01, latent_size=5, hidden_dim=128, num_layers=2, context_size=64,
        meta_batch=16, batch_size=16, learning_rate=1e-3,
    )  # fmt: skip

    def __init__(self) -> None:
        self.sims: list[Any] = []
        self.provide(1)
        self.action_size = self.sims[0].model.nu

    def provide(self, count: int) -> None:
        import mujoco

        options: dict[str, Any] = dict(render_mode="rgb_array", width=256, height=256, frame_skip=self.frame_skip)
        with ExitStack() as stack:  # or each copy of a model repeats MuJoCo's notices about its old attributes
            stack.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(lambda _: None)
            self.sims += [gym.make(self.gym_id, **options).unwrapped for _ in range(len(self.sims), count)]

    def reset(self, tasks: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        self.provide(len(tasks))
        self.tasks, sims = tasks, self.sims[: len(tasks)]
        for sim, task in zip(sims, tasks, strict=True):
            self.set_task(sim, task)
            sim.reset(seed=int(rng.integers(2**31)))
        self.obs = np.stack([self.observe(sim.data) for sim in sims])
        return self.obs

    def step(self, action: np.ndarray, live: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self.obs, reward, terminal = self.obs.copy(), np.zeros(len(live)), np.zeros_like(live)
        low, high = self.sims[0].model.actuator_ctrlrange.T
        controls = low + (action + 1) / 2 * (high - low)
        for index in np.flatnonzero(live):
            sim = self.sims[index]
            before = np.array(self.position(sim))
            sim.do_simulation(controls[index], self.frame_skip)
            reward[index] = self.reward(sim.data, (self.position(sim) - before) / sim.dt, self.tasks[index])
            self.obs[index], terminal[index] = self.observe(sim.data), not self.healthy(sim.data)
        return self.obs, reward, terminal

    def set_task(self, sim: Any, task: np.ndarray) -> None:
        """For tasks that change the dynamics."""

    def position(self, sim: Any) -> np.ndarray:
        """The point whose velocity `reward` is given."""
        return sim.data.qpos[:1]

    def observe(self, data: Any) -> np.ndarray:
        raise NotImplementedError

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        raise NotImplementedError

    def healthy(self, data: Any) -> bool:
        return True

    def draw(self) -> np.ndarray:
        return self.sims[0].render()

    def close(self) -> None:
        for sim in self.sims:
            sim.close()


TWO_DIRECTIONS = Body.defaults | dict(
    total_timesteps=200_000, eval_every=20_000, initial_steps=2_000, tasks_per_iteration=4, meta_batch=4, batch_size=48,
    updates_per_iteration=600, num_eval_trials=5,
)  # fmt: skip


class CheetahVel(Body):
    gym_id = "HalfCheetah-v5"

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return rng.uniform(0, 3, (count, 1))

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[1:], data.qvel, data.body("torso").xpos])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return -abs(velocity[0] - task[0]) - 0.05 * data.ctrl @ data.ctrl


class CheetahDir(CheetahVel):
    held_out, defaults = False, TWO_DIRECTIONS

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return np.array([[-1.0], [1.0]])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity[0] * task[0] - 0.05 * data.ctrl @ data.ctrl


class Ant(Body):
    gym_id = "Ant-v5"

    def position(self, sim: Any) -> np.ndarray:
        return sim.data.body("torso").xpos[:2]

    def contact_cost(self, data: Any) -> float:
        return 5e-4 * np.square(data.cfrc_ext.clip(-1, 1)).sum()


class AntDir(Ant):
    held_out, defaults = False, TWO_DIRECTIONS

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return np.array([[1.0, 0.0], [-1.0, 0.0]])

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[2:], data.qvel])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity @ task + 1 - 0.5 * data.ctrl @ data.ctrl - self.contact_cost(data)

    def healthy(self, data: Any) -> bool:
        return 0.2 <= data.qpos[2] <= 1 and bool(np.isfinite(self.observe(data)).all())


class AntGoal(Ant):
    defaults: ClassVar = Body.defaults | dict(num_train_tasks=150)

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        turns, areas = rng.uniform(size=(count, 2)).T
        return unit_vectors(2 * np.pi * turns) * 3 * np.sqrt(areas[:, None])

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos, data.qvel, data.cfrc_ext.clip(-1, 1).ravel()])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        distance = np.abs(data.body("torso").xpos[:2] - task).sum()
        return -distance - 0.1 * data.ctrl @ data.ctrl - self.contact_cost(data)


class HumanoidDir(Body):
    gym_id = "Humanoid-v5"

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        return unit_vectors(rng.uniform(0, 2 * np.pi, count))

    def position(self, sim: Any) -> np.ndarray:
        return np.average(sim.data.xipos[:, :2], axis=0, weights=sim.model.body_mass)

    def observe(self, data: Any) -> np.ndarray:
        parts = data.qpos[2:], data.qvel, data.cinert, data.cvel, data.qfrc_actuator, data.cfrc_ext
        return np.concatenate(parts, axis=None)

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        impact = min(5e-7 * np.square(data.cfrc_ext).sum(), 10)
        return 1.25 * velocity @ task + 5 - 0.1 * data.ctrl @ data.ctrl - impact

    def healthy(self, data: Any) -> bool:
        return 1 <= data.qpos[2] <= 2


class WalkerRandParams(Body):
    """A task scales each element of these arrays of the model, by the base to a power between -3 and 3."""

    BASES: ClassVar = dict(body_mass=1.5, body_inertia=1.5, dof_damping=1.3, geom_friction=1.5)
    gym_id = "Walker2d-v5"
    defaults: ClassVar = Body.defaults | dict(
        num_train_tasks=40, num_test_tasks=10, num_eval_trials=2, next_obs_in_context=True
    )

    def __init__(self) -> None:
        super().__init__()
        self.unscaled = {name: getattr(self.sims[0].model, name).copy() for name in self.BASES}

    def draw_tasks(self, count: int, rng: np.random.RandomState) -> np.ndarray:
        bases = np.repeat(list(self.BASES.values()), [array.size for array in self.unscaled.values()])
        return bases ** rng.uniform(-3, 3, (count, len(bases)))

    def set_task(self, sim: Any, task: np.ndarray) -> None:
        import mujoco

        for name, array in self.unscaled.items():
            scales, task = np.split(task, [array.size])
            getattr(sim.model, name)[:] = array * scales.reshape(array.shape)
        mujoco.mj_setConst(sim.model, sim.data)  # the contact solver has constants that follow from the masses

    def observe(self, data: Any) -> np.ndarray:
        return np.concatenate([data.qpos[1:], data.qvel.clip(-10, 10)])

    def reward(self, data: Any, velocity: np.ndarray, task: np.ndarray) -> float:
        return velocity[0] + 1 - 1e-3 * data.ctrl @ data.ctrl

    def healthy(self, data: Any) -> bool:
        return 0.8 < data.qpos[1] < 2 and abs(data.qpos[2]) < 1


class HopperRandParams(WalkerRandParams):
    gym_id, frame_skip = "Hopper-v5", 4

    def healthy(self, data: Any) -> bool:
        bounded = (np.abs(np.concatenate([data.qpos[2:], data.qvel])) < 100).all()
        return data.qpos[1] > 0.7 and abs(data.qpos[2]) < 0.2 and bool(bounded)


FAMILIES: dict[str, type[Family]] = {
    "point-robot": PointRobot,
    "sparse-point-robot": SparsePointRobot,
    "cheetah-dir": CheetahDir,
    "cheetah-vel": CheetahVel,
    "ant-dir": AntDir,
    "ant-goal": AntGoal,
    "humanoid-dir": HumanoidDir,
    "walker-rand-params": WalkerRandParams,
    "hopper-rand-params": HopperRandParams,
}


def family_of(env_id: str) -> type[Family]:
    if env_id not in FAMILIES:
        raise UserError(f"unknown family {env_id!r}: try {', '.join(FAMILIES)}")
    return FAMILIES[env_id]


def make_env(args: Args) -> Family:
    if args.capture_video and issubclass(family_of(args.env_id), Body):
        try:
            print(f"renderer: {choose_renderer(required=True)}")
        except ValueError as error:
            raise UserError(str(error)) from error
    return family_of(args.env_id)()


def split_tasks(env: Family, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """The training tasks and the test tasks. The legacy generator gives the point robots their original goals."""
    tasks = env.draw_tasks(args.num_train_tasks + args.num_test_tasks, np.random.RandomState(args.task_seed))
    return (tasks[: args.num_train_tasks], tasks[args.num_train_tasks :]) if env.held_out else (tasks, tasks)


# ---- Networks ----
# N tasks have C rows of context and B rows of replay each. A row is a transition, with the columns of `Transitions`.


def mlp(inputs: int, width: int, depth: int, outputs: int, output_bound: float = 3e-3) -> nn.Sequential:
    """It starts as the reference does, whose bound follows a layer's outputs rather than its inputs."""
    *hidden, last = (nn.Linear(*sizes) for sizes in pairwise([inputs, *[width] * depth, outputs]))
    for layer in hidden:
        nn.init.uniform_(layer.weight, -(width**-0.5), width**-0.5)
        nn.init.constant_(layer.bias, 0.1)
    for parameter in last.parameters():
        nn.init.uniform_(parameter, -output_bound, output_bound)
    return nn.Sequential(*(part for layer in hidden for part in (layer, nn.ReLU())), last)


def product_of_gaussians(mean: Tensor, variance: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """[N, C, Z] to [N, Z], over the factors that are valid, [N, C, 1]. The prior counts only if none is."""
    precision = valid / variance
    total = precision.sum(1) + ~valid.any(1)
    return (mean * precision).sum(1) / total, 1 / total


def kl_from_prior(mean: Tensor, variance: Tensor) -> Tensor:
    """Summed over z and over the tasks, as in the reference, although the critics' loss is a mean."""
    return 0.5 * (variance + mean.square() - 1 - variance.log()).sum()


class ContextEncoder(nn.Module):
    def __init__(self, widths: list[int], args: Args) -> None:
        super().__init__()
        # It reads a row's first columns, which end before the dense reward.
        self.inputs = sum(widths[: 4 if args.next_obs_in_context else 3])
        self.bottleneck, self.log_variance = args.information_bottleneck, args.log_variance
        self.reward_column, self.skip_unrewarded = sum(widths[:2]), args.skip_unrewarded
        width, outputs = args.encoder_width, args.latent_size * (2 if self.bottleneck else 1)
        layers = mlp(self.inputs, width, args.num_layers, outputs)
        self.trunk, self.head = layers[:-1], layers[-1]
        self.lstm = nn.LSTMCell(width, width) if args.recurrent else None

    def forward(self, rows: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The posterior's mean and variance, [N, Z]. With sizes, [N], only that many rows of each task count."""
        features = self.trunk(rows[..., : self.inputs])
        valid = torch.ones_like(features[..., :1], dtype=torch.bool)
        if sizes is not None:
            valid = valid.cumsum(1) <= sizes[:, None, None]
        if self.skip_unrewarded:
            valid = valid & (rows[..., self.reward_column, None] != 0)
        if self.lstm:  # its last state gives the only factor
            hidden = cell = torch.zeros_like(features[:, 0])
            for feature, counts in zip(features.unbind(1), valid.unbind(1), strict=True):
                next_hidden, next_cell = self.lstm(feature, (hidden, cell))
                hidden, cell = next_hidden.where(counts, hidden), next_cell.where(counts, cell)
            features, valid = hidden[:, None], valid.any(1, keepdim=True)
        outputs = self.head(features)
        if not self.bottleneck:
            mean = (outputs * valid).sum(1) / valid.sum(1).clamp(min=1)
            return mean, torch.zeros_like(mean)
        mean, raw_variance = outputs.chunk(2, dim=-1)
        variance = raw_variance.clamp(max=16).exp() if self.log_variance else F.softplus(raw_variance)
        return product_of_gaussians(mean, variance.clamp(min=1e-7), valid)


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action, [..., A], and its log density, [..., 1]."""
    action = (mean + log_std.exp() * noise).tanh()
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - (1 - action.square() + 1e-6).log()
    return action, log_density.sum(-1, keepdim=True)


def with_z(obs: Tensor, z: Tensor) -> Tensor:
    """[N * B, O] and [N, Z] to [N * B, O + Z]."""
    return torch.cat([obs, z.repeat_interleave(len(obs) // len(z), dim=0)], dim=1)


# ---- PEARL ----


class Adam:
    """torch's fused kernel, called directly: on small networks, torch.optim's bookkeeping outlasts the step itself."""

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, beta: float = 0.9, eps: float = 1e-8) -> None:
        self.weights = [weight for weight in weights if weight.requires_grad]
        self.means, self.squares = ([torch.zeros_like(weight) for weight in self.weights] for _ in range(2))
        self.count = self.weights[0].new_zeros(())
        self.options: dict[str, Any] = dict(lr=learning_rate, beta1=beta, beta2=0.999, eps=eps, weight_decay=0.0)
        self.options.update(amsgrad=False, maximize=False)

    @torch.no_grad()
    def step(self, gradients: Iterable[Tensor]) -> None:
        laid_out = [gradient.contiguous() for gradient in gradients]  # the kernel ignores strides
        counts = [self.count.add_(1)] * len(laid_out)
        torch._fused_adam_(self.weights, laid_out, self.means, self.squares, [], counts, **self.options)

    def state_dict(self) -> dict[str, Any]:
        return dict(tensors=[self.count, *self.means, *self.squares])

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for tensor, saved in zip(self.state_dict()["tensors"], state["tensors"], strict=True):
            tensor.copy_(saved)


class Agent(nn.Module):
    """SAC with a value network, in which every network also sees z, a guess at the task."""

    def __init__(self, obs_size: int, action_size: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.widths = args, device, Transitions.widths(obs_size, action_size)
        inputs, shape = obs_size + args.latent_size, (args.hidden_dim, args.num_layers)
        self.encoder = ContextEncoder(self.widths, args)
        self.critics = nn.ModuleList(mlp(inputs + action_size, *shape, 1) for _ in range(2))
        self.value = mlp(inputs, *shape, 1)
        self.target_value = copy.deepcopy(self.value).requires_grad_(False)
        self.policy = mlp(inputs, *shape, 2 * action_size, output_bound=1e-3)
        self.averages: Any = copy.deepcopy(nn.ModuleList([self.encoder, self.policy])).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.to(device)
        groups = (
            [*self.encoder.parameters(), *self.critics.parameters()],
            [*self.value.parameters(), *self.policy.parameters(), *([self.log_alpha] if args.autotune else [])],
        )
        self.optimizers = [Adam(group, args.learning_rate) for group in groups]
        self.followers = [  # slow weights, those that they follow, and the rate
            (weights_of(self.target_value), weights_of(self.value), args.tau),
            (weights_of(self.averages), weights_of(self.encoder, self.policy), 1 / args.policy_average),
        ]
        compiled: Any = partial(torch.compile, mode="reduce-overhead", fullgraph=True)
        self.losses: list[Any] = [
            compiled(loss) if args.compile else loss for loss in (self.critic_loss, self.actor_loss)
        ]

    def columns(self, rows: Tensor) -> Transitions:
        return Transitions(*rows.split(self.widths, dim=-1))

    def random(self, draw: Callable[..., np.ndarray], *shape: int) -> Tensor:
        """Episodes take their random numbers from NumPy, so that evaluating leaves torch's generator alone."""
        return torch.from_numpy(draw(shape, dtype=np.float32)).to(self.device)

    def prior_z(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.random(rng.standard_normal, count, self.args.latent_size) * self.args.information_bottleneck

    @torch.no_grad()
    def posterior_z(self, context: Tensor, rng: np.random.Generator, sizes: Tensor | None = None) -> Tensor:
        mean, variance = self.encoder(context, sizes)
        return mean + variance.sqrt() * self.random(rng.standard_normal, *mean.shape)

    def distribution(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy(inputs).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)

    @torch.inference_mode()
    def act(self, obs: np.ndarray, z: Tensor, rng: np.random.Generator | None) -> np.ndarray:
        """[N, O] to [N, A]. With no generator, the actions are deterministic."""
        mean, log_std = self.distribution(with_z(torch.from_numpy(obs).to(z), z))
        noise = log_std.exp() * self.random(rng.standard_normal, *mean.shape) if rng else 0
        return (mean + noise).tanh().numpy(force=True)

    def q_values(self, inputs: Tensor, action: Tensor) -> list[Tensor]:
        inputs = torch.cat([inputs, action], dim=-1)
        return [critic(inputs) for critic in self.critics]

    def critic_loss(self, context: Tensor, batch: Transitions) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The only loss that reaches the encoder. Also returns z, [N, Z], and metrics."""
        args, (mean, variance) = self.args, self.encoder(context)
        z, kl = mean, mean.new_zeros(())
        if args.information_bottleneck:
            z, kl = mean + variance.sqrt() * torch.randn_like(mean), kl_from_prior(mean, variance)
        with torch.no_grad():
            future = (1 - batch.terminated) * self.target_value(with_z(batch.next_obs, z))
            target = args.reward_scale * batch.dense_reward + args.gamma * future  # [N * B, 1]
        q1, q2 = self.q_values(with_z(batch.obs, z), batch.action)
        errors = ((q1 - target).square() + (q2 - target).square()).view(len(z), -1).mean(1)  # [N]
        qf_loss = errors.where(self.columns(context).reward.any((1, 2)), args.unrewarded_weight * errors).mean()
        metrics = dict(qf_loss=qf_loss, qf_values=q1.mean(), kl=kl, z_variance=variance.mean())
        return qf_loss + args.kl_weight * kl, z.detach(), {name: value.detach() for name, value in metrics.items()}

    def actor_loss(self, z: Tensor, batch: Transitions) -> tuple[Tensor, dict[str, Tensor]]:
        """The losses of the value network, the policy and the temperature. No two reach the same weights."""
        inputs, alpha = with_z(batch.obs, z), self.log_alpha.detach().exp()
        mean, log_std = self.distribution(inputs)
        action, log_density = squashed_sample(mean, log_std, torch.randn_like(mean))
        soft_value = torch.minimum(*self.q_values(inputs, action)) - alpha * log_density  # [N * B, 1]
        vf_loss = F.mse_loss(self.value(inputs), soft_value.detach())
        policy_loss = -soft_value.mean() + 1e-3 * (mean.square().mean() + log_std.square().mean())
        if self.args.bc_weight:
            policy_loss = policy_loss + self.args.bc_weight * F.mse_loss(mean.tanh(), batch.action)
        entropy = -log_density.detach().mean()
        alpha_loss = self.log_alpha * (entropy + mean.shape[-1])  # aims at an entropy of -1 a dimension
        metrics = dict(vf_loss=vf_loss.detach(), actor_loss=policy_loss.detach(), entropy=entropy, alpha=alpha)
        return vf_loss + policy_loss + alpha_loss, metrics

    def context_slots(self, buffers: TaskBuffers, tasks: Tensor, draws: Tensor) -> Tensor:
        """Random numbers, [N, C], to slots, which are scattered or consecutive."""
        args, slots = self.args, buffers.choose(tasks, draws)
        if args.recurrent or (args.data_dir and args.consecutive_context):
            return (slots[:, :1] + torch.arange(slots.shape[1], device=self.device)) % buffers.sizes[tasks, None]
        return slots

    def stored_z(self, contexts: TaskBuffers, tasks: Tensor, rng: np.random.Generator) -> Tensor:
        tasks = tasks.to(self.device)
        slots = self.context_slots(contexts, tasks, self.random(rng.random, len(tasks), self.args.context_size))
        return self.posterior_z(contexts.read(tasks, slots), rng)

    def sample(self, replay: TaskBuffers, contexts: TaskBuffers) -> tuple[Tensor, Transitions]:
        """Offline, the two buffers are one, and the batch leaves out the context's rows."""
        args, device = self.args, self.device
        tasks = torch.randint(len(replay.sizes), (args.meta_batch,), device=device)
        slots = self.context_slots(contexts, tasks, torch.rand(len(tasks), args.context_size, device=device))
        draws = torch.rand(len(tasks), args.batch_size, device=device)
        rows = replay.read(tasks, replay.choose(tasks, draws, avoid=slots if replay is contexts else None))
        return contexts.read(tasks, slots), self.columns(rows.flatten(0, 1))

    def update(self, context: Tensor, batch: Transitions) -> dict[str, Tensor]:
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, z, critic_metrics = self.losses[0](context, batch)
        descend(self.optimizers[0], loss)
        loss, actor_metrics = self.losses[1](z, batch)
        descend(self.optimizers[1], loss)
        with torch.no_grad():
            for slow, online, rate in self.followers:
                torch._foreach_lerp_(slow, online, rate)
        return {f"losses/{name}": value for name, value in (critic_metrics | actor_metrics).items()}

    def averaged(self) -> "Agent":
        """A copy to evaluate."""
        other = copy.deepcopy(self)
        other.encoder, other.policy = other.averages
        return other


def weights_of(*networks: nn.Module) -> list[Tensor]:
    return [weight for network in networks for weight in network.parameters()]


def descend(optimizer: Adam, loss: Tensor) -> None:
    optimizer.step(torch.autograd.grad(loss, optimizer.weights))  # the policy's loss must leave the critics alone


# ---- Run bookkeeping: the same text in every script ----

FORMAT = 1
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every"}
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")


def set_up_torch(args: Args) -> torch.device:
    if args.seed >= 2**63 or args.threads >= 2**15:
        raise UserError("--seed must be below 2 ** 63, and --threads below 2 ** 15")
    name = ("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device
    try:
        (torch.compile(torch.cos) if args.compile else torch.cos)(torch.zeros(1, device=name)).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        fix = " with --compile: install a C++ compiler, or drop that flag" if args.compile else ": use --device cpu"
        raise UserError(f"device {name} does not work here{fix}") from error
    if args.track and not importlib.util.find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")
    if platform.libc_ver()[0] == "glibc":  # keep freed batches in the heap, instead of faulting them in again
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    torch.set_float32_matmul_precision("high" if args.compile and name.startswith("cuda") else "highest")  # TF32
    torch.set_num_threads(args.threads or torch.get_num_threads())
    torch.manual_seed(args.seed)
    return torch.device(name)


def require_finite(**values: Tensor | float) -> None:
    for name, value in values.items():
        if not math.isfinite(value.sum() if isinstance(value, Tensor) else value):
            raise UserError(f"{name} is not finite: check the environment's output, or lower the learning rates")


def stored_settings(run_dir: str | None) -> dict[str, Any]:
    if not run_dir or not (path := Path(run_dir, "args.json")).exists():
        return {}
    with suppress(ValueError, AttributeError):
        if (settings := json.loads(path.read_bytes())).keys() == vars(Args()).keys():
            return settings
    raise UserError(f"{path} is damaged or from another script: restore it, or use another --run-dir")


def check_settings(args: Args, free: set[str]) -> None:
    old, new = stored_settings(args.run_dir), vars(args)
    changed = [name for name in old if name not in MAY_CHANGE | free and old[name] != new[name]]
    if changes := "; ".join(f"{flag(name)} was {old[name]}, not {new[name]}" for name in changed):
        raise UserError(f"{args.run_dir} has other settings ({changes}): match them, or use another --run-dir")


def write_atomically(path: Path, content: bytes | dict[str, Any], backup: Path | None = None) -> None:
    if isinstance(content, dict):  # serialised in memory, because torch.save obscures a full disk
        torch.save(content | {"format": FORMAT}, buffer := io.BytesIO())
        content = buffer.getvalue()
    path.parent.mkdir(exist_ok=True)
    with (partial_path := path.with_suffix(".partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if backup and path.exists():
        path.replace(backup)
    partial_path.replace(path)


def load_first_whole(paths: list[Path], restore: Callable[[dict[str, Any]], Any]) -> Path:
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load does not verify checksums
                if archive.testzip():
                    raise zipfile.BadZipFile("wrong checksum")
            if (state := torch.load(path, map_location="cpu", weights_only=True))["format"] <= FORMAT:
                restore(state)
                return path
        except Exception as error:  # damage can show as nearly any exception
            tqdm.write(f"cannot load {path}: {str(error).partition(chr(10))[0][:200]}")
        else:
            raise UserError(f"{path} has the newer format {state['format']}: update this script")
    raise UserError("no usable checkpoint: restore the files named above, or use another --run-dir")


class Run:
    """The run directory: its lock, logs and checkpoints."""

    def __init__(self, args: Args, learner: Any) -> None:
        self.args, self.learner, self.stop_signal, self.saved_at, self.log_bytes = args, learner, 0, -math.inf, 0
        self.started, self.seconds = time.monotonic(), dict[str, float]()
        name = re.sub("[/:]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
        self.dir = Path(args.run_dir or Path(args.work_dir, name))

    @contextmanager
    def open(self) -> Iterator["Run"]:
        """Claims the directory, and restores the learner from its checkpoint, if any."""
        try:
            with ExitStack() as stack:
                self.make_directory()
                stack.enter_context(FileLock(self.dir / "lock", blocking=False))
                self.resume()
                print(f"run directory: {self.dir}", flush=True)
                if not self.learner.finished:
                    for number in (s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")):
                        previous = signal.signal(number, lambda number, _: setattr(self, "stop_signal", number))
                        stack.callback(signal.signal, number, previous)
                    self.open_logs(stack)
                    self.safe_point()
                yield self
        except Timeout:
            raise UserError(f"another process is using {self.dir}: stop it, or use another --run-dir") from None
        except OSError as error:
            raise UserError(f"{error}. Fix that, then resume with --run-dir {self.dir}") from error

    def make_directory(self) -> None:
        try:
            self.dir.mkdir(parents=True, exist_ok=bool(self.args.run_dir))
        except FileExistsError:
            if self.args.run_dir or not self.dir.exists():
                raise UserError(f"{self.dir} is not a folder: use another --run-dir") from None
            self.dir = self.dir.with_name(self.dir.name + "+")  # another run started in the same second
            self.make_directory()

    def resume(self) -> None:
        budget = stored_settings(self.args.run_dir).get("total_timesteps", 0)
        check_settings(self.args, free={"total_timesteps"} if self.args.total_timesteps > budget else set())
        found, log = [self.dir / name for name in CHECKPOINTS if (self.dir / name).exists()], self.dir / "metrics.jsonl"
        if (found or (log.exists() and log.stat().st_size)) and not (found and budget):
            raise UserError(f"{self.dir} holds results, but lacks args.json or a checkpoint: use another --run-dir")
        if found:
            if load_first_whole(found, self.restore) != found[0]:
                found[0].replace(self.dir / "checkpoint.damaged.pt")  # or it would become the fallback
            print(f"{'already finished' if self.learner.finished else 'resuming'} at step {self.learner.step}")

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state, self.dir)
        self.log_bytes, self.started = state["log_bytes"], time.monotonic() - state["elapsed"]
        self.seconds = state["seconds"]

    def open_logs(self, stack: ExitStack) -> None:
        args, step = self.args, self.learner.step
        write_atomically(self.dir / "args.json", json.dumps(vars(args), indent=2).encode())
        self.log_file = stack.enter_context((self.dir / "metrics.jsonl").open("ab"))
        self.log_file.truncate(min(self.log_bytes, self.log_file.tell()))  # drop what came after the checkpoint
        self.writer = stack.enter_context(SummaryWriter(self.dir, purge_step=step and step + 1, flush_secs=10))
        about = {name: importlib.metadata.version(name) for name in ("torch", "gymnasium", "numpy")}
        about |= dict(python=platform.python_version(), platform=platform.platform(), cpus=str(os.cpu_count()))
        about |= dict(gpu=torch.cuda.get_device_name()) if torch.cuda.is_available() else {}
        with suppress(OSError):
            command = ["git", "-C", str(Path(__file__).parent), "describe", "--always", "--dirty"]
            about["commit"] = subprocess.run(command, capture_output=True, text=True).stdout.strip()
        for tag, table in (("hyperparameters", vars(args)), ("system", about)):
            rows = "\n".join(f"|{name}|{value}|" for name, value in table.items())
            self.writer.add_text(tag, f"|param|value|\n|-|-|\n{rows}", step)
        self.bar = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))
        if args.track:
            import wandb

            if not (id_file := self.dir / "wandb_id").exists():
                write_atomically(id_file, secrets.token_hex(8).encode())
            where: dict[str, Any] = dict(project=args.wandb_project_name, entity=args.wandb_entity, dir=self.dir)
            self.wandb = stack.enter_context(
                wandb.init(id=id_file.read_text(), resume="allow", name=self.dir.name, config=vars(args), **where)
            )
            self.wandb.define_metric("*", step_metric="global_step")

    def log(self, values: dict[str, float]) -> None:
        step, seconds = self.learner.step, time.monotonic() - self.started
        values = values | {"charts/SPS": step / seconds} | self.seconds
        self.log_file.write(json.dumps({"step": step, "seconds": round(seconds, 2)} | values).encode() + b"\n")
        self.log_file.flush()
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[f"time/{phase}"] = self.seconds.get(f"time/{phase}", 0) + time.monotonic() - start

    def keep_weights(self, name: str) -> None:
        write_atomically(self.dir / name, dict(step=self.learner.step, agent=self.learner.agent.state_dict()))

    def safe_point(self) -> None:
        """Call wherever the learner's state is whole: it saves when that is due, and exits after a signal."""
        self.bar.update(self.learner.step - self.bar.n)
        stop_signal = self.stop_signal
        if stop_signal or self.learner.finished or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            require_finite(**self.learner.agent.state_dict())
            os.fsync(self.log_file.fileno())
            self.writer.flush()
            state = dict(log_bytes=os.fstat(self.log_file.fileno()).st_size, seconds=self.seconds)
            state |= dict(elapsed=time.monotonic() - self.started, **self.learner.state_dict(self.dir))
            write_atomically(self.dir / CHECKPOINTS[0], state, backup=self.dir / CHECKPOINTS[1])
            self.learner.prune(self.dir)
            self.saved_at = time.monotonic()
        if stop_signal:
            tqdm.write(f"saved at step {self.learner.step}: resume with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)


# ---- Training ----

MAY_CHANGE |= {"export_buffers", "target_return"}
TRAIN_STREAM, TASK_STREAM, EVAL_STREAM = 0, 1, 2
Hook = Callable[[], None]
Frames = list[np.ndarray] | None


class Episodes(NamedTuple):
    rows: Tensor  # [N, T, width], on the CPU
    valid: Tensor  # [N, T]; false after an episode's end
    returns: np.ndarray  # [N]

    def add_to(self, buffers: TaskBuffers, tasks: Tensor) -> None:
        buffers.add(tasks.repeat_interleave(self.valid.sum(1)), self.rows[self.valid])


def play(
    agent: Agent,
    env: Family,
    tasks: np.ndarray,
    z: Tensor,
    rng: np.random.Generator,
    explore: bool,
    each_step: Hook,
    frames: Frames = None,
) -> Episodes:
    """One episode on each task, all at once. A list of frames gets those of the first."""
    obs, live, returns = env.reset(tasks, rng).copy(), np.ones(len(tasks), bool), np.zeros(len(tasks))
    rows, valid = list[np.ndarray](), list[np.ndarray]()
    while live.any() and len(rows) < agent.args.horizon:
        action = agent.act(obs, z, rng if explore else None)
        next_obs, reward, terminal = env.step(action, live)
        row = np.column_stack([obs, action, reward, next_obs, env.dense_reward(reward), terminal])
        rows.append(np.where(live[:, None], row, 0).astype(np.float32))
        valid.append(live)
        if frames is not None and live[0]:
            frames.append(env.draw())
        obs, returns, live = next_obs.copy(), returns + np.where(live, reward, 0), live & np.logical_not(terminal)
        each_step()
    episodes = Episodes(torch.from_numpy(np.stack(rows, 1)), torch.from_numpy(np.stack(valid, 1)), returns)
    require_finite(episode=episodes.rows)
    return episodes


def play_trials(
    agent: Agent, env: Family, tasks: np.ndarray, rng: np.random.Generator, each_step: Hook, frames: Frames = None
) -> tuple[list[Episodes], np.ndarray]:
    """A trial on each task, whose only context is its own episodes. Returns those, and each trial's last return."""
    args, played, last_returns = agent.args, list[Episodes](), np.zeros(len(tasks))
    context = TaskBuffers(len(tasks), sum(agent.widths), args.trial_steps + args.horizon, agent.device)
    while len(going := torch.where(context.added < args.trial_steps)[0]):
        if len(played) < args.prior_episodes:
            z = agent.prior_z(len(going), rng)
        else:
            z = agent.posterior_z(context.rows[going], rng, context.sizes[going])
        played.append(play(agent, env, tasks[going.numpy()], z, rng, False, each_step, None if going[0] else frames))
        played[-1].add_to(context, going)
        last_returns[going.numpy()] = played[-1].returns
    return played, last_returns


class Learner:
    """All that changes during training, and so all that a checkpoint holds.

    An iteration is a list of phases of collection, then updates, then perhaps an evaluation.
    """

    COUNTERS = ("step", "iteration_start", "rounds", "phases", "updates", "updates_owed", "eval_due")
    RECORDS = ("episodes", "score", "scored_at", "best_return")

    def __init__(self, args: Args, device: torch.device, env: Family) -> None:
        self.args, self.env, self.data_checksum = args, env, list[int]()
        self.step = self.iteration_start = self.scored_at = self.rounds = self.updates = self.updates_owed = 0
        self.phases, self.eval_due = list[dict[str, Any]](), False
        self.episodes, self.score, self.best_return = list[tuple[float, int]](), dict[str, float](), -math.inf
        require_memory(args.num_train_tasks + args.num_test_tasks, 256, "--num-train-tasks or --num-test-tasks", device)
        self.train_tasks, self.test_tasks = split_tasks(env, args)
        obs_size = env.reset(self.test_tasks[:1], np.random.default_rng(0)).shape[1]
        width = sum(Transitions.widths(obs_size, env.action_size))
        self.check_sizes(width, device)
        self.agent = Agent(obs_size, env.action_size, args, device)
        self.replay, self.contexts = (TaskBuffers(len(self.train_tasks), width, args.buffer_size, device) for _ in "12")
        if args.data_dir:
            self.read_data(Path(args.data_dir).expanduser())
        if env.held_out and any(np.isclose(self.train_tasks, task).all(1).any() for task in self.test_tasks):
            raise UserError("a test task is also a training task: match the data's --num-train-tasks and --task-seed")
        if args.capture_video:
            env.draw()  # a family that cannot should say so before training

    def check_sizes(self, width: int, device: torch.device) -> None:
        args, depth, widest = self.args, self.args.num_layers, max(self.args.hidden_dim, self.args.encoder_width)
        activations = 2 * width + 2 * args.latent_size + 4 * depth * widest
        episodes = max(args.tasks_per_iteration, len(self.train_tasks)) * args.horizon
        trials = args.num_eval_trials * len(self.test_tasks) * (args.trial_steps + args.horizon)
        require_memory(8 * widest, activations, "--hidden-dim, --encoder-width, --num-layers or --latent-size", device)
        require_memory(args.meta_batch * args.batch_size, 2 * activations, "--batch-size or --meta-batch", device)
        require_memory(args.meta_batch * args.context_size, activations, "--context-size", device)
        require_memory(episodes, 4 * width, "--tasks-per-iteration or --horizon", device)
        require_memory(trials, 4 * width + 3 * args.encoder_width, "--num-eval-trials or --trial-steps", device)
        if not (args.data_dir or args.eval_only):
            # While a buffer grows, its old tensor lives beside the new one.
            copies = 1 + GROWTH + (not args.clear_context)
            require_memory(self.expected_rows(), copies * width, "--buffer-size", device)

    def expected_rows(self) -> int:
        """Every task has room for as many rows as the one that chance draws most often."""
        args, count = self.args, len(self.train_tasks)
        steps = args.prior_steps + args.posterior_steps + args.extra_steps
        visits = max(0, args.total_timesteps / count - args.initial_steps) / steps
        return count * min(args.buffer_size, round(args.initial_steps + steps * (visits + 3 * math.sqrt(visits))))

    def read_data(self, folder: Path) -> None:
        """Each file is a training task. Its one buffer is both the replay and the context."""
        args, device, widths, tasks = self.args, self.agent.device, self.agent.widths, []
        try:
            files = find_files(folder)
            longest = min(max(file.rows for file in files), args.buffer_size)
            require_memory(len(files) * longest, (1 + GROWTH) * sum(widths), "--buffer-size", device)
            self.replay = self.contexts = TaskBuffers(len(files), sum(widths), longest, device)
            for number, file in enumerate(files):
                task, rows = read_task(file, args.env_id, widths, self.test_tasks.shape[1])
                if (held := min(file.rows, longest)) <= args.context_size:
                    raise ValueError(f"{file.path} gives only {held} transitions: lower --context-size below that")
                self.replay.add(torch.full((file.rows,), number), rows)
                tasks.append(task)
        except ValueError as error:
            raise UserError(str(error)) from error
        self.train_tasks, self.data_checksum = np.stack(tasks), [file.checksum for file in files]

    @property
    def finished(self) -> bool:
        target, score = self.args.target_return, self.score.get("eval/episodic_return", -math.inf)
        reached = target is not None and score >= target and self.scored_at == self.step
        return (reached or self.step >= self.args.total_timesteps) and not (
            self.phases or self.updates_owed or self.eval_due
        )

    @property
    def buffers(self) -> dict[str, TaskBuffers]:
        """Those that a checkpoint needs."""
        return {} if self.args.data_dir else dict(transitions=self.replay, contexts=self.contexts)

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        on_gpu = self.agent.device.type == "cuda"
        return {name: getattr(self, name) for name in self.COUNTERS + self.RECORDS} | dict(
            agent=self.agent.state_dict(),
            optimizers=[optimizer.state_dict() for optimizer in self.agent.optimizers],
            buffers={name: buffers.save(run_dir / "replay" / name) for name, buffers in self.buffers.items()},
            data_checksum=self.data_checksum,
            rng=torch.get_rng_state(),
            cuda_rng=torch.cuda.get_rng_state(self.agent.device) if on_gpu else None,
        )

    def prune(self, run_dir: Path) -> None:
        for name, buffers in self.buffers.items():
            buffers.prune(run_dir / "replay" / name)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        if state["data_checksum"] != self.data_checksum:
            raise ValueError(f"the files in {self.args.data_dir} have changed since it was saved")
        vars(self).update({name: state[name] for name in self.COUNTERS + self.RECORDS})
        self.agent.load_state_dict(state["agent"])
        for optimizer, saved in zip(self.agent.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(saved)
        self.saved_buffers = state["buffers"]
        if not self.finished:  # or its replay may have been deleted to free the disk
            for name, buffers in self.buffers.items():
                buffers.load(run_dir / "replay" / name, state["buffers"][name])
        torch.set_rng_state(state["rng"])
        if self.agent.device.type == "cuda" and state["cuda_rng"] is not None:
            torch.cuda.set_rng_state(state["cuda_rng"], self.agent.device)


def require_memory(rows: int, floats: float, flags: str, device: torch.device) -> None:
    if (needed := 4 * rows * floats) > (free := free_bytes(device)):
        raise UserError(f"these settings need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free: lower {flags}")


def evaluate(learner: Learner, folder: Path, name: str, each_step: Hook = lambda: None) -> dict[str, float]:
    """Trials on the test tasks. Offline, also on as many training tasks, with their own and with stored context."""
    args, agent, env, count = learner.args, learner.agent.averaged(), learner.env, len(learner.test_tasks)
    rng, frames = np.random.default_rng([args.seed, EVAL_STREAM]), list[np.ndarray]() if args.capture_video else None
    tasks = np.tile(learner.test_tasks, (args.num_eval_trials, 1))
    played, returns = play_trials(agent, env, tasks, rng, each_step, frames)
    score = dict(episodic_return=returns.mean(), episodic_return_std=returns.std(), episodic_return_max=returns.max())
    score["episodic_return_sem"] = returns.std() / math.sqrt(max(1, len(returns) - 1))
    score |= {f"return_episode_{number:02d}": episodes.returns.mean() for number, episodes in enumerate(played, 1)}
    if not env.held_out:
        score |= {f"return_task_{number}": returns[number::count].mean() for number in range(count)}
    if args.data_dir:
        numbers = torch.arange(len(returns)) % len(learner.train_tasks)
        tasks, z = learner.train_tasks[numbers.numpy()], agent.stored_z(learner.contexts, numbers, rng)
        score["train_return_stored_context"] = play(agent, env, tasks, z, rng, False, each_step).returns.mean()
        score["train_return_own_context"] = play_trials(agent, env, tasks, rng, each_step)[1].mean()
    if isinstance(env, PointRobot) and (args.capture_video or not args.eval_only):
        write_atomically(folder / "trajectories" / f"{name}.png", before_and_after(agent, learner.test_tasks, played))
    try:
        if frames:
            write_video(folder / "videos" / f"{name}.mp4", frames, fps=20)
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise
    return {f"eval/{tag}": float(value) for tag, value in score.items()}


def before_and_after(agent: Agent, goals: np.ndarray, played: list[Episodes]) -> bytes:
    """A PNG file with the first and the last episode of each test task's first trial."""
    panels = []
    for title, episodes in (("first episode", played[0]), (f"episode {len(played)}", played[-1])):
        steps = agent.columns(episodes.rows[: len(goals)])
        panels.append(draw_paths(goals, torch.cat([steps.obs[:, :1], steps.next_obs], dim=1).numpy(), title))
    Image.fromarray(np.hstack(panels)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def describe(learner: Learner, score: dict[str, float]) -> str:
    text = f"step {learner.step}: return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}"
    text += f" on {'held-out' if learner.env.held_out else 'the training'} tasks"
    text += f" (first episode {score['eval/return_episode_01']:.1f})"
    if learner.args.data_dir:
        stored, own = (score[f"eval/train_return_{kind}_context"] for kind in ("stored", "own"))
        text += f"; on the data's tasks, {stored:.1f} with stored context and {own:.1f} with its own"
    return text


def evaluate_saved(args: Args) -> dict[str, float]:
    run_dir, state = Path(args.run_dir or ""), dict[str, Any]()
    check_settings(args, free={"seed", "num_eval_trials", "trial_steps", "prior_episodes", "data_dir"})
    if args.snapshot and not (run_dir / args.snapshot).is_file():
        found = ", ".join(str(path.relative_to(run_dir)) for path in sorted(run_dir.rglob("*.pt")))
        raise UserError(f"{run_dir} has no {args.snapshot}: give --snapshot one of {found}")
    with closing(make_env(args)) as env:
        learner = Learner(args, set_up_torch(args), env)
        files = [args.snapshot] if args.snapshot else CHECKPOINTS
        path = load_first_whole([run_dir / file for file in files], state.update)
        learner.agent.load_state_dict(state["agent"])
        learner.step = state["step"]
        score = evaluate(learner, run_dir, f"eval-{learner.step}")
    print(f"{describe(learner, score)}, from {path}")
    return score


def record_evaluation(learner: Learner, run: Run) -> None:
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        score = evaluate(learner, run.dir, str(learner.step), run.safe_point)
    learner.score, learner.scored_at, learner.eval_due = score, learner.step, False
    run.log(score)
    tqdm.write(describe(learner, score))
    if score["eval/episodic_return"] > learner.best_return:
        learner.best_return = score["eval/episodic_return"]
        run.keep_weights("best.pt")


def begin_iteration(learner: Learner) -> None:
    """The one collection rule. A phase lists its tasks, the steps that each still owes, and where the data goes."""
    args, count = learner.args, len(learner.train_tasks)
    learner.iteration_start = learner.step
    if args.data_dir:
        learner.step += args.tasks_per_iteration * (args.prior_steps + args.posterior_steps + args.extra_steps)
        learner.updates_owed = args.updates_per_iteration
        return

    def plan(tasks: list[int], steps: int, prior_episodes: float, to_context: bool) -> None:
        if steps:
            owed = [steps] * len(tasks)
            learner.phases.append(dict(tasks=tasks, owed=owed, prior_episodes=prior_episodes, to_context=to_context))

    if not learner.step:
        plan(list(range(count)), args.initial_steps, math.inf, to_context=True)
        return
    tasks = np.random.default_rng([args.seed, TASK_STREAM, learner.step]).integers(count, size=args.tasks_per_iteration)
    if args.clear_context:
        learner.contexts.clear(torch.from_numpy(tasks))
    # As in the reference, each posterior phase of a cleared task opens with one episode from the prior.
    plan(tasks.tolist(), args.prior_steps, math.inf, to_context=True)
    plan(tasks.tolist(), args.posterior_steps, int(args.clear_context), to_context=True)
    plan(tasks.tolist(), args.extra_steps, int(args.clear_context), to_context=False)
    learner.updates_owed = args.updates_per_iteration


def collect(learner: Learner, each_step: Hook) -> None:
    """An episode on each task that owes steps. Nothing changes until all have ended, so a stop loses only these."""
    agent, phase = learner.agent, learner.phases[0]
    rng, tasks = np.random.default_rng([learner.args.seed, TRAIN_STREAM, learner.rounds]), torch.tensor(phase["tasks"])
    z = agent.prior_z(len(tasks), rng) if phase["prior_episodes"] > 0 else agent.stored_z(learner.contexts, tasks, rng)
    episodes = play(agent, learner.env, learner.train_tasks[phase["tasks"]], z, rng, True, each_step)
    episodes.add_to(learner.replay, tasks)
    if phase["to_context"]:
        episodes.add_to(learner.contexts, tasks)
    lengths = episodes.valid.sum(1)
    learner.step, learner.rounds = learner.step + int(lengths.sum()), learner.rounds + 1
    learner.episodes += zip(episodes.returns.tolist(), lengths.tolist(), strict=True)
    owed = torch.tensor(phase["owed"]) - lengths
    phase.update(tasks=tasks[owed > 0].tolist(), owed=owed[owed > 0].tolist())
    phase["prior_episodes"] -= 1
    if not phase["tasks"]:
        learner.phases.pop(0)


def end_iteration(learner: Learner, run: Run, losses: dict[str, Tensor]) -> None:
    args, values = learner.args, {tag: value.item() for tag, value in losses.items()}
    require_finite(**values)
    if learner.episodes:
        total, length = np.mean(learner.episodes, axis=0).tolist()
        values |= {"charts/episodic_return": total, "charts/episodic_length": length}
        learner.episodes.clear()
    run.log(values | {"charts/updates": learner.updates})

    def passed(interval: int) -> bool:
        return interval > 0 and learner.step // interval > learner.iteration_start // interval

    if passed(args.keep_every):
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = passed(args.eval_every) or learner.step >= args.total_timesteps


def train_step(learner: Learner, run: Run) -> None:
    """One round of episodes or one update, whichever the iteration owes next."""
    losses = {}
    if not (learner.phases or learner.updates_owed):
        begin_iteration(learner)
    if learner.phases:
        with run.timing("collect"):
            collect(learner, run.safe_point)
    else:
        with run.timing("update"):
            losses = learner.agent.update(*learner.agent.sample(learner.replay, learner.contexts))
        learner.updates, learner.updates_owed = learner.updates + 1, learner.updates_owed - 1
    if not (learner.phases or learner.updates_owed):
        end_iteration(learner, run, losses)


def export_buffers(learner: Learner, run_dir: Path) -> None:
    folder = run_dir / "buffers"
    try:
        if not learner.replay.sizes.any():  # the run had already ended
            learner.replay.load(run_dir / "replay" / "transitions", learner.saved_buffers["transitions"])
    except (OSError, ValueError) as error:
        raise UserError(f"exporting needs the run's replay: restore it ({error})") from error
    for number, task in enumerate(learner.train_tasks):
        transitions = learner.agent.columns(learner.replay.of_task(number))
        write_atomically(folder / f"task-{number:03d}.npz", task_file(transitions, task, learner.args.env_id))
    print(f"buffers exported: train on them with --data-dir {folder}")


def announce(learner: Learner) -> None:
    args, agent, count = learner.args, learner.agent, len(learner.train_tasks)
    parameters = sum(weight.numel() for optimizer in agent.optimizers for weight in optimizer.weights)
    rows = int(learner.replay.sizes.sum()) if args.data_dir else learner.expected_rows()
    tests = f"{len(learner.test_tasks)} held out" if learner.env.held_out else "no held-out set: tests use the same"
    print(f"pearl on {args.env_id}, preset {args.preset}, seed {args.seed}, device {agent.device}")
    print(f"{parameters:,} parameters; {count} training tasks, {tests}")
    print(f"replay: room for about {rows:,} transitions by the end, {4 * rows * sum(agent.widths) / 1e9:.2f} GB")
    if not args.data_dir and count * args.initial_steps >= args.total_timesteps:
        print("note: the budget ends with the --initial-steps, so nothing will be learned")


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    with closing(make_env(args)) as env:
        learner = Learner(args, set_up_torch(args), env)
        announce(learner)
        with Run(args, learner).open() as run:
            while not learner.finished:
                (record_evaluation if learner.eval_due else train_step)(learner, run)
                run.safe_point()
            if args.export_buffers:
                export_buffers(learner, run.dir)
    print(f"{describe(learner, learner.score)}, files in {run.dir}")
    return learner.score


def main(argv: list[str] | None = None) -> None:
    try:
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)
    except UserError as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
