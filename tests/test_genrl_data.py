"""What genrl.py takes from solorl_tasks: its built-in task, episodes, encoders and prompts."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from layouts import trajectory
from PIL import Image
from runs import ROOT, assert_same_run, checkpoint, contents, metrics, settings

import genrl
from common import UserError
from common.video import write_video
from genrl_cartpole import ENV_ID, GAINS
from solorl_tasks.cameras import Actions, Episode
from solorl_tasks.clips import Clips
from solorl_tasks.encoders import Encoder, load_encoder, resized
from solorl_tasks.episodes import Rows, episode_bytes, write_episode
from solorl_tasks.prompts import TASKS, as_frame, embed_prompt, read_clip, reference_returns
from solorl_tasks.shapes import MORPH_GOALS, Morph
from solorl_tasks.small_cameras import ControlCamera
from solorl_tools.foreign_episodes import Source
from solorl_tools.migrate import main as migrate

CPU = torch.device("cpu")
BRIEF = "--pretrain-updates 2 --total-timesteps 4"


def run(flags="", run_dir="run"):
    genrl.main(f"--preset debug --device cpu --run-dir {run_dir} {flags}".split())


def store(name, length, about=None, **others):
    """Writes an episode that has no rewards."""
    row, frames = torch.arange(length), torch.randint(256, (length, 3, 16, 16), dtype=torch.uint8)
    rows = Rows(dict(image=frames), torch.rand(length, 2) * (row > 0)[:, None], 0.0 * row, row == 0, row < 0)
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(episode_bytes(rows, about or {}, **others))
    return frames, rows.action


def load(flags=""):
    return Clips(settings(genrl, f"--preset debug --data-dir data {flags}"), None, CPU)


@pytest.fixture(autouse=True)
def no_prompt_videos(monkeypatch):
    """Starting ffmpeg would take most of these runs' time."""
    monkeypatch.setattr(genrl, "write_video", lambda *_, **__: None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run(run_dir=(folder := tmp_path_factory.mktemp("source")))
    return folder


def mean_return(env_id, policy, episodes):
    env, total = genrl.make_env(genrl.make_args(env_id=env_id, image_size=4, render_size=4)), 0
    for seed in range(episodes):
        episode = Episode(env, seed)
        while not episode.done:
            episode.step(policy(env))
        total += sum(episode.rewards)
    return total / episodes


def random_policy(env):
    return Actions.of(env).random(1)[0]


def morph_expert(env):
    morph = env.unwrapped
    distances = np.array([morph.offset(morph.goal[0]), morph.goal[1] - morph.state[1]])
    return torch.tensor(distances / morph.SPEED).clamp(-1, 1).float()


def test_the_anchors_of_the_normalised_score_are_the_measured_returns(monkeypatch):
    monkeypatch.setattr(Morph, "render", lambda _: np.zeros((4, 4, 3), np.uint8))
    _, random, expert = TASKS[env_id := "morph/blue-circle-v0"]
    assert mean_return(env_id, random_policy, 300) == pytest.approx(random, abs=0.8)
    assert mean_return(env_id, morph_expert, 100) == pytest.approx(expert, abs=0.5)
    assert reference_returns(genrl.make_args(env_id=env_id, max_episode_steps=9)) is None


def test_cartpoles_anchors_are_measured_and_doing_nothing_falls_well_short(monkeypatch):
    def controller(env):
        return torch.tensor([GAINS @ env.get_wrapper_attr("physics").get_state()]).clamp(-1, 1).float()

    monkeypatch.setattr(ControlCamera, "render", lambda *_: np.zeros((4, 4, 3), np.uint8))
    _, random, expert = TASKS[ENV_ID]
    assert mean_return(ENV_ID, random_policy, 10) == pytest.approx(random, abs=15)
    assert mean_return(ENV_ID, controller, 2) == expert
    assert mean_return(ENV_ID, lambda _: torch.zeros(1), 5) == pytest.approx(350, abs=60)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--prompt=", "empty"),
        ("--prompt up", "reads no text"),
        ("--prompt-file absent.mp4", "no file absent.mp4"),
        *[(f"--prompt-file junk.{suffix}", f"cannot read junk.{suffix}") for suffix in ("mp4", "npy", "json")],
        ("--prompt-file junk.txt", "is text"),
        ("--prompt-file deep.png", "more than 8 bits"),
        ("--prompt-file zero.npy", "not zero"),
        ("--prompt-file other.npy", "different encoders"),
        ("--encoder some/model", r"pip install .*\[genrl\]"),
        ("--batch-length 12", "multiple of 8"),
        ("--collect-length 6", "--collect-length"),
        ("--collect-episodes 1e12", "--collect-episodes"),
        ("--data-dir data --batch-length 16", "no episode in data has 16 rows"),
        ("--data-dir data --env-id CartPole-v1", "fix --env-id"),
        ("--data-dir data --task-reward", "every reward in data is zero"),
        ("--data-dir slow --task-reward --env-id morph/blue-circle-v0", "has the rewards of morph/red-triangle-v0"),
        ("--data-dir slow --init-from {source}", "slow has --action-repeat 3, but this run has 1"),
        ("--data-dir data --prompt up", "model behind the data's clip_video is unknown"),
        ("--data-dir data --prompt-file other.npy", "widths 48 and 5"),
        ("--data-dir {source} --encoder stored --prompt-file other.npy", "has no clip_video"),
        ("--data-dir {source} --cache-dir junk.mp4", "--cache-dir"),
    ],
)
def test_bad_input_is_named_before_a_run_exists(flags, cause, source, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for number in range(2):
        store(f"data/{number}.npz", 9, clip_video=np.ones((9, 5)))
    write_episode(Path("slow/0.npz"), trajectory(9), dict(env_id="morph/red-triangle-v0", action_repeat=3, obs_keys=""))
    for suffix in ("mp4", "npy", "json", "txt"):
        Path(f"junk.{suffix}").write_text("a red triangle\n" * 500)
    Image.fromarray(np.uint16([[0, 999]])).save("deep.png")
    np.save("zero.npy", np.zeros(48))
    np.save("other.npy", np.ones(48))
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        run(flags.format(source=source))
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--total-timesteps 10", "learns no behaviour"),
        ("--data-dir {source} --action-repeat 3", "data has --action-repeat 1, but the evaluation has 3"),
    ],
)
def test_a_run_that_would_learn_the_wrong_thing_says_so(flags, note, source, capsys):
    run(f"{flags.format(source=source)} --stop-after data")
    assert note in capsys.readouterr().out


