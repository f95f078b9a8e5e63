"""`torch.ops.lipkern.*` called directly: registration, and bad input."""

import math

import pytest
import torch
from support import (
    INF,
    LAYOUTS,
    assert_same,
    assert_unchanged,
    best_backends,
    every_method,
    make_small_model,
    randn,
    take_snapshot,
)
from torch._subclasses import FakeTensorMode

from lipkern._core.geometry import decode_geometries, encode_geometries
from lipkern._layers.resolution import resolve_layer

OPS = torch.ops.lipkern
# weight_decay, noise_eps, maximize, decoupled_weight_decay, beta1, beta2, eps, amsgrad
ADAM = [0.0, 1e-6, 0.0, 0.0, 0.9, 0.999, 1e-8, 0.0]


def encode_arguments(geometries):
    return dict(zip(("geometry", "eps"), encode_geometries(geometries), strict=True))


def make_samples(device, dtype=torch.float32):
    """Valid arguments for each op, under which every tensor that may be written changes."""

    def tensor(value, dtype=torch.float64):
        return torch.tensor(value, dtype=dtype, device=device)

    model, wide = make_small_model(device, dtype), torch.promote_types(dtype, torch.float32)
    layers = [resolve_layer(model[1]), resolve_layer(model[0], (6, 6)), resolve_layer(model[5])]
    weights, geometries = [x.weight.detach() for x in layers], [x.geometry for x in layers]
    sums = {
        "weights": weights,
        "variances": [model[1].running_var],
        **encode_arguments(geometries),
        "p": [1.0],
    }
    spectral = {"weights": weights[1:], **encode_arguments(geometries[1:])}
    vectors = [randn(1, n, device=device, dtype=wide) for n in (72, 20)]
    skip = tensor([0], torch.float32)
    caps = {"caps": [0.1] * 3, "counts": tensor([[0, 0]] * 3, torch.int64), "skip": skip}
    spectral_caps = caps | {"caps": [0.5] * 2, "counts": caps["counts"][:2].clone()}
    return {
        "langevin_step_": {
            "rule": "adam",
            "params": weights,
            "grads": [torch.ones_like(weight) for weight in weights],
            "steps": [tensor(0) for _ in weights],
            "states": [torch.zeros_like(weight, dtype=wide) for weight in weights for _ in "mv"],
            "indices": [0, 1, 2],
            "offsets": [0, 0, 5],
            "group_sizes": [2, 1],
            "options": ADAM * 2,
            "lrs": [tensor(0.1), tensor(0.2).cpu()],
            "sigmas": [tensor(0.1), tensor(0.1).cpu()],
            "seeds": [1, 2],
            "grad_scale": tensor(2.0),
            "found_inf": skip,
        },
        "abs_norms": sums,
        "abs_norm_gradients": sums,
        "abs_project_": sums | {"method": "nearest"} | caps,
        "shrink_": sums | {"norms": tensor([1, 2, 3], wide)} | caps,
        "scale_": {"weights": weights, "norms": tensor([1, 2, 3], wide)} | caps,
        "spectral_norms": spectral | {"for_gradient": True},
        "spectral_norm_gradients": spectral | {"vectors": vectors},
        "track_spectral_norms_": spectral
        | {"vectors": vectors, "caps": [0.5] * len(vectors), "iterations": 2, "tolerance": 0.5}
        | {"step_count": tensor(3, torch.int64), "skip": skip},
        "clip_spectral_": spectral | spectral_caps,
        "orthogonalize_": spectral | spectral_caps,
    }


NAMES = list(make_samples("cpu"))
every_op = pytest.mark.parametrize("name", NAMES)


def list_written_arguments(name):
    arguments = getattr(OPS, name).default._schema.arguments
    return [argument.name for argument in arguments if argument.is_write]


def test_every_op_has_a_sample():
    registered = torch._C._dispatch_get_all_op_names()
    expected = {f"lipkern::{n}" for n in (*NAMES, "group_sort")}  # That one is in tests/nn.
    assert {n for n in registered if n.startswith("lipkern::")} == expected


@best_backends
@every_op
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_opcheck(device, name, dtype):
    arguments = make_samples(device, dtype)[name]
    if name in ("abs_norms", "spectral_norms"):
        arguments["weights"] = [weight.requires_grad_() for weight in arguments["weights"]]
    results = torch.library.opcheck(getattr(OPS, name).default, tuple(arguments.values()))
    assert set(results.values()) == {"SUCCESS"}


def list_tensors(value):
    return [x for x in (value if isinstance(value, list) else [value]) if torch.is_tensor(x)]


