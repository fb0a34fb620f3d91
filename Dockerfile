# An image of ftkit with the tested versions of its libraries. torch's wheel brings CUDA and NCCL, so the host needs only
# NVIDIA's driver and container toolkit.
#
#   docker build -t ftkit .
#   docker run --gpus all --shm-size 16g --stop-timeout 150 --user "$(id -u)" -v "$PWD:/work" ftkit \
#       launch output_dir=runs/mine [KEY=VALUE...]
FROM python:3.11-slim-bookworm

# torch.compile needs a compiler, NCCL needs the verbs libraries for InfiniBand, and tini reaps orphaned processes.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ ibverbs-providers libibverbs1 tini \
    && rm -rf /var/lib/apt/lists/*

# torch has a layer of its own, which a change to ftkit does not rebuild. constraints.txt pins the versions.
COPY constraints.txt /opt/ftkit/constraints.txt
# hadolint ignore=DL3013
RUN python -m pip install --no-cache-dir -c /opt/ftkit/constraints.txt torch

# PACKAGE is a checkout or a wheel, inside the build's folder.
ARG PACKAGE=.
ARG EXTRAS=qlora,tensorboard
RUN --mount=type=bind,target=/context \
    python -m pip install --no-cache-dir -c /opt/ftkit/constraints.txt "/context/${PACKAGE}[${EXTRAS}]"

# The caches are under the home folder, so they last wherever /work is a volume. torch looks up the user's name, which
# an arbitrary user id does not have.
RUN install -d -m 1777 /work
ENV HOME=/work USER=ftkit
WORKDIR /work
USER 1000
ENTRYPOINT ["tini", "--", "ftkit"]
CMD ["--help"]
