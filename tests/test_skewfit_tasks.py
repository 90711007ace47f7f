"""The worlds of skewfit.py, Gymnasium's goal environments among them, and goals from pictures."""

import json
import math
import random
import shutil
import sys
from contextlib import nullcontext
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from runs import ROOT, assert_same_run, assert_same_weights, metrics, settings, stopped_at

import skewfit
from common import UserError
from solorl_tasks import goal_gym
from solorl_tasks.goal_episodes import acted, random_episodes
from solorl_tasks.goal_scores import count_visits, coverage, judge
from solorl_tools import goals
from solorl_tools.migrate import main as migrate


def debug(flags=""):
    return settings(skewfit, f"--preset debug --device cpu {flags}")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize(
    ("start", "action", "end"),
    [
        ((-0.1, -0.9), (1, 0.5), (-0.1, -0.8)),  # slides along a wall
        ((-0.1, -0.5), (1, 0), (0.1, -0.5)),  # through a door
        ((0.5, 0.1), (0, -1), (0.5, -0.1)),
        ((-0.1, -0.1), (1, 1), (-0.1, -0.1)),  # not through the crossing
        ((0.9, -0.9), (1, -1), (1, -1)),
    ],
)
def test_the_point_passes_doors_and_not_walls(start, action, end):
    assert skewfit.Maze(debug()).step(np.array([start]), np.array([action]))[0] == pytest.approx(end)


def test_a_frame_shows_where_the_point_is():
    red = skewfit.Maze(debug()).observe(np.array([[0.5, 0.5], [0.52, 0.5], [-0.5, 0.5]]))[:, 0].float()
    columns, rows = (red.sum(axis) @ torch.arange(24.0) / red.sum((1, 2)) for axis in (1, 2))
    assert columns.tolist() == pytest.approx([16.5, 16.7, 6.5], abs=0.05)
    assert rows.tolist() == pytest.approx([6.5] * 3, abs=0.05)


def test_the_bar_hides_the_point_now_and_then_but_never_a_goal(rng):
    env = skewfit.OccludedMaze(debug())
    states = random_episodes(env, env.start(20, rng), rng).states
    hidden = (env.observe(states.reshape(-1, 3))[:, 0] == 0).flatten(1).all(1).view(20, -1)
    assert 0.1 < hidden.float().mean() < 0.4
    goals = skewfit.evaluation_goals(env, 100)
    assert torch.equal(env.observe(goals), skewfit.Maze(debug()).observe(goals[:, :2]))


def test_reacher_follows_dm_control_and_scores_its_fingertip(rng):
    from dm_control import suite

    env, reference = skewfit.Reacher(debug("--env-id reacher")), suite.load("reacher", "easy").physics
    episodes = random_episodes(env, env.at(rng.uniform(-0.5, 0.5, (3, 2))), rng)
    states, actions = episodes.states, episodes.actions.numpy()
    with reference.reset_context():
        reference.set_state(states[1, 0])
    for action in actions[1]:
        reference.set_control(action)
        reference.step(4)
    assert states[1, -1] == pytest.approx(reference.get_state(), abs=1e-5)
    assert env.position(states[1, -1]) == pytest.approx(reference.named.data.geom_xpos["finger"][:2], abs=1e-5)
    frames = env.observe(states[[0, 1, 0], -1]).float()
    assert torch.equal(frames[0], frames[2])
    assert (frames[0] - frames[1]).abs().max() > 50
    env.close()


def test_coverage_is_measured_against_uniform():
    def measures(places):
        return list(coverage(count_visits(skewfit.Maze(debug()), np.array([[(0, 0), *places]]))).values())

    assert measures(product(np.linspace(-0.875, 0.875, 8), repeat=2)) == pytest.approx([math.log(64), 0, 0])
    assert measures([(-1, -1), (1, 1)]) == pytest.approx([math.log(2), math.log(32), 62 / 64])


# ---- Gymnasium's goal environments ----