@every_op
def test_ops_write_what_they_declare_and_notify_autograd(device, name):
    arguments = make_samples(device)[name]
    tensors = [(key, x) for key, value in arguments.items() for x in list_tensors(value)]
    before = [(x.clone(), x._version) for _, x in tensors]
    getattr(OPS, name)(**arguments)
    for (key, x), (values, version) in zip(tensors, before, strict=True):
        assert (
            (not torch.equal(x, values))
            == (x._version > version)
            == (key in list_written_arguments(name))
        ), key


def make_freed_view(x, offset=0):
    view = x.new_zeros(x.numel() + offset)[offset:].view(x.shape)
    view.untyped_storage().resize_(0)
    return view


def make_inference_copy(x):
    with torch.inference_mode():
        return x.clone()


def make_expanded_view(x):
    return x.new_ones(()).expand(x.shape)


CORRUPTIONS = {
    "freed": make_freed_view,
    "freed_view": lambda x: make_freed_view(x, offset=1000),
    "fake": lambda x: FakeTensorMode().from_tensor(x),
    "meta": lambda x: x.to("meta"),
    "sparse": torch.Tensor.to_sparse,
    "int32": torch.Tensor.int,
    "complex": torch.Tensor.cfloat,
    "float8": lambda x: x.to(torch.float8_e5m2),
    "flat_and_longer": lambda x: x.new_ones(x.numel() + 1),
    "empty": lambda x: x.new_empty(0),
}
WRITE_CORRUPTIONS = {"expanded": make_expanded_view, "inference": make_inference_copy}
# torch itself asserts that fake and real tensors are not mixed.
REJECTION_ERRORS = (TypeError, ValueError, RuntimeError, AssertionError)


def is_rejected(name, arguments, changes):
    """Whatever the outcome, none of the valid tensors may have changed."""
    before, refused = take_snapshot(arguments), False
    try:
        getattr(OPS, name)(**arguments | changes)
    except REJECTION_ERRORS:
        refused = True
        assert_same(take_snapshot(arguments), before)
    return refused


def corrupt_last(value, corrupt):
    return [*value[:-1], corrupt(value[-1])] if isinstance(value, list) else corrupt(value)


@every_op
@pytest.mark.parametrize("kind", [*CORRUPTIONS, *WRITE_CORRUPTIONS])
def test_a_bad_tensor_is_rejected_before_any_write(device, name, kind):
    arguments, accepted = make_samples(device)[name], []
    for key, value in arguments.items():
        if not list_tensors(value) or (
            kind in WRITE_CORRUPTIONS and key not in list_written_arguments(name)
        ):
            continue
        if (name, key) == ("scale_", "weights") and kind in ("flat_and_longer", "empty"):
            continue  # Any shape can be scaled.
        if kind == "expanded" and key == "steps":
            continue
        if kind == "inference" and key in ("steps", "states", "counts"):
            continue  # Autograd never saves these, so they may come from a copy in that mode.
        if not is_rejected(
            name, arguments, {key: corrupt_last(value, (CORRUPTIONS | WRITE_CORRUPTIONS)[kind])}
        ):
            accepted.append(key)
    assert not accepted


@every_op
def test_lists_of_the_wrong_length_are_rejected(device, name):
    arguments = make_samples(device)[name]
    for key, value in arguments.items():
        if isinstance(value, list):
            incorrect = [value + value[-1:], value[:-1]] + [[]]
            assert all(is_rejected(name, arguments, {key: each}) for each in incorrect), key


@pytest.mark.gpu
@every_op
def test_a_tensor_on_another_device_is_rejected(use_backend, name):
    arguments = make_samples(use_backend("cuda"))[name]
    anywhere = ("lrs", "sigmas", "grad_scale", "found_inf", "skip")
    for key, value in arguments.items():
        if list_tensors(value) and key not in anywhere:
            assert is_rejected(name, arguments, {key: corrupt_last(value, torch.Tensor.cpu)}), key


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rule": "lion"}, "rule must be"),
        ({"rule": "sgd"}, "each group needs"),
        ({"indices": [0, 1, -1]}, "indices must be"),
        ({"indices": [0, 1, 2**32]}, "indices must be"),
        ({"offsets": [0, 0, -1]}, "offsets must be"),
        ({"offsets": [0, 0, 2**63 - 1]}, "offsets must be"),
        ({"group_sizes": [4, -1]}, "add up"),
        ({"group_sizes": [-1, 4]}, "add up"),
        ({"group_sizes": [1, 1]}, "add up"),
        ({"options": [*ADAM, *ADAM[:4], 1.0, *ADAM[5:]]}, r"betas\[0\]"),
        ({"options": [*ADAM, *ADAM[:6], math.nan, 0.0]}, "eps must be"),
        ({"options": [*ADAM, *ADAM[:7], 1.0]}, "states must have"),
        ({"lrs": [torch.tensor(0.1), torch.tensor(INF)]}, "lr must be finite"),
        ({"sigmas": [torch.tensor(0.1), torch.tensor(-0.1)]}, "sigma must be"),
    ],
    ids=lambda x: x if isinstance(x, str) else next(iter(x)),
)
def test_bad_step_arguments(device, changes, message):
    arguments = make_samples(device)["langevin_step_"]
    with assert_unchanged(arguments), pytest.raises(ValueError, match=message):
        OPS.langevin_step_(**arguments | changes)


