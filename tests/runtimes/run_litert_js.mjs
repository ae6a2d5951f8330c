// Runs each case in a folder on LiteRT.js. Arguments: the folder that holds node_modules, and the folder of cases.
import { readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import { dirname, join } from "node:path";
import { pathToFileURL } from "node:url";
import { runInThisContext } from "node:vm";

const [home, folder] = process.argv.slice(2);
const core = join(home, "node_modules/@litertjs/core");

// It expects a browser's worker.
globalThis.self = globalThis;
globalThis.navigator ??= {};
globalThis.importScripts = (path) => {
  Object.assign(globalThis, { require: createRequire(path), __dirname: dirname(path), __filename: path });
  runInThisContext(readFileSync(path, "utf8"));
};
const { loadLiteRt, loadAndCompile, Tensor } = await import(pathToFileURL(join(core, "dist/index.js")));
await loadLiteRt(join(core, "wasm/"));

const ARRAYS = { float32: Float32Array, int32: Int32Array, uint8: Uint8Array, int8: Int8Array };
const results = {};
for (const [name, inputs] of Object.entries(JSON.parse(readFileSync(join(folder, "inputs.json"))))) {
  try {
    const content = new Uint8Array(readFileSync(join(folder, `${name}.tflite`)));
    const model = await loadAndCompile(content, { accelerator: "wasm" });
    const tensors = inputs.map(({ dtype, values, shape }) => new Tensor(ARRAYS[dtype].from(values), shape));
    results[name] = (await model.run(tensors)).map((tensor) => Array.from(tensor.toTypedArray()));
  } catch (error) {
    results[name] = String(error);
  }
}
writeFileSync(join(folder, "outputs.json"), JSON.stringify(results));
