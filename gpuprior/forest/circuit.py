"""The bit-sliced walk: a forest as a logic circuit that takes 512 rows at once, a bit each.

A *mask* is one 64-byte vector with a bit for each row of a block: row r is bit r // 64 of byte
r % 64. Every distinct question that the forest asks is answered once a block, as a mask.

Rank a tree's leaves from left to right, and let `past[k]` mask the rows whose leaf has rank k or
more. A split over the leaves `first <= k < end`, whose right side begins at `middle`, is then

    past[middle] = past[end] | (past[first] & goes_right)

whatever the tree's shape. Bit b of a row's rank is the parity of `past[k]` over the multiples k
of 2**b, and transposing those bits gives a byte for each row, which looks up the leaf's value.

A split waits for its parent's mask. So small trees go in *bundles*, whose splits take turns.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np

from gpuprior.forest.compiled import inline, kernel
from gpuprior.forest.nodes import Forest, starts_of
from gpuprior.forest.simd import (
    LANES,
    PERMUTED,
    WIDTH,
    add_lookups,
    load,
    lookup,
    no_bits,
    store,
    store_narrowed,
    where_at_least,
)

BLOCK = 8 * WIDTH
WORDS = WIDTH // 8  # of uint64 in a mask
BUNDLE = 384  # masks of `past`, which should stay in the first cache
SPARE = 8  # empty masks after each tree's
MOST_LEAVES = (1 << 16) - 1 - BUNDLE  # a place in `past` is two bytes
MOST_BINS = 1 << 24  # their masks take a gigabyte on each thread


class Circuit(NamedTuple):
    """Masks are numbered: 0 is empty, then each column's missing rows, its bins, the unions, the flips."""

    categorical: np.ndarray  # per column
    bin_starts: np.ndarray  # per column: its bins' masks
    cut_starts: np.ndarray  # per column: its stretch of `cuts`
    cuts: np.ndarray  # complete search trees in heap order, padded with NaN
    member_starts: np.ndarray  # per union: its stretch of `members`
    members: np.ndarray  # the masks that make up a split on several categories
    flips: np.ndarray  # pairs of masks: an answer, and the missing rows that it is to send the other way
    missing_right: np.ndarray  # per column: whether its bins' masks hold the missing rows
    gates: np.ndarray  # per gate: first, middle, end
    answers: np.ndarray  # per gate: the mask of the rows that go right
    gate_of: np.ndarray  # per split
    leaf_starts: np.ndarray  # per tree
    past_starts: np.ndarray  # per tree
    bundle_ends: np.ndarray  # per tree: the next bundle's first, or 0 unless it is the first of its own


class Scratch(NamedTuple):
    masks: np.ndarray
    mask_bytes: np.ndarray  # the same memory
    bins: np.ndarray  # or, for the stepwise walk, its two integers a row
    past: np.ndarray
    ranks: np.ndarray  # 16 masks of rank bits; transposed, each row's low byte, then its high byte
    rank_bytes: np.ndarray  # the same memory


