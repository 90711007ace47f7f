"""genrl.py as a user drives it: data, embeddings, prompts, and starting from another run."""

import json
import os
import random
import shutil
import signal
import sys
from functools import partial
from pathlib import Path
from typing import get_args, get_type_hints

import numpy as np
import probes  # noqa: F401 (registers its environments)
import pytest
import torch
import torch.nn.functional as F
import transformers
from edits import load as load_copy
from layouts import LAYOUTS, save, trajectory
from moviepy import VideoFileClip
from PIL import Image
from runs import ROOT, assert_same_run, checkpoint, contents, metrics, settings, stopped_at

import genrl
from common.episodes import write_episode
from common.video import write_video

CPU = torch.device("cpu")
BRIEF = "--pretrain-updates 2 --total-timesteps 4"


def run(flags="", run_dir="run"):
    genrl.main(f"--preset debug --device cpu --run-dir {run_dir} {flags}".split())


def load(flags="", folder="data"):
    return genrl.load_data(Path(folder), None, settings(genrl, f"--preset debug --data-dir {folder} {flags}"), CPU)


def picture(colour="red", shape="triangle"):
    return genrl.Morph(colour, shape).render()


def changed_parts(run_dir, other):
    weights, others = checkpoint(run_dir)["agent"], checkpoint(other)["agent"]
    return {name.split(".")[0] for name in weights if not weights[name].equal(others[name])}


@pytest.fixture(autouse=True)
def no_prompt_videos(request, monkeypatch):
    """Starting ffmpeg would take most of these runs' time."""
    if "videos" not in request.node.name:
        monkeypatch.setattr(genrl, "write_video", lambda *_: None)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run(run_dir=(folder := tmp_path_factory.mktemp("source")))
    return folder


@pytest.fixture(scope="module")
def tiny_model(tmp_path_factory):
    """An image-only model in a folder. Its files lack the pooler, which is then drawn anew at each load."""
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=32)
    folder = tmp_path_factory.mktemp("tiny_model")
    transformers.ViTModel(transformers.ViTConfig(**sizes), add_pooling_layer=False).save_pretrained(folder)
    transformers.ViTImageProcessorPil().save_pretrained(folder)
    return folder


@pytest.fixture
def embedded_frames(monkeypatch):
    """The size of each batch that the thumbnail encoder is given."""
    sizes, original = [], genrl.Encoder.embed_frames
    monkeypatch.setattr(genrl.Encoder, "embed_frames", lambda self, x: sizes.append(len(x)) or original(self, x))
    return sizes


# ---- Bad input ----


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--prompt up --task-reward", "only one"),
        ("--prompt=", "empty"),
        ("--prompt up", "reads no text"),
        ("--prompt-file absent.mp4", "no file absent.mp4"),
        *[(f"--prompt-file junk.{suffix}", f"cannot read junk.{suffix}") for suffix in ("mp4", "npy", "json")],
        ("--prompt-file archive.npy", "cannot read archive.npy"),
        ("--prompt-file zero.npy", "not zero"),
        ("--prompt-file other.npy", "different encoders"),
        ("--encoder ./empty", "cannot embed .*empty"),
        ("--encoder none", "no connector"),
        ("--task-reward --starts mix", "no connector"),
        ("--encoder stored", "--data-dir"),
        ("--env-id none", "--data-dir"),
        ("--env-id morph/pink-circle-v0", "Did you mean.*-circle"),
        ("--env-id Dot-v0", "no prompt of its own"),
        ("--env-id Cue-v0", "draws no frames: GenRL needs a camera"),
        ("--expert-return 1", "larger --expert-return"),
        ("--batch-length 12", "multiple of 8"),
        ("--collect-length 6", "--collect-length"),
        ("--collect-episodes 1e12", "--collect-episodes"),
        ("--embed-every 9", "--embed-every"),
        ("--imagination-horizon 8", "--imagination-horizon must be at least 9"),
        ("--conv-depth 2", "--image-size 64"),
        ("--gamma 1.5", "--gamma"),
        ("--pretrain-updates 0", "--init-from"),
        ("--init-from absent", "no checkpoint at absent"),
        ("--init-from foreign", "foreign is from another script"),
        ("--init-from {source} --reset wings", "wings"),
        ("--init-from {source} --freeze actor,critic", "no behaviour"),
        ("--init-from {source} --freeze world_model,connector,aligner --pretrain-updates 2", "nothing to pretrain"),
        ("--init-from {source} --hidden-dim 8", "does not fit"),
        ("--init-from {source} --starts mix --data-dir data", "drop --data-dir"),
        ("--init-from {source} --encoder {tiny_model}", "different encoders"),
        ("--data-dir absent", "absent is not a folder"),
        ("--data-dir empty", "no .npz"),
        ("--data-dir states", "no frames"),
        ("--data-dir data --batch-length 16", "no episode in data has 16 rows"),
        ("--data-dir data --env-id Dot-v0", "fix --env-id"),
        ("--data-dir data --prompt up", "model behind the data's clip_video is unknown"),
        ("--data-dir data --prompt-file other.npy", "widths 48 and 2"),
        ("--data-dir {source} --encoder stored --prompt-file other.npy", "has no clip_video"),
        ("--data-dir {source} --cache-dir junk.mp4", "--cache-dir"),
    ],
)
def test_bad_input_is_named_before_a_run_exists(flags, cause, source, tiny_model):
    LAYOUTS["GenRL"][0](Path("data"), [trajectory(9), trajectory(9)])
    write_episode(Path("states/0.npz"), trajectory(9, pixels=False), {})
    Path("empty").mkdir()
    Path("foreign").mkdir()
    Path("foreign/args.json").write_text(json.dumps(dict(preset="fast", env_id="Dot-v0", seed=1, total_timesteps=9)))
    for suffix in ("mp4", "npy", "json"):
        Path(f"junk.{suffix}").write_text("junk")
    shutil.copy("states/0.npz", "archive.npy")
    np.save("zero.npy", np.zeros(48))
    np.save("other.npy", np.ones(48))
    with pytest.raises(SystemExit, match=f"^error: .*{cause}") as error:
        run(flags.format(source=source, tiny_model=tiny_model))
    assert len(str(error.value).splitlines()) == 1
    assert not Path("run").exists()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(SystemExit, match=r"pip install .*\[genrl\]"):
        genrl.main([])
    assert not list(Path().iterdir())


