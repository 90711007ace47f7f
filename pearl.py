"""PEARL: off-policy meta-RL with a probabilistic context (Rakelly et al., 2019, https://arxiv.org/abs/1903.08254).

    python pearl.py

Top to bottom:
- Settings: `Args` and the presets. A new field is a new flag.
- Networks, and PEARL's formulas.
- Agent: `critic_loss`, `actor_loss` and `update`. A network, optimiser or counter that is an attribute of it is saved.
- Training: `train` and `train_step` are the paper's Algorithm 1.
- Evaluation: `play_trials` is its Algorithm 2.
- Environment: `FAMILIES` names the families of tasks, which are in solorl_tasks/. docs/tasks.md shows how to add one.
- Below the ruled line, the command line, the run directory and `load_policy`.

docs/pearl.md has the scores, and where the presets depart from the paper.
"""

import copy
import math
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor, nn

from common.episodes import find_files
from common.replay import free_bytes
from common.task_replay import GROWTH, TaskBuffers, Transitions, read_task, task_file
from common.video import choose_renderer, write_video
from solorl_tasks.ant import Ant, AntDir, AntGoal  # noqa: F401 (for families that are written in a copy)
from solorl_tasks.cheetah import CheetahDir, CheetahVel
from solorl_tasks.family import Family, FamilyError, unit_vectors  # noqa: F401
from solorl_tasks.humanoid import HumanoidDir
from solorl_tasks.ml1 import Reach
from solorl_tasks.mujoco_family import TWO_DIRECTIONS, Body  # noqa: F401
from solorl_tasks.point_robot import PointRobot, SparsePointRobot, draw_paths
from solorl_tasks.rand_params import HopperRandParams, WalkerRandParams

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


@dataclass
class Args:
    """PEARL on a family of tasks. The defaults depend on --preset and --env-id."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Count = 1  # the seed of the whole run; -1 draws one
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
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Tasks
    env_id: str = "point-robot"
    """the family: point-robot, sparse-point-robot, cheetah-dir, cheetah-vel, ant-dir, ant-goal, humanoid-dir,
    walker-rand-params, hopper-rand-params, ml1-reach, or your own as my_module:MyFamily"""
    num_train_tasks: Length = 80  # tasks to train on
    num_test_tasks: Length = 20  # other tasks, to evaluate on
    task_seed: Annotated[int, "[0, 4294967295]"] = 1337  # the seed of the tasks, which --seed does not change
    horizon: Length = 20  # the time limit of an episode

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
    prior_episodes: Size = 1  # a trial's first episodes, whose z comes from the prior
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


# A preset beats a family's own `defaults`.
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
# fmt: on
PHASES = ("prior_steps", "posterior_steps", "extra_steps")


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


def with_z(obs: Tensor, z: Tensor) -> Tensor:
    """[N * B, O] and [N, Z] to [N * B, O + Z]."""
    return torch.cat([obs, z.repeat_interleave(len(obs) // len(z), dim=0)], dim=1)


# ---- PEARL's formulas ----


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


# ---- Agent ----


def weights_of(*networks: nn.Module) -> list[Tensor]:
    return [weight for network in networks for weight in network.parameters()]


def adam(weights: Iterable[Tensor], learning_rate: float) -> torch.optim.Adam:
    return torch.optim.Adam([weight for weight in weights if weight.requires_grad], learning_rate, fused=True)


def descend(optimizer: torch.optim.Optimizer, loss: Tensor) -> None:
    """One step. Only the optimiser's own weights get a gradient, so the policy's loss leaves the critics alone."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    loss.backward(inputs=weights)
    optimizer.step()
    for weight in weights:
        weight.grad = None


class Agent(nn.Module):
    """SAC with a value network, in which every network also sees z, a guess at the task."""

    NOT_SAVED = ("followers",)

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
        self.to(device)  # networks go above this line, and their optimisers below

        temperature = [self.log_alpha] if args.autotune else []
        self.optimizers = [  # of the critics' loss, and of the actor's
            adam(weights_of(self.encoder, self.critics), args.learning_rate),
            adam(weights_of(self.value, self.policy) + temperature, args.learning_rate),
        ]
        self.followers = [  # slow weights, those that they follow, and the rate
            (weights_of(self.target_value), weights_of(self.value), args.tau),
            (weights_of(self.averages), weights_of(self.encoder, self.policy), 1 / args.policy_average),
        ]
        self.losses: list[Any] = [self.critic_loss, self.actor_loss]
        if args.compile:
            self.losses = [torch.compile(loss, mode="reduce-overhead", fullgraph=True) for loss in self.losses]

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

    def forward(self, obs: Tensor, z: Tensor) -> Tensor:
        """The deterministic action, for a trained policy: [N, O] and [N, Z] to [N, A]."""
        return self.distribution(with_z(obs, z))[0].tanh()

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

    def update(self, context: Tensor, batch: Transitions) -> dict[str, Tensor]:
        """One step of each loss. Whatever is put into their metrics is logged."""
        critic_loss, actor_loss = self.losses
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, z, critic_metrics = critic_loss(context, batch)
        descend(self.optimizers[0], loss)
        loss, actor_metrics = actor_loss(z, batch)
        descend(self.optimizers[1], loss)
        with torch.no_grad():
            for slow, online, rate in self.followers:
                torch._foreach_lerp_(slow, online, rate)
        return {f"losses/{name}": value for name, value in (critic_metrics | actor_metrics).items()}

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

    def averaged(self) -> "Agent":
        """A copy to evaluate."""
        other = copy.deepcopy(self)
        other.encoder, other.policy = other.averages
        return other


# ---- Training ----

TRAIN_STREAM, TASK_STREAM, EVAL_STREAM = 0, 1, 2
Hook = Callable[[], None]
Frames = list[np.ndarray] | None


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    device = set_up_torch(args)
    with closing(make_env(args)) as env:
        learner = Learner(args, device, env)
        announce(learner)
        with Run(args, learner).open() as run:
            while not learner.finished:
                if learner.eval_due:
                    record_evaluation(learner, run)
                else:
                    train_step(learner, run)
                run.safe_point()
            if args.export_buffers:
                export_buffers(learner, run.dir)
    print(f"{describe(learner, learner.score)}, files in {run.dir}")
    return learner.score


def train_step(learner: "Learner", run: "Run") -> None:
    """One iteration of Algorithm 1. The learner says what work is owed, so a resumed run joins where it stopped.

    The paper's two loops over tasks are the first dimension of the episodes and of the batches.
    """
    agent, losses = learner.agent, {}
    if not (learner.phases or learner.updates_owed):
        begin_iteration(learner)  # draw tasks, and empty their contexts

    while learner.phases:  # z from the prior, and then from the posterior
        run.safe_point()
        with run.timing("collect"):
            collect(learner, run.safe_point)  # draw z, play an episode a task, and add it to the replay and the context

    while learner.updates_owed:
        run.safe_point()
        with run.timing("update"):
            context, batch = agent.sample(learner.replay, learner.contexts)
            losses = agent.update(context, batch)  # infer z, then step the encoder, the critics and the actor
        learner.updates += 1
        learner.updates_owed -= 1

    end_iteration(learner, run, losses)


