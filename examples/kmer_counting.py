"""Count the k-mers of a FASTA file in a `GlobalDict`, which holds only those that occur.

    mpiexec -n 4 python examples/kmer_counting.py [FILE]

Ranks draw stretches of the sequence as tasks, and add all the k-mers of a stretch with one call. Without a file, the
reads are random ones.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

K = 21
STRETCH = 200_000
UNKNOWN = 4  # the code of anything but A, C, G and T


def generated_fasta() -> bytes:
    """Overlapping reads of a random genome."""
    genome = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), 200_000).tobytes()
    return b"".join(b">read\n" + genome[start : start + 150] + b"\n" for start in range(0, len(genome), 30))


def encode(fasta: bytes) -> NDArray[np.uint8]:
    """A code for each base. A header becomes an unknown one, so that no k-mer spans two records."""
    codes = np.full(256, UNKNOWN, np.uint8)
    codes[list(b"ACGTacgt")] = [0, 1, 2, 3] * 2
    bases = b"".join(b"N" if line.startswith(b">") else line.strip() for line in fasta.splitlines())
    return codes[np.frombuffer(bases, np.uint8)]


def kmers(codes: NDArray[np.uint8]) -> NDArray[np.int64]:
    count = max(len(codes) - K + 1, 0)
    numbers, known = np.zeros(count, np.int64), np.ones(count, bool)
    for position in range(K):
        numbers = 4 * numbers + codes[position : position + count]
        known &= codes[position : position + count] != UNKNOWN
    return numbers[known]


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Count the {K}-mers of a FASTA file.")
    parser.add_argument("file", nargs="?", type=Path, help="default: random reads")
    path = parser.parse_args().file
    try:
        codes = encode(path.read_bytes() if path else generated_fasta())
    except OSError as error:
        parser.error(str(error))
    with osc_rdma.GlobalDict(key_dtype=np.int64, value_dtype=np.int64) as counts:
        for task in osc_rdma.tasks(-(-len(codes) // STRETCH)):
            counts.accumulate(kmers(codes[task * STRETCH : (task + 1) * STRETCH + K - 1]), 1)
        counts.sync()
        if MPI.COMM_WORLD.rank == 0:
            distinct, expected = np.unique(kmers(codes), return_counts=True)
            np.testing.assert_array_equal([len(counts), *counts.take(distinct)], [len(distinct), *expected])
            print(f"{expected.sum():,} {K}-mers, {len(counts):,} of them distinct: the counts match NumPy")


if __name__ == "__main__":
    main()
