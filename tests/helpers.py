"""Small tools that several test files share."""

import os
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstats as js

ROOT = pathlib.Path(__file__).parent.parent
NAN, INF = float("nan"), float("inf")


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"{name} is not beside the checkout")
    return path


def run_python(*args, env=None, cwd=ROOT, check=True):
    result = subprocess.run(
        [sys.executable, *map(str, args)],
        env=os.environ | (env or {}),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert not check or result.returncode == 0, result.stdout[-6000:] + result.stderr[-3000:]
    return result


def run_steps(tx, grads, state=None, **per_step):
    """Scans `tx` over stacked gradients; returns the last state, the updates and the telemetry."""
    grads = jnp.asarray(grads) if isinstance(grads, list) else grads
    params = jax.tree.map(lambda x: jnp.ones_like(x[0]), grads)

    def step(state, inputs):
        updates, state = tx.update(inputs[0], state, params, **inputs[1])
        return state, (updates, js.telemetry(state))

    inputs = grads, {key: jnp.asarray(value) for key, value in per_step.items()}
    state, (updates, records) = jax.lax.scan(step, tx.init(params) if state is None else state, inputs)
    return state, updates, records


def assert_same(a, b):
    assert jax.tree.structure(a) == jax.tree.structure(b)
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        x, y = np.asarray(x), np.asarray(y)
        assert (x.dtype, x.shape, x.tobytes()) == (y.dtype, y.shape, y.tobytes()), (x, y)


def assert_close(a, b, rtol=1e-5, atol=0.0):
    for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True):
        np.testing.assert_allclose(np.asarray(x, np.float64), np.asarray(y, np.float64), rtol, atol)


def last(records):
    return jax.tree.map(lambda x: x[-1], records)
