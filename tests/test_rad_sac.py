import colorsys
import copy
import dataclasses
import math
import shutil
from pathlib import Path

import numpy as np
import probes  # noqa: F401 (registers the environments)
import pytest
import torch
from runs import ROOT, checkpoint, finish, metrics
from torch.distributions import Normal, TanhTransform, TransformedDistribution

import rad_sac
from common import UserError
from common.replay import Replay
from rad_sac import Agent, Augmenter, make_args, make_env, parse_flags, train
from solorl_tasks.naming import USUAL_TASKS

PIXEL_AUGS = "crop translate shift cutout cutout_color grayscale flip rotate rand_conv color_jitter no_aug".split()  # noqa: SIM905
SMALL_PAPER = "--preset paper --hidden-dim 16 --num-filters 4 --image-size 24"
EVERY_KIND = [
    f"--preset debug --num-layers 2 --target-convs --data-augs {'-'.join(PIXEL_AUGS)}",
    "--preset debug --conv-net moments --old-env",
    SMALL_PAPER,
    "--preset debug --encoder-type state --data-augs rand_amplitude-gaussian_noise",
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def settings(command):
    return make_args(**parse_flags(command.split()))


def images(count=64, stack=3, side=20):
    """No pixel is black or grey, and the frames of a stack are equal."""
    frames = torch.randint(1, 80, (count, 1, 3, side, side)) + torch.tensor([0, 80, 160])[:, None, None]
    return frames.repeat(1, stack, 1, 1, 1).byte()


def agent_and_replay(command="--preset debug", device="cpu"):
    args, device = settings(command), torch.device(device)
    side = args.pre_transform_image_size
    frames = images(20, 1, side)[:, 0] if args.encoder_type == "pixel" else torch.randn(20, 5)
    key = "image" if args.encoder_type == "pixel" else "vector"
    replay = Replay(20, {key: frames[0]}, 2, stack=args.frame_stack, n_step=args.n_step, device=device)
    replay.start_episode({key: frames[0].to(device)})
    for frame in frames[1:]:
        replay.add(torch.rand(2, device=device), 1.0, {key: frame.to(device)}, False)
    return Agent({key: frames[None, : args.frame_stack]}, 2, args, device), replay


def augmented(augment, batch, next_batch):
    """The two observations of a transition, and what acting sees."""
    obs, next_obs = {augment.key: batch}, {augment.key: next_batch}
    return [each[augment.key] for each in (*augment(obs, next_obs), augment.centre(obs))]


def changed_parts(agent, action):
    before = copy.deepcopy(dict(agent.named_parameters()))
    action()
    return {name.split(".")[0] for name, value in agent.named_parameters() if not value.equal(before[name])}


# ---- Command line ----


def test_a_rad_command_line_keeps_its_meaning():
    args = settings(
        "--domain_name cheetah --task_name run --encoder_type pixel --work_dir ./tmp --action_repeat 4 --save_tb "
        "--num_eval_episodes 10 --pre_transform_image_size 100 --image_size 108 --agent rad_sac --frame_stack 3 "
        "--data_augs translate --seed -1 --critic_lr 2e-4 --eval_freq 10000 --batch_size 128 --num_train_steps 600000 "
        "--init_steps 1000 --latent_dim 128 --encoder_lr=2e-4 --save_video --save_model --save_buffer --discount 0.9 "
        "--replay_buffer_capacity 1e3 --log_interval 100"
    )
    expected = dict(env_id="dm_control/cheetah-run-v0", work_dir="./tmp", critic_lr=2e-4, gamma=0.9, buffer_size=1000)
    expected |= dict(total_timesteps=2_400_000, eval_every=40_000, keep_every=40_000, learning_starts=4000)
    expected |= dict(log_every=400, capture_video=True, image_size=108, pre_transform_image_size=100)
    assert expected.items() <= vars(args).items()
    assert args.seed >= 0
    assert args.hidden_dim == rad_sac.Args.hidden_dim


@pytest.mark.parametrize(
    ("flags", "task", "repeat", "lr", "aug", "sizes"),
    [
        ("--domain-name cartpole", "cartpole-swingup", 8, 1e-3, "translate", (100, 108)),
        ("--domain-name cheetah", "cheetah-run", 4, 2e-4, "translate", (100, 108)),
        ("--env-id dm_control/walker-run-v0", "walker-run", 2, 1e-3, "crop", (100, 84)),
        ("--domain-name ball_in_cup", "ball_in_cup-catch", 4, 1e-3, "translate", (100, 108)),
        ("--pre_transform_image_size 100 --data_augs flip", "cartpole-swingup", 8, 1e-3, "flip", (84, 84)),
        ("--domain-name cheetah --critic-lr 3e-3 --data-augs no_aug", "cheetah-run", 4, 3e-3, "no_aug", (84, 84)),
    ],
)
def test_the_paper_preset_follows_the_task_unless_a_flag_is_typed(flags, task, repeat, lr, aug, sizes):
    args = settings(f"--preset paper {flags}")
    assert (args.env_id, args.action_repeat, args.critic_lr) == (f"dm_control/{task}-v0", repeat, lr)
    assert (args.data_augs, args.pre_transform_image_size, args.image_size) == (aug, *sizes)
    assert (args.batch_size, args.learning_starts) == (512, 1000 * repeat)


def test_the_paper_preset_has_the_published_settings():
    published = dict(frame_stack=3, buffer_size=100_000, num_eval_episodes=10, hidden_dim=1024, updates_per_step=1)
    published |= dict(gamma=0.99, n_step=1, init_temperature=0.1, alpha_lr=1e-4, alpha_beta=0.5, actor_beta=0.9)
    published |= dict(min_temperature=0, entropy_per_action=-1, num_colours=0, model_weight=0, actor_layer_norm=False)
    published |= dict(critic_beta=0.9, actor_log_std_min=-10, actor_log_std_max=2, q_reduction="min", policy_average=0)
    assert published.items() <= vars(make_args(preset="paper")).items()


def test_a_rad_command_line_can_extend_and_evaluate_its_run(capsys):
    command = "--preset debug --domain_name cartpole --encoder_type identity --seed -1 --save_model --run-dir run"
    rad_sac.main(f"{command} --num_train_steps 60".split())
    rad_sac.main(["--run-dir", "run", "--num_train_steps", "70"])
    rad_sac.main(f"{command} --eval-only".split())
    assert "step 560: return" in capsys.readouterr().out
    for flags, cause in (
        ("--hidden-dim 64", "--hidden-dim was 32"),
        ("--snapshot nope.pt", "no usable checkpoint at run/nope.pt"),
    ):
        with pytest.raises(SystemExit, match=cause):
            rad_sac.main(f"{command} --eval-only {flags}".split())


def test_the_fast_preset_differs_between_tasks_only_in_action_repeat():
    for domain in USUAL_TASKS:
        args = make_args(domain_name=domain, action_repeat=8)
        assert dataclasses.replace(args, env_id=rad_sac.Args.env_id) == rad_sac.Args()


@pytest.mark.parametrize(
    ("flags", "sees", "repeat"),
    [
        ("--env-id Pendulum-v1", "state", 1),
        ("--env-id Hopper-v5", "state", 4),  # whose steps last 8 ms
        ("--env-id Hopper-v5 --encoder-type pixel --action-repeat 1", "pixel", 1),
        ("--env-id HalfCheetah-v5 --obs-keys render", "pixel", 1),
        ("--env-id Dot-v0", "pixel", 1),
    ],
)
def test_outside_dm_control_the_defaults_follow_the_observation_and_the_step(flags, sees, repeat):
    args = settings(flags)
    assert (args.encoder_type, args.action_repeat) == (sees, repeat)
    assert args.gamma == (0.975 if "Dot" in flags else 0.99)  # the dot has no `dt`
    assert (args.frame_stack, args.data_augs) == ((3, "translate") if sees == "pixel" else (1, "no_aug"))


@pytest.mark.parametrize(
    ("flags", "hold", "temperature"),
    [
        ("--env-id HalfCheetah-v5", 1, 1.0),
        ("--env-id HalfCheetah-v5 --random-hold 4 --init-temperature 0.2", 4, 0.2),
        ("--env-id HalfCheetah-v5 --preset paper", 1, 0.1),
        ("--env-id Hopper-v5", 16, 0.05),
        ("--env-id Dot-v0", 16, 0.05),
    ],
)
def test_a_simulator_with_long_steps_explores_by_entropy_and_not_by_held_actions(flags, hold, temperature):
    args = settings(flags)
    assert (args.random_hold, args.init_temperature) == (hold, temperature)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--domain-name cartpol", "one of .*cartpole"),
        ("--domain-name finger --task-name spun", "finger-spin"),
        ("--domain-name finger --env-id Pendulum-v1", "either"),
        ("--num-train-steps 10 --total-timesteps 10", "either"),
        ("--env-id CartPole-v1", "continuous"),
        ("--data-augs crop-blur", "'blur'"),
        ("--encoder-type state --data-augs crop", "no state augmentation 'crop'"),
        ("--data-augs translate --image-size 84 --pre-transform-image-size 100", "translate cannot turn"),
        ("--image-size 100 --pre-transform-image-size 84", "crop cannot turn"),
        ("--conv-net flat --num-layers 20", "do not fit"),
        ("--num-layers 4", "do not fit"),
        ("--buffer-size 1e12", "GB free.*--buffer-size"),
        ("--gamma 1.5", r"\[0, 1\]"),
        ("--actor-log-std-min 3", "below --actor-log-std-max"),
    ],
)
def test_impossible_settings_are_named_before_anything_is_written(flags, cause):
    with pytest.raises(SystemExit, match=cause):
        rad_sac.main(["--preset", "debug", *flags.split()])
    assert not list(Path().iterdir())


