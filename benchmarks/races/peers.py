"""Other libraries' loops, set up from our settings so that they have the same network, batch and replay ratio."""

import importlib
import importlib.metadata
import sys
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

import c51_bsuite
import dreamer
import rad_sac
from races.loops import ACTION_SIZE, STATE_SIZE
from races.timing import Loop


class Noise(gym.Env):
    """Random observations and rewards."""

    def __init__(self, observations: gym.Space) -> None:
        self.observation_space, self.action_space = observations, gym.spaces.Box(-1, 1, (ACTION_SIZE,))

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), self.np_random.random(), False, False, {}


# ---- Stable-Baselines3 ----


def sb3_sac(args: rad_sac.Args, env: gym.Env, policy: dict[str, Any], **options: Any) -> Any:
    from stable_baselines3 import SAC

    options |= dict(buffer_size=args.buffer_size, batch_size=args.batch_size, n_steps=args.n_step, device=args.device)
    options |= dict(target_update_interval=args.critic_target_update_freq, seed=args.seed)
    model: Any = SAC("MlpPolicy", env, policy_kwargs=policy | dict(net_arch=[args.hidden_dim] * 2), **options)
    for network in [*model.critic.q_networks, *model.critic_target.q_networks] * args.critic_layer_norm:
        for place in (3, 1):
            network.insert(place, nn.LayerNorm(args.hidden_dim, elementwise_affine=False))
    return model


def sb3_steps(model: Any) -> Loop:
    """Several steps a call, so that the cost of starting `learn` does not count against it."""
    model.learn(model.learning_starts)
    while True:
        model.learn(64, reset_num_timesteps=False)
        yield 64


def sb3_pixel_updates(args: rad_sac.Args) -> Loop:
    """The actor and the critics share one encoder, which is its quickest setting. It does not augment."""
    from stable_baselines3.common.torch_layers import BaseFeaturesExtractor

    class Encoder(BaseFeaturesExtractor):
        def __init__(self, space: gym.spaces.Box) -> None:
            ours = rad_sac.Encoder(dict(image=torch.zeros(1, *space.shape).unflatten(1, (-1, 3))), args)
            projection = rad_sac.Projection(ours.size, ours.size - ours.wide_dim, args.encoder_feature_dim)
            super().__init__(space, projection.size)
            self.ours = ours
            self.projection = projection

        def forward(self, images: Tensor) -> Tensor:
            return self.projection(self.ours.joined(dict(image=images.unflatten(1, (-1, 3)))))

    env = Noise(gym.spaces.Box(0, 255, (3 * args.frame_stack, args.image_size, args.image_size), np.uint8))
    policy = dict(features_extractor_class=Encoder, share_features_extractor=True)
    model = sb3_sac(args, env, policy, learning_starts=args.buffer_size).learn(args.buffer_size)
    while True:
        model.train(args.actor_update_freq, args.batch_size)
        yield args.actor_update_freq


def sb3_state_steps(args: rad_sac.Args) -> Loop:
    updates, steps = args.updates_per_step.as_integer_ratio()
    schedule = dict(
        train_freq=steps, gradient_steps=updates, learning_starts=args.learning_starts // args.action_repeat
    )
    with rad_sac.make_env(args) as env:
        space = gym.spaces.Box(-np.inf, np.inf, (env.reset()[0]["vector"].numel(),))
        flat = gym.wrappers.TransformObservation(env, lambda obs: obs["vector"].flatten().numpy(), space)
        yield from sb3_steps(sb3_sac(args, flat, {}, **schedule))


class Catch(gym.Env):
    """bsuite's catch, with as little around it as Gymnasium allows."""

    def __init__(self) -> None:
        from bsuite.environments import catch

        self.game = catch.Catch(seed=0)
        self.observation_space = gym.spaces.Box(0, 1, self.game.observation_spec().shape)
        self.action_space = gym.spaces.Discrete(self.game.action_spec().num_values)

    def reset(self, **_: Any) -> tuple[Any, dict[str, Any]]:
        return self.game.reset().observation, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        result = self.game.step(action)
        return result.observation, result.reward, result.last(), False, {}


def sb3_dqn_steps(args: c51_bsuite.Args) -> Loop:
    """One agent: twenty of them would take twenty times as long."""
    from stable_baselines3 import DQN

    options: dict[str, Any] = dict(buffer_size=args.buffer_size, batch_size=args.batch_size, n_steps=args.n_step)
    options |= dict(train_freq=args.train_frequency, target_update_interval=args.target_network_frequency)
    options |= dict(exploration_initial_eps=args.start_e, exploration_final_eps=args.end_e, device=args.device)
    policy = dict(net_arch=[int(width) for width in args.hidden.split(",")])
    yield from sb3_steps(
        DQN("MlpPolicy", Catch(), learning_starts=args.learning_starts, policy_kwargs=policy, **options)
    )


# ---- DreamerV3. Both peers get a ready batch, where ours also samples and writes back to its replay. ----


def walker_like(**_: Any) -> Any:
    from torchrl.envs import GymWrapper

    return GymWrapper(Noise(gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,))))


