"""How jax-tpu-embedding and Optax name, stack and describe tables."""