class Marble(gym.Env):
    """Slides in a small box, in three dimensions. Only its velocity tells when to brake."""

    def __init__(self, lies=False, reports=True):
        place = gym.spaces.Box(-np.inf, np.inf, (3,), float)
        self.observation_space = gym.spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)
        self.action_space = gym.spaces.Box(-5, 5, (3,))
        self.lies, self.reports = lies, reports

    def observe(self):
        return dict(observation=self.velocity, achieved_goal=self.place, desired_goal=self.goal + self.lies)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.velocity, self.age = self.np_random.uniform(-0.01, 0.01, (2, 3)), np.zeros(3), 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        self.velocity, self.age = 0.9 * self.velocity + 4e-5 * action, self.age + 1
        self.place = (self.place + self.velocity).clip(-0.01, 0.01)
        success = np.linalg.norm(self.place - self.goal) < 0.003
        info = dict(is_success=success) if self.reports else {}
        return self.observe(), 7 * self.lies + success, False, False, info


for name, options in dict(Marble={}, LyingMarble=dict(lies=True)).items():
    gym.register(f"{name}-v0", Marble, max_episode_steps=40, kwargs=options)
gym.register("QuietMarble-v0", Marble, max_episode_steps=23, kwargs=dict(reports=False))


class FilmedMarble(Marble):
    metadata = dict(render_modes=["rgb_array"], render_fps=20)  # noqa: RUF012

    def __init__(self, render_mode=None, scale=None, dtype=np.uint8, **options):
        super().__init__(**options)
        self.render_mode, self.scale, self.dtype = render_mode, scale, dtype

    def render(self):
        assert self.render_mode == "rgb_array"
        frame, (row, column) = np.zeros((48, 72, 3), self.dtype), (2000 * (self.place[:2] + 0.01)).astype(int)
        frame[row : row + 8, column : column + 8] = 255
        return frame

    def compute_reward(self, achieved_goal, desired_goal, info):
        distance = np.linalg.norm(achieved_goal - desired_goal)
        return -float(distance > 0.008) if self.scale is None else -distance * self.scale


class WithCamera(gym.ObservationWrapper):
    """The same frames, as floats with their channel first. Its own rendering shows nothing."""

    def __init__(self, env):
        super().__init__(env)
        camera = gym.spaces.Box(0, 1, (1, 48, 72))
        self.observation_space = gym.spaces.Dict(env.observation_space.spaces | dict(observation=camera))

    def observation(self, obs):
        return obs | dict(observation=self.env.render()[None, ..., 0] / 255)

    def render(self):
        return np.zeros((48, 72, 3), np.uint8)


class WithBatchAxis(WithCamera):
    def __init__(self, env):
        super().__init__(env)
        self.observation_space["observation"] = gym.spaces.Box(0, 255, (1, 48, 72, 3), np.uint8)

    def observation(self, obs):
        return obs | dict(observation=torch.from_numpy(self.env.render()[None]))


class WithDepth(WithCamera):
    def observation(self, obs):
        return obs | dict(observation=0.99 - 0.01 * super().observation(obs)["observation"])


FILMED = dict(Filmed={}, LyingFilmed=dict(lies=True), DenseFilmed=dict(scale=1), FloatFilmed=dict(dtype=float))
FILMED |= dict(UnpaidFilmed=dict(scale=0))
for name, options in FILMED.items():
    gym.register(f"{name}-v0", FilmedMarble, max_episode_steps=40, kwargs=options)
gym.register("CameraMarble-v0", lambda: WithCamera(FilmedMarble("rgb_array")), max_episode_steps=40)
gym.register("BatchMarble-v0", lambda: WithBatchAxis(FilmedMarble("rgb_array")), max_episode_steps=40)
gym.register("DepthMarble-v0", lambda: WithDepth(FilmedMarble("rgb_array")), max_episode_steps=40)
PIXELS = "--encoder-type pixel --env-id"


def train(flags, run_dir="run"):
    return skewfit.train(debug(f"--run-dir {run_dir} {flags}"))


def test_a_goal_of_three_tiny_numbers_is_learned_and_the_policy_plays_the_environment_itself():
    sizes = "--horizon 20 --initial-episodes 20 --episodes-per-iteration 20 --warmup-model-updates 200"
    flags = f"--env-id Marble-v0 {sizes} --total-timesteps 4800 --eval-every 0 --num-eval-episodes 20 --run-dir run"
    score = skewfit.train(settings(skewfit, f"{flags} --device cpu --updates-per-iteration 150"))
    assert score["eval/final_distance"] < score["eval/random_final_distance"] / 3
    assert score["eval/success_rate"] > 0.5

    policy, env, distances = skewfit.load_policy("run"), gym.make("Marble-v0"), []
    for seed in np.random.default_rng(0).integers(2**31, size=20).tolist():
        obs, _ = env.reset(seed=seed)
        policy.reset()
        for _ in range(40):
            obs, *_ = env.step(policy(obs, obs["desired_goal"]))
        distances.append(np.linalg.norm(obs["achieved_goal"] - obs["desired_goal"]))
    assert np.mean(distances) == pytest.approx(score["eval/final_distance"], rel=1e-3)