# ---- Environments ----


@pytest.mark.parametrize("domain", USUAL_TASKS)
def test_every_domain_renders_and_replays_exactly_from_a_seed(domain):
    args = make_args(domain_name=domain, preset="debug")
    with make_env(args) as env, make_env(args) as other:
        for each, seed in ((other, 9), (other, 1), (env, 1)):  # an earlier episode must leave no trace
            each.reset(seed=seed)
        for action in torch.rand(3, *env.action_space.shape).numpy():
            (obs, *rest), (other_obs, *other_rest) = env.step(action), other.step(action)
            assert rest[:3] == other_rest[:3]
    assert obs["image"].equal(other_obs["image"])
    assert obs["image"].float().std() > 5


@pytest.mark.parametrize("flags", ["--env-id Pendulum-v1", "--env-id InvertedPendulum-v5 --capture-video", SMALL_PAPER])
def test_other_environments_and_the_paper_agent_train_from_pixels(flags):
    short = "--total-timesteps 96 --learning-starts 48 --log-every 48 --num-eval-episodes 1 --action-repeat 8"
    train(
        settings(f"--preset debug {short} --encoder-type pixel --buffer-size 99 --batch-size 4 --run-dir run {flags}")
    )
    assert checkpoint("run")["progress"]["updates"] >= 5
    assert np.load(max(Path("run/replay").iterdir()))["image"].std(axis=0).max() > 5


