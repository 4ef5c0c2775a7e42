"""From logits to tokens: parameters, logits processors, grammars, seeded noise and verifiers."""
