"""Predicts what each draft would gain, from one set of the target's answers."""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import median_low
from typing import Any

from draftline.bench.pass_costs import PassTimer
from draftline.bench.replay import Outcome, Replay, record
from draftline.bench.shortlist import Entry, shortlist
from draftline.errors import DraftlineError
from draftline.logger import Progress
from draftline.runtime import Input, Runtime
from draftline.sampling.params import GenerateOptions
from draftline.spec_decode.base import BaseDrafter
from draftline.spec_decode.drafters.cross_tokenizer import CrossTokenizerDrafter
from draftline.spec_decode.drafters.learned import MAX_BYTES, LearnedDrafter
from draftline.spec_decode.drafters.lookup import LookupDrafter
from draftline.spec_decode.registry import IMPORT_PATH, load_checkpoint, load_drafter, load_head

WORTHWHILE = 1.05

_LARGE_SHARE = 0.25  # of the target's pass
_CHEAP_SECONDS = 0.012  # for a pass
_PAIRED = 2  # the best so many are tried with lookup and learned too


@dataclass
class Verdict:
    drafts: list[str]
    origin: str
    compatible: bool = True
    note: str = ""
    share_of_target: float | None = None
    extra_bytes: int | None = None
    acceptance: float | None = None
    tokens_per_pass: float | None = None
    speedup: float | None = None