def test_actions_are_mapped_onto_the_bounds():
    env = make_env(make_args(env_id="Terminal-v0", encoder_type="state"))
    env.reset()
    for unit, expected in ((-1, [0, -5, -1]), (0.5, [7.5, -3.5, 0.5]), (1, [10, -3, 1])):
        env.step(np.full(3, unit, np.float32))
        assert env.unwrapped.last_action.tolist() == expected


def test_a_random_action_is_held():
    train(
        settings(
            "--preset debug --env-id Pendulum-v1 --encoder-type state --random-hold 2 --total-timesteps 3 --run-dir run"
        )
    )
    first, second, third = checkpoint("run")["stores"]["episode"]["actions"]
    assert first == second != third


def test_logs_count_environment_steps():
    train(settings("--preset debug --encoder-type state --total-timesteps 2000 --eval-every 1e6 --run-dir run"))
    lines = metrics("run")
    episodes = [(line["step"], line["charts/episodic_length"]) for line in lines if "charts/episodic_return" in line]
    assert episodes == [(1000, 1000), (2000, 1000)]
    assert lines[-1]["step"] == 2000
    assert checkpoint("run")["progress"]["updates"] == 250 - 50  # one for each decision after the random ones


@pytest.mark.parametrize(
    ("flags", "variables", "status", "message"),
    [
        ("", dict(MUJOCO_GL=None, PYOPENGL_PLATFORM=None, DISPLAY=None), 0, "renderer: "),
        ("", dict(MUJOCO_GL="nonsense"), 1, "apt install"),
        (
            "--encoder-type state --env-id dm_control/quadruped-escape-v0",
            dict(MUJOCO_GL="nonsense"),
            0,
            "step 8: return",
        ),
    ],
)
def test_bare_machines_work_or_are_told_the_fix(flags, variables, status, message):
    found, output = finish(ROOT / "rad_sac.py", *f"--preset debug --total-timesteps 8 {flags}".split(), **variables)
    assert (found, message in output, "Traceback" in output) == (status, True, False), output


