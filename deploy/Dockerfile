# From the repository's root: docker build -f deploy/Dockerfile -t IMAGE .
# verl's images have CUDA, torch, vLLM and flash-attn, but not verl. This one has the releases that verl 0.9.1 pins.
ARG BASE=verlai/verl:vllm024.dev2
FROM ${BASE}

COPY LICENSE README.md pyproject.toml /opt/rollyard/
COPY src /opt/rollyard/src
# The base has a newer NCCL and cuDNN than its torch names, and pip would take them back.
RUN pip list --format=freeze | grep -E '^nvidia-(nccl|cudnn)-cu' > /tmp/nvidia.txt \
    && pip install --no-cache-dir 'verl[vllm]==0.9.1' '/opt/rollyard[llmd,ray]' \
    && pip install --no-cache-dir --no-deps -r /tmp/nvidia.txt \
    && python3 -c 'import rollyard.llmd.client; from rollyard.integrations.verl import AgentLoopManager'

COPY deploy/run /opt/rollyard/run