@pytest.mark.parametrize("flags", ["", "--goal-source model --lstm --dynamics-weight 1"])
def test_training_never_sees_the_tasks_goals_or_rewards(flags):
    honest, lying = (train(f"--env-id {name}-v0 {flags}", name) for name in ("Marble", "LyingMarble"))
    assert_same_weights("Marble", "LyingMarble")
    assert lying["eval/final_distance"] > 10 * honest["eval/final_distance"]


def test_from_pixels_the_tasks_goals_play_no_part_and_the_policy_takes_frames():
    honest, lying = (train(f"{PIXELS} {name}-v0 --capture-video", name) for name in ("Filmed", "LyingFilmed"))
    assert_same_weights("Filmed", "LyingFilmed")
    assert all(honest[tag] == lying[tag] for tag in honest if tag.startswith("eval/"))

    policy, env, distances, hits = skewfit.load_policy("Filmed"), FilmedMarble("rgb_array"), [], []
    world = skewfit.make_env(policy.args)
    starts, goals = world.evaluation(3, None)
    for start, picture, place in zip(starts, world.draw(goals, 24), world.position(goals), strict=True):
        env.reset(seed=int(start[0]))
        policy.reset()
        path = [np.linalg.norm(env.step(policy(env.render(), picture))[0]["achieved_goal"] - place) for _ in range(40)]
        distances.append(path[-1])
        hits.append(min(path[1::2]) <= 0.008)
    assert np.mean(distances) == pytest.approx(honest["eval/final_distance"], rel=1e-3)
    assert np.mean(hits) == honest["eval/success_rate"]


@pytest.mark.parametrize(
    ("name", "successes"), [("Filmed", [True, False]), ("DenseFilmed", None), ("UnpaidFilmed", None)]
)
def test_from_pixels_only_a_sparse_reward_judges_success(name, successes):
    world = skewfit.make_env(debug(f"{PIXELS} {name}-v0"))
    states = random_episodes(world, world.start(2, rng := np.random.default_rng(0)), rng).states
    goals = states[:, 5].copy()
    world.position(goals)[1] += 1
    np.testing.assert_equal(world.succeeded(states, goals), successes)


def test_a_camera_in_the_observation_is_seen_instead_of_the_rendering():
    for name in ("Filmed", "CameraMarble", "BatchMarble"):
        train(f"{PIXELS} {name}-v0 --total-timesteps 200", name)
    assert_same_weights("Filmed", "CameraMarble")
    assert_same_weights("Filmed", "BatchMarble")


def test_a_mazes_frame_shows_the_point_and_not_its_goal():
    env, frames = goal_gym.make("PointMaze_UMaze-v3", frame_size=24), []
    for start, goal in [((1, 1), (1, 3)), ((1, 1), (3, 3)), ((3, 1), (3, 3))]:
        env.reset(seed=0, options=dict(reset_cell=start, goal_cell=goal))
        frames.append(env.render())
    assert [np.array_equal(frames[1], other) for other in frames[::2]] == [True, False]


def test_pictures_as_people_save_them_are_tried_as_the_frames_that_they_show(monkeypatch):
    train("--total-timesteps 100")
    world, goals_seen, play = skewfit.make_env(skewfit.load_policy("run").args), [], skewfit.play
    frame = world.draw(world.at(np.array([[0.5, -0.5]])), 24)[0]
    (folder := Path("my [goals]")).mkdir()
    picture, exif = Image.fromarray(frame), Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    picture.save(folder / "a.png")
    picture.resize((96, 96), Image.Resampling.NEAREST).convert("RGBA").save(folder / "b c.PNG")
    picture.rotate(180).save(folder / "d.webp", exif=exif, lossless=True)
    for name in ("._a.png", "notes.txt", "paper.pdf"):
        (folder / name).write_text("no picture")
    monkeypatch.setattr(skewfit, "play", lambda *inputs: goals_seen.append(inputs[2]) or play(*inputs))
    goals.main(["run", str(folder)])
    assert sorted(path.name for path in Path("tries").iterdir()) == ["a.png.mp4", "b c.PNG.mp4", "d.webp.mp4"]
    np.testing.assert_array_equal(np.concatenate(goals_seen), [frame.transpose(2, 0, 1)] * 3)

    (folder / "e.jpg").write_text("no picture")
    for pictures, cause in [(folder, "cannot read .*e.jpg"), ("nowhere", "holds no pictures")]:
        with pytest.raises(SystemExit, match=cause):
            goals.main(["run", str(pictures)])


