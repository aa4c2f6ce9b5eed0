// node main.mjs MODEL.onnx WINDOW.json
import { readFile } from "node:fs/promises";
import { loadClassifier } from "./predict.mjs";

const [modelPath, windowPath] = process.argv.slice(2);
const scoreWindow = await loadClassifier(await readFile(modelPath));
console.log(JSON.stringify(await scoreWindow(JSON.parse(await readFile(windowPath, "utf8")))));
