"""Skew-Fit: an agent that sets its own goals from pixels (Pong et al., 2020, https://arxiv.org/abs/1903.03698).

    python skewfit.py

Top to bottom: settings, networks, losses, the replay, the agent, the training loop and the environment. The rest is
checkpoints, logs and the command line. docs/skewfit.md has the scores, and where the defaults depart from the paper.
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
from typing import Annotated, Any, Literal, NamedTuple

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
from common.ring import Layout, Ring, require_memory
from common.video import render_on
from solorl_tasks import calls
from solorl_tasks.calls import Callback, flag
from solorl_tasks.goal_episodes import Episodes, examined, observe, played, random_episodes
from solorl_tasks.goal_gym import world_of
from solorl_tasks.goal_mazes import Maze, OccludedMaze
from solorl_tasks.goal_pictures import SHOWN, coverage_picture, enlarged, film
from solorl_tasks.goal_policy import Policy, policy_for, record_world
from solorl_tasks.goal_reacher import Reacher
from solorl_tasks.goal_scores import count_visits, coverage, describe, judge, no_visits
from solorl_tasks.goal_world import World
from solorl_tasks.naming import name_the_task, video_name

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Extent = Annotated[int, "[1, 1e8]"]  # a size that is the side of a tensor
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass(frozen=True)
class Args:
    """Skew-Fit and RIG: reaching goals of the agent's own, from pixels or states."""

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
    capture_video: bool = False  # film the first eight episodes of each evaluation, each beside its goal
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "maze"  # maze, occluded-maze, reacher, or a Gymnasium goal environment: my_module:MyEnv-v0
    env_kwargs: str = "{}"  # a goal environment's constructor's arguments, as JSON
    max_episode_steps: Count = 0  # its time limit; 0 takes its own
    encoder_type: Literal["pixel", "state"] = "pixel"  # what the agent observes
    image_size: Annotated[int, "[1, 4096]"] = 24  # the side of a frame
    horizon: Size = 50  # agent steps in an episode

    # Schedule
    total_timesteps: Size = 80_000  # the budget, action repeat included; the iteration that reaches it is the last
    initial_episodes: Size = 40  # episodes of random actions, in the first iteration
    episodes_per_iteration: Size = 40  # episodes in each later iteration
    warmup_iterations: Count = 1  # the first iterations, in which the goal model's data is not skewed
    warmup_model_updates: Size = 400  # the goal model's gradient steps in each of those
    model_updates: Count = 70  # and in each later iteration
    updates_per_iteration: Size = 250  # SAC's gradient steps in an iteration
    buffer_size: Size = 100_000  # agent steps in replay, rounded down to whole episodes
    encode_limit: Size = 100_000  # agent steps that become latents for SAC; a larger replay is drawn from anew
    eval_every: Count = 10_000  # steps between evaluations, or 0; the last step always has one
    num_eval_episodes: Extent = 100  # episodes per evaluation, each with a goal of its own

    # Goals
    skew_alpha: Annotated[float, "[-1, 0]"] = -1.0  # a stored frame's weight is its density to this power; 0 is RIG
    skew_candidates: Annotated[int, "[1, 16777216]"] = 2_048
    """stored frames that are weighed in an iteration, and that the goal model's batches come from. Torch's weighted
    draw takes up to 2 ** 24"""
    decoder_variance: Positive = 1.5  # a pixel's, in that density; with more, a bad reconstruction stands out less
    density_floor: Share = 0.01  # the rarest frames, up to this share, get one weight, so that no few take it all
    goal_source: Literal["model", "replay"] = "replay"  # the goal model's samples, or stored frames drawn by weight
    random_tail: Share = 0.4  # the last share of a training episode, which explores around the goal at random
    future_fraction: Share = 0.5  # the share of SAC's batch whose goal is a later state of its episode
    proposed_fraction: Share = 0.3  # the share with a newly proposed goal; the rest keeps the goal it was played for
    goal_pool: Extent = 512  # goals proposed for that in an iteration

    # Goal model
    goal_model: Literal["vae", "vqvae"] = "vae"  # a beta-VAE, or a VQ-VAE with a PixelCNN prior
    num_filters: Extent = 8  # the VAE's first layer, which the next two double; the VQ-VAE's width
    subtract_background: bool = True  # model frames as their difference from the median frame of the random episodes
    model_batch_size: Extent = 32  # frames per update of the goal model
    model_lr: Weight = 2e-3  # its learning rate

    # VAE
    conv_net: Literal["moments", "flat"] = "moments"  # where each filter responds, or the paper's whole feature map
    latent_size: Extent = 4  # the size of a latent
    beta: str = "0:0,500:0.5"
    """the weight of the KL against a frame's summed squared error. A number, or UPDATE:VALUE points to interpolate
    between"""
    density_samples: Extent = 1  # draws from the posterior in the estimate of a frame's density

    # VQ-VAE
    halvings: Annotated[int, "[1, 12]"] = 3  # how often the encoder halves a frame's side
    residual_blocks: Annotated[int, "[0, 1e4]"] = 0  # blocks in the encoder, and in the decoder
    num_codes: Extent = 64  # entries of the codebook
    code_size: Extent = 3  # the size of each
    prior_width: Extent = 24  # the PixelCNN's channels
    prior_layers: Annotated[int, "[1, 1e4]"] = 2  # its gated layers

    # Auxiliary losses
    lstm: bool = False  # ROLL: latents are the outputs of an LSTM over the episode's frames so far
    matching_weight: Weight = 0.0  # ROLL: blanking half of one frame should change no latent; --lstm turns it on
    contrastive_weight: Weight = 0.0  # ROLL: latents up to 2 steps apart should be closer than those 10 or more apart
    dynamics_weight: Weight = 0.0  # the next latent should be a linear function of the latent and the action
    num_windows: Extent = 8  # windows of stored episodes that these take, per update of the goal model
    window_length: Size = 12  # frames in each

    # SAC
    hidden_dim: Extent = 64  # the width of the first hidden layer of the policy and the critics
    second_hidden_dim: Extent = 64  # and of the second
    batch_size: Extent = 128  # transitions per update
    learning_rate: Weight = 3e-3  # Adam's learning rate
    gamma: Share = 0.95  # the discount per agent step
    tau: Annotated[float, "(0, 1]"] = 0.05  # how far the target critics move in an update
    init_temperature: Positive = 0.1  # the first weight of the entropy bonus, which is then learned
    target_entropy: float = 0.0  # the policy's entropy that it aims for, per action dimension; below ln 2
    standardise: bool = True  # centre the stored latents and scale them, all alike, to a root-mean-square length of 1


