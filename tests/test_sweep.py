"""solorl-sweep, its Slurm job, and the lists of runs in benchmarks/*.sh."""

import importlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
from runs import ROOT, fake_commands, finish

from solorl_tools import migrate
from solorl_tools.migrations import base
from solorl_tools.scripts import RELEASED, SCRIPTS
from solorl_tools.sweep import SLURM_JOB

BENCHMARKS = ROOT / "benchmarks"
# Stands in for an agent: it fails while a file named broken-NAME exists, and saves on a signal.
AGENT = """
import pathlib, signal, sys, time
run_dir, flags = pathlib.Path(sys.argv[2]), dict(zip(sys.argv[3::2], sys.argv[4::2]))
def stop(number, _):
    time.sleep(0.2)
    (run_dir / "checkpoint.pt").write_text(str(number))
    sys.exit(128 + number)
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, signal.SIG_DFL if "--deaf" in flags else stop)
if pathlib.Path(f"broken-{run_dir.name}").exists():
    sys.exit("error: out of luck")
run_dir.mkdir(exist_ok=True)
with open("started", "a") as file:
    print(run_dir.name, file=file)
while not pathlib.Path(flags.get("--wait-for", ".")).exists():
    time.sleep(0.01)
data = pathlib.Path(flags["--data"]).read_text() if "--data" in flags else ""
(run_dir / "out").write_text(data + flags.get("--say", ""))
"""
STAGES = "a --say 'x y'\nb\n\n# a comment\nc --data @a/out --say z\nd --data=@b/out\ne --data @c/out --say @b"


@pytest.fixture(autouse=True)
def agent():
    Path("agent.py").write_text(AGENT)


def start(runs, *options, script="agent.py"):
    Path("list").write_text(runs, "utf-8-sig", newline="\r\n")
    with Path("list").open() as stdin:
        command = [sys.executable, "-m", "solorl_tools.sweep", script, *options]
        return subprocess.Popen(command, stdin=stdin, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def sweep(runs, *options, **keywords):
    process = start(runs, *options, **keywords)
    output = process.communicate(timeout=60)[0]
    return process.returncode, output


def started():
    return Path("started").read_text().split() if Path("started").exists() else []


def wait_until_started(count):
    deadline = time.monotonic() + 60
    while len(started()) < count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_failure_is_listed_and_holds_up_only_its_dependants_until_the_next_try():
    Path("broken-b").touch()
    options = ["--workers", "5", "--folder", "my runs", "--then", "cp {}/c/out result"]
    status, output = sweep(STAGES, *options)
    assert (status, started()) == (1, ["a", "c"])
    assert "b: not finished, see my runs/b.log\n    error: out of luck\nd: needs b\ne: needs b\n" in output
    assert not Path("result").exists()
    Path("broken-b").unlink()
    assert sweep(STAGES, *options, "--status")[0] == 1
    assert sweep(STAGES, *options)[0] == 0
    assert sorted(started()) == list("abcde")
    assert Path("result").read_text() == "x yz"


def test_an_evaluation_waits_for_its_run_and_is_made_again_when_that_is_extended():
    def evaluated_steps(budget):
        run = f"a --preset debug --encoder-type state --total-timesteps {budget}"
        look = """short --eval-only --run-dir @a --env-kwargs '{"time_limit": 1}'"""
        assert sweep(f"{run}\n{look}", "--", '--env-kwargs={"time_limit": 2}', script="rad_sac.py")[0] == 0
        lines = [json.loads(line) for line in Path("runs/rad_sac/a/evaluations.jsonl").read_text().splitlines()]
        assert {line["env_kwargs"] for line in lines} == {'{"time_limit": 1}'}
        return [line["step"] for line in lines]

    assert evaluated_steps(80) == evaluated_steps(80) == [80]
    assert evaluated_steps(160) == [80, 160]


def test_a_finished_run_goes_back_to_the_script_if_its_flags_change():
    for flags in ([], [], ["--", "--say", "new"]):
        assert sweep("a --say old", *flags)[0] == 0
    assert started() == ["a", "a"]
    assert Path("runs/agent/a/out").read_text() == "new"


def test_a_run_stays_finished_under_another_name_for_python():
    Path("runs/agent/a").mkdir(parents=True)
    Path("runs/agent/a/finished").write_text("/venv/bin/python3 -u agent.py --run-dir runs/agent/a --say x\n")
    assert sweep("a --say x") == (0, "all 1 runs have finished, in runs/agent\n")


def refusal(runs, *options, **keywords):
    """The output of a sweep that must start nothing, and must not list its runs as finished."""
    before = started()
    for more in (["--status"], ["--then", "touch result"]):
        status, output = sweep(runs, *more, *options, **keywords)
        assert status == 1
        assert "do not match their lines" in output
    assert (started(), Path("result").exists()) == (before, False)
    return output


def as_if_trained(name, began, **settings):
    """Leaves the files that a real script does when it starts or resumes."""
    Path(f"runs/agent/{name}/events.out.tfevents.{began}.host").touch()
    Path(f"runs/agent/{name}/args.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("has_finished", [True, False])
@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ("--seed 2 --preset debug", "--seed 2", "--preset"),
        ("--no-double_q --seed=2", "--seed 2", "--double-q"),
        ("""--env-kwargs '{"a": {"b": 1, "c": 2}}'""", """--env-kwargs '{"a": {"b": 1}}'""", "the key a.c of --env"),
        ("""--env-kwargs '{"a": (1, 2), "c": 2}'""", """--env-kwargs '{"a": (1, 2)}'""", "the key c of --env"),
    ],
)
def test_a_run_with_a_flag_that_its_line_has_dropped_is_refused(first, second, cause, has_finished):
    assert sweep(f"a {first}")[0] == 0
    if not has_finished:
        Path("runs/agent/a/finished").unlink()
    assert f"a: runs/agent/a was made with {cause}" in refusal(f"a {second}")
    shutil.rmtree("runs/agent/a")
    assert [sweep(f"a {second}")[0] for _ in range(2)] == [0, 0]
    assert started() == ["a", "a"]


