"""What a researcher adds to a copy of a script is saved and resumed, or stops the run with a message."""

import json
import shutil
from pathlib import Path

import pytest
from edits import edited_copy, load
from runs import ROOT, SCRIPTS, Debug, assert_same_run, checkpoint, contents, metrics, stopped_at

DECODER = """
    agent.my_decoder = nn.Linear(3, 3)
    agent.my_optimizer = torch.optim.Adam(agent.my_decoder.parameters(), 0.01)
"""
DECODER_STEP = """
    agent.my_optimizer.zero_grad()
    with torch.enable_grad():
        agent.my_decoder(torch.ones(3)).square().sum().backward()
    agent.my_optimizer.step()
"""
# Each of these leaves its mark on the decoder's weights, so that forgetting any one of them would show.
EVERYTHING = f"""{DECODER}
    agent.my_schedule = torch.optim.lr_scheduler.StepLR(agent.my_optimizer, 1, 0.99)
    agent.my_count, agent.my_total, agent.my_array = 0, torch.zeros(()), np.zeros(2)
    agent.my_rng, agent.my_generator = np.random.default_rng(0), torch.Generator().manual_seed(0)
    agent.my_list = [nn.BatchNorm1d(1, momentum=0.01)]
"""
EVERYTHING_STEP = f"""{DECODER_STEP}
    agent.my_schedule.step()
    agent.my_count += 1
    agent.my_total += torch.rand(()) + torch.rand((), generator=agent.my_generator)
    agent.my_array += np.random.rand() + random.random() + agent.my_rng.random()
    agent.my_late = getattr(agent, "my_late", 0) + 1
    agent.my_list[0](torch.tensor([[1.0], [2.0]]))
    marks = agent.my_count + agent.my_total + agent.my_array[0] + agent.my_late + agent.my_list[0].running_mean
    agent.my_decoder.bias.data += 1e-3 * marks
"""
TAKE_INIT_FROM = ["rad_sac", "dreamer", "bc_transformer", "genrl"]


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    return Debug.on_demand(tmp_path_factory)


@pytest.fixture(params=SCRIPTS)
def original(request, originals):
    return originals(request.param)


def run(module, original, *flags):
    module.main([*original.flags, *map(str, flags)])


def test_all_that_a_copy_adds_is_seeded_saved_and_resumed(original):
    copy = edited_copy(original.name, setup=EVERYTHING, update=EVERYTHING_STEP)
    run(copy, original, "--run-dir", "unbroken")
    step = original.settings["total_timesteps"] * 3 // 4
    with stopped_at(copy, step):
        run(copy, original, "--run-dir", "run")
    halfway = checkpoint("run")["agent"]["my_decoder.bias"]
    run(copy, original, "--run-dir", "run")
    assert_same_run("run", "unbroken")
    assert halfway.min() > 0  # the marks outweigh the first weights
    assert not halfway.equal(checkpoint("run")["agent"]["my_decoder.bias"])


@pytest.mark.parametrize(
    "update",
    [
        "torch.optim.SGD(agent.my_decoder.parameters()).step()",
        "agent.my_optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters()); agent.my_optimizer.step()",
    ],
    ids=["optimiser", "network"],
)
def test_an_optimiser_or_its_network_in_a_local_variable_is_refused_at_its_first_step(original, update):
    with pytest.raises(SystemExit, match=r"SGD.*attributes of the agent"):
        run(edited_copy(original.name, setup=DECODER, update=update), original, "--run-dir", "run")
    logged = {tag for line in metrics("run") for tag in line if tag.startswith("losses/")}
    assert logged <= {"losses/q_values"}  # which C51 probes before its first update


def test_a_new_field_leaves_earlier_runs_open_and_may_be_zero(original, capsys):
    copy, budget = edited_copy(original.name, field="my_weight: float = 0.0"), original.settings["total_timesteps"]
    shutil.copytree(original.unbroken, "run")
    copy.main(["--run-dir", "run", "--eval-only"])
    assert "older than --my-weight" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"--my-weight was 0\.0"):
        copy.main(["--run-dir", "run", "--my-weight", "1", "--total-timesteps", str(budget + 1)])
    copy.main(["--run-dir", "run", "--my-weight", "0", "--total-timesteps", str(budget + 1)])
    assert checkpoint("run")["step"] > budget
    with pytest.raises(SystemExit, match="another script, which has --my-weight"):
        original.run("--run-dir", "run")


def test_bounds_stand_beside_a_field(original):
    fields = 'my_free: float = 0.0\nmy_share: Annotated[float, "[0, 1)"] = 0.5\nno_frills: bool = False'
    copy = edited_copy(original.name, field=fields)
    args = copy.make_args(**copy.parse_flags(["--my-free=-1", "--my_share", "0", "--no-frills"]))
    assert (args.my_free, args.my_share, args.no_frills) == (-1, 0, True)
    for value in ("1", "-0.1", "nan"):
        with pytest.raises(SystemExit, match=r"--my-share must lie in \[0, 1\)"):
            copy.main([f"--my-share={value}"])


def test_a_run_records_its_script_and_says_when_it_differs(original, capsys):
    assert (original.unbroken / "script.py").read_text() == original.path.read_text()
    original.run("--run-dir", shutil.copytree(original.unbroken, "run"))
    assert "differs" not in capsys.readouterr().out
    before = contents("run")
    run(edited_copy(original.name, setup="pass"), original, "--run-dir", "run")
    assert "my_idea.py differs" in capsys.readouterr().out
    assert contents("run") == before


