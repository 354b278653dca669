"""Trains a small transformer in float16 under the guard, logs every step, and reports on the run."""

import argparse
import functools
import pathlib
import pickle
import sys
from typing import Any

import char_model as model
import jax
import optax

import jaxstats as js
from jaxstats import cli

CHUNK = 25  # Steps in one compiled call.
OPTIMIZER = optax.adamw(optax.warmup_constant_schedule(0.0, 5e-3, 30))
# The scale starts too high on purpose, so that the first steps overflow.
TX = js.guard(
    OPTIMIZER, max_grad_norm=1.0, scaler=js.GradScaler(init_scale=2.0**24), layers=True, watch=("updates", "params")
)
METRICS = js.metrics.Collection(
    [js.metrics.Mean("loss", unit="nats", higher_is_better=False), js.metrics.Perplexity(), js.metrics.Accuracy()]
)


def make_step(progress: js.Progress, recorder: js.FlightRecorder) -> Any:
    def step(carry: Any, batch: jax.Array) -> tuple[Any, Any]:
        params, opt_state, snapshot, flight = carry
        loss, grads = js.value_and_grad(model.loss, opt_state)(params, batch)
        updates, opt_state = TX.update(grads, opt_state, params, value=loss)
        snapshot, record = progress.update(snapshot, loss), js.telemetry(opt_state)
        flight = recorder.update(flight, record, loss, batch_id=snapshot.step_count)
        return (optax.apply_updates(params, updates), opt_state, snapshot, flight), (snapshot, record)

    return step


@jax.jit
def evaluate(params: Any, batches: jax.Array) -> dict[str, jax.Array]:
    def one(state: Any, batch: jax.Array) -> tuple[Any, None]:
        logits, labels = model.predict(params, batch[:, :-1]), batch[:, 1:]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return METRICS.update(state, values=losses, logits=logits, labels=labels), None

    return METRICS.compute(jax.lax.scan(one, METRICS.init(), batches)[0])


def main(args: argparse.Namespace) -> int:
    text, checkpoint = model.read_text(args.text), args.out / "checkpoint.pickle"
    progress = js.Progress(
        total_steps=args.epochs * args.chunks * CHUNK,
        steps_per_epoch=args.chunks * CHUNK,
        batch_size=model.BATCH,
        sequence_length=model.CONTEXT,
        source_units_per_sample=model.CONTEXT * text.bytes_per_token,
    )
    params, table = model.init(text.vocabulary), js.metrics.EpochTable(METRICS)
    recorder, clock = js.FlightRecorder(js.layer_names(params)), js.Clock()
    carry = params, TX.init(params), progress.init(), recorder.init()
    if args.resume:
        carry, table = pickle.loads(checkpoint.read_bytes())
    train = clock.time(jax.jit(functools.partial(jax.lax.scan, make_step(progress, recorder)), donate_argnums=0))

    charts = ["last_loss", "valid/*", "global_norm", "loss_scale", "wall_units_per_second"]
    writers = [js.ProgressBar(), js.TensorBoardWriter(args.out / "tensorboard", keys=charts)]
    writers += [js.CsvWriter(args.out / "log.csv", keys="!layers/*")]
    about = {"layer_names": recorder.layer_names, "definitions": METRICS, "config": {"text": args.text}}
    with js.RunLogger(args.out, writers=writers, clock=clock, **about) as logger:
        for epoch in range(int(carry[2].epoch), args.epochs):
            for chunk in range(args.chunks):
                carry, records = train(carry, model.sample(text.train, CHUNK, seed=epoch * args.chunks + chunk))
                logger.log(records)
            params, _, snapshot, flight = carry
            with clock.pause("evaluation"):
                scores = evaluate(params, model.sample(text.valid, 10, seed=0))
                logger.log({"valid": scores}, step=snapshot.step_count)
                table.add(epoch + 1, "train", {"loss": snapshot.epoch_mean_loss})
                table.add(epoch + 1, "valid", scores)
            with clock.pause("checkpoint"):
                logger.log_incidents(recorder.incidents(flight))
                checkpoint.with_suffix(".new").write_bytes(pickle.dumps((clock.stamp(carry), table)))
                checkpoint.with_suffix(".new").replace(checkpoint)
            if flight.should_stop:
                break

    snapshot, record = clock.stamp(carry[2]), js.telemetry(carry[1])
    print(f"\n{table}\n\nSkipped {record.skipped_steps} steps; the loss scale settled at {record.scaler.scale:.0f}.")
    print(f"{snapshot.wall_units_per_second:,.0f} tokens/s, {snapshot.wall_source_units_per_second:,.0f} bytes/s")
    print(f"{snapshot.elapsed:.1f} s training, {snapshot.compile_time:.1f} s compiling\n{snapshot.gpu_timing_stats}\n")
    return max(cli.main(["audit", str(args.out)]), cli.main(["report", str(args.out), "-o", f"{args.out}/report.html"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=pathlib.Path, help="a UTF-8 text (default: Python's language reference)")
    parser.add_argument("--out", type=pathlib.Path, default="runs/demo", help="the run directory")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--chunks", type=int, default=5, help=f"chunks of {CHUNK} steps in an epoch")
    parser.add_argument("--resume", action="store_true", help="go on from the last epoch's checkpoint")
    try:
        sys.exit(main(parser.parse_args()))
    except (OSError, ValueError) as error:
        parser.error(str(error))
