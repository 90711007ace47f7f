"""A user's own environment goes in, and a policy comes out: what docs/your-environment.md promises."""

import gc
import json
import os
import shutil
import warnings
from importlib import import_module
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium.spaces import Box, Dict, Text
from PIL import Image
from runs import ROOT, assert_same_run, assert_same_weights, checkpoint, contents, finish, metrics, stopped_at
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from user_envs import FORMS, SIDE

import pearl
import rad_sac
from common import UserError
from solorl_tasks import goal_gym
from solorl_tasks.checked import layer_of
from solorl_tasks.naming import keyword_arguments, name_the_task
from solorl_tasks.observations import Senses
from solorl_tasks.opening import open_env, registered_env
from solorl_tasks.vetting import vet

SHORT = "--total-timesteps 120 --learning-starts 60 --log-every 30 --eval-every 120 --num-eval-episodes 4"
WRAPPED = ("--env-id", "user_envs:WrappedPuck-v0")


class Script:
    """Trains a script briefly on the puck."""

    def __init__(self, name, flags, pixels, actions="box"):
        self.name, self.pixels, self.actions = name, pixels.split(), actions
        self.flags = ["--preset", "debug", "--device", "cpu", "--env-id", "user_envs:Puck-v0", *flags.split()]

    @property
    def module(self):
        return import_module(self.name)

    def train(self, run_dir, *flags, pixels=False, **options):
        options = json.dumps(dict(actions=self.actions) | options)
        own = [*self.flags, *(self.pixels if pixels else ()), "--env-kwargs", options, "--run-dir", run_dir]
        self.module.main([*own, *map(str, flags)])


SCRIPTS = {
    script.name: script
    for script in (
        Script("rad_sac", f"{SHORT} --encoder-type state", "--encoder-type pixel"),
        Script("dreamer", f"{SHORT} --encoder-type state", "--encoder-type pixel"),
        Script("c51_bsuite", SHORT, "--encoder-type pixel", "discrete"),
    )
}
one_script = pytest.mark.parametrize("script", ["rad_sac"], indirect=True)  # for what lies in shared text


@pytest.fixture(params=SCRIPTS)
def script(request):
    return SCRIPTS[request.param]


def senses(keys="", size=SIDE, **options):
    env = Senses(gym.make("Puck-v0", render_mode="rgb_array", disable_env_checker=True, **options), keys, size > 0)
    return rad_sac.Pixels(env, size) if size else env


# ---- What the agent sees ----


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sees", ["camera", "state"])
@pytest.mark.parametrize("size", [SIDE, 10])
def test_every_form_of_a_scene_gives_the_same_frame(form, sees, size):
    frame = senses(size=size, sees=sees, form=form).reset(seed=0)[0]["image"]
    assert (frame.dtype, frame.shape) == (np.uint8, (3, size, size))
    assert np.array_equal(frame, senses(size=size).reset(seed=0)[0]["image"])
    assert size != SIDE or set(frame.flat) == {40, 150, 250}


def test_a_scene_gives_the_same_run_from_a_camera_or_from_render(script, capsys):
    script.train("a", pixels=True, sees="camera", form="one channel first")
    assert "sees observation: Box(0, 255, (1, 24, 24), uint8)" in capsys.readouterr().out
    script.train("b", pixels=True, form="floats")
    assert_same_run("a", "b")
    assert np.ptp(np.array(Image.open("a/observation.png"))) > 100
    assert EventAccumulator("a").Reload().Tags()["images"]


def test_a_nested_dict_is_seen_whole_or_by_its_keys():
    env = senses(sees="robot")
    obs, puck = env.reset(seed=0)[0], env.unwrapped.puck.tolist()
    assert sorted(obs["vector"].tolist()) == sorted([*puck, 1, 0])  # the joints, and the gear as one-hot
    assert [half.max() > 200 for half in np.split(obs["image"], 2, axis=-1)] == [True, True]  # both cameras
    assert senses("arm.joints", 0, sees="robot").reset(seed=0)[0]["vector"].tolist() == puck
    assert layer_of(senses("arm,render", sees="robot"), Senses).cameras == ["render"]
    assert senses("wrist", sees="robot").reset(seed=0)[0].keys() == {"image"}