class Learner:
    """All that changes during training. A checkpoint holds every attribute of it, and of what it holds."""

    NOT_SAVED = ("env",)

    def __init__(self, args: Args, device: torch.device, env: Family) -> None:
        self.args, self.env = args, env
        self.step = self.iteration_start = self.rounds = self.updates = 0
        self.phases, self.updates_owed, self.eval_due = list[dict[str, Any]](), 0, False  # the work that is owed
        self.episodes = list[tuple[float, int]]()  # the return and the length of each since the last log
        self.score, self.scored_at, self.best_return = dict[str, float](), 0, -math.inf
        self.data_checksum = list[int]()

        self.train_tasks, self.test_tasks = split_tasks(env, args)
        obs_size = try_family(env, self.test_tasks[:1].copy(), args)
        width = sum(Transitions.widths(obs_size, env.action_size))
        self.check_sizes(width, device)
        self.agent = Agent(obs_size, env.action_size, args, device)
        self.replay, self.contexts = (TaskBuffers(len(self.train_tasks), width, args.buffer_size, device) for _ in "12")
        for name, buffers in self.buffers.items():
            buffers.folder = f"replay/{name}"
        if args.data_dir:
            self.read_data(Path(args.data_dir).expanduser())
        if env.held_out and any(np.isclose(self.train_tasks, task).all(1).any() for task in self.test_tasks):
            fix = "match the data's --num-train-tasks and --task-seed" if args.data_dir else "draw distinct tasks"
            raise UserError(f"a test task is also a training task: {fix}")

    @property
    def finished(self) -> bool:
        target, score = self.args.target_return, self.score.get("eval/episodic_return", -math.inf)
        reached = target is not None and score >= target and self.scored_at == self.step
        owes_work = self.phases or self.updates_owed or self.eval_due
        return (reached or self.step >= self.args.total_timesteps) and not owes_work

    @property
    def buffers(self) -> dict[str, TaskBuffers]:
        """Those that a checkpoint needs."""
        return {} if self.args.data_dir else dict(transitions=self.replay, contexts=self.contexts)

    def check_sizes(self, width: int, device: torch.device) -> None:
        if not (self.args.data_dir or self.args.eval_only):
            copies = 1 + GROWTH + (not self.args.clear_context)  # a growing buffer's old tensor lies beside its new one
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
            self.replay.folder = None  # the files are its copy on disk
            for number, file in enumerate(files):
                task, rows = read_task(file, args.env_id, widths, self.test_tasks.shape[1])
                if (held := min(file.rows, longest)) <= args.context_size:
                    raise ValueError(f"{file.path} gives only {held} transitions: lower --context-size below that")
                self.replay.add(torch.full((file.rows,), number), rows)
                tasks.append(task)
        except ValueError as error:
            raise UserError(str(error)) from error
        self.train_tasks, self.data_checksum = np.stack(tasks), [file.checksum for file in files]

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return State(self).save(run_dir)

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        if state["data_checksum"] != self.data_checksum:
            raise UserError(f"the files in {self.args.data_dir} have changed: restore them, or use another --run-dir")
        State(self).load(upgraded(state, self), run_dir)


def begin_iteration(learner: Learner) -> None:
    """Plan the collection. A phase lists its tasks, the steps that each still owes, and where the data goes."""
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
    with repeated_if_stopped(learner.args):
        from_prior = phase["prior_episodes"] > 0
        z = agent.prior_z(len(tasks), rng) if from_prior else agent.stored_z(learner.contexts, tasks, rng)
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


def end_iteration(learner: Learner, run: "Run", losses: dict[str, Tensor]) -> None:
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


class Episodes(NamedTuple):
    rows: Tensor  # [N, T, width], on the CPU
    valid: Tensor  # [N, T]; false after an episode's end
    returns: np.ndarray  # [N]
    successes: np.ndarray | None = None  # [N], if the family reports them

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
    check = partial(require_finite_outputs, env, tasks)
    check(live, 0, observation=obs)
    while live.any() and len(rows) < agent.args.horizon:
        action = agent.act(obs, z, rng if explore else None)
        require_finite(action=action[live].sum())  # or the family would be blamed for what follows
        next_obs, reward, terminal = env.step(action, live)
        reward = one_per_task(env, reward, len(tasks))
        dense_reward = env.dense_reward(reward)
        check(live, len(rows) + 1, observation=next_obs, reward=reward, dense_reward=dense_reward, terminal=terminal)
        row = np.column_stack([obs, action, reward, next_obs, dense_reward, terminal])
        rows.append(np.where(live[:, None], row, 0).astype(np.float32))
        valid.append(live)
        if frames is not None and live[0]:
            frames.append(env.draw())
        obs, returns = next_obs.copy(), returns + np.where(live, reward, 0)
        live = live & ~np.logical_or(terminal, env.truncated)
        each_step()
    successes = copy.copy(env.succeeded)
    return Episodes(torch.from_numpy(np.stack(rows, 1)), torch.from_numpy(np.stack(valid, 1)), returns, successes)


# ---- Evaluation ----


def play_trials(
    agent: Agent, env: Family, tasks: np.ndarray, rng: np.random.Generator, each_step: Hook, frames: Frames = None
) -> tuple[list[Episodes], np.ndarray]:
    """A trial on each task, whose only context is its own episodes. Returns those, and each trial's last return."""
    args, played = agent.args, list[Episodes]()
    context = TaskBuffers(len(tasks), sum(agent.widths), args.trial_steps + args.horizon, agent.device)
    while len(going := torch.where(context.added < args.trial_steps)[0]):
        if len(played) < args.prior_episodes:
            z = agent.prior_z(len(going), rng)
        else:
            z = agent.posterior_z(context.rows[going], rng, context.sizes[going])
        played.append(play(agent, env, tasks[going.numpy()], z, rng, False, each_step, None if going[0] else frames))
        played[-1].add_to(context, going)
    return played, of_last_episodes(played, "returns", args)


def of_last_episodes(played: list[Episodes], name: str, args: Args) -> np.ndarray:
    """A field of each trial's last episode. A round has an episode for each trial that still lacked steps."""
    values, steps = np.zeros((2, len(played[0].returns)))
    for episodes in played:
        going, found = steps < args.trial_steps, getattr(episodes, name)
        values[going] = 0 if found is None else found
        steps[going] += episodes.valid.sum(1).numpy()
    return values


def evaluate(learner: Learner, folder: Path, name: str, each_step: Hook = lambda: None) -> dict[str, float]:
    """Trials on the test tasks. Offline, also on as many training tasks, with their own and with stored context."""
    args, agent, env, count = learner.args, learner.agent.averaged(), learner.env, len(learner.test_tasks)
    rng, frames = np.random.default_rng([args.seed, EVAL_STREAM]), list[np.ndarray]() if args.capture_video else None
    tasks = np.tile(learner.test_tasks, (args.num_eval_trials, 1))
    with own_random_numbers(args):
        played, returns = play_trials(agent, env, tasks, rng, each_step, frames)
        on_data = evaluate_on_data(learner, agent, len(tasks), rng, each_step) if args.data_dir else {}
    score = dict(episodic_return=returns.mean(), episodic_return_std=returns.std(), episodic_return_max=returns.max())
    score["episodic_return_sem"] = returns.std() / math.sqrt(max(1, len(returns) - 1))
    score |= {f"return_episode_{number:02d}": episodes.returns.mean() for number, episodes in enumerate(played, 1)}
    if any(episodes.successes is not None for episodes in played):
        score["success_rate"] = of_last_episodes(played, "successes", args).mean()
        score["success_rate_episode_01"] = of_last_episodes(played[:1], "successes", args).mean()  # with no context
    if not env.held_out:
        score |= {f"return_task_{number}": returns[number::count].mean() for number in range(count)}
    if isinstance(env, PointRobot) and (args.capture_video or not args.eval_only):
        write_atomically(folder / "trajectories" / f"{name}.png", before_and_after(agent, learner.test_tasks, played))
    try:
        if frames:
            write_video(folder / "videos" / f"{name}.mp4", frames, fps=20)
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise
    return {f"eval/{tag}": float(value) for tag, value in (score | on_data).items()}


