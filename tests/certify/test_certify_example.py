"""The certified-accuracy example, and the loader it shares with the other examples."""

import gzip
import importlib
import math
import re
import struct

import pytest
import torch

from examples.common import certified_attack as attack
from examples.common import certified_task as task
from examples.common import certified_training as recipe
from examples.common.image_data import load_digits, load_fashion_mnist


@pytest.mark.extended
def test_caps_increase_certified_accuracy(tmp_path, monkeypatch, capsys):
    plot = tmp_path / "plot.png"
    monkeypatch.setattr("sys.argv", ["example", "--digits", "--epochs", "12", "--plot", str(plot)])
    importlib.import_module("certified_accuracy").main()
    rows = re.findall(r"^ *0\.5 +([\d.]+) +[\d.]+$", capsys.readouterr().out, re.MULTILINE)
    capped, plain = map(float, rows)
    assert capped > plain + 10
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("p", [2, math.inf])
def test_pgd_flips_no_certified_point(p):
    training, test = map(task.scale_pixels, load_digits())
    progress = torch.linspace(0.01, 0.99, 60).tolist()
    model = recipe.train_capped(training, p, recipe.DEFAULT_SETTINGS[p], progress)
    radii = task.certify_images(model, test, p)
    is_certified = radii > 0
    assert is_certified.float().mean() > 0.8
    # Each point is attacked at its own radius, less the float32 forward pass's rounding.
    assert attack.find_robust_images(model, test, 0.9999 * radii, p, 20)[is_certified].all()
    # The attack is strong enough to expose radii that are too large.
    factor = 1.3 if p == 2 else 5
    is_robust = attack.find_robust_images(model, test, factor * radii, p, 20)
    assert is_robust[is_certified].float().mean() < 0.5


def write_idx_files(directory, zipped):
    directory.mkdir(parents=True, exist_ok=True)
    contents = {
        "images-idx3": struct.pack(">4I", 0x803, 2, 28, 28) + bytes([0] * 784 + [192] * 784),
        "labels-idx1": struct.pack(">2I", 0x801, 2) + bytes([3, 9]),
    }
    for prefix in ("train", "t10k"):
        for name, data in contents.items():
            path = directory / f"{prefix}-{name}-ubyte{'.gz' * zipped}"
            path.write_bytes(gzip.compress(data) if zipped else data)


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("subdirectory", ["", "FashionMNIST/raw"])
def test_fashion_mnist_loads_from_directory(tmp_path, zipped, subdirectory):
    write_idx_files(tmp_path / subdirectory, zipped)
    for images, labels in load_fashion_mnist(tmp_path):
        assert torch.equal(images, torch.tensor([-1, 0.5]).view(2, 1, 1, 1).expand(2, 1, 28, 28))
        assert labels.tolist() == [3, 9]

    (path,) = tmp_path.rglob("t10k-images*")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"t10k-images.*truncated"):
        load_fashion_mnist(tmp_path)
    path.unlink()
    with pytest.raises(FileNotFoundError, match="t10k-images"):
        load_fashion_mnist(tmp_path)
