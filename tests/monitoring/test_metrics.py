from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

from llama_index_crag import DEFAULT_REFUSAL, CorrectivePostprocessor, CorrectiveQueryEngine
from llama_index_crag.monitoring import Metrics
from llama_index_crag.sources import Budget, Guard, GuardedSource
from tests.sources.indexes import corpus, index_of, query, retriever_of
from tests.support.llms import ScriptedLLM
from tests.support.nodes import nodes
from tests.support.parts import BAD, GOOD, QUESTION, FixedRetriever, FixedSource, WordGrader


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
    assert values("crag_outcomes_total") == values("crag_outcomes_total", refused_by="grader") == [2]
    assert values("crag_refusals_total") == [2]
    assert values("crag_fallbacks_total", source="web", outcome="failed") == [2]
    assert values("crag_breaker_open", source="web") == [1]
    assert values("crag_budget_left") == [hops[-1][0].budget_left]
    assert values("crag_duration_seconds_bucket", le="30") == [3]
    assert values("crag_stage_duration_seconds_count", stage="search") == [2]


def test_outcomes_are_counted_beside_the_verdict(call):
    reader = InMemoryMetricReader()
    corrector = CorrectivePostprocessor(WordGrader(), FixedSource(), monitor=Metrics(MeterProvider([reader])))
    for llm in (ScriptedLLM(lambda _: "Yes."), ScriptedLLM(lambda _: DEFAULT_REFUSAL)):
        call(CorrectiveQueryEngine.from_args(FixedRetriever(nodes(GOOD)), llm, corrector=corrector), "query", QUESTION)
    metrics = {each.name: each for each in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics}
    assert [dict(point.attributes) for point in metrics["crag.outcomes"].data.data_points] == [
        {"outcome": "answered_from_documents", "refused_by": "", "verdict": "correct", "after_refusal": False},
        {"outcome": "refused", "refused_by": "generator", "verdict": "correct", "after_refusal": True},
    ]


def test_looks_and_partial_answers_are_counted(mode):
    reader = InMemoryMetricReader()
    corrector = CorrectivePostprocessor(WordGrader(), monitor=Metrics(MeterProvider([reader])))
    query(mode, retriever_of(index_of(corpus())), corrector, ScriptedLLM("[PARTIAL: recipe]\nSesame, at least."))
    metrics = {each.name: each for each in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics}
    assert [dict(point.attributes) for point in metrics["crag.looks"].data.data_points] == [
        {"outcome": "found", "after_refusal": False},
        {"outcome": "irrelevant", "after_refusal": True},
    ]
    assert [dict(point.attributes) for point in metrics["crag.outcomes"].data.data_points] == [
        {"outcome": "answered_in_part", "refused_by": "", "verdict": "ambiguous", "after_refusal": True}
    ]
    assert "crag.fallbacks" not in metrics