def evaluate_on_data(
    learner: Learner, agent: Agent, trials: int, rng: np.random.Generator, each_step: Hook
) -> dict[str, float]:
    numbers = torch.arange(trials) % len(learner.train_tasks)
    tasks, z = learner.train_tasks[numbers.numpy()], agent.stored_z(learner.contexts, numbers, rng)
    return dict(
        train_return_stored_context=play(agent, learner.env, tasks, z, rng, False, each_step).returns.mean(),
        train_return_own_context=play_trials(agent, learner.env, tasks, rng, each_step)[1].mean(),
    )


def record_evaluation(learner: Learner, run: "Run") -> None:
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        score = evaluate(learner, run.dir, str(learner.step), run.safe_point)
    learner.score, learner.scored_at, learner.eval_due = score, learner.step, False
    run.log(score)
    tqdm.write(describe(learner, score))
    if score["eval/episodic_return"] > learner.best_return:
        learner.best_return = score["eval/episodic_return"]
        run.keep_weights("best.pt")


# ---- Environment ----

# The built-in values of --env-id. Your own subclass of `Family` needs no line here: give my_module:MyFamily.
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
    "ml1-reach": Reach,
}


def family_of(env_id: str) -> type[Family]:
    return FAMILIES[env_id] if env_id in FAMILIES else imported_family(env_id)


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
    if env.held_out and (np.ndim(tasks) != 2 or len(tasks) <= args.num_train_tasks):
        raise UserError(f"{type(env).__name__}.draw_tasks must return an array of [count, P], not {np.shape(tasks)}")
    return (tasks[: args.num_train_tasks], tasks[args.num_train_tasks :]) if env.held_out else (tasks, tasks)


# ================= Plumbing: nothing below this line has to be read or edited to change the algorithm =================

# ---- Shared text: runs. `python .ci/share.py` copies such blocks from rad_sac.py ----
import collections
import ctypes
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import io
import json
import os
import platform
import random
import re
import secrets
import signal
import subprocess
import sys
import time
import typing
import weakref
import zipfile
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from decimal import Decimal
from types import GenericAlias

from filelock import FileLock, Timeout
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

FORMAT = 2
CHECKPOINTS = ("checkpoint.pt", "checkpoint.previous.pt")
MAY_CHANGE = {"run_dir", "work_dir", "eval_only", "snapshot", "device", "threads", "compile", "capture_video"}
MAY_CHANGE |= {"track", "wandb_project_name", "wandb_entity", "checkpoint_seconds", "keep_every", "replay_device"}
MAY_MOVE = ("data_dir", "mnist_dir")  # a learner checks their content when it loads a checkpoint
USUAL_FLAGS = ("preset", "env_id", "domain_name", "task_name", "seed", "total_timesteps", "run_dir", "device")
AFTER_AN_EDIT = "use the script.py in the run directory, or start a new run"
SOURCE = Path(__file__).read_bytes()  # read now, since it may be edited while a run sets itself up


class UserError(Exception):
    """Something the user can fix. It is shown without a traceback."""


@contextmanager
def short_errors() -> typing.Iterator[None]:
    try:
        yield
    except (UserError, PermissionError) as error:
        sys.exit(f"error: {error}")
    except (MemoryError, RuntimeError) as error:  # torch's CPU allocator has no exception of its own
        if not isinstance(error, MemoryError | torch.OutOfMemoryError) and "DefaultCPUAllocator" not in str(error):
            raise
        sys.exit("error: out of memory: lower --batch-size, or the size of the networks, the frames or the replay")


def require_finite(**values: Tensor | float) -> None:
    for name, value in values.items():
        if not math.isfinite(value.sum() if isinstance(value, Tensor) else value):
            raise UserError(f"{name} is not finite: check the environment's output, or lower the learning rates")


# -- Flags and settings


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def parse_count(words: list[str]) -> int:
    """An int that may be typed as 1e6."""
    if not float(words[0]).is_integer():
        raise ValueError(f"{words[0]} is not a whole number")
    return int(Decimal(words[0]))


def annotations(kind: type) -> typing.Iterator[tuple[str, Any]]:
    """What stands beside the type of each field: its bounds, or tyro's options."""
    for name, hint in typing.get_type_hints(Flags, include_extras=True).items():
        notes = (note for part in (hint, *typing.get_args(hint)) for note in getattr(part, "__metadata__", ()))
        yield from ((name, note) for note in notes if isinstance(note, kind))


def parse_flags(argv: list[str]) -> dict[str, Any]:
    """The flags that were typed, and only those."""
    if {"-h", "--help"} & set(argv):
        show_help(parse_flags([word for word in argv if word not in ("-h", "--help")]))
    registry = tyro.constructors.ConstructorRegistry()
    count = tyro.constructors.PrimitiveConstructorSpec(1, "INT", parse_count, lambda _: True, lambda n: [str(n)])
    registry.primitive_rule(lambda field: count if field.type is int else None)
    with registry:
        values = vars(tyro.cli(Flags, args=argv))
    names = {flag(name): name for name in values}
    names |= {alias: name for name, arg in annotations(type(tyro.conf.arg())) for alias in arg.aliases or ()}
    names = {f"--no-{spelling[2:]}": name for spelling, name in names.items()} | names
    typed = {names.get(word.split("=")[0].replace("_", "-")) for word in argv}
    return {name: value for name, value in values.items() if name in typed}


def show_help(flags: dict[str, Any]) -> None:
    """A group for each comment that heads some fields, with the defaults that follow from the typed flags."""
    with redirect_stdout(io.StringIO()):
        defaults = vars(Flags()) | vars(make_args(**flags))
    hints, title, groups = typing.get_type_hints(Flags, include_extras=True), "", {"Usual": list[Any]()}
    line = r'\n\n    # (.+)|^    (\w+): .*?(?:  # (.+)|\n    """((?s:.*?))""")?$'  # a heading, or a field and its help
    for heading, name, *texts in re.findall(line, inspect.getsource(Args) + inspect.getsource(Flags), re.MULTILINE):
        title = heading or title
        if name in hints:
            hint: Any = Annotated[hints.pop(name), tyro.conf.arg(help=" ".join("".join(texts).split()))]
            default = dataclasses.field(default_factory=partial(defaults.get, name))
            groups.setdefault("Usual" if name in USUAL_FLAGS else title, []).append((name, hint, default))
    section, named = partial(dataclasses.make_dataclass, "_"), partial(tyro.conf.arg, help="")
    layout: Any = GenericAlias(tuple, tuple(Annotated[section(groups[name]), named(name=name)] for name in groups))
    tyro.cli(layout, args=["--help"], description=Args.__doc__, config=(tyro.conf.OmitArgPrefixes,))


def check_bounds(args: Args) -> None:
    for name, interval in ((name, note) for name, note in annotations(str) if note.startswith(("[", "("))):
        value, (low, high) = getattr(args, name, None), map(float, interval[1:-1].split(","))
        closed_ends = [low] * interval.startswith("[") + [high] * interval.endswith("]")
        if value is not None and not (low < value < high or value in closed_ends):
            raise UserError(f"{flag(name)} must lie in {interval}, not {value}")
    for name, value in vars(args).items():
        if not isinstance(value, bool | int | float | str | list | tuple | dict | None):
            raise UserError(f"args.json cannot hold a {type(value).__name__}: make {flag(name)} a number or a str")
    if args.snapshot and not args.eval_only:
        raise UserError("--snapshot goes with --eval-only")


