"""Writes frames to an MP4 or a GIF file, through ffmpeg."""

import contextlib
import math
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tether.errors import TetherError, import_extra
from tether.storage.files import atomic_write

# Each file ends with this text, so that Tether recognises its own film and replaces no other.
_SIGNATURE = b"A film of one episode, written by Tether."
# A video player skips an MP4 box of the type `free`. A box starts with its own length, in four bytes.
_MP4_ENDING = (8 + len(_SIGNATURE)).to_bytes(4) + b"free" + _SIGNATURE
# A GIF holds the text in a comment extension, which must come before the byte that ends every GIF.
_GIF_TRAILER = b";"
_GIF_ENDING = b"\x21\xfe" + bytes([len(_SIGNATURE)]) + _SIGNATURE + b"\0" + _GIF_TRAILER


class VideoFormat(NamedTuple):
    """The options that ffmpeg needs for one kind of file."""

    container: str
    codec: str
    pixel_format: str
    filters: str
    max_fps: float
    ending: bytes  # the last bytes of the file, which hold Tether's signature


_FORMATS_BY_SUFFIX = {
    ".mp4": VideoFormat(
        container="mp4",
        codec="libx264",
        pixel_format="yuv420p",
        # H.264 needs an even width and height.
        filters="pad=ceil(iw/2)*2:ceil(ih/2)*2",
        max_fps=math.inf,
        ending=_MP4_ENDING,
    ),
    ".gif": VideoFormat(
        container="gif",
        codec="gif",
        pixel_format="pal8",
        # Each frame has its own palette, because a palette for the whole film would keep every frame in memory.
        filters="split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1",
        # Browsers slow down a GIF that is faster than this.
        max_fps=50,
        ending=_GIF_ENDING,
    ),
}


def format_of(path: Path) -> VideoFormat:
    suffix = path.suffix.lower()
    if suffix not in _FORMATS_BY_SUFFIX:
        raise TetherError(f"cannot tell what kind of film {path} is. End its name in .mp4 or .gif.")
    return _FORMATS_BY_SUFFIX[suffix]


@contextlib.contextmanager
def frame_writer(
    path: Path, video_format: VideoFormat, size: tuple[int, int], fps: float
) -> Iterator[Callable[[np.ndarray], None]]:
    """Yield a function that appends an RGB frame of this width and height. The file appears when the block ends.

    The frames are piped to ffmpeg, because imageio's own GIF writer would keep them all in memory until the end.
    """
    ffmpeg = import_extra("imageio_ffmpeg", "video")
    # To shield ffmpeg from Ctrl-C, imageio would run Python code in a fork, which JAX's threads make unsafe.
    os.environ.setdefault("IMAGEIO_FFMPEG_NO_PREVENT_SIGINT", "1")

    def write_frame(frame: np.ndarray) -> None:
        height, width, _ = frame.shape
        if (width, height) != size:
            raise TetherError(f"render() went from {size} pixels to {(width, height)}. A film needs one size.")
        pipe.send(frame)

    with atomic_write(path) as scratch:
        pipe = ffmpeg.write_frames(
            str(scratch),
            size,
            fps=fps,
            codec=video_format.codec,
            pix_fmt_out=video_format.pixel_format,
            macro_block_size=1,
            ffmpeg_log_level="error",
            output_params=["-vf", video_format.filters, "-f", video_format.container],
        )
        with contextlib.closing(pipe):
            # The pipe is a generator, and this starts it.
            pipe.send(None)
            yield write_frame
        _append_signature(scratch, video_format)


def _append_signature(path: Path, video_format: VideoFormat) -> None:
    # A GIF's ending includes the trailer, so it overwrites the trailer that ffmpeg wrote.
    overwritten_bytes = len(_GIF_TRAILER) if video_format.container == "gif" else 0
    with path.open("r+b") as file:
        file.seek(-overwritten_bytes, os.SEEK_END)
        file.write(video_format.ending)
