"""The signal level of ChorusTIC, which encodes a case with any number of channels as one row of features.

The tokenizer, which follows Mantis, produces one token per patch of steps.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from tschorus._utils.arrays import Array, get_namespace, z_normalize
from tschorus.networks.base import Network, Weights, initialize_layer, initialize_layer_norm
from tschorus.networks.chorustic.attention import Block, Transformer, compute_position_frequencies
from tschorus.networks.engine import operations
from tschorus.networks.engine.runtime import run_forward, run_forward_batched

_SCALAR_WIDTH = 32
_SCALES = np.logspace(-4, 4, 9)

N_GROUPS = 4
SLOTS_PER_GROUP = 4
N_SLOTS = N_GROUPS * SLOTS_PER_GROUP
_CHANNEL_HEADS = 4
_SINUSOID_BASE = 10_000


def prepare_signal_inputs(series: np.ndarray) -> np.ndarray:
    """Convert `(..., time)` values near unit scale to float32 `(..., 3, time)`: z-normalized, differenced and raw."""
    normalized = z_normalize(series)
    differences = np.diff(normalized, append=normalized[..., -1:]).round(12)  # a linear series has only rounding error
    return np.stack([normalized, z_normalize(differences), series], axis=-2, dtype=np.float32)


def _initialize_tokenizer(rng: Generator, width: int, filters: int, kernel_size: int) -> Weights:
    weights = initialize_layer(rng, "tokeniser.merge", width, 2 * filters + 2 * _SCALAR_WIDTH)
    weights |= initialize_layer_norm("tokeniser.norm", width)
    for name in ("shape", "change"):
        # The last row is the bias.
        weights[f"tokeniser.{name}.kernel"] = rng.uniform(-1, 1, (kernel_size + 1, filters)) / kernel_size**0.5
        weights[f"tokeniser.{name}.gain"] = np.ones(filters)
        weights[f"tokeniser.{name}.offset"] = np.zeros(filters)
    for name in ("mean", "deviation"):
        weights[f"tokeniser.{name}.lines"] = rng.random((len(_SCALES), 2, _SCALAR_WIDTH))  # slopes and intercepts
    return weights


def _factorize_layer_norm(inputs: Array, matrix: Array, epsilon: float) -> tuple[Array, Array]:
    """Return two factors of the layer norm of `inputs @ matrix`, without computing that wide product."""
    xp = get_namespace(inputs)
    centred = matrix - get_namespace(matrix).mean(matrix, axis=-1, keepdims=True)
    covariance = centred @ centred.mT / matrix.shape[-1]
    variance = xp.sum((inputs @ covariance) * inputs, axis=-1, keepdims=True)
    return inputs * (1 / xp.sqrt(operations.relu(variance) + epsilon)), centred


class Tokenizer(Network):
    """The part of a `SignalEncoder` that uses the weights with the prefix `tokeniser`."""

    def convolve_patches(self, name: str, series: Array) -> Array:
        """Map `(series, time)` to `(series, patches, filters)`: convolution, layer norm and mean per patch."""
        xp = get_namespace(series)
        config = self.config
        windows = operations.pad(operations.unfold(series[..., None], config.kernel_size), -1, 0, 1, fill=1.0)
        windows, kernel = _factorize_layer_norm(windows, self.weights[f"tokeniser.{name}.kernel"], 1e-5)

        def average_patches(steps: Array) -> Array:
            patches = xp.reshape(steps, (-1, series.shape[1] // config.patch_size, config.patch_size, steps.shape[2]))
            return xp.mean(patches, axis=2)

        patches = (
            average_patches(operations.relu(windows @ kernel))
            if config.rectified
            else average_patches(windows) @ kernel
        )
        return patches * self.weights[f"tokeniser.{name}.gain"] + self.weights[f"tokeniser.{name}.offset"]

    def embed_scalars(self, name: str, values: Array) -> Array:
        """Embed `(series, patches)` scalars of any magnitude, as a mixture over scales weighted by proximity."""
        xp = get_namespace(values)
        with operations.disable_autocast(values):
            ratios = xp.reshape(values, (1, -1)) / self._make_constant(_SCALES[:, None])
            proximity = 1 / xp.log(xp.abs(ratios) + 1.1)
            scale_weights = proximity / xp.sum(proximity, axis=0)
            points = xp.stack([ratios, xp.ones_like(ratios)], axis=-1)
            points, lines = _factorize_layer_norm(points, self.weights[f"tokeniser.{name}.lines"], 1e-15)
            by_value = xp.permute_dims(points * scale_weights[..., None], (1, 0, 2))
            mixed = xp.reshape(by_value, (-1, values.shape[1], 2 * len(_SCALES)))
            return mixed @ lines.reshape(-1, _SCALAR_WIDTH)

    def embed_patches(self, inputs: Array) -> Array:
        """Map `(series, 3, time)` from `prepare_signal_inputs` to `(series, patches, width)`."""
        xp = get_namespace(inputs)
        size = self.config.patch_size
        raw = xp.reshape(inputs[:, 2], (-1, inputs.shape[2] // size, size))
        means = xp.mean(raw, axis=2)
        centred = raw - means[..., None]
        stds = xp.sqrt(xp.sum(centred * centred, axis=2) / (size - 1))
        parts = [
            self.convolve_patches("shape", inputs[:, 0]),
            self.convolve_patches("change", inputs[:, 1]),
            self.embed_scalars("mean", means),
            self.embed_scalars("deviation", stds),
        ]
        return self._apply_layer_norm(
            "tokeniser.norm", self._apply_linear("tokeniser.merge", xp.concat(parts, axis=-1)), 1e-15
        )


@dataclass(frozen=True)
class SignalConfig:
    """The defaults are the paper's."""

    length: int = 512  # every series is resampled to this
    patch_size: int = 16
    width: int = 512
    filters: int = 512
    kernel_size: int = 17
    hidden_size: int = 512
    heads: int = 8
    dual_layers: int = 3
    readout_layers: int = 6
    readout_head_size: int = 128
    slot_features: int = 32
    dropout: float = 0.1
    # The remaining options differ from the paper, so that a small network can learn on a small training budget.
    rectified: bool = False  # the tokeniser's convolutions end in a ReLU
    rotary_base: float = 0  # attention over time has rotary positions
    mean_token: bool = False  # the mean patch token is concatenated with the summary token
    per_slot_projections: bool = False  # if set, a channel in several slots gives distinct features

    @property
    def n_features(self) -> int:
        return N_SLOTS * self.slot_features

    @property
    def time_blocks(self) -> list[Block]:
        return [Block(f"over_time.{i}", self.heads, self.rotary_base, self.dropout) for i in range(self.dual_layers)]

    @property
    def channel_blocks(self) -> list[Block]:
        return [Block(f"over_channels.{i}", _CHANNEL_HEADS, 0, self.dropout) for i in range(self.dual_layers)]

    @property
    def readout_blocks(self) -> list[Block]:
        return [Block(f"readout.{i}", self.heads, self.rotary_base, self.dropout) for i in range(self.readout_layers)]


def sample_slots(rng: Generator, n_channels: int, n_draws: int) -> np.ndarray:
    """Return `(draws, N_GROUPS, SLOTS_PER_GROUP)` channel indices, from concatenated random permutations.

    No channel is repeated before all channels have been used.
    """
    if n_channels <= N_SLOTS:
        permutations = rng.permuted(np.tile(np.arange(n_channels), (n_draws, -(-N_SLOTS // n_channels), 1)), axis=2)
        return permutations.reshape(n_draws, -1)[:, :N_SLOTS].reshape(n_draws, N_GROUPS, SLOTS_PER_GROUP)
    permutations = rng.permuted(np.tile(np.arange(n_channels), (-(-n_draws * N_SLOTS // n_channels), 1)), axis=1)
    return permutations.ravel()[: n_draws * N_SLOTS].reshape(n_draws, N_GROUPS, SLOTS_PER_GROUP)


def partition_slots(rng: Generator, n_channels: int) -> np.ndarray:
    """Assign slots like `sample_slots`, but with each channel in one group, so that it is encoded once.

    Remaining slots are filled by repeating whole groups.
    """
    groups = np.array_split(rng.permutation(n_channels), -(-n_channels // SLOTS_PER_GROUP))
    filled = np.array([np.resize(group, SLOTS_PER_GROUP) for group in groups])
    return np.resize(filled, (-(-len(groups) // N_GROUPS), N_GROUPS, SLOTS_PER_GROUP))


def count_slot_repeats(slots: np.ndarray) -> np.ndarray:
    """Return, for each slot, the total number of slots that have its channel."""
    return np.bincount(slots.ravel())[slots.ravel()]


@dataclass(frozen=True, eq=False, repr=False)
class SignalEncoder(Tokenizer, Transformer):
    config: SignalConfig

    @classmethod
    def initialize_weights(cls, config: SignalConfig, rng: Generator) -> Weights:
        weights = _initialize_tokenizer(rng, config.width, config.filters, config.kernel_size)
        for block in config.time_blocks + config.channel_blocks:
            weights |= block.initialize_weights(rng, config.width, config.hidden_size)
        for block in config.readout_blocks:
            weights |= block.initialize_weights(
                rng, config.width, config.hidden_size, config.readout_head_size, bias=False
            )
        slot_width = config.width * (1 + config.mean_token)
        projections = N_SLOTS if config.per_slot_projections else 1
        weights["summary"] = rng.normal(0, 0.02, config.width)
        weights["group_embedding"] = rng.normal(0, 0.02, (N_GROUPS, 1, slot_width))
        weights["slot_embedding"] = rng.normal(0, 0.02, (SLOTS_PER_GROUP, slot_width))
        weights["projection"] = rng.normal(0, slot_width**-0.5, (projections, slot_width, config.slot_features))
        return (
            weights
            | initialize_layer_norm("slot_norm", slot_width)
            | initialize_layer_norm("row_norm", config.n_features)
        )

    def get_hidden_weight_slices(self) -> dict[str, slice]:
        return super().get_hidden_weight_slices() | {"tokeniser.merge.weight": slice(None)}

    def apply_first_layer(self, patches: Array) -> Array:
        """Apply the first attention over time to `(series, patches, width)`. Channels are still independent."""
        return self.attend(patches, block=self.config.time_blocks[0])

    def encode_channels(self, inputs: Array) -> Array:
        return self.apply_first_layer(self.embed_patches(inputs))

    def _attend_over_channels(self, tokens: Array, counts: Array, block: Block) -> Array:
        if counts is None:
            return self.attend_single_token(tokens, block=block)
        xp = get_namespace(tokens)
        channels = counts.shape[0]
        _, patches, width = tokens.shape
        by_patch = xp.permute_dims(xp.reshape(tokens, (-1, channels, patches, width)), (0, 2, 1, 3))
        mixed = self.attend(xp.reshape(by_patch, (-1, channels, width)), counts=counts, block=block)
        by_channel = xp.permute_dims(xp.reshape(mixed, (-1, patches, channels, width)), (0, 2, 1, 3))
        return xp.reshape(by_channel, (-1, patches, width))

    def _add_position_encoding(self, tokens: Array) -> Array:
        xp = get_namespace(tokens)
        width = self.config.width
        angles = operations.make_positions(tokens, 1)[:, None] * self._make_constant(
            compute_position_frequencies(width // 2, _SINUSOID_BASE)
        )
        sinusoids = xp.reshape(xp.stack([xp.sin(angles), xp.cos(angles)], axis=-1), (-1, width))
        return tokens + xp.astype(sinusoids, tokens.dtype)

    def encode_group(self, tokens: Array, counts: Array = None) -> Array:
        """Apply the layers after `apply_first_layer` to the `(cases * channels, patches, width)` tokens of a group.

        Float32 `counts` has the number of the group's slots that each channel fills, or is None for a single channel.
        The result has a summary token before the patch tokens.
        """
        xp = get_namespace(tokens)
        config = self.config
        for layer, (over_time, over_channels) in enumerate(zip(config.time_blocks, config.channel_blocks, strict=True)):
            if layer:
                tokens = self.attend(tokens, block=over_time)
            tokens = self._attend_over_channels(tokens, counts, over_channels)
        summaries = xp.zeros_like(tokens[:, :1]) + xp.astype(self.weights["summary"], tokens.dtype)
        tokens = self._add_position_encoding(xp.concat([summaries, tokens], axis=1))
        for block in config.readout_blocks:
            tokens = self.attend(tokens, block=block)
        return tokens

    def pool_tokens(self, tokens: Array) -> Array:
        """Reduce the result of `encode_group` to one vector per series."""
        xp = get_namespace(tokens)
        tokens = xp.astype(tokens, xp.float32, copy=False)
        if not self.config.mean_token:
            return tokens[:, 0]
        return xp.concat([tokens[:, 0], xp.mean(tokens[:, 1:], axis=1)], axis=-1)

    def encode_and_pool_group(self, tokens: Array, counts: Array) -> Array:
        return self.pool_tokens(self.encode_group(tokens, counts))

    def project_slots(self, slots: Array) -> Array:
        """Map `(cases, N_SLOTS or 1, slot width)` to `(cases, features)`."""
        xp = get_namespace(slots)
        slot_embeddings = (self.weights["group_embedding"] + self.weights["slot_embedding"]).reshape(N_SLOTS, -1)
        with operations.disable_autocast(slots):
            by_slot = xp.permute_dims(self._apply_layer_norm("slot_norm", slots + slot_embeddings), (1, 0, 2))
            projected = xp.permute_dims(by_slot @ self.weights["projection"], (1, 0, 2))
            return self._apply_layer_norm("row_norm", xp.reshape(projected, (-1, self.config.n_features)))

    def project_channels(self, tokens: Array) -> Array:
        """Return the features of each series from `encode_group`, as if it filled every slot."""
        return self.project_slots(self.pool_tokens(tokens)[:, None])

    def encode_cases(self, inputs: Array, draws: np.ndarray, device: str = "cpu") -> Array:
        """Map `(cases, channels, 3, time)` to `(draws, cases, features)`, for `draws` from `sample_slots`.

        Encoding a group is equivariant to the order of its slots. So a channel that fills several slots is encoded
        once, and so is a repeated group.
        """
        xp = get_namespace(inputs)
        n_cases = len(inputs)
        used_channels, reindexed = np.unique(draws, return_inverse=True)
        series = inputs[:, used_channels].reshape(-1, *inputs.shape[2:])
        # Batches of one group's size stay in the CPU cache for any number of channels.
        tokens = run_forward_batched(
            self.encode_channels, series, axis=0, batch_size=n_cases * SLOTS_PER_GROUP, device=device
        )
        by_channel = tokens.reshape(n_cases, len(used_channels), *tokens.shape[1:])
        encoded: dict[tuple[int, ...], Array] = {}

        def encode(group: np.ndarray) -> Array:
            channels, inverse, counts = np.unique(group, return_inverse=True, return_counts=True)
            key = tuple(np.sort(group))
            if key not in encoded:
                channel_tokens = by_channel[:, channels].reshape(-1, *tokens.shape[1:])
                slot_counts = self._make_constant(counts) if len(counts) > 1 else None
                vectors = run_forward(self.encode_and_pool_group, channel_tokens, slot_counts, device=device)
                encoded[key] = vectors.reshape(n_cases, len(channels), -1)
            return encoded[key][:, inverse]

        slots = [xp.concat([encode(group) for group in draw], axis=1) for draw in reindexed.reshape(draws.shape)]
        return xp.stack([run_forward(self.project_slots, draw_vectors, device=device) for draw_vectors in slots])
