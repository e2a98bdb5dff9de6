import os

# Ranks are forked, and a thread pool does not survive that.
os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
