"""The figures that every role exports to Prometheus. A role moves only its own."""

from prometheus_client import Counter, Gauge, Histogram, disable_created_metrics

disable_created_metrics()  # type: ignore[no-untyped-call]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120, 600)

TOKENS = Counter(
    "tokentape_tokens", "Tokens by kind: prompt, cached or generated.", ["model", "kind"]
)
FIRST_TOKEN = Histogram(
    "tokentape_time_to_first_token_seconds",
    "From acceptance to the first token, for requests that are not part of a batch.",
    ["model"],
    buckets=_SECONDS,
)
LAG = Histogram(
    "tokentape_lag_seconds",
    "Age of what a stage reads: of a request at the worker, of a frame at processor and edge.",
    ["model", "stage"],
    buckets=_SECONDS,
)
OPEN_RESPONSES = Gauge("tokentape_open_responses", "Responses that a worker holds.", ["model"])
OWNED_PARTITIONS = Gauge("tokentape_owned_partitions", "Partitions a worker holds.", ["model"])
CACHE_USE = Gauge(
    "tokentape_cache_use_ratio", "Share of the KV cache that running sequences hold.", ["model"]
)
TAKEOVERS = Counter(
    "tokentape_takeovers", "Responses continued from the tape after a new claim.", ["model"]
)
RESPONSES = Counter("tokentape_responses", "Responses that ended.", ["model", "status"])
TOOL_CALLS = Counter("tokentape_tool_calls", "Tool calls that ended.", ["model", "status"])
ANOMALIES = Counter(
    "tokentape_anomalies", "Marks that the parser put on tool calls.", ["model", "mark"]
)
BATCH_LINES = Counter(
    "tokentape_batch_lines", "Batch lines that were run and got a result.", ["model", "status"]
)
DISPATCHED_CALLS = Counter(
    "tokentape_dispatched_calls", "Calls handed to tool runners, retries included.", ["model"]
)
PARKED_CALLS = Gauge("tokentape_parked_calls", "Calls that wait for a person.", ["model", "state"])
TOOL_RUNNERS = Gauge("tokentape_tool_runners", "Tool runners connected to an edge.")
SUBSCRIBERS = Gauge("tokentape_subscribers", "Streams and subscriptions open on an edge.")
INTERRUPTED = Counter("tokentape_interrupted_streams", "Streams that an edge cut off.", ["code"])
REFUSED = Counter("tokentape_refused_requests", "Requests answered with an error.", ["status"])
UNREADABLE = Counter("tokentape_unreadable_entries", "Log entries that were set aside.", ["topic"])
SKIPPED_SNAPSHOTS = Counter(
    "tokentape_oversized_snapshots", "Snapshots that were too large to save.", ["fold"]
)
