"""The ops that kcert ships, one file a family. Each `@shipped` function is an op's whole definition."""

FAMILIES = (
    *("products", "attention", "reductions", "norms", "elementwise", "indexing", "grouped_attention"),
    *("activations", "arithmetic", "losses", "ranking", "images", "quantised", "fp4", "optimisers"),
)
