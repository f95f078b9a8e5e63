"""Launches a schedule for any number of layers, without synchronising.

The launches are the same at every call. The programs of a group that is done return at once.
"""

import functools
import math
import traceback
from typing import Any

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from ..._core.linear_operator import Operator
from ..._utils.upload import Upload, acquire_uploads, upload_values
from ..caps import upload_caps
from ..lanczos_config import CONTINUE, TEST_OR_CLIP, Estimates, LanczosConfig, get_limits
from . import clip_convolution, convolutions, depthwise, matrices, ritz, vectors, weights
from .table import GROUPS, Layout, compute_layout

_TRITON_DTYPES = {
    torch.float32: tl.float32,
    torch.float64: tl.float64,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
}
_WARP_COUNTS = {
    "multiply_depthwise": 2,
    "fold_depthwise_gradient": 2,
    "multiply_bands": 8,
    "measure_gradient": 8,
}
# With at most 128 registers a thread, two programs fit on a multiprocessor. Float64 needs more.
_MAX_REGISTERS = {("multiply_bands", torch.float32): 128}
# This branches on a floating-point reduction. If a product is fused into a sum across lanes, each
# lane rounds only the other's product, so lanes can differ by an ulp and take different branches.
_UNFUSED_KERNELS = ("evaluate_search",)


def get_compile_options(kernel: Any, compute_dtype: torch.dtype) -> dict[str, Any]:
    """Fused multiply-add is explicit because Triton's default for it depends on the version."""
    name = kernel.__name__
    return {
        "num_warps": _WARP_COUNTS.get(name, 4),
        "maxnreg": _MAX_REGISTERS.get((name, compute_dtype)),
        "enable_fp_fusion": name not in _UNFUSED_KERNELS,
    }


def _compile_and_launch(
    kernel: Any, grid: tuple[int, ...], arguments: tuple[Any, ...], compute_dtype: torch.dtype
) -> Any:
    """Returns the compiled kernel."""
    try:
        return kernel[grid](*arguments, **get_compile_options(kernel, compute_dtype))
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        if not any(
            frame.f_globals.get("__name__") == "triton.runtime.build" for frame, _ in frames
        ):
            raise
        raise RuntimeError(
            "lipkern's l2 norms on a GPU use Triton, which needs a C compiler and Python's headers "
            "for its first launch. Install them (on Debian, gcc and python3-dev) or set CC. Or set "
            "LIPKERN_TRITON=0 to run the l2 norms in plain PyTorch, slowly. Triton's build failed "
            f"with: {error}"
        ) from error


_get_layout = functools.lru_cache(maxsize=64)(compute_layout)


@functools.lru_cache(maxsize=64)
def _upload_tables(
    operators: tuple[Operator, ...], addresses: bytes, writes_weights: bool, device: torch.device
) -> tuple[Upload, Layout]:
    layout = _get_layout(operators, writes_weights, device)
    rows = layout.rows.copy()
    # The third column is the address of a block, which only the CPU uses.
    rows[:, :GROUPS] = np.frombuffer(addresses, np.int64).reshape(-1, 4)[:, [0, 1, 3]]
    return Upload([rows], device), layout


def run_lanczos_(
    operators: tuple[Operator, ...],
    addresses: bytes,
    weight_dtype: torch.dtype,
    config: LanczosConfig,
    out: Estimates,
) -> None:
    """`addresses` is from `OperatorCall.get_addresses`."""
    tables = _upload_tables(operators, addresses, config.writes_weights, out.norms.device)
    with torch.cuda.device(out.norms.get_device()):
        _Launcher(*tables, weight_dtype, config, out).run_schedule()


