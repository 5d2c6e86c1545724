"""The edge: three APIs and subscriptions, all rendered from the same deltas."""
