"""GenRL: a behaviour from a text or video prompt, with no reward (Mazzaglia et al., 2024, https://arxiv.org/abs/2406.18043).

    python genrl.py --prompt "a red triangle"

Top to bottom: settings, networks, rewards and returns, the agent, the training loop and the environment. The rest is
checkpoints, logs and the command line. docs/genrl.md has the scores, and where the defaults depart from the paper.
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
from collections.abc import Callable, Container, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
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
from common.video import render_on, write_video
from solorl_tasks import calls, seeded
from solorl_tasks.actions import Countable, OneHotActions, UnitActions
from solorl_tasks.calls import Callback, flag
from solorl_tasks.cameras import ENV_OPTIONS, Actions, Cameras, Episode, FrameStandIn, dynamics, open_with_camera
from solorl_tasks.clips import OWN_EPISODES, Batch, Clips, data_of_a_run, data_settings, foreign_repeat
from solorl_tasks.data_settings import NO_ENV
from solorl_tasks.encoders import CHUNK, NO_ENCODER, STORED, Encoder, Space, load_encoder, resized, same_space
from solorl_tasks.naming import dm_domain, name_the_task, video_name
from solorl_tasks.opening import frame_defaults, step_seconds
from solorl_tasks.prompts import embed_prompt, has_prompt, reference_returns
from solorl_tasks.seeded import episode_seed, evaluation_seed, summarise
from solorl_tasks.small_cameras import VIDEO_SIZE
from solorl_tasks.stand_in import Policy, StandIn, check_spaces, record_environment
from solorl_tasks.vetting import vet

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass(frozen=True)
class Args:
    """GenRL: collect, embed, pretrain, then learn from a prompt. No stage that learns acts, so a step is an update."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Annotated[int, "[0, 1e19]"] = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    replay_device: Literal["same", "cpu"] = "same"  # cpu keeps the data out of a GPU's memory, and sends it batches
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the losses, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # film each evaluation's first episode
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # updates between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "morph/red-triangle-v0"
    """morph/{red,green,blue}-{circle,triangle}-v0, or any Gymnasium environment that draws; 'none' evaluates nothing"""
    env_kwargs: str = "{}"  # its constructor's arguments, as JSON. For dm_control, the task's and "camera_id"
    max_episode_steps: Count = 0  # the time limit; 0 takes the environment's own, or else 1,000
    obs_keys: str = ""
    """the images to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame.
    The default is all of the observation, or the rendering if the observation has no image"""
    action_repeat: Size = 1  # environment steps per agent step; the default depends on the task
    image_size: Annotated[int, "[1, 4096]"] = 32  # the side of the frames that the agent sees
    render_size: Annotated[int, "[1, 16384]"] = 64  # the side at which dm_control draws them
    cheap_render: bool = True  # render MuJoCo with coarse shapes and no shadows or reflections
    old_env: bool = False  # see the environment as the first releases did, for their runs: see CHANGELOG.md
    random_return: float | None = None  # the return whose normalised score is 0; the default is the task's, if known
    expert_return: float | None = None  # the return whose normalised score is 1

    # Prompt
    prompt: str | None = None  # the behaviour, in words. Give this or one of the next two, or the task's own is used
    prompt_file: str | None = None  # a video, an image, a run's prompt.json, or a .npy vector that matches clip_video
    task_reward: bool = False  # follow the rewards stored in the data, as the world model predicts them
    aligner: bool = True  # pass embeddings through the aligner before the connector turns them into states
    score: Literal["max_cosine", "cosine", "neg_mse", "exp_neg_mse", "neg_kl", "max_like", "combo"] = "max_cosine"
    """how an imagined state is compared with its target"""
    alignment: Literal["sequence", "initial", "none"] = "sequence"
    """the targets start where a rollout best matches their first 8 states, or their first one, or at once"""

    # Data and embeddings
    data_dir: str | None = None  # learn from every .npz episode below this folder, instead of collecting
    data_limit: Count = 0  # read only the last files, with at most this many rows in all; 0 reads everything
    collect_episodes: Size = 128  # episodes of random actions to collect, without --data-dir
    collect_length: Size = 23  # agent steps after which each is cut off
    encoder: str = "google/siglip-base-patch16-224"
    """a Hugging Face model's name or folder; or stored (the data's clip_video), thumbnail (4 x 4 pixels) or none"""
    encoder_size: Annotated[int, "[1, 4096]"] = 112  # the side at which that model sees frames
    embed_every: Annotated[int, "[1, 8]"] = 4  # embed one frame in this many
    cache_dir: str | None = None  # where embeddings are kept; the default is `embeddings` in the data's folder

    # Starting from another run
    init_from: str | None = None  # take the weights, settings and data of another run: its directory, or a .pt file
    reset: str = ""  # parts that start afresh, joined by commas: world_model, connector, aligner, actor, critic
    freeze: str = ""  # parts that do not learn, named in the same way

    # Schedule
    total_timesteps: Size = 1700  # updates in all, pretraining included. The default moves with --pretrain-updates
    pretrain_updates: Count = 1500
    """of the world model, connector and aligner; with --init-from the default is 0, unless one of them is reset"""
    stop_after: Literal["data", "embed", "pretrain"] | None = None  # stop there, and go on later with --run-dir
    eval_every: Size = 50  # updates between evaluations, after pretraining; the last step always has one
    log_every: Size = 100  # updates between logs of the losses
    num_eval_episodes: Size = 10  # episodes per evaluation

    # Networks
    deter_dim: Annotated[int, "[1, 1e6]"] = 128  # the size of the recurrent states
    hidden_dim: Annotated[int, "[4, 1e6]"] = 128  # the width of the MLPs and the RSSMs' layers; the aligner has half
    mlp_layers: Annotated[int, "[1, 1e4]"] = 2  # hidden layers of the actor, the critic and the reward head
    latents: Annotated[int, "[1, 1e6]"] = 16  # categorical variables in the latent state
    classes: Annotated[int, "[2, 1e6]"] = 8  # the values that each takes
    conv_depth: Annotated[int, "[0, 1e4]"] = 0
    """the channels of the first convolution, for 64 px frames; 0 uses MLPs on the difference from the mean frame"""
    bins: Annotated[int, "[3, 255]"] = 127  # an odd number of two-hot bins: 255 reach 4.9e8, and 127 reach 20,000

    # Pretraining
    batch_size: Annotated[int, "[1, 1e7]"] = 16  # sequences per update
    batch_length: Size = 16  # agent steps per sequence, a multiple of 8
    learning_rate: Positive = 2e-3  # of the world model, the connector and the aligner
    reconstruction_weight: Positive = 1.0  # the weight of the decoder's loss
    free_nats: Weight = 1.0  # the KL divergence that costs the world model nothing
    aligner_noise: Share = 0.7  # the share of a random direction in the embeddings that the aligner learns to restore

    # Behaviour
    starts: Literal["data", "uniform", "connector", "mix"] = "data"
    """where imagination starts. All but the first are data-free: uniform latents, the connector's, or half of each"""
    num_starts: Annotated[int, "[1, 1e7]"] = 64  # rollouts per update
    warmup_steps: Annotated[int, "[0, 1e6]"] = 5  # steps that data-free starts first take in the world model
    warmup_random_share: Share = 0.5  # the share of them that take those with random actions, instead of the policy's
    imagination_horizon: Annotated[int, "[2, 1e5]"] = 16  # agent steps per rollout
    detach_actor_input: bool = True
    """leave out of the actor's gradient how later actions respond to earlier ones; an unstable task needs that in"""
    behaviour_learning_rate: Positive = 1e-3  # of the actor and the critic
    behaviour_grad_clip: Positive = 100.0  # the largest gradient norm of each; unstable dynamics give spikes
    gamma: Annotated[float, "(0, 1]"] = 0.9  # the discount per agent step
    return_lambda: Share = 0.95  # how far returns look ahead before they trust the critic
    slow_critic_every: Size = 10  # updates between copies of the critic to the one that returns bootstrap from


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, checkpoint_seconds=600.0, image_size=64, cheap_render=False, collect_episodes=5000,
        collect_length=500, encoder_size=224, embed_every=1, total_timesteps=550_000, pretrain_updates=500_000,
        eval_every=5000, log_every=1000, deter_dim=1024, hidden_dim=1024, mlp_layers=4, latents=32, classes=32,
        conv_depth=48, bins=255, batch_size=48, batch_length=48, learning_rate=1e-4, num_starts=1024,
        behaviour_learning_rate=3e-5, gamma=0.99, slow_critic_every=100, aligner_noise=0.5,
    ),
    "debug": dict(
        image_size=16, collect_episodes=4, encoder="thumbnail", total_timesteps=30, pretrain_updates=10,
        eval_every=15, log_every=2, num_eval_episodes=1, deter_dim=16, hidden_dim=16, mlp_layers=1, latents=4,
        classes=4, batch_size=2, batch_length=8, num_starts=4, imagination_horizon=10,
    ),
}
DM_CONTROL_DEFAULTS: dict[str, dict[str, Any]] = dict(
    fast=dict(
        action_repeat=8, total_timesteps=3800, pretrain_updates=3000, eval_every=100, latents=32,
        reconstruction_weight=300.0, detach_actor_input=False, behaviour_learning_rate=5e-4, behaviour_grad_clip=1.0,
        gamma=0.95, aligner_noise=0.5,
    ),
    paper=dict(action_repeat=2),
    debug=dict(action_repeat=8),
)
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The defaults that follow from the preset, the task and the other settings that were given."""
    preset = given.get("preset", Args.preset)
    defaults = vars(Args()) | PRESETS[preset]
    if dm_domain(given.get("env_id", Args.env_id)):
        defaults |= DM_CONTROL_DEFAULTS[preset]
    if given.get("task_reward"):
        defaults["encoder"] = NO_ENCODER
    behaviour_updates = defaults["total_timesteps"] - defaults["pretrain_updates"]
    return defaults | dict(total_timesteps=(defaults | given)["pretrain_updates"] + behaviour_updates)


# ---- Networks ----
# T is time, B the batch and E an embedding's width. A state is [h, z], the recurrent part and the one-hot latents.
# Their distributions are probabilities, [..., classes, latents]: a CPU is slow when a short axis is last.

UNIFORM_MIX = 0.01


def mlp(inputs: int, width: int, layers: int = 1, outputs: int = 0) -> nn.Sequential:
    modules = nn.Sequential()
    for size in [inputs] + [width] * (layers - 1):
        modules.extend([nn.Linear(size, width, bias=False), nn.LayerNorm(width), nn.SiLU()])
    return modules.append(nn.Linear(width, outputs)) if outputs else modules


def starting_at_zero(net: nn.Sequential) -> nn.Sequential:
    for weight in net[-1].parameters():
        nn.init.zeros_(weight)
    return net


def one_hot_argmax(scores: Tensor, dim: int) -> Tensor:
    return torch.zeros_like(scores).scatter(dim, scores.argmax(dim, keepdim=True), 1.0)


def sample(probs: Tensor, noise: Tensor | None = None) -> Tensor:
    """One-hot and flat, with the gradient of the probabilities. The noise is uniform, [..., 1, latents]."""
    fixed = probs.detach()
    noise = torch.rand_like(fixed[..., :1, :]) if noise is None else noise
    chosen = (fixed[..., :-1, :].cumsum(-2) < noise).sum(-2, keepdim=True)
    return (torch.zeros_like(fixed).scatter(-2, chosen, 1.0) + (probs - fixed)).flatten(-2)


def mode(probs: Tensor) -> Tensor:
    return one_hot_argmax(probs, -2).flatten(-2)


def kl(p: Tensor, q: Tensor) -> Tensor:
    return (p * (p / q).log()).sum((-2, -1))


class LatentHead(nn.Module):
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.classes = args.classes
        self.net = mlp(inputs, args.hidden_dim, 1, args.classes * args.latents)

    def forward(self, x: Tensor) -> Tensor:
        probs = self.net(x).unflatten(-1, (self.classes, -1)).softmax(-2)
        return (1 - UNIFORM_MIX) * probs + UNIFORM_MIX / self.classes


class RSSM(nn.Module):
    """A dense GRU with a prior. The world model's is driven by actions, and the connector's by embeddings."""

    def __init__(self, drive_dim: int, args: Args) -> None:
        super().__init__()
        deter, width = args.deter_dim, args.hidden_dim
        # Both layers are split by their inputs, so that all but h's share can run outside a time loop.
        self.from_z = nn.Linear(args.classes * args.latents, width, bias=False)
        self.from_drive = nn.Linear(drive_dim, width, bias=False)
        self.from_inputs = nn.Sequential(nn.LayerNorm(width), nn.SiLU(), nn.Linear(width, 3 * deter, bias=False))
        self.from_h = nn.Linear(deter, 3 * deter, bias=False)
        self.norm = nn.LayerNorm(3 * deter)
        self.prior = LatentHead(deter, args)

    def gate_inputs(self, z: Tensor, drive: Tensor) -> Tensor:
        return self.from_inputs(self.from_z(z) + self.from_drive(drive))

    def advance(self, h: Tensor, gate_inputs: Tensor) -> Tensor:
        reset, candidate, update = self.norm(gate_inputs.addmm(h, self.from_h.weight.T)).chunk(3, -1)
        return h.lerp((reset.sigmoid() * candidate).tanh(), (update - 1).sigmoid())

    def step(self, h: Tensor, z: Tensor, drive: Tensor) -> Tensor:
        """The next h, [B, D]."""
        return self.advance(h, self.gate_inputs(z, drive))

    def follow(self, h: Tensor, previous_zs: Tensor, drives: Tensor) -> Tensor:
        """Each next h, [T, B, D], along latents that are known."""
        steps = []
        for inputs in self.gate_inputs(previous_zs, drives):
            h = self.advance(h, inputs)
            steps.append(h)
        return torch.stack(steps)


class ChannelNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def conv_stack(kind: Callable[..., nn.Module], channels: list[int], kernels: list[int]) -> list[nn.Module]:
    layers: list[nn.Module] = []
    for (inputs, outputs), kernel in zip(pairwise(channels), kernels, strict=True):
        layers += [kind(inputs, outputs, kernel, stride=2), ChannelNorm(outputs, eps=1e-3), nn.SiLU()]
    return layers


class FromVector(nn.ConvTranspose2d):
    """A transposed convolution of one cell, [N, C], as the matrix product that it is, which is several times faster."""

    def forward(self, input: Tensor, output_size: Any = None) -> Tensor:
        assert self.bias is not None
        return (input @ self.weight.flatten(1)).unflatten(1, self.weight.shape[1:]) + self.bias[:, None, None]


class TwoHot(nn.Module):
    """Predicts a number of any scale, as a distribution over bins that are evenly spaced in symlog space."""

    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.net = starting_at_zero(mlp(inputs, args.hidden_dim, args.mlp_layers, args.bins))
        self.spacing = 20 / 127
        self.bins = nn.Buffer(self.spacing * (torch.arange(args.bins) - args.bins // 2), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        """The prediction, with a gradient for the states."""
        return symexp(self.net(states).softmax(-1) @ self.bins)

    def loss(self, states: Tensor, target: Tensor) -> Tensor:
        """The mean cross-entropy to the target's two nearest bins."""
        place = symlog(target).clamp(self.bins[0], self.bins[-1])[..., None]
        weights = (1 - (place - self.bins).abs() / self.spacing).clamp(min=0)
        return -(weights * self.net(states).log_softmax(-1)).sum(-1).mean()


