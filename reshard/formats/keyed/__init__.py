"""What safetensors and PyTorch's formats share: plain tensors, known only by their keys."""