@pytest.fixture
def maze_picture():
    train("--total-timesteps 100")
    world = skewfit.make_env(skewfit.load_policy("run").args)
    Path("pictures").mkdir()
    return Image.fromarray(world.draw(world.at(np.array([[0.5, -0.5]])), 24)[0])


def test_a_picture_that_would_become_another_goal_is_refused(maze_picture):
    cut_out = maze_picture.convert("RGBA")
    cut_out.putalpha(maze_picture.getchannel("R"))
    for name, picture, options, cause in [
        ("a.png", cut_out, {}, "transparent"),
        ("b.png", maze_picture.convert("P"), dict(transparency=0), "transparent"),
        ("c.png", maze_picture.crop((0, 0, 32, 24)), {}, "32 x 24, and the camera's aspect ratio is 1 to 1"),
        ("d.jpg", maze_picture, dict(quality=2), "compressed so much"),
    ]:
        picture.save(path := Path("pictures", name), **options)
        with pytest.raises(SystemExit, match=f"{name} is .*{cause}"):
            goals.main(["run", "pictures"])
        path.unlink()
    assert not Path("tries").exists()
    maze_picture.resize((192, 192), Image.Resampling.NEAREST).save("pictures/e.jpg", quality=95)
    goals.main(["run", "pictures"])
    assert Path("tries/e.jpg.mp4").exists()


def test_a_pictured_goal_has_the_shape_of_the_environments_camera():
    train(f"{PIXELS} Filmed-v0 --total-timesteps 200")
    policy, env = skewfit.load_policy("run"), FilmedMarble("rgb_array")
    env.reset(seed=0)
    frame = env.render()
    policy(frame, frame[::2, ::2])
    for picture, cause in [(frame[:, :48], "aspect ratio is 1.5"), (frame[..., [0, 1, 2, 0]], "transparent")]:
        policy.reset()
        with pytest.raises(UserError, match=cause):
            policy(frame, picture)
    Path("pictures").mkdir()
    Image.fromarray(frame).save("pictures/a.png")
    Image.fromarray(frame[:, :48]).save("pictures/b.png")
    with pytest.raises(SystemExit, match=r"b\.png is 48 x 48"):
        goals.main(["run", "pictures"])


def test_every_step_is_real_when_the_horizon_does_not_divide_the_time_limit():
    world, rng = skewfit.make_env(debug("--env-id QuietMarble-v0")), np.random.default_rng(0)
    states = random_episodes(world, world.start(2, rng), rng).states
    assert np.diff(world.features(states), axis=1).any(2).all()


@pytest.mark.parametrize(("first_success", "counts"), [(23, True), (24, False)])
def test_success_counts_only_within_the_tasks_own_time_limit(first_success, counts, monkeypatch):
    step = Marble.step
    monkeypatch.setattr(Marble, "step", lambda env, a: (*step(env, a)[:4], dict(success=env.age >= first_success)))
    world, rng = skewfit.make_env(debug("--env-id QuietMarble-v0")), np.random.default_rng(0)
    states = random_episodes(world, world.start(1, rng), rng).states
    assert world.succeeded(states, None).tolist() == [counts]


class Rail(gym.Env):
    """A cart, whose action is its speed, 0.1 a step. Its options are the ways in which real environments differ."""

    action_space = line = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Dict(observation=line, achieved_goal=line, desired_goal=line)

    def __init__(self, draws="seeded", ends="never", then="goes on", clock=None, drift=0, speeds=(0.1,)):
        self.draws, self.ends, self.then, self.clock, self.drift = draws, ends, then, clock, drift
        (self.speed,) = () + speeds  # noqa: RUF005
        self.private = np.random.default_rng(0)

    def observe(self):
        return dict(observation=np.zeros(1), achieved_goal=self.place, desired_goal=self.goal)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed if self.draws == "seeded" else None)
        sources = dict(numpy=np.random.rand, python=random.random, torch=lambda: torch.rand(()).item())
        draw = (sources | dict(private=self.private.random)).get(self.draws, self.np_random.random)
        self.place, self.goal, self.age, self.is_over = np.zeros(1), np.array([0.3 + 0.6 * draw()]), 0, False
        return self.observe(), {}

    def step(self, action):
        assert not (self.is_over and self.then == "raises")
        if self.is_over and self.then == "resets":
            return self.reset()[0], 0, False, False, {}
        self.place, self.goal, self.age = self.place + self.speed * action, self.goal + self.drift, self.age + 1
        success = abs(self.place - self.goal)[0] < 0.05
        terminated = dict(never=False, at_goal=success, in_a_crash=self.place[0] > 0.25)[self.ends]
        self.is_over = terminated or self.age == self.clock
        return self.observe(), 0, terminated, self.age == self.clock, dict(success=success)