# ---- Augmentations ----


@pytest.mark.parametrize("name", [*PIXEL_AUGS, "-".join(PIXEL_AUGS)])
@pytest.mark.parametrize(("count", "stack", "size"), [(1, 1, 9), (5, 4, 33), (64, 3, 20)])
def test_augmentations_fit_any_shape_and_treat_a_stack_alike(name, count, stack, size):
    args = make_args(data_augs=name, image_size=size)
    batch = images(count, stack, args.pre_transform_image_size)
    original = batch.clone()
    obs, next_obs, centred = augmented(Augmenter(args), batch, batch)
    assert obs.shape == next_obs.shape == centred.shape == (count, stack, 3, size, size)
    torch.testing.assert_close(obs, obs[:, :1].expand_as(obs), rtol=0, atol=1e-3)
    assert batch.equal(original)
    if count == 64:
        assert obs.equal(next_obs) == (name in ("translate", "no_aug"))


def test_crops_are_windows_at_every_offset():
    batch = images(300, side=8)
    offsets = [(top, left) for top in range(3) for left in range(3)]
    found = [
        next((y, x) for y, x in offsets if window.equal(image[..., y : y + 6, x : x + 6]))
        for image, window in zip(batch, rad_sac.crop(batch, 6), strict=True)
    ]
    assert set(found) == set(offsets)


def test_shifts_reach_every_offset_and_repeat_the_border():
    rows = torch.arange(42, dtype=torch.uint8)[:, None].expand(200, 1, 3, 42, 42)
    found = {tuple(image[0, 0, :, 0].tolist()) for image in rad_sac.shift(rows)}
    assert found == {tuple((torch.arange(42) + offset).clamp(0, 41).tolist()) for offset in range(-2, 3)}


def test_translate_keeps_the_whole_frame_and_acting_sees_it_centred():
    augment, batch = Augmenter(make_args(preset="paper")), images(100, 1, 100)
    moved, _, centred = augmented(augment, batch, batch)
    assert moved[moved > 0].equal(batch.flatten())
    assert set(moved[:, 0, 0].any(2).byte().argmax(1).tolist()) == set(range(9))
    assert centred[..., 4:104, 4:104].equal(batch)


def test_cutouts_reach_every_pixel_and_have_colour():
    batch = images(3000, 1, 42)
    covered = rad_sac.cutout(batch)[:, 0, 0] == 0
    assert covered.any(0).all()
    assert set(covered.any(2).sum(1).tolist()) == set(range(5, 15))
    painted = rad_sac.cutout_color(torch.zeros_like(batch)).amax((1, 3, 4)).float()  # [B, 3]
    assert painted.mean(0).tolist() == pytest.approx([127.5] * 3, abs=5)
    assert abs(painted.T.corrcoef()[0, 1]) < 0.1


@pytest.mark.parametrize(
    ("name", "outcome", "share"),
    [
        ("grayscale", lambda x: torch.einsum("bkchw,c->bkhw", x, torch.tensor([0.2989, 0.587, 0.114]))[:, None], 0.3),
        ("flip", lambda x: x.flip(4), 0.2),
        ("rotate", lambda x: x.flip(4).mT, 0.1),
        ("rotate", lambda x: x.flip(3, 4), 0.1),
        ("rotate", lambda x: x.flip(3).mT, 0.1),
    ],
)
def test_occasional_augmentations_have_their_published_rates(name, outcome, share):
    batch = images(4000, 1, 4)
    matches = (getattr(rad_sac, name)(batch) - outcome(batch.float())).abs().flatten(1).amax(1) < 0.01
    assert matches.float().mean() == pytest.approx(share, abs=0.02)


def test_rand_conv_draws_a_xavier_kernel_for_each_sample():
    impulse = torch.zeros(500, 1, 3, 3, 3, dtype=torch.uint8)
    impulse[:, :, 0, 1, 1] = 1
    assert rad_sac.rand_conv(impulse).std(0).mean() == pytest.approx(math.sqrt(2 / 54), rel=0.05)


def test_color_jitter_keeps_the_signs_of_a_difference():
    signs = torch.randint(2, (64, 1, 3, 20, 20)) * 2 - 1
    jittered = rad_sac.color_jitter(images(stack=1) * signs)
    assert (jittered * signs).min() >= 0
    assert (jittered < 0).float().mean() > 0.3


