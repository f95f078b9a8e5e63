"""The framework examples, and the frameworks' optimiser wrappers, against the real libraries."""

import importlib
import re

import pytest
import torch
from oracles import compute_true_norm
from support import (
    INF,
    assert_same,
    assert_unchanged,
    make_constrained_training,
    make_input_batch,
    make_optimizer,
    make_small_model,
)
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader, TensorDataset
from worlds import TWO, assert_norm_at_cap, assert_same_on_every_rank, parametrize_world

import lipkern


@pytest.fixture
def example():
    def load(name, *needs):
        for need in ("sklearn", *needs):
            pytest.importorskip(need)
        return importlib.import_module(name)

    return load


@pytest.fixture
def run_example(monkeypatch, capsys, tmp_path):
    def run(module, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr("sys.argv", ["example", *arguments])
        module.main()
        return float(re.search(r"test accuracy ([\d.]+)%", capsys.readouterr().out)[1])

    return run


@pytest.fixture
def accelerator():
    accelerate = pytest.importorskip("accelerate")
    yield lambda **options: accelerate.Accelerator(cpu=True, **options)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def compute_max_row_sum(layer):
    return layer.weight.detach().double().flatten(1).abs().sum(1).max().item()


def test_the_lightning_example_learns_in_mixed_precision(example, run_example):
    module = example("lightning_digits", "lightning")
    assert run_example(module, "--epochs", "3", "--precision", "bf16-mixed") > 85


def test_lightning_keeps_the_caps_and_resumes_exactly(example, tmp_path):
    module = example("lightning_digits", "lightning")
    data = DataLoader(TensorDataset(torch.randn(32, 1, 8, 8), torch.arange(32) % 10), 8)

    def fit(epochs, seed, checkpoint=None):
        torch.manual_seed(seed)
        model = module.Classifier(cap=0.5)
        trainer = module.lightning.Trainer(
            max_epochs=epochs,
            accelerator="cpu",
            accumulate_grad_batches=2,
            barebones=True,
            default_root_dir=tmp_path,
            limit_val_batches=0,
        )
        trainer.fit(model, data, ckpt_path=checkpoint)
        return trainer, model

    fit(1, seed=0)[0].save_checkpoint(tmp_path / "half.ckpt")
    resumed, uninterrupted = fit(2, 1, tmp_path / "half.ckpt")[1], fit(2, seed=0)[1]
    assert_same(resumed.state_dict(), uninterrupted.state_dict())
    assert_same(resumed.constraint.state_dict(), uninterrupted.constraint.state_dict())
    assert max(compute_max_row_sum(resumed.net[i]) for i in (0, 3, 6)) == pytest.approx(
        0.5, rel=1e-5
    )


@pytest.mark.parametrize("framework", ["lightning", "fabric", "accelerate"])
def test_a_constraint_attaches_to_a_wrapper(framework, request):
    model = make_small_model()
    optimizer = make_optimizer("Adam", model.parameters())
    if framework == "accelerate":
        model, wrapper = request.getfixturevalue("accelerator")().prepare(model, optimizer)
    elif framework == "fabric":
        model, wrapper = (
            pytest.importorskip("lightning").Fabric(accelerator="cpu").setup(model, optimizer)
        )
    else:
        lightning = pytest.importorskip("lightning")
        trainer = lightning.Trainer(accelerator="cpu", barebones=True)
        trainer.strategy.connect(lightning.LightningModule())
        trainer.strategy.lightning_module.trainer = trainer
        trainer.strategy.optimizers = [optimizer]
        wrapper = trainer.strategy.lightning_module.optimizers()
    assert wrapper is not optimizer
    handle = lipkern.Constraint(model, 0.25, INF).attach(wrapper)
    layer = list(model.modules())[-1]
    model(make_input_batch()).sum().backward()
    wrapper.step()
    assert compute_max_row_sum(layer) == pytest.approx(0.25)
    handle.remove()
    wrapper.step()
    assert compute_max_row_sum(layer) > 0.26


def test_accelerate_projects_only_on_the_steps_that_it_takes(accelerator):
    runner = accelerator(gradient_accumulation_steps=2)
    runner.scaler = torch.amp.GradScaler("cpu")
    model, optimizer, constraint = make_constrained_training(INF)
    model, wrapper = runner.prepare(model, optimizer)

    def batch(factor=1.0):
        with runner.accumulate(model):
            runner.backward(model(make_input_batch()).sum() * factor)
            wrapper.step()
            wrapper.zero_grad()

    with assert_unchanged(list(model.parameters()), constraint):
        batch()
        batch(INF)
        batch()
    batch()
    assert compute_max_row_sum(model[5]) == pytest.approx(0.25)
    assert {state["step"].item() for state in optimizer.state.values()} == {1}


@parametrize_world(TWO)
def test_parameters_may_be_swapped_for_shards_as_accelerate_does(world):
    model, optimizer, _ = make_constrained_training(INF, seed=None)
    torch.distributed.fsdp.fully_shard(model, mesh=world.mesh)
    optimizer.param_groups[0]["params"] = list(model.parameters())
    model(make_input_batch()).sum().backward()
    optimizer.step()
    assert isinstance(model[5].weight, DTensor)
    assert compute_true_norm(model[5].weight.full_tensor(), INF) == pytest.approx(0.25)
    assert_same_on_every_rank(optimizer.param_groups[0]["seed"])


@pytest.mark.parametrize(
    "switch", [{}, {"fused": True}, {"fused": False}, {"foreach": True}], ids=str
)
def test_torchs_switches_select_where_to_unscale(switch):
    weight, scaler = nn.Parameter(torch.zeros(3)), torch.amp.GradScaler("cpu", init_scale=8)
    optimizer = make_optimizer("SGD", [weight], lr=1, sigma=0, **switch)
    scaler.scale(weight.sum()).backward()
    scaler.step(optimizer)
    assert weight.tolist() == [-1] * 3
    assert weight.grad.tolist() == [8 if switch.get("fused") else 1] * 3


def test_the_trainer_example_learns_keeps_the_caps_and_resumes_exactly(
    example, run_example, tmp_path, accelerator
):
    module = example("huggingface_trainer", "transformers", "accelerate")
    assert run_example(module, "--epochs", "4", "--output", "unbroken") > 60
    half, end = (tmp_path / "unbroken" / f"checkpoint-{steps}" for steps in (69, 92))
    model = module.train_model(tmp_path / "resumed", 4, half)[0].model.cpu()
    norms = [compute_true_norm(m, 2) for m in model.modules() if isinstance(m, nn.Linear)]
    assert_norm_at_cap(max(norms), module.CAP, 2)
    if not torch.cuda.is_available():  # Attention's backward pass is not deterministic there.
        assert_same(model.state_dict(), type(model).from_pretrained(end).state_dict())


@pytest.mark.download
def test_fine_tuning_stays_within_the_pretrained_norms(example, run_example, monkeypatch):
    module = example("finetune_resnet", "timm")
    finetune, seen = module.finetune_model, []

    def measured(model, *arguments):
        layers = [m for m in model.modules() if isinstance(m, (nn.Conv2d, nn.BatchNorm2d))]

        def norms():
            return [
                compute_max_row_sum(m)
                if isinstance(m, nn.Conv2d)
                else compute_true_norm(m, INF, (1, 1))
                for m in layers
            ]

        before, constraint = norms(), finetune(model, *arguments)
        seen.extend(after / first for after, first in zip(norms(), before, strict=True))
        return constraint

    monkeypatch.setattr(module, "finetune_model", measured)
    assert run_example(module, "--digits", "--steps", "30") > 60
    assert len(seen) == 40
    assert max(seen) == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize("name", ["Adam", "RMSprop", "SGD"])
def test_accelerate_sees_a_skipped_step_and_skips_the_scheduler(accelerator, name):
    runner = accelerator()
    runner.scaler = torch.amp.GradScaler("cpu")
    model = make_small_model()
    optimizer = make_optimizer(name, model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model, optimizer, scheduler = runner.prepare(model, optimizer, scheduler)
    for factor, is_skipped, lr in ((INF, True, 0.01), (1.0, False, 0.005)):
        optimizer.zero_grad()
        runner.backward(model(make_input_batch()).sum() * factor)
        optimizer.step(), scheduler.step()
        assert (optimizer.step_was_skipped, scheduler.get_last_lr()) == (is_skipped, [lr])


def test_lightning_clips_gradients_in_mixed_precision():
    plugins = pytest.importorskip("lightning.pytorch.plugins")
    weight = nn.Parameter(torch.zeros(4))
    weight.grad = torch.ones(4)
    plugins.MixedPrecision("bf16-mixed", "cpu").clip_gradients(
        make_optimizer("Adam", [weight]), 1.0
    )
    assert weight.grad.norm().item() == pytest.approx(1, rel=1e-5)


def test_a_wrapper_inside_accelerate_keeps_the_caps(accelerator):
    runner = accelerator()
    runner.scaler = torch.amp.GradScaler("cpu")
    model = make_small_model()
    lookahead = pytest.importorskip("timm.optim").Lookahead(
        make_optimizer("SGD", model.parameters()), k=2
    )
    model, optimizer = runner.prepare(model, lookahead)
    lipkern.Constraint(model, 0.25, INF).attach(optimizer)
    for _ in range(4):
        runner.backward(model(make_input_batch()).sum())
        optimizer.step()
        assert compute_max_row_sum(model[5]) <= 0.25


@pytest.mark.download
def test_a_transformer_is_fine_tuned_under_caps_and_logged(example, monkeypatch, tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    module = example("finetune_transformers", "timm")
    splits = [type(split)(*(x[:32] for x in split)) for split in module.load_digits()]
    monkeypatch.setattr(module, "load_digits", lambda: splits)
    monkeypatch.setattr(module, "IMAGE_SIZE", 16)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example", "vit", "--digits", "--steps", "12"])
    module.main()
    losses = re.search(r"pretrained (.*), uncapped (.*), capped (.*)", capsys.readouterr().out)
    before, uncapped, capped = map(float, losses.groups())
    assert capped < before and capped == pytest.approx(uncapped, rel=0.05)
    log = EventAccumulator(str(tmp_path / "runs/vit/capped")).Reload()
    norms, caps = (log.Scalars(f"{x}/blocks.0.attn.qkv") for x in ("norm", "cap"))
    assert [x.value for x in norms] == pytest.approx([caps[0].value] * 2, rel=0.01)
