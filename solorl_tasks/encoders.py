"""The frozen models that embed frames and words for genrl.py."""

import inspect
import zlib
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from common import UserError

# The values of --encoder that name no model.
STORED = "stored"
THUMBNAIL = "thumbnail"
NO_ENCODER = "none"

STORED_KEY = "clip_video"  # the array of an episode that holds stored embeddings
STORED_ID = -1  # a model's id is a checksum, which is never negative
NO_ENCODER_ID = -2
CHUNK = 8  # the frames that one embedding describes


class Space(NamedTuple):
    """Where embeddings live. Those of two spaces cannot be compared, even if they have the same width."""

    encoder_id: int
    width: int


def same_space(spaces: dict[str, Space]) -> Space:
    """The one that all share. The keys say whose they are."""
    for (name, space), (other_name, other) in pairwise(spaces.items()):
        if space != other:
            raise UserError(
                f"{name} and {other_name} come from different encoders (widths {space.width} and {other.width}): "
                "use one --encoder and --encoder-size for all, or learn a new one with --reset connector,aligner"
            )
    return next(iter(spaces.values()), Space(NO_ENCODER_ID, 1))


def resized(frame: Tensor, size: int) -> Tensor:
    """From [3, H, W] to [3, size, size]."""
    if frame.shape[1:] == (size, size):
        return frame
    return F.interpolate(frame[None], size, mode="bilinear", antialias=True)[0]


class Encoder:
    """Embeds a frame as its 4 x 4 thumbnail, which needs no download."""

    size = 4
    reads_text = False
    space = Space(0, 3 * size * size)

    def embed_frames(self, frames: Tensor) -> Tensor:
        """From uint8, [N, 3, size, size], to unit vectors, [N, E]."""
        return F.normalize(frames.flatten(1) / 255 - 0.5, dim=-1)

    def embed_text(self, text: str) -> Tensor:
        raise UserError("this --encoder reads no text: give a video or an image as --prompt-file")


class PretrainedEncoder(Encoder):
    """An image model from Hugging Face, with its text tower if it has one."""

    def __init__(self, name: str, size: int, device: torch.device) -> None:
        try:
            import transformers
        except ImportError as error:
            raise UserError(f'--encoder {name} needs transformers: pip install -e ".[genrl]"') from error
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        print(f"loading {name}", flush=True)
        torch.manual_seed(0)  # a layer that the files lack is drawn at random, and must not change the checksum
        self.size = size
        try:
            self.model = transformers.AutoModel.from_pretrained(name, dtype=torch.float32, trust_remote_code=False)
            processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
            self.reads_text = hasattr(self.model, "get_text_features")
            if self.reads_text:
                self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            checksum = size
            for weight in self.model.parameters():
                checksum = zlib.crc32(weight.detach().contiguous().numpy(), checksum)
            self.model.requires_grad_(False).to(device)
            self.mean = torch.tensor(processor.image_mean, device=device).view(3, 1, 1)
            self.std = torch.tensor(processor.image_std, device=device).view(3, 1, 1)
            self.space = Space(checksum, self.embed_frames(torch.zeros(1, 3, size, size)).shape[1])
        except Exception as error:  # a hub, a folder and a model can each fail in many ways
            cause = str(error).strip().partition("\n")[0][:200]
            raise UserError(f"cannot embed {size} px frames with {name} ({cause}): fix --encoder") from error

    def embed_frames(self, frames: Tensor) -> Tensor:
        tower = self.model.get_image_features if self.reads_text else self.model.forward
        options = {name: True for name in inspect.signature(tower).parameters if name == "interpolate_pos_encoding"}
        output = tower(pixel_values=(frames.to(self.mean.device) / 255 - self.mean) / self.std, **options)
        # An image-only transformer's pooler may be untrained, so its class token is taken.
        has_tokens = not self.reads_text and output.last_hidden_state.dim() == 3
        features = output.last_hidden_state[:, 0] if has_tokens else output.pooler_output.flatten(1)
        return F.normalize(features, dim=-1).cpu()

    def embed_text(self, text: str) -> Tensor:
        if not self.reads_text:
            return super().embed_text(text)
        length = self.model.config.text_config.max_position_embeddings  # SigLIP was trained on padded text
        tokens = self.tokenizer([text], padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        return self.model.get_text_features(**tokens.to(self.mean.device)).pooler_output[0].cpu()


def load_encoder(args: Any, device: torch.device) -> Encoder:
    """That of a script's --encoder and --encoder-size."""
    if args.encoder == STORED:
        raise UserError(
            f"the model behind the data's {STORED_KEY} is unknown, so this prompt cannot be compared with it: "
            "give its embedding as a .npy --prompt-file, or name an --encoder to embed the data anew"
        )
    return Encoder() if args.encoder == THUMBNAIL else PretrainedEncoder(args.encoder, args.encoder_size, device)