def test_color_jitter_agrees_with_colorsys():
    colours = torch.randint(20, 180, (500, 1, 3, 1, 1), dtype=torch.uint8)  # one pixel has no contrast to change
    before, after = (
        np.array([colorsys.rgb_to_hsv(*pixel) for pixel in batch.flatten(1).tolist()])
        for batch in (colours, rad_sac.color_jitter(colours))
    )
    turn = (after[:, 0] - before[:, 0] + 0.5) % 1 - 0.5
    assert (turn.min(), turn.max()) == pytest.approx((-255 / 720, 255 / 720), abs=0.01)
    for ratio in (after / before.clip(1e-9))[:, 1:].T:
        assert (ratio.min(), ratio.max()) == pytest.approx((0.6, 1.4), abs=0.02)


def test_state_augmentations_share_their_draw_and_leave_acting_alone():
    states = torch.rand(2000, 2, 4) + 1
    scale, noise = (
        Augmenter(make_args(encoder_type="state", data_augs=n)) for n in ("rand_amplitude", "gaussian_noise")
    )
    ratios = torch.cat(augmented(scale, states, 2 * states)[:2], 1) / torch.cat([states, 2 * states], 1)
    assert ratios.std((1, 2)).max() < 1e-6
    assert (ratios.min(), ratios.max()) == pytest.approx((0.6, 1.2), abs=0.01)
    obs, next_obs, acted_on = augmented(noise, states, 2 * states)
    torch.testing.assert_close(obs - states, next_obs - 2 * states)
    assert (obs - states).std() == pytest.approx(0.1, rel=0.05)
    assert acted_on.equal(states)


# ---- Networks and losses ----


def test_the_paper_networks_have_the_published_sizes():
    agent, _ = agent_and_replay("--preset paper --data-augs crop")
    assert sum(parameter.numel() for parameter in agent.encoder.parameters()) == 30_368
    assert agent.actor.projection[0].weight.shape == (50, 39_200)


def test_moments_follow_a_moving_shape():
    encoder = rad_sac.MomentEncoder(make_args(frame_stack=2, image_size=48, num_layers=1, num_filters=16))
    frames = torch.zeros(1, 2, 3, 48, 48)
    frames[0, 0, :, 12:20, 12:16] = frames[0, 1, :, 12:20, 20:24] = 255  # two cells of twelve to the right
    velocity = encoder(frames)[0].chunk(2)[0] / 4
    assert velocity[:2].tolist() == pytest.approx([0, 2 * 4 / 11], abs=0.01)
    assert velocity[2:].view(16, -1)[:, :5].abs().median() < 0.01  # offsets and spreads stay


def test_colours_report_their_central_moments_and_how_those_changed():
    layer = rad_sac.ColourMoments(make_args(num_colours=2, image_size=5))
    layer.colours.copy_(torch.tensor([[1, 0, 0], [0, 0, -1]]))
    frames = 100 * torch.randn(1, 3, 3, 5, 5)

    def moments(response):
        weights = np.maximum(response.numpy(), 0) ** 2
        y, x = np.meshgrid(*[np.linspace(-1, 1, 5)] * 2, indexing="ij")
        centre = [np.average(y, weights=weights), np.average(x, weights=weights)]
        y, x = y - centre[0], x - centre[1]
        powers = [40 * y * y, 40 * x * x, 40 * x * y, 160 * y**3, 160 * x**3, 160 * y * y * x, 160 * y * x * x]
        return [10 * centre[0], 10 * centre[1], *(np.average(power, weights=weights) for power in powers)]

    before, now = (np.array([moments(frame[0]), moments(-frame[2])]) for frame in frames[0, 1:])
    np.testing.assert_allclose(layer(frames).view(2, 9, 2).mT, [now, now - before], atol=0.01)


@pytest.mark.parametrize("colour", [[0, 0, 0], [1, 1, 1], [1, 0.5, 0]])
def test_a_scene_with_one_colour_or_none_gives_finite_features(colour):
    agent, replay = agent_and_replay()
    agent.fit((images(side=26)[:, 0, :1] * torch.tensor(colour)[:, None, None]).byte())
    assert all(loss.isfinite() for loss in agent.update(replay.sample(8), 0).values())


