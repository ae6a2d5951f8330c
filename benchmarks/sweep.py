"""The time of one sweep over four options, beside that of four calls of `quantize`."""

import statistics
import warnings

import corpus
from table import header, row, start, timed

import tfq_post

OPTIONS = [{}, {"weight_bits": 4}, {"scheme": "dynamic"}, {"scheme": "float16"}]


def main() -> None:
    folder = start(__doc__).corpus
    warnings.simplefilter("ignore")
    model, x = folder / "models" / "resnet8.h5", corpus.load_case(folder, "resnet8").calibration

    def four_calls() -> list[bytes]:
        return [tfq_post.quantize(model, x, **options).content for options in OPTIONS]

    def one_sweep() -> list[bytes]:
        return [result.content for result in tfq_post.sweep(model, x, OPTIONS).results]

    is_same = four_calls() == one_sweep()  # which also takes the imports out of the times
    calls, sweep = (statistics.median(timed(run)[1] for _ in range(3)) for run in (four_calls, one_sweep))
    header("model", "four calls, s", "sweep, s", "sweep / calls", "same bytes")
    row("`resnet8.h5`", f"{calls:.1f}", f"{sweep:.1f}", f"{sweep / calls:.2f}", "yes" if is_same else "no")


if __name__ == "__main__":
    main()
