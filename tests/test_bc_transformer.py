"""The BC transformer's tokens, loss, learning and use, and two processes."""

import re
import shutil
import signal
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import MagicMock

import gymnasium
import mujoco
import numpy as np
import pytest
import torch
from dm_control import suite
from runs import ROOT, assert_same_run, checkpoint, launch, metrics, settings, wait_for_lines
from torch import nn
from torch.nn.utils import parameters_to_vector

import bc_transformer as bc
from common import UserError
from solorl_tasks.bodies_pairs import Episode

CPU = torch.device("cpu")
DESIGNS = ["", "--goals v1 --position-table", "--network mlp"]


def debug(flags=""):
    return settings(bc, f"--preset debug --device cpu {flags}")


def train(flags="", steps=4):
    return bc.train(debug(f"--total-timesteps {steps} {flags}"))


def parts(flags="", device=CPU):
    args = debug(flags)
    return bc.Agent(args, device), bc.tokenize_lessons(bc.load_pairs(args), args, device)


# ---- Tokens ----

POSITION, VELOCITY, SPIN, LENGTH, SPEED, ACTIVATION, AXIS = np.s_[0:3, 3:6, 6:9, 27, 30, 31, 35:38]
FLAGS, GOALS = np.s_[54:57, 57:]
CRANE = """<mujoco><worldbody>
<geom name="scenery" size="1" pos="9 9 9"/><body name="post" pos="5 5 5"><geom size="1"/></body>
<body name="boom" pos="1 2 3"><joint name="slew" range="-30 90"/><geom size="0.5"/><site name="base"/>
  <body name="jib" pos="1 0 0"><joint name="luff" axis="0 1 0"/><joint name="reach" type="slide" axis="1 0 0"/>
    <geom size="0.25"/><site name="winch"/>
    <body name="hook" pos="0.5 0 0"><geom size="0.5"/><site name="hook"/></body></body></body>
<body name="crate" pos="1 -2 3"><freejoint/><geom size="0.1"/><site name="crate"/></body></worldbody>
<tendon><fixed name="belt"><joint joint="slew" coef="0.2"/><joint joint="luff" coef="-1"/></fixed>
<spatial name="rope"><site site="hook"/><site site="base"/></spatial></tendon><actuator>{}</actuator></mujoco>"""
MOTORS = [
    '<motor joint="reach" ctrlrange="0 4"/>',
    '<motor joint="slew" gear="-3" ctrlrange="-0.4 0.4"/>',
    '<motor joint="luff" gear="2"/>',
]


def crane(actuators=MOTORS):
    return mujoco.MjModel.from_xml_string(CRANE.format("".join(actuators)))


def foreign(name):
    if name.endswith(".xml"):
        return mujoco.MjModel.from_xml_path(str(Path(gymnasium.__file__).parent / "envs/mujoco/assets" / name))
    return suite.load(*name.split("-")).physics.model.ptr


def stirred(model):
    data, rng = mujoco.MjData(model), np.random.default_rng(0)
    for _ in range(20):
        data.ctrl = rng.uniform(-1, 1, model.nu)
        mujoco.mj_step(model, data)
    return data


def tokenize(model, data, goals=(), version="v2", **task):
    robot = bc.Robot(model, **task)
    tokenizer = bc.Tokenizer(robot, bc.Args(goals=version))
    return tokenizer.anatomy, tokenizer(robot.observe(bc.state_of(data)[None], np.reshape(goals, (1, len(goals), 3))))[
        0
    ]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ["humanoid.xml", "pusher.xml", "fish-swim", "point_mass-easy", "quadruped-fetch"])
