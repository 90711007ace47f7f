"""Changed looks for dm_control, and the view through which a trained policy is evaluated."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from moviepy.config import FFMPEG_BINARY
from PIL import Image
from runs import assert_same_run, stopped_at

import rad_sac
from common import UserError
from common.video import write_video
from solorl_tasks.backgrounds import background_files, draw_background
from solorl_tasks.checked import Checked, layer_of
from solorl_tasks.looks import Looks, turn

ALL_HARD = dict(colours="hard", background="hard", camera="hard")
GREEN = (0, 200, 0)


def opened(domain="cartpole", task=None, **looks):
    names = dict(domain_name=domain, task_name=task)
    return rad_sac.user_env(rad_sac.make_args(**names, env_kwargs=looks, pre_transform_image_size=48))


def play(env, seed=0, steps=1):
    """The frames, and all else that the episode gave."""
    frames, results = [], [env.reset(seed=seed)[0]]
    for _ in range(steps):
        frames.append(env.render())
        results.append(env.step(np.full(env.action_space.shape, 0.3))[:2])
    return np.array(frames, int), results


def first_frame(domain="cartpole", **looks):
    with opened(domain, **looks) as env:
        return play(env)[0][0]


def green_picture(path="scenes/a.png"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (30, 20), GREEN).save(path)


@pytest.mark.parametrize("look", ALL_HARD)
def test_a_look_follows_from_the_seed_and_the_hard_level_changes_more(look):
    with opened() as plain, opened(**{look: "easy"}) as easy, opened(**{look: "hard"}) as hard:
        usual, slight, strong = (np.array([play(env, seed)[0] for seed in range(6)]) for env in (plain, easy, hard))
        assert 0 < abs(slight - usual).mean() < abs(strong - usual).mean()
        assert abs(strong[0] - strong[1]).mean() > 3 * abs(usual[0] - usual[1]).mean()
        assert np.array_equal(play(hard, seed=2)[0], strong[2])
    assert np.array_equal(first_frame(**{look: "none"}), usual[0, 0])


@pytest.mark.parametrize(("domain", "task"), [("walker", "walk"), ("quadruped", "escape")])  # which has range finders
def test_no_observation_or_reward_changes(domain, task):
    with opened(domain, task) as plain, opened(domain, task, **ALL_HARD) as hard:
        np.testing.assert_equal(play(hard, steps=5)[1], play(plain, steps=5)[1])


def test_the_colours_move_by_up_to_the_scale():
    with opened(colours="hard") as env:
        looks, model, moves = layer_of(env, Looks), env.unwrapped.physics.model, []
        usual = model.mat_rgba.copy()
        for seed in range(20):
            env.reset(seed=seed)
            moves.append(looks.drawn(lambda **_: model.mat_rgba - usual, {}))
        assert np.array_equal(model.mat_rgba, usual)
    assert (np.min(moves), np.max(moves)) == pytest.approx((-0.3, 0.3), abs=0.01)
    assert not np.array(moves)[..., 3].any()


def test_the_camera_moves_about_its_target_within_the_published_ranges_and_stays_above_the_floor():
    with opened(camera="hard") as env:
        looks, data, poses = layer_of(env, Looks), env.unwrapped.physics.data, []
        for seed in range(300):
            env.reset(seed=seed)
            poses.append(looks.drawn(lambda **_: np.r_[data.cam_xpos[0], data.cam_xmat[0]], {}))
    # The usual camera is level, at (0, -4, 1), and looks at the cart.
    offsets, axes = np.array(poses)[:, :3] - (0, 0, 1), np.array(poses)[:, 3:].reshape(-1, 3, 3)
    distances = np.linalg.norm(offsets, axis=1)
    assert offsets / distances[:, None] == pytest.approx(axes[:, :, 2], abs=0.01)
    swing, tilt = np.arctan2(offsets[:, 0], -offsets[:, 1]), np.arcsin(offsets[:, 2] / distances)
    roll = np.arctan2(axes[:, 2, 0], axes[:, 2, 1])
    ends = [(angle.min(), angle.max()) for angle in np.degrees([swing, tilt, roll])]
    assert np.array(ends) == pytest.approx(np.array([(-27, 27), (0, 27), (-27, 27)]), abs=1)
    assert (distances.min() / 4, distances.max() / 4) == pytest.approx((0.85, 1.45), abs=0.02)
    assert turn(np.array([0, 0, 1]), np.pi / 2) @ (1, 0, 0) == pytest.approx((0, 1, 0))


@pytest.mark.parametrize(("level", "floor_is_green"), [("easy", False), ("hard", True)])
def test_the_agent_and_the_video_show_a_picture_for_the_sky_and_when_hard_for_the_floor(level, floor_is_green):
    green_picture()
    with opened(background=level, background_dir="scenes") as env:
        for frame in (play(env)[0][0], layer_of(env, Checked).render()):
            assert (frame[0] == GREEN).all()
            assert (frame[-1] == GREEN).all() == floor_is_green
            red, green, _ = frame[len(frame) // 2, len(frame) // 2]
            assert red > green > 100  # the cart


@pytest.mark.parametrize(("domain", "task", "level"), [("quadruped", "escape", "hard"), ("stacker", None, "easy")])
def test_hills_count_as_the_floor_and_a_backdrop_as_the_sky(domain, task, level):
    green_picture()
    assert (first_frame(domain, task=task, background=level, background_dir="scenes") == GREEN).all(2).mean() > 0.6


@pytest.mark.parametrize("name", [None, "wide.JPG", "deeper/clip.mp4"])
def test_every_kind_of_background_moves_and_repeats(name):
    noise = np.random.default_rng(0).integers(256, size=(20, 6, 8, 3), dtype=np.uint8).repeat(8, 1).repeat(8, 2)
    Path("scenes/deeper").mkdir(parents=True)
    for clutter in ("._wide.jpg", "notes.txt"):
        Path("scenes", clutter).write_text("no picture")
    if name == "wide.JPG":
        Image.fromarray(noise[0]).save(f"scenes/{name}")
    elif name:
        write_video(Path("scenes", name), list(noise), fps=25)
    with opened(background="easy", **dict(background_dir="scenes") if name else {}) as env:
        frames = play(env, steps=30)[0]
        assert abs(frames[-1, :10] - frames[0, :10]).mean() > 1
        assert np.array_equal(play(env, steps=30)[0], frames)


@pytest.mark.parametrize(
    ("looks", "cause"),
    [
        (dict(colours="medium"), "easy, hard, none or a scale"),
        (dict(camera=True), "easy, hard, none or a scale"),
        (dict(background=0.3), "easy, hard or none"),
        (dict(background_dir="scenes"), "no effect alone"),
        (dict(background="easy", background_dir="absent"), "absent is not"),
        (dict(background="easy", background_dir="scenes"), "cannot read the background scenes/z.mp4"),
        (dict(camera="easy", camera_id=-1), "free camera"),
    ],
)
def test_a_wrong_look_is_refused_at_the_start(looks, cause):
    green_picture()
    Path("scenes/z.mp4").write_text("no video")
    with pytest.raises(UserError, match=cause):
        opened(**looks)


def test_an_agent_that_sees_states_is_not_tested_under_looks_that_cannot_reach_it():
    with pytest.raises(UserError, match="--encoder-type pixel"):
        rad_sac.user_env(rad_sac.make_args(encoder_type="state", env_kwargs=dict(colours="hard")))


def test_a_phones_upright_video_with_longer_sound_is_found_through_a_link_and_keeps_its_shape():
    frames = np.zeros((30, 40, 120, 3), np.uint8)
    frames[:, 10:30, 50:70] = np.linspace(150, 250, 30)[:, None, None, None]  # a square that grows brighter
    write_video(Path("phone/.wide.mp4"), list(frames), fps=25)
    inputs = "-display_rotation 90 -i phone/.wide.mp4 -f lavfi -i sine=d=30"
    subprocess.run([FFMPEG_BINARY, *inputs.split(), "-c:v", "copy", "phone/a.MOV"], check=True)
    Path("scenes/frames.mp4").mkdir(parents=True)
    Path("scenes/link").symlink_to("../phone")
    Path("phone/back").symlink_to("../scenes")
    files = background_files("scenes")
    assert files == [Path("scenes/link/a.MOV")]
    first, later = (np.asarray(draw_background(files, np.random.default_rng(0))(second))[..., 0] for second in (0, 1))
    assert [(first[128] > 75).mean(), (first[:, 128] > 75).mean()] == pytest.approx([0.5, 0.5], abs=0.03)
    assert later[128, 128] > first[128, 128] + 50


def test_a_picture_that_is_cut_short_is_refused_at_the_start():
    Path("scenes").mkdir()
    Image.effect_noise((200, 200), 50).save(path := Path("scenes/a.jpg"))
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="truncated"):
        background_files("scenes")


def test_a_run_under_changed_looks_resumes_exactly():
    flags = ["--preset", "debug", "--total-timesteps", "480", "--env-kwargs", json.dumps(ALL_HARD | dict(time_limit=1))]
    rad_sac.main([*flags, "--run-dir", "unbroken"])
    with stopped_at(rad_sac, 440):
        rad_sac.main([*flags, "--run-dir", "run"])
    rad_sac.main(["--run-dir", "run"])
    assert_same_run("run", "unbroken")
    for looks in ("{}", '{"camera": "none"}'):
        rad_sac.main(["--run-dir", "run", "--eval-only", "--capture-video", "--env-kwargs", looks])
    assert len(list(Path("run/videos").glob("eval-480*.mp4"))) == 2


def evaluation_frame(trained, **flags):
    """The first frame of an evaluation of a run that had these flags."""
    Path("run").mkdir(exist_ok=True)
    torch.save(dict(format=rad_sac.FORMAT, args=vars(rad_sac.make_args(**trained))), "run/checkpoint.pt")
    with rad_sac.make_env(rad_sac.make_args(run_dir="run", eval_only=True, **flags)) as env:
        return env.reset(seed=0)[0]["image"].int()


@pytest.mark.parametrize("trained", [{}, dict(env_kwargs=dict(camera_id=1))])
def test_a_home_made_test_is_seen_through_the_camera_of_training(trained):
    usual = evaluation_frame(trained)
    painted = dict(env_id="user_envs:PaintedSky-v0")
    assert torch.equal(evaluation_frame(trained, **painted, env_kwargs=dict(colour=None)), usual)
    assert torch.equal(evaluation_frame(trained, task_name="swingup_sparse"), usual)
    assert evaluation_frame(trained, **painted)[0, 0, :, 0, 0].tolist() == pytest.approx(GREEN, abs=3)


@pytest.mark.parametrize("side", [128, 300])
def test_a_size_of_the_users_own_keeps_the_camera(side):
    usual = evaluation_frame({})
    sized, free = (
        evaluation_frame({}, env_kwargs=dict(render_kwargs=dict(height=side, width=side) | camera))
        for camera in ({}, dict(camera_id=-1))
    )
    assert (sized - usual).abs().float().mean() < 2 < (free - usual).abs().float().mean()


def test_another_task_is_seen_under_the_looks_of_training():
    trained = dict(env_kwargs=ALL_HARD)
    assert torch.equal(evaluation_frame(trained, task_name="swingup_sparse"), evaluation_frame(trained))


def test_a_users_own_render_adds_no_shadows():
    with rad_sac.user_env(rad_sac.make_args(env_id="user_envs:OwnCartpole-v0", env_kwargs=dict(tinted=True))) as env:
        env.reset(seed=0)
        full, cheap = (
            env.unwrapped.physics.render(256, 256, 0, render_flag_overrides=dict(shadow=on, reflection=on))[..., 0]
            for on in (True, False)
        )
        assert np.array_equal(env.render()[..., 0], cheap)
        assert not np.array_equal(full, cheap)


def test_an_old_run_is_not_evaluated_on_a_sky_that_it_cannot_see():
    with pytest.raises(UserError, match="no sky"):
        evaluation_frame(dict(old_env=True), env_id="user_envs:PaintedSky-v0")
    seen = evaluation_frame(dict(old_env=True), env_kwargs=dict(background="easy"))
    assert seen[..., 0, :].float().mean() > 20
