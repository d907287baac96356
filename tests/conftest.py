import os
import signal

from hypothesis import settings

from foredraft import machine

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts by ignoring it

# Tiny models gain nothing from threads, and PyTorch's spin for a long time when the cores are shared.
os.environ.setdefault("OMP_NUM_THREADS", "1")

# backend="auto" must choose alike on every machine, here and in child processes, so GPUs are hidden from it.
# CUDA reads the variable only as it starts, so the tests that ask for "cuda" by name still get it.
has_cuda = False
if machine.has_gpu_driver():
    import torch

    if has_cuda := torch.cuda.is_available():
        torch.cuda.init()
        torch.cuda.device_count()  # which remembers its answer from now on
os.environ["CUDA_VISIBLE_DEVICES"] = ""

# Triton reads this as it is imported, which PyTorch may do long before a test asks for it.
if not has_cuda:
    os.environ["TRITON_INTERPRET"] = "1"
