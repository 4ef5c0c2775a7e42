"""The draft tree: what one target pass checks."""

from draftline.sampling.verifiers import Draw

ROOT = 0


class DraftTree:
    """Nodes in parent-first order. The root is the last committed token, so a tree that is only
    its root is plain decoding."""

    __slots__ = ("children", "draws", "parents", "paths", "sources", "tokens")

    def __init__(self, root_token: int) -> None:
        self.tokens = [root_token]
        self.parents = [ROOT - 1]
        self.paths: list[tuple[int, ...]] = [()]  # the drafted tokens down to each node
        self.sources = [""]  # the name of the drafter behind each node
        self.children: list[dict[int, int]] = [{}]  # token -> node
        self.draws: list[list[Draw]] = [[]]  # the children that were drawn, in that order

    def __len__(self) -> int:
        return len(self.tokens)

    def add(self, parent: int, token: int, source: str) -> int:
        """The node for `token` under `parent`. Equal siblings share one."""
        node = self.children[parent].setdefault(token, len(self))
        if node == len(self):
            self.tokens.append(token)
            self.parents.append(parent)
            self.paths.append((*self.paths[parent], token))
            self.sources.append(source)
            self.children.append({})
            self.draws.append([])
        return node