class WorldModel(nn.Module):
    """The posterior sees one frame and the decoder sees z alone, so z is the code of a picture, and can be compared."""

    def __init__(self, action_dim: int, args: Args) -> None:
        super().__init__()
        width, depth = args.hidden_dim, args.conv_depth
        shape = (3, args.image_size, args.image_size)
        self.sizes = [args.deter_dim, args.classes * args.latents]  # of h and z
        features = 32 * depth or width
        if depth:
            channels = [3, depth, 2 * depth, 4 * depth, 8 * depth]
            self.encoder = nn.Sequential(*conv_stack(nn.Conv2d, channels, [4, 4, 4, 4]), nn.Flatten())
            self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
            first = conv_stack(FromVector, [features, channels[3]], [5])
            self.decoder = nn.Sequential(*first, *conv_stack(nn.ConvTranspose2d, channels[3::-1], [5, 6, 6])[:-2])
        else:
            self.encoder = nn.Sequential(nn.Flatten(), *mlp(math.prod(shape), width))
            self.decoder = starting_at_zero(mlp(features, width, 1, math.prod(shape))).append(nn.Unflatten(1, shape))
        self.centre = nn.Buffer(torch.full(shape, 0.5 if depth else 0.0))  # zero until it is set to the mean frame
        self.posterior = LatentHead(features, args)
        self.rssm = RSSM(action_dim, args)
        self.project = nn.Linear(self.sizes[1], features)  # the decoder's first map, in which states are compared
        self.reward_head = TwoHot(sum(self.sizes), args)

    def encode(self, frames: Tensor) -> Tensor:
        """From [T, B, 3, H, W] to the posteriors."""
        return self.posterior(self.encoder(frames.flatten(0, 1) / 255 - self.centre)).unflatten(0, frames.shape[:2])

    def decode(self, z: Tensor) -> Tensor:
        """From [N, Z] to frames between 0 and 1, [N, 3, H, W]."""
        return self.decoder(self.project(z)) + self.centre

    def observe(self, zs: Tensor, actions: Tensor) -> Tensor:
        """The states, [T, B, S], of a window that starts from nothing."""
        previous_zs = torch.cat([torch.zeros_like(zs[:1]), zs[:-1]])
        actions = torch.cat([0 * actions[:1], actions[1:]])
        return torch.cat([self.rssm.follow(zs.new_zeros(zs.shape[1], self.sizes[0]), previous_zs, actions), zs], -1)

    def imagine(self, state: Tensor, action: Tensor) -> Tensor:
        """One step with no observation, [B, S]."""
        h, z = state.split(self.sizes, -1)
        h = self.rssm.step(h, z, action)
        return torch.cat([h, sample(self.rssm.prior(h))], -1)


