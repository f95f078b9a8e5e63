"""Trains a network of orthogonal convolutions on Fashion-MNIST, certifies it and attacks it.

    python examples/certified_accuracy.py [--epochs 3] [--digits]

The radii are ℓ2 distances between images with pixels from 0 to 1.
"""

import argparse

import torch
from common.certified_attack import find_robust_images
from common.image_data import Split, iterate_batches, load_digits, load_fashion_mnist, scale_pixels
from torch import nn
from torch.optim.lr_scheduler import OneCycleLR
from tqdm import trange

import lipkern
from lipkern.nn import GroupSort, PairMarginLoss, init_orthogonal_

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--data", help="a directory with Fashion-MNIST's idx files")
parser.add_argument("--digits", action="store_true", help="use scikit-learn's small digits")
parser.add_argument("--epochs", type=int, default=3)
parser.add_argument("--seed", type=int, default=1)
args = parser.parse_args()
if args.epochs < 1:
    parser.error("--epochs must be at least 1")
torch.manual_seed(args.seed)

training, test = map(scale_pixels, load_digits() if args.digits else load_fashion_mnist(args.data))
mean = training.images.mean(0)  # Centring speeds up training, and changes no distance.
training, test = (Split(images - mean, labels) for images, labels in (training, test))

features = nn.Sequential(
    *(nn.Conv2d(1, 8, 2, stride=2), GroupSort(), nn.Conv2d(8, 8, 3, padding=1), GroupSort()),
    *(nn.Conv2d(8, 32, 2, stride=2), GroupSort(), nn.Conv2d(32, 32, 3, padding=1), GroupSort()),
).to(memory_format=torch.channels_last)
dense = nn.Sequential(nn.Flatten(), nn.Linear(2 * mean.numel(), 256), GroupSort())
head = nn.Linear(256, 10)  # It needs no cap, since the radii do not depend on its scale.
model = init_orthogonal_(nn.Sequential(features, dense, head))
for layer in features[2::4]:  # The identity is orthogonal, and loses nothing at the borders.
    nn.init.dirac_(layer.weight)

groups = [{"params": part.parameters()} for part in model]
optimizer = torch.optim.Adam(groups, betas=(0.8, 0.95), fused=True)
lipkern.Constraint(model[:-1], 1.0, p=2, equality=True).attach(optimizer)
criterion = PairMarginLoss(margin=0.55)

batches = iterate_batches(len(training.labels), 512)
step_count = args.epochs * len(training.labels) // 512
options = {"pct_start": 0.1, "anneal_strategy": "linear", "cycle_momentum": False}
scheduler = OneCycleLR(optimizer, [0.02, 7e-3, 7e-3], step_count, **options)
for _, batch in zip(trange(step_count), batches, strict=False):
    optimizer.zero_grad()
    criterion(model(training.images[batch]), training.labels[batch], head.weight).backward()
    optimizer.step()
    scheduler.step()

model.eval().requires_grad_(False)
certificate = lipkern.certify(model, test.images[:1], p=2, search_steps=0)
logits = model(test.images)
radii = certificate.compute_radii(logits).where(logits.argmax(1) == test.labels, 0)
for radius in (0, 0.5):
    is_certified, is_robust = radii > radius, find_robust_images(model, test, radius, p=2)
    if (is_certified & ~is_robust).any():
        raise RuntimeError(f"PGD flipped a prediction that is certified at radius {radius}")
    certified, robust = is_certified.float().mean(), is_robust.float().mean()
    print(f"radius {radius}: {certified:.1%} certified, {robust:.1%} correct under attack")