def test_bookkeeping_flags_and_those_that_the_script_refused_may_be_dropped():
    assert sweep("a --device cuda\nb --data @a/out")[0] == 0
    assert sweep("a --data nowhere", "--only", "a")[0] == 1
    assert sweep("a\nb --data @a/out")[0] == 0
    assert started() == list("abaa")


def test_a_run_that_was_extended_past_its_line_is_refused():
    assert sweep("a\nb --total-timesteps 1e2")[0] == 0
    for budget in (100, 200):
        for name in "ab":
            as_if_trained(name, 10, total_timesteps=budget)
        assert sweep("a\nb --total-timesteps 1e2")[0] == (budget == 200)
    output = refusal("a\nb --total-timesteps 1e2")
    assert "a was made with --total-timesteps" in output
    assert "b has a budget of 200 steps" in output
    assert sweep("a\nb", "--", "--total-timesteps", "200")[0] == 0


@pytest.mark.parametrize("extended_alone", [False, True])
def test_runs_that_started_from_one_that_is_then_extended_are_refused(extended_alone):
    later = "\nb --data @a/out\nc --data @b/out\nd"
    assert sweep(f"a --say short{later}")[0] == 0
    if extended_alone:
        assert sweep(f"a --say long{later}", "--only", "a")[0] == 0
    output = refusal(f"a --say long{later}")
    assert re.findall(r"(?m)^(\w): \S+ started from", output) == ["b", "c"]
    for name in "bc":
        shutil.rmtree(f"runs/agent/{name}")
    assert sweep(f"a --say long{later}")[0] == 0
    assert Path("runs/agent/c/out").read_text() == "long"
    shutil.rmtree("runs/agent/a")
    assert "b: runs/agent/b started from runs/agent/a" in refusal(f"a --say long{later}")


