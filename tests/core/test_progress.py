import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxstats as js
from tests.helpers import INF, NAN, assert_close, last


def run(progress, losses, snapshot=None, **amounts):
    def step(snapshot, inputs):
        return (progress.update(snapshot, inputs[0], **inputs[1]),) * 2

    inputs = jnp.array(losses, jnp.float32), {key: jnp.array(x) for key, x in amounts.items()}
    return jax.lax.scan(step, progress.init() if snapshot is None else snapshot, inputs)[1]


def test_position_and_work():
    s = run(js.Progress(4, 2, batch_size=2, sequence_length=3, source_units_per_sample=4), [1] * 4)
    assert (s.epoch.tolist(), s.step_in_epoch.tolist()) == ([1, 1, 2, 2], [1, 2, 1, 2])
    assert (s.total_samples[-1], s.total_units[-1], s.total_source_units[-1]) == (8, 24, 32)
    assert s.is_last_step.tolist() == [False] * 3 + [True]


@pytest.mark.parametrize(
    ("settings", "lengths", "epochs"),
    [
        ({"total_steps": 5, "steps_per_epoch": 3}, [3, 2, 3], 2),
        ({"total_steps": 2, "steps_per_epoch": 3}, [2], 1),
        ({"epoch_steps": [2, 1, 4]}, [2, 1, 4, 4], 3),
        ({"steps_per_epoch": 2}, [2, 2, 2], 0),
    ],
)
def test_epochs_match_a_plain_loop(settings, lengths, epochs):
    expected = [(e, i, n, i == n) for e, n in enumerate(lengths, 1) for i in range(1, n + 1)]
    s = run(js.Progress(**settings), [1] * len(expected))
    assert np.array([s.epoch, s.step_in_epoch, s.steps_in_epoch, s.is_epoch_boundary]).T.tolist() == [
        *map(list, expected)
    ]
    assert s.total_epochs[0] == epochs
    resumed = js.Progress(**settings, initial_step=2).init()
    assert (resumed.step_count, resumed.epoch, resumed.step_in_epoch) == (2, *expected[1][:2])


def test_before_the_first_step_and_without_epochs():
    s = js.Progress(10, 5).init()
    assert (s.step_count, s.epoch, s.step_in_epoch, s.steps_in_epoch, s.training_mean_loss) == (0, 0, 0, 5, 0)
    assert np.isnan([s.last_loss, s.last_gpu_time, s.eta]).all() and not s.is_epoch_boundary
    assert s.wall_units_per_second == s.wall_ms_per_step == s.gpu_timing_stats.mean_ms == 0
    s = last(run(js.Progress(3), [1, 2, 3]))
    assert (s.epoch, s.step_in_epoch, s.steps_in_epoch, s.is_epoch_boundary, s.epoch_mean_loss) == (0, 3, 3, False, 2)


def test_means_leave_out_non_finite_losses_and_reset_after_the_boundary():
    s = run(js.Progress(12, 4), [*range(1, 9), NAN, 4, INF, 6])
    assert_close(s.epoch_mean_loss[jnp.array([3, 4, 7, 8, 11])], np.array([2.5, 5, 6.5, 0, 5]))
    assert_close(s.training_mean_loss[-1], 4.6)
    assert s.num_non_finite_losses[-1] == 2 and np.isnan(s.last_loss[8])


def test_the_mean_of_a_million_losses():
    progress = js.Progress()
    s = jax.lax.fori_loop(0, 10**6, lambda i, s: progress.update(s, 2.3 + (i < 500_000)), progress.init())
    assert_close(s.training_mean_loss, 2.8, 2e-7)


def test_varying_batches():
    s = last(run(js.Progress(sequence_length=5), [1] * 3, samples=[1, 2, 1], source_units=[11, 13, 17]))
    assert (s.total_samples, s.total_units, s.total_source_units) == (4, 20, 41)


def test_totals_pass_32_bits():
    assert run(js.Progress(batch_size=1024, sequence_length=4096), [1] * 2000).total_units[-1] == 8_388_608_000
    assert run(js.Progress(sequence_length=2**30), [1] * 2, samples=[2**30 + 1, 3]).total_units[-1] == 2**60 + 2**32
    assert js.Progress().update(js.Progress().init(), 1.0, units=2**62 + 1).total_units == 2**62 + 1


@pytest.mark.parametrize("rate", ["0.5", "2.5", "0.15", "1234567.7", "1/6"])
def test_source_units_round_halves_up(rate):
    samples = [*range(1, 40), 2**31 - 1, 2**30 + 10]
    expected = np.cumsum([math.floor(n * Fraction(rate) + Fraction(1, 2)) for n in samples]).tolist()
    progress = js.Progress(source_units_per_sample=float(Fraction(rate)))
    assert run(progress, [1] * len(samples), samples=samples).total_source_units.tolist() == expected
    assert progress.update(progress.init(), 1.0, samples=1).total_source_units == expected[0]


def test_a_restored_snapshot_takes_the_new_total():
    s = last(run(js.Progress(10, 2), [1], last(run(js.Progress(4, 2), [1] * 4))))
    assert (s.step_count, s.total_steps, s.total_epochs, s.is_last_step) == (5, 10, 5, False)


def test_a_boundary_drives_a_cond():
    s = run(js.Progress(4, 2), [1, 2, 3, 4])
    means = jax.lax.map(lambda s: jax.lax.cond(s.is_epoch_boundary, lambda: s.epoch_mean_loss, lambda: 0.0), s)
    assert means.tolist() == [0, 1.5, 0, 3.5]


def test_bad_input():
    for settings in [{"batch_size": 0}, {"epoch_steps": 5}, {"initial_step": 9, "total_steps": 5}, {"total_steps": -1}]:
        with pytest.raises(ValueError, match=next(iter(settings))):
            js.Progress(**settings)
    progress = js.Progress()
    for amounts in [{"samples": -1}, {"units": 1.5}, {"units": jnp.ones(2, int)}]:
        with pytest.raises((TypeError, ValueError)):
            progress.update(progress.init(), 1.0, **amounts)