def read_settings(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those in a run's args.json, and for each field that was added since, the value that behaves as the run did."""
    with suppress(ValueError, AttributeError):
        settings, defaults = json.loads((folder / "args.json").read_bytes()), vars(Args())
        if settings.keys() >= {"preset", "env_id", "seed", "total_timesteps"}:
            tuples = {name for name in settings if isinstance(defaults.get(name), tuple) and settings[name] is not None}
            new = [field for field in dataclasses.fields(Args) if field.name not in settings]
            added = {field.name: field.metadata.get("before", defaults[field.name]) for field in new}
            return settings | {name: tuple(settings[name]) for name in tuples}, added
    raise UserError(f"{folder / 'args.json'} is damaged: restore it, or use another --run-dir")


def stored_settings(run_dir: str | None) -> dict[str, Any]:
    if not run_dir or not Path(run_dir, "args.json").exists():
        return {}
    settings, added = read_settings(Path(run_dir))
    if unknown := sorted(settings.keys() - vars(Args()).keys()):
        raise UserError(f"{run_dir} is from another script, which has {flag(unknown[0])}: open it with that one")
    return settings | added


def typed_and_stored(flags: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The flags that have a value, and the settings of the run in --run-dir, which supply all the others."""
    if stored := stored_settings(flags.get("run_dir")):
        stored |= {name: None for name in stored if flags.get(name, "") is None and getattr(Args, name, "") is None}
        for name, value in read_settings(Path(flags["run_dir"]))[1].items():
            print(f"note: {flags['run_dir']} is older than {flag(name)}, which is taken to have been {value}")
    flags = {name: value for name, value in flags.items() if value is not None}
    if flags.get("seed") == -1:
        flags["seed"] = stored.get("seed", secrets.randbelow(1_000_000))
    if flags.get("eval_only"):
        if not stored:
            raise UserError("--eval-only needs a --run-dir that holds a run")
        stored.update(device="auto", compile=False, track=False, capture_video=False)
        if "env_kwargs" in stored and stored["env_id"] not in ("none", flags.get("env_id", stored["env_id"])):
            stored["env_kwargs"] = "{}"  # they were another environment's
        with suppress(KeyError, TypeError, ValueError):  # the arguments that are typed change only themselves
            flags["env_kwargs"] = json.dumps(json.loads(stored["env_kwargs"]) | json.loads(flags["env_kwargs"]))
    return flags, stored


def check_settings(args: Args, free: set[str]) -> None:
    old, new = (json.loads(json.dumps(settings)) for settings in (stored_settings(args.run_dir), vars(args)))
    free = free | {name for name in MAY_MOVE if old.get(name) and new[name]}
    changed = [name for name in old if name not in MAY_CHANGE | free and old[name] != new[name]]
    if changes := "; ".join(f"{flag(name)} was {old[name]}, not {new[name]}" for name in changed):
        raise UserError(f"{args.run_dir} has other settings ({changes}): match them, or use another --run-dir")


# -- The device, and the global random generators

PAUSED_GENERATORS: list[dict[str, Any]] = []  # training's, while an evaluation draws its own numbers


def chosen_device(args: Args) -> torch.device:
    return torch.device(("cuda" if torch.cuda.is_available() else "cpu") if args.device == "auto" else args.device)


def set_up_torch(args: Args) -> torch.device:
    if args.seed >= 2**63:
        raise UserError("--seed must be below 2 ** 63")
    try:
        device = chosen_device(args)
        (torch.compile(torch.cos) if args.compile else torch.cos)(torch.zeros(1, device=device)).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        fix = " with --compile: install a C++ compiler, or drop that flag" if args.compile else ": use --device cpu"
        raise UserError(f"device {args.device} does not work here{fix}") from error
    if args.track and not importlib.util.find_spec("wandb"):
        raise UserError("--track needs Weights & Biases: pip install wandb")
    if platform.libc_ver()[0] == "glibc":  # keeping freed batches in the heap takes 10 to 18% off RAD's paper update
        for option, value in ((-4, 0), (-1, -1)):  # M_MMAP_MAX, M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)
    torch.set_float32_matmul_precision("high" if args.compile and device.type == "cuda" else "highest")  # TF32
    torch.set_num_threads(args.threads or torch.get_num_threads())
    seed_generators(args.seed)
    return device


def seed_generators(seed: int, cpu_only: bool = False) -> None:
    random.seed(seed)
    np.random.seed(divmod(seed, 2**32))
    (torch.default_generator if cpu_only else torch).manual_seed(seed)


def generator_states(device: torch.device) -> dict[str, Any]:
    states = dict(python=random.getstate(), numpy=np.random.get_state(), cpu=torch.get_rng_state())
    return states | ({} if device.type == "cpu" else {device.type: getattr(torch, device.type).get_rng_state(device)})


def set_generators(states: dict[str, Any], device: torch.device) -> None:
    setters: dict[str, Any] = dict(python=random.setstate, numpy=np.random.set_state, cpu=torch.set_rng_state)
    setters.setdefault(device.type, lambda state: getattr(torch, device.type).set_rng_state(state, device))
    for name, setter in setters.items():
        if states.get(name) is not None:
            setter(states[name])


@contextmanager
def own_random_numbers(args: Args) -> typing.Iterator[None]:
    """Whatever is drawn inside is the same each time, and neither training nor a checkpoint notices it."""
    PAUSED_GENERATORS.append(generator_states(chosen_device(args)))
    seed_generators(args.seed + 1, cpu_only=chosen_device(args).type == "cpu")
    try:
        yield
    finally:
        set_generators(PAUSED_GENERATORS.pop(), chosen_device(args))


# -- What a checkpoint holds

PLAIN = (bool, int, float, str, bytes, type(None))
MODULE_INTERNALS = set(vars(nn.Module())) - {"training"}


def leaves(value: Any) -> list[Any]:
    if not isinstance(value, dict | list | tuple | set | collections.deque):
        return [value]
    return [leaf for item in (value.values() if isinstance(value, dict) else value) for leaf in leaves(item)]


def is_data(value: Any) -> bool:
    return all(type(leaf) in PLAIN or isinstance(leaf, Tensor | np.ndarray | np.generic) for leaf in leaves(value))


def packed(value: Any) -> Any:
    """Data in the few types that torch.load takes without running code. A tuple's first item may name another."""
    if isinstance(value, np.ndarray | np.generic):
        np.save(buffer := io.BytesIO(), value, allow_pickle=False)
        return "<numpy>", buffer.getvalue()
    if isinstance(value, Tensor):
        return value.detach() if value.is_cpu else ("<device>", value.detach())
    if isinstance(value, dict):
        return {packed(key): packed(item) for key, item in value.items()}
    if isinstance(value, set | collections.deque):
        return ("<set>", packed([*value])) if isinstance(value, set) else ("<deque>", packed([*value]), value.maxlen)
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(packed, value))
    if type(value) not in PLAIN:
        raise UserError(f"a checkpoint cannot hold a {type(value).__name__}: keep numbers, text, arrays or tensors")
    return value


def is_same(first: Any, second: Any) -> bool:
    with suppress(AssertionError, TypeError, ValueError):
        torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)
        return True
    return False


def restored(saved: Any, current: Any, device: torch.device, filled: set[int]) -> Any:
    """Unpacks data, into the current objects where it can: an optimiser or a closure may hold those too."""
    again = partial(restored, device=device, filled=filled)
    if id(current) in filled:  # two names began as one object, and may have parted since
        value = again(saved, None)
        return current if is_data(current) and is_same(current, value) else value
    match saved, current:
        case ("<numpy>", content), _:
            return again(np.load(io.BytesIO(content), allow_pickle=False)[()], current)
        case ("<set>", items), _:
            return set(again(items, None))
        case ("<deque>", items, length), _:
            return collections.deque(again(items, None), length)
        case ("<device>", tensor), _:
            return again(tensor.to(device), current)
        case Tensor(), Tensor() if (saved.shape, saved.dtype) == (current.shape, current.dtype):
            filled.add(id(current))
            if not current.equal(saved.to(current.device)):
                current.detach().copy_(saved)
            return current
        case np.ndarray(), np.ndarray() if (saved.shape, saved.dtype) == (current.shape, current.dtype):
            filled.add(id(current))
            if not is_same(current, saved):  # it may be read-only
                current[...] = saved
            return current
        case Tensor(), Tensor():
            return saved.to(current.device)
        case dict(), _:
            refill = current if isinstance(current, dict) else {}
            entries = {(name := again(key, None)): again(item, refill.get(name)) for key, item in saved.items()}
            refill.clear()
            refill.update(entries)
            filled.add(id(refill))
            return refill
        case list(), list():
            current[:] = map(again, saved, [*current, *[None] * len(saved)])
            filled.add(id(current))
            return current
        case list() | tuple(), _:
            old = [*(current if isinstance(current, tuple) else ()), *[None] * len(saved)]
            return getattr(current, "_make", type(saved))(map(again, saved, old))
    return current if type(current) is type(saved) in PLAIN and current == saved else saved