def build(forest: Forest, columns: np.ndarray) -> Circuit:
    """Wire up a forest. `columns` are the features that it tests, in the order of a block's."""
    order, splits = forest.order, forest.order.splits
    column = np.searchsorted(columns, forest.feature[splits])
    counts = forest.code_counts[splits]
    asker = np.repeat(np.arange(len(splits)), counts)
    codes = forest.codes_of(splits).astype(np.float32)
    numeric = np.flatnonzero(~forest.categorical[columns][column])

    # A category is the bin from its code up to the next whole number.
    asked_of = np.concatenate([column[numeric], column[asker], column[asker]])
    asked = np.concatenate([forest.value[splits[numeric]], codes, codes + 1])
    by_column = np.argsort(asked_of.astype(np.uint16), kind="stable")
    bounds = starts_of(np.bincount(asked_of, minlength=len(columns)))
    mask, heaps, bin_starts = np.empty(len(asked), np.uint32), [], [1 + len(columns)]
    for start, stop in itertools.pairwise(bounds):
        cuts, which = np.unique(asked[by_column[start:stop]], return_inverse=True)
        mask[by_column[start:stop]] = bin_starts[-1] + 1 + which
        heaps.append(_heap(cuts))
        bin_starts.append(bin_starts[-1] + 1 + len(cuts))

    answers = np.zeros(len(splits), np.uint32)
    answers[np.concatenate([numeric, asker])] = mask[: len(numeric) + len(asker)]
    unions = np.flatnonzero(counts > 1)
    answers[unions] = bin_starts[-1] + np.arange(len(unions))

    # Loads set the pace. So a column's masks send missing rows where most of its splits do, and
    # the other splits share flipped masks.
    right = ~forest.default_left[splits]
    missing_right = (np.bincount(column, right - 0.5, len(columns)) > 0) & ~forest.categorical[columns]
    others = np.flatnonzero(right != missing_right[column])
    flips, flip = np.unique(answers[others].astype(np.int64) << 32 | 1 + column[others], return_inverse=True)
    answers[others] = bin_starts[-1] + len(unions) + flip

    leaves = np.diff(order.leaf_starts)
    bundle, past_starts, bundle_ends = _bundles(leaves)
    tree = np.repeat(np.arange(forest.trees), leaves - 1)
    first = past_starts[tree] + order.first[splits]
    middle = past_starts[tree] + order.first[forest.root[splits] + forest.right[splits]]
    gates = first, middle, first + order.count[splits]
    turns, gate_of = (
        np.argsort(bundle[tree] << 32 | order.depth[splits], kind="stable"),
        np.empty(len(splits), np.uint32),
    )
    gate_of[turns] = np.arange(len(splits))
    return Circuit(
        categorical=forest.categorical[columns],
        bin_starts=np.array(bin_starts),
        cut_starts=starts_of([len(heap) for heap in heaps]),
        cuts=np.concatenate([*heaps, np.zeros(PERMUTED, np.float32)]),
        member_starts=starts_of(counts[unions]),
        members=mask[len(numeric) :][: len(asker)][counts[asker] > 1],
        flips=np.stack([flips >> 32, flips], 1).astype(np.uint32),
        missing_right=missing_right,
        gates=np.stack(gates, 1).astype(np.uint16).take(turns, 0).ravel(),
        answers=answers[turns],
        gate_of=gate_of,
        leaf_starts=order.leaf_starts,
        past_starts=past_starts,
        bundle_ends=bundle_ends,
    )


