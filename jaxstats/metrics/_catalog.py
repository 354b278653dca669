"""A definition for every scalar that jaxstats emits. The ids are stored in run logs."""

import dataclasses
from collections.abc import Mapping

from jaxstats._core.progress import Progress
from jaxstats.metrics._definition import MetricDefinition, NumericAttributes

# Group, then attribute: name, description, unit, higher_is_better.
CATALOG: dict[str, dict[str, tuple[str, str, str | None, bool | None]]] = {
    "grads": {
        "global_norm": ("Gradient norm", "L2 norm of the unscaled gradients before clipping", None, None),
        "min_value": ("Gradient minimum", "Lowest finite element", None, None),
        "max_value": ("Gradient maximum", "Highest finite element", None, None),
        "mean_value": ("Gradient mean", "Mean of the finite elements", None, None),
        "num_parameters": ("Parameters", "Elements measured", "elements", None),
        "num_infinite": ("Infinite gradients", "Elements that are infinite", "elements", False),
        "num_nan": ("NaN gradients", "Elements that are NaN", "elements", False),
    },
    "guard": {
        "step_count": ("Update calls", "Calls of update, accumulating ones included", "steps", None),
        "applied_steps": ("Applied steps", "Steps that changed the parameters", "steps", None),
        "skipped_steps": ("Skipped steps", "Steps that were dropped", "steps", False),
        "consecutive_skips": ("Consecutive skips", "Skips since the last applied step", "steps", False),
        "applied": ("Applied", "This call changed the parameters", None, True),
        "outcome": ("Outcome", "A code from jaxstats.Outcome", None, None),
        "stalled": ("Stalled", "A long streak of skips that will not end by itself", None, False),
        "is_spike": ("Spike", "The norm was above the spike threshold", None, False),
        "spike_threshold": ("Spike threshold", "What the norm was held against; 0 until the window fills", None, None),
        "clipped_norm": ("Clipped norm", "The gradient norm after clipping", None, None),
        "max_grad_norm": ("Norm cap", "The norm to clip to", None, None),
        "loss_scale": ("Loss scale", "The scale that this step used", None, None),
        "update_norm": ("Update norm", "L2 norm of the optimizer's updates", None, None),
        "param_norm": ("Parameter norm", "L2 norm of the parameters before the update", None, None),
    },
    "history": {
        "num_steps": ("Norms seen", "Norms that entered the history", "steps", None),
        "num_non_finite": ("Non-finite norms", "Norms that were NaN or infinite", "steps", False),
        "min": ("Lowest norm", "Lowest finite norm so far", None, None),
        "max": ("Highest norm", "Highest finite norm so far", None, None),
        "mean": ("Mean norm", "Mean of the finite norms so far", None, None),
        "num_spikes": ("Spikes", "Norms above the spike threshold so far", "steps", False),
        "all_non_negative": ("Norms valid", "Every norm was finite and at least 0", None, True),
        "clipping_non_expansive": ("Clipping valid", "No clipped norm was invalid or above its norm", None, True),
        "max_exceeds_cap": ("Cap exceeded", "Some clipped norm was above the cap", None, False),
    },
    "scaler": {
        "scale": ("Next loss scale", "The scale for the next step", None, None),
        "consecutive_good_steps": ("Good steps", "Good steps since the scale grew or overflowed", "steps", None),
        "enabled": ("Scaling enabled", "Whether the loss is scaled", None, None),
    },
    "progress": {
        "step_count": ("Step", "Steps done", None, None),
        "total_steps": ("Total steps", "Steps planned; 0 if unbounded", "steps", None),
        "epoch": ("Epoch", "The current epoch; 0 without epochs", None, None),
        "total_epochs": ("Total epochs", "Epochs planned", "epochs", None),
        "step_in_epoch": ("Step in epoch", "Steps done in this epoch", "steps", None),
        "steps_in_epoch": ("Epoch length", "Steps that this epoch has", "steps", None),
        "is_epoch_boundary": ("Epoch boundary", "This step ends an epoch", None, None),
        "is_last_step": ("Last step", "This step ends the run", None, None),
        "last_loss": ("Loss", "The training loss of this step", None, False),
        "training_mean_loss": ("Mean loss", "Mean of all finite losses so far", None, False),
        "epoch_mean_loss": ("Epoch loss", "Mean of this epoch's finite losses", None, False),
        "num_non_finite_losses": ("Non-finite losses", "Losses that were NaN or infinite", "steps", False),
        "total_samples": ("Samples", "Samples trained on", "samples", None),
        "total_units": ("Units", "Units trained on", "{unit}s", None),
        "total_source_units": ("Source units", "Source units trained on", "{source_unit}s", None),
    },
    "time": {
        "elapsed": ("Training time", "Wall time of the timed steps", "s", None),
        "epoch_elapsed": ("Epoch time", "Wall time of this epoch's timed steps", "s", None),
        "last_gpu_time": ("Device time", "Device time per step of the last timed call", "s", False),
        "eta": ("Time left", "Training time left at the mean rate", "s", None),
        "wall_ms_per_step": ("Step time", "Mean wall time per step", "ms", False),
        "wall_samples_per_second": ("Sample rate", "Samples per second of wall time", "samples/s", True),
        "wall_units_per_second": ("Throughput", "Units per second of wall time", "{unit}s/s", True),
        "wall_source_units_per_second": (
            "Source rate",
            "Source units per second of wall time",
            "{source_unit}s/s",
            True,
        ),
        "epoch_source_units_per_second": (
            "Epoch source rate",
            "The source rate in this epoch",
            "{source_unit}s/s",
            True,
        ),
        "gpu_samples_per_second": ("Device sample rate", "Samples per second of device time", "samples/s", True),
        "gpu_units_per_second": ("Device throughput", "Units per second of device time", "{unit}s/s", True),
        "gpu_source_units_per_second": (
            "Device source rate",
            "The source rate in device time",
            "{source_unit}s/s",
            True,
        ),
        "compile_time": ("Compile time", "Time in calls that compiled", "s", None),
        "evaluation_time": ("Evaluation time", "Time paused for evaluation", "s", None),
        "checkpoint_time": ("Checkpoint time", "Time paused for checkpoints", "s", None),
        "other_time": ("Other time", "Time in other pauses and untimed steps", "s", None),
        "downtime": ("Downtime", "Time between a stamp and the restart from it", "s", None),
    },
    "device": {
        "count": ("Timed steps", "Steps whose device time is known", "steps", None),
        "mean_ms": ("Mean device time", "Per step, over all timed steps", "ms", False),
        "min_ms": ("Least device time", "Per step, of the fastest call", "ms", False),
        "max_ms": ("Most device time", "Per step, of the slowest call", "ms", False),
        "median_ms": ("Median device time", "Per step, over the latest calls", "ms", False),
        "p95_ms": ("p95 device time", "Per step, over the latest calls", "ms", False),
        "last_ms": ("Last device time", "Per step, of the last timed call", "ms", False),
    },
}