class SharedRail(Rail):
    """All copies move one cart."""

    world = {}  # noqa: RUF012
    place = property(lambda self: self.world["place"], lambda self, place: self.world.update(place=place))


class TensorRail(Rail):
    """As from a vectorised simulator. It also scales its action in place."""

    action_space = line = gym.spaces.Box(-1, 1, (1, 1))
    observation_space = gym.spaces.Dict(observation=line, achieved_goal=line, desired_goal=line)

    def observe(self):
        return {key: torch.tensor(part[None], requires_grad=True) for key, part in super().observe().items()}

    def step(self, action):
        action *= 0.5
        obs, *flags, info = super().step(2 * action[0])
        return obs, *(torch.tensor([bool(flag)]) for flag in flags), dict(success=torch.tensor([bool(info["success"])]))


class Centred(gym.ObservationWrapper):
    mean = 0

    def observation(self, obs):
        self.mean = 0.9 * self.mean + 0.1 * obs["achieved_goal"]
        return obs | dict(achieved_goal=obs["achieved_goal"] - self.mean)


def normalised_rail():
    flat = gym.wrappers.NormalizeObservation(gym.wrappers.FlattenObservation(Rail()))
    space = Rail.observation_space
    return gym.wrappers.TransformObservation(flat, lambda obs: gym.spaces.unflatten(space, obs), space)


for kind in (Rail, SharedRail, TensorRail):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=40)
gym.register("EndlessRail-v0", Rail)
gym.register("NormalisedRail-v0", normalised_rail, max_episode_steps=40)
gym.register("CentredRail-v0", lambda: Centred(Rail()), max_episode_steps=40)


def rail(flags="", **options):
    return f"--env-id Rail-v0 --env-kwargs {json.dumps(options, separators=(',', ':'))} {flags}"


def driven(flags, monkeypatch, speed=None):
    """The score of a perfect driver, or of one who keeps a speed."""

    def act(_, obs, goal, *rest):
        return (5 * (goal - obs)[:, :1]).clamp(-1, 1) if speed is None else torch.full((len(obs), 1), speed), ()

    monkeypatch.setattr(skewfit.Agent, "goal_latents", lambda _, obs: obs)
    monkeypatch.setattr(skewfit.Agent, "act", act)
    world = skewfit.make_env(args := debug(f"--num-eval-episodes 10 {flags}"))
    return skewfit.evaluate(skewfit.Agent((2,), 1, args, torch.device("cpu"), 1), world, Path())


def forward(flags):
    """Where the cart is after each action of a training episode at full speed."""
    world = skewfit.make_env(debug(flags))
    start = world.start(2, np.random.default_rng(0))
    return world.position(acted(world, start, np.ones((2, world.args.horizon, 1))).states)[1, 1:, 0]


@pytest.mark.parametrize("draws", ["numpy", "python", "torch", "unseeded", "private"])
def test_an_episode_is_judged_by_the_goal_that_it_was_given(draws, monkeypatch, capsys):
    score = driven(rail(draws=draws), monkeypatch)
    assert score["eval/success_rate"] == 1
    assert score["eval/final_distance"] < 1e-6
    assert ("does not repeat from its seed" in capsys.readouterr().out) == (draws == "private")
    if draws != "private":
        assert driven(rail(draws=draws), monkeypatch)["eval/episodic_return"] == score["eval/episodic_return"]


def test_random_actions_are_judged_by_their_own_goals_too(rng):
    world = skewfit.make_env(debug(rail(draws="private")))
    start, planned = world.evaluation(3, rng)
    states = acted(world, start, np.zeros((3, 20, 1))).states
    score = judge(world, planned, states, states)
    assert score["eval/random_final_distance"] == pytest.approx(world.task_goal(states).mean())
    assert score["eval/random_final_distance"] != pytest.approx(world.position(planned).mean())


