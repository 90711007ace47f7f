"""For code that builds many copies of one of Gymnasium's models."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_notices() -> Iterator[None]:
    """Or each copy repeats MuJoCo's notices about the model's old attributes, on the screen and in a file."""
    import mujoco

    usual = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(lambda _: None)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(usual)