def test_an_evaluation_with_other_actions_is_refused(source):
    with pytest.raises(SystemExit, match=r"CartPole-v1 has .*fix --env-id"):
        genrl.main(["--run-dir", str(source), "--eval-only", "--env-id", "CartPole-v1"])


def test_a_flag_with_nothing_to_do_is_pointed_out(capsys):
    settings(genrl, "--warmup-steps 2 --score cosine")
    assert capsys.readouterr().out == "note: --warmup-steps has no effect with these settings\n"


@pytest.mark.parametrize(
    ("flags", "note"),
    [
        ("--total-timesteps 10", "learns no behaviour"),
        ("--task-reward --data-dir data", "every reward in the data is zero"),
        ("--task-reward --data-dir {source} --env-id morph/blue-circle-v0", "data is from morph/red-triangle-v0"),
        ("--task-reward --init-from {source} --env-id morph/blue-circle-v0", "rewards of morph/red-triangle-v0"),
        ("--data-dir {source} --action-repeat 3", "data has --action-repeat 1, but the evaluation has 3"),
    ],
)
def test_a_run_that_would_learn_the_wrong_thing_says_so(flags, note, source, capsys):
    write_episode(Path("data/0.npz"), trajectory(9)._replace(reward=torch.zeros(9)), {})
    run(f"{flags.format(source=source)} --stop-after data")
    assert note in capsys.readouterr().out


# ---- Data ----


@pytest.mark.parametrize("layout", [name for name, (_, kinds) in LAYOUTS.items() if True in kinds])
def test_windows_of_every_layout_stay_inside_an_episode(layout):
    episodes = [trajectory(9), trajectory(3), trajectory(8)]
    LAYOUTS[layout][0](Path("data"), episodes)
    batch = load("--encoder thumbnail").sample(40)
    windows = [(rows.obs[k : k + 8], rows.action[k : k + 8]) for rows in episodes for k in range(len(rows.obs) - 7)]
    found = {
        next(index for index, (obs, action) in enumerate(windows) if obs.equal(frames) and action.equal(actions))
        for frames, actions in zip(batch.frames.unbind(1), batch.actions.unbind(1), strict=True)
    }
    assert found == {0, 1, 2}


