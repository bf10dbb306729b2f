"""What a rule can request, and what the launches so far say about each request."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace

Family = tuple[str, str]

# RCCL rounds a channel count down a little to split a message evenly. Below this it is a cap.
CAPPED = 0.75


@dataclass(frozen=True, order=True)
class Candidate:
    """An algorithm, a protocol and a channel count. Names are lower case, as in a tuner file."""

    algo: str
    proto: str
    channels: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "algo", self.algo.lower())
        object.__setattr__(self, "proto", self.proto.lower())

    def __str__(self) -> str:
        return f"{self.algo}/{self.proto}/{self.channels}"

    @property
    def family(self) -> Family:
        return self.algo, self.proto


class Substitutions:
    """Predicts what a request will run as, so that requests which run alike are measured once."""

    def __init__(self) -> None:
        self._honoured: dict[Family, dict[int, bool]] = defaultdict(dict)
        self._channels: dict[Family, dict[tuple[int, int], int]] = defaultdict(dict)

    def record(self, size: int, asked: Candidate, ran: Candidate) -> None:
        self._honoured[asked.family][size] = ran.family == asked.family
        if ran.family == asked.family and ran.channels:
            self._channels[asked.family][size, asked.channels] = ran.channels

    def runs_as(self, size: int, asked: Candidate) -> Candidate | None:
        """None where the family was replaced at the nearest size that it was asked at."""
        honoured = self._honoured[asked.family]
        if honoured and not honoured[min(honoured, key=lambda at: abs(math.log(at / size)))]:
            return None
        seen = self._channels[asked.family]
        if (size, asked.channels) in seen:
            return replace(asked, channels=seen[size, asked.channels])
        channels = asked.channels
        for (at, wanted), got in seen.items():
            if at == size and min(wanted, got) <= asked.channels <= wanted:
                return replace(asked, channels=got)
            if got <= CAPPED * wanted:
                # The cap is the channels built, or else it grows no faster than the message.
                channels = min(channels, math.ceil(got * max(1, size / at)))
        return replace(asked, channels=channels)


class Suspicion:
    """Shares the blame for launches that crashed or hung among what they requested.

    A family, a channel count, a candidate or one candidate at one size can be at fault, or
    nothing at all. Whatever was part of a launch that finished is cleared.
    """

    PRIORS = (0.05, 0.01, 0.01, 0.002)
    CHANCE_FAILURE = 0.01

    def __init__(self) -> None:
        self._failures: list[dict[Hashable, float]] = []
        self._cleared: set[Hashable] = set()

    def record(self, asked: Mapping[int, Candidate], *, failed: bool) -> None:
        causes = {
            cause: prior
            for size, candidate in asked.items()
            for cause, prior in zip(self._causes(size, candidate), self.PRIORS, strict=True)
        }
        if failed:
            self._failures.append(causes)
        else:
            self._cleared.update(causes)

    def risks(self, requests: Iterable[tuple[int, Candidate]]) -> list[float]:
        """The chance that each request makes a launch fail."""
        guilt = self._guilt()
        return [
            1 - math.prod(1 - guilt.get(cause, 0) for cause in self._causes(*request))
            if guilt
            else 0.0
            for request in requests
        ]

    def _guilt(self) -> dict[Hashable, float]:
        """Belief propagation: a cause is blamed as far as nothing else explains a failure."""
        failures = [
            {cause: prior for cause, prior in causes.items() if cause not in self._cleared}
            for causes in self._failures
        ]
        odds = {cause: prior for causes in failures for cause, prior in causes.items()}
        evidence = [dict.fromkeys(causes, 1.0) for causes in failures]
        for _ in range(5):
            for weights in evidence:
                others = {cause: odds[cause] / weight for cause, weight in weights.items()}
                innocent = math.prod(1 / (1 + value) for value in others.values())
                for cause, value in others.items():
                    unexplained = (1 - self.CHANCE_FAILURE) * innocent * (1 + value)
                    weights[cause] = 1 / (1 - unexplained)
                    odds[cause] = value * weights[cause]
        return {cause: value / (1 + value) for cause, value in odds.items()}

    @staticmethod
    def _causes(size: int, candidate: Candidate) -> tuple[Hashable, ...]:
        return candidate.family, candidate.channels, candidate, (size, candidate)
