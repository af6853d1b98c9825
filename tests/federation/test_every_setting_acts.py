import functools

import numpy as np
import pytest

from scope_flwr.store.held_out_file import load_held_out

# The published recipe uses every part. A high rate makes each of them show within two rounds.
BASE = {"recipe": "paper", "adapter_blocks": "1+3+5", "local_epochs": 2, "lr": 0.05}
BASE |= {"max_per_class": 8, "test_batch_size": 8, "head_init": "ridge", "batch_size": 16}
BASE |= {"select_by": "last", "drift_lambda_mean": 0.5, "train_rule": False}
# Two sites and no closing measurements keep each of the many runs short.
BASE |= {"source_domains": "red+blue", "calibrate": False, "flag_unfamiliar": False}
BASE |= {"estimate_new_site": False, "check_labels": False}

CHANGES = {
    "batch_size": 5,
    "test_batch_size": 3,
    "local_epochs": 1,
    "comm": 1,
    "even_batches": True,
    "reply_groups": 1,
    "lr": 0.01,
    "lr_policy": "cosine",
    "private_blocks_count": 3,
    "where": "every",
    "agg_strategy": "fedavg",
    "aux_loss_weight": 1,
    "do_drift": False,
    "drift_lambda_mean": 0,
    "drift_lambda_var": 0,
    "drift_form": "scale_free",
    "moments": "running",
    "avg_tokens": True,
    "ttablend_target": "shared",
    "domain_tracker": "offline_cosine",
    "batch_agg_type": "post_similarity",
    "tta_scope": "target",
    "inv_temp": 20,
    "normalize_features": False,
    "adapter_blocks": "4",
    "num_experts": 2,
    "expert_rank": 2,
    "train_rule": True,
    "common_start": True,
    "head_init": "random",
    "site_centring": True,
    "head_penalty": 5,
    "optimizer": "adamw",
    "relative_lr": True,
    "head_lr_scale": 0,
    "momentum": 0,
    "weight_decay": 0.1,
    "balanced_loss": True,
    "private_dropout": 0.5,
    "crop_min_area": 1,
    "flip_prob": 0,
    "color_jitter": 0,
    "greyscale_prob": 1,
    "image_size": 24,
    "val_fraction": 0.5,
    "source_domains": "red+green",
    "precision": "bfloat16",
}


@pytest.fixture(scope="module")
def answers(run):
    @functools.cache
    def answers(**changes):
        return load_held_out(run(**BASE | changes).held_out).probabilities

    return answers


@pytest.mark.parametrize("key", CHANGES)
def test_a_setting_changes_the_predictions(answers, key):
    assert not np.array_equal(answers(), answers(**{key: CHANGES[key]}))


def test_both_also_blends_the_released_private_trunks(answers):
    assert not np.array_equal(
        answers(), answers(ttablend_target="both", release_private_trunk=True)
    )
