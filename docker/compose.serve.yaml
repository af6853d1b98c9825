# Serve a site's model and its page. docs/serving.md has the commands.
name: scope-flwr-serve

services:
  serve:
    image: scope-flwr:cpu
    build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
    # A published port reaches the container from outside it, so it needs the token and TLS.
    command:
      - serve
      - /site
      - --host=0.0.0.0
      - --token-file=/keys/token
      - --certificate=/keys/certificate.pem
      - --key=/keys/key.pem
    ports: ["${ADDRESS:-127.0.0.1}:${PORT:-8000}:8000"]
    volumes:
      - ${SITE:?the folder that adapt wrote}:/site
      - ${KEYS:?a folder with token, certificate.pem and key.pem}:/keys:ro
    user: ${SCOPE_USER:-1000}
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 20s
    healthcheck:
      # The certificate names the host, not the container, so this check does not verify it.
      test: [CMD, python, -c, "import httpx; httpx.get('https://127.0.0.1:8000/health', verify=False, trust_env=False).raise_for_status()"]
      interval: 30s
      timeout: 10s
      start_period: 60s
