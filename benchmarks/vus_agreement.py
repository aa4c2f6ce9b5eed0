"""Our VUS-PR and buffer against the TSB-AD package's, on the detector's scores for series of up to STEPS steps.

pip install statsmodels matplotlib && pip install --no-deps TSB-AD
python benchmarks/vus_agreement.py DIRECTORY [STEPS]
"""

import sys
from pathlib import Path

from TSB_AD.evaluation.basic_metrics import generate_curve
from TSB_AD.utils.slidingWindows import find_length_rank

from tschorus import AnomalyDetector
from tschorus.evaluation.benchmark.anomaly import compute_vus_pr, estimate_buffer_size, read_labelled_series


def main(directory: Path, max_steps: float) -> None:
    same_buffers = []
    differences = []
    for X, labels, n_training in map(read_labelled_series, sorted(directory.glob("*.npz"))):
        buffer = estimate_buffer_size(X[0])
        same_buffers.append(buffer == find_length_rank(X[0].astype(float), rank=1))
        if len(labels) <= max_steps:
            scores = AnomalyDetector().fit([X[:, :n_training]]).step_scores([X])[0]
            reference = generate_curve(labels.astype(int), scores, buffer)[-1]
            differences.append(abs(compute_vus_pr(labels, scores, buffer) - reference))
    print(f"The buffer is the same for {sum(same_buffers)} of {len(same_buffers)} series.")
    print(f"VUS-PR differs by at most {max(differences):.1e} over {len(differences)} series.")


if __name__ == "__main__":
    main(Path(sys.argv[1]), float(sys.argv[2]) if len(sys.argv) > 2 else float("inf"))