class State:
    """Finds a learner's state by looking: each of its attributes, and of what they hold, under a path like `agent.x`.

    Data is saved as it is. A part tells its own state: a network, an optimiser, a scheduler, a generator or a replay.
    Other objects are looked into. Only code, and the attributes that a class lists in `NOT_SAVED`, are left out.
    """

    def __init__(self, learner: Any) -> None:
        self.learner, self.device, self.seen = learner, chosen_device(learner.args), {id(learner)}
        self.parts, self.replays = dict[str, Any](), dict[str, Any]()
        self.data, self.holders = dict[str, tuple[Any, Any]](), dict[str, Any]()  # where each datum lies, and its key
        self.look_into(learner, "")

    def look_into(self, owner: Any, prefix: str) -> None:
        self.holders[prefix] = holder = (
            owner if isinstance(owner, dict | list | tuple | collections.deque) else vars(owner)
        )
        left_out = {name for cls in type(owner).__mro__ for name in vars(cls).get("NOT_SAVED", ())}
        if isinstance(owner, nn.Module):  # its state_dict misses optimisers, counters and networks in plain lists
            is_layer = re.fullmatch(r"torch\..*(?<!container)", type(owner).__module__)  # whose sizes are no state
            left_out |= set(holder) - {"training", "p"} if is_layer else MODULE_INTERNALS
            for name, child in [(name, child) for name, child in owner.named_children() if id(child) not in self.seen]:
                self.seen.add(id(child))
                self.look_into(child, f"{prefix}{name}.")
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            is_code = inspect.isroutine(value) or isinstance(value, partial | type)
            if key in left_out or id(value) in self.seen or is_code:
                continue
            if is_data(value):
                self.data[f"{prefix}{key}"] = holder, key
            elif not isinstance(value, Args | Path | torch.device | torch.dtype):
                self.look_at(value, f"{prefix}{key}")

    def look_at(self, value: Any, path: str) -> None:
        self.seen.add(id(value))
        is_replay = hasattr(value, "prune") and hasattr(value, "folder")
        if is_replay and value.folder is not None:
            self.replays[path] = value
        if isinstance(value, np.random.Generator | torch.Generator) or hasattr(value, "state_dict"):
            self.parts[path] = value
            if not (is_replay or isinstance(value, nn.Module)):
                return
        is_plain_object = type(value).__new__ is object.__new__ and hasattr(value, "__dict__")
        if not (is_plain_object or isinstance(value, nn.Module | dict | list | tuple | collections.deque)):
            raise UserError(f"a checkpoint cannot hold {path}: give it a state_dict, or list it in NOT_SAVED")
        self.look_into(value, f"{path}.")

    def save(self, run_dir: Path) -> dict[str, Any]:
        state = {path: packed(holder[key]) for path, (holder, key) in self.data.items()}
        state |= {"<data>": list(self.data), "<parts>": list(self.parts)}
        for path, part in self.parts.items():
            if isinstance(part, nn.Module):
                state[path] = part.state_dict()
                state[f"{path} learns"] = [weight.requires_grad for weight in part.parameters()]
            elif isinstance(part, np.random.Generator):
                state[path] = packed(part.bit_generator.state)
            else:
                state[path] = packed(part.get_state() if isinstance(part, torch.Generator) else part.state_dict())
        state |= {f"{path} files": part.save(run_dir / (part.folder or path)) for path, part in self.replays.items()}
        return state | {"<generators>": packed((PAUSED_GENERATORS or [generator_states(self.device)])[0])}

    def load(self, state: dict[str, Any], run_dir: Path) -> None:
        """Format 1 has no lists of paths, and is taken once the learner has renamed its entries."""
        unpack = partial(restored, device=self.device, filled=set())
        differing = self.parts.keys() ^ state.get("<parts>", self.parts.keys() & state)
        for path in state.get("<data>", self.data.keys() & state):  # some may have been first set during training
            key = path.split(".")[-1]
            holder, key = self.data.get(path) or (self.holders.get(path.removesuffix(key), ()), key)
            if path not in self.data and not isinstance(holder, dict):
                differing.add(path)
            elif path not in self.data and key not in holder:
                holder[key] = unpack(state[path], None)
            elif path in self.data and (value := unpack(state[path], holder[key])) is not holder[key]:
                holder[key] = value
        if differing:
            raise UserError(f"only one of the script and the checkpoint has {min(differing)}: {AFTER_AN_EDIT}")
        for path, (holder, key) in self.data.items():
            if "<data>" in state and path not in state and holder[key] is not None:
                print(f"note: the checkpoint is older than {path}, which starts afresh")
        for path, part in self.parts.items():
            if isinstance(part, nn.Module):
                load_every_weight(part, state[path])
                for weight, learns in zip(part.parameters(), state.get(f"{path} learns", ()), strict=False):
                    weight.requires_grad_(learns)
            elif isinstance(part, np.random.Generator):
                part.bit_generator.state = unpack(state[path], None)
            else:
                load = part.set_state if isinstance(part, torch.Generator) else part.load_state_dict
                load(unpack(state[path], None))
        for path, part in () if self.learner.finished else self.replays.items():  # a finished run's may be deleted
            part.load(run_dir / (part.folder or path), state[f"{path} files"])
        format_1 = dict(cpu=state.get("cpu_rng", state.get("rng")), cuda=state.get("cuda_rng"))
        set_generators(unpack(state.get("<generators>", format_1), None), self.device)

    def prune(self, run_dir: Path) -> None:
        for path, part in self.replays.items():
            part.prune(run_dir / (part.folder or path))

    def holds(self, optimizer: torch.optim.Optimizer) -> bool:
        """Whether a checkpoint has this optimiser, and all that it trains."""
        held = [leaf for holder, key in self.data.values() for leaf in leaves(holder[key])]
        held += [weight for part in self.parts.values() if isinstance(part, nn.Module) for weight in part.parameters()]
        trained = [weight for group in optimizer.param_groups for weight in group["params"]]
        return id(optimizer) in self.seen and {*map(id, trained)} <= {*map(id, held)}


# -- Files of weights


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
            if (state := torch.load(path, map_location="cpu", weights_only=True))["format"] > FORMAT:
                raise UserError(f"{path} has the newer format {state['format']}: update this script")
            restore(state)
            return path
        except UserError:
            raise
        except Exception as error:  # damage can show as nearly any exception
            tqdm.write(f"cannot load {path}: {str(error).partition(chr(10))[0][:200]}")
    raise UserError("no usable checkpoint: restore the files named above, or use another --run-dir")


