"""Write examples/activities: synthetic wrist accelerometer recordings of six subjects."""

from pathlib import Path

import numpy as np
import polars as pl

RATE = 25
# Frequency (Hz), amplitude (m/s²) and wrist tilt (radians).
ACTIVITIES = {
    "resting": (0.3, 0.15, 0.2),
    "walking": (1.8, 2.0, 1.0),
    "stairs": (1.5, 2.3, 0.9),
    "running": (2.7, 5.0, 0.7),
}


def generate_activity(rng: np.random.Generator, activity: str, subject_scale: np.ndarray) -> np.ndarray:
    frequency, amplitude, tilt = ACTIVITIES[activity] * subject_scale * rng.lognormal(0, 0.07, 3)
    sample_count = rng.integers(10 * RATE, 16 * RATE)
    phase = 2 * np.pi * np.cumsum(frequency * rng.lognormal(0, 0.15, sample_count)) / RATE
    heel_strike = (0.25 if activity == "stairs" else 0.5) * np.sin(2 * phase + 1)
    swing = np.stack([np.sin(phase) + heel_strike, 0.7 * np.sin(phase / 2), 0.4 * np.cos(phase)])
    gravity = 9.81 * np.array([np.sin(tilt), 0.1, np.cos(tilt)])
    return gravity[:, None] + amplitude * swing + rng.normal(0, 0.2 + 0.25 * amplitude, swing.shape)


def generate_recording(rng: np.random.Generator, subject_scale: np.ndarray) -> pl.DataFrame:
    segments = {
        activity: generate_activity(rng, activity, subject_scale) for activity in rng.permutation(list(ACTIVITIES))
    }
    x, y, z = np.hstack(list(segments.values())).round(2)
    labels = np.repeat(list(segments), [values.shape[1] for values in segments.values()])
    return pl.DataFrame({"time_ms": np.arange(len(x)) * 1000 // RATE, "x": x, "y": y, "z": z, "activity": labels})


def main() -> None:
    rng = np.random.default_rng(0)
    examples = Path(__file__).parent
    for subject in range(1, 7):
        directory = examples / "activities" / f"subject{subject}"
        subject_scale = rng.lognormal(0, 0.08, 3)
        directory.mkdir(parents=True, exist_ok=True)
        for name in ("morning", "evening"):
            generate_recording(rng, subject_scale).write_csv(directory / f"{name}.csv")
    generate_recording(rng, rng.lognormal(0, 0.08, 3)).drop("activity").write_csv(examples / "new_recording.csv")


if __name__ == "__main__":
    main()