def test_both_a_camera_and_joints_reach_the_policy(script):
    script.train("run", pixels=True, sees="robot")
    policy, env = script.module.load_policy("run"), gym.make("Puck-v0", sees="robot", actions=script.actions)
    obs = env.reset(seed=0)[0]
    seen = []
    for change in ({}, dict(head=255 - obs["head"]), dict(arm=obs["arm"] | dict(joints=-obs["arm"]["joints"]))):
        policy.reset(seed=0)
        policy(obs | change)
        outputs = policy.network(*policy.inputs)
        seen.append(torch.cat([x.flatten() for x in (outputs if isinstance(outputs, tuple) else [outputs])]))
    assert not seen[0].equal(seen[1])
    assert not seen[0].equal(seen[2])


@pytest.mark.parametrize(
    ("space", "keys", "pixels", "seen"),
    [
        (Box(0, 255, (7, 7, 3), np.uint8), "", True, ["observation"]),
        (Dict(x=Box(0, 1), words=Text(3)), "", False, ["x"]),
        (Dict(x=Box(0, 1), words=Text(3)), "words,x", False, ["words", "x"]),
    ],
)
def test_a_tiny_camera_is_seen_and_text_only_by_name(space, keys, pixels, seen):
    (env := gym.Env()).observation_space = space
    wrapper = Senses(env, keys, pixels)
    assert sorted(wrapper.cameras + wrapper.vectors) == seen
    assert wrapper.observation(space.sample()).keys() == {"cameras" if pixels else "vector"}


def test_a_board_keeps_its_values(script):
    script.train("run", sees="board")
    chunks = [np.load(path) for path in Path("run/replay").rglob("*.npz")]
    assert {value for chunk in chunks for key in {"image", "vector"} & {*chunk} for value in chunk[key].flat} == {
        -1,
        0,
        1,
    }


def test_harmless_quirks_give_the_same_run(script):
    script.train("a")
    for quirk in ("array reward", "lives"):
        script.train(quirk, quirk=quirk)
        assert_same_run("a", quirk)


@pytest.mark.parametrize("actions", ["box", "discrete", "axes", "buttons"])
def test_actions_are_taken_or_another_script_is_named(script, actions):
    if script.name == "dreamer" or (actions == "box") == (script.actions == "box"):
        script.train("run", actions=actions)
        assert checkpoint("run")["step"] == 120
    else:
        with pytest.raises(SystemExit, match=r"dreamer\.py"):
            script.train("run", actions=actions)


@pytest.mark.parametrize(("flags", "length"), [([], 1200), (["--max-episode-steps", 600], 600)])
def test_an_episode_with_no_registered_limit_runs_to_its_end(script, flags, length):
    long = "--env-id user_envs:EndlessPuck-v0 --total-timesteps 1200 --learning-starts 1e4 --eval-every 1e4"
    script.train("run", *long.split(), "--log-every", 1200, "--num-eval-episodes", 1, *flags)
    assert {line["charts/episodic_length"] for line in metrics("run") if "charts/episodic_length" in line} == {length}


def test_tensors_with_a_batch_of_one_give_the_same_run(script):
    script.train("a", pixels=True, sees="camera")
    script.train("b", *WRAPPED, pixels=True, sees="camera", wrapper="vectorised")
    if script.name != "c51_bsuite":  # whose seeds follow the id
        assert_same_weights("a", "b")
    assert "eval/success_rate" in metrics("b")[-1]
    assert script.module.load_policy("b").inputs[0].shape == script.module.load_policy("a").inputs[0].shape


@pytest.mark.parametrize("script", ["rad_sac", "dreamer"], indirect=True)
def test_an_action_that_is_changed_in_place_gives_the_same_run(script):
    script.train("a", "--action-repeat", 2)
    script.train("b", "--action-repeat", 2, *WRAPPED, wrapper="scribbler")
    assert_same_run("a", "b")


@pytest.mark.parametrize("name", ["rad_sac", "dreamer", "c51_bsuite", "genrl", "extras.c51_sweep"])
def test_each_of_four_cameras_has_a_frame_of_the_usual_size(name):
    script, actions = import_module(name), "discrete" if "c51" in name else "box"
    options = dict(sees="camera", actions=actions)
    usual = script.make_args(env_id="user_envs:Puck-v0", env_kwargs=json.dumps(options))
    args = script.make_args(env_id=WRAPPED[1], env_kwargs=json.dumps(options | dict(wrapper="four")))
    assert args.image_size == 2 * usual.image_size
    assert script.make_args(env_id=args.env_id, env_kwargs=args.env_kwargs, image_size=16).image_size == 16


