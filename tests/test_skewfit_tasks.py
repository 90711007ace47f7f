"""The worlds of skewfit.py, Gymnasium's goal environments among them, and goals from pictures."""

import math
from itertools import product
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import ExifTags, Image
from runs import assert_same_run, assert_same_weights, metrics, settings, stopped_at

import skewfit
from common import UserError
from solorl_tasks import goal_gym
from solorl_tasks.goal_episodes import random_episodes
from solorl_tasks.goal_scores import count_visits, coverage
from solorl_tools import goals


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

    def __init__(self, lies=False, ends_at=None, reports=True):
        place = gym.spaces.Box(-np.inf, np.inf, (3,), float)
        self.observation_space = gym.spaces.Dict(observation=place, achieved_goal=place, desired_goal=place)
        self.action_space = gym.spaces.Box(-5, 5, (3,))
        self.lies, self.ends_at, self.reports = lies, ends_at, reports

    def observe(self):
        return dict(observation=self.velocity, achieved_goal=self.place, desired_goal=self.goal + self.lies)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (self.place, self.goal), self.velocity, self.age = self.np_random.uniform(-0.01, 0.01, (2, 3)), np.zeros(3), 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space
        assert self.age != self.ends_at
        self.velocity, self.age = 0.9 * self.velocity + 4e-5 * action, self.age + 1
        self.place = (self.place + self.velocity).clip(-0.01, 0.01)
        success = np.linalg.norm(self.place - self.goal) < 0.003
        info = dict(is_success=success) if self.reports else {}
        return self.observe(), 7 * self.lies + success, self.age == self.ends_at, False, info


for name, options in dict(Marble={}, LyingMarble=dict(lies=True), BriefMarble=dict(ends_at=5)).items():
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


FILMED = dict(Filmed={}, LyingFilmed=dict(lies=True), DenseFilmed=dict(scale=1), FloatFilmed=dict(dtype=float))
FILMED |= dict(UnpaidFilmed=dict(scale=0))
for name, options in FILMED.items():
    gym.register(f"{name}-v0", FilmedMarble, max_episode_steps=40, kwargs=options)
gym.register("CameraMarble-v0", lambda: WithCamera(FilmedMarble("rgb_array")), max_episode_steps=40)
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
    for start, picture, place in zip(starts, world.draw(goals, 48), world.position(goals), strict=True):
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
    for name in ("Filmed", "CameraMarble"):
        train(f"{PIXELS} {name}-v0 --total-timesteps 200", name)
    assert_same_weights("Filmed", "CameraMarble")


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
    picture.resize((96, 48), Image.Resampling.NEAREST).convert("RGBA").save(folder / "b c.PNG")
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
        ("--env-id BriefMarble-v0", "ended an episode after 5 steps"),
        ("--env-id Pendulum-v1", "no goal environment"),
        ("--env-id nowhere:Maze-v0", "needs the module nowhere"),
        ("--env-id ./mine.py:Maze-v0", "no module's name"),
        ("--env-id PointMaze_Huge-v3", "cannot make"),
        ("--env-id Marble-v0 --encoder-type pixel", "give it a render"),
        ("--env-id Marble-v0 --capture-video", "filmed only from pixels"),
    ],
)
def test_a_mistake_is_named_before_training(flags, cause):
    with pytest.raises(UserError, match=cause):
        train(flags)
    assert not Path("run").exists()
