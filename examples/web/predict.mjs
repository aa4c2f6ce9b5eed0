// Runs an exported classifier with onnxruntime-web. This module imports nothing from Node.js.
import { InferenceSession, Tensor } from "onnxruntime-web";

/** Returns a function that scores one window, which is an array of channels, each an array of samples. */
export async function loadClassifier(modelBytes) {
  const session = await InferenceSession.create(modelBytes);
  return async function scoreWindow(channels) {
    const values = Float32Array.from(channels.flat(), (value) => value ?? NaN);
    const X = new Tensor("float32", values, [1, channels.length, channels[0].length]);
    const { probabilities, familiarity } = await session.run({ X });
    return { probabilities: [...probabilities.data], familiarity: familiarity.data[0] };
  };
}
