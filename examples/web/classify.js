// Classifies a picture with model.tflite, which takes [1, height, width, 1 or 3] floats and gives a score for each class.
import { loadAndCompile, loadLiteRt, Tensor } from "@litertjs/core";

// The model's own preprocessing: input = (pixel - MEAN) / STD.
const MEAN = 0;
const STD = 255;
const SHOWN = 3;

const [picker, canvas, status, list] = ["input", "canvas", "p", "ol"].map((tag) => document.querySelector(tag));

async function toTensor(file, shape) {
  const [, height, width, channels] = shape;
  Object.assign(canvas, { width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.drawImage(await createImageBitmap(file), 0, 0, width, height);
  const rgba = context.getImageData(0, 0, width, height).data;
  const kept = rgba.filter((_, index) => index % 4 < channels);
  return new Tensor(Float32Array.from(kept, (pixel) => (pixel - MEAN) / STD), shape);
}

async function classify(model, labels, file) {
  const input = await toTensor(file, Array.from(model.getInputDetails()[0].shape));
  const outputs = await model.run([input]);
  const scores = Array.from(await outputs[0].data(), (score, number) => ({ score, name: labels[number] || number }));
  // LiteRT.js frees no tensor by itself.
  [input, ...outputs].forEach((tensor) => tensor.delete());
  list.replaceChildren();
  for (const { name, score } of scores.sort((a, b) => b.score - a.score).slice(0, SHOWN)) {
    list.appendChild(document.createElement("li")).textContent = `${name}: ${score.toFixed(3)}`;
  }
  status.textContent = "The likeliest classes:";
}

function showError(error) {
  status.textContent = `That failed: ${error.message}`;
}

async function start() {
  await loadLiteRt("node_modules/@litertjs/core/wasm/");
  const model = await loadAndCompile("model.tflite", { accelerator: "wasm" });
  const response = await fetch("labels.txt");
  const labels = response.ok ? (await response.text()).split(/\r?\n/) : [];
  picker.onchange = () => picker.files.length && classify(model, labels, picker.files[0]).catch(showError);
  picker.disabled = false;
  status.textContent = "Choose a picture.";
}

start().catch(showError);
