"""The tokeniser on other people's models, and the built-in bodies with their experts."""

import io
import re
from itertools import product
from pathlib import Path

import gymnasium
import mujoco
import numpy as np
import pytest
from dm_control import suite

import bc_transformer as bc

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
    return tokenizer, tokenizer(robot.observe(bc.state_of(data)[None], np.reshape(goals, (1, len(goals), 3))))[0]


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "name", ["ant.xml", "humanoid.xml", "pusher.xml", "humanoid-run", "fish-swim", "point_mass-easy", "quadruped-fetch"]
)
def test_tokens_match_mujocos_own_readings_although_the_data_is_stale(name):
    data = stirred(model := foreign(name))
    stale = data.xipos.copy()
    tokenizer, tokens = tokenize(model, data)
    assert (data.xipos == stale).all()
    mujoco.mj_forward(model, data)
    assert (data.xipos != stale).any()
    assert_close(tokens[:, POSITION] * tokenizer.scale, data.xipos[tokenizer.bodies] - data.xpos[tokenizer.root])
    for token, body in zip(tokens, tokenizer.bodies, strict=True):
        mujoco.mj_objectVelocity(model, data, mujoco.mjtObj.mjOBJ_BODY, body, velocity := np.zeros(6), 0)
        assert_close(token[SPIN], velocity[:3])
        assert_close(token[VELOCITY], (velocity[3:] / tokenizer.scale).clip(-10, 10))
    assert_close(tokens[: model.nu, SPEED], data.actuator_velocity / model.actuator_gear[:, 0])
    assert_close(tokens[: model.nu, ACTIVATION], data.act if model.na else 0)
    assert len(np.unique(tokens, axis=0)) == len(tokens)  # or the policy could not tell two motors apart
    assert np.isfinite(tokens).all()


def test_actuators_come_in_ctrl_order_and_then_what_else_moves():
    data = mujoco.MjData(model := crane())
    data.qpos[:3] = np.radians(60), 0, 0.25
    tokenizer, tokens = tokenize(model, data)
    assert [model.body(body).name for body in tokenizer.bodies] == ["jib", "boom", "jib", "hook", "crate"]
    assert_close(tokens[:, LENGTH], [0.25, 0.5, 0, 0, 0])  # 60 degrees is halfway from the middle to the limit
    assert_close(tokens[:3, AXIS], [[0.5, 0.75**0.5, 0], [0, 0, 1], [-(0.75**0.5), 0.5, 0]])
    assert tokenizer.scale == 2  # the far side of the hook
    assert_close(tokens[-1, POSITION], [0, -2, 0])


def test_shuffling_the_actuators_gives_each_joint_the_same_force():
    agent, forces = bc.Agent(bc.Args()), []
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
    tokenizer, tokens = tokenize(model := crane(hosts), stirred(model))
    assert [model.body(body).name for body in tokenizer.bodies[:5]] == list(hosts.values())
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
        (MOTORS, dict(goal_sites=["hook"] * 4), "at most 3"),
        (['<orientation site="hook" refsite="base"/>'], {}, "several inputs or outputs"),
    ],
)
def test_an_unusable_model_is_refused(actuators, task, cause):
    with pytest.raises(bc.UserError, match=cause):
        bc.Robot(crane(actuators), **task)


# ---- Built-in bodies ----


def recorded(name, transitions=0, episodes=4):
    content = bc.record(name, transitions, bc.Args(num_eval_episodes=episodes))
    return bc.parse_pair(name, dict(np.load(io.BytesIO(content))))


def built(body):
    return mujoco.MjModel.from_xml_string(bc.family_of(f"{body}/reach").xml())


@pytest.mark.parametrize(
    ("family", "size"), [*product(["arm"], range(3, 9)), *product(["ant"], range(3, 7)), ("worm", 5)]
)
def test_each_variant_changes_what_it_names(family, size):
    plain, missing, mass, sized = (built(f"{family}{size}{end}") for end in ("", "-missing", "-mass", "-size"))
    assert plain.nu == dict(arm=size, ant=2 * size, worm=size - 1)[family] == missing.nu + 1 == mass.nu == sized.nu
    for variant, changed in ((mass, [True, False]), (sized, [False, True])):
        assert [(variant.body_mass != plain.body_mass).any(), (variant.geom_size != plain.geom_size).any()] == changed


@pytest.mark.parametrize(
    "name",
    [
        "arm2/reach",
        "arm8/elbow",
        "arm5-missing/twister",
        "arm4/twister-wrist",
        "ant2/reach",
        "ant6-size/touch",
        "ant12/push",
        "worm4-size/reach",
        "worm16-missing/reach",
    ],
)
def test_experts_succeed_where_random_actions_do_not(name):
    pair, pair.tests = recorded(name)
    scores = {policy: outcomes["normalized_distance"].mean() for policy, outcomes in pair.references.items()}
    assert scores["expert"] < 0.03
    assert scores["random"] > 0.4


def test_a_worm_that_only_trembles_stays_where_it_is():
    pair, pair.tests = recorded("worm8/reach", episodes=16)
    assert pair.references["random"]["normalized_distance"].mean() > 0.9  # a drifting simulation gives 0.5 to 0.8


def test_a_recording_replays_exactly_and_its_noise_is_not_in_the_labels():
    (pair, (test, lesson, *_)), family = recorded("ant3/touch", 1, episodes=1), bc.family_of("ant3/touch")
    assert_close(pair.robot.step(test.states[:-1], test.actions[:-1], pair.substeps), test.states[1:])
    assert not np.allclose(pair.robot.step(lesson.states[:-1], lesson.actions[:-1], pair.substeps), lesson.states[1:])
    assert_close(lesson.actions, family.expert(pair.robot, pair.robot.observe(lesson.states, lesson.goals)))


def test_the_tests_do_not_depend_on_the_amount_of_data():
    few, many = (recorded("arm3/reach", transitions)[1] for transitions in (0, 500))
    assert [test.fingerprint() for test in few] == [test.fingerprint() for test in many[:4]]
    assert len({episode.goals[0].tobytes() for episode in many}) == len(many)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("arm9/reach", "2 to 8"), ("ant2-missing/reach", "3 to 12"), ("ant4/elbow", "touch"), ("arm4-tall/reach", "mass")],
)
def test_an_unknown_pair_is_refused_with_the_choices(name, cause):
    with pytest.raises(bc.UserError, match=f"{re.escape(name)}.*{cause}"):
        bc.family_of(name)
