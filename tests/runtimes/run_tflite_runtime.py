"""Runs each case in a folder on tflite-runtime, in that package's own environment."""

import json
import sys
from pathlib import Path

import numpy as np
from tflite_runtime.interpreter import Interpreter

folder, results = Path(sys.argv[1]), {}
for name, inputs in json.loads((folder / "inputs.json").read_text()).items():
    try:
        interpreter = Interpreter(str(folder / f"{name}.tflite"))
        interpreter.allocate_tensors()
        for detail, port in zip(interpreter.get_input_details(), inputs):
            interpreter.set_tensor(detail["index"], np.array(port["values"], port["dtype"]).reshape(port["shape"]))
        interpreter.invoke()
        results[name] = [interpreter.get_tensor(d["index"]).ravel().tolist() for d in interpreter.get_output_details()]
    except (RuntimeError, ValueError) as error:
        results[name] = str(error)
(folder / "outputs.json").write_text(json.dumps(results))