@pytest.mark.parametrize(("path", "is_stale"), [("@a/out", True), ("runs/agent/a", True), ("@a/snapshots/5.pt", False)])
def test_a_source_that_was_extended_by_hand_is_noticed(path, is_stale):
    runs = f"a\nb --init-from={path}"
    assert sweep(runs)[0] == 0
    as_if_trained("a", 10)
    as_if_trained("b", 20)
    assert sweep(runs)[0] == 0
    as_if_trained("a", 30)
    assert ("b started from runs/agent/a as it was" in sweep(runs)[1]) == is_stale


@pytest.mark.parametrize("file", ["agent.py", "my_env.py"])
def test_runs_from_before_an_edit_are_refused_until_it_is_accepted(file):
    runs = "a --env-id my_env:Maze-v0"
    Path("my_env.py").touch()
    assert sweep(runs)[0] == 0
    Path("runs/agent/a/script.py").write_text(AGENT)
    for _ in range(2):
        Path(file).write_text(Path(file).read_text() + "# an idea\n")
        assert f"was made before {file} was edited" in refusal(runs)
        assert [sweep(runs, *options)[0] for options in (["--accept-edits"], [])] == [0, 0]
    assert started() == ["a"]


def test_an_edit_while_the_sweep_runs_is_noticed_at_its_end():
    process = start("a --wait-for edited", "--then", "touch result")
    wait_until_started(1)
    Path("agent.py").write_text(f"{AGENT}# an idea")
    Path("edited").touch()
    assert "was made before agent.py was edited" in process.communicate(timeout=60)[0]
    assert (process.returncode, Path("result").exists()) == (1, False)


def test_a_run_that_was_made_by_hand_must_have_the_settings_of_its_line():
    flags = "--preset debug --total-timesteps 1"
    importlib.import_module("pearl").main(f"{flags} --gamma 0.1 --threads 1 --run-dir runs/pearl/a".split())
    assert "was made with --gamma, which" in sweep(f"a {flags}", script="pearl.py")[1]
    assert sweep(f"a {flags} --gamma 0.1", script="pearl.py")[0] == 0


def test_a_folder_of_the_release_goes_on_after_its_migration():
    assert RELEASED == base.RELEASED
    shutil.unpack_archive(ROOT / "tests/old_runs/pearl-2-between.zip", "old")
    migrate.main(["old"])
    flags = shlex.join(json.loads(Path("old/expected.json").read_text())["flags"])
    assert "was made with --preset" in refusal("run", "--folder", "old", script="pearl.py")
    assert sweep(f"run {flags}", "--folder", "old", script="pearl.py")[0] == 0
    assert "resuming at step" in Path("old/run.log").read_text()
    for path in [*Path("old").rglob("*.old"), Path("old/.run.json")]:  # it now looks like one that had finished
        path.unlink()
    assert sweep(f"run {flags}", "--folder", "old", script="pearl.py") == (0, "all 1 runs have finished, in old\n")


def test_only_takes_what_the_chosen_runs_need_and_a_line_may_name_its_script():
    Path("other.py").write_text(AGENT.replace("print(run_dir.name", "print('other'"))
    assert sweep(f"{STAGES}\nf other.py --data @c/out", "--only", "f*")[0] == 0
    assert started() == ["a", "c", "other"]


def test_an_installed_script_is_found_from_any_folder_unless_a_file_there_has_its_name(monkeypatch):
    calls = fake_commands(monkeypatch, squeue="", scontrol="", sbatch="echo 1")
    Path("dreamer.py").touch()
    assert sweep("a\nb pearl.py\nc dreamer.py", "--slurm", script="rad_sac.py")[0] == 0
    scripts = [shlex.split(word)[2] for word in calls()[-1] if " --run-dir " in word]
    assert scripts == [str(ROOT / "rad_sac.py"), str(ROOT / "pearl.py"), "dreamer.py"]