def test_fitted_colours_respond_alike_to_a_scene_of_strong_and_faint_hues():
    layer = rad_sac.ColourMoments(make_args())
    frames = torch.randn(100, 3, 30, 30) * torch.tensor([50, 10, 20])[:, None, None]
    layer.fit(frames)
    assert (layer.colours @ frames.flatten(2)).std((0, 2)).tolist() == pytest.approx([1] * 8, abs=0.03)


def test_the_encoder_sees_nothing_that_an_augmentation_has_removed():
    agent, replay = agent_and_replay()
    agent.augment.steps["cutout"] = torch.zeros_like
    features = agent.critic_loss(replay.sample(8))[2]
    torch.testing.assert_close(features, features[:1].expand_as(features))


def test_the_model_loss_is_that_of_the_reward_and_the_next_latent():
    losses = []
    for weight in (1, 3):
        agent, replay = agent_and_replay(f"--preset debug --model-weight {weight} --gamma 0")
        for layer, bias in ((agent.model[-1], 1.0), (agent.encoder.convs.projection[-1], 0.5)):
            torch.nn.init.zeros_(layer.weight)
            torch.nn.init.constant_(layer.bias, bias)
        batch = replay.sample(2)._replace(reward=torch.tensor([24.0, 0.0]), discount=torch.zeros(2))  # 3 and 0 a step
        losses.append(agent.critic_loss(batch)[0].item())
    model_loss = (2**2 + 1**2) / 2 + 2 * 0.5**2
    assert losses == pytest.approx([9 + model_loss, 9 + 3 * model_loss], rel=1e-3)


def test_standardised_features_settle_and_only_training_moves_the_averages():
    layer, draw = rad_sac.Standardise(2), lambda: torch.randn(500, 2) * torch.tensor([0.5, 30]) + 7
    for _ in range(1000):
        layer(draw())
    with torch.no_grad():
        layer(1e6 * draw())
        assert torch.cat(torch.std_mean(layer(draw()), 0)).tolist() == pytest.approx([1, 1, 0, 0], abs=0.15)


def test_the_background_is_the_median_frame_and_is_removed():
    train(settings("--preset debug --env-id Pendulum-v1 --encoder-type pixel --total-timesteps 401 --run-dir run"))
    agent, _ = agent_and_replay()
    agent.background.copy_(checkpoint("run")["agent"]["background"])
    assert (agent.background == 255).float().mean() > 0.95  # the white canvas, without the pendulum
    frames = images(side=26)
    assert agent.foreground(dict(image=frames))["image"].int().equal(frames.int() - agent.background)


def test_the_log_density_matches_torch_distributions():
    mean, log_std = torch.randn(100, 3) / 2, torch.rand(100, 3) - 2
    action, log_prob = rad_sac.sample_action(mean, log_std)
    expected = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform()).log_prob(action).sum(1)
    torch.testing.assert_close(log_prob, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("flags", "reward", "next_q", "q"),
    [("--q-reduction min --no-average-rewards", 16, 3, 1), ("--action-repeat 8", 2, 4, 1.5)],
)
def test_losses_match_values_worked_out_by_hand(monkeypatch, flags, reward, next_q, q):
    agent, replay = agent_and_replay(f"--preset debug --init-temperature 0.5 --model-weight 0 {flags}")
    # A quiet start has zero weights here, so these biases are the Q values.
    agent.critic.heads[-1].bias.data[:, 0, 0] = torch.tensor([1.0, 2.0])
    agent.target_critic.heads[-1].bias.data[:, 0, 0] = torch.tensor([5.0, 3.0])
    monkeypatch.setattr(rad_sac, "sample_action", lambda mean, _: (mean, torch.full((2,), -1.0)))
    batch = replay.sample(2)._replace(reward=torch.tensor([16.0, 0.0]), discount=torch.tensor([0.9, 0.0]))
    loss, _, features = agent.critic_loss(batch)
    target = reward + 0.9 * (next_q + 0.5)
    assert loss.item() == pytest.approx(((target - 1) ** 2 + 1) / 2 + ((target - 2) ** 2 + 4) / 2)
    assert [loss.item() for loss in agent.actor_loss(features)] == pytest.approx([-0.5 - q, 0.5 * (1 + 0.5 * 2)])


