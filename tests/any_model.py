"""Any type of model through the whole product, against stock `transformers`: engine, trainer, delta and export."""

from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from swe_events.config.settings import EngineConfig, TrainerConfig
from swe_events.engines.local.decoder import Decoder
from swe_events.engines.local.protocol import DecodeRequest, GenerateBody, SamplingParams
from swe_events.events import ExpertChoices, KeepSets
from swe_events.models.policy import choice_of, load_policy
from swe_events.models.shrinking import randomise, shrink
from swe_events.models.tokenizer import Tokenizer
from swe_events.store.folder import FolderStore
from swe_events.trainer.episode import Episode
from swe_events.trainer.learner import Learner
from swe_events.trainer.partition import RankBatch
from swe_events.weights.chain import write_version
from swe_events.weights.publishing import Publisher
from tests.builders import STEP_SETTINGS, episode_events
from tests.learning import load_sharded_policy, served
from tests.long_episodes import make_segment
from tests.tiny import make_tokenizer

KEPT = 8
ADVANTAGES = [1.0, -0.5, 0.25]
SETTINGS = STEP_SETTINGS.model_copy(update={"micro_batch_tokens": 32})


class Differences(NamedTuple):
    """The largest differences from the stock model. That of the gradient is a share of its largest element."""

    engine: float
    trainer: float
    gradient: float
    export: float


def auto_class(config, *preferred):
    return next(each for each in preferred if type(config) in each._model_mapping)


def save_shrunken(config, folder, **options):
    """A multimodal model is saved with all its towers, as it is published."""
    config = shrink(config, **options).config
    torch.manual_seed(0)
    model = auto_class(config, AutoModelForImageTextToText, AutoModelForCausalLM).from_config(config)
    randomise(model)
    model.to(torch.bfloat16).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def load_stock(folder):
    loader = auto_class(AutoConfig.from_pretrained(folder), AutoModelForCausalLM, AutoModelForImageTextToText)
    model, report = loader.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"], f"from_pretrained misses {sorted(report['missing_keys'])[:3]}"
    return model


def generate(decoder, prompts, length):
    params = SamplingParams(max_new_tokens=length, top_k=KEPT, ignore_eos=True)
    body = GenerateBody(return_sampling_mask=True, return_routed_experts=True)
    requests = [DecodeRequest(prompt, params, body, seed=seed) for seed, prompt in enumerate(prompts)]
    decoder.submit(requests)
    while decoder.has_work:
        decoder.step("0")
    return requests


def sample_episodes(model, folder):
    """A group with two turns each, whose second turn starts from the prefix cache."""
    decoder = Decoder(model, Tokenizer(folder), EngineConfig())
    words = np.random.default_rng(0).integers(3, 19, 26).tolist()
    first = generate(decoder, [words[6:]] * len(ADVANTAGES), 14)
    second = generate(decoder, [turn.prompt + turn.output_ids + words[:6] for turn in first], 10)
    episodes = []
    for index, (start, end) in enumerate(zip(first, second, strict=True)):
        sampled = start.output + end.output
        segment = make_segment(end.prompt + end.output_ids, [0] * 20 + [1] * 14 + [0] * 6 + [1] * 10)
        segment = segment.model_copy(update={"log_probs": [token.kept_log_probs[token.rank] for token in sampled]})
        trajectory = episode_events(0, index, size=len(ADVANTAGES), reward=float(index == 0))[-1]
        sampling = trajectory.sampling.model_copy(update={"temperature": 1.0})
        trajectory = trajectory.model_copy(update={"segments": [segment], "sampling": sampling})
        keep_sets = KeepSets(np.full(len(sampled), KEPT), np.array([token.kept_ids for token in sampled]).flatten())
        episodes.append(Episode(trajectory, keep_sets, ExpertChoices(np.array(end.experts)) if end.experts else None))
    return episodes


def stock_log_probs(stock, episode):
    [segment] = episode.trajectory.segments
    tokens = torch.tensor(segment.token_ids)
    places = np.flatnonzero(segment.loss_mask)
    logits = stock(input_ids=tokens[None, :-1], use_cache=False).logits[0, places - 1].float()
    kept = logits.gather(1, torch.tensor(episode.keep_sets.ids).view(-1, KEPT))
    return logits.gather(1, tokens[places, None])[:, 0] - kept.logsumexp(-1)


def compare_with_stock(folder, scratch):
    """The method that the product chose for the folder's model, and its `Differences`."""
    stock = load_stock(folder)
    engine_model = load_policy(folder)
    episodes = sample_episodes(engine_model, folder)
    expected = torch.stack([stock_log_probs(stock, episode) for episode in episodes])
    from_engine = torch.tensor([episode.trajectory.segments[0].log_probs for episode in episodes])
    (-(expected * torch.tensor(ADVANTAGES)[:, None]).mean()).backward()

    learner = Learner(load_sharded_policy(folder), config=TrainerConfig(optimizer="muon"))
    learner.round_masters()
    assert not (error := episodes[0].find_error(learner.policy.limits())), error
    stats = learner.forward_backward(RankBatch(episodes, ADVANTAGES, expected.numel(), learning=True), SETTINGS)
    from_trainer = from_engine + torch.tensor(stats.log_ratios).view_as(from_engine)
    gradient = gradient_difference(learner.policy.model, stock)
    learner.policy.model.zero_grad()

    store = FolderStore(scratch / "store")
    publisher = Publisher(store, "run")
    before = served(learner)
    first = publisher.publish_first(before, learner.policy.files)
    _, skipped = learner.step(episodes, SETTINGS.model_copy(update={"learning_rate": 1e-2}), {0: 0})
    assert not skipped, skipped
    publisher.publish_next(first, before, served(learner), 1)
    write_version(store, 1, scratch / "export")
    with torch.no_grad():
        exported = stock_log_probs(load_stock(scratch / "export"), episodes[0])
    assert (exported - expected[0]).abs().max() > 1e-3, "the step changed nothing"
    own_routing = SETTINGS.model_copy(update={"replay_routing": False})
    stats = learner.forward_backward(RankBatch(episodes[:1], [0.0], 1, learning=False), own_routing)
    trained = from_engine[0] + torch.tensor(stats.log_ratios)

    def largest(ours, theirs):
        return (ours - theirs).abs().max().item()

    trainer = max(largest(from_trainer, expected), largest(from_trainer, from_engine))
    differences = Differences(largest(from_engine, expected), trainer, gradient, largest(trained, exported))
    return choice_of(engine_model), differences


def gradient_difference(ours, stock):
    """Parameters are paired by name. Those that only the stock model has, such as a vision tower's, must have none."""
    own = {name: each.grad for name, each in ours.named_parameters() if each.grad is not None}
    theirs = {name: each.grad for name, each in stock.named_parameters() if each.grad is not None}
    largest = max(gradient.abs().max() for gradient in theirs.values())
    worst = max((own.get(name, 0) - theirs.get(name, 0)).abs().max() for name in own | theirs)
    return (worst / largest).item()
