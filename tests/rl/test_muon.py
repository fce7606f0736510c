import pytest
import torch

from swe_events.trainer.muon import Muon, orthogonal_update
from tests.builders import STEP_SETTINGS, group_events
from tests.harness import join
from tests.learning import ALONE, load_learner, load_sharded_policy
from tests.tiny import make_model


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_update_keeps_the_singular_vectors_and_has_adamws_size(shape):
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(matrix.double(), full_matrices=False)
    update = orthogonal_update(1e-6 * matrix).double()
    assert torch.cosine_similarity(update.flatten(), (left @ right).flatten(), dim=0) > 0.97
    assert 0.15 < update.square().mean().sqrt() < 0.22


def test_three_steps_match_torchs_muon_for_each_matrix_and_each_expert(tiny_mixture):
    torch.manual_seed(0)
    policy = load_sharded_policy(tiny_mixture)
    masters = {name: each.detach().clone() for name, each in policy.model.named_parameters()}
    muon = Muon(policy, masters)
    dense, stacked = "model.layers.0.self_attn.k_proj.weight", "model.layers.1.mlp.experts.gate_up_proj"
    parts = {dense: slice(None), stacked: (3, slice(64, 128))}  # Expert 3's up matrix.
    theirs = {name: masters[name][part].clone() for name, part in parts.items()}
    before = {name: each.clone() for name, each in theirs.items()}
    stock = torch.optim.Muon(theirs.values(), lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for name, part in parts.items():
            masters[name].grad = torch.randn_like(masters[name])
            theirs[name].grad = masters[name].grad[part].clone()
        muon.step(0.01, 0.1)
        stock.step()
    for name, part in parts.items():  # torch's iterates in bf16.
        assert (masters[name][part] - theirs[name]).norm() < 0.05 * (theirs[name] - before[name]).norm()


def test_embeddings_norms_and_routers_stay_with_adamw(tiny_mixture):
    learner = load_learner(tiny_mixture, ALONE, "trainer.optimizer=muon")
    before = {name: master.clone() for name, master in learner.masters.items()}
    learner.step(join(group_events(0, experts=[[[1, 2]] * 2] * 3)), STEP_SETTINGS, {0: 0})
    assert {name for name in before if f"exp_avg/{name}" not in learner.state()} == {n for n in before if "_proj" in n}
    assert not any(torch.equal(before[name], master) for name, master in learner.masters.items())


def test_experts_that_are_transposed_and_interleaved_are_split_into_gate_and_up(tmp_path):
    policy = load_sharded_policy(make_model(tmp_path, warm_up_steps=0, family="gpt_oss"))
    name = "model.layers.0.mlp.experts.gate_up_proj"
    masters = {name: torch.zeros_like(each) for name, each in policy.model.named_parameters()}
    masters[name].grad = torch.randn(masters[name].shape, generator=torch.Generator().manual_seed(0))
    muon = Muon(policy, masters)
    muon.step(1, 0)
    up = (3, slice(None), slice(1, None, 2))
    torch.testing.assert_close(masters[name][up], -orthogonal_update(masters[name].grad[up]), atol=1e-4, rtol=0)
    assert not any("bias" in name or "router" in name for name in muon.momenta)


def test_convolutions_of_recurrent_layers_stay_with_adamw(tmp_path):
    policy = load_sharded_policy(make_model(tmp_path, warm_up_steps=0, family="qwen3_next"))
    muon = Muon(policy, policy.trained_parameters())
    in_recurrent_layer = {name.split(".")[-2] for name in muon.momenta if ".linear_attn." in name}
    assert in_recurrent_layer == {"in_proj_qkvz", "in_proj_ba", "out_proj"}