def test_tokens_match_mujocos_own_readings_although_the_data_is_stale(name):
    data = stirred(model := foreign(name))
    stale = data.xipos.copy()
    anatomy, tokens = tokenize(model, data)
    assert (data.xipos == stale).all()
    mujoco.mj_forward(model, data)
    assert (data.xipos != stale).any()
    assert_close(tokens[:, POSITION] * anatomy.scale, data.xipos[anatomy.bodies] - data.xpos[anatomy.root])
    for token, body in zip(tokens, anatomy.bodies, strict=True):
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_BODY, body, velocity := np.zeros(6), 0)
        assert_close(token[SPIN], velocity[:3])
        assert_close(token[VELOCITY], (velocity[3:] / anatomy.scale).clip(-10, 10))
    assert_close(tokens[: model.nu, SPEED], data.actuator_velocity / model.actuator_gear[:, 0])
    assert_close(tokens[: model.nu, ACTIVATION], data.act if model.na else 0)
    assert len(np.unique(tokens, axis=0)) == len(tokens)  # or the policy could not tell two motors apart
    assert np.isfinite(tokens).all()


def test_actuators_come_in_ctrl_order_and_then_what_else_moves():
    data = mujoco.MjData(model := crane())
    data.qpos[:3] = np.radians(60), 0, 0.25
    anatomy, tokens = tokenize(model, data)
    assert [model.body(body).name for body in anatomy.bodies] == ["jib", "boom", "jib", "hook", "crate"]
    assert_close(tokens[:, LENGTH], [0.25, 0.5, 0, 0, 0])  # 60 degrees is halfway from the middle to the limit
    assert_close(tokens[:3, AXIS], [[0.5, 0.75**0.5, 0], [0, 0, 1], [-(0.75**0.5), 0.5, 0]])
    assert anatomy.scale == 2  # the far side of the hook
    assert_close(tokens[-1, POSITION], [0, -2, 0])


def test_shuffling_the_actuators_gives_each_joint_the_same_force():
    agent, forces = bc.Agent(bc.Args(), CPU), []
    for motors in (MOTORS, MOTORS[1:] + MOTORS[:1]):
        robot = bc.Robot(model := crane(motors))
        data, scene = mujoco.MjData(model), robot.observe(bc.state_of(stirred(crane()))[None], np.zeros((1, 0, 3)))
        data.ctrl = robot.to_ctrl(agent.act(bc.Tokenizer(robot, agent.args), scene)[0])
        mujoco.mj_forward(model, data)
        forces.append(data.qfrc_actuator[:3])
    assert len(set(forces[0])) == 3
    assert_close(*forces)


def test_each_transmission_has_its_host():
    hosts = {
        '<motor tendon="belt"/>': "jib",
        '<motor tendon="rope"/>': "hook",
        '<motor site="winch" gear="0 0 0 0 0 1"/>': "jib",
        '<adhesion body="hook" ctrlrange="0 1"/>': "hook",
        '<general cranksite="winch" slidersite="base" cranklength="2"/>': "jib",
    }
    anatomy, tokens = tokenize(model := crane(hosts), stirred(model))
    assert [model.body(body).name for body in anatomy.bodies[:5]] == list(hosts.values())
    assert np.isfinite(tokens).all()


def test_actions_span_each_control_range():
    ctrl = bc.Robot(crane()).to_ctrl(np.array([[-1.0] * 3, [0.5] * 3, [7.0] * 3]))
    assert_close(ctrl, [[0, -0.4, -1], [3, 0.2, 0.5], [4, 0.4, 1]])


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_goals_are_features_or_tokens(version):
    task = dict(goal_sites=["hook", "winch"], goal_axes=[[1, 1, 0], [0, 0, 1]], goal_origins=["crate", ""])
    tokens = tokenize(model := crane(), mujoco.MjData(model), [[0, 1, 5], [9, 9, 4]], version, **task)[1]
    # From the boom, in units of 2. Along an axis that does not count, a goal is where its site is.
    targets, flags = [[0, -1.5, 0], [0.5, 0, 0.5]], [[0, 1, 0], [0, 0, 0], [0, 1, 0], [1, 0, 0], [0, 0, 0]]
    if version == "v1":
        assert tokens[:, FLAGS].tolist() == flags
        assert_close([tokens[3, GOALS][0:9:3], tokens[0, GOALS][1:9:3]], targets)
    else:
        assert tokens[:, FLAGS].tolist() == [*flags, [1, 0, 0], [0, 1, 0]]
        assert_close(tokens[5:, GOALS][:, :3], targets)
        assert not tokens[:5, GOALS].any()


