"""Skew-Fit: an agent that sets its own goals from pixels (Pong et al., 2020, https://arxiv.org/abs/1903.03698).

    python skewfit.py

Top to bottom:
- Settings: `Args` and the presets. A new field is a new flag.
- Networks: the VAE and VAL's VQ-VAE, each with its loss and density, then ROLL's LSTM and SAC's critics.
- Losses: the skew, SAC's formulas and the auxiliary losses.
- Replay: frames for the goal model, and relabelled latents for SAC.
- Agent: `model_loss`, `critic_loss` and `actor_loss`. A network, optimiser or counter among its attributes is saved.
- Training: `train_step` is one iteration of the paper's algorithm, and `train` repeats it. Then its phases.
- Evaluation, and the environment: `WORLDS` names the tasks of solorl_tasks/goal_*.py.
- Below the ruled line, the command line, the run directory and `load_policy`.

docs/skewfit.md has the scores, and where the default preset departs from the paper.
"""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

from common.replay import Ring
from common.video import write_picture, write_video
from solorl_tasks.goal_camera import resized
from solorl_tasks.goal_gym import GoalEnvs, scaled
from solorl_tasks.goal_mazes import Maze, OccludedMaze
from solorl_tasks.goal_reacher import Reacher
from solorl_tasks.goal_world import VIDEO_SIZE, World, WorldError

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Extent = Annotated[int, "[1, 1e8]"]  # a size that is the side of a tensor
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass
class Args:
    """Skew-Fit and RIG: reaching goals of the agent's own, from pixels or states."""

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
    capture_video: bool = False  # film the first eight episodes of each evaluation, each beside its goal
    run_dir: str | None = None  # where the run's files go; a run found there is resumed
    work_dir: str = "runs"  # the folder for new runs, when --run-dir is not given
    eval_only: bool = False  # evaluate the run in --run-dir, and change no training state
    snapshot: str | None = None  # with --eval-only: other weights in the run directory, such as best.pt
    keep_every: Count = 0  # environment steps between numbered snapshots of the weights; 0 keeps none
    checkpoint_seconds: Weight = 60.0  # seconds between checkpoints

    # Task
    env_id: str = "maze"  # maze, occluded-maze, reacher, or a Gymnasium goal environment: my_module:MyEnv-v0
    encoder_type: Literal["pixel", "state"] = "pixel"  # what the agent observes
    image_size: Annotated[int, "[1, 4096]"] = 24  # the side of a frame
    horizon: Size = 50  # agent steps in an episode

    # Schedule
    total_timesteps: Size = 80_000  # the budget, action repeat included; the iteration that reaches it is the last
    initial_episodes: Size = 40  # episodes of random actions, in the first iteration
    episodes_per_iteration: Size = 40  # episodes in each later iteration, all played at once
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
    halvings: Size = 3  # how often the encoder halves a frame's side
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


def preset_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    """The task's defaults beat the goal model's, which beat the preset."""
    preset = flags.get("preset", Args.preset)
    defaults = PRESETS[preset] | (VQVAE_DEFAULTS[preset] if flags.get("goal_model") == "vqvae" else {})
    defaults |= world_of(flags.get("env_id", Args.env_id)).defaults.get(preset, {})
    if (defaults | flags).get("encoder_type") == "state":
        defaults["beta"] = "0.02"  # a state's squared error is far smaller than a frame's
    elif flags.get("lstm"):
        defaults["matching_weight"] = 50.0 if preset == "paper" else 10.0
    return defaults


def uses_windows(args: Args) -> bool:
    return bool(args.lstm or args.matching_weight or args.contrastive_weight or args.dynamics_weight)


# ---- Networks: the goal models ----
# Both take float frames, [B, 3, H, W], less the background; the VAE also takes states, [B, D]. `first` holds the first
# frames of their episodes. Outside the losses, random numbers come from NumPy, which leaves torch's generator alone.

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
        axis, mass = torch.linspace(-2, 2, maps.shape[2], device=maps.device), maps.flatten(2).square()
        return (mass @ torch.cartesian_prod(axis, axis) / (mass.sum(2, keepdim=True) + 0.01)).flatten(1)


class VAE(nn.Module):
    def __init__(self, obs_shape: tuple[int, ...], args: Args) -> None:
        super().__init__()
        self.args, self.latent_size, size = args, args.latent_size, args.latent_size
        narrow, middle, wide = (args.num_filters * factor for factor in (1, 2, 4))
        if len(obs_shape) == 1:
            self.encoder, self.decoder = mlp(obs_shape[0], wide, wide, 2 * size), mlp(size, wide, wide, obs_shape[0])
            return
        side, up = obs_shape[-1] // 12 - 1, nn.ConvTranspose2d  # the side of the last feature map
        if args.conv_net == "moments":
            self.encoder = nn.Sequential(nn.Conv2d(3, middle, 6, 3, bias=False), Centroids(), nn.Linear(wide, 2 * size))
        else:
            convolutions = nn.Conv2d(3, narrow, 5, 3), nn.Conv2d(narrow, middle, 3, 2), nn.Conv2d(middle, wide, 3, 2)
            self.encoder = nn.Sequential(*with_relus(*convolutions), nn.Flatten(), nn.Linear(wide * side**2, 2 * size))
        self.decoder = nn.Sequential(
            *with_relus(nn.Linear(size, wide * side**2)),
            nn.Unflatten(1, (wide, side, side)),
            *with_relus(up(wide, middle, 3, 2), up(middle, narrow, 3, 2)),
            up(narrow, 3, 6, 3),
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
        draws = (mean + variance.sqrt() * noise_like(mean, rng.normal) for _ in range(self.args.density_samples))
        error = torch.stack([squared_error(self.decode(latents), frames) for latents in draws]).mean(0)
        return -error / (2 * self.args.decoder_variance) - kl_from_prior(mean, variance)

    def sample(self, first: Tensor, rng: np.random.Generator) -> Tensor:
        return self.decode(noise_like(first.new_empty(len(first), self.latent_size), rng.normal))


class GatedLayer(nn.Module):
    """The vertical stack at a cell has seen only the rows above, and the horizontal one also the cells to its left."""

    def __init__(self, width: int, condition_size: int, is_first: bool) -> None:
        super().__init__()
        self.is_first, self.reach = is_first, 2 if is_first else 1
        self.vertical = nn.Conv2d(width, 2 * width, (2, 2 * self.reach + 1))
        self.horizontal = nn.Conv2d(width, 2 * width, (1, 2))
        self.link, self.output = nn.Conv2d(2 * width, 2 * width, 1), nn.Conv2d(width, width, 1)
        self.condition = nn.Linear(condition_size, 4 * width)

    def forward(self, vertical: Tensor, horizontal: Tensor, condition: Tensor) -> tuple[Tensor, Tensor]:
        def gate(maps: Tensor) -> Tensor:
            signal, opening = maps.chunk(2, dim=1)
            return signal.tanh() * opening.sigmoid()

        # The first layer's inputs are the codes themselves, so it shifts them by a cell. Negative padding crops.
        shift = int(self.is_first)
        above = self.vertical(F.pad(vertical, (self.reach, self.reach, 1 + shift, -shift)))
        before = self.horizontal(F.pad(horizontal, (1 + shift, -shift))) + self.link(above)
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
        self.args, self.side, width = args, obs_shape[-1] // 2**args.halvings, args.num_filters
        self.latent_size, sizes = self.side**2 * args.code_size, list(pairwise([3, *[width] * args.halvings]))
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
        outputs, entries = self.encoder(frames).permute(0, 2, 3, 1), self.codebook.weight.detach()
        codes = (entries.square().sum(1) - 2 * outputs.detach() @ entries.T).argmin(-1)
        return outputs, codes, (entries[codes] + (outputs - outputs.detach())).flatten(1)  # straight-through

    def encode(self, frames: Tensor) -> Tensor:
        return self.quantise(frames)[2]

    def decode(self, latents: Tensor) -> Tensor:
        return self.decoder(latents.unflatten(1, (self.side, self.side, -1)).permute(0, 3, 1, 2))

    def loss(self, frames: Tensor, first: Tensor, beta: Tensor) -> tuple[Tensor, Metrics]:
        outputs, codes, latents = self.quantise(frames)
        error, entries = squared_error(self.decode(latents), frames).mean(), self.codebook(codes)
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
        outputs, entries = outputs.flatten(0, 2), self.codebook.weight
        errors = squared_error(outputs, latents.view_as(outputs))
        for code in torch.where(codes.flatten().bincount(minlength=len(entries)) == 0)[0]:
            entries[code] = outputs[errors.argmax()]
            errors = errors.minimum(squared_error(outputs, entries[code]))

    def log_density(self, frames: Tensor, first: Tensor, rng: np.random.Generator) -> Tensor:
        """The same bound as the VAE's, for a posterior that is certain: [B]."""
        _, codes, latents = self.quantise(frames)
        error = squared_error(self.decode(latents), frames)
        return -error / (2 * self.args.decoder_variance) + self.prior.log_prob(codes, self.encode(first))

    def sample(self, first: Tensor, rng: np.random.Generator) -> Tensor:
        return self.decode(self.codebook(self.prior.sample(self.side, self.encode(first), rng)).flatten(1))


# ---- Networks: ROLL's LSTM and SAC's critics ----

Memory = tuple[Tensor, Tensor] | None


class LatentLSTM(nn.Module):
    WIDTH = 64

    def __init__(self, size: int) -> None:
        super().__init__()
        self.cell, self.head = nn.LSTMCell(size, self.WIDTH), nn.Linear(self.WIDTH, size)

    def forward(self, latents: Tensor, memory: Memory = None) -> tuple[Tensor, Memory]:
        outputs = []
        for latent in latents.unbind(1):  # torch.compile does not trace nn.LSTM
            memory = self.cell(latent, memory)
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
    (count, length, *_, side), device = frames.shape, frames.device
    index = torch.randint(1, length, (count,), device=device)
    left = (torch.arange(side, device=device) < side // 2).expand(side, side)
    half = torch.stack([left, ~left, left.T, ~left.T])[torch.randint(4, (count,), device=device)]
    chosen = torch.arange(length, device=device) == index[:, None]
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


class Batch(NamedTuple):
    latent: Tensor  # [B, Z]
    action: Tensor  # [B, A]
    next_latent: Tensor  # [B, Z]
    goal: Tensor  # [B, Z]


class ModelBatch(NamedTuple):
    obs: Tensor  # [B, *obs_shape]
    first_obs: Tensor  # [B, *obs_shape]
    window_obs: Tensor  # [N, L, *obs_shape]; N is 0 without auxiliary losses
    window_actions: Tensor  # [N, L - 1, A]


class GoalReplay(Ring):
    """A row is an episode: its T + 1 observations and then its goal, and its T actions. It holds no true state."""

    NOT_SAVED = ("encoded", "latents", "proposed")  # `encode_replay` makes them again on resuming

    def __init__(self, obs_shape: tuple[int, ...], action_size: int, latent_size: int, args: Args, device: Any) -> None:
        self.args, length = args, args.horizon + 2
        dtype = torch.uint8 if args.encoder_type == "pixel" else torch.float32
        super().__init__(
            args.buffer_size // args.horizon, (length, *obs_shape), dtype, args.horizon * action_size, stack=1,
            device=device, extra_row_bytes=8 * length * latent_size,
        )  # fmt: skip
        # The goal model's batches come from the candidates, [C], which index `all_obs`, by their weights.
        self.candidates, self.weights = torch.zeros(0, dtype=torch.int64, device=device), torch.zeros(0, device=device)
        # SAC sees only the encoded episodes, [E], by their latents, [E, T + 2, Z], and proposed goals, [P, Z].
        self.encoded = torch.arange(self.capacity, device=device)
        self.latents, self.proposed = (torch.zeros(0, device=device) for _ in range(2))

    @property
    def obs(self) -> Tensor:
        return self.columns["obs"][: self.num_rows]

    @property
    def all_obs(self) -> Tensor:
        return self.obs.flatten(0, 1)

    @property
    def actions(self) -> Tensor:
        return self.columns["action"][: self.num_rows].unflatten(1, (self.args.horizon, -1))

    def add_episodes(self, obs: Tensor, goal: Tensor, actions: Tensor) -> None:
        for row, row_actions in zip(torch.cat([obs, goal[:, None]], dim=1), actions, strict=True):
            self._write(obs=row, action=row_actions.flatten(), reward=0.0, terminated=False)

    def draw_candidates(self, rng: np.random.Generator) -> Tensor:
        """Distinct frames that were really seen, and so no goals."""
        seen = self.args.horizon + 1
        picks = rng.choice(total := len(self.obs) * seen, min(total, self.args.skew_candidates), replace=False)
        return torch.from_numpy(picks + picks // seen).to(self.device)

    def with_first(self, index: Tensor) -> tuple[Tensor, Tensor]:
        """These frames, and the first of their episodes."""
        return self.all_obs.index_select(0, index), self.all_obs.index_select(0, index - index % self.obs.shape[1])

    def sample_frames(self) -> ModelBatch:
        args, integers = self.args, partial(torch.randint, device=self.device)
        picks = self.candidates[torch.multinomial(self.weights, args.model_batch_size, replacement=True)]
        count, length = (args.num_windows, args.window_length) if uses_windows(args) else (0, 1)
        episode = integers(len(self.obs), (count, 1))
        steps = integers(args.horizon + 2 - length, (count, 1)) + torch.arange(length, device=self.device)
        windows = self.all_obs.index_select(0, (episode * self.obs.shape[1] + steps).flatten())
        return ModelBatch(
            *self.with_first(picks), windows.unflatten(0, steps.shape), self.actions[episode, steps[:, :-1]]
        )

    def sample(self) -> Batch:
        """Uniform transitions. The first have future goals, the next proposed ones, and the rest their own."""
        args, size, integers = self.args, self.args.batch_size, partial(torch.randint, device=self.device)
        future, relabelled = (round(size * (args.future_fraction + more)) for more in (0, args.proposed_fraction))
        episode, step = integers(len(self.latents), (size,)), integers(args.horizon, (size,))
        goal_step = step + 1 + integers(2**31, (size,)) % (args.horizon - step)
        goal_step[future:] = -1
        goal = self.latents[episode, goal_step, : self.proposed.shape[1]]
        goal[future:relabelled] = self.proposed[integers(len(self.proposed), (relabelled - future,))]
        action = self.actions[self.encoded[episode], step]
        return Batch(self.latents[episode, step], action, self.latents[episode, step + 1], goal)


# ---- Agent ----

MAZE_CONTRAST = 0.15  # a pixel's deviation in the maze. In far fainter frames, the latent would not pay for its KL
MODEL, CRITIC, ACTOR = range(3)  # places in the agent's lists of losses and optimisers


class Agent(nn.Module):
    """A goal model, and SAC on its latents. No gradient passes between the two."""

    NOT_SAVED = ("modelled",)

    def __init__(
        self, obs_shape: tuple[int, ...], action_size: int, args: Args, device: torch.device, extra_size: int = 0
    ) -> None:
        """A state's last `extra_size` numbers, such as velocities, go round the goal model, and follow its latents."""
        super().__init__()
        self.args, self.device, self.pixels = args, device, args.encoder_type == "pixel"
        self.modelled = obs_shape[-1] - extra_size
        self.model: VAE | VQVAE = (VAE if args.goal_model == "vae" else VQVAE)((*obs_shape[:-1], self.modelled), args)
        size, hidden = self.model.latent_size, (args.hidden_dim, args.second_hidden_dim)
        self.lstm = LatentLSTM(size) if args.lstm else None
        self.dynamics = nn.Linear(size + action_size, size) if args.dynamics_weight else None
        representation = list(self.parameters())  # `model_loss` trains every network above this line
        self.policy = mlp(2 * size + extra_size, *hidden, 2 * action_size)
        self.critics = mlp(2 * size + extra_size + action_size, *hidden, 1, layer=TwinLinear)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.init_temperature)))
        self.background = nn.Buffer(torch.zeros(obs_shape))
        # A user's states may have any units, and frames any contrast.
        self.spread = nn.Buffer(torch.ones(obs_shape)) if extra_size or is_gymnasium(args.env_id) else None
        self.latent_mean, self.latent_scale = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(()))
        self.to(device)  # networks go above this line, and their optimisers below

        groups = (
            (representation, args.model_lr),
            (list(self.critics.parameters()), args.learning_rate),
            ([*self.policy.parameters(), self.log_alpha], args.learning_rate),
        )
        self.optimizers = [torch.optim.Adam(group, rate, fused=True) for group, rate in groups]
        self.losses: list[Any] = [self.model_loss, self.critic_loss, self.actor_loss]
        if args.compile:
            self.losses = [torch.compile(loss, mode="reduce-overhead", fullgraph=True) for loss in self.losses]

    def fit(self, obs: Tensor) -> None:
        """Takes the background and the spread from observations of random episodes, [N, ...]."""
        if self.args.subtract_background:
            self.background.copy_(self.centred(obs.median(0).values))
        if self.spread is not None:
            variance = (obs / (255 * MAZE_CONTRAST) if self.pixels else obs).var(0)
            variance[: self.modelled] = variance[: self.modelled].mean()  # one unit for all, which keeps distances
            self.spread.copy_(variance.sqrt().where(variance > 1e-12, 1.0))

    def centred(self, obs: Tensor) -> Tensor:
        obs = obs.to(self.device)
        centred = (obs.float().div_(255) if self.pixels else obs) - self.background
        return centred if self.spread is None else centred / self.spread

    def frames(self, obs: Tensor) -> Tensor:
        """Observations as the goal model takes them."""
        return self.centred(obs)[..., : self.modelled]

    def with_extras(self, latents: Tensor, obs: Tensor) -> Tensor:
        return latents if self.pixels else torch.cat([latents, self.centred(obs)[..., self.modelled :]], dim=-1)

    def observations(self, frames: Tensor) -> Tensor:
        """The reverse of `frames`."""
        if self.spread is not None:
            frames = F.pad(frames, (0, self.spread.shape[-1] - self.modelled)) * self.spread
        obs = frames + self.background
        return (255 * obs).round().clamp(0, 255).byte() if self.pixels else obs

    def encode(self, frames: Tensor) -> Tensor:
        """Frame by frame: [N, L, ...] to [N, L, Z]."""
        return self.model.encode(frames.flatten(0, 1)).unflatten(0, frames.shape[:2])

    @torch.no_grad()
    def raw_latents(self, obs: Tensor, memory: Memory = None) -> tuple[Tensor, Memory]:
        """The latents of consecutive observations, [N, L, ...], and the LSTM's state after them."""
        latents = self.encode(self.frames(obs))
        return self.lstm(latents, memory) if self.lstm else (latents, None)

    def latents(self, obs: Tensor, memory: Memory = None) -> tuple[Tensor, Memory]:
        """The same, as SAC sees them."""
        latents, memory = self.raw_latents(obs, memory)
        return self.with_extras((latents - self.latent_mean) / self.latent_scale, obs), memory

    def goal_latents(self, obs: Tensor) -> Tensor:
        """A goal is a single observation, with no past."""
        return self.latents(obs[:, None])[0][:, 0, : self.model.latent_size]

    def distribution(self, latent: Tensor, goal: Tensor) -> tuple[Tensor, Tensor]:
        mean, log_std = self.policy(torch.cat([latent, goal], dim=1)).chunk(2, dim=1)
        return mean, log_std.clamp(-20, 2)

    @torch.no_grad()
    def act(self, latent: Tensor, goal: Tensor, rng: np.random.Generator | None) -> np.ndarray:
        """[N, Z] twice to [N, A]. With no generator, the actions are deterministic."""
        mean, log_std = self.distribution(latent, goal)
        action = (mean + log_std.exp() * noise_like(mean, rng.normal) if rng else mean).tanh()
        require_finite(action=action)
        return action.numpy(force=True)

    def forward(self, obs: Tensor, goal_obs: Tensor, *memory: Tensor) -> tuple[Tensor, ...]:
        """For a trained policy: [N, ...] twice, and any LSTM's state, to deterministic actions and its next state."""
        latent, next_memory = self.latents(obs[:, None], (memory[0], memory[1]) if memory else None)
        return self.distribution(latent[:, 0], self.goal_latents(goal_obs))[0].tanh(), *(next_memory or ())

    def window_losses(self, batch: ModelBatch) -> dict[str, tuple[float, Tensor]]:
        """Each auxiliary loss that is on, with its weight."""
        args, frames, losses = self.args, self.frames(batch.window_obs), {}
        if args.matching_weight:
            blanked_frames, index = blank_half(frames)
            frames = torch.cat([frames, blanked_frames])
        by_frame = self.encode(frames)
        both = self.lstm(by_frame)[0] if self.lstm else by_frame
        latents, blanked = both.tensor_split([len(batch.window_obs)])
        if self.lstm:
            losses["lstm"] = 0.5, tie_loss(latents, by_frame[: len(latents)], frames[: len(latents)])
        if args.matching_weight:
            losses["matching"] = args.matching_weight, matching_loss(blanked, latents, index)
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
                loss, metrics[name] = loss + weight * value, value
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
        loss, entropy = -value.mean(), -log_density.detach().mean()
        alpha_loss = self.log_alpha * (entropy - self.args.target_entropy * batch.action.shape[1])
        return loss + alpha_loss, dict(actor_loss=loss.detach(), entropy=entropy, alpha=self.log_alpha.detach().exp())

    def descend(self, part: int, *inputs: Any) -> Metrics:
        """A gradient step on one loss, which moves only its own optimiser's weights. Its metrics are logged."""
        if self.args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        optimizer, (loss, metrics) = self.optimizers[part], self.losses[part](*inputs)
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()
        optimizer.zero_grad()
        # Cloned, because the next replay of a CUDA graph overwrites its outputs.
        return {f"losses/{name}": value.clone() for name, value in metrics.items()}

    def update_model(self, batch: ModelBatch, number: int) -> Metrics:
        return self.descend(MODEL, batch, torch.full((), beta_at(self.args.beta, number), device=self.device))

    def update(self, batch: Batch) -> Metrics:
        metrics = self.descend(CRITIC, batch) | self.descend(ACTOR, batch)
        with torch.no_grad():
            torch._foreach_lerp_([*self.target_critics.parameters()], [*self.critics.parameters()], self.args.tau)
        return metrics


