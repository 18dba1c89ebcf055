# Six one-GPU nodes on AWS. Push the image that deploy/Dockerfile builds, and set docker.image to it.
# Set ImageId to the region's current Deep Learning Base AMI:
#   aws ssm get-parameter --region us-west-2 --query Parameter.Value --output text \
#     --name /aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
# Then, with the same Ray version as the image, and boto3:
#   ray get-auth-token --generate
#   ray up deploy/ray-cluster.yaml
#   ray attach deploy/ray-cluster.yaml
# On the head:
#   export KVBATON_API_KEY=...
#   kvbaton serve Qwen/Qwen3-8B --ctx 2 --gen 4 --ray auto --host 0.0.0.0 --device cuda --detach
cluster_name: kvbaton
max_workers: 6

provider:
  type: aws
  region: us-west-2

auth:
  ssh_user: ubuntu

docker:
  image: registry.example.com/kvbaton:latest
  container_name: kvbaton
  run_options: ["--ulimit nofile=65536:65536"]
  # Ray adds only --runtime=nvidia, which exposes no GPU unless the image asks for one.
  worker_run_options: ["--gpus all"]

head_node_type: router
available_node_types:
  router:
    node_config:
      InstanceType: c6i.2xlarge
      # Needs Docker, NVIDIA's container toolkit and driver 580 or later. Ray's default AMI is from
      # CUDA 11.2. A resolve:ssm: alias would fail on the head, whose IAM role cannot read SSM.
      ImageId: &ami ami-REPLACE
      BlockDeviceMappings: &disks
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200}
    # The head's CPUs are reserved for the router, so Ray schedules no workers here.
    resources: {CPU: 0}
  gpu:
    min_workers: 6
    max_workers: 6
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *ami
      BlockDeviceMappings: *disks
    resources: {CPU: 8, GPU: 1}

# The image contains all dependencies.
setup_commands: []
head_setup_commands:
  - pip install --user boto3
head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
