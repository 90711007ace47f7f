"""The plain way to write an update, for the scripts that have no packaged peer. All else is the script's own code."""

import itertools
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import bc_transformer
import genrl
import pearl
from races.loops import bc_transformer_parts, genrl_parts, pearl_parts
from races.timing import Loop


class TaskByTask(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        means, variances = zip(*(self.encoder(context) for context in rows.split(1)), strict=True)
        return torch.cat(means), torch.cat(variances)


def pearl_task_loop(args: pearl.Args) -> Loop:
    """Each task is sampled, and its posterior inferred, in turn."""
    agent, *buffers = pearl_parts(args)
    vars(agent)["encoder"], sizes = TaskByTask(agent.encoder), (args.batch_size, args.context_size)
    while True:
        tasks = torch.randint(args.num_train_tasks, (args.meta_batch,)).tolist()
        rows, context = (
            torch.stack([each.rows[task, torch.randint(int(each.sizes[task]), (size,))] for task in tasks])
            for each, size in zip(buffers, sizes, strict=True)
        )
        agent.update(context, agent.columns(rows.flatten(0, 1)))
        yield 1


class TorchEncoder(nn.Module):
    def __init__(self, args: bc_transformer.Args) -> None:
        super().__init__()
        layer = nn.TransformerEncoderLayer(args.width, args.num_heads, args.feedforward_width, 0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, args.num_layers)

    def forward(self, x: Tensor, real: Tensor) -> Tensor:
        return self.encoder(x, src_key_padding_mask=~real)


def bc_transformer_full_padding(args: bc_transformer.Args) -> Loop:
    """torch's encoder, on one batch that is padded to the largest body."""
    agent, dataset = bc_transformer_parts(args)
    for network in (agent.network, agent.average):
        network.layers = nn.ModuleList([TorchEncoder(args).to(agent.device)])
    agent.optimizer = torch.optim.Adam(agent.network.parameters(), args.learning_rate, fused=True)
    for step in itertools.count(1):
        short, long = dataset.sample(args.batch_size)
        spare = long.real.shape[1] - short.real.shape[1]
        padded = [F.pad(part, (0, 0) * (part.ndim - 2) + (0, spare)) for part in short]
        agent.update([bc_transformer.Batch(*map(torch.cat, zip(padded, long, strict=True)))], step)
        yield 1


def follow_step_by_step(rssm: genrl.RSSM, h: Tensor, previous_zs: Tensor, drives: Tensor) -> Tensor:
    return torch.stack([h := rssm.step(h, z, drive) for z, drive in zip(previous_zs, drives, strict=True)])


def genrl_step_by_step(args: genrl.Args) -> Loop:
    """The frames are encoded at once, but each posterior, each prior and each whole GRU step waits for its turn."""
    agent, batch = genrl_parts(args)
    model = agent.world_model
    for head in (model.rssm.prior, agent.connector.rssm.prior):
        vars(head)["forward"] = partial(time_by_time, head.forward)
    for rssm in (model.rssm, agent.connector.rssm):
        vars(rssm)["follow"] = partial(follow_step_by_step, rssm)
    at_once = model.posterior.forward
    vars(model.posterior)["forward"] = lambda x: torch.cat([at_once(step) for step in x.split(args.batch_size)])
    while True:
        agent.update_model(batch)
        yield 1


def time_by_time(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return torch.stack([function(step) for step in x]) if x.ndim == 3 else function(x)
