from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from llama_index_crag import CorrectivePostprocessor
from llama_index_crag.monitoring import Metrics
from llama_index_crag.sources import Budget, Guard, GuardedSource
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, FixedSource, WordGrader


def test_prometheus_gets_the_figures(call):
    provider = MeterProvider(metric_readers=[PrometheusMetricReader()])
    guard = Guard(attempts=1, breaker_threshold=2, budget=Budget(searches=10))
    source = GuardedSource(FixedSource(error=ConnectionError("down")), guard=guard)
    corrector = CorrectivePostprocessor(WordGrader(), source, monitor=Metrics(provider))
    try:
        hops = [call(corrector, "correct", QUESTION, nodes(text)).hops for text in (GOOD, BAD, BAD)]
        samples = [s for f in text_string_to_metric_families(generate_latest().decode()) for s in f.samples]
    finally:
        provider.shutdown()

    def values(name, **labels):
        return [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]

    assert values("crag_queries_total", verdict="correct", shadow="false") == [1]
    assert values("crag_queries_total", verdict="incorrect") == [2]
    assert values("crag_refusals_total") == [2]
    assert values("crag_fallbacks_total", source="web", outcome="failed") == [2]
    assert values("crag_breaker_open", source="web") == [1]
    assert values("crag_budget_left") == [hops[-1][0].budget_left]
    assert values("crag_duration_seconds_bucket", le="30") == [3]
    assert values("crag_stage_duration_seconds_count", stage="search") == [2]
