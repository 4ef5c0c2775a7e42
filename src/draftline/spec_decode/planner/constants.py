"""Every tuned number in the planner. None can change the output.

Time is in one-token target passes. `docs/planner.md` gives the equations, and what each mechanism
earns in `benchmarks/ablation.py`. A mechanism that can be turned off says with which value.
"""

# The draft

MAX_TOKENS = 32
"""The largest pass whose cost is learned for itself, and so the largest tree with its root."""
TOP_K = 4
"""Alternatives taken from one proposal."""
DRAWN_CONFIDENCE = (0.5, 0.49)
"""Under the rejection verifier, a drawn token's confidence: a + b * its draft probability."""

# Goodput

GOODPUT_RATE = 0.03
"""The weight of the latest step in the moving average."""
LOCALITY = 0.5
"""Easy text comes in stretches. When a step promises more than the recent goodput, so does the
next, so the estimate moves this share of the way there. Off at 0."""

# Accept probabilities

MIN_RESIDUAL_MASS = 0.002
"""A proposal always leaves this much for the tokens that it does not name."""
CALIBRATION_MEMORY = 0.99
"""How much of the evidence for a drafter's bias and slope is kept at each verified token."""
BIAS_PRIOR, SLOPE_PRIOR = 2.5, 20
"""Evidence that is always assumed for each, which bounds a step. Off at 1e9."""
MAX_BIAS, MAX_SLOPE = 7, 3
AGREEMENT, AGREEMENT_RATE, MAX_AGREEMENT = 1, 0.03, 4
"""The log-odds that a token gains from each drafter when several propose it: the first value, the
learning rate and the bound. Off with the first two at 0."""

# Whether to call a drafter

FREE_CALL = 0.01
"""A call that costs less than this is made without an estimate of its gain. Off at 0."""
LOOKAHEAD, LOOKAHEAD_COST = 0.85, 1.2
"""A good token opens the way to more: this many, if calls are free. The second is how fast that
falls with the tokens that a call's time is worth. Off with the first at 0."""
HISTORY = 24
"""How many of a drafter's recent best accept probabilities predict its next."""
FIRST_HISTORY = (0.4, 0.7, 0.95)
"""Hopeful ones to start with, so that a new drafter is tried."""
MISS_DECAY = 0.8
"""After n misses in a row those are capped at this to the power n, since calibration alone takes
about a hundred steps to give up on a confident drafter. Off at 1."""
OVERLAP = 0.8
"""How much of what one drafter is sure of leaves nothing for another to find. Off at 0."""
IN_USE_STEPS, DOING_WELL, SPARE_CONFIDENCE = 6, 0.65, 0.6
"""Beside a good network, the weaker guesses of `learned` cost more than they add. So it gives only
those of SPARE_CONFIDENCE, and is asked only at the root and along them. That holds while the
network was called in the last IN_USE_STEPS and, if it is of another family, while its best tokens
have a mean accept probability over DOING_WELL. Off with the first at -1."""
EXPECTED_TOKENS, CALLS_PER_STEP = 64, 2
"""A drafter's prefill is shared among its calls to come. An answer is expected to go on for this
many tokens more than it has so far, at this many calls a step. Off with the second at 1e9."""
LONG_PREFILL = 32
"""A drafter's prefill of more tokens than this does not count against the goodput. Off at 1e9."""
PROBE_SHARE = 0.012
"""Of decoding time, for calls to a drafter that does not seem to pay. Off at 0."""
PROBE_THRESHOLD = 0.7
"""There are no probes under a load where a node has to be likelier than this. Off at 1e9."""
MAX_BACKOFF_STEPS = 7
"""While no drafter is worth a call, planning is skipped for up to this many steps. Off at 0."""
SAVING_RATE, FIRST_SAVING = 0.1, 0.1
"""Planning is skipped too while its steps save less time than they take, as where a pass is so
short that even lookup's cost counts. These are the weight of the latest step in the mean saving,
and its first value. Off with the first at 0."""

# The cost of a drafter

LEARNING_SHARE = 0.02
"""Of the time of the target's passes, the most for drafters to learn from its logits."""
FURTHER_PATH = 0.15
"""Each path after the first, as a share of a call."""
MIN_PREFILL = 8
"""A call that computes more backlog than this times the prefill, and not the call."""
COST_RATE, MAX_COST_RISE = 0.2, 3
"""The weight of the latest timing, which counts as at most so many times the estimate."""

# The cost of a target pass. Deviations are of the log of its time.

TIMING_STD = 0.06
LEVEL_STD, LEVEL_DRIFT = 10, 0.02
"""Of all sizes together: before any timing, and added at each pass."""
KNEE_STD = 0.5
"""Of where arithmetic takes over from memory. Off at 0."""
SMOOTH_STD, SMOOTH_WIDTH = 0.15, 0.8
"""Of neighbouring sizes together, and how far that reaches in the log of the size. Off at 0."""
OWN_STD = 0.06
"""Of each size alone."""
SHAPE_DRIFT = 0.027
"""The share of those three that is added at each pass."""
OUTLIER_STDS = 3
"""A timing counts as at most this far from what was expected."""
JUMP_SHARE, JUMP_STD = 0.25, 0.05
"""An outlier may be a jump in load. This share of the rest of it moves the whole curve, and the
level and the knee become this much less certain. Off with both at 0."""
PLAIN_PASS_EVERY, PLAIN_PASS_AFTER = 300, 0.5
"""Timings of one size cannot tell a slower machine from drafts that have stopped paying. So a pass
has no draft after this many passes, or this much change in the level. Off with both at 1e9."""
OPTIMISM, MAX_OPTIMISM_STD = 0.25, 0.32
"""A size is priced this share of its deviation low, so that it gets tried again. Off at 0."""
MIN_TOKEN_COST = 0.003
"""Added for each token, so that none looks free. Off at 0."""
MIN_SPAN = 0.25
"""A marginal cost is taken over at least this share of the size, since between large sizes that
are close, the noise is as large as the difference. Off at 0."""
REPRICE_EVERY = 4
"""Passes between updates of the cost table, once MAX_TOKENS have been timed."""
