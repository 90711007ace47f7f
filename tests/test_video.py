import os

import numpy as np
import pytest
from moviepy import VideoFileClip

from common import video


@pytest.fixture
def machine(monkeypatch):
    """Pretends that only the given back ends work, and that MUJOCO_GL has the given value."""

    def configure(working, wanted=None):
        monkeypatch.setattr(os, "environ", {"MUJOCO_GL": wanted} if wanted else {})
        monkeypatch.setattr(video, "BACKENDS", ("egl", "glfw", "osmesa"))
        monkeypatch.setattr(video, "probe", lambda backend: "card" if backend in working else None)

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
    with pytest.raises(ValueError, match="apt install libegl1"):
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
