# LONGSTRIDE_API_KEY=... docker compose -f deploy/compose.yaml up cpu (or cuda)

x-server: &server
  command: [serve, "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}", --host, 0.0.0.0, --log-format, json]
  environment:
    LONGSTRIDE_API_KEY: ${LONGSTRIDE_API_KEY:?set it to the key that clients must send}
    HF_TOKEN:
  ports: ["127.0.0.1:30000:30000"]
  volumes: ["data:/data"]
  init: true
  restart: unless-stopped
  stop_grace_period: 5m  # for open requests to finish

services:
  cpu:
    <<: *server
    profiles: [cpu]
    build: {context: .., dockerfile: deploy/Dockerfile, target: cpu}

  cuda:
    <<: *server
    profiles: [cuda]
    build: {context: .., dockerfile: deploy/Dockerfile, target: cuda}
    shm_size: 2g  # for NCCL, with several GPUs
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

volumes:
  data:
