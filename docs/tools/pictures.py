"""Draw the tutorial's plots into docs/images. Run it from the repository's root."""

import matplotlib.pyplot as plt
import numpy as np
import polars as pl
from matplotlib.axes import Axes

import tschorus
from tschorus._utils.svg import get_category_color

ACTIVITIES = ["resting", "running", "stairs", "walking"]


def draw_recording(table: pl.DataFrame) -> Axes:
    _, axes = plt.subplots(figsize=(9, 2.8), layout="constrained")
    for channel_index, channel in enumerate("xyz"):
        values = table[channel] - table[channel].mean()
        axes.plot(table["time_ms"] / 1000, values - 16 * channel_index, color="#333333", linewidth=0.6)
    axes.set(xlabel="seconds", yticks=[0, -16, -32], yticklabels=list("xyz"))
    axes.margins(x=0)
    return axes


def shade_events(axes: Axes, events: pl.DataFrame) -> None:
    for start, end, label in events.select("start", "end", "label").iter_rows():
        axes.axvspan(
            start / 1000, end / 1000, color=get_category_color(ACTIVITIES.index(label)), alpha=0.25, linewidth=0
        )
        axes.text((start + end) / 2000, 1.03, label, transform=axes.get_xaxis_transform(), ha="center")


def draw_training_recording() -> None:
    table = pl.read_csv("examples/activities/subject1/morning.csv")
    label_runs = table.group_by(pl.col("activity").rle_id().alias("label_run")).agg(
        start=pl.col("time_ms").min(), end=pl.col("time_ms").max(), label=pl.col("activity").first()
    )
    axes = draw_recording(table)
    shade_events(axes, label_runs)
    for window_index in range(6):
        axes.plot(
            np.array([0, 2]) + window_index + 0.1,
            [-42 - 2 * (window_index % 3)] * 2,
            color=get_category_color(0),
            linewidth=2.5,
        )
    axes.text(8, -45, "windows of 2 s, one every 1 s", fontsize=9)
    plt.savefig("docs/images/recording.png", dpi=110)


def draw_prediction() -> None:
    data = tschorus.read("examples/activities", label="activity", group="folder", window="2s", step="1s")
    model = tschorus.Classifier().fit(data)
    events = tschorus.timeline(model, model.read("examples/new_recording.csv"), segments=True)
    shade_events(draw_recording(pl.read_csv("examples/new_recording.csv")), events)
    plt.savefig("docs/images/prediction.png", dpi=110)


if __name__ == "__main__":
    draw_training_recording()
    draw_prediction()