def test_the_sweep_and_the_report_import_neither_torch_nor_a_script():
    status, output = finish("-c", "import sys, solorl_tools.report, solorl_tools.sweep; print(*sys.modules)")
    assert status == 0, output
    assert not {"torch", *SCRIPTS}.intersection(output.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--exp-name try#2 --seed 5",
        "--seed 5 # it's a comment",
        r"""'#' "a #b" \# a\ #b ''#c '' #d""",
        r"""~ ~/data/ ~/"my data" '~/a' \~/a a~ --data=~/a ~no-such-user/a""",
    ],
)
def test_a_line_gives_the_words_that_a_shell_would(flags, monkeypatch):
    monkeypatch.setenv("HOME", "/home/some one")
    Path("echo.py").write_text("import sys; print(sys.argv[3:])")
    assert sweep(f"a echo.py {flags}")[0] == 0
    expected = subprocess.check_output(f"{shlex.quote(sys.executable)} echo.py --run-dir a {flags}", shell=True)
    assert Path("runs/agent/a.log").read_bytes() == expected


@pytest.mark.parametrize("folder", ["$(touch x)", 'it\'s  a "b" `touch x` *'])
def test_then_gets_the_folder_as_it_is_in_any_quotes(folder):
    spellings = ["{}/a", '"{}/a"', "'{}/a'", """"$(printf %s '{}')"/a""", '"$(printf %s {})/a"', '"`printf %s {}`/a"']
    command = rf"""printf '%s\n' "'" \" '\' {" ".join(spellings)} >words"""
    assert sweep("a", "--folder", folder, "--then", command)[0] == 0
    assert Path("words").read_text().splitlines() == ["'", '"', "\\", *[f"{folder}/a"] * len(spellings)]
    assert not Path("x").exists()


def test_a_sweep_runs_on_a_system_without_sigusr1():
    code = "import signal; del signal.SIGUSR1; from solorl_tools.sweep import main; main()"
    subprocess.run([sys.executable, "-c", code, "agent.py"], input=b"a", check=True)
    assert started() == ["a"]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_lets_every_worker_save_and_starts_no_other_run(stop):
    process = start("\n".join(f"{name} --wait-for never" for name in "abcd"), "--workers", "3")
    wait_until_started(3)
    process.send_signal(stop)
    assert process.wait(60) == 128 + stop
    assert sorted(path.parent.name for path in Path().rglob("checkpoint.pt")) == list("abc")
    assert "d: not started" in process.communicate()[0]


@pytest.mark.parametrize(
    ("runs", "options", "cause"),
    [
        ("", [], "no runs"),
        ("a\na", [], "line 2 .* twice"),
        ("a\n--seed 1", [], "start the line with a name"),
        ("a --data @b\nb", [], "@b names no earlier run"),
        ("a --say 'x", [], "quotation"),
        ("a absent.py", [], "no script absent.py"),
        ("a --run-dir b", [], "drop --run-dir"),
        ("a --eval-only", [], "add --run-dir @NAME"),
        ("a\nb --eval-only --run-dir @a\nc --data @b", [], "@b names no earlier run"),
        ("a", ["--only", "b"], "matches no run"),
        ("a", ["--workers", "0"], "at least 1"),
        ("a", ["--sbatch=--time=5"], "add --slurm"),
        ("a", ["--folder", "agent.py"], "File exists"),
    ],
)
def test_a_bad_list_starts_nothing(runs, options, cause):
    status, output = sweep(runs, *options)
    assert status == 1
    assert re.match(f"error: .*{cause}", output.splitlines()[-1])
    assert not Path("runs").exists()


def test_slurm_gets_an_array_for_each_stage_of_what_is_left(monkeypatch):
    calls = fake_commands(monkeypatch, squeue="", scontrol="", sbatch='echo "$(grep -c sbatch calls);cluster"')
    sweep(STAGES, "--only", "b")
    assert sweep(STAGES, "--slurm", "--workers", "3", "--sbatch=--time=5 --gpus=1")[0] == 0
    submitted = [call for call in calls() if call[0] == "sbatch"]
    assert [[word for word in call if word.startswith(("--array", "--dependency"))] for call in submitted] == [
        ["--array=0-1%3"],
        ["--array=0-0%3", "--dependency=afterok:1_0"],
        ["--array=0-0%3", "--dependency=afterok:2_0"],
    ]
    assert all("--gpus=1" in call for call in submitted)
    for call, task in zip([submitted[0], *submitted], "0100", strict=True):
        job = call[call.index(str(SLURM_JOB)) :]
        subprocess.run(job, env=os.environ | dict(SLURM_ARRAY_TASK_ID=task, SLURM_JOB_ID="1"), check=True)
    assert sweep(STAGES, "--slurm") == (0, "all 5 runs have finished, in runs/agent\n")
    assert started() == list("badce")


