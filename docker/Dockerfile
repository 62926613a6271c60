# From the root of the project: docker build -f docker/Dockerfile -t pointsman:0.1.0 .
FROM rust:1 AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked && docker/make-root target/release/pointsman /image

FROM scratch
COPY --from=build /image /
USER 65532:65532
ENTRYPOINT ["/pointsman"]
