"""One policy for many bodies and tasks, by behaviour cloning (Furuta et al., 2022, https://arxiv.org/abs/2211.14296).

    python bc_transformer.py

Top to bottom:
- Settings: `Args`, the presets and the suites. A new field is a new flag.
- Networks, and `cloning_loss`.
- Agent: its `forward` is the whole loss. A network, optimiser or counter that is an attribute of it is saved.
- Training: `Dataset`, `Learner.update` and `train`. Then `evaluate`.
- Environment: `Robot`, `Pair`, `record` and the `Tokenizer`. The bodies and their experts are in solorl_tasks/.
- Below the ruled line, the command line, the run directory, files of episodes, torchrun and `load_policy`.

docs/bc_transformer.md has the scores, and where the presets depart from the paper.
"""

import copy
import hashlib
import math
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from itertools import chain, product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
import tyro
from PIL import Image, ImageDraw
from torch import Tensor, nn

from common.episodes import find_archives
from common.replay import free_bytes
from common.video import choose_renderer, write_video
from solorl_tasks.bodies import VARIANTS, WORLD, Arrays, Family, Scene, at_rest, cross, shrink
from solorl_tasks.bodies_ant import Ant
from solorl_tasks.bodies_arm import Arm
from solorl_tasks.bodies_worm import Worm
from solorl_tasks.gym_data import Demonstrations, find_datasets

# ---- Settings ----

# An interval beside a type is checked. A plain int or float may have any value.
Count = Annotated[int, "[0, inf)"]
Size = Annotated[int, "[1, inf)"]
Weight = Annotated[float, "[0, inf)"]
Positive = Annotated[float, "(0, inf)"]
Share = Annotated[float, "[0, 1]"]


@dataclass
class Args:
    """Clone experts on many pairs of a body and a task into one policy."""

    # Run
    preset: Literal["fast", "paper", "debug"] = "fast"  # fast learns in minutes on a CPU; debug is a smoke test
    exp_name: str = Path(__file__).stem  # the name of this experiment
    seed: Count = 1  # the seed of the whole run; -1 draws one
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
    transitions: Size = 4_000  # the most rows to train on from each pair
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


def each_pair(bodies: str, tasks: str) -> list[str]:
    return ["/".join(names) for names in product(bodies.split(), tasks.split())]


FAMILIES: dict[str, type[Family]] = {"arm": Arm, "ant": Ant, "worm": Worm}
ARM_TASKS, ANT_TASKS = "reach elbow twister", "reach touch"
SUITES = {  # pairs to train on, and pairs to hold out
    "arms": (
        each_pair("arm2 arm3 arm4 arm6 arm7 arm3-size arm4-missing arm4-mass arm6-size", ARM_TASKS),
        each_pair("arm5 arm8 arm5-mass arm5-size arm6-missing", ARM_TASKS)
        + each_pair("arm4 arm6 arm7 arm5 arm8 arm6-missing", "twister-wrist"),
    ),
    "ants": (
        [*each_pair("ant2 ant3 ant4 ant6 ant3-missing ant3-mass ant4-size", ANT_TASKS), "ant6-mass/touch"],
        [*each_pair("ant5 ant5-missing ant6-size", ANT_TASKS), "ant6-mass/reach"],
    ),
    "pushers": (each_pair("ant4 ant5 ant4-size", "push"), each_pair("ant8 ant10-size ant12", "push")),
    "worms": (each_pair("worm4 worm5 worm6 worm7", "reach"), each_pair("worm8 worm10 worm12 worm16", "reach")),
}
SUITES["arms+ants"] = (SUITES["arms"][0] + SUITES["ants"][0], SUITES["arms"][1] + SUITES["ants"][1])


# ---- Networks ----
# A row has L tokens of F features: one for each actuator, other limb, object and goal. B is the batch.
# Both networks take tokens, [B, L, F], that are zero where `real`, [B, L], is false, and give a number for each.


class Layer(nn.Module):
    """Self-attention and a feed-forward layer, each followed by its norm."""

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.heads, width, hidden = args.num_heads, args.width, args.feedforward_width
        self.project, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, hidden), nn.Linear(hidden, width)
        self.attention_norm, self.feedforward_norm = nn.LayerNorm(width), nn.LayerNorm(width)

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
        self.places, inputs, width = args.max_tokens, args.max_tokens * FEATURES[args.goals], args.mlp_width
        self.layers = nn.Sequential(
            nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, self.places)
        )

    def forward(self, tokens: Tensor, real: Tensor) -> Tensor:
        spare = self.places - tokens.shape[1]
        return F.pad(self.layers(F.pad(tokens, (0, 0, 0, spare)).flatten(1)), (0, -spare))


# ---- Loss ----


class Batch(NamedTuple):
    tokens: Tensor  # [B, L, F]; padding may hold anything
    real: Tensor  # [B, L]; false for padding
    actions: Tensor  # [B, L]
    acts: Tensor  # [B, L]; true for the actuators' tokens


def cloning_loss(predicted: Tensor, batch: Batch) -> Tensor:
    """[B]: half the squared error, averaged over each row's actuators."""
    return (predicted - batch.actions).where(batch.acts, 0).square().sum(1) / (2 * batch.acts.sum(1))


# ---- Agent ----


class Agent(nn.Module):
    """Its weights are all that `load_policy` needs, since the settings of the network are among them."""

    trained_pairs: Tensor
    mean: Tensor
    deviation: Tensor

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args, features = args, FEATURES[args.goals]
        self.network = (MLP if args.network == "mlp" else Transformer)(args)  # what the learner's Adam trains
        self.average = copy.deepcopy(self.network).requires_grad_(False)  # what acts
        self.design, self.trained_pairs = nn.Buffer(as_tensor(design_of(args))), nn.Buffer(as_tensor([]))
        self.mean, self.deviation = nn.Buffer(torch.zeros(features)), nn.Buffer(torch.ones(features))

    def fit_normalizer(self, tokens: Tensor) -> None:
        """The floor keeps a feature that hardly varies in the data from swamping the others on a new body."""
        self.mean, self.deviation = tokens.mean(0), tokens.std(0, correction=0).clamp(min=0.3)

    def predict(self, network: nn.Module, tokens: Tensor, real: Tensor) -> Tensor:
        return network(((tokens - self.mean) / self.deviation).where(real[..., None], 0), real).tanh()

    def forward(self, batches: list[Batch]) -> Tensor:
        """The loss."""
        losses = [cloning_loss(self.predict(self.network, batch.tokens, batch.real), batch) for batch in batches]
        return torch.cat(losses).mean()

    @torch.inference_mode()
    def act(self, tokenizer: "Tokenizer", scene: Scene) -> np.ndarray:
        """An action between -1 and 1 for each of N states and A actuators, [N, A]."""
        tokens = torch.from_numpy(tokenizer(scene)).to(self.mean.device)
        actions = self.predict(self.average, tokens, tokens.new_ones(tokens.shape[:2], dtype=torch.bool))
        return actions[:, : tokenizer.robot.model.nu].numpy(force=True)

    def restore(self, state: dict[str, Tensor]) -> None:
        self.trained_pairs = torch.empty_like(state["trained_pairs"], device=self.mean.device)  # of any length
        load_every_weight(self, state | {"design": self.design})  # the file's may be older than a setting


# ---- Training ----


