"""genrl.py on a user's own environment, and the policy that comes out."""

import json
import random
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete
from layouts import trajectory
from PIL import Image
from runs import assert_same_run, metrics, settings
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from user_envs import Puck

import genrl
from common.episodes import EpisodeFile, write_episode

PUCK = "--env-id user_envs:Puck-v0"
BRIEF = "--preset debug --device cpu --task-reward --pretrain-updates 2 --total-timesteps 4"


def run(flags="", run_dir="run", **options):
    genrl.main([*f"{BRIEF} {PUCK} --run-dir {run_dir} {flags}".split(), "--env-kwargs", json.dumps(options)])


def evaluate(*flags, **options):
    genrl.main(["--run-dir", "run", "--eval-only", "--device", "cpu", "--env-kwargs", json.dumps(options), *flags])
    return json.loads(Path("run/evaluations.jsonl").read_text().splitlines()[-1])


def test_a_scene_gives_the_same_run_from_a_camera_or_from_render(capsys):
    run(run_dir="a", sees="camera", form="one channel first")
    assert "sees observation: Box(0, 255, (1, 24, 24), uint8)" in capsys.readouterr().out
    run(run_dir="b", form="floats", quirk="array reward")
    assert metrics("a")[-1]["eval/episodic_return"] == metrics("b")[-1]["eval/episodic_return"]
    weights = [torch.load(f"{name}/checkpoint.pt")["agent"] for name in "ab"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert np.ptp(np.array(Image.open("a/observation.png"))) > 100
    assert {*EventAccumulator("a").Reload().Tags()["images"]} == {"agent/observations", "agent/reconstructions"}


def test_pictures_change_no_training_state(monkeypatch):
    run("--log-every 1", run_dir="a")
    monkeypatch.setattr(genrl, "show_reconstructions", lambda *_: None)
    run("--log-every 1", run_dir="b")
    assert_same_run("a", "b")


@pytest.mark.parametrize(
    ("flags", "options", "cause"),
    [
        ("", dict(sees="robot"), "cannot see arm.*--obs-keys head,wrist$"),
        ("--obs-keys arm", dict(sees="robot"), "no image to see.*--obs-keys"),
        ("--collect-episodes 9", dict(quirk="nan reward"), "reward is nan"),
    ],
)
def test_a_fault_is_named_with_a_fix_that_this_script_has(flags, options, cause):
    with pytest.raises(SystemExit, match=cause) as error:
        run(flags, **options)
    assert "--encoder-type" not in str(error.value)
    assert all(np.isfinite(np.load(path)["reward"]).all() for path in Path().rglob("*.npz"))


@pytest.mark.parametrize(
    ("space", "count"),
    [(Discrete(3, start=-1), 3), (MultiDiscrete([[2], [3]], start=[[5], [-1]]), 6), (MultiBinary([2, 2]), 16)],
)
def test_each_combination_of_actions_is_one_choice(space, count):
    env = genrl.OneHotActions(Puck(), space)
    actions = [env.action(one_hot) for one_hot in np.eye(env.action_space.n)]
    assert all(map(space.contains, actions))
    assert len(actions) == len({str(action) for action in actions}) == count


def test_too_many_combinations_are_refused():
    with pytest.raises(genrl.UserError, match=f"{2**64:,} combinations"):
        genrl.OneHotActions(Puck(), MultiBinary(64))


@pytest.mark.parametrize(("module", "name"), [("ale_py", "ALE/Pong-v5"), ("minigrid", "MiniGrid-Empty-5x5-v0")])
def test_an_id_means_the_same_with_or_without_its_module(module, name):
    pytest.importorskip(module)
    frames = []
    for env_id in (name, f"{module}:{name}"):
        with genrl.make_env(args := genrl.make_args(env_id=env_id)) as env:
            (episode := genrl.Episode(env, 0)).step(genrl.Actions.of(env).random(1)[0])
            episode.save(Path("data/0.npz"), args)
        frames.append(episode.frames[0])
        assert genrl.make_args(data_dir="data").env_id == env_id
    assert frames[0].equal(frames[1])
    assert frames[0].max() > frames[0].min()
    assert genrl.dynamics(name) == genrl.dynamics(env_id)


def test_stored_runs_and_episodes_keep_their_view(capsys):
    camera = dict(sees="camera", form="floats")
    run("--obs-keys rgb-or-render", run_dir="old", **camera)
    stored = json.loads(Path("old/args.json").read_text())
    Path("old/args.json").write_text(json.dumps({key: stored[key] for key in stored.keys() - {"obs_keys"}}))
    follower = settings(genrl, "--task-reward --init-from old")
    assert (follower.obs_keys, json.loads(follower.env_kwargs)) == ("", camera)  # a new run sees the camera
    other = settings(genrl, "--task-reward --init-from old --env-id CartPole-v1")
    assert (other.obs_keys, other.env_kwargs) == ("", "{}")
    assert "the data has" not in capsys.readouterr().out
    run("--data-dir old --stop-after data", **camera, shade=9)
    notes = capsys.readouterr().out
    assert "the data has --obs-keys 'rgb-or-render'" in notes
    assert "the data has --env-kwargs" in notes


def test_the_usual_episodes_note_nothing_that_would_rename_their_embeddings():
    genrl.main([*BRIEF.split(), "--run-dir", "run", "--stop-after", "data"])
    about = json.loads(EpisodeFile(Path("run/episodes/train/000000.npz")).array("about").item())
    assert [*about] == ["env_id", "action_repeat", "image_size", "render_size", "cheap_render", "format"]


@pytest.mark.parametrize(
    ("flags", "options"),
    [("--action-repeat 2 --max-episode-steps 17", {}), ("--obs-keys head,wrist", dict(sees="robot", actions="axes"))],
)
def test_a_loaded_policy_scores_what_eval_only_does_and_exports(flags, options, monkeypatch):
    run(f"{flags} --num-eval-episodes 4 --behaviour-learning-rate 0.1", **options)
    score = evaluate("--snapshot", "best.pt", **options)
    env = gym.make("Puck-v0", None if options else 17, render_mode="rgb_array", disable_env_checker=True, **options)
    monkeypatch.delattr(gym, "make")
    generators, policy = (torch.get_rng_state(), random.getstate()), genrl.load_policy("run/best.pt")
    returns, successes, actions = np.zeros(4), np.zeros(4), set()
    for number in range(4):
        obs, done = env.reset(seed=(seed := genrl.evaluation_seed(policy.args, number)))[0], False
        policy.reset(seed)
        while not done:
            obs, reward, _, done, info = env.step(action := policy(obs if options else env.render()))
            returns[number] += reward
            successes[number] += info["is_success"]
            actions.add(str(action))
    assert (returns.mean(), successes.mean()) == pytest.approx(
        (score["eval/episodic_return"], score["eval/success_rate"])
    )
    assert len(actions) > 1
    assert torch.get_rng_state().equal(generators[0])
    assert random.getstate() == generators[1]
    program = torch.export.export(policy.network, policy.inputs)
    assert "aten.rand" not in str(program.graph)
    torch.testing.assert_close(program.module()(*policy.inputs), policy.network(*policy.inputs))


def test_eval_only_takes_other_looks_but_not_other_spaces():
    run(sees="camera")
    assert evaluate(sees="camera")["eval/episodic_return"] == metrics("run")[-1]["eval/episodic_return"]
    assert "200" in evaluate(sees="camera", shade=200)["env_kwargs"]
    with pytest.raises(SystemExit, match="another observation space"):
        evaluate(sees="state")


def test_a_policy_from_data_alone_takes_any_frame():
    write_episode(Path("data/0.npz"), rows := trajectory(9), {})
    genrl.main([*BRIEF.split(), "--run-dir", "run", "--data-dir", "data"])
    assert genrl.load_policy("run")(np.zeros((40, 30))).shape == rows.action.shape[1:]


def test_a_changed_task_has_no_reference_returns():
    assert genrl.anchors(genrl.make_args(env_id="shimmy:dm_control/walker-run-v0")) == [30, 770]
    assert genrl.anchors(genrl.make_args(max_episode_steps=9)) == []
