import jax
import jax.numpy as jnp
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import jaxstats as js
from tests.helpers import NAN, assert_close, assert_same, run_steps

ADAM = optax.adam(0.1)
GRADS = {"a": jnp.arange(1.0, 21).at[3].set(NAN), "b": jnp.zeros(20)}
PARAMS = {"a": jnp.ones(()), "b": jnp.ones(())}
OLD = {"scaler": js.GradScaler(8.0), "layers": True}


@pytest.fixture(scope="module")
def saved():
    return run_steps(js.guard(ADAM, **OLD), GRADS)[0]


def test_from_before_the_guard():
    plain = optax.chain(optax.clip_by_global_norm(1.0), ADAM)
    _, before = plain.update(PARAMS, plain.init(PARAMS))
    tx = js.guard(ADAM, max_grad_norm=1.0)
    with pytest.raises(ValueError, match="adopt"):
        tx.update(PARAMS, before)
    assert_close(tx.update(PARAMS, js.adopt(tx.init(PARAMS), before))[0], plain.update(PARAMS, before)[0])


@pytest.mark.parametrize(
    "change",
    [
        *[{"layers": False}, {"layers": {"include": "a"}}, {"scaler": None}, {"name": "other"}, {"accumulate": 2}],
        *[{"history": js.NormHistory(4)}, {"history": js.NormHistory(64)}, {"watch": "params"}, {"max_grad_norm": 1}],
    ],
    ids=str,
)
def test_other_options(saved, change):
    tx = js.guard(ADAM, **OLD | change)
    with pytest.raises(ValueError, match="adopt"):
        jax.eval_shape(tx.update, PARAMS, saved, PARAMS)
    state = js.adopt(tx.init(PARAMS), saved)
    assert_same(state.inner_state, saved.inner_state)
    record = js.telemetry(tx.update(PARAMS, state, PARAMS)[1])
    assert (record.step_count, record.skipped_steps, record.history.max) == (21, 1, 5)
    assert record.loss_scale == (None if "scaler" in change else 4)


def test_a_shorter_window_keeps_the_newest_norms(saved):
    state = js.adopt(js.guard(ADAM, history=js.NormHistory(2)).init(PARAMS), saved)
    assert state.monitors["grads"]["history"].recent_norms.tolist() == [19 / 4, 20 / 4]


def test_from_a_checkpoint_read_without_a_target(saved):
    raw = serialization.msgpack_restore(serialization.to_bytes(saved))
    assert_same(js.adopt(js.guard(ADAM, **OLD).init(PARAMS), raw), saved)


def test_long_lists_keep_their_order_when_read_without_a_target():
    params = [jnp.float32(i) for i in range(12)]
    _, before = ADAM.update(params, ADAM.init(params))
    raw = serialization.msgpack_restore(serialization.to_bytes(before))
    assert_same(js.adopt(js.guard(ADAM).init(params), raw).inner_state, before)


def test_nested_monitors_pair_by_name():
    old = js.guard(optax.chain(ADAM, js.track(name="updates")))
    new = optax.chain(js.track(name="raw"), old)
    state = js.adopt(new.init(PARAMS), run_steps(js.guard(ADAM), GRADS)[0])
    assert [js.telemetry(state, name).step_count for name in ("raw", "grads", "updates")] == [0, 20, 0]


def test_another_optimizer_or_model_is_refused(saved):
    for fresh in (js.guard(optax.sgd(0.1, 0.9)).init(PARAMS), js.guard(ADAM).init(PARAMS | {"a": jnp.ones(2)})):
        with pytest.raises(ValueError, match="the fresh state has"):
            js.adopt(fresh, saved)


@pytest.mark.parametrize("whole", [True, False], ids=["the optimizer's state", "its opt_state"])
def test_from_nnx_state_that_orbax_read_without_a_target(tmp_path, whole):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Dict(key=nnx.Linear(2, 2, rngs=nnx.Rngs(0)), value=nnx.Param(jnp.ones(3)))
    old = nnx.Optimizer(model, js.guard(ADAM, **OLD), wrt=nnx.Param)
    old.update(model, nnx.state(model, nnx.Param))
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(tmp_path / "checkpoint", nnx.state(old))
        orbax.wait_until_finished()
        raw = orbax.restore(tmp_path / "checkpoint")

    new = nnx.Optimizer(model, js.guard(ADAM, **OLD, history=js.NormHistory(4), accumulate=2), wrt=nnx.Param)
    if whole:
        nnx.update(new, js.adopt(nnx.state(new), raw))
    else:
        new.opt_state = js.adopt(new.opt_state, raw["opt_state"])
    assert_close(new.opt_state.inner_state, old.opt_state.inner_state, 0)
    assert_close(js.telemetry(new).layers, js.telemetry(old).layers, 0)
    assert js.telemetry(new).history.num_steps == 1
