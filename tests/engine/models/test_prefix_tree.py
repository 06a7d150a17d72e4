"""Which rows of a packed batch a CPU computes. The trainer's tests check the values and the gradients."""

import torch

from rlctl.engine.kernels.packing import Packing
from rlctl.engine.models.prefix_tree import PrefixTree


def test_rows_share_a_node_only_if_all_the_tokens_up_to_them_are_equal():
    groups = [([1, 2], [[3, 4], [3, 5], [], [6, 4]]), ([1, 7], [[3]]), ([1, 2, 3], [[4, 8]])]
    tree = PrefixTree.from_packing(Packing.from_groups(groups, torch.device("cpu")))
    assert tree.nodes.tolist() == [0, 1, 2, 3, 2, 4, 5, 6, 0, 7, 8, 0, 1, 2, 3, 9]
    assert tree.first_rows.tolist() == [0, 1, 2, 3, 5, 6, 7, 9, 10, 15]
