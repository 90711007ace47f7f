"""PEARL: off-policy meta-RL with a probabilistic context (Rakelly et al., 2019, https://arxiv.org/abs/1903.08254).

    python pearl.py

Top to bottom: settings, networks, the buffers, the agent, training (the paper's Algorithm 1), evaluation (its
Algorithm 2) and the families of tasks. The rest is checkpoints, logs and the command line. docs/pearl.md has the
scores, and where the presets depart from the paper.
"""

import copy
import ctypes
import importlib.util
import inspect
import io
import json
import math
import os
import pickle
import platform
import random
import re
import secrets
import signal
import sys
import threading
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from filelock import FileLock, Timeout
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from common import UserError
from common.ring import require_memory
from common.video import render_on, write_video
from solorl_tasks import calls
from solorl_tasks.calls import Callback, flag
from solorl_tasks.checked_family import CheckedFamily
from solorl_tasks.families import BUILT_IN, find_family
from solorl_tasks.family import Family
from solorl_tasks.family_settings import family_defaults, require_own_horizon
from solorl_tasks.naming import video_name
from solorl_tasks.point_robot import PointRobot  # noqa: F401 (docs/pearl.md plays a trained policy on it)
from solorl_tasks.rollouts import Frames, play
from solorl_tasks.task_chunks import TaskChunks
from solorl_tasks.task_files import write_tasks
from solorl_tasks.transitions import Transitions
from solorl_tasks.trial_policy import TrialPolicy
from solorl_tasks.trials import Trials, describe

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]
Length = Annotated[int, "[1, 1e8]"]  # of an array that is held in memory
ContextSource = Literal[
    "task_default", "initial_pool", "posterior_only", "online_exploration_trajectories", "online_on_policy_trajectories"
]


@dataclass(frozen=True)
class Args:
    """PEARL on a family of tasks. The defaults depend on --preset and --env-id."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Annotated[int, "[0, 1e19]"] = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the losses, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # film the first trial of each evaluation
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints, which are made as iterations end

    # Tasks
    env_id: str = "point-robot"
    """the family: point-robot, sparse-point-robot, cheetah-dir, cheetah-vel, ant-dir, ant-goal, humanoid-dir,
    walker-rand-params, hopper-rand-params, ml1-reach, or your own as my_module:MyFamily"""
    num_train_tasks: Length = 80  # tasks to train on
    num_test_tasks: Length = 20  # other tasks, to evaluate on
    task_seed: Annotated[int, "[0, 4294967295]"] = 1337  # the seed of the tasks, which --seed does not change
    horizon: Length = 20  # the time limit of an episode
    old_physics: bool = field(default=False, metadata=dict(before=True))  # the first releases' walker and hopper

    # Collection
    total_timesteps: Size = 480_000  # the step budget, over all tasks; the run ends with the iteration that reaches it
    initial_steps: Size = 40
    """steps on every training task before the first iteration, with z from the prior. This count and the three
    phases' are steps a task, rounded up to whole episodes"""
    tasks_per_iteration: Length = 40  # tasks drawn for an iteration's collection
    context_source: ContextSource = "task_default"  # a preset for the next four flags
    clear_context: bool = True  # empty a drawn task's context buffer first
    prior_steps: Count = 0  # steps with z from the prior, for the context buffer and the replay
    posterior_steps: Count = 40  # then from the posterior, for both; with --clear-context, a prior episode opens them
    extra_steps: Count = 0  # then more of those, for the replay alone
    buffer_size: Size = 1_000_000  # the most transitions in a task's replay, and in its context buffer
    export_buffers: bool = False  # when the run ends, or if it has, write each task's replay to buffers/ in its folder
    data_dir: str | None = None  # train offline from the buffers in this folder; iterations count steps, but take none

    # Evaluation
    eval_every: Count = 40_000  # steps between evaluations, or 0; the last step always has one
    num_eval_trials: Length = 20  # trials on each test task; each starts with no context
    trial_steps: Length = 60  # a trial plays whole episodes until it has this many steps, and its last one is scored
    prior_episodes: Size = 1  # a trial's first episodes, with z from the prior; also limits a context of kept ones
    policy_average: Size = 500  # evaluate the weights averaged over about this many updates; 1 takes the newest
    target_return: Annotated[float, "(-inf, inf)"] | None = None  # stop once an evaluation scores this much

    # Task inference
    latent_size: Length = 16  # the size of z
    encoder_width: Annotated[int, "[1, 1e5]"] = 64  # the width of the context encoder's hidden layers
    context_size: Length = 32  # transitions behind a posterior in training; keep it near what a trial gives
    consecutive_context: bool = True
    """offline, take those in a row, like a trial's; scattered ones give the task away by where the data went"""
    next_obs_in_context: bool = False  # show the encoder the next observation, for tasks that differ in their dynamics
    recurrent: bool = False  # read the context in order with an LSTM, instead of multiplying a Gaussian a transition
    information_bottleneck: bool = True
    """infer a distribution over z and pull it toward the prior; without, z is the mean of the encoder's outputs"""
    log_variance: bool = True  # a factor's variance is the exponential of the encoder's output, and not its softplus
    kl_weight: Weight = 1e-5  # the strength of the pull toward the prior
    skip_unrewarded: bool = False
    """for sparse rewards: the encoder skips transitions with a reward of 0, and with none left gives the prior"""
    unrewarded_weight: Weight = 1.0  # the weight in the critics' loss of a task whose context holds no reward

    # SAC
    hidden_dim: Annotated[int, "[1, 1e5]"] = 64  # the width of the policy's and the critics' hidden layers
    num_layers: Annotated[int, "[1, 1e5]"] = 3  # hidden layers in every network
    updates_per_iteration: Size = 100  # gradient steps after each collection
    meta_batch: Length = 32  # tasks in an update
    batch_size: Length = 8  # transitions for each of them
    learning_rate: Weight = 2e-3  # Adam's learning rate
    gamma: Share = 0.9  # the discount
    tau: Annotated[float, "(0, 1]"] = 0.05  # how far the target network moves in an update
    reward_scale: Positive = 3.0  # multiplies the critics' rewards, so a larger one weakens the entropy and the KL
    alpha: Positive = 0.02  # the weight of the policy's entropy; what counts is its ratio to --reward-scale
    autotune: bool = False  # learn that weight, starting from --alpha
    bc_weight: Weight = 0.0  # for offline data: the weight of the squared distance from the stored action


