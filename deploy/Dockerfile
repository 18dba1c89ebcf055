# From the repository's root:
#   docker build -f deploy/Dockerfile -t kvbaton .
#   docker run --gpus all --shm-size 8g -p 8000:8000 -e KVBATON_API_KEY kvbaton
# torch's wheels include CUDA 13, so the host needs only a driver, version 580 or later.
# Ray has no Python 3.15 build.
FROM python:3.14-slim

# Triton compiles its launcher with gcc. KubeRay's probes use wget. With `ray up`, the head's
# autoscaler sets up the other nodes with ssh and rsync.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

# The large packages go in a layer of their own, which a change to the source does not rebuild.
COPY constraints.txt /src/
RUN pip install --no-cache-dir -c /src/constraints.txt torch "ray[default]"
COPY . /src
RUN pip install --no-cache-dir -c /src/constraints.txt "/src[ray,nemo]" && rm -r /src

RUN useradd --create-home --uid 1000 kvbaton
USER 1000
WORKDIR /home/kvbaton
# `ray up` mounts its auth token under the image's HOME variable, or under /root if it has none.
ENV HOME=/home/kvbaton
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
EXPOSE 8000 50051
CMD ["kvbaton", "serve", "--host", "0.0.0.0"]
