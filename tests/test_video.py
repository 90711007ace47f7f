import os
import signal
from pathlib import Path

import numpy as np
import psutil
import pytest
from imageio_ffmpeg import read_frames
from moviepy import VideoFileClip

from common import UserError, video


@pytest.fixture
def machine(monkeypatch):
    """Pretends that only the given back ends work, and that MUJOCO_GL has the given value."""

    def configure(working, wanted=None):
        monkeypatch.setattr(os, "environ", {"MUJOCO_GL": wanted} if wanted else {})
        monkeypatch.setattr(video, "BACKENDS", ("egl", "glfw", "osmesa"))
        monkeypatch.setattr(video, "probe", lambda backend, _: "card" if backend in working else None)

    return configure


@pytest.mark.parametrize(
    ("working", "wanted", "chosen"),
    [(["egl", "osmesa"], None, "egl"), (["osmesa"], None, "osmesa"), (["egl", "osmesa"], "osmesa", "osmesa")],
)
def test_the_users_back_end_is_chosen_or_else_the_first_that_works(machine, working, wanted, chosen):
    machine(working, wanted)
    assert video.choose_renderer(required=True) == f"{chosen}, card"
    assert os.environ["MUJOCO_GL"] == chosen


@pytest.mark.parametrize(("working", "wanted"), [([], None), (["egl"], "osmesa")])
def test_no_renderer_names_the_package_unless_none_is_needed(machine, working, wanted):
    machine(working, wanted)
    with pytest.raises(UserError, match=r"install .*(EGL|OpenGL)"):
        video.choose_renderer(required=True)
    assert video.choose_renderer(required=False) is None
    assert os.environ["MUJOCO_GL"] == "off"


def test_the_probe_tells_real_back_ends_from_false_ones():
    assert any(video.probe(backend) for backend in video.BACKENDS)
    assert video.probe("nonsense") is None


def test_a_video_with_odd_sides_decodes_to_its_frames(tmp_path):
    shades = [20, 120, 220]
    video.write_video(path := tmp_path / "new" / "a.mp4", [np.full((15, 21, 3), s, np.uint8) for s in shades], fps=10)
    with VideoFileClip(path) as clip:
        assert [frame.mean() for frame in clip.iter_frames()] == pytest.approx(shades, abs=3)
    assert list(path.parent.iterdir()) == [path]


def test_ffmpeg_outlives_a_signal_to_a_whole_job():
    class Signalling(np.ndarray):
        def tobytes(self):
            for child in psutil.Process().children():
                if "ffmpeg" in child.name():
                    child.send_signal(signal.SIGUSR1)
                    signalled.append(child)
            return super().tobytes()

    signalled, frames = [], np.zeros((9, 16, 16, 3), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(np, "pad", lambda frame, *_, **__: frame.view(Signalling))
        video.write_video(path := Path("a.mp4"), list(frames), fps=10)
    assert signalled
    assert len([*read_frames(path)]) == 1 + len(frames)


@pytest.mark.parametrize("count", [3, 600])  # all of the shorter one fits in the pipe to ffmpeg
def test_a_video_that_is_cut_short_is_an_error_and_leaves_the_earlier_one(count):
    resource = pytest.importorskip("resource")
    frames = list(np.random.default_rng(0).integers(256, size=(count, 64, 64, 3), dtype=np.uint8))
    (path := Path("a.mp4")).write_text("earlier")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write a\.mp4"):
            video.write_video(path, frames, fps=10)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {each.name: each.read_text() for each in Path().iterdir()} == {"a.mp4": "earlier"}


@pytest.mark.parametrize(("count", "fps"), [(125, 12.5), (50, 100 / 3), (1, 7)])
def test_a_video_has_every_frame_once(count, fps):
    stripes = np.eye(count, 128, dtype=np.uint8) * 255  # frame n is white in column n
    video.write_video(path := Path("a.mp4"), [np.tile(row[:, None], (16, 1, 3)) for row in stripes], fps)
    _, *frames = read_frames(path)  # as they were encoded: moviepy's reader goes by times too
    assert [np.frombuffer(frame, np.uint8).reshape(16, 128, 3).sum((0, 2)).argmax() for frame in frames] == [
        *range(count)
    ]
