"""A trainer that broadcasts, as a program: `python -m tests.cluster.training.trainer URL FOLDER [dies]`."""

import os
import sys

import pytest
import torch
from safetensors.torch import load_file

from shoal import RequestError, WeightSender
from shoal.worker.distributed.weight_broadcast import BroadcastGroup

# torch's store looks up the name of its peer's address. With this in its environment, a process asks no name server.
NO_DNS = {"RES_OPTIONS": "attempts:0"}


def main(url, folder, dies=False):
    sender, tensors = WeightSender(url, api_key="admin"), load_file(f"{folder}/model.safetensors")
    if dies:  # before it has broadcast the last of the tensors that it announced
        broadcast = BroadcastGroup.broadcast
        BroadcastGroup.broadcast = lambda group, data: (broadcast(group, data[:-1]), os._exit(9))
        sender.send(tensors)
    with pytest.raises(RequestError, match="has a twice"):  # refused before it is received, so the group is left
        sender.send([("a", torch.ones(1))] * 2)
    assert sender.send(tensors, version="sent") == "sent"
    with pytest.raises(RequestError, match=r"model\.norm\.weight has shape"):
        sender.send({name: x * 2 for name, x in tensors.items()} | {"model.norm.weight": torch.ones(3)})


if __name__ == "__main__":
    main(*sys.argv[1:])
