# One image for every role. From the repository's root:
#
#   cargo build --release --locked
#   docker build -f deploy/docker/Dockerfile -t rackem .
#
# The base needs sh, tar, and a glibc no older than that of the host that built the binary. Compose's health
# checks need curl, and the clouds' topology providers need CA certificates.
ARG BASE=buildpack-deps:trixie-curl
FROM ${BASE}

COPY target/release/rackem /usr/local/bin/rackem
RUN rackem --version \
    && echo 'rackem:x:7400:7400::/var/lib/rackem:/bin/sh' >>/etc/passwd \
    && echo 'rackem:x:7400:' >>/etc/group \
    && install -d -o rackem -g rackem /var/lib/rackem

USER 7400:7400
WORKDIR /var/lib/rackem
EXPOSE 7400 7401 7402 49021
ENTRYPOINT ["rackem"]
CMD ["--help"]
