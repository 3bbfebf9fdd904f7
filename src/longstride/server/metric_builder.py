"""Builds Prometheus metric families from plain numbers, under one prefix and one set of labels."""

from collections.abc import Mapping, Sequence

from prometheus_client.core import Metric

from longstride.server.request_metrics import Histogram


class MetricBuilder:
    """Each method returns one family. Those that end in `_by` split it by one more label."""

    def __init__(self, prefix: str, **labels: str) -> None:
        self._prefix = prefix
        self._labels = labels

    def gauge(self, name: str, description: str, value: float) -> Metric:
        metric = self._new_metric(name, description, "gauge")
        metric.add_sample(metric.name, self._labels, value)
        return metric

    def gauge_by(self, label: str, name: str, description: str, values: Mapping[str, float]) -> Metric:
        metric = self._new_metric(name, description, "gauge")
        for label_value, value in values.items():
            metric.add_sample(metric.name, self._labels | {label: label_value}, value)
        return metric

    def info(self, name: str, description: str, settings: Mapping[str, object]) -> Metric:
        """Returns a gauge that is always 1, and whose labels are the settings."""
        metric = self._new_metric(name, description, "gauge")
        labels = {setting: str(value) for setting, value in settings.items()}
        metric.add_sample(metric.name, self._labels | labels, 1)
        return metric

    def counter(self, name: str, description: str, value: float) -> Metric:
        metric = self._new_metric(name, description, "counter")
        metric.add_sample(f"{metric.name}_total", self._labels, value)
        return metric

    def counter_by(self, label: str, name: str, description: str, values: Mapping[str, float]) -> Metric:
        metric = self._new_metric(name, description, "counter")
        for label_value, value in values.items():
            labels = self._labels | {label: label_value}
            metric.add_sample(f"{metric.name}_total", labels, value)
        return metric

    def histogram(self, name: str, description: str, histograms: Sequence[Histogram]) -> Metric:
        """Returns the sum of the histograms."""
        metric = self._new_metric(name, description, "histogram")
        _add_histogram_samples(metric, self._labels, histograms)
        return metric

    def histogram_by(self, label: str, name: str, description: str, histograms: Mapping[str, Histogram]) -> Metric:
        metric = self._new_metric(name, description, "histogram")
        for label_value, histogram in histograms.items():
            labels = self._labels | {label: label_value}
            _add_histogram_samples(metric, labels, [histogram])
        return metric

    def _new_metric(self, name: str, description: str, metric_type: str) -> Metric:
        return Metric(f"{self._prefix}:{name}", description, metric_type)


def _add_histogram_samples(metric: Metric, labels: dict[str, str], histograms: Sequence[Histogram]) -> None:
    """Adds the sum of histograms that have the same buckets. Prometheus's buckets are cumulative."""
    bound_labels = [str(bound) for bound in histograms[0].upper_bounds]
    bound_labels.append("+Inf")

    cumulative_count = 0
    for index, bound in enumerate(bound_labels):
        cumulative_count += sum(histogram.counts[index] for histogram in histograms)
        metric.add_sample(f"{metric.name}_bucket", labels | {"le": bound}, cumulative_count)

    total = sum(histogram.sum for histogram in histograms)
    metric.add_sample(f"{metric.name}_count", labels, cumulative_count)
    metric.add_sample(f"{metric.name}_sum", labels, total)
