"""Pure maths, no models: the draft tree, logit rules, seeded noise and the verifiers."""
