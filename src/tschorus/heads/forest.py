"""A random forest that scikit-learn fits, stored as arrays so that prediction and saving need no scikit-learn."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import scipy

from tschorus._utils.parallel import get_thread_count

_N_TREES = 200


@dataclass(frozen=True)
class Forest:
    roots: np.ndarray
    features: np.ndarray  # the column that each node tests; negative at a leaf
    thresholds: np.ndarray
    children: np.ndarray  # (nodes, 2)
    # The data, indices and indptr of a CSR (nodes, classes) matrix, which is sparse because most leaves are pure.
    leaf_probabilities: np.ndarray
    leaf_classes: np.ndarray
    leaf_offsets: np.ndarray
    n_classes: int

    @classmethod
    def fit(cls, features: np.ndarray, codes: np.ndarray, sample_weight: np.ndarray | None, random_state: Any) -> Self:
        from sklearn.ensemble import RandomForestClassifier

        model = RandomForestClassifier(_N_TREES, n_jobs=get_thread_count(), random_state=random_state)
        model.fit(features, codes, sample_weight)
        trees = [estimator.tree_ for estimator in model.estimators_]
        roots = np.cumsum([0, *(tree.node_count for tree in trees[:-1])])
        children = [
            root + np.column_stack([tree.children_left, tree.children_right])
            for tree, root in zip(trees, roots, strict=True)
        ]
        leaf_matrices = [scipy.sparse.csr_array(tree.value[:, 0] * (tree.feature < 0)[:, None]) for tree in trees]
        leaf_matrix = scipy.sparse.vstack(leaf_matrices, format="csr")
        return cls(
            roots=roots,
            features=np.concatenate([tree.feature for tree in trees], dtype=np.int32),
            thresholds=np.concatenate([tree.threshold for tree in trees]),
            children=np.concatenate(children, dtype=np.int32),
            leaf_probabilities=leaf_matrix.data,
            leaf_classes=leaf_matrix.indices,
            leaf_offsets=leaf_matrix.indptr,
            n_classes=len(model.classes_),
        )

    def _find_leaves(self, features: np.ndarray) -> np.ndarray:
        """Return the flattened `(cases, trees)` indices of the leaves that the cases reach."""
        nodes = np.tile(self.roots, len(features))
        active = np.flatnonzero(self.features[nodes] >= 0)
        while len(active):
            current = nodes[active]
            cases = active // len(self.roots)
            goes_right = features[cases, self.features[current]] > self.thresholds[current]
            nodes[active] = self.children[current, goes_right.view(np.int8)]
            active = active[self.features[nodes[active]] >= 0]
        return nodes

    def predict_proba(self, features: np.ndarray) -> np.ndarray:
        n_nodes = len(self.features)
        n_trees = len(self.roots)
        leaf_matrix = scipy.sparse.csr_array(
            (self.leaf_probabilities, self.leaf_classes, self.leaf_offsets), (n_nodes, self.n_classes)
        )
        leaves = self._find_leaves(features)
        case_offsets = np.arange(0, len(leaves) + 1, n_trees)
        leaf_weights = scipy.sparse.csr_array(
            (np.full(len(leaves), 1 / n_trees), leaves, case_offsets), (len(features), n_nodes)
        )
        return (leaf_weights @ leaf_matrix).toarray()