@dataclass
class Adviser:
    runtime: Runtime
    progress: Progress
    verdicts: list[Verdict] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def advise(
        self,
        prompts: Sequence[Input],
        options: GenerateOptions,
        given: Sequence[str],
        search_seconds: float,
    ) -> dict[str, Any]:
        """Candidates that were not given are tried until `search_seconds` have passed."""
        deadline, target = time.monotonic() + search_seconds, self.runtime.target.model
        if not target.info.supports_rollback:
            self.warnings.append("The model keeps a state that cannot be rewound after a guess.")
            return self._summary({})
        named = (name.rstrip("/") or name for name in given if name not in ("auto", "none"))
        entries = {name: Entry(name, "given") for name in named}
        for entry in shortlist(self.runtime.target) if search_seconds else ():
            entries.setdefault(entry.draft, entry)
        self._small = {entry: self._load_if_small(entry) for entry in entries.values()}
        if options.get("temperature") and options.get("seed") is None:
            options = options | {"seed": 0}
        advance = self._counter("answering the prompts", len(prompts))
        recordings = record(
            self.runtime, prompts, options, [*filter(None, self._small.values())], advance
        )
        self.progress("timing the target's passes", 0)
        self._length = median_low(recording.cache.length for recording in recordings)
        typical = next(
            recording for recording in recordings if recording.cache.length == self._length
        )
        self._timer = PassTimer(target, typical.cache, typical.tokens)
        self._outcomes: list[tuple[Verdict, Outcome]] = []
        times = self._timer.measure(rounds=2)
        self._replay = Replay(self.runtime, recordings, options, times)
        self._plain = self._replay.run([])
        if times.of(1) < _CHEAP_SECONDS:
            self.warnings.append(
                f"The target is already cheap, at {1e3 * times.of(1):.1f} ms a pass. Only lookup "
                "or a trained head is likely to cost little enough beside it."
            )

        best: list[tuple[Verdict, BaseDrafter]] = []
        for entry in entries.values():
            if tried := self._try(entry, late=time.monotonic() > deadline):
                best = sorted([*best, tried], key=lambda pair: -(pair[0].speedup or 0))[:_PAIRED]
        for verdict, drafter in best:
            if (verdict.speedup or 0) > max(WORTHWHILE, 0.85 * self._best()):
                cheap = [LookupDrafter(), LearnedDrafter()]
                team = [drafter, *(other for other in cheap if other.name != drafter.name)]
                drafts = [*verdict.drafts, *(other.name for other in team[1:])]
                self.verdicts.append(self._replay_with(replace(verdict, drafts=drafts), team))
        return self._summary(
            {
                "prompts": len(recordings),
                "tokens": self._plain.stats.generated_tokens,
                "plain_tokens_per_second": self._plain.rate(self._replay.times),
                "pass_seconds": self._replay.times.seconds,
            }
        )

    def _load_if_small(self, entry: Entry) -> BaseDrafter | None:
        """Heads and the user's own drafters, which may need the target's hidden states."""
        target = self.runtime.target
        try:
            own = IMPORT_PATH.fullmatch(entry.draft) and not entry.draft.startswith("self:")
            if os.path.isdir(entry.draft) or (not own and {"/", "@"} & set(entry.draft)):
                return load_head(entry.checkpoint or target.selector.open(entry.draft), target)
            return self._load(entry) if own or entry.draft == "mtp" else None
        except DraftlineError:  # it is reported in its turn
            return None

    def _load(self, entry: Entry) -> BaseDrafter:
        if entry.checkpoint:
            return load_checkpoint(entry.checkpoint, self.runtime.target)
        return load_drafter(entry.draft, self.runtime.target)

    def _try(self, entry: Entry, late: bool) -> tuple[Verdict, BaseDrafter] | None:
        """Returns it if it could be paired with lookup."""
        self.verdicts.append(verdict := Verdict([entry.draft], entry.origin))
        if entry.origin == "Hub cache" or entry.min_share:
            times, share = self._replay.times, entry.min_share
            best_case = max((n + 1) / (times.of(n + 1) / times.of(1) + n * share) for n in range(9))
            if best_case < self._best():
                verdict.note = f"not tried: it could give {best_case:.1f}x if it were never wrong"
            elif late:
                verdict.note = "not tried, for lack of time: name it with --candidate"
            if verdict.note:
                return None
        self.progress(f"loading {entry.draft}", 0)
        try:
            drafter = self._small.pop(entry) or self._load(entry)
        except DraftlineError as error:
            verdict.compatible, verdict.note = False, str(error)
            return None
        self._size_up(verdict, drafter)
        self._replay_with(verdict, [drafter])
        if drafter.failure:
            self._outcomes.pop()
            verdict.compatible, verdict.speedup = False, None
            verdict.note = f"it failed:\n{drafter.failure.rstrip()}"
            return None
        return None if entry.draft == LookupDrafter.name else (verdict, drafter)

    def _size_up(self, verdict: Verdict, drafter: BaseDrafter) -> None:
        (name,), info = verdict.drafts, drafter.info
        if name == LookupDrafter.name:
            verdict.share_of_target, verdict.extra_bytes = 0, 0
        if name == LearnedDrafter.name:
            verdict.share_of_target, verdict.extra_bytes = 0, MAX_BYTES
            verdict.note = "from these few answers alone; it gains as it reads more"
        if info is None:
            return
        verdict.share_of_target = share = (
            info.pass_bytes / self.runtime.target.model.info.pass_bytes
        )
        verdict.extra_bytes = info.own_bytes + bool(drafter.max_backlog) * info.kv_bytes_for(
            self._length
        )
        if is_translated := isinstance(drafter, CrossTokenizerDrafter):
            verdict.note = "another tokenizer: translated through text"
        if is_translated and verdict.origin != "universal":
            self.warnings.append(
                f"{name} is of another family. Its drafts are translated, and right less often."
            )
        if share > _LARGE_SHARE and verdict.origin != "built in":
            self.warnings.append(
                f"{name} is large for a draft: each token costs {share:.0%} of a target pass. "
                "Aim for a tenth or less."
            )

    def _replay_with(self, verdict: Verdict, drafters: list[BaseDrafter]) -> Verdict:
        label = f"replaying {' + '.join(verdict.drafts)}"
        advance = self._counter(label, len(self._replay.recordings))
        self._outcomes.append((verdict, outcome := self._replay.run(drafters, on_answer=advance)))
        # The machine's load drifts, so passes are timed all along, and all are priced alike.
        times, stats = self._timer.measure(rounds=1, seconds=1), outcome.stats
        self._replay = replace(self._replay, times=times)
        for earlier, replayed in self._outcomes:
            earlier.speedup = replayed.rate(times) / self._plain.rate(times)
        verdict.acceptance, verdict.tokens_per_pass = stats.acceptance, stats.tokens_per_pass
        if stats.acceptance is None and not verdict.note:
            verdict.note = "the planner never found it worth a draft"
        return verdict

    def _best(self) -> float:
        return max((verdict.speedup or 0 for verdict in self.verdicts), default=0)

    def _counter(self, label: str, count: int) -> Callable[[], None]:
        shares = (done / count for done in range(1, count + 1))
        self.progress(label, 0)
        return lambda: self.progress(label, next(shares))

    def _summary(self, measured: dict[str, Any]) -> dict[str, Any]:
        ranked = sorted(
            self.verdicts, key=lambda verdict: (not verdict.compatible, -(verdict.speedup or 0))
        )
        helps = self._best() >= WORTHWHILE
        return measured | {
            "candidates": [asdict(verdict) for verdict in ranked],
            "warnings": self.warnings,
            "drafts": ranked[0].drafts if helps else ["none"],
            "speedup": ranked[0].speedup if helps else 1.0,
        }
