"""What a researcher adds to a copy of c51_bsuite.py, in a stack of one agent and in one of several."""

import weakref
from pathlib import Path

import pytest
import torch
from bsuite import sweep
from edits import edited_copy, insert, load
from runs import ROOT, assert_same_run, c51, checkpoint, stopped_at

import c51_bsuite

STACK = "memory_len/0-2"  # whose agents leave at steps 40, 60 and 80
HEAD = """
    agent.my_head = Dense(xavier(agent.rngs, 1, [3] * len(ids), 2), (3,), (2,), args)
    agent.my_total, agent.my_count = nn.Buffer(torch.zeros(len(ids))), 0
    agent.my_optimizer = torch.optim.RMSprop(agent.my_head.parameters(), 0.01, momentum=0.5)
    agent.my_schedule = torch.optim.lr_scheduler.StepLR(agent.my_optimizer, 1, 0.9)
    agent.my_mean = partial(torch.mean, dim=1)
"""
HEAD_STEP = """
    agent.my_count += 1
    agent.my_total += agent.my_mean(agent.draw(4)) * agent.my_count
    agent.my_optimizer.zero_grad()
    (agent.my_head(agent.draw(4, 3)) - agent.my_total[:, None, None]).square().sum().backward()
    agent.my_optimizer.step()
    agent.my_schedule.step()
"""


@pytest.fixture(autouse=True)
def short_ids(monkeypatch):
    monkeypatch.setattr(sweep, "EPISODES", dict.fromkeys(sweep.SWEEP, 20))


def run(script, env_id, run_dir, flags=""):
    script.main(f"--preset debug --learning-starts 10 --env-id {env_id} --run-dir {run_dir} {flags}".split())


def replaced(old, new):
    text = (ROOT / "c51_bsuite.py").read_text()
    assert text.count(old) == 1
    return load(text.replace(old, new))


def with_linear(width):
    """A copy whose network has an nn.Linear among its hidden layers."""
    line = "self.layers: Any = nn.ModuleList(layers)"
    return replaced(line, f"layers.insert(1, nn.Linear({width}, {width})); {line}")


@pytest.mark.parametrize("width", [16, 3])  # 3 rows look like one for each agent
def test_a_torch_layer_is_refused_in_a_stack_of_several(width):
    with pytest.raises(SystemExit, match=r"3 agents of memory_len would share online\.layers\.1\.weight: .*Dense"):
        run(with_linear(width), f"bandit/0,{STACK}", "run", f"--hidden {width}")
    assert not Path("run").exists()


def test_a_torch_layer_is_trained_and_resumed_with_one_agent(capsys):
    copy, flags = with_linear(16), "--dropout 0.1 --spectral-norm -2 --log-every 20 --ensemble-size 2"
    run(copy, "catch/0", "unbroken", flags)
    assert "members share layers.1.weight" in capsys.readouterr().out
    with stopped_at(copy, 50):
        run(copy, "catch/0", "run", flags)
    halfway = checkpoint("run")["agent"]
    run(copy, "catch/0", "run", flags)
    assert_same_run("run", "unbroken")
    for name in ("online.layers.1.weight", "target.layers.1.weight"):
        assert not halfway[name].equal(checkpoint("run")["agent"][name])


def test_additions_with_a_row_for_each_agent_learn_as_they_would_alone_and_resume_exactly():
    copy = edited_copy("c51_bsuite", setup=HEAD, update=HEAD_STEP)
    run(copy, STACK, "unbroken", "--eval-every 25")
    for step in (30, 50, 70, 80):
        with stopped_at(copy, step):
            run(copy, STACK, "run", "--eval-every 25")
    run(copy, STACK, "run")
    assert_same_run("run", "unbroken")
    for place in range(3):
        run(copy, f"memory_len/{place}", place)
        for name in ("my_head.weight", "my_head.bias", "my_total"):
            alone = checkpoint(str(place))["agent"][name][0]
            torch.testing.assert_close(checkpoint("run")["agent"][name][place], alone)
            assert alone.all()


@pytest.mark.parametrize(
    ("edit", "fix"),
    [
        (dict(setup="agent.mine = nn.Parameter(torch.zeros(()))"), "a row for each agent"),
        (dict(setup="agent.mine = [nn.Linear(1, 1)]"), "nn.ModuleList"),
        (dict(setup="agent.mine = np.zeros(len(ids))"), "nn.Buffer"),
        (dict(setup="agent.mine = lambda: agent.unit"), "a method"),
        (dict(setup="agent.mine = partial(torch.add, agent.unit.detach())"), "a method"),
        (dict(update="agent.mine = torch.zeros(3)"), "nn.Buffer"),
    ],
)
def test_what_a_stack_cannot_split_is_refused_with_its_fix(edit, fix):
    with pytest.raises(SystemExit, match=f"would share mine.*{fix}"):
        run(edited_copy("c51_bsuite", **edit), STACK, "run")


def test_the_scripts_own_optimiser_is_refused_in_a_local_variable():
    with pytest.raises(SystemExit, match=r"QuickAdam.*attributes of the agent"):
        run(edited_copy("c51_bsuite", update="QuickAdam(agent.online.parameters(), 0.1, 0.1).step()"), STACK, "run")


def test_an_agents_own_draws_in_an_evaluation_do_not_change_training():
    copy = load(insert((ROOT / "c51_bsuite.py").read_text(), "Agent.act", "self.draw(1), torch.rand(1)", at_end=False))
    for every in (0, 30):
        run(copy, "catch/0", every, f"--eval-every {every}")
    torch.testing.assert_close(checkpoint("0")["agent"], checkpoint("30")["agent"], rtol=0, atol=0)


def test_one_replay_exists_at_a_time_through_a_sweep_and_its_resumption(monkeypatch):
    made, counts = weakref.WeakSet(), []

    class Counted(c51_bsuite.StackReplay):
        def __init__(self, *args, **options):
            made.add(self)
            counts.append(len(made))
            super().__init__(*args, **options)

    with stopped_at(c51_bsuite, 15):
        run(c51_bsuite, f"bandit/0,{STACK}", "run")
    monkeypatch.setattr(c51_bsuite, "StackReplay", Counted)
    run(c51_bsuite, f"bandit/0,{STACK}", "run")
    assert set(counts) == {1}


def test_a_stack_saves_and_loads_without_a_learner():
    args = c51(f"--preset debug --learning-starts 5 --env-id {STACK}")
    first, second = (c51_bsuite.Learner(args, torch.device("cpu")).stack for _ in range(2))
    for _ in range(20):
        c51_bsuite.collect(first)
        c51_bsuite.learn(first)
    first.keep(first.agents[1:])
    second.load_state_dict(first.state_dict(Path("replay")), first.whole.state_dict())
    assert (second.updates, second.agents.tolist()) == (8, [1, 2])
    torch.testing.assert_close(second.whole.state_dict(), first.whole.state_dict(), rtol=0, atol=0)
    assert second.live.draw(2).equal(first.live.draw(2))