class Connector(nn.Module):
    """Predicts the world model's latents from embeddings, [T, B, E]."""

    def __init__(self, space: Space, args: Args) -> None:
        super().__init__()
        self.space = nn.Buffer(torch.tensor(space))
        self.prompt = nn.Buffer(torch.zeros(space.width))  # the embedding that the behaviour aims for
        self.scale = math.sqrt(space.width)
        self.initial = mlp(space.width, args.hidden_dim, 2, args.deter_dim)
        self.rssm = RSSM(space.width, args)

    def start(self, embedding: Tensor) -> tuple[Tensor, Tensor]:
        h = self.initial(self.scale * embedding)
        return h, sample(self.rssm.prior(h))

    def forward(self, embeddings: Tensor, zs: Tensor) -> Tensor:
        """The distribution of each z, given the true ones before it."""
        h, z = self.start(embeddings[0])
        return self.rssm.prior(self.rssm.follow(h, torch.cat([z[None], zs[:-1]]), self.scale * embeddings))

    def generate(self, embeddings: Tensor, choose: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """Each z and its distribution, given its own choices before it."""
        h, z = self.start(embeddings[0])
        zs, priors = [], []
        for embedding in embeddings:
            h = self.rssm.step(h, z, self.scale * embedding)
            priors.append(self.rssm.prior(h))
            z = choose(priors[-1])
            zs.append(z)
        return torch.stack(zs), torch.stack(priors)


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, plain: bool = False) -> None:
        super().__init__()
        self.net = nn.Linear(inputs, outputs) if plain else mlp(inputs, outputs)
        self.skip = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.net(x) + self.skip(x)


