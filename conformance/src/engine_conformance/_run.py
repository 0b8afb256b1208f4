"""One call of `check` on a built target: which checks run in which tier, and when it stops."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from engine_conformance._declarations import TIERS, Declarations
from engine_conformance._report import CheckResult, Tier
from engine_conformance._results import (
    LEFT_OUT_BY_FAIL_FAST,
    LEFT_OUT_BY_ONLY,
    Outcome,
    TierUnavailable,
)
from engine_conformance._selection import CheckSelection, tier_of
from engine_conformance._static._tier import check_plugin
from engine_conformance._targets import Target
from engine_conformance._waivers import apply_waivers

RunningTier = Literal["simulated", "device"]


@dataclass(kw_only=True)
class Run:
    target: Target
    declarations: Declarations
    options: Mapping[str, str]
    selection: CheckSelection
    isolated: bool
    timeout: float
    fail_fast: bool
    time_limit: float | None
    model_file: Path | None
    """The prepared model of `--model`."""
    model_notes: list[str] = field(default_factory=list)
    _outcomes: dict[str, list[Outcome]] = field(default_factory=dict)
    _unavailable: dict[str, str] = field(default_factory=dict)

    def tiers(self) -> list[Tier]:
        for tier in TIERS:
            self._attempt(tier, of_model=False)
        required = set(self.selection.named_tiers)
        if self.model_file and not self._check_model():
            required |= {"simulated", "device"}
        return [
            Tier(name=tier, checks=self._with_waivers(tier))
            if tier in self._outcomes
            else Tier(name=tier, unavailable=self._unavailable[tier], required=tier in required)
            for tier in TIERS
            if tier in self._outcomes or tier in self._unavailable
        ]

    def _check_model(self) -> bool:
        """Simulating real shapes may take hours, so the device is enough unless both are named."""
        ran = False
        for tier in "device", "simulated":
            if not ran or tier in self.selection.named_tiers:
                ran |= self._attempt(tier, of_model=True)
        return ran

    def _attempt(self, tier: str, of_model: bool) -> bool:
        ids = self.selection.in_tier(tier, of_model)
        if not ids or tier in self._unavailable:
            return False
        try:
            if self._has_stopped():
                if tier not in self._outcomes:
                    raise TierUnavailable(LEFT_OUT_BY_FAIL_FAST)
                outcomes = [Outcome(check=id, skipped=LEFT_OUT_BY_FAIL_FAST) for id in ids]
            elif tier == "static":
                outcomes = self._static()
            else:
                outcomes = self._running("device" if tier == "device" else "simulated", ids)
        except TierUnavailable as reason:
            self._unavailable[tier] = str(reason)
            return False
        self._outcomes.setdefault(tier, []).extend(outcomes)
        return True

    def _has_stopped(self) -> bool:
        every = (outcome for outcomes in self._outcomes.values() for outcome in outcomes)
        return self.fail_fast and any(map(self._is_failure, every))

    def _is_failure(self, outcome: Outcome) -> bool:
        waivers = [w for w in self.declarations.waivers if w.id == outcome.check]
        checks = apply_waivers(tier_of(outcome.check), [outcome], waivers)
        return any(c.id == outcome.check and c.status == "failed" for c in checks)

    def _with_waivers(self, tier: str) -> tuple[CheckResult, ...]:
        outcomes = self._outcomes[tier]
        ran = {outcome.check for outcome in outcomes}
        left_out = [id for id in self.selection.left_out if tier_of(id) == tier and id not in ran]
        outcomes = outcomes + [Outcome(check=id, skipped=LEFT_OUT_BY_ONLY) for id in left_out]
        # Whether a waiver of a model's check is needed depends on the model.
        failed = {outcome.check for outcome in outcomes if outcome.findings}
        waivers = [
            waiver
            for waiver in self.declarations.waivers
            if tier_of(waiver.id) == tier
            and (waiver.id in failed or waiver.id not in self.selection.model_ids)
        ]
        checks = apply_waivers(tier, outcomes, waivers)
        if tier == "static":
            return checks
        from engine_conformance._running._causes import without_consequences

        # A model's findings stay in any case, since they name a layer and an op.
        of_model = [check for check in checks if check.id in self.selection.model_ids]
        return (*without_consequences([c for c in checks if c not in of_model]), *of_model)

    def _static(self) -> list[Outcome]:
        """Its checks share their work, so all run. What keeps others from running always shows."""
        outcomes = check_plugin(
            self.target,
            self.declarations,
            self.options,
            isolated=self.isolated,
            timeout=self.timeout,
        )
        hidden = set(self.selection.left_out) - {o.check for o in outcomes if o.blocking}
        return [outcome for outcome in outcomes if outcome.check not in hidden]

    def _running(self, tier: RunningTier, ids: list[str]) -> list[Outcome]:
        from engine_conformance._running import run_tier

        outcomes: list[Outcome] = []
        reasons = []
        for platform in self.target.platforms:
            if self.fail_fast and any(map(self._is_failure, outcomes)):
                break
            try:
                outcomes += run_tier(
                    self.target.installed(platform),
                    tier,
                    self.options,
                    only=[id.removeprefix(f"{tier}.") for id in ids],
                    time_limit=self.time_limit,
                    stop_at=self._is_failure if self.fail_fast else None,
                    model_file=self.model_file,
                    on_note=lambda note: self.model_notes.append(f"{tier}: {note}"),
                )
            except TierUnavailable as reason:
                reasons.append(str(reason))
        if not outcomes:
            raise TierUnavailable("\n".join(reasons) or "the wheel registers no platform")
        # A platform that cannot run here must not hide the findings of another in the same wheel.
        return outcomes + [Outcome(check=ids[0], skipped=reason) for reason in reasons]
