"""DreamerV3: a world model, and a policy learned inside it (Hafner et al., 2023, https://arxiv.org/abs/2301.04104).

    python dreamer.py

Top to bottom:
- Settings: `Args` and the presets. A new field is a new flag.
- Networks, then the targets and the optimiser.
- Agent: `world_model_losses`, `behaviour_losses`, their sum in `loss`, and `update`. A network, optimiser or counter
  that is an attribute of it is saved.
- Training: `collect`, `train_step`, `train` and `evaluate`.
- Environment: the wrappers and `make_env`.
- Below the ruled line, the command line, the run directory, the reading of stored episodes and `load_policy`.

docs/dreamer.md has the scores, where the default preset departs from the paper, and how to train offline.
To learn from a text or video prompt instead of a reward, see genrl.py.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import partial, reduce
from itertools import chain, pairwise
from operator import getitem
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from common.episodes import Dataset, EpisodeFile, Rows, write_episode
from common.replay import SequenceReplay, Sequences, send
from common.video import choose_renderer, write_picture, write_video

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass
class Args:
    """DreamerV3, online or from stored episodes."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Count = 1  # the seed of the whole run; -1 draws one
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    replay_device: Literal["same", "cpu"] = "same"  # cpu keeps the replay out of a GPU's memory, and sends it batches
    threads: Annotated[int, "[0, 32767]"] = 1  # torch's CPU threads; 0 leaves the choice to torch
    compile: bool = False  # compile the loss, with CUDA graphs on a GPU
    track: bool = False  # also log to Weights & Biases
    wandb_project_name: str = "solorl"  # the W&B project
    wandb_entity: str | None = None  # the W&B team
    capture_video: bool = False  # film each evaluation's best and worst episodes, and open-loop predictions
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints
    precision: Literal["auto", "float32", "bfloat16"] = "auto"  # of matrix products; auto is bfloat16 if a GPU has it

    # Task
    env_id: str = "dm_control/cartpole-swingup-v0"
    """any Gymnasium id, or my_module:MyEnv-v0; with --data-dir, 'none' evaluates nothing"""
    env_kwargs: str = "{}"  # its constructor's arguments, as JSON. For dm_control, the task's and "camera_id"
    max_episode_steps: Count = 0  # the time limit; 0 takes the environment's own, or else 1,000
    encoder_type: Literal["pixel", "state"] = "state"  # what the agent observes; pixel if the observation has an image
    obs_keys: str = field(default="", metadata=dict(before="rgb-or-render"))
    """what to observe, joined by commas: keys of a Dict (a.b if nested), and `render` for the rendered frame. The
    default is all of the observation, or from pixels the rendering if the observation has no image"""
    sensors: str = ""  # the keys that make the state, in order, joined by commas; from pixels, seen beside the frames
    action_repeat: Size = 8  # environment steps per agent step; the default depends on the task
    image_size: Annotated[int, "[1, 8192]"] = 32  # the side of the frames that the agent sees
    render_size: Annotated[int, "[1, 16384]"] = 64  # the side at which dm_control draws them
    cheap_render: bool = True  # render dm_control with coarse shapes and no shadows, reflections or sky
    frame_stack: Annotated[int, "[1, 1e4]"] = 1  # frames seen at once
    random_shift: Annotated[int, "[0, 1e6]"] = 0  # move each training sequence by up to this many pixels

    # Data and weights
    save_episodes: Literal["none", "train", "eval", "all"] = "none"  # write these as .npz files in the run directory
    data_dir: str | None = None  # train offline, from every .npz episode below this folder
    data_limit: Count = 0  # read only the last files, with at most this many rows in all; 0 reads everything
    relabel_rewards: bool = False  # compute the task's rewards from the data's `physics`, as ExORL does
    init_from: str | None = None  # start with the weights of another run: its directory, or a .pt file in it
    reset: str = ""
    """parts that start afresh all the same, joined by commas: world_model (or its dynamics, reward), actor, critic"""
    freeze: str = ""  # parts that do not learn, named in the same way

    # Schedule
    total_timesteps: Size = 100_000
    """the budget. All of these count environment steps, action repeat included; offline, as many updates are made"""
    learning_starts: Count = 4_000  # steps before the first update
    eval_every: Size = 20_000  # steps between evaluations; the last step always has one
    log_every: Size = 1_000  # steps between logs of the losses
    num_eval_episodes: Size = 10  # episodes per evaluation

    # Network
    deter_dim: Annotated[int, "[1, 1e6]"] = 128  # the size of the recurrent state, a multiple of 8
    hidden_dim: Annotated[int, "[1, 1e6]"] = 128  # the width of the MLPs and of the RSSM's layers
    latents: Annotated[int, "[1, 1e6]"] = 32  # random variables in the latent state
    classes: Annotated[int, "[1, 1e6]"] = 4  # the values that each takes, if categorical
    latent_type: Literal["categorical", "gaussian"] = "categorical"  # their distribution
    layer_norm: bool = True  # use LayerNorm for the paper's RMSNorm, which has no fused kernel on a CPU
    standardise: bool = field(default=True, metadata=dict(before=False))  # scale a state by the first steps' spread
    image_net: Literal["mlp", "conv"] = "mlp"  # conv is the paper's; mlp reads and draws frames less their mean
    conv_depth: Annotated[int, "[1, 1e6]"] = 4  # the convolutions have 2, 3, 4 and 4 times this many channels
    bins: Annotated[int, "[3, 255]"] = 127  # an odd number of two-hot bins: 255 reach 4.9e8, and 127 reach 20,000

    # Learning
    buffer_size: Size = 100_000  # observations in replay, online: one per agent step and one per reset
    batch_size: Annotated[int, "[1, 1e7]"] = 16  # sequences per update
    batch_length: Annotated[int, "[2, 1e6]"] = 12  # agent steps per sequence
    replay_context: bool = True
    """start each sequence from the latent state last seen there, instead of zeros. Checkpoints then hold them all"""
    train_ratio: Positive = 128.0  # replayed steps per agent step; in the fast preset, 16 times the action repeat
    learning_rate: Positive = 2e-3  # of all the networks but the actor
    actor_rate: Positive = 0.25  # the actor's learning rate, as a share of that
    warmup: Count = 100  # updates over which the learning rate rises from zero
    reconstruction_weight: Positive = 10.0  # the weight of the decoder's loss
    free_nats: Weight = 1.0  # the KL divergence that costs nothing
    imagination_horizon: Annotated[int, "[1, 1e5]"] = 10  # agent steps imagined from each replayed state
    gamma: Annotated[float, "(0, 1]"] = 0.97  # the discount per agent step
    return_lambda: Share = 0.95  # how far returns look ahead before they trust the critic
    entropy_weight: Weight = 3e-3  # the weight of the actor's entropy bonus


# fmt: off
SIZES: dict[str, dict[str, Any]] = {
    name: dict(deter_dim=8 * width, hidden_dim=width, latents=32, classes=width // 16, conv_depth=width // 16)
    | dict(image_net="conv", image_size=64, bins=255, layer_norm=False)
    for name, width in {"1M": 64, "12M": 256, "25M": 384, "50M": 512, "200M": 1024}.items()
}
PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "paper": SIZES["12M"] | dict(
        threads=0, checkpoint_seconds=600.0, action_repeat=2, cheap_render=False, total_timesteps=500_000,
        learning_starts=2048, buffer_size=600_000, batch_length=64, train_ratio=512.0, learning_rate=4e-5, warmup=1000,
        actor_rate=1.0, reconstruction_weight=1.0, imagination_horizon=15, gamma=1 - 1 / 333, entropy_weight=3e-4,
        standardise=False,
    ),
    "debug": dict(
        action_repeat=8, total_timesteps=1200, learning_starts=400, eval_every=600, log_every=200, num_eval_episodes=1,
        image_size=16, deter_dim=16, hidden_dim=16, latents=4, conv_depth=2, buffer_size=1000, batch_size=4,
        batch_length=6, train_ratio=8.0, warmup=5, imagination_horizon=3,
    ),
}
ACTION_REPEATS = dict(cartpole=8)  # other domains take 4, and other environments 1
# The agent's attributes, under the names that --reset and --freeze take.
DYNAMICS = ("encoder", "rssm", "decoder", "continue_head", "scaler")
PARTS = dict(
    world_model=(*DYNAMICS, "reward_head"), dynamics=DYNAMICS, reward=("reward_head",), actor=("actor", "return_range"),
    critic=("critic", "slow_critic"),
)
# fmt: on


# ---- Networks ----
# T is time, B the batch and K the frame stack. A latent state is [h, z], the recurrent part and the random one.

BLOCKS = 8
UNIFORM_MIX = 0.01


def initialise(weight: Tensor, fan_in: int, scale: float = 1.0) -> Tensor:
    # The factor restores the variance that truncating takes away.
    return nn.init.trunc_normal_(weight.data).mul_(scale * 1.1368 / math.sqrt(fan_in))


def linear(inputs: int, outputs: int, scale: float = 1.0) -> nn.Linear:
    module = nn.Linear(inputs, outputs)
    initialise(module.weight, inputs, scale)
    nn.init.zeros_(module.bias)
    return module


class NormAct(nn.Module):
    """RMSNorm in float32, then SiLU. Subtracting the mean first makes it LayerNorm."""

    subtracts_mean = False

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))

    def forward(self, x: Tensor) -> Tensor:
        norm = F.layer_norm if self.subtracts_mean else F.rms_norm
        return F.silu(norm(x.float(), self.weight.shape, self.weight, eps=1e-4))


def mlp(inputs: int, width: int, layers: int = 1, outputs: int = 0, scale: float = 1.0) -> nn.Sequential:
    """`scale` multiplies the first weights of the output layer, if there is one."""
    modules = nn.Sequential()
    for size in [inputs] + [width] * (layers - 1):
        modules.extend([linear(size, width), NormAct(width)])
    return modules.append(linear(width, outputs, scale)) if outputs else modules


