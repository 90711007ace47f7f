"""Our scripts' loops, for speed.py, endurance.py and the tests of --compile.

A loop is a generator. It sets itself up, and then yields the number of updates or agent steps that it has just taken.
Those named `..._updates` learn from random data, and need no simulator.
"""

import dataclasses
import importlib
import itertools
import tempfile
from collections.abc import Generator
from types import ModuleType
from typing import Any

import torch
from timing import Loop

import bc_transformer
import c51_bsuite
import dreamer
import pearl
import rad_sac
from common.replay import Replay, Ring
from common.task_replay import TaskBuffers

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


def rad_sac_updates(args: rad_sac.Args) -> Loop:
    device, pixels = rad_sac.set_up_torch(args), args.encoder_type == "pixel"
    shape = (3, *[args.pre_transform_image_size] * 2) if pixels else (STATE_SIZE,)
    agent = rad_sac.Agent(shape, ACTION_SIZE, args, device)
    options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, device=device)
    fill(replay := Replay(args.buffer_size, shape, torch.uint8 if pixels else torch.float32, ACTION_SIZE, **options))
    numbers = itertools.count()
    while True:
        for number in itertools.islice(numbers, args.actor_update_freq):  # so that each yield has one actor step
            agent.update(replay.sample(args.batch_size), number)
        yield args.actor_update_freq


def rad_sac_steps(args: rad_sac.Args) -> Loop:
    device = rad_sac.set_up_torch(args)
    with rad_sac.make_env(args) as env:
        learner = rad_sac.make_learner(args, env, device)
        yield from (1 for _ in training(rad_sac, learner) if learner.updates)


def c51_bsuite_steps(args: c51_bsuite.Args) -> Loop:
    learner = c51_bsuite.Learner(args, c51_bsuite.set_up_torch(args))
    yield from (len(learner.stack.agents) for _ in training(c51_bsuite, learner) if learner.stack.updates)


def dreamer_updates(args: dreamer.Args) -> Loop:
    shape = (3, args.image_size, args.image_size) if args.encoder_type == "pixel" else (STATE_SIZE,)
    agent = dreamer.Agent(dreamer.Shapes(shape, ACTION_SIZE, False), args, dreamer.set_up_torch(args))
    optimizer = agent.make_optimizer()
    fill(replay := dreamer.make_replay(args, agent, args.buffer_size, "Lower --buffer-size."))
    while True:
        agent.update(replay, optimizer)
        yield 1


def pearl_parts(args: pearl.Args) -> tuple[pearl.Agent, TaskBuffers, TaskBuffers]:
    agent = pearl.Agent(STATE_SIZE, ACTION_SIZE, args, pearl.set_up_torch(args))
    tasks, width = torch.arange(args.num_train_tasks).repeat(args.buffer_size), sum(agent.widths)
    replay, contexts = (
        TaskBuffers(args.num_train_tasks, width, size, agent.device) for size in (args.buffer_size, 400)
    )
    for buffers in (replay, contexts):
        buffers.add(tasks, torch.rand(len(tasks), width))
    return agent, replay, contexts


def pearl_updates(args: pearl.Args) -> Loop:
    agent, replay, contexts = pearl_parts(args)
    while True:
        agent.update(*agent.sample(replay, contexts))
        yield 1


def bc_transformer_learner(args: bc_transformer.Args) -> bc_transformer.Learner:
    """Its rows have the tokens and actuators of the arms+ants suite: from two-link arms to six-legged ants."""
    team = bc_transformer.Team(bc_transformer.set_up_torch(args))
    arms = [(links + goals, links) for links in (2, 3, 3, 4, 4, 4, 6, 6, 7) for goals in (1, 1, 2)]
    ants = [(2 * legs + others, 2 * legs) for legs in (2, 3, 3, 3, 4, 4, 6) for others in (2, 3)]
    sizes = [size for size in sorted(arms + ants) for _ in range(args.transitions)]
    tokens = torch.randn(sum(length for length, _ in sizes), bc_transformer.FEATURES[args.goals], device=team.device)
    dataset = bc_transformer.Dataset(tokens, tokens[:, 0].tanh(), sizes, args.batch_size)
    return bc_transformer.Learner(args, team, [], dataset)


def bc_transformer_updates(args: bc_transformer.Args) -> Loop:
    learner = bc_transformer_learner(args)
    while True:
        learner.update()
        yield 1