@pytest.mark.parametrize(
    ("actuators", "task", "cause"),
    [
        ([], {}, "no actuators"),
        (MOTORS, dict(goal_sites=["claw"]), "no site 'claw'"),
        (MOTORS, dict(goal_sites="hook"), "brackets"),
        (MOTORS, dict(goal_sites=["hook"] * 4), "at most 3"),
        (['<orientation site="hook" refsite="base"/>'], {}, "several inputs or outputs"),
    ],
)
def test_an_unusable_model_is_refused(actuators, task, cause):
    with pytest.raises(UserError, match=cause):
        bc.Robot(crane(actuators), **task)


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


@pytest.mark.parametrize("flags", DESIGNS)
def test_padding_changes_no_loss_or_gradient(flags):
    agent, dataset = parts(f"--env-id arm2/reach,arm3/elbow,arm8/twister {flags}")
    batch = dataset.sample(16)[1]
    assert not batch.real.all()
    longer = bc.Batch(*(torch.cat([part, torch.zeros_like(part)], 1) for part in batch))
    longer.tokens[~longer.real] = longer.actions[~longer.real] = torch.nan
    losses = [agent([version]) for version in (batch, longer)]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*(torch.autograd.grad(loss, [*agent.network.parameters()]) for loss in losses))


def test_a_sampled_row_is_a_recorded_one_and_all_are_equally_likely():
    args = debug("--env-id arm4/twister,arm2/reach,arm3/reach --transitions 7")
    pairs, counts = bc.load_pairs(args), {}
    for pair in pairs:
        rows = Episode.joined(pair.lessons)
        tokens = bc.Tokenizer(pair.robot, args)(pair.robot.observe(rows.states[:7], rows.goals[:7]))
        counts |= {(x.tobytes(), y.astype("f").tobytes()): 0 for x, y in zip(tokens, rows.actions[:7], strict=True)}
    dataset = bc.tokenize_lessons(pairs, args, CPU)
    for batch in (batch for _ in range(1000) for batch in dataset.sample(5)):
        for tokens, real, actions, acts in zip(*batch, strict=True):
            counts[tokens[real].numpy().tobytes(), actions[acts].numpy().tobytes()] += 1
    assert list(counts.values()) == pytest.approx([5000 / 21] * 21, rel=0.2)


def test_the_normaliser_has_a_floor():
    agent = bc.Agent(debug(), CPU)
    agent.fit_normalizer(torch.tensor([[1.0, 5], [5, 5]]).repeat(1, 34)[:, :67])
    assert (agent.mean[:2].tolist(), agent.deviation[:2].tolist()) == ([3, 5], pytest.approx([2, 0.3]))


def test_an_update_warms_up_clips_and_moves_the_average():
    agent, dataset = parts("--warmup 4 --learning-rate 0.1 --grad-clip 1e-3 --policy-average 4")
    start = parameters_to_vector(agent.network.parameters())
    agent.update(dataset.sample(16), 1)
    first = parameters_to_vector(agent.network.parameters())
    assert (first - start).abs().max().item() == pytest.approx(0.025, rel=1e-3)
    assert max(state["exp_avg"].abs().max() for state in agent.optimizer.state.values()) == pytest.approx(1e-4)
    agent.update(dataset.sample(16), 1000)
    expected = 0.75 * first + 0.25 * parameters_to_vector(agent.network.parameters())
    torch.testing.assert_close(parameters_to_vector(agent.average.parameters()), expected)


@pytest.mark.parametrize("flags", DESIGNS)
def test_the_update_is_one_graph_and_reads_nothing_on_the_host(flags, fused_on_meta):
    torch.compiler.reset()
    agent, dataset = parts(flags)
    batches = dataset.sample(16)
    assert torch.compile(agent, backend="eager", fullgraph=True)(batches) == agent(batches)
    agent, dataset = parts(flags, torch.device("meta"))
    assert agent.update(dataset.sample(16), 1)["losses/loss"].is_meta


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


