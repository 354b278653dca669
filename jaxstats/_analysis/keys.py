"""Finding the norm, the loss and the step under the names that trainers give them."""

import re
from collections.abc import Iterable

from jaxstats.metrics._catalog import split_layer_key

_NORM = r"(grad(ient)?s?_?((global|total|l2|2|2_0)_)?norm(_total|_l2|_global)?|g_?norm|(global|total)_norm)"
_BEFORE = r"(unclipped|raw|(pre|before)_?clip(ping)?)"
_AFTER = r"(clipped|(post|after)_?clip(ping)?)"
_PLAIN = r"((train|training|trainer|optim|optimizer|opt|metrics|charts|stats|progress|guard|global|total|l2)_)*"

# For each role, patterns from the surest to the least sure.
_PATTERNS = {
    "norm": [rf"({_BEFORE}_)?{_NORM}(_{_BEFORE})?", rf"grads?_{_BEFORE}_norm"],
    "clipped": [rf"{_AFTER}_({_NORM}|norm)|{_NORM}_{_AFTER}|grads?_{_AFTER}_norm"],
    "loss": [r"(last_|losses_)?loss(_train)?", r"(lm|ce|reduced_train)_loss"],
    "scale": [r"(loss|grad|amp)_scale"],
    "step": [r"global_?step", r"step(_count)?", r"steps|iter(ation)?s?|num_updates"],
}
_NOT_THE_NORM = re.compile(rf"(^|_)(max|min|clip|{_AFTER}|params?|weights?|updates?)_({_NORM})$")


def _words(key: str) -> str:
    """Lower-case words joined by "_", without the run's name that a W&B chart export puts in front."""
    return "_".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", key.rpartition(" - ")[2]).lower()))


def _rank(key: str, role: str) -> tuple[int, ...] | None:
    words, cadence = re.fullmatch(r"(.*?)(_step|_epoch)?", _words(key)).groups()  # type: ignore[union-attr]
    words = _words(key) if role == "step" else words
    if split_layer_key(key) or (role == "norm" and _NOT_THE_NORM.search(words) and not re.search(_BEFORE, words)):
        return None
    per_epoch = cadence == "_epoch" or "epoch" in words.split("_")
    for i, pattern in enumerate(_PATTERNS[role]):
        if re.fullmatch(rf"{_PLAIN}(epoch_)?({pattern})", words):
            # W&B's own "_step" counts calls of log, and a chart export repeats it for each run.
            return per_epoch, 0, i, role == "step" and (key.startswith("_") or " - " in key)
    # Under another prefix, such as "actor/", a norm is still a norm; but "time/step" is not the step.
    if role in ("norm", "clipped", "scale") and any(re.search(rf"(^|_)({p})$", words) for p in _PATTERNS[role]):
        return per_epoch, 1, 0, 0
    return None


def candidates(keys: Iterable[str], role: str) -> list[str]:
    """The keys that fit a role best; more than one is a tie."""
    ranks = {key: rank for key in keys if len(key) < 500 and (rank := _rank(key, role)) is not None}
    best = min(ranks.values(), default=None)
    return [key for key, rank in ranks.items() if rank == best]
