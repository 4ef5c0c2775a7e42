"""Drafters that know the answer."""

from draftline import Pick


class Oracle:
    """Replays `answer`. With `wrong`, that position of every draft is spoiled."""

    def __init__(self, answer=(), wrong=None):
        self.answer, self.wrong = list(answer), wrong

    def start(self, context):
        return _Replay(self.answer, self.wrong, context.vocab_size)


class _Replay:
    def __init__(self, answer, wrong, vocab_size):
        self.left, self.wrong, self.vocab_size = answer, wrong, vocab_size

    def propose(self, paths):
        return [self.guess(len(path)) for path in paths]

    def guess(self, depth):
        token = self.left[depth] if depth < len(self.left) else 0
        return [Pick((token + (depth == self.wrong)) % self.vocab_size, 0.9)]

    def commit(self, tokens):
        self.left = self.left[len(tokens) :]
