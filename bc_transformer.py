"""One policy for many bodies and tasks, by behaviour cloning (Furuta et al., 2022, https://arxiv.org/abs/2211.14296).

    python bc_transformer.py

Top to bottom: settings, tokens, networks, the agent, the training loop, torchrun, and then checkpoints, logs and flags.
Bodies, experts and data are in solorl_tasks/bodies*.py. docs/bc_transformer.md has the scores and our departures.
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
from collections.abc import Container, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import dataclass, field, fields, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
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
from solorl_tasks.bodies import shrink
from solorl_tasks.bodies_anatomy import Anatomy, join
from solorl_tasks.bodies_data import Checksums, holds_gym_data, load_pairs
from solorl_tasks.bodies_film import film_bodies
from solorl_tasks.bodies_pairs import Controller, Pair
from solorl_tasks.bodies_robot import GOAL_SLOTS, Arrays, Robot, Scene, state_of  # noqa: F401 (users import state_of)
from solorl_tasks.bodies_scores import describe, merit, print_table, summarise
from solorl_tasks.bodies_suites import FAMILIES, SUITES, family_of  # noqa: F401 (a copy adds its own bodies to these)
from solorl_tasks.calls import Callback, flag
from solorl_tasks.naming import video_name

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass(frozen=True)
class Args:
    """Clone experts on many pairs of a body and a task into one policy."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Annotated[int, "[0, 1e19]"] = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the loss, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # film each evaluation, as a grid of the bodies
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # updates between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Data
    env_id: str = "arms"  # arms, ants, arms+ants, pushers, worms, or pairs of body and task, as arm4/reach,ant5/touch
    test_pairs: str | None = None  # pairs or suites that are only evaluated; by default, those that --env-id holds out
    data_dir: str | None = None  # your own .npz, Minari or D4RL data instead; --env-id then only names the run
    cache_dir: str | None = None  # for the experts' recordings; by default $SOLORL_CACHE, or else ~/.cache/solorl
    transitions: Count = 4_000  # the most rows to train on from each pair; with --data-dir the default is 0, for all
    old_split: bool = field(default=False, metadata=dict(before=True))  # test on each file's first fifth, as of old
    expert_noise: Weight = 0.4  # the deviation of noise on the actions executed while recording; the labels stay clean
    min_expert_success: Share = 0.8  # refuse a pair whose recorded episodes succeed less often than this

    # Evaluation
    eval_every: Count = 1_000  # updates between evaluations, or 0; the last update always has one
    num_eval_episodes: Size = 32  # on each pair, from the starts and goals of episodes that training leaves out
    policy_average: Size = 200  # evaluate the weights averaged over about this many updates; 1 takes the newest

    # Network
    network: Literal["transformer", "mlp"] = "transformer"  # attention over the tokens, or an MLP on all side by side
    goals: Literal["v1", "v2"] = "v2"  # v1 writes a goal into the token of its limb, and v2 gives it its own token
    clock_hz: Weight = 2.0  # the frequency of the clock in every token, which gaits follow; the built-in ants need 2
    normalize: bool = True  # standardise each feature by its mean and deviation in the data
    width: Annotated[int, "[1, 1e6]"] = 48  # the width of a token inside the transformer
    num_layers: Annotated[int, "[1, 1e4]"] = 3  # the transformer's layers
    num_heads: Size = 2  # attention heads in each
    feedforward_width: Annotated[int, "[1, 1e6]"] = 96  # the width of each one's hidden layer
    position_table: bool = False  # add a learned vector for each token's place in the sequence
    mlp_width: Annotated[int, "[1, 1e6]"] = 512  # the width of the MLP's two hidden layers
    max_tokens: Annotated[int, "[1, 1e6]"] = 16  # the places in the position table, or in the MLP's input

    # Training
    total_timesteps: Size = 3_000  # the number of updates
    init_from: str | None = None  # fine-tune another run's network, with its normaliser: its directory, or a .pt file
    batch_size: Annotated[int, "[1, 1e8]"] = 128  # rows in an update, over all of torchrun's processes
    learning_rate: Weight = 3e-3  # Adam's learning rate
    warmup: Count = 200  # updates over which it rises from zero
    grad_clip: Positive = 0.1  # the bound on each element of the gradient
    log_every: Size = 250  # updates between logs of the loss, and between checks that torchrun's replicas agree


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, transitions=11_748, eval_every=10_000, num_eval_episodes=128, policy_average=1, normalize=False,
        width=256, feedforward_width=512, position_table=True, mlp_width=1024, total_timesteps=100_000,
        batch_size=256, learning_rate=3e-4, warmup=0,
    ),
    "debug": dict(
        env_id="arm2/reach,arm4/twister", test_pairs="arm3/reach", transitions=200, eval_every=100, num_eval_episodes=2,
        policy_average=10, width=16, num_layers=1, feedforward_width=16, mlp_width=16, total_timesteps=200,
        batch_size=16, warmup=10, log_every=25,
    ),
}
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the preset and the data."""
    defaults = vars(Args()) | PRESETS[given.get("preset", Args.preset)]
    if "env_id" in given:
        defaults |= dict(test_pairs=None)
    if data_dir := given.get("data_dir"):
        defaults |= dict(test_pairs=None, transitions=0, env_id=Path(data_dir).resolve().name)
        if holds_gym_data(Path(data_dir)):  # it has no time, and only their places tell Walker2d's two legs apart
            defaults |= dict(clock_hz=0.0, position_table=True, max_tokens=24)
    return defaults


# ---- Tokens ----
# N states of a body with A actuators and G goals give L tokens of F features each. `data` has fields of MjData.

# How many features a token has for its limb, its actuator, a flag for each goal slot, and goals.
BLOCKS = dict(v1=(27, 27, GOAL_SLOTS, 10 * GOAL_SLOTS), v2=(27, 27, GOAL_SLOTS, 10))
FEATURES = {version: sum(sizes) for version, sizes in BLOCKS.items()}


class Tokenizer:
    """A token for each actuator, in `ctrl` order; then for each other limb, each object and, in v2, each goal."""

    def __init__(self, robot: Robot, args: Args) -> None:
        self.robot = robot
        self.args = args
        self.anatomy = Anatomy(robot)
        self.length = len(self.anatomy.bodies) + (len(robot.sites) if args.goals == "v2" else 0)
        if (args.network == "mlp" or args.position_table) and self.length > args.max_tokens:
            raise UserError(f"a body has {self.length} tokens: train with a --max-tokens of at least that")

    def limb_features(self, data: Arrays) -> np.ndarray:
        """[N, tokens without goals, 27]"""
        anatomy = self.anatomy
        velocity, spin = anatomy.velocities(data)
        phase = 2 * np.pi * self.args.clock_hz * data["time"][:, None, None]
        return join(
            anatomy.relative(data["xipos"][:, anatomy.bodies], data),  # the position
            (velocity / anatomy.scale).clip(-10, 10),
            spin,
            data["xmat"][:, anatomy.bodies][..., [0, 3, 6, 1, 4, 7]],  # two of its axes, which never jump as angles do
            anatomy.depths[anatomy.bodies],
            anatomy.sizes / anatomy.scale,
            np.log(anatomy.inertias + 1e-8) / 4,
            anatomy.is_limb,
            data["xpos"][:, anatomy.root, None, 2:] / anatomy.scale,  # the root's height
            np.sin(phase),
            np.cos(phase),
        )

    def actuator_features(self, data: Arrays) -> np.ndarray:
        """[N, A, 27]"""
        anatomy = self.anatomy
        length, speed, activation = anatomy.actuator_states(data)
        anchor, axis = anatomy.actuator_frames(data)
        sine, cosine = np.sin(length) * anatomy.turns, np.cos(length) * anatomy.turns
        return join(
            np.stack([anatomy.travel(length), sine, cosine, speed, activation], axis=-1),
            anatomy.relative(anchor, data),
            axis,
            anatomy.gear_directions,
            np.eye(3)[anatomy.kinds],  # a joint, a tendon or another transmission
            np.column_stack([anatomy.is_limited, anatomy.high - anatomy.low, np.log1p(anatomy.strengths) / 4]),
            np.column_stack([anatomy.is_servo, self.robot.ctrl_middle, self.robot.ctrl_reach]),
            np.ones(1),  # which tells an actuator's token from a passive limb's
        )

    def goal_features(self, scene: Scene) -> np.ndarray:
        """[N, G, 10]"""
        sites = self.anatomy.relative(scene.sites, scene.data)
        errors = scene.errors / self.anatomy.scale
        heading = shrink(errors, 0.1)  # nearly as clear beside a goal as far from it
        return join(sites + errors, sites, heading, self.anatomy.depths[self.anatomy.goal_bodies])

    def __call__(self, scene: Scene) -> np.ndarray:
        """[N, L, F]"""
        parts = len(self.anatomy.bodies)
        tokens = np.zeros((len(scene.sites), self.length, FEATURES[self.args.goals]), np.float32)
        limbs, actuators, flags, targets = np.split(tokens, np.cumsum(BLOCKS[self.args.goals][:-1]), axis=-1)  # views
        limbs[:, :parts] = self.limb_features(scene.data)
        actuators[:, : self.robot.model.nu] = self.actuator_features(scene.data)
        for slot, goal in enumerate(self.goal_features(scene).swapaxes(0, 1)):
            concerned = np.flatnonzero(self.anatomy.bodies == self.anatomy.goal_bodies[slot])
            flags[:, concerned, slot] = 1
            if self.args.goals == "v1":
                targets[:, concerned, slot::GOAL_SLOTS] = goal[:, None]
            else:
                flags[:, parts + slot, slot] = 1
                targets[:, parts + slot] = goal
        return tokens


# ---- Networks ----
# B is the batch. Both take tokens, [B, L, F], that are zero where `real`, [B, L], is false, and give a number for each.


class Layer(nn.Module):
    """Self-attention and a feed-forward layer, each followed by its norm."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        if args.width % args.num_heads:
            raise UserError("--width must be a multiple of --num-heads")
        self.heads = args.num_heads
        self.project = nn.Linear(args.width, 3 * args.width)
        self.merge = nn.Linear(args.width, args.width)
        self.widen = nn.Linear(args.width, args.feedforward_width)
        self.narrow = nn.Linear(args.feedforward_width, args.width)
        self.attention_norm = nn.LayerNorm(args.width)
        self.feedforward_norm = nn.LayerNorm(args.width)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        query, key, value = self.project(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)  # [B, H, L, D]
        # Only keys are masked, and every row has a real one, so no softmax is empty.
        # On sequences this short, the plain formula is quicker than torch's fused attention.
        logits = (query @ key.mT / math.sqrt(key.shape[-1])).where(real[:, None, None], -math.inf)
        x = self.attention_norm(x + self.merge((logits.softmax(-1) @ value).transpose(1, 2).flatten(2)))
        return self.feedforward_norm(x + self.narrow(self.widen(x).relu()))


