"""The scored cases, and a scorer that shares no code with the product."""

import io
import zipfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

# name: (data, subtract, divide, whether the labels are the model's own)
CASES = {
    "mobilenet_v3_flowers": ("flowers", 0, 255, True),
    "mobilenet_v1_025": ("flowers", 127.5, 127.5, False),
    "efficientnet_lite0": ("flowers", 127, 128, False),
    "resnet8": ("cifar10", 0, 1, True),
}


@dataclass
class Case:
    name: str
    path: Path
    calibration: np.ndarray
    test: np.ndarray
    labels: np.ndarray | None


@dataclass
class Score:
    sqnr: float
    agreement: float
    top1: float | None

    def __str__(self) -> str:
        share = f"agree {self.agreement:.1%}" if self.top1 is None else f"top-1 {self.top1:.2%}"
        return f"{self.sqnr:.1f} dB, {share}"


@cache
def images(corpus: Path, name: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Calibration pixels, test pixels and test labels."""
    if name != "flowers":
        arrays = np.load(corpus / "data" / f"{name}.npz")
        return arrays["calib_x"][:200], arrays["test_x"], arrays["test_y"].ravel()
    with zipfile.ZipFile(corpus / "data" / "flowers.zip") as archive:
        photos = sorted(member for member in archive.namelist() if member.endswith(".jpg"))
        calibration, test = ([p for p in photos if Path(p).parts[-3].startswith(part)] for part in ("calib", "test"))
        pixels = [np.stack([Image.open(io.BytesIO(archive.read(p))) for p in group]) for group in (calibration, test)]
    return pixels[0][:200], pixels[1], np.unique([Path(p).parent.name for p in test], return_inverse=True)[1]


def load_case(corpus: Path, name: str) -> Case:
    data, subtract, divide, labelled = CASES[name]
    calibration, test, labels = images(corpus, data)
    calibration, test = ((part.astype(np.float32) - subtract) / divide for part in (calibration, test))
    return Case(name, corpus / "models" / f"{name}.tflite", calibration, test, labels if labelled else None)


def run(content: bytes, samples: np.ndarray, threads: int = 2) -> np.ndarray:
    """The first output for each sample, in real values, from the default interpreter."""
    interpreter = Interpreter(model_content=content, num_threads=threads)
    interpreter.allocate_tensors()
    source, result = interpreter.get_input_details()[0], interpreter.get_output_details()[0]
    outputs = []
    for sample in samples:
        interpreter.reset_all_variables()
        interpreter.set_tensor(source["index"], encode(sample[None], source))
        interpreter.invoke()
        outputs.append(interpreter.get_tensor(result["index"])[0].astype(np.float32))
    scale, zero_point = result["quantization"]
    return (np.stack(outputs) - zero_point) * scale if scale else np.stack(outputs)


def encode(values: np.ndarray, detail: dict) -> np.ndarray:
    scale, zero_point = detail["quantization"]
    if scale:
        limits = np.iinfo(detail["dtype"])
        values = np.clip(np.rint(values / np.float32(scale)) + zero_point, limits.min, limits.max)
    return values.astype(detail["dtype"])


def score(expected: np.ndarray, actual: np.ndarray, labels: np.ndarray | None = None) -> Score:
    signal, noise = (np.square(part, dtype=np.float64).sum() for part in (expected, expected - actual))
    top1 = None if labels is None else float(np.mean(actual.argmax(-1) == labels))
    agreement = float(np.mean(actual.argmax(-1) == expected.argmax(-1)))
    return Score(float(10 * np.log10(signal / max(noise, 1e-30))), agreement, top1)