# ---- Training ----

TRAIN_STREAM, SKEW_STREAM, POOL_STREAM, EVAL_STREAM = range(4)
CHUNK = 512  # frames that the goal model takes at once, outside its updates
Hook = Callable[[], None]


class Learner:
    """All that changes during training. A checkpoint holds every attribute of it, and of what it holds."""

    NOT_SAVED = ("env",)

    def __init__(self, args: Args, device: torch.device, env: World) -> None:
        self.args, self.env, self.visits = args, env, count_visits(np.zeros((0, 2)))
        self.skew_due = self.eval_due = False
        self.step = self.iteration_start = self.iterations = 0
        self.updates = self.updates_owed = self.model_updates = self.model_owed = 0
        self.unlogged, self.score, self.best_return = dict[str, float](), dict[str, float](), -math.inf
        self.agent = make_agent(args, env, device)
        shape, latent_size = self.agent.background.shape, self.agent.model.latent_size
        try:
            self.replay = GoalReplay(shape, env.action_size, latent_size, args, device)
        except ValueError as error:
            raise UserError(f"{error}: lower --buffer-size") from error

    @property
    def mid_iteration(self) -> bool:
        return self.skew_due or self.updates_owed > 0

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and not (self.mid_iteration or self.eval_due)

    def rng(self, stream: int) -> np.random.Generator:
        return np.random.default_rng([self.args.seed, stream, self.iterations])

    def repeatable(self, stream: int) -> AbstractContextManager[None]:
        """For a phase that starts over after a stop: the global generators then give it the same numbers again."""
        return own_random_numbers(dataclasses.replace(self.args, seed=int(self.rng(stream).integers(2**62))))

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return State(self).save(run_dir)

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        State(self).load(upgraded(state), run_dir)


