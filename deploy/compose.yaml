# docker compose -f deploy/compose.yaml up --build --scale decode=2
x-server: &server
  image: kvrelay:cpu
  environment:
    - HF_TOKEN
    - KVRELAY_MODEL
    - KVRELAY_THREADS
    - KVRELAY_API_KEY
    - KVRELAY_NODE_SECRET
    - KVRELAY_SPLIT
    - KVRELAY_TARGET_TTFT
    - KVRELAY_TARGET_ITL
  volumes: ["models:/cache"]
  shm_size: 1gb
  init: true
  stop_grace_period: 40s
  healthcheck:
    test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/ready')"]
    interval: 10s
    start_period: 10m

services:
  prefill:
    <<: *server
    build: {context: .., dockerfile: deploy/Dockerfile.cpu}
    command: [prefill, --host=0.0.0.0, "--decode=dns:decode:50052"]
    ports: ["127.0.0.1:50051:50051", "127.0.0.1:8000:8000"]
  decode:
    <<: *server
    pull_policy: never  # prefill builds the image. Two builds of one tag would collide.
    command: [decode, --host=0.0.0.0, --http-port=8000]

volumes:
  models:
