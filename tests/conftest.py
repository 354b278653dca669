import os

import jax
import pytest

# Splitting each small program among threads nearly doubles the suite's time. The code that is made stays the same.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_cpu_parallel_codegen_split_count=1"

# These test arithmetic that machine-code optimisation could change, or compute for long.
OPTIMISED = ("test_gradients", "test_metrics", "test_clock", "test_examples")


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """Most of the suite's time is compilation. XLA still simplifies and fuses; LLVM does less."""
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in OPTIMISED)
