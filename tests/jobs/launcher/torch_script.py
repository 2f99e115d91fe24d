"""A script for torchrun, which knows nothing of MPI."""

import os

import torch
import torch.distributed as dist

assert dist.is_torchelastic_launched()
dist.init_process_group("gloo")
total = torch.tensor(dist.get_rank())
dist.all_reduce(total)
names = "RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE", "MASTER_ADDR"
print("joined:", *map(os.getenv, names), int(total))
dist.barrier()
dist.destroy_process_group()
