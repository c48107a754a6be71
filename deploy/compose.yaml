# Redis behind respguard:
#
#   export RESPGUARD_HTTP_TOKEN=$(openssl rand -hex 16)
#   docker compose --file deploy/compose.yaml up
#
# An app connects to 127.0.0.1:6380 from the host, or to respguard:6380 as a service in this file.
name: respguard

services:
  respguard:
    build: ..
    environment:
      RESPGUARD_UPSTREAM: redis://redis:6379
      RESPGUARD_CONFIG: /etc/respguard/respguard.toml
      RESPGUARD_HTTP: 0.0.0.0:9380
      RESPGUARD_HTTP_TOKEN: ${RESPGUARD_HTTP_TOKEN:?choose a token for the HTTP pages}
    ports:
      - 127.0.0.1:6380:6380
      - 127.0.0.1:9380:9380
    volumes:
      # The folder and not the file, so that the policy reloads when an editor replaces it.
      - ./policy:/etc/respguard:ro
      - audit:/var/log/respguard
      - undo:/var/lib/respguard
    networks: [default, guarded]
    depends_on:
      redis:
        condition: service_healthy
    # A drain takes at most 20 seconds.
    stop_grace_period: 25s
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  redis:
    image: redis:8
    # Only respguard is on this network too, so no app can bypass it.
    networks: [guarded]
    volumes:
      - data:/data
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      retries: 15
    restart: unless-stopped

networks:
  guarded:
    internal: true

volumes:
  audit:
  data:
  undo:
