"""Our scripts' updates and whole loops, for speed.py, check_device.py and the tests of --compile.

Each `..._update` gives a function that samples a batch, learns from it and returns the losses. Its data are random, so
it needs no simulator.
"""

import dataclasses
import importlib
import inspect
import itertools
import queue
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType
from typing import Any
from unittest.mock import patch

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

import bc_transformer
import c51_bsuite
import dreamer
import genrl
import pearl
import rad_sac
import skewfit
from common.replay import Obs, Replay, Steps
from extras import c51_sweep
from races.timing import Loop
from solorl_tasks.clips import Batch

Update = Callable[[], dict[str, Tensor]]
STATE_SIZE, ACTION_SIZE, EPISODE_LENGTH = 24, 6, 250  # as dm_control's walker
STEPS_A_TURN = 16  # of a whole loop


@dataclasses.dataclass
class Learner:
    """An update, with the agent that it changes."""

    agent: torch.nn.Module
    update: Update

    def __call__(self) -> dict[str, Tensor]:
        return self.update()


def settings(script: str, flags: str) -> Any:
    module = importlib.import_module(script)
    return module.make_args(**module.parse_flags(flags.split()))


def random_frames(size: int, *batch: int) -> Tensor:
    return torch.randint(256, (*batch, 3, size, size), dtype=torch.uint8)


def example(pixels: bool, size: int, stack: int) -> Obs:
    return dict(image=random_frames(size, 1, stack)) if pixels else dict(vector=torch.randn(1, stack, STATE_SIZE))


def fill(replay: Steps, draw_action: Callable[[], Tensor] = lambda: 2 * torch.rand(ACTION_SIZE) - 1) -> None:
    (key,) = replay.obs_keys
    shape = (64, *replay.columns[key].shape[1:])
    frames = torch.randint(256, shape, dtype=torch.uint8) if key == "image" else torch.randn(shape)
    steps = [({key: frame}, draw_action()) for frame in frames]
    for row, (obs, action) in zip(range(replay.capacity), itertools.cycle(steps)):
        if row % EPISODE_LENGTH:
            replay.add(action, row % 7 / 7, obs, terminated=False)
        else:
            replay.start_episode(obs)


def repeated(make_update: Callable[[Any], Update], args: Any) -> Loop:
    update, period = make_update(args), getattr(args, "actor_update_freq", 1)
    while True:
        yield len([update() for _ in range(period)])


def training(script: ModuleType, args: Any) -> Loop:
    """The agent steps of a real run, from its first update on. `train` runs in a thread, which waits between turns."""
    safe_point, calls = script.Run.safe_point, itertools.count(1)
    turns: queue.Queue[int] = queue.Queue()  # the steps of each, and 0 when the run has ended
    goes_on: queue.Queue[bool] = queue.Queue()

    def pausing(run: Any) -> None:
        safe_point(run)
        if run.now.updates and next(calls) % STEPS_A_TURN == 0:
            turns.put(STEPS_A_TURN * getattr(run.agent, "count", 1))
            if not goes_on.get():
                raise SystemExit

    train = inspect.unwrap(script.train)  # the racers take turns, where runs would wait for each other to end
    with tempfile.TemporaryDirectory() as folder, patch.object(script.Run, "safe_point", pausing):
        with ThreadPoolExecutor(1) as thread:
            job = thread.submit(train, dataclasses.replace(args, run_dir=folder))
            job.add_done_callback(lambda _: turns.put(0))
            try:
                while steps := turns.get():
                    yield steps
                    goes_on.put(True)
            finally:
                goes_on.put(False)
        job.result()
        raise RuntimeError("the run ended before its race: raise --total-timesteps")


def rad_sac_update(args: rad_sac.Args) -> Learner:
    device = rad_sac.set_up_torch(args)
    obs = example(args.encoder_type == "pixel", args.pre_transform_image_size, args.frame_stack)
    agent = rad_sac.Agent(obs, ACTION_SIZE, args, device)
    options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, device=device)
    fill(replay := Replay(args.buffer_size, rad_sac.newest(obs), ACTION_SIZE, **options))
    numbers = itertools.count()
    return Learner(agent, lambda: agent.update(replay.sample(args.batch_size), next(numbers)))


def rad_sac_steps(args: rad_sac.Args) -> Loop:
    return training(rad_sac, args)


def c51_bsuite_update(args: c51_bsuite.Args) -> Learner:
    """With the spaces of a bsuite id, which is plain Python."""
    device, env = c51_bsuite.set_up_torch(args), c51_bsuite.make_env(args)
    obs, _ = env.reset(seed=0)
    agent = c51_bsuite.Agent(obs, env, args, device)
    agent.observe(1.0, terminal=True)
    options: dict[str, Any] = dict(stack=args.frame_stack, n_step=args.n_step, gamma=args.gamma, device=device)
    replay = Replay(args.buffer_size, c51_bsuite.newest(obs), 1, **options)
    fill(replay, lambda: torch.randint(agent.online.num_actions, (1,)))
    numbers = itertools.count()
    return Learner(agent, lambda: agent.update(replay.sample(args.batch_size), next(numbers)))


def c51_bsuite_steps(args: c51_bsuite.Args) -> Loop:
    return training(c51_bsuite, args)


def c51_sweep_update(args: c51_sweep.Args) -> Learner:
    """On the first steps of a bsuite id."""
    envs, agent, replay = c51_sweep.make_stack([args.env_id], args, c51_sweep.set_up_torch(args))
    for _ in range(args.learning_starts):
        actions = agent.act(envs.frames, explore=True, chance=1.0)
        reward, terminal, over = envs.step(agent.live, actions)
        agent.range.observe(reward, terminal, args.gamma)
        envs.restart(np.flatnonzero(over).tolist(), 0.0)
        row = dict(action=actions, reward=reward, terminated=terminal, history=envs.lengths)
        replay.add_steps(envs.newest, mask=np.ones((1, args.ensemble_size), bool), **row)
    numbers = itertools.count()
    return Learner(agent, lambda: agent.update(replay, args.learning_starts, next(numbers)))


def c51_sweep_steps(args: c51_sweep.Args) -> Loop:
    return training(c51_sweep, args)


def dreamer_update(args: dreamer.Args) -> Learner:
    device = dreamer.set_up_torch(args)
    obs = example(args.encoder_type == "pixel", args.image_size, dreamer.frame_stack(args))
    agent = dreamer.Agent(obs, gym.spaces.Box(-1, 1, (ACTION_SIZE,)), args, device)
    fill(replay := dreamer.make_replay(agent, obs, args.buffer_size))
    return Learner(agent, lambda: agent.update(replay))


def pearl_parts(args: pearl.Args) -> tuple[pearl.Agent, pearl.TaskBuffers, pearl.TaskBuffers]:
    agent = pearl.Agent(STATE_SIZE, ACTION_SIZE, args, pearl.set_up_torch(args))
    tasks, width = torch.arange(args.num_train_tasks).repeat(args.buffer_size), sum(agent.widths)
    replay = pearl.TaskBuffers(args.num_train_tasks, width, args.buffer_size, agent.device)
    contexts = pearl.TaskBuffers(args.num_train_tasks, width, 400, agent.device)
    for buffers in (replay, contexts):
        buffers.add(tasks, torch.rand(len(tasks), width))
    return agent, replay, contexts


def pearl_update(args: pearl.Args) -> Learner:
    agent, replay, contexts = pearl_parts(args)
    return Learner(agent, lambda: agent.update(*agent.sample(replay, contexts)))


def bc_transformer_parts(args: bc_transformer.Args) -> tuple[bc_transformer.Agent, bc_transformer.Dataset]:
    """Its rows have the tokens and actuators of the arms+ants suite: from two-link arms to six-legged ants."""
    device = bc_transformer.set_up_torch(args)
    agent = bc_transformer.Agent(args, device)
    arms = [(links + goals, links) for links in (2, 3, 3, 4, 4, 4, 6, 6, 7) for goals in (1, 1, 2)]
    ants = [(2 * legs + others, 2 * legs) for legs in (2, 3, 3, 3, 4, 4, 6) for others in (2, 3)]
    sizes = [size for size in sorted(arms + ants) for _ in range(args.transitions)]
    tokens = torch.randn(sum(length for length, _ in sizes), bc_transformer.FEATURES[args.goals], device=device)
    return agent, bc_transformer.Dataset(tokens, tokens[:, 0].tanh(), sizes)


def bc_transformer_update(args: bc_transformer.Args) -> Learner:
    agent, dataset = bc_transformer_parts(args)
    steps = itertools.count(1)
    return Learner(agent, lambda: agent.update(dataset.sample(args.batch_size), next(steps)))


def genrl_parts(args: genrl.Args) -> tuple[genrl.Agent, Batch]:
    device, width, shape = genrl.set_up_torch(args), 512, (args.batch_length, args.batch_size)
    agent = genrl.Agent(genrl.Actions(ACTION_SIZE, False), genrl.Space(0, width), args, device)
    embeddings = genrl.random_directions(torch.empty(shape[0] // genrl.CHUNK, shape[1], width))
    columns = (random_frames(args.image_size, *shape), torch.rand(*shape, ACTION_SIZE), torch.rand(shape), embeddings)
    agent.connector.prompt.copy_(embeddings[0, 0])
    return agent, Batch(*(column.to(device) for column in columns))


def genrl_pretraining_update(args: genrl.Args) -> Learner:
    agent, batch = genrl_parts(args)
    return Learner(agent, lambda: agent.update_model(batch))


def genrl_behaviour_update(args: genrl.Args) -> Learner:
    agent, _ = genrl_parts(args)
    agent.begin_behaviour()
    numbers = itertools.count()
    return Learner(agent, lambda: agent.update_behaviour(agent.data_free_starts(), next(numbers)))


def skewfit_parts(args: skewfit.Args) -> tuple[skewfit.Agent, skewfit.GoalReplay]:
    device, shape = skewfit.set_up_torch(args), (3, args.image_size, args.image_size)
    agent, episodes = skewfit.Agent(shape, ACTION_SIZE, args, device), args.buffer_size // args.horizon
    replay = skewfit.GoalReplay(shape, ACTION_SIZE, agent.model.latent_size, args, device)
    obs = random_frames(args.image_size, episodes, args.horizon + 1)
    replay.add_episodes(obs, obs[:, 0], torch.rand(episodes, args.horizon, ACTION_SIZE))
    skewfit.skew_replay(agent, replay, 0, np.random.default_rng(0))
    replay.encoded = torch.arange(episodes, device=device)
    replay.latents = torch.randn(episodes, args.horizon + 1, agent.model.latent_size, device=device)
    replay.goals = replay.proposed = replay.latents[:, 0]
    return agent, replay


def skewfit_sac_update(args: skewfit.Args) -> Learner:
    agent, replay = skewfit_parts(args)
    return Learner(agent, lambda: agent.update(replay.sample()))


def skewfit_model_update(args: skewfit.Args) -> Learner:
    (agent, replay), numbers = skewfit_parts(args), itertools.count()
    return Learner(agent, lambda: agent.update_model(replay.sample_frames(), next(numbers)))