def load_saved(source: Path, snapshot: str | None = None) -> tuple[dict[str, Any], Path]:
    """The content of a file of weights, or of a run directory's checkpoint or snapshot, and the file that was read."""
    if snapshot and not (source / snapshot).is_file():
        found = ", ".join(str(path.relative_to(source)) for path in sorted(source.rglob("*.pt")))
        raise UserError(f"{source} has no {snapshot}: give --snapshot one of {found}")
    files = [source / name for name in ([snapshot] if snapshot else CHECKPOINTS)] if source.is_dir() else [source]
    if not (files := [path for path in files if path.exists()]):
        raise UserError(f"no checkpoint at {source}: give a run directory, or a .pt file in one")
    state: dict[str, Any] = {}
    return state, load_first_whole(files, state.update)


def load_every_weight(network: nn.Module, saved: dict[str, Tensor]) -> None:
    try:
        network.load_state_dict(saved)
    except RuntimeError as error:
        cause = str(error).splitlines()[1].strip()[:200]
        raise UserError(f"the checkpoint does not fit this agent ({cause}): {AFTER_AN_EDIT}") from None


def trained_run(source: str | Path) -> tuple[Path, Args, dict[str, Tensor]]:
    """For `load_policy`: the run that this folder or file belongs to, its settings for a CPU, and the weights."""
    state, path = load_saved(Path(source).expanduser())
    for folder in path.resolve().parents[:2]:
        if settings := stored_settings(str(folder)):
            settings.update(device="cpu", compile=False, capture_video=False)
            return folder, Args(**settings), state["agent"]
    raise UserError(f"{path} has no args.json beside it: leave it in its run directory")


def append_evaluation(args: Args, weights: Path, step: int, score: dict[str, float]) -> None:
    """Records an --eval-only, with the settings in which it differs from the run."""
    stored, run_dir = stored_settings(args.run_dir), Path(args.run_dir or "")
    changed = {name: value for name, value in vars(args).items() if name not in MAY_CHANGE and value != stored[name]}
    line = dict(step=step, weights=os.path.relpath(weights, run_dir), env_id=args.env_id, seed=args.seed) | changed
    try:
        with (run_dir / "evaluations.jsonl").open("a") as file:
            print(json.dumps(line | score), file=file)
    except OSError as error:  # another person's run can still be evaluated
        print(f"note: the result is not recorded: {error}")


def note_changed_script(run_dir: Path) -> None:
    if (record := run_dir / "script.py").exists() and record.read_bytes().splitlines() != SOURCE.splitlines():
        print(f"note: {Path(__file__).name} differs from the script that started this run, which is kept as {record}")


# -- The run directory


