import html.parser

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax
import pytest

import jaxstats as js
from jaxstats.cli import main
from tests.helpers import NAN, run_steps, shared

NAME = r"<script>$\oops$"
plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    grads = {"a": jnp.ones(40).at[30].set(NAN), "b": jnp.ones(40).at[24].set(900)}
    tx = js.guard(optax.sgd(1.0), max_grad_norm=9.0, layers=True, watch=("updates", "params"))
    records, recorder = run_steps(tx, grads)[2], js.FlightRecorder(["a", NAME])
    flight = jax.lax.scan(lambda s, r: (recorder.update(s, r, 1.0, batch_id=7), None), recorder.init(), records)[0]
    with js.RunLogger(path := tmp_path_factory.mktemp("run"), layer_names=recorder.layer_names) as logger:
        logger.log((records, {"loss": jnp.arange(40.0)[::-1], NAME: jnp.ones(40)}))
        logger.log_incidents(recorder.incidents(flight))
    assert repr(js.load(path).incidents) == repr(tuple(recorder.incidents(flight)))
    return path


def test_plots_take_and_return_axes_and_label_them(directory):
    run, (_, given) = js.load(directory), plt.subplots(3)
    assert js.plot.overview(run, given) is given
    assert [ax.get_ylabel() for ax in given] == ["loss", "Gradient norm", "Skips"]
    lines = {line.get_label(): line.get_xydata() for line in given[1].lines}
    assert lines["spike"][:, 0].tolist() == [25] and (lines["cap"][:, 1] == 9).all()
    assert given[2].lines[0].get_xdata().tolist() == [31]
    assert js.plot.update_ratio(run).lines[0].get_ydata()[0] == pytest.approx(1)
    heatmap, compared = js.plot.layer_heatmap(run), js.plot.compare({"_x": run, NAME: run}, NAME)
    assert heatmap.collections[0].get_array()[1, 24] == 900 and len(compared.get_legend().texts) == 2
    for ax in (heatmap, compared):
        ax.figure.canvas.draw()
    with pytest.raises(ValueError, match="clock=clock"):
        js.plot.throughput(run)


def test_throughput_is_that_of_each_stretch(tmp_path):
    now, progress = [1.0], js.Progress(batch_size=10)
    clock, update = js.Clock(lambda: now[0]), jax.jit(progress.update)

    def step(snapshot, seconds):
        now[0] += seconds
        return jax.block_until_ready(update(snapshot, 1.0))

    snapshot = progress.init()
    with js.RunLogger(tmp_path, clock=clock) as logger:
        for seconds in (9, 1, 1, 5):
            logger.log(snapshot := clock.time(step)(snapshot, seconds))
    ax = js.plot.throughput(js.load(tmp_path))
    assert ax.lines[1].get_ydata() == pytest.approx([10, 10, 2]) and "samples/s" in ax.get_ylabel()


def test_a_long_series_is_thinned_but_keeps_its_spikes(tmp_path):
    norms, spikes = np.ones(200_000), [1234, 77_777, 199_999]
    norms[spikes] = [5, 6, 7]  # Below the spike threshold, so only the line shows them.
    with js.RunLogger(tmp_path) as logger:
        logger.log({"grad_norm": norms}, step=np.arange(len(norms)))
    steps, values = js.plot.overview(js.load(tmp_path))[0].lines[0].get_data()
    assert len(steps) < 5000 and steps[values > 1].tolist() == spikes


class Page(html.parser.HTMLParser):
    def __init__(self, source, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        assert main(["report", str(source), "-o", str(path)]) == 0
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_the_report_is_self_contained_and_names_stay_text(directory, tmp_path):
    page = Page(directory, tmp_path / "report.html")
    assert "script" not in page.tags and f"It first shows in {NAME}" in page.text
    assert "step 25: norm 900" in page.text and "step 31: non-finite gradient on batch 7" in page.text
    assert len(page.links) == 3 and all(link.startswith("data:image/png") for link in page.links)
    assert "<script>" not in js.load(directory)._repr_html_()


def test_reports_of_public_logs(tmp_path):
    assert "step 205" in Page(shared("logs/hf_trainer_grpo.json"), tmp_path / "a.html").text
    assert "Non-finite steps" in Page(shared("logs/nemo_all_nan.jsonl"), tmp_path / "b.html").text


def test_vmapped_runs_are_audited_and_reported_apart(tmp_path, capsys):
    with js.RunLogger(tmp_path / "run") as logger:
        logger.log({"grad_norm": np.array([[1, 1], [1, NAN]])}, step=[1, 2], axes=("step", "seed"))
    assert [finding.title for finding in js.diagnose(js.load(tmp_path / "run"))] == ["seed=1: Non-finite steps"]
    assert main(["audit", str(tmp_path / "run")]) == 1 and capsys.readouterr().out.count("OK:") == 1
    assert "seed=1" in Page(tmp_path / "run", tmp_path / "report.html").text


def test_the_report_never_overwrites_its_log(tmp_path):
    (log := tmp_path / "log.csv").write_text("grad_norm\n1\n")
    assert main(["report", str(log), "-o", str(log)]) == 2 and log.read_text() == "grad_norm\n1\n"


@pytest.mark.parametrize("use", [js.diagnose, js.plot.overview, js.plot.throughput, js.plot.layer_heatmap])
def test_a_path_in_place_of_a_run_says_to_load_it(use):
    with pytest.raises(ValueError, match=r"jaxstats\.load"):
        use("runs/first")
