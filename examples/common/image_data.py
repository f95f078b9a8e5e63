"""Small image data sets for the examples, as tensors in memory."""

import gzip
import math
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DEBIAN_DIRECTORY = Path("/usr/share/datasets/fashion-mnist")
DOWNLOAD_DIRECTORY = Path.home() / ".cache" / "lipkern"
DATA_SET_HELP = "'digits', 'fashion-mnist' (the default), or a directory with its idx files"


class Split(NamedTuple):
    images: Tensor
    """The shape is N × 1 × height × width, and the float32 pixels range from -1 to 1."""
    labels: Tensor
    """The N labels are int64."""


def load_fashion_mnist(directory: Path | None = None) -> tuple[Split, Split]:
    """Returns the training and test sets: 28 × 28 images with pixels x / 128 - 1.

    `directory` holds the four idx files, gzipped or not, or torchvision's `FashionMNIST/raw`.
    Without it they come from Debian's `dataset-fashion-mnist`, or else torchvision downloads them.
    """
    if directory is None:
        directory = DEBIAN_DIRECTORY if DEBIAN_DIRECTORY.is_dir() else _download_fashion_mnist()
    return _read_split(Path(directory), "train"), _read_split(Path(directory), "t10k")


def load_digits() -> tuple[Split, Split]:
    """Returns scikit-learn's 8 × 8 digits, which need no download. Every fifth is a test image."""
    from sklearn import datasets

    pixels, targets = datasets.load_digits(return_X_y=True)
    images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 8 - 1
    labels = torch.tensor(targets, dtype=torch.int64)
    held_out = torch.arange(len(labels)) % 5 == 0
    return Split(images[~held_out], labels[~held_out]), Split(images[held_out], labels[held_out])


def load_data_set(name: str) -> tuple[Split, Split]:
    """`name` is one of those in `DATA_SET_HELP`."""
    if name == "digits":
        return load_digits()
    return load_fashion_mnist(None if name == "fashion-mnist" else Path(name))


def scale_pixels(data: Split) -> Split:
    """Scales to the range from 0 to 1, in which certified radii are usually quoted."""
    return Split((data.images + 1) * (128 / 255), data.labels)


def resize_to_rgb(images: Tensor, size: int) -> Tensor:
    return F.interpolate(images, size, mode="bilinear").expand(-1, 3, -1, -1)


def iterate_batches(sample_count: int, batch_size: int) -> Iterator[Tensor]:
    """Yields the indices of full batches, reshuffled in every epoch."""
    while True:
        batches = torch.randperm(sample_count).split(batch_size)
        yield from batches[: max(1, sample_count // batch_size)]


@torch.no_grad()
def compute_accuracy(model: nn.Module, data: Split) -> float:
    """Returns the accuracy in eval mode, in percent."""
    was_training = model.training
    model.eval()
    predictions = torch.cat([model(images).argmax(1) for images in data.images.split(250)])
    model.train(was_training)
    return round(100 * (predictions == data.labels).double().mean().item(), 2)


def _download_fashion_mnist() -> Path:
    from torchvision.datasets import FashionMNIST

    try:
        FashionMNIST(str(DOWNLOAD_DIRECTORY), download=True)
    except (OSError, RuntimeError) as error:
        raise FileNotFoundError(
            "could not download Fashion-MNIST: name a directory that holds its four idx files, or "
            "install Debian's dataset-fashion-mnist"
        ) from error
    return DOWNLOAD_DIRECTORY


def _read_split(directory: Path, prefix: str) -> Split:
    images = _read_idx(_find_file(directory, f"{prefix}-images-idx3-ubyte"), rank=3)
    labels = _read_idx(_find_file(directory, f"{prefix}-labels-idx1-ubyte"), rank=1)
    if len(images) != len(labels):
        raise ValueError(f"{directory} has {len(images)} {prefix} images but {len(labels)} labels")
    return Split(images.unsqueeze(1).float().div_(128).sub_(1), labels.long())


def _find_file(directory: Path, name: str) -> Path:
    for candidate in (directory, directory / "raw", directory / "FashionMNIST" / "raw"):
        for path in (candidate / name, candidate / f"{name}.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(f"found no {name} or {name}.gz in {directory} or its FashionMNIST/raw")


def _read_idx(path: Path, rank: int) -> Tensor:
    data = path.read_bytes()
    if path.suffix == ".gz":
        try:
            data = gzip.decompress(data)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"{path} is truncated or damaged: {error}") from None
    start = 4 + 4 * rank
    if len(data) < start or data[:4] != bytes([0, 0, 8, rank]):
        raise ValueError(f"{path} lacks the header of a {rank}-dimensional idx file of bytes")
    shape = struct.unpack(f">{rank}I", data[4:start])
    if len(data) - start != math.prod(shape):
        raise ValueError(
            f"{path} is truncated or damaged: its header specifies {math.prod(shape)} bytes of "
            f"data, and it holds {len(data) - start}"
        )
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)[start:].view(shape)
