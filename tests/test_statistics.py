import json
from pathlib import Path

import numpy as np
import pytest
from graphs import mlp, quantize, run, small_cnn

from tfq_post import QuantizationError, Statistics, collect_statistics

FIXTURES = Path(__file__).parent / "fixtures"


def test_ranges_are_the_true_extremes():
    content, x = mlp()
    ranges = {found.name: found.range for found in collect_statistics(content, x).tensors.values()}
    scores = run(content, x)[0]
    assert ranges["features"] == (x.min(), x.max())
    assert ranges["scores"] == pytest.approx((scores.min(), scores.max()))


def test_shards_merge_to_the_whole_in_any_order():
    content, x = small_cnn()
    first, second, third = (collect_statistics(content, shard) for shard in np.array_split(x, 3))
    assert third.merge(first, second) == collect_statistics(content, x) == collect_statistics(content, x[::-1])


def test_saved_statistics_stand_in_for_data(tmp_path):
    content, x = small_cnn()
    direct = quantize(content, x, tune=False)
    path = direct.statistics.save(tmp_path / "statistics.json")
    assert Statistics.load(path) == direct.statistics
    assert quantize(content, None, statistics=path, tune=False).content == direct.content


def test_statistics_of_another_model_are_refused():
    statistics = collect_statistics(*mlp(seed=0))
    with pytest.raises(QuantizationError, match="another model"):
        quantize(mlp(seed=1)[0], None, statistics=statistics)
    with pytest.raises(QuantizationError, match="another model"):
        statistics.merge(collect_statistics(*mlp(seed=1)))


def test_version_1_still_opens_whole_and_fits_its_model(tmp_path):
    stored = FIXTURES / "statistics_v1.json"
    saved = Statistics.load(stored).save(tmp_path / "again.json")
    assert json.loads(saved.read_text()) == json.loads(stored.read_text())
    assert quantize(FIXTURES / "mlp.tflite", None, statistics=stored).report.calibration_samples == 96


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "not a tfq_post.statistics file"),
        ('{"format": "tfq_post.statistics", "version": 99}', "Upgrade"),
        ('{"format": "tfq_post.statistics", "version": 1}', "damaged"),
    ],
)
def test_bad_files(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(QuantizationError, match=message):
        Statistics.load(tmp_path / "s.json")