class Transformer(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.embed = nn.Linear(FEATURES[args.goals], args.width)
        self.positions = nn.Parameter(torch.randn(args.max_tokens, args.width)) if args.position_table else None
        self.layers = nn.ModuleList(Layer(args) for _ in range(args.num_layers))
        self.head = nn.Linear(args.width + FEATURES[args.goals], 1)

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        x = self.embed(tokens)
        if self.positions is not None:
            x = x + F.pad(self.positions, (0, 0, 0, x.shape[1] - len(self.positions)))
        for layer in self.layers:
            x = layer(x, real)
        return self.head(torch.cat([x, tokens], dim=-1)).squeeze(-1)


class MLP(nn.Module):
    def __init__(self, args: Args) -> None:
        super().__init__()
        self.places = args.max_tokens
        width = args.mlp_width
        hidden = [nn.Linear(self.places * FEATURES[args.goals], width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(width, self.places))

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        spare = self.places - tokens.shape[1]
        return F.pad(self.layers(F.pad(tokens, (0, 0, 0, spare)).flatten(1)), (0, -spare))


# ---- Agent ----


class Batch(NamedTuple):
    tokens: Tensor  # [B, L, F]; padding may hold anything
    real: Tensor  # [B, L]; false for padding
    actions: Tensor  # [B, L]
    acts: Tensor  # [B, L]; true for the actuators' tokens


def cloning_loss(predicted: Tensor, batch: Batch) -> Tensor:
    """[B]: half the squared error, averaged over each row's actuators."""
    return (predicted - batch.actions).where(batch.acts, 0).square().sum(1) / (2 * batch.acts.sum(1))


class Agent(nn.Module):
    """A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds."""

    NOT_SAVED = ("args", "device")  # these never change

    def __init__(self, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.network = (MLP if args.network == "mlp" else Transformer)(args)  # what Adam trains
        self.average = copy.deepcopy(self.network).requires_grad_(False)  # what acts
        self.mean = nn.Buffer(torch.zeros(FEATURES[args.goals]))
        self.deviation = nn.Buffer(torch.ones(FEATURES[args.goals]))
        self.trained_pairs = nn.Buffer(torch.tensor([*b"[]"], dtype=torch.uint8))  # JSON, so that best.pt has it too
        self.register_load_state_dict_pre_hook(Agent.make_room)
        self.to(device)  # a network that is added below this line needs its own .to(device)
        self.optimizer = torch.optim.Adam(self.network.parameters(), args.learning_rate, fused=True)
        self.loss = self.__call__  # `forward`. Under torchrun, it goes through DistributedDataParallel
        if args.compile:
            self.compile(mode="reduce-overhead", fullgraph=PROCESSES == 1)

    @property
    def seen(self) -> list[Any]:
        """The identities of the pairs that these weights were trained on, before any fine-tuning too."""
        return json.loads(bytes(self.trained_pairs.tolist()))

    def make_room(self, weights: dict[str, Tensor], *_: Any) -> None:
        """Called before any weights are loaded, since their list of pairs has its own length."""
        self.trained_pairs.resize_(weights.get("trained_pairs", self.trained_pairs).shape)

    def start_from(self, source: Path) -> None:
        """Training goes on from the averaged weights, since those are the ones that were scored."""
        self.make_room(read_checkpoint(source)["agent"])
        adopt_weights(self, source)
        self.network.load_state_dict(self.average.state_dict())

    def fit_normalizer(self, tokens: Tensor) -> None:
        """The floor keeps a feature that hardly varies in the data from swamping the others on a new body."""
        self.mean.copy_(tokens.mean(0))
        self.deviation.copy_(tokens.std(0, correction=0).clamp(min=0.3))

    def predict(self, network: nn.Module, tokens: Tensor, real: Tensor) -> Tensor:
        return network(((tokens - self.mean) / self.deviation).where(real[..., None], 0), real).tanh()

    def forward(self, batches: list[Batch]) -> Tensor:
        """The loss."""
        losses = [cloning_loss(self.predict(self.network, batch.tokens, batch.real), batch) for batch in batches]
        return torch.cat(losses).mean()

    @torch.inference_mode()
    def act(self, tokenizer: Tokenizer, scene: Scene) -> np.ndarray:
        """An action between -1 and 1 for each of N states and A actuators, [N, A]."""
        tokens = torch.from_numpy(tokenizer(scene)).to(self.device)
        actions = self.predict(self.average, tokens, tokens.new_ones(tokens.shape[:2], dtype=torch.bool))
        return actions[:, : tokenizer.robot.model.nu].numpy(force=True)

    def update(self, batches: list[Batch], step: int) -> dict[str, Tensor]:
        """One step of Adam, counted from 1. Whatever it returns is logged."""
        args = self.args
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss = self.loss(batches)
        loss.backward()
        weights: list[Tensor] = list(self.network.parameters())
        nn.utils.clip_grad_value_(weights, args.grad_clip)
        self.optimizer.param_groups[0]["lr"] = args.learning_rate * min(1, step / max(1, args.warmup))
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            rate = max(1 / args.policy_average, 10 / (step + 9))  # a young average soon forgets its start
            torch._foreach_lerp_(list(self.average.parameters()), weights, rate)
        return {"losses/loss": loss.detach()}


# ---- Training ----


class Dataset:
    """All rows, without padding, from those with the fewest tokens to those with the most."""

    def __init__(self, tokens: Tensor, actions: Tensor, sizes: list[tuple[int, int]]) -> None:
        """Every row's tokens, [all, F], and an action for each, [all]. A row's sizes are its tokens and actuators."""
        self.tokens = tokens
        self.actions = actions
        self.sizes = sizes
        self.lengths, self.actuators = torch.tensor(sizes, device=tokens.device).T
        self.starts = self.lengths.cumsum(0) - self.lengths

    def sample(self, batch_size: int, rank: int = 0, processes: int = 1) -> list[Batch]:
        """One process's share of uniform rows, in two halves that are each padded only to their own longest."""
        count, device = len(self.sizes), self.tokens.device
        # Draw i comes from the i-th equal slice of the data, so the halves have the same shapes every time.
        offsets = torch.randint(count, (batch_size,), device=device)
        drawn = (torch.arange(batch_size, device=device) * count + offsets) // batch_size
        share = range(rank, batch_size, processes)
        middle = math.ceil(len(share) / 2)
        batches = []
        for half in filter(None, (share[:middle], share[middle:])):
            rows = drawn[half.start : half.stop : half.step, None]
            longest, _ = self.sizes[((half[-1] + 1) * count - 1) // batch_size]  # the end of the half's last slice
            places = torch.arange(longest, device=device)
            index = (self.starts[rows] + places).clamp(max=len(self.tokens) - 1)
            real, acts = places < self.lengths[rows], places < self.actuators[rows]
            batches.append(Batch(self.tokens[index], real, self.actions[index], acts))
        return batches


def tokenize_lessons(pairs: list[Pair], args: Args, device: torch.device) -> Dataset:
    jobs = [(pair, Tokenizer(pair.robot, args)) for pair in pairs]  # a held-out body that does not fit is refused too
    total = sum(pair.count_rows(args.transitions) * tokenizer.length for pair, tokenizer in jobs)
    require_memory(4 * total * (FEATURES[args.goals] + 1), device, "lower --transitions")
    tokens, labels = torch.empty(total, FEATURES[args.goals]), torch.zeros(total)
    sizes, start = [], 0
    for pair, tokenizer in sorted(jobs, key=lambda job: job[1].length):
        for scene, actions in pair.rows(args.transitions):
            stop = start + len(actions) * tokenizer.length
            tokens[start:stop] = torch.from_numpy(tokenizer(scene)).flatten(0, 1)
            labels[start:stop].view(len(actions), -1)[:, : actions.shape[1]] = torch.from_numpy(actions)
            sizes += [(tokenizer.length, actions.shape[1])] * len(actions)
            start = stop
    print(f"data: {len(sizes):,} rows, {tokens.nbytes / 1e9:.2f} GB")
    return Dataset(tokens.to(device), labels.to(device), sizes)


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0
    score: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best_return: float = -math.inf

    def finished(self, args: Args) -> bool:
        return self.step >= args.total_timesteps


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    with Run(args, callback) as run:
        if PROCESSES > 1:
            join_processes(args, run)
        device = set_up_torch(args)
        agent = Agent(args, device)
        with run.timing("collect"):
            pairs = load_pairs(args)
            dataset = tokenize_lessons(pairs, args, device)
        if args.init_from and not has_results(args.run_dir):
            agent.start_from(Path(args.init_from))
        elif args.normalize:
            agent.fit_normalizer(dataset.tokens)
        seen = agent.seen + [pair.identity for pair in pairs if pair.lessons]
        agent.trained_pairs = nn.Buffer(agent.trained_pairs.new_tensor([*json.dumps(seen).encode()]))
        now = Progress()
        if RANK == 0:
            if not run.start(agent, now, {"data": Checksums(pairs, args.data_dir)}):  # which loads any checkpoint
                return now.score
            if args.init_from and now.step == 0 and not now.score:
                record_evaluation(agent, pairs, run)  # the zero-shot score
        if PROCESSES > 1:
            replicate(agent, now, run.dir)

        while not now.finished(args):
            now.step += 1
            with run.timing("update"):
                losses = agent.update(dataset.sample(args.batch_size, RANK, PROCESSES), now.step)
            log_is_due = now.step % args.log_every == 0 or now.finished(args)
            if log_is_due and PROCESSES > 1:
                losses = compare_replicas(agent, losses)
            if RANK == 0:
                if log_is_due:
                    run.log(finite_floats(losses))
                if run.passed(args.eval_every) or now.finished(args):
                    record_evaluation(agent, pairs, run)
                run.safe_point()
            if PROCESSES > 1:
                from_first(None)  # the others wait here, and so end with the first after a signal or an error
        if RANK == 0:
            print_table(now.score, pairs, agent.seen)
    return now.score


def evaluate(agent: Agent, pairs: list[Pair], video: Path) -> dict[str, float]:
    """Play each pair from the starts and goals of the episodes that training leaves out."""
    with own_random_numbers(agent.args):
        reports = [pair.examine(partial(agent.act, Tokenizer(pair.robot, agent.args))) for pair in pairs]
    score = summarise(reports, agent.seen)
    require_finite(**score)
    if agent.args.capture_video:
        write_video(video, film_bodies(reports), fps=20)
    return score


def record_evaluation(agent: Agent, pairs: list[Pair], run: "Run") -> None:
    """As `run.record`, but also for data that has no rewards."""
    now = run.now
    with run.timing("evaluate"):
        now.score = evaluate(agent, pairs, run.dir / "videos" / f"{now.step}.mp4")
    run.log(now.score)
    tqdm.write(f"step {now.step}: {describe(now.score)}")
    if merit(now.score) > now.best_return:
        now.best_return = merit(now.score)
        run.save("best.pt")
    run.tell_callback(now.score)


# ---- Several processes, under torchrun ----
# The first owns the run directory and evaluates. The others only take their share of each update.

PROCESSES = int(os.environ.get("WORLD_SIZE", "1"))
RANK = int(os.environ["RANK"]) if PROCESSES > 1 else 0


def join_processes(args: Args, stack: ExitStack) -> None:
    if args.batch_size % PROCESSES:
        raise UserError("--batch-size must be a multiple of the number of processes")
    if on_gpus := args.device in ("auto", "cuda") and torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise UserError("there are more processes than GPUs: lower --nproc-per-node, or use --device cpu")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))  # the one that a plain "cuda" stands for
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo")
    stack.callback(time.sleep, 0.5)  # a gloo thread that still frees a tensor when Python exits aborts the process
    stack.callback(dist.destroy_process_group)
    stack.enter_context(redirect_stdout(io.StringIO() if RANK > 0 else sys.stdout))


def from_first(value: Any) -> Any:
    """The first process's value, in all of them."""
    box = [value]
    try:
        dist.broadcast_object_list(box, device=torch.device("cpu"))
    except RuntimeError:  # if the first has ended, it has said why
        sys.exit(0 if RANK > 0 else "error: another of torchrun's processes has ended")
    return box[0]


def replicate(agent: Agent, now: Progress, run_dir: Path) -> None:
    """The others take the first one's checkpoint, and leave signals to it: it needs them to finish its update."""
    for number in (each for each in signal.Signals if RANK > 0 and each.name in ("SIGINT", "SIGTERM", "SIGUSR1")):
        signal.signal(number, signal.SIG_IGN)
    state = from_first(read_checkpoint(run_dir) if RANK == 0 else None)
    if RANK > 0:
        load_weights(agent, state, resuming=True)
        vars(now).update(state["progress"])
        set_generators(state["generators"], agent.device)
    agent.loss = nn.parallel.DistributedDataParallel(agent, broadcast_buffers=False).__call__


def compare_replicas(agent: Agent, losses: dict[str, Tensor]) -> dict[str, Tensor]:
    """Checks that all have the same weights, and returns their mean losses."""
    weights = nn.utils.parameters_to_vector(agent.network.parameters()).detach()
    dist.all_reduce(extremes := torch.stack([weights, -weights]), dist.ReduceOp.MAX)
    if (gap := extremes.sum(0).max()) > 0:
        raise UserError(f"the replicas' weights differ by {gap:.1e}: give all the same device type, and resume")
    dist.all_reduce(means := torch.stack([*losses.values()]).detach() / PROCESSES)
    return dict(zip(losses, means, strict=True))


# ---- A trained run ----


def load_agent(source: str | Path) -> Agent:
    """From a run directory, or from any file of weights, which needs no other."""
    state = read_checkpoint(Path(source).expanduser())
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    with own_random_numbers(args):
        agent = Agent(args, torch.device("cpu"))
    load_weights(agent, state)
    return agent


def load_policy(path: str | Path, model: Any = None, **task: Any) -> Controller:
    """From an MjData and goals, [G, 3], to `ctrl`. `task` is for `Robot`. The model is by default the data's own."""
    agent = load_agent(path)
    return Controller(lambda robot: partial(agent.act, Tokenizer(robot, agent.args)), agent, model, task)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    if PROCESSES > 1:
        raise UserError("--eval-only takes one process: start it without torchrun")
    agent = Agent(args, chosen_device(args))
    load_weights(agent, state)
    score = evaluate(agent, pairs := load_pairs(args), video)
    print_table(score, pairs, agent.seen)
    return score


# ---- This script's flags ----

Flags = Args
ALSO_MAY_CHANGE = {"cache_dir", "data_dir"}  # on resuming, besides MAY_CHANGE. The data's content is checked
EVALUATION_MAY_CHANGE = {"num_eval_episodes", "test_pairs"}
NOT_INHERITED = {"preset", "exp_name", "seed", "env_id", "test_pairs", "transitions", "expert_noise"}  # by --init-from
NOT_INHERITED |= {"min_expert_success", "eval_every", "num_eval_episodes", "policy_average", "total_timesteps"}
NOT_INHERITED |= {"init_from", "batch_size", "learning_rate", "warmup", "grad_clip", "log_every", "old_split"}
# With another value of one of these, the weights of --init-from would fit, but would mean something else.
BOUND_TO_WEIGHTS = {"network", "clock_hz", "normalize", "num_layers", "num_heads", "position_table"}


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(env_id="ants", goals="v1")`."""
    stored = stored_settings(flags)
    inherited = {} if stored else inherited_settings(dict(init_from=flags.get("init_from")))  # under any preset
    for name in BOUND_TO_WEIGHTS & inherited.keys() & flags.keys():
        if flags[name] != inherited[name]:
            raise UserError(f"--init-from brings a network with {flag(name)} {inherited[name]}: drop that flag")
    if flags.get("eval_only") and flags.get("data_dir", stored["data_dir"]) != stored["data_dir"]:
        stored["test_pairs"] = None  # they named pairs of the other data
    args = settled(stored | inherited, flags)
    return replace(args, device=args.device.partition(":")[0]) if PROCESSES > 1 else args  # each takes its rank's GPU


# ---- Shared text: starting from another run ----


def inherited_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """What --init-from takes of its source's settings. The source may be a copy's run, with other fields."""
    if not flags.get("init_from"):
        return {}
    source = read_checkpoint(Path(flags["init_from"]))["args"]
    if source and flags.get("preset", source["preset"]) != source["preset"]:
        raise UserError(f"--preset was {source['preset']} in the run of --init-from, whose settings this one takes")
    names = source.keys() & vars(Args()).keys()
    return {name: source[name] for name in names - MAY_CHANGE - ALSO_MAY_CHANGE - NOT_INHERITED}


def adopt_weights(agent: nn.Module, source: Path, reset: Container[str] = ()) -> None:
    """Takes the weights that the agent also has, but for its `reset` attributes, and says which it did not."""
    own, saved = agent.state_dict(), read_checkpoint(source)["agent"]
    if not own.keys() & saved.keys():
        raise UserError(f"{source} has none of this agent's weights: give --init-from a run of this script or a copy")
    taken = {name: saved[name] for name in own if name in saved and name.split(".")[0] not in reset}
    if misfits := [name for name, weight in taken.items() if weight.shape != own[name].shape]:
        raise UserError(f"{source} does not fit at {misfits[0]}: match its sizes and spaces, or rename that layer")
    agent.load_state_dict(own | taken)
    outcomes = {"loaded": taken.keys(), "left out": saved.keys() - own.keys(), "left new": own.keys() - taken.keys()}
    for outcome, names in outcomes.items():
        if names:
            print(f"--init-from {outcome}: weights of {', '.join(sorted({name.split('.')[0] for name in names}))}")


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
