"""`Constraint` in one process."""

import copy
import math
import pickle
import re
import warnings
from collections import OrderedDict

import pytest
import torch
from oracles import compute_true_norm, randomize_parameters
from support import (
    INF,
    absolute_sums,
    assert_norms_at_cap,
    assert_same,
    assert_unchanged,
    every_p,
    make_constrained_training,
    make_input_batch,
    make_optimizer,
    make_small_model,
    parse_table_rows,
    randn,
    run_steps,
    take_snapshot,
)
from torch import nn
from torch.nn.utils import parametrizations, prune

from lipkern import BATCH_NORM, CONV, Constraint

pytestmark = pytest.mark.filterwarnings("error:lipkern cannot cap")

SIZES = {"0": (6, 6), "1": (1, 1), "4": None, "5": None}


class Head(nn.Linear):
    pass


class Standardised(nn.Linear):
    def forward(self, x):
        return nn.functional.linear(x, self.weight / self.weight.std())


def make_named_model(**modules):
    return randomize_parameters(nn.Sequential(OrderedDict(modules)))


def make_nested_model():
    body = make_named_model(
        fc1=nn.Linear(9, 9), fc2=nn.Linear(9, 9), up=nn.ConvTranspose1d(4, 4, 3)
    )
    return make_named_model(
        conv=nn.Conv2d(3, 4, 3), bn=nn.BatchNorm2d(40), body=body, head=Head(9, 9)
    )


def measure_effective_caps(model, max_norm):
    """From what projection does to weights that are far too large."""
    constraint = Constraint(model, max_norm, INF)
    for param in model.parameters():
        param.data.mul_(100)
    before = take_snapshot(dict(model.named_parameters()))[0]
    constraint.project()
    changed = {k for k, v in model.named_parameters() if not torch.equal(v, before[k])}
    assert len(changed) == len(constraint.norms())
    return {name: round(norm, 3) for name, norm in constraint.norms().items()}


def compute_true_norms(model, p):
    return {
        name: compute_true_norm(model.get_submodule(name), p, size) for name, size in SIZES.items()
    }


@absolute_sums
def test_each_step_is_the_papers_projection_of_the_unconstrained_step(device, p):
    model, optimizer, constraint = make_constrained_training(p, device, method="rescale")
    model_copy = make_small_model(device)
    unconstrained = make_optimizer("Adam", model_copy.parameters())
    for seed in range(3):
        run_steps(optimizer, [seed]), run_steps(unconstrained, [seed])
        for name, norm in compute_true_norms(model_copy, p).items():
            model_copy.get_submodule(name).weight.data /= max(1, norm / 0.25)
        torch.testing.assert_close(
            model.state_dict(), model_copy.state_dict(), rtol=1e-5, atol=1e-6
        )
    assert_same(optimizer.state_dict(), unconstrained.state_dict())
    assert constraint.norms() == pytest.approx(compute_true_norms(model, p), rel=2e-6)


@every_p
def test_constructing_and_inspecting_change_nothing(p):
    model = make_small_model().insert(3, nn.Dropout())
    classes, state = [type(module) for module in model.modules()], torch.get_rng_state()
    with assert_unchanged(model):
        constraint = Constraint(model, 0.25, p, example_input=make_input_batch())
        assert min(constraint.norms().values()) > 0.25
        assert "Conv2d" in str(constraint)
    assert_same(torch.get_rng_state(), state)
    assert [type(module) for module in model.modules()] == classes
    assert all(module.training for module in model.modules())
    assert b"lipkern" not in pickle.dumps(model)


LINEARS = ("body.fc1", "body.fc2", "head")