def torchrl_settings(args: dreamer.Args) -> Any:
    """TorchRL's package has the example that builds its DreamerV3, but not that example's configuration files."""
    from omegaconf import OmegaConf

    env = dict(backend="custom", factory=f"{__name__}:walker_like", seed=1, use_seed=False, max_episode_steps=1000)
    networks: dict[str, Any] = dict(hidden_dim=args.hidden_dim, rnn_hidden_dim=args.deter_dim, norm_eps=1e-4)
    networks |= dict(num_categoricals=args.latents, num_classes=args.classes, unimix=dreamer.UNIFORM_MIX)
    networks |= dict(recurrent_model="block_gru", num_blocks=dreamer.BLOCKS, decoder_event_dims=None)
    networks |= dict(num_reward_bins=args.bins, num_value_bins=args.bins, policy_min_std=0.1, policy_max_std=1.0)
    layers = dict(encoder=3, decoder=3, actor=3, value=3, reward=1, dynamics=1, prior=2, posterior=1)
    networks |= {f"{part}_layers": count for part, count in layers.items()}
    rest: dict[str, Any] = dict.fromkeys(("compile_train_step", "compile_rssm", "cudagraph_train_step"))
    rest |= dict(rssm_scan_unroll=8, compile_train_step_mode="default", mixed_precision=True, separate_policy_rng=False)
    rest |= dict(free_bits=args.free_nats, dynamic_loss_weight=1.0, representation_loss_weight=0.1, use_reinforce=True)
    rest |= dict(imagination_horizon=args.imagination_horizon, continuation_horizon=333, gamma=1.0, lmbda=0.95)
    rest |= dict(return_normalization_rate=0.01, return_normalization_min_scale=1.0, replay_value_loss_weight=0.3)
    rest |= dict(slow_critic_regularization=1.0, slow_critic_tau=dreamer.SLOW_CRITIC_RATE, warmup_steps=args.warmup)
    rest |= dict(lr=args.learning_rate, adaptive_grad_clip=0.3, optimizer_eps=1e-20)
    rest["mixed_precision"] = args.device != "cpu"
    env |= dict(vector_key="observation", pixels_key=None)
    return OmegaConf.create(dict(env=env, networks=networks, optimization=rest, collector=dict(num_envs=1)))


def torchrl_updates(args: dreamer.Args) -> Loop:
    from tensordict import TensorDict

    sys.path.append(str(importlib.metadata.distribution("torchrl").locate_file("sota-implementations/dreamer_v3")))
    example, settings, device = importlib.import_module("train"), torchrl_settings(args), torch.device(args.device)
    learner = example._build_learner(settings, device, STATE_SIZE, ACTION_SIZE)
    stepper, shape = example._make_learner_update(settings, device, learner), (args.batch_size, args.batch_length)
    numbers, never = partial(torch.rand, *shape), torch.zeros(*shape, 1, dtype=torch.bool)
    arrival = dict(observation=numbers(STATE_SIZE), reward=numbers(1), done=never, terminated=never, truncated=never)
    latent = dict(state=numbers(args.latents * args.classes), belief=numbers(args.deter_dim))
    batch = TensorDict(latent | dict(action=numbers(ACTION_SIZE), is_init=never, next=arrival), shape).to(device)
    while True:
        stepper.step(None, batch.copy())
        yield 1


def sheeprl_updates(args: dreamer.Args) -> Loop:
    """Its GRU is dense, where the paper's and ours are block-diagonal."""
    import hydra
    from lightning import Fabric
    from omegaconf import OmegaConf
    from sheeprl.algos.dreamer_v3 import dreamer_v3
    from sheeprl.utils.utils import dotdict

    model = {"stochastic_size": args.latents, "discrete_size": args.classes}
    model |= {"recurrent_model.recurrent_state_size": args.deter_dim}
    model |= {"transition_model.hidden_size": args.hidden_dim, "representation_model.hidden_size": args.hidden_dim}
    model |= {"reward_model.mlp_layers": 1, "discount_model.mlp_layers": 1}
    algo: dict[str, Any] = {f"world_model.{name}": value for name, value in model.items()}
    algo |= {"dense_units": args.hidden_dim, "mlp_layers": 3, "horizon": args.imagination_horizon}
    algo |= {"per_rank_batch_size": args.batch_size, "per_rank_sequence_length": args.batch_length}
    algo |= {
        f"{kind}_keys.{part}": keys
        for kind, keys in dict(cnn=[], mlp="[state]").items()
        for part in ("encoder", "decoder")
    }
    with hydra.initialize_config_module("sheeprl.configs", version_base="1.3"):
        composed = hydra.compose(
            "config", ["exp=dreamer_v3", *(f"algo.{name}={value}" for name, value in algo.items())]
        )
    settings, fabric = (
        dotdict(OmegaConf.to_container(composed, resolve=True)),
        Fabric(accelerator=args.device.split(":")[0], devices=1),
    )
    torch.distributions.Distribution.set_default_validate_args(False)  # as its command line does
    space = gym.spaces.Dict(state=gym.spaces.Box(-np.inf, np.inf, (STATE_SIZE,)))
    world_model, actor, critic, slow_critic, _ = dreamer_v3.build_agent(fabric, (ACTION_SIZE,), True, settings, space)
    optimizers = fabric.setup_optimizers(
        *(torch.optim.Adam(part.parameters(), args.learning_rate, fused=True) for part in (world_model, actor, critic))
    )
    numbers = partial(torch.rand, args.batch_length, args.batch_size, device=fabric.device)
    batch = dict(state=numbers(STATE_SIZE), actions=numbers(ACTION_SIZE), rewards=numbers(1))
    batch |= {name: 0 * numbers(1) for name in ("terminated", "truncated", "is_first")}
    parts, moments = (world_model, actor, critic, slow_critic), dreamer_v3.Moments().to(fabric.device)
    while True:
        dreamer_v3.train(fabric, *parts, *optimizers, batch.copy(), None, settings, True, (ACTION_SIZE,), moments)
        yield 1