def train_step(learner: Learner, run: "Run") -> None:
    """One iteration of Skew-Fit, or what a stop left of it."""
    agent, replay = learner.agent, learner.replay

    # 1. Propose goals, and play an episode for each.
    if not learner.mid_iteration:
        with run.timing("collect"), learner.repeatable(TRAIN_STREAM):
            collect(learner, run.safe_point)

    # 2. Weigh stored frames by their density to the power of alpha.
    if learner.skew_due:
        with run.timing("skew"), learner.repeatable(SKEW_STREAM):
            skew_replay(learner, run.safe_point)

    # 3. Fit the goal model to frames drawn by those weights.
    losses: Metrics = {}
    while learner.model_owed:
        run.safe_point()
        with run.timing("model"):
            losses = agent.update_model(replay.sample_frames(), learner.model_updates)
        learner.model_updates += 1
        learner.model_owed -= 1
    note(learner, losses)

    # 4. Train SAC to reach goals in the new latent space.
    with run.timing("encode"), learner.repeatable(POOL_STREAM):
        encode_replay(learner, run.safe_point)
    while learner.updates_owed:
        run.safe_point()
        with run.timing("update"):
            losses = agent.update(replay.sample())
        learner.updates += 1
        learner.updates_owed -= 1
    note(learner, losses)
    end_iteration(learner, run)


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    with closing(make_env(args)) as env:
        learner = Learner(args, set_up_torch(args), env)
        announce(learner)
        with Run(args, learner).open() as run:
            record_observation(learner, run)
            while not learner.finished:
                if not learner.eval_due:  # a run that was stopped in an evaluation goes on with that
                    train_step(learner, run)
                if learner.eval_due:
                    record_evaluation(learner, run)
                run.safe_point()
    print(f"{describe(learner.step, learner.score)}, files in {run.dir}")
    return learner.score


