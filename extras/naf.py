"""NAF: Q-learning with continuous actions (Gu et al., 2016, https://arxiv.org/abs/1603.00748), and the composition of
two such policies (Haarnoja et al., 2018, https://arxiv.org/abs/1803.06773).

    python extras/naf.py --env-id ArmColumn-v0 --run-dir runs/column
    python extras/naf.py --env-id ArmRow-v0 --run-dir runs/row
    python extras/naf.py --combine runs/column runs/row

docs/extras.md has the results.
"""

import copy
import importlib.util
import json
import math
import pickle
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, Literal

import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from common import UserError
from common.replay import Batch, Replay
from common.video import write_video
from solorl_tasks.opening import open_env
from solorl_tasks.vetting import vet


@dataclass
class Args:
    """Train a NAF policy, or combine two."""

    preset: Literal["fast", "debug"] = "fast"  # debug is a smoke test
    seed: int = 1  # the seed of the whole run
    device: str = "auto"  # auto (CUDA if present), cpu, cuda:N or mps
    run_dir: str | None = None  # a new folder for the run's files
    env_id: str | None = None  # any id with continuous actions; by default ArmColumn-v0, or ArmCrossing-v0 to combine
    max_episode_steps: int = 0  # the time limit; 0 takes the environment's own
    combine: tuple[str, str] | None = None  # two run directories, whose policies are joined with no more training
    rule: Literal["sum", "average"] = "sum"  # act at the peak of the summed Q functions, or average the two actions
    total_timesteps: int = 10_000  # environment steps, with an update after each
    learning_starts: int = 1_000  # steps of random actions before the first update
    eval_every: int = 2_500  # steps between evaluations; the last step always has one
    num_eval_episodes: int = 50  # episodes per evaluation
    hidden_dim: int = 128  # the width of the network
    batch_size: int = 128  # transitions per update
    learning_rate: float = 4e-3  # Adam's first learning rate, which falls to zero
    gamma: float = 0.0  # the discount; 0 takes 0.5 on the arm, and 0.97 elsewhere
    tau: float = 0.02  # how far the target moves in an update
    mean_decay: float = 0.15  # pulls mu toward 0. Where Q is flat, mu would drift to a bound, and stay there
    epsilon: float = 0.5  # the share of uniform actions. A quadratic fitted only around a wrong mu confirms it
    noise: float = 0.4  # the deviation of exploration, for actions from -1 to 1


PRESETS: dict[str, dict[str, Any]] = {
    "fast": {},
    "debug": dict(preset="debug", total_timesteps=150, learning_starts=100, num_eval_episodes=2, hidden_dim=16),
}
MAY_BE_ZERO, PRINTED = (
    ("seed", "max_episode_steps", "learning_starts", "gamma", "mean_decay", "epsilon", "noise"),
    ("eval/episodic_return", "eval/success_rate"),
)


# ---- NAF, and composition. B is the batch, and A the size of an action ----


