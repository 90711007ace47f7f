"""Film a run of skewfit.py as it tries to reach each picture in a folder.

python -m solorl_tools.goals runs/maze pictures --out tries
"""

import dataclasses
import io
import sys
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import tyro
from PIL import Image, ImageOps, JpegImagePlugin

import skewfit
from common import UserError
from common.video import write_video
from solorl_tasks.goal_camera import as_goal, resized
from solorl_tasks.goal_episodes import Episodes, random_episodes
from solorl_tasks.goal_pictures import FPS, beside_goal
from solorl_tasks.goal_world import VIDEO_SIZE, World

LARGEST_SHIFT = 0.1  # of a goal's latent by compression, as a share of the latents' spread


@dataclasses.dataclass
class Options:
    run: tyro.conf.Positional[Path]  # a run directory, or a file of weights in one, trained from pixels
    pictures: tyro.conf.Positional[Path]  # a folder of goals, each the whole scene as the agent's camera sees it
    out: Path = Path("tries")  # the folder for the videos: left.png gives left.png.mp4
    seed: int = 0  # chooses where the episodes start


class Picture(NamedTuple):
    pixels: np.ndarray  # [H, W, 3]
    compression: dict[str, Any]  # what `Image.save` needs to lose as much as the file did. Empty if it lost nothing


def read_picture(path: Path) -> Picture:
    with Image.open(path) as image:
        if image.mode.startswith(("I", "F")):  # converting would clip it to white
            raise OSError("it has more than 8 bits a channel")
        pixels = np.array(ImageOps.exif_transpose(image).convert("RGBA"))
        compression: dict[str, Any] = {}
        if isinstance(image, JpegImagePlugin.JpegImageFile):
            compression = dict(
                format="JPEG", qtables=image.quantization, subsampling=JpegImagePlugin.get_sampling(image)
            )
        elif image.format == "WEBP" and b"VP8L" not in path.read_bytes():
            compression = dict(format="WEBP")  # the file does not tell its quality
    if pixels[..., 3].min() < 255:  # the colours under it are arbitrary
        raise UserError(f"{path} is partly transparent: give the whole scene, with its background")
    return Picture(pixels[..., :3], compression)


def read_pictures(folder: Path) -> dict[str, Picture]:
    """By name. Hidden files, and those whose suffix is no picture's, are passed over."""
    formats = Image.registered_extensions()
    pictures = {}
    for path in sorted(folder.glob("[!.]*")):
        if formats.get(path.suffix.lower()) in Image.OPEN:
            try:
                pictures[path.name] = read_picture(path)
            except OSError as error:
                raise UserError(f"cannot read {path} ({error}): save it as an 8-bit PNG") from error
    if not pictures:
        raise UserError(f"{folder} holds no pictures: give a folder of PNG files")
    return pictures


def compression_shift(agent: skewfit.Agent, world: World, picture: Picture) -> float:
    """How far the picture's compression moves the latents of the world's own frames, as a share of their spread."""
    size = agent.args.image_size
    rng = np.random.default_rng(0)
    states = random_episodes(world, world.start(8, rng), rng).states[:, -1]
    height, width, _ = picture.pixels.shape
    pairs = []
    for frame in world.draw(states, size):
        clean = Image.fromarray(frame).resize((width, height), Image.Resampling.NEAREST)
        clean.save(file := io.BytesIO(), **picture.compression)
        pairs.append([resized(np.asarray(image), size) for image in (clean, Image.open(file))])
    before, after = map(agent.goal_latents, torch.from_numpy(np.array(pairs)).permute(1, 0, 4, 2, 3))
    spread = 1 if agent.args.standardise else before.var(0).sum().sqrt()
    return float((after - before).norm(dim=1).mean() / spread)


def goal_of(agent: skewfit.Agent, world: World, picture: Picture, name: str) -> torch.Tensor:
    """[1, 3, S, S]"""
    goal = as_goal(picture.pixels, world.camera_sides, agent.args.image_size, name)
    if picture.compression and (shift := compression_shift(agent, world, picture)) > LARGEST_SHIFT:
        cause = f"{name} is compressed so much that a goal moves by {shift:.0%} of the goals' spread"
        raise UserError(f"{cause}: save the original as a PNG")
    return torch.from_numpy(goal).permute(2, 0, 1)[None]


def try_pictures(options: Options) -> None:
    if options.seed < 0:
        raise UserError("--seed must be 0 or more")
    pictures = read_pictures(options.pictures)
    agent = skewfit.load_policy(options.run).network
    if not agent.pixels:
        raise UserError(f"{options.run} sees states: give a run that was trained with --encoder-type pixel")
    with closing(skewfit.make_env(agent.args)) as world:
        goals = {name: goal_of(agent, world, picture, name) for name, picture in pictures.items()}
        options.out.mkdir(parents=True, exist_ok=True)
        for name, goal in goals.items():
            episodes = Episodes(world, world.start(1, np.random.default_rng(options.seed)))
            skewfit.play(agent, episodes, goal, None)
            states = episodes.states[0]
            video = options.out / f"{name}.mp4"
            write_video(video, beside_goal(world, states, resized(pictures[name].pixels, VIDEO_SIZE)), FPS)
            print(f"{video}: ends at {world.position(states[-1]).round(3).tolist()}")


def main(argv: list[str] | None = None) -> None:
    try:
        try_pictures(tyro.cli(Options, args=argv, description=__doc__))
    except (UserError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
