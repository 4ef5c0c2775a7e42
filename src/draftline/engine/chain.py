"""Drafts a chain of fixed length."""

from draftline.decoding.rules import softmax
from draftline.decoding.tree import ROOT, DraftTree
from draftline.decoding.verifiers import Coupled
from draftline.drafters.protocol import Path
from draftline.engine.guard import GuardedSession
from draftline.engine.request import Request


def draft_chain(request: Request, session: GuardedSession, length: int) -> DraftTree:
    tree, node, verifier = DraftTree(request.tokens[-1]), ROOT, request.verifier
    path: Path = ()
    for depth in range(min(length, request.remaining - 1)):
        (proposal,) = session.propose([path])
        if isinstance(proposal, list):
            if not proposal:
                break
            token = max(proposal, key=lambda pick: pick.confidence).token
        elif isinstance(verifier, Coupled):
            scores = request.rules.apply(proposal, path)
            token = int(verifier.perturb(scores, request.generated + depth).argmax())
        else:
            draw = verifier.draw(softmax(request.rules.apply(proposal, path)))
            tree.draws[node].append(draw)
            token = draw.token
        node, path = tree.add(node, token, session.name), (*path, token)
    return tree
