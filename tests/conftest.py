import jax
import pytest

# These test arithmetic that machine-code optimisation could change, or compute for long.
OPTIMISED = ("test_gradients", "test_metrics", "test_clock", "test_examples")


@pytest.fixture(autouse=True)
def compile_quickly(request):
    """Most of the suite's time is compilation. XLA still simplifies and fuses; LLVM does less."""
    jax.config.update("jax_disable_most_optimizations", request.path.stem not in OPTIMISED)
