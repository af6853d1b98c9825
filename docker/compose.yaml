# A coordinator and three sites on one machine. docs/deployment.md has the commands.
name: scope-flwr

x-service: &service
  image: scope-flwr:cpu
  build: {context: .., dockerfile: docker/Dockerfile, target: cpu}
  user: ${SCOPE_USER:-1000}
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-check: &check
  interval: 30s
  timeout: 20s
  start_period: 60s

x-site: &site
  <<: *service
  command: [deploy, node, /bundle, --data, /images, --state, /state]
  restart: unless-stopped
  stop_grace_period: 20s
  depends_on:
    superlink: {condition: service_healthy}
  healthcheck:
    <<: *check
    test: [CMD, scope-flwr, deploy, ping, /bundle, --node]

x-coordinator-volumes: &coordinator-volumes
  - ${FEDERATION:?the folder that deploy init wrote}/coordinator:/bundle:ro
  - coordinator:/state

services:
  # Its port serves the nodes only. Publish it for sites on other machines.
  superlink:
    <<: *service
    command: [deploy, link, /bundle, --state, /state]
    restart: unless-stopped
    stop_grace_period: 20s
    volumes: *coordinator-volumes
    healthcheck:
      <<: *check
      test: [CMD, scope-flwr, deploy, ping, /bundle]

  site-a:
    <<: *site
    volumes:
      - ${FEDERATION}/sites/a:/bundle:ro
      - ${IMAGES:?a folder with the sites' folders a, b and c}/a:/images:ro
      - site-a:/state

  site-b:
    <<: *site
    volumes:
      - ${FEDERATION}/sites/b:/bundle:ro
      - ${IMAGES}/b:/images:ro
      - site-b:/state

  site-c:
    <<: *site
    volumes:
      - ${FEDERATION}/sites/c:/bundle:ro
      - ${IMAGES}/c:/images:ro
      - site-c:/state

  # docker compose run --rm train [key=value ...]
  train:
    <<: *service
    profiles: [train]
    network_mode: service:superlink  # it takes commands on loopback, from its own user
    entrypoint: [scope-flwr, deploy, run, /bundle]
    volumes: *coordinator-volumes
    depends_on:
      superlink: {condition: service_healthy}

volumes:
  coordinator:
  site-a:
  site-b:
  site-c:
