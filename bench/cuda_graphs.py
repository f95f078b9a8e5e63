"""CUDA graph capture that leaves the process usable when it fails."""

import contextlib

import torch

from lipkern._bench.timing import Call

# The allocators of a graph whose capture was invalidated may still refer to it.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


def is_synchronizing(call: Call) -> bool:
    """Runs `call` up to its first wait for the device, which would invalidate a capture."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        call()
    except RuntimeError as error:
        if "synchronizing CUDA operation" not in str(error):
            raise
        return True
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return False


def capture_graph(call: Call) -> Call:
    """Returns the replay. `call` must have run on the current stream, which is not the default."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    try:
        with torch.cuda.graph(graph, pool, torch.cuda.current_stream()):
            call()
    except Exception:
        # An invalidated capture leaves the allocator and the generator in capture mode.
        _failed_graphs.append(graph)
        index = torch.cuda.current_device()
        with contextlib.suppress(RuntimeError):  # Raised if the allocator has left that mode.
            torch._C._cuda_endAllocateToPool(index, pool)
        generator = torch.cuda.default_generators[index]
        generator.graphsafe_set_state(generator.clone_state())
        raise
    return graph.replay
