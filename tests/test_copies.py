"""What a researcher adds to a copy of a script is saved and resumed, or stops the run with a message."""

import re
import shutil
from dataclasses import FrozenInstanceError
from importlib import import_module
from pathlib import Path

import pytest
from edits import edited_copy, insert, load
from runs import SCRIPTS, Debug, assert_same_run, checkpoint, contents, settings, stopped_at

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
    agent.my_count, agent.my_total = 0, nn.Buffer(torch.zeros(()))
    agent.my_norm, agent.my_frozen = nn.BatchNorm1d(1, momentum=0.01), nn.Parameter(torch.zeros(()))
"""
EVERYTHING_STEP = f"""{DECODER_STEP}
    agent.my_schedule.step()
    agent.my_count += 1
    agent.my_total += torch.rand(()) + np.random.rand() + random.random()
    agent.my_late = getattr(agent, "my_late", 0) + 1
    agent.my_norm(torch.tensor([[1.0], [2.0]]))
    if agent.my_count == 2:
        agent.my_norm.eval()
        agent.my_frozen.requires_grad_(False)
    marks = agent.my_count + agent.my_total + agent.my_late + agent.my_norm.running_mean + agent.my_frozen.requires_grad
    agent.my_decoder.bias.data += 1e-2 * marks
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


one_script = pytest.mark.parametrize("original", ["rad_sac"], indirect=True)  # for what lies in the shared text


def test_all_that_a_copy_adds_is_seeded_saved_and_resumed(original):
    copy = edited_copy(original.name, setup=EVERYTHING, update=EVERYTHING_STEP)
    run(copy, original, "--run-dir", "unbroken")
    with stopped_at(copy, original.settings["total_timesteps"] * 3 // 4):
        run(copy, original, "--run-dir", "run")
    halfway = checkpoint("run")["agent"]["my_decoder.bias"]
    run(copy, original, "--run-dir", "run")
    assert_same_run("run", "unbroken")
    assert halfway.min() > 0  # the marks outweigh the first weights
    assert not halfway.equal(checkpoint("run")["agent"]["my_decoder.bias"])


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_shared_text_names_no_setting_of_the_algorithm(name):
    text = Path(import_module(name).__file__).read_text()
    named = set(re.findall(r"\bargs\.(\w+)", text[text.index("# ---- Shared text") :])) - {"json"}
    assert "run_dir" in named
    assert named <= import_module(name).MAY_CHANGE | {"env_id", "exp_name", "preset", "seed", "total_timesteps"}


@one_script
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (dict(setup="agent.my_total = torch.zeros(())"), r"cannot hold agent\.my_total.*nn\.Buffer"),
        (dict(setup="agent.actor.my_numbers = iter(range(9))"), r"cannot hold agent\.actor\.my_numbers.*NOT_SAVED"),
        (dict(update="agent.my_mean = np.float64(1)"), "cannot hold numpy"),
        (dict(field="my_file: Path = Path()"), "cannot hold pathlib"),
        (dict(update="torch.optim.SGD(agent.actor.parameters()).step()"), "SGD.*attributes of the agent"),
        (dict(update="agent.mine = torch.optim.SGD([torch.ones(1)]); agent.mine.step()"), "SGD.*attributes of the"),
    ],
)
def test_what_no_checkpoint_would_hold_stops_the_run(original, edit, message):
    with pytest.raises(SystemExit, match=message):
        run(edited_copy("rad_sac", **edit), original, "--run-dir", "run")


@one_script
def test_a_schedule_cannot_be_written_into_the_settings(original):
    with pytest.raises(FrozenInstanceError, match="critic_tau"):
        run(edited_copy("rad_sac", update="agent.args.critic_tau *= 0.99"), original)


@one_script
def test_a_temporary_optimiser_and_draws_in_an_evaluation_leave_training_alone(original):
    text = insert(original.path.read_text(), "evaluate", "torch.rand(1), np.random.rand()", at_end=False)
    update = "inner = torch.optim.SGD([torch.ones(1)]); inner.temporary = True; inner.step()"
    run(load(insert(text, "Agent.update", update, at_end=False)), original, "--run-dir", "run")
    assert_same_run("run", original.unbroken)