def test_four_cameras_stand_in_a_grid_and_in_old_runs_in_a_row():
    env = gym.make("WrappedPuck-v0", wrapper="four", sees="camera")
    grid, row = (
        rad_sac.Pixels(Senses(env, "", True, old), 2 * SIDE).reset(seed=0)[0]["image"] for old in (False, True)
    )
    scene = senses(sees="camera").reset(seed=0)[0]["image"]
    assert np.abs(grid[:, 1:23, 25:47].astype(int) - scene[:, 1:23, 1:23]).mean() < 3
    assert (grid[:, 25:] == 99).all()
    assert (row[..., 25:] == 99).all()


def test_arguments_may_be_tuples_and_a_nested_dict_keeps_its_other_keys():
    earlier = dict(env_id="A-v0", env_kwargs='{"config": {"shape": (32, 32), "lit": true, "cars": 5}, "size": [1]}')
    flags = name_the_task(dict(env_kwargs='{"config": {"cars": 9}}'), earlier, "")
    assert keyword_arguments(flags["env_kwargs"]) == dict(config=dict(shape=(32, 32), lit=True, cars=9), size=[1])
    with pytest.raises(UserError, match="takes JSON"):
        keyword_arguments('{"size": print(5)}')


def test_meta_world_repeats_from_its_seed():
    pytest.importorskip("metaworld")
    task = dict(env_id="metaworld:Meta-World/MT1", env_kwargs='{"env_name": "reach-v3"}')
    with open_env(rad_sac.Args(**task), 0) as env, open_env(rad_sac.Args(**task), 0) as other:
        first, second, again = (each.reset(seed=seed)[0] for each, seed in ((env, 1), (env, 2), (other, 1)))
    np.testing.assert_allclose(first, again, atol=1e-9)
    assert np.abs(first - second).max() > 0.01


# ---- Faults ----


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        ("", dict(quirk="old step"), "old Gym API"),
        ("", dict(quirk="old reset"), "old Gym API"),
        ("", dict(quirk="two rewards"), "one finite number"),
        ("", dict(sizes=5), "sizes"),
        ("--env-kwargs size=5", {}, "JSON"),
        ("--env-id nowhere:Puck-v0", {}, "module nowhere"),
        ("--obs-keys leg", dict(sees="robot"), "'leg'.*arm.joints"),
        ("--encoder-type pixel --obs-keys arm", dict(sees="robot"), "no image"),
        ("--encoder-type pixel", dict(sees="camera", form="stacked"), "fourth channel"),
        ("--encoder-type pixel", dict(sees="camera", form="unscaled"), "may or may not be an image"),
        ("--encoder-type pixel", dict(sees="camera", form="five channels"), "may or may not be an image"),
        ("--encoder-type pixel", dict(form="unscaled"), "render runs from 40.0 to 250.0"),
        ("--encoder-type pixel", dict(sees="camera", form="narrow depth"), "0.9816 to 0.9898.* 3 values"),
        (
            f"--encoder-type pixel {' '.join(WRAPPED)}",
            dict(wrapper="holed", sees="camera", form="narrow depth"),
            "3 values",
        ),
        ("--env-id user_envs:EndlessPuck-v0", dict(quirk="endless"), "--max-episode-steps"),
        ("--env-id user_envs:SharedPuck-v0", {}, "share one simulator"),
        ("--env-id user_envs:SharedPuck-v0", dict(quirk="unseeded"), "share one simulator"),
        (" ".join(WRAPPED), dict(wrapper="normalised"), "NormalizeObservation keeps running"),
        (" ".join(WRAPPED), dict(wrapper="rewards"), "NormalizeReward keeps running"),
        (" ".join(WRAPPED), dict(wrapper="centred"), "Centred keeps running"),
    ],
)
def test_a_fault_is_named_before_a_run_begins(script, flags, options, cause):
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        script.train("run", *flags.split(), **options)
    assert not Path("run").exists()


