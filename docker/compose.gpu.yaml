# Lay this over compose.yaml to give the sites the machine's NVIDIA GPUs. docs/deployment.md has
# the command. The host needs the NVIDIA Container Toolkit.
x-gpu: &gpu
  image: scope-flwr:cuda
  build: {context: .., dockerfile: docker/Dockerfile, target: cuda}
  deploy:
    resources:
      reservations:
        devices:
          - {driver: nvidia, count: all, capabilities: [gpu]}

services:
  site-a: *gpu
  site-b: *gpu
  site-c: *gpu
