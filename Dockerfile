FROM rust:1-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --locked --release --bin rutile
RUN apt-get update && apt-get install --yes --no-install-recommends jq && dist/debian/notices /notices

FROM debian:bookworm-slim
# The certificates are for backups to S3.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --shell /usr/sbin/nologin rutile \
    && install -d -o rutile -g rutile -m 700 /data
COPY --from=build /source/target/release/rutile /usr/local/bin/rutile
COPY --from=build /notices /usr/share/doc/rutile
USER 10001:10001
# The default `dir` is relative, so the data is in /data/rutile-data whatever arguments replace CMD.
WORKDIR /data
VOLUME /data
EXPOSE 6379
ENTRYPOINT ["rutile"]
# Until there is a password, protected mode refuses clients from outside the container.
CMD ["--bind", "0.0.0.0"]