# fmt: off
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": dict(
        threads=0, image_size=48, horizon=50, total_timesteps=310_000, initial_episodes=200, episodes_per_iteration=10,
        warmup_iterations=10, warmup_model_updates=1_000, model_updates=200, updates_per_iteration=1_000,
        skew_candidates=102_000, future_fraction=0.3, proposed_fraction=0.5, goal_pool=4_096, subtract_background=False,
        model_lr=1e-3, latent_size=4, beta="0.3125", density_samples=10, halvings=2, residual_blocks=3, num_codes=512,
        code_size=5, prior_width=144, prior_layers=15, window_length=50, hidden_dim=400, second_hidden_dim=300,
        batch_size=1024, learning_rate=1e-3, gamma=0.99, tau=1e-3, init_temperature=1.0, target_entropy=-1.0,
        conv_net="flat", goal_source="model", random_tail=0.0,
        standardise=False, decoder_variance=math.e, density_floor=0.0, num_filters=16, model_batch_size=64,
    ),
    "debug": dict(
        total_timesteps=1_200, eval_every=600, horizon=20, initial_episodes=5, episodes_per_iteration=5,
        warmup_model_updates=10, model_updates=4, updates_per_iteration=8, buffer_size=1_000, num_eval_episodes=3,
        skew_candidates=64, goal_pool=16, num_filters=4, model_batch_size=8, num_windows=2, hidden_dim=16,
        second_hidden_dim=16, batch_size=8,
    ),
}
VQVAE_DEFAULTS: dict[str, dict[str, Any]] = {
    "fast": dict(goal_source="model", num_filters=16, model_updates=40, total_timesteps=60_000),
    "paper": dict(num_filters=128, model_batch_size=128),
    "debug": dict(goal_source="model"),
}
# fmt: on


