"""The teaching scripts: their losses against values worked out in other ways, and their runs."""

import csv
import gzip
import json
import math
from functools import cache
from pathlib import Path

import mlxtend.data
import numpy as np
import pytest
import torch
from moviepy import VideoFileClip
from PIL import Image
from runs import metrics
from stand_in import StandIn
from torch.distributions import Normal, kl_divergence
from torch.testing import assert_close

from benchmarks import collect
from common.replay import Batch
from extras import glimpse_lstm, naf, svi_classifier
from solorl_tools import report

SCRIPTS = (naf, svi_classifier, glimpse_lstm)
mnist_data = cache(mlxtend.data.mnist_data)


@pytest.fixture(autouse=True)
def digits_read_once(monkeypatch):
    monkeypatch.setattr(mlxtend.data, "mnist_data", mnist_data)


def debug(script, flags="", run_dir="run"):
    script.main(f"--preset debug --device cpu --run-dir {run_dir} {flags}".split())
    return metrics(run_dir)


def weights(run_dir):
    return torch.load(Path(run_dir, "weights.pt"), weights_only=True)


# ---- All three ----


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_repeats_and_leaves_files_that_the_tools_read(script):
    assert debug(script, run_dir="runs/a") == debug(script, run_dir="again")
    debug(script, "--eval-every 2 --num-eval-episodes 1" if script is naf else "--eval-every 3", "often")
    debug(script, "--seed 2", "runs/b")
    debug(script, "--learning-rate 1e-30", "untrained")
    for same in ("again", "often"):
        assert_close(weights("runs/a"), weights(same), rtol=0, atol=0)
    for other in ("runs/b", "untrained"):
        assert not any(weight.equal(weights(other)[name]) for name, weight in weights("runs/a").items())
    assert Image.open("runs/a/result.png").width >= 400
    assert list(Path("runs/a").glob("events.*"))
    report.main(["runs", "--out", "report"])
    assert "finished" not in Path("report/report.md").read_text()
    (row,) = csv.DictReader(Path("report/scores.csv").read_text().splitlines())
    assert row["runs"] == "2"
    collect.main(name := script.__name__.removeprefix("extras."), [Path("runs")], Path("results"))
    assert {row.seed for row in collect.read_csv(Path(f"results/{name}.csv"))} == {1, 2}


@pytest.mark.parametrize(
    ("script", "flags", "cause"),
    [
        *((script, "--batch-size 0", "--batch-size must be above 0") for script in SCRIPTS),
        *((script, "--learning-rate nan", "--learning-rate must") for script in SCRIPTS),
        *((script, "--device tpu", "use --device cpu") for script in SCRIPTS),
        (naf, "--env-id CartPole-v1", "bounded Box"),
        (naf, "--total-timesteps 100", "between --learning-starts and"),
        (naf, "--rule average", "without --combine"),
        (naf, "--env-id Nothing-v0", "cannot make"),
        (naf, "--combine here there", "here has no policy"),
        (svi_classifier, "--data-dir nowhere", "no train-images"),
        (svi_classifier, "--warmup-share 2", "at most 1"),
        (glimpse_lstm, "--glimpses 300", "lower --glimpses"),
    ],
)
def test_bad_input_is_named_before_a_run_starts(script, flags, cause):
    with pytest.raises(SystemExit, match=cause):
        debug(script, flags)
    assert not Path("run").exists()


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_works_on_a_stand_in_for_a_gpu(script):
    with StandIn("cuda") as gpu:
        assert debug(script, "--device cuda --eval-every 999")
    assert gpu.waits


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_run_is_never_overwritten(script):
    before = debug(script)
    with pytest.raises(SystemExit, match="new --run-dir"):
        debug(script, "--seed 2")
    assert metrics("run") == before


@pytest.mark.parametrize("script", [svi_classifier, glimpse_lstm])
def test_digits_come_apart_and_from_idx_files_too(script):
    train, test = script.load_digits(script.Args())
    assert (len(train.labels), test.labels.bincount().tolist()) == (4000, [100] * 10)
    assert len(torch.cat([train.images, test.images]).unique(dim=0)) == 5000
    Path("mnist/raw").mkdir(parents=True)
    for part, digits, pack in (("train", train, bytes), ("t10k", test, gzip.compress)):
        for name, values in {"images-idx3": (255 * digits.images).round(), "labels.idx1": digits.labels}.items():
            content = np.array([2048 + values.ndim, *values.shape], ">u4").tobytes() + values.byte().numpy().tobytes()
            (path := Path(f"mnist/raw/{part}-{name}-ubyte")).write_bytes(pack(content))
    assert_close(script.load_digits(script.Args(data_dir="mnist")), (train, test))
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(SystemExit, match=r"cannot read .*t10k-labels"):
        script.load_digits(script.Args(data_dir="mnist"))


