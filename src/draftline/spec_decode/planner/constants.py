"""Every tuned number in the planner. None can change the output.

Time is in one-token target passes. `docs/planner.md` gives the equations, and what each mechanism
earns in `benchmarks/ablation.py`. A mechanism that can be turned off says with which value.
"""

MAX_TOKENS = 32
"""The largest pass whose cost is learned for itself, and so the largest tree with its root."""

# Goodput

GOODPUT_RATE = 0.03
"""The weight of the latest step in the moving average."""
LOCALITY = 0.5
"""Easy text comes in stretches. When a step promises more than the recent goodput, so does the
next, so the estimate moves this share of the way there. Off at 0."""

# Whether to call a drafter

FREE_CALL = 0.01
"""A call that costs less than this is made without an estimate of its gain. Off at 0."""
FIRST_MEAN, FIRST_DEVIATION, HISTORY_RATE = 0.7, 0.25, 0.08
"""A drafter's best accept probabilities have a moving mean and deviation. The first values are
hopeful, so that a new drafter is tried."""
MISS_DECAY = 0.8
"""After n misses in a row those are capped at this to the power n, since calibration alone takes
about a hundred steps to give up on a confident drafter. Off at 1."""
OVERLAP = 0.8
"""How much of what one drafter is sure of leaves nothing for another to find. Off at 0."""
EXPECTED_TOKENS, CALLS_PER_STEP = 64, 2
"""A drafter's prefill is shared among its calls to come. An answer is expected to go on for this
many tokens more than it has so far, at this many calls a step. Off with the second at 1e9."""
PROBE_SHARE = 0.012
"""The share of decoding time for calls to a drafter that does not seem to pay. Off at 0."""
PROBE_THRESHOLD = 0.7
"""There are no probes while a node has to be likelier than this, as under load. Off at 1e9."""

# The cost of a drafter

FURTHER_NODE = 0.15
"""The cost of each node after the first, as a share of a call."""
MIN_PREFILL = 8
"""A call that computes more backlog than this is a timing of the prefill, and not of the call."""
COST_RATE, MAX_COST_RISE = 0.2, 3
"""The weight of the latest timing, which counts as at most so many times the estimate."""

# The cost of a target pass. Deviations are of the log of its time.

TIMING_STD = 0.06
LEVEL_STD, LEVEL_DRIFT = 10, 0.02
"""The deviation of all sizes together: before any timing, and added at each pass."""
KNEE_STD = 0.5
"""The deviation of the size at which arithmetic takes over from memory. Off at 0."""
SMOOTH_STD, SMOOTH_WIDTH = 0.15, 0.8
"""The deviation of neighbouring sizes together, and its reach in the log of the size. Off at 0."""
OWN_STD = 0.06
"""The deviation of each size alone."""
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
"""A marginal cost is taken over at least this share of the size, to outweigh noise. Off at 0."""
REPRICE_EVERY = 8
"""Once MAX_TOKENS passes have been timed, the filter takes this many timings at a time, since
NumPy is slow on the cold caches that a pass leaves."""