@pytest.mark.parametrize("flags", ["", "--detach-encoder"])
def test_only_the_critic_trains_the_convolutions(flags):
    agent, replay = agent_and_replay(f"{SMALL_PAPER} {flags}")
    loss, _, features = agent.critic_loss(replay.sample(8))
    assert changed_parts(agent, lambda: rad_sac.descend(loss, agent.critic_optimizer)) == (
        {"critic"} if flags else {"critic", "encoder"}
    )
    loss = sum(agent.actor_loss(features))
    optimizers = (agent.actor_optimizer, agent.alpha_optimizer)
    assert changed_parts(agent, lambda: rad_sac.descend(loss, *optimizers)) == {"actor", "log_alpha"}


def test_the_paper_agent_updates_its_actor_and_targets_every_second_step_at_two_rates():
    agent, replay = agent_and_replay(SMALL_PAPER)
    assert changed_parts(agent, lambda: agent.update(replay.sample(8), 1)) == {"encoder", "critic"}
    old = copy.deepcopy(agent.state_dict())
    assert "actor" in changed_parts(agent, lambda: agent.update(replay.sample(8), 2))
    new = agent.state_dict()
    for name in (name for name in new if name.startswith("target_")):
        expected = old[name] + (0.01 if "heads" in name else 0.05) * (new[name.removeprefix("target_")] - old[name])
        torch.testing.assert_close(new[name], expected, rtol=0, atol=2e-7)


# ---- Learning ----


def probe(flags):
    small = "--preset debug --eval-every 1e6 --learning-starts 100 --random-hold 1 --batch-size 32 --run-dir run"
    quick = "--n-step 3 --actor-update-freq 1 --init-temperature 0.02"
    return train(settings(f"{small} {quick} {flags}"))["eval/episodic_return"]


@pytest.mark.parametrize(("floor", "alpha"), [(0.01, 0.01), (0, 0.02 * math.exp(-2)), (0.5, 0.02)])
def test_the_temperature_stops_at_its_floor(floor, alpha):
    agent, replay = agent_and_replay(f"--preset debug --alpha-lr 2 --init-temperature 0.02 --min-temperature {floor}")
    agent.update(replay.sample(8), 0)  # Adam's first step is its learning rate
    assert agent.log_alpha.exp().item() == pytest.approx(alpha, rel=1e-3)


def test_evaluation_uses_a_running_average_of_the_policy():
    agent, replay = agent_and_replay("--preset debug --policy-average 4")
    old = copy.deepcopy(agent.policy.state_dict())
    agent.update(replay.sample(8), 1000)
    expected = {name: 0.75 * old[name] + 0.25 * new for name, new in agent.policy.state_dict().items()}
    torch.testing.assert_close(agent.average_policy.state_dict(), expected)
    agent.average_policy[1].mlp[-1].bias.data[:2] = 100
    assert agent.act(replay.sample(1).obs, explore=False).tolist() == [1, 1]
    assert agent.act(replay.sample(1).obs, explore=True).max() < 1


@pytest.mark.parametrize(("flags", "solves"), [("", True), ("--critic-tau 1e-9", False)])
def test_a_delayed_reward_is_learned_from_pixels_only_by_bootstrapping(flags, solves):
    score = probe(f"--env-id Dot-v0 --n-step 1 --frame-stack 1 --total-timesteps 600 --num-eval-episodes 40 {flags}")
    assert score > 0.8 if solves else score < 0.4


@pytest.mark.parametrize(
    ("flags", "solves"),
    [("", True), ('--env-kwargs {"noise":60}', True), ("--num-colours 0", True), ("--old-env", False)],
)
def test_light_is_told_from_dark_in_a_grey_scene(flags, solves):
    score = probe(f"--env-id Stone-v0 --frame-stack 1 --total-timesteps 350 --num-eval-episodes 40 {flags}")
    assert score > 0.8 if solves else score < 0.4


@pytest.mark.parametrize(("flags", "solves"), [("", True), ("--data-augs crop", False)])
def test_the_border_of_a_users_camera_is_seen(flags, solves):
    stone = '--env-id Stone-v0 --env-kwargs {"at_edge":true}'
    score = probe(f"{stone} --frame-stack 1 --total-timesteps 350 --num-eval-episodes 40 {flags}")
    assert score > 0.8 if solves else score < 0.4


