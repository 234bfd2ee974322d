"""Train a small dropless MoE whose experts are sharded over every device.

python examples/train_jax.py                          # on the GPUs
JAX_NUM_CPU_DEVICES=4 python examples/train_jax.py    # with none
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rocm_moe_plugin.jax import ragged_dot

HIDDEN, WIDTH, TOP_K, EXPERTS, TOKENS = 64, 64, 2, 8, 256  # the last two are rounded up to fit
AXIS = "experts"
SHARDED = PartitionSpec(AXIS)
SPECS = {"router": PartitionSpec(), "gate_up": SHARDED, "down": SHARDED}
Parameters = dict[str, jax.Array]
Product = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]


def moe(product: Product, parameters: Parameters, x: jax.Array) -> jax.Array:
    """Return the layer's output for this device's tokens. It holds only its own experts."""
    x = jax.lax.all_gather(x, AXIS, tiled=True)
    weights, ids = jax.lax.top_k(jax.nn.softmax(x @ parameters["router"]), TOP_K)
    gate_up, down = (parameters[name].astype(jnp.bfloat16) for name in ("gate_up", "down"))

    # Other devices' picks sort last. There they are past the sizes' sum, and come out as zero.
    here = len(down)
    ids = ids.ravel() - jax.lax.axis_index(AXIS) * here
    ids = jnp.where((ids >= 0) & (ids < here), ids, here)
    order, sizes = ids.argsort(), jnp.bincount(ids, length=here + 1)[:here]
    tokens = order // TOP_K

    gate, up = jnp.split(product(x[tokens].astype(jnp.bfloat16), gate_up, sizes), 2, axis=1)
    rows = product(jax.nn.silu(gate) * up, down, sizes) * weights.ravel()[order, None]
    return jax.lax.psum_scatter(jnp.zeros_like(x).at[tokens].add(rows), AXIS, tiled=True)


def train(devices: list[jax.Device], product: Product = ragged_dot, steps: int = 40) -> list[float]:
    """Return the loss at each step, as the layer learns a fixed function."""
    mesh = Mesh(devices, (AXIS,))
    experts, tokens = (size + -size % len(devices) for size in (EXPERTS, TOKENS))
    shapes = {
        "router": (HIDDEN, experts),
        "gate_up": (experts, HIDDEN, 2 * WIDTH),
        "down": (experts, WIDTH, HIDDEN),
    }
    parameters = {
        name: jax.device_put(
            jax.random.normal(jax.random.key(seed), shape) / shape[-2] ** 0.5,
            NamedSharding(mesh, SPECS[name]),
        )
        for seed, (name, shape) in enumerate(shapes.items())
    }
    x = jax.random.normal(jax.random.key(len(shapes)), (tokens, HIDDEN))
    x = jax.device_put(x, NamedSharding(mesh, SHARDED))
    layer = jax.shard_map(
        partial(moe, product), mesh=mesh, in_specs=(SPECS, SHARDED), out_specs=SHARDED
    )

    def loss(parameters: Parameters, x: jax.Array) -> jax.Array:
        return jnp.square(layer(parameters, x) - jnp.sin(x)).mean()

    @jax.jit
    def step(parameters: Parameters, x: jax.Array) -> tuple[Parameters, jax.Array]:
        value, grads = jax.value_and_grad(loss)(parameters, x)
        return jax.tree.map(lambda old, grad: old - 10 * grad, parameters, grads), value

    losses = []
    for _ in range(steps):
        parameters, value = step(parameters, x)
        losses.append(float(value))
    return losses


if __name__ == "__main__":
    print(f"experts sharded over {jax.device_count()} x {jax.devices()[0].device_kind}")
    for number, value in list(enumerate(train(jax.devices())))[::10]:
        print(f"step {number}: loss {value:.4f}")