def preset_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The task's defaults beat the goal model's, which beat the preset."""
    preset = given.get("preset", Args.preset)
    defaults = PRESETS[preset] | (VQVAE_DEFAULTS[preset] if given.get("goal_model") == "vqvae" else {})
    defaults |= world_of(given.get("env_id", Args.env_id), WORLDS).defaults.get(preset, {})
    if (defaults | given).get("encoder_type") == "state":
        defaults["beta"] = "0.02"  # a state's squared error is far smaller than a frame's
    elif given.get("lstm"):
        defaults["matching_weight"] = 50.0 if preset == "paper" else 10.0
    return defaults


def uses_windows(args: Args) -> bool:
    return bool(args.lstm or args.matching_weight or args.contrastive_weight or args.dynamics_weight)


# ---- Networks: the goal models ----
# Both take float frames, [B, 3, H, W], less the background; the VAE also takes states, [B, D]. `first` holds the first
# frames of their episodes. Z is the size of a latent. Outside the losses, random numbers come from a NumPy generator.

Metrics = dict[str, Tensor]


def noise_like(tensor: Tensor, draw: Callable[..., np.ndarray]) -> Tensor:
    return torch.from_numpy(draw(size=tensor.shape).astype(np.float32)).to(tensor.device)


def squared_error(prediction: Tensor, target: Tensor) -> Tensor:
    """Summed over each frame: [B]."""
    return (prediction - target).square().flatten(1).sum(1)


def kl_from_prior(mean: Tensor, variance: Tensor) -> Tensor:
    """[B, Z] to [B]."""
    return 0.5 * (variance + mean.square() - 1 - variance.log()).sum(1)


def with_relus(*layers: nn.Module) -> list[nn.Module]:
    return [part for layer in layers for part in (layer, nn.ReLU())]


def mlp(*sizes: int, layer: Callable[[int, int], nn.Module] = nn.Linear) -> nn.Sequential:
    return nn.Sequential(*with_relus(*(layer(*pair) for pair in pairwise(sizes)))[:-1])


class Centroids(nn.Module):
    """Where each filter responds: [B, filters, H, W] to [B, 2 * filters]. A silent filter gives zeros.

    These follow an object even where it has never been, so latent distances mean something at the frontier.
    """

    def forward(self, maps: Tensor) -> Tensor:
        axis = torch.linspace(-2, 2, maps.shape[2], device=maps.device)
        mass = maps.flatten(2).square()
        return (mass @ torch.cartesian_prod(axis, axis) / (mass.sum(2, keepdim=True) + 0.01)).flatten(1)


class VAE(nn.Module):
    def __init__(self, obs_shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.decoder_variance = args.decoder_variance
        self.density_samples = args.density_samples
        self.latent_size = size = args.latent_size
        narrow, middle, wide = (args.num_filters * factor for factor in (1, 2, 4))
        if len(obs_shape) == 1:
            self.encoder = mlp(obs_shape[0], wide, wide, 2 * size)
            self.decoder = mlp(size, wide, wide, obs_shape[0])
            return
        if args.image_size % 12 or args.image_size < 24:
            raise UserError("the VAE's convolutions do not fit: make --image-size a multiple of 12, from 24 up")
        side = args.image_size // 12 - 1  # of the last feature map
        if args.conv_net == "moments":
            self.encoder = nn.Sequential(nn.Conv2d(3, middle, 6, 3, bias=False), Centroids(), nn.Linear(wide, 2 * size))
        else:
            convolutions = nn.Conv2d(3, narrow, 5, 3), nn.Conv2d(narrow, middle, 3, 2), nn.Conv2d(middle, wide, 3, 2)
            self.encoder = nn.Sequential(*with_relus(*convolutions), nn.Flatten(), nn.Linear(wide * side**2, 2 * size))
        self.decoder = nn.Sequential(
            *with_relus(nn.Linear(size, wide * side**2)),
            nn.Unflatten(1, (wide, side, side)),
            *with_relus(nn.ConvTranspose2d(wide, middle, 3, 2), nn.ConvTranspose2d(middle, narrow, 3, 2)),
            nn.ConvTranspose2d(narrow, 3, 6, 3),
        )

    def posterior(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_variance = self.encoder(frames).chunk(2, dim=1)
        return mean, log_variance.exp() + 1e-3

    def encode(self, frames: Tensor) -> Tensor:
        return self.posterior(frames)[0]

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents)

    def loss(self, frames: Tensor, first: Tensor, beta: Tensor) -> tuple[Tensor, Metrics]:
        mean, variance = self.posterior(frames)
        error = squared_error(self.decode(mean + variance.sqrt() * torch.randn_like(mean)), frames).mean()
        kl = kl_from_prior(mean, variance).mean()
        return error + beta * kl, dict(reconstruction=error, kl=kl, beta=beta)

    def log_density(self, frames: Tensor, first: Tensor, rng: np.random.Generator) -> Tensor:
        """The ELBO, up to a constant: [B]."""
        mean, variance = self.posterior(frames)
        draws = (mean + variance.sqrt() * noise_like(mean, rng.normal) for _ in range(self.density_samples))
        error = torch.stack([squared_error(self.decode(latents), frames) for latents in draws]).mean(0)
        return -error / (2 * self.decoder_variance) - kl_from_prior(mean, variance)

    def sample(self, first: Tensor, rng: np.random.Generator) -> Tensor:
        return self.decode(noise_like(first.new_empty(len(first), self.latent_size), rng.normal))


def gate(maps: Tensor) -> Tensor:
    content, opening = maps.chunk(2, dim=1)
    return content.tanh() * opening.sigmoid()


class GatedLayer(nn.Module):
    """The vertical stack at a cell has seen only the rows above, and the horizontal one also the cells to its left."""

    def __init__(self, width: int, condition_size: int, is_first: bool) -> None:
        super().__init__()
        self.is_first = is_first
        self.reach = 2 if is_first else 1  # cells to either side
        self.vertical = nn.Conv2d(width, 2 * width, (2, 2 * self.reach + 1))
        self.horizontal = nn.Conv2d(width, 2 * width, (1, 2))
        self.link = nn.Conv2d(2 * width, 2 * width, 1)
        self.output = nn.Conv2d(width, width, 1)
        self.condition = nn.Linear(condition_size, 4 * width)

    def forward(self, vertical: Tensor, horizontal: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        # Padded in front, a kernel of length 2 sees a cell and the one before it. The first layer's inputs are the
        # codes themselves, which must not see their own cell: it pads one more in front, and crops one at the end.
        ends = (2, -1) if self.is_first else (1, 0)
        above = self.vertical(F.pad(vertical, (self.reach, self.reach, *ends)))
        before = self.horizontal(F.pad(horizontal, ends)) + self.link(above)
        vertical_bias, horizontal_bias = self.condition(condition)[..., None, None].chunk(2, dim=1)
        output = self.output(gate(before + horizontal_bias))
        return gate(above + vertical_bias), output if self.is_first else output + horizontal


class PixelCNN(nn.Module):
    def __init__(self, condition_size: int, args: Args) -> None:
        super().__init__()
        width = args.prior_width
        self.embedding = nn.Embedding(args.num_codes, width)
        self.layers = nn.ModuleList(GatedLayer(width, condition_size, not n) for n in range(args.prior_layers))
        self.head = mlp(width, 2 * width, args.num_codes)

    def forward(self, codes: Tensor, condition: Tensor) -> Tensor:
        """Codes, [B, G, G], to the logits of each, given those before it in reading order: [B, G, G, codes]."""
        vertical = horizontal = self.embedding(codes).permute(0, 3, 1, 2)
        for layer in self.layers:
            vertical, horizontal = layer(vertical, horizontal, condition)
        return self.head(horizontal.permute(0, 2, 3, 1))

    def log_prob(self, codes: Tensor, condition: Tensor) -> Tensor:
        return self(codes, condition).log_softmax(-1).gather(-1, codes[..., None]).flatten(1).sum(1)

    def sample(self, side: int, condition: Tensor, rng: np.random.Generator) -> Tensor:
        codes = condition.new_zeros(len(condition), side, side, dtype=torch.int64)
        for row, column in np.ndindex(side, side):
            logits = self(codes[:, : row + 1], condition)[:, row, column]
            codes[:, row, column] = (logits + noise_like(logits, rng.gumbel)).argmax(1)
        return codes


class Residual(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = math.ceil(width / 2)
        self.layers = nn.Sequential(*with_relus(nn.Conv2d(width, inner, 3, padding=1)), nn.Conv2d(inner, width, 1))

    def forward(self, maps: Tensor) -> Tensor:
        return (maps + self.layers(maps)).relu()


class VQVAE(nn.Module):
    """A latent is a grid of codebook entries, flattened. The prior learns beside it, and sends it no gradient."""

    COMMITMENT = 0.25

    def __init__(self, obs_shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        if args.image_size % 2**args.halvings:
            raise UserError("the VQ-VAE's convolutions do not fit: make --image-size a multiple of 2 ** --halvings")
        self.decoder_variance = args.decoder_variance
        self.side = args.image_size // 2**args.halvings  # G, of the grid
        self.latent_size = self.side**2 * args.code_size
        width = args.num_filters
        sizes = list(pairwise([obs_shape[0], *[width] * args.halvings]))
        self.encoder = nn.Sequential(
            *with_relus(*(nn.Conv2d(outer, inner, 4, 2, 1) for outer, inner in sizes)),
            *(Residual(width) for _ in range(args.residual_blocks)),
            nn.Conv2d(width, args.code_size, 1),
        )
        self.decoder = nn.Sequential(
            *with_relus(nn.Conv2d(args.code_size, width, 3, padding=1)),
            *(Residual(width) for _ in range(args.residual_blocks)),
            *with_relus(*(nn.ConvTranspose2d(inner, outer, 4, 2, 1) for outer, inner in reversed(sizes)))[:-1],
        )
        self.codebook = nn.Embedding(args.num_codes, args.code_size)
        self.prior = PixelCNN(self.latent_size, args)

    def quantise(self, frames: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The encoder's outputs, [B, G, G, D], their nearest codes, [B, G, G], and the latents, [B, G * G * D]."""
        outputs = self.encoder(frames).permute(0, 2, 3, 1)
        entries = self.codebook.weight.detach()
        codes = (entries.square().sum(1) - 2 * outputs.detach() @ entries.T).argmin(-1)
        return outputs, codes, (entries[codes] + (outputs - outputs.detach())).flatten(1)  # straight-through

    def encode(self, frames: Tensor) -> Tensor:
        return self.quantise(frames)[2]

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents.unflatten(1, (self.side, self.side, -1)).permute(0, 3, 1, 2))

    def loss(self, frames: Tensor, first: Tensor, beta: Tensor) -> tuple[Tensor, Metrics]:
        outputs, codes, latents = self.quantise(frames)
        error = squared_error(self.decode(latents), frames).mean()
        entries = self.codebook(codes)
        quantisation = F.mse_loss(entries, outputs.detach()) + self.COMMITMENT * F.mse_loss(outputs, entries.detach())
        with torch.no_grad():
            condition = self.encode(first)
            usage = F.one_hot(codes.flatten(), self.codebook.num_embeddings).float().mean(0)
        cross_entropy = -self.prior.log_prob(codes, condition).mean() / self.side**2
        metrics = dict(reconstruction=error, quantisation=quantisation, prior_cross_entropy=cross_entropy)
        metrics["perplexity"] = torch.special.entr(usage).sum().exp()
        return error / frames[0].numel() + quantisation + cross_entropy, metrics

    @torch.no_grad()
    def restart_unused_codes(self, frames: Tensor) -> None:
        """A code that nothing is near gets no gradient. Move each to the output that is then worst served."""
        outputs, codes, latents = self.quantise(frames)
        outputs = outputs.flatten(0, 2)
        entries = self.codebook.weight
        errors = squared_error(outputs, latents.view_as(outputs))
        for code in torch.where(codes.flatten().bincount(minlength=len(entries)) == 0)[0]:
            entries[code] = outputs[errors.argmax()]
            errors = errors.minimum(squared_error(outputs, entries[code]))

    def log_density(self, frames: Tensor, first: Tensor, rng: np.random.Generator) -> Tensor:
        """The same bound as the VAE's, for a posterior that is certain: [B]."""
        _, codes, latents = self.quantise(frames)
        error = squared_error(self.decode(latents), frames)
        return -error / (2 * self.decoder_variance) + self.prior.log_prob(codes, self.encode(first))

    def sample(self, first: Tensor, rng: np.random.Generator) -> Tensor:
        return self.decode(self.codebook(self.prior.sample(self.side, self.encode(first), rng)).flatten(1))