@pytest.mark.parametrize(
    ("flags", "steps", "actions"),
    [
        ("--env-id Rail-v0 --horizon 30", 40, 20),
        ("--env-id Rail-v0 --horizon 50", 40, 40),
        ("--env-id Rail-v0 --max-episode-steps 23", 23, 12),
        ('--env-id EndlessRail-v0 --env-kwargs {"clock":90}', 90, 18),
        ('--env-id EndlessRail-v0 --env-kwargs {"clock":90,"ends":"in_a_crash"}', 90, 18),
        ("--env-id EndlessRail-v0 --max-episode-steps 70", 70, 18),
    ],
)
def test_an_evaluation_lasts_for_the_tasks_time_limit(flags, steps, actions, monkeypatch):
    backward, still = (driven(flags, monkeypatch, speed) for speed in (-1.0, 0.0))
    assert backward["eval/final_distance"] - still["eval/final_distance"] == pytest.approx(0.1 * steps)
    assert still["eval/episodic_return"] == pytest.approx(-actions * still["eval/final_distance"])


def test_eval_only_keeps_the_action_repeat_under_another_time_limit(monkeypatch):
    train("--env-id Rail-v0 --total-timesteps 200")
    ages, act = [], skewfit.Agent.act
    monkeypatch.setattr(Rail, "observe", lambda env, real=Rail.observe: real(env) | dict(observation=[env.age]))
    monkeypatch.setattr(skewfit.Agent, "act", lambda *inputs: ages.append(inputs[1][0, 1].item()) or act(*inputs))
    other = ["--env-id", "EndlessRail-v0", "--env-kwargs", '{"clock": 100}']
    skewfit.main(["--run-dir", "run", "--eval-only", *other])
    assert ages == [*range(0, 100, 2)] * 3


def test_an_old_run_of_an_id_with_no_limit_keeps_its_cut():
    shutil.unpack_archive(ROOT / "tests/old_runs/skewfit-2-goal_env.zip")
    for name, changes in dict(args=dict(env_id="EndlessRail-v0"), actions=dict(repeat=1)).items():
        path = Path(f"run/{name}.json")
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    migrate(["run"])
    world = skewfit.make_env(skewfit.make_args(run_dir="run"))
    assert (world.time_limit, world.action_repeat) == (12, 1)


def test_training_plays_on_past_the_tasks_goal_and_an_evaluation_ends_there(monkeypatch):
    for name, ends in dict(run="never", ending="at_goal").items():
        train(rail("--total-timesteps 600", ends=ends), name)
    assert_same_weights("run", "ending")
    score = driven(rail(ends="at_goal", then="raises"), monkeypatch, speed=1.0)
    assert score["eval/success_rate"] == 1
    assert score["eval/final_distance"] < 0.05


def test_an_episode_stays_where_it_failed():
    assert forward(rail(ends="in_a_crash")) == pytest.approx([0.2] + [0.3] * 19)


@pytest.mark.parametrize("then", ["raises", "resets"])
def test_an_episode_that_cannot_go_on_stays_where_it_ended(then):
    places = forward(rail(ends="at_goal", then=then))
    assert (np.diff(places) >= 0).all()
    assert 0.25 < places[5] == places[-1] < 0.95


@pytest.mark.parametrize("name", ["SharedRail", "TensorRail"])
def test_a_shared_simulator_tensors_and_actions_changed_in_place_give_the_same_run(name):
    for each in ("Rail", name):
        train(f"--env-id {each}-v0 --total-timesteps 600", each)
    assert_same_weights("Rail", name)
    assert metrics("Rail")[-1]["eval/episodic_return"] == metrics(name)[-1]["eval/episodic_return"]


def test_the_constructor_takes_a_tuple_and_eval_only_keeps_the_other_arguments():
    assert forward('--env-id Rail-v0 --env-kwargs {"speeds":(0.01,)}')[-1] == pytest.approx(0.4)
    train(rail("--total-timesteps 200", clock=40))
    args = skewfit.make_args(run_dir="run", eval_only=True, env_kwargs='{"ends": "at_goal"}')
    assert json.loads(args.env_kwargs) == dict(clock=40, ends="at_goal")