class Aligner(nn.Module):
    """A U-Net that moves any unit vector to the nearby embeddings of the data's frames. It never trains on text."""

    def __init__(self, embed_dim: int, args: Args) -> None:
        super().__init__()
        narrow = args.hidden_dim // 4
        wide = 2 * narrow
        self.down = nn.ModuleList([Residual(embed_dim, wide), Residual(wide, narrow)])
        self.middle = nn.Sequential(Residual(narrow, narrow), Residual(narrow, narrow))
        self.up = nn.ModuleList([Residual(wide, wide, plain=True), Residual(2 * wide, embed_dim)])

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            x = block(x)
            skips.append(x)
        x = self.middle(x)
        for block in self.up:
            x = block(torch.cat([x, skips.pop()], -1))
        return F.normalize(x, dim=-1)


class Actor(nn.Module):
    def __init__(self, inputs: int, actions: Actions, args: Args) -> None:
        super().__init__()
        self.action_space = nn.Buffer(torch.tensor(actions))
        self.discrete = actions.discrete
        outputs = actions.size if actions.discrete else 2 * actions.size
        self.net = starting_at_zero(mlp(inputs, args.hidden_dim, args.mlp_layers, outputs))
        self.detach_input = args.detach_actor_input
        self.return_range = ReturnRange(rate=0.0 if "actor" in parts(args.freeze) else 0.01)

    def forward(self, states: Tensor, explore: bool = True, noise: Tensor | None = None) -> Tensor:
        """An action that gradients pass through, [N, A]."""
        outputs = self.net(states.detach() if self.detach_input else states)
        if self.discrete:
            return (sample if explore else mode)(outputs.softmax(-1)[..., None])
        mean, raw = outputs.chunk(2, -1)
        noise = torch.randn_like(mean) if noise is None else noise
        action = mean.tanh() + explore * (0.1 + 0.9 * (raw + 2).sigmoid()) * noise
        return action / action.detach().abs().clamp(min=1)  # clipped, as in the data, but still with a gradient


class Critic(nn.Module):
    def __init__(self, inputs: int, args: Args) -> None:
        super().__init__()
        self.live = TwoHot(inputs, args)
        self.slow = copy.deepcopy(self.live).requires_grad_(False)


# ---- Rewards and returns ----


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return torch.where(x < 0, -(-x).expm1(), x.expm1())  # unlike a product with the sign, this has a gradient at 0


def random_directions(like: Tensor) -> Tensor:
    return F.normalize(torch.randn_like(like), dim=-1)


class Latents(NamedTuple):
    """What scores compare, each [T, B, ...]."""

    z: Tensor
    probs: Tensor
    features: Tensor  # the decoder's first map of z

    def during(self, start: int, stop: int) -> "Latents":
        return Latents(*(column[start:stop] for column in self))


def similarity(score: str, agent: Latents, target: Latents) -> Tensor:
    """[T, B]"""
    p, q = agent.features, target.features
    match score:
        case "max_cosine":
            return (p * q).sum(-1) / torch.maximum(p.square().sum(-1), q.square().sum(-1))
        case "cosine":
            return F.cosine_similarity(p, q, dim=-1)
        case "neg_mse":  # the original's name, though it does not square
            return -(p - q).norm(dim=-1) / math.sqrt(p.shape[-1])
        case "exp_neg_mse":
            return similarity("neg_mse", agent, target).exp()
        case "neg_kl":
            classes, latents = agent.probs.shape[-2:]
            return -kl(agent.probs, target.probs) / (latents * math.log(classes))
        case "max_like":
            return (target.z * agent.probs.flatten(-2).log()).sum(-1)
    return similarity("cosine", agent, target) + similarity("neg_kl", agent, target)


def prompt_rewards(score: str, alignment: str, agent: Latents, target: Latents) -> Tensor:
    """[T, B]. Until the step where a rollout best matches the targets' beginning, it is held to their first state."""
    steps, rollouts = agent.z.shape[:2]
    window = CHUNK if alignment == "sequence" else 1
    # The original leaves out the last offset at which a sequence would fit.
    offsets = range(dict(sequence=steps - CHUNK, initial=steps, none=1)[alignment])
    with torch.no_grad():
        fits = [similarity(score, agent.during(k, k + window), target.during(0, window)).mean(0) for k in offsets]
    best_offset = torch.stack(fits).argmax(0)  # [B]
    arange = partial(torch.arange, device=agent.z.device)
    shifted = (arange(steps)[:, None] - best_offset).clamp(min=0)  # [T, B]
    return similarity(score, agent, Latents(*(column[shifted, arange(rollouts)] for column in target)))


def lambda_returns(reward: Tensor, value: Tensor, gamma: float, trace: float) -> Tensor:
    """From [T, B] to the return of each state but the last, [T - 1, B], which starts with that state's own reward."""
    immediate = reward[:-1] + gamma * (1 - trace) * value[1:]
    returns = [value[-1]]
    for step in reversed(immediate.unbind()):
        returns.append(step + gamma * trace * returns[-1])
    return torch.stack(returns[:0:-1])


class ReturnRange(nn.Module):
    """Tracks the 5th and 95th percentiles of the returns, and gives their distance, but at least 1."""

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.percentiles = nn.Buffer(torch.zeros(2))

    def forward(self, returns: Tensor) -> Tensor:
        ordered = returns.flatten().sort().values
        last = len(ordered) - 1
        places = [divmod(percent * last, 100) for percent in (5, 95)]
        found = [ordered[index].lerp(ordered[min(index + 1, last)], rest / 100) for index, rest in places]
        low, high = self.percentiles.lerp_(torch.stack(found), self.rate)
        return (high - low).clamp(min=1)


# ---- Agent ----

# Each part is an attribute of the agent. It gets its stage's optimiser, and --reset and --freeze know its name.
MODEL_PARTS = ("world_model", "connector", "aligner")
BEHAVIOUR_PARTS = ("actor", "critic")
LOSS_WEIGHTS = dict(dynamics=0.51, representation=0.09, connector=0.8)


def parts(names: str) -> set[str]:
    """Those that a --reset or --freeze names."""
    found = set(names.replace("-", "_").replace(",", " ").split())
    if unknown := found - {*MODEL_PARTS, *BEHAVIOUR_PARTS}:
        raise UserError(f"no part {min(unknown)!r} to reset or freeze: use {', '.join(MODEL_PARTS + BEHAVIOUR_PARTS)}")
    return found


def learning_parts(args: Args, stage: tuple[str, ...]) -> list[str]:
    idle = parts(args.freeze) | ({"connector", "aligner"} if args.encoder == NO_ENCODER else set())
    return [part for part in stage if part not in idle]