@pytest.mark.parametrize(
    ("max_norm", "expected"),
    [
        (2, dict.fromkeys(("conv", "bn", "body.up", *LINEARS), 2)),
        ({CONV: 1, BATCH_NORM: 2}, {"conv": 1, "body.up": 1, "bn": 2}),
        ({(nn.Conv2d, Head, "bn"): 3}, {"conv": 3, "head": 3, "bn": 3}),
        ({Head: 2, nn.Linear: 1}, {"body.fc1": 1, "body.fc2": 1, "head": 2}),
        ({nn.Linear: 1, Head: None}, {"body.fc1": 1, "body.fc2": 1}),
        ({"body.*": 2, nn.Linear: 1}, {"body.fc1": 2, "body.fc2": 2, "body.up": 2, "head": 1}),
        ({"body.*": 1, "*fc2": 2}, {"body.fc1": 1, "body.fc2": 2, "body.up": 1}),
        ({"*fc2": 2, "body.*": 1}, {"body.fc1": 1, "body.fc2": 1, "body.up": 1}),
        ({"body.fc1": 3, "body.fc?": 1}, {"body.fc1": 3, "body.fc2": 1}),
        ({"body.*": None, nn.Module: 4}, {"conv": 4, "bn": 4, "head": 4}),
    ],
)
def test_keys_and_their_precedence(max_norm, expected):
    assert measure_effective_caps(make_nested_model(), max_norm) == expected


def test_names_omit_the_prefixes_of_wrappers():
    model = make_nested_model()
    model.body = torch.compile(model.body, backend="eager")
    wrapped = torch.compile(nn.DataParallel(model), backend="eager")
    assert measure_effective_caps(wrapped, {"body.fc1": 1, "head": 2}) == {"body.fc1": 1, "head": 2}


def test_a_child_that_is_only_named_module_keeps_its_name():
    assert measure_effective_caps(make_named_model(module=nn.Linear(3, 3)), {"module": 1}) == {
        "module": 1
    }