class NAF(nn.Module):
    """Q(s, a) = V(s) - (a - mu(s))' P(s) (a - mu(s)) / 2, so the best action is mu, and its value is V."""

    def __init__(self, obs_dim: int, action_dim: int, width: int) -> None:
        super().__init__()
        # Without the norm, large values would need large features, which saturate mu.
        layers = nn.Linear(obs_dim, width), nn.ReLU(), nn.Linear(width, width), nn.LayerNorm(width), nn.ReLU()
        self.trunk = nn.Sequential(*layers)
        self.value, self.mean, self.factor = (nn.Linear(width, size) for size in (1, action_dim, action_dim**2))

    def parts(self, obs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """V, [B], mu, [B, A], and P = L L', [B, A, A]. L is lower triangular, with a positive diagonal."""
        features = self.trunk(obs)
        raw = self.factor(features).unflatten(1, (self.mean.out_features, -1))
        factor = raw.tril(-1) + F.softplus(raw.diagonal(dim1=1, dim2=2)).diag_embed()
        return self.value(features)[:, 0], self.mean(features).tanh(), factor @ factor.mT

    def q(self, obs: Tensor, action: Tensor) -> Tensor:
        value, mean, precision = self.parts(obs)
        offset = (action - mean)[..., None]
        return value - (offset.mT @ precision @ offset)[:, 0, 0] / 2

    def forward(self, obs: Tensor) -> Tensor:
        return self.mean(self.trunk(obs)).tanh()


def td_loss(online: NAF, target: NAF, batch: Batch) -> Tensor:
    """The best next value is V, with no search over actions. A batch's discount is 0 after a terminal."""
    with torch.no_grad():
        wanted = batch.reward + batch.discount * target.parts(batch.next_obs["state"][:, 0])[0]
    return F.mse_loss(online.q(batch.obs["state"][:, 0], batch.action), wanted)


class Combination(nn.Module):
    """Each policy's P says along which directions of the action it cares, so the sum lets the other have the rest."""

    def __init__(self, first: NAF, second: NAF, rule: str) -> None:
        super().__init__()
        self.first, self.second, self.rule = first, second, rule

    def forward(self, obs: Tensor) -> Tensor:
        (_, mu1, p1), (_, mu2, p2) = self.first.parts(obs), self.second.parts(obs)
        if self.rule == "average":
            return (mu1 + mu2) / 2
        return torch.linalg.solve(p1 + p2, p1 @ mu1[..., None] + p2 @ mu2[..., None])[..., 0].clamp(-1, 1)


# ---- Training and evaluation ----


@torch.no_grad()
def act(policy: nn.Module, obs: np.ndarray, args: Args) -> Tensor:
    return policy(torch.tensor(obs, device=args.device)[None])[0].cpu()


def train(args: Args, env: gym.Env, run: "Run") -> tuple[NAF, Any]:
    (obs_dim, action_dim), eval_env = sizes(env), make_env(args)
    online = NAF(obs_dim, action_dim, args.hidden_dim).to(args.device)
    target, optimizer = copy.deepcopy(online), torch.optim.Adam(online.parameters(), args.learning_rate, fused=True)
    capacity = 2 * args.total_timesteps + 1  # a row for each step, and for each reset
    replay = Replay(capacity, dict(state=torch.zeros(obs_dim)), action_dim, gamma=args.gamma, device=args.device)
    obs, _ = env.reset(seed=args.seed)
    replay.start_episode(dict(state=torch.tensor(obs)))
    for step in range(1, args.total_timesteps + 1):
        if step <= args.learning_starts or torch.rand(()) < args.epsilon:
            action = 2 * torch.rand(action_dim) - 1
        else:
            action = (act(online, obs, args) + args.noise * torch.randn(action_dim)).clamp(-1, 1)
        obs, reward, terminated, truncated, _ = env.step(action.numpy())
        replay.add(action, float(reward), dict(state=torch.tensor(obs)), terminated)
        if terminated or truncated:
            obs, _ = env.reset()
            replay.start_episode(dict(state=torch.tensor(obs)))

        metrics = {}
        if step == args.learning_starts + 1:  # V starts at its mean, or Q would get there by pushing mu to a bound
            batch = replay.sample(1024)
            for network in (online, target):
                network.value.bias.data.copy_(batch.reward.mean() / (1 - batch.discount.mean()).clamp(min=0.01))
        if step > args.learning_starts:
            optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - (step - 1) / args.total_timesteps)
            optimizer.zero_grad()
            loss = td_loss(online, target, batch := replay.sample(args.batch_size))
            drift = online.mean(online.trunk(batch.obs["state"][:, 0])).square().mean()
            (loss * (1 + args.mean_decay * (drift - drift.detach()))).backward()  # so one weight suits all rewards
            optimizer.step()
            for slow, fast in zip(target.parameters(), online.parameters(), strict=True):
                slow.data.lerp_(fast.data, args.tau)
            metrics["losses/td_loss"] = loss.item()
            check({"training diverged: lower --learning-rate": not loss.isfinite()})
        if step % args.eval_every == 0 or step == args.total_timesteps:
            score, episodes = evaluate(online, eval_env, args)
            run.log(step, metrics | score)
    return online, episodes


def evaluate(policy: nn.Module, env: gym.Env, args: Args, film: list[Any] | None = None) -> tuple[Any, Any]:
    """The score on fixed seeds, and each episode's observations. Success counts at an episode's last step."""
    episodes, returns, infos = [], np.zeros(args.num_eval_episodes), []
    for number in range(args.num_eval_episodes):
        seen, done = [env.reset(seed=2**32 + number)[0]], False  # beyond the seeds of training
        while not done:
            obs, reward, terminated, truncated, info = env.step(act(policy, seen[-1], args).numpy())
            seen, done = [*seen, obs], terminated or truncated
            returns[number] += reward
            if film is not None and number < 4:
                film.append(env.render())
        episodes.append(np.stack(seen))
        infos.append(info)
    score = {"eval/episodic_return": returns.mean()}
    for key, tag in dict(success="success_rate", is_success="success_rate", distance="final_distance").items():
        score |= {f"eval/{tag}": np.mean([info.get(key, 0) for info in infos])} if key in info else {}
    return {tag: float(value) for tag, value in score.items()}, episodes