def parameter_groups(part: nn.Module) -> list[dict[str, list[nn.Parameter]]]:
    """Each is clipped alone. In one norm with the world model's, the reward head's gradient would rescale it."""
    groups: dict[bool, list[nn.Parameter]] = {}
    for name, weight in part.named_parameters():
        groups.setdefault(name.startswith("reward_head"), []).append(weight)
    return [dict(params=weights) for weights in groups.values()]


class Agent(nn.Module):
    """A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds."""

    NOT_SAVED = ("args", "device", "actions", "space", "targets")  # the frozen parts give the same targets again

    def __init__(self, actions: Actions, space: Space, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args = args
        self.device = device
        self.actions = actions
        self.space = space
        self.world_model = WorldModel(actions.size, args)
        self.connector = Connector(space, args)
        self.aligner = Aligner(space.width, args)
        self.state_dim = sum(self.world_model.sizes)
        self.actor = Actor(self.state_dim, actions, args)
        self.critic = Critic(self.state_dim, args)
        self.to(device)  # a network that is added below this line needs its own .to(device)

        for part in parts(args.freeze):
            getattr(self, part).requires_grad_(False)
        self.model_parts = learning_parts(args, MODEL_PARTS)
        self.behaviour_parts = learning_parts(args, BEHAVIOUR_PARTS)
        adam = partial(torch.optim.AdamW, fused=True)
        for_model = partial(adam, lr=args.learning_rate, weight_decay=1e-6 / args.learning_rate)  # 1e-6 an update
        for_behaviour = partial(adam, lr=args.behaviour_learning_rate, eps=1e-5, weight_decay=0.0)
        for part in self.model_parts + self.behaviour_parts:
            make_optimizer = for_model if part in MODEL_PARTS else for_behaviour
            setattr(self, f"{part}_optimizer", make_optimizer(parameter_groups(getattr(self, part))))
        if args.compile:
            for name in ("pretraining_loss", "behaviour_loss"):
                setattr(self, name, torch.compile(getattr(self, name), mode="reduce-overhead", fullgraph=True))

    def forward(self, frame: Tensor, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        """From frames, [B, 1, 3, H, W], and the last states and actions, to the likeliest actions and new states."""
        model = self.world_model
        h, z = state.split(model.sizes, -1)
        state = torch.cat([model.rssm.step(h, z, action), sample(model.encode(frame).flatten(0, 1), noise)], -1)
        return self.actor(state, explore=False, noise=torch.zeros_like(action)), state

    def latent_noise(self, generator: torch.Generator | None = None) -> Tensor:
        """For one step of `forward`."""
        noise = torch.rand(1, 1, self.args.latents, generator=generator, device=self.device)
        if not self.actions.discrete:  # the actor's draw, which the likeliest action ignores; later draws follow it
            torch.randn(1, self.actions.size, generator=generator, device=self.device)
        return noise

    def descend(self, loss: Callable[..., Any], inputs: Any, names: list[str], max_norm: float) -> dict[str, Tensor]:
        """One step for each of the named parts. The loss gives its sum and its terms, which are logged."""
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        total, terms = loss(inputs)
        total.backward()
        for name in names:
            optimizer = getattr(self, f"{name}_optimizer")
            for group in optimizer.param_groups:
                nn.utils.clip_grad_norm_(group["params"], max_norm, foreach=total.is_cpu or None)
            optimizer.step()
            optimizer.zero_grad()
        # Cloned, since the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": term.clone() for name, term in terms.items()}

    # Pretraining

    def world_model_losses(self, batch: Batch, posterior: Tensor, zs: Tensor) -> dict[str, Tensor]:
        model = self.world_model
        states = model.observe(zs, batch.actions)
        frames = batch.frames.flatten(0, 1) / 255
        prior = model.rssm.prior(states[..., : self.args.deter_dim])
        return dict(
            reconstruction=F.mse_loss(model.decode(zs.flatten(0, 1)), frames, reduction="sum") / len(frames),
            dynamics=kl(posterior.detach(), prior).clamp(min=self.args.free_nats).mean(),
            representation=kl(posterior, prior.detach()).clamp(min=self.args.free_nats).mean(),
            reward=model.reward_head.loss(states.detach(), batch.rewards),  # detached: rewards shape nothing else
        )

    def pretraining_loss(self, batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """No term has a gradient for another part than its own."""
        posterior = self.world_model.encode(batch.frames)
        zs = sample(posterior)
        clean = batch.embeddings
        has_embedding = clean.any(-1)  # [T / CHUNK, B]

        def mean_where_embedded(losses: Tensor) -> Tensor:
            return (losses * has_embedding).sum() / has_embedding.sum().clamp(min=1)

        terms = self.world_model_losses(batch, posterior, zs) if "world_model" in self.model_parts else {}
        if "connector" in self.model_parts:
            divergence = kl(self.connector(clean.repeat_interleave(CHUNK, 0), zs.detach()), posterior.detach())
            terms["connector"] = mean_where_embedded(divergence.unflatten(0, (-1, CHUNK)).mean(1))
        if "aligner" in self.model_parts:
            noisy = F.normalize(clean.lerp(random_directions(clean), self.args.aligner_noise), dim=-1)
            terms["aligner"] = mean_where_embedded(1 - (self.aligner(noisy) * clean).sum(-1))
        weights = LOSS_WEIGHTS | dict(reconstruction=self.args.reconstruction_weight)
        total = torch.stack([weights.get(name, 1.0) * term for name, term in terms.items()]).sum()
        return total, {name: term.detach() for name, term in terms.items()}

    def update_model(self, batch: Batch) -> dict[str, Tensor]:
        return self.descend(self.pretraining_loss, batch, self.model_parts, max_norm=1000)

    # Behaviour

    def aligned(self, embeddings: Tensor) -> Tensor:
        return self.aligner(embeddings) if self.args.aligner else embeddings

    @torch.no_grad()
    def make_targets(self, count: int) -> Latents:
        """The connector's likeliest states for the prompt, [H + 1, count, ...], from a drawn first state each."""
        prompts = self.aligned(self.connector.prompt).expand(self.args.imagination_horizon + 2, count, -1)
        zs, probs = self.connector.generate(prompts, mode)
        return Latents(zs[1:], probs[1:], self.world_model.project(zs[1:]))

    def begin_behaviour(self) -> None:
        self.world_model.requires_grad_(False)
        self.targets = self.make_targets(self.args.num_starts)

    @torch.no_grad()
    def starts_from_data(self, data: Clips) -> Tensor:
        """[N, S]"""
        batch = data.sample(math.ceil(self.args.num_starts / self.args.batch_length))
        states = self.world_model.observe(sample(self.world_model.encode(batch.frames)), batch.actions)
        return states.transpose(0, 1).flatten(0, 1)[: self.args.num_starts]

    @torch.no_grad()
    def data_free_starts(self) -> Tensor:
        """[N, S]: made-up latents, which a few steps of the world model turn into states that it knows."""
        args, count = self.args, self.args.num_starts
        z = sample(torch.full((count, args.classes, args.latents), 1 / args.classes, device=self.device))
        if args.starts != "uniform":
            noise = random_directions(self.connector.prompt.expand(2 * CHUNK, math.ceil(count / (2 * CHUNK)), -1))
            generated = self.connector.generate(self.aligned(noise), sample)[0].flatten(0, 1)[:count]
            z = generated if args.starts == "connector" else generated.where(torch.rand_like(z[:, :1]) < 0.5, z)
        state = torch.cat([z.new_zeros(count, args.deter_dim), z], -1)
        acts_randomly = torch.rand_like(z[:, :1]) < args.warmup_random_share
        for _ in range(args.warmup_steps):
            action = self.actions.random(count, self.device).where(acts_randomly, self.actor(state))
            state = self.world_model.imagine(state, action)
        return state

    def imagine(self, start: Tensor, explore: bool = True) -> Tensor:
        """From [N, S] to the states, [H + 1, N, S], with gradients through the dynamics."""
        states = [start]
        for _ in range(self.args.imagination_horizon):
            states.append(self.world_model.imagine(states[-1], self.actor(states[-1], explore)))
        return torch.stack(states)

    def rewards(self, states: Tensor, targets: Latents) -> Tensor:
        args, model = self.args, self.world_model
        if args.task_reward:
            return model.reward_head(states)
        h, z = states.split(model.sizes, -1)
        return prompt_rewards(args.score, args.alignment, Latents(z, model.rssm.prior(h), model.project(z)), targets)

    def behaviour_loss(self, start: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        states = self.imagine(start)
        reward = self.rewards(states, self.targets)  # [H + 1, N]
        value = self.critic.slow(states)
        returns = lambda_returns(reward, value, self.args.gamma, self.args.return_lambda)
        # The first return is left out, since its reward precedes any action.
        actor = -returns[1:].mean() / self.actor.return_range(returns.detach())
        critic = self.critic.live.loss(states[:-1].detach(), returns.detach())
        terms = dict(actor=actor, critic=critic, imagined_reward=reward.mean(), value=value.mean())
        return actor + critic, {name: term.detach() for name, term in terms.items()}

    def update_behaviour(self, start: Tensor, number: int) -> dict[str, Tensor]:
        if number % self.args.slow_critic_every == 0 and "critic" in self.behaviour_parts:
            self.critic.slow.load_state_dict(self.critic.live.state_dict())
        return self.descend(self.behaviour_loss, start, self.behaviour_parts, self.args.behaviour_grad_clip)


# ---- Training ----

COLLECT_STREAM, EVAL_STREAM, UPDATE_STREAM, SET_UP_STREAM = range(4)


def reseed(args: Args, stream: int, number: int = 0) -> int:
    """Each episode and update seeds torch, NumPy and Python anew, so work that is skipped or redone disturbs none."""
    seed = episode_seed(args.seed, stream, number)
    seed_generators(seed, chosen_device(args))
    return seed


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0  # updates, of the model and then of the behaviour
    score: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best_return: float = -math.inf

    def finished(self, args: Args) -> bool:
        return self.step >= args.total_timesteps


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation. Each stage does what is left of it."""
    device = set_up_torch(args)
    vet(args, side_by_side=False)
    encoder = cache(partial(load_encoder, args, device))  # slow to load, and not every run needs it
    with nullcontext() if args.env_id == NO_ENV else make_env(args) as env, Run(args, callback) as run:
        data = Clips(args, Actions.of(env) if env else None, device, needed=needs_data(args))
        agent = first_agent(args, data, encoder, device)
        if needs_embeddings(args):
            data.expect_embeddings(agent.space)
        now = Progress()
        if not run.start(agent, now, {"data": data}):  # which loads the checkpoint, if there is one
            return now.score
        if env:
            record_environment(env, env.reset(seed=evaluation_seed(args, 0))[0], run.dir)

        # 1. Collect episodes of random actions, unless --data-dir has given some.
        if env and needs_data(args, now.step) and not args.data_dir:
            for number, path in data.missing_episodes(run.dir / OWN_EPISODES):
                with run.timing("collect"):
                    collect(env, args, number).save(path, args)
                run.safe_point()
            data.read(run.dir / OWN_EPISODES)
        if needs_data(args, now.step) and not agent.world_model.centre.any():
            reseed(args, SET_UP_STREAM)
            agent.world_model.centre.copy_(data.mean_frame())
        if stops_after("data", run):
            return now.score

        # 2. Embed their frames with the frozen vision-language model.
        for file in data.files_to_embed() if needs_embeddings(args, now.step) else ():
            with run.timing("embed"):
                data.embed(file, encoder)
            run.safe_point()
        if stops_after("embed", run):
            return now.score

        # 3. Pretrain the world model on the episodes, and the connector and the aligner on their embeddings.
        while now.step < args.pretrain_updates and not now.finished(args):
            reseed(args, UPDATE_STREAM, now.step)
            with run.timing("update"):
                losses = finite_floats(agent.update_model(data.sample(args.batch_size)))
            now.step += 1
            if run.passed(args.log_every):
                run.log(losses)
            if run.passed(args.log_every) or now.step == args.pretrain_updates:
                show_reconstructions(agent, data, run)
            if now.finished(args):
                record_evaluation(agent, env, run)
            run.safe_point()
        if now.step >= args.pretrain_updates and has_prompt(args):
            show_prompt(agent, run.dir)
        if stops_after("pretrain", run):
            return now.score

        # 4. Turn the prompt into target states, and learn to reach them in imagination.
        reseed(args, SET_UP_STREAM)
        agent.begin_behaviour()
        while not now.finished(args):
            reseed(args, UPDATE_STREAM, now.step)
            with run.timing("update"):
                start = agent.starts_from_data(data) if args.starts == "data" else agent.data_free_starts()
                losses = finite_floats(agent.update_behaviour(start, now.step - args.pretrain_updates))
            now.step += 1
            if run.passed(args.log_every):
                run.log(losses)
            if run.passed(args.eval_every) or now.finished(args):
                record_evaluation(agent, env, run)
            run.safe_point()
    return now.score


def needs_data(args: Args, step: int = 0) -> bool:
    return step < args.pretrain_updates or args.starts == "data"


def needs_embeddings(args: Args, step: int = 0) -> bool:
    return step < args.pretrain_updates and bool(learning_parts(args, ("connector", "aligner")))


def first_agent(args: Args, data: Clips, encoder: Callable[[], Encoder], device: torch.device) -> Agent:
    """With the prompt and the weights of --init-from, or else with the shapes of the run that is resumed."""
    if not (has_prompt(args) or args.task_reward or args.stop_after):  # the first three stages need no goal
        fix = "start a new run with --init-from this one, and give" if has_results(args.run_dir) else "give"
        raise UserError(f"{args.env_id} has no prompt of its own: {fix} --prompt, --prompt-file or --task-reward")
    if has_results(args.run_dir):
        return Agent(*saved_spaces(read_checkpoint(Path(args.run_dir or ""))), args, device)
    actions, reset = data.actions, parts(args.reset)
    prompt = embed_prompt(args, encoder) if has_prompt(args) else None
    spaces = {"the prompt": prompt.space} if prompt else {}
    if needs_embeddings(args):
        spaces["the data's embeddings"] = data.embedding_space(encoder)
    if args.init_from:
        source_actions, source_space = saved_spaces(read_checkpoint(Path(args.init_from)))
        actions = actions or source_actions
        if not reset >= {"connector", "aligner"}:
            spaces[f"the embeddings that {args.init_from} learned from"] = source_space
    assert actions is not None
    reseed(args, SET_UP_STREAM)
    agent = Agent(actions, same_space(spaces), args, device)
    if args.init_from:
        adopt_weights(agent, Path(args.init_from), reset)
    agent.connector.prompt[:] = prompt.embedding if prompt else 0
    return agent


def collect(env: gym.Env, args: Args, number: int) -> Episode:
    """Random actions, of a random strength. If no clip held still, every prompt would become a random walk."""
    actions = Actions.of(env)
    episode = Episode(env, reseed(args, COLLECT_STREAM, number))
    strength = 1 if actions.discrete else torch.rand(())
    while not episode.done and len(episode.frames) <= args.collect_length:
        episode.step(strength * actions.random(1)[0])
    return episode


def stops_after(stage: str, run: "Run") -> bool:
    if stage == run.args.stop_after:
        run.checkpoint()
        way = "--run-dir" if has_prompt(run.args) or run.args.task_reward else "a prompt and --init-from"
        print(f"stopped after the {stage} stage: go on with {way} {run.dir}")
    return stage == run.args.stop_after


def record_evaluation(agent: Agent, env: gym.Env | None, run: "Run") -> None:
    if env is None:
        tqdm.write(f"step {run.now.step}: not evaluated, for want of an --env-id")
        return
    with run.timing("evaluate"):
        score = evaluate(agent, env, run.dir / "videos" / f"{run.now.step}.mp4")
    run.record(score)


@torch.no_grad()
def evaluate(agent: Agent, env: gym.Env, video: Path) -> dict[str, float]:
    """Run the policy's likeliest action on fixed seeds, for real and, from the same first states, in imagination."""
    args = agent.args
    returns, successes, starts, frames = [], [], [], list[Any]()
    for number in range(args.num_eval_episodes):
        episode = Episode(env, reseed(args, EVAL_STREAM, number))
        states = [torch.zeros(1, agent.state_dim, device=agent.device)]
        action = torch.zeros(1, agent.actions.size, device=agent.device)
        while not episode.done:
            frame = episode.frames[-1][None, None].to(agent.device)
            action, state = agent(frame, states[-1], action, agent.latent_noise())
            require_finite(action=action)
            states.append(state)
            episode.step(action[0].cpu())
            if args.capture_video and number == 0:
                frames.append(env.render())
        returns.append(sum(episode.rewards))
        successes.append(episode.succeeded)
        starts.append(states[1])
    if frames:
        write_video(video, frames, fps=1 / (step_seconds(env) * args.action_repeat))
    score = summarise(returns, successes)
    if known := reference_returns(args):
        score["eval/normalized_return"] = (score["eval/episodic_return"] - known[0]) / (known[1] - known[0])
    rewards = agent.rewards(agent.imagine(torch.cat(starts), explore=False), agent.make_targets(len(starts)))
    return score | {"eval/imagined_return": rewards[1:].sum(0).mean().item()}


def describe(score: dict[str, float]) -> str:
    kinds = [kind for kind in ("normalized", "imagined") if f"eval/{kind}_return" in score]
    return ", ".join([seeded.describe(score), *(f"{kind} {score[f'eval/{kind}_return']:.2f}" for kind in kinds)])


@torch.no_grad()
def show_reconstructions(agent: Agent, data: Clips, run: "Run") -> None:
    frames = data.sample(8).frames[-1:]
    run.show("agent/observations", frames[0])
    run.show("agent/reconstructions", 255 * agent.world_model.decode(sample(agent.world_model.encode(frames)[0])))


@torch.no_grad()
def show_prompt(agent: Agent, folder: Path) -> None:
    """Writes the prompt's embedding, and a video of four draws of the targets, side by side."""
    content = dict(encoder=agent.args.encoder, encoder_id=agent.space.encoder_id)
    content["embedding"] = agent.connector.prompt.tolist()
    write_atomically(folder / "prompt.json", json.dumps(content).encode())
    if not (video := folder / "prompt.mp4").exists():
        reseed(agent.args, SET_UP_STREAM)
        frames = torch.cat([agent.world_model.decode(zs) for zs in agent.make_targets(4).z.unbind(1)], -1)
        frames = F.interpolate((255 * frames).round().clamp(0, 255).byte().cpu(), (VIDEO_SIZE, 4 * VIDEO_SIZE))
        write_video(video, list(frames.permute(0, 2, 3, 1).numpy()), fps=5)
    tqdm.write(f"what the model makes of the prompt: {video}")


# ---- Environment ----


def make_env(args: Args) -> gym.Env:
    return wrapped(user_env(args), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, and rendering what the agent sees."""
    return open_with_camera(args, args.render_size, args.cheap_render)


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env = ActionRepeat(env, args.action_repeat)
    env = OneHotActions(env) if isinstance(env.action_space, Countable) else UnitActions(env)
    return Pixels(Cameras(env, args.obs_keys, args.old_env), args.image_size)


class ActionRepeat(gym.Wrapper):
    def __init__(self, env: gym.Env, repeat: int) -> None:
        super().__init__(env)
        self.repeat = repeat

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        rewards = []
        for _ in range(self.repeat):
            obs, reward, terminated, truncated, info = self.env.step(action)
            rewards.append(float(reward))
            if terminated or truncated:
                break
        return obs, sum(rewards), terminated, truncated, info


class Pixels(gym.ObservationWrapper):
    """Turns the "cameras" into one uint8 frame, [3, size, size], in which they stand side by side."""

    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env)
        self.size = size

    def observation(self, observation: dict[str, Any]) -> Tensor:
        panels = [resized(torch.from_numpy(frame).permute(2, 0, 1), self.size) for frame in observation["cameras"]]
        return resized(torch.cat(panels, dim=2), self.size)


# ---- A trained run ----


def saved_spaces(state: dict[str, Any]) -> tuple[Actions, Space]:
    """Those of the agent in a file of weights."""
    if "connector.space" not in state["agent"]:
        raise UserError(f"{state['path']} is from another script: give a run of this one, or of a copy")
    size, discrete = state["agent"]["actor.action_space"].tolist()
    return Actions(size, bool(discrete)), Space(*state["agent"]["connector.space"].tolist())


class RecurrentPolicy(Policy):
    """Carries the world model's state from step to step, and draws its latents as an evaluation on a CPU does."""

    def __init__(self, agent: Agent, env: gym.Env) -> None:
        self.agent = agent
        super().__init__(agent, env, agent.args)

    def reset(self, seed: int | None = None) -> None:
        super().reset(seed)
        self.generator = torch.Generator().manual_seed(self.args.seed if seed is None else int(seed))
        self.state = torch.zeros(1, self.agent.state_dim)
        self.last_action = torch.zeros(1, self.agent.actions.size)

    def decide(self, obs: Tensor) -> np.ndarray:
        self.inputs = (obs[None, None], self.state, self.last_action, self.agent.latent_noise(self.generator))
        self.last_action, self.state = map(torch.as_tensor, self.network(*self.inputs))
        return self.last_action[0].numpy().copy()


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use."""
    path = Path(source).expanduser()
    state = read_checkpoint(path)
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    with own_random_numbers(args):
        agent = Agent(*saved_spaces(state), args, torch.device("cpu"))
    load_weights(agent, state)
    if args.env_id == NO_ENV:
        return RecurrentPolicy(agent, wrapped(FrameStandIn(agent.actions), replace(args, obs_keys="render")))
    return RecurrentPolicy(agent, wrapped(StandIn(path), args))


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    if args.env_id == NO_ENV:
        raise UserError(f"{args.run_dir} was trained without an environment: name one with --env-id")
    agent = Agent(*saved_spaces(state), args, chosen_device(args))
    load_weights(agent, state)
    with make_env(args) as env:
        if Actions.of(env) != agent.actions:
            raise UserError(f"the run has {agent.actions}, but {args.env_id} has {Actions.of(env)}: fix --env-id")
        check_spaces(env, args.run_dir)
        score = evaluate(agent, env, video)
    return score


# ---- This script's flags ----

Flags = Args
ALSO_MAY_CHANGE = {"stop_after", "data_dir", "cache_dir"}  # on resuming. The episodes are known by their checksum
EVALUATION_MAY_CHANGE = {"seed", "num_eval_episodes", "env_id", "random_return", "expert_return", *ENV_OPTIONS}
NOT_INHERITED = {"exp_name", "seed", "total_timesteps", "pretrain_updates", "reset", "freeze"}  # by --init-from
NOT_INHERITED |= {"prompt", "prompt_file", "task_reward", "random_return", "expert_return", "data_limit"}


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(prompt="a blue circle", seed=2)`."""
    if earlier := stored_settings(flags):
        flags = name_the_task(flags, earlier, Args.env_id)
    else:
        earlier = data_settings(flags) | source_settings(flags) or frame_defaults(settled({}, flags))
    args = settled(earlier | foreign_repeat(earlier, flags) | dict(stop_after=None), flags)
    check_combinations(args)
    if args.total_timesteps <= args.pretrain_updates:
        print(f"note: the first {args.pretrain_updates} updates pretrain, so this budget learns no behaviour")
    return args


def source_settings(flags: dict[str, Any]) -> dict[str, Any]:
    """What --init-from brings. The data, and the environment's options, go only to a task with the same dynamics."""
    if not flags.get("init_from"):
        return {}
    inherited = inherited_settings(flags)
    source = read_checkpoint(Path(flags["init_from"]))
    if not parts(flags.get("reset", "")) & set(MODEL_PARTS):
        inherited["pretrain_updates"] = 0
        if source["step"] < source["args"].get("pretrain_updates", 0) and not flags.get("pretrain_updates"):
            print(f"note: {source['path']} has not finished pretraining: --pretrain-updates adds more")
    old_id = inherited.get("env_id", NO_ENV)
    new_id = flags.get("env_id", old_id)
    if flags.get("task_reward") and (inherited | flags).get("pretrain_updates") == 0 and old_id not in (NO_ENV, new_id):
        raise UserError(f"the reward head learned the rewards of {old_id}: give --pretrain-updates on {new_id}'s data")
    if NO_ENV not in (old_id, new_id) and dynamics(old_id) != dynamics(new_id):
        return {name: value for name, value in inherited.items() if name not in ENV_OPTIONS}
    return inherited | ({} if "data_dir" in flags else data_of_a_run(source["path"], source["args"]))


def check_combinations(args: Args) -> None:
    collects = needs_data(args) and not args.data_dir
    if sum(goal is not None for goal in (args.prompt, args.prompt_file)) + args.task_reward > 1:
        raise UserError("give only one of --prompt, --prompt-file and --task-reward")
    if args.encoder == NO_ENCODER and (not args.task_reward or args.starts in ("connector", "mix")):
        raise UserError("--encoder none trains no connector: name one, or use --task-reward and other --starts")
    if collects and (args.env_id == NO_ENV or (args.encoder == STORED and needs_embeddings(args))):
        raise UserError("--env-id none and --encoder stored need a --data-dir")
    if not args.init_from and (args.reset or args.freeze or not args.pretrain_updates):
        raise UserError("--reset, --freeze and --pretrain-updates 0 go with --init-from")
    if not learning_parts(args, BEHAVIOUR_PARTS) or (args.pretrain_updates and not learning_parts(args, MODEL_PARTS)):
        raise UserError("--freeze leaves a stage with nothing to learn: name fewer parts")
    if args.alignment == "sequence" and not args.task_reward and args.imagination_horizon <= CHUNK:
        raise UserError(f"--imagination-horizon must be at least {CHUNK + 1} for --alignment sequence")
    if args.conv_depth and args.image_size != 64:
        raise UserError("convolutions need --image-size 64; --conv-depth 0 takes any size")
    if args.bins % 2 == 0:
        raise UserError("--bins must be odd")
    reference_returns(args)  # which refuses a pair that cannot scale a score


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
