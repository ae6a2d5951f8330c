"""The running time of each precision against int8, which the budget search weighs."""

import sys
import warnings
from pathlib import Path

from schemes import latencies
from table import header, row

import tfq_post

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from graphs import Net


def main() -> None:
    warnings.simplefilter("ignore", tfq_post.QuantizationWarning)
    net = Net()
    result = net.conv(net.conv(net.input(1, 56, 56, 64), 64, 1), 64, 1)
    content, (x,) = net.content(result), net.data(8)
    variants = [{}, {"scheme": "int16"}, {"io": "float"}]
    files = [content, *(tfq_post.quantize(content, x, tune=False, **options).content for options in variants)]
    original, int8, int16, adapted = latencies(files, x[0, 0], 60)
    header("float", "int16", "conversion, per element, in int8 multiply-adds")
    row(f"{original / int8:.1f}", f"{int16 / int8:.0f}", f"{(adapted - int8) / int8 * 64:.0f}")


if __name__ == "__main__":
    main()
