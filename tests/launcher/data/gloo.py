"""Each of PyTorch's ranks contributes its number plus one, and the first prints the sum."""

import torch
from torch import distributed

distributed.init_process_group("gloo")
total = torch.tensor([distributed.get_rank() + 1])
distributed.all_reduce(total)
if distributed.get_rank() == 0:
    print("sum", total.item())
distributed.destroy_process_group()