def _bundles(leaves: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each tree's bundle, and the circuit's `past_starts` and `bundle_ends`."""
    before, ends = starts_of(leaves + SPARE)[:-1], np.zeros(len(leaves), np.int64)
    _, firsts, bundle = np.unique(before // BUNDLE, return_index=True, return_inverse=True)
    ends[firsts] = np.append(firsts, len(leaves))[1:]
    return bundle, before - before[firsts][bundle], ends


def _heap(cuts: np.ndarray) -> np.ndarray:
    size = 1 << len(cuts).bit_length()
    padded = np.concatenate([cuts, np.full(size - len(cuts), np.nan, np.float32)])
    steps = [size >> level for level in range(len(cuts).bit_length())]
    return np.concatenate([padded[:0], *(padded[step // 2 - 1 :: step] for step in steps)])


def aligned(size: int, dtype: Any) -> np.ndarray:
    """An empty array that starts on a cache line, so that no vector straddles two."""
    length = size * np.dtype(dtype).itemsize
    raw = np.empty(length + WIDTH, np.uint8)
    return raw[-raw.ctypes.data % WIDTH :][:length].view(dtype)


def scratch(circuit: Circuit) -> Scratch:
    """Working memory for one thread."""
    masks = aligned(
        WORDS * (circuit.bin_starts[-1] + len(circuit.member_starts) + len(circuit.flips)), np.uint64
    )
    past = aligned(WORDS * (np.diff(circuit.leaf_starts).max(initial=0) + BUNDLE + 2 * SPARE), np.uint64)
    ranks = aligned(18 * WORDS, np.uint64)
    return Scratch(
        masks, masks.view(np.uint8), aligned(2 * BLOCK, np.int32), past, ranks, ranks.view(np.uint8)
    )


@inline
def _find_missing(block: np.ndarray, first: int, work: Scratch, mask: int) -> None:
    for byte in range(0, WIDTH, LANES):
        bits = no_bits()
        for bit in range(8):
            x = load(block, first + bit * WIDTH + byte)
            bits = where_at_least(x, x, bits, bits | 1 << bit)
        store_narrowed(work.mask_bytes, mask * WIDTH + byte, bits)


@inline
def _halve(cuts: np.ndarray, level: int, size: int, block: np.ndarray, first: int, work: Scratch) -> None:
    """Take each row down a level of a search tree. The first of `ranks` masks those that went right."""
    for byte in range(0, WIDTH, LANES):
        bits = no_bits()
        for bit in range(8):
            at, x = load(work.bins, bit * WIDTH + byte), load(block, first + bit * WIDTH + byte)
            cut = lookup(cuts, level, size, at)
            store(work.bins, bit * WIDTH + byte, where_at_least(x, cut, at + at + 1, at + at))
            bits = where_at_least(x, cut, bits | 1 << bit, bits)
        store_narrowed(work.rank_bytes, byte, bits)


@inline
def _find_bins(circuit: Circuit, column: int, block: np.ndarray, work: Scratch) -> None:
    """Mask the rows in each bin or above. The bins are the search tree's leaves, so its nodes are gates."""
    masks, cuts, first = work.masks, circuit.cuts, column * BLOCK
    low, high = circuit.bin_starts[column], circuit.bin_starts[column + 1]
    store(masks, low * WORDS, -1)
    top = 1 + column if circuit.missing_right[column] else 0  # the mask of what lies above the last bin
    for r in range(0, BLOCK, LANES):
        store(work.bins, r, 0)
    level, size = circuit.cut_starts[column], 1
    half = (circuit.cut_starts[column + 1] - level + 1) >> 1
    while half:
        if size <= PERMUTED:  # constant sizes, as in `add_lookups`
            _halve(cuts, level, PERMUTED, block, first, work)
        elif size == 2 * PERMUTED:
            _halve(cuts, level, 2 * PERMUTED, block, first, work)
        elif size == 4 * PERMUTED:
            _halve(cuts, level, 4 * PERMUTED, block, first, work)
        else:
            _halve(cuts, level, size, block, first, work)
        right, middle = load(work.ranks, 0), low + half
        while middle < high:
            beyond = load(masks, (middle + half if middle + half < high else top) * WORDS)
            store(masks, middle * WORDS, beyond | (load(masks, (middle - half) * WORDS) & right))
            middle += 2 * half
        level, size, half = level + size, 2 * size, half >> 1


@kernel
def answer(circuit: Circuit, block: np.ndarray, work: Scratch) -> None:
    """Fill in every mask for a block of columns by BLOCK values."""
    masks = work.masks
    store(masks, 0, 0)
    for column in range(len(circuit.categorical)):
        _find_missing(block, column * BLOCK, work, 1 + column)
        _find_bins(circuit, column, block, work)
        if circuit.categorical[column]:  # from "in this bin or above" to "in this bin"
            for mask in range(circuit.bin_starts[column], circuit.bin_starts[column + 1] - 1):
                store(masks, mask * WORDS, load(masks, mask * WORDS) ^ load(masks, (mask + 1) * WORDS))

    for union in range(len(circuit.member_starts) - 1):
        joined = load(masks, 0)
        for member in range(circuit.member_starts[union], circuit.member_starts[union + 1]):
            joined = joined | load(masks, circuit.members[np.uint64(member)] * WORDS)
        store(masks, (circuit.bin_starts[-1] + union) * WORDS, joined)
    flipped = circuit.bin_starts[-1] + len(circuit.member_starts) - 1
    for at in range(len(circuit.flips)):
        other = load(masks, circuit.flips[at, 0] * WORDS) ^ load(masks, circuit.flips[at, 1] * WORDS)
        store(masks, (flipped + at) * WORDS, other)


@inline
def _swap(ranks: np.ndarray, start: int, gap: int, pattern: int) -> None:
    for pair in range(4):
        one = start + (pair // gap * 2 * gap + pair % gap) * WORDS
        a, b = load(ranks, one), load(ranks, one + gap * WORDS)
        differ = ((a >> gap) ^ b) & pattern
        store(ranks, one, a ^ (differ << gap))
        store(ranks, one + gap * WORDS, b ^ differ)


@inline
def _transpose(ranks: np.ndarray, start: int) -> None:
    """Exchange bit j of each byte of mask i with bit i of that byte of mask j, over eight masks."""
    _swap(ranks, start, 1, 0x5555555555555555)
    _swap(ranks, start, 2, 0x3333333333333333)
    _swap(ranks, start, 4, 0x0F0F0F0F0F0F0F0F)


@inline
def _open_gates(circuit: Circuit, tree: int, stop: int, work: Scratch) -> None:
    masks, past, gates, starts = work.masks, work.past, circuit.gates, circuit.leaf_starts
    for own in range(tree, stop):
        store(past, circuit.past_starts[own] * WORDS, -1)
        for spare in range(SPARE):
            store(past, (circuit.past_starts[own] + starts[own + 1] - starts[own] + spare) * WORDS, 0)
    for gate in range(starts[tree] - tree, starts[stop] - stop):
        at = np.uint64(3 * gate)
        first, middle, end = gates[at], gates[at + np.uint64(1)], gates[at + np.uint64(2)]
        right = load(masks, circuit.answers[np.uint64(gate)] * WORDS)
        store(past, middle * WORDS, load(past, end * WORDS) | (load(past, first * WORDS) & right))


@inline
def descend(circuit: Circuit, tree: int, work: Scratch) -> int:
    """Find the rank of each row's leaf in the next tree, and return how many leaves it has."""
    if circuit.bundle_ends[tree]:
        _open_gates(circuit, tree, circuit.bundle_ends[tree], work)
    past, ranks = work.past[np.uint64(circuit.past_starts[tree] * WORDS) :], work.ranks
    leaves = circuit.leaf_starts[tree + 1] - circuit.leaf_starts[tree]

    # Three bits a pass: each pass leaves every eighth mask at the front of `past` for the next.
    for bit in range(8):
        store(ranks, bit * WORDS, 0)
        if leaves > 256:
            store(ranks, (8 + bit) * WORDS, 0)
    bit, left = 0, leaves
    while left > 1:
        ones = twos = fours = load(past, 0)
        for eighth in range((left + 7) >> 3):
            at = 8 * WORDS * eighth
            head = load(past, at)
            four = head ^ load(past, at + 4 * WORDS)
            two = four ^ load(past, at + 2 * WORDS) ^ load(past, at + 6 * WORDS)
            odd = load(past, at + WORDS) ^ load(past, at + 3 * WORDS)
            odd = odd ^ load(past, at + 5 * WORDS) ^ load(past, at + 7 * WORDS)
            ones, twos, fours = ones ^ two ^ odd, twos ^ two, fours ^ four
            store(past, eighth * WORDS, head)
        store(ranks, bit * WORDS, ones)
        store(ranks, (bit + 1) * WORDS, twos)
        store(ranks, (bit + 2) * WORDS, fours)
        bit, left = bit + 3, (left + 7) >> 3
        for spare in range(7):
            store(past, (left + spare) * WORDS, 0)
    _transpose(ranks, 0)
    if leaves > 256:
        _transpose(ranks, 8 * WORDS)
    return leaves


@kernel
def add_trees(
    circuit: Circuit, values: np.ndarray, output: np.ndarray, work: Scratch, sums: np.ndarray
) -> None:
    """For each set of leaf values, add each tree's to its output's BLOCK sums, in the order of the trees."""
    for tree in range(len(output)):
        leaves = descend(circuit, tree, work)
        start, first, ranks = circuit.leaf_starts[tree], output[tree] * BLOCK, work.rank_bytes
        for at in range(len(values)):
            own, total = values[at], sums[at]
            if leaves <= 256:
                add_lookups(own, start, leaves, ranks, BLOCK, total, first)
            else:
                for r in range(BLOCK):
                    total[np.uint64(first + r)] += own[np.uint64(start + ranks[r] + 256 * ranks[BLOCK + r])]


@kernel
def label_trees(circuit: Circuit, labels: np.ndarray, work: Scratch, out: np.ndarray, row: int) -> None:
    """Write the label of each row's leaf into `out`, trees by rows, from that row on."""
    ranks = work.rank_bytes
    for tree in range(len(out)):
        high = 256 if descend(circuit, tree, work) > 256 else 0
        own, line = labels[circuit.leaf_starts[tree] :], out[tree, row : row + BLOCK]
        for r in range(len(line)):
            line[r] = own[np.uint64(ranks[r] + high * ranks[BLOCK + r])]
