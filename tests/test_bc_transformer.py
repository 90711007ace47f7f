import json
import os
import re
import shutil
import signal
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import mujoco
import numpy as np
import pytest
import torch
from edits import edited_copy, load
from moviepy import VideoFileClip
from runs import ROOT, assert_same_run, checkpoint, contents, finish, launch, metrics, settings, wait_for_lines
from test_release import release  # noqa: F401 (a fixture)
from torch import nn
from torch.nn.utils import parameters_to_vector

import bc_transformer as bc

DESIGNS = ["", "--goals v1", "--position-table", "--network mlp"]


def debug(flags=""):
    return settings(bc, f"--preset debug --device cpu {flags}")


def train(flags="", steps=4):
    return bc.train(debug(f"--total-timesteps {steps} {flags}"))


def learner(flags="", device="cpu"):
    return bc.make_learner(debug(flags), bc.Team(torch.device(device)))


# ---- Networks and the loss ----


def test_the_loss_is_half_the_squared_error_over_actuators_alone():
    acts = torch.tensor([[True, True, False], [True, False, False]])
    batch = bc.Batch(None, None, torch.tensor([[1.0, -1, 9], [0.5, 9, 9]]), acts)
    assert bc.cloning_loss(torch.tensor([[0.0, 1, 3], [0, 3, 3]]), batch).tolist() == [1.25, 0.125]


def test_a_layer_is_torchs_post_norm_encoder_layer():
    ours, theirs = bc.Layer(debug()), nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    nn.utils.vector_to_parameters(
        weights := torch.randn_like(parameters_to_vector(ours.parameters())), ours.parameters()
    )
    nn.utils.vector_to_parameters(weights, theirs.parameters())
    x, real = torch.randn(2, 5, 16), torch.arange(5) < torch.tensor([[2], [5]])
    torch.testing.assert_close(ours(x, real), theirs(x, src_key_padding_mask=~real), rtol=1e-4, atol=1e-4)


def padded(batch, length):
    junk = bc.Batch(torch.nan, False, torch.nan, False)
    parts = [
        part.where(batch.real.view(*part.shape[:2], *[1] * (part.ndim - 2)), fill)
        for part, fill in zip(batch, junk, strict=True)
    ]
    extra = [
        part.new_full((len(part), length - part.shape[1], *part.shape[2:]), fill)
        for part, fill in zip(parts, junk, strict=True)
    ]
    return bc.Batch(*(torch.cat(pair, 1) for pair in zip(parts, extra, strict=True)))


@pytest.mark.parametrize("flags", DESIGNS)
def test_padding_changes_no_action_loss_or_gradient(flags):
    student = learner(f"--env-id arm2/reach,arm3/reach,arm8/twister {flags}")
    agent, batch, results = student.agent, student.dataset.sample()[1], []
    assert not batch.real.all()
    for version in (batch, padded(batch, 11), padded(batch, 32)):
        actions, loss = agent.predict(agent.network, version.tokens, version.real), agent([version])
        assert actions.shape == version.acts.shape
        results.append((actions[version.acts], loss, torch.autograd.grad(loss, student.weights)))
    for result in results[1:]:
        torch.testing.assert_close(result, results[0])


def test_a_sampled_row_is_a_recorded_one_and_all_are_equally_likely():
    student = learner("--env-id arm4/twister,arm2/reach,arm3/reach --transitions 7 --batch-size 5")
    counts = {}
    for pair in student.pairs:
        rows = bc.Episode.joined(pair.lessons)
        tokens = bc.Tokenizer(pair.robot, student.args)(pair.robot.observe(rows.states[:7], rows.goals[:7]))
        counts |= {(x.tobytes(), y.astype("f").tobytes()): 0 for x, y in zip(tokens, rows.actions[:7], strict=True)}
    for batch in (batch for _ in range(1000) for batch in student.dataset.sample()):
        for tokens, real, actions, acts in zip(*batch, strict=True):
            counts[tokens[real].numpy().tobytes(), actions[acts].numpy().tobytes()] += 1
    assert list(counts.values()) == pytest.approx([5000 / 21] * 21, rel=0.2)


