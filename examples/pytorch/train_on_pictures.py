"""Train with DistributedDataParallel and loader workers, on a data set that the job holds once.

    mpiexec -n 4 python -m osc_rdma --torchrun examples/pytorch/train_on_pictures.py

The pictures differ in size, and their labels are strings. One line, `Store.from_dataset`, sets this apart from a script
for torchrun: each rank draws only its share of the pictures, and every worker of every rank reads them all.
"""

import torch
from torch import distributed, nn
from torch.utils.data import DataLoader, DistributedSampler

import osc_rdma

LABELS = ["bars", "columns", "checks"]
Sample = tuple[torch.Tensor, str]


class Pictures:
    """Stands for a data set that decodes files."""

    def __len__(self) -> int:
        return 384

    def __getitem__(self, number: int) -> Sample:
        random = torch.Generator().manual_seed(number)
        height, width = torch.randint(12, 40, (2,), generator=random).tolist()
        rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
        pattern = [rows, columns, rows + columns][number % 3] % 2
        noise = torch.randint(128, (3, height, width), generator=random)
        return (128 * pattern + noise).to(torch.uint8), LABELS[number % 3]


def collate(samples: list[Sample]) -> tuple[torch.Tensor, torch.Tensor]:
    corners = torch.stack([picture[:, -12:, -12:] for picture, _ in samples])
    return corners / 128 - 1, torch.tensor([LABELS.index(label) for _, label in samples])


def train(store: osc_rdma.Store) -> nn.Module:
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Conv2d(3, 8, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    sampler = DistributedSampler(store)
    loader = DataLoader(store, 16, sampler=sampler, num_workers=2, collate_fn=collate, persistent_workers=True)
    for epoch in range(2 * distributed.get_world_size()):
        sampler.set_epoch(epoch)
        for pictures, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(pictures), labels).backward()
            optimizer.step()
    return layers


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    with osc_rdma.Store.from_dataset(Pictures()) as store:
        model = train(store)
    unseen, labels = collate([Pictures()[number] for number in range(len(store), len(store) + 90)])
    accuracy = (model(unseen).argmax(1) == labels).float().mean()
    assert accuracy > 0.95
    if distributed.get_rank() == 0:
        print(f"pictures: {distributed.get_world_size()} ranks label {accuracy:.0%} of the unseen ones right")
    distributed.destroy_process_group()