def combine(args: Args, env: gym.Env, first: NAF, second: NAF, run: "Run") -> tuple[Combination, Any]:
    """Plays the combination, and beside it each policy alone and the other rule."""
    policies = {rule: Combination(first, second, rule) for rule in ("sum", "average")}
    film: list[Any] | None = [] if env.render_mode else None
    score, episodes = evaluate(policies[args.rule], env, args, film)
    for name, policy in dict[str, nn.Module](first=first, second=second, **policies).items():
        score |= {tag.replace("eval", name): value for tag, value in evaluate(policy, env, args)[0].items()}
    with torch.no_grad():  # what each policy believes that the compromise costs it, a step
        obs = torch.tensor(np.concatenate(episodes), device=args.device)
        for name, part in dict(first=first, second=second).items():
            score[f"{name}/advantage"] = (part.q(obs, policies[args.rule](obs)) - part.parts(obs)[0]).mean().item()
    run.log(args.total_timesteps, score)
    if film:
        write_video(run.dir / "combined.mp4", film, fps=env.metadata.get("render_fps", 30))
    return policies[args.rule], episodes


# ---- Environments ----


class Arm(gym.Env):
    """Three links in a plane. An action turns each joint, and the reward falls with the tip's distance from its aim."""

    LINKS, CROSSING = np.array([0.4, 0.35, 0.25]), np.array([0.4, -0.6])  # the column's x, and the bottom row's y
    metadata: ClassVar = dict(render_modes=["rgb_array"], render_fps=15)  # type: ignore[misc]

    def __init__(self, axes: list[int], render_mode: str | None = None) -> None:
        self.axes, self.render_mode = axes, render_mode
        self.observation_space, self.action_space = gym.spaces.Box(-1, 1, (8,)), gym.spaces.Box(-1, 1, (3,))

    def observe(self) -> np.ndarray:
        """The direction of each link, and last the tip."""
        directions = np.stack([np.cos(self.angles.cumsum()), np.sin(self.angles.cumsum())], axis=1)
        self.joints = (self.LINKS[:, None] * directions).cumsum(0)
        return np.append(directions, self.joints[-1]).astype(np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.angles = self.np_random.uniform(-np.pi, np.pi, 3)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.angles = self.angles + 0.1 * action
        obs = self.observe()
        distance = float(np.linalg.norm((self.joints[-1] - self.CROSSING)[self.axes]))
        reward = -3 * distance - 0.01 * float(action @ action)
        return obs, reward, False, False, dict(success=distance < 0.05, distance=distance)

    def render(self) -> Any:
        pen = ImageDraw.Draw(image := Image.new("RGB", (240, 240), "white"))
        (x, y), *points = (120 + np.array([self.CROSSING, (0, 0), *self.joints]) * [110, -110]).tolist()
        for line in ((x, 0, x, 240), (0, y, 240, y)):
            pen.line(line, "orange", 2)
        pen.line([tuple(point) for point in points], "navy", 6, joint="curve")
        return np.asarray(image)


# Short episodes keep each policy's data spread along its line, so that it also knows the part near the crossing.
for aim, axes, limit in (("Column", [0], 40), ("Row", [1], 40), ("Crossing", [0, 1], 100)):
    gym.register(f"Arm{aim}-v0", Arm, max_episode_steps=limit, kwargs=dict(axes=axes))  # type: ignore[arg-type]


def make_env(args: Args, vetted: bool = False) -> gym.Env:
    """With flat float observations, flat actions from -1 to 1, and a time limit."""
    # It observes numbers, and asks for frames only to film a combination.
    settings = SimpleNamespace(**vars(args), env_kwargs="{}", obs_keys="", encoder_type="state", capture_video=False)
    if vetted:
        vet(settings)
    env = open_env(settings, camera_size=0)
    if args.combine and "rgb_array" in env.metadata.get("render_modes", ()):
        env.close()
        settings.capture_video = True
        env = open_env(settings, camera_size=0)
    box: Any = env.action_space
    is_continuous = isinstance(box, gym.spaces.Box) and box.dtype.kind == "f" and box.is_bounded()
    check({f"{args.env_id} has the actions {box}: NAF needs a bounded Box of floats": not is_continuous})
    env = gym.wrappers.DtypeObservation(gym.wrappers.FlattenObservation(env), np.float32)

    def scaled(action: np.ndarray) -> np.ndarray:
        return (box.low + (action.reshape(box.shape) + 1) / 2 * (box.high - box.low)).clip(box.low, box.high)

    return gym.wrappers.TransformAction(env, scaled, gym.spaces.Box(-1, 1, (box.low.size,)))


def sizes(env: gym.Env) -> tuple[int, int]:
    return gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)


# ---- The command line and the run's files ----


def load_naf(run_dir: str, env: gym.Env, args: Args) -> NAF:
    try:
        weights = torch.load(Path(run_dir, "weights.pt"), weights_only=True)
        network = NAF(*sizes(env), len(weights["trunk.0.bias"]))
        network.load_state_dict(weights)
    except (OSError, EOFError, KeyError, RuntimeError, pickle.UnpicklingError):
        sys.exit(f"error: {run_dir} has no policy for {args.env_id}: give a finished training run with its spaces")
    return network.to(args.device)


