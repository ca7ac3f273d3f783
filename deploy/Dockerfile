# An image of the kvloom daemon, without torch. Build it from the repository's root:
#   docker build -f deploy/Dockerfile -t kvloom:0.1.0 .
FROM python:3.12-slim AS build
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY src src
RUN python -m venv /opt/kvloom && /opt/kvloom/bin/pip install --no-cache-dir ".[fleet]"

FROM python:3.12-slim
COPY --from=build /opt/kvloom /opt/kvloom
RUN install -d -o 10001 -g 10001 -m 0700 /run/kvloom /var/cache/kvloom
ENV PATH=/opt/kvloom/bin:$PATH HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
ENV KVLOOM_LISTEN=/run/kvloom/kvloom.sock KVLOOM_DISK=/var/cache/kvloom KVLOOM_HTTP=127.0.0.1:8080
USER 10001:10001
HEALTHCHECK CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1:8080'); c.request('GET', '/healthcheck'); exit(c.getresponse().status != 200)"]
ENTRYPOINT ["kvloom"]
CMD ["server"]
