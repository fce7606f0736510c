"""The forward and backward passes of one step, over all ranks."""

from dataclasses import astuple, dataclass
from functools import partial

import torch

from swe_events.events import StepSettings
from swe_events.models.trainee import Trainee
from swe_events.rl.hands import Hand
from swe_events.rl.objective import kept_kl, kl_mismatch, replayed_log_probs, truncated_importance_loss
from swe_events.rl.packing import MicroBatch, kept_logits, pack


@dataclass
class Totals:
    """Sums, except for the first."""

    max_log_ratio: float = 0
    loss: float = 0
    scored_tokens: float = 0
    kl_mismatch: float = 0
    reference_kl: float = 0
    routed_tokens: float = 0
    rerouted_tokens: float = 0


def accumulate_gradients(trainee: Trainee, reference: Trainee | None, hand: Hand, settings: StepSettings) -> Totals:
    """Leaves the whole batch's gradient on the parameters. All ranks call this together, and get the same totals."""
    micro_batches, totals = list(pack(hand.episodes, hand.advantages, settings.micro_batch_tokens)), Totals()
    passes = int(trainee.ranks.gather_numbers(len(micro_batches)).max())
    for number in range(passes):
        is_real = number < len(micro_batches)
        micro = micro_batches[number] if is_real else MicroBatch.filler()
        _run_pass(trainee, reference, micro, hand, settings, totals if is_real else Totals())
    everyones = trainee.ranks.gather_numbers(*astuple(totals))
    return Totals(everyones[:, 0].max().item(), *everyones[:, 1:].sum(0).tolist())


def _run_pass(
    trainee: Trainee, reference: Trainee | None, micro: MicroBatch, hand: Hand, settings: StepSettings, totals: Totals
) -> None:
    experts, routers = micro.experts(trainee.ranks.device), trainee.routers
    with torch.set_grad_enabled(hand.learning), routers.routing(experts if settings.replay_routing else None):
        kept = trainee.run(partial(kept_logits, micro))
        log_probs = replayed_log_probs(*kept)
        engine, advantages = (log_probs.new_tensor(values) for values in (micro.engine_log_probs, micro.advantages))
        loss = truncated_importance_loss(log_probs, engine, advantages, settings.max_ratio)
        if reference:
            with torch.no_grad():
                anchor = reference.run(partial(kept_logits, micro))
            drift = kept_kl(kept.logits, anchor.logits).sum()
            loss = loss + settings.kl_weight * drift
            totals.reference_kl += drift.item()
        if experts is not None:
            differs = routers.own_choices().sort().values != experts.sort().values
            totals.routed_tokens += len(experts)
            totals.rerouted_tokens += differs[:, routers.layers].flatten(1).any(1).sum().item()
        if hand.learning:  # FSDP averages over the ranks, and we want their sum.
            (loss / (hand.batch_tokens / trainee.ranks.size)).backward()
    log_ratios = (log_probs.detach() - engine).cpu().double()
    totals.max_log_ratio = max(log_ratios.abs().nan_to_num(torch.inf, torch.inf).max().item(), totals.max_log_ratio)
    totals.loss += loss.item() / hand.batch_tokens
    totals.scored_tokens += len(log_ratios)
    totals.kl_mismatch += kl_mismatch(log_ratios).item() * len(log_ratios)