def test_a_model_that_is_one_layer():
    assert measure_effective_caps(randomize_parameters(nn.Linear(3, 3)), 1) == {"": 1}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"max_norm": {"haed": 1}}, ValueError, "'haed' matches no layer; the layers are 'conv'"),
        ({"max_norm": {"haed": None, CONV: 1}}, ValueError, "'haed' matches no layer"),
        ({"max_norm": {"body": 1}}, ValueError, r"use 'body\.\*'"),
        ({"max_norm": {"head.wieght": 1}}, ValueError, "matches no layer"),
        *[
            ({"max_norm": x}, ValueError, "no layer to cap")
            for x in ({}, {"*": None}, {nn.Conv3d: 1})
        ],
        *[({"max_norm": x}, ValueError, "positive") for x in (0, -1.0, math.nan, {"head": 0})],
        *[
            ({"max_norm": x}, TypeError, "must be a number")
            for x in (None, "1", [1.0], {CONV: True})
        ],
        ({"max_norm": {nn.ReLU: 1}}, TypeError, "ReLU cannot be capped"),
        ({"max_norm": {3: 1}}, TypeError, "classes or names"),
        ({"p": 3}, ValueError, "p must be"),
        ({"iterations": 0}, ValueError, "iterations"),
        ({"model": [nn.Linear(2, 2)]}, TypeError, "must be an nn.Module"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        Constraint(**{"model": make_nested_model(), "max_norm": 1.0, "p": 1} | arguments)


@every_p
def test_a_tied_weight_is_scaled_once_to_its_tightest_cap(device, p):
    model = make_named_model(a=nn.Linear(8, 8), b=nn.Linear(8, 8), c=nn.Linear(8, 8)).to(device)
    model.b.weight, model.again = model.a.weight, model.c
    constraint = Constraint(model, {"a": 2, "b": 1.5, "c": 3, "again": 0.5}, p)
    constraint.project()
    assert [compute_true_norm(x, p) for x in (model.a, model.c)] == pytest.approx(
        [1.5, 0.5], rel=1e-4
    )


def test_an_embedding_tied_to_a_capped_head_needs_no_warning():
    model = make_named_model(embed=nn.Embedding(9, 4), head=nn.Linear(4, 9))
    model.head.weight = model.embed.weight
    Constraint(model, {nn.Linear: 1.0}, 1).project()
    assert compute_true_norm(model.embed.weight, 1) == pytest.approx(1)


def test_layers_that_are_skipped_are_listed_with_the_reason():
    model = make_named_model(
        capped=nn.Linear(4, 4),
        frozen=nn.Linear(4, 4).requires_grad_(False),
        plain=nn.BatchNorm1d(4, affine=False),
        local=nn.BatchNorm1d(4, track_running_stats=False),
        excused=nn.Linear(4, 4),
        conv=nn.Conv1d(4, 4, 1),
        embed=nn.Embedding(4, 4),
    )
    caps = {nn.Linear: 0.1, BATCH_NORM: 0.1, "excused": None, nn.Embedding: None}
    constraint = Constraint(model, caps, 1)
    with assert_unchanged(model[1:]):
        constraint.project()
    assert list(constraint.norms()) == ["capped"]
    assert {
        name: row[-1] for name, row in parse_table_rows(constraint).items() if len(row) == 2
    } == {
        "left alone": "reason",
        "frozen.weight": "frozen",
        "plain": "no γ",
        "local.weight": "no running statistics",
        "excused.weight": "its cap is None",
        "conv.weight": "no key matches",
        "embed.weight": "its cap is None",
    }


@every_p
def test_freezing_and_unfreezing_take_effect_immediately(p):
    model = make_small_model()
    model[0].requires_grad_(False)
    constraint = Constraint(model, 0.25, p, example_input=make_input_batch())
    model[4].requires_grad_(False)
    with assert_unchanged(model[0], model[4]):
        constraint.project()
    model.requires_grad_(True)
    constraint.project()
    assert_norms_at_cap(compute_true_norms(model, p), p)
    model.requires_grad_(False)[5].weight.mul_(3)
    with assert_unchanged(model):
        constraint.project()
    assert constraint.norms() == {}


def test_unknown_weight_matrices_get_one_warning_that_names_them():
    model = make_named_model(
        bag=nn.EmbeddingBag(4, 4), pair=nn.Bilinear(2, 2, 2), slope=nn.PReLU(4), fc=nn.Linear(4, 4)
    )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        constraint = Constraint(model, 1.0, 1)
        constraint.project()
    (warning,) = caught
    assert re.findall(r"'([\w.]+)'", str(warning.message)) == ["bag.weight", "pair.weight"]
    assert warning.filename == __file__
    assert list(constraint.norms()) == ["fc"]


RECOMPUTED = {
    "weight_norm": parametrizations.weight_norm,
    "spectral_norm": parametrizations.spectral_norm,
    "hooked_spectral_norm": nn.utils.spectral_norm,
    "pruning": lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
}


@pytest.mark.parametrize("recompute", RECOMPUTED.values(), ids=RECOMPUTED)
def test_a_recomputed_weight_is_an_error_also_when_added_later(recompute):
    model = make_named_model(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    earlier = Constraint(model, 1.0, 1)
    earlier.project()
    recompute(model.b)
    for call in (lambda: Constraint(model, 1.0, 1), earlier.project):
        with pytest.raises(ValueError, match="layer 'b' is computed"):
            call()
    assert list(Constraint(model, {"a": 1.0}, 1).norms()) == ["a"]


def test_a_subclass_with_its_own_forward_must_be_named():
    def model():
        return make_named_model(odd=Standardised(4, 4))

    for max_norm in (1.0, {nn.Linear: 1.0}):
        with pytest.raises(ValueError, match="'odd' is a Standardised, whose own forward"):
            Constraint(model(), max_norm, 1)
    for key in ("odd", Standardised):
        assert measure_effective_caps(model(), {key: 1}) == {"odd": 1}


@pytest.mark.parametrize("lazy", [lambda: nn.LazyLinear(4), nn.LazyBatchNorm1d])
def test_lazy_layers_need_a_forward_pass_first(lazy):
    model = nn.Sequential(nn.Linear(4, 4), lazy())
    with pytest.raises(ValueError, match="run a forward pass first"):
        Constraint(model, 1.0, 1)
    assert list(Constraint(model, {"0": 1.0}, 1).norms()) == ["0"]
    model(randn(2, 4))
    assert list(Constraint(model, 1.0, 1).norms()) == ["0", "1"]


def test_errors_name_the_layer_and_leave_the_others_unwritten():
    model = make_nested_model()
    constraint = Constraint(model, 0.1, 1)
    model.head.weight.data = torch.ones(9).expand(9, 9)
    with (
        assert_unchanged(model),
        pytest.raises(ValueError, match="layer 'head' has elements that share"),
    ):
        constraint.project()


@pytest.mark.parametrize("make", [torch.optim.SGD, torch.optim.AdamW, torch.optim.Rprop])
def test_attaching_to_torchs_optimisers_and_removing(make):
    model = make_small_model()
    optimizer = make(model.parameters(), lr=0.05)
    handle = Constraint(model, 0.25, 1).attach(optimizer)
    run_steps(optimizer, 1)
    assert_norms_at_cap(compute_true_norms(model, 1), 1)
    handle.remove()
    run_steps(optimizer, 3)
    assert min(compute_true_norms(model, 1).values()) > 0.26
    with pytest.raises(TypeError, match="got Sequential"):
        Constraint(model, 0.25, 1).attach(model)


def test_the_table_gives_norm_cap_and_hit_rate(device):
    model = make_named_model(a=nn.Linear(2, 1), b=nn.Linear(2, 1)).to(device)
    constraint = Constraint(model, {"a": 3, "b": 5}, INF)
    assert parse_table_rows(constraint)["a"][-1] == "-"
    for size in (1, 2, 4, 2.25):
        for layer in model:
            nn.init.constant_(layer.weight, size)
        constraint.project()
    assert parse_table_rows(constraint) == {
        "layer": ["kind", "linf norm", "cap", "hit"],
        "a": ["Linear", "3", "3", "75%"],
        "b": ["Linear", "4.5", "5", "25%"],
    }


def replace_data(model):
    for param in model.parameters():
        param.data = param.data.clone()


CHANGES = {
    "double": lambda model: model.double(),
    "channels_last": lambda model: model.to(memory_format=torch.channels_last),
    "load": lambda model: model.load_state_dict(make_small_model().state_dict()),
    "assign": lambda model: model.load_state_dict(take_snapshot(model)[0], assign=True),
    "data": replace_data,
    "variance": lambda model: setattr(model[1], "running_var", model[1].running_var / 9),
}


@every_p
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_it_keeps_working_when_the_tensors_are_replaced(p, change):
    model, _, constraint = make_constrained_training(p)
    constraint.project()
    change(model)
    for param in model.parameters():
        param.data.mul_(2)
    constraint.project()
    assert_norms_at_cap(compute_true_norms(model, p), p)
    assert {row[-1] for name, row in parse_table_rows(constraint).items() if name in SIZES} == {
        "100%"
    }


def test_a_model_that_starts_on_the_meta_device():
    model = make_small_model("meta")
    constraint = Constraint(model, 0.25, 1)
    model.to_empty(device="cpu").load_state_dict(make_small_model().state_dict())
    constraint.project()
    assert_norms_at_cap(compute_true_norms(model, 1), 1)


@every_p
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_the_whole_training_continues_once_attached(p, clone):
    parts = make_constrained_training(p)
    run_steps(parts[1], 2)
    _, optimizer, constraint = copies = clone(parts)
    constraint.attach(optimizer)
    with assert_unchanged(*parts):
        run_steps(optimizer, [2, 3])
    run_steps(parts[1], [2, 3])
    assert_same(take_snapshot(*copies), take_snapshot(*parts))


def test_a_constrained_model_copies_and_compiles_as_a_plain_one():
    model, optimizer, _ = make_constrained_training(1)
    compiled, model_copy = torch.compile(model.eval(), backend="eager"), copy.deepcopy(model)
    assert_same(compiled(make_input_batch()), model_copy(make_input_batch()))
    with assert_unchanged(model_copy):
        run_steps(optimizer, 1)
    model_copy.load_state_dict(model.state_dict())
    assert_same(compiled(make_input_batch()), model_copy(make_input_batch()))


@every_p
def test_a_first_projection_in_inference_mode(p):
    model, optimizer, constraint = make_constrained_training(p)
    with torch.inference_mode():
        constraint.project()
    run_steps(optimizer, 2)
    assert_norms_at_cap(compute_true_norms(model, p), p)


@every_p
def test_a_non_finite_layer_is_reported_and_the_others_are_capped(p):
    model, _, constraint = make_constrained_training(p)
    model[4].weight.data[0, 0] = math.nan
    with assert_unchanged(model[4]):
        constraint.project()
    norms = constraint.norms()
    assert math.isnan(norms.pop("4"))
    assert list(norms.values()) == pytest.approx([0.25] * 3, rel=1e-3)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda state: state.pop("format"), "expected a Constraint's state"),
        (lambda state: state.update(p=INF), "p=inf"),
        (lambda state: state["layers"].pop("5"), r"lacks \['5'\]"),
        (lambda state: state["layers"]["5"].update(counts=torch.zeros(3)), "counts of layer '5'"),
    ],
)
def test_a_mismatched_state_changes_nothing(corrupt, message):
    (_, _, source), (_, _, target) = make_constrained_training(1), make_constrained_training(1)
    source.project()
    corrupt(state := source.state_dict())
    with assert_unchanged(target), pytest.raises(ValueError, match=message):
        target.load_state_dict(state)


