"""A four-node graph, and helpers that write inputs and extract results."""

from pathlib import Path

import numpy as np

SRC, DST = [0, 1, 3], [1, 2, 1]
X = [[0.5, 1], [1.5, 2], [2.5, 3], [3.5, 4]]


def write_file(name, content):
    """Write a string as text or an array as .npy, and return the file name."""
    if isinstance(content, str):
        Path(name).write_text(content)
        return name
    np.save(name, content)
    return f"{name}.npy"


def get_edges(data):
    return data.graph.src.tolist(), data.graph.dst.tolist()


def get_split(data):
    return [nodes.tolist() for nodes in vars(data.split).values()]


def get_edge_pairs(data):
    return list(zip(data.graph.src.tolist(), data.graph.dst.tolist(), strict=True))