def test_each_split_and_family_is_scored_beside_its_references(capsys):
    splits = {"arm2/elbow": "new_task", "arm4/reach": "new_body", "arm5/twister": "new_both"}
    score = train(f"--env-id arm2/reach,ant4/touch --test-pairs {','.join(splits)}")
    output = capsys.readouterr().out
    for policy in ("eval", "expert", "random"):
        tag = f"{policy}_{{}}/episodic_return".format
        for pair, group in (splits | {"arm2/reach": "seen_arm", "ant4/touch": "seen_ant"}).items():
            assert score[tag(group)] == score[tag(f"pairs/{pair}")]
        assert score[f"{policy}/episodic_return"] == (score[tag("seen_arm")] + score[tag("seen_ant")]) / 2
    assert all(f"{pair} ({split})" in output for pair, split in splits.items())
    assert "ant4/touch: 18 episodes, steps of 0.05 s, expert success 100%" in output


def test_splits_follow_what_the_weights_have_seen(trained, capsys):
    train(f"--init-from {trained[0]} --env-id arm3/elbow --test-pairs arm2/reach,arm4/elbow --run-dir run", steps=1)
    capsys.readouterr()
    bc.main(["--eval-only", "--run-dir", "run", "--test-pairs", "arm2/reach,arm4/elbow,arm5/reach"])
    assert re.findall(r"^(\S+) \((\w+)\)", capsys.readouterr().out, re.MULTILINE) == [
        ("arm3/elbow", "seen"),
        ("arm2/reach", "seen"),
        ("arm4/elbow", "new_task"),
        ("arm5/reach", "new_body"),
    ]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--test-pairs arm2/reach", "both trained on and held out"),
        ("--network mlp --max-tokens 5", "6 tokens.*--max-tokens"),
        ("--position-table --max-tokens 5", "6 tokens.*--max-tokens"),
        ("--width 15", "--num-heads"),
        ("--init-from nowhere.pt", "no usable checkpoint at nowhere.pt"),
        ("--transitions 1e13", "GB free: lower --transitions"),
        ("--transitions 0", "all the rows of a --data-dir"),
        ("--data-dir nowhere", "nowhere is not a folder"),
        (f"--cache-dir {__file__}/cache", "--cache-dir"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(flags, cause):
    with pytest.raises(UserError, match=cause):
        train(flags)
    assert not list(Path().iterdir())


# ---- Using a checkpoint ----


def test_fine_tuning_starts_at_the_zero_shot_score_and_beats_starting_afresh(trained):
    source = shutil.copy(trained[0] / "best.pt", ".")
    flags = "--env-id arm6/reach --num-eval-episodes 8 --transitions 40"
    tuned = train(f"{flags} --init-from {source} --run-dir run", steps=20)
    assert metrics("run")[0]["eval/episodic_return"] == trained[1]["eval_new_body/episodic_return"]
    before, after = checkpoint(".", "best.pt")["agent"], checkpoint("run")["agent"]
    assert after["mean"].equal(before["mean"])
    assert not after["network.head.weight"].equal(before["average.head.weight"])
    assert tuned["eval/normalized_distance"] < train(flags, steps=20)["eval/normalized_distance"] / 2
    with pytest.raises(UserError, match="--num-heads 2"):
        train(f"{flags} --init-from {source} --num-heads 4")
    train(f"{flags} --init-from {source} --run-dir longer", steps=30)
    Path(source).unlink()
    train(f"{flags} --init-from {source} --run-dir run", steps=30)
    assert metrics("run")[-1] == metrics("longer")[-1]


def test_fine_tuning_takes_the_network_from_its_source_and_the_rest_from_the_preset(trained):
    args = bc.make_args(init_from=str(trained[0]), preset="paper")
    assert (args.width, args.position_table, args.batch_size, args.env_id) == (32, False, 256, "arms")


def documented(heading):
    return (ROOT / "docs/bc_transformer.md").read_text().split(heading)[1].split("```python")[1].split("```")[0]


def test_the_documented_loop_reaches_its_goal_from_a_lone_file_and_the_export_acts_alike(trained):
    Path("runs/arms").mkdir(parents=True)
    shutil.copy(trained[0] / "best.pt", "runs/arms")
    exec(documented("## Acting in your own loop"), names := {})
    data, goal = names["data"], [-0.4, 0.2, 0.1]
    assert np.linalg.norm(data.site("tip").xpos - names["goal"]) < 0.1
    with pytest.raises(UserError, match="x, y and z"):
        names["policy"](data, [0.5, 0.5])

    exec(documented("## Exporting the network"), names)
    robot = names["robot"]
    tokens = bc.Tokenizer(robot, names["agent"].args)(robot.observe(bc.state_of(data)[None], np.array([[goal]])))
    ctrl = robot.to_ctrl(names["program"].module()(torch.from_numpy(tokens))[0].numpy())
    assert_close(ctrl, names["policy"](data, [goal]))
    assert_close(ctrl, bc.load_policy("runs/arms/best.pt", goal_sites=["tip"])(data, [goal]))


def test_a_score_that_is_not_finite_is_not_logged(monkeypatch):
    outcomes = bc.Pair.outcomes
    monkeypatch.setattr(bc.Pair, "outcomes", lambda *given: outcomes(*given) | dict(episodic_length=np.array([np.nan])))
    with pytest.raises(UserError, match="episodic_length is not finite"):
        train("--run-dir run")
    assert "NaN" not in Path("run/metrics.jsonl").read_text()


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


@pytest.mark.slow
def test_two_processes_take_the_updates_of_one_and_resume_exactly_after_a_signal():
    flags = "--total-timesteps 200 --log-every 5 --run-dir"
    assert succeeds(in_two(f"{flags} two")).count("parameters") == 1
    train(f"{flags} one")
    assert [line["step"] for line in metrics("two")] == [line["step"] for line in metrics("one")]
    assert len(list(Path("two").glob("events.*"))) == 1
    assert metrics("two")[1] == pytest.approx(metrics("one")[1], rel=1e-3)  # Adam amplifies rounding later on

    with in_two(f"{flags} run") as process:
        wait_for_lines(process, "run", 1)
        process.send_signal(signal.SIGTERM)
        assert "saved at step" in process.communicate(timeout=60)[0]
    assert 0 < checkpoint("run")["step"] < 200
    succeeds(in_two(f"{flags} run"))
    assert_same_run("run", "two")


@pytest.mark.slow
def test_replicas_that_drift_apart_stop_the_run():
    source = (ROOT / "bc_transformer.py").read_text()
    Path("drift.py").write_text(source.replace("= args.learning_rate *", "= (1 + RANK) * args.learning_rate *"))
    with torchrun("drift.py", "--preset", "debug", "--device", "cpu") as process:
        assert "error: the replicas' weights differ" in process.communicate(timeout=300)[0]
    assert process.returncode


def test_each_process_gets_its_own_rows():
    (_, dataset), shares = parts(), []
    for rank, processes in ((0, 1), (0, 2), (1, 2)):
        torch.manual_seed(0)
        shares.append(torch.cat([batch.actions[:, 0] for batch in dataset.sample(16, rank, processes)]))
    assert shares[0].equal(torch.stack(shares[1:], 1).flatten())


def test_a_process_takes_the_gpu_of_its_local_rank(monkeypatch):
    monkeypatch.setattr(bc, "PROCESSES", 2)
    monkeypatch.setattr(bc, "dist", MagicMock())
    monkeypatch.setattr(torch, "cuda", cuda := MagicMock(device_count=lambda: 2))
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    args = bc.make_args(device="cuda:0")
    with ExitStack() as stack:
        bc.join_processes(args, stack)
    cuda.set_device.assert_called_once_with(1)
    assert bc.chosen_device(args).index is None
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    with pytest.raises(UserError, match="more processes than GPUs"):
        bc.join_processes(args, ExitStack())