# ---- Networks: ROLL's LSTM and SAC's critics ----

Memory = tuple[Tensor, ...]  # the LSTM's hidden state and cell. Empty at an episode's start, and without an LSTM


class LatentLSTM(nn.Module):
    WIDTH = 64

    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell = nn.LSTMCell(size, self.WIDTH)
        self.head = nn.Linear(self.WIDTH, size)

    def forward(self, latents: Tensor, memory: Memory = ()) -> tuple[Tensor, Memory]:
        outputs = []
        for latent in latents.unbind(1):  # torch.compile does not trace nn.LSTM
            memory = self.cell(latent, memory or None)
            outputs.append(memory[0])
        return self.head(torch.stack(outputs, dim=1)), memory


class TwinLinear(nn.Module):
    """Two independent layers in one matrix product: [2, B, inputs] to [2, B, outputs]."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(2, inputs, outputs).uniform_(-(inputs**-0.5), inputs**-0.5))
        self.bias = nn.Parameter(torch.zeros(2, 1, outputs))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def q_values(critics: nn.Module, latent: Tensor, goal: Tensor, action: Tensor) -> Tensor:
    """[2, B]"""
    return critics(torch.cat([latent, goal, action], dim=1).expand(2, -1, -1)).squeeze(2)


# ---- Losses: the skew and SAC ----


def skew_weights(log_density: Tensor, alpha: float, floor: float) -> Tensor:
    """The densities, raised to at least their `floor` quantile, to the power of alpha. They sum to 1."""
    return (alpha * log_density.maximum(log_density.quantile(floor))).softmax(0)


def squashed_sample(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """An action, [B, A], and its log density, [B]."""
    action = (mean + log_std.exp() * noise).tanh()
    log_density = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std - (1 - action.square() + 1e-6).log()
    return action, log_density.sum(-1)


def soft_target(batch: "Batch", next_value: Tensor, gamma: float) -> Tensor:
    """The reward is minus the latent distance. Episodes end only by their time limit, so every target bootstraps."""
    return gamma * next_value - (batch.next_latent[:, : batch.goal.shape[1]] - batch.goal).norm(dim=1)


# ---- Losses: the goal model's auxiliary ones, and its beta ----
# N windows have L frames each. Their latents are [N, L, Z].

NEAR_STEPS, FAR_STEPS = 2, 10  # of the time-contrastive loss


def blank_half(frames: Tensor) -> tuple[Tensor, Tensor]:
    """Blanks the top, bottom, left or right of one frame a window, never the first. Also returns its index, [N]."""
    count, length, *_, side = frames.shape
    index = torch.randint(1, length, (count,), device=frames.device)
    left = (torch.arange(side, device=frames.device) < side // 2).expand(side, side)
    half = torch.stack([left, ~left, left.T, ~left.T])[torch.randint(4, (count,), device=frames.device)]
    chosen = torch.arange(length, device=frames.device) == index[:, None]
    return frames * ~(chosen[:, :, None, None, None] & half[:, None, None]), index


def matching_loss(blanked: Tensor, clean: Tensor, index: Tensor) -> Tensor:
    """The squared distance from the clean latents, averaged over the blanked frames and all after them."""
    affected = torch.arange(clean.shape[1], device=clean.device) >= index[:, None]
    return ((blanked - clean).square().sum(2) * affected).sum() / affected.sum()


def tie_loss(outputs: Tensor, by_frame: Tensor, frames: Tensor) -> Tensor:
    """Keeps the LSTM's outputs near each frame's own latent, so that they cannot collapse.

    A frame counts by how much of the foreground it shows, or an empty one would teach the LSTM to forget.
    """
    shown = frames.flatten(2).square().sum(2)  # [N, L]
    return ((outputs - by_frame.detach()).square().sum(2) * shown).sum() / (shown.sum() + 1e-6)


def contrastive_loss(latents: Tensor) -> Tensor:
    """A hinge of margin 1 on squared distances, over every triplet of an anchor, a near frame and a far one."""
    steps = torch.arange(latents.shape[1], device=latents.device)
    apart = (steps - steps[:, None]).abs()
    triplets = ((apart > 0) & (apart <= NEAR_STEPS))[:, :, None] & (apart >= FAR_STEPS)[:, None]  # [L, L, L]
    distance = (latents[:, :, None] - latents[:, None]).square().sum(3)  # [N, L, L]
    return ((1 + distance[..., None] - distance[:, :, None]).relu() * triplets).mean(0).sum() / triplets.sum()


def beta_at(schedule: str, update: int) -> float:
    """Linear between the schedule's points, and constant outside them."""
    with suppress(ValueError):
        points = (schedule if ":" in schedule else f"0:{schedule}").split(",")
        updates, values = table = np.array([point.split(":") for point in points], float).T
        if np.isfinite(table).all() and (table >= 0).all() and (np.diff(updates) > 0).all():
            return float(np.interp(update, updates, values))
    raise UserError(f"cannot read --beta {schedule}: give a number from 0 up, or points in order, as in 0:0,500:0.3")


# ---- Replay ----
# An episode has T actions of size A.


class Batch(NamedTuple):
    latent: Tensor  # [B, Z]
    action: Tensor  # [B, A]
    next_latent: Tensor  # [B, Z]
    goal: Tensor


class ModelBatch(NamedTuple):
    obs: Tensor  # [B, *obs_shape]
    first_obs: Tensor  # [B, *obs_shape]
    window_obs: Tensor  # [N, L, *obs_shape]; N is 0 without auxiliary losses
    window_actions: Tensor


