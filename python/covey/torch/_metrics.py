import torch
from covey._group import Group
from covey._job import init
from torch import Tensor


def gather(rows: Tensor, group: Group | None = None) -> Tensor:
    """Collective: all workers' rows, joined by rank. Their numbers may differ. For metrics that are not means."""
    group = group or init()
    counts = group.all_gather(len(rows)).tolist()
    padded = rows.new_zeros((max(counts), *rows.shape[1:]))
    padded[: len(rows)] = rows.detach()
    return torch.cat([block[:count] for block, count in zip(group.all_gather(padded), counts, strict=True)])