class BlockLinear(nn.Module):
    """A block-diagonal map from [B, inputs] to [B, BLOCKS, outputs / BLOCKS]."""

    def __init__(self, inputs: int, outputs: int, fan_in: int | None = None) -> None:
        super().__init__()
        weight = torch.empty(BLOCKS, inputs // BLOCKS, outputs // BLOCKS)
        self.weight = nn.Parameter(initialise(weight, fan_in or inputs))
        self.bias = nn.Parameter(torch.zeros(BLOCKS, 1, outputs // BLOCKS))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.view(len(x), BLOCKS, -1).transpose(0, 1), self.weight).transpose(0, 1)


class Categorical(nn.Module):
    """Distributions are probabilities, [..., classes, latents]. A CPU is slow when a short axis is last."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.size = self.parameter_size = args.latents * args.classes
        self.values = nn.Buffer(torch.arange(args.classes)[:, None], persistent=False)

    def forward(self, logits: Tensor) -> Tensor:
        classes = len(self.values)
        return (1 - UNIFORM_MIX) * logits.float().unflatten(-1, (classes, -1)).softmax(-2) + UNIFORM_MIX / classes

    def sample(self, probs: Tensor, generator: torch.Generator | None = None, noise: Tensor | None = None) -> Tensor:
        """One-hot, with the gradient of the probabilities. The noise is uniform, [..., latents]."""
        fixed = probs.detach()
        noise = torch.rand(fixed[..., 0, :].shape, generator=generator, device=probs.device) if noise is None else noise
        chosen = (fixed[..., :-1, :].cumsum(-2) < noise[..., None, :]).sum(-2, keepdim=True) == self.values
        return (chosen + (probs - fixed)).flatten(-2)

    def kl(self, p: Tensor, q: Tensor) -> Tensor:
        return (p * (p / q).log()).sum((-2, -1))


class Gaussian(nn.Module):
    """Distributions are means and deviations, [..., 2, latents]."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.size, self.parameter_size = args.latents, 2 * args.latents

    def forward(self, outputs: Tensor) -> Tensor:
        mean, raw = outputs.float().chunk(2, -1)
        return torch.stack([mean, 0.1 + 2 * (raw / 2).sigmoid()], -2)

    def sample(
        self, distribution: Tensor, generator: torch.Generator | None = None, noise: Tensor | None = None
    ) -> Tensor:
        mean, std = distribution.unbind(-2)
        noise = torch.randn(mean.shape, generator=generator, device=mean.device) if noise is None else noise
        return mean + std * noise

    def kl(self, p: Tensor, q: Tensor) -> Tensor:
        (p_mean, p_std), (q_mean, q_std) = p.unbind(-2), q.unbind(-2)
        return ((q_std / p_std).log() + (p_std**2 + (p_mean - q_mean) ** 2) / (2 * q_std**2) - 0.5).sum(-1)


class RSSM(nn.Module):
    """The recurrent state-space model."""

    def __init__(self, embed_dim: int, action_dim: int, args: Args) -> None:
        super().__init__()
        deter, width = args.deter_dim, args.hidden_dim
        self.latent = Categorical(args) if args.latent_type == "categorical" else Gaussian(args)
        self.sizes = [deter, self.latent.size]
        self.from_h, self.from_z, self.from_action = (mlp(size, width) for size in (*self.sizes, action_dim))
        # Every block reads its part of h and all three inputs. The inputs' share of that is one dense product.
        fan_in = deter + BLOCKS * 3 * width
        self.own_block, self.hidden_norm = BlockLinear(deter, deter, fan_in), NormAct(deter)
        self.all_blocks = nn.Parameter(initialise(torch.empty(3 * width, deter), fan_in))
        self.gates = BlockLinear(deter, 3 * deter)
        self.prior_net = mlp(deter, width, 2, self.latent.parameter_size)
        # The posterior's first layer is split in two, so that the embedding's half runs outside the time loop.
        self.posterior_in, self.posterior_net = linear(deter + embed_dim, width), NormAct(width)
        self.posterior_out = linear(width, self.latent.parameter_size)

    def embed_action(self, action: Tensor) -> Tensor:
        return self.from_action(action.clamp(-1, 1))

    def advance(self, h: Tensor, z: Tensor, action_features: Tensor) -> Tensor:
        """The block GRU: the next h, [B, D]."""
        inputs = torch.cat([self.from_h(h), self.from_z(z), action_features], -1)
        hidden = self.hidden_norm(torch.addmm(self.own_block(h).flatten(1), inputs, self.all_blocks))
        reset, candidate, update = self.gates(hidden).float().chunk(3, -1)  # [B, BLOCKS, D / BLOCKS] each
        return h.view_as(update).lerp((reset.sigmoid() * candidate).tanh_(), (update - 1).sigmoid_()).flatten(1)

    def prior(self, h: Tensor) -> Tensor:
        return self.latent(self.prior_net(h))

    def observe(
        self,
        state: Tensor,
        embeds: Tensor,
        actions: Tensor,
        is_first: Tensor,
        generator: torch.Generator | None = None,
        noise: Tensor | None = None,
        step: Callable[..., tuple[Tensor, ...]] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """From a state, [B, S], through sequences, [T, B, ...], to their states and their posteriors.

        An exported policy cannot draw, so it brings the noise for its one step, [B, latents]. `step` stands in for
        `observe_step`.
        """
        h, z = state.split(self.sizes, -1)
        keep = 1 - is_first[..., None].float()
        h_weight, embed_weight = self.posterior_in.weight.tensor_split(self.sizes[:1], 1)
        evidence, h_weight = F.linear(embeds, embed_weight, self.posterior_in.bias), h_weight.T
        steps = []
        for inputs in zip(keep, self.embed_action(actions * keep), evidence, strict=True):
            h, z, posterior = (step or self.observe_step)(h, z, inputs, h_weight, generator, noise)
            steps.append((h, z, posterior))
        hs, zs, posteriors = (torch.stack(column) for column in zip(*steps, strict=True))
        return torch.cat([hs, zs], -1), posteriors

    def observe_step(self, h: Tensor, z: Tensor, inputs: Any, h_weight: Tensor, *randomness: Any) -> tuple[Tensor, ...]:
        kept, action_features, evidence = inputs
        h = self.advance(h * kept, z * kept, action_features)
        posterior = self.latent(self.posterior_out(self.posterior_net(torch.addmm(evidence, h, h_weight))))
        return h, self.latent.sample(posterior, *randomness), posterior

    def imagine(self, state: Tensor, action: Tensor, generator: torch.Generator | None = None) -> Tensor:
        """One step with no observation, [B, S]."""
        h, z = state.split(self.sizes, -1)
        h = self.advance(h, z, self.embed_action(action))
        return torch.cat([h, self.latent.sample(self.prior(h), generator)], -1)


class Conv(nn.Conv2d):
    """A 5 x 5 convolution of [N, H, W, C], with 2 x 2 max-pooling after it or upsampling before it."""

    def __init__(self, inputs: int, outputs: int, upsample: bool) -> None:
        super().__init__(inputs, outputs, 5, padding=2)
        self.upsample = upsample
        initialise(self.weight, 25 * inputs)
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, input: Tensor) -> Tensor:
        x = input.permute(0, 3, 1, 2)
        x = super().forward(F.interpolate(x, scale_factor=2)) if self.upsample else F.max_pool2d(super().forward(x), 2)
        return x.permute(0, 2, 3, 1)


def conv_stages(channels: list[int], upsample: bool) -> nn.Sequential:
    stages = [(Conv(inputs, outputs, upsample), NormAct(outputs)) for inputs, outputs in pairwise(channels)]
    return nn.Sequential(*chain(*stages))


class ConvDecoder(nn.Module):
    def __init__(self, state_sizes: list[int], channels: list[int], args: Args) -> None:
        super().__init__()
        self.sizes, self.grid = state_sizes, (args.image_size // 16, args.image_size // 16, channels[-1])
        self.from_h = BlockLinear(state_sizes[0], math.prod(self.grid))
        self.from_z = mlp(state_sizes[1], 2 * args.hidden_dim, 1, math.prod(self.grid))
        self.stages = nn.Sequential(NormAct(channels[-1]), *list(conv_stages(channels[::-1], upsample=True))[:-1])

    def forward(self, states: Tensor) -> Tensor:
        h, z = states.split(self.sizes, -1)
        # Each block of h draws an eighth of the channels, everywhere.
        from_h = self.from_h(h).unflatten(2, (*self.grid[:2], -1)).permute(0, 2, 3, 1, 4).flatten(3)
        return self.stages(from_h + self.from_z(z).unflatten(1, self.grid)).float().sigmoid() - 0.5


class EncoderWithVector(nn.Module):
    """A vector beside the frames has its own MLP, as in the paper: a few joints would be lost among the pixels."""

    def __init__(self, frame_net: nn.Module, scaler: "Scaler", width: int) -> None:
        super().__init__()
        self.frame_net, self.vector_net, self.shape = frame_net, mlp(scaler.vector_dim, width, 3), scaler.scaled_shape

    def forward(self, scaled: Tensor) -> Tensor:
        frames, vector = scaled.tensor_split([math.prod(self.shape)], 1)
        return torch.cat([self.frame_net(frames.unflatten(1, self.shape)), self.vector_net(vector)], 1)


class DecoderWithVector(nn.Module):
    def __init__(self, frame_net: nn.Module, vector_net: nn.Module) -> None:
        super().__init__()
        self.frame_net, self.vector_net = frame_net, vector_net

    def forward(self, states: Tensor) -> Tensor:
        return torch.cat([self.frame_net(states).flatten(1), self.vector_net(states)], 1)


class Scaler(nn.Module):
    """Turns observations, [N, K, ...], into what the encoder reads and the decoder predicts, and back.

    That is [N, *scaled_shape], or with vectors beside the frames one flat row of both.
    """

    NOT_SAVED = ("frame_size", "vector_dim", "scaled_shape")

    def __init__(self, shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.pixels, self.stack = args.encoder_type == "pixel", frame_stack(args)
        self.convolves, self.frame_size = self.pixels and args.image_net == "conv", args.image_size * self.pixels
        obs, vectors = split(torch.zeros(1, self.stack, *shape, dtype=torch.uint8), self.frame_size)
        self.vector_dim = 0 if vectors is None else vectors.numel()
        self.scaled_shape = (*obs.shape[3:], 3 * self.stack) if self.convolves else (obs.numel(),)
        self.centre = nn.Buffer(torch.full(obs.shape[2:], 0.5)) if self.pixels else None
        unchanged = torch.stack([torch.zeros(shape), torch.ones(shape)])
        self.mean_and_unit = nn.Buffer(unchanged) if args.standardise and not self.pixels else None
        self.fitted = nn.Buffer(torch.tensor(self.convolves if self.pixels else not args.standardise))

    def fit(self, frames: Tensor) -> None:
        """An MLP sees the difference from the mean frame, which leaves little but what moves."""
        if self.centre is not None:
            self.centre.copy_(frames.float().mean(0) / 255)
        if self.mean_and_unit is not None:  # or the decoder would see to large velocities, and neglect small positions
            self.mean_and_unit.copy_(torch.stack([frames.mean(0), 2 * frames.std(0).clamp(min=0.01)]))
        self.fitted.fill_(True)

    def forward(self, obs: Tensor, vectors: Tensor | None = None) -> Tensor:
        if self.mean_and_unit is not None:
            obs = (obs - self.mean_and_unit[0]) / self.mean_and_unit[1]
        if self.centre is None:
            return symlog(obs).flatten(1)
        centred = obs / 255 - self.centre
        frames = centred.flatten(1, 2).permute(0, 2, 3, 1) if self.convolves else centred.flatten(1)
        return frames if vectors is None else torch.cat([frames.flatten(1), symlog(vectors).flatten(1)], 1)

    def picture(self, x: Tensor) -> Tensor:
        """The newest frame, or a bar for each number of a state: [N, H, W, 3] in uint8."""
        if self.centre is None:
            ends, across = x[..., None].clamp(-3, 3), torch.linspace(-3, 3, VIDEO_SIZE, device=x.device)
            bars = (across >= ends.clamp(max=0)) & (across <= ends.clamp(min=0))
            frames = F.interpolate(bars[:, None].float(), (max(VIDEO_SIZE, x.shape[1]), VIDEO_SIZE)).expand(
                -1, 3, -1, -1
            )
        else:
            x = x[:, : -self.vector_dim].unflatten(1, self.scaled_shape) if self.vector_dim else x
            stacks = (x.permute(0, 3, 1, 2) if self.convolves else x).reshape(len(x), self.stack, *self.centre.shape)
            frames = F.interpolate(stacks[:, -1] + self.centre, VIDEO_SIZE)
        return (255 * frames).round().clamp(0, 255).byte().permute(0, 2, 3, 1)


def frame_stack(args: Args) -> int:
    return args.frame_stack if args.encoder_type == "pixel" else 1


class TwoHot(nn.Module):
    """Predicts a number of any scale, as a distribution over exponentially spaced bins."""

    def __init__(self, inputs: int, layers: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(inputs, args.hidden_dim, layers, args.bins, scale=0.0)
        positive = (torch.arange(1, args.bins // 2 + 1) * 20 / 127).expm1()
        self.bins = nn.Buffer(torch.cat([-positive.flip(0), torch.zeros(1), positive]), persistent=False)

    def forward(self, states: Tensor) -> Tensor:
        """Log probabilities, [..., bins]."""
        return self.net(states).float().log_softmax(-1)

    def mean(self, log_probs: Tensor) -> Tensor:
        # Opposite bins are subtracted first, or rounding in the huge outer ones would swamp the result.
        half, probs = len(self.bins) // 2, log_probs.detach().exp()
        return (probs[..., -half:] - probs[..., :half].flip(-1)).mul_(self.bins[-half:]).sum(-1)

    def loss(self, log_probs: Tensor, *targets: Tensor) -> Tensor:
        """The cross-entropy to each target's two nearest bins, summed over the targets.

        Targets may have fewer steps than the predictions, which spares a slice of those and its gradient.
        """
        target = torch.stack(targets, -1)
        above = torch.bucketize(target, self.bins).clamp(1, len(self.bins) - 1)
        low, high = self.bins[above - 1], self.bins[above]
        below_log_prob, above_log_prob = log_probs.gather(-1, torch.cat([above - 1, above], -1)).chunk(2, -1)
        return -below_log_prob.lerp(above_log_prob, ((target - low) / (high - low)).clamp(0, 1)).sum(-1)


class GaussianActor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(inputs, args.hidden_dim, 3, 2 * action_dim, scale=0.01)

    def forward(self, states: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.net(states).float().chunk(2, -1)
        return mean.tanh(), 0.1 + 0.9 * (raw + 2).sigmoid()

    def act(self, states: Tensor, explore: bool = True) -> Tensor:
        mean, std = self(states)
        return mean + std * torch.randn_like(mean) if explore else mean

    def log_prob_and_entropy(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        mean, std = self(states)
        log_scale = std.log() + math.log(2 * math.pi) / 2
        return (-(((actions - mean) / std) ** 2) / 2 - log_scale).sum(-1), (log_scale + 0.5).sum(-1)


class CategoricalActor(nn.Module):
    def __init__(self, inputs: int, action_dim: int, args: Args) -> None:
        super().__init__()
        self.net = mlp(inputs, args.hidden_dim, 3, action_dim, scale=0.01)

    def act(self, states: Tensor, explore: bool = True) -> Tensor:
        """One-hot. The largest logit plus Gumbel noise is a draw from the softmax."""
        logits = self.net(states).float()
        scores = logits - (-torch.rand_like(logits).log()).log() if explore else logits
        return torch.zeros_like(logits).scatter(-1, scores.argmax(-1, keepdim=True), 1.0)

    def log_prob_and_entropy(self, states: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = self.net(states).float().log_softmax(-1)
        return (actions * log_probs).sum(-1), -(log_probs.exp() * log_probs).sum(-1)


# ---- Targets and optimiser ----

REPRESENTATION_WEIGHT, REPLAY_CRITIC_WEIGHT, SLOW_CRITIC_RATE = 0.1, 0.3, 0.02


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def random_shift(obs: Tensor, pixels: int) -> Tensor:
    """Move each sequence of [T, B, K, 3, H, W] as a whole, repeating the edges."""
    count, side = obs.shape[1], obs.shape[-1]
    shifts = torch.randint(-pixels, pixels + 1, (2, count, 1, 1, 1), device=obs.device)
    rows, columns = (shifts + torch.arange(side, device=obs.device)).clamp(0, side - 1)  # [B, 1, 1, side] each
    return obs.gather(-2, rows[..., None].expand_as(obs)).gather(-1, columns[..., None, :].expand_as(obs))


def lambda_returns(reward: Tensor, discount: Tensor, value: Tensor, trace: Tensor) -> Tensor:
    """All are [T, B], and belong to the state arrived at. Gives the return from each state but the last, [T - 1, B]."""
    immediate, onward = reward + discount * (1 - trace) * value, discount * trace
    returns = [value[-1]]
    for t in range(len(value) - 1, 0, -1):
        returns.append(immediate[t].addcmul(onward[t], returns[-1]))
    return torch.stack(returns[:0:-1])


class ReturnRange(nn.Module):
    """Tracks the 5th and 95th percentiles of the returns, and gives their distance, but at least 1."""

    def __init__(self, rate: float = 0.01) -> None:
        super().__init__()
        self.rate, self.percentiles = rate, nn.Buffer(torch.zeros(2))

    def forward(self, returns: Tensor) -> Tensor:
        ordered, last = returns.flatten().sort().values, returns.numel() - 1
        places = [divmod(percent * last, 100) for percent in (5, 95)]
        found = [ordered[index].lerp(ordered[min(index + 1, last)], rest / 100) for index, rest in places]
        low, high = self.percentiles.lerp_(torch.stack(found), self.rate)
        return (high - low).clamp(min=1)


class LaProp(torch.optim.Optimizer):
    """Clips each gradient by its tensor's norm, divides by the running RMS, and only then applies momentum."""

    def __init__(self, weights: list[Tensor], learning_rates: list[float], warmup: int) -> None:
        super().__init__([dict(params=[w], lr=rate) for w, rate in zip(weights, learning_rates, strict=True)], {})
        self.weights, self.sizes, self.warmup = weights, [weight.numel() for weight in weights], warmup
        # One flat vector for all the tensors, since the small ones cost more in calls than in arithmetic.
        zeros = weights[0].new_zeros(sum(self.sizes))
        self.state[weights[0]] = dict(momentum=zeros, square=zeros.clone(), count=zeros.new_zeros(()))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor]) -> Tensor:  # type: ignore[override]
        """Returns the norm of the gradient before clipping."""
        momentum, square, count = (self.state[self.weights[0]][name] for name in ("momentum", "square", "count"))
        norms, weight_norms = (torch.stack(torch._foreach_norm(list(each))) for each in (gradients, self.weights))
        excess = (norms / (0.3 * weight_norms.clamp(min=1e-3))).clamp(min=1)
        gradient = torch.cat([each.flatten() for each in torch._foreach_div(list(gradients), excess.unbind())])
        warmed = (count / self.warmup).clamp(max=1) if self.warmup else 1
        count.add_(1)
        square.lerp_(gradient.square(), 1 - 0.999)
        momentum.lerp_(gradient / ((square / (1 - 0.999**count)).sqrt_() + 1e-20), 1 - 0.9)
        steps = (momentum * (warmed / (1 - 0.9**count))).split(self.sizes)
        torch._foreach_mul_(steps, [group["lr"] for group in self.param_groups])
        torch._foreach_sub_(self.weights, [step.view_as(each) for step, each in zip(steps, self.weights, strict=True)])
        return norms.norm()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if len(state_dict["state"][0]["momentum"]) != sum(self.sizes):
            raise UserError(f"the checkpoint's optimiser trained other weights than this one does: {AFTER_AN_EDIT}")
        super().load_state_dict(state_dict)


# ---- Agent ----

# Whether autocast may keep its cast weights. torch 2.5 reuses those cast under no_grad, and so loses their gradients.
CACHES = torch.__version__ >= "2.13"


class Shapes(NamedTuple):
    obs: tuple[int, ...]
    action_dim: int
    discrete: bool


class Agent(nn.Module):
    NOT_SAVED = ("shapes", "frozen", "mixed", "compiled_loss")

    def __init__(self, shapes: Shapes, args: Args, device: torch.device) -> None:
        super().__init__()
        self.args, self.device, self.shapes, width = args, device, shapes, args.hidden_dim
        self.scaler = scaler = Scaler(shapes.obs, args)
        channels = [3 * args.frame_stack] + [args.conv_depth * factor for factor in (2, 3, 4, 4)]
        convolves, obs_dim = scaler.convolves, math.prod(scaler.scaled_shape)
        self.encoder: nn.Module = (
            conv_stages(channels, upsample=False).append(nn.Flatten()) if convolves else mlp(obs_dim, width, 3)
        )
        embed_dim = (args.image_size // 16) ** 2 * channels[-1] if convolves else width
        self.rssm = RSSM(embed_dim + (width if scaler.vector_dim else 0), shapes.action_dim, args)
        self.state_dim = size = sum(self.rssm.sizes)
        flat_decoder = partial(mlp, size, width, 3, obs_dim, scale=0.0 if scaler.pixels else 1.0)
        self.decoder: nn.Module = ConvDecoder(self.rssm.sizes, channels, args) if convolves else flat_decoder()
        if scaler.vector_dim:
            self.encoder = EncoderWithVector(self.encoder, scaler, width)
            self.decoder = DecoderWithVector(self.decoder, mlp(size, width, 3, scaler.vector_dim))
        self.reward_head, self.continue_head = TwoHot(size, 1, args), mlp(size, width, 1, 1)
        self.actor = (CategoricalActor if shapes.discrete else GaussianActor)(size, shapes.action_dim, args)
        self.critic, self.frozen = TwoHot(size, 3, args), modules_of(args.freeze)
        self.return_range = ReturnRange(rate=0.0) if "actor" in self.frozen else ReturnRange()
        self.slow_critic = copy.deepcopy(self.critic).requires_grad_(False)
        for module in self.modules():  # networks go above this line
            if isinstance(module, NormAct):
                module.subtracts_mean = args.layer_norm
        for name in self.frozen:
            getattr(self, name).requires_grad_(False)
        self.to(device)  # and an optimiser of their own, if they need one, below this

        suits_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        self.mixed = args.precision == "bfloat16" or (args.precision == "auto" and suits_bfloat16)
        self.observe: Callable[..., tuple[Tensor, Tensor]] = self.rssm.observe
        self.dream: Callable[[Tensor], tuple[Tensor, Tensor]] = self.imagine
        compiled = partial(torch.compile, mode="reduce-overhead")
        self.compiled_loss = compiled(self.loss) if args.compile else None
        if args.compile:  # the loops over time stay in Python: unrolled, they take the compiler 18 minutes
            self.observe = torch.compiler.disable(partial(self.observe, step=compiled(self.rssm.observe_step)))
            self.dream = torch.compiler.disable(partial(self.imagine, step=compiled(self.imagine_step)))

    def make_optimizer(self) -> LaProp:
        """It descends `loss`, for every weight that no optimiser among the agent's attributes has taken."""
        args, taken = self.args, taken_weights(self, State(self).parts.values())
        weights = {name: p for name, p in self.named_parameters() if p.requires_grad and name not in taken}
        rates = [args.learning_rate * (args.actor_rate if name.startswith("actor.") else 1) for name in weights]
        return LaProp(list(weights.values()), rates, args.warmup)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=CACHES) if self.mixed else nullcontext()

    def embed(self, obs: Tensor, augment: bool = False) -> tuple[Tensor, Tensor]:
        """From [T, B, K, ...] to the embeddings, [T, B, E], and the decoder's targets, [T * B, ...]."""
        seen, vectors = split(obs.flatten(0, 1), self.scaler.frame_size)
        if augment and self.args.random_shift and self.scaler.pixels:
            seen = random_shift(seen.unflatten(0, obs.shape[:2]), self.args.random_shift).flatten(0, 1)
        targets = self.scaler(seen, vectors)
        return self.encoder(targets).unflatten(0, obs.shape[:2]), targets

    @torch.no_grad()
    def act(self, episode: "Episode", generator: torch.Generator | None = None) -> Tensor:
        """Update the episode's latent state and choose an action, [A]. Evaluation brings its own random stream."""
        obs, action = (
            send(x[None, None], self.device) for x in (episode.stack(frame_stack(self.args)), episode.actions[-1])
        )
        is_first = torch.full((1, 1), episode.latent is None, device=self.device)
        state = action.new_zeros(1, self.state_dim) if episode.latent is None else episode.latent.to(self.device)
        with self.autocast():
            episode.latent = self.rssm.observe(state, self.embed(obs)[0], action, is_first, generator)[0][0]
            action = self.actor.act(episode.latent, explore=generator is None)[0].cpu()
        require_finite(action=action, latent=episode.latent)
        return action.clamp(-1, 1)

    def world_model_losses(self, batch: Sequences) -> tuple[dict[str, Tensor], Tensor]:
        """Also returns the posterior states, [T, B, S]."""
        args, latent = self.args, self.rssm.latent
        embeds, targets = self.embed(batch.obs, augment=True)
        start = batch.context if args.replay_context else batch.reward.new_zeros(batch.reward.shape[1], self.state_dim)
        states, posterior = self.observe(start, embeds, batch.action, batch.is_first)
        prior = self.rssm.prior(states[..., : args.deter_dim])
        error = F.mse_loss(self.decoder(states.flatten(0, 1)).float(), targets, reduction="sum") / len(targets)
        continues = args.gamma * ~batch.is_terminal[..., None]
        return dict(
            reconstruction=error,
            reward=self.reward_head.loss(self.reward_head(states), batch.reward).mean(),
            continuation=F.binary_cross_entropy_with_logits(self.continue_head(states).float(), continues),
            dynamics=latent.kl(posterior.detach(), prior).clamp(min=args.free_nats).mean(),
            representation=latent.kl(posterior, prior.detach()).clamp(min=args.free_nats).mean(),
        ), states

    def imagine_step(self, state: Tensor) -> tuple[Tensor, Tensor]:
        action = self.actor.act(state)
        return action, self.rssm.imagine(state, action)

    @torch.no_grad()
    def imagine(self, start: Tensor, step: Callable[..., Any] | None = None) -> tuple[Tensor, Tensor]:
        """From [N, S] to the states, [H + 1, N, S], and the actions taken in them, [H, N, A]."""
        states, actions = [start], []
        for _ in range(self.args.imagination_horizon):
            action, state = (step or self.imagine_step)(states[-1])
            actions.append(action)
            states.append(state)
        return torch.stack(states), torch.stack(actions)

    def behaviour_losses(self, batch: Sequences, real_states: Tensor) -> dict[str, Tensor]:
        args, critic = self.args, self.critic
        states, actions = self.dream(real_states.detach().flatten(0, 1))
        log_probs = critic(states)
        with torch.no_grad():
            value, slow_value = critic.mean(log_probs), critic.mean(self.slow_critic(states[:-1]))
            reward = self.reward_head.mean(self.reward_head(states))
            discount = self.continue_head(states).float().sigmoid()[..., 0]  # [H + 1, N], with gamma in it
            returns = lambda_returns(reward, discount, value, torch.full_like(value, args.return_lambda))
            advantage, weight = (returns - value[:-1]) / self.return_range(returns), discount[:-1].cumprod(0)

            # Along the real sequence, an episode's last state has no successor, and ends the trace.
            goes_on = ~batch.is_first.roll(-1, 0)
            imagined, slow_real = (x[0].view_as(batch.reward) for x in (returns, slow_value))
            real_returns = lambda_returns(
                batch.reward, args.gamma * ~batch.is_terminal, imagined, args.return_lambda * goes_on
            )
        log_prob, entropy = self.actor.log_prob_and_entropy(states[:-1], actions)
        return dict(
            actor=-(weight * (log_prob * advantage + args.entropy_weight * entropy)).mean(),
            critic=(weight * critic.loss(log_probs, returns, slow_value)).mean(),
            replay_critic=(goes_on[:-1] * critic.loss(critic(real_states[:-1]), real_returns, slow_real[:-1])).mean(),
            entropy=entropy.detach().mean(),
            value=value.mean(),
        )

    def loss(self, batch: Sequences) -> tuple[Tensor, dict[str, Tensor], Tensor]:
        """The sum to descend, its terms with two statistics, and the posterior states. Each term is logged."""
        with self.autocast():
            terms, states = self.world_model_losses(batch)
            behaviour = {} if self.frozen >= {"actor", "critic"} else self.behaviour_losses(batch, states)
        terms = {**terms, **behaviour}
        fixed = dict(representation=REPRESENTATION_WEIGHT, replay_critic=REPLAY_CRITIC_WEIGHT, entropy=0.0, value=0.0)
        weights = dict(reconstruction=self.args.reconstruction_weight, **fixed)
        total = torch.stack([weights.get(name, 1.0) * term for name, term in terms.items()]).sum()
        return total, {name: term.detach() for name, term in terms.items()}, states.detach()

    def update(self, replay: SequenceReplay, optimizer: LaProp) -> dict[str, Tensor]:
        if self.compiled_loss:
            torch.compiler.cudagraph_mark_step_begin()
        batch = replay.sample(self.args.batch_size)
        total, terms, states = (self.compiled_loss or self.loss)(batch)
        terms["gradient_norm"] = optimizer.step(gradients_of(total, optimizer.weights, self))
        if "critic" not in self.frozen:
            slow, live = ([p.data for p in net.parameters()] for net in (self.slow_critic, self.critic))
            torch._foreach_lerp_(slow, live, SLOW_CRITIC_RATE)
        if self.args.replay_context:
            replay.remember(batch.rows, states)
        # Cloned, because the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": term.clone() for name, term in terms.items()}

    @torch.no_grad()
    def reconstruct(self, batch: Sequences) -> list[Tensor]:
        """Pictures of each sequence's last frame, [B, H, W, 3]: as the encoder sees it, and as the decoder draws it."""
        (embeds, targets), count = self.embed(batch.obs, augment=True), batch.obs.shape[1]
        states = self.rssm.observe(embeds.new_zeros(count, self.state_dim), embeds, batch.action, batch.is_first)[0]
        return [self.scaler.picture(x) for x in (targets[-count:], self.decoder(states[-1]))]

    @torch.no_grad()
    def open_loop(self, obs: Tensor, actions: Tensor) -> list[np.ndarray]:
        """The truth beside the model's view, which sees the first fifth of [T, K, ...], and then only [T, A]."""
        seen, generator = max(1, len(obs) // 5), torch.Generator(self.device).manual_seed(0)
        (embeds, targets), actions = self.embed(obs[:, None].to(self.device)), actions[:, None].to(self.device)
        start, is_first = actions.new_zeros(1, self.state_dim), actions.new_zeros(seen, 1)
        states = list(self.rssm.observe(start, embeds[:seen], actions[:seen], is_first, generator)[0])
        for action in actions[seen:]:
            states.append(self.rssm.imagine(states[-1], action, generator))
        sides = [self.scaler.picture(x) for x in (targets, self.decoder(torch.cat(states)))]
        sides[1][seen:, :4] = torch.tensor([255, 0, 0], device=self.device)  # a red bar while it predicts blind
        return list(torch.cat(sides, 2).cpu().numpy())


# ---- Training ----

TRAIN_STREAM, EVAL_STREAM = 0, 1
OPEN_LOOP_STEPS = 50


@dataclass
class Learner:
    """All that changes during training. A checkpoint holds every attribute of it, and of what it holds."""

    args: Args
    agent: Agent
    optimizer: LaProp
    replay: SequenceReplay
    episode: "Episode | None"  # offline there is none
    data_checksum: int | None
    step: int = 0
    episodes: int = 0
    updates: int = 0
    updates_owed: float = 0.0
    eval_due: bool = False
    best_return: float = -math.inf
    losses: dict[str, float] = field(default_factory=dict)
    score: dict[str, float] = field(default_factory=dict)
    first_norms: dict[str, float] = field(default_factory=dict)  # of the weights that `optimizer` does not train

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and not self.eval_due

    def start_episode(self, env: gym.Env) -> "Episode":
        self.episode = Episode(env, (self.args.seed, TRAIN_STREAM, self.episodes))
        return self.episode

    def next_episode(self, env: gym.Env) -> None:
        self.episodes += 1
        self.replay.start_episode(self.start_episode(env).frames[0])

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return State(self).save(run_dir)

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        state, self.step, self.eval_due = upgraded(state, self), state["step"], state["eval_due"]
        if state["data_checksum"] != self.data_checksum:
            if not self.finished:
                raise UserError(f"the episodes in {self.args.data_dir} have changed: restore them, or use --init-from")
            state = state | dict(replay=self.replay.state_dict())  # a finished run samples no more
        if not self.episode:
            return State(self).load(state, run_dir)
        self.episodes = state["episodes"]
        episode = self.start_episode(self.episode.env)
        for action in state["episode.actions"][1:]:  # which should bring the environment back to where it was
            if not episode.done:
                episode.step(action)
        frame, rewards, done = episode.frames[-1], [*episode.rewards], episode.done
        State(self).load(state, run_dir)
        if not self.finished and (done or rewards != episode.rewards or not frame.equal(self.replay.newest)):
            print(NOT_EXACT)
            self.next_episode(episode.env)


def updates_per_step(args: Args) -> float:
    """Per agent step."""
    return args.train_ratio / (args.batch_size * args.batch_length)


def collect(learner: Learner, episode: "Episode", run: "Run") -> None:
    """Act once, and store what happened."""
    args, replay = learner.args, learner.replay
    action = learner.agent.act(episode)
    if args.replay_context and episode.latent is not None:
        replay.remember(torch.tensor([[replay.num_rows - 1]]), episode.latent[None])
    learner.step += episode.step(action)
    replay.add(action, episode.rewards[-1], episode.frames[-1], episode.terminated)
    if episode.done:
        run.log({"charts/episodic_return": sum(episode.rewards), "charts/episodic_length": episode.length})
        if args.save_episodes in ("train", "all"):
            episode.save(run.dir / "episodes" / "train" / f"{learner.episodes:06d}.npz", args)
        learner.next_episode(episode.env)


def train_step(learner: Learner, run: "Run") -> None:
    """Act once, unless offline, and learn from replay."""
    args, agent, replay, before = learner.args, learner.agent, learner.replay, learner.step
    with run.timing("collect"):
        if learner.episode:
            collect(learner, learner.episode, run)
        else:
            learner.step += args.action_repeat

    with run.timing("update"):
        if before >= args.learning_starts and replay.num_rows >= args.batch_length:
            learner.updates_owed += updates_per_step(args)
        losses: dict[str, Tensor] = {}
        while learner.updates_owed >= 1:
            if learner.updates == 0 and not agent.scaler.fitted:
                agent.scaler.fit(split(replay.sample(64).obs.flatten(0, 1), agent.scaler.frame_size)[0][:, -1])
            losses = agent.update(replay, learner.optimizer)
            learner.updates += 1
            learner.updates_owed -= 1
        if losses:  # read in one transfer
            learner.losses = dict(zip(losses, torch.stack(list(losses.values())).tolist(), strict=True))
            require_finite(**learner.losses)

    def passed(interval: int) -> bool:
        return interval > 0 and learner.step // interval > before // interval

    if passed(args.log_every) and learner.losses:
        run.log(learner.losses | {"charts/updates": learner.updates})
    if passed(args.keep_every):
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = passed(args.eval_every) or learner.step >= args.total_timesteps


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    device = set_up_torch(args)
    with ExitStack() as stack:
        eval_env = None if args.env_id == NO_ENV else stack.enter_context(make_env(args))
        # Offline, the environment only tells its spaces.
        learner = make_learner(args, eval_env if args.data_dir else stack.enter_context(make_env(args)), device)
        with Run(args, learner).open() as run:
            if eval_env:
                record_environment(eval_env, run, learner.replay.newest)
            while not learner.finished:
                if learner.eval_due:
                    record_evaluation(learner, eval_env, run)
                else:
                    train_step(learner, run)
                run.safe_point()
    print(f"{describe(learner.step, learner.score)}, files in {run.dir}")
    return learner.score


def evaluate(
    agent: Agent, env: gym.Env, run_dir: Path, name: str, each_step: Callable[[], None] = lambda: None
) -> dict[str, float]:
    """Run the policy's likeliest action on fixed seeds, with a random stream of its own for the latent states."""
    args, episodes = agent.args, []
    with own_random_numbers(args):
        for number in range(args.num_eval_episodes):
            episodes.append(episode := Episode(env, (args.seed, EVAL_STREAM, number)))
            generator = torch.Generator(agent.device).manual_seed(episode.seed)
            while not episode.done:
                episode.step(agent.act(episode, generator))
                each_step()
            if args.save_episodes in ("eval", "all") and not args.eval_only:
                episode.save(run_dir / "episodes" / "eval" / f"{name}-{number}.npz", args)
        returns = [sum(episode.rewards) for episode in episodes]
        if args.capture_video:
            film(agent, episodes[np.argmax(returns)], episodes[np.argmin(returns)], run_dir / "videos", name, each_step)
    return summarise(returns, [episode.succeeded for episode in episodes])


def evaluation_seed(args: Args, number: int) -> int:
    return episode_seed(args.seed, EVAL_STREAM, number)


def film(
    agent: Agent, best: "Episode", worst: "Episode", folder: Path, name: str, each_step: Callable[[], None]
) -> None:
    """Play two episodes again, since drawing them all would take far longer, and predict the best one's start."""
    args, env = agent.args, best.env
    step_seconds = getattr(env.unwrapped, "dt", None) or 1 / env.metadata.get("render_fps", 30)
    for rank, episode in dict(best=best, worst=worst).items():
        env.reset(seed=episode.seed)
        frames: list[Any] = []
        for action in episode.actions[1:]:
            env.step(action.numpy())
            frames.append(env.render())
            each_step()
        save_video(folder / f"{name}-{rank}.mp4", frames, 1 / (step_seconds * args.action_repeat), each_step)
    obs = torch.stack([best.stack(frame_stack(args), row) for row in range(min(len(best.frames), OPEN_LOOP_STEPS))])
    frames = agent.open_loop(obs, torch.stack(best.actions[: len(obs)]))
    save_video(folder / f"{name}-open-loop.mp4", frames, 10, each_step)


def show_reconstructions(agent: Agent, replay: SequenceReplay, run: "Run") -> None:
    """It picks its own windows, because `replay.sample` would use up the new ones."""
    if agent.scaler.pixels and (last := replay.num_rows - replay.length) >= replay.first_usable:
        with own_random_numbers(agent.args):
            starts = torch.randint(replay.first_usable, last + 1, (8,), device=replay.device)
            seen, drawn = agent.reconstruct(replay.deliver(replay.windows(starts)))
        run.show("agent/augmented_observations", seen.permute(0, 3, 1, 2))
        run.show("agent/reconstructions", drawn.permute(0, 3, 1, 2))


def record_evaluation(learner: Learner, env: gym.Env | None, run: "Run") -> None:
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        if env:
            learner.score = evaluate(learner.agent, env, run.dir, str(learner.step), run.safe_point)
        elif learner.args.capture_video:
            window = learner.replay.windows(torch.zeros(1, dtype=torch.int64, device=learner.replay.device))
            with own_random_numbers(learner.args):
                frames = learner.agent.open_loop(window.obs[:, 0], window.action[:, 0])
            save_video(run.dir / "videos" / f"{learner.step}-open-loop.mp4", frames, 10, run.safe_point)
        show_reconstructions(learner.agent, learner.replay, run)
    learner.eval_due = False
    run.log(learner.score)
    tqdm.write(describe(learner.step, learner.score))
    if learner.score.get("eval/episodic_return", -math.inf) > learner.best_return:
        learner.best_return = learner.score["eval/episodic_return"]
        run.keep_weights("best.pt")
    check_added_networks(learner)


# ---- Environment ----

VIDEO_SIZE = 256
FALLBACK_TIME_LIMIT = 1000
NO_ENV = "none"
MAX_COMBINATIONS = 4096
ENV_OPTIONS = ("env_kwargs", "max_episode_steps")  # they hold only for the id that they came with
EPISODE_SETTINGS = ("env_id", "action_repeat", "image_size", "render_size", "cheap_render", "sensors", "obs_keys")


def make_env(args: Args) -> gym.Env:
    return wrapped(user_env(args), args)


def user_env(args: Args) -> gym.Env:
    """As a trained policy expects it: with its own observations and actions, and rendering what the agent sees."""
    env = open_env(args, args.render_size * (args.encoder_type == "pixel"), args.cheap_render)
    keep_sensor_order(layer_of(env, Checked))  # whose spaces a run records
    return env


def wrapped(env: gym.Env, args: Args) -> gym.Env:
    """A trained policy applies the observation and action wrappers that are listed here."""
    env, actions = ActionRepeat(env, args.action_repeat), env.action_space
    env = OneHotActions(env, actions) if isinstance(actions, Choices) else UnitActions(env)
    return Senses(env, observed_keys(env.observation_space, args), args.image_size * (args.encoder_type == "pixel"))


def keep_sensor_order(env: gym.Env) -> None:
    """dm_control's sensors keep their own order, as in ExORL's data. Gymnasium sorts them."""
    if isinstance(space := env.observation_space, gym.spaces.Dict) and hasattr(env.unwrapped, "observation_spec"):
        keys = dict.fromkeys([*env.unwrapped.observation_spec(), *space.spaces])
        env.observation_space = gym.spaces.Dict([(key, space[key]) for key in keys if key in space.spaces])


def observed_keys(space: gym.Space, args: Args) -> str:
    """--obs-keys, followed by --sensors. From pixels, old runs ignored the latter."""
    pixels, sensors, parts = args.encoder_type == "pixel", listed(args.sensors), parts_of(space)
    if not sensors or (pixels and args.obs_keys == OLD_KEYS):
        return args.obs_keys
    for sensor in sensors:
        if not any(f"{name}.".startswith(f"{sensor}.") for name in parts):
            raise UserError(f"the environment has no sensor {sensor!r}: give --sensors some of {', '.join(parts)}")
    keys = [] if args.obs_keys == OLD_KEYS else listed(args.obs_keys)
    if pixels and not keys:
        keys = [name for name, (_, part) in parts.items() if is_image(part)] or [RENDER]
    return ",".join(keys + sensors)


Choices = gym.spaces.Discrete | gym.spaces.MultiDiscrete | gym.spaces.MultiBinary


class OneHotActions(gym.ActionWrapper):
    """Has one choice for each combination of the environment's own."""

    def __init__(self, env: gym.Env, choices: Choices) -> None:
        super().__init__(env)
        self.choices, self.start = choices, getattr(choices, "start", 0)
        if isinstance(choices, gym.spaces.MultiBinary):
            self.counts = [2] * math.prod(choices.shape)
        else:
            self.counts = np.ravel(choices.n if isinstance(choices, gym.spaces.Discrete) else choices.nvec).tolist()
        if (total := math.prod(self.counts)) > MAX_COMBINATIONS and len(self.counts) > 1:
            raise UserError(
                f"{choices} has {total:,} combinations, and each would be one choice: "
                f"offer at most {MAX_COMBINATIONS:,}, or take a Box of floats and round it"
            )
        self.action_space = gym.spaces.MultiBinary(total)

    def action(self, action: np.ndarray) -> Any:
        chosen = self.start + np.reshape(np.unravel_index(action.argmax(), self.counts), self.choices.shape or ())
        return chosen.astype(self.choices.dtype) if chosen.ndim else int(chosen)


def shapes_of(env: gym.Env) -> Shapes:
    observations, actions = env.observation_space, env.action_space
    assert observations.shape and actions.shape
    return Shapes(observations.shape, actions.shape[0], isinstance(actions, gym.spaces.MultiBinary))


class Episode:
    """One episode in progress. Its seed and its actions are enough to rebuild all but the agent's latent state."""

    NOT_SAVED = ("env", "frames")

    def __init__(self, env: gym.Env, seed: tuple[int, ...]) -> None:
        self.seed = episode_seed(*seed)
        self.env, self.frames = env, [torch.tensor(env.reset(seed=self.seed)[0])]
        self.actions, self.rewards = [torch.zeros(shapes_of(env).action_dim)], [0.0]  # that led to each frame
        self.latent: Tensor | None = None
        self.length, self.terminated, self.done = 0, False, False
        self.succeeded: bool | None = None

    def step(self, action: Tensor) -> int:
        """Returns the environment steps taken."""
        obs, reward, self.terminated, truncated, info = self.env.step(action.numpy())
        self.frames.append(torch.tensor(obs))
        self.actions.append(action)
        self.rewards.append(float(reward))
        self.length += info["env_steps"]
        self.done, self.succeeded = self.terminated or truncated, info.get("succeeded")
        return info["env_steps"]

    def stack(self, size: int, row: int = -1) -> Tensor:
        """The frames up to a row, [K, ...]."""
        return torch.stack([self.frames[max(0, row % len(self.frames) - back)] for back in reversed(range(size))])

    def save(self, path: Path, args: Args) -> None:
        row = torch.arange(len(self.frames))
        columns = torch.stack(self.frames), torch.stack(self.actions), torch.tensor(self.rewards)
        rows = Rows(*columns, is_first=row == 0, is_terminal=(row == row[-1]) & self.terminated)
        write_episode(path, rows, {name: getattr(args, name) for name in EPISODE_SETTINGS + ENV_OPTIONS})


# ---- Shared text: actions ----
WHO_TAKES_WHAT = "rad_sac.py takes continuous ones, c51_bsuite.py discrete ones, and dreamer.py either"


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
        return obs, sum(rewards), bool(terminated), bool(truncated), info | {"env_steps": len(rewards)}


class UnitActions(gym.ActionWrapper):
    """Maps flat actions in [-1, 1] onto the bounds. An unbounded side lies 2 from the other, or at -1 and 1."""

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        box = env.action_space
        if not isinstance(box, gym.spaces.Box) or box.dtype.kind != "f":
            raise UserError(f"this script cannot take {box} as actions. {WHO_TAKES_WHAT}")
        has_low, has_high = box.low > -1e9, box.high < 1e9  # dm_control writes "unbounded" as 1e10
        self.low = np.where(has_low, box.low, np.where(has_high, box.high - 2, -1))
        self.high = np.where(has_high, box.high, self.low + 2)
        self.action_space = gym.spaces.Box(-1, 1, (box.low.size,), np.float32)

    def action(self, action: np.ndarray) -> np.ndarray:
        scaled = self.low + (action.reshape(self.low.shape) + 1) / 2 * (self.high - self.low)
        return scaled.clip(self.low, self.high).astype(self.low.dtype)


# ---- End of shared text ----
# ---- Shared text: observations ----
RENDER = "render"
OLD_KEYS = "rgb-or-render"  # marks a run from before --obs-keys, which goes on seeing what it saw


def parts_of(space: gym.Space, path: tuple[Any, ...] = ()) -> dict[str, tuple[tuple[Any, ...], gym.Space]]:
    """The parts of an observation by name, each with the keys that lead to it."""
    if not isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        return {".".join(map(str, path)) or "observation": (path, space)}
    inner = space.spaces.items() if isinstance(space, gym.spaces.Dict) else enumerate(space.spaces)
    return {name: part for key, each in inner for name, part in parts_of(each, (*path, key)).items()}


def is_image(space: gym.Space) -> bool:
    """Bytes, or floats from 0 to 1, in a grid of at least 8 x 8 with one, three or four channels, or none."""
    if not isinstance(space, gym.spaces.Box) or len(space.shape) not in (2, 3):
        return False
    sides = space.shape if len(space.shape) == 2 else space.shape[:2] if space.shape[2] in (1, 3, 4) else ()
    sides = sides or (space.shape[1:] if space.shape[0] in (1, 3, 4) else (0,))
    full = 1 if space.dtype.kind == "f" else 255
    return min(sides) >= 8 and bool((space.low == 0).all() and (space.high == full).all())


def rgb_frame(image: Any, name: str) -> np.ndarray:
    """Any image as uint8 RGB, [H, W, 3]."""
    frame = np.atleast_3d(image)
    frame = frame if frame.shape[-1] in (1, 3, 4) else np.moveaxis(frame, 0, -1)
    if np.ndim(image) not in (2, 3) or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "uif":
        raise UserError(f"{name} is not an image, but a {type(image).__name__} of shape {np.shape(image)}: make it one")
    if frame.dtype != np.uint8:
        frame = np.rint(frame * 255.0) if frame.dtype.kind == "f" else frame
        if not 0 <= frame.min() <= frame.max() <= 255:
            raise UserError(f"{name} runs from {np.min(image)} to {np.max(image)}: give bytes, or floats from 0 to 1")
    if frame.shape[2] == 4 and frame[..., 3].min() != frame[..., 3].max():
        raise UserError(
            f"{name} has a fourth channel that varies: give depth its own key and stack no frames, or see it as state"
        )
    return np.ascontiguousarray(np.broadcast_to(frame[..., :3], (*frame.shape[:2], 3)), np.uint8)


def rescaled(frame: np.ndarray, size: int) -> np.ndarray:
    """From [H, W, 3] to [size, size, 3]."""
    if frame.shape[:2] == (size, size):
        return frame
    image = torch.from_numpy(np.array(frame)).permute(2, 0, 1)[None]
    return F.interpolate(image, size, mode="bilinear", antialias=True)[0].permute(1, 2, 0).numpy()


def chosen_sources(space: gym.Space, keys: str, pixels: bool) -> list[str]:
    """The names of what the agent sees: parts of the observation, and perhaps the rendered frame."""
    kinds = gym.spaces.Text if keys == OLD_KEYS else ()  # of the parts that have no shape, such as a mission
    parts = {
        name: part for name, (_, part) in parts_of(space).items() if part.shape is not None or isinstance(part, kinds)
    }
    is_rgb = space.dtype == np.uint8 and (space.shape or ())[2:] == (3,)  # which is an image however small
    images = [name for name in parts if is_rgb or is_image(parts[name])]
    if keys == OLD_KEYS:
        return [*parts] if is_rgb or not pixels else [RENDER]
    chosen, offered = [], [*parts, RENDER] if pixels else [*parts]
    for key in keys.replace(",", " ").split():
        if not (found := [name for name in offered if f"{name}.".startswith(f"{key}.")]):
            raise UserError(f"nothing called {key!r} can be observed: give --obs-keys some of {', '.join(offered)}")
        chosen += found
    for name, part in parts.items() if pixels and not chosen else ():
        if name not in images and part.dtype != np.int8 and sum(n >= 8 for n in part.shape or ()) >= 2:
            fix = "declare bytes, or floats from 0 to 1, with 1, 3 or 4 channels; or name what to see with --obs-keys"
            raise UserError(f"{name}, of shape {part.shape}, may or may not be an image: {fix}")
    chosen = chosen or ([*parts] if images or not pixels else [RENDER])
    if not chosen or (pixels and not {*images, RENDER} & {*chosen}):
        raise UserError(f"there is no {'image' if pixels else 'number'} to see: change --obs-keys or --encoder-type")
    return [*dict.fromkeys(chosen)]


class Senses(gym.ObservationWrapper):
    """Observes one array: from state (a size of 0) a float32 vector, and from pixels a uint8 frame, [3, size, size].

    Several cameras stand side by side in the frame. With numbers beside them, it is the bytes of both: see `split`.
    """

    def __init__(self, env: gym.Env, keys: str, size: int) -> None:
        super().__init__(env)
        self.size, self.parts = size, parts_of(env.observation_space)
        names = chosen_sources(env.observation_space, keys, pixels=size > 0)
        numbers = [name for name in names if name in self.parts and not is_image(self.parts[name][1])]
        self.vectors = names if not size else numbers if len(names) > 1 else []
        self.images = [name for name in names if name not in self.vectors]
        length = sum(gym.spaces.flatdim(self.parts[name][1]) for name in self.vectors)
        pixels = gym.spaces.Box(0, 255, (3 * size * size + 4 * length,) if length else (3, size, size), np.uint8)
        self.observation_space = pixels if size else gym.spaces.Box(-np.inf, np.inf, (length,))

    def observation(self, observation: Any) -> np.ndarray:
        flat: Any = [gym.spaces.flatten(self.parts[name][1], self.read(name, observation)) for name in self.vectors]
        vector = np.concatenate([*flat, ()], dtype=np.float32)
        if not self.size:
            return vector
        frames = [rescaled(rgb_frame(self.read(name, observation), name), self.size) for name in self.images]
        frame = rescaled(np.hstack(frames), self.size).transpose(2, 0, 1)
        return np.concatenate([frame.ravel(), vector.view(np.uint8)]) if self.vectors else frame.copy()

    def read(self, name: str, observation: Any) -> Any:
        if name not in self.parts:
            return self.env.render()
        path, space = self.parts[name]
        try:
            value = np.asarray(reduce(getitem, path, observation))
        except (LookupError, TypeError, ValueError):
            raise UserError(f"the observation has no array {name}: make it match its observation_space") from None
        if name in self.vectors and value.size != math.prod(space.shape or ()):
            raise UserError(f"{name} has the shape {value.shape}, but its space says {space.shape}: make them agree")
        if value.dtype.kind == "f" and not np.isfinite(value).all():
            step = getattr(layer_of(self, Checked), "episode_steps", "?")
            raise UserError(
                f"the observation ({name}) is not finite at step {step} of an episode: mend the environment"
            )
        return value.item() if value.dtype.kind == "U" else value

    def render(self) -> Any:
        """For videos, so not through the agent's small camera."""
        return rgb_frame((layer_of(self, Checked) or self.env).render(), RENDER)


def split(obs: Tensor, size: int) -> tuple[Tensor, Tensor | None]:
    """What `Senses` packed, [B, K, bytes], as frames, [B, K, 3, size, size], and vectors, [B, K, D]. Else as it is."""
    if not size or obs.ndim != 3:
        return obs, None
    frames, vectors = obs.tensor_split([3 * size * size], dim=2)
    return frames.unflatten(2, (3, size, size)), vectors.clone(memory_format=torch.contiguous_format).view(
        torch.float32
    )


# ---- End of shared text ----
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
# ---- Shared text: opening an environment ----
import traceback

REGISTRARS = dict(dm_control="shimmy", ALE="ale_py", MiniGrid="minigrid", BabyAI="minigrid", NoFrameskip="ale_py")
OLD_API = "the environment has the old Gym API: port it, or wrap it in shimmy's GymV21CompatibilityV0"
NOT_EXACT = "note: the environment did not repeat its episode from its seed, so this resume is not exact: starting anew"


def dm_domain(env_id: str) -> str:
    """Empty for ids outside dm_control's."""
    namespace, _, name = env_id.rpartition(":")[2].partition("/")
    return name.split("-")[0] if namespace == "dm_control" else ""


def uses_mujoco(env_id: str) -> bool:
    return bool(dm_domain(env_id)) or (env_id in gym.registry and "mujoco" in str(gym.spec(env_id).entry_point))


def episode_seed(*seed: int) -> int:
    """From the run's seed, the stream (0 for training, 1 for evaluation) and the episode's number."""
    return int(np.random.SeedSequence(seed).generate_state(1)[0])


class Checked(gym.Wrapper):
    """Gives episodes a limit, rewards as finite floats, and `succeeded` in the info if success is reported."""

    def __init__(self, env: gym.Env) -> None:
        ends_itself = any(hasattr(env.unwrapped, name) for name in ("ale", "gen_obs_grid"))  # Atari, MiniGrid
        self.adds_limit = not (ends_itself or (env.spec and env.spec.max_episode_steps))
        super().__init__(gym.wrappers.TimeLimit(env, FALLBACK_TIME_LIMIT) if self.adds_limit else env)
        self.episode_steps, self.success = 0, dict[str, bool]()

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        self.episode_steps, self.success = 0, {}
        match self.call(self.env.reset, **options):
            case tuple((obs, dict() as info)):
                return obs, info
        raise UserError(f"reset does not return an observation and a dict, so {OLD_API}")

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.episode_steps += 1
        if len(result := self.call(self.env.step, action)) != 5:
            raise UserError(OLD_API)
        obs, reward, terminated, truncated, info = result
        if reward is None or np.size(reward) != 1 or not math.isfinite(reward := float(np.asarray(reward).item())):
            raise UserError(
                f"the reward is {reward} at step {self.episode_steps} of an episode: give one finite number"
            )
        for key in info.keys() & {"success", "is_success"}:
            self.success = dict(succeeded=bool(np.any(info[key])) or self.success.get("succeeded", False))
        return obs, reward, bool(terminated), bool(truncated), info | self.success

    def render(self) -> Any:
        return self.call(self.env.render)

    def call(self, method: Callable[..., Any], *values: Any, **options: Any) -> Any:
        try:
            return method(*values, **options)
        except OSError as error:  # which would pass for a fault of the run directory, and lose its traceback
            raise RuntimeError("the environment failed") from error
        except (TypeError, ValueError) as error:  # Gymnasium's own wrappers meet the old API first
            if raised_by_libraries(error) and re.search("expected 5, got 4|argument '(seed|options)'", str(error)):
                raise UserError(f"{error}, so {OLD_API}") from None
            raise


class SmallCamera(gym.Wrapper):
    """Renders dm_control with one camera, since `physics.render` takes longer to build its own than to draw."""

    def __init__(self, env: gym.Env, size: int, camera_id: int | str, cheap: bool) -> None:
        super().__init__(env)
        self.size, self.camera_id, self.camera = size, camera_id, None
        self.render_flags = dict(shadow=False, reflection=False, skybox=False) if cheap else {}
        visual = env.get_wrapper_attr("physics").model.vis
        visual.global_.offwidth = visual.global_.offheight = max(size, VIDEO_SIZE)
        if cheap:
            visual.quality.numslices, visual.quality.numstacks, visual.quality.numquads = 8, 4, 1

    def reset(self, **options: Any) -> tuple[Any, dict[str, Any]]:
        from dm_control.mujoco import Camera

        result = self.env.reset(**options)  # which may rebuild the physics
        self.camera = Camera(self.env.get_wrapper_attr("physics"), self.size, self.size, self.camera_id)
        return result

    def render(self) -> Any:
        assert self.camera is not None
        return self.camera.render(render_flag_overrides=self.render_flags).copy()


def raised_by_libraries(error: BaseException | None) -> bool:
    """Whether none of a user's own code lies on the way to this error."""
    libraries = {__name__, "common", "importlib", "gymnasium", "shimmy", "dm_control", "ale_py", "minigrid", "minatar"}
    frames = traceback.walk_tb(error.__traceback__) if error else ()
    is_ours = all(frame.f_globals.get("__name__", "").split(".")[0] in libraries for frame, _ in frames)
    return is_ours and (error is None or raised_by_libraries(error.__cause__))


def open_env(args: Args, camera_size: int, cheap: bool) -> gym.Env:
    """The environment as it was written, checked and with a time limit. A `camera_size` of 0 means from state."""
    try:
        env = registered_env(args)
        sources = chosen_sources(env.observation_space, args.obs_keys, pixels=camera_size > 0)
        sees_render = bool(sources - parts_of(env.observation_space).keys())
        if (renders := sees_render or args.capture_video) and env.render_mode != "rgb_array":
            env.close()
            if "rgb_array" not in env.metadata.get("render_modes", ()):
                raise UserError(f"{args.env_id} draws no frames: use --encoder-type state, without --capture-video")
            env = registered_env(args, render_mode="rgb_array")
        env = Checked(env)
        env = with_camera(env, dm_domain(args.env_id), camera_size * sees_render, cheap) if renders else env
        env.reset(seed=0)  # most faults show in a first step, so take one before a run begins
        if renders:
            rgb_frame(env.render(), RENDER)
        env.step(idle_action(env.action_space))
    except OSError as error:
        raise RuntimeError("the environment failed") from error
    except (gym.error.Error, ImportError, TypeError, ValueError) as error:
        if isinstance(error, gym.error.Error) or raised_by_libraries(error):
            raise UserError(f"cannot make {args.env_id}: {error}") from error
        raise
    return env


def idle_action(space: gym.Space) -> Any:
    if isinstance(space, gym.spaces.Box):
        return np.zeros_like(space.low).clip(space.low, space.high)
    return copy.copy(space.start) if hasattr(space, "start") else space.sample()


def registered_env(args: Args, **options: Any) -> gym.Env:
    """`gym.make`, once the id's package is imported. MuJoCo takes its renderer on import, so that is chosen first."""
    try:
        options = json.loads(args.env_kwargs) | options
    except (ValueError, TypeError):
        raise UserError(f"""--env-kwargs takes JSON, as in '{{"size": 5}}', and not {args.env_kwargs}""") from None
    (module, _, name), domain = args.env_id.rpartition(":"), dm_domain(args.env_id)
    is_gymnasiums = name in gym.registry and str(gym.spec(name).entry_point).startswith("gymnasium.envs.")
    renderer = choose_renderer(required=False) if uses_mujoco(name) or not is_gymnasiums else None
    if module and "" not in sys.path:
        sys.path.append("")  # the current folder, which Python searches only under `python -m`
    if module := module or next((package for word, package in REGISTRARS.items() if word in name), ""):
        if not importlib.util.find_spec(module.split(".")[0]):
            raise UserError(f"{args.env_id} needs the module {module}: install it, or run from its folder")
        importlib.import_module(module)
    if domain:
        if name not in gym.registry:
            tasks = [env_id for env_id in gym.registry if dm_domain(env_id) == domain]
            raise UserError(f"unknown task {name}: try {', '.join(tasks or get_close_matches(name, gym.registry))}")
        if renderer is None:  # or its escape task opens a GL context at every reset
            importlib.import_module("dm_control.suite.quadruped").Physics.contexts = None
        options = (dict(random=args.seed) if domain == "lqr" else {}) | options  # it draws its model when it is built
        for key in [key for key in options if not key.endswith(("_kwargs", "render_mode", "visualize_reward"))]:
            options.setdefault("render_kwargs" if key == "camera_id" else "task_kwargs", {})[key] = options.pop(key)
    return gym.make(name, args.max_episode_steps or None, disable_env_checker=True, **options)


def with_camera(env: gym.Env, domain: str, size: int, cheap: bool) -> gym.Env:
    """dm_control gets its usual camera, and a quick one for the agent, unless a user has changed what it renders."""
    _, *wrappers, base = layers(env)  # inside `Checked`
    if hasattr(base, "physics") or hasattr(base, "mujoco_renderer"):
        choose_renderer(required=True)
    is_plain = all(type(each).render in (gym.Wrapper.render, gym.wrappers.OrderEnforcing.render) for each in wrappers)
    if not (is_plain and type(base).render.__module__ == "shimmy.dm_control_compatibility"):
        return env
    if base.render_kwargs.keys() - {"camera_id"}:
        return env
    usual = 2 if domain == "quadruped" else min(0, base.physics.model.ncam - 1)  # its first looks on from far away
    base.render_kwargs = dict(height=VIDEO_SIZE, width=VIDEO_SIZE, camera_id=usual) | base.render_kwargs
    return SmallCamera(env, size, base.render_kwargs["camera_id"], cheap) if size else env


def layers(env: Any) -> list[Any]:
    """Its wrappers from the outside in, and then the environment itself."""
    return [env, *layers(env.env)] if isinstance(env, gym.Wrapper) else [env]


def layer_of(env: gym.Env, kind: type) -> Any:
    return next((layer for layer in layers(env) if isinstance(layer, kind)), None)


def announce_senses(env: gym.Env) -> None:
    senses, checked = layer_of(env, Senses), layer_of(env, Checked)
    for name in senses.images + senses.vectors:
        space = " ".join(str(senses.parts[name][1]).split())[:80] if name in senses.parts else "the rendered frame"
        print(
            f"sees {name}: {space}, as " + (f"{senses.size} pixels, 0 to 255" if name in senses.images else "numbers")
        )
        if not senses.size and is_image(senses.parts[name][1]):
            print(f"note: {name} looks like an image: to see it as one, use --encoder-type pixel")
    if unseen := [name for name in senses.parts if name not in senses.images + senses.vectors]:
        print(f"does not see {', '.join(unseen)}")
    if checked.adds_limit and getattr(env.unwrapped, "_step_limit", math.inf) > FALLBACK_TIME_LIMIT:  # dm_control's own
        print(f"episodes are cut at {FALLBACK_TIME_LIMIT:,} steps, as the id has no limit: see --max-episode-steps")


def summarise(returns: list[float], successes: list[bool | None]) -> dict[str, float]:
    summaries: dict[str, Any] = {"": np.mean, "_std": np.std, "_max": np.max}
    score = {f"eval/episodic_return{suffix}": float(summary(returns)) for suffix, summary in summaries.items()}
    return score | ({"eval/success_rate": successes.count(True) / len(successes)} if {*successes} - {None} else {})


# ---- End of shared text ----
# ---- Shared text: trained policies ----


def described(space: Any) -> Any:
    """A space as JSON: its class and its constructor's arguments. None for a kind that no agent observes."""
    match space:
        case gym.spaces.Dict():
            return ["Dict", [[key, described(part)] for key, part in space.spaces.items()]]
        case gym.spaces.Tuple():
            return ["Tuple", [described(part) for part in space.spaces]]
        case gym.spaces.Box():
            low, high = (
                side.tolist() if len(np.unique(side)) != 1 else side.flat[0].item() for side in (space.low, space.high)
            )
            return ["Box", low, high, list(space.shape), space.dtype.name]
        case gym.spaces.Discrete():
            return ["Discrete", int(space.n), int(space.start)]
        case gym.spaces.MultiDiscrete():
            return ["MultiDiscrete", space.nvec.tolist(), space.start.tolist()]
        case gym.spaces.MultiBinary():
            return ["MultiBinary", list(space.shape)]
    return None


def rebuilt(description: Any) -> gym.Space:
    match description:
        case ["Dict", parts]:
            return gym.spaces.Dict([(key, rebuilt(part)) for key, part in parts])
        case ["Tuple", parts]:
            return gym.spaces.Tuple(map(rebuilt, parts))
        case ["Box", low, high, shape, dtype]:
            return gym.spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype)
        case ["Discrete" | "MultiDiscrete" as kind, count, start]:
            return getattr(gym.spaces, kind)(count, start=start)
        case ["MultiBinary", shape]:
            return gym.spaces.MultiBinary(shape)
    return gym.spaces.Text(1)


def spaces_of(env: gym.Env, run_dir: Path) -> bytes:
    """The content of spaces.json. Those of the run, if it has recorded any, must be the same."""
    own = layer_of(env, Checked)
    spaces = dict(observation=described(own.observation_space), action=described(own.action_space))
    recorded = json.loads(path.read_bytes()) if (path := run_dir / "spaces.json").exists() else spaces
    for name in (name for name in spaces if spaces[name] != recorded[name]):
        raise UserError(f"the environment has another {name} space than {path}: match it, or start a new run")
    return json.dumps(spaces).encode()


def record_environment(env: gym.Env, run: Run, obs: Tensor) -> None:
    """What a trained policy needs to know of it, and a picture of the agent's first observation."""
    if not run.learner.finished:
        write_atomically(run.dir / "spaces.json", spaces_of(env, run.dir))
        if (size := layer_of(env, Senses).size) and not (run.dir / "observation.png").exists():
            write_picture(run.dir / "observation.png", split(obs[None, None], size)[0][0, 0].permute(1, 2, 0).numpy())


class StandIn(gym.Env):
    """Has the spaces of a run's environment, and renders the frame that a policy was handed."""

    def __init__(self, spaces: dict[str, Any]) -> None:
        self.observation_space, self.action_space = rebuilt(spaces["observation"]), rebuilt(spaces["action"])
        self.frame: Any = None

    def render(self) -> Any:
        if np.ndim(self.frame) < 2:
            raise UserError("this run saw rendered frames: call policy(env.render()), or policy(obs, env.render())")
        return self.frame


def trained_env(run_dir: Path, args: Args) -> gym.Env:
    """The run's wrappers, around a stand-in. Only a run from before spaces.json needs its environment."""
    if (path := run_dir / "spaces.json").exists():
        spaces = path.read_bytes()
    else:
        with user_env(args) as env:
            spaces = spaces_of(env, run_dir)
    return wrapped(StandIn(json.loads(spaces)), args)


class Policy:
    """Plays a user's own environment: call `reset` when an episode starts, and the policy once for each step.

    `network` is the torch module that decides, and `inputs` its latest arguments: all that exporting needs.
    """

    def __init__(self, network: nn.Module, env: gym.Env, args: Args, stack: int) -> None:
        self.network: Any = network.eval().requires_grad_(False)
        self.layers, self.args, self.stack = layers(env), args, stack
        self.frame_size = layer_of(env, Senses).size
        self.reset()
        self.decide(torch.tensor(np.zeros(env.observation_space.shape or (), env.observation_space.dtype)))
        self.reset()

    def reset(self, seed: int | None = None) -> None:
        """The seed matters only to a policy that draws random numbers."""
        self.steps, self.frames = 0, list[Tensor]()
        self.action: Any = None

    def __call__(self, observation: Any, frame: Any = None) -> Any:
        if self.steps % self.args.action_repeat == 0:
            is_no_frame = getattr(observation, "shape", None) == self.layers[-1].observation_space.shape
            self.layers[-1].frame = observation if frame is None and not is_no_frame else frame
            for layer in reversed(self.layers):
                observation = (
                    layer.observation(observation) if isinstance(layer, gym.ObservationWrapper) else observation
                )
            self.action = self.decide(torch.tensor(observation))
            for layer in self.layers:
                self.action = layer.action(self.action) if isinstance(layer, gym.ActionWrapper) else self.action
        self.steps += 1
        return copy.copy(self.action)

    def decide(self, obs: Tensor) -> np.ndarray:
        self.frames = [*self.frames[1:], obs] if self.frames else [obs] * self.stack
        with torch.no_grad():
            return self.infer(
                *(part for part in split(torch.stack(self.frames)[None], self.frame_size) if part is not None)
            )

    def infer(self, *inputs: Tensor) -> np.ndarray:
        """From a stack of observations, [1, K, ...], and any vectors beside the frames, to one action."""
        self.inputs = inputs
        return np.asarray(self.network(*inputs))[0]


# ---- End of shared text ----
# ---- Shared text: starting from another run ----


def settings_beside(source: str) -> dict[str, Any]:
    """Those of the run that --init-from points into, which may be a copy's. Empty for a lone file of weights."""
    for folder in [Path(source), *Path(source).parents][:3]:  # as far up as from snapshots/STEP.pt
        if (folder / "args.json").exists():
            settings, added = read_settings(folder)
            settings |= added
            if settings.get("obs_keys") == "rgb-or-render":  # a new run must not take render() for a camera
                ignored = dict(sensors="") if settings.get("encoder_type") == "pixel" else {}  # as that run did
                settings |= dict(obs_keys="", **ignored)
            return {name: settings[name] for name in vars(Args())}
    return {}


def adopt_weights(agent: nn.Module, saved: dict[str, Tensor], source: Path, reset: typing.Container[str] = ()) -> None:
    """For --init-from: take the weights that the agent also has, but for its `reset` attributes, and say which."""
    own = agent.state_dict()
    shared = [name for name in own if name in saved and name.split(".")[0] not in reset]
    for name in (name for name in shared if saved[name].shape != own[name].shape):
        raise UserError(f"{source} does not fit at {name}: match its sizes and spaces, or give that layer a new name")
    if not own.keys() & saved.keys():
        raise UserError(f"{source} has none of this agent's weights: give --init-from a run of this script or a copy")
    agent.load_state_dict(own | {name: saved[name] for name in shared})
    outcomes = {"loaded": set(shared), "left out": saved.keys() - own.keys(), "left new": own.keys() - shared}
    for outcome, names in outcomes.items():
        others = {name.split(".")[0] for name in (own | saved).keys() - names}  # a whole attribute is named once
        if shown := sorted({name if name.split(".")[0] in others else name.split(".")[0] for name in names}):
            print(f"--init-from {outcome}: {', '.join(shown)}")


def has_checkpoint(run_dir: str | None) -> bool:
    return bool(run_dir) and any(Path(run_dir or "", name).exists() for name in CHECKPOINTS)


# ---- End of shared text ----


# ---- This script's command line: a flag beats a stored run, then the data, the starting run and the preset ----

# fmt: off
PIXEL_ONLY = {"image_size", "render_size", "cheap_render", "frame_stack", "random_shift", "image_net", "conv_depth"}
WEIGHT_SETTINGS = {*SIZES["1M"], *EPISODE_SETTINGS, "latent_type", "encoder_type", "frame_stack", "gamma"}
WEIGHT_SETTINGS |= {*ENV_OPTIONS, "standardise"}
USUAL_TASKS = dict(
    acrobot="swingup", ball_in_cup="catch", cartpole="swingup", cheetah="run", dog="walk", finger="spin", fish="swim",
    hopper="hop", humanoid="walk", humanoid_CMU="walk", lqr="lqr_2_1", manipulator="bring_ball", pendulum="swingup",
    point_mass="easy", quadruped="walk", reacher="easy", stacker="stack_2", swimmer="swimmer6", walker="walk",
)
# fmt: on


@dataclass
class Flags(Args):
    __doc__ = Args.__doc__

    # Task
    domain_name: str | None = None  # a dm_control domain, instead of --env-id
    task_name: str | None = None  # its task; the default is the domain's usual one

    # Network
    size: Literal["1M", "12M", "25M", "50M", "200M"] | None = None  # one of the paper's sizes, instead of the preset's


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(domain_name="walker", seed=2)`."""
    flags, stored = typed_and_stored(flags)
    source = settings_beside(flags["init_from"]) if flags.get("init_from") and not stored else {}
    earlier_id = (stored or source).get("env_id", NO_ENV)
    name_the_task(flags, Args.env_id if earlier_id == NO_ENV else earlier_id)
    may_be_guessed = earlier_id == NO_ENV and stored.get("action_repeat") == 2 and "action_repeat" not in flags
    if flags.get("eval_only") and may_be_guessed and not dm_domain(flags.get("env_id", NO_ENV)):
        print("note: evaluating with --action-repeat 1, since the stored 2 may have been a guess for dm_control")
        stored["action_repeat"] = 1
    pixel_flags = flags.keys() & PIXEL_ONLY
    flags = SIZES.get(flags.pop("size", ""), {}) | flags
    args = checked(Args(**(stored or preset_defaults(flags, source)) | flags))
    if not stored and args.obs_keys == OLD_KEYS and "sensors" in flags:
        args.obs_keys = ""  # a new run must not inherit the ignoring of them
    if not (stored or source or args.data_dir or "encoder_type" in flags) and sees_images(args):
        args.encoder_type = "pixel"
    if args.encoder_type == "state" and pixel_flags:
        print(f"note: {', '.join(map(flag, sorted(pixel_flags)))}: no effect without --encoder-type pixel")
    if args.encoder_type == "pixel" and "standardise" in flags:
        print("note: --standardise: no effect without --encoder-type state")
    if args.learning_starts >= args.total_timesteps:
        print("note: the budget ends before --learning-starts, so nothing will be learned")
    return checked(args)


def sees_images(args: Args) -> bool:
    """Whether an image is among what the agent would observe. This opens the environment, unless it is dm_control's."""
    keys = listed(args.obs_keys)
    if RENDER in keys or dm_domain(args.env_id):
        return RENDER in keys
    with open_env(dataclasses.replace(args, obs_keys="", capture_video=False), camera_size=0, cheap=False) as env:
        space, names = env.observation_space, args.obs_keys or args.sensors
    parts: Any = [parts_of(space)[name][1] for name in chosen_sources(space, names, pixels=False)]
    return any(is_image(part) and sorted(part.shape)[-2] >= 16 for part in parts)  # a smaller grid is likely a board


def name_the_task(flags: dict[str, Any], earlier_id: str) -> None:
    """Turn --domain-name and --task-name into an --env-id. One alone keeps what it can of the earlier run's."""
    if not flags.keys() & {"domain_name", "task_name"}:
        return
    if "env_id" in flags:
        raise UserError("give either --env-id or --domain-name and --task-name")
    domain = flags.pop("domain_name", dm_domain(earlier_id))
    if domain not in USUAL_TASKS:
        raise UserError(f"no domain {domain or earlier_id}: for --domain-name, choose from {', '.join(USUAL_TASKS)}")
    usual_task = earlier_id.split("-")[1] if domain == dm_domain(earlier_id) else USUAL_TASKS[domain]
    flags["env_id"] = f"dm_control/{domain}-{flags.pop('task_name', usual_task)}-v0"


def preset_defaults(flags: dict[str, Any], stored: dict[str, Any]) -> dict[str, Any]:
    """For a new run. `stored` holds the settings of the run that --init-from names."""
    preset, env_id = flags.get("preset", Args.preset), flags.get("env_id", Args.env_id)
    repeat = ACTION_REPEATS.get(dm_domain(env_id), 4)
    defaults = vars(Args(action_repeat=repeat)) | PRESETS[preset] | ({} if dm_domain(env_id) else dict(action_repeat=1))
    inherited = {name: stored[name] for name in WEIGHT_SETTINGS & stored.keys() if stored[name] != NO_ENV}
    if flags.get("env_id", stored.get("env_id")) != stored.get("env_id"):
        inherited = {name: value for name, value in inherited.items() if name not in ENV_OPTIONS}
    if flags.get("data_dir"):
        with data_errors():
            data = Dataset(Path(flags["data_dir"]), max(0, flags.get("data_limit", 0)))
            defaults |= guess_settings(data, inherited | flags) | inherited | known_settings(data, flags.get("env_id"))
        defaults |= {name: inherited[name] for name in inherited.keys() & {"image_size"}}
    else:
        defaults |= inherited
    if preset == "fast":  # so that a budget costs the same on every task
        defaults["train_ratio"] = 16.0 * (defaults | flags)["action_repeat"]
    for name in sorted(name for name in inherited if inherited[name] != (defaults | flags)[name]):
        print(f"note: the weights of --init-from were learned with {flag(name)} {inherited[name]}")
    return defaults


def guess_settings(data: Dataset, flags: dict[str, Any]) -> dict[str, Any]:
    """Other tools render in full, and repeat dm_control's actions twice, but for ExORL."""
    pixels = flags.get("encoder_type", "pixel" if data.has_frames else "state") == "pixel"
    env_id, keys = flags.get("env_id", NO_ENV), data.obs_keys(pixels)
    # Remembered latent states could take more memory than the data.
    settings: dict[str, Any] = dict(
        env_id=NO_ENV, encoder_type="pixel" if pixels else "state", replay_context=False, cheap_render=False
    )
    if pixels:
        settings["render_size"] = data.obs_shape(keys, pixels)[0]
    elif env_id == NO_ENV and keys != ["observation"]:  # an environment that is named later must keep this order
        settings["sensors"] = ",".join(keys)
    if env_id == NO_ENV or dm_domain(env_id):
        settings["action_repeat"] = 1 if "physics" in data.first.headers else 2
    return settings


def known_settings(data: Dataset, typed_id: str | None = None) -> dict[str, Any]:
    """Those stored in our own files. Gymnasium imports a module that an id names, which a file must not cause."""
    old = dict(obs_keys=OLD_KEYS, env_kwargs="{}", max_episode_steps=0)

    def optional(file: EpisodeFile) -> dict[str, Any]:
        about = json.loads(file.array("about").item()) if file.about else {}
        return {name: about[name] for name in old if type(about.get(name)) is type(old[name])}

    settings, env_id = old | data.about if data.about else {}, data.about.get("env_id", "")
    if files := [file for file in data.files if optional(file)]:
        settings |= data.common("the settings", optional, files)
    if typed_id and typed_id.rpartition(":")[2] != env_id.rpartition(":")[2]:
        settings = {name: value for name, value in settings.items() if name not in ENV_OPTIONS}
    if env_id and (":" in env_id or not (env_id in gym.registry or any(word in env_id for word in REGISTRARS))):
        print(f"note: the data is from {settings.pop('env_id')}, which is used only if --env-id names it")
    return settings


@contextmanager
def data_errors() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise UserError(error) from error


def listed(names: str) -> list[str]:
    return names.replace(",", " ").split()


def modules_of(parts: str) -> set[str]:
    """The agent's attributes that a --reset or --freeze names."""
    names = listed(parts.replace("-", "_"))
    if unknown := set(names) - PARTS.keys():
        raise UserError(f"no part {min(unknown)!r} to reset or freeze: use {', '.join(PARTS)}")
    return {module for name in names for module in PARTS[name]}


def checked(args: Args) -> Args:
    check_bounds(args)
    convolves = args.encoder_type == "pixel" and args.image_net == "conv"
    frozen, reset = modules_of(args.freeze), modules_of(args.reset)
    problems = {
        f"--deter-dim must be a multiple of {BLOCKS}": args.deter_dim % BLOCKS,
        "--bins must be odd": args.bins % 2 == 0,
        "convolutions need an --image-size that is a multiple of 16": convolves and args.image_size % 16,
        "--conv-depth must be even": convolves and args.conv_depth % 2,
        "--reset and --freeze go with --init-from": (frozen or reset) and not args.init_from,
        "--freeze leaves nothing to learn: name fewer parts": frozen == modules_of(",".join(PARTS)),
        "--data-limit and --env-id none go with --data-dir": (args.data_limit or args.env_id == NO_ENV)
        and not args.data_dir,
        "--relabel-rewards needs --data-dir and a dm_control task": args.relabel_rewards
        and not (args.data_dir and dm_domain(args.env_id)),
        "saved episodes would join the data: keep the run outside --data-dir": args.data_dir
        and args.save_episodes != "none"
        and Path(args.run_dir or args.work_dir).resolve().is_relative_to(Path(args.data_dir).resolve()),
        "offline there are no training episodes: use --save-episodes eval": args.data_dir
        and args.save_episodes == "train",
    }
    for problem, found in problems.items():
        if found:
            raise UserError(problem)
    return args


# ---- Networks that a copy adds: each is trained by one optimiser, or the run says so ----


def holders(names: Iterable[str]) -> str:
    """The attributes of the agent that hold these weights."""
    return ", ".join(sorted({name.split(".")[0] for name in names}))


def taken_weights(agent: Agent, parts: Iterable[Any]) -> set[str]:
    """The names of the weights that belong to the optimisers among these parts.

    One that trains an added network together with some of PARTS, as a head with the encoder, takes only the former.
    """
    names, taken = {id(weight): name for name, weight in agent.named_parameters()}, set[str]()
    for optimizer in (part for part in parts if isinstance(part, torch.optim.Optimizer)):
        held = {names.get(id(weight), "") for group in optimizer.param_groups for weight in group["params"]}
        taken |= {name for name in held if name.split(".")[0] not in chain(*PARTS.values())} or held
    return taken - {""}


def gradients_of(loss: Tensor, weights: list[Tensor], agent: Agent) -> Sequence[Tensor]:
    gradients = torch.autograd.grad(loss, weights, allow_unused=True)
    if unused := {id(weight) for weight, gradient in zip(weights, gradients, strict=True) if gradient is None}:
        name = next(name for name, weight in agent.named_parameters() if id(weight) in unused)
        raise UserError(
            f"nothing trains {name}: use it in Agent.loss, give it an optimiser in Agent.__init__, "
            "or call requires_grad_(False) on it"
        )
    return gradients


def norms_of_other_weights(learner: Learner) -> dict[str, float]:
    """Of those that could learn, but not from `learner.optimizer`, as in a network that lies in a plain list."""
    trained = set(map(id, learner.optimizer.weights))
    return {
        f"{path.removeprefix('agent.')}.{name}".removeprefix("agent."): weight.detach().cpu().double().norm().item()
        for path, part in State(learner).parts.items()
        if isinstance(part, nn.Module)
        for name, weight in part.named_parameters()
        if weight.requires_grad and id(weight) not in trained
    }


def check_added_networks(learner: Learner) -> None:
    agent, norms = learner.agent, norms_of_other_weights(learner)
    taken = taken_weights(agent, (part for part in State(learner).parts.values() if part is not learner.optimizer))
    if twice := [name for name in taken - norms.keys() if agent.get_parameter(name).requires_grad]:
        raise UserError(f"two optimisers train {holders(twice)}: make its own an attribute in Agent.__init__")
    # Only a note, since an optimiser may be meant to start late.
    if learner.updates and (idle := [name for name in norms if norms[name] == learner.first_norms.get(name)]):
        tqdm.write(
            f"note: nothing has trained {holders(idle)} so far. Agent.loss trains no network that has its own "
            "optimiser, or that lies in a plain list instead of an nn.ModuleList"
        )


# ---- This script's runs: starting, evaluating, and reading those of earlier releases ----


def save_video(path: Path, frames: list[Any], fps: float, each_step: Callable[[], None]) -> None:
    try:
        write_video(path, frames, fps)
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise


def describe(step: int, score: dict[str, float]) -> str:
    if not score:
        return f"step {step}: not evaluated, for want of an --env-id"
    success = f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
    return (
        f"step {step}: return {score['eval/episodic_return']:.1f} +- {score['eval/episodic_return_std']:.1f}{success}"
    )


def make_agent(args: Args, shapes: Shapes, device: torch.device) -> Agent:
    agent = Agent(shapes, args, device)
    parameters = sum(parameter.numel() for parameter in agent.parameters() if parameter.requires_grad)
    repeat = args.action_repeat
    print(f"{args.env_id} from {args.encoder_type}, preset {args.preset}, seed {args.seed}, device {device}")
    print(f"{parameters:,} parameters, batch {args.batch_size} x {args.batch_length}, action repeat {repeat}")
    print(f"{updates_per_step(args) / repeat:.3g} updates per environment step")
    if uses_mujoco(args.env_id) and (args.encoder_type == "pixel" or args.capture_video):
        print(f"renderer: {choose_renderer(required=False)}")
    return agent


def copy_weights(agent: Agent, source: Path, reset: set[str]) -> None:
    """Take all but the reset modules from another run, which may be a copy's."""
    state, path = load_saved(source)
    adopt_weights(agent, state["agent"], path, reset)


def load_weights(agent: Agent, saved: dict[str, Tensor], source: Path, reset: set[str]) -> None:
    """Unlike `copy_weights`, this wants the very same networks, apart from the reset ones."""
    own = agent.state_dict()
    kept = {name: weight for name, weight in saved.items() if name.split(".")[0] not in reset}
    if misfits := [name for name in kept if name in own and kept[name].shape != own[name].shape]:
        raise UserError(f"{source} does not fit at {misfits[0]}: match its sizes and its environment's spaces")
    load_every_weight(agent, {name: own[name] for name in own if name.split(".")[0] in reset} | kept)


def make_replay(args: Args, agent: Agent, capacity: int, fix: str) -> SequenceReplay:
    dtype = torch.uint8 if agent.scaler.pixels else torch.float32
    options: dict[str, Any] = dict(length=args.batch_length, stack=frame_stack(args), device=agent.device)
    options |= dict(context_dim=agent.state_dim if args.replay_context else 0, replay_device=args.replay_device)
    try:
        replay = SequenceReplay(capacity, agent.shapes.obs, dtype, agent.shapes.action_dim, **options)
    except ValueError as error:
        raise UserError(f"{error}. {fix}") from error
    print(f"replay: {capacity:,} observations, {replay.nbytes / 1e9:.2f} GB when full")
    return replay


def task_rewards(env: gym.Env, repeat: int, file: EpisodeFile) -> Tensor:
    """What the task pays for an agent step into each of the file's states."""
    physics, task, rewards = env.get_wrapper_attr("physics"), env.get_wrapper_attr("task"), []
    if (states := file.floats("physics").numpy()).shape[1] != physics.get_state().size:
        raise UserError(f"{file.path} has the physics of another body: fix --env-id")
    for state in states:
        with physics.reset_context():
            physics.set_state(state)
        rewards.append(float(task.get_reward(physics)))
    return repeat * torch.tensor(rewards)


def changes_its_model(env: gym.Env) -> bool:
    """Whether a task draws more than its state at a reset, as reacher does with its target."""
    models = set()
    for seed in range(2):
        env.reset(seed=seed)
        models.add(env.get_wrapper_attr("physics").model.ptr.__getstate__())
    return len(models) > 1


def load_data(args: Args, env: gym.Env | None, device: torch.device) -> tuple[Agent, SequenceReplay, int]:
    """An agent that fits the stored episodes, a replay that holds them, and their checksum."""
    pixels, data = args.encoder_type == "pixel", Dataset(Path(args.data_dir or ""), args.data_limit)
    sensors = [] if pixels and args.obs_keys == OLD_KEYS else listed(args.sensors)
    if env and (senses := layer_of(env, Senses)):
        sensors = senses.vectors if isinstance(senses.env.observation_space, gym.spaces.Dict) else []
    keys, beside = data.obs_keys(pixels, sensors), sensors if pixels else []
    if missing := [key for key in beside if key not in data.first.headers]:
        raise UserError(f"{data.first.path} has no {missing[0]} beside its frames: change --sensors or --obs-keys")
    obs_shape, (action_dim, discrete), side = data.obs_shape(keys, pixels), data.action_space(), args.image_size
    pixel_shape = (3 * side * side + 4 * data.obs_shape(beside, pixels=False)[0],) if beside else (3, side, side)
    shapes = Shapes(pixel_shape if pixels else obs_shape, action_dim, discrete)
    if env and data.numbered_actions:  # the data need not use the last ones
        shapes = shapes._replace(action_dim=max(action_dim, shapes_of(env).action_dim))
    if env and shapes != shapes_of(env):
        raise UserError(
            f"{data.folder} has {shapes}, but {args.env_id} has {shapes_of(env)}: fix --env-id, or give none"
        )
    if "physics" in data.first.headers and not args.relabel_rewards:
        print("note: using the stored rewards; --relabel-rewards computes those of a task, as ExORL does")
    if env and args.relabel_rewards and changes_its_model(env):
        raise UserError(f"{args.env_id} draws goals that `physics` does not hold: drop --relabel-rewards")
    if pixels and args.image_size > min(obs_shape):
        print(
            f"note: the stored frames are smaller than --image-size {args.image_size}, so evaluation sees sharper ones"
        )
    agent = make_agent(args, shapes, device)
    replay = make_replay(args, agent, data.rows, f"Change --data-limit or the episodes in {data.folder}.")
    replay.folder = None  # a resumed run reads the episodes again
    relabel = partial(task_rewards, env, args.action_repeat) if env and args.relabel_rewards else None
    vectors, steps = (part for file in data.files for part in file.states(beside)), 0
    for rows in data.read(keys, side if pixels else None, shapes.action_dim, relabel):
        obs = torch.cat([rows.obs.flatten(1), next(vectors).view(torch.uint8)], 1) if beside else rows.obs  # as Senses
        replay.extend(obs, *rows[1:])
        steps += int((~rows.is_first).sum())
    print(f"data: {len(data.files):,} files, {steps:,} agent steps, observing {', '.join(keys + beside)}")
    return agent, replay, data.checksum


def make_learner(args: Args, env: gym.Env | None, device: torch.device) -> Learner:
    checksum, episode = None, None
    if env and not args.data_dir:
        agent, episode = make_agent(args, shapes_of(env), device), Episode(env, (args.seed, TRAIN_STREAM, 0))
        replay = make_replay(args, agent, args.buffer_size, "Change --buffer-size.")
        replay.start_episode(episode.frames[0])
    else:
        with data_errors():
            agent, replay, checksum = load_data(args, env, device)
    if env:
        announce_senses(env)
    if agent.scaler.vector_dim and args.save_episodes != "none":
        raise UserError("an episode file holds frames or a state, not both: drop --save-episodes, or use --obs-keys")
    if args.init_from and not has_checkpoint(args.run_dir):
        copy_weights(agent, Path(args.init_from), modules_of(args.reset))
    learner = Learner(args, agent, agent.make_optimizer(), replay, episode, checksum)
    learner.first_norms = norms_of_other_weights(learner)
    if learner.first_norms:
        print(f"not trained by Agent.loss: {holders(learner.first_norms)}")
    return learner


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir = set_up_torch(args), Path(args.run_dir or "")
    if args.env_id == NO_ENV:
        raise UserError(f"{run_dir} was trained without an environment: name one with --env-id")
    check_settings(args, free={"seed", "num_eval_episodes", "env_id", "action_repeat", *ENV_OPTIONS})
    note_changed_script(run_dir)
    with make_env(args) as env:
        spaces_of(env, run_dir)
        agent, (state, path) = make_agent(args, shapes_of(env), device), load_saved(run_dir, args.snapshot)
        announce_senses(env)
        load_weights(agent, state["agent"], path, reset=set())
        score = evaluate(agent, env, run_dir, f"eval-{state['step']}")
    append_evaluation(args, path, state["step"], score)
    print(f"{describe(state['step'], score)}, from {path}")
    return score


class PolicyNetwork(nn.Module):
    """One step of `Agent.act` in an evaluation, with its memory and its noise as inputs, so that it can be exported."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self.scaler, self.encoder, self.rssm, self.actor = agent.scaler, agent.encoder, agent.rssm, agent.actor
        self.autocast = agent.autocast

    def forward(
        self, obs: Tensor, state: Tensor, action: Tensor, noise: Tensor, vectors: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the next action and state, which both start as zeros, and the posterior that the noise drew from."""
        with self.autocast():
            embed, is_first = self.encoder(self.scaler(obs, vectors)), action.new_zeros(1, len(obs))
            states, posteriors = self.rssm.observe(state, embed[None], action[None], is_first, noise=noise)
            return self.actor.act(states[0], explore=False), states[0], posteriors[0]


class RecurrentPolicy(Policy):
    def __init__(self, agent: Agent, env: gym.Env) -> None:
        self.sizes, self.generator = (agent.state_dim, agent.shapes.action_dim), torch.Generator()
        super().__init__(PolicyNetwork(agent), env, agent.args, frame_stack(agent.args))

    def reset(self, seed: int | None = None) -> None:
        """The seed is that of the latent states' noise. Without one, the stream goes on."""
        super().reset()
        self.memory = [torch.zeros(1, size) for size in self.sizes]
        if seed is not None:
            self.generator.manual_seed(int(seed))

    def infer(self, *inputs: Tensor) -> np.ndarray:
        draw = torch.rand if self.args.latent_type == "categorical" else torch.randn
        self.inputs = (inputs[0], *self.memory, draw(1, self.args.latents, generator=self.generator), *inputs[1:])
        action, state, _ = self.network(*self.inputs)
        self.memory = [state, action]
        return action[0].numpy()


def load_policy(source: str | Path, env_id: str | None = None) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/your-environment.md shows its use.

    `env_id` is for a run that was trained without an environment: it is built once, to read its spaces.
    """
    run_dir, args, weights = trained_run(source)
    if (args.env_id == NO_ENV) != bool(env_id):
        raise UserError(f"{run_dir} has --env-id {args.env_id}: give load_policy an env_id if, and only if, it is none")
    if env_id:
        args = make_args(run_dir=str(run_dir), eval_only=True, env_id=env_id, device="cpu")
    with own_random_numbers(args):
        env = trained_env(run_dir, args)
        agent = Agent(shapes_of(env), args, torch.device("cpu"))
    load_weights(agent, weights, run_dir, reset=set())
    return RecurrentPolicy(agent, env)


def upgraded(state: dict[str, Any], learner: Learner) -> dict[str, Any]:
    """A checkpoint of format 1, with its entries under today's paths."""
    if "<parts>" in state:
        return state
    moments = dict(state={0: dict(state["optimizer"])})
    renamed = dict(optimizer=learner.optimizer.state_dict() | moments, replay=state["sampler"])
    if learner.episode:
        renamed |= {"episode.actions": list(state["actions"]), "episode.latent": state["latent"]}
        renamed |= {"replay files": state["replay"]}
    return state | renamed


def has_images(env: gym.Env) -> bool:
    return any(is_image(space) for _, space in parts_of(env.observation_space).values())


class States(Senses):
    """For programs that use this name, or the two below."""

    def __init__(self, env: gym.Env, sensors: list[str]) -> None:
        keep_sensor_order(env := gym.Wrapper(env))
        super().__init__(env, ",".join(sensors), 0)
        self.sensors = self.vectors if isinstance(env.observation_space, gym.spaces.Dict) else []


class Pixels(Senses):
    def __init__(self, env: gym.Env, size: int) -> None:
        super().__init__(env, OLD_KEYS, size)

    def read(self, name: str, observation: Any) -> Any:
        return self.frame(observation)

    def frame(self, observation: np.ndarray) -> Any:
        return super().read(self.images[0], observation)


class DmControlPixels(Pixels):
    def __init__(self, env: gym.Env, camera_id: int, args: Args) -> None:
        super().__init__(SmallCamera(env, args.render_size, camera_id, args.cheap_render), args.image_size)


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)


if __name__ == "__main__":
    main()