def split_layer_key(key: str) -> tuple[str, str] | None:
    """The layer and the attribute of a key like "layers/<layer>/global_norm"."""
    layer, _, attribute = f"/{key}".partition("/layers/")[2].rpartition("/")
    return (layer, attribute) if layer and attribute in CATALOG["grads"] else None


def definition_of(key: str, progress: Progress | None = None) -> MetricDefinition | None:
    """Defines a key of `jaxstats.scalars`, in the units of `progress`; None for a key of your own.

    >>> definition_of("time/wall_units_per_second").attributes
    NumericAttributes(unit='tokens/s', higher_is_better=True)
    """
    layer = split_layer_key(key)
    group, attribute = ("grads", layer[1]) if layer else f"/{key}".split("/")[-2:]
    if attribute not in CATALOG.get(group, ()):
        return None
    name, description, unit, higher = CATALOG[group][attribute]
    names = progress or Progress
    unit = unit and unit.format(unit=names.unit, source_unit=names.source_unit)
    return MetricDefinition(
        key, f"{name} of {layer[0]}" if layer else name, description, NumericAttributes(unit, higher)
    )


def define(key: str, own: Mapping[str, MetricDefinition], progress: Progress | None = None) -> MetricDefinition:
    """Defines any key. "valid/accuracy" takes the definition of "accuracy" among `own`."""
    if key in own:
        return own[key]
    if known := definition_of(key, progress):
        return known
    for metric_id in sorted(own, key=len, reverse=True):
        if key.endswith(f"/{metric_id}"):
            name = f"{own[metric_id].name} ({key.removesuffix(f'/{metric_id}')})"
            return dataclasses.replace(own[metric_id], metric_id=key, name=name)
    return MetricDefinition(key, key)