# ---- NAF ----


def fixed_naf(value, mean, factor):
    """The same V, mu and L in every state."""
    network, factor = naf.NAF(1, 2, 3), torch.tensor(factor)
    raw = factor.tril(-1) + factor.diagonal().expm1().log().diag() + torch.tensor([[0, 99], [0, 0]])
    for layer, bias in {network.value: torch.tensor([value]), network.mean: torch.tensor(mean).atanh()}.items():
        layer.bias.data = bias
    network.factor.bias.data = raw.flatten()
    for layer in (network.value, network.mean, network.factor):
        layer.weight.data.zero_()
    return network


def test_nafs_loss_is_the_squared_error_worked_out_by_hand():
    online, target = fixed_naf(1.0, [0.5, 0.0], [[1.0, 0], [2, 3]]), fixed_naf(10.0, [0.0, 0.0], [[1.0, 0], [0, 1]])
    obs, action = dict(state=torch.zeros(2, 1, 1)), torch.tensor([[-0.5, 1.0], [0.5, 0.0]])
    # P = [[1, 2], [2, 13]], so the first Q is 1 - (1 - 4 + 13) / 2 = -4. The targets are 2 + 0.5 * 10, and 3.
    loss = naf.td_loss(online, target, Batch(obs, action, torch.tensor([2.0, 3]), torch.tensor([0.5, 0]), obs))
    assert loss.item() == pytest.approx((11**2 + 2**2) / 2)


def test_the_combination_is_the_peak_that_a_search_finds():
    first, second = fixed_naf(0.0, [0.8, -0.3], [[2.0, 0], [1, 0.5]]), fixed_naf(1.0, [-0.4, 0.6], [[0.5, 0], [-1, 2]])
    grid = torch.cartesian_prod(*[torch.linspace(-1, 1, 201)] * 2)
    obs = torch.zeros(len(grid), 1)
    best = grid[(first.q(obs, grid) + second.q(obs, grid)).argmax()]
    assert_close(naf.Combination(first, second, "sum")(obs[:1])[0], best, atol=0.01, rtol=0)
    assert_close(naf.Combination(first, second, "average")(obs[:1])[0], torch.tensor([0.2, 0.15]))


def test_naf_learns_to_reach_the_column():
    score = debug(naf, "--total-timesteps 1500 --learning-starts 500 --hidden-dim 64 --num-eval-episodes 10")[-1]
    assert score["eval/final_distance"] < 0.1  # the tip starts about 0.5 away


def test_two_runs_combine_into_a_saved_policy_with_its_baselines_and_a_video():
    for aim in ("Column", "Row"):
        debug(naf, f"--env-id Arm{aim}-v0", aim)
    (score,) = debug(naf, "--combine Column Row --rule average")
    returns = [score[f"{name}/episodic_return"] for name in ("eval", "average", "sum", "first", "second")]
    assert returns[0] == returns[1]
    assert len(set(returns)) == 4
    assert weights("run")["second.mean.weight"].equal(weights("Row")["mean.weight"])
    assert json.loads(Path("run/sources.json").read_text()) == ["Column", "Row"]
    with VideoFileClip("run/combined.mp4") as clip:
        assert clip.duration == pytest.approx(200 / 15, abs=0.1)
    debug(naf, "--env-id Pendulum-v1", "pendulum")
    with pytest.raises(SystemExit, match="pendulum has no policy for ArmCrossing"):
        debug(naf, "--combine Column pendulum", "mixed")


# ---- The Bayesian classifier ----


def test_the_losses_are_torchs_kl_and_the_likelihood_of_a_network_written_out():
    args = svi_classifier.Args(hidden_dim=3, first_std=1e-9, train_samples=2)
    model, images, labels = svi_classifier.Classifier(args), torch.rand(4, 28, 28), torch.tensor([3, 1, 4, 1])
    (a, b, c), parts = (part.mean for part in model.matrices), [*model.matrices, *model.biases]
    chances = (((images.view(4, -1) @ a).relu() @ b).relu() @ c).softmax(1)[range(4), labels]
    kl = sum(kl_divergence(Normal(part.mean, 1e-9), Normal(0, args.prior_std)).sum() for part in parts)
    assert_close(svi_classifier.losses(model, images, labels, 50, args), (-chances.log().mean(), kl / 50))
    assert svi_classifier.Classifier(svi_classifier.Args(mode="mle")).kl(1.0) == 0


