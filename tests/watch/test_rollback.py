import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxstats as js
from tests.helpers import assert_same
from tests.watch.trainer import STEP, Watched, batches, init, plain


def shifted(count, steps, by=20.0):
    for i, batch in enumerate(batches(count), 1):
        yield batch | {"y": batch["y"] + np.float32(by * (i in steps))}


def spoiling(spoil, when, train_step=STEP):
    """A step that spoils its state on some calls."""
    calls = []

    def step(state, batch):
        calls.append(None)
        return train_step(spoil(state) if when(len(calls), state) else state, batch)

    return step


def thrown_off(state):
    return optax.tree.scale(-30.0, state[0]), state[1]


def broken_moment(state):
    return state[0], optax.tree.set(state[1], nu=optax.tree.full_like(state[0], jnp.inf))


def test_a_healthy_run_is_left_bit_for_bit(tmp_path):
    seen = Watched(tmp_path, batches(400), rollback=True)
    assert_same(seen.state, plain(STEP, init(), batches(400))[0])
    assert seen.findings == []


@pytest.mark.parametrize("spoil", [thrown_off, broken_moment])
def test_it_goes_back_to_a_state_that_the_run_had_and_on_with_fresh_batches(tmp_path, spoil):
    seen = Watched(tmp_path, batches(450), spoiling(spoil, lambda call, _: call == 300), rollback=True)
    (incident,) = [x for x in seen.run.incidents if x.restored_step is not None]
    back, passed = incident.restored_step, incident.step
    assert 150 <= back < 300 < passed < 400 and "rollback" in seen.kinds
    state, losses = plain(STEP, init(), [*batches(back), *batches(450 - passed, passed)])
    assert_same(seen.state, state)
    assert_same(seen.run["loss"].astype(np.float32), losses)
    assert seen.run.abandoned["step"].tolist() == list(range(back + 1, passed + 1))
    assert not [x for x in js.diagnose(seen.run) if x.serious]


def test_a_long_stretch_of_bad_batches_leaves_no_trace(tmp_path):
    seen = Watched(tmp_path, shifted(700, range(300, 420), 5.0), rollback=True)
    assert seen.run["loss"][200:].max() < 3 and len(seen.run["loss"]) > 400


def test_a_new_data_mix_does_not_end_the_run(tmp_path):
    seen = Watched(tmp_path, shifted(1000, range(300, 1001), 3.0), rollback=True)
    assert seen.state[0]["bias"][0] == pytest.approx(3, abs=0.2) and len(seen.run["loss"]) > 700


@pytest.mark.parametrize("fault", ["divergence", "stall"])
def test_trouble_that_keeps_coming_stops_the_run_with_the_diagnosis(tmp_path, fault):
    step = spoiling(thrown_off, lambda _, state: fault == "divergence" and js.telemetry(state[1]).step_count == 250)
    data = batches(1500, zeros_at=range(250, 1501) if fault == "stall" else ())
    with pytest.raises(RuntimeError, match=r"(?s)3 rollbacks at the same place.*serious problem") as caught:
        Watched(tmp_path, data, step, rollback=True)
    assert ("jnp.linalg.norm" in str(caught.value)) == (fault == "stall")
    assert js.load(tmp_path).status == "crashed"


def test_a_restored_state_does_not_compile_the_step_again(tmp_path):
    @jax.jit
    def step(state, batch):
        inner, metrics = STEP(state["inner"], batch)
        return {"inner": inner, "key": jax.random.split(state["key"])[0], "count": state["count"] + 1}, metrics

    state = {"inner": init(), "key": jax.random.key(0), "count": jnp.asarray(0)}
    seen = Watched(tmp_path, shifted(330, range(200, 240)), step, state, rollback=True)
    assert "rollback" in seen.kinds and step._cache_size() == 1


def test_a_state_in_pieces_is_refused(tmp_path):
    def step(params, opt_state, batch):
        state, metrics = STEP((params, opt_state), batch)
        return *state, metrics

    with pytest.raises(ValueError, match="the whole state"), js.watch(step, tmp_path, rollback=True) as watched:
        watched(*init(), next(batches(1)))


def test_nnx_objects_roll_back_as_the_pytrees_that_they_are(tmp_path):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Linear(3, 1, rngs=nnx.Rngs(0))
    state = model, nnx.Optimizer(model, js.guard(optax.adam(0.02)), wrt=nnx.Param)

    @jax.jit
    def train_step(state, batch):
        model, optimizer = state
        loss, grads = nnx.value_and_grad(lambda model: jnp.mean((model(batch["x"])[:, 0] - batch["y"]) ** 2))(model)
        optimizer.update(model, grads)
        return (model, optimizer), {"loss": loss}

    spoilt = spoiling(thrown_off, lambda call, _: call == 300, train_step)
    seen = Watched(tmp_path, batches(450), spoilt, state, rollback=True)
    assert "rollback" in seen.kinds and seen.losses[-20:].mean() < 1.3
    with pytest.raises(ValueError, match=r"nnx\.split hides the guard"):
        Watched(tmp_path / "split", batches(1), train_step, nnx.state(state), rollback=True)
