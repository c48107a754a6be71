# Not the slim image: jemalloc is built with make and a C compiler.
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin respguard

FROM debian:bookworm-slim
# The certificates verify a rediss:// upstream, and curl makes the health check. Their versions
# are not pinned, because Debian withdraws a version once a security update replaces it.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates curl \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin respguard \
    && install --directory --owner respguard --group respguard --mode 0700 \
        /var/log/respguard /var/lib/respguard
COPY --from=build /source/target/release/respguard /usr/local/bin/respguard

# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001:10001

# It can write /var/log/respguard, for an audit log, and /var/lib/respguard, for undo. Mount volumes there.
# Set RESPGUARD_UPSTREAM, and RESPGUARD_CONFIG for a mounted policy. To reach the HTTP pages from
# outside, set RESPGUARD_HTTP=0.0.0.0:9380 and RESPGUARD_HTTP_TOKEN. Variables beat the file.
ENV RESPGUARD_LISTEN=0.0.0.0:6380 \
    RESPGUARD_HTTP=127.0.0.1:9380
EXPOSE 6380 9380

HEALTHCHECK --interval=10s --timeout=3s --start-period=5s \
    CMD ["sh", "-c", "curl --fail --silent --show-error --noproxy '*' http://localhost:${RESPGUARD_HTTP##*:}/healthz || exit 1"]
ENTRYPOINT ["respguard"]