def test_a_reward_head_of_another_task_is_refused(source):
    with pytest.raises((UserError, SystemExit), match="rewards of morph/red-triangle-v0"):
        run(f"--task-reward --init-from {source} --env-id morph/blue-circle-v0 --stop-after data")


def test_actions_are_clipped_as_the_environment_clips_them():
    rows = trajectory(9)
    write_episode(Path("data/0.npz"), rows._replace(action=3 * rows.action), {})
    assert load("--env-id morph/red-circle-v0").replay.columns["action"].equal((3 * rows.action).clamp(max=1))
    with pytest.raises(UserError, match="--clip-actions"):
        load()


def test_windows_stay_inside_an_episode():
    episodes = [store(f"data/{number}.npz", length) for number, length in enumerate([9, 3, 8])]
    batch = load().sample(40)
    windows = [(obs[k : k + 8], action[k : k + 8]) for obs, action in episodes for k in range(len(obs) - 7)]
    found = {
        next(index for index, (obs, action) in enumerate(windows) if obs.equal(frames) and action.equal(actions))
        for frames, actions in zip(batch.frames.unbind(1), batch.actions.unbind(1), strict=True)
    }
    assert found == {0, 1, 2}


def test_a_chunk_pools_its_embedded_frames():
    frames, _ = store("data/0.npz", 16)
    store("data/1.npz", 2)
    data = load("--batch-length 16 --embed-every 3")
    data.expect_embeddings(Encoder.space)
    for file in data.files_to_embed():
        data.embed(file, Encoder)
    single = Encoder().embed_frames(torch.stack([resized(frame, 4) for frame in frames]))
    expected = F.normalize(torch.stack([single[[0, 3, 6]].mean(0), single[[9, 12, 15]].mean(0)]))
    torch.testing.assert_close(data.sample(1).embeddings[:, 0], expected, atol=1e-3, rtol=0)


def test_stored_embeddings_describe_the_chunk_that_ends_at_their_row_and_need_no_environment(capsys):
    stored = F.normalize(torch.randn(16, 5)) * (torch.arange(16) > 7)[:, None]
    store("data/0.npz", 16, clip_video=stored)
    store("data/1.npz", 2, clip_video=stored[:2])
    data = load("--batch-length 16")
    data.expect_embeddings(data.stored_space())
    torch.testing.assert_close(data.sample(1).embeddings[:, 0], stored[[7, 15]], atol=1e-3, rtol=0)
    run("--data-dir data --pretrain-updates 2 --stop-after pretrain", "model")
    with pytest.raises(SystemExit, match="--init-from this one"):
        genrl.main(["--run-dir", "model"])
    np.save("prompt.npy", stored[-1:])
    run("--init-from model --prompt-file prompt.npy --total-timesteps 2")
    assert "not evaluated" in capsys.readouterr().out
    assert genrl.load_policy("run")(np.zeros((40, 30))).shape == (2,)
    run("--eval-only --env-id morph/red-circle-v0")
    assert "normalized" in capsys.readouterr().out
    with pytest.raises(SystemExit, match=r"CartPole-v1 has .*fix --env-id"):
        run("--eval-only --env-id CartPole-v1")
    for flags in ("--data-dir data", "--init-from run", "--eval-only --run-dir run"):
        assert settings(genrl, f"{flags} --env-id dm_control/reacher-easy-v0").action_repeat == 2