class Dataset:
    """All rows, without padding, from those with the fewest tokens to those with the most."""

    GROUPS = 2

    def __init__(self, tokens: Tensor, actions: Tensor, sizes: list[tuple[int, int]], batch_size: int) -> None:
        """The tokens of all rows, [N, F], and an action for each, [N]. A row's sizes are its tokens and actuators."""
        self.tokens, self.actions, self.rows, self.batch_size = tokens, actions, len(sizes), batch_size
        self.lengths, self.actuators = torch.tensor(sizes, device=tokens.device).T
        self.starts, self.host_lengths = self.lengths.cumsum(0) - self.lengths, [length for length, _ in sizes]

    def sample(self, rank: int = 0, processes: int = 1) -> list[Batch]:
        """Uniform rows, in groups that are each padded only to their own longest.

        Row i of a batch comes from the i-th equal slice of the data, so the groups have the same shapes every time.
        """
        device, size, batches = self.tokens.device, self.batch_size, []
        draws = torch.arange(size, device=device) * self.rows + torch.randint(self.rows, (size,), device=device)
        last = rank - processes
        for rows in (draws // size)[rank::processes, None].chunk(self.GROUPS):
            last += len(rows) * processes
            places = torch.arange(self.host_lengths[((last + 1) * self.rows - 1) // size], device=device)
            index = (self.starts[rows] + places).clamp(max=len(self.tokens) - 1)
            real, acts = places < self.lengths[rows], places < self.actuators[rows]
            batches.append(Batch(self.tokens[index], real, self.actions[index], acts))
        return batches


class Learner:
    """All that changes during training. A checkpoint holds every other attribute of it, and of what it holds."""

    NOT_SAVED = ("team", "pairs", "dataset", "weights", "loss", "losses")

    def __init__(self, args: Args, team: "Team", pairs: list["Pair"], dataset: Dataset) -> None:
        self.args, self.team, self.pairs, self.dataset = args, team, pairs, dataset
        self.checksums = {pair.name: Episode.joined(pair.tests + pair.lessons).fingerprint() for pair in pairs}
        self.step, self.eval_due, self.score, self.best = 0, bool(args.init_from), dict[str, float](), -math.inf
        self.agent = Agent(args)
        if args.init_from and not has_checkpoint(args.run_dir):
            start_from(self.agent, args.init_from)
        elif args.normalize:
            self.agent.fit_normalizer(self.dataset.tokens)
        trained = from_tensor(self.agent.trained_pairs) + [pair.name for pair in pairs if pair.lessons]
        self.agent.trained_pairs = as_tensor(trained)
        self.agent.to(team.device)
        self.weights = list(self.agent.network.parameters())
        self.optimizer = torch.optim.Adam(self.weights, args.learning_rate, fused=True)
        self.loss: Any = self.agent
        if team.size > 1:
            self.loss = nn.parallel.DistributedDataParallel(self.agent, broadcast_buffers=False)
        if args.compile:
            self.loss = torch.compile(self.loss, mode="reduce-overhead", fullgraph=team.size == 1)

    def update(self) -> Tensor:
        """One step of Adam. Whatever is put into `self.losses` is logged."""
        args, self.step = self.args, self.step + 1
        if args.compile:
            torch.compiler.cudagraph_mark_step_begin()
        loss = self.loss(self.dataset.sample(self.team.rank, self.team.size))
        loss.backward()
        self.losses: dict[str, Tensor] = dict(loss=loss.detach())
        nn.utils.clip_grad_value_(self.weights, args.grad_clip)
        self.optimizer.param_groups[0]["lr"] = args.learning_rate * min(1, self.step / max(1, args.warmup))
        self.optimizer.step()
        self.optimizer.zero_grad()
        with torch.no_grad():
            rate = max(1 / args.policy_average, 10 / (self.step + 9))  # a young average soon forgets its start
            torch._foreach_lerp_(list(self.agent.average.parameters()), list[Tensor](self.weights), rate)
        if self.log_due:
            self.team.require_agreement(self.agent.network)
            self.losses = {name: self.team.mean(value.detach()) for name, value in self.losses.items()}
        return self.losses["loss"]

    @property
    def log_due(self) -> bool:
        return self.step % self.args.log_every == 0 or self.step == self.args.total_timesteps

    @property
    def finished(self) -> bool:
        return self.step >= self.args.total_timesteps and not self.eval_due

    def state_dict(self, run_dir: Path) -> dict[str, Any]:
        return State(self).save(run_dir)

    def prune(self, run_dir: Path) -> None:
        State(self).prune(run_dir)

    def load_state_dict(self, state: dict[str, Any], run_dir: Path) -> None:
        """Format 1 has the same names, so it needs no upgrade."""
        if changed := state["checksums"].items() ^ self.checksums.items():
            where = f"{min(changed)[0]} in {self.args.data_dir or 'the cache'}"
            raise UserError(f"{where} has changed since the run began: restore it, or use another --run-dir")
        self.agent.restore(state["agent"])
        State(self).load(state | {"agent": self.agent.state_dict()}, run_dir)


def train_step(learner: Learner, run: "Run") -> None:
    args = learner.args
    with run.timing("update"):
        learner.team.share(True)  # under torchrun, the other processes then update too
        learner.update()
    if learner.log_due:
        require_finite(**learner.losses)
        run.log({f"losses/{name}": value.item() for name, value in learner.losses.items()})
    if args.keep_every and learner.step % args.keep_every == 0:
        run.keep_weights(f"snapshots/{learner.step}.pt")
    learner.eval_due = learner.step == args.total_timesteps or learner.step % (args.eval_every or math.inf) == 0


def train(args: Args) -> dict[str, float]:
    """Train, or resume, and return the last evaluation."""
    check_settings(args, free={"total_timesteps"})  # before any time is spent on recording
    with (team := Team(set_up(args))).assembled():
        start, learner = time.monotonic(), make_learner(args, team)
        collecting = time.monotonic() - start
        if team.rank:
            assist(learner)
            return {}
        announce(learner)
        with leading(learner) as run:
            run.started -= collecting
            run.seconds["time/collect"] = run.seconds.get("time/collect", 0) + collecting
            while not learner.finished:
                if learner.eval_due:
                    record_evaluation(learner, run)
                else:
                    train_step(learner, run)
                run.safe_point()
    print_table(learner.agent, learner.pairs, learner.score)
    print(f"{describe(learner.step, learner.score)}, files in {run.dir}")
    return learner.score


# ---- Evaluation ----

SPLITS = ("seen", "new_body", "new_task", "new_both")
POLICIES = ("eval", "expert", "random")  # as tags begin; the first is the learner
Hook = Callable[[], None]


def body_of(pair: str) -> str:
    return pair.rpartition("/")[0] or pair


def task_of(pair: str) -> str:
    return pair.rpartition("/")[2]


def split_of(pair: str, trained: list[str]) -> str:
    if pair in trained:
        return "seen"
    if body_of(pair) in map(body_of, trained):
        return "new_task"
    return "new_body" if task_of(pair) in map(task_of, trained) else "new_both"


def examine(agent: Agent, pair: "Pair", each_step: Hook) -> tuple[dict[str, Arrays], "Episode"]:
    """Each policy's outcomes on the pair's tests, and an episode of the learner's to show."""
    tokenizer = Tokenizer(pair.robot, agent.args)

    def learned(scene: Scene) -> np.ndarray:
        each_step()
        return agent.act(tokenizer, scene)

    errors = [np.square(learned(pair.robot.observe(test.states, test.goals)) - test.actions) for test in pair.tests]
    (outcomes, shown), imitation = pair.trial(learned), dict(action_error=np.concatenate(errors))
    return dict(eval=outcomes | imitation) | (pair.references if outcomes else {}), shown


def evaluate(agent: Agent, pairs: list["Pair"], video: Path | None, each_step: Hook = lambda: None) -> dict[str, float]:
    """Scores by pair, and their means over each split and over each family's seen bodies."""
    means, returns, shown = defaultdict(list), [], {}
    for pair in pairs:
        with own_random_numbers(agent.args):
            outcomes, episode = examine(agent, pair, each_step)
        shown[body_of(pair.name)], split = (pair, episode), split_of(pair.name, from_tensor(agent.trained_pairs))
        groups = [f"_pairs/{pair.name}", f"_{split}"]
        if split == "seen":
            groups[1:] = ["", f"_seen_{re.split(r'[0-9/]', pair.name)[0]}"]
            returns += [*outcomes["eval"].get("episodic_return", [])]
        for policy, group in product(outcomes, groups):
            for measure, values in outcomes[policy].items():
                means[f"{policy}{group}/{measure}"].append(values.mean())
    if returns:
        means |= {"eval/episodic_return_std": [np.std(returns)], "eval/episodic_return_max": [max(returns)]}
    score = {tag: float(np.mean(values)) for tag, values in means.items()}
    require_finite(**score)
    try:
        if video:
            write_video(video, grid([film(pair, episode, each_step) for pair, episode in shown.values()]), fps=20)
    except OSError:
        each_step()  # Ctrl-C stops ffmpeg too, and the run must still save
        raise
    return score


def record_evaluation(learner: Learner, run: "Run") -> None:
    video = run.dir / "videos" / f"{learner.step}.mp4" if learner.args.capture_video else None
    # A signal may interrupt it: the evaluation is then still due after resuming.
    with run.timing("evaluate"):
        score = evaluate(learner.agent, learner.pairs, video, run.safe_point)
    learner.score, learner.eval_due = score, False
    run.log(score)
    tqdm.write(describe(learner.step, score))
    if (merit := score.get("eval/episodic_return", -score["eval/action_error"])) > learner.best:
        learner.best = merit
        run.keep_weights("best.pt")


# ---- Environment: any MuJoCo model, and episodes on it ----
# N states of a model with A actuators have G goals each. A state, [S], is time, qpos, qvel and act, joined.
# An action has an entry between -1 and 1 for each actuator.

TRAIN_STREAM, EVAL_STREAM, RANDOM_STREAM = 0, 1, 2
MEASURES = ("normalized_distance", "success_rate", "episodic_return", "episodic_length")
Policy = Callable[[Scene], np.ndarray]


class Robot:
    """A model, and the sites on it that have goals. It keeps no state between calls."""

    FIELDS = (
        *("time", "xpos", "xipos", "xmat", "cvel", "subtree_com", "xanchor", "xaxis", "site_xpos", "site_xmat"),
        *("actuator_length", "actuator_velocity", "act"),
    )

    def __init__(
        self, model: Any, goal_sites: Sequence[str] = (), goal_axes: Any = 1, goal_origins: Sequence[str] = ()
    ) -> None:
        import mujoco

        if isinstance(goal_sites, str) or isinstance(goal_origins, str):
            raise UserError("goal_sites and goal_origins are lists: put brackets around the name")
        if not model.nu:
            raise UserError("the model has no actuators: add some to its XML")
        if {getattr(model, name, model.nu) for name in ("nactuator", "nout")} != {model.nu}:  # both are new in MuJoCo 4
            raise UserError("the model has an actuator with several inputs or outputs: use one for each")
        if len(goal_sites) > GOAL_SLOTS:
            raise UserError(f"there are {len(goal_sites)} goals: give at most {GOAL_SLOTS}")
        sites = [model.site(number).name for number in range(model.nsite)]
        for name in (*goal_sites, *filter(None, goal_origins)):
            if name not in sites:
                raise UserError(f"the model has no site '{name}' for a goal: add it, or name one of {sites}")
            if model.body_mocapid[model.body_rootid[model.site(name).bodyid[0]]] >= 0:
                raise UserError(f"site '{name}' is on a mocap body, whose pose no state holds: give it joints instead")
        axes = np.asarray(goal_axes)
        if axes.shape not in ((), (3,), (len(goal_sites), 3)) or not np.isin(axes, (0, 1)).all():
            raise UserError("goal_axes must be 0 or 1 for the x, y and z of each goal: mend it")
        if not np.broadcast_to(axes, (len(goal_sites), 3)).any(1).all():
            raise UserError("a goal has no axis that counts: put a 1 in each row of goal_axes")
        self.mujoco, self.model, self.scratch = mujoco, model, mujoco.MjData(model)
        self.sites = np.array([sites.index(name) for name in goal_sites], int)
        self.origins = {goal: sites.index(name) for goal, name in enumerate(goal_origins) if name}
        self.axes, self.state_sizes = axes.astype(bool), np.cumsum([1, model.nq, model.nv])
        ranges = np.where(model.actuator_ctrllimited[:, None], model.actuator_ctrlrange, [-1.0, 1.0])
        self.ctrl_middle, self.ctrl_reach = ranges.mean(1), np.ptp(ranges, axis=1) / 2

    def to_ctrl(self, action: np.ndarray) -> np.ndarray:
        return self.ctrl_middle + self.ctrl_reach * action.clip(-1, 1)

    def visit(self, states: np.ndarray) -> Iterator[Any]:
        data = self.scratch
        for clock, qpos, qvel, act in zip(*np.split(states, self.state_sizes, axis=1), strict=True):
            data.time, data.qpos, data.qvel, data.act = clock[0], qpos, qvel, act
            data.qacc_warmstart = 0  # or a result would depend on the state before it
            yield data

    def step(self, states: np.ndarray, actions: np.ndarray, substeps: int) -> np.ndarray:
        after = np.empty_like(states)
        for row, (data, ctrl) in enumerate(zip(self.visit(states), self.to_ctrl(actions), strict=True)):
            data.ctrl = ctrl
            self.mujoco.mj_step(self.model, data, substeps)
            after[row] = state_of(data)
        return after

    def observe(self, states: np.ndarray, goals: np.ndarray) -> Scene:
        """Goals are [N, G, 3]. All else follows from the states, as positions are a substep old after `mj_step`."""
        found = {name: np.empty((len(states), *np.shape(getattr(self.scratch, name)))) for name in self.FIELDS}
        for row, data in enumerate(self.visit(states)):
            self.mujoco.mj_fwdPosition(self.model, data)
            self.mujoco.mj_fwdVelocity(self.model, data)
            for name, column in found.items():
                column[row] = getattr(data, name)
        sites = found["site_xpos"][:, self.sites]
        errors = goals - sites
        for goal, origin in self.origins.items():
            errors[:, goal] += found["site_xpos"][:, origin]
        return Scene(found, sites, errors * self.axes)


def state_of(data: Any) -> np.ndarray:
    return np.concatenate([[data.time], data.qpos, data.qvel, data.act])


class Episode(NamedTuple):
    """T steps take T + 1 rows."""

    states: np.ndarray  # [T + 1, S]
    actions: np.ndarray  # [T + 1, A]: what to do in each state
    goals: np.ndarray  # [T + 1, G, 3]
    distances: np.ndarray  # [T + 1, G]

    @classmethod
    def joined(cls, episodes: Sequence["Episode"]) -> "Episode":
        return cls(*map(np.concatenate, zip(*episodes, strict=True)))

    def fingerprint(self) -> bytes:
        """Without the distances, whose last digits depend on MuJoCo's build."""
        return hashlib.sha256(self.states.tobytes() + self.actions.tobytes() + self.goals.tobytes()).digest()


@dataclass
class Pair:
    """A body with a task."""

    name: str
    robot: Robot
    radii: np.ndarray  # [G]; an episode succeeds, and ends, when every goal is this near
    substeps: int
    horizon: int
    tests: list[Episode] = field(default_factory=list)  # never trained on
    lessons: list[Episode] = field(default_factory=list)

    def play(
        self,
        states: np.ndarray,
        goals: np.ndarray,
        policy: Policy,
        disturb: Callable[[np.ndarray], np.ndarray] = lambda actions: actions,
    ) -> list[Episode]:
        """An episode from each state, all at once."""
        live, rows = np.arange(len(states)), defaultdict(list)
        while len(live):
            scene = self.robot.observe(states, goals[live])
            actions, distances = policy(scene), scene.distances
            for number, *row in zip(live, states, actions, goals[live], distances, strict=True):
                rows[number].append(row)
            solved = (distances <= self.radii).all(1) & bool(len(self.radii))
            going = ~solved & (len(rows[live[0]]) <= self.horizon)
            live, states = live[going], self.robot.step(states[going], disturb(actions[going]), self.substeps)
        return [Episode(*map(np.stack, zip(*episode, strict=True))) for episode in rows.values()]

    def attempt(self, policy: Policy) -> list[Episode]:
        """The tests, from their own starts and goals. With no goal to score, only the first, for the video."""
        tests = self.tests if len(self.radii) else self.tests[:1]
        starts, goals = np.stack([test.states[0] for test in tests]), np.stack([test.goals[0] for test in tests])
        return self.play(starts, goals, policy)

    def outcomes(self, episodes: Sequence[Episode]) -> Arrays:
        """[episodes] for each measure. The reward is minus the mean distance from the goals."""
        usual_gap = np.mean([episode.distances[0] for episode in episodes], axis=0).sum() - self.radii.sum()
        rows = []
        for episode in episodes:
            gaps = (episode.distances[: self.horizon + 1] - self.radii).clip(0).sum(1)
            end = len(gaps) - 1 if gaps.all() else gaps.argmin()
            total = -episode.distances[1 : end + 1].mean(1).sum()
            rows.append((gaps[end] / max(usual_gap, self.radii.sum()), not gaps[end], total, end))
        return dict(zip(MEASURES, np.array(rows).T, strict=True))

    def trial(self, policy: Policy) -> tuple[Arrays, Episode]:
        """A policy's outcomes, of which there are none without goals, and an episode to show."""
        played = self.attempt(policy)
        return self.outcomes(played) if len(self.radii) else {}, played[0]

    def expert_outcomes(self) -> Arrays:
        return self.outcomes(self.tests)

    @cached_property
    def references(self) -> dict[str, Arrays]:
        """The outcomes as they were recorded, and under random actions."""
        rng = np.random.default_rng([zlib.crc32(self.name.encode()), RANDOM_STREAM])
        random, _ = self.trial(lambda scene: rng.uniform(-1, 1, (len(scene.sites), self.robot.model.nu)))
        return dict(expert=self.expert_outcomes(), random=random)


class GymPair(Pair):
    """One of Gymnasium's bodies. It has no goals, and is scored by its environment's own rewards."""

    def __init__(self, name: str, data: Demonstrations) -> None:
        super().__init__(name, Robot(data.model), np.empty(0), data.substeps, data.horizon)
        self.data = data

    def episode(self, states: np.ndarray, ctrl: np.ndarray, *_: Any) -> Episode:
        actions = (ctrl - self.robot.ctrl_middle) / self.robot.ctrl_reach
        return Episode(states, actions.clip(-1, 1), np.empty((len(states), 0, 3)), np.empty((len(states), 0)))

    def trial(self, policy: Policy) -> tuple[Arrays, Episode]:
        robot = self.robot
        played = self.data.play(lambda states: robot.to_ctrl(policy(robot.observe(states, np.empty((1, 0, 3))))))
        return self.data.outcomes(played), self.episode(*played[0])

    def expert_outcomes(self) -> Arrays:
        return self.data.outcomes(self.data.whole)


def family_of(pair: str) -> Family:
    if not (match := re.fullmatch(rf"({'|'.join(FAMILIES)})([1-9]\d*)(?:-({'|'.join(VARIANTS)}))?/(.*)", pair)):
        raise UserError(
            f"unknown pair '{pair}': give a suite ({', '.join(SUITES)}), or pairs such as arm4/reach or "
            f"ant5-missing/touch, whose variants are {', '.join(VARIANTS)}"
        )
    family, size, variant, task = FAMILIES[match[1]], int(match[2]), match[3], match[4]
    if size not in (sizes := family.sizes[variant == "missing" :]) or task not in family.tasks:
        raise UserError(f"no pair {pair}: its size must be {sizes[0]} to {sizes[-1]}, its task in {[*family.tasks]}")
    return family(size, variant, task)


def record(name: str, transitions: int, args: Args) -> bytes:
    """A built-in expert's file: the tests without noise, then enough noisy episodes to train on."""
    import mujoco

    family = family_of(name)
    xml, sites = family.xml(), family.tasks[family.task]
    task: dict[str, Any] = dict(goal_sites=sites, goal_axes=[[1, 1, 0]] * len(sites))
    task["goal_origins"] = [family.origins.get(family.task, "")] * len(sites)
    robot = Robot(mujoco.MjModel.from_xml_string(xml), **task)
    pair = Pair(name, robot, np.full(len(sites), family.radius), family.substeps, family.horizon)
    expert, seed = partial(family.expert, robot), zlib.crc32(name.encode())
    rng = np.random.default_rng([seed, EVAL_STREAM])
    episodes = pair.play(*family.draw(robot, args.num_eval_episodes, rng), expert)
    rng = np.random.default_rng([seed, TRAIN_STREAM])
    while transitions > 0:
        noisy = pair.play(*family.draw(robot, 16, rng), expert, lambda actions: rng.normal(actions, args.expert_noise))
        episodes, transitions = episodes + noisy, transitions - sum(len(episode.states) for episode in noisy)
    rows = Episode.joined(episodes)
    clock, qpos, qvel, _ = np.split(rows.states, robot.state_sizes, axis=1)
    arrays: dict[str, Any] = dict(xml=xml, time=clock[:, 0], qpos=qpos, qvel=qvel, ctrl=robot.to_ctrl(rows.actions))
    np.savez(content := io.BytesIO(), **arrays, **task, goals=rows.goals, goal_radii=pair.radii, horizon=pair.horizon)
    return content.getvalue()


# ---- Tokens ----

GOAL_SLOTS = 3
BLOCKS = {  # the features of a token: its limb's, its actuator's, a flag for each goal slot, and goals'
    "v1": (27, 27, GOAL_SLOTS, 10 * GOAL_SLOTS),
    "v2": (27, 27, GOAL_SLOTS, 10),
}
FEATURES = {version: sum(sizes) for version, sizes in BLOCKS.items()}


class Mount(NamedTuple):
    """Where an actuator acts."""

    body: int
    place: int  # an index into the joints, the sites and the bodies, joined
    kind: int  # 0 for a joint, 1 for a tendon, 2 for any other transmission
    limits: Sequence[float] = (0, 0)  # of its length over its gear; equal if it has none
    turns: bool = False


def mount(robot: Robot, actuator: int) -> Mount:
    model, types, target = robot.model, robot.mujoco.mjtTrn, robot.model.actuator_trnid[actuator, 0]
    transmission = types(model.actuator_trntype[actuator])
    if transmission in (types.mjTRN_JOINT, types.mjTRN_JOINTINPARENT):
        turns = model.jnt_type[target] == robot.mujoco.mjtJoint.mjJNT_HINGE
        return Mount(model.jnt_bodyid[target], target, 0, model.jnt_range[target] * model.jnt_limited[target], turns)
    if transmission == types.mjTRN_BODY:
        return Mount(target, model.njnt + model.nsite + target, 2)
    if transmission != types.mjTRN_TENDON:
        return Mount(model.site_bodyid[target], model.njnt + target, 2)
    path = model.tendon_adr[target] + np.arange(model.tendon_num[target])
    limits = model.tendon_range[target] * model.tendon_limited[target]
    if model.wrap_type[path[0]] == robot.mujoco.mjtWrap.mjWRAP_JOINT:
        joint = model.wrap_objid[path[np.abs(model.wrap_prm[path]).argmax()]]
        return Mount(model.jnt_bodyid[joint], joint, 1, limits)
    # A muscle may be written from either end, and it moves the body that is further from the root.
    site = max(model.wrap_objid[path[[-1, 0]]], key=lambda site: model.site_bodyid[site])
    return Mount(model.site_bodyid[site], model.njnt + site, 1, limits)


def join(shape: tuple[int, ...], *parts: Any) -> np.ndarray:
    """Concatenate features, [..., size], after broadcasting each to the shape."""
    return np.concatenate([np.broadcast_to(part, (*shape, np.shape(part)[-1])) for part in parts], -1, dtype=np.float32)


class Tokenizer:
    """A token for each actuator, in `ctrl` order; then for each other limb, each object and, in v2, each goal."""

    def __init__(self, robot: Robot, args: Args) -> None:
        model, self.robot, self.args = robot.model, robot, args
        mounts = [mount(robot, actuator) for actuator in range(model.nu)]
        hosts, self.places, self.kinds, self.limits, self.turns = map(np.array, zip(*mounts, strict=True))
        self.root = model.body_rootid[hosts].min()
        limbs = np.isin(model.body_rootid, model.body_rootid[hosts])
        shown = limbs | (model.body_treeid >= 0)  # scenery cannot move, and gets no token
        shown[model.site_bodyid[robot.sites]] = True
        shown[hosts] = False
        self.bodies = np.concatenate([hosts, np.flatnonzero(shown)])
        self.length = len(self.bodies) + len(robot.sites) * (args.goals == "v2")
        if limits_tokens(args) and self.length > args.max_tokens:
            raise UserError(f"the model has {self.length} tokens: train with a --max-tokens of at least that")

        robot.mujoco.mj_kinematics(model, rest := robot.mujoco.MjData(model))
        extents = np.linalg.norm(rest.geom_xpos - rest.xpos[self.root], axis=1) + model.geom_rbound
        self.scale = extents[limbs[model.geom_bodyid]].max(initial=0) or 1.0  # the unit of length
        depths, sizes = np.zeros(model.nbody), np.zeros((model.nbody, 3))
        for body in range(1, model.nbody):
            depths[body] = depths[model.body_parentid[body]] + 1
        np.maximum.at(sizes, model.geom_bodyid, model.geom_size)
        self.depths = depths[:, None] / depths[limbs].max()  # [bodies, 1]
        inertias = np.log(np.column_stack([model.body_mass, model.body_inertia]) + 1e-8) / 4
        self.body_constants = np.column_stack([self.depths, sizes / self.scale, inertias, limbs])

    def limb_features(self, data: Arrays) -> np.ndarray:
        """[N, tokens without goals, 27]"""
        bodies, origin = self.bodies, data["xpos"][:, self.root, None]
        # `cvel` lists the angular part first, and its linear part is that of the whole tree's centre of mass.
        position, (spin, drift) = data["xipos"][:, bodies], np.split(data["cvel"][:, bodies], 2, axis=-1)
        velocity = drift + np.cross(spin, position - data["subtree_com"][:, self.robot.model.body_rootid[bodies]])
        phase = 2 * np.pi * self.args.clock_hz * data["time"][:, None, None]
        return join(
            position.shape[:2],
            (position - origin) / self.scale,
            (velocity / self.scale).clip(-10, 10),
            spin,
            data["xmat"][:, bodies][..., [0, 3, 6, 1, 4, 7]],  # two columns, which never jump as angles do
            self.body_constants[bodies],
            origin[..., 2:] / self.scale,
            np.sin(phase),
            np.cos(phase),
        )

    def actuator_features(self, data: Arrays) -> np.ndarray:
        """[N, A, 27]"""
        model, (low, high) = self.robot.model, self.limits.T
        size = np.linalg.norm(model.actuator_gear, axis=1).clip(1e-8)
        gear, limited = np.where(model.actuator_gear[:, 0] < 0, -size, size), high > low
        length = data["actuator_length"] / gear
        scaled = np.where(limited, (2 * length - low - high) / (high - low + ~limited), length * ~self.turns)
        activation = np.pad(data["act"], ((0, 0), (0, 1)))[:, model.actuator_actadr]  # -1 stands for none
        speed = data["actuator_velocity"] / gear
        anchors = np.concatenate([data["xanchor"], data["site_xpos"], data["xipos"]], axis=1)
        axes = np.concatenate([data["xaxis"], data["site_xmat"][..., 2::3], data["xmat"][..., 2::3]], axis=1)
        strength = np.log1p(np.abs(size * model.actuator_gainprm[:, 0]) * self.robot.ctrl_reach) / 4
        is_servo = model.actuator_biastype > 0
        return join(
            length.shape,
            np.stack([scaled, np.sin(length) * self.turns, np.cos(length) * self.turns, speed, activation], axis=-1),
            (anchors[:, self.places] - data["xpos"][:, self.root, None]) / self.scale,
            axes[:, self.places],
            model.actuator_gear / size[:, None],
            np.eye(3)[self.kinds],
            np.column_stack([limited, high - low, strength, is_servo, self.robot.ctrl_middle, self.robot.ctrl_reach]),
            np.ones(1),
        )

    def __call__(self, scene: Scene) -> np.ndarray:
        """[N, L, F]"""
        data, count, hosts = scene.data, len(self.bodies), self.robot.model.site_bodyid[self.robot.sites]
        tokens = np.zeros((len(scene.sites), self.length, FEATURES[self.args.goals]), np.float32)
        limbs, actuators, flags, targets = np.split(tokens, np.cumsum(BLOCKS[self.args.goals][:-1]), axis=-1)  # views
        limbs[:, :count] = self.limb_features(data)
        actuators[:, : self.robot.model.nu] = self.actuator_features(data)
        sites, errors = (scene.sites - data["xpos"][:, self.root, None]) / self.scale, scene.errors / self.scale
        heading = shrink(errors, 0.1)  # nearly as clear beside a goal as far from it
        goals = join(sites.shape[:2], sites + errors, sites, heading, self.depths[hosts])  # [N, G, 10]
        for slot, host in enumerate(hosts):
            concerned = np.flatnonzero(self.bodies == host)
            flags[:, concerned, slot] = 1
            if self.args.goals == "v1":
                targets[:, concerned, slot::GOAL_SLOTS] = goals[:, slot, None]
            else:
                flags[:, count + slot, slot], targets[:, count + slot] = 1, goals[:, slot]
        return tokens


def tokenize_lessons(pairs: list[Pair], args: Args, device: torch.device) -> Dataset:
    tokenizers = [Tokenizer(pair.robot, args) for pair in pairs]
    counts = [min(args.transitions, sum(len(lesson.states) for lesson in pair.lessons)) for pair in pairs]
    total = sum(count * tokenizer.length for count, tokenizer in zip(counts, tokenizers, strict=True))
    require_memory(total * (FEATURES[args.goals] + 1), "--transitions", device)
    tokens, labels, sizes, end = torch.empty(total, FEATURES[args.goals]), torch.zeros(total), [], 0
    for pair, tokenizer, count in sorted(zip(pairs, tokenizers, counts, strict=True), key=lambda x: x[1].length):
        states, actions, goals, _ = Episode.joined(pair.lessons)
        for rows in np.array_split(np.arange(count), math.ceil(count / 1024)):  # bounds the memory in between
            span = slice(end, end := end + len(rows) * tokenizer.length)
            tokens[span] = torch.from_numpy(tokenizer(pair.robot.observe(states[rows], goals[rows]))).flatten(0, 1)
            labels[span].view(len(rows), -1)[:, : actions.shape[1]] = torch.from_numpy(actions[rows])
        sizes += [(tokenizer.length, actions.shape[1])] * count
    return Dataset(tokens.to(device), labels.to(device), sizes, args.batch_size)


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


# ---- This script's command line: a flag beats a stored run, which beats the preset ----

Flags = Args
MAY_CHANGE |= {"cache_dir"}
TRANSFORMER_DESIGN = ("width", "num_layers", "num_heads", "feedforward_width", "position_table")
DESIGN = ("network", "goals", "clock_hz", "normalize", "mlp_width", "max_tokens", *TRANSFORMER_DESIGN)


def make_args(**flags: Any) -> Args:
    """Resolve flags into settings, as in `make_args(env_id="ants", goals="v1")`."""
    flags, stored = typed_and_stored(flags)
    if flags.get("eval_only") and flags.get("data_dir", stored["data_dir"]) != stored["data_dir"]:
        stored["test_pairs"] = None
    args = checked(Args(**(stored or new_run_defaults(flags)) | flags))
    if unused := flags.keys() & without_effect(args):
        print(f"note: {', '.join(map(flag, sorted(unused)))}: no effect with these settings")
    return args


def new_run_defaults(flags: dict[str, Any]) -> dict[str, Any]:
    defaults = dict(PRESETS[flags.get("preset", Args.preset)])
    if flags.keys() & {"env_id", "data_dir"}:
        defaults |= dict(test_pairs=None, env_id=Path(flags.get("data_dir", "")).resolve().name)
    try:
        if flags.get("data_dir"):
            find_archives(Path(flags["data_dir"]))
    except ValueError:  # so it is Minari's or D4RL's data, which has no time: a policy must not be shown one later
        # Only their places tell Walker2d's two legs apart, and a demonstrator need not treat them alike.
        defaults |= dict(clock_hz=0.0, position_table=True, max_tokens=24)
    if "init_from" not in flags:
        return defaults
    source = design_in(*read_weights(flags["init_from"]))
    for name, value in source.items():
        if name in DESIGN and flags.get(name, value) != value:
            raise UserError(f"--init-from brings a network with {flag(name)} {value}: drop that flag")
        if name not in DESIGN and name not in flags:
            print(f"note: --init-from brings {flag(name)} {value}")
    return defaults | {name: value for name, value in earlier_values().items() if name in DESIGN} | source


def without_effect(args: Args) -> set[str]:
    conditions = {
        TRANSFORMER_DESIGN: args.network == "mlp",
        ("mlp_width",): args.network != "mlp",
        ("max_tokens",): not limits_tokens(args),
        ("cache_dir", "expert_noise"): args.data_dir,
    }
    return {name for names, idle in conditions.items() if idle for name in names}


def limits_tokens(args: Args) -> bool:
    return args.network == "mlp" or args.position_table


def checked(args: Args) -> Args:
    check_bounds(args)
    if args.width % args.num_heads:
        raise UserError("--width must be a multiple of --num-heads")
    if args.batch_size % process_count():
        raise UserError("--batch-size must be a multiple of the number of processes")
    if args.eval_only and process_count() > 1:
        raise UserError("--eval-only takes one process: start it without torchrun")
    return args


# ---- Files of episodes: the cache of recordings, and the user's own ----

ROWS = ("time", "qpos", "qvel", "act", "ctrl", "goals")  # the arrays of a file that have a row for each state
KEYS = re.compile("|".join([*ROWS, "xml", "assets/.+", "goal_(sites|radii|axes|origins)", "horizon"]))
# From the checksum of a recipe, to that of the first one that made the same recordings, whose file names still hold.
SAME_RECIPES = {0x0F7ACE16: 0x83FB5EA5, 0xB10131D3: 0xA7AF5E86}  # arms, ants


@cache
def recipe_of(family: Any) -> str:
    """All the code that a recording depends on, so that a copy of this script with other experts gets its own."""
    parts: list[Any] = [*family.__mro__[:-1], Robot, Pair.play, record, shrink, cross, at_rest]
    return str([*map(inspect.getsource, parts), WORLD])


def recording(name: str, transitions: int, args: Args) -> Path:
    """The cached file."""
    family: Any = type(family_of(name))
    code = zlib.crc32(recipe_of(family).encode())
    # The checksum goes on over the rest. Its punctuation is arbitrary, but existing files are named by it.
    rest = rf"{importlib.metadata.version('mujoco')}\']', {args.num_eval_episodes}, {args.expert_noise}]"
    folder = Path(args.cache_dir or os.environ.get("SOLORL_CACHE") or "~/.cache/solorl", "experts").expanduser()
    path = folder / f"{name}-{transitions}-{zlib.crc32(rest.encode(), SAME_RECIPES.get(code, code)):08x}.npz"
    try:
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):  # seeds that start together record it once
                if not path.exists():
                    write_atomically(path, record(name, transitions, args))
    except OSError as error:
        raise UserError(f"cannot cache the experts' data ({error}): use another --cache-dir") from error
    return path


def checked_array(arrays: Arrays, key: str, *shape: int, default: Any = None) -> np.ndarray:
    """Finite numbers of this shape, in which -1 is any size."""
    if key not in arrays and default is None and all(shape):
        raise UserError(f"it has no {key}: add that array")
    array = arrays[key] if key in arrays else np.full(shape, default or 0)
    sizes = [size for size in shape if size != 1]  # axes of one entry may be left out, or added
    if array.dtype.kind not in "biuf" or (sizes != [-1] and [*np.squeeze(array).shape] != sizes):
        raise UserError(f"{key} is {array.dtype} {array.shape}: it must be numbers of shape {shape}")
    if not (finite := np.isfinite(array := array.reshape(shape))).all():
        raise UserError(f"{key} is not finite in row {np.argwhere(~np.atleast_1d(finite))[0, 0]}: mend or remove it")
    return array.astype(float)


def texts(arrays: Arrays, key: str) -> list[str]:
    if (array := arrays.get(key, np.array([]))).size and array.dtype.kind not in "SU":
        raise UserError(f"{key} is {array.dtype}: it must be text")
    words = (word.decode(errors="replace") if isinstance(word, bytes) else word for word in array.ravel().tolist())
    return [word.removeprefix("\ufeff") for word in words]


def parse_pair(name: str, arrays: Arrays) -> tuple[Pair, list[Episode]]:
    import mujoco

    if not (xml := "\n".join(texts(arrays, "xml"))):
        raise UserError("it has no xml: add the text of the model")
    assets = {
        key.removeprefix("assets/"): "\n".join(texts(arrays, key)).encode()
        if array.dtype.kind == "U"
        else array.tobytes()
        for key, array in arrays.items()
        if key.startswith("assets/")
    }
    try:
        model = mujoco.MjModel.from_xml_string(xml, assets)
    except ValueError as error:
        raise UserError(f"its xml does not compile ({' '.join(str(error).split())}): mend it") from error
    if len(grid := np.shape(arrays.get("time", ()))) == 2:  # stacked episodes, [E, T, ...]
        arrays = {
            key: array.reshape(math.prod(grid), *array.shape[2:]) if key in ROWS and array.shape[:2] == grid else array
            for key, array in arrays.items()
        }
    column, sites, origins = partial(checked_array, arrays), texts(arrays, "goal_sites"), texts(arrays, "goal_origins")
    if (origins and len(origins) != len(sites)) or ("goals" in arrays and not sites):
        raise UserError("goals, goal_sites and goal_origins must have an entry for each goal: mend them")
    robot = Robot(model, sites, column("goal_axes", len(sites), 3, default=1), origins)
    rows = len(clock := column("time", -1))
    actions = (column("ctrl", rows, model.nu) - robot.ctrl_middle) / robot.ctrl_reach
    if (beyond := (np.abs(actions) > 1).any(0) & ~model.actuator_ctrllimited.astype(bool)).any():
        raise UserError(f"ctrl is beyond -1 to 1 for actuator {beyond.argmax()}, which has no ctrlrange: give it one")
    parts = (column(key, rows, size) for key, size in dict(qpos=model.nq, qvel=model.nv, act=model.na).items())
    states, goals = np.column_stack([clock, *parts]), column("goals", rows, len(sites), 3)

    continues = np.diff(clock) > 0
    if not continues.any():
        raise UserError("time never rises: it must do so within each episode, and start again for the next")
    substeps = np.diff(clock)[continues] / model.opt.timestep
    if not np.allclose(substeps, max(1, round(substeps[0])), atol=0.1):
        raise UserError(f"time must rise evenly, by a multiple of the model's timestep, {model.opt.timestep}: mend it")
    if np.diff(goals, axis=0)[continues].any():
        raise UserError("goals change within an episode: hold them still, or use goal_origins for moving ones")
    episodes = [
        Episode(
            states[span], actions[span].clip(-1, 1), goals[span], robot.observe(states[span], goals[span]).distances
        )
        for span in np.split(np.arange(rows), np.flatnonzero(~continues) + 1)
    ]
    horizon = column("horizon", default=max(len(episode.states) for episode in episodes) - 1)
    if horizon < 1 or ((radii := column("goal_radii", len(sites))) <= 0).any():
        raise UserError("horizon and goal_radii must be positive: mend them")
    return Pair(name, robot, radii, round(substeps[0]), int(horizon)), episodes


def read_arrays(path: Path) -> Arrays:
    """Only the keys of the format: others may hold anything."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as archive:
            for key in filter(KEYS.fullmatch, (name.removesuffix(".npy") for name in archive.namelist())):
                with archive.open(f"{key}.npy") as member:
                    arrays[key] = np.lib.format.read_array(member, allow_pickle=False)
    except Exception as error:  # damage can show as nearly any exception
        if "allow_pickle" in str(error):
            raise UserError(f"{key} holds Python objects: save a plain array of numbers or text") from error
        raise UserError(f"it is damaged ({error}): replace or remove it") from error
    return arrays


def read_pair(name: str, path: Path, trains: bool, args: Args) -> Pair:
    try:
        if path.suffix.lower() == ".npz":
            pair, episodes = parse_pair(name, read_arrays(path))
        else:
            pair = GymPair(name, data := Demonstrations(path, args.num_eval_episodes))
            episodes = [pair.episode(*trajectory) for trajectory in data.episodes]
        Tokenizer(pair.robot, args)
        if trains and len(episodes) < 2:
            raise UserError("training needs two episodes or more, as one is kept for tests: start time again for each")
    except (UserError, ValueError) as error:
        raise UserError(f"{path}: {error}") from error
    # The boundary in a user's file depends on no flag, so that no later evaluation can cross it.
    reserved = math.ceil(len(episodes) / 5) if args.data_dir else args.num_eval_episodes
    pair.tests, pair.lessons = episodes[:reserved][: args.num_eval_episodes], episodes[reserved:] if trains else []
    # A built-in expert may pass on its tests alone, since its lessons are played with noise.
    samples = [episodes] if args.data_dir else [episodes, pair.tests]
    success = max(pair.outcomes(sample)["success_rate"].mean() for sample in samples) if len(pair.radii) else None
    verdict = "no goals" if success is None else f"expert success {success:.0%}"
    if isinstance(pair, GymPair):
        verdict = f"return {pair.expert_outcomes()['episodic_return'].mean():.1f} on {pair.data.spec.id}"
    period = pair.substeps * pair.robot.model.opt.timestep
    print(f"{name}: {len(episodes)} episodes, steps of {period:g} s, {verdict}")
    if trains and success is not None and success < args.min_expert_success:
        raise UserError(
            f"the expert of {name} succeeds in {success:.0%} of its episodes: mend it, end each episode with the state "
            "after its last step, or lower --min-expert-success"
        )
    if args.data_dir:
        for doubt in doubts(pair, period, args):
            print(f"note: {name}: {doubt}")
    return pair


def doubts(pair: Pair, period: float, args: Args) -> Iterator[str]:
    """What is allowed in a user's file, but may be a mistake."""
    if period >= 1:
        yield "its steps are very long. Check that time is in seconds, and not a count of steps"
    if (rows := sum(len(lesson.states) for lesson in pair.lessons)) > args.transitions:
        yield f"training on the first {args.transitions:,} of {rows:,} rows. Raise --transitions to use all"
    lessons = {lesson.fingerprint() for lesson in pair.lessons}
    if repeats := sum(test.fingerprint() in lessons for test in pair.tests):
        yield f"{repeats} of its test episodes are repeated in training, which flatters its score"


def pair_names(text: str) -> list[str]:
    return list(dict.fromkeys(text.replace(",", " ").split()))


def data_files(folder: Path) -> dict[str, Path]:
    """By the names of their pairs. HDF5 files beside .npz ones may be what those were made from."""
    datasets = find_datasets(folder)
    try:
        paths = find_archives(folder)
    except ValueError as error:
        if not datasets:
            raise UserError(f"{error}, or Minari datasets, or D4RL's .hdf5 files") from error
        return datasets
    if datasets:
        print(f"note: {folder} has .npz files, so its other data, such as {min(datasets)}, is not read")
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in paths}


def load_pairs(args: Args) -> list[Pair]:
    """Those that are only evaluated have no lessons."""
    seen, unseen = SUITES.get(args.env_id, (pair_names(args.env_id), []))
    if args.test_pairs is not None or args.data_dir:
        unseen = pair_names(args.test_pairs or "")
    if args.data_dir:
        try:
            files = data_files(folder := Path(args.data_dir))
        except ValueError as error:
            raise UserError(str(error)) from error
        if missing := set(unseen) - files.keys():
            raise UserError(f"{folder} has no pair {min(missing)}: give --test-pairs some of {', '.join(files)}")
        seen = [name for name in files if name not in unseen]
    else:
        unseen = [pair for name in unseen for pair in (chain(*SUITES[name]) if name in SUITES else [name])]
        if (both := set(seen) & set(unseen)) and not args.eval_only:
            raise UserError(f"{min(both)} is both trained on and held out: take it out of --env-id or --test-pairs")
        rows = {name: args.transitions * (name in seen and not args.eval_only) for name in seen + unseen}
        # Each row will take a token at the least, and recording too many would take days before it failed.
        require_memory(sum(rows.values()) * FEATURES[args.goals], "--transitions", torch.device("cpu"))
        files = {name: recording(name, count, args) for name, count in rows.items()}
    if not (seen or args.eval_only):
        raise UserError("no pair is left to train on: name one in --env-id, or hold fewer out with --test-pairs")
    pairs = [read_pair(name, path, name in seen and not args.eval_only, args) for name, path in files.items()]
    sources = {
        episode.fingerprint(): pair.name for pair in pairs if pair.lessons for episode in pair.tests + pair.lessons
    }
    for pair in pairs:
        if not pair.lessons and (shared := sources.keys() & map(Episode.fingerprint, pair.tests)):
            raise UserError(
                f"{pair.name} is held out, but shares episodes with {sources[min(shared)]}: drop them from one"
            )
    return pairs


def require_memory(floats: float, flags: str, device: torch.device) -> None:
    if (needed := 4 * floats) > (free := free_bytes(device)):
        raise UserError(f"these settings need {needed / 1e9:.1f} GB, but {free / 1e9:.1f} GB is free: lower {flags}")


# ---- Files of weights, which carry their own settings ----

# They carry every setting but these, so one that is added to `Args` reaches `load_policy` too.
NOT_CARRIED = MAY_CHANGE | {"preset", "exp_name", "seed", "env_id", "test_pairs", "data_dir", "transitions"}
NOT_CARRIED |= {"expert_noise", "min_expert_success", "eval_every", "num_eval_episodes", "policy_average"}
NOT_CARRIED |= {"total_timesteps", "init_from", "batch_size", "learning_rate", "warmup", "grad_clip", "log_every"}


def as_tensor(value: Any) -> Tensor:
    """As JSON, so that it travels with the weights."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def from_tensor(tensor: Tensor) -> Any:
    return json.loads(bytes(tensor.tolist()))


def design_of(args: Args) -> dict[str, Any]:
    return {name: getattr(args, name) for name in (*DESIGN, *vars(args)) if name not in NOT_CARRIED}


def earlier_values() -> dict[str, Any]:
    """For each setting, what behaves as the script did before it was added."""
    return {field.name: field.metadata.get("before", vars(Args())[field.name]) for field in dataclasses.fields(Args)}


def read_weights(source: str | Path) -> tuple[dict[str, Tensor], Path]:
    state, path = load_saved(Path(source))
    if "design" not in state.get("agent", ()):
        raise UserError(f"{source} holds no weights of this script: give a run directory, or its best.pt")
    return state["agent"], path


def design_in(weights: dict[str, Tensor], path: Path) -> dict[str, Any]:
    """Those of a file's settings that this script has too."""
    design, defaults = from_tensor(weights["design"]), vars(Args())
    for name in sorted(design.keys() - defaults.keys()):
        print(f"note: {path} was trained with {flag(name)} {design.pop(name)}, which this script lacks and ignores")
    tuples = {name for name in design if isinstance(defaults[name], tuple) and design[name] is not None}
    return design | {name: tuple(design[name]) for name in tuples}


def start_from(agent: Agent, source: str) -> None:
    """Training goes on from the averaged weights, since those are the ones that were scored."""
    saved, path = read_weights(source)
    saved |= {name.replace("average", "network", 1): saved[name] for name in saved if name.startswith("average.")}
    agent.trained_pairs = saved["trained_pairs"]  # of any length
    adopt_weights(agent, saved | {"design": agent.design}, path)


def load_agent(path: str | Path) -> Agent:
    """From any file of weights that a run wrote, or from its directory."""
    weights, path = read_weights(path)
    design = design_in(weights, path)
    args = dataclasses.replace(Args(**earlier_values() | design), device="cpu")
    for name in sorted(design_of(args).keys() - design.keys()):
        print(f"note: {path} is older than {flag(name)}, which is taken to have been {getattr(args, name)}")
    with torch.random.fork_rng(devices=[]):
        agent = Agent(args)
    agent.restore(weights)
    return agent


def load_policy(path: str | Path, model: Any, **task: Any) -> Callable[..., np.ndarray]:
    """A function from an MjData and goals, [G, 3], to `ctrl`. The task has the arguments of `Robot`."""
    agent, robot = load_agent(path), Robot(model, **task)
    tokenizer = Tokenizer(robot, agent.args)

    def policy(data: Any, goals: Any = ()) -> np.ndarray:
        if np.size(goals) != 3 * len(robot.sites):
            raise UserError(f"give x, y and z for each of the {len(robot.sites)} goal_sites, not {np.shape(goals)}")
        scene = robot.observe(state_of(data)[None], np.reshape(goals, (1, len(robot.sites), 3)))
        return robot.to_ctrl(agent.act(tokenizer, scene)[0])

    return policy


# ---- Several processes, under torchrun ----
# The first owns the run directory and evaluates. The others only take their share of each update.


def process_count() -> int:
    return int(os.environ.get("WORLD_SIZE", "1"))


def claim_gpu() -> torch.device:
    """Makes this process's own GPU the one that a plain "cuda" stands for."""
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        raise UserError("there are more processes than GPUs: lower --nproc-per-node, or use --device cpu")
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    return device


class Team:
    def __init__(self, device: torch.device) -> None:
        self.size, self.rank = process_count(), int(os.environ.get("RANK", "0")) if process_count() > 1 else 0
        self.device = claim_gpu() if self.size > 1 and device.type == "cuda" else device

    @contextmanager
    def assembled(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self.size > 1:
                dist.init_process_group("cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo")
                # A gloo thread that still frees its last tensor when Python exits aborts the process.
                stack.callback(time.sleep, 0.5)
                stack.callback(dist.destroy_process_group)
            if self.rank:
                stack.enter_context(redirect_stdout(io.StringIO()))
            yield

    def share(self, value: Any = None) -> Any:
        """The first process's value, in all of them."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        return box[0]

    def mean(self, value: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(value := value / self.size)
        return value

    def require_agreement(self, network: nn.Module) -> None:
        if self.size > 1:
            weights = nn.utils.parameters_to_vector(network.parameters()).detach()
            dist.all_reduce(extremes := torch.stack([weights, -weights]), dist.ReduceOp.MAX)
            if (gap := extremes.sum(0).max()) > 0:
                raise UserError(f"the replicas' weights differ by {gap:.1e}: give all the same device type, and resume")


def assist(learner: Learner) -> None:
    """The life of every process but the first, which says when to stop so that it can save before."""
    for number in (s for s in signal.Signals if s.name in ("SIGINT", "SIGTERM", "SIGUSR1")):
        signal.signal(number, signal.SIG_IGN)
    if state := learner.team.share():
        learner.load_state_dict(torch.load(io.BytesIO(state), "cpu", weights_only=True), Path())
        while learner.team.share():
            learner.update()


@contextmanager
def leading(learner: Learner) -> Iterator[Run]:
    """Opens the run, and gives the other processes the state that it starts from."""
    try:
        with Run(learner.args, learner).open() as run:
            torch.save(learner.state_dict(run.dir), state := io.BytesIO())
            learner.team.share(state.getvalue())
            yield run
    finally:
        with suppress(RuntimeError):  # they may have gone already
            learner.team.share(False)


# ---- Films and tables ----


def film(pair: Pair, episode: Episode, each_step: Hook) -> list[np.ndarray]:
    """The episode's frames, with its goals in green and the pair's name."""
    robot, mujoco, frames = pair.robot, pair.robot.mujoco, []
    scene = robot.observe(episode.states, episode.goals)
    targets = scene.sites + scene.errors  # [T + 1, G, 3]
    points = np.concatenate([scene.data["xipos"][:, 1:], targets], axis=1).reshape(-1, 3)
    camera = mujoco.MjvCamera()
    camera.lookat, camera.elevation = (points.min(0) + points.max(0)) / 2, -60
    camera.distance = 1.2 * np.linalg.norm(np.ptp(points, axis=0)) + 0.6
    robot.model.vis.quality.offsamples = robot.model.vis.quality.shadowsize = 0  # they cost more than the rest
    with mujoco.Renderer(robot.model, 160, 160) as renderer:
        for data, goals in zip(robot.visit(episode.states), targets, strict=True):
            mujoco.mj_fwdPosition(robot.model, data)
            renderer.update_scene(data, camera)
            for goal, radius in zip(goals, pair.radii, strict=True):
                look = mujoco.mjtGeom.mjGEOM_SPHERE, np.full(3, radius), goal, np.eye(3).ravel(), [0, 0.7, 0.2, 0.5]
                mujoco.mjv_initGeom(renderer.scene.geoms[renderer.scene.ngeom], *look)
                renderer.scene.ngeom += 1
            image = Image.fromarray(renderer.render())
            ImageDraw.Draw(image).text((4, 2), pair.name, "white", stroke_width=1, stroke_fill="black")
            frames.append(np.asarray(image))
            each_step()
    return frames


def grid(films: list[list[np.ndarray]]) -> list[np.ndarray]:
    """Films side by side. One that has ended holds its last frame."""
    columns = math.ceil(math.sqrt(len(films)))
    films = films + [[np.zeros_like(films[0][0])]] * (-len(films) % columns)
    frames = []
    for step in range(max(map(len, films))):
        tiles = [film[min(step, len(film) - 1)] for film in films]
        frames.append(np.vstack([np.hstack(tiles[first : first + columns]) for first in range(0, len(tiles), columns)]))
    return frames


def describe(step: int, score: dict[str, float]) -> str:
    measure = next(name for name in (MEASURES[0], "return_share", "action_error") if name in "".join(score))
    tags = {split: f"eval_{split}/{measure}".replace("_seen", "") for split in SPLITS}
    by_split = ", ".join(f"{split} {score[tag]:.3f}" for split, tag in tags.items() if tag in score)
    total = f"return {score['eval/episodic_return']:.1f}; " if "eval/episodic_return" in score else ""
    return f"step {step}: {total}{measure}: {by_split}"


def print_table(agent: Agent, pairs: list[Pair], score: dict[str, float]) -> None:
    trained = from_tensor(agent.trained_pairs)
    rows = {f"_pairs/{pair.name}": f"{pair.name} ({split_of(pair.name, trained)})" for pair in pairs}
    rows |= {f"_{split}".replace("_seen", ""): f"all {split}" for split in SPLITS}
    width = max(map(len, rows.values()))
    print(" " * width + "".join(f"{measure:>24}" for measure in MEASURES))
    print(" " * width + f"{'learner':>10}{'expert':>7}{'random':>7}" * len(MEASURES) + "  action_error")
    for group, title in ((group, title) for group, title in rows.items() if f"eval{group}/action_error" in score):
        cells = [score.get(f"{policy}{group}/{measure}", math.nan) for measure, policy in product(MEASURES, POLICIES)]
        layout = "{:10.2f}{:7.2f}{:7.2f}" * 2 + "{:10.1f}{:7.1f}{:7.1f}" * 2 + "{:14.4f}"
        print(title.ljust(width) + layout.format(*cells, score[f"eval{group}/action_error"]).replace("nan", "  -"))


# ---- This script's runs: starting and evaluating ----


def set_up(args: Args) -> torch.device:
    kind = args.device.partition(":")[0]
    if process_count() > 1 and kind in ("auto", "cuda") and torch.cuda.is_available():
        claim_gpu()  # before anything touches a GPU
        args.device = kind  # or checkpoints and evaluations would use the numbered one in every process
    device = set_up_torch(args)
    try:
        if args.capture_video:
            print(f"renderer: {choose_renderer(required=True)}")
    except ValueError as error:
        raise UserError(str(error)) from error
    return device


def make_learner(args: Args, team: Team) -> Learner:
    pairs = load_pairs(args)
    return Learner(args, team, pairs, tokenize_lessons([pair for pair in pairs if pair.lessons], args, team.device))


def announce(learner: Learner) -> None:
    args, team, dataset = learner.args, learner.team, learner.dataset
    processes = f", {team.size} processes" if team.size > 1 else ""
    print(f"{args.env_id}, preset {args.preset}, seed {args.seed}, device {team.device}{processes}")
    print(f"{sum(weight.numel() for weight in learner.weights):,} parameters")
    print(f"data: {dataset.rows:,} rows, {dataset.tokens.nbytes / 1e9:.2f} GB")


def evaluate_saved(args: Args) -> dict[str, float]:
    device, run_dir = set_up(args), Path(args.run_dir or "")
    check_settings(args, free={"num_eval_episodes", "test_pairs", "data_dir"})
    note_changed_script(run_dir)
    agent, (state, path) = Agent(args).to(device), load_saved(run_dir, args.snapshot)
    agent.restore(state["agent"])
    pairs = load_pairs(args)
    score = evaluate(agent, pairs, run_dir / "videos" / f"eval-{state['step']}.mp4" if args.capture_video else None)
    append_evaluation(args, path, state["step"], score)
    print_table(agent, pairs, score)
    print(f"{describe(state['step'], score)}, from {path}")
    return score


def main(argv: list[str] | None = None) -> None:
    with short_errors():
        args = make_args(**parse_flags(sys.argv[1:] if argv is None else argv))
        (evaluate_saved if args.eval_only else train)(args)


if __name__ == "__main__":
    main()
