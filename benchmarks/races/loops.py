"""Our scripts' updates and whole loops, for speed.py and the tests of --compile.

Each `..._update` gives a function that samples a batch, learns from it and returns the losses. Its data are random, so
it needs no simulator.
"""

import dataclasses
import importlib
import itertools
import tempfile
from collections.abc import Callable, Generator
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

import bc_transformer
import c51_bsuite
import dreamer
import genrl
import pearl
import rad_sac
import skewfit
from common.replay import Replay, Ring
from common.task_replay import TaskBuffers
from races.timing import Loop

Update = Callable[[], dict[str, torch.Tensor]]
STATE_SIZE, ACTION_SIZE, EPISODE_LENGTH = 24, 6, 250  # as dm_control's walker


def settings(script: str, flags: str) -> Any:
    module = importlib.import_module(script)
    return module.make_args(**module.parse_flags(flags.split()))


def random_observations(count: int, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.randint(256, (count, *shape), dtype=torch.uint8) if len(shape) == 3 else torch.randn(count, *shape)


def fill(replay: Ring) -> None:
    frames = random_observations(64, replay.columns["obs"].shape[1:]).unbind()
    actions = (2 * torch.rand(64, *replay.columns["action"].shape[1:]) - 1).unbind()
    for row, frame, action in zip(range(replay.capacity), itertools.cycle(frames), itertools.cycle(actions)):
        if row % EPISODE_LENGTH:
            replay.add(action, row % 7 / 7, frame, terminated=False)
        else:
            replay.start_episode(frame)


def repeated(make_update: Callable[[Any], Update], args: Any) -> Loop:
    update, period = make_update(args), getattr(args, "actor_update_freq", 1)
    while True:
        yield len([update() for _ in range(period)])


def training(script: ModuleType, learner: Any) -> Generator[None, None, None]:
    """The steps of a real run, with its logs and its checkpoints."""
    with (
        tempfile.TemporaryDirectory() as folder,
        script.Run(dataclasses.replace(learner.args, run_dir=folder), learner).open() as run,
    ):
        while True:
            script.train_step(learner, run)
            run.safe_point()
            yield


def rad_sac_update(args: rad_sac.Args) -> Update:
    device, pixels = rad_sac.set_up_torch(args), args.encoder_type == "pixel"
    shape = (3, *[args.pre_transform_image_size] * 2) if pixels else (STATE_SIZE,)
    agent = rad_sac.Agent(shape, ACTION_SIZE, args, device)
    options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, device=device)
    fill(replay := Replay(args.buffer_size, shape, torch.uint8 if pixels else torch.float32, ACTION_SIZE, **options))
    numbers = itertools.count()
    return lambda: agent.update(replay.sample(args.batch_size), next(numbers))


def rad_sac_steps(args: rad_sac.Args) -> Loop:
    device = rad_sac.set_up_torch(args)
    with rad_sac.make_env(args) as env:
        learner = rad_sac.make_learner(args, env, device)
        yield from (1 for _ in training(rad_sac, learner) if learner.updates)


def c51_bsuite_update(args: c51_bsuite.Args) -> Update:
    """On the first steps of a bsuite id, which is plain Python."""
    stack, numbers = c51_bsuite.Learner(args, c51_bsuite.set_up_torch(args)).stack, itertools.count()
    for _ in range(args.learning_starts):
        c51_bsuite.collect(stack)
    agents = torch.from_numpy(stack.agents).to(stack.live.device)
    return lambda: stack.live.update(stack.replay, agents, stack.step, next(numbers))


def c51_bsuite_steps(args: c51_bsuite.Args) -> Loop:
    learner = c51_bsuite.Learner(args, c51_bsuite.set_up_torch(args))
    yield from (len(learner.stack.agents) for _ in training(c51_bsuite, learner) if learner.stack.updates)


def dreamer_update(args: dreamer.Args) -> Update:
    shape = (3, args.image_size, args.image_size) if args.encoder_type == "pixel" else (STATE_SIZE,)
    agent = dreamer.Agent(dreamer.Shapes(shape, ACTION_SIZE, False), args, dreamer.set_up_torch(args))
    optimizer = agent.make_optimizer()
    fill(replay := dreamer.make_replay(args, agent, args.buffer_size, "Lower --buffer-size."))
    return lambda: agent.update(replay, optimizer)


def pearl_parts(args: pearl.Args) -> tuple[pearl.Agent, TaskBuffers, TaskBuffers]:
    agent = pearl.Agent(STATE_SIZE, ACTION_SIZE, args, pearl.set_up_torch(args))
    tasks, width = torch.arange(args.num_train_tasks).repeat(args.buffer_size), sum(agent.widths)
    replay, contexts = (
        TaskBuffers(args.num_train_tasks, width, size, agent.device) for size in (args.buffer_size, 400)
    )
    for buffers in (replay, contexts):
        buffers.add(tasks, torch.rand(len(tasks), width))
    return agent, replay, contexts


def pearl_update(args: pearl.Args) -> Update:
    agent, replay, contexts = pearl_parts(args)
    return lambda: agent.update(*agent.sample(replay, contexts))


def bc_transformer_learner(args: bc_transformer.Args) -> bc_transformer.Learner:
    """Its rows have the tokens and actuators of the arms+ants suite: from two-link arms to six-legged ants."""
    team = bc_transformer.Team(bc_transformer.set_up_torch(args))
    arms = [(links + goals, links) for links in (2, 3, 3, 4, 4, 4, 6, 6, 7) for goals in (1, 1, 2)]
    ants = [(2 * legs + others, 2 * legs) for legs in (2, 3, 3, 3, 4, 4, 6) for others in (2, 3)]
    sizes = [size for size in sorted(arms + ants) for _ in range(args.transitions)]
    tokens = torch.randn(sum(length for length, _ in sizes), bc_transformer.FEATURES[args.goals], device=team.device)
    dataset = bc_transformer.Dataset(tokens, tokens[:, 0].tanh(), sizes, args.batch_size)
    return bc_transformer.Learner(args, team, [], dataset)


def bc_transformer_update(args: bc_transformer.Args) -> Update:
    learner = bc_transformer_learner(args)
    return lambda: {"losses/loss": learner.update()}


def genrl_parts(args: genrl.Args) -> tuple[genrl.Agent, Any]:
    """An agent, and data that give the same batch every time."""
    device, width, shape = genrl.set_up_torch(args), 512, (args.batch_length, args.batch_size)
    agent = genrl.Agent(genrl.Actions(ACTION_SIZE, False), genrl.Space(0, width), args, device)
    frames = random_observations(shape[0] * shape[1], (3, args.image_size, args.image_size)).unflatten(0, shape)
    embeddings = genrl.random_directions(torch.empty(shape[0] // genrl.CHUNK, shape[1], width))
    columns = (frames, torch.rand(*shape, ACTION_SIZE), torch.rand(shape), embeddings)
    batch = genrl.Batch(*(column.to(device) for column in columns))
    agent.prompt.copy_(embeddings[0, 0])
    return agent, SimpleNamespace(sample=lambda _: batch)


def genrl_pretraining_update(args: genrl.Args) -> Update:
    agent, data = genrl_parts(args)
    return partial(agent.pretrain, data, agent.make_optimizers())


def genrl_behaviour_update(args: genrl.Args) -> Update:
    agent, _ = genrl_parts(args)
    optimizers = agent.make_optimizers()
    agent.begin_behaviour()
    return partial(agent.learn_behaviour, None, optimizers)


def skewfit_parts(args: skewfit.Args) -> tuple[skewfit.Agent, skewfit.GoalReplay]:
    device, shape = skewfit.set_up_torch(args), (3, args.image_size, args.image_size)
    agent, episodes = skewfit.Agent(shape, ACTION_SIZE, args, device), args.buffer_size // args.horizon
    replay = skewfit.GoalReplay(shape, ACTION_SIZE, agent.model.latent_size, args, device)
    obs = random_observations(episodes * (args.horizon + 1), shape).unflatten(0, (episodes, -1))
    replay.add_episodes(obs, obs[:, 0], torch.rand(episodes, args.horizon, ACTION_SIZE))
    replay.candidates = replay.draw_candidates(np.random.default_rng(0))
    replay.weights = torch.ones(len(replay.candidates), device=device)
    replay.latents = torch.randn(episodes, args.horizon + 2, agent.model.latent_size, device=device)
    replay.proposed = replay.latents[:, 0]
    return agent, replay


def skewfit_sac_update(args: skewfit.Args) -> Update:
    agent, replay = skewfit_parts(args)
    return lambda: agent.update(replay.sample())


def skewfit_model_update(args: skewfit.Args) -> Update:
    (agent, replay), numbers = skewfit_parts(args), itertools.count()
    return lambda: agent.update_model(replay.sample_frames(), next(numbers))