def test_the_normaliser_comes_from_real_tokens_and_has_a_floor():
    agent = bc.Agent(debug())
    agent.fit_normalizer(torch.tensor([[1.0, 5], [5, 5]]))
    assert (agent.mean.tolist(), agent.deviation.tolist()) == ([3, 5], pytest.approx([2, 0.3]))
    student = learner()
    assert len(student.dataset.tokens) == 200 * (3 + 6)
    torch.testing.assert_close(student.agent.mean, student.dataset.tokens.mean(0))
    assert not learner("--no-normalize").agent.mean.any()


def test_an_update_warms_up_clips_and_moves_the_average():
    student = learner("--warmup 4 --learning-rate 0.1 --grad-clip 1e-3 --policy-average 1")
    before = parameters_to_vector(student.weights).clone()
    student.update()
    assert (parameters_to_vector(student.weights) - before).abs().max().item() == pytest.approx(0.025, rel=1e-3)
    assert max(state["exp_avg"].abs().max() for state in student.optimizer.state.values()) == pytest.approx(1e-4)
    student.args.policy_average, student.step = 4, 1000
    before = parameters_to_vector(student.weights).clone()
    student.update()
    expected = 0.75 * before + 0.25 * parameters_to_vector(student.weights)
    torch.testing.assert_close(parameters_to_vector(student.agent.average.parameters()), expected)


@pytest.mark.parametrize("flags", DESIGNS)
def test_the_update_is_one_graph_and_reads_nothing_on_the_host(flags, fused_on_meta):
    student, _ = learner(flags), torch.compiler.reset()
    batches = student.dataset.sample()
    assert torch.compile(student.agent, backend="eager", fullgraph=True)(batches) == student.agent(batches)
    assert learner(flags, "meta").update().is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("flags", ["", "--compile"])
def test_a_gpu_run_goes_on_on_the_cpu(flags):
    train(f"--run-dir run --device cuda {flags}")
    assert train("--run-dir run", steps=8)["eval/action_error"] < 1


# ---- Learning and scoring ----

PROBE = "--env-id arm2/reach,arm4/reach --test-pairs arm6/reach --transitions 1000 --num-eval-episodes 8 --eval-every 0"
PROBE += " --width 32 --num-layers 2 --batch-size 32"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("trained")
    torch.set_num_threads(1)
    return run_dir, train(f"{PROBE} --run-dir {run_dir}", steps=700)


def test_it_learns_to_reach_even_with_a_longer_arm_but_not_without_attention(trained, monkeypatch):
    assert max(trained[1][f"eval{split}/normalized_distance"] for split in ("", "_new_body")) < 0.15
    monkeypatch.setattr(bc.Layer, "forward", lambda self, x, real: x + self.narrow(self.widen(x).relu()))
    assert train(PROBE, steps=700)["eval/normalized_distance"] > 0.5


def test_scores_by_hand():
    def episode(*distances):
        return bc.Episode(None, None, None, np.array(distances))

    pair = bc.Pair("a/b", None, radii=np.array([0.1, 0.1]), substeps=1, horizon=2)
    solved, late = episode([2, 1], [0.1, 0], [3, 3]), episode([1, 0.4], [1, 1], [0.6, 0], [0, 0])
    assert {name: values.tolist() for name, values in pair.outcomes([solved, late]).items()} == dict(
        normalized_distance=[0, pytest.approx(0.5 / 2)],
        success_rate=[1, 0],
        episodic_return=pytest.approx([-0.05, -1.3]),
        episodic_length=[1, 2],
    )