def picture(episodes: Any, env: gym.Env) -> Any:
    """The paths of the arm's tip, or else the first episode's observations."""
    axes = (figure := importlib.import_module("matplotlib.figure").Figure(figsize=(4, 4), layout="tight")).subplots()
    if not isinstance(env.unwrapped, Arm):
        axes.plot(episodes[0])
        axes.set(xlabel="step", ylabel="observations")
        return figure
    axes.axvline(Arm.CROSSING[0], color="orange")
    axes.axhline(Arm.CROSSING[1], color="orange")
    for obs in episodes[:20]:
        axes.plot(*obs[:, -2:].T, color="navy", linewidth=0.7, marker="o", markevery=[-1], markersize=3)
    axes.set(xlim=(-1, 1), ylim=(-1, 1), aspect=1, title="The tip's paths, and their ends")
    return figure


def check(problems: dict[str, Any]) -> None:
    for message in (message for message, applies in problems.items() if applies):
        sys.exit(f"error: {message}")


def parse_args(argv: list[str] | None) -> Args:
    """Twice, since the preset gives the other flags their defaults."""
    args = tyro.cli(Args, args=argv, default=Args(**PRESETS[tyro.cli(Args, args=argv).preset]))
    for name, value in vars(args).items():
        if type(value) in (int, float) and not (0 < value < 2**32 or (value == 0 and name in MAY_BE_ZERO)):
            lowest = "at least 0" if name in MAY_BE_ZERO else "above 0"
            sys.exit(f"error: --{name.replace('_', '-')} must be {lowest}, and below 2 ** 32")
    check({'this script needs more packages: pip install -e ".[extras]"': not importlib.util.find_spec("matplotlib")})
    args.device = args.device.replace("auto", "cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=args.device).item()
    except (RuntimeError, AssertionError, ImportError):
        sys.exit(f"error: device {args.device} does not work here: use --device cpu")
    torch.set_num_threads(1)
    torch.manual_seed(args.seed)
    return args


class Run:
    """A new run directory, and its logs."""

    def __init__(self, args: Args, **facts: Any) -> None:
        name = Path(__file__).stem
        self.dir, self.started = Path(args.run_dir or f"runs/{name}__{args.seed}__{time.time_ns()}"), time.monotonic()
        try:
            self.dir.mkdir(parents=True, exist_ok=True)
            with (self.dir / "args.json").open("x") as file:
                json.dump(vars(args) | dict(exp_name=name, **facts), file, indent=2)
        except OSError as error:
            sys.exit(f"error: cannot start a run in {self.dir} ({error.strerror}): give a new --run-dir")
        self.writer = SummaryWriter(self.dir)

    def log(self, step: int, values: dict[str, float]) -> None:
        check({"training diverged: lower --learning-rate": not all(map(math.isfinite, values.values()))})
        with (self.dir / "metrics.jsonl").open("a") as file:
            print(json.dumps(dict(step=step, seconds=round(time.monotonic() - self.started, 2)) | values), file=file)
        for tag, value in values.items():
            self.writer.add_scalar(tag, value, step)
        print(f"step {step}: " + ", ".join(f"{tag} {values[tag]:.3f}" for tag in PRINTED if tag in values), flush=True)

    def finish(self, network: nn.Module, figure: Any) -> None:
        torch.save({name: weight.cpu() for name, weight in network.state_dict().items()}, self.dir / "weights.pt")
        figure.savefig(self.dir / "result.png")
        self.writer.close()
        print(f"files in {self.dir}")


@contextmanager
def refusals() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        sys.exit(f"error: {error}")


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    check({"--gamma, --tau and --epsilon must be at most 1": max(args.gamma, args.tau, args.epsilon) > 1})
    is_budget = args.learning_starts < args.total_timesteps <= 1e7
    check({"--total-timesteps must lie between --learning-starts and ten million": not is_budget})
    check({"--rule has no effect without --combine: add that, or drop it": args.rule != "sum" and not args.combine})
    args.env_id = args.env_id or ("ArmCrossing-v0" if args.combine else "ArmColumn-v0")
    with refusals(), make_env(args, vetted=True) as env:
        args.gamma = args.gamma or (0.5 if isinstance(env.unwrapped, Arm) else 0.97)
        policy: nn.Module
        if args.combine:
            (first, second), args.total_timesteps = (load_naf(run_dir, env, args) for run_dir in args.combine), 0
            # The sources are a record, and not a setting: the report would keep each seed's combination apart.
            policy, episodes = combine(args, env, first, second, run := Run(args, combine=True))
            (run.dir / "sources.json").write_text(json.dumps(args.combine))
        else:
            policy, episodes = train(args, env, run := Run(args))
        run.finish(policy, picture(episodes, env))


if __name__ == "__main__":
    main()
