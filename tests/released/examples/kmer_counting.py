"""Count the k-mers of a FASTA file in a `GlobalArray` with one counter for each possible k-mer.

    mpiexec -n 4 python examples/kmer_counting.py [FILE]

Ranks draw stretches of the sequence as tasks, and add all the k-mers of a stretch with one call. Without a file, the
sequence is a random one.
"""

import argparse
from pathlib import Path

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray

import osc_rdma

K = 10
STRETCH = 200_000
UNKNOWN = 4  # the code of anything but A, C, G and T


def generated_fasta() -> bytes:
    bases = np.random.default_rng(0).choice(list(b"ACGTN"), (4, 500_000), p=[0.3, 0.2, 0.2, 0.299, 0.001])
    return b"".join(b">random\n" + record.astype(np.uint8).tobytes() + b"\n" for record in bases)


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


def run(codes: NDArray[np.uint8], comm: MPI.Intracomm) -> NDArray[np.int64]:
    """Return this rank's part of the counters."""
    with osc_rdma.GlobalArray(4**K, np.int64, comm) as counts:
        for task in osc_rdma.tasks(-(-len(codes) // STRETCH), comm):
            counts.accumulate(kmers(codes[task * STRETCH : (task + 1) * STRETCH + K - 1]), 1)
        counts.sync()
        return counts.local


def check(counts: NDArray[np.int64], codes: NDArray[np.uint8], comm: MPI.Intracomm) -> None:
    expected = np.bincount(kmers(codes), minlength=4**K)
    np.testing.assert_array_equal(counts, np.array_split(expected, comm.size)[comm.rank])


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Count the {K}-mers of a FASTA file.")
    parser.add_argument("file", nargs="?", type=Path, help="default: a random sequence")
    world, path = MPI.COMM_WORLD, parser.parse_args().file
    try:
        codes = encode(path.read_bytes() if path else generated_fasta())
    except OSError as error:
        parser.error(str(error))
    world.Barrier()
    begin = MPI.Wtime()
    counts = run(codes, world)
    elapsed = MPI.Wtime() - begin
    check(counts, codes, world)
    total, distinct = world.allreduce(np.array([counts.sum(), np.count_nonzero(counts)]))
    if world.rank == 0:
        print(f"{total:,} {K}-mers, {distinct:,} of them distinct, in {elapsed:.3f} s")
        print("k-mer counting: the counts match NumPy")


if __name__ == "__main__":
    main()
