"""BriLLM 0.5 decoded as its authors' `decode` does it, step for step. It shares no code with the model.

At each token it names every edge that leaves the current node as a string, shuffles the names, looks each one up, and
gathers a matrix for each, shared or not. It differs in two ways, both to its advantage in a race: it records no
gradients, and its dictionaries hold only the nodes that it has visited.
"""

import json
import random
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import gelu


def write_random_brillm(folder: Path, tokens: list[str], edges: int, width: int) -> tuple[Path, Path, Path]:
    """The three files of an untrained model: weights, vocabulary and edge list."""
    generator, size = torch.Generator().manual_seed(0), len(tokens)
    frequencies = torch.zeros(size * size, dtype=torch.long)
    chosen = torch.randperm(size * size, generator=generator)[:edges]
    frequencies[chosen] = torch.randint(1, 50, (edges,), generator=generator)
    shapes = {
        "positions": (1, 512, 1),
        "weights": (edges + 1, width, width),
        "biases": (edges + 1, 1, width),
        "node_bias": (size, 1, width),
    }
    files = folder / "model.bin", folder / "vocabulary.json", folder / "word_frequency.json"
    torch.save({name: torch.rand(shape, generator=generator).sub_(0.5) for name, shape in shapes.items()}, files[0])
    files[1].write_text(json.dumps({token: number for number, token in enumerate(tokens)}))
    rows = (json.dumps(dict(zip(tokens, row.tolist(), strict=True))) for row in frequencies.view(size, size))
    files[2].write_text("{" + ",".join(f"{json.dumps(a)}:{row}" for a, row in zip(tokens, rows, strict=True)) + "}")
    return files


class ReferenceBrillm:
    def __init__(self, weights: dict[str, Tensor], tokens: list[str], owns_matrix: Tensor) -> None:
        """`owns_matrix` is (V, V)."""
        self.weights, self.tokens = weights, tokens
        self.all_rows = (owns_matrix.flatten().cumsum(0) * owns_matrix.flatten()).view_as(owns_matrix)
        self.pairs: dict[str, dict[str, tuple[int, int]]] = {}
        self.rows: dict[tuple[int, int], int] = {}

    def visit(self, node: int) -> None:
        if self.tokens[node] not in self.pairs:
            self.pairs[self.tokens[node]] = {token: (node, target) for target, token in enumerate(self.tokens)}
            self.rows.update(zip(self.pairs[self.tokens[node]].values(), self.all_rows[node].tolist(), strict=True))

    def candidates(self, node: int, shuffle: bool) -> list[tuple[int, int]]:
        source = self.tokens[node]
        names = [f"{source}->{target}" for target in self.pairs[source] if target != source]
        if shuffle:
            random.shuffle(names)
        return [self.look_up(name) for name in names]

    def look_up(self, name: str) -> tuple[int, int]:
        source, target = name.split("->")
        return self.pairs[source][target]

    @torch.no_grad()
    def decode(self, prompt: list[int], new_tokens: int, sample: bool = False, shuffle: bool = True) -> list[int]:
        """Without `shuffle`, the first of equally strong edges wins."""
        weights, biases, width = self.weights["weights"], self.weights["biases"], self.weights["weights"].shape[1]
        angles = torch.arange(512)[:, None] * 10_000.0 ** (torch.arange(0, width, 2) / width)
        encoding = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)
        signal = gelu(1 / width + self.weights["node_bias"][prompt[0]] + encoding[0])
        text, energies = list(prompt), torch.empty(0, width)
        for step in range(len(prompt) + new_tokens - 1):
            self.visit(text[step])
            is_given = step + 1 < len(prompt)
            pairs = [(text[step], text[step + 1])] if is_given else self.candidates(text[step], shuffle)
            rows = torch.tensor([self.rows[pair] for pair in pairs])
            flows = gelu(signal.repeat(len(rows), 1, 1).bmm(weights[rows]) + biases[rows] + encoding[step])
            probabilities = flows.norm(dim=(1, 2)).softmax(0)
            chosen = int(probabilities.multinomial(1) if sample and not is_given else probabilities.argmax())
            if not is_given:
                text.append(pairs[chosen][1])
            energies = torch.cat([energies, flows[chosen]])
            signal = (energies * self.weights["positions"][0, : step + 1].softmax(0)).sum(0, keepdim=True)
        return text
