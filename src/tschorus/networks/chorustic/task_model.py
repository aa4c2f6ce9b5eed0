"""The task level of the ChorusTIC paper, which maps rows of features and context labels to class logits.

Each of its two stages first encodes the context and then processes queries conditioned on it: `summarize_columns` then
`embed_rows`, and `build_context_kv_caches` then `compute_logits`. Queries are therefore independent of each other.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from numpy.random import Generator

from tschorus._utils.arrays import Array, get_namespace
from tschorus.networks.base import Weights, initialize_layer, initialize_layer_norm
from tschorus.networks.chorustic.attention import Block, KVCache, Transformer
from tschorus.networks.engine import operations
from tschorus.networks.engine.runtime import run_forward, run_forward_batched

MAX_CLASSES = 10
_COLUMN_HEADS = 4
# Attention uses memory for each pair of a query and a context case, so queries are processed in batches.
_QUERY_BATCH_SIZE = 128


@dataclass(frozen=True)
class TaskConfig:
    """The defaults are the paper's."""

    cell_width: int = 128
    n_inducing_points: int = 128
    column_layers: int = 3
    row_layers: int = 3
    row_heads: int = 8
    row_tokens: int = 4
    row_rotary_base: float = 100_000
    context_layers: int = 12
    context_heads: int = 4
    context_hidden: int = 1024
    # The remaining options differ from the paper. Weights in model files of format 1 use them.
    cell_features: int = 1  # the number of adjacent features per column
    shortcut: bool = False  # features are standardized on the context, and added to the row embedding
    min_std: float = 1e-3  # variation over the context below this is mostly rounding error
    prior_cases: int = 4  # pseudo-count for shrinking a feature's variance toward the mean variance

    @property
    def row_width(self) -> int:
        return self.row_tokens * self.cell_width

    @property
    def row_blocks(self) -> list[Block]:
        return [Block(f"interaction.blocks.{i}", self.row_heads, self.row_rotary_base) for i in range(self.row_layers)]

    @property
    def context_blocks(self) -> list[Block]:
        return [Block(f"blocks.{i}", self.context_heads) for i in range(self.context_layers)]


def _make_column_block(layer: int, role: str) -> Block:
    """Return a block in which inducing points attend to cells (role "gather"), or cells to them (role "read")."""
    return Block(f"columns.blocks.{layer}.{role}", _COLUMN_HEADS)


