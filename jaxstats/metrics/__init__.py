"""Metrics that accumulate inside compiled code and describe themselves."""

from jaxstats.metrics._base import Metric
from jaxstats.metrics._catalog import definition_of
from jaxstats.metrics._classification import Accuracy, FBeta, Precision, Recall
from jaxstats.metrics._collection import Collection
from jaxstats.metrics._early_stopping import EarlyStopping
from jaxstats.metrics._epochs import EpochTable
from jaxstats.metrics._values import (
    Last,
    Max,
    Mean,
    Min,
    MovingAverage,
    Perplexity,
    Std,
    Sum,
)

__all__ = [
    "Accuracy",
    "Collection",
    "EarlyStopping",
    "EpochTable",
    "FBeta",
    "Last",
    "Max",
    "Mean",
    "Metric",
    "Min",
    "MovingAverage",
    "Perplexity",
    "Precision",
    "Recall",
    "Std",
    "Sum",
    "definition_of",
]