class GoalReplay(Ring):
    """A row is an episode: its T + 1 observations, its T actions and its goal. It holds no true state."""

    # From `skew_replay`. The goal model's batches, and stored goals, are drawn from these.
    candidates = torch.zeros(0, dtype=torch.int64)  # [C], places in `all_obs`
    weights = torch.zeros(0)  # [C]
    # From `encode_replay`. SAC sees only these, and no checkpoint holds them.
    encoded: Tensor  # [E], places in `obs`
    latents: Tensor  # [E, T + 1, Z]
    goals: Tensor  # [E, Z], those that the episodes were played for
    proposed: Tensor  # [P, Z]

    def __init__(self, obs_shape: tuple[int, ...], action_size: int, latent_size: int, args: Args, device: Any) -> None:
        dtype = torch.uint8 if args.encoder_type == "pixel" else torch.float32
        layout: Layout = dict(obs=((args.horizon + 1, *obs_shape), dtype), goal=(obs_shape, dtype))
        layout["action"] = (args.horizon, action_size), torch.float32
        super().__init__(args.buffer_size // args.horizon, layout, device)
        latent_bytes = 4 * latent_size * min(args.buffer_size, args.encode_limit)
        require_memory(self.nbytes + 3 * latent_bytes, self.device)  # the old latents, the new ones and their chunks
        self.args = args

    @property
    def obs(self) -> Tensor:
        return self.columns["obs"][: self.num_rows]

    @property
    def all_obs(self) -> Tensor:
        return self.obs.flatten(0, 1)

    def add_episodes(self, obs: Tensor, goals: Tensor, actions: Tensor) -> None:
        for seen, goal, taken in zip(obs, goals, actions, strict=True):
            self.write(obs=seen, goal=goal, action=taken)

    def with_first(self, places: Tensor) -> tuple[Tensor, Tensor]:
        """These frames, and the first of their episodes."""
        return self.all_obs.index_select(0, places), self.all_obs.index_select(0, places - places % self.obs.shape[1])

    def sample_frames(self) -> ModelBatch:
        args = self.args
        picks = self.candidates[torch.multinomial(self.weights, args.model_batch_size, replacement=True)]
        count, length = (args.num_windows, args.window_length) if uses_windows(args) else (0, 1)
        episode = torch.randint(len(self.obs), (count, 1), device=self.device)
        start = torch.randint(args.horizon + 2 - length, (count, 1), device=self.device)
        steps = start + torch.arange(length, device=self.device)  # [N, L]
        windows = self.all_obs.index_select(0, (episode * self.obs.shape[1] + steps).flatten())
        actions = self.columns["action"][episode, steps[:, :-1]]
        return ModelBatch(*self.with_first(picks), windows.unflatten(0, steps.shape), actions)

    def sample(self) -> Batch:
        """Uniform transitions. The first have future goals, the next proposed ones, and the rest their own."""
        args = self.args
        integers = partial(torch.randint, size=(args.batch_size,), device=self.device)
        episode = integers(len(self.latents))
        step = integers(args.horizon)
        later = step + 1 + integers(2**31) % (args.horizon - step)
        future = round(args.batch_size * args.future_fraction)
        relabelled = round(args.batch_size * (args.future_fraction + args.proposed_fraction))
        goal = self.goals[episode]
        goal[:future] = self.latents[episode, later][:future, : goal.shape[1]]
        goal[future:relabelled] = self.proposed[integers(len(self.proposed), size=(relabelled - future,))]
        action = self.columns["action"][self.encoded[episode], step]
        return Batch(self.latents[episode, step], action, self.latents[episode, step + 1], goal)

    def save(self, folder: Path) -> dict[str, Any]:
        return super().save(folder) | dict(candidates=self.candidates, weights=self.weights)

    def load(self, folder: Path, saved: dict[str, Any]) -> None:
        super().load(folder, saved)
        self.candidates = saved["candidates"].to(self.device)
        self.weights = saved["weights"].to(self.device)


# ---- Agent ----

MAZE_CONTRAST = 0.15  # a pixel's deviation in the maze. In far fainter frames, the latent would not pay for its KL


class Agent(nn.Module):
    """A goal model, and SAC on its latents. No gradient passes between the two.

    A checkpoint holds every network, buffer, optimiser and number that is an attribute, and refuses other kinds.
    """

    NOT_SAVED = ("args", "device")  # these never change

    def __init__(
        self, obs_shape: tuple[int, ...], action_size: int, args: Args, device: torch.device, extra_size: int = 0
    ) -> None:
        """A state's last `extra_size` numbers, such as velocities, go round the goal model, and follow its latents."""
        super().__init__()
        self.args = args
        self.device = device
        self.pixels = args.encoder_type == "pixel"
        self.extra_size = extra_size
        self.modelled = obs_shape[-1] - extra_size  # the numbers before those
        self.model: VAE | VQVAE = (VAE if args.goal_model == "vae" else VQVAE)((*obs_shape[:-1], self.modelled), args)
        size = self.model.latent_size
        self.lstm = LatentLSTM(size) if args.lstm else None
        self.dynamics = nn.Linear(size + action_size, size) if args.dynamics_weight else None
        representation = list(self.parameters())  # `model_loss` trains every network above this line
        hidden = (args.hidden_dim, args.second_hidden_dim)
        self.policy = mlp(2 * size + extra_size, *hidden, 2 * action_size)
        self.critics = mlp(2 * size + extra_size + action_size, *hidden, 1, layer=TwinLinear)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.init_temperature)))
        self.background = nn.Buffer(torch.zeros(obs_shape))
        self.spread = nn.Buffer(torch.ones(obs_shape))
        self.latent_mean = nn.Buffer(torch.zeros(size))
        self.latent_scale = nn.Buffer(torch.ones(()))
        self.sizes = nn.Buffer(torch.tensor([action_size, extra_size, *obs_shape]))  # so a policy needs no world
        self.to(device)  # a network that is added below this line needs its own .to(device)

        adam = partial(torch.optim.Adam, fused=True)
        self.model_optimizer = adam(representation, args.model_lr)
        self.critic_optimizer = adam(self.critics.parameters(), args.learning_rate)
        self.actor_optimizer = adam([*self.policy.parameters(), self.log_alpha], args.learning_rate)
        if args.compile:
            for name in ("model_loss", "critic_loss", "actor_loss"):
                setattr(self, name, torch.compile(getattr(self, name), mode="reduce-overhead", fullgraph=True))

    def calibrate(self, obs: Tensor, rescale: bool) -> None:
        """Takes the background, and if asked the spread, from the observations of random episodes, [N, ...]."""
        if self.args.subtract_background:
            self.background.copy_(obs.median(0).values / (255 if self.pixels else 1))
        if rescale:
            variance = (obs / (255 * MAZE_CONTRAST) if self.pixels else obs).var(0)
            variance[..., : self.modelled] = variance[..., : self.modelled].mean()  # one unit for all keeps distances
            self.spread.copy_(variance.sqrt().where(variance > 1e-12, 1.0))

    def centred(self, obs: Tensor) -> Tensor:
        obs = obs.to(self.device)
        return (obs.float().div_(255) if self.pixels else obs.clone()).sub_(self.background).div_(self.spread)

    def frames(self, obs: Tensor) -> Tensor:
        """Observations as the goal model takes them."""
        return self.centred(obs)[..., : self.modelled]

    def observations(self, frames: Tensor) -> Tensor:
        """The reverse of `frames`."""
        obs = F.pad(frames, (0, self.extra_size)) * self.spread + self.background
        return (255 * obs).round().clamp(0, 255).byte() if self.pixels else obs

    def with_extras(self, latents: Tensor, obs: Tensor) -> Tensor:
        return torch.cat([latents, self.centred(obs)[..., self.modelled :]], dim=-1) if self.extra_size else latents

    def encode(self, frames: Tensor) -> Tensor:
        """Frame by frame: [N, L, ...] to [N, L, Z]."""
        return self.model.encode(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])

    @torch.no_grad()
    def raw_latents(self, obs: Tensor, memory: Memory = ()) -> tuple[Tensor, Memory]:
        """The latents of consecutive observations, [N, L, ...], and the memory after them."""
        latents = self.encode(self.frames(obs))
        return self.lstm(latents, memory) if self.lstm else (latents, ())

    def standardised(self, latents: Tensor) -> Tensor:
        return (latents - self.latent_mean).div_(self.latent_scale)

    def goal_latents(self, obs: Tensor) -> Tensor:
        """A goal is a single observation, with no past."""
        return self.standardised(self.raw_latents(obs[:, None])[0][:, 0])

    def distribution(self, latent: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy(torch.cat([latent, goal], dim=1)).chunk(2, dim=1)
        return mean, log_std.clamp(-20, 2)

    @torch.no_grad()
    def act(self, obs: Tensor, goal: Tensor, memory: Memory, rng: np.random.Generator | None) -> tuple[Tensor, Memory]:
        """Observations, [N, ...], and latent goals to actions, [N, A]. With no generator, they are deterministic."""
        latents, memory = self.raw_latents(obs[:, None], memory)
        mean, log_std = self.distribution(self.with_extras(self.standardised(latents[:, 0]), obs), goal)
        return (mean + log_std.exp() * noise_like(mean, rng.normal) if rng else mean).tanh(), memory

    def forward(self, obs: Tensor, goal_obs: Tensor, *memory: Tensor) -> tuple[Tensor, ...]:
        """The exported policy. It returns the actions, followed by any memory."""
        action, memory = self.act(obs, self.goal_latents(goal_obs), memory, None)
        return action, *memory

    def window_losses(self, batch: ModelBatch) -> dict[str, tuple[float, Tensor]]:
        """Each auxiliary loss that is on, with its weight."""
        args = self.args
        count = len(batch.window_obs)
        frames = self.frames(batch.window_obs)
        if args.matching_weight:  # the blanked windows follow the clean ones, so that one pass encodes both
            blanked, index = blank_half(frames)
            frames = torch.cat([frames, blanked])
        by_frame = self.encode(frames)
        latents, blanked_latents = (self.lstm(by_frame)[0] if self.lstm else by_frame).tensor_split([count])
        losses = {}
        if self.lstm:
            losses["lstm"] = 0.5, tie_loss(latents, by_frame[:count], frames[:count])
        if args.matching_weight:
            losses["matching"] = args.matching_weight, matching_loss(blanked_latents, latents, index)
        if args.contrastive_weight:
            losses["contrastive"] = args.contrastive_weight, contrastive_loss(latents)
        if self.dynamics:
            predicted = self.dynamics(torch.cat([latents[:, :-1], batch.window_actions], dim=2))
            losses["dynamics"] = args.dynamics_weight, (predicted - latents[:, 1:]).square().sum(2).mean()
        return losses

    def model_loss(self, batch: ModelBatch, beta: Tensor) -> tuple[Tensor, Metrics]:
        loss, metrics = self.model.loss(self.frames(batch.obs), self.frames(batch.first_obs), beta)
        if uses_windows(self.args):
            for name, (weight, value) in self.window_losses(batch).items():
                loss = loss + weight * value
                metrics[name] = value
        return loss, {name: value.detach() for name, value in metrics.items()}

    def soft_value(self, critics: nn.Module, latent: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        """The smaller Q value of a drawn action plus its entropy bonus, and its log density: [B] each."""
        mean, log_std = self.distribution(latent, goal)
        action, log_density = squashed_sample(mean, log_std, torch.randn_like(mean))
        q = q_values(critics, latent, goal, action)
        return q.amin(0) - self.log_alpha.detach().exp() * log_density, log_density

    def critic_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        with torch.no_grad():
            next_value, _ = self.soft_value(self.target_critics, batch.next_latent, batch.goal)
        q = q_values(self.critics, batch.latent, batch.goal, batch.action)
        loss = (q - soft_target(batch, next_value, self.args.gamma)).square().mean(1).sum()
        return loss, dict(qf_loss=loss.detach(), qf_values=q.detach().mean())

    def actor_loss(self, batch: Batch) -> tuple[Tensor, Metrics]:
        """The policy's loss plus the temperature's."""
        value, log_density = self.soft_value(self.critics, batch.latent, batch.goal)
        loss = -value.mean()
        entropy = -log_density.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self.args.target_entropy * batch.action.shape[1])
        return loss + alpha_loss, dict(actor_loss=loss.detach(), entropy=entropy, alpha=self.log_alpha.detach().exp())

    def descend(self, optimizer: torch.optim.Optimizer, loss_function: Callable[..., Any], *inputs: Any) -> Metrics:
        """A gradient step on one loss, which moves only this optimiser's weights. The loss's metrics are logged."""
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss, metrics = loss_function(*inputs)
        loss.backward(inputs=[weight for group in optimizer.param_groups for weight in group["params"]])
        optimizer.step()
        optimizer.zero_grad()
        # Cloned, since the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": value.clone() for name, value in metrics.items()}

    def update_model(self, batch: ModelBatch, number: int) -> Metrics:
        beta = torch.full((), beta_at(self.args.beta, number), device=self.device)
        return self.descend(self.model_optimizer, self.model_loss, batch, beta)

    def update(self, batch: Batch) -> Metrics:
        metrics = self.descend(self.critic_optimizer, self.critic_loss, batch)
        metrics |= self.descend(self.actor_optimizer, self.actor_loss, batch)
        with torch.no_grad():
            torch._foreach_lerp_([*self.target_critics.parameters()], [*self.critics.parameters()], self.args.tau)
        return metrics


# ---- Training ----

TRAIN_STREAM, SKEW_STREAM, POOL_STREAM, EVAL_STREAM = range(4)
CHUNK = 512  # frames that the goal model takes at once, outside its updates


@dataclass
class Progress:
    """The loop's variables. A checkpoint holds these, and no local one."""

    step: int = 0
    iterations: int = 0
    model_updates: int = 0
    updates: int = 0
    visits: Tensor = field(default_factory=no_visits)  # of training's true states, for judging alone
    score: dict[str, float] = field(default_factory=dict)  # of the latest evaluation
    best_return: float = -math.inf

    def finished(self, args: Args) -> bool:
        return self.step >= args.total_timesteps

    def rng(self, args: Args, stream: int) -> np.random.Generator:
        return np.random.default_rng([args.seed, stream, self.iterations])


@calls.one_run_at_a_time
def train(args: Args, callback: Callback | None = None) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    device = set_up_torch(args)
    with closing(make_env(args)) as world, Run(args, callback) as run:
        now = Progress()
        example = observe(world, world.start(1, now.rng(args, TRAIN_STREAM)))[0]
        agent = Agent(example.shape, world.action_size, args, device, world.extra_size)
        replay = GoalReplay(example.shape, world.action_size, agent.model.latent_size, args, device)
        print(f"replay: {replay.nbytes / 1e9:.2f} GB when full")
        if not run.start(agent, now, {"replay": replay}):  # which loads the checkpoint, if there is one
            return now.score
        record_world(world, example, run.dir)

        while not now.finished(args):
            with run.timing("collect"):  # 1. Propose goals, and play an episode for each.
                rng = now.rng(args, TRAIN_STREAM)
                if now.iterations == 0:
                    episodes = random_episodes(world, world.start(args.initial_episodes, rng), rng)
                    goal_obs = episodes.newest_obs.roll(1, dims=0)  # no model can propose any yet
                    agent.calibrate(episodes.obs.flatten(0, 1), rescale=world.needs_rescaling)
                else:
                    start = world.start(args.episodes_per_iteration, rng)
                    goal_obs = propose_goals(agent, replay, observe(world, start), rng)
                    episodes = played(world, start, goal_obs, partial(play, agent, rng=rng))
                replay.add_episodes(episodes.obs, goal_obs, episodes.actions)
                now.visits += count_visits(world, episodes.states)
                now.step += len(goal_obs) * args.horizon * world.action_repeat
                now.iterations += 1

            with run.timing("skew"):  # 2. Weigh stored frames by their density to the power of alpha.
                warming_up = now.iterations <= args.warmup_iterations
                skew_replay(agent, replay, 0 if warming_up else args.skew_alpha, now.rng(args, SKEW_STREAM))
                metrics = {"charts/effective_sample_size": 1 / replay.weights.square().sum().item()}

            with run.timing("model"):  # 3. Fit the goal model to frames drawn by those weights.
                model_updates = args.warmup_model_updates if warming_up else args.model_updates
                if model_updates and isinstance(agent.model, VQVAE):
                    agent.model.restart_unused_codes(agent.frames(replay.all_obs[replay.candidates[:CHUNK]]))
                losses: Metrics = {}
                for _ in range(model_updates):
                    losses |= agent.update_model(replay.sample_frames(), now.model_updates)
                    now.model_updates += 1
                metrics |= finite_floats(losses)

            with run.timing("encode"):  # 4. The latents have gone stale, so make them again.
                encode_replay(agent, replay, now.rng(args, POOL_STREAM))

            with run.timing("update"):  # 5. Train SAC to reach goals among them.
                for _ in range(args.updates_per_iteration):
                    losses |= agent.update(replay.sample())
                    now.updates += 1
                metrics |= finite_floats(losses)

            run.log(metrics | {"charts/updates": now.updates, "charts/model_updates": now.model_updates})
            if run.passed(args.eval_every) or now.finished(args):
                with run.timing("evaluate"), own_random_numbers(args):
                    score = evaluate(agent, world, run.dir / "videos" / f"{now.step}.mp4")
                    shown = pictures(agent, replay, world, now.rng(args, EVAL_STREAM)) if agent.pixels else {}
                for name, frames in (shown | dict(coverage=coverage_picture(now.visits))).items():
                    run.show(f"images/{name}", enlarged(frames))
                run.record(score | coverage(now.visits))
            run.safe_point()
    return now.score


@torch.no_grad()
def propose_goals(agent: Agent, replay: GoalReplay, first_obs: Tensor, rng: np.random.Generator) -> Tensor:
    """An observation to aim for, from each of these."""
    if agent.args.goal_source == "model":
        return agent.observations(agent.model.sample(agent.frames(first_obs), rng))
    weights = replay.weights.numpy(force=True).astype(float)
    picks = rng.choice(replay.candidates.numpy(force=True), len(first_obs), p=weights / weights.sum())
    return replay.all_obs[torch.from_numpy(picks)]


def play(agent: Agent, episodes: Episodes, goal_obs: Tensor, rng: np.random.Generator | None) -> None:
    """Plays the episodes to their end, each for its goal. With no generator, it does not explore."""
    goal = agent.goal_latents(goal_obs)
    memory: Memory = ()
    for step in range(episodes.length):
        if rng and step >= round(episodes.length * (1 - agent.args.random_tail)):
            episodes.step(rng.uniform(-1, 1, (len(goal), episodes.world.action_size)).astype(np.float32))
        else:
            action, memory = agent.act(episodes.newest_obs, goal, memory, rng)
            require_finite(action=action)
            episodes.step(action.numpy(force=True))


@torch.no_grad()
def skew_replay(agent: Agent, replay: GoalReplay, alpha: float, rng: np.random.Generator) -> None:
    """Draws candidates among the stored frames, and weighs them by how unlikely the goal model finds them."""
    stored = len(replay.all_obs)
    picks = rng.choice(stored, min(stored, agent.args.skew_candidates), replace=False)
    replay.candidates = torch.from_numpy(picks).to(agent.device)
    log_density = torch.zeros(len(picks), device=agent.device)
    if alpha:
        for places, densities in zip(replay.candidates.split(CHUNK), log_density.split(CHUNK), strict=True):
            frames, first = map(agent.frames, replay.with_first(places))
            densities.copy_(agent.model.log_density(frames, first, rng))
        require_finite(density=log_density)
    replay.weights = skew_weights(log_density, alpha, agent.args.density_floor)


def encode_replay(agent: Agent, replay: GoalReplay, rng: np.random.Generator) -> None:
    """Turns the stored episodes, or a draw of them, and a pool of new goals into what SAC samples from."""
    args = agent.args
    stored = len(replay.obs)
    limit = math.ceil(args.encode_limit / args.horizon)
    picks = rng.choice(stored, limit, replace=False) if stored > limit else np.arange(stored)
    replay.encoded = torch.from_numpy(picks).to(agent.device)
    chunks = []
    for rows in replay.encoded.split(math.ceil(CHUNK / args.horizon)):
        seen, _ = agent.raw_latents(replay.read("obs", rows))
        goals, _ = agent.raw_latents(replay.read("goal", rows[:, None]))  # from a blank memory
        chunks.append(torch.cat([seen, goals], dim=1))
    latents = torch.cat(chunks)  # [E, T + 2, Z]
    chunks.clear()
    if args.standardise:
        variance, mean = torch.var_mean(latents, dim=(0, 1))
        agent.latent_mean.copy_(mean)
        agent.latent_scale.copy_(variance.sum().sqrt() + 1e-6)
    replay.latents = agent.standardised(latents[:, :-1])
    replay.goals = agent.standardised(latents[:, -1])
    if agent.extra_size:
        replay.latents = agent.with_extras(replay.latents, replay.obs[replay.encoded])
    first_obs = replay.obs[torch.from_numpy(rng.integers(stored, size=args.goal_pool)), 0]
    proposed = (propose_goals(agent, replay, obs, rng) for obs in first_obs.split(CHUNK))
    replay.proposed = torch.cat([agent.goal_latents(obs) for obs in proposed])


@torch.no_grad()
def evaluate(agent: Agent, world: World, video: Path) -> dict[str, float]:
    """The agent is shown each goal, and is judged by true distances, beside a random policy."""
    rng = np.random.default_rng([agent.args.seed, EVAL_STREAM])
    start, goals = world.evaluation(agent.args.num_eval_episodes, rng)
    states, goals = examined(world, start, goals, partial(play, agent, rng=None))
    score = judge(world, goals, states, random_episodes(world, start, rng).states)
    frames = agent.frames(world.observe(goals))
    score["eval/reconstruction"] = squared_error(agent.model.decode(agent.model.encode(frames)), frames).mean().item()
    require_finite(**score)
    if agent.args.capture_video:
        film(world, states, goals, video)
    return score


@torch.no_grad()
def pictures(agent: Agent, replay: GoalReplay, world: World, rng: np.random.Generator) -> dict[str, Tensor]:
    """For TensorBoard: proposed goals, and stored frames and evaluation goals above their reconstructions."""
    shown = dict(proposed_goals=propose_goals(agent, replay, world.observe(world.start(4 * SHOWN, rng)), rng))
    stored = replay.all_obs[torch.from_numpy(rng.choice(replay.candidates.cpu(), SHOWN))]
    goals = world.observe(evaluation_goals(world, SHOWN)).to(agent.device)
    for name, obs in dict(observations=stored, reconstructions=goals).items():
        shown[name] = torch.cat([obs, agent.observations(agent.model.decode(agent.model.encode(agent.frames(obs))))])
    return shown


# ---- Environment ----

WORLDS: dict[str, type[World]] = {"maze": Maze, "occluded-maze": OccludedMaze, "reacher": Reacher}


def make_env(args: Args) -> World:
    return world_of(args.env_id, WORLDS)(args)


def evaluation_goals(world: World, count: int) -> np.ndarray:
    return world.evaluation(count, np.random.default_rng(0))[1]


# ---- A trained run ----


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/skewfit.md shows its use."""
    state = read_checkpoint(Path(source).expanduser())
    args = replace(Args(**settings_of(state) | FOR_PLAYING), device="cpu")
    action_size, extra_size, *obs_shape = state["agent"]["sizes"].tolist()
    with own_random_numbers(args):
        agent = Agent(tuple(obs_shape), action_size, args, torch.device("cpu"), extra_size)
    load_weights(agent, state)
    blank_memory = [torch.zeros(1, LatentLSTM.WIDTH) for _ in range(2)] if args.lstm else []
    return policy_for(agent, tuple(obs_shape), blank_memory, state["path"], WORLDS)


def evaluate_weights(args: Args, state: dict[str, Any], video: Path) -> dict[str, float]:
    """For --eval-only."""
    with closing(make_env(args)) as world:
        example = observe(world, world.start(1, np.random.default_rng(0)))[0]
        agent = Agent(example.shape, world.action_size, args, chosen_device(args), world.extra_size)
        if agent.sizes.tolist() != state["agent"]["sizes"].tolist():
            raise UserError(f"{args.env_id} has observations or actions of other sizes than the run: change --env-id")
        load_weights(agent, state)
        with own_random_numbers(args):
            return evaluate(agent, world, video)


# ---- This script's flags ----

ALSO_MAY_CHANGE: set[str] = set()  # on resuming, besides MAY_CHANGE
EVALUATION_MAY_CHANGE = {"seed", "num_eval_episodes", "env_id", "env_kwargs", "max_episode_steps"}
Flags = Args


@calls.taking(Flags)
def make_args(**flags: Any) -> Args:
    """Turns flags into settings, as in `make_args(env_id="occluded-maze", lstm=True)`."""
    earlier = stored_settings(flags)
    args = settled(earlier, name_the_task(flags, earlier, Args.env_id))
    beta_at(args.beta, 0)
    if not -math.inf < args.target_entropy < math.log(2):
        raise UserError("--target-entropy must be below ln 2, that of uniform actions")
    if args.future_fraction + args.proposed_fraction > 1:
        raise UserError("--future-fraction and --proposed-fraction must add up to at most 1")
    if args.buffer_size < args.horizon * max(args.initial_episodes, args.episodes_per_iteration):
        raise UserError("the replay cannot hold an iteration's episodes: raise --buffer-size")
    needs_frames = args.goal_model == "vqvae" or args.matching_weight or world_of(args.env_id, WORLDS).occluded
    if needs_frames and args.encoder_type == "state":
        raise UserError("the VQ-VAE, the occluder and the matching loss need frames: drop --encoder-type state")
    if uses_windows(args) and not 2 <= args.window_length <= args.horizon + 1:
        raise UserError("--window-length must lie between 2 and --horizon plus 1")
    if args.contrastive_weight and args.window_length <= FAR_STEPS:
        raise UserError(f"the contrastive loss needs distant frames: raise --window-length above {FAR_STEPS}")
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