# A preset beats a family's `defaults`, and the family's `paper_defaults` beat the paper preset.
# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, encoder_width=200, hidden_dim=300, num_layers=3, batch_size=256, learning_rate=3e-4, tau=0.005,
        gamma=0.99, alpha=1.0, reward_scale=5.0, kl_weight=0.1, initial_steps=2_000, tasks_per_iteration=5,
        prior_steps=400, posterior_steps=0, extra_steps=600, updates_per_iteration=4_000, meta_batch=16,
        context_size=256, num_eval_trials=1, eval_every=25_000, log_variance=False, latent_size=5,
        policy_average=1, skip_unrewarded=False, unrewarded_weight=1.0, consecutive_context=False,
        clear_context=True,
    ),
    "debug": dict(
        total_timesteps=2_000, eval_every=1_000, num_train_tasks=10, num_test_tasks=2, horizon=10, initial_steps=20,
        tasks_per_iteration=5, prior_steps=20, posterior_steps=0, extra_steps=20, num_eval_trials=2, trial_steps=30,
        prior_episodes=1, encoder_width=16, hidden_dim=16, context_size=8, meta_batch=4, batch_size=8,
        updates_per_iteration=40, policy_average=10,
    ),
}
CONTEXT_SOURCES = {  # the phases that run
    "initial_pool": ("extra_steps",),
    "posterior_only": ("posterior_steps",),
    "online_exploration_trajectories": ("prior_steps", "extra_steps"),
    "online_on_policy_trajectories": ("prior_steps", "posterior_steps"),
}
# fmt: on
PHASES = ("prior_steps", "posterior_steps", "extra_steps")


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the family, the preset and the context source."""
    family = find_family(given.get("env_id", Args.env_id), FAMILIES)
    defaults = family_defaults(family, vars(Args()), PRESETS[given.get("preset", Args.preset)], given)
    if (running := CONTEXT_SOURCES.get(given.get("context_source", ""))) and not given.get("data_dir"):
        steps = max(defaults[phase] for phase in PHASES)
        defaults |= {phase: steps if phase in running else 0 for phase in PHASES}
        defaults["clear_context"] = "prior_steps" in running
    return defaults


# ---- Networks ----
# N tasks have C rows of context and B rows of replay each. O, A and Z are the sizes of an observation, an action and z.
# A row is a transition, with the columns of `Transitions`.


def mlp(inputs: int, width: int, depth: int, outputs: int, output_bound: float = 3e-3) -> nn.Sequential:
    """It starts as the reference does, whose bound follows a layer's outputs rather than its inputs."""
    *hidden, last = (nn.Linear(*sizes) for sizes in pairwise([inputs, *[width] * depth, outputs]))
    for layer in hidden:
        nn.init.uniform_(layer.weight, -(width**-0.5), width**-0.5)
        nn.init.constant_(layer.bias, 0.1)
    for parameter in last.parameters():
        nn.init.uniform_(parameter, -output_bound, output_bound)
    return nn.Sequential(*(part for layer in hidden for part in (layer, nn.ReLU())), last)