@one_script
def test_a_new_field_leaves_earlier_runs_open(original, capsys):
    fields = "my_rate: float = field(default=0.5, metadata=dict(before=0.0))\nmy_sizes: tuple[int, ...] = (1, 2)"
    copy, budget = edited_copy("rad_sac", field=fields), original.settings["total_timesteps"] + 1
    shutil.copytree(original.unbroken, "run")
    with pytest.raises(SystemExit, match=r"--my-rate was 0\.0"):
        copy.main(["--run-dir", "run", "--my-rate", "1", "--total-timesteps", str(budget)])
    copy.main(["--run-dir", "run", "--my-sizes", "1", "2e0", "--total-timesteps", str(budget)])
    assert "my_idea.py differs" in capsys.readouterr().out
    assert checkpoint("run")["step"] >= budget
    assert (copy.make_args().my_rate, copy.make_args(run_dir="run").my_rate) == (0.5, 0.0)
    with pytest.raises(SystemExit, match="another script, which has --my-rate"):
        original.run("--run-dir", "run")


@one_script
def test_a_field_is_a_flag_with_bounds_and_help(original, capsys):
    fields = 'my_free: float = 0.0  # of my loss\nmy_share: Annotated[float, "[0, 1)"] = 0.5\nno_frills: bool = False'
    copy = edited_copy("rad_sac", field=fields)
    args = settings(copy, "--my-free=-1 --my_share 0 --no-frills")
    assert (args.my_free, args.my_share, args.no_frills) == (-1, 0, True)
    for value in ("1", "-0.1", "nan"):
        with pytest.raises(SystemExit, match=r"--my-share must lie in \[0, 1\)"):
            copy.main([f"--my-share={value}"])
    with pytest.raises(SystemExit, match="0"):
        copy.main([*original.flags, "--help"])
    shown = " ".join(capsys.readouterr().out.replace("│", " ").split())
    assert "--my-free FLOAT of my loss (default: 0.0)" in shown
    assert f"(default: {original.settings['total_timesteps']})" in shown.split("--total-timesteps INT")[1][:200]


@one_script
def test_a_new_field_may_have_one_of_rads_names(original):
    args = settings(edited_copy("rad_sac", field="discount: Share = 0.99"), "--discount 0.5")
    assert (args.discount, args.gamma) == (0.5, original.module.Args.gamma)


@pytest.mark.parametrize("original", ["dreamer"], indirect=True)
def test_a_network_in_dreamers_loss_that_no_optimiser_trains_is_named(original):
    setup = "agent.my_scale = nn.Parameter(torch.ones(()))"
    with pytest.raises(SystemExit, match="no optimiser trains my_scale"):
        run(edited_copy("dreamer", setup=setup, update="agent.my_scale.square().backward()"), original)


@pytest.mark.parametrize("original", ["c51_bsuite"], indirect=True)
def test_spectral_normalisation_overlooks_no_layer(original):
    text = original.path.read_text().replace("self.convs = nn.S", "self.head = nn.Linear(1, 1); self.convs = nn.S")
    with pytest.raises(SystemExit, match="every layer"):
        run(load(text), original, "--spectral-norm", "-2")


@one_script
def test_a_network_that_an_earlier_run_lacks_is_named_and_nothing_is_lost(original):
    before = contents(shutil.copytree(original.unbroken, "run"))
    for flags in ([], ["--eval-only"]):
        with pytest.raises(SystemExit, match="my_decoder"):
            edited_copy("rad_sac", setup=DECODER).main(["--run-dir", "run", *flags])
    assert contents("run") == before


@pytest.mark.parametrize("original", TAKE_INIT_FROM, indirect=True)
def test_init_from_works_both_ways_between_a_script_and_its_copy(original, capsys):
    copy = edited_copy(original.name, field="my_weight: float = 0.0", setup=DECODER)
    for module, source, run_dir, outcome in ((copy, original.unbroken, "a", "new"), (original.module, "a", "b", "out")):
        with stopped_at(module, 0):
            run(module, original, "--init-from", source, "--run-dir", run_dir, "--seed", 5)
        assert f"--init-from left {outcome}: weights of my_decoder\n" in capsys.readouterr().out
        saved, taken = checkpoint(source)["agent"], checkpoint(run_dir, "checkpoint.previous.pt")["agent"]
        assert sum(weight.equal(saved[name]) for name, weight in taken.items() if name in saved and weight.ndim > 1) > 2