@dataclass(frozen=True, eq=False, repr=False)
class TaskModel(Transformer):
    config: TaskConfig

    @classmethod
    def initialize_weights(cls, config: TaskConfig, rng: Generator) -> Weights:
        cell_width = config.cell_width
        row_width = config.row_width
        weights = initialize_layer(rng, "columns.embed", cell_width, config.cell_features)
        for layer in range(config.column_layers):
            weights[f"columns.blocks.{layer}.inducing"] = rng.normal(0, 0.02, (config.n_inducing_points, cell_width))
            for role in ("gather", "read"):
                weights |= _make_column_block(layer, role).initialize_weights(rng, cell_width, 2 * cell_width)
        for name in ("columns.scale", "columns.shift"):
            weights |= initialize_layer(rng, f"{name}.0", cell_width, cell_width) | initialize_layer_norm(
                f"{name}.1", cell_width
            )

        weights["interaction.summaries"] = rng.normal(0, 0.02, (config.row_tokens, cell_width))
        for block in config.row_blocks:
            weights |= block.initialize_weights(rng, cell_width, 2 * cell_width)
        weights |= initialize_layer_norm("interaction.norm", cell_width)

        weights["labels.weight"] = rng.standard_normal((MAX_CLASSES, row_width))
        for block in config.context_blocks:
            weights |= block.initialize_weights(rng, row_width, config.context_hidden)
        weights |= initialize_layer_norm("norm", row_width) | initialize_layer(
            rng, "expand", config.context_hidden, row_width
        )
        return weights | initialize_layer(rng, "decode", MAX_CLASSES, config.context_hidden)

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        return super().get_hidden_weight_slices() | {
            f"columns.{name}.0.weight": slice(None) for name in ("scale", "shift")
        }

    def _compute_mean_and_gain(self, context: Array) -> tuple[Array, Array]:
        """Return each feature's mean and inverse standard deviation over the context."""
        xp = get_namespace(context)
        config = self.config
        mean = xp.mean(context, axis=0, keepdims=True)
        if not config.shortcut:
            return xp.zeros_like(mean), xp.ones_like(mean)
        n_cases = xp.sum(xp.ones_like(context[:, :1]), axis=0)
        variance = xp.mean(xp.square(context - mean), axis=0, keepdims=True)
        prior = xp.mean(variance, axis=1, keepdims=True)
        shrunk_variance = (variance * n_cases + prior * config.prior_cases) / (n_cases + config.prior_cases)
        return mean, 1 / xp.sqrt(shrunk_variance + config.min_std**2)

    def _split_columns(self, features: Array) -> Array:
        """Reshape `(rows, features)` to `(columns, rows, cell features)`."""
        xp = get_namespace(features)
        size = self.config.cell_features
        return xp.permute_dims(xp.reshape(features, (-1, features.shape[1] // size, size)), (1, 0, 2))

    def summarize_columns(self, context: Array) -> tuple[Array, ...]:
        """Return the summary of `(cases, features)` context that `embed_rows` needs. Labels are not used."""
        xp = get_namespace(context)
        mean, gain = self._compute_mean_and_gain(context)
        cells = self._apply_linear("columns.embed", self._split_columns((context - mean) * gain))
        kv_caches: list[KVCache] = []
        for layer in range(self.config.column_layers):
            if layer:
                cells = self.attend(cells, *kv_caches[-1], block=_make_column_block(layer - 1, "read"))
            inducing = xp.zeros_like(cells[:, :1]) + self.weights[f"columns.blocks.{layer}.inducing"]
            gather = _make_column_block(layer, "gather")
            gathered = self.attend(inducing, *self.build_kv_cache(cells, block=gather), block=gather)
            kv_caches.append(self.build_kv_cache(gathered, block=_make_column_block(layer, "read")))
        keys, values = zip(*kv_caches, strict=True)
        return mean, gain, xp.stack(keys), xp.stack(values)

    def _embed_cells(self, features: Array, keys: Array, values: Array) -> Array:
        """Return `(rows, columns, cell width)` cell embeddings, each conditioned on its column."""
        xp = get_namespace(features)
        config = self.config
        columns = self._split_columns(features)
        cells = self._apply_linear("columns.embed", columns)
        for layer in range(config.column_layers):
            cells = self.attend(cells, keys[layer], values[layer], block=_make_column_block(layer, "read"))
        scale = self._apply_layer_norm("columns.scale.1", self._apply_linear("columns.scale.0", cells))
        shift = self._apply_layer_norm("columns.shift.1", self._apply_linear("columns.shift.0", cells))
        if config.cell_features > 1:
            columns = xp.concat([columns] * (config.cell_width // config.cell_features), axis=-1)
        return xp.permute_dims(columns * scale + shift, (1, 0, 2))

    def _embed_row_batch(self, features: Array, mean: Array, gain: Array, keys: Array, values: Array) -> Array:
        xp = get_namespace(features)
        config = self.config
        features = (features - mean) * gain
        cells = self._embed_cells(features, keys, values)
        summaries = xp.zeros_like(cells[:, :1]) + self.weights["interaction.summaries"]
        tokens = xp.concat([summaries, cells], axis=1)
        for block in config.row_blocks:
            tokens = self.attend(tokens, block=block)
        rows = xp.reshape(
            self._apply_layer_norm("interaction.norm", tokens[:, : config.row_tokens]), (-1, config.row_width)
        )
        if config.shortcut:
            rows = rows + operations.pad(features, 1, 0, config.row_width - features.shape[1])
        return rows

    def embed_rows(self, features: Array, summary: Sequence[Array], device: str = "cpu") -> Array:
        """Map `(rows, features)` of the context or of queries to `(rows, row width)`."""
        return run_forward_batched(
            self._embed_row_batch, features, *summary, axis=0, batch_size=_QUERY_BATCH_SIZE, device=device
        )

    def _attend_to_context(self, tokens: Array, kv_cache: KVCache, counts: Array, block: Block, device: str) -> Array:
        return run_forward_batched(
            self.attend, tokens, *kv_cache, counts, axis=1, batch_size=_QUERY_BATCH_SIZE, device=device, block=block
        )

    def build_context_kv_caches(
        self, rows: Array, labels: Array, counts: Array = None, device: str = "cpu"
    ) -> list[KVCache]:
        """Return each layer's keys and values of the context, for `(labellings, cases)` labels.

        Float32 `counts` is the number of identical cases that each case represents.
        """
        tokens = rows + self.weights["labels.weight"][labels]
        kv_caches = []
        blocks = self.config.context_blocks
        for block in blocks:
            kv_caches.append(run_forward(self.build_kv_cache, tokens, device=device, block=block))
            if block != blocks[-1]:  # the last block's context output is unused
                tokens = self._attend_to_context(tokens, kv_caches[-1], counts, block, device)
        return kv_caches

    def _decode(self, tokens: Array) -> Array:
        xp = get_namespace(tokens)
        hidden = operations.gelu(self._apply_linear("expand", self._apply_layer_norm("norm", tokens)))
        with operations.disable_autocast(tokens):
            return self._apply_linear("decode", xp.astype(hidden, xp.float32, copy=False))

    def compute_logits(
        self, rows: Array, kv_caches: Sequence[KVCache], counts: Array = None, device: str = "cpu"
    ) -> Array:
        """Return logits of shape `(labellings, queries, MAX_CLASSES)`."""
        n_labellings = len(kv_caches[0][0])
        tokens = get_namespace(rows).broadcast_to(rows, (n_labellings, *rows.shape))
        for block, kv_cache in zip(self.config.context_blocks, kv_caches, strict=True):
            tokens = self._attend_to_context(tokens, kv_cache, counts, block, device)
        return run_forward(self._decode, tokens, device=device)
