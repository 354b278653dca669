"""Training telemetry for JAX."""

from jaxstats._core.count import Count
from jaxstats._core.gradients import GradientStats, gradient_stats, layer_stats
from jaxstats._core.history import HistoryReport, NormHistory, analyze_history
from jaxstats._core.layers import layer_names
from jaxstats._core.scaler import GradScaler, GradScalerStats
from jaxstats._optim.adopt import adopt
from jaxstats._optim.guard import guard
from jaxstats._optim.helpers import scale_loss, unless_skipped, value_and_grad
from jaxstats._optim.recorder import FlightRecorder
from jaxstats._optim.state import Outcome
from jaxstats._optim.telemetry import Telemetry, telemetry
from jaxstats._optim.track import track
