"""Prints `certify`'s CPU time on one thread for full-size networks, and how tight its bounds are.

python bench/certify_networks.py pretrained_resnet18  # needs timm, and downloads its weights
python bench/certify_networks.py                      # all networks: several minutes
"""

import argparse
import itertools
import math
import statistics
import time

import timm
import torch
from torch import nn
from torchvision import models

from lipkern import certify


def build_dcgan_generator() -> nn.Module:
    layers = [nn.ConvTranspose2d(100, 512, 4, bias=False)]
    for fan_in, fan_out in ((512, 256), (256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(fan_in), nn.ReLU(True)]
        layers += [nn.ConvTranspose2d(fan_in, fan_out, 4, 2, 1, bias=False)]
    return nn.Sequential(*layers, nn.Tanh())


def build_dcgan_critic() -> nn.Module:
    layers = [nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)]
    for width in (64, 128, 256):
        layers += [nn.Conv2d(width, 2 * width, 4, 2, 1, bias=False)]
        layers += [nn.BatchNorm2d(2 * width), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*layers, nn.Conv2d(512, 1, 4, bias=False), nn.Sigmoid())


IMAGE_SHAPE = (1, 3, 224, 224)
ARCHITECTURES = {
    "pretrained_resnet18": (lambda: timm.create_model("resnet18.a1_in1k", True), IMAGE_SHAPE),
    "resnet50": (models.resnet50, IMAGE_SHAPE),
    "vgg16": (models.vgg16, IMAGE_SHAPE),
    "densenet121": (models.densenet121, IMAGE_SHAPE),
    "mobilenet_v2": (models.mobilenet_v2, IMAGE_SHAPE),
    "dcgan_generator": (build_dcgan_generator, (1, 100, 1, 1)),
    "dcgan_critic": (build_dcgan_critic, (1, 3, 64, 64)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("networks", nargs="*", choices=ARCHITECTURES, help="by default all")
    parser.add_argument("--search-steps", type=int, help="by default, as `certify` chooses")
    args = parser.parse_args()
    if args.search_steps is not None and args.search_steps < 0:
        parser.error("--search-steps must not be negative")
    torch.set_num_threads(1)
    certify(nn.Tanh(), torch.zeros(1), 2)  # This keeps lazy imports out of the timings.
    print("| Network | p | CPU seconds | Lower | Upper | Layers' upper ÷ lower: median | Largest |")
    print("| --- " * 7 + "|")
    for name, p in itertools.product(args.networks or ARCHITECTURES, (1, 2, math.inf)):
        torch.manual_seed(0)
        build, shape = ARCHITECTURES[name]
        model, start = build(), time.process_time()
        result = certify(
            model, torch.randn(shape), p, search_steps=args.search_steps, progress=False
        )
        seconds = time.process_time() - start
        ratios = [x.upper / x.lower for x in result.layers.values() if x.kind != "batch_norm"]
        values = seconds, result.lower, result.upper, statistics.median(ratios), max(ratios)
        print(f"| {name} | {p} | {' | '.join(f'{value:.4g}' for value in values)} |", flush=True)


if __name__ == "__main__":
    main()
