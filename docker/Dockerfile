# From the repository's root: docker build -f docker/Dockerfile -t arl-trainer .
# The CUDA version is that of the pinned torch. cuDNN comes from torch's wheels, so that the image has only one.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# The compilers stay, since Triton and FlashInfer build kernels on first use.
# bubblewrap is the sandbox, Java runs ScienceWorld, and libibverbs is NCCL's way to InfiniBand.
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
        bubblewrap ca-certificates cmake curl default-jre-headless g++ git ibverbs-providers libibverbs1 make \
        python3-dev python3-venv unzip \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv

ENV PATH=/opt/venv/bin:$PATH \
    PIP_NO_CACHE_DIR=1 \
    CUDNN_PATH=/opt/venv/lib/python3.12/site-packages/nvidia/cudnn \
    VLLM_NO_USAGE_STATS=1

WORKDIR /opt/arl-trainer
COPY requirements/gpu.txt requirements/gpu.txt
RUN pip install -c requirements/gpu.txt \
    torch triton transformers megatron-core vllm liger-kernel ninja pybind11 setuptools wheel

# On a B200, vLLM would otherwise fetch these attention kernels at each start, or go without them on an offline node.
RUN python -m flashinfer install-cubin-wheel

# Transformer Engine's torch binding has no wheel, and must be compiled against the torch above.
ARG MAX_JOBS=8
RUN CPATH="$CUDNN_PATH/include" NVTE_PYTORCH_FORCE_BUILD=TRUE \
    pip install -c requirements/gpu.txt --no-build-isolation "transformer-engine[pytorch,core_cu13]"

ARG EXTRAS=lora,strata,tensorboard,wandb,alfworld,math,scienceworld,swegym,textworld,webshop
COPY . .
# setup.py only warns when a compiler fails.
RUN pip install -c requirements/gpu.txt ".[$EXTRAS]" \
    && test -f /opt/venv/lib/python3.12/site-packages/arl_kernels/libarl_cuda.so \
    && rm -rf build

CMD ["arl", "--help"]