def test_stored_embeddings_need_no_model_and_describe_the_chunk_that_ends_at_their_row(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    rows, stored = trajectory(16), F.normalize(torch.randn(16, 5)) * (torch.arange(16) > 7)[:, None]
    arrays = dict(observation=rows.obs, action=rows.action, reward=rows.reward, clip_video=stored)
    save(Path("data/0.npz"), **arrays)
    save(Path("data/1.npz"), **{key: array[:2] for key, array in arrays.items()})
    data = load("--batch-length 16")
    data.prepare_embeddings(data.stored_space())
    torch.testing.assert_close(data.sample(1).embeddings[:, 0], stored[[7, 15]], atol=1e-3, rtol=0)
    np.save("prompt.npy", stored[-1:])
    run(f"--data-dir data --prompt-file prompt.npy {BRIEF}")
    assert "not evaluated" in capsys.readouterr().out
    assert {"losses/connector", "losses/imagined_reward"} <= {tag for line in metrics("run") for tag in line}
    genrl.main(["--run-dir", "run", "--eval-only", "--env-id", "morph/red-circle-v0"])
    assert "normalized" in capsys.readouterr().out


@pytest.mark.skipif("GENRL_EPISODES" not in os.environ, reason="needs a folder of GenRL's own episodes")
def test_a_real_genrl_episode_trains_from_its_stored_embeddings():
    folder = Path(os.environ["GENRL_EPISODES"])
    np.save("prompt.npy", np.load(next(folder.glob("*.npz")))["clip_video"][-1])
    run(f"--data-dir {folder} --prompt-file prompt.npy {BRIEF}")
    assert checkpoint("run")["agent"]["prompt"].shape == (512,)


def test_moved_data_resumes_and_changed_data_is_refused(source):
    shutil.copytree(source / "episodes", "data")
    run(f"--data-dir data {BRIEF}")
    Path("data").rename("moved")
    genrl.main(["--run-dir", "run", "--data-dir", "moved", "--total-timesteps", "6"])
    assert checkpoint("run")["step"] == 6
    Path(shutil.copytree("moved", "other"), "train/000000.npz").unlink()
    with pytest.raises(SystemExit, match="other have changed"):
        genrl.main(["--run-dir", "run", "--data-dir", "other", "--total-timesteps", "8"])
    assert genrl.stored_settings("run")["data_dir"] == "moved"


@pytest.mark.parametrize("flags", ["--env-id CartPole-v1", "--env-id dm_control/cartpole-balance-v0"])
def test_other_environments_are_collected_and_evaluated(flags):
    Image.fromarray(picture()).save("goal.png")
    run(f"{flags} --prompt-file goal.png --collect-length 7 {BRIEF}")
    assert metrics("run")[-1]["eval/episodic_return"] > 1
    assert settings(genrl, "--data-dir run/episodes").env_id == flags.split()[1]


def test_foreign_data_has_the_same_action_repeat_whenever_its_environment_is_named():
    LAYOUTS["GenRL"][0](Path("data"), [trajectory(9)])
    run("--data-dir data --stop-after data")
    for flags in ("--data-dir data", "--init-from run", "--eval-only --run-dir run"):
        assert settings(genrl, f"{flags} --env-id dm_control/reacher-easy-v0").action_repeat == 2


def test_data_cannot_name_a_module_to_import():
    write_episode(Path("data/0.npz"), trajectory(9), dict(env_id="some_module:Env-v0"))
    assert settings(genrl, "--data-dir data").env_id == "none"


# ---- Embeddings ----


def test_a_chunk_pools_its_embedded_frames():
    write_episode(Path("data/0.npz"), rows := trajectory(16), {})
    write_episode(Path("data/1.npz"), trajectory(2), {})
    data, encoder = load("--batch-length 16 --embed-every 3"), genrl.Encoder()
    data.prepare_embeddings(encoder.space)
    data.embed(encoder, lambda: None)
    single = encoder.embed_frames(genrl.resized(rows.obs, 4))
    expected = F.normalize(torch.stack([single[[0, 3, 6]].mean(0), single[[9, 12, 15]].mean(0)]))
    torch.testing.assert_close(data.sample(1).embeddings[:, 0], expected, atol=1e-3, rtol=0)


def test_embedding_again_changes_nothing_and_mends_only_what_is_missing(source, embedded_frames, capsys):
    shutil.copytree(source / "episodes/train", "data", ignore=shutil.ignore_patterns("embeddings"))
    episodes = contents("data")
    run("--data-dir data --stop-after embed", "first")
    assert "embedded 4 of 4" in capsys.readouterr().out
    whole = contents("data")
    assert episodes.items() < whole.items()
    damaged, missing = sorted(Path("data/embeddings").iterdir())[:2]
    damaged.write_bytes(damaged.read_bytes()[:-9])
    missing.unlink()
    for run_dir, batches in (("mended", [1, 6, 6]), ("cached", [1])):  # the first is the prompt
        embedded_frames.clear()
        run("--data-dir data", run_dir)
        assert embedded_frames == batches
        assert contents("data") == whole
        assert_same_run(run_dir, source)


def test_two_runs_may_embed_the_same_file_at_once(monkeypatch):
    write_episode(Path("data/0.npz"), trajectory(9), {})
    embed = partial(genrl.embed_file, load().dataset.first, "observation", genrl.Encoder(), 1, Path("cache"), list)
    others = []

    def other_run_overtakes(_):
        monkeypatch.setattr(os, "fsync", lambda _: None)
        others.append(embed())

    monkeypatch.setattr(os, "fsync", other_run_overtakes)
    assert embed().equal(others[0])
    assert len(list(Path("cache").iterdir())) == 1


def test_a_model_in_a_folder_serves_a_picture_and_is_known_by_its_weights(tiny_model):
    run(f"--encoder {tiny_model} --encoder-size 48 {BRIEF}", "first")
    run(f"--init-from first --encoder {shutil.copytree(tiny_model, 'moved')} --total-timesteps 2")
    assert changed_parts("run", "first") == {"actor", "critic"}
    with pytest.raises(SystemExit, match=r"different encoders \(widths 8 and 8\)"):
        run("--init-from first --encoder-size 32", "other")


def test_siglip_matches_each_built_in_goal_to_its_words(capsys):
    args = genrl.make_args()
    encoder = genrl.load_encoder(args, CPU)
    frames = torch.stack([genrl.as_frame(picture(*goal), args.image_size) for goal in genrl.MORPH_GOALS.values()])
    pictures = encoder.embed_frames(genrl.resized(frames, encoder.size))
    words = [genrl.embed_prompt(genrl.make_args(env_id=env_id), lambda: encoder)[1] for env_id in genrl.MORPH_GOALS]
    assert (torch.stack(words) @ pictures.T).argmax(1).tolist() == list(range(6))
    assert "note" not in capsys.readouterr().out
    typed = genrl.embed_prompt(genrl.make_args(prompt="a blue triangle"), lambda: encoder)[1]
    assert typed.equal(words[-1])
    assert "still measures 'a red triangle'" in capsys.readouterr().out


# ---- Prompts ----


def test_videos_pictures_and_a_runs_own_embedding_give_the_same_prompt(source):
    Image.fromarray(picture()).save("goal.png")
    write_video(Path("goal.mp4"), [picture()] * 8 + [picture("blue")] * 8, fps=10)
    expected = checkpoint(source)["agent"]["prompt"]
    for path in ("goal.png", "goal.mp4", source / "prompt.json"):
        space, prompt = genrl.embed_prompt(settings(genrl, f"--prompt-file {path}"), genrl.Encoder)
        assert space == genrl.Encoder.space
        assert prompt @ expected > 0.995


def test_a_prompt_files_suffix_may_be_in_capitals():
    Path("UP.JSON").write_text(json.dumps(dict(encoder_id=7, embedding=[3, 4])))
    np.save("x.npy", [3, 4])
    for path, encoder_id in ((Path("UP.JSON"), 7), (Path("x.npy").rename("X.NPY"), genrl.STORED_ID)):
        found, vector = genrl.read_prompt(path, genrl.Encoder)
        assert (found, vector.tolist()) == (encoder_id, [3, 4])


@pytest.mark.parametrize(
    ("name", "dtype", "white"),
    [
        *[(f"16.{suffix}", np.uint16, 65535) for suffix in ("png", "tiff", "pgm")],
        *[("32.tiff", dtype, white) for dtype, white in ((np.float32, 1), (np.float32, 255), (np.int32, 255))],
    ],
)
def test_an_image_of_more_than_8_bits_reads_as_the_same_picture(name, dtype, white):
    levels, turned = np.arange(256).reshape(16, 16), Image.Exif()
    turned[0x0112] = 3  # upside down
    Image.fromarray((levels * white / 255).astype(dtype)).save(name, exif=turned)
    expected = levels if name.endswith("pgm") else levels[::-1, ::-1]  # a PGM file has no orientation
    assert genrl.read_clip(Path(name), 16).tolist() == [[expected.tolist()] * 3]


def test_the_transparent_level_of_a_16_bit_image_is_white():
    Image.fromarray(np.uint16([[0, 1], [0, 1]])).save("clear.png", transparency=1)
    assert genrl.read_clip(Path("clear.png"), 2)[0, 0, 0].tolist() == [0, 255]


@pytest.mark.parametrize("level", [-1, 1.5, 300, np.nan])
def test_an_image_with_no_clear_scale_is_refused(level):
    Image.fromarray(np.float32([[0, level]])).save("odd.tiff")
    with pytest.raises(SystemExit, match="floats from 0 to 1"):
        run("--prompt-file odd.tiff")


@pytest.mark.parametrize("name", ["words.txt", "words.nfo"])
def test_a_text_file_is_not_taken_for_a_video(name):
    Path(name).write_text("a red triangle\n" * 500)
    with pytest.raises(SystemExit, match=f"{name} is text.*--prompt$"):
        run(f"--prompt-file {name}")
    assert not Path("run").exists()


def test_a_transparent_background_is_white():
    Image.new("RGBA", (4, 4)).save("clear.png")
    assert genrl.read_clip(Path("clear.png"), 4).min() == 255


def test_a_long_clip_is_read_at_a_stride():
    first, *others = (Image.new("L", (4, 4), level) for level in range(256))
    first.save("ramp.gif", save_all=True, append_images=others)
    assert genrl.read_clip(Path("ramp.gif"), 4)[:, 0, 0, 0].tolist() == list(range(0, 16, 2))


def test_every_score_alignment_and_start_trains_the_policy_in_its_own_way(source):
    hints = get_type_hints(genrl.Args)
    variants = [f"--{name} {value}" for name in ("score", "alignment", "starts") for value in get_args(hints[name])[1:]]
    losses = set()
    for number, flags in enumerate(["", "--no-aligner", "--task-reward", *variants]):
        run(f"--init-from {source} --total-timesteps 2 --num-starts 16 {flags}", number)
        assert changed_parts(str(number), source) - {"prompt"} == {"actor", "critic"}
        losses.add(metrics(str(number))[0]["losses/actor"])
    assert len(losses) == 3 + len(variants)


def test_the_three_returns_are_logged_side_by_side(source):
    run(f"--init-from {source} --total-timesteps 1 --random-return -10 --expert-return 30")
    last = metrics("run")[-1]
    assert last["eval/normalized_return"] == (last["eval/episodic_return"] + 10) / 40
    assert 0 < last["eval/imagined_return"] <= 10  # a horizon of scores that are at most 1


def test_the_task_reward_needs_no_encoder(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    genrl.main(f"--task-reward --collect-episodes 1 --num-eval-episodes 1 --run-dir run {BRIEF}".split())
    assert not list(Path("run").rglob("embeddings"))


# ---- Stages ----


def test_stage_by_stage_is_one_run_and_shows_videos_of_the_prompt_before_training_on_it(source):
    for stage, made in dict(data="*.npz", embed="*.npy", pretrain="prompt.mp4").items():
        assert not list(Path().rglob(made))
        run(f"--stop-after {stage}")
        assert list(Path().rglob(made))
    assert checkpoint("run")["step"] == 10
    with VideoFileClip("run/prompt.mp4") as clip:
        frames = np.stack(list(clip.iter_frames()))
    assert len(frames) == pytest.approx(11, abs=1)  # moviepy rounds the duration
    assert frames[:, :8, :8].min() > 200 > frames[:, 140, 128].min()  # a figure on white
    genrl.main(["--run-dir", "run"])
    assert_same_run("run", source)


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [(genrl.Morph, "step", 30), (genrl.Encoder, "embed_frames", 3), (genrl.Agent, "learn_behaviour", 3)],
)
def test_a_signal_in_any_stage_resumes_exactly(source, monkeypatch, owner, name, call):
    original, calls = getattr(owner, name), []

    def signalling(*args):
        calls.append(1)
        if len(calls) == call:
            signal.raise_signal(signal.SIGTERM)
        return original(*args)

    monkeypatch.setattr(owner, name, signalling)
    with pytest.raises(SystemExit, match="143"):
        run()
    run()
    assert_same_run("run", source)


@pytest.mark.parametrize(
    ("step", "after"), [(0, 30), (5, 0), (15, 20), (22, 0)], ids=["data", "model", "eval", "actor"]
)
def test_numpy_and_python_draws_in_any_stage_are_seeded_and_resume_exactly(source, monkeypatch, step, after):
    env_step, descend = genrl.Morph.step, genrl.Agent.descend

    def draw():
        return np.random.rand() + random.random()

    def noisy_descend(agent, *args, **kwargs):
        agent.actor.net[-1].bias.data += 0.01 * draw()
        return descend(agent, *args, **kwargs)

    monkeypatch.setattr(genrl.Morph, "step", lambda env, action: env_step(env, action + draw() - 1))
    monkeypatch.setattr(genrl.Agent, "descend", noisy_descend)
    run(run_dir="unbroken")
    with stopped_at(genrl, step, after):
        run()
    draw()
    run()
    assert_same_run("run", "unbroken")
    assert metrics("run") != metrics(source)


def test_a_part_that_a_copy_names_is_trained_and_the_original_can_start_from_it(source, capsys):
    text = (ROOT / "genrl.py").read_text().replace('"aligner"), ("actor"', '"aligner", "probe"), ("actor"')
    text = text.replace("        state_dim = sum", "        self.probe = nn.Linear(1, 1)\n        state_dim = sum")
    loss = 'terms["probe"] = self.probe(torch.ones(1)).square().sum()'
    copy = load_copy(text.replace("        weights = dict(recon", f"        {loss}\n        weights = dict(recon"))
    copy.write_video = genrl.write_video
    copy.main(f"--init-from {source} --reset probe --device cpu --run-dir copy".split())
    assert "left new: probe\n" in capsys.readouterr().out
    losses = [line["losses/probe"] for line in metrics("copy") if "losses/probe" in line]
    assert losses[-1] < losses[0]
    run("--init-from copy --reset actor --stop-after data")
    said = ["loaded: aligner, connector, critic, world_model", "left out: probe", "left new: actor"]
    assert "".join(f"--init-from {line}\n" for line in said) in capsys.readouterr().out
    assert changed_parts("run", "copy") == {"actor"}


@pytest.mark.parametrize("part", [*genrl.MODEL_PARTS, *genrl.BEHAVIOUR_PARTS])
def test_each_part_can_be_frozen_or_reset(source, part):
    run(f"--init-from {source} --freeze {part} {BRIEF}", "frozen")
    assert changed_parts("frozen", source) == {*genrl.MODEL_PARTS, *genrl.BEHAVIOUR_PARTS} - {part}
    run(f"--init-from {source} --reset {part} --stop-after data", "reset")
    assert changed_parts("reset", source) == {part}
    pretrains = json.loads(Path("reset/args.json").read_text())["pretrain_updates"] > 0
    assert pretrains == (part in genrl.MODEL_PARTS)


def test_a_data_free_run_reads_no_episodes_and_outlives_its_source(source, capsys):
    shutil.copytree(source, "source", ignore=shutil.ignore_patterns("episodes"))
    run(flags := "--init-from source/best.pt --starts mix --env-id morph/blue-circle-v0 --total-timesteps 2")
    assert "followed another prompt" in capsys.readouterr().out
    shutil.rmtree("source")
    run(f"{flags}0")
    assert checkpoint("run")["step"] == 20
    assert not list(Path().rglob("*.npz"))


def test_a_model_is_pretrained_without_a_prompt_and_given_one_later(source, capsys):
    write_episode(Path("data/0.npz"), trajectory(9), {})
    run("--data-dir data --stop-after pretrain", "model")
    assert "a prompt and --init-from model" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="--init-from this one"):
        genrl.main(["--run-dir", "model"])
    run(f"--init-from model --prompt-file {source}/prompt.json --total-timesteps 2")
    assert changed_parts("run", "model") == {"actor", "critic", "prompt"}


def test_a_source_that_has_not_finished_pretraining_is_pointed_out(source, capsys):
    run(f"--init-from {source} --stop-after data", "whole")
    run("--stop-after data", "raw")
    assert "note" not in capsys.readouterr().out
    run("--init-from raw --stop-after data")
    assert "0 of 10 pretraining updates" in capsys.readouterr().out


def test_a_source_passes_on_its_preset_but_its_data_only_to_the_same_dynamics(source):
    same = settings(genrl, f"--init-from {source} --env-id morph/blue-circle-v0")
    assert (same.preset, same.num_starts, same.data_dir) == ("debug", 4, str(source / "episodes/train"))
    other = settings(genrl, f"--init-from {source} --env-id dm_control/reacher-easy-v0")
    assert (other.data_dir, other.action_repeat) == (None, 8)


def test_collected_episodes_range_from_nearly_still_to_full_strength():
    run("--collect-episodes 30 --stop-after data")
    strengths = [abs(np.load(path)["action"]).max() for path in Path("run/episodes/train").glob("*.npz")]
    assert min(strengths) < 0.2 and max(strengths) > 0.8