def test_each_split_and_family_is_scored_beside_its_references_and_filmed(capsys):
    splits = {"arm2/elbow": "new_task", "arm4/reach": "new_body", "arm5/twister": "new_both"}
    score = train(f"--env-id arm2/reach,ant4/touch --test-pairs {','.join(splits)} --capture-video --run-dir run")
    output = capsys.readouterr().out
    for policy in bc.POLICIES:
        tag = f"{policy}_{{}}/episodic_return".format
        for pair, group in (splits | {"arm2/reach": "seen_arm", "ant4/touch": "seen_ant"}).items():
            assert score[tag(group)] == score[tag(f"pairs/{pair}")]
        assert score[f"{policy}/episodic_return"] == (score[tag("seen_arm")] + score[tag("seen_ant")]) / 2
    assert all(f"{pair} ({split})" in output for pair, split in splits.items())
    assert "ant4/touch: 18 episodes, steps of 0.05 s, expert success 100%" in output
    with VideoFileClip("run/videos/4.mp4") as clip:
        tiles = clip.get_frame(0).reshape(2, 160, 2, 160, 3).astype(int)
    assert ((tiles[..., 0] > tiles[..., 2] + 60).any((1, 3))).all()  # an orange body in each


def test_the_suites_hold_out_what_they_say():
    for seen, unseen in bc.SUITES.values():
        assert all(map(bc.family_of, seen + unseen))
        assert not set(seen) & set(unseen)
    seen, unseen = bc.SUITES["arms"]
    assert Counter(bc.split_of(pair, seen) for pair in unseen) == dict(new_body=15, new_task=3, new_both=3)


def test_splits_follow_what_the_weights_have_seen(arrays, capsys):
    def table(command):
        bc.main(command.split())
        return dict(re.findall(r"^(\S+) \((\w+)\)", capsys.readouterr().out, re.MULTILINE))

    train("--run-dir first")
    capsys.readouterr()
    assert table("--eval-only --run-dir first --data-dir data") == {"slider/reach": "new_body"}
    assert table("--eval-only --run-dir first --test-pairs arm2/reach") == {
        "arm2/reach": "seen",
        "arm4/twister": "seen",
    }
    tuning = "--preset debug --total-timesteps 1 --init-from first --env-id arm3/elbow --test-pairs arm4/reach"
    assert table(tuning) == {"arm3/elbow": "seen", "arm4/reach": "new_task"}


def test_a_whole_suite_can_be_held_out():
    pairs = bc.load_pairs(debug("--env-id arm2/reach --test-pairs ants --num-eval-episodes 1"))
    assert [pair.name for pair in pairs if not pair.lessons] == [*bc.SUITES["ants"][0], *bc.SUITES["ants"][1]]