class _Launcher:
    def __init__(
        self,
        layers: Upload,
        layout: Layout,
        weight_dtype: torch.dtype,
        config: LanczosConfig,
        out: Estimates,
    ) -> None:
        acquire_uploads(layers, *layout.uploads)
        (table,) = layers.tables
        self.table, self.grids, self.config, self.out = table, layout.grids, config, out
        self.workspace = out.norms.new_empty(
            layout.fixed_size + (config.max_iterations + 1) * layout.iteration_stride
        )
        self.dtype, self.tile_pixels = _TRITON_DTYPES[weight_dtype], layout.tile_pixels
        self.limits = get_limits(weight_dtype)
        caps = config.caps or [math.inf] * len(out.norms)
        self.caps = upload_caps(caps, torch.float64, table.device)
        # One specialisation serves calls with and without `skip`.
        no_skip = upload_values([0], torch.float32, table.device)
        self.skip = no_skip if config.skip is None else config.skip.float()
        self.compiled_kernels: dict[tuple[str, int], Any] = {}

    def launch(self, kernel: Any, programs: Tensor, *arguments: Any, variant: int = 0) -> None:
        """Later launches of a variant skip Triton's kernel cache lookup, half of their cost."""
        key, grid = (kernel.__name__, variant), (programs.shape[0], 1, 1)
        if not grid[0]:
            return
        arguments = self.table, programs, self.workspace, *arguments
        if compiled_kernel := self.compiled_kernels.get(key):
            compiled_kernel[grid](*arguments)
        else:
            self.compiled_kernels[key] = _compile_and_launch(
                kernel, grid, arguments, self.workspace.dtype
            )

    def run_schedule(self) -> None:
        config, grids = self.config, self.grids
        self.start_searches(0)
        self.launch(matrices.measure_scale, grids.matrix_chunks, self.dtype)
        for iteration, action in enumerate(config.schedule):
            self.iterate(iteration)
            if action != CONTINUE:
                self.evaluate_searches(iteration + 1)
            if action == TEST_OR_CLIP and len(grids.gradient_chunks):
                self.launch(vectors.prepare_clipping, grids.vector_blocks, iteration + 1)
                self.clip_convolutions(iteration + 1)
                self.start_searches(iteration + 1)
        results = self.out.groups, self.out.norms
        self.launch(vectors.store_results, grids.vector_blocks, self.skip, *results)
        self.launch(weights.scale_groups, grids.weight_chunks, self.dtype)

    def start_searches(self, iteration: int) -> None:
        arguments = iteration, self.config.step_count, self.config.jitter
        self.launch(vectors.initialize_basis, self.grids.vector_blocks, *arguments)

    def iterate(self, iteration: int) -> None:
        grids, position = self.grids, (iteration, self.config.max_iterations)
        if iteration < self.config.max_iterations:  # A matrix has only one search.
            arguments = iteration, self.dtype
            self.launch(matrices.multiply_bands, grids.bands, *arguments)
            self.launch(matrices.multiply_wide_forward, grids.wide_forward_tiles, *arguments)
            self.launch(matrices.multiply_wide_adjoint, grids.wide_adjoint_tiles, *arguments)
        tiling = *position, self.dtype, self.tile_pixels
        self.launch(convolutions.multiply_forward, grids.forward_tiles, *tiling)
        self.launch(convolutions.multiply_adjoint, grids.adjoint_tiles, *tiling)
        self.launch(depthwise.multiply_depthwise, grids.depthwise_strips, *position, self.dtype)
        self.launch(vectors.extend_basis, grids.basis_blocks, *position)

    def evaluate_searches(self, iteration: int) -> None:
        config = self.config
        next_clip = config.schedule.find(TEST_OR_CLIP, iteration - 1) + 1
        size = 16 if min(iteration, config.max_iterations) < 16 else 32
        self.launch(
            ritz.evaluate_search, self.grids.groups, iteration, config.max_iterations, next_clip,
            self.caps, self.skip, self.out.groups,
            float(config.tolerance), self.limits.resolution, config.remainder_share,
            size, variant=size,
        )  # fmt: skip

    def clip_convolutions(self, iteration: int) -> None:
        grids, config, dtype = self.grids, self.config, self.dtype
        if len(grids.gradient_tiles):  # With one iteration, only searches that start now take part.
            tiling = iteration, 1, dtype, self.tile_pixels
            self.launch(convolutions.multiply_forward, grids.forward_tiles, *tiling)
            self.launch(clip_convolution.fold_gradient, grids.gradient_tiles, iteration)
        self.launch(depthwise.fold_depthwise_gradient, grids.gradient_strips, iteration, dtype)
        self.launch(clip_convolution.measure_gradient, grids.gradient_chunks, iteration, dtype)
        arguments = iteration, config.step_count, self.caps, config.max_overshoot, dtype
        self.launch(clip_convolution.subtract_gradient, grids.gradient_chunks, *arguments)