def test_moved_data_resumes_and_changed_data_is_refused(source):
    shutil.copytree(source / "episodes", "data")
    run(f"--data-dir data {BRIEF}")
    Path("data").rename("moved")
    genrl.main(["--run-dir", "run", "--data-dir", "moved", "--total-timesteps", "6"])
    assert checkpoint("run")["step"] == 6
    Path(shutil.copytree("moved", "other"), "train/000000.npz").unlink()
    with pytest.raises(SystemExit, match="other have changed"):
        genrl.main(["--run-dir", "run", "--data-dir", "other", "--total-timesteps", "8"])
    assert checkpoint("run")["args"]["data_dir"] == "moved"


def test_data_cannot_name_a_module_to_import():
    store("data/0.npz", 9, dict(env_id="some_module:Env-v0"))
    assert settings(genrl, "--data-dir data").env_id == "none"


def test_a_stored_run_on_another_tools_layout_is_migrated_with_its_data():
    for folder in ("ours", "theirs"):
        shutil.unpack_archive(ROOT / "tests/old_runs/genrl-1-pretraining.zip", folder)
    for path in Path("theirs/run/episodes").rename("data").rglob("*.npz"):
        old = dict(np.load(path))
        np.savez(path, image=old["observation"].transpose(0, 2, 3, 1), action=old["action"], reward=old["reward"])
    (path := Path("theirs/run/args.json")).write_text(json.dumps(json.loads(path.read_text()) | dict(data_dir="data")))
    checksum = Source(Path("data"), True, (), 0).checksum
    torch.save(checkpoint("theirs/run") | dict(data_checksum=checksum), "theirs/run/checkpoint.pt")
    migrate(["ours", "theirs"])
    for folder in ("ours", "theirs"):
        run(run_dir=f"{folder}/run")
    assert_same_run("theirs/run", "ours/run")


def test_embedding_again_mends_only_what_is_missing(source, monkeypatch):
    sizes, original = [], Encoder.embed_frames
    monkeypatch.setattr(Encoder, "embed_frames", lambda self, x: sizes.append(len(x)) or original(self, x))
    whole = contents(shutil.copytree(source / "episodes/train", "data"))
    damaged, missing = sorted(Path("data/embeddings").iterdir())[:2]
    damaged.write_bytes(damaged.read_bytes()[:-9])
    missing.unlink()
    run("--data-dir data")
    assert sizes == [1, 6, 6]  # the first is the prompt
    assert contents("data") == whole
    assert_same_run("run", source)


def test_a_model_in_a_folder_is_known_by_its_weights_and_the_size_that_it_sees():
    import transformers

    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=32)
    # Its files lack the pooler, which is then drawn anew at each load.
    transformers.ViTModel(transformers.ViTConfig(**sizes), add_pooling_layer=False).save_pretrained("model")
    transformers.ViTImageProcessorPil().save_pretrained("model")
    run(f"--encoder model --encoder-size 48 {BRIEF}", "first")
    run(f"--init-from first --encoder {shutil.copytree('model', 'moved')} --total-timesteps 2")
    assert metrics("run")[-1]["step"] == 2
    with pytest.raises(SystemExit, match=r"different encoders \(widths 8 and 8\)"):
        run("--init-from first --encoder-size 32", "other")


@pytest.mark.slow
def test_siglip_matches_each_built_in_goal_to_its_words():
    encoder = load_encoder(args := genrl.make_args(), CPU)
    frames = [as_frame(Morph(*goal).render(), args.image_size) for goal in MORPH_GOALS.values()]
    pictures = encoder.embed_frames(torch.stack([resized(frame, encoder.size) for frame in frames]))
    words = [embed_prompt(genrl.make_args(env_id=env_id), lambda: encoder).embedding for env_id in MORPH_GOALS]
    assert (torch.stack(words) @ pictures.T).argmax(1).tolist() == list(range(6))


def test_videos_pictures_and_a_runs_own_embedding_give_the_same_prompt(source):
    red, blue = (Morph(colour, "triangle").render() for colour in ("red", "blue"))
    Image.fromarray(red).save("goal.png")
    write_video(Path("goal.mp4"), [red] * 8 + [blue] * 8, fps=10)
    for path in ("goal.png", "goal.mp4", source / "prompt.json"):
        prompt = embed_prompt(settings(genrl, f"--prompt-file {path}"), Encoder)
        assert prompt.space == Encoder.space
        assert prompt.embedding @ checkpoint(source)["agent"]["connector.prompt"] > 0.995


def test_a_transparent_background_is_white():
    Image.new("RGBA", (4, 4)).save("clear.png")
    assert read_clip(Path("clear.png"), 4).min() == 255


def test_a_long_clip_is_read_at_a_stride():
    first, *others = (Image.new("L", (4, 4), level) for level in range(256))
    first.save("ramp.gif", save_all=True, append_images=others)
    assert read_clip(Path("ramp.gif"), 4)[:, 0, 0, 0].tolist() == list(range(0, 16, 2))


def test_collected_episodes_range_from_nearly_still_to_full_strength():
    run("--collect-episodes 30 --stop-after data")
    strengths = [abs(np.load(path)["action"]).max() for path in Path("run/episodes/train").glob("*.npz")]
    assert min(strengths) < 0.2 and max(strengths) > 0.8