def test_a_panda_task_needs_no_module_in_its_id(monkeypatch):
    Path("panda_gym.py").write_text(f"import gymnasium\ngymnasium.register('PandaRail-v3', '{__name__}:Rail')")
    monkeypatch.syspath_prepend(".")
    monkeypatch.delitem(sys.modules, "panda_gym", raising=False)
    assert isinstance(goal_gym.make("PandaRail-v3").unwrapped, Rail)
    del sys.modules["panda_gym"], gym.registry["PandaRail-v3"]


class MarkedMarble(FilmedMarble):
    """It draws a marker of this colour and size: on its goal, or else somewhere. Its goal may follow from its start."""

    def __init__(self, render_mode=None, colour=(0, 255, 0), size=4, on_goal=True, goal_follows=False):
        super().__init__(render_mode)
        self.colour, self.size, self.on_goal, self.goal_follows = colour, size, on_goal, goal_follows

    def reset(self, **options):
        super().reset(**options)
        self.goal = -0.01 * np.sign(self.place) if self.goal_follows else self.goal
        self.mark = self.goal if self.on_goal else self.np_random.uniform(-0.01, 0.01, 2)
        return self.observe(), {}

    def render(self):
        frame, (row, column) = super().render(), (2000 * (self.mark[:2] + 0.01)).astype(int)
        frame[row : row + self.size, column : column + self.size] = self.colour
        return frame


gym.register("Marked-v0", MarkedMarble, max_episode_steps=40)


@pytest.mark.parametrize(
    ("options", "is_shown"),
    [
        ("", True),
        ('"colour":(0,30,0),"size":1', True),
        ('"colour":(255,255,255)', True),
        ('"on_goal":False', False),
        ('"size":0,"goal_follows":True', False),
    ],
)
def test_frames_are_refused_if_and_only_if_they_show_the_tasks_goal(options, is_shown):
    args = debug(f"{PIXELS} Marked-v0 --env-kwargs {{{options}}}")
    with pytest.raises(UserError, match="frames show the task's goal") if is_shown else nullcontext():
        skewfit.make_env(args)


def test_an_environments_own_error_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(Marble, "step", lambda *_: Path("missing").read_text())
    with pytest.raises(RuntimeError) as raised:
        skewfit.main(["--env-id", "Marble-v0"])
    assert isinstance(raised.value.__cause__, FileNotFoundError)


def test_a_run_resumes_exactly_and_reports_no_success_of_its_own():
    train("--env-id QuietMarble-v0", "unbroken")
    with stopped_at(skewfit, 400):
        train("--env-id QuietMarble-v0")
    train("")
    assert_same_run("run", "unbroken")
    assert "eval/success_rate" not in metrics("run")[-1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{PIXELS} FloatFilmed-v0", "a frame runs from 0.0 to 255.0"),
        ("--env-id Pendulum-v1", "no goal environment"),
        ("--env-id nowhere:Maze-v0", "needs the module nowhere"),
        ("--env-id ./mine.py:Maze-v0", "no module's name"),
        ("--env-id PointMaze_Huge-v3", "cannot make"),
        ("--env-id Marble-v0 --encoder-type pixel", "give it a render"),
        ("--env-id Marble-v0 --capture-video", "filmed only from pixels"),
        ("--env-id Marble-v0 --latent-size 2", "give --latent-size 3"),
        ("--env-id CameraMarble-v0", "observes an image"),
        ('--env-id Marble-v0 --env-kwargs {"colour":1}', "cannot make .*colour"),
        ('--env-kwargs {"size":1}', "are for Gymnasium's ids"),
        ("--max-episode-steps 9", "are for Gymnasium's ids"),
        ("--env-id EndlessRail-v0", "say how long one is with --max-episode-steps"),
        ('--env-id Rail-v0 --env-kwargs {"drift":0.1}', "desired_goal changes at step 1"),
        ('--env-id Rail-v0 --env-kwargs {"clock":40,"then":"raises"} --horizon 30', "give --horizon 20"),
        ("--env-id NormalisedRail-v0", "NormalizeObservation keeps running statistics"),
        ("--env-id CentredRail-v0", "Centred keeps running statistics"),
        (f"{PIXELS} DepthMarble-v0", "a frame runs only from 0.98 to 0.99"),
    ],
)
def test_a_mistake_is_named_before_training(flags, cause):
    with pytest.raises(UserError, match=cause):
        train(flags)
    assert not Path("run").exists()