def test_every_pixel_of_a_users_camera_reaches_the_convolutions_and_the_colours():
    args = settings("--env-id Dot-v0")
    frames = (255 * torch.rand(8, 3, 3, 34, 34)).requires_grad_()
    seen = rad_sac.Augmenter(args).centre({"image": frames})["image"]
    for part in (rad_sac.SmallEncoder(args), rad_sac.ColourMoments(args)):
        features = part(seen)
        (gradient,) = torch.autograd.grad(features, frames, torch.randn_like(features), retain_graph=True)
        assert gradient.abs().sum((0, 1, 2)).all()


def test_two_typed_sizes_are_still_cropped_outside_dm_control():
    assert settings("--env-id Dot-v0 --pre-transform-image-size 50 --image-size 48").data_augs == "crop"


@pytest.mark.parametrize(("env_id", "value"), [("TimeLimit-v0", 2), ("Terminal-v0", (1.75 + 1.5 + 1) / 3)])
def test_time_limits_bootstrap_and_terminals_do_not(env_id, value):
    probe(f"--env-id {env_id} --encoder-type state --gamma 0.5 --init-temperature 1e-6 --total-timesteps 600")
    found = metrics("run")[-2]["losses/qf_values"]
    # No step starts from the last observation, so its value is a guess, and only roughly that of an endless episode.
    assert found == pytest.approx(value, abs=0.25)


def test_init_from_brings_the_network_settings_and_keeps_the_background():
    train(settings("--preset debug --env-id Dot-v0 --hidden-dim 8 --image-size 20 --total-timesteps 410 --run-dir a"))
    train(args := settings("--preset debug --init-from a/best.pt --total-timesteps 410 --seed 2 --run-dir b"))
    assert (args.env_id, args.hidden_dim, args.image_size, args.pre_transform_image_size) == ("Dot-v0", 8, 20, 18)
    assert checkpoint("b")["agent"]["background"].equal(checkpoint("a")["agent"]["background"])
    with pytest.raises(UserError, match=r"does not fit at actor\.mlp"):
        train(settings("--preset debug --init-from a --hidden-dim 4"))


def test_init_from_refuses_weights_that_have_no_background_yet():
    train(settings("--preset debug --env-id Dot-v0 --total-timesteps 400 --run-dir a"))
    with pytest.raises(UserError, match="before its first update"):
        train(settings("--init-from a --run-dir b"))
    assert not Path("b").exists()


# ---- Devices ----


@pytest.mark.parametrize("command", EVERY_KIND)
def test_sampling_and_updating_read_nothing_back_from_the_device(command, fused_on_meta):
    agent, replay = agent_and_replay(command, "meta")
    losses = agent.update(replay.sample(4), 0)
    assert [loss.is_meta for loss in losses.values()] == [True] * 5


@pytest.mark.slow
@pytest.mark.parametrize("command", EVERY_KIND)
def test_each_loss_traces_as_one_graph_and_draws_fresh_noise(command):
    torch.compiler.reset()
    agent, replay = agent_and_replay(f"{command} --no-quiet-start --no-standardise")
    traced = [
        torch.compile(loss, backend="aot_eager", fullgraph=True) for loss in (agent.critic_loss, agent.actor_loss)
    ]
    batch = replay.sample(4)
    loss, _, features = traced[0](batch)
    assert loss != traced[0](batch)[0]
    assert traced[1](features)[0] != traced[1](features)[0]


def test_the_traced_crop_equals_the_cpus_shortcut():
    batch, results = images(), []
    for crop in (rad_sac.crop, torch.compile(rad_sac.crop, backend="eager", fullgraph=True)):
        torch.manual_seed(0)
        results.append(crop(batch, 16))
    assert torch.equal(*results)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("--device cpu --compile", marks=pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")),
        pytest.param("--device cuda", marks=needs_cuda),
        pytest.param("--device cuda --compile", marks=needs_cuda),
    ],
)
def test_a_run_moves_to_another_device_or_mode_and_back(flags):
    torch.compiler.reset()
    for budget, mode in ((440, "--device cpu"), (520, flags), (560, "--device cpu --no-compile")):
        train(settings(f"--preset debug --run-dir run --total-timesteps {budget} {mode}"))
    assert checkpoint("run")["progress"]["updates"] == 20


def test_a_policy_that_is_not_finite_never_reaches_the_simulator():
    agent, replay = agent_and_replay()
    agent.actor.mlp[0].bias.data.fill_(math.nan)
    with pytest.raises(UserError, match="action is not finite"):
        agent.act(replay.sample(1).obs, explore=True)
