"""Write examples/pump: synthetic recordings. new.csv has a spike, a noise burst and a pressure drop."""

from pathlib import Path

import numpy as np
import polars as pl

RATE = 50


def generate_recording(seconds: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    time = np.arange(seconds * RATE) / RATE
    angle = 2 * np.pi * 2 * time + rng.uniform(0, 6)
    load = np.sin(2 * np.pi * time / 9 + rng.uniform(0, 6))
    noise = rng.standard_normal((3, len(time)))
    return {
        "seconds": time,
        "vibration": np.sin(angle) + 0.4 * np.sin(2 * angle) + 0.08 * noise[0],
        "pressure": 3 + 0.3 * load + 0.1 * np.sin(angle) + 0.02 * noise[1],
        "current": 11 + load + 0.1 * noise[2],
    }


def main() -> None:
    rng = np.random.default_rng(0)
    normal = generate_recording(90, rng)
    new = generate_recording(70, rng)
    new["vibration"][12 * RATE] += 2
    new["vibration"][33 * RATE : 36 * RATE] += 0.35 * rng.standard_normal(3 * RATE)
    new["pressure"][55 * RATE : 60 * RATE] -= 0.4
    directory = Path(__file__).parent / "pump"
    directory.mkdir(exist_ok=True)
    for name, columns in (("normal", normal), ("new", new)):
        pl.DataFrame(columns).write_csv(directory / f"{name}.csv", float_precision=2)
    events = {"start": [12.0, 33, 55], "end": [12.02, 36, 60], "label": ["knock", "rattle", "pressure loss"]}
    pl.DataFrame(events).write_csv(directory / "events.csv")


if __name__ == "__main__":
    main()