@one_script
@pytest.mark.parametrize(
    ("wrapper", "quirk", "repeats"),
    [
        ("frozen", "", True),
        ("noisy", "", False),
        ("seeded_noise", "", False),
        ("drawn", "", False),
        ("frozen", "unseeded", False),
    ],
)
def test_what_is_harmless_trains_and_an_ignored_seed_is_said_at_the_start(script, wrapper, quirk, repeats, capsys):
    script.train("run", *WRAPPED, "--total-timesteps", 1, wrapper=wrapper, quirk=quirk)
    assert ("does not repeat from its seed" in capsys.readouterr().out) != repeats


@pytest.mark.parametrize(
    ("quirk", "cause"),
    [("nan", r"observation.* not finite at step 2 "), ("nan reward", "reward is nan at step 2 "), ("grows", "shape")],
)
def test_a_late_fault_stops_the_run_before_it_reaches_the_replay(script, quirk, cause):
    with pytest.raises(SystemExit, match=cause):
        script.train("run", "--checkpoint-seconds", 0, quirk=quirk)
    assert checkpoint("run")["step"] == 49
    assert all(np.isfinite(array).all() for path in Path("run").rglob("*.npz") for array in np.load(path).values())


def test_running_statistics_around_one_of_gymnasiums_own_are_refused():
    with pytest.raises(UserError, match="NormalizeObservation"):
        vet(rad_sac.Args(env_id="Normalised-v0"))


@one_script
def test_a_nan_in_an_evaluation_is_not_logged(script):
    with pytest.raises(SystemExit, match="reward is nan"):
        script.train("run", "--total-timesteps", 10, "--num-eval-episodes", 9, quirk="nan reward")
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


@pytest.mark.parametrize(("quirk", "error"), [("own bug", ValueError), ("missing file", RuntimeError)])
def test_an_exception_in_the_users_code_keeps_its_traceback(script, quirk, error):
    with pytest.raises(error) as raised:
        script.train("run", quirk=quirk)
    assert "user_envs.py" in str(raised.getrepr(chain=True))


@pytest.mark.parametrize("quirk", ["", "unseeded"])
def test_a_resume_that_is_not_exact_says_so_and_starts_a_new_episode(script, quirk, capsys):
    with stopped_at(script.module, 65):
        script.train("run", quirk=quirk)
    with stopped_at(script.module, 66):
        script.train("run", quirk=quirk)
    assert ("not exact" in capsys.readouterr().out) == bool(quirk)
    ages = np.concatenate([np.load(path)["age"] for path in sorted(Path("run/replay").rglob("*.npz"))])
    assert ages[-1] == (1 if quirk else 6)


# ---- Ids and simulators ----


@one_script
def test_a_module_in_the_current_folder_may_hold_a_dm_control_task(script):
    Path("mine.py").write_text("import dm_control.suite\nfrom user_envs import *")
    flags = "--preset debug --env-id mine:OwnCartpole-v0 --total-timesteps 8 --capture-video --run-dir run"
    status, output = finish(ROOT / "rad_sac.py", *flags.split(), MUJOCO_GL=None, PYOPENGL_PLATFORM=None, DISPLAY=None)
    assert status == 0, output


def first_frame(part="image", **flags):
    with rad_sac.make_env(rad_sac.make_args(preset="debug", **flags)) as env:
        return rad_sac.newest(env.reset(seed=0)[0])[part].numpy()


def test_dm_control_is_treated_by_what_it_is_and_a_changed_render_is_seen():
    usual = first_frame()
    assert np.array_equal(first_frame(env_id="user_envs:OwnCartpole-v0"), usual)
    assert np.array_equal(first_frame(env_id="shimmy:dm_control/cartpole-swingup-v0"), usual)
    tinted = first_frame(env_id="user_envs:OwnCartpole-v0", env_kwargs='{"tinted": true}')
    assert tinted.any((1, 2)).tolist() == [True, False, False]


def test_the_sky_is_seen_but_by_old_runs():
    sky, no_sky = (first_frame(old_env=old)[:, 0].mean() for old in (False, True))
    assert sky == pytest.approx(first_frame(cheap_render=False)[:, 0].mean(), abs=2)
    assert sky > no_sky + 10