def test_a_network_that_an_earlier_run_lacks_is_named_and_nothing_is_lost(original):
    before = contents(shutil.copytree(original.unbroken, "run"))
    for flags in ([], ["--eval-only"]):
        with pytest.raises(SystemExit, match=r"my_(decoder|optimizer)"):
            edited_copy(original.name, setup=DECODER).main(["--run-dir", "run", *flags])
    assert contents("run") == before


def test_a_stored_run_supplies_what_is_not_typed_after_its_preset_is_retuned(original):
    copy = load(original.path.read_text())
    copy.PRESETS["debug"]["eval_every"] = original.settings["eval_every"] + 1
    flags = copy.parse_flags([*original.flags, "--run-dir", str(original.unbroken)])
    assert vars(copy.make_args(**flags)) == original.settings
    assert copy.make_args(**flags | dict(run_dir="new")).eval_every == original.settings["eval_every"] + 1


def test_help_comes_in_groups_with_the_typed_presets_defaults_and_a_copys_flags(original, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")  # any wider, and groups stand side by side
    copy = edited_copy(original.name, field="my_weight: float = 0.25  # of my loss")
    with pytest.raises(SystemExit, match="0"):
        copy.main([*original.flags, "--help"])
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert all(copy.flag(name) in shown for name in vars(copy.Flags()))
    assert shown.count(" options ") > 4
    assert shown.index("--total-timesteps") < shown.index("--wandb-entity")
    assert f"(default: {original.settings['total_timesteps']})" in shown.split("--total-timesteps INT")[1][:400]
    assert "--my-weight FLOAT of my loss (default: 0.25)" in shown


@pytest.mark.parametrize("original", TAKE_INIT_FROM, indirect=True)
def test_init_from_works_both_ways_between_a_script_and_its_copy(original, capsys):
    copy = edited_copy(original.name, field="my_weight: float = 0.0", setup=DECODER)
    for module, source, run_dir, outcome in ((copy, original.unbroken, "a", "new"), (original.module, "a", "b", "out")):
        with stopped_at(module, 0):
            run(module, original, "--init-from", source, "--run-dir", run_dir, "--seed", 5)
        shown = capsys.readouterr().out
        assert f"--init-from left {outcome}: my_decoder\n" in shown
        assert "--init-from loaded: " in shown
        saved, taken = (checkpoint(folder)["agent"] for folder in (original.unbroken, run_dir))
        assert sum(taken[name].equal(weight) for name, weight in saved.items() if weight.ndim > 1) >= 3


@pytest.mark.parametrize("original", ["rad_sac", "dreamer"], indirect=True)
@pytest.mark.parametrize("source", ["run_dir", "init_from"])
def test_a_task_alone_keeps_the_earlier_runs_domain(original, source):
    settings = original.settings | dict(env_id="dm_control/walker-stand-v0")
    (shutil.copytree(original.unbroken, Path("run")) / "args.json").write_text(json.dumps(settings))
    for flags, task in ((dict(task_name="run"), "walker-run"), (dict(domain_name="walker"), "walker-stand")):
        assert original.module.make_args(**{source: "run"} | flags).env_id == f"dm_control/{task}-v0"


# The rest is the shared text's alone, so one script takes it.
one_script = pytest.mark.parametrize("original", ["rad_sac"], indirect=True)


@one_script
def test_a_field_can_say_how_earlier_runs_behaved_and_may_be_a_tuple(original):
    fields = "my_rate: float = field(default=0.5, metadata=dict(before=0.0))\nmy_sizes: tuple[int, ...] = (1, 2)"
    copy = edited_copy("rad_sac", field=fields)
    assert (copy.make_args().my_rate, copy.make_args(run_dir=str(original.unbroken)).my_rate) == (0.5, 0.0)
    for _ in range(2):
        run(copy, original, "--run-dir", "run", "--total-timesteps", 8, "--my-sizes", 3, "1e2")
    assert copy.make_args(run_dir="run").my_sizes == (3, 100)


@one_script
def test_what_a_checkpoint_cannot_hold_stops_the_run_at_its_start(original):
    with pytest.raises(SystemExit, match=r"cannot hold agent\.my_numbers.*NOT_SAVED"):
        run(edited_copy("rad_sac", setup="agent.my_numbers = iter(range(9))"), original, "--run-dir", "run")
    assert metrics("run") == []
    with pytest.raises(SystemExit, match="make --my-file a number or a str"):
        run(edited_copy("rad_sac", field="my_file: Path = Path()"), original)


@one_script
def test_a_schedule_that_is_written_into_the_settings_is_refused(original):
    with pytest.raises(SystemExit, match=r"args\.critic_tau has changed"):
        run(edited_copy("rad_sac", update="agent.args.critic_tau *= 0.99"), original, "--run-dir", "run")


@one_script
def test_a_temporary_optimiser_is_let_through(original):
    update = "inner = torch.optim.SGD([torch.ones(1)]); inner.temporary = True; inner.step()"
    run(edited_copy("rad_sac", update=update), original, "--run-dir", "run")
    assert_same_run("run", original.unbroken)


@one_script
def test_draws_in_an_evaluation_change_neither_training_nor_a_run_stopped_in_it(original):
    text = (ROOT / "rad_sac.py").read_text()
    copy = load(text.replace("            each_step()\n", "            each_step(), torch.rand(1)\n"))
    with stopped_at(copy, original.settings["eval_every"], after=20):
        run(copy, original, "--run-dir", "run")
    assert checkpoint("run")["eval_due"]
    run(copy, original, "--run-dir", "run")
    assert_same_run("run", original.unbroken)