@pytest.mark.parametrize(
    ("config", "sizes"),
    [
        ("", [1001, 2]),
        ("MaxArraySize            = 1000", [1000, 3]),
        ("MaxArraySize = 40000; SchedulerParameters = defer,max_array_tasks=500", [500, 500, 3]),
    ],
)
def test_a_long_sweep_is_split_into_arrays_that_slurm_takes(monkeypatch, config, sizes):
    calls = fake_commands(monkeypatch, squeue="", scontrol=f"echo '{config}'", sbatch="grep -c ^sbatch calls")
    names = [f"run-{number}" for number in range(1003)]
    assert sweep("\n".join([*names, "last --data @run-1002/out"]), "--slurm")[0] == 0
    *arrays, last = [call for call in calls() if call[0] == "sbatch"]
    assert [call[2] for call in arrays] == [f"--array=0-{size - 1}" for size in sizes]
    assert [Path(word).name for call in arrays for word in call if word.startswith("runs/")] == names
    assert f"--dependency=afterok:{len(sizes)}_{sizes[-1] - 1}" in last


def test_a_sweep_that_is_in_the_queue_is_not_submitted_again(monkeypatch):
    calls = fake_commands(monkeypatch, squeue="echo 7", sbatch="")
    assert "scancel 7" in sweep("a", "--slurm")[1]
    assert [call[0] for call in calls()] == ["squeue"]


@pytest.mark.parametrize(
    ("stop", "flags", "saves", "requeues"),
    [(signal.SIGUSR1, "", True, True), (signal.SIGTERM, "", True, False), (signal.SIGUSR1, "--deaf 1", False, False)],
    ids=["time limit", "pre-emption or scancel", "a limit too short to save in"],
)
def test_a_slurm_job_waits_for_the_save_and_requeues_itself_at_the_time_limit(
    monkeypatch, stop, flags, saves, requeues
):
    calls = fake_commands(monkeypatch, scontrol="")
    command = f"{shlex.quote(sys.executable)} agent.py --run-dir a --wait-for never {flags}"
    slurm = dict(SLURM_ARRAY_JOB_ID="7", SLURM_ARRAY_TASK_ID="0", SLURM_JOB_ID="8")
    job = subprocess.Popen([SLURM_JOB, "a", command], env=os.environ | slurm)
    wait_until_started(1)
    job.send_signal(stop)
    assert job.wait(60) == 128 + stop
    assert [path.name for path in Path("a").iterdir()] == ["checkpoint.pt"] * saves
    assert calls() == [["scontrol", "requeue", "7_0"]] * requeues


@pytest.mark.parametrize("name", [*(name for name in SCRIPTS if "." not in name), "augmentations"])
def test_every_script_has_a_sweep_whose_flags_it_accepts(name, monkeypatch, tmp_path):
    calls = fake_commands(monkeypatch, squeue="", scontrol="", sbatch="echo 1")
    subprocess.run([BENCHMARKS / f"{name}.sh", "--slurm", "--folder", tmp_path / "runs"], check=True)
    commands = [shlex.split(word)[2:] for call in calls() for word in call if " --run-dir " in word]
    assert commands
    for path, *flags in commands:
        script = importlib.import_module(path.removesuffix(".py").replace("/", "."))
        typed = script.parse_flags(flags)
        if not any(str(tmp_path) in flag for flag in flags[2:]) and "eval_only" not in typed:  # which need a run
            script.make_args(**typed)
