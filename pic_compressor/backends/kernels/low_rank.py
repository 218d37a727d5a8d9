"""An adapter's low-rank term beside a product, in float32."""

from .vectors import LANES, copies, get, kernel, load, put, store, total

MOST_TERMS = 3  # in one product: of queries, keys and values


@kernel
def lower(target: int, inputs: int, down: int, rows: int, inner: int) -> None:
    """target (rows,) = down (rows, inner) × one token's inputs."""
    for row in range(rows):
        sums = copies(0)
        for at in range(0, inner, LANES):
            sums = sums + load(inputs + at) * load(down + row * inner + at)
        put(target + row, total(sums))


@kernel
def add_term(sums: int, lowered: int, lowered_step: int, up: int, rank: int, tokens: int) -> None:
    """sums (tokens, LANES) += lowered (tokens, rank) × up (rank, LANES)."""
    for token in range(tokens):
        result = load(sums + token * LANES)
        for at in range(rank):
            result = result + load(up + at * LANES) * get(lowered + token * lowered_step + at)
        store(sums + token * LANES, result)
