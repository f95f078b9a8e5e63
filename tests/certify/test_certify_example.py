"""The certified-accuracy example, and the loader it shares with the other examples."""

import gzip
import re
import runpy
import struct

import pytest
import torch

from examples.common.image_data import load_fashion_mnist


@pytest.mark.extended
def test_example_certifies_digits(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["example", "--digits", "--epochs", "8"])
    runpy.run_module("certified_accuracy")
    rows = re.findall(r"([\d.]+)% certified, ([\d.]+)% correct", capsys.readouterr().out)
    (clean, _), (certified, robust) = ([float(x) for x in row] for row in rows)
    assert clean > 85
    assert 50 < certified <= robust < clean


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
