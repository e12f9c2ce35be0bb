# The trainer and the `lockstep` command, for PyTorchJob and MPIJob.
#
#   docker build --tag lockstep .                                  # for GPUs
#   docker build --tag lockstep --build-arg BAZEL_FLAGS= .         # for CPUs
FROM debian:12-slim

# Open MPI and sshd are for MPIJob, whose operator mounts the keys.
RUN apt-get update \
 && apt-get install --yes --no-install-recommends \
      ca-certificates openmpi-bin openssh-client openssh-server python3 python3-pip \
 && rm -rf /var/lib/apt/lists/* \
 && mkdir -p /run/sshd \
 && printf 'StrictModes no\nSetEnv LD_LIBRARY_PATH=/usr/local/nvidia/lib64\n' >>/etc/ssh/sshd_config \
 && printf 'StrictHostKeyChecking accept-new\nUserKnownHostsFile /tmp/known_hosts\n' >>/etc/ssh/ssh_config

# The programs load libtorch from this folder, so it stays in the image.
ENV LOCKSTEP_CACHE=/opt/lockstep
ARG BAZEL_FLAGS=--config=cuda
COPY . /src/lockstep
RUN cd /src/lockstep \
 && tools/bazel --batch build ${BAZEL_FLAGS} //examples/transformer:train //tools/cli:lockstep \
 && install bazel-bin/examples/transformer/train bazel-bin/tools/cli/lockstep /usr/local/bin \
 && rm -rf bazel-* /opt/lockstep/disk /opt/lockstep/packages /opt/lockstep/envs/bazel-*

ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility
# GKE mounts the driver here, where the loader would not look.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
WORKDIR /data
CMD ["lockstep", "doctor"]