@pytest.mark.parametrize(
    ("key", "dtype"), [("grads", "int"), ("states", "half"), ("steps", "float")]
)
def test_a_steps_tensors_must_have_matching_dtypes(device, key, dtype):
    arguments = make_samples(device)["langevin_step_"]
    with (
        assert_unchanged(arguments),
        pytest.raises(TypeError, match="of parameter 2 must be float"),
    ):
        OPS.langevin_step_(
            **arguments | {key: corrupt_last(arguments[key], getattr(torch.Tensor, dtype))}
        )


@pytest.mark.parametrize("name", ["abs_project_", "scale_", "shrink_"])
@pytest.mark.parametrize("cap", [0.0, -1.0, math.nan])
def test_bad_caps(device, name, cap):
    arguments = make_samples(device)[name]
    with (
        assert_unchanged(arguments),
        pytest.raises(ValueError, match="cap of layer 2 must be positive"),
    ):
        getattr(OPS, name)(**arguments | {"caps": [0.1, 0.1, cap]})


BAD_FIELDS = [
    {"kind": "dense"},
    {"kind": "batch_norm"},
    {"kind": "conv_transpose", "padding_mode": "reflect"},
    {"groups": 0},
    {"groups": 4},
    {"groups": 2**62},
    {"stride": (2,)},
    {"stride": (0, 2)},
    {"stride": (2**62, 2)},
    {"dilation": (1, -1)},
    {"dilation": (2**62, 1)},
    {"padding": ((1, 1), (-1, 1))},
    {"padding": ((1, 1), (2**62, 1))},
    {"input_size": (0, 6)},
    {"input_size": (1, 1), "padding_mode": "reflect"},
    {"eps": -1.0},
    {"eps": math.nan},
]


@pytest.mark.parametrize("name", [n for n in NAMES if "geometry" in make_samples("cpu")[n]])
def test_bad_geometries(name):
    arguments, conv = (
        make_samples("cpu")[name],
        resolve_layer(make_small_model()[0], (6, 6)).geometry,
    )
    fields = arguments["geometry"]
    geometries = decode_geometries(fields, arguments["eps"])
    malformed = [[], fields * 2, fields[:-1], [4, *fields[1:]], [*fields[:2], 4, *fields[3:]]]
    changes = [{"geometry": each} for each in [*malformed, [*fields[:3], 2**30, *fields[4:]]]]
    changes += [
        encode_arguments([g._replace(**x) if g == conv else g for g in geometries])
        for x in BAD_FIELDS
    ]
    for change in changes:
        with (
            assert_unchanged(arguments),
            pytest.raises(ValueError, match=r"geometry|weight|input_size"),
        ):
            getattr(OPS, name)(**arguments | change)


@pytest.mark.parametrize("p", [[0.0], [2.0], [math.nan], [], [2.0, 1.0]])
def test_absolute_sums_reject_other_p(p):
    with pytest.raises(ValueError, match=r"p must be 1, inf, \(2, inf\)"):
        OPS.abs_norms(**make_samples("cpu")["abs_norms"] | {"p": p})


def test_a_lazily_negated_gradient_counts_as_negative(device):
    lazy, plain = (make_samples(device)["langevin_step_"] for _ in range(2))
    lazy["grads"] = [torch._neg_view(-grad) for grad in lazy["grads"]]
    OPS.langevin_step_(**lazy)
    OPS.langevin_step_(**plain)
    assert_same(lazy["params"], plain["params"])


@every_method
def test_irregular_weights_are_counted_as_regular_ones_are(device, method):
    regular, irregular = (make_samples(device)["abs_project_"] for _ in range(2))
    irregular["weights"] = [LAYOUTS["sliced"](weight) for weight in irregular["weights"]]
    for arguments in (regular, irregular):
        for caps in ([0.1, 100, 0.1], [0.01, 100, 0.1]):
            OPS.abs_project_(**arguments | {"caps": caps, "method": method})
        assert arguments["counts"].tolist() == [[2, 2], [0, 2], [1, 2]]