def test_a_gymnasium_body_is_drawn_small_with_its_own_view_whatever_other_copies_do():
    args = rad_sac.make_args(env_id="InvertedPendulum-v5", encoder_type="pixel")
    with rad_sac.user_env(args) as env:
        small, own = env.render(), env.env.env.render()
        with rad_sac.user_env(args) as other:
            assert np.array_equal(other.env.env.render(), own)
        del other
        gc.collect()
        assert np.array_equal(env.render(), small)
        assert np.array_equal(env.env.env.render(), own)
    assert (small.shape, own.shape) == ((34, 34, 3), (480, 480, 3))
    shrunk = np.array(Image.fromarray(own).resize((34, 34)))
    assert np.corrcoef(small.ravel(), shrunk.ravel())[0, 1] > 0.95


@pytest.mark.parametrize(
    ("device", "visible", "drawn_on"),
    [("cuda:1", "", "1"), ("cuda:1", "2,5", "5"), ("cuda:7", "", None), ("cpu", "", None)],
)
def test_the_gpu_that_is_named_also_renders(device, visible, drawn_on, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(CUDA_VISIBLE_DEVICES=visible))
    monkeypatch.setattr("common.video.probe", lambda _, number: int(number) < 7)  # EGL finds seven
    registered_env(rad_sac.Args(env_id="Pendulum-v1", device=device)).close()
    assert os.environ.get("MUJOCO_EGL_DEVICE_ID") == drawn_on


@pytest.mark.parametrize(
    "make",
    [
        lambda: registered_env(rad_sac.Args()),
        lambda: goal_gym.make("PointMaze_UMaze-v3"),
        lambda: pearl.make_env(pearl.make_args(preset="debug")),
    ],
    ids=["environment", "goal environment", "family"],
)
def test_dm_control_does_not_fill_the_terminal_with_deprecations_but_a_users_are_shown(make):
    import_module("dm_control.composer")
    with warnings.catch_warnings(record=True, action="always", category=DeprecationWarning) as shown:  # as it sets
        make().close()
        shown.clear()
        for module in ("dm_control.mujoco.index", "my_env"):
            warnings.warn_explicit(module, DeprecationWarning, "file.py", 1, module)
    assert [str(warning.message) for warning in shown] == ["my_env"]


def test_arguments_reach_a_dm_control_task_and_its_camera():
    other = first_frame(env_kwargs='{"camera_id": 1}')
    assert not np.array_equal(other, first_frame())
    assert np.array_equal(other, first_frame(env_kwargs='{"render_kwargs": {"camera_id": 1}}'))
    env = rad_sac.make_env(rad_sac.make_args(encoder_type="state", env_kwargs='{"time_limit": 0.08}'))
    env.reset()
    assert env.step(np.zeros(1))[3]
    assert first_frame("vector", obs_keys="render,velocity").shape == (2,)


# ---- A trained policy ----


def play(script, policy, env, frames=False):
    """The returns, successes and actions on the evaluation's seeds."""
    returns, successes, actions = [], [], []
    for number in range(policy.args.num_eval_episodes):
        seed, total, success, done = script.module.evaluation_seed(policy.args, number), 0, False, False
        obs = env.reset(seed=seed)[0]
        policy.reset(seed=seed)
        while not done:
            actions.append(policy(env.render() if frames else obs))
            obs, reward, terminated, truncated, info = env.step(actions[-1])
            total, success, done = total + reward, success or info.get("is_success"), terminated or truncated
        returns.append(total)
        successes.append(bool(success))
    return returns, successes, np.array(actions)


@pytest.mark.parametrize("sees", ["state", "render", "robot"])
def test_a_loaded_policy_scores_what_eval_only_does_and_exports(script, sees, monkeypatch):
    options = dict(sees=sees.replace("render", "state"), form="floats", actions=script.actions)
    script.train(
        "run",
        "--frame-stack",
        2,
        *["--action-repeat", 5] * (script.actions == "box"),
        pixels=sees != "state",
        **options,
    )
    script.module.main(["--run-dir", "run", "--eval-only", "--snapshot", "best.pt"])
    env = gym.make("Puck-v0", render_mode="rgb_array", disable_env_checker=True, **options)
    monkeypatch.delattr(gym, "make")
    generator, policy = torch.get_rng_state(), script.module.load_policy("run/best.pt")
    weights = {name: weight.clone() for name, weight in policy.network.state_dict().items()}
    returns, successes, actions = play(script, policy, env, frames=sees == "render")
    score = json.loads(Path("run/evaluations.jsonl").read_text())
    assert (np.mean(returns), np.mean(successes)) == pytest.approx(
        (score["eval/episodic_return"], score["eval/success_rate"])
    )
    assert 0 < np.mean(successes) < 1
    assert torch.get_rng_state().equal(generator)

    program = torch.export.export(policy.network, policy.inputs)
    torch.testing.assert_close(policy.network.state_dict(), weights, rtol=0, atol=0)
    torch.testing.assert_close(program.module()(*policy.inputs), policy.network(*policy.inputs))
    if sees == "robot":  # whose network has all that the others have
        torch.onnx.export(program, f="policy.onnx", verbose=False)
        session = onnxruntime.InferenceSession("policy.onnx")
        names = [each.name for each in session.get_inputs()]

        def through_onnx(*inputs):
            outputs = session.run(None, {name: x.numpy() for name, x in zip(names, inputs, strict=True)})
            return tuple(map(torch.tensor, outputs)) if len(outputs) > 1 else torch.tensor(outputs[0])

        policy.network = through_onnx
        np.testing.assert_allclose(play(script, policy, env)[2], actions, atol=1e-4)


