"""The C functions that generated code can call, and their flash on a Cortex-M4 with gcc -Os and newlib."""

from typing import NamedTuple


class Function(NamedTuple):
    flash_bytes: int
    source: str = ""  # empty for a function of the C library


# A function is listed after those that it calls.
FUNCTIONS = {
    "sqrtf": Function(180),
    "logf": Function(650),
    "expf": Function(700),
    "floorf": Function(140),
    "ldexpf": Function(320),
    "compute_max": Function(0, "static float compute_max(float a, float b) { return a > b || a != a ? a : b; }"),
    "compute_min": Function(0, "static float compute_min(float a, float b) { return a < b || a != a ? a : b; }"),
    "compute_sign": Function(0, "static float compute_sign(float x) { return x > 0 ? 1.0f : x < 0 ? -1.0f : x; }"),
    "compute_asinh": Function(
        90,
        """static float compute_asinh(float x) {
    const float magnitude = logf(fabsf(x) + sqrtf(x * x + 1.0f));
    return x < 0 ? -magnitude : magnitude;
}""",
    ),
    "read_nibble": Function(
        20, "static int read_nibble(const uint8_t *bytes, int i) { return (bytes[i >> 1] >> (i & 1) * 4) & 15; }"
    ),
    "compute_sine": Function(
        150,
        """/* sin(pi * k / n) for k >= 0, by its Taylor series. sinf would add 4 kB for argument reduction. */
static float compute_sine(int k, int n) {
    const int remainder = k % n;
    const float x = 3.14159265f * (float)(2 * remainder > n ? n - remainder : remainder) / (float)n, s = x * x;
    const float tail = -1.98412698e-4f + s * (2.75573192e-6f + s * (-2.50521084e-8f + s * 1.6059e-10f));
    const float sine = x + x * s * (-1.66666667e-1f + s * (8.33333333e-3f + s * tail));
    return (k / n) & 1 ? -sine : sine;
}""",
    ),
    "count_steps": Function(
        70,
        """/* Returns the length of a window without its padding: the last steps, if they are NaN in every channel. */
static int count_steps(const float *window, int size, int length) {
    for (int count = length; count > 1; count--) {
        for (int i = count - 1; i < size; i += length) if (!isnan(window[i])) return count;
    }
    return 1;
}""",
    ),
    "extend_with_mean": Function(
        90,
        """static void extend_with_mean(float *values, int count, int length) {
    float total = 0.0f;
    for (int i = 0; i < count && count < length; i++) total += values[i] - values[0];
    for (int i = count; i < length; i++) values[i] = values[0] + total / (float)count;
}""",
    ),
    "interpolate_missing": Function(
        170,
        """/* Interpolates NaN linearly. Edge values are repeated, and a row without values becomes zeros. */
static void interpolate_missing(const float *source, float *target, int length) {
    int left = -1, right = -1;
    for (int i = 0; i < length; i++) {
        if (right < i) for (right = i; right < length && isnan(source[right]);) right++;
        if (right == i) target[i] = source[left = i];
        else if (right == length) target[i] = left < 0 ? 0.0f : source[left];
        else if (left < 0) target[i] = source[right];
        else target[i] = source[left] + (source[right] - source[left]) * ((float)(i - left) / (float)(right - left));
    }
}""",
    ),
    "sort_values": Function(
        110,
        """/* Shell sort. */
static void sort_values(float *values, int length) {
    for (int gap = length; gap > 1;) {
        gap = gap < 5 ? 1 : (gap * 3 / 8) | 1;
        for (int i = gap; i < length; i++) {
            const float value = values[i];
            int j = i;
            for (; j >= gap && values[j - gap] > value; j -= gap) values[j] = values[j - gap];
            values[j] = value;
        }
    }
}""",
    ),
    "accumulate_values": Function(
        80,
        """/* Replaces values by their cumulative sums, and writes the rounding error of each sum. */
static void accumulate_values(float *values, float *errors, int length) {
    float sum = 0.0f, error = 0.0f;
    for (int i = 0; i < length; i++) {
        const float next = sum + values[i], added = next - sum;
        error += (sum - (next - added)) + (values[i] - added);
        values[i] = sum = next;
        errors[i] = error;
    }
}""",
    ),
    "compute_bin": Function(
        170,
        """/* Bin k of the Fourier transform. The phasor is recomputed every 32 values, which bounds its drift. */
static void compute_bin(const float *values, int stride, float *bin, int k, int length) {
    const float c = compute_sine(4 * k + length, 2 * length), s = -compute_sine(2 * k, length);
    float real = 0.0f, imaginary = 0.0f;
    for (int start = 0, phase = 0; start < length; start += 32, phase = (phase + 32 * k) % length) {
        float x = compute_sine(4 * phase + length, 2 * length), y = -compute_sine(2 * phase, length);
        for (int count = length - start < 32 ? length - start : 32; count > 0; count--, values += stride) {
            const float rotated = x * c - y * s;
            real += *values * x;
            imaginary += *values * y;
            y = x * s + y * c;
            x = rotated;
        }
    }
    bin[0] = real;
    bin[1] = imaginary;
}""",
    ),
    "compute_dft": Function(
        60,
        """static void compute_dft(const float *values, float *bins, int length) {
    for (int k = 0; k <= length / 2; k++) compute_bin(values, 1, bins + 2 * k, k, length);
}""",
    ),
    "compute_fft": Function(
        330,
        """/* Transforms subsequences of odd length directly, and merges them in radix-2 passes. */
static void compute_fft(const float *values, float *bins, int length) {
    const int count = length & -length, odd = length / count;
    for (int block = 0; block < count; block++) {
        int reversed = 0;
        for (int bit = 1; bit < count; bit *= 2) reversed = 2 * reversed + ((block & bit) != 0);
        for (int k = 0; k < odd; k++) compute_bin(values + reversed, count, bins + 2 * (block * odd + k), k, odd);
    }
    for (int half = odd; half < length; half *= 2) {
        for (int k = 0; k < half; k++) {
            const float c = compute_sine(2 * k + half, 2 * half), s = -compute_sine(k, half);
            for (int i = k; i < length; i += 2 * half) {
                float *a = bins + 2 * i, *b = a + 2 * half;
                const float x = b[0] * c - b[1] * s, y = b[0] * s + b[1] * c;
                b[0] = a[0] - x;
                b[1] = a[1] - y;
                a[0] += x;
                a[1] += y;
            }
        }
    }
}""",
    ),
}
