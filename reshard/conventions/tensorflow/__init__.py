"""How TensorFlow's object graph names embeddings, and how `TPUEmbeddingV2` stacks them."""