def test_predictions_average_the_probabilities_of_gaussian_draws():
    draws = svi_classifier.Weights(torch.tensor([1.0, -2]), 0.5)(20_000)
    assert_close(torch.stack(torch.std_mean(draws, 0)), torch.tensor([[0.5, 0.5], [1, -2]]), atol=0.02, rtol=0)
    two_draws = torch.tensor([[[0.9, 0.1]], [[0.5, 0.5]]]).log()
    found = svi_classifier.predict(lambda *_: two_draws, torch.zeros(1), 2, svi_classifier.Args(device="cpu"))
    assert_close(found.exp(), torch.tensor([[0.7, 0.3]]))


def test_scores_by_hand():
    chances, labels = torch.tensor([[0.95, 0.05], [0.05, 0.95], [0.35, 0.65], [0.65, 0.35]]), torch.tensor([0, 0, 1, 0])
    # One bin is 95% sure and half right, and the other 65% sure and all right.
    expected = dict(loss=-math.log(0.95 * 0.05 * 0.65**2) / 4, accuracy=0.75, calibration_error=(0.45 + 0.35) / 2)
    assert svi_classifier.scores(chances.log(), labels) == pytest.approx(expected)


def test_the_warm_up_sees_only_its_share_and_its_optimiser_may_be_kept(monkeypatch):
    losses, calls = svi_classifier.losses, []
    monkeypatch.setattr(svi_classifier, "losses", lambda *given: calls.append(given) or losses(*given))
    log = debug(svi_classifier, flags := "--warmup-updates 5 --warmup-share 0.005 --shift 0")
    assert [size for *_, size, _ in calls] == [20] * 5 + [4000] * 30
    assert len(torch.cat([images for _, images, *_ in calls[:5]]).unique(dim=0)) == 20
    kept = debug(svi_classifier, f"{flags} --no-reset-optimizer", "kept")
    assert [line["step"] for line in log] == [0, 30]
    assert (kept[0] == log[0], kept[1] == log[1]) == (True, False)


@pytest.mark.parametrize("mode", ["svi", "mle"])
def test_the_classifier_learns(mode):
    last = debug(svi_classifier, f"--mode {mode} --total-timesteps 300 --learning-rate 0.01")[-1]
    assert last["eval/accuracy"] > 0.6
    assert (last["eval/loss"] == last["means/loss"]) == (mode == "mle")


# ---- Glimpses ----


def test_a_clips_digit_is_where_it_says_and_moves():
    digits, rng = glimpse_lstm.load_digits(glimpse_lstm.Args())[0], torch.Generator().manual_seed(0)
    clips = glimpse_lstm.make_clips(digits, picks := torch.tensor([7, 3000]), 0, rng)
    for pick, frames, corners in zip(picks, clips.frames, clips.centres.long() - 14, strict=True):
        assert len(corners.unique(dim=0)) > 3
        for frame, (top, left) in zip(frames, corners, strict=True):
            assert frame[top : top + 28, left : left + 28].equal(digits.images[pick])
    assert glimpse_lstm.make_clips(digits, picks, 8, rng).frames.sum() > 1.5 * clips.frames.sum()


def test_glimpses_are_the_best_patches_and_their_scores_get_a_gradient():
    glimpses, maps = glimpse_lstm.Glimpses(glimpse_lstm.Args(glimpses=3)), torch.rand(1, 16, 16, 16)
    inputs, cells = glimpses(maps)
    patches = torch.nn.functional.unfold(maps, 5, padding=2)[0].T  # [cells, C * 25]
    scores, best = (patches @ glimpses.score.weight.flatten()).square().topk(3)
    described = glimpses.describe(patches[best].view(3, 16, 25).mT.flatten(1)) * (scores / scores.mean())[:, None]
    places = torch.stack([best // 16, best % 16], 1) / 7.5 - 1
    assert cells[0].equal(best)
    assert_close(inputs.view(3, -1), torch.cat([described, places], 1), atol=1e-4, rtol=1e-3)
    inputs.square().sum().backward()
    assert glimpses.score.weight.grad.abs().min() > 0


def test_training_moves_the_glimpses_onto_the_digit():
    # The script's own sizes. With less, the model names no digit yet, and a CPU's rounding decides where it looks.
    first, *_, last = debug(glimpse_lstm, "--total-timesteps 1200 --batch-size 16 --hidden-dim 64 --test-clips 100")
    assert last["eval/accuracy"] > 0.5
    assert first["charts/lstm_inputs"] <= debug(glimpse_lstm, "--model dense", "dense")[0]["charts/lstm_inputs"] / 10
    assert last["eval/on_digit"] > max(3 * last["eval/on_digit_by_chance"], first["eval/on_digit"] + 0.1)
