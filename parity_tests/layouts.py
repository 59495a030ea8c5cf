"""The reference's add-on weights under our names."""

from epo_jax.interop.from_torch import dense


def action_embedding(weights, name):
    if f"{name}.bias" in weights:
        return {"dense": dense(weights, name)}
    return {"dense": {"kernel": weights[f"{name}.weight"]}}


def discriminator_params(weights):
    params = {
        "state": dense(weights, "state_proj"),
        "input": dense(weights, "net.proj_in"),
        "head": dense(weights, "net.proj_out"),
        "age_bias": weights["net.rel_pos_bias.bias"][0],
        "final_norm": weights["net.final_norm.gamma"],
    }
    if "action_proj.weight" in weights:
        params["action"] = action_embedding(weights, "action_proj")
    for layer in range(len(params["age_bias"]) - 1):
        block, attention = f"net.layers.{layer}.0", f"net.layers.{layer}.1"
        params |= {
            f"layer_{layer}": dense(weights, f"{block}.0"),
            f"layer_norm_{layer}": weights[f"{block}.1.gamma"],
            f"query_norm_{layer}": weights[f"{attention}.norm.gamma"],
            f"key_norm_{layer}": weights[f"{attention}.to_keys.gamma"],
            f"down_norm_{layer}": weights[f"{attention}.to_query.0.gamma"],
        }
        for ours, theirs in [("down", "down"), ("up", "up"), ("up", "linear")]:
            if f"{attention}.to_query.1.{theirs}.weight" in weights:
                params[f"{ours}_{layer}"] = dense(weights, f"{attention}.to_query.1.{theirs}")
    return params


def predictor_params(weights):
    return {
        "action": action_embedding(weights, "action_proj"),
        "dynamics": {f"layer_{i}": dense(weights, f"to_dynamics.{2 * i}") for i in range(2)},
        "projection": dense(weights, "proj_head"),
    }
