"""Film a run of skewfit.py as it tries to reach each picture in a folder.

python -m solorl_tools.goals runs/maze pictures --out tries
"""

import dataclasses
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
import tyro
from PIL import Image, ImageOps

import skewfit
from common.video import write_video
from solorl_tasks.goal_camera import resized
from solorl_tasks.goal_world import VIDEO_SIZE, WorldError


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run directory, or a file of weights in one, trained from pixels
    pictures: tyro.conf.Positional[Path]  # a folder of goals, each the whole scene as the agent's camera sees it
    out: Path = Path("tries")  # the folder for the videos: left.png gives left.png.mp4
    seed: int = 0  # chooses where the episodes start


def read_pictures(folder: Path) -> dict[str, np.ndarray]:
    """By name. Hidden files, and those whose suffix is no picture's, are passed over."""
    pictures, formats = {}, Image.registered_extensions()
    for path in sorted(folder.glob("[!.]*")):
        if formats.get(path.suffix.lower()) in Image.OPEN:
            try:
                with Image.open(path) as image:
                    if image.mode.startswith(("I", "F")):  # converting would clip it to white
                        raise OSError("it has more than 8 bits a channel")
                    pictures[path.name] = np.array(ImageOps.exif_transpose(image).convert("RGB"))
            except OSError as error:
                raise skewfit.UserError(f"cannot read {path} ({error}): save it as an 8-bit PNG") from error
    if not pictures:
        raise skewfit.UserError(f"{folder} holds no pictures: give a folder of PNG files")
    return pictures


def film(options: Options) -> None:
    pictures, agent = read_pictures(options.pictures), skewfit.load_policy(options.run).network
    if not agent.pixels:
        raise skewfit.UserError(f"{options.run} sees states: give a run that was trained with --encoder-type pixel")
    options.out.mkdir(parents=True, exist_ok=True)
    with closing(skewfit.make_env(agent.args)) as world:
        for name, picture in pictures.items():
            goal = torch.from_numpy(resized(picture, agent.args.image_size)).permute(2, 0, 1)[None]
            start = world.start(1, np.random.default_rng(options.seed))
            states = skewfit.play(agent, world, start, goal, None, lambda: None).states[0]
            shown = resized(picture, VIDEO_SIZE)
            frames = [np.hstack([frame, shown]) for frame in world.draw(states, VIDEO_SIZE)]
            write_video(video := options.out / f"{name}.mp4", frames, fps=20)
            print(f"{video}: ends at {world.position(states[-1]).round(3).tolist()}")


def main(argv: list[str] | None = None) -> None:
    options = tyro.cli(Options, args=argv, description=__doc__)
    with skewfit.short_errors():
        if options.seed < 0:
            raise skewfit.UserError("--seed must be 0 or more")
        try:
            film(options)
        except (WorldError, OSError) as error:
            raise skewfit.UserError(error) from error


if __name__ == "__main__":
    main()