# ---- Training: the phases of an iteration ----


class Episodes(NamedTuple):
    obs: Tensor  # [N, T + 1, *obs_shape]
    actions: Tensor  # [N, T, A]
    states: np.ndarray  # [N, T + 1, S], only ever for judging


def random_states(env: World, start: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """The states, [N, T + 1, S], and the actions, [N, T, A], of episodes with uniform actions."""
    states, actions = [start], rng.uniform(-1, 1, (len(start), env.args.horizon, env.action_size)).astype(np.float32)
    require_finite_outputs(env, 0, state=start)
    for step, action in enumerate(actions.swapaxes(0, 1), 1):
        states.append(env.step(states[-1], action))
        require_finite_outputs(env, step, state=states[-1])
    return np.stack(states, 1), actions


def play(
    agent: Agent, env: World, start: np.ndarray, goal_obs: Tensor, rng: np.random.Generator | None, each_step: Hook
) -> Episodes:
    """An episode for each goal, all at once. With no generator, it does not explore."""
    states, obs, actions, memory, goal = [start], [observe(env, start, 0)], [], None, agent.goal_latents(goal_obs)
    for step in range(agent.args.horizon):
        if rng and step >= round(agent.args.horizon * (1 - agent.args.random_tail)):
            actions.append(rng.uniform(-1, 1, (len(start), env.action_size)).astype(np.float32))
        else:
            latent, memory = agent.latents(obs[-1][:, None], memory)
            actions.append(agent.act(latent[:, 0], goal, rng))
        states.append(env.step(states[-1], actions[-1]))
        obs.append(observe(env, states[-1], step + 1))
        each_step()
    return Episodes(torch.stack(obs, 1), torch.from_numpy(np.stack(actions, 1)), np.stack(states, 1))


@torch.no_grad()
def propose_goals(learner: Learner, first_obs: Tensor, rng: np.random.Generator) -> Tensor:
    """An observation to aim for, from each of these."""
    agent, replay = learner.agent, learner.replay
    if learner.args.goal_source == "replay":
        weights = replay.weights.numpy(force=True).astype(float)
        picks = rng.choice(replay.candidates.numpy(force=True), len(first_obs), p=weights / weights.sum())
        return replay.all_obs[torch.from_numpy(picks)]
    return agent.observations(agent.model.sample(agent.frames(first_obs), rng))


def collect(learner: Learner, each_step: Hook) -> None:
    """Play for goals of the agent's own. Nothing changes until all episodes have ended, so a stop loses only these."""
    args, agent, env, rng = learner.args, learner.agent, learner.env, learner.rng(TRAIN_STREAM)
    if learner.iterations:
        start = env.start(args.episodes_per_iteration, rng)
        goal_obs = propose_goals(learner, observe(env, start, 0), rng).cpu()
        obs, actions, states = play(agent, env, start, goal_obs, rng, each_step)
    else:
        states, random_actions = random_states(env, env.start(args.initial_episodes, rng), rng)
        observed = []
        for episode in states:
            observed.append(env.observe(episode))
            each_step()
        obs, actions = torch.stack(observed), torch.from_numpy(random_actions)
        goal_obs = obs[:, -1].roll(1, dims=0)  # no model can propose any yet
        agent.fit(obs.flatten(0, 1))
    coordinates = env.coordinates(states)
    for step in range(args.horizon + 1):
        require_finite_outputs(env, step, observation=obs[:, step], coordinate=coordinates[:, step])
    learner.replay.add_episodes(obs, goal_obs, actions)
    learner.visits += count_visits(coordinates[:, 1:])
    learner.iteration_start, learner.step = learner.step, learner.step + len(obs) * args.horizon * env.action_repeat
    learner.iterations, learner.skew_due = learner.iterations + 1, True


@torch.no_grad()
def skew_replay(learner: Learner, each_chunk: Hook = lambda: None) -> None:
    """Weigh stored frames by how unlikely the goal model finds them, before it trains on the newest."""
    args, agent, replay, rng = learner.args, learner.agent, learner.replay, learner.rng(SKEW_STREAM)
    candidates, warming_up = replay.draw_candidates(rng), learner.iterations <= args.warmup_iterations
    log_density = torch.zeros(len(candidates), device=agent.device)
    if args.skew_alpha and not warming_up:
        for index, densities in zip(candidates.split(CHUNK), log_density.split(CHUNK), strict=True):
            frames, first = map(agent.frames, replay.with_first(index))
            densities.copy_(agent.model.log_density(frames, first, rng))
            each_chunk()
        require_finite(density=log_density)
    replay.candidates, replay.weights = candidates, skew_weights(log_density, args.skew_alpha, args.density_floor)
    learner.unlogged["charts/effective_sample_size"] = 1 / replay.weights.square().sum().item()
    learner.model_owed = args.warmup_model_updates if warming_up else args.model_updates
    learner.updates_owed, learner.skew_due = args.updates_per_iteration, False
    if learner.model_owed and isinstance(agent.model, VQVAE):
        agent.model.restart_unused_codes(agent.frames(replay.all_obs[replay.candidates[:CHUNK]]))


def encode_replay(learner: Learner, each_chunk: Hook = lambda: None) -> None:
    """Latents go stale as the goal model learns. The same weights give the same ones, so no checkpoint holds them."""
    args, agent, replay, rng = learner.args, learner.agent, learner.replay, learner.rng(POOL_STREAM)
    stored, limit, chunks = len(replay.obs), math.ceil(args.encode_limit / args.horizon), []
    episodes = rng.choice(stored, limit, replace=False) if stored > limit else np.arange(stored)
    replay.encoded = torch.from_numpy(episodes).to(agent.device)
    for index in replay.encoded.split(math.ceil(CHUNK / args.horizon)):
        obs = replay.obs.index_select(0, index)
        # A goal starts from a blank memory.
        chunks.append(torch.cat([agent.raw_latents(part)[0] for part in (obs[:, :-1], obs[:, -1:])], dim=1))
        each_chunk()
    replay.latents = torch.cat(chunks)
    if args.standardise:
        variance, mean = torch.var_mean(replay.latents, dim=(0, 1))
        agent.latent_mean.copy_(mean)
        agent.latent_scale.copy_(variance.sum().sqrt() + 1e-6)
        replay.latents.sub_(agent.latent_mean).div_(agent.latent_scale)
    if not agent.pixels:
        replay.latents = agent.with_extras(replay.latents, replay.obs[replay.encoded])
    first_obs = replay.obs[torch.from_numpy(rng.integers(len(replay.obs), size=args.goal_pool)), 0]
    chunks = []
    for obs in first_obs.split(CHUNK):
        chunks.append(agent.goal_latents(propose_goals(learner, obs, rng)))
        each_chunk()
    replay.proposed = torch.cat(chunks)


def note(learner: Learner, losses: Metrics) -> None:
    values = {tag: value.item() for tag, value in losses.items()}
    require_finite(**values)
    learner.unlogged |= values


def end_iteration(learner: Learner, run: "Run") -> None:
    def passed(interval: int) -> bool:
        return interval > 0 and learner.step // interval > learner.iteration_start // interval

    run.log(learner.unlogged | {"charts/updates": learner.updates, "charts/model_updates": learner.model_updates})
    learner.unlogged = {}
    if passed(learner.args.keep_every):
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = passed(learner.args.eval_every) or learner.step >= learner.args.total_timesteps


# ---- Evaluation ----

SHOWN = 8  # episodes in a video, and frames in a row of an image


def evaluation_goals(env: World, count: int) -> np.ndarray:
    return env.evaluation(count, np.random.default_rng(0))[1]


def evaluate(agent: Agent, env: World, video: Path, each_step: Hook = lambda: None) -> dict[str, float]:
    """The agent is shown each goal, and is judged by true distances. A return is minus their sum."""
    args, rng = agent.args, np.random.default_rng([agent.args.seed, EVAL_STREAM])
    with own_random_numbers(args):
        start, goals = env.evaluation(args.num_eval_episodes, rng)
        require_finite_outputs(env, 0, goal=goals)
        states = play(agent, env, start, goal_obs := observe(env, goals, 0), None, each_step).states
        distances = env.distance(states[:, 1:], goals[:, None])  # [N, T]
        for step, distance in enumerate(distances.T, 1):
            require_finite_outputs(env, step, distance=distance)
        returns, frames = -distances.sum(1), agent.frames(goal_obs)
        with torch.no_grad():
            error = squared_error(agent.model.decode(agent.model.encode(frames)), frames).mean()
        wandered = random_states(env, start, rng)[0]
    score = dict(episodic_return=returns.mean(), episodic_return_std=returns.std(), episodic_return_max=returns.max())
    score |= dict(final_distance=distances[:, -1].mean(), reconstruction=error.item())
    score["random_final_distance"] = env.distance(wandered[:, -1], goals).mean()
    for tag, episodes in dict(success_rate=states, random_success_rate=wandered).items():
        if (successes := env.succeeded(episodes, goals)) is not None:
            score[tag] = successes.mean()
    require_finite(**score)
    if args.capture_video:
        film: list[np.ndarray] = []
        for episode, goal in zip(states[:SHOWN], env.draw(goals[:SHOWN], VIDEO_SIZE), strict=True):
            film += [np.hstack([frame, goal]) for frame in env.draw(episode, VIDEO_SIZE)]
            each_step()
        try:
            write_video(video, film, fps=20)
        except OSError:
            each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
            raise
    return {f"eval/{tag}": float(value) for tag, value in score.items()}


@torch.no_grad()
def pictures(learner: Learner) -> dict[str, Tensor]:
    """For TensorBoard, each [channels, H, W]."""
    agent, env, rng = learner.agent, learner.env, learner.rng(EVAL_STREAM)
    # A log scale, with the second coordinate upward. Black cells were never visited.
    images = dict(coverage=(learner.visits.log1p() / learner.visits.max().log1p()).T.flip(0)[None])
    if agent.pixels:
        goals = env.observe(evaluation_goals(env, SHOWN)).to(agent.device)
        proposed = propose_goals(learner, env.observe(env.start(4 * SHOWN, rng)), rng)
        stored = learner.replay.all_obs[torch.from_numpy(rng.choice(learner.replay.candidates.cpu(), SHOWN))]
        rows = dict(proposed_goals=proposed)
        for name, obs in dict(observations=stored, reconstructions=goals).items():
            rows[name] = torch.cat([obs, agent.observations(agent.model.decode(agent.model.encode(agent.frames(obs))))])
        for name, obs in rows.items():
            images[name] = obs.unflatten(0, (-1, SHOWN)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    # Enlarged here, since a browser would blur them.
    return {
        name: F.interpolate(image[None].cpu(), scale_factor=math.ceil(512 / image.shape[2]))[0]
        for name, image in images.items()
    }


def record_evaluation(learner: Learner, run: "Run") -> None:
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"), own_random_numbers(learner.args):
        score = evaluate(learner.agent, learner.env, run.dir / "videos" / f"{learner.step}.mp4", run.safe_point)
        for name, image in pictures(learner).items():
            run.writer.add_image(f"images/{name}", image, learner.step)
    learner.score, learner.eval_due = score | coverage(learner.visits), False
    run.log(learner.score)
    tqdm.write(describe(learner.step, learner.score))
    if score["eval/episodic_return"] > learner.best_return:
        learner.best_return = score["eval/episodic_return"]
        run.keep_weights("best.pt")


# ---- Environment ----

WORLDS: dict[str, type[World]] = {"maze": Maze, "occluded-maze": OccludedMaze, "reacher": Reacher}
COVERAGE_BINS = 8  # along each of the two coordinates


def is_gymnasium(env_id: str) -> bool:
    return env_id not in WORLDS and bool(re.search(r"-v\d+$|:", env_id))


def world_of(env_id: str) -> type[World]:
    if not (env_id in WORLDS or is_gymnasium(env_id)):
        raise UserError(f"unknown task {env_id!r}: try {', '.join(WORLDS)}, or a Gymnasium goal environment's id")
    return WORLDS.get(env_id, GoalEnvs)


def make_env(args: Args) -> World:
    try:
        return world_of(args.env_id)(args)
    except WorldError as error:
        raise UserError(error) from error


def require_finite_outputs(env: World, step: int, **outputs: np.ndarray | Tensor) -> None:
    for name, values in outputs.items():
        if not np.isfinite(np.asarray(values)).all():
            when = f"at step {step} of an episode"
            raise UserError(f"the {name} from {type(env).__name__} is not finite {when}: mend the world")


def observe(env: World, state: np.ndarray, step: int) -> Tensor:
    """The state is checked too, since a frame of bytes would hide a NaN."""
    require_finite_outputs(env, step, state=state)
    obs = env.observe(state)
    require_finite_outputs(env, step, observation=obs)
    return obs


def count_visits(coordinates: np.ndarray) -> Tensor:
    """[..., 2] to a histogram, [bins, bins]."""
    counts, _ = np.histogramdd(coordinates.reshape(-1, 2), COVERAGE_BINS, [(-1, 1)] * 2)
    return torch.from_numpy(counts)


def coverage(visits: Tensor) -> dict[str, float]:
    share = visits / visits.sum()
    entropy, distance = torch.special.entr(share).sum().item(), (share - 1 / share.numel()).abs().sum().item() / 2
    values = dict(entropy=entropy, kl=math.log(share.numel()) - entropy, total_variation=distance)
    return {f"coverage/{name}": value for name, value in values.items()}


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


# ---- This script's command line: a flag beats a stored run, which beats the task's defaults and the preset ----

Flags = Args


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="occluded-maze", lstm=True)`."""
    flags, stored = typed_and_stored(flags)
    args = checked(Args(**(stored or preset_defaults(flags)) | flags))
    if unused := flags.keys() & without_effect(args):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect with these settings")
    return args


def without_effect(args: Args) -> set[str]:
    conditions = {
        ("image_size", "conv_net"): args.encoder_type == "state",
        ("conv_net", "latent_size", "beta", "density_samples"): args.goal_model != "vae",
        ("halvings", "residual_blocks", "num_codes", "code_size"): args.goal_model != "vqvae",
        ("prior_width", "prior_layers"): args.goal_model != "vqvae",
        ("density_samples", "decoder_variance", "density_floor"): not args.skew_alpha,
        ("warmup_model_updates",): not args.warmup_iterations,
        ("goal_pool",): not args.proposed_fraction,
        ("num_windows", "window_length"): not uses_windows(args),
    }
    return {name for names, idle in conditions.items() if idle for name in names}


def checked(args: Args) -> Args:
    check_bounds(args)
    beta_at(args.beta, 0)
    pixels, quantised = args.encoder_type == "pixel", args.goal_model == "vqvae"
    if not -math.inf < args.target_entropy < math.log(2):
        raise UserError("--target-entropy must be below ln 2, that of uniform actions")
    if args.future_fraction + args.proposed_fraction > 1:
        raise UserError("--future-fraction and --proposed-fraction must add up to at most 1")
    if args.buffer_size < args.horizon * max(args.initial_episodes, args.episodes_per_iteration):
        raise UserError("the replay cannot hold an iteration's episodes: raise --buffer-size")
    if not pixels and (quantised or args.matching_weight or world_of(args.env_id).occluded):
        raise UserError("the VQ-VAE, the occluder and the matching loss need frames: drop --encoder-type state")
    if pixels and not quantised and (args.image_size % 12 or args.image_size < 24):
        raise UserError("the VAE's convolutions do not fit: make --image-size a multiple of 12, from 24 up")
    if quantised and args.image_size % 2 ** min(args.halvings, 64):
        raise UserError("the VQ-VAE's convolutions do not fit: make --image-size a multiple of 2 ** --halvings")
    if uses_windows(args) and not 2 <= args.window_length <= args.horizon + 1:
        raise UserError("--window-length must lie between 2 and --horizon plus 1")
    if args.contrastive_weight and args.window_length <= FAR_STEPS:
        raise UserError(f"the contrastive loss needs distant frames: raise --window-length above {FAR_STEPS}")
    return args


# ---- This script's runs: starting, evaluating, and reading those of earlier releases ----


def describe(step: int, score: dict[str, float]) -> str:
    text = f"step {step}: return {score['eval/episodic_return']:.1f}, final distance {score['eval/final_distance']:.3f}"
    text += f" (random policy {score['eval/random_final_distance']:.3f})"
    text += f", success {score['eval/success_rate']:.0%}" if "eval/success_rate" in score else ""
    if "coverage/entropy" in score:
        text += f", coverage entropy {score['coverage/entropy']:.2f} of {2 * math.log(COVERAGE_BINS):.2f}"
    return text


def make_agent(args: Args, env: World, device: torch.device) -> Agent:
    with own_random_numbers(args):
        shape = env.observe(evaluation_goals(env, 1)).shape[1:]
    return Agent(shape, env.action_size, args, device, env.extra_size)


def announce(learner: Learner) -> None:
    args, agent = learner.args, learner.agent
    parameters = sum(weight.numel() for weight in agent.parameters() if weight.requires_grad)
    print(f"{args.env_id} from {args.encoder_type}, preset {args.preset}, seed {args.seed}, device {agent.device}")
    print(f"{parameters:,} parameters; {args.goal_model} with latents of {agent.model.latent_size}")
    seen = "frames from 0 to 255" if agent.pixels else "features"
    print(f"the agent sees the world's {seen}, of shape {tuple(agent.background.shape)}, and a goal of the same kind")
    print(f"an episode has {args.horizon} actions, each held for {learner.env.action_repeat} steps")
    print(f"replay: {learner.replay.capacity:,} episodes, {learner.replay.nbytes / 1e9:.2f} GB when full")


def record_observation(learner: Learner, run: Run) -> None:
    """A picture of an episode's first frame, or what a trained policy must know of a goal environment's actions."""
    if isinstance(env := learner.env, GoalEnvs) and not learner.finished:
        actions = dict(repeat=env.action_repeat, bounds=[env.box.low.tolist(), env.box.high.tolist()])
        write_atomically(run.dir / "actions.json", json.dumps(actions | dict(dtype=env.box.dtype.name)).encode())
    if learner.agent.pixels and not (learner.finished or (path := run.dir / "observation.png").exists()):
        with own_random_numbers(learner.args):
            obs = observe(learner.env, learner.env.start(1, learner.rng(TRAIN_STREAM)), 0)
        write_picture(path, obs[0].permute(1, 2, 0).numpy())


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir = set_up_torch(args), Path(args.run_dir or "")
    check_settings(args, free={"seed", "env_id", "num_eval_episodes"})
    note_changed_script(run_dir)
    with closing(make_env(args)) as env:
        agent, (state, path) = make_agent(args, env, device), load_saved(run_dir, args.snapshot)
        if (sizes := sizes_in(state["agent"])) != (own := sizes_in(agent.state_dict())):
            raise UserError(f"the run's observations and actions have the sizes {sizes}, not {own}: change --env-id")
        load_every_weight(agent, state["agent"])
        score = evaluate(agent, env, run_dir / "videos" / f"eval-{state['step']}.mp4")
    append_evaluation(args, path, state["step"], score)
    print(f"{describe(state['step'], score)}, from {path}")
    return score


def upgraded(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint of format 1, with its entries under today's paths."""
    if "<parts>" in state:
        return state
    candidates, weights = state["skew"]
    state = state | {"replay files": state["replay"], "replay.candidates": candidates, "replay.weights": weights}
    return state | {f"agent.optimizers.{part}": saved for part, saved in enumerate(state["optimizers"])}


# ---- A trained policy ----


class Policy:
    """Plays one episode at a time: call `reset` when one starts, and the policy once for each step of the world.

    `network` is the torch module that decides, and `inputs` its latest arguments: all that exporting needs.
    """

    def __init__(self, agent: Agent) -> None:
        self.network, self.args = agent.eval().requires_grad_(False), agent.args
        self.reset()
        blank = torch.zeros_like(agent.background[None], dtype=torch.uint8 if agent.pixels else torch.float32)
        self.inputs = blank, blank.clone(), *self.memory  # torch.export would take one tensor twice for one input

    def reset(self) -> None:
        self.memory = [torch.zeros(1, LatentLSTM.WIDTH) for _ in range(2)] if self.network.lstm else []

    def __call__(self, obs: Any, goal: Any) -> np.ndarray:
        """The goal is the observation to reach, and may change at any step. A batch of one gives a batch of one."""
        self.inputs = self.as_batch("observation", obs), self.as_batch("goal", goal), *self.memory
        action, *self.memory = self.network(*self.inputs)
        return action.numpy() if np.ndim(obs) > self.network.background.ndim else action[0].numpy()

    def as_batch(self, name: str, values: Any) -> Tensor:
        shape, pixels, given = tuple(self.network.background.shape), self.network.pixels, np.asarray(values)
        array = np.moveaxis(given, -1, -3) if pixels and given.ndim > 2 and given.shape[-1] == 3 else given
        if array.shape not in (shape, (1, *shape)) or (pixels and array.dtype != np.uint8):
            wanted = f"uint8 of shape {shape}, or with its channels last" if pixels else f"of shape {shape}"
            raise UserError(f"the {name} is {given.dtype} of shape {given.shape}: make it {wanted}")
        if not np.isfinite(array).all():
            raise UserError(f"the {name} is not finite: mend the world")
        return torch.from_numpy(np.array(array, np.uint8 if pixels else np.float32, order="C")).view(1, *shape)


class GoalEnvPolicy(Policy):
    """Plays a Gymnasium goal environment as it is: once a step, on its observation or frame, with a goal alike."""

    def __init__(self, agent: Agent, repeat: int, bounds: list[Any], dtype: str) -> None:
        super().__init__(agent)
        self.repeat, self.bounds = repeat, np.array(bounds, dtype)

    def reset(self) -> None:
        super().reset()
        self.steps = 0

    def __call__(self, obs: Any, goal: Any) -> np.ndarray:
        if self.steps % self.repeat == 0:
            if self.network.pixels:
                seen, wanted = (resized(frame, self.args.image_size) for frame in (obs, goal))
            else:
                seen, wanted = (np.append(part, obs["observation"]) for part in (obs["achieved_goal"], goal))
            self.action = scaled(super().__call__(seen, wanted), *self.bounds)
        self.steps += 1
        return self.action.copy()


def sizes_in(weights: dict[str, Tensor]) -> tuple[tuple[int, ...], int]:
    """The shape of an observation, and the size of an action."""
    action_size = weights["critics.0.weight"].shape[1] - weights["policy.0.weight"].shape[1]
    return tuple(weights["background"].shape), action_size


def load_policy(source: str | Path) -> Policy:
    """The policy of a run directory, or of a file of weights in one. docs/skewfit.md shows its use."""
    run_dir, args, weights = trained_run(source)
    extra_size = weights["policy.0.weight"].shape[1] - 2 * len(weights["latent_mean"])
    with torch.random.fork_rng(devices=[]):
        agent = Agent(*sizes_in(weights), args, torch.device("cpu"), extra_size)
    load_every_weight(agent, weights)
    if not is_gymnasium(args.env_id):
        return Policy(agent)
    return GoalEnvPolicy(agent, **json.loads((run_dir / "actions.json").read_bytes()))


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        try:
            (evaluate_saved if args.eval_only else train)(args)
        except WorldError as error:
            raise UserError(error) from error


if __name__ == "__main__":
    main()