class Run:
    """The run directory: its lock, logs and checkpoints."""

    def __init__(self, args: Args, learner: Any) -> None:
        self.args, self.learner, self.stop_signal, self.saved_at, self.log_bytes = args, learner, 0, -math.inf, 0
        self.started, self.seconds = time.monotonic(), dict[str, float]()
        name = re.sub("[/:]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}__{int(time.time())}")
        self.dir, self.held_optimizers = Path(args.run_dir or Path(args.work_dir, name)), weakref.WeakSet[Any]()

    @contextmanager
    def open(self) -> typing.Iterator["Run"]:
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
                    stack.enter_context(register_optimizer_step_pre_hook(self.refuse_stray))
                    self.open_logs(stack)
                    self.safe_point()
                yield self
        except Timeout:
            raise UserError(f"another process is using {self.dir}: stop it, or use another --run-dir") from None
        except OSError as error:
            raise UserError(f"{error}. Fix that, then resume with --run-dir {self.dir}") from error

    def refuse_stray(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer not in self.held_optimizers and not getattr(optimizer, "temporary", False):
            if not State(self.learner).holds(optimizer):
                raise UserError(
                    f"no checkpoint would hold this {type(optimizer).__name__}: make it, and all that it trains, "
                    "attributes of the agent in Agent.__init__. If it may start afresh, set its `temporary` to True"
                )
            self.held_optimizers.add(optimizer)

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
            note_changed_script(self.dir)
            if load_first_whole(found, self.restore) != found[0]:
                found[0].replace(self.dir / "checkpoint.damaged.pt")  # or it would become the fallback
            print(f"{'already finished' if self.learner.finished else 'resuming'} at step {self.learner.step}")
        else:
            write_atomically(self.dir / "script.py", SOURCE)

    def restore(self, state: dict[str, Any]) -> None:
        self.learner.load_state_dict(state, self.dir)
        own = state.get("<run>", state)  # format 1 has these beside the learner's
        self.log_bytes, self.started, self.seconds = own["log_bytes"], time.monotonic() - own["elapsed"], own["seconds"]

    def open_logs(self, stack: ExitStack) -> None:
        args, step, self.settings = self.args, self.learner.step, dataclasses.asdict(self.args)
        write_atomically(self.dir / "args.json", json.dumps(vars(args), indent=2).encode())
        if (log := self.dir / "metrics.jsonl").exists():  # keep the whole lines from before the checkpoint
            kept = log.read_bytes().replace(b"\r\n", b"\n").removeprefix(b"\xef\xbb\xbf")[: self.log_bytes]
            write_atomically(log, kept[: kept.rfind(b"\n") + 1])
        self.log_file = stack.enter_context(log.open("ab"))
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
        self.lap, self.announced_hours = (step, time.monotonic() - self.seconds.get("time/evaluate", 0)), 0.5
        self.bar = stack.enter_context(tqdm(total=args.total_timesteps, initial=step, unit="step", disable=None))
        if args.track:
            import wandb

            if not (id_file := self.dir / "wandb_id").exists():
                write_atomically(id_file, secrets.token_hex(8).encode())
            where: dict[str, Any] = dict(project=args.wandb_project_name, entity=args.wandb_entity, dir=self.dir)
            self.wandb = wandb.init(
                id=id_file.read_text(), resume="allow", name=self.dir.name, config=vars(args), **where
            )
            # Its own exit would print a traceback for a stop that was asked for, and call the run failed.
            stack.push(lambda kind, *_: self.wandb.finish(exit_code=int(kind not in (None, SystemExit))))
            self.wandb.define_metric("*", step_metric="global_step")

    def log(self, values: dict[str, float]) -> None:
        step, seconds = self.learner.step, time.monotonic() - self.started
        for tag in values.keys() & {"charts/episodic_return", "eval/episodic_return"}:
            require_finite(**{tag: values[tag]})
            self.bar.set_postfix_str(f"return {values[tag]:.4g}", refresh=False)
        values = values | {"charts/SPS": step / seconds} | self.seconds
        self.log_file.write(json.dumps({"step": step, "seconds": round(seconds, 2)} | values).encode() + b"\n")
        self.log_file.flush()
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        if self.args.track:
            self.wandb.log(values | {"global_step": step})

    def show(self, tag: str, frames: Tensor) -> None:
        """Pictures for TensorBoard: [N, 3, H, W], from 0 to 255."""
        self.writer.add_images(tag, frames.clamp(0, 255).byte().cpu(), self.learner.step)

    def estimate_hours(self) -> None:
        """From the rate of the last half minute of training. It speaks at an hour, and whenever that doubles."""
        step, now = self.learner.step, time.monotonic() - self.seconds.get("time/evaluate", 0)
        if step > self.lap[0] and now - self.lap[1] > 30:
            hours = (self.args.total_timesteps - step) * (now - self.lap[1]) / (step - self.lap[0]) / 3600
            if hours > 2 * self.announced_hours:
                tqdm.write(f"note: at this rate, the run needs about {hours:.1f} more hours")
                self.announced_hours = hours
            self.lap = step, now

    @contextmanager
    def timing(self, phase: str) -> typing.Iterator[None]:
        start = time.monotonic()
        yield
        self.seconds[f"time/{phase}"] = self.seconds.get(f"time/{phase}", 0) + time.monotonic() - start

    def keep_weights(self, name: str) -> None:
        write_atomically(self.dir / name, dict(step=self.learner.step, agent=self.learner.agent.state_dict()))

    def safe_point(self) -> None:
        """Call wherever the learner's state is whole: it saves when that is due, and exits after a signal."""
        self.bar.update(self.learner.step - self.bar.n)
        if not PAUSED_GENERATORS:  # outside an evaluation
            self.estimate_hours()
        stop_signal = self.stop_signal
        if stop_signal or self.learner.finished or time.monotonic() - self.saved_at >= self.args.checkpoint_seconds:
            require_finite(**self.learner.agent.state_dict())
            for name in (name for name, value in vars(self.args).items() if value != self.settings.get(name)):
                raise UserError(f"args.{name} has changed, and would not be resumed: keep a schedule on the agent")
            os.fsync(self.log_file.fileno())
            self.writer.flush()
            log_bytes, elapsed = os.fstat(self.log_file.fileno()).st_size, time.monotonic() - self.started
            state = self.learner.state_dict(self.dir)
            state["<run>"] = dict(log_bytes=log_bytes, elapsed=elapsed, seconds=self.seconds)
            write_atomically(self.dir / CHECKPOINTS[0], state, backup=self.dir / CHECKPOINTS[1])
            self.learner.prune(self.dir)
            self.saved_at = time.monotonic()
        if stop_signal:
            tqdm.write(f"saved at step {self.learner.step}: resume with --run-dir {self.dir}")
            sys.exit(128 + stop_signal)


# ---- End of shared text ----
# ---- Shared text: the Adam of format 1 ----


def upgraded_adam(saved: dict[str, Any], optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """Format 1 has one list: the count of steps, each weight's mean gradient, and each one's mean square."""
    count, *moments = saved["tensors"]
    pairs = zip(moments[: len(moments) // 2], moments[len(moments) // 2 :], strict=True)
    entries = [dict(step=count.clone(), exp_avg=mean, exp_avg_sq=square) for mean, square in pairs]
    return optimizer.state_dict() | dict(state=dict(enumerate(entries)))


class Adam(torch.optim.Adam):
    """For programs that use this name: torch's Adam, whose `step` can be handed the gradients."""

    def __init__(self, weights: Iterable[Tensor], learning_rate: float, beta: float = 0.9, eps: float = 1e-8) -> None:
        self.weights = [weight for weight in weights if weight.requires_grad]
        super().__init__(self.weights, learning_rate, (beta, 0.999), eps, fused=True)

    def step(self, gradients: Iterable[Tensor] = ()) -> None:  # type: ignore[override]
        for weight, gradient in zip(self.weights, gradients, strict=False):
            weight.grad = gradient.contiguous()  # the kernel ignores strides
        super().step()
        self.zero_grad()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(upgraded_adam(state, self) if "tensors" in state else state)


# ---- End of shared text ----


# ---- This script's command line: a flag beats a stored run, which beats the preset and the family's defaults ----

Flags = Args
MAY_CHANGE |= {"export_buffers", "target_return"}


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="cheetah-dir", autotune=True)`."""
    flags, stored = typed_and_stored(flags)
    if flags.get("eval_only"):
        stored["export_buffers"] = False
    args = checked(Args(**(stored or preset_defaults(flags)) | flags))
    if unused := flags.keys() & without_effect(args):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect with these settings")
    if args.clear_context and 0 < max(args.posterior_steps, args.extra_steps) <= args.horizon:
        print("note: a posterior phase opens with a prior episode, so give it more steps than --horizon")
    return args


def preset_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    preset, env_id = flags.get("preset", Args.preset), flags.get("env_id", Args.env_id)
    defaults = family_of(env_id).defaults | PRESETS[preset] | (PAPER.get(env_id, {}) if preset == "paper" else {})
    if (source := CONTEXT_SOURCES.get(flags.get("context_source", ""))) and "data_dir" not in flags:
        steps = max(defaults.get(name, getattr(Args, name)) for name in PHASES)
        defaults |= dict(zip(PHASES, (steps * runs for runs in source[1:]), strict=True), clear_context=source[0])
    return defaults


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
    check_bounds(args)
    problems = {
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
    if found := [message for message, applies in problems.items() if applies]:
        raise UserError(found[0])
    return args


# ---- This script's runs: starting, evaluating, exporting, and reading those of earlier releases ----


def imported_family(env_id: str) -> type[Family]:
    module, _, name = env_id.rpartition(":")
    if not all(part.isidentifier() for part in module.split(".")):
        raise UserError(f"unknown family {env_id!r}: try {', '.join(FAMILIES)}, or my_module:MyFamily")
    choose_renderer(required=False)  # MuJoCo takes it on import
    sys.path += [""] * ("" not in sys.path)  # the current folder, which Python searches only under `python -m`
    try:
        family = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # it is one that the user's module imports
        raise UserError(f"{env_id} needs the module {module}: drop any .py, and run from its folder") from None
    if not (isinstance(family, type) and issubclass(family, Family)):
        raise UserError(f"{module} has no Family called {name}: subclass Family or GymFamily from solorl_tasks")
    if unknown := family.defaults.keys() - vars(Args()).keys():
        raise UserError(f"{name}.defaults has {min(unknown)!r}, which is no setting: use the names in Args")
    return family


def try_family(env: Family, task: np.ndarray, args: Args) -> int:
    """The size of an observation. It plays one step of one task, [1, P], so that a mistake shows before training."""
    name, obs = type(env).__name__, env.reset(task, np.random.default_rng(0))
    if np.ndim(obs) != 2 or len(obs) != 1:
        raise UserError(f"{name}.reset must return observations of [N, O], but for N = 1 they are {np.shape(obs)}")
    shapes = [np.shape(part) for part in env.step(np.zeros((1, env.action_size), np.float32), np.ones(1, bool))]
    if shapes not in ([obs.shape, (1,), (1,)], [obs.shape, (1, 1), (1,)]):
        wanted = f"observations of [N, {obs.shape[1]}], rewards of [N] or [N, 1], and terminals of [N]"
        raise UserError(f"{name}.step must return {wanted}, but for N = 1 they are {shapes}")
    if args.capture_video:
        try:
            env.draw()
        except NotImplementedError:
            raise UserError(f"{name} draws no frames: drop --capture-video, or give it a `draw`") from None
    return obs.shape[1]


def one_per_task(env: Family, reward: np.ndarray, count: int) -> np.ndarray:
    """[N] or [N, 1] to [N]. A sum of the two is [N, N], which `try_family`'s one task does not show."""
    if np.size(reward) != count:
        raise UserError(f"{type(env).__name__}.step must return one reward a task, not {np.shape(reward)} for {count}")
    return np.reshape(reward, count)


def require_finite_outputs(env: Family, tasks: np.ndarray, live: np.ndarray, step: int, **outputs: np.ndarray) -> None:
    """Each output is [N, ...], and is judged as the float32 that would be stored."""
    for name, values in outputs.items():
        finite = np.isfinite(np.asarray(values, np.float32)).reshape(len(tasks), -1).all(1)
        if (broken := live & ~finite).any():
            when = f"at step {step} of an episode on the task {tasks[broken][0]}"
            raise UserError(f"the {name} from {type(env).__name__} is not finite {when}: mend the family")


def require_memory(rows: int, floats: float, flags: str, device: torch.device) -> None:
    if (needed := 4 * rows * floats) > (free := free_bytes(device)):
        raise UserError(f"these settings need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free: lower {flags}")


def announce(learner: Learner) -> None:
    args, agent, count = learner.args, learner.agent, len(learner.train_tasks)
    parameters = sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)
    rows = int(learner.replay.sizes.sum()) if args.data_dir else learner.expected_rows()
    tests = f"{len(learner.test_tasks)} held out" if learner.env.held_out else "no held-out set: tests use the same"
    print(f"pearl on {args.env_id}, preset {args.preset}, seed {args.seed}, device {agent.device}")
    print(f"{parameters:,} parameters; {count} training tasks, {tests}")
    print(f"the agent sees observations of {agent.widths[0]} numbers, and takes actions of {agent.widths[1]}")
    print(f"replay: room for about {rows:,} transitions by the end, {4 * rows * sum(agent.widths) / 1e9:.2f} GB")
    if not args.data_dir and count * args.initial_steps >= args.total_timesteps:
        print("note: the budget ends with the --initial-steps, so nothing will be learned")


@contextmanager
def repeated_if_stopped(args: Args) -> typing.Iterator[None]:
    """A checkpoint from inside has the global generators as they were before, since resuming starts it again."""
    PAUSED_GENERATORS.append(generator_states(chosen_device(args)))
    try:
        yield
    finally:
        PAUSED_GENERATORS.pop()


def describe(learner: Learner, score: dict[str, float]) -> str:
    text = f"step {learner.step}: return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}"
    text += f" on {'held-out' if learner.env.held_out else 'the training'} tasks"
    text += f" (first episode {score['eval/return_episode_01']:.1f})"
    text += f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
    if learner.args.data_dir:
        stored, own = (score[f"eval/train_return_{kind}_context"] for kind in ("stored", "own"))
        text += f"; on the data's tasks, {stored:.1f} with stored context and {own:.1f} with its own"
    return text


def before_and_after(agent: Agent, goals: np.ndarray, played: list[Episodes]) -> bytes:
    """A PNG file with the first and the last episode of each test task's first trial."""
    panels = []
    for title, episodes in (("first episode", played[0]), (f"episode {len(played)}", played[-1])):
        steps = agent.columns(episodes.rows[: len(goals)])
        panels.append(draw_paths(goals, torch.cat([steps.obs[:, :1], steps.next_obs], dim=1).numpy(), title))
    Image.fromarray(np.hstack(panels)).save(content := io.BytesIO(), "PNG")
    return content.getvalue()


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir = set_up_torch(args), Path(args.run_dir or "")
    check_settings(args, free={"seed", "env_id", "num_eval_trials", "trial_steps", "prior_episodes", "data_dir"})
    note_changed_script(run_dir)
    with closing(make_env(args)) as env:
        learner, (state, path) = Learner(args, device, env), load_saved(run_dir, args.snapshot)
        if (sizes := sizes_in(state["agent"], args)) != (own := sizes_in(learner.agent.state_dict(), args)):
            raise UserError(f"the run's observations and actions have the sizes {sizes}, not {own}: change --env-id")
        load_every_weight(learner.agent, state["agent"])
        learner.step = state["step"]
        score = evaluate(learner, run_dir, f"eval-{learner.step}")
    append_evaluation(args, path, learner.step, score)
    print(f"{describe(learner, score)}, from {path}")
    return score


def export_buffers(learner: Learner, run_dir: Path) -> None:
    folder = run_dir / "buffers"
    try:
        if not learner.replay.sizes.any():  # the run had already ended, so resuming did not read it
            saved = upgraded(load_saved(run_dir)[0], learner)
            learner.replay.load(run_dir / "replay" / "transitions", saved["replay files"])
    except (OSError, ValueError) as error:
        raise UserError(f"exporting needs the run's replay: restore it ({error})") from error
    for number, task in enumerate(learner.train_tasks):
        transitions = learner.agent.columns(learner.replay.of_task(number))
        write_atomically(folder / f"task-{number:03d}.npz", task_file(transitions, task, learner.args.env_id))
    print(f"buffers exported: train on them with --data-dir {folder}")


def upgraded(state: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """A checkpoint of format 1, with its entries under today's paths."""
    if "<parts>" in state:
        return state
    buffers = state["buffers"]  # empty offline
    state = state | {"replay files": buffers.get("transitions"), "contexts files": buffers.get("contexts")}
    for number, saved in enumerate(state["optimizers"]):
        state[f"agent.optimizers.{number}"] = upgraded_adam(saved, learner.agent.optimizers[number])
    return state


# ---- A trained policy ----


class Policy:
    """Plays one episode at a time, and infers the task from the earlier episodes of its trial.

    `network` is the torch module that decides, and `inputs` its latest arguments: an observation and z.
    """

    def __init__(self, agent: Agent) -> None:
        self.network, self.encoder, self.args = agent.eval().requires_grad_(False), agent.encoder, agent.args
        self.inputs = torch.zeros(1, agent.widths[0]), torch.zeros(1, self.args.latent_size)
        self.new_trial()

    def new_trial(self, seed: int | np.random.Generator | None = None) -> None:
        """Forgets the context, as a new task requires. The seed fixes the draws of z."""
        self.rng, self.episodes = np.random.default_rng(seed), 0
        self.context = torch.zeros(1, 0, sum(self.network.widths[:4]))  # observation, action, reward, next observation
        self.z: Tensor | None = None
        self.unfinished: tuple[Tensor, Tensor] | None = None  # the observation and the action that await a reward

    def reset(self) -> None:
        """Starts an episode of the same trial, with a new z."""
        if self.unfinished:
            raise UserError("the context lacks the last step: call policy.end_episode(obs, reward) after each episode")
        if self.episodes < self.args.prior_episodes:
            self.z = self.network.prior_z(1, self.rng)
        else:
            self.z = self.network.posterior_z(self.context, self.rng)

    def __call__(self, obs: Any, reward: Any = None) -> np.ndarray:
        """The reward is the one that came with this observation, so an episode's first call ignores it."""
        if self.z is None:
            raise UserError("no episode has started: call policy.reset() before each")
        self.remember(obs, reward)
        self.inputs = as_row("observation", obs, self.network.widths[0]), self.z
        action = self.network(*self.inputs)
        self.unfinished = self.inputs[0], action
        return action.numpy().reshape(*np.shape(obs)[:-1], -1).copy()

    def end_episode(self, obs: Any, reward: Any) -> None:
        """Takes what the episode's last step returned."""
        self.episodes += self.remember(obs, reward)
        self.z = None

    def remember(self, obs: Any, reward: Any) -> bool:
        """Completes the last action's transition, and says whether there was one."""
        if not self.unfinished:
            return False
        outcome = as_row("reward", reward, 1), as_row("observation", obs, self.network.widths[0])
        row = torch.cat([*self.unfinished, *outcome], dim=1)
        self.context, self.unfinished = torch.cat([self.context, row[None]], dim=1), None
        return True


def as_row(name: str, values: Any, size: int) -> Tensor:
    """A copy, [1, size]."""
    row = np.array(values, np.float32).reshape(1, -1)  # None becomes NaN
    if row.size != size or not np.isfinite(row).all():
        raise UserError(f"the policy needs a finite {name} of size {size}, not {values}: call policy(obs, reward)")
    return torch.from_numpy(row)


def sizes_in(weights: dict[str, Tensor], args: Args) -> tuple[int, int]:
    """Those of an observation and of an action."""
    with_latent, with_action = (weights[f"{name}.0.weight"].shape[1] for name in ("value", "critics.0"))
    return with_latent - args.latent_size, with_action - with_latent


def load_policy(source: str | Path) -> Policy:
    """The averaged weights of a run directory, or of a file of weights in one. docs/pearl.md shows its use."""
    _, args, weights = trained_run(source)
    with torch.random.fork_rng(devices=[]):
        agent = Agent(*sizes_in(weights, args), args, torch.device("cpu"))
    load_every_weight(agent, weights)
    return Policy(agent.averaged())


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        try:
            (evaluate_saved if args.eval_only else train)(args)
        except FamilyError as error:
            raise UserError(error) from error


if __name__ == "__main__":
    main()
