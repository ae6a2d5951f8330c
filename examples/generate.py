"""Generate text from a quantized decoder, with nothing but the interpreter.

    tfq-post quantize decoder.tflite --data token_ids.npy -o small.tflite
    python examples/generate.py small.tflite "The best way to" --tokenizer tokenizer.json

`--tokenizer` needs the package `tokenizers`, 1.0 or later. Without it, the prompt and the result are token ids.
"""

import argparse

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def call(runner, tokens, start, cache):
    """Feed some tokens at a position. The outputs hold the new cache, under the names that the next call takes."""
    ports, positions = runner.get_input_details(), start + np.arange(len(tokens), dtype="int32")
    inputs = {"tokens": np.int32([tokens]), "input_pos": positions}
    if "mask" in ports:
        visible = np.arange(ports["mask"]["shape"][-1]) <= positions[:, None]
        inputs["mask"] = np.where(visible, 0, -np.inf).astype("float32").reshape(ports["mask"]["shape"])
    empty = {name: np.zeros(port["shape"], port["dtype"]) for name, port in ports.items()}
    return runner(**{**empty, **cache, **inputs})


def generate(path, prompt, length, temperature):
    interpreter, tokens, cache, position = Interpreter(path), list(prompt), {}, 0
    for key in (key for key in interpreter.get_signature_list() if key.startswith("prefill")):
        prefill = interpreter.get_signature_runner(key)
        count = prefill.get_input_details()["tokens"]["shape"][1]
        # The prompt's last token is left to `decode`, which gives the logits.
        while position + count < len(prompt):
            cache = call(prefill, tokens[position : position + count], position, cache)
            cache.pop("logits", None)
            position += count
    decode, random = interpreter.get_signature_runner("decode"), np.random.default_rng(0)
    for place in range(position, length - 1):
        cache = call(decode, [tokens[place]], place, cache)
        logits = cache.pop("logits").ravel()
        if place == len(tokens) - 1:
            # The top logit under Gumbel noise is a draw from the softmax.
            tokens.append(int(np.argmax(logits + temperature * random.gumbel(size=len(logits)))))
    return tokens


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompt")
    parser.add_argument("--tokenizer", help="a tokenizer.json")
    parser.add_argument("--length", type=int, default=64, help="in tokens; at most what the cache holds")
    parser.add_argument("--temperature", type=float, default=0.0)
    arguments = parser.parse_args()
    settings = arguments.length, arguments.temperature
    if arguments.tokenizer:
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(arguments.tokenizer).compile()
        print(tokenizer.decode(generate(arguments.model, tokenizer.encode(arguments.prompt).ids, *settings)))
    else:
        print(*generate(arguments.model, [int(word) for word in arguments.prompt.split()], *settings))


if __name__ == "__main__":
    main()