def tie_parameter(model):
    model.head.weight = model.embedding.weight


def tie_memory(model):
    model.head.weight.data = model.embedding.weight.data


def tie_module(model):
    model.embedding = model.head


@pytest.mark.parametrize("tie", [tie_parameter, tie_memory, tie_module])
def test_a_tied_weight_that_one_key_excludes_is_an_error(tie):
    model = make_named_model(embedding=nn.Embedding(9, 4), head=nn.Linear(4, 9))
    tie(model)
    with (
        assert_unchanged(model),
        pytest.raises(ValueError, match="key 'embedding' maps to None and 'head'"),
    ):
        Constraint(model, {"head": 1.0, "embedding": None}, 1)


def test_class_keys_and_later_ties_are_checked_too():
    model = make_named_model(embedding=nn.Embedding(9, 4), head=nn.Linear(4, 9))
    constraint = Constraint(model, {nn.Linear: 1.0, nn.Embedding: None}, 1)
    constraint.project()
    tie_parameter(model)
    with (
        assert_unchanged(model),
        pytest.raises(ValueError, match="Embedding maps to None and Linear"),
    ):
        constraint.project()


def test_a_weight_that_is_capped_through_a_tie_is_reported_so():
    model = make_named_model(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.b.weight = model.a.weight
    assert "tie to 'a'" in parse_table_rows(Constraint(model, {"a": 1.0}, 1))["b.weight"][-1]


def test_separate_parts_of_one_buffer_are_not_tied():
    model = make_named_model(a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    model.a.weight.data, model.b.weight.data = randn(2, 4, 4)
    with assert_unchanged(model.b):
        Constraint(model, {"a": 0.1, "b": None}, 1).project()


@every_p
def test_a_new_max_norm_applies_at_the_next_step(p):
    model, optimizer, constraint = make_constrained_training(p)
    constraint.max_norm = {"0": 0.5, "5": 0.5}
    run_steps(optimizer, 2)
    assert constraint.max_norm == {"0": 0.5, "5": 0.5}
    assert list(constraint.norms()) == ["0", "5"]
    constraint.max_norm = 0.25
    run_steps(optimizer, 1)
    assert_norms_at_cap(compute_true_norms(model, p), p)
    assert constraint.state_dict()["layers"]["5"]["counts"][1] == 3


def test_no_assignment_is_without_effect():
    constraint = Constraint(make_small_model(), {"5": 0.5}, 1)
    for name, value, error in [
        ("p", 2, AttributeError),
        ("example_input", make_input_batch(), AttributeError),
        ("max_nrom", 1.0, AttributeError),
        ("iterations", 0, ValueError),
        ("max_norm", -1.0, ValueError),
        ("max_norm", {"missing": 1.0}, ValueError),
    ]:
        with pytest.raises(error):
            setattr(constraint, name, value)
    with pytest.raises(TypeError):
        constraint.max_norm["5"] = 1.0
    assert (constraint.max_norm, constraint.p, constraint.iterations) == ({"5": 0.5}, 1, 6)