class ContextEncoder(nn.Module):
    NOT_SAVED = ("args",)

    def __init__(self, obs_size: int, action_size: int, args: Args) -> None:
        super().__init__()
        self.args = args
        self.reward_column = obs_size + action_size
        self.inputs = self.reward_column + 1 + (obs_size if args.next_obs_in_context else 0)  # a row's first columns
        outputs = args.latent_size * (2 if args.information_bottleneck else 1)
        layers = mlp(self.inputs, args.encoder_width, args.num_layers, outputs)
        self.trunk = layers[:-1]
        self.head = layers[-1]
        if args.recurrent:
            self.lstm = nn.LSTMCell(args.encoder_width, args.encoder_width)

    def forward(self, rows: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The posterior's mean and variance, [N, Z]. With sizes, [N], only that many rows of each task count."""
        features = self.trunk(rows[..., : self.inputs])
        valid = torch.ones_like(features[..., :1], dtype=torch.bool)  # [N, C, 1]
        if sizes is not None:
            valid = valid.cumsum(1) <= sizes[:, None, None]
        if self.args.skip_unrewarded:
            valid = valid & (rows[..., self.reward_column, None] != 0)
        if self.args.recurrent:  # the last state gives the only factor
            features = self.last_state(features, valid)[:, None]
            valid = valid.any(1, keepdim=True)
        outputs = self.head(features)
        if not self.args.information_bottleneck:
            mean = (outputs * valid).sum(1) / valid.sum(1).clamp(min=1)
            return mean, torch.zeros_like(mean)
        mean, raw_variance = outputs.chunk(2, dim=-1)
        variance = raw_variance.clamp(max=16).exp() if self.args.log_variance else F.softplus(raw_variance)
        return product_of_gaussians(mean, variance.clamp(min=1e-7), valid)

    def last_state(self, features: Tensor, valid: Tensor) -> Tensor:
        hidden = cell = torch.zeros_like(features[:, 0])
        for feature, counts in zip(features.unbind(1), valid.unbind(1), strict=True):
            next_hidden, next_cell = self.lstm(feature, (hidden, cell))
            hidden = next_hidden.where(counts, hidden)
            cell = next_cell.where(counts, cell)
        return hidden


def product_of_gaussians(mean: Tensor, variance: Tensor, valid: Tensor) -> tuple[Tensor, Tensor]:
    """[N, C, Z] to [N, Z], over the factors that are valid, [N, C, 1]. The prior counts only if none is."""
    precision = valid / variance
    total = precision.sum(1) + ~valid.any(1)
    return (mean * precision).sum(1) / total, 1 / total


def kl_from_prior(mean: Tensor, variance: Tensor) -> Tensor:
    """Summed over z and over the tasks, as in the reference, although the critics' loss is a mean."""
    return 0.5 * (variance + mean.square() - 1 - variance.log()).sum()


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action, [..., A], and its log density, [..., 1]."""
    action = (mean + log_std.exp() * noise).tanh()
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - (1 - action.square() + 1e-6).log()
    return action, log_density.sum(-1, keepdim=True)


def with_z(obs: Tensor, z: Tensor) -> Tensor:
    """[N * B, O] and [N, Z] to [N * B, O + Z]."""
    return torch.cat([obs, z.repeat_interleave(len(obs) // len(z), dim=0)], dim=1)


# ---- Buffers ----


class TaskBuffers:
    """A ring of rows for each task, in one tensor that grows with the fullest ring.

    Each task's rows are numbered from the start of the run. Row `i` lies in slot `(i - cleared) % capacity`.
    """

    GROWTH = 1.25

    def __init__(self, num_tasks: int, width: int, capacity: int, device: torch.device) -> None:
        self.capacity = capacity
        self.rows = torch.zeros(num_tasks, 0, width, device=device)
        self.added = torch.zeros(num_tasks, dtype=torch.int64)
        self.cleared = self.added.clone()  # what `added` was when each ring was last emptied
        self.resize()

    def resize(self) -> None:
        """Follows a change of `added` or `cleared`."""
        self.oldest = self.cleared.maximum(self.added - self.capacity)
        self.sizes = (self.added - self.oldest).to(self.rows.device)  # so that sampling reads nothing from the host
        count, length, width = self.rows.shape
        if (needed := int((self.added - self.oldest).max())) > length:
            room = min(self.capacity, max(needed, math.ceil(self.GROWTH * length)))
            require_memory(4 * count * room * width, self.rows.device)
            self.rows = F.pad(self.rows, (0, 0, 0, room - length))

    def clear(self, tasks: Tensor) -> None:
        self.cleared[tasks] = self.added[tasks]
        self.resize()

    def add(self, tasks: Tensor, rows: Tensor) -> None:
        """Rows, [R, width], in the order of play, and the task of each, [R], on the CPU."""
        start = self.added
        self.added = start + tasks.bincount(minlength=len(start))
        self.resize()
        self.put(start, self.added, rows[tasks.argsort(stable=True)])

    def locate(self, start: Tensor, stop: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """For each task's rows from `start` to `stop`, in turn: the task, the slot, and whether the row is held."""
        counts = stop - start
        tasks = torch.repeat_interleave(counts)
        numbers = torch.arange(len(tasks)) + (stop - counts.cumsum(0))[tasks]
        return tasks, (numbers - self.cleared[tasks]) % self.capacity, numbers >= self.oldest[tasks]

    def put(self, start: Tensor, stop: Tensor, rows: Tensor) -> None:
        tasks, slots, held = self.locate(start, stop)
        self.rows[tasks[held], slots[held]] = rows[held].to(self.rows)

    def of_task(self, task: int) -> Tensor:
        """Its rows, oldest first."""
        numbers = torch.arange(int(self.oldest[task]), int(self.added[task]))
        return self.rows[task, (numbers - self.cleared[task]) % self.capacity]

    def choose(self, tasks: Tensor, draws: Tensor, avoid: Tensor | None = None) -> Tensor:
        """Turns random numbers in [0, 1), [N, B], into slots of those tasks, uniform over all but `avoid`, [N, C]."""
        sizes = self.sizes[tasks, None]
        if avoid is None:
            return (draws * sizes).long().minimum(sizes - 1)
        avoid = avoid.sort().values
        is_new = avoid.diff(prepend=avoid[:, :1] - 1) > 0
        free = sizes - is_new.sum(1, keepdim=True)
        picks = (draws * free).long().minimum(free - 1)
        # The k-th free slot is k, plus the number of avoided slots that have at most k free ones before them.
        free_before = (avoid - is_new.cumsum(1) + 1).where(is_new, self.capacity).sort().values
        return picks + torch.searchsorted(free_before, picks, right=True)

    def read(self, tasks: Tensor, slots: Tensor) -> Tensor:
        """[N] and [N, B] to [N, B, width]."""
        places = tasks[:, None] * self.rows.shape[1] + slots
        return self.rows.flatten(0, 1).index_select(0, places.flatten()).unflatten(0, slots.shape)


# ---- Agent ----


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One step. Only the optimiser's own weights get a gradient, so the policy's loss leaves the critics alone."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)
    optimizer.step()
    for weight in weights:
        weight.grad = None


def follower(slow: nn.Module, online: nn.Module) -> Callable[[float], Any]:
    """A function that moves a slow copy toward its network by a given share of the way."""
    return partial(torch._foreach_lerp_, list(slow.state_dict().values()), list(online.state_dict().values()))


class Agent(nn.Module):
    """SAC with a value network, in which every network also sees z, a guess at the task.

    A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds.
    """

    NOT_SAVED = ("args", "device")  # these never change

    def __init__(self, obs_size: int, action_size: int, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.widths = Transitions.widths(obs_size, action_size)
        self.space_sizes = nn.Buffer(torch.tensor([obs_size, action_size]))  # so that loading needs no simulator
        inputs = obs_size + args.latent_size
        hidden = (args.hidden_dim, args.num_layers)
        self.encoder = ContextEncoder(obs_size, action_size, args)
        self.critics = nn.ModuleList(mlp(inputs + action_size, *hidden, 1) for _ in range(2))
        self.value = mlp(inputs, *hidden, 1)
        self.target_value = copy.deepcopy(self.value).requires_grad_(False)
        self.policy = mlp(inputs, *hidden, 2 * action_size, output_bound=1e-3)
        acting = nn.ModuleList([self.encoder, self.policy])
        self.averages: Any = copy.deepcopy(acting).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)), requires_grad=args.autotune)
        self.to(device)  # a network that is added below this line needs its own .to(device)

        adam = partial(torch.optim.Adam, lr=args.learning_rate, fused=True)
        temperature = [self.log_alpha] if args.autotune else []
        self.critic_optimizer = adam([*self.encoder.parameters(), *self.critics.parameters()])
        self.actor_optimizer = adam([*self.value.parameters(), *self.policy.parameters(), *temperature])
        self.move_target_value = follower(self.target_value, self.value)
        self.move_averages = follower(self.averages, acting)
        if args.compile:
            for name in ("critic_loss", "actor_loss"):
                setattr(self, name, torch.compile(getattr(self, name), mode="reduce-overhead", fullgraph=True))

    def averaged(self) -> "Agent":
        """A copy to evaluate."""
        other = copy.deepcopy(self)
        other.encoder, other.policy = other.averages
        return other

    def columns(self, rows: Tensor) -> Transitions:
        return Transitions(*rows.split(self.widths, dim=-1))

    def drawn(self, draw: Callable[..., np.ndarray], *shape: int) -> Tensor:
        """Episodes take their random numbers from NumPy, which gives the same ones on every device."""
        return torch.from_numpy(draw(shape, dtype=np.float32)).to(self.device)

    def prior_z(self, count: int, rng: np.random.Generator) -> Tensor:
        return self.drawn(rng.standard_normal, count, self.args.latent_size) * self.args.information_bottleneck

    @torch.no_grad()
    def posterior_z(self, context: Tensor, rng: np.random.Generator, sizes: Tensor | None = None) -> Tensor:
        mean, variance = self.encoder(context, sizes)
        return mean + variance.sqrt() * self.drawn(rng.standard_normal, *mean.shape)

    def stored_z(self, contexts: TaskBuffers, tasks: Tensor, rng: np.random.Generator) -> Tensor:
        """From the posterior of a sample of each task's context buffer."""
        tasks = tasks.to(self.device)
        slots = self.context_slots(contexts, tasks, self.drawn(rng.random, len(tasks), self.args.context_size))
        return self.posterior_z(contexts.read(tasks, slots), rng)

    def distribution(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy(inputs).chunk(2, dim=-1)
        return mean, log_std.clamp(-20, 2)

    def forward(self, obs: Tensor, z: Tensor, noise: Tensor | None = None) -> Tensor:
        """[N, O] and [N, Z] to actions from -1 to 1, [N, A]. With no noise, it is the exported policy."""
        mean, log_std = self.distribution(with_z(obs, z))
        return (mean if noise is None else mean + log_std.exp() * noise).tanh()

    @torch.inference_mode()
    def act(self, obs: np.ndarray, z: Tensor, rng: np.random.Generator | None = None) -> np.ndarray:
        """With a generator, it explores."""
        noise = self.drawn(rng.standard_normal, len(obs), self.widths[1]) if rng else None
        return self(torch.from_numpy(obs).to(z), z, noise).numpy(force=True)

    def context_slots(self, contexts: TaskBuffers, tasks: Tensor, draws: Tensor) -> Tensor:
        """Random numbers, [N, C], to slots, which are consecutive, or scattered over a few episodes or over all."""
        args = self.args
        slots = contexts.choose(tasks, draws)
        places = torch.arange(slots.shape[1], device=self.device)
        if args.recurrent or (args.data_dir and args.consecutive_context):
            slots = slots[:, :1] + places
        elif args.prior_steps and not (args.clear_context or args.posterior_steps or args.data_dir):
            # The prior's episodes pile up, and together tell more than the few that a trial will have.
            episodes = slots[:, places % args.prior_episodes] // args.horizon
            slots = episodes * args.horizon + slots % args.horizon
        return slots % contexts.sizes[tasks, None]

    def sample(self, replay: TaskBuffers, contexts: TaskBuffers) -> tuple[Tensor, Transitions]:
        """A context, [N, C, width], and a batch of N * B. Offline, the batch leaves out the context's rows."""
        args = self.args
        tasks = torch.randint(len(replay.sizes), (args.meta_batch,), device=self.device)
        slots = self.context_slots(contexts, tasks, torch.rand(len(tasks), args.context_size, device=self.device))
        draws = torch.rand(len(tasks), args.batch_size, device=self.device)
        rows = replay.read(tasks, replay.choose(tasks, draws, avoid=slots if replay is contexts else None))
        return contexts.read(tasks, slots), self.columns(rows.flatten(0, 1))

    def q_values(self, inputs: Tensor, action: Tensor) -> list[Tensor]:
        inputs = torch.cat([inputs, action], dim=-1)
        return [critic(inputs) for critic in self.critics]

    def critic_loss(self, context: Tensor, batch: Transitions) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """The only loss that reaches the encoder. Also returns z, [N, Z], and metrics."""
        args = self.args
        mean, variance = self.encoder(context)
        z = mean + variance.sqrt() * torch.randn_like(mean) if args.information_bottleneck else mean
        kl = kl_from_prior(mean, variance) if args.information_bottleneck else mean.new_zeros(())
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
        inputs = with_z(batch.obs, z)
        alpha = self.log_alpha.detach().exp()
        mean, log_std = self.distribution(inputs)
        action, log_density = squashed_sample(mean, log_std, torch.randn_like(mean))
        soft_value = torch.minimum(*self.q_values(inputs, action)) - alpha * log_density  # [N * B, 1]
        vf_loss = F.mse_loss(self.value(inputs), soft_value.detach())
        policy_loss = -soft_value.mean() + 1e-3 * (mean.square().mean() + log_std.square().mean())
        if self.args.bc_weight:
            policy_loss = policy_loss + self.args.bc_weight * F.mse_loss(mean.tanh(), batch.action)
        entropy = -log_density.detach().mean()
        alpha_loss = self.log_alpha * (entropy + mean.shape[-1])  # aims at an entropy of -A
        metrics = dict(vf_loss=vf_loss.detach(), actor_loss=policy_loss.detach(), entropy=entropy, alpha=alpha)
        return vf_loss + policy_loss + alpha_loss, metrics

    def update(self, context: Tensor, batch: Transitions) -> dict[str, Tensor]:
        """One step of each loss. Whatever is put into their metrics is logged."""
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, z, critic_metrics = self.critic_loss(context, batch)
        descend(self.critic_optimizer, loss)
        loss, actor_metrics = self.actor_loss(z, batch)
        descend(self.actor_optimizer, loss)
        self.move_target_value(self.args.tau)
        self.move_averages(1 / self.args.policy_average)
        return {f"losses/{name}": value for name, value in (critic_metrics | actor_metrics).items()}


# ---- Training ----

TRAIN_STREAM, TASK_STREAM, EVAL_STREAM = 0, 1, 2


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0
    rounds: int = 0  # of episodes that were played at once
    updates: int = 0
    score: dict[str, float] = field(default_factory=dict)  # of the latest iteration, if it had an evaluation
    best_return: float = -math.inf

    def finished(self, args: Args) -> bool:
        if not self.score:
            return False
        on_target = args.target_return is not None and self.score["eval/episodic_return"] >= args.target_return
        return on_target or self.step >= args.total_timesteps


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation. The paper's loops over tasks are the tensors' first axis."""
    device = set_up_torch(args)
    with closing(make_env(args)) as env, Run(args, callback) as run:
        agent = Agent(env.obs_size, env.action_size, args, device)
        replay, contexts = make_buffers(agent, env)
        stores: dict[str, Any] = {"data": env.files}
        if not args.data_dir:
            require_room(replay, args)
            stores |= {"replay/transitions": TaskChunks(replay), "replay/contexts": TaskChunks(contexts)}
        now = Progress()
        if not run.start(agent, now, stores):  # which loads the checkpoint, and unless the run has ended, the stores
            for name in stores if args.export_buffers else ["data"]:
                stores[name].load(run.dir / name, read_checkpoint(run.dir)["stores"][name])

        while not now.finished(args):
            is_initial = now.step == 0 and not args.data_dir
            phases: list[tuple[int, float, list[TaskBuffers]]] = []  # steps a task, prior episodes, where rows go
            if args.data_dir:
                now.step += args.tasks_per_iteration * steps_per_visit(args)
            elif is_initial:
                tasks = torch.arange(len(env.train_tasks))
                phases.append((args.initial_steps, math.inf, [replay, contexts]))
            else:
                rng = np.random.default_rng([args.seed, TASK_STREAM, now.step])
                tasks = torch.from_numpy(rng.integers(len(env.train_tasks), size=args.tasks_per_iteration))
                if args.clear_context:
                    contexts.clear(tasks)
                opening = int(args.clear_context)  # as in the reference, a prior episode then opens each phase
                phases.append((args.prior_steps, math.inf, [replay, contexts]))
                phases.append((args.posterior_steps, opening, [replay, contexts]))
                phases.append((args.extra_steps, opening, [replay]))

            with run.timing("collect"):
                outcomes: list[tuple[float, int]] = []
                for steps, prior_episodes, destinations in phases:
                    taken = torch.zeros_like(tasks)
                    posterior_from = now.rounds + prior_episodes
                    while len(going := tasks[taken < steps]):  # a round: an episode on each task that lacks steps
                        rng = np.random.default_rng([args.seed, TRAIN_STREAM, now.rounds])
                        from_prior = now.rounds < posterior_from
                        z = agent.prior_z(len(going), rng) if from_prior else agent.stored_z(contexts, going, rng)
                        episodes = play(env, env.train_tasks[going.numpy()], partial(agent.act, z=z, rng=rng), rng)
                        for buffers in destinations:
                            buffers.add(*episodes.flat(going))
                        taken[taken < steps] += episodes.lengths
                        now.step += int(episodes.lengths.sum())
                        now.rounds += 1
                        outcomes += zip(episodes.returns.tolist(), episodes.lengths.tolist(), strict=True)

            with run.timing("update"):
                losses: dict[str, Tensor] = {}
                for _ in range(0 if is_initial else args.updates_per_iteration):
                    losses = agent.update(*agent.sample(replay, contexts))
                    now.updates += 1
                values = finite_floats(losses)

            if outcomes:
                values["charts/episodic_return"], values["charts/episodic_length"] = np.mean(outcomes, 0).tolist()
            run.log(values | {"charts/updates": now.updates})
            now.score = {}
            if run.passed(args.eval_every) or now.step >= args.total_timesteps:
                video = run.dir / "videos" / f"{now.step}.mp4"
                with run.timing("evaluate"), own_random_numbers(args):
                    score = evaluate(agent, env, contexts, video, run.dir / "trajectories" / f"{now.step}.png")
                run.record(score)
            run.safe_point()

        if args.export_buffers:
            transitions = (agent.columns(replay.of_task(task).cpu()) for task in range(len(env.train_tasks)))
            write_tasks(run.dir / "buffers", env.train_tasks, transitions, args)
    return now.score


def steps_per_visit(args: Args) -> int:
    return sum(getattr(args, phase) for phase in PHASES)


# ---- Evaluation ----


def play_trials(
    agent: Agent, env: CheckedFamily, tasks: np.ndarray, rng: np.random.Generator, frames: Frames = None
) -> Trials:
    """A trial on each task, whose only context is its own episodes."""
    args = agent.args
    trials = Trials(len(tasks))
    context = TaskBuffers(len(tasks), sum(agent.widths), args.trial_steps + args.horizon, agent.device)
    while len(going := torch.where(context.added < args.trial_steps)[0]):
        if len(trials.rounds) < args.prior_episodes:
            z = agent.prior_z(len(going), rng)
        else:
            z = agent.posterior_z(context.rows[going], rng, context.sizes[going])
        episodes = play(env, tasks[going.numpy()], partial(agent.act, z=z), rng, frames if going[0] == 0 else None)
        context.add(*episodes.flat(going))
        trials.add(going.numpy(), episodes)
    return trials


def evaluate(agent: Agent, env: CheckedFamily, data: TaskBuffers, video: Path, plot: Path | None) -> dict[str, float]:
    """Trials on the test tasks. Offline, also on as many of the data's, with stored and with their own context."""
    args = agent.args
    agent = agent.averaged()
    rng = np.random.default_rng([args.seed, EVAL_STREAM])
    frames: Frames = [] if args.capture_video else None
    trials = play_trials(agent, env, np.tile(env.test_tasks, (args.num_eval_trials, 1)), rng, frames)
    score = trials.summary(listed_tasks=0 if env.held_out else len(env.test_tasks))
    if args.data_dir:
        numbers = torch.arange(len(trials.returns)) % len(env.train_tasks)
        tasks = env.train_tasks[numbers.numpy()]
        stored = play(env, tasks, partial(agent.act, z=agent.stored_z(data, numbers, rng)), rng)
        score["eval/train_return_stored_context"] = float(stored.returns.mean())
        score["eval/train_return_own_context"] = float(play_trials(agent, env, tasks, rng).returns.mean())
    if plot:
        env.write_paths(plot, [agent.columns(episodes.rows) for episodes in trials.rounds])
    if frames:
        write_video(video, frames, fps=20)
    return score


# ---- Environment and data ----

# The values of --env-id. A family that is written above gets a line here. One in your own module needs none.
FAMILIES: dict[str, type[Family]] = {
    **BUILT_IN,
}


def make_env(args: Args) -> CheckedFamily:
    return CheckedFamily(find_family(args.env_id, FAMILIES), args)


def make_buffers(agent: Agent, env: CheckedFamily) -> tuple[TaskBuffers, TaskBuffers]:
    """The replay and the contexts. Offline they are one, and hold a file for each training task."""
    args = agent.args
    empty = partial(TaskBuffers, len(env.train_tasks), sum(agent.widths), args.buffer_size, agent.device)
    if not args.data_dir:
        return empty(), empty()
    data = empty()
    for task, path in enumerate(env.files.paths):
        rows = torch.from_numpy(env.files.rows(path, agent.widths))
        data.add(torch.full((len(rows),), task), rows)
        if data.sizes[task] <= args.context_size:
            raise UserError(f"{path} gives only {data.sizes[task]} transitions: lower --context-size below that")
    return data, data


def require_room(replay: TaskBuffers, args: Args) -> None:
    """By the end, every task has room for as many rows as the one that chance draws most often."""
    count, _, width = replay.rows.shape
    visits = max(0, args.total_timesteps / count - args.initial_steps) / steps_per_visit(args)
    rows = min(args.buffer_size, args.initial_steps + steps_per_visit(args) * (visits + 3 * math.sqrt(visits)))
    nbytes = 4 * count * rows * width
    in_contexts = 0 if args.clear_context else 1 - args.extra_steps / steps_per_visit(args)
    copies = 1 + replay.GROWTH + in_contexts  # a growing buffer's old tensor lies beside its new one
    require_memory(round(copies * nbytes), replay.rows.device)
    print(f"replay: about {nbytes / 1e9:.2f} GB by the end")


# ---- A trained run ----


def load_policy(source: str | Path) -> TrialPolicy:
    """The averaged weights of a run directory, or of a file of weights. docs/pearl.md shows its use."""
    state = read_checkpoint(Path(source).expanduser())
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    obs_size, action_size = state["agent"]["space_sizes"].tolist()
    with own_random_numbers(args):
        agent = Agent(obs_size, action_size, args, torch.device("cpu"))
    load_weights(agent, state)
    return TrialPolicy(agent.averaged(), obs_size, action_size)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    with closing(make_env(args)) as env:
        if (sizes := state["agent"]["space_sizes"].tolist()) != (found := [env.obs_size, env.action_size]):
            raise UserError(f"the run's observations and actions have the sizes {sizes}, not {found}: change --env-id")
        agent = Agent(env.obs_size, env.action_size, args, chosen_device(args))
        load_weights(agent, state)
        plot = video.parents[1] / "trajectories" / f"{video.stem}.png" if args.capture_video else None
        with own_random_numbers(args):
            score = evaluate(agent, env, make_buffers(agent, env)[1], video, plot)
    return score


# ---- This script's flags ----

ALSO_MAY_CHANGE = {"export_buffers", "target_return", "data_dir"}  # on resuming. The data may move, but not change
EVALUATION_MAY_CHANGE = {"seed", "env_id", "horizon", "num_eval_trials", "trial_steps", "prior_episodes"}
Flags = Args


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(env_id="cheetah-dir", seed=2)`."""
    args = settled(stored := stored_settings(flags), flags)
    require_own_horizon(find_family(args.env_id, FAMILIES), stored, flags)
    if args.eval_only and flags.get("export_buffers"):
        raise UserError("--eval-only writes no buffers: drop it, or --export-buffers")
    if not steps_per_visit(args):
        raise UserError("an iteration would have no steps: raise --prior-steps, --posterior-steps or --extra-steps")
    if args.clear_context and not (args.prior_steps or args.posterior_steps or args.data_dir):
        fix = "give --prior-steps or --posterior-steps, or --no-clear-context"
        raise UserError(f"a cleared context would stay empty: {fix}")
    if args.trial_steps <= args.prior_episodes * args.horizon:
        fix = "raise --trial-steps above --prior-episodes times --horizon"
        raise UserError(f"a trial would end before it adapts: {fix}")
    return args


# ---- Shared text: flags, checkpoints and logs. They name no setting of the algorithm ----

FORMAT = 3
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
SOURCE = Path(__file__).read_bytes()  # read now, since it may be edited while a run sets itself up
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every", "replay_device"}
FOR_PLAYING: dict[str, Any] = dict(device="auto", compile=False, track=False, capture_video=False)


def parse_count(words: list[str]) -> int:
    """An int that may be typed as 1e6."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(words[0] if words[0].isdigit() else float(words[0]))


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those. The help shows the defaults that follow from them."""
    words = [word for word in argv if word not in ("-h", "--help")]
    count = tyro.constructors.PrimitiveConstructorSpec(1, "INT", parse_count, lambda _: True, lambda n: [str(n)])
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda field: count if field.type is int else None)
    values = vars(tyro.cli(Flags, args=words, registry=registry))
    typed = {word.split("=")[0].replace("_", "-") for word in words}
    flags = {name: value for name, value in values.items() if {flag(name), flag(f"no_{name}")} & typed}
    if words != argv:
        tyro.cli(Flags, args=["--help"], default=Flags(**vars(make_args(**flags))), description=Args.__doc__)
    return flags


def settled(earlier: dict[str, Any], flags: dict[str, Any]) -> Args:
    """A flag beats an earlier run's settings, which beat the defaults. Each value must lie in its type's interval."""
    given = earlier | flags
    if given.get("seed") == -1:
        given["seed"] = earlier.get("seed", secrets.randbelow(1_000_000))
    others = vars(Flags()).keys() - vars(Args()).keys()  # which make_args has dealt with
    args = Args(**preset_defaults(given) | {name: given[name] for name in given.keys() - others})
    calls.check_intervals(args)
    return args


def settings_of(state: dict[str, Any]) -> dict[str, Any]:
    """Those in a file of weights. A field that was added since takes its default, or its metadata's `before`."""
    if not state["args"]:
        raise UserError(f"{state['path']} has no settings, and serves only --init-from: migrate it inside its run")
    defaults = vars(Args())
    if unknown := state["args"].keys() - defaults.keys():
        raise UserError(f"this run is from another script, which has {flag(min(unknown))}: open it with that one")
    before = {each.name: each.metadata["before"] for each in fields(Args) if "before" in each.metadata}
    return defaults | before | state["args"]


def has_results(run_dir: str | Path | None) -> bool:
    return bool(run_dir) and any(Path(run_dir or "", name).exists() for name in (*CHECKPOINTS, "metrics.jsonl"))


def stored_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """Those of the run that is to be resumed or evaluated, if any."""
    if flags.get("snapshot") and not flags.get("eval_only"):
        raise UserError("--snapshot goes with --eval-only")
    if not has_results(flags.get("run_dir")):
        if flags.get("eval_only"):
            raise UserError("--eval-only needs a --run-dir that holds a run")
        return {}
    settings = settings_of(read_checkpoint(Path(flags["run_dir"], flags.get("snapshot") or "")))
    return settings | FOR_PLAYING if flags.get("eval_only") else settings


def check_settings(args: Args, state: dict[str, Any], free: set[str]) -> None:
    for name, old in settings_of(state).items():
        if name not in MAY_CHANGE | ALSO_MAY_CHANGE | free and (new := getattr(args, name)) != old:
            raise UserError(f"{flag(name)} was {old}, not {new}, in {args.run_dir}: match it, or use another --run-dir")
    record = Path(args.run_dir or "", "script.py")
    if record.exists() and record.read_bytes().splitlines() != SOURCE.splitlines():
        print(f"note: {Path(__file__).name} differs from the script that started this run, which is kept as {record}")


def chosen_device(args: Args) -> torch.device:
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device)


def set_up_torch(args: Args) -> torch.device:
    """Also seeds the run."""
    try:
        device = chosen_device(args)
        torch.zeros(1, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise UserError(f"device {args.device} does not work here: use --device cpu") from error
    if platform.libc_ver()[0] == "glibc":  # keeping freed batches in the heap takes up to a sixth off an update
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)
    render_on(args.device)
    torch.set_float32_matmul_precision("high" if args.compile and device.type == "cuda" else "highest")  # TF32
    torch.set_num_threads(args.threads or torch.get_num_threads())
    seed_generators(args.seed, device)
    return device


def seed_generators(seed: int, device: torch.device) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    (torch.default_generator if device.type == "cpu" else torch).manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    states = dict(python=random.getstate(), numpy=(kind, np.array(key).tolist(), *rest), cpu=torch.get_rng_state())
    return states | ({} if device.type == "cpu" else {device.type: getattr(torch, device.type).get_rng_state(device)})


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["cpu"])
    if device.type != "cpu" and device.type in states:
        getattr(torch, device.type).set_rng_state(states[device.type], device)


@contextmanager
def own_random_numbers(args: Args) -> Iterator[None]:
    """Whatever is drawn inside is the same each time, and training does not notice it."""
    device = chosen_device(args)
    paused = generator_states(device)
    seed_generators(args.seed + 1, device)
    try:
        yield
    finally:
        set_generators(paused, device)


def require_finite(**values: Tensor | float) -> None:
    for name, value in values.items():
        if not math.isfinite(value.sum() if isinstance(value, Tensor) else value):
            raise UserError(f"{name} is not finite: check the environment's output, or lower the learning rates")


def finite_floats(metrics: dict[str, Tensor]) -> dict[str, float]:
    """Reads them from the device in one transfer."""
    values = dict(zip(metrics, torch.stack([*metrics.values()]).tolist(), strict=True)) if metrics else {}
    require_finite(**values)
    return values


def other_attributes(agent: nn.Module) -> dict[str, Any]:
    """What `agent.state_dict()` misses, in the agent and its networks: optimisers, schedulers, counters and modes."""
    state = {}
    internals = vars(nn.Module()).keys() - {"training"}
    for owner, module in agent.named_modules():
        names = vars(module).keys() - internals - set(getattr(module, "NOT_SAVED", ()))
        if re.fullmatch(r"torch\..*(?<!container)", type(module).__module__):  # one of torch's layers
            names &= {"training", "p"}
        for name in names:
            value, path = getattr(module, name), f"{owner}.{name}".lstrip(".")
            items = value if isinstance(value, list | tuple) else [value]
            if hasattr(value, "state_dict"):
                state[path] = value.state_dict()
            elif all(isinstance(item, int | float | str | None) for item in items):
                state[path] = value
            elif not (inspect.isroutine(value) or isinstance(value, partial)):
                fix = "make it an nn.Buffer or nn.Module, give it a state_dict, or, if constant, add it to NOT_SAVED"
                raise UserError(f"a checkpoint cannot hold agent.{path}: {fix}")
    return state


def load_weights(agent: nn.Module, state: dict[str, Any], resuming: bool = False) -> None:
    """To resume, it also takes the other attributes, and which weights are frozen."""
    try:
        agent.load_state_dict(state["agent"])
        for path, value in state["attributes"].items() if resuming else ():
            owner, _, name = path.rpartition(".")
            if isinstance(value, dict):
                getattr(agent.get_submodule(owner), name).load_state_dict(value)
            else:
                setattr(agent.get_submodule(owner), name, value)
        for name, learns in state["learns"].items() if resuming else ():
            agent.get_parameter(name).requires_grad_(learns)
    except (RuntimeError, AttributeError, ValueError) as error:
        cause = " ".join(str(error).split())[:250]
        raise UserError(f"the checkpoint does not fit this agent ({cause}): use the run's script.py") from None


def write_atomically(path: Path, content: bytes, backup: Path | None = None) -> None:
    path.parent.mkdir(exist_ok=True)
    with (unfinished := path.with_suffix(".partial")).open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    if backup and path.exists():
        path.replace(backup)
    unfinished.replace(path)


def whole_checkpoints(source: Path) -> Iterator[dict[str, Any]]:
    """A file of weights, or a run directory's checkpoints from the newest on. Asking for one too many is an error."""
    for path in filter(Path.exists, [source / name for name in CHECKPOINTS] if source.is_dir() else [source]):
        try:
            with zipfile.ZipFile(path) as archive:  # torch.load verifies no checksums
                if archive.testzip():
                    raise zipfile.BadZipFile("wrong checksum")
            state = torch.load(path, map_location="cpu", weights_only=True)
            version = state["format"]
        except Exception as error:  # damage can show as nearly any exception
            print(f"cannot load {path}: {' '.join(str(error).split())[:200]}")
            continue
        if version != FORMAT:
            fix = f"upgrade it with `solorl-migrate {source}`" if version < FORMAT else "update this script"
            raise UserError(f"{path} has format {version}, and this script reads format {FORMAT}: {fix}")
        yield state | dict(path=path)
    raise UserError(f"no usable checkpoint at {source}: restore its files, or name another")


def read_checkpoint(source: Path) -> dict[str, Any]:
    return next(whole_checkpoints(source))


@calls.between_runs
def evaluate_saved(args: Args) -> dict[str, float]:
    """Reports an --eval-only, with the settings in which it differs from the run."""
    run_dir = Path(args.run_dir or "")
    state = read_checkpoint(run_dir / (args.snapshot or ""))
    check_settings(args, state, free=EVALUATION_MAY_CHANGE | {"total_timesteps"})
    set_up_torch(args)
    stored = settings_of(state)
    changes = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE and value != stored[name]}
    score = evaluate_weights(args, state, run_dir / "videos" / video_name(state["step"], changes))
    print(f"step {state['step']}: {describe(score)}, from {state['path']}")
    line = dict(step=state["step"], weights=os.path.relpath(state["path"], run_dir), env_id=args.env_id, seed=args.seed)
    try:
        with (run_dir / "evaluations.jsonl").open("a") as file:
            print(json.dumps(line | changes | score), file=file)
    except OSError as error:  # another person's run can still be evaluated
        print(f"note: the result is not recorded: {error}")
    return score


class Run(ExitStack):
    """The run directory: its lock, logs and checkpoints."""

    def __init__(self, args: Args, callback: Callback | None = None) -> None:
        super().__init__()
        if args.track and not importlib.util.find_spec("wandb"):
            raise UserError("--track needs Weights & Biases: pip install wandb")
        name = re.sub("[/:]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{time.time_ns()}")
        self.dir = Path(args.run_dir or Path(args.work_dir, name))
        self.args = args
        self.on_evaluation = callback
        self.is_told_to_stop = False
        self.stop_signal = 0
        self.log_lines = 0
        self.timings: dict[str, float] = {}
        self.known_optimizers: set[torch.optim.Optimizer] = set()

    def start(self, agent: nn.Module, now: Progress, stores: dict[str, Any]) -> bool:
        """Claims the directory, and loads its checkpoint, if any. Returns whether there is work left.

        `stores` has the replay, and whatever else has its save, load and prune, by their folders in the run directory.
        """
        self.agent = agent
        self.now = now
        self.stores = stores
        self.started = time.monotonic()
        other_attributes(agent)  # what cannot be saved is refused before there is a directory
        self.dir.mkdir(parents=True, exist_ok=True)
        self.enter_context(FileLock(self.dir / "lock", blocking=False))
        if has_results(self.dir):
            self.resume()
            print(f"{'already finished' if now.finished(self.args) else 'resuming'} at step {now.step}")
            if now.finished(self.args):
                return False
        else:
            write_atomically(self.dir / "script.py", SOURCE)
            write_atomically(self.dir / "chosen.json", json.dumps(calls.chosen_flags(self.args)).encode())
        heeded = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
        for number in (each for each in signal.Signals if each.name in heeded):
            previous = signal.signal(number, lambda number, _: setattr(self, "stop_signal", number))
            self.callback(signal.signal, number, previous)
        self.enter_context(register_optimizer_step_pre_hook(self.refuse_stray))
        self.last_step = now.step
        self.checkpoint()
        self.open_logs()
        self.enter_context(suppress(calls.Stopped))
        return True

    def resume(self) -> None:
        for state in whole_checkpoints(self.dir):
            extended = self.args.total_timesteps > state["args"]["total_timesteps"]
            check_settings(self.args, state, free={"total_timesteps"} if extended else set())
            load_weights(self.agent, state, resuming=True)
            vars(self.now).update(state["progress"])
            try:
                for name, store in () if self.now.finished(self.args) else self.stores.items():
                    store.load(self.dir / name, state["stores"][name])
                break
            except FileNotFoundError:  # no crash does that, so an older checkpoint is no remedy
                raise
            except OSError as error:
                print(f"cannot load {state['path']}: {error}")
        if state["path"] != (newest := self.dir / CHECKPOINTS[0]) and newest.exists():
            newest.replace(self.dir / "checkpoint.damaged.pt")  # or it would become the fallback
        for path, value in other_attributes(self.agent).items():
            if isinstance(value, dict) and path not in state["attributes"]:
                print(f"note: the checkpoint is older than agent.{path}, which starts afresh")
        set_generators(state["generators"], chosen_device(self.args))
        self.log_lines = state["log_lines"]
        self.timings = state["timings"]
        self.started -= state["seconds"]

    def open_logs(self) -> None:
        args, step = self.args, self.now.step
        write_atomically(self.dir / "args.json", json.dumps(vars(args), indent=2).encode())
        log = self.dir / "metrics.jsonl"
        kept = log.read_bytes().split(b"\n")[:-1][: self.log_lines] if log.exists() else []  # up to the checkpoint
        write_atomically(log, b"".join(line + b"\n" for line in kept))
        self.log_lines = len(kept)
        self.log_file = self.enter_context(log.open("ab"))
        self.writer = self.enter_context(SummaryWriter(self.dir, purge_step=step and step + 1, flush_secs=10))
        rows = "".join(f"\n|{name}|{value}|" for name, value in vars(args).items())
        self.writer.add_text("hyperparameters", f"|param|value|\n|-|-|{rows}", step)
        if args.track:
            import wandb

            if not (id_file := self.dir / "wandb_id").exists():
                write_atomically(id_file, secrets.token_hex(8).encode())
            where: Any = dict(project=args.wandb_project_name, entity=args.wandb_entity, name=self.dir.name)
            self.wandb = wandb.init(id=id_file.read_text(), resume="allow", config=vars(args), dir=self.dir, **where)
            self.wandb.define_metric("*", step_metric="global_step")
            self.push(lambda kind, *_: self.wandb.finish(exit_code=int(kind not in (None, SystemExit))))
        size = sum(weight.numel() for weight in self.agent.parameters() if weight.requires_grad)
        print(f"{args.env_id}, preset {args.preset}, seed {args.seed}: {size:,} parameters on {chosen_device(args)}")
        print(f"run directory: {self.dir}", flush=True)
        self.bar = self.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))

    def refuse_stray(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer in self.known_optimizers or getattr(optimizer, "temporary", False):
            return
        is_held = any(value is optimizer for module in self.agent.modules() for value in vars(module).values())
        trained = {weight for group in optimizer.param_groups for weight in group["params"]}
        if not (is_held and trained <= set(self.agent.parameters())):
            fix = "make it, and all that it trains, attributes of the agent, or else set its `temporary` to True"
            raise UserError(f"no checkpoint would hold this {type(optimizer).__name__}: {fix}")
        self.known_optimizers.add(optimizer)

    def passed(self, interval: int) -> bool:
        """Whether the step has passed a multiple of the interval since the last safe point. Never, for 0."""
        return interval > 0 and self.now.step // interval > self.last_step // interval

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.monotonic()
        yield
        self.timings[f"time/{phase}"] = self.timings.get(f"time/{phase}", 0) + time.monotonic() - start

    def log(self, values: dict[str, float]) -> None:
        step, seconds = self.now.step, time.monotonic() - self.started
        if "charts/episodic_return" in values:
            self.bar.set_postfix_str(f"return {values['charts/episodic_return']:.4g}", refresh=False)
        values = values | {"charts/SPS": step / seconds} | self.timings
        self.log_file.write(json.dumps({"step": step, "seconds": round(seconds, 2)} | values).encode() + b"\n")
        self.log_file.flush()
        self.log_lines += 1
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    def show(self, tag: str, frames: Tensor) -> None:
        """Pictures for TensorBoard: [N, 3, H, W], from 0 to 255."""
        self.writer.add_images(tag, frames.clamp(0, 255).byte().cpu(), self.now.step)

    def record(self, score: dict[str, float]) -> None:
        """Logs an evaluation, and keeps the weights if it is the best so far."""
        require_finite(**{"the evaluation's return": score["eval/episodic_return"]})
        self.now.score = score
        self.log(score)
        tqdm.write(f"step {self.now.step}: {describe(score)}")
        if score["eval/episodic_return"] > self.now.best_return:
            self.now.best_return = score["eval/episodic_return"]
            self.save("best.pt")
        self.tell_callback(score)

    def tell_callback(self, score: dict[str, float]) -> None:
        with own_random_numbers(self.args):
            self.is_told_to_stop |= bool(self.on_evaluation and self.on_evaluation(self.now.step, dict(score)))

    def save(self, name: str, backup: Path | None = None, **more: Any) -> None:
        """Writes the weights and the settings."""
        weights = self.agent.state_dict()
        require_finite(**weights)
        buffer = io.BytesIO()  # in memory first, because torch.save obscures a full disk
        torch.save(dict(format=FORMAT, step=self.now.step, args=vars(self.args), agent=weights, **more), buffer)
        try:
            torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            kind = re.findall(r"GLOBAL (\S+)", str(error)) or ["a value"]
            raise UserError(f"a checkpoint cannot hold {kind[0]}: keep Python's numbers, or tensors") from None
        write_atomically(self.dir / name, buffer.getvalue(), backup)

    def checkpoint(self) -> None:
        self.save(
            CHECKPOINTS[0],
            backup=self.dir / CHECKPOINTS[1],
            attributes=other_attributes(self.agent),
            learns={name: weight.requires_grad for name, weight in self.agent.named_parameters()},
            progress=vars(self.now),
            stores={name: store.save(self.dir / name) for name, store in self.stores.items()},
            generators=generator_states(chosen_device(self.args)),
            log_lines=self.log_lines,
            timings=self.timings,
            seconds=time.monotonic() - self.started,
        )
        for name, store in self.stores.items():
            store.prune(self.dir / name)
        self.saved_at = time.monotonic()

    def safe_point(self) -> None:
        """Call it where the state is whole, at the end of a step. It saves if that is due, and exits after a signal."""
        if self.passed(self.args.keep_every):
            self.save(f"snapshots/{self.now.step}.pt")
        self.bar.update(self.now.step - self.last_step)
        self.last_step = self.now.step
        stop_signal, is_due = self.stop_signal, time.monotonic() - self.saved_at >= self.args.checkpoint_seconds
        if stop_signal or is_due or self.is_told_to_stop or self.now.finished(self.args):
            os.fsync(self.log_file.fileno())
            self.writer.flush()
            self.checkpoint()
        if stop_signal:
            tqdm.write(f"saved at step {self.now.step}: resume with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)
        if self.is_told_to_stop and not self.now.finished(self.args):
            raise calls.Stopped


def main(argv: list[str] | None = None) -> None:
    try:
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)
    except Timeout as error:
        sys.exit(f"error: another process holds {error.lock_file}: stop it, or use another --run-dir")
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