def test_recording_counts_as_time_and_waits_for_the_settings_to_match():
    train("--run-dir run")
    line = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[0])
    assert 0 < line["time/collect"] < line["seconds"] + 0.01
    with pytest.raises(bc.UserError, match="--transitions was"):
        train("--run-dir run --transitions 9 --cache-dir cache")
    assert not Path("cache").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--test-pairs arm2/reach", "both trained on and held out"),
        ("--network mlp --max-tokens 5", "6 tokens.*--max-tokens"),
        ("--position-table --max-tokens 5", "6 tokens.*--max-tokens"),
        ("--width 15", "--num-heads"),
        ("--init-from nowhere.pt", "no checkpoint at nowhere.pt"),
        ("--transitions 1e13", "GB is free: lower --transitions"),
        ("--num-layers 1e9", "--num-layers"),
        ("--data-dir nowhere", "nowhere is not a folder"),
        (f"--cache-dir {os.devnull}/cache", "--cache-dir"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(flags, cause):
    with pytest.raises(bc.UserError, match=cause):
        train(flags)
    assert not list(Path().iterdir())


def test_data_is_recorded_once_and_an_expert_that_fails_is_refused(monkeypatch):
    train("--expert-noise 50")  # which spoils the episodes, but not their labels
    train("--env-id arm6/reach")  # which fails one of its two tests, and few of its lessons
    train("--cache-dir cache")
    monkeypatch.setattr(bc.Arm, "draw", lambda _, robot, count, rng: (np.zeros((count, 5)), np.full((count, 1, 3), 2)))
    train("--cache-dir cache")
    with pytest.raises(bc.UserError, match="arm2/reach succeeds in 0%"):
        train("--cache-dir other --env-id arm2/reach")


def test_an_edited_expert_gets_recordings_of_its_own():
    class Lazy(bc.Arm):
        def expert(self, robot, scene):
            return super().expert(robot, scene) / 2

    usual = bc.recording("arm2/reach", 0, debug())
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(bc.FAMILIES, "arm", Lazy)
        edited = bc.recording("arm2/reach", 0, debug())
    np.testing.assert_allclose(np.load(edited)["ctrl"][0], np.load(usual)["ctrl"][0] / 2)


def first_action(script, path):
    model = mujoco.MjModel.from_xml_string(bc.family_of("arm3/reach").xml())
    return script.load_policy(path, model, goal_sites=["tip"])(mujoco.MjData(model), [0.3, 0.5, 0.1]).tolist()


def test_the_releases_recordings_runs_and_weights_still_serve(release):  # noqa: F811
    """If a recipe's text changes and its recordings do not, give SAME_RECIPES the new checksum."""
    flags = "--env-id arm2/reach,ant3/touch --expert-noise 0.25 --cache-dir cache"
    words = f"--preset debug --device cpu --total-timesteps 4 --run-dir old {flags}".split()
    status, output = finish(release / "bc_transformer.py", *words, PYTHONPATH=str(release))
    assert status == 0, output
    recordings = contents("cache")
    train(f"{flags} --run-dir new")
    assert [checkpoint(run, "best.pt")["format"] for run in ("old", "new")] == [1, 2]
    assert first_action(bc, "old/best.pt") == first_action(bc, "old") == first_action(bc, "new/best.pt")
    assert first_action(edited_copy("bc_transformer", field="gain: float = 1.0"), "old") == first_action(bc, "old")
    train("--run-dir old", steps=8)
    assert checkpoint("old")["step"] == 8
    assert contents("cache") == recordings


# ---- Using a checkpoint ----


@pytest.fixture
def with_gain():
    """A copy with a new setting that changes the actions, but no weight's shape."""
    field = "gain: float = field(default=0.5, metadata=dict(before=1.0))"
    text = Path(edited_copy("bc_transformer", field=field).__file__).read_text()
    return load(text.replace("real).tanh()", "real).tanh() * self.args.gain"))


def test_weights_from_before_and_after_a_setting_act_as_they_were_trained(with_gain, capsys):
    frozen = "--learning-rate 0 --run-dir"
    train(f"{frozen} before")
    with_gain.main(f"--preset debug --device cpu --total-timesteps 4 --gain 0.25 {frozen} after".split())
    usual = first_action(bc, "before/best.pt")
    assert "note" not in capsys.readouterr().out
    assert first_action(with_gain, "before/best.pt") == usual
    assert "older than --gain, which is taken to have been 1.0" in capsys.readouterr().out
    assert first_action(with_gain, shutil.copy("after/best.pt", ".")) == [action / 4 for action in usual]
    assert first_action(bc, "best.pt") == usual
    assert "--gain 0.25, which this script lacks" in capsys.readouterr().out

    assert with_gain.make_args(init_from="before").gain == 0.5
    assert with_gain.make_args(init_from="after").gain == 0.25
    assert with_gain.make_args(init_from="after", gain=2.0).gain == 2


def test_weights_of_another_script_are_refused():
    bc.write_atomically(Path("other.pt"), dict(step=1, agent=nn.Linear(1, 1).state_dict()))
    with pytest.raises(bc.UserError, match=r"other\.pt holds no weights"):
        bc.load_agent("other.pt")


def test_a_loss_that_a_copy_adds_is_logged():
    text = (ROOT / "bc_transformer.py").read_text().replace("dict(loss=loss.detach())", "dict(loss=loss, two=2 * loss)")
    load(text).main(["--preset", "debug", "--total-timesteps", "1", "--run-dir", "run"])
    assert metrics("run")[0]["losses/two"] == 2 * metrics("run")[0]["losses/loss"]


def test_fine_tuning_starts_at_the_zero_shot_score_and_beats_starting_afresh(trained):
    source, flags = (
        shutil.copy(trained[0] / "best.pt", "."),
        "--env-id arm6/reach --num-eval-episodes 8 --transitions 40",
    )
    tuned = train(f"{flags} --init-from {source} --run-dir run", steps=20)
    assert metrics("run")[0]["eval/episodic_return"] == trained[1]["eval_new_body/episodic_return"]
    before, after = checkpoint(".", "best.pt")["agent"], checkpoint("run")["agent"]
    assert after["mean"].equal(before["mean"])
    assert not after["network.head.weight"].equal(before["average.head.weight"])
    assert tuned["eval/normalized_distance"] < train(flags, steps=20)["eval/normalized_distance"] / 2
    with pytest.raises(bc.UserError, match="--width 32"):
        train(f"{flags} --init-from {source} --width 16")
    train(f"{flags} --init-from {source} --run-dir longer", steps=30)
    Path(source).unlink()
    train(f"{flags} --init-from {source} --run-dir run", steps=30)
    assert metrics("run")[-1] == metrics("longer")[-1]


def test_a_new_process_without_the_data_gets_the_same_score(trained):
    status, output = finish(ROOT / "bc_transformer.py", "--eval-only", "--run-dir", trained[0], "--cache-dir", "empty")
    assert status == 0, output
    assert bc.describe(700, trained[1]) in output


def documented(heading):
    return (ROOT / "docs/bc_transformer.md").read_text().split(heading)[1].split("```python")[1].split("```")[0]


def test_the_documented_loop_reaches_its_goal(trained):
    Path("runs/arms").mkdir(parents=True)
    shutil.copy(trained[0] / "best.pt", "runs/arms")
    exec(documented("## Acting in your own loop"), names := {})
    assert np.linalg.norm(names["data"].site("tip").xpos - names["goal"]) < 0.1
    with pytest.raises(bc.UserError, match="x, y and z"):
        names["policy"](names["data"], [0.5, 0.5])
    for task, cause in (dict(goal_sites="tip"), "brackets"), (dict(goal_sites=["tip"], goal_axes=[1, 1]), "goal_axes"):
        with pytest.raises(bc.UserError, match=cause):
            bc.load_policy("runs/arms/best.pt", names["model"], **task)


def test_the_documented_export_acts_as_the_policy_does():
    train("--run-dir runs/arms")
    exec(documented("## Acting in your own loop"), names := {})
    exec(documented("## Exporting the network"), names)
    robot, data, goal = names["robot"], names["data"], [-0.4, 0.2, 0.1]
    tokens = bc.Tokenizer(robot, names["agent"].args)(robot.observe(bc.state_of(data)[None], np.array([[goal]])))
    action = names["program"].module()(torch.from_numpy(tokens))[0].numpy()
    np.testing.assert_allclose(robot.to_ctrl(action), names["policy"](data, [goal]), atol=1e-6)


def test_an_evaluation_is_recorded_only_if_it_is_finite(monkeypatch):
    score = train("--run-dir run")
    bc.main(["--eval-only", "--run-dir", "run"])
    outcomes = bc.Pair.outcomes
    monkeypatch.setattr(bc.Pair, "outcomes", lambda *given: outcomes(*given) | dict(success_rate=np.array([np.nan])))
    for flags in ("--eval-only", "--total-timesteps 5"):
        with pytest.raises(SystemExit, match="success_rate is not finite"):
            bc.main(["--run-dir", "run", *flags.split()])
    assert json.loads(Path("run/evaluations.jsonl").read_text()).items() >= (score | dict(step=4)).items()
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


# ---- The user's own data ----


@pytest.fixture
def arrays():
    """The file that the manual's example writes."""
    exec(documented("## Your own data"), {})
    return dict(np.load("data/slider/reach.npz"))


def save(arrays, name="slider/reach"):
    np.savez(f"data/{name}.npz", **{key: value for key, value in arrays.items() if value is not None})


def test_the_documented_file_is_learned(arrays):
    score = train("--data-dir data --num-eval-episodes 32 --eval-every 0", steps=600)
    assert score["eval/success_rate"] == score["expert/success_rate"] == 1
    assert list(Path("runs").glob("data__*"))


@pytest.mark.parametrize(
    "change",
    [
        lambda arrays: dict(xml=b"\xef\xbb\xbf" + arrays["xml"].item().replace("\n", "\r\n").encode()),
        lambda arrays: dict(xml=arrays["xml"].item().splitlines()),
        lambda arrays: {key: arrays[key].astype(np.float32) for key in ("time", "qpos", "qvel", "ctrl", "goals")},
        lambda arrays: dict(
            time=arrays["time"][:, None], goals=arrays["goals"][:, 0], goal_sites="tip", goal_radii=0.05
        ),
        lambda arrays: {key: np.stack(np.split(arrays[key], 50)) for key in arrays.keys() & bc.ROWS},
        lambda arrays: dict(qpos=np.asfortranarray(arrays["qpos"]), reward=np.zeros(3), info=np.array([{}])),
        lambda arrays: {"xml": "<mujoco><include file='a.xml'/></mujoco>", "assets/a.xml": arrays["xml"].item()},
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(arrays, change):
    clean = learner("--data-dir data").dataset
    save(arrays | change(arrays))
    found = learner("--data-dir data").dataset
    torch.testing.assert_close((found.tokens, found.actions), (clean.tokens, clean.actions), atol=1e-4, rtol=0)


MOCAP = '<body mocap="true"><site name="tip"/></body>'


def spoiled(array, value):
    return np.concatenate([array[:7], np.full_like(array[:1], value), array[8:]])


@pytest.mark.parametrize(
    ("key", "change", "cause"),
    [
        ("ctrl", lambda ctrl: spoiled(ctrl, np.nan), "ctrl is not finite in row 7"),
        ("qpos", lambda qpos: spoiled(qpos, np.inf), "qpos is not finite in row 7"),
        ("ctrl", lambda ctrl: ctrl[:-1], r"ctrl is float64 \(.*must be numbers of shape"),
        ("qpos", np.transpose, "qpos is float64"),
        ("qvel", lambda _: None, "has no qvel"),
        ("qvel", lambda qvel: qvel.astype(object), "qvel holds Python objects"),
        ("xml", lambda _: None, "has no xml"),
        ("xml", lambda _: "robot.xml", "does not compile"),
        ("xml", lambda xml: re.sub("<motor.*?>", "", xml.item()), "no actuators"),
        ("xml", lambda xml: re.sub("ctrlrange=.-2 2.", "", xml.item()), "no ctrlrange"),
        ("time", np.zeros_like, "never rises"),
        ("time", lambda time: time * 1.25, "rise evenly"),
        ("goals", lambda goals: spoiled(goals, 0.1), "goals change"),
        ("goal_sites", lambda _: None, "an entry for each goal"),
        ("goal_sites", lambda _: [0], "must be text"),
        ("goal_radii", lambda _: [0], "must be positive"),
        ("goal_axes", lambda _: [0, 1, 2], "0 or 1"),
        ("goal_axes", lambda _: [0, 0, 0], "no axis"),
        (
            "xml",
            lambda xml: xml.item().replace('"tip"/>', '"old"/>').replace("<body>", f"{MOCAP}<body>"),
            "'tip' is on a mocap body",
        ),
    ],
)
def test_a_bad_file_is_named_with_its_cause(arrays, key, change, cause):
    save(arrays | {key: change(arrays.get(key))})
    with pytest.raises(bc.UserError, match=f"reach.npz.*{cause}") as error:
        train("--data-dir data")
    assert "\n" not in str(error.value)
    assert not Path("runs").exists()


@pytest.mark.parametrize("keep", [0, 100, -100])
def test_a_cut_file_is_named(arrays, keep):
    (path := Path("data/slider/reach.npz")).write_bytes(path.read_bytes()[:keep])
    with pytest.raises(bc.UserError, match=r"reach\.npz.*damaged"):
        train("--data-dir data")


def test_a_single_episode_can_be_evaluated_but_not_trained_on(arrays):
    save(arrays | {key: arrays[key][-30:] + 1 for key in arrays.keys() & bc.ROWS}, "single")
    assert "eval_new_both/success_rate" in train("--data-dir data --test-pairs single")
    with pytest.raises(bc.UserError, match=r"single\.npz.*two episodes"):
        train("--data-dir data")


def test_no_test_episode_is_trained_on(arrays):
    (pair,) = learner("--data-dir data --num-eval-episodes 1000").pairs
    assert (len(pair.tests), len(pair.lessons)) == (10, 40)
    assert not {test.fingerprint() for test in pair.tests} & {lesson.fingerprint() for lesson in pair.lessons}
    (fewer,) = learner("--data-dir data --num-eval-episodes 2").pairs
    assert (len(fewer.tests), len(fewer.lessons)) == (2, 40)
    save(arrays, "copy")
    with pytest.raises(bc.UserError, match="copy is held out, but shares episodes with slider/reach"):
        train("--data-dir data --test-pairs copy")


@pytest.mark.parametrize(
    ("change", "flags", "note"),
    [
        (lambda _: {}, "--transitions 200", "first 200 of 1,200 rows"),
        (lambda arrays: dict(time=np.tile(np.arange(30), 50)), "--min-expert-success 0", "not a count of steps"),
        (
            lambda arrays: {key: np.concatenate([arrays[key]] * 2) for key in arrays.keys() & bc.ROWS},
            "",
            "2 of its test",
        ),
    ],
)
def test_a_doubtful_file_gets_a_note(arrays, change, flags, note, capsys):
    learner("--data-dir data --transitions 1e4")
    assert "note" not in capsys.readouterr().out
    save(arrays | change(arrays))
    learner(f"--data-dir data --transitions 1e4 {flags}")
    assert re.search(f"note: slider/reach: .*{note}", capsys.readouterr().out)


def test_data_without_goals_is_scored_by_its_actions_and_changed_data_is_refused(arrays):
    save(arrays := {key: array for key, array in arrays.items() if not key.startswith("goal")})
    score = train("--data-dir data --run-dir run")
    assert {tag.split("/")[-1] for tag in score} == {"action_error"}
    assert checkpoint("run", "best.pt")["step"] == 4
    assert bc.load_policy("run", model := mujoco.MjModel.from_xml_string(arrays["xml"].item()))(
        mujoco.MjData(model)
    ).shape == (2,)
    train(f"--data-dir {Path('data').rename('moved')} --run-dir run", steps=6)
    assert checkpoint("run")["step"] == 6
    Path("moved").rename("data")
    save(arrays | dict(ctrl=-arrays["ctrl"]))
    with pytest.raises(bc.UserError, match="slider/reach in data has changed"):
        train("--data-dir data --run-dir run", steps=8)


# ---- Two processes ----


@contextmanager
def torchrun(*words):
    loopback = ["--nproc-per-node", 2, "--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    words = [*loopback, "--local-addr", "127.0.0.1", *words]
    with launch("-m", "torch.distributed.run", *words, GLOO_SOCKET_IFNAME="lo") as process:
        try:
            yield process
        finally:
            process.terminate()  # which, unlike a kill, reaches its workers
            process.wait(60)


def in_two(flags):
    return torchrun(ROOT / "bc_transformer.py", *f"--preset debug --device cpu {flags}".split())


def succeeds(launched):
    with launched as process:
        output = process.communicate(timeout=300)[0]
    assert process.returncode == 0, output
    return output


@pytest.mark.parametrize("flags", ["--goals v1 --position-table", "--network mlp"])
def test_two_processes_take_the_updates_of_one_and_write_one_log(flags):
    assert succeeds(in_two(f"{flags} --total-timesteps 10 --run-dir two")).count("parameters") == 1
    train(f"{flags} --run-dir one", steps=10)
    assert [line["step"] for line in metrics("two")] == [10, 10]
    assert len(list(Path("two").glob("events.*"))) == 1
    assert metrics("two")[0] == pytest.approx(metrics("one")[0], rel=1e-3)
    # Not the weights: Adam amplifies rounding in those that have no gradient, such as the keys' bias.
    torch.testing.assert_close(*(checkpoint(run)["optimizer"]["state"] for run in ("one", "two")), atol=1e-5, rtol=1e-3)
    assert metrics("two")[1] == pytest.approx(metrics("one")[1], rel=1e-3)


@pytest.mark.parametrize("device", ["auto", "cuda", "cuda:0"])
def test_a_process_touches_only_its_own_gpu(device, monkeypatch):
    """On stand-ins for two GPUs, through set-up, an evaluation's generators and a checkpoint's."""
    current, touched, zeros, student = [0], [], torch.zeros, learner()

    def touch(device):
        touched.append(current[-1] if (index := torch.device(device).index) is None else index)
        return zeros(1)

    for name, value in dict(WORLD_SIZE=2, LOCAL_WORLD_SIZE=2, RANK=1, LOCAL_RANK=1).items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setattr(torch, "zeros", lambda _, device: touch(device))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: current.append(device.index))
    monkeypatch.setattr(torch.cuda, "get_rng_state", touch)
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda _, device: touch(device))
    student.args.device = device
    assert bc.Team(bc.set_up(student.args)).device == torch.device("cuda:1")
    with bc.own_random_numbers(student.args):
        student.load_state_dict(student.state_dict(Path()), Path())
    assert set(touched) == {1}
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(bc.UserError, match="more processes than GPUs"):
        bc.set_up(student.args)


def test_each_process_gets_its_own_rows():
    dataset, shares = learner().dataset, []
    for rank, processes in ((0, 1), (0, 2), (1, 2)):
        torch.manual_seed(0)
        shares.append(torch.cat([batch.actions[:, 0] for batch in dataset.sample(rank, processes)]))
    assert shares[0].equal(torch.stack(shares[1:], 1).flatten())


def test_two_processes_resume_exactly_after_a_signal():
    flags = "--total-timesteps 60 --log-every 5 --run-dir"
    succeeds(in_two(f"{flags} unbroken"))
    with in_two(f"{flags} run") as process:
        wait_for_lines(process, "run", 1)
        process.send_signal(signal.SIGTERM)
        assert "saved at step" in process.communicate(timeout=60)[0]
    assert 0 < checkpoint("run")["step"] < 60
    succeeds(in_two(f"{flags} run"))
    assert_same_run("run", "unbroken")


def test_replicas_that_drift_apart_stop_the_run():
    source = (ROOT / "bc_transformer.py").read_text()
    Path("drift.py").write_text(
        source.replace("= args.learning_rate *", "= (1 + self.team.rank) * args.learning_rate *")
    )
    with torchrun("drift.py", "--preset", "debug", "--device", "cpu") as process:
        assert "error: the replicas' weights differ" in process.communicate(timeout=300)[0]
    assert process.returncode
