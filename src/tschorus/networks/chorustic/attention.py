"""The pre-norm transformer block that all parts of ChorusTIC use."""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tschorus._utils.arrays import Array, get_namespace
from tschorus.networks.base import Network, Weights, initialize_layer, initialize_layer_norm
from tschorus.networks.engine import operations

KVCache = tuple[Array, Array]  # keys and values, each (sets, heads, tokens, head size)

_MATRIX_LAYERS = "query", "key", "value", "output", "expand", "contract"


@dataclass(frozen=True)
class Block:
    """The name prefix of a block's weights, and the hyperparameters that their shapes do not determine."""

    name: str
    heads: int
    rotary_base: float = 0  # if set, tokens have rotary positions
    dropout: float = 0

    def initialize_weights(
        self, rng: Generator, width: int, hidden: int, head_size: int | None = None, bias: bool = True
    ) -> Weights:
        inner_size = self.heads * head_size if head_size else width
        weights = initialize_layer_norm(f"{self.name}.attention_norm", width) | initialize_layer_norm(
            f"{self.name}.feed_norm", width
        )
        for layer in ("query", "key", "value"):
            weights |= initialize_layer(rng, f"{self.name}.{layer}", inner_size, width, bias=bias)
        weights |= initialize_layer(rng, f"{self.name}.expand", hidden, width)
        for layer, inputs in (("output", inner_size), ("contract", hidden)):  # zeros make a new block the identity
            weights[f"{self.name}.{layer}.weight"] = np.zeros((width, inputs))
            weights[f"{self.name}.{layer}.bias"] = np.zeros(width)
        return weights


def compute_position_frequencies(n_pairs: int, base: float) -> np.ndarray:
    """Return the frequencies of rotary and sinusoidal position encodings, in radians per token."""
    return float(base) ** -(np.arange(n_pairs) / n_pairs)


class Transformer(Network):
    """A network made of `Block` layers. Tokens have shape `(sets, tokens, width)`."""

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        suffixes = tuple(f".{layer}.weight" for layer in _MATRIX_LAYERS)
        return {name: slice(None) for name in self.weights if f".{name}".endswith(suffixes)}

    def _apply_rotary_embedding(self, heads: Array, base: float) -> Array:
        xp = get_namespace(heads)
        size = heads.shape[-1]
        frequencies = compute_position_frequencies(size // 2, base)
        angles = operations.make_positions(heads, 2)[:, None] * self._make_constant(
            np.concat([-frequencies, frequencies])
        )
        # A product with a permutation matrix swaps the halves faster than slicing does.
        swapped = heads @ self._make_constant(np.roll(np.eye(size), size // 2, axis=1))
        return heads * xp.astype(xp.cos(angles), heads.dtype) + swapped * xp.astype(xp.sin(angles), heads.dtype)

    def _project_heads(self, block: Block, layer: str, normalized: Array) -> Array:
        xp = get_namespace(normalized)
        projected = self._apply_linear(f"{block.name}.{layer}", normalized)
        n_sets, n_tokens, inner_size = projected.shape
        heads = xp.permute_dims(
            xp.reshape(projected, (n_sets, n_tokens, block.heads, inner_size // block.heads)), (0, 2, 1, 3)
        )
        return (
            self._apply_rotary_embedding(heads, block.rotary_base) if block.rotary_base and layer != "value" else heads
        )

    def _apply_dropout(self, block: Block, values: Array) -> Array:
        return operations.dropout(values, block.dropout) if self.training and block.dropout else values

    def build_kv_cache(self, tokens: Array, *, block: Block) -> KVCache:
        """Return the keys and values with which other tokens attend to `tokens`."""
        normalized = self._apply_layer_norm(f"{block.name}.attention_norm", tokens)
        return self._project_heads(block, "key", normalized), self._project_heads(block, "value", normalized)

    def attend(
        self, tokens: Array, keys: Array = None, values: Array = None, counts: Array = None, *, block: Block
    ) -> Array:
        """Apply `block` with self-attention, or with cross-attention if `keys` and `values` are given.

        `counts` is the number of identical tokens that each key represents.
        """
        xp = get_namespace(tokens)
        normalized = self._apply_layer_norm(f"{block.name}.attention_norm", tokens)
        if keys is None:
            keys = self._project_heads(block, "key", normalized)
            values = self._project_heads(block, "value", normalized)
        bias = None if counts is None else xp.log(counts)[None]
        attended = operations.attention(self._project_heads(block, "query", normalized), keys, values, bias)
        merged_shape = (*tokens.shape[:2], block.heads * values.shape[3])
        return self._apply_output_layers(
            block, tokens, xp.reshape(xp.permute_dims(attended, (0, 2, 1, 3)), merged_shape)
        )

    def attend_single_token(self, tokens: Array, *, block: Block) -> Array:
        """Apply `block` where each token attends only to itself, so that attention returns its value."""
        normalized = self._apply_layer_norm(f"{block.name}.attention_norm", tokens)
        return self._apply_output_layers(block, tokens, self._apply_linear(f"{block.name}.value", normalized))

    def _apply_output_layers(self, block: Block, tokens: Array, attended: Array) -> Array:
        tokens = tokens + self._apply_dropout(block, self._apply_linear(f"{block.name}.output", attended))
        hidden = operations.gelu(
            self._apply_linear(f"{block.name}.expand", self._apply_layer_norm(f"{block.name}.feed_norm", tokens))
        )
        return tokens + self._apply_dropout(
            block, self._apply_linear(f"{block.name}.contract", self._apply_dropout(block, hidden))
        )