@pytest.mark.parametrize("script", ["rad_sac", "dreamer"], indirect=True)
def test_a_dm_control_policy_plays_the_scripts_own_rendering(script):
    short = ["--env-kwargs", '{"time_limit": 0.4}', "--total-timesteps", "80", "--learning-starts", "40"]
    script.module.main(["--preset", "debug", "--encoder-type", "pixel", "--run-dir", "run", *short])
    policy = script.module.load_policy("run")
    with script.module.user_env(policy.args) as env:
        returns = play(script, policy, env, frames=True)[0]
        assert np.mean(returns) == pytest.approx(metrics("run")[-1]["eval/episodic_return"])
        policy.reset()
        with pytest.raises(UserError, match=r"env\.render\(\)"):
            policy(env.reset()[0])


def test_eval_only_takes_other_looks_but_not_other_spaces(script):
    script.train("run", pixels=True, sees="camera")
    before, options = contents("run"), dict(sees="camera", actions=script.actions)
    for shade in (40, 200):
        script.module.main(["--run-dir", "run", "--eval-only", "--env-kwargs", json.dumps(dict(shade=shade))])
    same, other = map(json.loads, Path("run/evaluations.jsonl").read_text().splitlines())
    assert same["eval/episodic_return"] == metrics("run")[-1]["eval/episodic_return"]
    assert "200" in other["env_kwargs"]
    assert script.actions != "box" or other["eval/episodic_return"] != same["eval/episodic_return"]
    assert contents("run") == before
    with pytest.raises(SystemExit, match="another observation space"):
        script.module.main(
            ["--run-dir", "run", "--eval-only", "--env-kwargs", json.dumps(options | dict(sees="robot"))]
        )


@one_script
def test_a_board_is_not_taken_for_the_frame_that_a_policy_needs(script):
    script.train("run", "--total-timesteps", 1, pixels=True, sees="board")
    env = gym.make("Puck-v0", sees="board", render_mode="rgb_array")
    obs, policy = env.reset(seed=0)[0], rad_sac.load_policy("run")
    with pytest.raises(UserError, match="saw rendered frames"):
        policy(obs)
    assert env.action_space.contains(policy(obs, env.render()))


@pytest.mark.parametrize("source", ["run_dir", "init_from"])
def test_what_is_not_typed_of_the_task_follows_the_earlier_run(source):
    earlier = dict(env_id="dm_control/walker-stand-v0", env_kwargs='{"camera_id": 1, "time_limit": 2}')
    Path("run").mkdir()
    torch.save(dict(format=rad_sac.FORMAT, args=vars(rad_sac.Args(**earlier))), "run/checkpoint.pt")
    for flags, task, options in (
        (dict(task_name="run"), "walker-run", {}),
        (dict(domain_name="walker", env_kwargs='{"camera_id": 0}'), "walker-stand", dict(camera_id=0, time_limit=2)),
    ):
        args = rad_sac.make_args(**{source: "run"} | flags)
        assert (args.env_id, json.loads(args.env_kwargs)) == (f"dm_control/{task}-v0", options)


@one_script
def test_weights_away_from_their_run_are_refused(script):
    script.train("a/run", "--total-timesteps", 1)
    with pytest.raises(UserError, match="run directory"):
        rad_sac.load_policy(shutil.copy("a/run/best.pt", "a"))
