"""Comparisons and figures, on made-up runs."""

import json

import jax
import numpy as np
import pytest
from scipy import stats

import epo_jax
from epo_jax import Result, cli, compare
from epo_jax.analysis import intervals
from epo_jax.run.sweeps import Member
from epo_jax.store import tables

KEY, RNG = jax.random.key(0), np.random.default_rng(0)
ODD = ["=1+2, a", "_under $x^2$", "a/b: 100%"]


def run(returns, **metrics):
    steps = 100 * np.arange(1, np.shape(returns)[-1] + 1) + np.zeros(np.shape(returns), int)
    metrics = {"episode_return": returns, "fault": 0 * steps} | metrics
    return Result(None, None, {name: np.array(x) for name, x in metrics.items()} | {"steps": steps})


def write(root, labels, seed, result):
    (folder := Member(labels, seed, None).folder(root)).mkdir(parents=True)
    (folder / "metrics.csv").write_bytes(b"".join(tables.to_csv(result.metrics, header=True)))


def test_it_agrees_with_scipy():
    a, b = np.round(RNG.normal(size=13), 1), np.round(RNG.normal(0.5, size=10), 1)
    found = compare({"a": a, "b": b}, KEY)
    level = 1 - 2 * stats.norm.sf((13 / 12) ** 0.5 * stats.t.ppf(0.975, 12))
    reference = stats.bootstrap(
        (a,), lambda x, axis: stats.trim_mean(x, 0.25, axis=axis), method="percentile",
        confidence_level=level, n_resamples=50_000, rng=0,
    )  # fmt: skip
    value, *ends = found.entries["a"].iqm
    assert value == pytest.approx(stats.trim_mean(a, 0.25))
    assert ends == pytest.approx(reference.confidence_interval, abs=0.04)
    assert found.chances["b", "a"].value == pytest.approx(stats.mannwhitneyu(b, a).statistic / 130)
    assert found.chances["b", "a"].low == pytest.approx(1 - found.chances["a", "b"].high)


@pytest.mark.parametrize(("tasks", "seeds"), [(1, 5), (1, 10), (1, 30), (4, 5)])
def test_intervals_cover_a_known_mean_about_95_times_in_100(tasks, seeds):
    scores = list(np.random.default_rng(1).normal(3, 2, size=(tasks, 1000, seeds)))
    _, low, high = intervals.bootstrap(intervals.interquartile_mean, [scores], RNG, 1000)
    assert 0.92 <= np.mean((low < 3) & (high > 3)) <= 0.975


def test_tasks_are_scaled_and_compared_one_by_one():
    runs = {"a": {"x": [0, 1], "y": [300, 400]}, "b": {"x": [2, 4], "y": [0, 100]}}
    assert compare(runs, KEY).chances["a", "b"] == (0.5, 0.5, 0.5)
    assert compare(runs, KEY).entries["a"].iqm.value == (0.25 + 0.75) / 2
    assert compare(runs, KEY, ranges={"x": (0, 10), "y": (0, 1000)}).entries["a"].iqm.value == 0.2
    with pytest.raises(ValueError, match="'b' has the tasks"):
        compare(runs | {"b": {"x": [1]}}, KEY)


def test_a_score_is_the_last_tenth_of_what_was_measured_and_diverged_runs_count():
    rising, nan = np.arange(20.0), np.full(20, np.nan)
    sparse = np.where(rising % 5 == 4, -rising, np.nan)
    runs = {"both": run([rising, 2 * rising]), "early": run(nan, fault=rising > 3)}
    found = compare(runs | {"late": run(rising, fault=rising > 4)}, KEY).entries
    assert [x.scores[""] for x in found.values()] == [[18, 36], [4], [4]]
    assert [x.diverged for x in found.values()] == [0, 1, 1]
    assert compare(run(rising, eval_return=sparse), KEY).entries["result"].scores == {"": [-19]}
    with pytest.raises(ValueError, match="Did you mean 'episode_return'"):
        compare(runs, KEY, "episode_retrun")


def test_odd_names_stay_text_from_a_sweeps_folder_to_tables_and_figures(tmp_path, capsys):
    for index, label in enumerate(ODD):
        for seed in range(3):
            for task in ("brax:ant", "Catch"):
                write(tmp_path, (label, f"env={task}"), seed, run(RNG.normal(9 * index, size=20)))
    cli.commands._parse(["compare", str(tmp_path), "--json"])()
    entries = json.loads(capsys.readouterr().out)["entries"]
    assert list(entries) == ODD and list(entries[ODD[0]]["scores"]) == ["Catch", "brax:ant"]
    found = compare(tmp_path, KEY)
    assert found.chances[ODD[2], ODD[0]] == (1, 1, 1)
    assert all(f"\n{label}  " in str(found) for label in ODD)
    for figure in (found.figure(), epo_jax.plot(tmp_path)):
        figure.draw_without_rendering()
        texts = figure.findobj(lambda x: hasattr(x, "get_parse_math") and not x.get_parse_math())
        assert all(any(label in text.get_text() for text in texts) for label in ODD)


def test_a_curve_leaves_out_carried_values_and_has_a_band_and_smooths():
    stairs = run([np.nan, 1, 1, 1, 4, 4, 4, 7], episodes=[0, 1, 0, 0, 2, 1, 0, 1])
    noisy = run(RNG.normal(size=(6, 200)))
    axes = epo_jax.plot(
        {"a": stairs, "b": noisy}, metrics=["episode_return"], labels=["x", "y"]
    ).axes
    assert axes[0].lines[0].get_xydata().tolist() == [[200, 1], [500, 4], [600, 4], [800, 7]]
    assert [text.get_text() for text in axes[0].get_legend().get_texts()] == ["x", "y (6 seeds)"]
    band = axes[0].collections[1].get_paths()[0]
    assert band.contains_points(axes[0].lines[1].get_xydata()[1:-1]).all()
    smooth = epo_jax.plot(noisy, smooth=0.2).axes[0].lines[0].get_ydata()
    assert smooth.std() < 0.4 * axes[0].lines[1].get_ydata().std()


def test_entries_that_are_named_like_seeds_stay_apart(tmp_path):
    labels = ["seed-1", "seed-2", "seed-averaged"]
    for index, label in enumerate(labels):
        write(tmp_path, (label,), 0, run([index] * 3))
    found = compare(tmp_path, KEY).entries
    assert [found[label].iqm.value for label in labels] == [0, 1, 2]
