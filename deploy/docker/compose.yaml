# Three controllers, and two racks of two trays with made-up GPUs and no isolation. See docs/operator/deploy.md.

x-rackem: &rackem
  image: ${RACKEM_IMAGE:-rackem}
  init: true
  cap_drop: [ALL]

x-daemon: &daemon
  <<: *rackem
  restart: unless-stopped
  depends_on:
    init: {condition: service_completed_successfully}

x-controller: &controller
  <<: *daemon
  command: [controller]
  healthcheck:
    test: curl -fsS --cacert controller/ca.pem --connect-to ::127.0.0.1 https://controller.rackem:7402/healthz
    interval: 5s

x-tray: &tray
  <<: *daemon
  command: [node-daemon]

services:
  # Makes the cluster the first time, and moves each folder to the volume of its owner.
  init:
    <<: *rackem
    build:
      context: ../..
      dockerfile: deploy/docker/Dockerfile
      args: [BASE]
    user: root
    cap_add: [CHOWN, DAC_OVERRIDE, FOWNER]
    entrypoint: [sh, /init.sh]
    volumes:
      - ./init.sh:/init.sh:ro
      - operator:/var/lib/rackem
      - c1:/volumes/c1
      - c2:/volumes/c2
      - c3:/volumes/c3
      - r1t01:/volumes/r1t01
      - r1t02:/volumes/r1t02
      - r2t01:/volumes/r2t01
      - r2t02:/volumes/r2t02

  c1: {<<: *controller, hostname: c1, volumes: ["c1:/var/lib/rackem"], ports: ["127.0.0.1:${RACKEM_PORT-7402}:7402"]}
  c2: {<<: *controller, hostname: c2, volumes: ["c2:/var/lib/rackem"]}
  c3: {<<: *controller, hostname: c3, volumes: ["c3:/var/lib/rackem"]}

  r1t01: {<<: *tray, hostname: r1t01, volumes: ["r1t01:/var/lib/rackem"]}
  r1t02: {<<: *tray, hostname: r1t02, volumes: ["r1t02:/var/lib/rackem"]}
  r2t01: {<<: *tray, hostname: r2t01, volumes: ["r2t01:/var/lib/rackem"]}
  r2t02: {<<: *tray, hostname: r2t02, volumes: ["r2t02:/var/lib/rackem"]}

  # An operator's client: docker compose run --rm rackem nodes
  rackem:
    <<: *rackem
    profiles: [client]
    environment:
      RACKEM_CONFIG: /var/lib/rackem/cluster/client.toml
    working_dir: /tmp
    volumes: ["operator:/var/lib/rackem:ro"]

volumes:
  operator:
  c1:
  c2:
  c3:
  r1t01:
  r1t02:
  r2t01:
  r2t02:
